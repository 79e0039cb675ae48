"""Builders, which turn candidates into machine code."""

from __future__ import annotations

import queue
from abc import ABC, abstractmethod
from dataclasses import dataclass

from kernsmith.ir.artifact import Artifact
from kernsmith.ir.graph import Task
from kernsmith.ir.program import Program
from kernsmith.targets import Target
from kernsmith.targets.local_cpu import usable_threads
from kernsmith.tune.settings import check_count, check_seconds
from kernsmith.tune.trials.worker import Worker

MOST_WORKERS = 32  # The one process that proposes candidates cannot keep more busy.


@dataclass(frozen=True)
class Built:
    """An artifact, with the copy of the task whose tensors it refers to."""

    task: Task
    artifact: Artifact


class Workshop(ABC):
    """A builder at work for one call of `tune`."""

    width: int  # How many threads call `build` at once.

    @abstractmethod
    def build(self, task: Task, program: Program) -> Built:
        """Raises TrialError with the compiler's message."""

    @abstractmethod
    def close(self) -> None:
        """Release everything and make builds in progress fail. It may be called twice, and from any thread."""


class Builder(ABC):
    @abstractmethod
    def open(self, target: Target) -> Workshop:
        """Start up without waiting: the module is partitioned meanwhile."""


@dataclass(frozen=True)
class LocalBuilder(Builder):
    """Builds in `max_workers` processes, by default one for each core. A build may take `timeout_sec`."""

    max_workers: int | None = None
    timeout_sec: float = 30.0

    def __post_init__(self) -> None:
        check_count("max_workers", self.max_workers, least=1)
        check_seconds("timeout_sec", self.timeout_sec, positive=True)

    def open(self, target: Target) -> Workshop:
        return _LocalWorkshop(target, self.max_workers or min(usable_threads(), MOST_WORKERS), self.timeout_sec)


class _LocalWorkshop(Workshop):
    def __init__(self, target: Target, width: int, timeout: float) -> None:
        self.width, self._timeout = width, timeout
        self._workers = [Worker(f"{__name__}:BuildService", target) for _ in range(width)]
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def build(self, task: Task, program: Program) -> Built:
        worker = self._idle.get()
        try:
            built: Built = worker.call("build", task, program, timeout=self._timeout)
        finally:
            self._idle.put(worker)
        return built

    def close(self) -> None:
        for worker in self._workers:
            worker.close()


class BuildService:
    """Runs in a worker, since LLVM ends the process on some faults."""

    def __init__(self, target: Target) -> None:
        from kernsmith.build import build

        self._target, self._build = target, build

    def build(self, task: Task, program: Program) -> Built:
        return Built(task, self._build(program, self._target))
