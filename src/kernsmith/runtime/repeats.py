"""Repeats a CPU call on arguments of the same forms, for about a microsecond: generated code checks the arrays.

Whatever is unusual or wrong is turned down here, and left to the general call, which converts or explains it.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Sequence
from operator import call
from typing import Any

import numpy as np

from kernsmith.runtime.arguments import torch_wrapper
from kernsmith.runtime.cpu import CpuFrame
from kernsmith.runtime.memory import Recycler, address_of, packed
from kernsmith.runtime.pool import native_functions
from kernsmith.runtime.records import Form, Forms
from kernsmith.runtime.sizing import Shape, Sizing

_METH_FASTCALL = 0x80


class Repeat:
    """Valid until its frame runs at other sizes. The plan has no aliases."""

    def __init__(self, frame: CpuFrame, sizing: Sizing, recyclers: Sequence[Recycler]) -> None:
        plan, self._row = frame.device.plan, frame.rows[0].data
        outputs, flags = sizing.results[: len(plan.outputs)], sizing.results[len(plan.outputs) :]
        self._outputs = [(recycler.array, *form) for recycler, form in zip(recyclers, outputs, strict=False)]
        self._run = _checked_run(frame, 0, [*sizing.inputs, *outputs])

        offsets, total = packed([size for _, _, size in flags], ctypes.sizeof(ctypes.c_int64))
        self._flags, self._no_flags = bytearray(total), bytes(total)
        start = address_of(np.frombuffer(self._flags, np.uint8))
        self._flag_slots = [(len(plan.inputs) + len(outputs) + n, start + offset) for n, offset in enumerate(offsets)]

        self._inputs = sizing.inputs
        self._tensor_type: Any = None
        self._wrappers: list[Callable[[Any], Any]] = []
        self._tensors: list[tuple[int, Shape, Any, int]] = []
        self._run_placed = _checked_run(frame, len(plan.inputs), outputs)

    def results(self, arguments: tuple[Any, ...]) -> list[Any] | None:
        """The outputs, or None if the general call must be made."""
        results = []  # A comprehension would cost a call.
        for array, shape, dtype, size in self._outputs:
            results.append(array(shape, dtype, size))
        for slot, address in self._flag_slots:
            self._row[slot] = address
        if not self._run(*arguments, *results):
            if not (self._place_tensors(arguments) and self._run_placed(*results)):
                return None
            results = [*map(call, self._wrappers, results)]
        return results if self._flags == self._no_flags else None

    def _place_tensors(self, arguments: tuple[Any, ...]) -> bool:
        """Whether the arguments are dense tensors of the right forms. Viewing one as an array would take longer."""
        # Nothing is a tensor unless the caller has imported torch.
        if self._tensor_type is None and (torch := sys.modules.get("torch")):
            self._tensor_type = torch.Tensor
            self._wrappers = [torch_wrapper(dtype) for _, _, dtype, _ in self._outputs]
            self._tensors = [
                (slot, shape, getattr(torch, dtype.name), dtype.alignment)
                for slot, (shape, dtype, _) in enumerate(self._inputs)
            ]
        if not arguments or len(arguments) != len(self._tensors):
            return False
        for slot, shape, dtype, alignment in self._tensors:
            value = arguments[slot]
            if type(value) is not self._tensor_type or value.dtype is not dtype or not value.is_cpu:
                return False
            try:
                address = value.data_ptr()
                if value.shape != shape or not value.is_contiguous() or value.is_neg():
                    return False
            except RuntimeError:  # It has no plain memory, or no one shape.
                return False
            if not address or address % alignment:
                return False
            self._row[slot] = address
        return True


class _MethodDefinition(ctypes.Structure):
    """Python's `PyMethodDef`."""

    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


_DEFINITION = _MethodDefinition(b"run_arrays", None, _METH_FASTCALL, None)
_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
# A built-in function reads its definition when it is freed, which can be after this module is.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_DEFINITION))


def _checked_run(frame: CpuFrame, first_slot: int, forms: Sequence[Any]) -> Callable[..., bool]:
    """A built-in function that runs the frame on arrays of these shapes and types, and says whether it got such."""
    head = Forms(ctypes.addressof(frame.call), id(np.ndarray), first_slot, len(forms))
    records = [bytes(Form(id(dtype), len(shape))) + np.array(shape, np.int64).tobytes() for shape, dtype, _ in forms]
    _DEFINITION.code = native_functions()["run_arrays"]
    function: Callable[..., bool] = _builtin(
        ctypes.addressof(_DEFINITION), np.frombuffer(b"".join([bytes(head), *records]), np.int64), None
    )
    return function
