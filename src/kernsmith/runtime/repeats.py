"""Repeats a CPU call on arguments of the same forms, in under a microsecond: generated code does it all.

Whatever is unusual or wrong is turned down here, and left to the general call, which converts or explains it.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from kernsmith.runtime.cpu import CpuFrame
from kernsmith.runtime.memory import Recycler
from kernsmith.runtime.pool import native_functions
from kernsmith.runtime.repeats_records import Forms, Torch, form_bytes
from kernsmith.runtime.sizing import Sizing

Repeat: TypeAlias = Callable[[tuple[Any, ...]], Any]

_METH_O = 0x08


class _MethodDefinition(ctypes.Structure):
    """Python's `PyMethodDef`."""

    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


_DEFINITION = _MethodDefinition(b"run_arrays", None, _METH_O, None)
_TORCH = Torch()
_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
# A built-in function can be called or freed after this module is.
ctypes.pythonapi.Py_IncRef(ctypes.py_object((_DEFINITION, _TORCH)))


@functools.cache
def admit_tensors() -> None:
    """Let repeated calls take tensors, now that one has been seen. Before PyTorch 2.10 they make the general call."""
    torch = sys.modules["torch"]
    if exchange := getattr(torch.Tensor, "__dlpack_c_exchange_api__", None):
        _TORCH.exchange = _capsule_pointer(exchange, b"dlpack_exchange_api")
        _TORCH.is_neg = id(torch.Tensor.is_neg)
        _TORCH.tensor_type, _TORCH.parameter_type = id(torch.Tensor), id(torch.nn.Parameter)


def repeater(frame: CpuFrame, sizing: Sizing, recyclers: Sequence[Recycler]) -> Repeat:
    """A built-in function from a tuple of arguments to what the executable returns, or to None if it turns them down.

    It is valid while the frame and the recyclers live, until the frame runs at other sizes. The plan has no aliases.
    """
    counts = len(sizing.inputs), len(frame.device.plan.outputs), len(sizing.results)
    head = Forms(ctypes.addressof(frame.call), id(np.ndarray), id(np.ndarray.view), ctypes.addressof(_TORCH), *counts)
    records = [bytes(head), *(form_bytes(*form) for form in sizing.inputs)]
    records += [form_bytes(*form, recycler.kept) for form, recycler in zip(sizing.results, recyclers, strict=True)]
    _DEFINITION.code = native_functions()["run_arrays"]
    repeat: Repeat = _builtin(ctypes.addressof(_DEFINITION), np.frombuffer(b"".join(records), np.int64), None)
    return repeat
