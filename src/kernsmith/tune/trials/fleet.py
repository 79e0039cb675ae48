"""The builders and devices of one call of `tune`, and the threads that keep them at work."""

from __future__ import annotations

import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from kernsmith.ir.graph import Task
from kernsmith.ir.program import Program
from kernsmith.targets import Target
from kernsmith.tune.trials.builder import Builder, Built, Workshop
from kernsmith.tune.trials.errors import DeviceLostError
from kernsmith.tune.trials.runner import Bench

Result = TypeVar("Result")

_MOST_DEVICES = 1024
_GLANCE_SECS = 0.25  # How soon a device that has joined is noticed.


class Farm(ABC):
    """Many devices of one kind, which may come and go: what a runner gives in place of one Bench."""

    @property
    def patience(self) -> float:
        """How long to wait for a new device when none is left."""
        return 0.0

    @abstractmethod
    def benches(self) -> Sequence[Bench]:
        """The devices that are there now. It is called often, and a device keeps its Bench while it stays."""

    @abstractmethod
    def close(self) -> None:
        """Release everything and make calls in progress fail. It may be called twice, and from any thread."""

    def workshop(self, builder: Builder, target: Target) -> Workshop:
        """The builder at work, perhaps on the farm's own machines."""
        return builder.open(target)


def _done_here(work: Callable[[], Result]) -> Future[Result]:
    future: Future[Result] = Future()
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)
    return future


class Fleet:
    """A device does one piece of work at a time, and is idle again once that is collected. One thread calls this."""

    def __init__(self, builder: Builder, devices: Bench | Farm, target: Target) -> None:
        self._devices = devices
        self.workshop = devices.workshop(builder, target) if isinstance(devices, Farm) else builder.open(target)
        self.shares_cores = isinstance(devices, Bench) and devices.shares_cores
        self._builders = ThreadPoolExecutor(self.workshop.width, "kernsmith-build")
        self._operators = ThreadPoolExecutor(_MOST_DEVICES, "kernsmith-device")
        self._busy: dict[Future[Any], Bench] = {}
        self._turns: dict[Bench, int] = {}
        self._count = itertools.count()
        self._lost: set[Bench] = set()
        self._last_loss, self._last_seen = "every device has left", time.monotonic()
        self.stopped = False

    @property
    def benches(self) -> list[Bench]:
        present = self._devices.benches() if isinstance(self._devices, Farm) else [self._devices]
        return [bench for bench in present if bench not in self._lost]

    @property
    def is_busy(self) -> bool:
        return bool(self._busy)

    def idle(self) -> list[Bench]:
        """The longest rested first. Raises DeviceLostError once no device is left, or can be expected."""
        benches, busy = self.benches, set(self._busy.values())
        patience = self._devices.patience if isinstance(self._devices, Farm) else 0.0
        if benches or busy or self.stopped:
            self._last_seen = time.monotonic()
        elif time.monotonic() - self._last_seen >= patience:
            raise DeviceLostError(f"{self._last_loss}. Every finished trial is kept: tune again to go on from there")
        return sorted((bench for bench in benches if bench not in busy), key=lambda each: self._turns.get(each, -1))

    def build(self, task: Task, program: Program) -> Future[tuple[Built, float]]:
        """The artifact, and the seconds that it took."""

        def timed() -> tuple[Built, float]:
            started = time.monotonic()
            return self.workshop.build(task, program), time.monotonic() - started

        return self._builders.submit(timed)

    def start(self, bench: Bench, work: Callable[[], Result], patience: float) -> Future[Result]:
        """Run work with other tuners kept off the device.

        Where the device `shares_cores`, nothing else may run meanwhile: the caller holds it, and does the work at once.
        """

        def alone() -> Result:
            with bench.exclusive(max(patience, 0.0)):
                return work()

        future = _done_here(work) if self.shares_cores else self._operators.submit(alone)
        self._busy[future] = bench
        return future

    def collect(self, future: Future[Result]) -> Result:
        """Wait for work's result. A device that was lost is not used again."""
        bench = self._busy.pop(future)
        self._turns[bench] = next(self._count)
        try:
            return future.result()
        except DeviceLostError as error:
            self._lost.add(bench)
            self._last_loss = str(error).rstrip(".")
            raise

    def abandon_busy(self) -> None:
        """Forget the work in progress, and use its devices no more."""
        self._lost.update(self._busy.values())
        self._busy.clear()

    def await_any(self, builds: Iterable[Future[Any]] = (), seconds: float = _GLANCE_SECS) -> None:
        """Wait, briefly, for a device or one of the builds to be done."""
        wait([*self._busy, *builds] or [Future()], min(max(seconds, 0.0), _GLANCE_SECS), FIRST_COMPLETED)

    def stop(self) -> None:
        """Make all work fail. It may be called twice, and from any thread."""
        self.stopped = True
        self.workshop.close()
        self._devices.close()

    def close(self) -> None:
        self.stop()
        self._builders.shutdown(cancel_futures=True)
        self._operators.shutdown(wait=False)  # One may be queueing for a device that another tuner holds.
