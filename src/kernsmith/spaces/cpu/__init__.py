"""The spaces for processors, picked by each group's structure."""

from kernsmith.ir.errors import ScheduleError
from kernsmith.ir.program import leaves
from kernsmith.schedule import Schedule
from kernsmith.spaces.cpu.contraction import contraction
from kernsmith.spaces.cpu.dots import round_operands
from kernsmith.spaces.cpu.products import ranked_sides
from kernsmith.spaces.cpu.recurrences import recurrence
from kernsmith.spaces.cpu.rows import rows
from kernsmith.spaces.cpu.tiles import ways_to_tile
from kernsmith.spaces.cpu.vectors import vectorise
from kernsmith.spaces.cpu.winograd import algorithms, winograd
from kernsmith.spaces.groups import Group, Recurrent, groups, lay_out_as_written
from kernsmith.spaces.nest import Nest, split_by_digits
from kernsmith.targets.hardware import Cpu


def cpu_space(schedule: Schedule, cpu: Cpu) -> None:
    for group in groups(schedule):
        if isinstance(group, Recurrent):
            recurrence(schedule, cpu, group)
            continue
        departures = schedule.departures
        with schedule.attempt():
            (rows if group.producers else _single)(schedule, cpu, group)
            continue
        if schedule.departures > departures:
            raise ScheduleError(f"these decisions give {group.root} no legal schedule")
        # A structure that defeats its recipe still gets vectors and threads, one stage at a time.
        schedule.choose("fallback", [True])
        for stage in (*group.producers, group.root, *group.epilogue):
            vectorise(schedule, cpu, stage)
    # A copy of constants that depends on a run-time size cannot be made when compiling after all.
    program = schedule.program
    for tree in program.body:
        (leaf, *others) = leaves(tree)
        if (
            not others
            and tree not in program.prepared
            and all(schedule.binding(x) == "serial" for x in schedule.loops(leaf.name))
        ):
            vectorise(schedule, cpu, leaf.name)


def _single(schedule: Schedule, cpu: Cpu, group: Group) -> None:
    lay_out_as_written(schedule, group)
    if (nest := Nest.of(schedule, group.root)).sides():
        round_operands(schedule, cpu, nest)
    nest = Nest.of(schedule, group.root)
    if nest.sides() and (tile := schedule.choose("winograd", algorithms(schedule, cpu, nest))):
        return winograd(schedule, cpu, group.root, tile, group.epilogue)
    nest = split_by_digits(schedule, nest, tails=not nest.sides())
    if not (sides := ways_to_tile(nest)):
        return vectorise(schedule, cpu, group.root, epilogue=group.epilogue)
    ranked = [None if option is None else sides.index(option) for option in ranked_sides(schedule, cpu, nest)]
    if (side := schedule.choose("columns", ranked)) is None:
        return vectorise(schedule, cpu, group.root, epilogue=group.epilogue)
    return contraction(schedule, cpu, group.root, side, group.epilogue)
