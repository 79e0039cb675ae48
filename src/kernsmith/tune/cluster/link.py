"""A tuner's connection to a Dask scheduler: which workers are there, and requests that end when theirs goes."""

from __future__ import annotations

import asyncio
import pickle
import threading
import time
import uuid
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, NamedTuple

from kernsmith.ir.errors import Error, missing_extra
from kernsmith.tune.cluster import host
from kernsmith.tune.trials.errors import DeviceLostError, TrialError

PATIENCE_SECS = 10.0  # For a new worker when none is left. A nanny restarts its own in a few seconds.
_CONNECT_SECS = 5
_ROLL_CALL_SECS = 0.5
_SILENT_SCHEDULER_SECS = 30
_SILENT_WORKER_SECS = 60  # Far more than the time between a worker's heartbeats.
_FAREWELL_SECS = 2
_BEFORE_BUILDS = 1  # A priority: a device must not wait behind its worker's queue of builds.


class Member(NamedTuple):
    address: str
    name: str
    threads: int
    keys: tuple[str, ...]


def _keys(resources: dict[str, float]) -> tuple[str, ...]:
    return tuple(key for key, amount in resources.items() if amount >= 1)


class _EventLoop:
    """Runs in a thread until it is stopped.

    Dask's own does not serve. After a failed connection it runs on until the client is collected, and is then stopped
    under a lock that a starting client holds, so that the two can deadlock.
    """

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="kernsmith-events", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop):
            self.loop.run_forever()

    def stop(self) -> None:
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join(_FAREWELL_SECS)


class Link:
    """Any thread may ask or close. A key that no worker offers is refused at once: Dask would wait for ever."""

    def __init__(self, address: str, key: str, security: Any) -> None:
        try:
            import distributed
        except ImportError:
            raise Error(missing_extra("a cluster", "cluster")) from None
        self._address, self._key, self.session = address, key, uuid.uuid4().hex
        self._closed, self._closing = threading.Event(), threading.Lock()
        self.outage, self._cut_off = "", f"lost the connection to the scheduler at {address}"
        connect: Any = distributed.Client
        self._events = _EventLoop()

        async def connected() -> Any:
            settings = {"timeout": _CONNECT_SECS, "security": security, "set_as_default": False}
            client = connect(address, asynchronous=True, **settings)
            try:
                return await client
            except Exception:
                await client.close()
                raise

        try:
            self._client = self._spawned(connected).result()
        except (OSError, ValueError, RuntimeError, TypeError) as error:
            self._events.stop()
            raise Error(
                f"cannot reach a Dask scheduler at {address}: {error.__cause__ or error}. "
                "Check the address, that `dask scheduler` runs there, and the TLS files"
            ) from None
        self.members = self._roll_call()
        if not self.offering:
            offered = sorted({key for member in self.members for key in member.keys})
            self.close()
            if self.outage:
                raise DeviceLostError(self.outage)
            raise Error(
                f"no worker at {address} offers the key {key!r}. On offer: {', '.join(map(repr, offered)) or 'none'}. "
                f"Start one with: dask worker {address} --resources {key}=1"
            )
        threading.Thread(target=self._watch, name="kernsmith-cluster", daemon=True).start()

    @property
    def offering(self) -> list[Member]:
        return [member for member in self.members if self._key in member.keys and not self.outage]

    def ask(
        self,
        member: Member | None,
        service: Callable[..., Any],
        *request: Any,
        abandoned: threading.Event | None = None,
    ) -> Any:
        """Call a function of `host` with a member's device held, or with None wherever there is a free thread."""
        from cloudpickle import dumps

        where = {"workers": [member.address], "resources": {self._key: 1}, "priority": _BEFORE_BUILDS} if member else {}
        # As bytes, since Dask would search a program for futures, and copy shared nodes apart.
        message, name = dumps((service, request)), f"kernsmith_{service.__name__}-{uuid.uuid4().hex}"

        async def exchange() -> Any:
            task = self._client.submit(host.serve, message, key=name, **where)
            try:
                return await task
            finally:
                task.release()

        try:
            result = pickle.loads(self._awaited(exchange, member, abandoned or self._closed))
        except Error:
            raise
        except Exception as error:
            raise self._blamed(member, error) from None
        if isinstance(result, Error):
            raise result
        return result

    def ask_any(self, service: Callable[..., Any], *request: Any) -> Any:
        """The answer of the first member with the key whose device can be reached."""
        loss = DeviceLostError(f"every worker with the key {self._key!r} has left")
        for member in self.offering:
            try:
                return self.ask(member, service, *request)
            except DeviceLostError as error:
                loss = error
        raise loss

    def close(self) -> None:
        with self._closing:
            if self._closed.is_set():
                return
            self._closed.set()
            # A worker that misses this ends the session by itself, later.
            with suppress(Exception):
                addresses = [member.address for member in self.members]
                self._spawned(lambda: self._client.run(host.end, self.session, workers=addresses)).result(
                    _FAREWELL_SECS
                )
            with suppress(OSError):
                self._spawned(lambda: self._client.close(_FAREWELL_SECS)).result()
            self._events.stop()

    def _spawned(self, start: Callable[[], Awaitable[Any]]) -> Future[Any]:
        """Run on the event loop, where the client's methods give awaitables.

        A blocking client does not serve: a call that times out cancels the transfer that is under way.
        """

        async def awaiting() -> Any:
            return await start()

        return asyncio.run_coroutine_threadsafe(awaiting(), self._events.loop)

    def _awaited(self, start: Callable[[], Awaitable[Any]], member: Member | None, abandoned: threading.Event) -> Any:
        reply = self._spawned(start)
        try:
            while not (abandoned.is_set() or self._closed.is_set()):
                if wait([reply], _ROLL_CALL_SECS).done:
                    return reply.result()
                if self.outage:
                    raise DeviceLostError(self.outage)
                if member is not None and member not in self.members:
                    raise DeviceLostError(f"the worker {member.name} has left the cluster at {self._address}")
            raise TrialError("tuning has stopped")
        finally:
            reply.cancel()

    def _blamed(self, member: Member | None, error: Exception) -> Error:
        from distributed.comm.core import CommClosedError

        if self._closed.is_set():
            return TrialError("tuning has stopped")
        if self._client.status != "running" or isinstance(error, CommClosedError):
            self.outage = self._cut_off
            return DeviceLostError(self.outage)
        who = f"the worker {member.name}" if member else "a worker"
        return DeviceLostError(
            f"{who} failed ({type(error).__name__}: {error}). See its log, and check that it has this kernsmith"
        )

    def _roll_call(self) -> list[Member]:
        try:
            identity = self._spawned(lambda: self._client.scheduler.identity(n_workers=-1))
            workers = identity.result(_SILENT_SCHEDULER_SECS)["workers"]
        except Exception:
            self.outage = self._cut_off
            return []
        latest = max((worker["last_seen"] for worker in workers.values()), default=0)
        return [
            Member(address, str(each["name"]), each["nthreads"], _keys(each["resources"]))
            for address, each in workers.items()
            if latest - each["last_seen"] < _SILENT_WORKER_SECS
        ]

    def _watch(self) -> None:
        last_seen = time.monotonic()
        while not (self.outage or self._closed.wait(_ROLL_CALL_SECS)):
            members = self._roll_call()
            if self._closed.is_set():
                return
            self.members = members
            if self.members:
                last_seen = time.monotonic()
            elif not self.outage and time.monotonic() - last_seen > PATIENCE_SECS:
                self.outage = f"every worker has left the cluster at {self._address}"
