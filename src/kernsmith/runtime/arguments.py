"""Turns what a caller passes into arrays that kernels can use, or says what is wrong with it."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import Error
from kernsmith.ir.expr import Tensor
from kernsmith.runtime.memory import Array

_NUMPY_VALUES = (np.ndarray, np.generic)
_PYTHON_VALUES = (bool, int, float, list, tuple)


def in_order(inputs: Sequence[Tensor], positional: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[Any, ...]:
    """One argument for each input."""
    names = [tensor.name for tensor in inputs]
    takes = f"the executable takes {', '.join(map(repr, names)) or 'no arguments'}"
    if len(positional) > len(names):
        raise Error(f"{len(positional)} arguments were given, but {takes}")
    rest = names[len(positional) :]
    if rest and not named and len(positional) == 1 and isinstance(positional[0], Mapping | list | tuple):
        takes += ", each as an argument of its own: unpack a dict with **, or a list with *"
    for name in named:
        if name not in rest:
            raise Error(f"argument {name!r} {'was given twice' if name in names else 'is unknown'}: {takes}")
    for name in rest:
        if name not in named:
            raise Error(f"argument {name!r} is missing: {takes}")
        if rest.count(name) > 1:
            raise Error(f"several inputs are named {name!r}: pass them by position")
    return (*positional, *(named[name] for name in rest))


def destinations(outputs: Sequence[Tensor], out: Any) -> list[Any]:
    """For each output, the caller's memory for it or None."""
    if out is None:
        return [None] * len(outputs)
    given = list(out) if isinstance(out, tuple | list) else [out]
    if len(given) != len(outputs):
        raise Error(f"out= needs one array for each of the {len(outputs)} outputs, but has {len(given)}")
    return given


def is_torch(value: Any) -> bool:
    # Nothing is a tensor unless the caller has imported torch.
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def wrong_type(role: str, tensor: Tensor, found: Any) -> Error:
    found = str(found).removeprefix("torch.")
    return Error(f"{role} {tensor.name!r} must have type {tensor.dtype}, but has type {found}: convert it first")


def host_view(value: Any, tensor: Tensor, role: str = "argument") -> Array:
    """The value as a NumPy array of the tensor's type, sharing its memory if it has any."""
    if isinstance(value, _NUMPY_VALUES):
        array = np.asarray(value)
    elif is_torch(value):
        array = _from_torch(value, tensor, role)
    elif isinstance(value, _PYTHON_VALUES):
        array = _from_python(value, tensor, role)
    else:
        try:
            array = np.from_dlpack(value)
        except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):
            raise Error(
                f"{role} {tensor.name!r} must be a NumPy array, a torch tensor or a DLPack array in host memory, "
                f"but is a {type(value).__name__}"
            ) from None
    if array.dtype != tensor.dtype.numpy:
        raise wrong_type(role, tensor, array.dtype)
    return array


def writable_view(value: Any, tensor: Tensor, role: str) -> Array:
    array = host_view(value, tensor, role)
    if not array.flags.writeable or isinstance(value, (np.generic, *_PYTHON_VALUES)):
        raise Error(f"{role} {tensor.name!r} is written in place, so it must be a writable array")
    return array


def is_dense(array: Array) -> bool:
    flags = array.flags
    return flags.c_contiguous and flags.aligned


def to_torch(array: Array) -> Any:
    """A tensor on the array's memory."""
    torch = sys.modules["torch"]
    if array.dtype.type.__name__ == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _from_torch(value: Any, tensor: Tensor, role: str) -> Array:
    torch = sys.modules["torch"]
    if not value.is_cpu or value.layout != torch.strided:
        raise Error(
            f"{role} {tensor.name!r} must be a dense tensor on the CPU, but is {value.layout} on {value.device}: "
            "move it, or compile for its device"
        )
    if value.dtype != getattr(torch, tensor.dtype.value):
        raise wrong_type(role, tensor, value.dtype)
    if tensor.dtype is DType.BFLOAT16:
        return np.asarray(value.detach().view(torch.int16).numpy().view(tensor.dtype.numpy))
    return np.asarray(value.numpy(force=True))


def _from_python(value: Any, tensor: Tensor, role: str) -> Array:
    """Python's numbers have no width, so they take the tensor's type if they are of its kind and fit."""
    try:
        array = np.asarray(value)
        kinds = "biuf" if tensor.dtype.is_float else "biu" if tensor.dtype.is_integer else "b"
        return np.asarray(value, tensor.dtype.numpy) if array.dtype.kind in kinds or not array.size else array
    except (OverflowError, TypeError, ValueError) as error:
        raise Error(f"{role} {tensor.name!r} cannot be read as {tensor.dtype}: {error}") from None
