"""ATen's operators that make, move or select elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from kernsmith import ops
from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import Error
from kernsmith.ir.size import Extent, greatest
from kernsmith.lang import Tensor
from kernsmith.ops.arguments import replaced

_PAD_MODES = {"replicate": "edge", "circular": "wrap"}
_COMBINATIONS = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min", "mean": "mean"}


def _same(x: Tensor) -> Tensor:
    return x


def _reshaped(x: Tensor, *_: Any, out: Tensor) -> Tensor:
    return x if x.shape == out.shape else ops.reshape(x, out.shape)


def _broadcast(x: Tensor, *_: Any, implicit: bool = False, out: Tensor) -> Tensor:
    return x if x.shape == out.shape else ops.broadcast_to(x, out.shape)


def _slice(x: Tensor, dim: int = 0, start: Extent | None = None, end: Extent | None = None, step: int = 1) -> Tensor:
    return ops.slice(x, dim, start, end, step)


def _select(x: Tensor, dim: int, index: Extent) -> Tensor:
    start = index + x.shape[dim] if isinstance(index, int) and index < 0 else index
    return ops.take(x, start, dim) if isinstance(start, int) else ops.squeeze(_slice(x, dim, start, start + 1), dim)


def _slice_scatter(
    x: Tensor, source: Tensor, dim: int = 0, start: Extent | None = None, end: Extent | None = None, step: int = 1
) -> Tensor:
    if source.shape == x.shape:
        return source
    if step == 1:
        after = [] if end is None else [_slice(x, dim, end)]
        return ops.concat([_slice(x, dim, 0, start or 0), source, *after], dim) if source.shape[dim] != 0 else x
    places = _slice(ops.arange(x.shape[dim]), 0, start, end, step)
    return _index_put(x, [None] * (dim % x.ndim) + [places], source)


def _select_scatter(x: Tensor, source: Tensor, dim: int, index: Extent) -> Tensor:
    return _slice_scatter(x, ops.unsqueeze(source, dim), dim, index, None if index == -1 else index + 1)


def _concat(parts: Sequence[Tensor], dim: int = 0, *, out: Tensor) -> Tensor:
    # A vector of no elements may be joined to a tensor of any shape.
    kept = [part if part.dtype is out.dtype else ops.cast(part, out.dtype) for part in parts if part.shape != (0,)]
    return ops.concat(kept, dim) if kept else parts[0]


def _pad(x: Tensor, amounts: Sequence[Extent], mode: str = "constant", value: float | None = None) -> Tensor:
    """The amounts are listed from the last axis."""
    widths = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    return ops.pad(x, [*[(0, 0)] * (x.ndim - len(widths)), *widths], _PAD_MODES.get(mode, mode), value or 0)


def _roll(x: Tensor, shifts: Sequence[Extent], dims: Sequence[int] = ()) -> Tensor:
    """As a part of the tensor padded with its own other end, which is read in runs and not gathered."""
    if x.size == 0:
        return x
    if not dims:
        return ops.reshape(_roll(ops.flatten(x), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        axis, back = dim % x.ndim, greatest(shift) <= 0
        widths = replaced([(0, 0)] * x.ndim, axis, (0, -shift) if back else (shift, 0))
        x = ops.split(ops.pad(x, widths, "wrap"), [-shift, x.shape[axis]] if back else [x.shape[axis], shift], axis)[
            back
        ]
    return x


class _Indexing:
    """NumPy's indexing by several tensors, as one gather from `x` with the indexed axes first."""

    def __init__(self, x: Tensor, indices: Sequence[Tensor | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        if any(index.dtype is DType.BOOL for index in given.values()):
            raise Error("indexing by a mask gives a shape that depends on data: use torch.where")
        self.order = [*given, *(axis for axis in range(x.ndim) if axis not in given)]
        shape = ops.broadcast_shapes(*(index.shape for index in given.values()))
        self.tuples = ops.stack([ops.broadcast_to(ops.cast(i, DType.INT64), shape) for i in given.values()], -1)
        self.gathered_shape = (*shape, *(x.shape[axis] for axis in self.order[len(given) :]))
        # Neighbouring indexed axes are replaced where they stand; scattered ones go to the front.
        before = min(given) if max(given) - min(given) == len(given) - 1 else 0
        rest = range(len(shape), len(self.gathered_shape))
        self.result_order = [*rest[:before], *range(len(shape)), *rest[before:]]


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    indexing = _Indexing(x, indices)
    return ops.transpose(ops.gather_nd(ops.transpose(x, indexing.order), indexing.tuples), indexing.result_order)


def _index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    match indices:
        case [Tensor(dtype=DType.BOOL) as mask] if values.size == 1:
            chosen = ops.reshape(mask, mask.shape + (1,) * (x.ndim - mask.ndim))
            return ops.where(chosen, ops.add(x, values) if accumulate else values, x)
    indexing = _Indexing(x, indices)
    spread = ops.broadcast_to(values, [indexing.gathered_shape[axis] for axis in indexing.result_order])
    updates = ops.transpose(spread, _inverse(indexing.result_order))
    result = ops.scatter_nd(ops.transpose(x, indexing.order), indexing.tuples, updates, "add" if accumulate else None)
    return ops.transpose(result, _inverse(indexing.order))


def _scatter(x: Tensor, dim: int, index: Tensor, source: Any, combine: str | None = None) -> Tensor:
    if isinstance(source, Tensor):
        for axis, extent in enumerate(index.shape):
            source = source if source.shape[axis] == extent else _slice(source, axis, 0, extent)
    return ops.put_along_axis(x, index, source, dim, combine)


def _scatter_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, include_self: bool = True) -> Tensor:
    if not include_self:
        if how == "mean":
            raise Error("a mean with include_self=False is not supported: divide a sum by a count instead")
        x = _scatter(x, dim, index, {"sum": 0, "prod": 1, "amax": x.dtype.limits[0], "amin": x.dtype.limits[1]}[how])
    return _scatter(x, dim, index, source, _COMBINATIONS[how])


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    if source.size == 0:
        return x
    chosen = ops.broadcast_to(mask, x.shape)
    places = ops.reshape(ops.cumsum(ops.flatten(chosen), 0, exclusive=True), x.shape)
    return ops.where(chosen, ops.take(ops.flatten(source), ops.where(chosen, places, 0)), x)


def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1, *, out: Tensor) -> Tensor:
    others = [axis for axis in range(x.ndim) if axis not in (dim1 % x.ndim, dim2 % x.ndim)]
    rows, columns = (ops.arange(start, start + out.shape[-1]) for start in (max(-offset, 0), max(offset, 0)))
    return _index(ops.transpose(x, [*others, dim1, dim2]), [*[None] * len(others), rows, columns])


def _unfold(x: Tensor, dim: int, size: int, step: int, *, out: Tensor) -> Tensor:
    if x.ndim == 0:
        return _broadcast(x, out=out)
    axis = dim % x.ndim
    places = ops.add(ops.unsqueeze(ops.multiply(ops.arange(out.shape[axis]), step), 1), ops.arange(size))
    return ops.moveaxis(ops.take(x, places, axis), axis + 1, -1)


def _filled(value: Any, out: Tensor) -> Tensor:
    return ops.full(out.shape, value, out.dtype)


OPERATORS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("alias", "clone", "detach", "lift_fresh_copy", "_to_copy"), _same),
    **dict.fromkeys(("view.default", "_unsafe_view", "squeeze", "unsqueeze"), _reshaped),
    "view.dtype": lambda x, _, *, out: ops.bitcast(x, out.dtype),
    "expand": _broadcast,
    "copy": lambda x, source, non_blocking=False, *, out: _broadcast(source, out=out),
    "permute": ops.transpose,
    "flip": ops.flip,
    "roll": _roll,
    "repeat": lambda x, repeats: ops.tile(ops.reshape(x, (1,) * (len(repeats) - x.ndim) + x.shape), repeats),
    "slice": _slice,
    "select": _select,
    "slice_scatter": _slice_scatter,
    "select_scatter": _select_scatter,
    "split_with_sizes": lambda x, sizes, dim=0: ops.split(x, sizes, dim),
    "cat": _concat,
    "pad": _pad,
    "constant_pad_nd": lambda x, amounts, value=0: _pad(x, amounts, value=value),
    "tril": ops.tril,
    "triu": ops.triu,
    "diagonal": _diagonal,
    "unfold": _unfold,
    "embedding": lambda weight, indices, *training_options: ops.take(weight, indices),
    "index_select": lambda x, dim, index, *, out: _reshaped(ops.take(x, index, dim), out=out),
    "gather": lambda x, dim, index, sparse_grad=False: ops.take_along_axis(x, index, dim),
    "index": _index,
    "index_put": _index_put,
    **dict.fromkeys(("scatter.src", "scatter.value"), _scatter),
    "scatter_add": lambda x, dim, index, source: _scatter(x, dim, index, source, "add"),
    "scatter_reduce": _scatter_reduce,
    "masked_scatter": _masked_scatter,
    "arange": lambda start, end=None, step=1, *, out: ops.arange(start, end, step, out.dtype),
    **dict.fromkeys(("full", "full_like", "fill.Scalar"), lambda _, value, *, out: _filled(value, out)),
    **dict.fromkeys(("empty", "empty_strided", "empty_permuted"), lambda *_, out: _filled(0, out)),
    "scalar_tensor": lambda value, *, out: _filled(value, out),
}
