"""Gathers and scatters. A negative index counts from the end, and one out of range is an error when the model runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from kernsmith import lang
from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import Error
from kernsmith.ir.size import Extent
from kernsmith.lang import Scalar, Tensor, Value
from kernsmith.ops.arguments import Operand, Shape, axis_of, check_broadcast, element, rank_of, replaced
from kernsmith.ops.creation import full
from kernsmith.ops.elementwise import divide, elementwise, floor_divide


def _wrapped(index: Value, extent: Extent) -> Value:
    if not index.dtype.is_integer:
        raise Error(f"indices must be integers, not {index.dtype}")
    index = index.astype(DType.INT64)
    return lang.where(index < 0, index + extent, index)


def take(x: Tensor, indices: Tensor | int, axis: int = 0, *, name: str = "gather") -> Tensor:
    """Whole slices along `axis`, as `numpy.take` gives them. This is an embedding lookup, and ONNX's Gather."""
    axis = axis_of(axis, rank_of(x, name))
    shape = indices.shape if isinstance(indices, Tensor) else ()

    def taken(*at: Value) -> Value:
        end = axis + len(shape)
        return x[(*at[:axis], _wrapped(element(indices, at[axis:end]), x.shape[axis]), *at[end:])]

    return lang.compute(replaced(x.shape, axis, *shape), taken, name)


def _along(x: Tensor, indices: Tensor, axis: int, name: str) -> Callable[[Sequence[Value]], Sequence[Value]]:
    axis = axis_of(axis, rank_of(x, name))
    if rank_of(indices, name) != x.ndim:
        raise Error(f"the indices of {name} have shape {indices.shape}, but need as many axes as {x.shape}")
    return lambda at: replaced(at, axis, _wrapped(indices[at], x.shape[axis]))


def take_along_axis(x: Tensor, indices: Tensor, axis: int = 0, *, name: str = "gather") -> Tensor:
    """One element for each index, as `torch.gather` gives them."""
    place = _along(x, indices, axis, name)
    return lang.compute(indices.shape, lambda *at: x[place(at)], name)


def _tuples(
    x: Tensor, indices: Tensor, batch_dims: int, name: str
) -> tuple[Shape, Callable[[Sequence[Value]], Sequence[Value]]]:
    """The shape of the slices that tuples of indices select, and where in `x` each of their elements lies."""
    rank_of(indices, name, batch_dims + 1)
    *outer, depth = indices.shape
    if not isinstance(depth, int) or batch_dims + depth > rank_of(x, name):
        raise Error(f"{name} has tuples of {depth} indices, which do not fit {x.name!r} of shape {x.shape}")

    def place(at: Sequence[Value]) -> Sequence[Value]:
        chosen = [_wrapped(indices[(*at[: len(outer)], n)], x.shape[batch_dims + n]) for n in range(depth)]
        return (*at[:batch_dims], *chosen, *at[len(outer) :])

    return (*outer, *x.shape[batch_dims + depth :]), place


def gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0, *, name: str = "gather") -> Tensor:
    """The slices that the tuples in the last axis of `indices` select, after `batch_dims` shared axes."""
    shape, place = _tuples(x, indices, batch_dims, name)
    return lang.compute(shape, lambda *at: x[place(at)], name)


def _scattered(
    x: Tensor,
    shape: Shape,
    place: Callable[[Sequence[Value]], Sequence[Value]],
    updates: Operand,
    combine: str | None,
    name: str,
) -> Tensor:
    check_broadcast(updates, shape, f"the updates of {name}")
    if combine != "mean":
        return lang.scatter(x, shape, lambda *at: (place(at), element(updates, at)), combine, name)
    wide = elementwise(lambda value: value, x, name=name, dtype=x.dtype.arithmetic if x.dtype.is_float else "int64")
    totals = _scattered(wide, shape, place, updates, "add", name)
    counts = _scattered(full(x.shape, 1, wide.dtype), shape, place, 1, "add", f"{name}.count")
    means = (divide if x.dtype.is_float else floor_divide)(totals, counts, name=name)
    return elementwise(lambda value: value, means, name=name, dtype=x.dtype)


def put_along_axis(
    x: Tensor, indices: Tensor, updates: Operand, axis: int = 0, combine: str | None = None, *, name: str = "scatter"
) -> Tensor:
    """A copy of `x` with the elements that `take_along_axis` would read replaced, in order, by `updates`.

    With `combine` ("add", "mul", "max", "min" or "mean") they are combined with the element instead.
    """
    return _scattered(x, indices.shape, _along(x, indices, axis, name), updates, combine, name)


def scatter_nd(
    x: Tensor, indices: Tensor, updates: Operand, combine: str | None = None, *, name: str = "scatter"
) -> Tensor:
    """As `put_along_axis`, for the slices that `gather_nd` would read."""
    return _scattered(x, *_tuples(x, indices, 0, name), updates, combine, name)


def update_cache(
    cache: Tensor, update: Tensor, starts: Operand, axis: int, circular: bool = False, *, name: str = "update_cache"
) -> Tensor:
    """A copy of `cache` with `update` written along `axis` from `starts`: one position, or one for each batch item."""
    axis = axis_of(axis, rank_of(cache, name))
    if rank_of(update, name) != cache.ndim or replaced(update.shape, axis) != replaced(cache.shape, axis):
        raise Error(f"an update of shape {update.shape} does not fit a cache of shape {cache.shape} along axis {axis}")

    def written(*at: Value) -> tuple[Sequence[Value], Value]:
        position = element(starts, at[:1]) + at[axis]
        return replaced(at, axis, position % cache.shape[axis] if circular else position), update[at]

    return lang.scatter(cache, update.shape, written, name=name)


def one_hot(
    indices: Tensor,
    depth: Extent,
    on: Operand = 1,
    off: Operand = 0,
    axis: int = -1,
    dtype: Any = None,
    *,
    name: str = "one_hot",
) -> Tensor:
    """`on` at each index along a new axis, and `off` elsewhere. An index out of range gives a row of `off`."""
    axis = axis_of(axis, rank_of(indices, name) + 1)

    def marked(*at: Value) -> Scalar:
        return lang.where(_wrapped(indices[replaced(at, axis)], depth) == at[axis], element(on, ()), element(off, ()))

    return lang.compute((*indices.shape[:axis], depth, *indices.shape[axis:]), marked, name, dtype)


def reverse_sequence(
    x: Tensor, lengths: Tensor, batch_axis: int = 1, time_axis: int = 0, *, name: str = "reverse_sequence"
) -> Tensor:
    """The first `lengths[b]` steps of each batch item reversed, and the rest as they are."""
    batch_axis, time_axis = (axis_of(axis, rank_of(x, name, 2)) for axis in (batch_axis, time_axis))

    def reversed_at(*at: Value) -> Value:
        length, time = lengths[at[batch_axis]].astype(DType.INT64), at[time_axis]
        return x[replaced(at, time_axis, lang.where(time < length, length - 1 - time, time))]

    return lang.compute(x.shape, reversed_at, name)
