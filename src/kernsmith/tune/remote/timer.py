"""A plan that is loaded on a remote device, with buffers of its own, ready to be run and timed."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kernsmith.export.engine import Frame, extents, stored_model
from kernsmith.ir.size import round_up
from kernsmith.runtime.memory import POISON, Array, packed
from kernsmith.runtime.plan import Plan
from kernsmith.runtime.sizing import Sizing
from kernsmith.runtime.words import WORD_BYTES
from kernsmith.targets.processors import CACHE_LINE
from kernsmith.tune.measuring.oracle import Excerpt
from kernsmith.tune.remote.device import RemoteDevice
from kernsmith.tune.remote.protocol import BOX_BYTES

_serials = itertools.count()  # A loader takes a name that it has seen for the library that it has loaded.


class _Image:
    """Bytes that will lie at an address on the device."""

    def __init__(self, address: int) -> None:
        self._address, self.data = address, bytearray()

    def add(self, data: bytes) -> int:
        address = self._address + len(self.data)
        self.data += data.ljust(round_up(len(data), WORD_BYTES), b"\0")
        return address

    def table(self, values: Sequence[int]) -> int:
        return self.add(np.array(values, "<i8").tobytes())

    def text(self, text: str) -> int:
        return self.add(text.encode() + b"\0")


class _Layout(NamedTuple):
    """An image, and the addresses of its parts."""

    data: bytearray
    frame: int
    ends: int
    path: int
    library: int
    handle: int  # Of the library, once it is loaded.


class RemoteTimer:
    """`library` holds a processor's kernels. Inputs and constants are kept for other plans, and must never change."""

    def __init__(
        self, device: RemoteDevice, plan: Plan, library: bytes, inputs: Sequence[Array], copies: int = 1
    ) -> None:
        self._device, self._agent, self._plan = device, device.agent, plan
        self._sizing, self._path = Sizing(plan, [array.shape for array in inputs]), f"./{next(_serials)}.so"

        given = [*inputs, *[None] * len(plan.results), *plan.constants * copies]
        sizes = [size for _, _, size in self._sizing.inputs + self._sizing.results]
        sizes += [constant.nbytes for constant in plan.constants * copies]
        offsets, total = packed(sizes, CACHE_LINE)
        # Laid out twice, since its length is needed to get its address.
        self._block = device.allocate(total + len(self._laid_out(0, offsets, copies, library).data))
        self._addresses = [self._block + offset for offset in offsets]
        for address, size, array in zip(self._addresses, sizes, given, strict=True):
            if array is None:
                self._agent.later("memset", address, POISON, size)
            elif size:
                self._agent.later("memcpy", address, device.kept(array), size)
        self._layout = layout = self._laid_out(self._block + total, self._addresses, copies, library)
        self.frame = layout.frame
        self._agent.write(self._block + total, layout.data)
        if library:
            self._agent.later(
                "load", self.frame, layout.path, layout.library, len(library), layout.handle, checked=True
            )
        self._agent.later("open_frame", self.frame, checked=True)
        self._agent.later("resize", self.frame, checked=True)
        self._agent.later("bind", self.frame, layout.ends, plan.first_constant, checked=True)

    def _laid_out(self, address: int, buffers: Sequence[int], copies: int, library: bytes) -> _Layout:
        plan, image = self._plan, _Image(address)
        end_count, count = plan.first_constant, len(plan.constants)
        constants = [buffers[end_count + count * copy :][:count] for copy in range(copies)]
        record = self._agent.engine.frame(
            device=self._device.address,
            model=stored_model(plan, image, constants, function=lambda _: 0),
            numbers=image.table([self._sizing.value(extent) for extent in extents(plan)]),
        )
        frame, ends = image.add(bytes(record)), image.table(buffers[:end_count])
        return _Layout(image.data, frame, ends, image.text(self._path), image.add(library), image.table([0]))

    def seconds(self, number: int = 1) -> float:
        with self._device.explained():
            self._agent.later("launch", self.frame, number, checked=True)
            return self._agent.read_word(self.frame + Frame.nanoseconds.offset) * 1e-9 / number

    def excerpts(self, positions: Sequence[Array | None]) -> list[Excerpt]:
        """Of each result, the elements at these flat positions, or all. The rest never crosses the connection."""
        with self._device.explained():
            self._agent.later("collect", self.frame, self._layout.ends, checked=True)
            return [self._excerpt(number, wanted) for number, wanted in enumerate(positions)]

    def _excerpt(self, number: int, positions: Array | None) -> Excerpt:
        agent, address = self._agent, self._addresses[self._plan.result_slots[number]]
        shape, dtype, size = self._sizing.results[number]
        if positions is None:
            return Excerpt(np.frombuffer(agent.read(address, size), dtype).reshape(shape), None)
        width, table, parts = dtype.itemsize, self._device.kept(positions), []
        for start in range(0, positions.size, BOX_BYTES // width):
            count = min(positions.size - start, BOX_BYTES // width)
            agent.later("gather", agent.outbox, address, table + start * WORD_BYTES, count, width)
            if not start:
                agent.later("find_poison", address, size // width, width)
            parts.append(agent.flush(count * width))
        values, hole = np.frombuffer(b"".join(data for _, data in parts), dtype), parts[0][0]
        return Excerpt(values.reshape(positions.shape), hole if hole < size // width else None)

    def close(self) -> None:
        self._agent.later("close_frame", self.frame)
        self._agent.later("unload", self._layout.handle)
        self._agent.later("free", self._block)
