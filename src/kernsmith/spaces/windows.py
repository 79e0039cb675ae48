"""What the spaces of Winograd's convolution share: where it is worth trying, and the loops of its transforms."""

from __future__ import annotations

from kernsmith.ir.expr import reads
from kernsmith.schedule import Schedule
from kernsmith.schedule.winograd import Window, window_of
from kernsmith.spaces.nest import Nest, is_constant, size, unit_loop


def wide_window(nest: Nest, fewest: int) -> Window | None:
    """A stage's window, if it has enough channels and features."""
    window = window_of(nest.leaf.as_stage(nest.loops))
    return window if window and min(size(window.channels[-1:]), size(window.features)) >= fewest else None


def keeps_transformed(schedule: Schedule, window: Window, tile: int) -> bool:
    """Whether the weights are known when compiling, and the model has room for them transformed."""
    known = all(is_constant(schedule, access.tensor) for access in reads(window.kernel))
    return known and (not schedule.task.frugal or window.at_most_doubles(tile))


def rewritten_window(schedule: Schedule, stage: str, window: Window, tile: int) -> tuple[list[str], str, list[str]]:
    """Apply Winograd's rewrite. Returns the stages that transform the inputs, multiply, and transform the outputs."""
    rank, made = len(window.slides), schedule.rewrite(stage, f"winograd{tile}")
    return made[-2 * rank - 1 : -rank - 1], made[-rank - 1], made[-rank:]


def transform_loops(schedule: Schedule, stage: str) -> list[str]:
    """The loops of a transform over tiles, the places in one, and channels. A single tile gets a loop too."""
    tiles, *others = schedule.stage(stage).indices
    first, *rest = [index.var.name for index in others if index.var]
    return [tiles.var.name, first, *rest] if tiles.var else [*unit_loop(schedule, first), *rest]
