"""Keeping a model within twice its weights, although Winograd's method can make a layer's four times as large."""

from __future__ import annotations

from collections.abc import Sequence

from kernsmith.ir.expr import reads
from kernsmith.ir.graph import Task
from kernsmith.ir.stage import Stage
from kernsmith.schedule.winograd import Window, window_of

_ROOM = 0.9  # Of the weights. The rest is for the padding of packed ones.
_ROOM_IN_A_SMALL_MODEL = 4 << 20
_ROOM_FOR_ONE_OPERATOR = 64 << 20


def frugal_tasks(tasks: Sequence[Task], weight_bytes: int) -> set[Task]:
    """Those whose weights may at most double. The others are the ones that use each weight most often."""
    windows = [(task, window) for task in tasks for window in _windows(task)]
    alone = sum(task.weight for task in tasks if task.constant) == 1
    room = max(_ROOM * weight_bytes, _ROOM_FOR_ONE_OPERATOR if alone else _ROOM_IN_A_SMALL_MODEL)
    room -= sum(task.weight * _growth(window, frugal=True) for task, window in windows)
    frugal = set()
    for task, window in sorted(windows, key=lambda pair: -pair[1].tile_count(1)):
        more = task.weight * (_growth(window, frugal=False) - _growth(window, frugal=True))
        if more > max(room, 0):
            frugal.add(task)
        else:
            room -= more
    return frugal


def _windows(task: Task) -> list[Window]:
    found = (window_of(node) for node in task.nodes if isinstance(node, Stage) and node.reduce_axes)
    return [window for window in found if window and all(r.tensor in task.constant for r in reads(window.kernel))]


def _growth(window: Window, frugal: bool) -> int:
    kept = (window.transformed_bytes(tile) for tile in window.tiles if not frugal or window.at_most_doubles(tile))
    return max(kept, default=window.stored_bytes) - window.stored_bytes
