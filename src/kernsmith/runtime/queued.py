"""What the devices that take host arrays through a queue have in common: OpenCL and WebGPU."""

from __future__ import annotations

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kernsmith.ir.errors import Error
from kernsmith.runtime.guards import MarginFrame
from kernsmith.runtime.memory import Array, bytes_of, poisoned
from kernsmith.runtime.plan import Plan
from kernsmith.runtime.sizing import Sizing


class QueuedDevice(ABC):
    """`process` started the driver, which is named `api` and raises `failures`."""

    constants: list[Any]

    def __init__(self, plan: Plan, api: str, process: int, failures: tuple[type[Exception], ...]) -> None:
        self.plan = plan
        self.slots = [[plan.slot(place) for place in step.places] for step in plan.steps]
        self._api, self._process, self._failures = api, process, failures

    @contextlib.contextmanager
    def driver_errors(self) -> Iterator[None]:
        if os.getpid() != self._process:
            raise Error(f"{self._api} does not survive fork: start the process with 'spawn', or use the CPU target")
        try:
            yield
        except self._failures as error:
            raise Error(f"the {self._api} driver reports: {error}") from None

    @abstractmethod
    def uploaded(self, array: Array) -> Any:
        """A new buffer that holds the array."""

    @abstractmethod
    def frame(self) -> QueuedFrame: ...

    def guarded_frame(self) -> MarginFrame:
        return MarginFrame(self.plan, self.frame().run_padded)


class QueuedFrame(ABC):
    """A buffer for every slot, bound to the plan's steps."""

    def __init__(self, device: QueuedDevice) -> None:
        self.device = device
        self.buffers: list[Any] = []
        self._sizing: Sizing | None = None

    @abstractmethod
    def allocated(self, sizing: Sizing) -> list[Any]:
        """A buffer for each slot."""

    @abstractmethod
    def bind(self, sizing: Sizing, buffers: list[Any]) -> None: ...

    @abstractmethod
    def enqueue(self, sizing: Sizing) -> Any:
        """Start one run of the steps."""

    @abstractmethod
    def write(self, buffer: Any, content: Array) -> None: ...

    @abstractmethod
    def read(self, buffer: Any, content: Array) -> None:
        """Fill the bytes, once all that was enqueued has run."""

    @abstractmethod
    def run_padded(self, sizing: Sizing, blocks: list[Array]) -> None:
        """As `MarginFrame` asks."""

    def upload(self, sizing: Sizing, arrays: Sequence[Array]) -> None:
        """Fill the first slots."""
        if sizing is not self._sizing:
            self.buffers = self.allocated(sizing)
            self.bind(sizing, self.buffers)
            self._sizing = sizing
        for buffer, array in zip(self.buffers, arrays, strict=False):
            if array.size:
                self.write(buffer, bytes_of(array))

    def download(self, results: Sequence[Array]) -> None:
        for result, slot in zip(results, self.device.plan.result_slots, strict=False):
            if result.size:
                self.read(self.buffers[slot], bytes_of(result))

    def run(self, sizing: Sizing, inputs: Sequence[Array], results: Sequence[Array]) -> None:
        with self.device.driver_errors():
            self.upload(sizing, inputs)
            self.enqueue(sizing)
            self.download(results)


class QueuedTimer:
    def __init__(self, frame: QueuedFrame, sizing: Sizing, inputs: Sequence[Array], copies: int) -> None:
        self._frame, self._device, self._sizing = frame, frame.device, sizing
        with self._device.driver_errors():
            frame.upload(sizing, [*inputs, *(poisoned(*form) for form in sizing.results)])
            first, constants = self._device.plan.first_constant, self._device.plan.constants
            self._rows = [list(frame.buffers) for _ in range(copies)]
            for row in self._rows[1:]:
                row[first : first + len(constants)] = map(self._device.uploaded, constants)
        self._runs = 0

    def _take_turn(self) -> None:
        """Bind the next copy of the constants."""
        if len(self._rows) > 1:
            self._frame.bind(self._sizing, self._rows[self._runs % len(self._rows)])
        self._runs += 1

    def outputs(self) -> list[Array]:
        arrays = [np.empty(shape, dtype) for shape, dtype, _ in self._sizing.results[: len(self._device.plan.outputs)]]
        with self._device.driver_errors():
            self._frame.download(arrays)
        return arrays
