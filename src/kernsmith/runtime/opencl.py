"""Runs a plan on an OpenCL device."""

from __future__ import annotations

import contextlib
import functools
import os
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kernsmith.ir.errors import CompilerError, Error
from kernsmith.runtime.guards import MARGIN, MarginFrame
from kernsmith.runtime.memory import Array, bytes_of, poisoned
from kernsmith.runtime.plan import CompiledKernel, Plan
from kernsmith.runtime.sizing import Sizing
from kernsmith.targets.local_gpu import opencl_device


@functools.cache
def _context(number: int) -> tuple[Any, int]:
    """The device's one context, and the process that made it."""
    device = opencl_device(number)
    import pyopencl

    return pyopencl.Context([device]), os.getpid()


class OpenClDevice:
    def __init__(self, plan: Plan, number: int) -> None:
        self.context, self._process = _context(number)
        import pyopencl

        self.cl: Any = pyopencl
        self.plan = plan
        self.slots = [[plan.slot(place) for place in step.places] for step in plan.steps]
        device = self.context.devices[0]
        self.memory_bytes: int = device.max_mem_alloc_size
        with self.driver_errors():
            self.programs = [self._built(kernel) for kernel in plan.kernels]
            self.constants = [self.uploaded(constant) for constant in plan.constants]
            for step, kernel in zip(plan.steps, self.kernel_objects(), strict=True):
                # Drivers differ in what they do with a kernel past a limit, and some abort the process.
                info = functools.partial(kernel.get_work_group_info, device=device)
                names = self.cl.kernel_work_group_info
                for what, needed, limit in (
                    ("threads in a block", step.launch.threads, info(names.WORK_GROUP_SIZE)),
                    ("bytes of local memory", info(names.LOCAL_MEM_SIZE), device.local_mem_size),
                ):
                    if needed > limit:
                        raise Error(
                            f"kernel {plan.kernels[step.kernel].name!r} needs {needed} {what}, and {device.name} "
                            f"allows it {limit}: compile it for 'opencl', or with lower limits"
                        )

    @contextlib.contextmanager
    def driver_errors(self) -> Iterator[None]:
        if os.getpid() != self._process:
            raise Error("OpenCL does not survive fork: start the process with 'spawn', or use the CPU target")
        try:
            yield
        except self.cl.Error as error:
            raise Error(f"the OpenCL driver reports: {error}") from None

    def _built(self, kernel: CompiledKernel) -> Any:
        try:
            with warnings.catch_warnings(action="ignore", category=self.cl.CompilerWarning):
                return self.cl.Program(self.context, kernel.code.decode()).build(cache_dir=False)
        except self.cl.Error as error:
            raise CompilerError(f"the OpenCL compiler refused kernel {kernel.name!r}: {error}") from None

    def kernel_objects(self) -> list[Any]:
        """One for each step. They hold their arguments, so threads cannot share them."""
        return [self.cl.Kernel(self.programs[step.kernel], step.launch.symbol) for step in self.plan.steps]

    def buffer(self, size: int) -> Any:
        return self.cl.Buffer(self.context, self.cl.mem_flags.READ_WRITE, max(size, 1))

    def uploaded(self, array: Array) -> Any:
        flags = self.cl.mem_flags.READ_WRITE | self.cl.mem_flags.COPY_HOST_PTR
        return self.cl.Buffer(self.context, flags, hostbuf=bytes_of(array)) if array.size else self.buffer(0)

    def frame(self) -> OpenClFrame:
        return OpenClFrame(self)

    def guarded_frame(self) -> MarginFrame:
        return MarginFrame(self.plan, OpenClFrame(self).run_padded)

    def timer(self, sizing: Sizing, inputs: Sequence[Array], copies: int) -> OpenClTimer:
        return OpenClTimer(self, sizing, inputs, copies)


class OpenClFrame:
    """A queue, with buffers for every slot."""

    def __init__(self, device: OpenClDevice, profiled: bool = False) -> None:
        self._device, self._cl = device, device.cl
        with device.driver_errors():
            properties = self._cl.command_queue_properties.PROFILING_ENABLE if profiled else 0
            self.queue = self._cl.CommandQueue(device.context, properties=properties)
            self._kernels = device.kernel_objects()
        self._sizing: Sizing | None = None
        self._arena = device.buffer(0)
        self.buffers: list[Any] = []

    def resize(self, sizing: Sizing) -> None:
        device = self._device
        if sizing.arena_bytes > self._arena.size:
            self._arena = device.buffer(sizing.arena_bytes)
        ends = [device.buffer(size) for _, _, size in sizing.inputs + sizing.results]
        temporaries = [
            self._arena.get_sub_region(offset, size) if size else device.buffer(0)
            for offset, size in zip(sizing.offsets, sizing.temporary_bytes, strict=True)
        ]
        self.bind(sizing, ends + device.constants + temporaries)

    def bind(self, sizing: Sizing, buffers: list[Any]) -> None:
        for kernel, slots, sizes in zip(self._kernels, self._device.slots, sizing.arguments, strict=True):
            for position, value in enumerate([*(buffers[slot] for slot in slots), *map(np.int64, sizes)]):
                kernel.set_arg(position, value)
        self._sizing, self.buffers = sizing, buffers

    def enqueue(self, sizing: Sizing) -> list[Any]:
        """An event for each step, or None for one with nothing to do."""
        launch, steps = self._cl.enqueue_nd_range_kernel, self._device.plan.steps
        return [
            launch(self.queue, kernel, (grid * step.launch.threads,), (step.launch.threads,)) if grid else None
            for step, kernel, grid in zip(steps, self._kernels, sizing.grids, strict=True)
        ]

    def upload(self, arrays: Sequence[Array]) -> None:
        for buffer, array in zip(self.buffers, arrays, strict=False):
            if array.size:
                self._cl.enqueue_copy(self.queue, buffer, bytes_of(array))

    def download(self, results: Sequence[Array]) -> None:
        for result, slot in zip(results, self._device.plan.result_slots, strict=False):
            if result.size:
                self._cl.enqueue_copy(self.queue, bytes_of(result), self.buffers[slot])
        self.queue.finish()

    def run(self, sizing: Sizing, inputs: Sequence[Array], results: Sequence[Array]) -> None:
        with self._device.driver_errors():
            if sizing is not self._sizing:
                self.resize(sizing)
            self.upload(inputs)
            self.enqueue(sizing)
            self.download(results)

    def run_padded(self, sizing: Sizing, blocks: list[Array]) -> None:
        with self._device.driver_errors():
            wholes = [self._device.uploaded(block) for block in blocks]
            self.bind(sizing, [whole.get_sub_region(MARGIN, max(whole.size - 2 * MARGIN, 1)) for whole in wholes])
            self.enqueue(sizing)
            for block, whole in zip(blocks, wholes, strict=True):
                self._cl.enqueue_copy(self.queue, block, whole)


class OpenClTimer:
    def __init__(self, device: OpenClDevice, sizing: Sizing, inputs: Sequence[Array], copies: int) -> None:
        self._device, self._sizing = device, sizing
        self._frame = frame = OpenClFrame(device, profiled=True)
        with device.driver_errors():
            frame.resize(sizing)
            frame.upload([*inputs, *(poisoned(*form) for form in sizing.results)])
            first = len(inputs) + len(sizing.results)
            self._rows = [list(frame.buffers) for _ in range(copies)]
            for row in self._rows[1:]:
                row[first : first + len(device.constants)] = map(device.uploaded, device.plan.constants)
        self._runs = 0

    def _enqueue(self) -> list[Any]:
        if len(self._rows) > 1:
            self._frame.bind(self._sizing, self._rows[self._runs % len(self._rows)])
        self._runs += 1
        return self._frame.enqueue(self._sizing)

    def seconds(self, number: int = 1) -> float:
        with self._device.driver_errors():
            started = time.perf_counter()
            events = [event for _ in range(number) for event in self._enqueue() if event is not None]
            self._frame.queue.finish()
            if not events:
                return (time.perf_counter() - started) / number
            return float(events[-1].profile.end - events[0].profile.start) * 1e-9 / number

    def step_seconds(self) -> list[float]:
        with self._device.driver_errors():
            events = self._enqueue()
            self._frame.queue.finish()
            return [0.0 if event is None else (event.profile.end - event.profile.start) * 1e-9 for event in events]

    def outputs(self) -> list[Array]:
        arrays = [np.empty(shape, dtype) for shape, dtype, _ in self._sizing.results[: len(self._device.plan.outputs)]]
        with self._device.driver_errors():
            self._frame.download(arrays)
        return arrays
