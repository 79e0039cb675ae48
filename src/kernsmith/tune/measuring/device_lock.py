"""Makes the processes of one machine take turns at a device."""

from __future__ import annotations

import fcntl
import hashlib
import math
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

_POLL_SECS = 0.004


@contextmanager
def device_lock(name: str, seconds: float = math.inf, shared: bool = False) -> Iterator[None]:
    """Holds the device alone, or with others who share it. Raises TimeoutError after waiting for `seconds`."""
    deadline = time.monotonic() + seconds
    # Not in the cache folder: tuners with different ones still share the device.
    path = Path(tempfile.gettempdir(), f"kernsmith-{os.getuid()}-{hashlib.sha256(name.encode()).hexdigest()[:16]}")
    with ExitStack() as held:
        # Whoever waits holds the place in the queue, so a tuner cannot take the device straight back.
        with _locked(path.with_suffix(".queue"), fcntl.LOCK_EX, deadline):
            held.enter_context(_locked(path.with_suffix(".lock"), fcntl.LOCK_SH if shared else fcntl.LOCK_EX, deadline))
        yield


@contextmanager
def _locked(path: Path, mode: int, deadline: float) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        while True:
            try:
                fcntl.flock(descriptor, mode | fcntl.LOCK_NB * (deadline < math.inf))
                break
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise TimeoutError("another tuner holds the device") from None
                time.sleep(_POLL_SECS)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child would otherwise keep it.
        os.close(descriptor)
