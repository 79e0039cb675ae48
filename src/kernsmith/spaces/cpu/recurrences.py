"""The space of recurrences: threads take whole runs, or else share the products of every step."""

from __future__ import annotations

from kernsmith.ir.expr import Memory
from kernsmith.ir.program import leaves
from kernsmith.schedule import Schedule
from kernsmith.schedule.tree import written_in
from kernsmith.spaces.cpu.products import inner_stages
from kernsmith.spaces.cpu.tiles import balanced
from kernsmith.spaces.groups import Recurrent
from kernsmith.spaces.nest import Nest, names, size
from kernsmith.targets.hardware import Cpu

_LONG_STEP = 1 << 16  # Products that repay a meeting of the threads.
_ROWS_A_WEIGHT = 6  # With so many runs at once, weights from the third-level cache arrive as fast as they are used.


def recurrence(schedule: Schedule, cpu: Cpu, group: Recurrent) -> None:
    products = [nest for stage in group.stages if (nest := Nest.of(schedule, stage)).sides()]
    weights, runs = _weight_bytes(schedule, group, products), size(group.runs)
    if weights and cpu.threads > 1:
        # Sharing a step, each thread reads only its own part of the weights.
        few = runs < cpu.threads * (_ROWS_A_WEIGHT if weights > cpu.l2_bytes // 2 else 1)
        repays = few and runs * sum(nest.points for nest in products) >= _LONG_STEP
        if schedule.choose("share_steps", [repays, not repays]):
            with schedule.attempt():
                return _share_steps(schedule, cpu, group, products)
    *outer, item = names(group.runs)
    if weights and (count := size(group.runs[-1:])) > 1:
        shares = -(-cpu.threads // size(group.runs[:-1]))
        heights = [balanced(count, most, shares) for most in (24, 12, 48, 6)]
        item, together = schedule.split(item, schedule.choose("runs_an_item", heights))
        schedule.distribute(together)
        schedule.peel(item)
    for loop in (*outer, item):
        schedule.bind(loop, "parallel")
    return inner_stages(schedule, cpu, group.stages, item)


def _weight_bytes(schedule: Schedule, group: Recurrent, products: list[Nest]) -> int:
    """The size of the products' operands that are the same in every run and step."""
    made = written_in(*map(schedule.stage, group.stages))
    return sum(
        nest.footprint(access)
        for nest in products
        for access in nest.leaf.reads
        if access.tensor not in made and access.variables <= {loop.var for loop in nest.loops}
    )


def _share_steps(schedule: Schedule, cpu: Cpu, group: Recurrent, products: list[Nest]) -> None:
    for run in reversed(group.runs):
        schedule.distribute(run.name)
    for stage in group.stages:
        if schedule.stage(stage).targets[0].memory is Memory.SHARED:
            schedule.spill(stage)
    inner_stages(schedule, cpu, group.stages, None)
    for nest in products:
        steps, *inner = schedule.program.places[nest.name][1]
        # A copy in one thread's scratch could not be read by the others.
        visible = all(leaf.targets[0].memory is not Memory.SHARED for leaf in leaves(steps))
        if steps.ordered and inner and isinstance(inner[0].var.extent, int) and visible:
            schedule.bind(inner[0].name, "parallel")
