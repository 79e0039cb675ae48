"""A processor or an OpenCL device that an agent has opened, with the arrays that were sent to it."""

from __future__ import annotations

import ctypes
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from kernsmith.export.engine import MEANINGS, Device, Status
from kernsmith.export.opencl_driver import OpenClDevice
from kernsmith.ir.errors import Error
from kernsmith.runtime.memory import Array, address_of, bytes_of
from kernsmith.tune.remote.agent import Agent, CallError
from kernsmith.tune.remote.services import NOT_LOADED
from kernsmith.tune.trials.errors import DeviceLostError

KEPT_BYTES = 128 << 20


class RemoteDevice:
    """It lasts for one life of the agent. `choice` is a processor's threads, or a GPU's number."""

    def __init__(self, agent: Agent, choice: int) -> None:
        self.agent, self.life = agent, agent.life
        self._kept: OrderedDict[Hashable, tuple[Array, int]] = OrderedDict()
        record = agent.engine.device(choice=choice)
        if isinstance(record, OpenClDevice):
            record.timed = 1
            record.cache_folder = self.allocate(1)  # An empty name: no candidate is worth keeping.
            agent.write(record.cache_folder, b"\0")
        self.address = self.allocate(ctypes.sizeof(record))
        agent.write(self.address, bytes(record))
        with self.explained():
            agent.later("open_device", self.address, checked=True)
            agent.flush()

    def allocate(self, size: int) -> int:
        if not (address := self.agent.call("allocate", size)):
            raise Error(f"the device cannot spare {size:,} bytes of memory")
        return address

    def kept(self, array: Array) -> int:
        """The address of a copy of an array that never changes. The next call may free it."""
        key = address_of(array), array.shape, array.strides, array.dtype
        if key not in self._kept:
            while self._kept and sum(each.nbytes for each, _ in self._kept.values()) + array.nbytes > KEPT_BYTES:
                self.agent.later("free", self._kept.popitem(last=False)[1][1])
            address = self.allocate(array.nbytes)
            self.agent.write(address, bytes_of(array).data)
            self._kept[key] = array, address  # Holding the array keeps its address from being reused.
        self._kept.move_to_end(key)
        return self._kept[key][1]

    def field(self, field: Any) -> int:
        return self.agent.read_word(self.address + field.offset)

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turns an engine's status into its meaning."""
        try:
            yield
        except CallError as error:
            status, log = error.status, self.field(Device.log)
            reason = f": {self.agent.read_text(log)}" if log else ""
            if status == NOT_LOADED:
                raise DeviceLostError(f"it cannot load code{reason}") from None
            meaning = f"the OpenCL driver reports error {status}" if status < 0 else MEANINGS[Status(status)]
            raise Error(meaning + reason) from None
