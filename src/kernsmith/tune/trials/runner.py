"""Runners, which check and time built candidates on a device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from kernsmith.ir.errors import Error
from kernsmith.targets import Target
from kernsmith.targets.hardware import Cpu, Hardware
from kernsmith.tune.settings import check_count, check_seconds
from kernsmith.tune.trials.builder import Built

if TYPE_CHECKING:
    from kernsmith.tune.trials.fleet import Farm

Times: TypeAlias = tuple[float, ...]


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


class Roof(NamedTuple):
    """What a device can do in a second: float32 operations, and bytes moved."""

    flops: float
    bandwidth: float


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

    def roof(self, size: int) -> Roof | None:
        """The device's limits for data of so many bytes, if known. They are shown, and do not steer the search."""
        return None

    def exclusive(self, seconds: float) -> AbstractContextManager[object]:
        """Keeps other tuners off the device. Raises TimeoutError if one holds it for longer than `seconds`."""
        return nullcontext()


class Runner(ABC):
    @abstractmethod
    def open(self, target: Target) -> Bench | Farm:
        """Start up without waiting: the module is partitioned meanwhile."""

    def target(self, spec: str = "cpu", threads: int | None = None, **limits: Any) -> Target:
        """The target that `ks.Target` would give on the machine where candidates run."""
        return Target(spec, threads, **limits)


@dataclass(frozen=True, kw_only=True)
class DeviceRunner(Runner):
    """The settings that every built-in runner takes.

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


@dataclass(frozen=True, kw_only=True)
class LocalRunner(DeviceRunner):
    """Runs on this machine, in a process of its own."""

    def open(self, target: Target) -> Bench:
        from kernsmith.tune.measuring.bench import RigBench

        return RigBench(target, self, "kernsmith.tune.measuring.rig:LocalRig")


def runner_at(url: str, **settings: Any) -> DeviceRunner:
    """The runner for "local", for a device's URL, or for the URL of a cluster and a key."""
    scheme = url.partition("://")[0]
    if url == "local":
        return LocalRunner(**settings)
    if scheme in ("ssh", "adb"):
        from kernsmith.tune.remote.runner import RemoteRunner

        return RemoteRunner(url, **settings)
    if scheme in ("tcp", "tls"):
        from kernsmith.tune.cluster import DaskRunner

        return DaskRunner.at(url, **settings)
    raise Error(f"unknown runner {url!r}: use local, ssh://USER@HOST:PORT, adb://SERIAL or tls://HOST:PORT/KEY")
