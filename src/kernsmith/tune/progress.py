"""What tuning tells its caller: snapshots of its progress, through callbacks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from kernsmith.tune.record import TuningRecord


@dataclass(frozen=True)
class TaskProgress:
    """`trials` and `failures` count this call's. `state` is "waiting", "searching", or why the task's search ended:
    "exhausted", "converged", "at hardware limit", "trial limit", "out of budget" or "failed"."""

    name: str
    weight: int
    flops: int
    trials: int
    failures: int
    default_secs: float | None
    best_secs: float | None
    state: str


@dataclass(frozen=True)
class Progress:
    """`seconds` and `max_trials` are the limits, if set. `spent` says where the wall time has gone, by phase."""

    elapsed: float
    seconds: float | None
    trials: int
    max_trials: int | None
    failures: int
    tasks: tuple[TaskProgress, ...]
    spent: Mapping[str, float]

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
