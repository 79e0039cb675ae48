"""Catches a kernel's stray accesses: with pages that fault on a CPU, and with margins that are checked on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from kernsmith.ir.errors import Error
from kernsmith.ir.size import round_up
from kernsmith.runtime import system
from kernsmith.runtime.memory import POISON, Array, address_of, bytes_of
from kernsmith.runtime.plan import Plan
from kernsmith.runtime.sizing import Sizing

MARGIN = 4096
_FENCE = 16 * system.PAGE


def initial_contents(plan: Plan, sizing: Sizing, inputs: Sequence[Array]) -> list[Array]:
    """The bytes of each slot before a run. What kernels must write first is poisoned."""
    results = [np.full(size, POISON, np.uint8) for _, _, size in sizing.results]
    temporaries = [np.full(size, POISON, np.uint8) for size in sizing.temporary_bytes]
    return [*map(bytes_of, inputs), *results, *map(bytes_of, plan.constants), *temporaries]


def written_slots(plan: Plan) -> set[int]:
    return {*plan.result_slots, *range(plan.first_temporary, plan.first_temporary + len(plan.temporaries))}


def fenced(content: Array, at_end: bool, writable: bool) -> Array:
    """A copy of the bytes between pages that fault, touching the later ones or the earlier."""
    inside = round_up(content.size, system.PAGE)
    memory = np.frombuffer(system.pages(inside + 2 * _FENCE), np.uint8)
    memory[_FENCE : _FENCE + inside] = POISON
    copy: Array = np.ndarray(content.shape, np.uint8, memory, _FENCE + (inside - content.size if at_end else 0))
    copy[:] = content
    system.protect(address_of(memory), _FENCE, readable=False)
    system.protect(address_of(memory) + _FENCE + inside, _FENCE, readable=False)
    if not writable:
        system.protect(address_of(memory) + _FENCE, inside, readable=True)
    return copy


class MarginFrame:
    """Gives each buffer poisoned margins, so that a stray write is seen afterwards and a stray read gives NaN.

    `run_padded` copies one block for each slot to the device, runs on what lies inside the margins, and copies back.
    """

    def __init__(self, plan: Plan, run_padded: Callable[[Sizing, list[Array]], None]) -> None:
        self._plan, self._run_padded = plan, run_padded

    def run(self, sizing: Sizing, inputs: Sequence[Array], results: Sequence[Array]) -> None:
        plan = self._plan
        contents, writable = initial_contents(plan, sizing, inputs), written_slots(plan)
        blocks = [np.pad(content, MARGIN, constant_values=POISON) for content in contents]
        self._run_padded(sizing, blocks)
        for slot, (block, content) in enumerate(zip(blocks, contents, strict=True)):
            if (block[:MARGIN] != POISON).any() or (block[-MARGIN:] != POISON).any():
                raise Error(f"a kernel wrote outside {_name(plan, slot)!r}")
            if slot not in writable and (block[MARGIN:-MARGIN] != content).any():
                raise Error(f"a kernel wrote to {_name(plan, slot)!r}, which it may only read")
        for result, slot in zip(results, plan.result_slots, strict=True):
            bytes_of(result)[:] = blocks[slot][MARGIN:-MARGIN]


def _name(plan: Plan, slot: int) -> str:
    uses = (use for step in plan.steps for use in zip(step.launch.buffers, step.places, strict=True))
    return next((tensor.name for tensor, place in uses if plan.slot(place) == slot), "a buffer")
