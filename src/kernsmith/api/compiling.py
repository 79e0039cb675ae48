"""`extract_tasks`, `apply_database` and `compile`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from kernsmith.api.scheduled import ScheduledModule
from kernsmith.graph import assemble, whole, with_aliases
from kernsmith.graph.caches import aliased_partition
from kernsmith.ir.errors import Error
from kernsmith.ir.graph import Graph, Task
from kernsmith.runtime import Executable
from kernsmith.schedule import Schedule
from kernsmith.targets import Target
from kernsmith.tune.records.database import Database
from kernsmith.tune.records.lookup import best_schedules

Records: TypeAlias = Database | str | os.PathLike[str] | None
Alias: TypeAlias = Mapping[Any, Any] | None


def extract_tasks(
    module: Graph, target: Target | str = "cpu", precision: str | None = None, alias: Alias = None
) -> list[Task]:
    """The distinct tasks of a module, in order of first use. Each has a `name`, a `weight` and its `flops`."""
    return list(aliased_partition(module, Target.of(target), precision, alias).tasks)


def apply_database(
    module: Graph,
    target: Target | str = "cpu",
    database: Records = None,
    precision: str | None = None,
    alias: Alias = None,
) -> ScheduledModule:
    """The module with each task scheduled by its best record, or else by default. The module itself is unchanged.

    `database` is a Database or its folder. Without one, records come from the user's cache.
    """
    target = Target.of(target)
    model = aliased_partition(module, target, precision, alias)
    found = best_schedules(model.tasks, target, database, precision)
    programs = {task: (schedule.program, origin) for task, (schedule, origin) in zip(model.tasks, found, strict=True)}
    return ScheduledModule(model, target, precision, programs)


def compile(
    module: Graph | ScheduledModule | Schedule,
    target: Target | str | None = None,
    database: Records = None,
    precision: str | None = None,
    alias: Alias = None,
) -> Executable:
    """An executable for a module, with or without records. The target is "cpu" unless the module is scheduled.

    `precision` lets contractions narrow their operands. `alias={output: input}` writes an output over an input.
    Where the output is the longer, both get its greatest length: give `tune` and `apply_database` the same `alias`.
    """
    if isinstance(module, Schedule | ScheduledModule):
        scheduled = _by_hand(module) if isinstance(module, Schedule) else module
        if target is not None and Target.of(target).key != scheduled.target.key:
            raise Error(f"the module is scheduled for {scheduled.target}, not {target}: leave the target out")
        if precision not in (None, scheduled.precision):
            raise Error("the module is already scheduled: pass precision= to apply_database, or leave it out")
    else:
        scheduled = apply_database(module, "cpu" if target is None else target, database, precision, alias)
    chosen = {task for task, (_, origin) in scheduled.programs.items() if origin != "default"}
    model, from_records = with_aliases(scheduled.model, alias, chosen), not isinstance(module, Schedule)
    return Executable(assemble(model, scheduled.target, scheduled.programs, from_records))


def _by_hand(schedule: Schedule) -> ScheduledModule:
    # A lone task has no values for its constants, so they become arguments.
    program = schedule.program if schedule.graph else replace(schedule.program, constant=frozenset())
    model = whole(schedule.task, schedule.graph, schedule.target)
    return ScheduledModule(model, schedule.target, None, {model.tasks[0]: (program, "tuned")})
