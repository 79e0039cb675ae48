"""The tuning loop: propose, build, measure and store until a limit is reached, then time the finalists."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import Error, ScheduleError
from kernsmith.ir.graph import Task
from kernsmith.ir.program import Program
from kernsmith.ir.trace import Call
from kernsmith.tune.builder import Built, Workshop
from kernsmith.tune.campaign import Campaign
from kernsmith.tune.clock import Clock
from kernsmith.tune.database import Database
from kernsmith.tune.explorer import Candidate
from kernsmith.tune.process import TrialError
from kernsmith.tune.progress import Callback, Progress
from kernsmith.tune.record import TuningRecord
from kernsmith.tune.runner import Bench, Times
from kernsmith.tune.task_scheduler import TaskScheduler

_CLOSING_SECS = 0.05  # For ending the workers and returning.
_FINALS_SHARE = 0.06  # Of the time, beyond what loading the finalists takes.
_SHORTEST_FINAL_SECS = 0.1  # Where there is no limit on time.
_LONGEST_FINAL_SECS = 1.0
_STRAGGLER_SECS = 0.2
_PEAK_WORTH_KNOWING = 1e7  # Operations in a task.
# With no success yet, so many failures show that the fault is not in the schedules.
_FAILED_DEFAULTS, _FAILED_TRIALS = 3, 8

logger = logging.getLogger("kernsmith")


@dataclass(frozen=True)
class Limits:
    trials: int | None
    trials_per_task: int | None
    trials_per_iter: int | None


@dataclass(frozen=True, eq=False)
class _Pending:
    campaign: Campaign
    candidate: Candidate
    build: Future[tuple[Built, float]]


@dataclass
class TuningLoop:
    campaigns: Sequence[Campaign]
    scheduler: TaskScheduler
    workshop: Workshop
    bench: Bench
    database: Database
    clock: Clock
    limits: Limits
    callbacks: Sequence[Callback]

    def __post_init__(self) -> None:
        self._pool = ThreadPoolExecutor(self.workshop.width, "kernsmith-build")
        self._pending: list[_Pending] = []
        self._trials = self._failures = 0
        self._first_failure = ""
        self._build_secs = 0.0  # The latest.
        self._measure_secs: dict[Campaign, float] = {}  # The least, for each task.
        self._peak: float | None = None
        self._stopped = threading.Event()

    def run(self) -> None:
        # Nothing that a worker does can be interrupted but by ending it.
        alarm = threading.Timer(min(self.clock.remaining - _CLOSING_SECS, threading.TIMEOUT_MAX), self._stop)
        alarm.daemon = True
        alarm.start()
        try:
            self._report("on_start")
            self.clock.switch("search")
            with suppress(TimeoutError):
                self._search()
            with suppress(TimeoutError):
                self._hold_finals()
            if not self._trials and self.clock.seconds and self._spare() <= 0:
                self._notice(f"no trial finished within {self.clock.seconds:g} s: allow more time")
        except KeyboardInterrupt:
            self._finish()
            raise
        finally:
            alarm.cancel()
            self._stop()
            self._pool.shutdown(cancel_futures=True)
        self._finish()

    def _stop(self) -> None:
        self._stopped.set()
        self.workshop.close()
        self.bench.close()

    def _finish(self) -> None:
        self._stop()
        self.clock.switch("search")
        for campaign in self.campaigns:
            if campaign.state in ("waiting", "searching"):
                campaign.state = "out of budget"
        logger.info("%s", self._progress())
        self._report("on_finish")

    def _search(self) -> None:
        while self._spare() > 0 and (self._pending or self._open()):
            if self.bench.shares_cores:
                self._round()
            else:
                self._fill()
                if ready := self._await_builds(FIRST_COMPLETED):
                    with self._device(self._spare()):
                        self._conclude(ready[0])

    def _round(self) -> None:
        """Build a batch on all cores, and then time it with nothing else running."""
        with self._device(self._spare()):
            self._fill()
            ready = self._await_builds(ALL_COMPLETED)
            for pending in ready if len(ready) == len(self._pending) else ():
                if self._spare() > 0:
                    self._conclude(pending)

    def _open(self) -> list[Campaign]:
        """The campaigns that may propose now."""
        if self.limits.trials is not None and self._trials + len(self._pending) >= self.limits.trials:
            return []
        return [campaign for campaign in self.campaigns if campaign.is_open and self._room(campaign) > 0]

    def _room(self, campaign: Campaign) -> float:
        limit, search = self.limits.trials_per_task, campaign.search
        return math.inf if limit is None else limit - search.trials - len(search.pending)

    def _fill(self) -> None:
        """Start two builds for each builder: the defaults, heaviest first, and then as the scheduler chooses."""
        while len(self._pending) < 2 * self.workshop.width and self._spare() > 0 and (campaigns := self._open()):
            if waiting := [campaign for campaign in campaigns if campaign.state == "waiting"]:
                campaign = max(waiting, key=lambda each: each.search.weight * each.search.task.flops)
            else:
                searches = [campaign.search for campaign in campaigns]
                campaign = campaigns[searches.index(self.scheduler.choose(searches))]
            wanted = self.limits.trials_per_iter or 2
            while wanted and self._spare() > 0 and campaign in self._open():
                if candidate := campaign.propose():
                    wanted -= 1
                    campaign.search.pending.append(candidate.point)
                    build = self._pool.submit(self._build, campaign.search.task, candidate.program)
                    self._pending.append(_Pending(campaign, candidate, build))

    def _build(self, task: Task, program: Program) -> tuple[Built, float]:
        started = time.monotonic()
        return self.workshop.build(task, program), time.monotonic() - started

    def _await_builds(self, until: str) -> list[_Pending]:
        with self.clock.phase("build"):
            wait([pending.build for pending in self._pending], _timeout(self._spare()), until)
        return [pending for pending in self._pending if pending.build.done()]

    def _conclude(self, pending: _Pending) -> None:
        """Measure a built candidate, and store and report the result."""
        campaign, candidate = pending.campaign, pending.candidate
        self._pending.remove(pending)
        campaign.search.pending.remove(candidate.point)
        built, failure = None, None
        times: Times = ()
        try:
            built, build_secs = pending.build.result()
            times = self._measure(campaign, built, build_secs)
        except (TrialError, ScheduleError) as error:
            # Only lowering finds some points to be past the target's limits.
            if self._stopped.is_set() or (isinstance(error, ScheduleError) and not campaign.is_default(candidate)):
                return
            failure = f"{'run' if built else 'build'} failed: {error}"
        record = campaign.record(candidate, times, failure)
        with self.clock.phase("database"):
            self.database.add([record], sync=False)
        campaign.learn(candidate, record, built)
        self._trials += 1
        self._failures += failure is not None
        self._review(campaign, record)
        self._report("on_trial", record)
        if failure:
            self._explain(campaign, failure, campaign.is_default(candidate))

    def _measure(self, campaign: Campaign, built: Built, build_secs: float) -> Times:
        started = time.monotonic()
        with self.clock.phase("measure"):
            times = self.bench.measure(campaign.job(built), campaign.search.best.seconds)
        taken = time.monotonic() - started
        self._measure_secs[campaign] = min(taken, self._measure_secs.get(campaign, taken))
        if campaign.search.trials:  # The first also pays for starting workers and for the reference values.
            campaign.search.spent += taken + build_secs / self.workshop.width
            self._build_secs = build_secs
        return times

    def _review(self, campaign: Campaign, record: TuningRecord) -> None:
        """End the task's search if it has had enough."""
        search = campaign.search
        if record.failure is None and record.seconds == search.best.seconds:
            search.peak_share = self._peak_share(search.task, record)
        if campaign.state == "searching":
            at_limit = search.trials == self.limits.trials_per_task
            campaign.state = "trial limit" if at_limit else self.scheduler.reason_to_stop(search) or campaign.state

    def _peak_share(self, task: Task, record: TuningRecord) -> float | None:
        # A rewrite does fewer operations than the task counts.
        is_rewritten = any(isinstance(step, Call) and step.primitive == "rewrite" for step in record.trace.steps)
        is_float32 = all(tensor.dtype is DType.FLOAT32 for tensor in task.inputs)
        if is_rewritten or not is_float32 or task.flops < _PEAK_WORTH_KNOWING:
            return None
        rate = task.flops / record.seconds
        # A busy machine makes the peak look low, so it is measured again before a task is said to have reached it.
        if self._peak is None or rate > 0.95 * self._peak > 0:
            self._peak = self._peak or 0.0
            with self.clock.phase("measure"), suppress(TrialError):
                self._peak = max(self._peak, self.bench.peak_flops() or 0.0)
        return rate / self._peak if self._peak else None

    def _explain(self, campaign: Campaign, failure: str, is_default: bool) -> None:
        name = campaign.search.task.name
        self._first_failure = self._first_failure or f"{name!r}: {failure}"
        enough = min(_FAILED_DEFAULTS, len(self.campaigns)) if is_default else _FAILED_TRIALS
        is_last = self._trials == self.limits.trials and is_default
        if self._failures == self._trials and (self._failures >= enough or is_last):
            what = "even the default schedule fails" if is_default else "every trial fails"
            raise Error(f"cannot tune: {what}. Check that the target's device and compiler work. {self._first_failure}")
        if is_default:
            self._notice(f"the default schedule of {name!r} does not work, so others will be tried. {failure}")
        elif campaign.state == "failed":
            self._notice(f"gave up on {name!r}, whose trials keep failing. {failure}")

    def _finalists(self) -> list[Campaign]:
        return [campaign for campaign in self._measure_secs if len(campaign.finals.field) > 1]

    def _loading_secs(self, campaign: Campaign) -> float:
        """What the shortest possible final takes."""
        field = campaign.finals.field
        builds = sum(finalist.built is None for finalist in field) * self._build_secs
        runs = 4 * sum(finalist.record.seconds for finalist in field)
        return builds + runs + 1.2 * len(field) * self._measure_secs[campaign]

    def _spare(self) -> float:
        """The seconds left for searching."""
        if self._stopped.is_set():
            return 0.0
        if self.clock.seconds is None:
            return math.inf
        finalists = self._finalists()
        timing = min(_FINALS_SHARE * self.clock.seconds, _LONGEST_FINAL_SECS * len(finalists))
        return self.clock.remaining - 2 * _CLOSING_SECS - timing - sum(map(self._loading_secs, finalists))

    def _hold_finals(self) -> None:
        def stake(campaign: Campaign) -> float:
            return campaign.search.weight * campaign.search.best.seconds

        campaigns = sorted(self._finalists(), key=stake, reverse=True)
        if not campaigns or self._stopped.is_set():
            return
        self.clock.switch("finalists")
        allowed = _FINALS_SHARE * (self.clock.seconds or self.clock.elapsed)
        if self.clock.seconds is None:
            allowed = max(allowed, _SHORTEST_FINAL_SECS * len(campaigns))
        with self._device(self.clock.remaining):
            for campaign in campaigns:
                campaign.admit_holder(self.database)  # Another tuner may have finished meanwhile.
            self._rebuild(campaigns)
            for position, campaign in enumerate(campaigns):
                rest = campaigns[position:]
                spare = min(allowed, self.clock.remaining - 2 * _CLOSING_SECS - sum(map(self._loading_secs, rest)))
                seconds = min(max(spare, 0) * stake(campaign) / sum(map(stake, rest)), _LONGEST_FINAL_SECS)
                allowed -= seconds
                self._hold_final(campaign, seconds)

    def _rebuild(self, campaigns: Sequence[Campaign]) -> None:
        """Build the finalists that come from stored records, and then leave the cores to timing."""
        stragglers = [pending.build for pending in self._pending if not pending.build.cancel()]
        builds = {
            finalist: self._pool.submit(self._build, campaign.search.task, finalist.program)
            for campaign in campaigns
            for finalist in campaign.finals.field
            if finalist.built is None
        }
        for finalist, build in builds.items():
            with suppress(TrialError, ScheduleError):
                finalist.built, _ = build.result()
        self.workshop.close()
        wait(stragglers, _STRAGGLER_SECS)

    def _hold_final(self, campaign: Campaign, seconds: float) -> None:
        jobs = {finalist: campaign.job(finalist.built) for finalist in campaign.finals.field if finalist.built}
        try:
            times = self.bench.compare(list(jobs.values()), seconds)
        except TrialError as error:
            if not self._stopped.is_set():
                self._notice(f"could not time the finalists of {campaign.search.task.name!r} again: {error}")
            return
        winner = campaign.finals.decide(list(jobs), times)
        self.database.settle(winner.record, [finalist.record for finalist in jobs])

    @contextmanager
    def _device(self, patience: float) -> Iterator[None]:
        with ExitStack() as stack:
            with self.clock.phase("device lock"):
                stack.enter_context(self.bench.exclusive(max(patience, 0.0)))
            yield

    def _progress(self) -> Progress:
        clock, tasks = self.clock, tuple(campaign.progress() for campaign in self.campaigns)
        return Progress(
            clock.elapsed, clock.seconds, self._trials, self.limits.trials, self._failures, tasks, dict(clock.spent)
        )

    def _report(self, event: str, *arguments: TuningRecord) -> None:
        for callback in self.callbacks:
            with self.clock.phase("callbacks"):
                getattr(callback, event)(*arguments, self._progress())

    def _notice(self, text: str) -> None:
        logger.warning("%s", text)
        for callback in self.callbacks:
            callback.on_notice(text)


def _timeout(seconds: float) -> float | None:
    return None if seconds == math.inf else max(seconds, 0.0)
