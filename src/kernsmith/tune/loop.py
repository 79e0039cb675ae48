"""The tuning loop: propose, build, measure and store until a limit is reached, then time the finalists."""

from __future__ import annotations

import functools
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

from kernsmith.ir.errors import Error, ScheduleError
from kernsmith.tune.campaign import Campaign
from kernsmith.tune.ceilings import Ceilings
from kernsmith.tune.clock import CLOSING_SECS, Clock
from kernsmith.tune.final_stage import FinalStage
from kernsmith.tune.progress import UNFINISHED, Callback, Progress, State
from kernsmith.tune.records.database import Database
from kernsmith.tune.records.record import TuningRecord
from kernsmith.tune.search.explorer import Candidate
from kernsmith.tune.search.task_scheduler import TaskScheduler
from kernsmith.tune.trials.builder import Built
from kernsmith.tune.trials.errors import DeviceLostError, TrialError
from kernsmith.tune.trials.fleet import Fleet
from kernsmith.tune.trials.runner import Bench, Job, Times

Result = TypeVar("Result")

# With no success yet, so many failures show that the fault is not in the schedules.
_FAILED_DEFAULTS, _FAILED_TRIALS = 3, 8
_MOST_DEVICES_LOST = 2  # Under one candidate, which may be what brings them down.

logger = logging.getLogger("kernsmith")


@dataclass(frozen=True)
class Limits:
    trials: int | None
    trials_per_task: int | None
    trials_per_iter: int | None


@dataclass(eq=False)
class _Pending:
    campaign: Campaign
    candidate: Candidate
    build: Future[tuple[Built, float]]
    run: tuple[Bench, Future[tuple[Times, float]]] | None = None
    devices_lost: int = 0


@dataclass
class TuningLoop:
    campaigns: Sequence[Campaign]
    scheduler: TaskScheduler
    fleet: Fleet
    ceilings: Ceilings
    database: Database
    clock: Clock
    limits: Limits
    callbacks: Sequence[Callback]

    def __post_init__(self) -> None:
        self._finals = FinalStage(self.fleet, self.database, self.clock, self._notice)
        self._pending: list[_Pending] = []
        self._trials = self._failures = 0
        self._first_failure = ""
        self._proven: set[Bench] = set()  # A candidate has succeeded on them.
        self._control: Job | None = None  # The first such candidate.

    def run(self) -> None:
        # Nothing that a worker does can be interrupted but by ending it.
        alarm = threading.Timer(min(self.clock.remaining - CLOSING_SECS, threading.TIMEOUT_MAX), self.fleet.stop)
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
        except (KeyboardInterrupt, DeviceLostError):
            self._finish()
            raise
        finally:
            alarm.cancel()
        self._finish()

    def _finish(self) -> None:
        self.fleet.stop()
        self.clock.switch("search")
        for campaign in self.campaigns:
            if campaign.state in UNFINISHED:
                campaign.state = State.OUT_OF_BUDGET
        leaders = [(campaign, campaign.finals.leader) for campaign in self.campaigns]
        self.database.update([campaign.described(leader) for campaign, leader in leaders if leader])
        logger.info("%s", self._progress())
        self._report("on_finish")

    def _search(self) -> None:
        while self._spare() > 0 and (self._pending or self._open()):
            if self.fleet.shares_cores:
                self._round()
            else:
                self._step()
        self._drain(2 * max(self._finals.measure_secs.values(), default=math.inf))

    def _round(self) -> None:
        """Build a batch on all cores, and then time it with nothing else running."""
        with self._cores(self._spare()):
            while self._propose():
                pass
            with self.clock.phase("build"):
                spare = self._spare()
                builds = wait([each.build for each in self._pending], None if spare == math.inf else max(spare, 0))
            while self._pending and not builds.not_done and self._spare() > 0:
                self._dispatch()
                self._drain()

    def _step(self) -> None:
        """Give idle devices work first, and propose while they are at it."""
        self._gather()
        self._dispatch()
        if not self._propose() and self._pending:
            with self.clock.phase("measure" if self.fleet.is_busy else "build"):
                builds = [pending.build for pending in self._pending if pending.run is None]
                self.fleet.await_any(builds if self.fleet.idle() else (), self._spare())

    def _drain(self, patience: float = math.inf) -> None:
        """Wait for the busy devices. One that is stuck must not keep the others from the finals."""
        deadline = self.clock.elapsed + patience
        while self.fleet.is_busy:
            with self.clock.phase("measure"):
                self.fleet.await_any()
            self._gather()
            if self.clock.elapsed > deadline and self.fleet.idle():
                self.fleet.abandon_busy()

    def _open(self) -> list[Campaign]:
        """The campaigns that may propose now."""
        if self.limits.trials is not None and self._trials + len(self._pending) >= self.limits.trials:
            return []
        return [campaign for campaign in self.campaigns if campaign.is_open and self._room(campaign) > 0]

    def _room(self, campaign: Campaign) -> float:
        limit, search = self.limits.trials_per_task, campaign.search
        return math.inf if limit is None else limit - search.trials - len(search.pending)

    def _propose(self) -> bool:
        """Give one task a turn, if builds are wanted: the defaults, heaviest first, and then as the scheduler says."""
        enough = 2 * max(self.fleet.workshop.width, len(self.fleet.benches))
        if len(self._pending) >= enough or self._spare() <= 0 or not (campaigns := self._open()):
            return False
        if waiting := [campaign for campaign in campaigns if campaign.state == State.WAITING]:
            campaign = max(waiting, key=lambda each: each.search.weight * each.search.task.flops)
        else:
            searches = [campaign.search for campaign in campaigns]
            campaign = campaigns[searches.index(self.scheduler.choose(searches))]
        wanted = self.limits.trials_per_iter or 2
        while wanted and self._spare() > 0 and campaign in self._open():
            if candidate := campaign.propose():
                wanted -= 1
                campaign.search.pending.append(candidate.point)
                build = self.fleet.build(campaign.search.task, candidate.program)
                self._pending.append(_Pending(campaign, candidate, build))
        return True

    def _dispatch(self) -> None:
        """Start built candidates on the idle devices, oldest first."""
        idle = self.fleet.idle()
        for pending in [each for each in self._pending if each.run is None and each.build.done()]:
            if not idle or self._spare() <= 0:
                break
            try:
                built, _ = pending.build.result()
            except (TrialError, ScheduleError) as error:
                # Only lowering finds some points to be past the target's limits.
                if isinstance(error, ScheduleError) and not pending.campaign.is_default(pending.candidate):
                    self._withdraw(pending)
                else:
                    self._conclude(pending, idle[0], (), f"build failed: {error}")
                continue
            bench, job = idle.pop(0), pending.campaign.job(built)
            control = None if bench in self._proven else self._control
            work = functools.partial(_measured, bench, job, pending.campaign.search.best.seconds, control)
            with self.clock.phase("measure"):
                pending.run = bench, self.fleet.start(bench, work, self._spare())

    def _gather(self) -> None:
        """Take in what the devices have finished."""
        for pending, (bench, future) in [(each, each.run) for each in self._pending if each.run and each.run[1].done()]:
            try:
                times, taken = self.fleet.collect(future)
            except TrialError as error:
                self._conclude(pending, bench, (), f"run failed: {error}")
            except DeviceLostError as error:
                pending.run, pending.devices_lost = None, pending.devices_lost + 1
                if pending.devices_lost == _MOST_DEVICES_LOST:
                    self._withdraw(pending)
                if self.fleet.benches and not self.fleet.stopped:
                    self._notice(f"going on without a device: {error}")
            else:
                self._charge(pending, bench, taken)
                self._conclude(pending, bench, times, None)

    def _withdraw(self, pending: _Pending) -> None:
        self._pending.remove(pending)
        pending.campaign.search.pending.remove(pending.candidate.point)

    def _charge(self, pending: _Pending, bench: Bench, taken: float) -> None:
        """Note what a success cost, and what it proves."""
        campaign, (built, build_secs) = pending.campaign, pending.build.result()
        self._finals.measure_secs[campaign] = min(taken, self._finals.measure_secs.get(campaign, taken))
        if campaign.search.trials:  # The first also pays for starting workers and for the reference values.
            campaign.search.spent += taken + build_secs / self.fleet.workshop.width
            self._finals.build_secs = build_secs
        self._proven.add(bench)
        self._control = self._control or campaign.job(built)

    def _conclude(self, pending: _Pending, bench: Bench, times: Times, failure: str | None) -> None:
        """Store and report a result."""
        self._withdraw(pending)
        if failure and self.fleet.stopped:
            return
        campaign, candidate = pending.campaign, pending.candidate
        built = None if failure else pending.build.result()[0]
        record = campaign.record(candidate, built, bench.device, times, failure)
        with self.clock.phase("database"):
            self.database.add([record], sync=False)
        campaign.learn(candidate, record, built)
        self._trials += 1
        self._failures += failure is not None
        self._review(campaign, record, bench)
        self._report("on_trial", record)
        if failure:
            self._explain(campaign, record, campaign.is_default(candidate))

    def _review(self, campaign: Campaign, record: TuningRecord, bench: Bench) -> None:
        """Learn how far the hardware is from its limits, and end the task's search if it has had enough."""

        def probed(probe: Callable[[Bench], Result]) -> Result | None:
            with self.clock.phase("measure"), suppress(TrialError, DeviceLostError):
                return self.fleet.collect(self.fleet.start(bench, lambda: probe(bench), self._spare()))
            return None

        search = campaign.search
        if record.failure is None:
            if record.seconds == search.best.seconds:
                search.peak_share = self.ceilings.peak_share(search.task, record, probed)
            self.ceilings.survey(self._trials, self._spare(), probed)
        if campaign.state == State.SEARCHING:
            at_limit = search.trials == self.limits.trials_per_task
            campaign.state = State.TRIAL_LIMIT if at_limit else self.scheduler.reason_to_stop(search) or campaign.state

    def _explain(self, campaign: Campaign, record: TuningRecord, is_default: bool) -> None:
        name, failure = campaign.search.task.name, record.failure
        self._first_failure = self._first_failure or f"{name!r} on {record.device}: {failure}"
        enough = min(_FAILED_DEFAULTS, len(self.campaigns)) if is_default else _FAILED_TRIALS
        is_last = self._trials == self.limits.trials and is_default
        if self._failures == self._trials and (self._failures >= enough or is_last):
            what = "even the default schedule fails" if is_default else "every trial fails"
            raise Error(f"cannot tune: {what}. Check that the target's device and compiler work. {self._first_failure}")
        if is_default:
            self._notice(f"the default schedule of {name!r} does not work, so others will be tried. {failure}")
        elif campaign.state == State.FAILED:
            self._notice(f"gave up on {name!r}, whose trials keep failing. {failure}")

    def _spare(self) -> float:
        """The seconds left for searching."""
        if self.fleet.stopped:
            return 0.0
        return math.inf if self.clock.seconds is None else self.clock.remaining - self._finals.reserve

    def _hold_finals(self) -> None:
        if self._finals.campaigns and not self.fleet.stopped:
            self.clock.switch("finalists")
            with self._cores(self.clock.remaining):
                self._finals.hold([pending.build for pending in self._pending])

    @contextmanager
    def _cores(self, patience: float) -> Iterator[None]:
        """Keeps other tuners off a device that building uses too."""
        with ExitStack() as stack:
            with self.clock.phase("device lock"):
                for bench in self.fleet.idle() if self.fleet.shares_cores else ():
                    stack.enter_context(bench.exclusive(max(patience, 0.0)))
            yield

    def _progress(self) -> Progress:
        clock, tasks = self.clock, tuple(campaign.progress() for campaign in self.campaigns)
        counts = self._trials, self.limits.trials, self.limits.trials_per_task, self._failures
        return Progress(clock.elapsed, clock.seconds, *counts, len(self.fleet.benches), tasks, dict(clock.spent))

    def _report(self, event: str, *arguments: TuningRecord) -> None:
        for callback in self.callbacks:
            with self.clock.phase("callbacks"):
                getattr(callback, event)(*arguments, self._progress())

    def _notice(self, text: str) -> None:
        logger.warning("%s", text)
        for callback in self.callbacks:
            callback.on_notice(text)


def _measured(bench: Bench, job: Job, best: float, control: Job | None) -> tuple[Times, float]:
    """The times, and the seconds that taking them took. If the `control` fails too, the fault is the device's."""
    started = time.monotonic()
    try:
        return bench.measure(job, best), time.monotonic() - started
    except TrialError:
        if control is not None:
            try:
                bench.measure(control, math.inf)
            except TrialError as error:
                raise DeviceLostError(f"{bench.device} cannot run a kernel that another device ran: {error}") from None
        raise
