"""Constants, shapes, and the operators that only move elements."""

from __future__ import annotations

import numpy as np
import onnx

from kernsmith import lang, ops
from kernsmith.frontends.onnx.files import dtype_of
from kernsmith.frontends.onnx.known import Ratio
from kernsmith.frontends.onnx.operators.elementwise import literal
from kernsmith.frontends.onnx.registry import Floats, Ints, Node, Sizes, operator, option
from kernsmith.ir.errors import Error
from kernsmith.ir.size import Extent, ceil_div, product
from kernsmith.lang import Tensor


@operator("Constant", limits="No strings or sparse values")
def constant(
    *,
    node: Node,
    value: onnx.TensorProto | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Tensor:
    if value is not None:
        return node.stored(value)
    choices = ((value_float, np.float32), (value_floats, np.float32), (value_int, np.int64), (value_ints, np.int64))
    (array,) = (np.array(numbers, dtype) for numbers, dtype in choices if numbers is not None)
    return lang.constant(array, name="constant")


@operator("ConstantOfShape")
def constant_of_shape(shape: Sizes, *, node: Node, value: onnx.TensorProto | None = None) -> Tensor:
    if value is None:
        return ops.full(shape, 0.0)
    return ops.broadcast_to(ops.reshape(literal(node.stored(value)), ()), shape, name="full")


@operator("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return ops.from_sizes(x.shape[start:end])


@operator("Size")
def size_of(x: Tensor) -> Tensor:
    return ops.full((), x.size, "int64")


@operator("Range")
def arange(start: Tensor, limit: Tensor, delta: Tensor, *, node: Node, stash_type: int = 1) -> Tensor:
    # Elements are computed from their position, so no running sum needs the precision of `stash_type`.
    first, stop, step = (node.known(tensor).item() for tensor in (start, limit, delta))
    first, stop = (n.numerator if isinstance(n, Ratio) and n.denominator == 1 else n for n in (first, stop))
    return ops.arange(first, stop, step, start.dtype)


@operator("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = x.shape
    return ops.eye(rows, columns, k, x.dtype if dtype is None else dtype_of(dtype))


@operator("Reshape")
def reshape(x: Tensor, shape: Sizes, *, allowzero: int = 0) -> Tensor:
    return ops.reshape(x, [x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(shape)])


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    if abs(axis) > len(x.shape):
        raise Error(f"axis {axis} is outside a tensor of rank {len(x.shape)}")
    return ops.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])), name="flatten")


@operator("Squeeze")
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    return ops.squeeze(x, axes)


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    return ops.unsqueeze(x, axes)


@operator("Transpose")
def transpose(x: Tensor, *, perm: Ints | None = None) -> Tensor:
    return ops.transpose(x, perm)


@operator("Expand")
def expand(x: Tensor, shape: Sizes) -> Tensor:
    return ops.broadcast_to(x, ops.broadcast_shapes(x.shape, shape), name="expand")


@operator("Tile")
def tile(x: Tensor, repeats: Sizes) -> Tensor:
    return ops.tile(x, repeats)


@operator("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    return ops.concat(parts, axis)


@operator("Split")
def split(
    x: Tensor, split: Sizes | None = None, *, node: Node, axis: int = 0, num_outputs: int | None = None
) -> list[Tensor]:
    if not split:
        count = num_outputs or node.output_count
        size = ceil_div(x.shape[axis], count)
        split = [size] * (count - 1) + [x.shape[axis] - size * (count - 1)]
    return ops.split(x, split, axis)


@operator("Slice")
def strided_slice(x: Tensor, starts: Sizes, ends: Sizes, axes: Ints | None = None, steps: Ints | None = None) -> Tensor:
    axes = range(len(starts)) if axes is None else axes
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(starts), strict=True):
        # Going backwards, ONNX clamps a start before the first element onto it, where Python gives nothing.
        if step < 0 and isinstance(start, int) and isinstance(size := x.shape[axis], int):
            start = max(start, -size)
        x = ops.slice(x, axis, start, end, step)
    return x


@operator("Pad")
def pad(
    x: Tensor,
    pads: Sizes,
    value: Tensor | float = 0,
    axes: Ints | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    axes = range(len(x.shape)) if axes is None else axes
    widths: list[tuple[Extent, Extent]] = [(0, 0)] * len(x.shape)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        widths[axis] = before, after
    if isinstance(value, Tensor):
        value = ops.reshape(literal(value), ()) if value.size != 0 else 0
    return ops.pad(x, widths, mode, value)


@operator("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    return (ops.triu if upper else ops.tril)(x, 0 if k is None else ops.reshape(literal(k), ()))


_BLOCKS_FIRST = {"DCR": True, "CRD": False}


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return ops.depth_to_space(x, blocksize, blocks_first=option("mode", mode, _BLOCKS_FIRST))


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return ops.space_to_depth(x, blocksize, blocks_first=option("mode", mode, _BLOCKS_FIRST))
