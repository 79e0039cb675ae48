"""Finds the schedule to compile for a task: its best record, else a near task's decisions, else the default."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence

from kernsmith.ir.errors import ScheduleError
from kernsmith.ir.graph import Task
from kernsmith.ir.trace import Plain
from kernsmith.schedule import Schedule
from kernsmith.spaces import default_schedule, default_space
from kernsmith.targets import Target
from kernsmith.targets.target import key_fields
from kernsmith.tune.records.database import Database, PathLike
from kernsmith.tune.records.identity import Identity
from kernsmith.tune.records.record import Owner, TuningRecord

REPLAYS = 8  # How many of a task's best records are tried before giving up on them.
# A transferred schedule is not measured, so it departs from the default only on good evidence.
_MOST_DOUBLINGS = 2.0  # Of any one extent.
_LEAST_GAIN = 0.97  # The record's time over its own task's default.
_RANK_SLACK = 2  # How much lower this task's hardware model may rank a value than the record's did.
_NAMES_SHOWN = 6

logger = logging.getLogger("kernsmith")


def best_schedules(
    tasks: Sequence[Task], target: Target, database: Database | PathLike | None, precision: str | None = None
) -> list[tuple[Schedule, str]]:
    """A schedule and its origin for each task. No record can make this fail; what was passed over is logged."""
    records = Database.of(database)
    best = functools.cache(records.best_records)
    found = []
    misses: dict[str, list[str]] = {}
    for task in tasks:
        lookup = _Lookup(task, target, records, precision or "")
        if schedule := lookup.own():
            found.append((schedule, "tuned"))
            continue
        if schedule := lookup.transferred(best()):
            found.append((schedule, "transferred"))
        else:
            found.append((default_schedule(task, target), "default"))
        if miss := lookup.near_miss(best()):
            misses.setdefault(miss, []).append(task.name)
    for miss, names in misses.items():
        logger.warning("no record for %s: the nearest differs in %s", _quoted(names), miss)
    untuned = [task.name for task, (_, origin) in zip(tasks, found, strict=True) if origin == "default"]
    # The cache holds whatever was ever tuned, so there a model with no record at all is no surprise.
    if untuned and (database is not None or len(untuned) < len(tasks)):
        logger.warning("%d of %d kernels use default schedules: %s", len(untuned), len(tasks), _quoted(untuned))
    return found


def replayed(task: Task, target: Target, record: TuningRecord) -> Schedule | None:
    """The record's schedule; None, with a notice, if it no longer replays."""
    schedule = Schedule(task, target)
    try:
        schedule.replay(record.trace)
    except Exception as error:  # A stored trace may pass a primitive anything.
        logger.warning("skipped a record of %s that no longer replays: %s", _quoted([task.name]), error)
        return None
    return schedule


class _Lookup:
    def __init__(self, task: Task, target: Target, database: Database, precision: str) -> None:
        self._task, self._target, self._database, self._precision = task, target, database, precision
        self._identity = Identity.of(task)

    def own(self) -> Schedule | None:
        where = Owner(self._identity.key, self._target.key, self._precision)._asdict()
        schedules = (replayed(self._task, self._target, each) for each in self._database.best_records(REPLAYS, **where))
        return next(filter(None, schedules), None)

    def transferred(self, best: Sequence[TuningRecord]) -> Schedule | None:
        identity = self._identity
        near = [
            record
            for record in best
            if (record.target, record.precision) == (self._target.key, self._precision)
            and record.task_key != identity.key
            and self._same(record, "operands")
            and max(identity.ratios(Identity.of(record)), default=0) <= _MOST_DOUBLINGS
        ]
        if not near:
            return None
        return self._refitted(min(near, key=lambda record: identity.distance(Identity.of(record))))

    def near_miss(self, best: Sequence[TuningRecord]) -> str | None:
        """The parts of the key in which the record that is nearest to matching differs."""
        # Another type or precision brings casts, and so another structure.
        namesake = self._task.name, self._identity.extents
        near = [r for r in best if self._same(r, "structure") or (r.task_name, r.extents) == namesake]
        differences = sorted((found for record in near if (found := self._differences(record))), key=len)
        return " and ".join(differences[0]) if differences else None

    def _same(self, record: TuningRecord, part: str) -> bool:
        return record.parts.get(part) == self._identity.parts[part]

    def _differences(self, record: TuningRecord) -> list[str]:
        if self._same(record, "structure"):
            found = [part for part in ("shapes", "types", "constant inputs") if not self._same(record, part)]
        else:
            found = ["structure" if self._same(record, "operands") else "types"] * (record.precision == self._precision)
        if record.target != self._target.key:
            found.append(f"target ({_target_difference(record.target, self._target.key)})")
        if record.precision != self._precision:
            found.append(f"precision ({record.precision or 'none'} there, {self._precision or 'none'} here)")
        return found

    def _refitted(self, source: TuningRecord) -> Schedule | None:
        """The space's schedule with those of the record's decisions that paid off there and are on offer here."""
        defaults = self._database.best_records(1, is_default=True, **source.owner._asdict())
        paid_off = not defaults or source.seconds <= _LEAST_GAIN * defaults[0].seconds
        moves = {move.name: move for move in source.point if paid_off}
        met: list[str] = []

        def decide(name: str, options: tuple[Plain, ...]) -> Plain:
            move = moves.get(name)
            value = move.value if move and move.value in options[: move.rank + _RANK_SLACK + 1] else options[0]
            # All later decisions were made for the first one's value, which may even pick the algorithm.
            if not met and (name, value) != first:
                moves.clear()
            met.append(name)
            return value

        first = next(((decision.name, decision.value) for decision in source.trace.decisions), None)
        schedule = Schedule(self._task, self._target, decide)
        try:
            default_space(schedule)
        except ScheduleError:
            return None
        is_from_this_space = first is None or first[0] in met
        return schedule if is_from_this_space else None


def _target_difference(theirs: str, ours: str) -> str:
    there, here = key_fields(theirs), key_fields(ours)
    if there.keys() != here.keys():
        return "another kind of device"
    changed = [name for name in here if there[name] != here[name]]
    return ", ".join(
        name if name == "features" else f"{name} {there[name]} there, {here[name]} here" for name in changed[:3]
    )


def _quoted(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more
