"""Runners, which check and time built candidates on a device."""

from __future__ import annotations

import math
import os
import platform
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from kernsmith.ir.errors import Error
from kernsmith.targets import Target
from kernsmith.targets.hardware import Cpu, Hardware
from kernsmith.tune.builder import Built
from kernsmith.tune.process import Worker
from kernsmith.tune.settings import check_count, check_seconds

Times: TypeAlias = tuple[float, ...]

_LOCK_POLL_SECS = 0.004
# With no timeout given, a candidate is taken to hang after so many times what its task's first trial took.
_PATIENCE, _LEAST_PATIENCE_SECS, _FIRST_PATIENCE_SECS = 20, 5.0, 120.0


@dataclass(frozen=True)
class EvaluatorConfig:
    """A trial takes `repeat` times, each the mean of `number` runs, or of more if needed to last `min_repeat_ms`.

    With none of those three set they are chosen for each candidate, and a slow one is cut short.
    `enable_cpu_cache_flush` empties the processor's caches before each of the times.
    """

    number: int | None = None
    repeat: int | None = None
    min_repeat_ms: float | None = None
    enable_cpu_cache_flush: bool = False

    def __post_init__(self) -> None:
        check_count("number", self.number, least=1)
        check_count("repeat", self.repeat, least=1)
        check_seconds("min_repeat_ms", self.min_repeat_ms)


@dataclass(frozen=True)
class Job:
    """A candidate to run. Jobs with one `key` are of one task. `cold` keeps its constants out of the cache."""

    key: str
    built: Built
    cold: bool = False
    precision: str = ""


def last_level_cache(hardware: Hardware) -> int:
    return max(hardware.l2_bytes, hardware.l3_bytes if isinstance(hardware, Cpu) else 0)


class Bench(ABC):
    """A runner at work for one call of `tune`. A candidate that fails, or answers wrongly, raises TrialError."""

    device: str  # Stored in each record.
    shares_cores: bool  # Whether building would disturb timing.

    @abstractmethod
    def measure(self, job: Job, best: float) -> Times:
        """Check a candidate and time it, briefly if it is far slower than `best`."""

    @abstractmethod
    def compare(self, jobs: Sequence[Job], seconds: float) -> list[Times]:
        """Time checked candidates of one task in turns, for about so many seconds in all."""

    @abstractmethod
    def close(self) -> None:
        """Release everything and make a call in progress fail. It may be called twice, and from any thread."""

    def peak_flops(self) -> float | None:
        """The most float32 operations that the device does in a second, if that is known."""
        return None

    def exclusive(self, seconds: float) -> AbstractContextManager[object]:
        """Keeps other tuners off the device. Raises TimeoutError if one holds it for longer than `seconds`."""
        return nullcontext()


class Runner(ABC):
    @abstractmethod
    def open(self, target: Target) -> Bench:
        """Start up without waiting: the module is partitioned meanwhile."""


@dataclass(frozen=True)
class LocalRunner(Runner):
    """Runs on this machine, in a process of its own.

    `timeout_sec` limits the loading, checking and timing of one candidate; by default it follows from the task's first
    trial. The device rests for `cooldown_sec` after each. `alloc_repeat` times each on so many sets of buffers.
    """

    timeout_sec: float | None = None
    evaluator_config: EvaluatorConfig = field(default_factory=EvaluatorConfig)
    cooldown_sec: float = 0.0
    alloc_repeat: int = 1

    def __post_init__(self) -> None:
        check_seconds("timeout_sec", self.timeout_sec, positive=True)
        check_seconds("cooldown_sec", self.cooldown_sec)
        check_count("alloc_repeat", self.alloc_repeat, least=1)
        if not isinstance(self.evaluator_config, EvaluatorConfig | None):
            raise Error(f"evaluator_config must be a ks.EvaluatorConfig, not {self.evaluator_config!r}")

    def open(self, target: Target) -> Bench:
        return _LocalBench(target, self)


class _LocalBench(Bench):
    def __init__(self, target: Target, settings: LocalRunner) -> None:
        config = settings.evaluator_config or EvaluatorConfig()
        self._worker = Worker("kernsmith.tune.rig:Rig", target.hardware, config, settings.alloc_repeat or 1)
        self._settings = settings
        self._first_secs: dict[str, float] = {}
        hardware = target.hardware
        self.device = f"{hardware.model if isinstance(hardware, Cpu) else hardware.name} on {platform.node()}"
        self.shares_cores = isinstance(hardware, Cpu)
        kind = "cpu" if isinstance(hardware, Cpu) else hardware.language.value
        # Not in the cache folder: tuners with different ones still share the device.
        self._lock_path = Path(tempfile.gettempdir(), f"kernsmith-{os.getuid()}-{kind}")
        self._closed = threading.Event()

    def measure(self, job: Job, best: float) -> Times:
        self._prepare(job)
        started = time.monotonic()
        times: Times = self._worker.call("measure", job, best, timeout=self._timeout(job))
        self._first_secs.setdefault(job.key, time.monotonic() - started)
        self._cool_down()
        return times

    def compare(self, jobs: Sequence[Job], seconds: float) -> list[Times]:
        self._prepare(jobs[0])
        timeout = seconds + 3 * len(jobs) * self._timeout(jobs[0])
        times: list[Times] = self._worker.call("compare", jobs, seconds, timeout=timeout)
        self._cool_down()
        return times

    def peak_flops(self) -> float | None:
        peak: float | None = self._worker.call("peak_flops", timeout=_FIRST_PATIENCE_SECS)
        return peak

    def exclusive(self, seconds: float) -> AbstractContextManager[object]:
        from filelock import FileLock

        deadline = time.monotonic() + seconds

        def acquired(suffix: str) -> AbstractContextManager[object]:
            patience = max(deadline - time.monotonic(), 0) if seconds < math.inf else -1
            return FileLock(self._lock_path.with_suffix(suffix)).acquire(patience, _LOCK_POLL_SECS)

        # Whoever waits holds the place in the queue, so a tuner cannot take the device straight back.
        with acquired(".queue"):
            return acquired(".lock")

    def close(self) -> None:
        self._closed.set()
        self._worker.close()

    def _prepare(self, job: Job) -> None:
        """Inputs and reference values are not the candidate's work, so its timeout does not cover them."""
        self._worker.call("prepare", job)

    def _timeout(self, job: Job) -> float:
        if self._settings.timeout_sec is not None:
            return self._settings.timeout_sec
        if job.key not in self._first_secs:
            return _FIRST_PATIENCE_SECS
        return max(_LEAST_PATIENCE_SECS, _PATIENCE * self._first_secs[job.key])

    def _cool_down(self) -> None:
        self._closed.wait(self._settings.cooldown_sec or 0.0)
