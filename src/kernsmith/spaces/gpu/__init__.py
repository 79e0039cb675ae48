"""The spaces for GPUs, picked by each group's structure."""

from collections.abc import Sequence
from functools import partial

from kernsmith.schedule import Schedule
from kernsmith.spaces.gpu.attention import attention
from kernsmith.spaces.gpu.contraction import SKINNY, contraction
from kernsmith.spaces.gpu.reductions import reduction
from kernsmith.spaces.gpu.rows import recurrent, rows
from kernsmith.spaces.gpu.winograd import algorithms, winograd
from kernsmith.spaces.groups import Group, epilogue_of, lay_out_as_written
from kernsmith.spaces.nest import Nest, size, split_by_digits
from kernsmith.spaces.recipes import schedule_groups
from kernsmith.targets.hardware import Gpu


def gpu_space(schedule: Schedule, gpu: Gpu) -> None:
    schedule_groups(
        schedule, partial(_group, schedule, gpu), partial(recurrent, schedule, gpu), partial(reduction, schedule, gpu)
    )


def _group(schedule: Schedule, gpu: Gpu, group: Group) -> None:
    if not group.producers:
        lay_out_as_written(schedule, group)
        _single(schedule, gpu, group.root, group.epilogue)
    elif not (attention if _multiplies(schedule, group) else rows)(schedule, gpu, group):
        _one_by_one(schedule, gpu, [*group.producers, group.root, *group.epilogue])


def _multiplies(schedule: Schedule, group: Group) -> bool:
    """Whether a stage is a matrix product, whose operands a single row would use too little."""
    sides = (sides for stage in (*group.producers, group.root) for sides in Nest.of(schedule, stage).sides())
    return any(min(size(each.rows), size(each.columns)) > SKINNY for each in sides)


def _one_by_one(schedule: Schedule, gpu: Gpu, stages: Sequence[str]) -> None:
    """A kernel for each stage, but for the maps that take over a reduction's result."""
    pending = list(stages)
    while pending:
        first, *others = map(schedule.stage, pending)
        epilogue = [leaf.name for leaf in epilogue_of(schedule, first, [first, *others])] if first.reducer else []
        _single(schedule, gpu, first.name, epilogue)
        pending = [leaf.name for leaf in others if leaf.name not in epilogue]


def _single(schedule: Schedule, gpu: Gpu, stage: str, epilogue: Sequence[str]) -> None:
    nest = Nest.of(schedule, stage)
    if len(tiles := algorithms(schedule, gpu, nest)) > 1 and (tile := schedule.choose("winograd", tiles)):
        winograd(schedule, gpu, stage, tile, epilogue)
    elif split_by_digits(schedule, nest).sides():
        contraction(schedule, gpu, stage, epilogue)
    else:
        reduction(schedule, gpu, stage, epilogue)
