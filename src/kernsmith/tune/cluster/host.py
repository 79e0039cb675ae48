"""What runs on a Dask worker: each tuner's bench and builders, kept between its requests."""

from __future__ import annotations

import asyncio
import pickle
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from kernsmith.ir.errors import Error
from kernsmith.ir.graph import Task
from kernsmith.ir.program import Program
from kernsmith.targets import Target
from kernsmith.tune.measuring.device_lock import device_lock
from kernsmith.tune.trials.builder import Built, LocalBuilder, Workshop
from kernsmith.tune.trials.errors import DeviceLostError, TrialError
from kernsmith.tune.trials.runner import Bench

if TYPE_CHECKING:
    from kernsmith.tune.cluster.runner import DaskRunner

# A tuner that was killed says no farewell. One that was only quiet gets new processes with its next request.
IDLE_SECS = 30.0


@dataclass
class _Session:
    bench: Bench | None = None
    workshop: Workshop | None = None
    requests: int = 0  # In progress.
    last_used: float = field(default_factory=time.monotonic)
    ended: bool = False
    opening: threading.Lock = field(default_factory=threading.Lock)

    def close(self) -> None:
        with self.opening:
            self.ended = True
            for part in (self.bench, self.workshop):
                if part is not None:
                    part.close()


class _Host:
    """One worker's sessions. Several workers may share a process."""

    def __init__(self) -> None:
        self.device = threading.Lock()
        self._sessions: dict[str, _Session] = {}
        self._lock = threading.Lock()

    @contextmanager
    def session(self, name: str) -> Iterator[_Session]:
        with self._lock:
            if name not in self._sessions:
                self._sessions[name] = _Session()
                threading.Thread(target=self._expire, args=[name], name="kernsmith-session", daemon=True).start()
            session = self._sessions[name]
            session.requests += 1
        try:
            yield session
        finally:
            with self._lock:
                session.requests, session.last_used = session.requests - 1, time.monotonic()

    def _expire(self, name: str) -> None:
        session = self._sessions[name]
        while name in self._sessions and self._sessions[name] is session:
            time.sleep(IDLE_SECS / 10)
            with self._lock:
                if not session.requests and time.monotonic() - session.last_used > IDLE_SECS:
                    del self._sessions[name]
        session.close()


_hosts: dict[str, _Host] = {}


def serve(message: bytes) -> bytes:
    """The Dask task. An `Error` is an answer, which Dask need not log as a failure."""
    from distributed import get_worker

    service, request = pickle.loads(message)
    try:
        return pickle.dumps(service(get_worker(), *request))
    except Error as error:
        return pickle.dumps(error)


def describe(worker: Any, runner: DaskRunner, spec: str, threads: int | None, limits: dict[str, Any]) -> Target:
    return runner.offered().target(spec, threads, **limits)


def use_device(
    worker: Any, name: str, runner: DaskRunner, target: Target, method: str, arguments: tuple[Any, ...]
) -> tuple[str, Any]:
    """The device's name, and the result of a method of its bench or else the TrialError."""
    from distributed import secede

    # Waiting for a device takes none of the threads that the worker has for builds.
    secede()  # type: ignore[no-untyped-call]
    host = _host_of(worker)
    with host.device, host.session(name) as session:
        with _opening(session):
            bench = session.bench = session.bench or _bench_for(worker, runner, target)
        try:
            with bench.exclusive(float("inf")):
                return bench.device, getattr(bench, method)(*arguments)
        except TrialError as error:
            return bench.device, error


def build(worker: Any, name: str, builder: LocalBuilder, target: Target, task: Task, program: Program) -> Built:
    threads = worker.state.nthreads
    # The shared lock keeps builds off this machine's processor while any worker or tuner times a candidate on it.
    with _host_of(worker).session(name) as session, device_lock("cpu", shared=True):
        with _opening(session):
            width = min(threads, builder.max_workers or threads)
            workshop = session.workshop = session.workshop or replace(builder, max_workers=width).open(target)
        return workshop.build(task, program)


async def end(name: str, dask_worker: Any) -> None:
    with _host_of(dask_worker).session(name) as session:
        await asyncio.to_thread(session.close)


def _host_of(worker: Any) -> _Host:
    return _hosts.setdefault(worker.id, _Host())


@contextmanager
def _opening(session: _Session) -> Iterator[None]:
    with session.opening:
        if session.ended:
            raise TrialError("tuning has stopped")
        yield


def _bench_for(worker: Any, runner: DaskRunner, target: Target) -> Bench:
    try:
        bench = runner.offered().open(target)
        if not isinstance(bench, Bench):
            bench.close()
            raise Error("KERNSMITH_DEVICE must name one device, not a cluster")
    except Error as error:
        raise DeviceLostError(f"the worker {worker.name} cannot open its device: {error}") from None
    return bench
