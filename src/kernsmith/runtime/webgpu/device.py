"""Runs a plan on a WebGPU adapter, through wgpu. Each slot's buffer is a list of pages."""

from __future__ import annotations

import functools
import re
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from kernsmith.ir.errors import CompilerError, Error
from kernsmith.ir.size import round_up
from kernsmith.runtime.guards import MARGIN
from kernsmith.runtime.memory import Array, bytes_of
from kernsmith.runtime.plan import Plan, Step
from kernsmith.runtime.queued import QueuedDevice, QueuedFrame, QueuedTimer
from kernsmith.runtime.sizing import Sizing
from kernsmith.runtime.webgpu.layout import WORD, Bound, bindings_of, folded, memory_numbers, needed_limits
from kernsmith.targets.bindings import GRANULE, binding_bytes, page_bytes, page_sizes
from kernsmith.targets.hardware import Gpu
from kernsmith.targets.local_gpu import webgpu_adapter, webgpu_process

Pages: TypeAlias = list[Any]
Copy: TypeAlias = tuple[Any, int, Any, int, int]  # A buffer and an offset to copy from, the same to copy to, and bytes.

LLVMPIPE_TURNS = 65535  # Mesa's software driver silently ends every loop of a thread after so many turns in all.


@functools.cache
def _handle(number: int) -> Any:
    """The adapter's one device, which has all its limits."""
    return webgpu_adapter(number).request_device_sync()


class _Dispatch(NamedTuple):
    pipeline: Any
    group: Any
    grid: tuple[int, int]
    before: list[Copy]
    after: list[Copy]


class WebGpuDevice(QueuedDevice):
    def __init__(self, plan: Plan, gpu: Gpu, number: int) -> None:
        adapter = webgpu_adapter(number)
        import wgpu

        super().__init__(plan, "WebGPU", webgpu_process(), (wgpu.GPUError, RuntimeError))
        self.gpu, self.name = gpu, adapter.info["device"]
        self.memory_bytes = gpu.max_bindings * page_bytes(gpu)
        for limit, needed in needed_limits(plan, gpu).items():
            if needed > (allowed := adapter.limits[re.sub("(?=[A-Z])", "-", limit).lower()]):
                raise Error(
                    f"the kernels need a {limit} of {needed}, and {self.name} allows {allowed}: "
                    "compile them for 'webgpu', or with lower limits"
                )
        self.bindings = [bindings_of(plan, step) for step in plan.steps]
        with self.driver_errors():
            self.handle = _handle(number)
            self.pipelines = self._pipelines()
            self.constants = [self.uploaded(constant) for constant in plan.constants]

    def _pipelines(self) -> list[Any]:
        """One for each step. Steps that launch the same function share it."""
        module = functools.cache(lambda kernel: self.handle.create_shader_module(code=kernel.code.decode()))
        built: dict[tuple[int, str], Any] = {}
        for step, bindings in zip(self.plan.steps, self.bindings, strict=True):
            kernel = self.plan.kernels[step.kernel]
            if (key := (step.kernel, step.launch.symbol)) not in built:
                try:
                    built[key] = self._pipeline(module(kernel), step, bindings)
                except self._failures as error:
                    raise CompilerError(f"the WGSL compiler refused kernel {kernel.name!r}: {error}") from None
        return [built[step.kernel, step.launch.symbol] for step in self.plan.steps]

    def _pipeline(self, module: Any, step: Step, bindings: list[Bound]) -> Any:
        kinds = ["storage" if each.writable else "read-only-storage" for each in bindings]
        kinds += ["uniform"] * bool(step.launch.sizes)
        entries = [{"binding": n, "visibility": "COMPUTE", "buffer": {"type": kind}} for n, kind in enumerate(kinds)]
        group = self.handle.create_bind_group_layout(entries=entries)
        return self.handle.create_compute_pipeline(
            layout=self.handle.create_pipeline_layout(bind_group_layouts=[group]),
            compute={"module": module, "entry_point": step.launch.symbol},
        )

    def buffer(self, size: int) -> Any:
        return self.handle.create_buffer(size=size, usage="STORAGE|COPY_SRC|COPY_DST")

    def pages(self, size: int) -> Pages:
        return [self.buffer(each) for each in page_sizes(size, self.gpu)]

    def write(self, pages: Pages, content: Array) -> None:
        for page, start in zip(pages, range(0, content.size, page_bytes(self.gpu)), strict=False):
            part = content[start : start + page.size]
            self.handle.queue.write_buffer(page, 0, np.pad(part, (0, -part.size % WORD)) if part.size % WORD else part)

    def uploaded(self, array: Array) -> Pages:
        self.write(pages := self.pages(array.nbytes), bytes_of(array))
        # Until a submission, the driver keeps a second copy of what was written.
        self.handle.queue.submit([])
        return pages

    def frame(self) -> WebGpuFrame:
        return WebGpuFrame(self)

    def timer(self, sizing: Sizing, inputs: Sequence[Array], copies: int) -> WebGpuTimer:
        return WebGpuTimer(self.frame(), sizing, inputs, copies)


class WebGpuFrame(QueuedFrame):
    device: WebGpuDevice

    def __init__(self, device: WebGpuDevice) -> None:
        super().__init__(device)
        self._held: dict[tuple[str, int], Pages] = {}
        self.dispatches: list[_Dispatch | None] = []

    def _kept(self, purpose: str, number: int, size: int) -> Pages:
        """Buffers only grow, so that calls of changing sizes soon allocate nothing."""
        if sum(page.size for page in self._held.get((purpose, number), ())) < max(size, 1):
            self._held[purpose, number] = self.device.pages(size)
        return self._held[purpose, number]

    def allocated(self, sizing: Sizing) -> list[Pages]:
        ends = [self._kept("end", n, size) for n, (_, _, size) in enumerate(sizing.inputs + sizing.results)]
        numbers, sizes = memory_numbers(self.device.plan), dict[int, int]()
        for number, size in zip(numbers, sizing.temporary_bytes, strict=True):
            sizes[number] = max(sizes.get(number, 0), size)
        return ends + self.device.constants + [self._kept("temporary", number, sizes[number]) for number in numbers]

    def bind(self, sizing: Sizing, buffers: list[Pages]) -> None:
        self.dispatches = [
            self._dispatch(number, sizing, buffers) if blocks else None for number, blocks in enumerate(sizing.grids)
        ]

    def _dispatch(self, number: int, sizing: Sizing, buffers: list[Pages]) -> _Dispatch:
        device, step, handle = self.device, self.device.plan.steps[number], self.device.handle
        if "llvmpipe" in device.name and (turns := sizing.value(step.launch.turns)) > LLVMPIPE_TURNS:
            raise Error(
                f"the loops of kernel {device.plan.kernels[step.kernel].name!r} may take {turns} turns, and "
                f"{device.name} would silently stop at {LLVMPIPE_TURNS}: use a real GPU, or smaller shapes"
            )
        bound, before, after = [], list[Copy](), list[Copy]()
        for position, binding in enumerate(device.bindings[number]):
            # At small run-time sizes a tensor has fewer pages than its kernel binds.
            present = [piece for piece in binding.pieces if piece.page < len(buffers[piece.buffer])]
            pages = [buffers[piece.buffer][piece.page] for piece in present]
            if present and not binding.pooled:
                bound += pages
                continue
            (pool,) = self._kept("pool", position, binding_bytes(binding.pieces) if present else GRANULE)
            bound.append(pool)
            for piece, page in zip(present, pages, strict=True):
                before.append((page, 0, pool, piece.offset, size := min(page.size, piece.bytes)))
                after += [(pool, piece.offset, page, 0, size)] * piece.written
        if sizes := sizing.arguments[number]:
            words = np.array(sizes + [0] * (-len(sizes) % 4), np.int32)
            bound.append(handle.create_buffer_with_data(data=words, usage="UNIFORM"))
        entries = [{"binding": n, "resource": {"buffer": buffer}} for n, buffer in enumerate(bound)]
        pipeline = device.pipelines[number]
        group = handle.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
        return _Dispatch(pipeline, group, folded(sizing.grids[number], device.gpu), before, after)

    def encoded(self, dispatches: Iterable[_Dispatch | None]) -> Any:
        """The command buffer that runs them in order."""
        encoder = self.device.handle.create_command_encoder()
        computing = encoder.begin_compute_pass()

        def after_copies(copies: list[Copy]) -> Any:
            if not copies:
                return computing
            computing.end()
            for copy in copies:
                encoder.copy_buffer_to_buffer(*copy)
            return encoder.begin_compute_pass()

        for dispatch in filter(None, dispatches):
            computing = after_copies(dispatch.before)
            computing.set_pipeline(dispatch.pipeline)
            computing.set_bind_group(0, dispatch.group)
            computing.dispatch_workgroups(*dispatch.grid)
            computing = after_copies(dispatch.after)
        computing.end()
        return encoder.finish()

    def enqueue(self, sizing: Sizing) -> None:
        self.device.handle.queue.submit([self.encoded(self.dispatches)])

    def write(self, buffer: Pages, content: Array) -> None:
        self.device.write(buffer, content)

    def read(self, buffer: Pages, content: Array) -> None:
        for page, start in zip(buffer, range(0, content.size, page_bytes(self.device.gpu)), strict=False):
            part = content[start : start + page.size]
            found = self.device.handle.queue.read_buffer(page, 0, round_up(part.size, WORD))
            part[:] = np.frombuffer(found, np.uint8, part.size)

    def run_padded(self, sizing: Sizing, blocks: list[Array]) -> None:
        """Only the later margin is bound, for WebGPU lets no access leave its binding."""
        with self.device.driver_errors():
            # A stray access may be moved to its buffer's last word, which must be margin and not padding.
            contents = [block[MARGIN : block.size // GRANULE * GRANULE] for block in blocks]
            buffers = list(map(self.device.uploaded, contents))
            self.bind(sizing, buffers)
            self.enqueue(sizing)
            for buffer, content in zip(buffers, contents, strict=True):
                self.read(buffer, content)


class WebGpuTimer(QueuedTimer):
    """Times by the host's clock, from the submission of commands that are encoded already to their end."""

    _frame: WebGpuFrame

    def _timed(self, dispatches: Iterable[_Dispatch | None]) -> float:
        commands, queue = self._frame.encoded(dispatches), self._frame.device.handle.queue
        queue.submit([])
        queue.on_submitted_work_done_sync()
        started = time.perf_counter()
        queue.submit([commands])
        queue.on_submitted_work_done_sync()
        return time.perf_counter() - started

    def _run(self) -> list[_Dispatch | None]:
        self._take_turn()
        return self._frame.dispatches

    def seconds(self, number: int = 1) -> float:
        with self._device.driver_errors():
            return self._timed([dispatch for _ in range(number) for dispatch in self._run()]) / number

    def step_seconds(self) -> list[float]:
        with self._device.driver_errors():
            return [self._timed([dispatch]) if dispatch else 0.0 for dispatch in self._run()]
