"""The host's side of an agent: it queues calls, and sends them together when an answer is needed."""

from __future__ import annotations

import os
import signal
import struct
from contextlib import suppress

from kernsmith.export.engine import Engine
from kernsmith.ir.errors import Error
from kernsmith.ir.size import round_up
from kernsmith.runtime.words import WORD_BYTES
from kernsmith.tune.remote.connection import Connection
from kernsmith.tune.remote.protocol import ARGUMENTS, BOX_BYTES, GREETING, Outcome
from kernsmith.tune.remote.services import LIBRARY_FUNCTIONS, services

_COMMAND, _REQUEST, _REPLY = struct.Struct(f"<{2 + ARGUMENTS}q"), struct.Struct("<4q"), struct.Struct("<3q")
_FOR_EVER_SECS = 1e9


class CallError(Error):
    """A checked call returned a status other than zero."""

    def __init__(self, status: int) -> None:
        super().__init__(f"a call on the device failed with status {status}")
        self.status = status


class Agent:
    """A function is a name or an address. After a crash, which raises Error, and after a timeout, which raises
    TimeoutError, the agent has a new `life` in which all that was made before is gone.
    """

    def __init__(self, connection: Connection, engine: Engine) -> None:
        self.engine = engine
        self.life = 0
        self._connection = connection
        self._data, self._commands = bytearray(), bytearray()
        self.allow(_FOR_EVER_SECS)
        names = [*LIBRARY_FUNCTIONS, *services(engine)]
        connection.receive_until(GREETING)
        greeting = struct.Struct(f"<{2 + len(names)}q")
        self._inbox, self.outbox, *addresses = greeting.unpack(connection.receive(greeting.size))
        self._functions = dict(zip(names, addresses, strict=True))

    def allow(self, seconds: float) -> None:
        """Limit the time of all calls from now on. It is the device that counts, so a slow link uses none."""
        self._nanoseconds = int(min(seconds, _FOR_EVER_SECS) * 1e9)

    def restart(self) -> None:
        """Begin a new life, and drop the queued calls."""
        self._data, self._commands = bytearray(), bytearray()
        with suppress(Error):
            self.call("_exit", 0)

    def later(self, function: str | int, *arguments: int, checked: bool = False) -> None:
        if self._room() < _COMMAND.size:
            self.flush()
        address = self._functions[function] if isinstance(function, str) else function
        self._commands += _COMMAND.pack(address, checked, *arguments, *[0] * (ARGUMENTS - len(arguments)))

    def call(self, function: str | int, *arguments: int) -> int:
        self.later(function, *arguments)
        return self.flush()[0]

    def write(self, address: int, data: bytes | bytearray | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            if self._room() <= _COMMAND.size:
                self.flush()
            part, source = rest[: self._room() - _COMMAND.size], self._inbox + len(self._data)
            self._data += part
            self._data += bytes(round_up(len(part), WORD_BYTES) - len(part))
            self.later("memcpy", address, source, len(part))
            address, rest = address + len(part), rest[len(part) :]

    def read(self, address: int, size: int) -> bytes:
        parts = []
        for start in range(0, size, BOX_BYTES):
            count = min(size - start, BOX_BYTES)
            self.later("memcpy", self.outbox, address + start, count)
            parts.append(self.flush(count)[1])
        return b"".join(parts)

    def read_word(self, address: int) -> int:
        return int.from_bytes(self.read(address, WORD_BYTES), "little", signed=True)

    def read_text(self, address: int) -> str:
        return self.read(address, self.call("strlen", address)).decode(errors="replace").strip()

    def flush(self, reply_bytes: int = 0) -> tuple[int, bytes]:
        """Make the queued calls. Gives the last one's result, and the start of the outbox."""
        header = _REQUEST.pack(len(self._data), len(self._commands) // _COMMAND.size, reply_bytes, self._nanoseconds)
        request, self._data, self._commands = header + self._data + self._commands, bytearray(), bytearray()
        self._connection.send(request)
        outcome = Outcome.WORKING
        while outcome == Outcome.WORKING:
            outcome, value, nanoseconds = _REPLY.unpack(self._connection.receive(_REPLY.size))
        self._nanoseconds = max(0, self._nanoseconds - nanoseconds)
        if outcome == Outcome.DONE:
            return value, self._connection.receive(reply_bytes)
        if outcome == Outcome.FAILED:
            raise CallError(value)
        if outcome not in (Outcome.CRASHED, Outcome.TIMED_OUT):
            raise ConnectionError("something other than the agent wrote to the connection")
        self.life += 1
        if outcome == Outcome.TIMED_OUT:
            raise TimeoutError
        status, last_words = os.waitstatus_to_exitcode(value), self._connection.last_words()
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        raise Error(f"the agent crashed ({cause})" + (f": {last_words}" if last_words else ""))

    def _room(self) -> int:
        return BOX_BYTES - len(self._data) - len(self._commands)
