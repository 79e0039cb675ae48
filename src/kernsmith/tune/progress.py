"""What tuning tells its caller: snapshots of its progress, through callbacks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from kernsmith.tune.records.record import TuningRecord


class State(StrEnum):
    """How a task's search stands. A task scheduler may end one with a reason in words of its own."""

    WAITING = "waiting"  # For its default's time.
    SEARCHING = "searching"
    EXHAUSTED = "exhausted"
    CONVERGED = "converged"
    AT_HARDWARE_LIMIT = "at hardware limit"
    TRIAL_LIMIT = "trial limit"
    OUT_OF_BUDGET = "out of budget"
    FAILED = "failed"


UNFINISHED = State.WAITING, State.SEARCHING


@dataclass(frozen=True)
class TaskProgress:
    """`trials` and `failures` count this call's, and `state` is the text of a `State`.

    `limit_share` is the least time that the device's arithmetic and memory allow, over the best time.
    """

    name: str
    weight: int
    flops: int
    trials: int
    failures: int
    default_secs: float | None
    best_secs: float | None
    limit_share: float | None
    state: str


@dataclass(frozen=True)
class Progress:
    """`seconds` and the two maxima are the limits, if set. `spent` says where the wall time has gone, by phase."""

    elapsed: float
    seconds: float | None
    trials: int
    max_trials: int | None
    max_trials_per_task: int | None
    failures: int
    devices: int
    tasks: tuple[TaskProgress, ...]
    spent: Mapping[str, float]

    @property
    def seconds_left(self) -> float | None:
        """Until the first limit, at the rate of trials so far; None while that is unknown. Tasks may end sooner."""
        searching = [task for task in self.tasks if task.state in UNFINISHED]
        if not searching:
            return 0.0
        trials = [] if self.max_trials is None else [self.max_trials - self.trials]
        if self.max_trials_per_task is not None:
            trials.append(sum(self.max_trials_per_task - task.trials for task in searching))
        # A task's first trial also pays for its reference values, so those alone say little of the rate.
        working = self.elapsed - self.spent.get("start-up", 0.0)
        left = [count * working / self.trials for count in trials if self.trials > len(self.tasks)]
        if self.seconds is not None:
            left.append(max(self.seconds - self.elapsed, 0.0))
        return min(left, default=None)

    @property
    def default_secs(self) -> float:
        """One run of all the measured tasks, untuned."""
        return sum(task.weight * (task.default_secs or task.best_secs or 0.0) for task in self.tasks)

    @property
    def best_secs(self) -> float:
        """One run of all the measured tasks, with the best schedules so far."""
        return sum(task.weight * (task.best_secs or 0.0) for task in self.tasks)

    def __str__(self) -> str:
        phases = ", ".join(f"{phase} {seconds:.1f} s" for phase, seconds in self.spent.items())
        return (
            f"{self.trials} trials ({self.failures} failed) in {self.elapsed:.1f} s: {phases}. "
            f"Default {self.default_secs * 1e6:,.1f} us, tuned {self.best_secs * 1e6:,.1f} us"
        )


class Callback:
    """Override any of these. They are called on the thread that called `tune`, and their time counts as tuning."""

    def on_start(self, progress: Progress) -> None:
        """The tasks are known, and nothing has been measured."""

    def on_trial(self, record: TuningRecord, progress: Progress) -> None:
        """A trial has ended, and its record is stored."""

    def on_notice(self, text: str) -> None:
        """Something that the user should know, such as a default that failed."""

    def on_finish(self, progress: Progress) -> None:
        """Tuning has ended, perhaps by Ctrl-C, and the workers are gone."""
