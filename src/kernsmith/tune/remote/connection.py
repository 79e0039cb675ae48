"""A byte stream to a program on a device, which notices when the other end is gone or silent."""

from __future__ import annotations

import os
import select
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress

from kernsmith.tune.trials.errors import DeviceLostError

SILENCE_SECS = 30.0  # An agent at work speaks every second.

_CLOSING_SECS = 2.0
_MESSAGE_BYTES = 2000


class Connection:
    """The standard input and output of a command. A stream that fails raises ConnectionError."""

    def __init__(self, command: Sequence[str]) -> None:
        self._messages = tempfile.TemporaryFile("a+b", buffering=0)
        try:
            self._process = subprocess.Popen(
                command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._messages
            )
        except OSError as error:
            self._messages.close()
            raise DeviceLostError(
                f"cannot run {command[0]} ({error.strerror}): install it, or add it to PATH"
            ) from None
        assert self._process.stdin is not None and self._process.stdout is not None
        self._sent, self._received = self._process.stdin, self._process.stdout
        os.set_blocking(self._sent.fileno(), False)

    def send(self, data: bytes | bytearray) -> None:
        rest = memoryview(data)
        while rest:
            self._wait(self._sent.fileno(), select.POLLOUT)
            try:
                rest = rest[os.write(self._sent.fileno(), rest) :]
            except BrokenPipeError:
                raise self._ended() from None

    def receive(self, count: int) -> bytes:
        parts = []
        while count:
            self._wait(self._received.fileno(), select.POLLIN)
            if not (part := os.read(self._received.fileno(), count)):
                raise self._ended()
            parts.append(part)
            count -= len(part)
        return b"".join(parts)

    def receive_until(self, mark: bytes) -> bytes:
        """All that comes before the mark."""
        text = bytearray()
        while not text.endswith(mark):
            text += self.receive(1)
        return bytes(text.removesuffix(mark))

    def last_words(self) -> str:
        """The end of what has come on standard error since this was last asked."""
        self._messages.seek(max(0, self._messages.seek(0, os.SEEK_END) - _MESSAGE_BYTES))
        text = self._messages.read().decode(errors="replace").strip()
        self._messages.truncate(0)
        return text

    def close(self) -> None:
        """The end of its input tells the other side to clean up and leave."""
        self._sent.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLOSING_SECS)
        self._process.kill()
        self._process.wait()
        self._received.close()
        self._messages.close()

    def _wait(self, descriptor: int, event: int) -> None:
        poll = select.poll()
        poll.register(descriptor, event)
        if not poll.poll(1000 * SILENCE_SECS):
            raise ConnectionError(f"it was silent for {SILENCE_SECS:g} s")

    def _ended(self) -> ConnectionError:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLOSING_SECS)
        return ConnectionError(self.last_words() or "the connection closed")
