"""Tensors whose elements follow from their positions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from kernsmith import lang
from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import Error
from kernsmith.ir.size import Extent, Size, ceil_div, greatest
from kernsmith.lang import Scalar, Tensor, Value
from kernsmith.ops.arguments import Shape


def full(shape: Shape, value: Extent | float, dtype: Any = "float32", *, name: str = "full") -> Tensor:
    return lang.compute(shape, lambda *_: lang.const(value, dtype), name)


def arange(
    start: Extent | float,
    stop: Extent | float | None = None,
    step: float = 1,
    dtype: Any = None,
    *,
    name: str = "arange",
) -> Tensor:
    """As in NumPy. The default type is int64, or float32 if an argument is a float."""
    start, stop = (0, start) if stop is None else (start, stop)
    if dtype is None:
        dtype = DType.FLOAT32 if any(isinstance(number, float) for number in (start, stop, step)) else DType.INT64
    start, stop, stride = (int(n) if isinstance(n, float) and n.is_integer() else n for n in (start, stop, step))
    if stride == 0:
        raise Error("the step of a range cannot be zero")
    if isinstance(start, int | Size) and isinstance(stop, int | Size) and isinstance(stride, int):
        count = ceil_div(stop - start, stride) if stride > 0 else ceil_div(start - stop, -stride)
        position_type = DType.INT64
    elif isinstance(start, Size) or isinstance(stop, Size) or isinstance(stride, Size):
        raise Error(f"a range from {start} to {stop} by {step} has run-time sizes, so all three must be whole numbers")
    else:
        count, position_type = math.ceil((stop - start) / stride), DType.of(dtype).arithmetic

    def value(i: Value) -> Value:
        return i.astype(position_type) * stride + start

    return lang.compute((count if greatest(count) > 0 else 0,), value, name, dtype)


def eye(
    rows: Extent, columns: Extent | None = None, diagonal: int = 0, dtype: Any = "float32", *, name: str = "eye"
) -> Tensor:
    def on_diagonal(i: Value, j: Value) -> Value:
        return j - i == diagonal

    return lang.compute((rows, rows if columns is None else columns), on_diagonal, name, dtype)


def from_sizes(sizes: Shape, *, name: str = "shape") -> Tensor:
    """An int64 vector of sizes, such as a tensor's shape."""
    if not any(isinstance(size, Size) for size in sizes):
        return lang.constant(np.array(sizes, np.int64), name)

    def size_at(position: Value) -> Scalar:
        size: Scalar = sizes[-1]
        for earlier in reversed(range(len(sizes) - 1)):
            size = lang.where(position <= earlier, sizes[earlier], size)
        return size

    return lang.compute((len(sizes),), size_at, name, DType.INT64)
