"""The spaces for processors, picked by each group's structure."""

from functools import partial

from kernsmith.schedule import Schedule
from kernsmith.spaces.cpu.contraction import contraction
from kernsmith.spaces.cpu.dots import round_operands
from kernsmith.spaces.cpu.pairing import pairing, pairing_options
from kernsmith.spaces.cpu.products import ranked_sides
from kernsmith.spaces.cpu.recurrences import recurrence
from kernsmith.spaces.cpu.rows import rows
from kernsmith.spaces.cpu.tiles import ways_to_tile
from kernsmith.spaces.cpu.vectors import vectorise
from kernsmith.spaces.cpu.winograd import algorithms, winograd
from kernsmith.spaces.groups import Group, lay_out_as_written
from kernsmith.spaces.nest import Nest, split_by_digits
from kernsmith.spaces.recipes import schedule_groups
from kernsmith.targets.hardware import Cpu


def cpu_space(schedule: Schedule, cpu: Cpu) -> None:
    schedule_groups(
        schedule, partial(_group, schedule, cpu), partial(recurrence, schedule, cpu), partial(vectorise, schedule, cpu)
    )


def _group(schedule: Schedule, cpu: Cpu, group: Group) -> None:
    (rows if group.producers else _single)(schedule, cpu, group)


def _single(schedule: Schedule, cpu: Cpu, group: Group) -> None:
    lay_out_as_written(schedule, group)
    if (nest := Nest.of(schedule, group.root)).sides():
        round_operands(schedule, cpu, nest)
    nest = Nest.of(schedule, group.root)
    if nest.sides() and (tile := schedule.choose("winograd", algorithms(schedule, cpu, nest))):
        return winograd(schedule, cpu, group.root, tile, group.epilogue)
    if any(options := pairing_options(schedule, cpu, nest)) and schedule.choose("paired", options):
        return pairing(schedule, cpu, group.root, group.epilogue)
    nest = split_by_digits(schedule, nest, tails=not nest.sides())
    if not (sides := ways_to_tile(nest)):
        return vectorise(schedule, cpu, group.root, epilogue=group.epilogue)
    ranked = [None if option is None else sides.index(option) for option in ranked_sides(schedule, cpu, nest)]
    if (side := schedule.choose("columns", ranked)) is None:
        return vectorise(schedule, cpu, group.root, epilogue=group.epilogue)
    contraction(schedule, cpu, group.root, side, group.epilogue)
