"""Disposable worker processes: an object served in a plain subprocess, and replaced when that dies, hangs or ages."""

from __future__ import annotations

import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from kernsmith.ir.errors import Error, ScheduleError
from kernsmith.tune.trials.errors import DeviceLostError, TrialError

MOST_CALLS = 1500  # Compilers and drivers leak a little with every candidate.
_START_SECS = 120.0
_PARENT_POLL_SECS = 0.2
_MESSAGE_BYTES = 2000
# Idle BLAS and OpenMP threads spin, on the cores that a candidate is being timed on.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class Worker:
    """Calls the methods of `service(*arguments)` in another process, which starts at once and dies with this one.

    `service` is written "module:Class", so that only the worker imports it. One thread calls at a time; any may close.
    """

    def __init__(self, service: str, *arguments: Any) -> None:
        self._greeting = service, arguments
        self._lock = threading.Lock()
        self._closed = False
        self._ready = False
        self._calls = 0
        self._start()

    def call(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        """The method's result. Starting up does not count against the timeout.

        A ScheduleError or a DeviceLostError comes back as one, and all else as a TrialError. The process is kept only
        after a clean refusal, which is any `Error` but a TrialError.
        """
        with self._lock:
            if self._closed:
                raise TrialError("tuning has stopped")
            if self._process.poll() is not None or self._calls >= MOST_CALLS:
                self._discard()
                self._release()
                self._start()
            self._calls += 1
        if not self._ready:
            self._reply(time.monotonic(), _START_SECS)
            self._ready = True
        asked = time.monotonic()
        with suppress(OSError):  # Then it has died, which waiting for its reply finds out.
            self._connection.send((method, arguments))
        return self._reply(asked, timeout)

    def _discard(self) -> None:
        """End the process, whose state is no longer trusted. The next call gets a new one."""
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        """End the process for good. A call in progress fails."""
        with self._lock:
            self._closed = True
            self._discard()

    def __del__(self) -> None:
        # Not in `close`, when another thread may still be reading.
        with suppress(AttributeError):
            self._release()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        self._output = tempfile.TemporaryFile()
        start = f"from {__name__} import serve; serve({theirs.fileno()}, {os.getpid()})"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"import sys; sys.path[:] = sys.argv[1:]; {start}", *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **_ONE_THREAD},
                start_new_session=True,  # Ctrl-C is the parent's to handle.
            )
        self._connection = Connection(ours.detach())
        self._connection.send(self._greeting)
        self._ready, self._calls = False, 0

    def _release(self) -> None:
        self._connection.close()
        self._output.close()

    def _reply(self, asked: float, timeout: float | None) -> Any:
        try:
            # The wait is rounded up to a millisecond, which a very short limit must not gain from.
            if not self._connection.poll(timeout) or (timeout and time.monotonic() - asked > timeout):
                self._discard()
                raise TrialError(f"timed out after {timeout:.3g} s")
            outcome, value = self._connection.recv()
        except (EOFError, OSError):
            raise TrialError(self._post_mortem()) from None
        if outcome == "returned":
            return value
        if outcome == "broke" or not self._ready:
            self._discard()
        raise {"invalid": ScheduleError, "lost": DeviceLostError}.get(outcome, TrialError)(value)

    def _post_mortem(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._discard()
        status = self._process.returncode
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - _MESSAGE_BYTES))
        last_words = self._output.read().decode(errors="replace").strip()
        return f"the worker crashed ({cause})" + (f": {last_words}" if last_words else "")


def serve(descriptor: int, parent: int) -> None:
    """The worker's side: answer calls until the parent goes."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Crashes are expected, and reported through the parent.
    threading.Thread(target=_follow, args=(parent,), daemon=True).start()
    connection = Connection(descriptor)
    service = None
    with suppress(EOFError, ConnectionError):
        while True:
            message = connection.recv_bytes()
            try:
                name, arguments = pickle.loads(message)
                if service is None:
                    module, _, attribute = name.partition(":")
                    service, result = getattr(importlib.import_module(module), attribute)(*arguments), None
                else:
                    result = getattr(service, name)(*arguments)
                reply = pickle.dumps(("returned", result))
            except TrialError as error:
                reply = pickle.dumps(("broke", str(error)))
            except DeviceLostError as error:
                reply = pickle.dumps(("lost", str(error)))
            except Error as error:
                reply = pickle.dumps(("invalid" if isinstance(error, ScheduleError) else "refused", str(error)))
            except Exception as error:
                reply = pickle.dumps(("broke", f"{type(error).__name__}: {error}"))
            connection.send_bytes(reply)
    os._exit(0)


def _follow(parent: int) -> None:
    """Exit when the parent has, even while the main thread is stuck in a kernel."""
    while os.getppid() == parent:
        time.sleep(_PARENT_POLL_SECS)
    os._exit(1)
