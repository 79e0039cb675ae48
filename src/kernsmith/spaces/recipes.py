"""Applies a target's recipe to each group of a task, and sees that no stage is left without a schedule."""

from __future__ import annotations

from collections.abc import Callable

from kernsmith.ir.errors import ScheduleError
from kernsmith.ir.program import leaves
from kernsmith.schedule import Schedule
from kernsmith.spaces.groups import Group, Recurrent, groups


def schedule_groups(
    schedule: Schedule,
    recipe: Callable[[Group], None],
    recurrent: Callable[[Recurrent], None],
    plain: Callable[[str], None],
) -> None:
    """`plain` schedules any one stage on its own, and is never refused."""
    for group in groups(schedule):
        if isinstance(group, Recurrent):
            recurrent(group)
        elif not _followed(schedule, recipe, group):
            # A structure that defeats its recipe still gets vectors and threads, one stage at a time.
            schedule.choose("fallback", [True])
            for stage in (*group.producers, group.root, *group.epilogue):
                plain(stage)
    # A copy of constants that depends on a run-time size cannot be made when compiling after all.
    program = schedule.program
    for tree in program.body:
        (leaf, *others) = leaves(tree)
        untouched = all(schedule.binding(loop) == "serial" for loop in schedule.loops(leaf.name))
        if untouched and not others and tree not in program.prepared:
            plain(leaf.name)


def _followed(schedule: Schedule, recipe: Callable[[Group], None], group: Group) -> bool:
    """False, with nothing done, if the recipe's default is refused. Any other point of it just fails."""
    departures = schedule.departures
    with schedule.attempt():
        recipe(group)
        return True
    if schedule.departures > departures:
        raise ScheduleError(f"these decisions give {group.root} no legal schedule")
    return False
