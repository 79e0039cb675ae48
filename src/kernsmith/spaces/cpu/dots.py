"""Which dot-product instructions suit a contraction, and bringing its left operand into their form."""

from __future__ import annotations

from kernsmith.ir.expr import Apply, Op, Read, halves, unwidened
from kernsmith.ir.index import Var, flattened
from kernsmith.schedule import Schedule
from kernsmith.spaces.cpu.tiles import ways_to_tile
from kernsmith.spaces.cpu.vectors import put_last, vectorise
from kernsmith.spaces.nest import Nest, Sides, is_constant, size
from kernsmith.targets.dots import DotProduct, dots_of, narrow_factors
from kernsmith.targets.hardware import Cpu


def round_operands(schedule: Schedule, cpu: Cpu, nest: Nest) -> None:
    """An operand that the product itself rounds to an instruction's type is rounded once, into a copy."""
    taken = {dot.first for dot in dots_of(cpu) if dot.first.is_half}
    for side in halves(nest.leaf.values[0]) or ():
        match unwidened(side):
            case Apply(Op.CAST, (Read(tensor),), dtype) if dtype in taken and not is_constant(schedule, tensor):
                with schedule.attempt():
                    vectorise(schedule, cpu, schedule.stage_in(nest.name, tensor.name, None, converted=str(dtype)))


def dots_for(schedule: Schedule, cpu: Cpu, nest: Nest, sides: Sides) -> list[DotProduct]:
    """The instructions that take these operands, fastest first."""
    if narrow_factors(nest.leaf) is None or len(sides.left) != 1 or len(sides.right) != 1:
        return []
    (left,), (right,), run = sides.left, sides.right, run_of(sides)
    # Weights belong on the right, where they are packed for nothing.
    if is_constant(schedule, left.tensor) or left.tensor is right.tensor:
        return []
    fitting = [dot for dot in dots_of(cpu) if dot.types_for(left.dtype, right.dtype) and _fills_words(left, run, dot)]
    # A read has one fill, and a tail needs zeros.
    fitting = [dot for dot in fitting if right.fill == 0 or run.extent % dot.terms == 0]
    return [dot for dot in fitting if size(sides.depth) > dot.terms]


def run_of(sides: Sides) -> Var:
    """The longest loop of the reduction that is no tap of a window, and tests no padding on the left."""
    left = sides.left[0]
    taps = left.guard.variables.union(*(index.variables for index in left.indices if index.variables & {*sides.rows}))
    return max(sides.depth, key=lambda var: (var not in taps, size([var])))


def _fills_words(access: Read, run: Var, dot: DotProduct) -> bool:
    """Whether a copy of the tensor can hold the run in whole words."""
    moving = [(i, extent) for i, extent in zip(access.indices, access.tensor.shape, strict=True) if run in i.variables]
    if len(moving) != 1 or not isinstance(run.extent, int) or run in access.guard.variables:
        return False
    ((index, extent),) = moving
    whole = index.is_aligned_run(run, dot.terms) and run.extent % dot.terms == 0 and extent % dot.terms == 0
    return whole or (index.var is run and extent == run.extent and 2 * run.extent > dot.terms)


def split_into_words(schedule: Schedule, cpu: Cpu, stage: str, side: int, dot: DotProduct) -> str:
    """Cut the terms of one word out of the reduction, and copy the left operand unless it has them side by side.

    Returns the loop over those terms.
    """

    def operands() -> tuple[Read, Read]:
        sides = ways_to_tile(Nest.of(schedule, stage))[side]
        return sides.left[0], sides.right[0]

    (left, right), run = operands(), run_of(ways_to_tile(Nest.of(schedule, stage))[side])
    if left.fill != 0 and run.extent % dot.terms:
        vectorise(schedule, cpu, schedule.stage_in(stage, left.tensor.name, None))
    _, term = schedule.split(run.name, dot.terms)
    schedule.pad(stage, term)
    (left, _), counter = operands(), schedule.counter(term)
    wanted, _ = dot.types_for(left.dtype, right.dtype) or (left.dtype, None)
    in_words = flattened(left.indices, left.tensor.shape).is_aligned_run(counter, dot.terms)
    if not in_words or not left.guard.always or left.dtype is not wanted:
        copy = schedule.stage_in(stage, left.tensor.name, None, converted=left.dtype is not wanted and str(wanted))
        if not in_words:
            put_last(schedule, copy, left, counter)
        vectorise(schedule, cpu, copy)
    return term
