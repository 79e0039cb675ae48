"""The runner's worker: loads candidates, checks them and times them, keeping what several can share."""

from __future__ import annotations

import math
import statistics
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import numpy as np

from kernsmith.graph import task_plan, task_sizes
from kernsmith.ir.errors import Error
from kernsmith.ir.expr import Tensor
from kernsmith.ir.graph import Task
from kernsmith.ir.printer import Printer
from kernsmith.ir.reference import fold
from kernsmith.ir.size import Dim
from kernsmith.runtime import Executable
from kernsmith.runtime.device import Timer
from kernsmith.runtime.memory import Array
from kernsmith.runtime.plan import Plan
from kernsmith.targets import Target
from kernsmith.targets.hardware import Cpu, Hardware
from kernsmith.tune.measuring.oracle import Oracle
from kernsmith.tune.measuring.peak import peak_flops
from kernsmith.tune.measuring.roof import bandwidth, gpu_peak_flops
from kernsmith.tune.measuring.stopwatch import Stopwatch, Timed, flush_cpu_caches, in_turns, is_adaptive
from kernsmith.tune.trials.errors import DeviceLostError, TrialError
from kernsmith.tune.trials.runner import EvaluatorConfig, Job, Roof, Times, last_level_cache

Value = TypeVar("Value")
Loaded = TypeVar("Loaded", bound=Timed)

KEPT_BYTES = 256 << 20
_MOST_SIZES = 3
_MOST_COPIES = 256  # Weights so small that more would be needed cost little to fetch, and are left warm.
_FIRST_RUN_EXTRA_SECS = 0.02  # What page faults and sleeping threads may add to a first run.
_ONE_RUN_SECS = 0.2  # A run this long averages the noise by itself.


def typical_sizes(task: Task) -> list[dict[Dim, int]]:
    """The sizes to time a task at, largest first: each size goes through its typical values, or else its range."""
    values = {dim: sorted(dim.typical or _spread(dim), reverse=True) for dim in task_sizes(task)}
    count = min(max(map(len, values.values()), default=1), _MOST_SIZES)
    shares = np.linspace(0, 1, count)
    return [{dim: each[round(share * (len(each) - 1))] for dim, each in values.items()} for share in shares]


def _spread(dim: Dim) -> set[int]:
    low = min(max(dim.min, dim.max // 32, 1), dim.max)
    return {low, math.isqrt(low * dim.max), dim.max}


class Shelf:
    """Keeps the most recently used values, up to a total size. The newest two stay whatever their size."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._items: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], list[Value]]) -> list[Value]:
        if key not in self._items:
            values: list[Any] = make()
            self._items[key] = values, sum(value.nbytes for value in values)
        self._items.move_to_end(key)
        while len(self._items) > 2 and sum(size for _, size in self._items.values()) > self._capacity:
            self._items.popitem(last=False)
        return list(self._items[key][0])


@contextmanager
def _running() -> Iterator[None]:
    """Ends the worker on a failure: the candidate may have written anywhere, or spoilt the device's context."""
    try:
        yield
    except DeviceLostError:
        raise
    except Error as error:
        raise TrialError(str(error)) from None


class Rig(ABC, Generic[Loaded]):
    """All that does not depend on which machine has the device."""

    def __init__(self, hardware: Hardware, config: EvaluatorConfig, alloc_repeat: int) -> None:
        self._hardware, self._config, self._alloc_repeat = hardware, config, alloc_repeat
        self._may_cut = is_adaptive(config) and alloc_repeat == 1
        self._shelf = Shelf(KEPT_BYTES)
        self._peak = 0.0

    @abstractmethod
    def _load(self, plan: Plan, inputs: Sequence[Array], copies: int = 1) -> Loaded: ...

    @abstractmethod
    def _check(self, timer: Loaded, oracle: Oracle) -> None: ...

    @abstractmethod
    def _flush_caches(self) -> None: ...

    def prepare(self, job: Job) -> None:
        self._oracles(job)

    def peak_flops(self) -> float | None:
        return peak_flops(self._hardware, self._load) if isinstance(self._hardware, Cpu) else None

    def roof(self, target: Target, size: int) -> Roof:
        self._peak = self._peak or self.peak_flops() or gpu_peak_flops(target, self._load)
        return Roof(self._peak, bandwidth(target, size, self._load))

    def measure(self, job: Job, best: float) -> Times:
        times: Times = ()
        for _ in range(self._alloc_repeat):
            timers = self._timers(job)
            with _running():
                times += self._checked_times(timers, self._oracles(job), best if self._may_cut else math.inf)
        return times

    def compare(self, jobs: Sequence[Job], seconds: float) -> list[Times]:
        watches = [Stopwatch(self._timers(job), self._config, self._flush_caches) for job in jobs]
        count = None if is_adaptive(self._config) else (self._config.repeat or 1) * self._alloc_repeat
        with _running():
            return in_turns(watches, seconds, count)

    def _checked_times(self, timers: Sequence[Loaded], oracles: Sequence[Oracle], best: float) -> Times:
        first = statistics.fmean(timer.seconds(1) for timer in timers)
        for timer, oracle in zip(timers, oracles, strict=True):
            self._check(timer, oracle)
        if self._may_cut and (first > 2 * best + _FIRST_RUN_EXTRA_SECS or first > _ONE_RUN_SECS):
            return (first,)
        watch = Stopwatch(timers, self._config, self._flush_caches)
        watch.warm(first)
        return watch.times(best)

    def _oracles(self, job: Job) -> list[Oracle]:
        task = job.built.task
        return self._shelf.get(job.key, lambda: [Oracle(task, sizes, job.precision) for sizes in typical_sizes(task)])

    def _timers(self, job: Job) -> list[Loaded]:
        """The candidate, loaded with fresh buffers and poisoned outputs, at each typical size."""
        task, timers = job.built.task, []
        for number, (sizes, oracle) in enumerate(zip(typical_sizes(task), self._oracles(job), strict=True)):
            arrays = dict(zip(task.inputs, oracle.inputs, strict=True))
            constants = {tensor: arrays.pop(tensor) for tensor in task.inputs if tensor in task.constant}
            plan = task_plan(task, job.built.artifact, self._hardware, constants | self._packed(job, number, constants))
            copies = math.ceil(1.25 * last_level_cache(self._hardware) / (sum(c.nbytes for c in plan.constants) or 1))
            markers = [np.empty((size, 0), np.uint8) for size in sizes.values()]
            is_cold = job.cold and 0 < copies <= _MOST_COPIES
            timers.append(self._load(plan, [*arrays.values(), *markers], copies if is_cold else 1))
        return timers

    def _packed(self, job: Job, number: int, constants: Mapping[Tensor, Array]) -> dict[Tensor, Array]:
        """The weights as the candidate wants them. Many candidates want the same, and packing can outlast a trial."""
        task, artifact = job.built.task, job.built.artifact
        used = {buffer for launch in artifact.launches for buffer in launch.buffers}
        wanted = [output for stage in artifact.prepared for output in stage.outputs if output in used]
        recipe = Printer(anonymous=True).function(task.inputs, (), artifact.prepared, wanted)
        arrays = self._shelf.get((job.key, number, recipe), lambda: fold(artifact.prepared, constants, wanted))
        return dict(zip(wanted, arrays, strict=True))


class LocalRig(Rig[Timer]):
    """For a device of this machine."""

    def _load(self, plan: Plan, inputs: Sequence[Array], copies: int = 1) -> Timer:
        return Executable(plan).timer(*inputs, copies=copies)

    def _check(self, timer: Timer, oracle: Oracle) -> None:
        oracle.check(timer.outputs())

    def _flush_caches(self) -> None:
        flush_cpu_caches()
