"""Runs a plan on torch's CUDA tensors: with no copy, on torch's current stream, and without waiting for the device."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any

from kernsmith.ir.errors import Error
from kernsmith.ir.expr import Tensor
from kernsmith.runtime.arguments import wrong_type
from kernsmith.runtime.cuda.device import CudaDevice
from kernsmith.runtime.placement import ArrayKind, place
from kernsmith.runtime.sizing import Shape, Sizing

torch: Any = importlib.import_module("torch")

_KERNEL_ALIGNMENT = 16


class TorchFrame:
    """A launch list and an arena. Torch allocates the arena, and so keeps it from reuse until its stream is done."""

    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self._launches = device.launch_list()
        self._arena: Any = None
        self._arena_for: tuple[int, Sizing] | None = None
        self._fixed: list[int] = []

    def run(self, sizing: Sizing, ends: list[int]) -> None:
        device = self._device
        stream = torch.cuda.current_stream(device.context.number).cuda_stream
        with device.context:
            capturing = bool(device.driver.cuStreamIsCapturing(stream)[1])
            # The caller's graph outlives this call, so it gets an arena from its own pool, which no other call uses.
            if capturing or self._arena_for != (stream, sizing):
                self._arena = None
                self._arena = torch.empty(sizing.arena_bytes, dtype=torch.uint8, device=device.context.number)
                arena = self._arena.data_ptr()
                self._fixed = device.constants + [arena + offset for offset in sizing.offsets]
                self._arena_for = stream, sizing
            self._launches.bind(sizing, ends + self._fixed)
            if capturing:
                self._launches.issue(stream)
                self._arena = self._arena_for = None
            else:
                self._launches.launch(stream)


def call_with_tensors(
    device: CudaDevice, sizing_of: Callable[[tuple[Shape, ...]], Sizing], arguments: Sequence[Any], given: Sequence[Any]
) -> list[Any]:
    """The outputs. `given` holds the caller's tensor for each, or None. Range checks are not read: that would wait."""
    plan, number = device.plan, device.context.number
    for value, tensor in zip(arguments, plan.inputs, strict=True):
        _check(value, tensor, number, "argument")
    for value, tensor in zip(given, plan.outputs, strict=True):
        if value is not None:
            _check(value, tensor, number, "out= for")
    sizing = sizing_of(tuple([tuple(value.shape) for value in arguments]))
    inputs, direct, wanted = place(plan, sizing, _TENSORS, arguments, given)
    results = [
        direct[output] if output in direct else torch.empty(form[0], dtype=_torch_type(tensor), device=number)
        for output, (tensor, form) in enumerate(zip(plan.results, sizing.results, strict=True))
    ]
    try:
        frame = device.idle_torch_frames.pop()
    except IndexError:
        frame = TorchFrame(device)
    frame.run(sizing, [value.data_ptr() for value in inputs + results])
    device.idle_torch_frames.append(frame)
    returned = results[: len(plan.outputs)]
    for output, value in wanted:
        if value is not results[output]:
            value.detach().copy_(results[output])
        returned[output] = value
    return returned


def _torch_type(tensor: Tensor) -> Any:
    return getattr(torch, tensor.dtype.value)


def _check(value: Any, tensor: Tensor, number: int, role: str) -> None:
    if not isinstance(value, torch.Tensor) or value.get_device() != number:
        found = f"on {value.device}" if isinstance(value, torch.Tensor) else f"a {type(value).__name__}"
        raise Error(f"{role} {tensor.name!r} must be a tensor on cuda:{number}, but is {found}: move it there")
    if value.dtype != _torch_type(tensor):
        raise wrong_type(role, tensor, value.dtype)


def _is_dense(value: Any) -> bool:
    return bool(value.is_contiguous()) and value.data_ptr() % _KERNEL_ALIGNMENT == 0


def _dense_copy(value: Any) -> Any:
    return value.detach().clone(memory_format=torch.contiguous_format)


def _overlap(first: Any, second: Any) -> bool:
    """Whether two dense tensors share bytes. Any other is read or written only through a copy."""
    if not (first.is_contiguous() and second.is_contiguous() and first.nbytes and second.nbytes):
        return False
    start, other = first.data_ptr(), second.data_ptr()
    return bool(start < other + second.nbytes and other < start + first.nbytes)


_TENSORS = ArrayKind(_is_dense, _dense_copy, _overlap, torch.Tensor.data_ptr)
