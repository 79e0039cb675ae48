"""One task's part in a call of `tune`: where its candidates come from, what becomes of them, and when it is over."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from kernsmith.ir.errors import Error, ScheduleError
from kernsmith.targets import Target
from kernsmith.targets.hardware import Cpu
from kernsmith.tune.ceilings import Ceilings
from kernsmith.tune.finals import Finalist, Finals
from kernsmith.tune.progress import State, TaskProgress
from kernsmith.tune.records.database import Database
from kernsmith.tune.records.lookup import REPLAYS, replayed
from kernsmith.tune.records.record import Owner, TuningRecord, Work
from kernsmith.tune.search.explorer import Candidate, digest_of_calls
from kernsmith.tune.search.point import DEFAULT, Point
from kernsmith.tune.search.state import Search
from kernsmith.tune.strategies import Strategy
from kernsmith.tune.trials.builder import Built
from kernsmith.tune.trials.runner import Job, Times

_STUCK = 40  # After so many proposals in a row that were invalid or duplicates, points are drawn at random.
_BARREN = 1000  # After so many, the space is taken to hold nothing more.
_FAILURES_IN_A_ROW = 16


@dataclass(frozen=True)
class Conditions:
    """What all of a call's trials have in common."""

    target: Target
    precision: str
    ceilings: Ceilings
    cold: bool  # The model's weights do not stay in the cache from one run to the next.


class Campaign:
    def __init__(self, search: Search, strategy: Strategy, conditions: Conditions) -> None:
        self.search, self._strategy, self._conditions = search, strategy, conditions
        self._where = Owner(search.identity.key, conditions.target.key, conditions.precision)._asdict()
        self.finals = Finals(in_a_model=conditions.cold and isinstance(conditions.target.hardware, Cpu))
        self.state: str = State.WAITING
        self._proposals: Iterator[Point] | None = None
        self._fruitless = self._failures_in_a_row = 0
        try:
            self._default = search.explorer.visit(DEFAULT)
        except ScheduleError as error:
            raise Error(f"the space cannot schedule {search.task.name!r} even by default: {error}") from error

    @property
    def is_open(self) -> bool:
        """Whether it can propose now. A search waits for its default's result."""
        return self.state == State.SEARCHING or (self.state == State.WAITING and not self.search.pending)

    def resume(self, database: Database) -> None:
        """Go on from the task's stored records. A default that failed is tried again: the fault may lie elsewhere."""
        search, stale = self.search, self.admit_holder(database)
        assert self._default is not None
        default = digest_of_calls(self._default.trace)
        for record in database.records(None, **self._where):
            if record.id not in stale:
                search.learn(record)
                if record.failure is None and digest_of_calls(record.trace) == default:
                    self.finals.default, self.state = Finalist(record, self._default.program), State.SEARCHING

    def admit_holder(self, database: Database) -> set[str]:
        """Make a finalist of the best stored record that still replays. Returns the ids of better ones that do not."""
        stale = set()
        for record in database.best_records(REPLAYS, **self._where):
            if any(record.id == finalist.record.id for finalist in self.finals.field):
                break
            if schedule := replayed(self.search.task, self._conditions.target, record):
                self.finals.holders.append(Finalist(record, schedule.program))
                break
            stale.add(record.id)
        return stale

    def propose(self) -> Candidate | None:
        """The candidate at the next point, if that is valid and new."""
        search = self.search
        if self.state == State.WAITING:
            return self._default
        if search.explorer.exhausted or self._fruitless >= _BARREN:
            self.state = State.EXHAUSTED
            return None
        self._proposals = self._proposals or iter(self._strategy.propose(search))
        point = search.random_point() if self._fruitless >= _STUCK else next(self._proposals, None)
        if point is None:
            self.state = State.EXHAUSTED
            return None
        self._fruitless += 1
        with suppress(ScheduleError):
            if candidate := search.explorer.visit(point):
                self._fruitless = 0
                return candidate
        return None

    def is_default(self, candidate: Candidate) -> bool:
        return candidate is self._default

    def job(self, built: Built) -> Job:
        return Job(self.search.identity.key, built, self._conditions.cold, self._conditions.precision)

    def record(
        self, candidate: Candidate, built: Built | None, device: str, times: Times, failure: str | None
    ) -> TuningRecord:
        identity = self.search.identity
        record = TuningRecord(
            task_name=self.search.task.name,
            **self._where,
            trace=candidate.trace,
            run_secs=times,
            failure=failure,
            device=device,
            point=candidate.point,
            family=identity.family,
            extents=identity.extents,
            parts=identity.parts,
            work=self._work,
        )
        # It wins if the tuner is killed now.
        is_best = record.seconds < self.search.best.seconds
        return replace(record, source=built.artifact.source) if built and is_best else record

    def described(self, finalist: Finalist) -> TuningRecord:
        """Give a built finalist's record its source, and all that is known by now of the device's limits."""
        assert finalist.built is not None
        known = self._work if self._work.bandwidth or not finalist.record.work.bandwidth else finalist.record.work
        finalist.record = replace(finalist.record, work=known, source=finalist.built.artifact.source)
        return finalist.record

    @property
    def _work(self) -> Work:
        return self._conditions.ceilings.work(self.search.task)

    def learn(self, candidate: Candidate, record: TuningRecord, built: Built | None) -> None:
        search = self.search
        search.learn(record)
        search.trials += 1
        search.history.append(search.best.seconds)
        if self.state == State.WAITING:
            self.state = State.SEARCHING
        if record.failure is None:
            self._failures_in_a_row = 0
            self.finals.enter(Finalist(record, candidate.program, built), self.is_default(candidate))
            return
        search.failures += 1
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= _FAILURES_IN_A_ROW:
            self.state = State.FAILED

    def progress(self) -> TaskProgress:
        search, finals = self.search, self.finals
        default_secs = finals.default.record.seconds if finals.default else None
        best_secs = finals.winner.record.seconds if finals.winner else search.best.seconds
        return TaskProgress(
            search.task.name,
            search.weight,
            search.task.flops,
            search.trials,
            search.failures,
            default_secs,
            best_secs if best_secs < math.inf else None,
            self._work.limit_share(best_secs) if best_secs < math.inf else None,
            str(self.state),
        )
