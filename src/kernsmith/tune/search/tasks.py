"""Picks the tasks to tune, and sets up a search for each with what the database knows of its relatives."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace

from kernsmith.graph import task_key
from kernsmith.ir.errors import Error
from kernsmith.ir.graph import Task
from kernsmith.targets import Target
from kernsmith.tune.records.database import Database
from kernsmith.tune.records.identity import Identity
from kernsmith.tune.search.cost_model import MeteredModel
from kernsmith.tune.search.explorer import Explorer, Space
from kernsmith.tune.search.state import Search

_WARM_START_RECORDS = 300  # Of each family.
_STORED_HINTS = 4


def with_names(tasks: Sequence[Task], op_names: Sequence[str] | None) -> list[Task]:
    """The tasks whose names contain one of the strings."""
    kept = [task for task in tasks if op_names is None or any(name in task.name for name in op_names)]
    if tasks and not kept:
        raise Error(f"op_names={op_names!r} matches no task: {_offered(tasks)}")
    return kept


def spaces_of(tasks: Sequence[Task], special: Mapping[Task | str, Space]) -> dict[Task, Space]:
    """The tasks that have a space of their own. A key is a task from `extract_tasks`, or its name."""
    found = {}
    for key, space in special.items():
        wanted = task_key(key) if isinstance(key, Task) else None
        matches = [task for task in tasks if (task_key(task) == wanted if wanted else task.name == key)]
        if not matches:
            raise Error(f"special_space names {getattr(key, 'name', key)!r}, which is no task: {_offered(tasks)}")
        found.update(dict.fromkeys(matches, space))
    return found


def _offered(tasks: Sequence[Task]) -> str:
    return f"the module has {', '.join(map(repr, dict.fromkeys(task.name for task in tasks)))}"


def one_for_each_anchor(spaces: Mapping[Task, Space]) -> dict[Task, Space]:
    """Of tasks that differ only in their epilogue the most used, weighing as all. Transfer serves the others."""
    groups: dict[tuple[str, Space], list[Task]] = {}
    for task, space in spaces.items():
        groups.setdefault((Identity.of(task).parts["anchor"], space), []).append(task)
    return {
        replace(max(group, key=lambda task: task.weight), weight=sum(task.weight for task in group)): space
        for (_, space), group in groups.items()
    }


def searches_for(
    spaces: Mapping[Task, Space], target: Target, database: Database, model: MeteredModel, seed: int
) -> list[Search]:
    families: dict[str, list[Search]] = {}
    searches = []
    for task, space in spaces.items():
        identity = Identity.of(task)
        rng = random.Random(f"{seed} {identity.key}")
        searches.append(Search(task, identity, Explorer(task, target, space), model, rng))
        families.setdefault(identity.family, []).append(searches[-1])
    for family, members in families.items():
        own = {search.identity.key for search in members}
        for record in database.records(_WARM_START_RECORDS, family=family, target=target.key):
            if record.task_key not in own:
                model.update(Identity.of(record), record.point, record.seconds)
        best = database.best_records(family=family)
        for search in members:
            distance = search.identity.distance
            search.relatives = sorted((s for s in members if s is not search), key=lambda s: distance(s.identity))
            # Another target's record is only a hint: its decisions are offered to this target's space, and measured.
            nearest = sorted(best, key=lambda record: (record.target != target.key, distance(Identity.of(record))))
            search.stored_hints = [record.point for record in nearest[:_STORED_HINTS]]
    return searches
