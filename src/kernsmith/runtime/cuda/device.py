"""Runs a plan on an NVIDIA GPU, for callers whose arrays are in host memory."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernsmith.ir.errors import Error
from kernsmith.ir.size import round_up
from kernsmith.runtime.cuda.context import DeviceMemory, PinnedMemory, primary_context
from kernsmith.runtime.cuda.launch import BoundStep, Graph, LaunchList
from kernsmith.runtime.guards import MARGIN, MarginFrame
from kernsmith.runtime.memory import Array, address_of, bytes_of, packed, poisoned
from kernsmith.runtime.plan import CompiledKernel, Plan
from kernsmith.runtime.sizing import Sizing
from kernsmith.targets.hardware import Gpu
from kernsmith.targets.local_gpu import cuda_result, local_cuda

ALIGNMENT = 256
_RUNS_IN_A_GRAPH = 32  # Enough to hide the cost of launching the graph, and few enough to record quickly.


class CudaDevice:
    def __init__(self, plan: Plan, gpu: Gpu, number: int) -> None:
        self.plan = plan
        self.context = primary_context(number)
        self.driver = driver = self.context.driver
        self.memory_bytes = int(cuda_result(driver.cuDeviceTotalMem(self.context.device)))
        self.idle_torch_frames: list[Any] = []
        with self.context:
            modules = [self._module(kernel, gpu) for kernel in plan.kernels]
            self._functions = [
                cuda_result(driver.cuModuleGetFunction(modules[step.kernel], step.launch.symbol.encode()))
                for step in plan.steps
            ]
            # More than 48 KiB of dynamic shared memory must be asked for.
            opt_in = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            for step, function in zip(plan.steps, self._functions, strict=True):
                if (size := step.launch.shared_bytes) and driver.cuFuncSetAttribute(function, opt_in, size)[0]:
                    raise Error(
                        f"kernel {plan.kernels[step.kernel].name!r} needs {size} bytes of shared memory, which "
                        f"{local_cuda(number).name} lacks: compile it for 'cuda'"
                    )
            self._constant_memory, self.constants = self.uploaded(plan.constants)

    def _module(self, kernel: CompiledKernel, gpu: Gpu) -> Any:
        # The code may be PTX, which is text and must end in a zero.
        result = self.driver.cuModuleLoadData(np.frombuffer(kernel.code + b"\0", np.uint8))
        if result[0] and (here := local_cuda(self.context.number)).architecture != gpu.architecture:
            raise Error(
                f"this executable is for sm_{gpu.architecture} ({gpu.name}), and {here.name} is "
                f"sm_{here.architecture}: compile it for 'cuda'"
            )
        return self.context.release_with(self, self.driver.cuModuleUnload, cuda_result(result))

    def uploaded(self, arrays: Sequence[Array]) -> tuple[DeviceMemory, list[int]]:
        """Memory that holds copies of the arrays, and their addresses in it."""
        offsets, total = packed([array.nbytes for array in arrays], ALIGNMENT)
        memory = DeviceMemory(self.context, total)
        for content, offset in zip(map(bytes_of, arrays), offsets, strict=True):
            if content.size:
                cuda_result(self.driver.cuMemcpyHtoD(memory.address + offset, address_of(content), content.size))
        # A copy from pageable memory may return before its data is on the device, and other streams do not wait.
        cuda_result(self.driver.cuStreamSynchronize(0))
        return memory, [memory.address + offset for offset in offsets]

    def download(self, array: Array, address: int) -> None:
        if array.size:
            cuda_result(self.driver.cuMemcpyDtoH(address_of(array), address, array.nbytes))

    def launch_list(self) -> LaunchList:
        return LaunchList(self.context, self.plan, self._functions)

    def frame(self) -> CudaFrame:
        with self.context:
            return CudaFrame(self)

    def guarded_frame(self) -> MarginFrame:
        return MarginFrame(self.plan, self._run_padded)

    def _run_padded(self, sizing: Sizing, blocks: list[Array]) -> None:
        with self.context:
            _memory, addresses = self.uploaded(blocks)
            launches = self.launch_list()
            launches.bind(sizing, [address + MARGIN for address in addresses])
            launches.issue(0)
            for block, address in zip(blocks, addresses, strict=True):
                self.download(block, address)

    def timer(self, sizing: Sizing, inputs: Sequence[Array], copies: int) -> CudaTimer:
        with self.context:
            return CudaTimer(self, sizing, inputs, copies)


class CudaFrame:
    """Inputs and then results lie end to end, in pinned memory and on the device, so that one copy goes each way."""

    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self._stream = device.context.stream(self)
        self._launches = device.launch_list()
        self._result_slots = device.plan.result_slots
        self._staging = PinnedMemory(device.context, 0)
        self._memory = DeviceMemory(device.context, 0)
        self._sizing: Sizing | None = None

    def _resize(self, sizing: Sizing) -> None:
        self._sizing, context = None, self._device.context
        offsets, total = packed([size for _, _, size in sizing.inputs + sizing.results], ALIGNMENT)
        self._offsets = [*offsets, total]
        if total > self._staging.size:
            self._staging = PinnedMemory(context, total)
        if sizing.arena_bytes + ALIGNMENT + total > self._memory.size:
            self._memory = DeviceMemory(context, sizing.arena_bytes + ALIGNMENT + total)
        arena = self._memory.address
        self._ends = arena + round_up(sizing.arena_bytes, ALIGNMENT)
        ends, temporaries = [self._ends + offset for offset in offsets], [arena + offset for offset in sizing.offsets]
        self._launches.bind(sizing, ends + self._device.constants + temporaries)
        self._sizing = sizing

    def run(self, sizing: Sizing, inputs: Sequence[Array], results: Sequence[Array]) -> None:
        driver = self._device.driver
        with self._device.context:
            if sizing is not self._sizing:
                self._resize(sizing)
            staging, offsets = self._staging, self._offsets
            for array, offset in zip(inputs, offsets, strict=False):
                staging.bytes[offset : offset + array.nbytes] = bytes_of(array)
            if size := offsets[len(inputs)]:
                cuda_result(driver.cuMemcpyHtoDAsync(self._ends, staging.address, size, self._stream))
            self._launches.launch(self._stream)
            start = offsets[min(self._result_slots, default=-1)]
            if size := offsets[-1] - start:
                cuda_result(driver.cuMemcpyDtoHAsync(staging.address + start, self._ends + start, size, self._stream))
            cuda_result(driver.cuStreamSynchronize(self._stream))
            for result, slot in zip(results, self._result_slots, strict=True):
                bytes_of(result)[:] = staging.bytes[offsets[slot] : offsets[slot] + result.nbytes]


class CudaTimer:
    """Times replays of a graph that holds many runs, between two events."""

    def __init__(self, device: CudaDevice, sizing: Sizing, inputs: Sequence[Array], copies: int) -> None:
        self._device, self._sizing, context = device, sizing, device.context
        self._stream, self._start, self._end = context.stream(self), context.event(self), context.event(self)
        self._memory, self._ends = device.uploaded([*inputs, *(poisoned(*form) for form in sizing.results)])
        self._arena = DeviceMemory(context, sizing.arena_bytes)
        self._copies = [device.uploaded(device.plan.constants) for _ in range(copies - 1)]
        temporaries = [self._arena.address + offset for offset in sizing.offsets]
        constants = [device.constants, *(addresses for _, addresses in self._copies)]
        self._rows = [self._ends + addresses + temporaries for addresses in constants]
        self._launches = device.launch_list()
        self._launches.bind(sizing, self._rows[0])
        self._graphs: dict[int, Graph] = {}
        self._step_graphs: list[Graph] = []

    def seconds(self, number: int = 1) -> float:
        """Beyond one run, the number is rounded up to whole graphs, each with a whole turn over the constants."""
        runs = number if number == 1 else round_up(min(number, _RUNS_IN_A_GRAPH), len(self._rows))
        with self._device.context:
            if runs not in self._graphs:
                self._graphs[runs] = Graph(self._device.context, functools.partial(self._record, runs))
            return self._replay(self._graphs[runs], -(-number // runs), lead_in=number > 1) / runs

    def step_seconds(self) -> list[float]:
        """Each step is repeated alone: an event between two small kernels would take longer than either."""
        with self._device.context:
            self._step_graphs = self._step_graphs or [
                Graph(self._device.context, functools.partial(_repeat, step)) for step in self._launches.steps
            ]
            return [self._replay(graph, 1, lead_in=True) / _RUNS_IN_A_GRAPH for graph in self._step_graphs]

    def outputs(self) -> list[Array]:
        plan = self._device.plan
        arrays = [np.empty(shape, dtype) for shape, dtype, _ in self._sizing.results[: len(plan.outputs)]]
        with self._device.context:
            for array, slot in zip(arrays, plan.result_slots, strict=False):
                self._device.download(array, self._ends[slot])
        return arrays

    def _record(self, runs: int, stream: int) -> None:
        for run in range(runs):
            self._launches.bind(self._sizing, self._rows[run % len(self._rows)])
            self._launches.issue(stream)

    def _replay(self, graph: Graph, replays: int, lead_in: bool) -> float:
        """Seconds for each replay. A lead-in keeps the device busy while the host queues the timed ones."""
        driver = self._device.driver
        if lead_in:
            graph.launch(self._stream)
        else:
            cuda_result(driver.cuGraphUpload(graph.executable, self._stream))
        cuda_result(driver.cuEventRecord(self._start, self._stream))
        for _ in range(replays):
            graph.launch(self._stream)
        cuda_result(driver.cuEventRecord(self._end, self._stream))
        cuda_result(driver.cuEventSynchronize(self._end))
        return float(cuda_result(driver.cuEventElapsedTime(self._start, self._end))) * 1e-3 / replays


def _repeat(step: BoundStep, stream: int) -> None:
    for _ in range(_RUNS_IN_A_GRAPH):
        step.issue(stream)
