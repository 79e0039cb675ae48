"""Runs a plan on this machine's processor, as one native call."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kernsmith.ir.errors import Error
from kernsmith.runtime import system
from kernsmith.runtime.guards import fenced, initial_contents, written_slots
from kernsmith.runtime.memory import Array, Block, address_of, aligned, aligned_copies, bytes_of, poisoned
from kernsmith.runtime.plan import Plan
from kernsmith.runtime.pool import Linker, native_run, pool_address
from kernsmith.runtime.records import Call, Step
from kernsmith.runtime.sizing import Sizing
from kernsmith.targets.hardware import Cpu
from kernsmith.targets.local_cpu import local_cpu
from kernsmith.targets.processors import architecture_of


class CpuDevice:
    def __init__(self, plan: Plan, cpu: Cpu, threads: int) -> None:
        _check_runs_here(cpu)
        self.plan = replace(plan, constants=tuple(aligned(plan.constants)))
        self.memory_bytes = system.physical_bytes()
        self.threads = threads
        self.scratch_bytes = plan.scratch_bytes
        self.slots = np.array([plan.slot(place) for step in plan.steps for place in step.places], np.int64)

        self._linker = Linker()
        symbols: dict[int, set[str]] = {}
        for step in plan.steps:
            symbols.setdefault(step.kernel, set()).add(step.launch.symbol)
        linked = {kernel: self._linker.link(plan.kernels[kernel].code, names) for kernel, names in symbols.items()}
        rows, next_size, next_buffer = [], 0, 0
        for step in plan.steps:
            function = linked[step.kernel][step.launch.symbol]
            rows.append((function, 0, step.launch.wave, next_size, next_buffer, len(step.places)))
            next_size += ctypes.sizeof(ctypes.c_int64) * len(step.launch.sizes)
            next_buffer += len(step.places)
        self._steps = np.array(rows, np.dtype(Step))

    def launch_table(self, sizing: Sizing) -> tuple[Array, Array]:
        """A `Step` record for each step, and the sizes that they point into."""
        if (table := sizing.table) is None:
            sizes = np.fromiter(itertools.chain.from_iterable(sizing.arguments), np.int64)
            steps = self._steps.copy()
            steps["grid"] = sizing.grids
            steps["sizes"] += address_of(sizes)
            table = sizing.table = steps, sizes
        return table

    def frame(self) -> CpuFrame:
        return CpuFrame(self, [self.plan.constants])

    def guarded_frame(self) -> GuardedCpuFrame:
        return GuardedCpuFrame(self, [self.plan.constants])

    def timer(self, sizing: Sizing, inputs: Sequence[Array], copies: int) -> CpuTimer:
        constants = [self.plan.constants, *(aligned_copies(self.plan.constants) for _ in range(copies - 1))]
        return CpuTimer(CpuFrame(self, constants), sizing, inputs)


class CpuFrame:
    """An arena, scratch for each thread, and a row of addresses for each copy of the constants."""

    def __init__(self, device: CpuDevice, constants: Sequence[Sequence[Array]]) -> None:
        plan = device.plan
        self.device = device
        self._constants = constants
        self._first_temporary = plan.first_temporary
        self.rows = np.zeros((len(constants), self._first_temporary + len(plan.temporaries)), np.int64)
        self.rows[:, plan.first_constant : self._first_temporary] = [list(map(address_of, c)) for c in constants]
        self._first_row = self.rows[0].data
        self._buffers = np.zeros_like(device.slots)
        self._arena = Block(0)
        self._sizing: Sizing | None = None

        stride = device.scratch_bytes and device.scratch_bytes + system.SCRATCH_GAP
        self._scratch = Block(stride * device.threads)
        self.scratch = self._scratch.address + stride * np.arange(device.threads, dtype=np.int64)
        self.call = Call(
            pool=pool_address(device.threads),
            step_count=len(plan.steps),
            slots=address_of(device.slots),
            buffers=address_of(self._buffers),
            scratch=address_of(self.scratch),
            rows=address_of(self.rows),
            row_length=self.rows.shape[1],
            row_count=len(constants),
            runs=1,
        )
        self._call_address = ctypes.addressof(self.call)
        self._run = native_run()

    def resize(self, sizing: Sizing) -> None:
        if sizing.arena_bytes > self._arena.size:
            self._arena = Block(sizing.arena_bytes)
        self.rows[:, self._first_temporary :] = np.array(sizing.offsets, np.int64) + self._arena.address
        self._table = self.device.launch_table(sizing)
        self.call.steps = address_of(self._table[0])
        self._sizing = sizing

    def run(self, sizing: Sizing, inputs: Sequence[Array], results: Sequence[Array]) -> None:
        if sizing is not self._sizing:
            self.resize(sizing)
        row = self._first_row
        for slot, array in enumerate(itertools.chain(inputs, results)):
            row[slot] = address_of(array)
        self._run(self._call_address)

    def nanoseconds(self) -> int:
        """Run with the addresses as they stand."""
        return self._run(self._call_address)


class GuardedCpuFrame(CpuFrame):
    """Runs twice: with a page that faults right after every buffer, and then right before."""

    def run(self, sizing: Sizing, inputs: Sequence[Array], results: Sequence[Array]) -> None:
        plan = self.device.plan
        self.resize(sizing)
        contents, writable = initial_contents(plan, sizing, inputs), written_slots(plan)
        for at_end in (True, False):
            buffers = [fenced(content, at_end, slot in writable) for slot, content in enumerate(contents)]
            blank = poisoned((self.device.scratch_bytes,), np.dtype(np.uint8), self.device.scratch_bytes)
            areas = [fenced(blank, at_end, writable=True) for _ in range(self.device.threads)]
            self.rows[0] = list(map(address_of, buffers))
            self.scratch[:] = list(map(address_of, areas))
            self.nanoseconds()
        for result, slot in zip(results, plan.result_slots, strict=True):
            bytes_of(result)[:] = buffers[slot]


class CpuTimer:
    def __init__(self, frame: CpuFrame, sizing: Sizing, inputs: Sequence[Array]) -> None:
        self._frame, self._plan = frame, frame.device.plan
        self._arrays = aligned_copies(inputs) + [poisoned(*form) for form in sizing.results]
        frame.resize(sizing)
        frame.rows[:, : len(self._arrays)] = list(map(address_of, self._arrays))

    def seconds(self, number: int = 1) -> float:
        self._frame.call.runs = number
        return self._frame.nanoseconds() * 1e-9 / number

    def step_seconds(self) -> list[float]:
        times = np.zeros(len(self._plan.steps), np.int64)
        self._frame.call.times = address_of(times)
        try:
            self.seconds()
        finally:
            self._frame.call.times = 0
        return [float(time) * 1e-9 for time in times]

    def outputs(self) -> list[Array]:
        return [self._arrays[slot].copy() for slot in self._plan.result_slots[: len(self._plan.outputs)]]


def _check_runs_here(cpu: Cpu) -> None:
    here = local_cpu()
    if architecture_of(cpu.triple) != architecture_of(here.triple) or "linux" not in cpu.triple:
        raise Error(f"this executable is for {cpu.triple}, and this machine is {here.triple}: compile it for 'cpu'")
    if "linux" not in here.triple:
        raise Error(f"the CPU runtime needs Linux, and this machine is {here.triple}")
    if missing := sorted(cpu.features - here.features):
        raise Error(
            f"this executable is for {cpu.model} and needs {', '.join(missing)}, which this processor ({here.model}) "
            "lacks: compile it for 'cpu'"
        )
