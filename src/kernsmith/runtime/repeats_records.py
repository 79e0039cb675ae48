"""The records by which generated code checks a repeated call's arguments: ours, and those of DLPack's C interface.

Every field is a 64-bit word. Where DLPack has several narrower ones, the first lies in the word's low end.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from kernsmith.runtime.records import word_fields

DLPACK_CPU = 1
_DLPACK_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}


class Forms(ctypes.Structure):
    """What a repeated call expects. Followed in memory by a `Form` for each input, and then for each result."""

    _fields_ = word_fields("call", "array_type", "view", "torch", "inputs", "outputs", "results")


class Form(ctypes.Structure):
    """Followed in memory by the length of each axis.

    `dtype` is NumPy's object, `kind` is as in `DlTensor`, and `size` is in bytes. A result's `kept` is its
    recycler's list, and `taken` the array of it that this call writes.
    """

    _fields_ = word_fields("dtype", "kind", "alignment", "size", "rank", "kept", "taken")


class Torch(ctypes.Structure):
    """PyTorch's objects, and its `DlExchange`. All are null until a tensor has been seen."""

    _fields_ = word_fields("exchange", "is_neg", "tensor_type", "parameter_type")


class DlExchange(ctypes.Structure):
    """The start of `DLPackExchangeAPI`. `adopt` makes a tensor of a `DlManaged`, and `describe` fills a `DlTensor`."""

    _fields_ = word_fields("version", "previous", "allocate", "export", "adopt", "describe")


class DlTensor(ctypes.Structure):
    """`DLTensor`. `kind` holds its rank and its type."""

    _fields_ = word_fields("data", "device", "kind", "shape", "strides", "byte_offset")


class DlManaged(ctypes.Structure):
    """`DLManagedTensorVersioned`."""

    _fields_ = (*word_fields("version", "owner", "release", "flags"), ("tensor", DlTensor))


def form_bytes(shape: tuple[int, ...], dtype: np.dtype[Any], size: int, kept: object = None) -> bytes:
    code, lanes = _DLPACK_CODES[dtype.name.rstrip("0123456789")], 1
    kind = len(shape) | code << 32 | 8 * dtype.itemsize << 40 | lanes << 48
    form = Form(id(dtype), kind, dtype.alignment, size, len(shape), id(kept))
    return bytes(form) + np.array(shape, np.int64).tobytes()
