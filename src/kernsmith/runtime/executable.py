"""Executables: compiled models that are called like functions."""

from __future__ import annotations

import os
import statistics
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from kernsmith.ir.errors import Error
from kernsmith.ir.size import Extent
from kernsmith.runtime.arguments import (
    destinations,
    host_view,
    in_order,
    is_dense,
    is_torch,
    to_torch,
    writable_view,
)
from kernsmith.runtime.cpu import CpuDevice, CpuFrame
from kernsmith.runtime.device import Device, Frame, Timer
from kernsmith.runtime.ksx import read_plan, write_plan
from kernsmith.runtime.memory import Array, Recycler, address_of
from kernsmith.runtime.placement import ArrayKind, place
from kernsmith.runtime.plan import Plan
from kernsmith.runtime.repeats import Repeat, admit_tensors, repeater
from kernsmith.runtime.sizing import Shape, Sizing
from kernsmith.targets.hardware import Cpu, Gpu, Language
from kernsmith.targets.local_cpu import usable_threads
from kernsmith.targets.local_gpu import likeliest_device
from kernsmith.targets.target import checked_threads

_SIZINGS_KEPT = 1024
_HOST_ARRAYS = ArrayKind(is_dense, np.ndarray.copy, np.shares_memory, address_of)
_loading = threading.Lock()


class Port(NamedTuple):
    """An input or an output. A length that is known only at call time prints as its formula."""

    name: str
    shape: tuple[Extent, ...]
    dtype: np.dtype[Any]


class KernelTime(NamedTuple):
    """The time that one run of a model spends in one of its kernels, over all uses."""

    name: str
    seconds: float


@dataclass(slots=True)
class _Seat:
    """What a call has to itself while it runs, and what the last call there has left for the next."""

    frame: Frame
    recyclers: list[Recycler]
    sizing: Sizing | None = None
    repeat: Repeat | None = None


class Executable:
    """A compiled model. It is loaded on its device by the first call, so it can be inspected and saved without one.

    `threads` replaces a CPU target's count, and `device` a GPU target's number. A `guarded` executable is slow, and
    fails when a kernel strays outside a buffer: on a CPU with a segmentation fault.
    """

    def __init__(
        self, plan: Plan, threads: int | None = None, device: int | None = None, guarded: bool = False
    ) -> None:
        hardware = plan.hardware
        if threads is not None and not isinstance(hardware, Cpu):
            raise Error(f"threads= is for CPU executables, and this one is for {hardware.name}")
        if device is not None and (isinstance(hardware, Cpu) or not isinstance(device, int)):
            raise Error(f"device= is the number of a GPU, for a GPU executable: {device!r} does not apply here")
        self.plan = plan
        self.inputs = tuple(Port(tensor.name, tensor.shape, tensor.dtype.numpy) for tensor in plan.inputs)
        self.outputs = tuple(Port(tensor.name, tensor.shape, tensor.dtype.numpy) for tensor in plan.outputs)
        self.kernels = plan.kernels
        self.threads = checked_threads(getattr(hardware, "threads", 1) if threads is None else threads)
        self._device_number = hardware.device if device is None and isinstance(hardware, Gpu) else device
        self._guarded = guarded
        self._is_cuda = isinstance(hardware, Gpu) and hardware.language is Language.CUDA
        self._dtypes = [port.dtype for port in self.inputs]
        self._device: Device | None = None
        self._sizings: dict[tuple[Shape, ...], Sizing] = {}
        self._idle: list[_Seat] = []

    def __call__(self, /, *arguments: Any, out: Any = None, **named: Any) -> Any:
        """Run the model. One output is returned bare and several as a tuple, as torch tensors if an argument is one.

        `out` is an array for each output to be written to, or None for one that should get new memory.
        """
        if out is None and not named:
            try:
                seat = self._idle.pop()
            except IndexError:
                pass
            else:
                returned = seat.repeat and seat.repeat(arguments)
                self._idle.append(seat)
                if returned is not None:
                    return returned
        plan = self.plan
        if named or len(arguments) != len(plan.inputs):
            if out is not None and any(port.name == "out" for port in self.inputs[len(arguments) :]):
                named, out = {**named, "out": out}, None
            arguments = in_order(plan.inputs, arguments, named)
        # Dense NumPy arrays of the right types need no preparation.
        for value, dtype in zip(arguments, self._dtypes):  # noqa: B905
            if type(value) is not np.ndarray or value.dtype is not dtype or not is_dense(value):
                results = self._call_prepared(arguments, out)
                break
        else:
            results = self._run(arguments) if out is None and not plan.aliases else self._call_prepared(arguments, out)
        return results[0] if len(results) == 1 else tuple(results)

    def _call_prepared(self, arguments: Sequence[Any], out: Any) -> list[Any]:
        plan = self.plan
        given = destinations(plan.outputs, out)
        tensors = [value for value in (*arguments, *given) if is_torch(value)]
        if self._is_cuda and (on_gpu := [tensor for tensor in tensors if tensor.is_cuda]):
            from kernsmith.runtime.cuda.tensors import call_with_tensors

            return call_with_tensors(self._loaded(on_gpu[0].device.index), self._sizing, arguments, given)

        if tensors:
            admit_tensors()
        views = [host_view(value, tensor) for value, tensor in zip(arguments, plan.inputs, strict=True)]
        if out is None and not plan.aliases:
            results = self._run([view if is_dense(view) else view.copy() for view in views])
            return list(map(to_torch, results)) if tensors else results
        for _, position in plan.aliases:
            views[position] = writable_view(arguments[position], plan.inputs[position], "argument")
        outs = [
            None if value is None else writable_view(value, tensor, "out= for")
            for value, tensor in zip(given, plan.outputs, strict=True)
        ]
        sizing = self._sizing(tuple([view.shape for view in views]))
        inputs, direct, wanted = place(plan, sizing, _HOST_ARRAYS, views, outs)
        results = self._run(inputs, direct)
        for output, view in wanted:
            if view is not results[output]:
                view[...] = results[output]
        returned = list(map(to_torch, results)) if tensors else results
        for output, position in plan.aliases:
            returned[output] = arguments[position]
        return [result if value is None else value for result, value in zip(returned, given, strict=True)]

    def _run(self, inputs: Sequence[Array], direct: dict[int, Array] | None = None) -> list[Array]:
        shapes = tuple([array.shape for array in inputs])
        sizing = self._sizings.get(shapes) or self._sizing(shapes)
        try:
            seat = self._idle.pop()
        except IndexError:
            device = self._loaded()
            frame = device.guarded_frame() if self._guarded else device.frame()
            seat = _Seat(frame, [Recycler() for _ in sizing.results])
        results = [
            direct[output] if direct and output in direct else seat.recyclers[output].array(*form)
            for output, form in enumerate(sizing.results)
        ]
        seat.frame.run(sizing, inputs, results)
        if sizing is not seat.sizing:
            seat.sizing, seat.repeat = sizing, None
        elif seat.repeat is None and direct is None and type(seat.frame) is CpuFrame:
            seat.repeat = repeater(seat.frame, sizing, seat.recyclers)
        self._idle.append(seat)
        for check in reversed(self.plan.checks):
            if results.pop().any():
                raise Error(check.message)
        return results

    def _sizing(self, shapes: tuple[Shape, ...]) -> Sizing:
        if (sizing := self._sizings.get(shapes)) is None:
            sizing = Sizing(self.plan, shapes)
            if sizing.largest_bytes > (limit := self._loaded().memory_bytes):
                raise Error(
                    f"a tensor of {sizing.largest_bytes:,} bytes is larger than the device's memory limit of "
                    f"{limit:,} bytes: use smaller shapes"
                )
            if len(self._sizings) >= _SIZINGS_KEPT:
                self._sizings.clear()
            self._sizings[shapes] = sizing
        return sizing

    def _loaded(self, likely_number: int | None = None) -> Any:
        if self._device is None:
            with _loading:
                if self._device is None:
                    number = likely_number if self._device_number is None else self._device_number
                    self._device = _open(self.plan, self.threads, number)
                    self.plan = self._device.plan  # Its constants are the device's copy, so the first can be freed.
        return self._device

    def timer(self, /, *arguments: Any, copies: int = 1, **named: Any) -> Timer:
        """Prepare to time the kernels alone, on copies of the arguments.

        Runs take turns over `copies` copies of the constants: enough of them leave the weights cold in the cache.
        """
        values = in_order(self.plan.inputs, arguments, named)
        values = tuple(value.cpu() if is_torch(value) else value for value in values)
        inputs = [host_view(value, tensor) for value, tensor in zip(values, self.plan.inputs, strict=True)]
        sizing = self._sizing(tuple(array.shape for array in inputs))
        device: Device = self._loaded()
        return device.timer(sizing, inputs, max(1, copies))

    def profile(self, /, *arguments: Any, **named: Any) -> list[KernelTime]:
        """Each kernel's time within the model, as the median of several runs, in the order of `kernels`."""
        timer = self.timer(*in_order(self.plan.inputs, arguments, named))
        timer.seconds()
        runs = [timer.step_seconds() for _ in range(7)]
        totals = [0.0] * len(self.kernels)
        for step, times in zip(self.plan.steps, zip(*runs, strict=True), strict=True):
            totals[step.kernel] += statistics.median(times)
        return [KernelTime(kernel.name, total) for kernel, total in zip(self.kernels, totals, strict=True)]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write code and weights to a `.ksx` file, whole or not at all."""
        plan = self.plan
        if isinstance(plan.hardware, Gpu):
            # Another machine numbers its devices in another way.
            plan = replace(plan, hardware=replace(plan.hardware, device=None))
        write_plan(plan, path)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy must not inherit addresses in this process.
        threads = self.threads if isinstance(self.plan.hardware, Cpu) else None
        return Executable, (self.plan, threads, self._device_number, self._guarded)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{port.name}: {port.dtype}{list(port.shape)}" for port in ports)
            for ports in (self.inputs, self.outputs)
        )
        return f"<Executable ({inputs}) -> ({outputs}), {len(self.kernels)} kernels>"


def load(path: str | os.PathLike[str], threads: int | None = None, device: int | None = None) -> Executable:
    """The executable in a `.ksx` file. The file holds machine code: load only one that you would run as a program.

    By default it uses the threads that it was compiled for, or as many as this process may use if that is fewer.
    """
    plan = read_plan(path)
    if threads is None and isinstance(plan.hardware, Cpu):
        threads = min(plan.hardware.threads, usable_threads())
    return Executable(plan, threads, device)


def _open(plan: Plan, threads: int, number: int | None) -> Device:
    if isinstance(plan.hardware, Cpu):
        return CpuDevice(plan, plan.hardware, threads)
    if number is None:
        number = likeliest_device(plan.hardware)
    if plan.hardware.language is Language.OPENCL:
        from kernsmith.runtime.opencl import OpenClDevice

        return OpenClDevice(plan, number)
    if plan.hardware.language is Language.WGSL:
        from kernsmith.runtime.webgpu.device import WebGpuDevice

        return WebGpuDevice(plan, plan.hardware, number)
    from kernsmith.runtime.cuda.device import CudaDevice

    return CudaDevice(plan, plan.hardware, number)


def _renew_lock() -> None:
    global _loading
    _loading = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)
