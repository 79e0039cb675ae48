"""Issues a plan's steps on a CUDA stream: one by one, or as a graph that is patched when buffers or sizes change."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernsmith.ir.artifact import Launch, TensorMap
from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import Error
from kernsmith.runtime.cuda.context import Context
from kernsmith.runtime.memory import address_of
from kernsmith.runtime.plan import Plan
from kernsmith.runtime.sizing import Sizing
from kernsmith.targets.local_gpu import cuda_result

MAX_GRID = 2**31 - 1


class BoundStep:
    """One launch with its arguments in the form that the driver reads."""

    def __init__(self, driver: Any, function: Any, launch: Launch, slots: list[int]) -> None:
        self._driver, self._function, self._launch, self.slots = driver, function, launch, slots
        self.grid = -1
        self._state: tuple[Any, ...] = ()
        self._maps: list[Any] = []
        count = len(slots) + len(launch.sizes)
        self._values = np.zeros(count, np.int64)
        self._pointers = address_of(self._values) + 8 * np.arange(count + len(launch.tensor_maps), dtype=np.int64)

        self._config, self._node = driver.CUlaunchConfig(), driver.CUDA_KERNEL_NODE_PARAMS()
        for form in (self._config, self._node):
            form.gridDimY = form.gridDimZ = form.blockDimY = form.blockDimZ = 1
            form.blockDimX, form.sharedMemBytes = launch.threads, launch.shared_bytes
        self._node.func, self._node.kernelParams = function, address_of(self._pointers)
        attributes = []
        if launch.overlapped:
            attributes.append(early := driver.CUlaunchAttribute())
            early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
        if launch.cluster > 1:
            cluster = driver.CUlaunchAttribute()
            cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = launch.cluster, 1, 1
            attributes.append(cluster)
        self._config.attrs, self._config.numAttrs = attributes, len(attributes)

    def bind(self, sizing: Sizing, number: int, addresses: Sequence[int]) -> bool:
        """Take these arguments, as step `number` of the plan. Returns whether any is new."""
        values = [addresses[slot] for slot in self.slots] + sizing.arguments[number]
        state = (sizing.grids[number], values, sizing if self._launch.tensor_maps else None)
        if state == self._state:
            return False
        if sizing.grids[number] > MAX_GRID:
            raise Error(f"a launch of {sizing.grids[number]:,} blocks passes CUDA's limit of {MAX_GRID:,}")
        self.grid = self._config.gridDimX = self._node.gridDimX = sizing.grids[number]
        self._values[:] = values
        if self.grid and self._launch.tensor_maps:
            self._maps = [self._encoded(each, sizing, values[each.buffer]) for each in self._launch.tensor_maps]
            self._pointers[len(values) :] = [encoded.getPtr() for encoded in self._maps]
        self._state = state
        return True

    def issue(self, stream: int) -> None:
        if self.grid:
            self._config.hStream = stream
            cuda_result(self._driver.cuLaunchKernelEx(self._config, self._function, address_of(self._pointers), 0))

    def patch(self, graph: Graph, node: Any) -> None:
        cuda_result(self._driver.cuGraphExecKernelNodeSetParams(graph.executable, node, self._node))

    def _encoded(self, tensor_map: TensorMap, sizing: Sizing, address: int) -> Any:
        driver, dtype = self._driver, DType(tensor_map.dtype)
        # A copy only moves bits, so an unsigned type of the same width stands for every integer.
        element = dtype.name if dtype.is_float else f"UINT{dtype.bits}"
        swizzle = f"{tensor_map.swizzle}B" if tensor_map.swizzle else "NONE"
        return cuda_result(
            driver.cuTensorMapEncodeTiled(
                getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
                len(tensor_map.shape),
                address,
                # The driver takes no empty tensor, and a kernel copies nothing from one.
                [driver.cuuint64_t(sizing.value(extent) or 1) for extent in tensor_map.shape],
                [driver.cuuint64_t(sizing.value(stride) or 16) for stride in tensor_map.strides or (0,)],
                [driver.cuuint32_t(length) for length in tensor_map.box],
                [driver.cuuint32_t(step) for step in tensor_map.steps],
                driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
                driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )


class Graph:
    """What `record` issues on the stream that it is given, ready to be replayed on any stream."""

    def __init__(self, context: Context, record: Callable[[int], None]) -> None:
        self._driver = driver = context.driver
        stream = context.stream(self)
        cuda_result(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            record(stream)
        finally:
            ended = driver.cuStreamEndCapture(stream)
        # Patches name the nodes of this graph, so it must live as long as its executable form.
        graph = context.release_with(self, driver.cuGraphDestroy, cuda_result(ended))
        executable = cuda_result(driver.cuGraphInstantiate(graph, 0))
        self.executable = context.release_with(self, driver.cuGraphExecDestroy, executable)

    def launch(self, stream: int) -> None:
        cuda_result(self._driver.cuGraphLaunch(self.executable, stream))


class LaunchList:
    """A plan's steps, for one caller at a time. The context must be current."""

    def __init__(self, context: Context, plan: Plan, functions: Sequence[Any]) -> None:
        self._context = context
        self.steps = [
            BoundStep(context.driver, function, step.launch, [plan.slot(place) for place in step.places])
            for step, function in zip(plan.steps, functions, strict=True)
        ]
        self._users: dict[int, list[int]] = {}
        for number, step in enumerate(self.steps):
            for slot in step.slots:
                self._users.setdefault(slot, []).append(number)
        self._sizing: Sizing | None = None
        self._addresses: list[int] = []
        self._graph: Graph | None = None
        self._nodes: dict[int, Any] = {}
        self._stale: set[int] = set()  # Steps whose nodes in the graph hold older arguments.

    def bind(self, sizing: Sizing, addresses: list[int]) -> None:
        """Give every slot its address."""
        if sizing is not self._sizing:
            affected = set(range(len(self.steps)))
        elif addresses != self._addresses:
            moved = [slot for slot, old in enumerate(self._addresses) if old != addresses[slot]]
            affected = {number for slot in moved for number in self._users.get(slot, ())}
        else:
            return
        self._sizing = None  # Until all steps have taken the new arguments.
        for number in affected:
            if self.steps[number].bind(sizing, number, addresses):
                self._stale.add(number)
        self._sizing, self._addresses = sizing, addresses

    def issue(self, stream: int) -> None:
        for step in self.steps:
            step.issue(stream)

    def launch(self, stream: int) -> None:
        """Issue the steps as one graph, unless a single launch is all that there is."""
        if len(self.steps) < 2:
            self.issue(stream)
            return
        # A step with nothing to do has no node, so one that gains or loses its work changes the graph's form.
        if self._graph is None or any(bool(self.steps[n].grid) != (n in self._nodes) for n in self._stale):
            self._graph, self._nodes = None, {}
            self._graph = Graph(self._context, self._record)
        else:
            for number in self._stale & self._nodes.keys():
                self.steps[number].patch(self._graph, self._nodes[number])
        self._stale.clear()
        self._graph.launch(stream)

    def _record(self, stream: int) -> None:
        driver = self._context.driver
        for number, step in enumerate(self.steps):
            if step.grid:
                step.issue(stream)
                _, _, _, latest, *_ = cuda_result(driver.cuStreamGetCaptureInfo(stream))
                self._nodes[number] = driver.CUgraphNode(int(latest[0]))
