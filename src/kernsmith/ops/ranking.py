"""The positions of the best elements along an axis. Ties go to the first position."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from kernsmith import lang
from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import Error
from kernsmith.ir.size import Extent, at_most, ceil_div, greatest
from kernsmith.lang import Tensor, Value
from kernsmith.ops.arguments import axis_of, element, index_type, rank_of, replaced, widened
from kernsmith.ops.reductions import reduce
from kernsmith.ops.sorting import descending_order
from kernsmith.ops.views import moveaxis, reshape

_FEW = 40  # So many elements are ranked by comparing every pair, as are eight times the number wanted.
_MOST_COUNTED = 200


def _arg_best(x: Tensor, axis: int | None, keepdims: bool, best: Callable[..., Value], last: bool, name: str) -> Tensor:
    rank = rank_of(x, name)
    if axis is None:
        position = _arg_best(reshape(x, (-1,)), 0, False, best, last, name)
        return reshape(position, (1,) * rank, name=name) if keepdims else position
    if (length := x.shape[axis_of(axis, rank)]) == 0:
        raise Error(f"{name} has no answer along the empty axis {axis} of {x.name!r}")
    peak = reduce(x, axis, True, lambda at, over: best(x[at], over), f"{name}.value")
    counter = index_type(length)

    def fold(at: Sequence[Value], over: Sequence[lang.ReduceAxis]) -> Value:
        here, never = over[0].astype(counter), lang.const(0 if last else length - 1, counter)
        place = lang.where(x[at] == element(peak, at), here, lang.where(x[at] != x[at], here, never))
        return (lang.max if last else lang.min)(place, over)

    return reduce(x, axis, keepdims, fold, name, DType.INT64)


def argmax(
    x: Tensor, axis: int | None = None, keepdims: bool = False, last: bool = False, *, name: str = "argmax"
) -> Tensor:
    """The position of the first greatest element, or of the `last`. NaN beats every number, as in NumPy."""
    return _arg_best(x, axis, keepdims, lang.max, last, name)


def argmin(
    x: Tensor, axis: int | None = None, keepdims: bool = False, last: bool = False, *, name: str = "argmin"
) -> Tensor:
    return _arg_best(x, axis, keepdims, lang.min, last, name)


def top_k(x: Tensor, k: Extent, axis: int = -1, largest: bool = True, *, name: str = "top_k") -> tuple[Tensor, Tensor]:
    """The `k` best values in order, and their positions. NaN is the greatest.

    For a small `k` the work is in proportion to the axis's length, and it is never much more than a merge sort's.
    """
    axis = axis_of(axis, rank_of(x, name))
    if not at_most(k, x.shape[axis]):
        raise Error(f"{name} cannot take {k} elements from an axis of size {x.shape[axis]}")
    rows = moveaxis(x, axis, -1, name=f"{name}.rows")
    keys = lang.compute(rows.shape, lambda *at: _key(rows[at]) if largest else ~_key(rows[at]), f"{name}.keys")
    best = moveaxis(_best(keys, k, name), -1, axis, name=f"{name}.best")
    values = lang.compute(best.shape, lambda *at: x[replaced(at, axis, lang.clamp(best[at], x.shape[axis]))], name)
    return values, lang.compute(best.shape, lambda *at: best[at], f"{name}.positions", DType.INT64)


def _key(value: Value) -> Value:
    """A signed integer that orders as the value does."""
    wide = DType.INT64 if value.dtype.bits == 64 else DType.INT32
    lowest, highest = wide.limits
    if value.dtype.is_float:
        size = lang.bitcast(abs(widened(value)), wide)
        return lang.where(lang.isnan(value), highest, lang.where(value < 0, -size, size))
    return value.astype(wide) if wide.holds(value.dtype) else lang.bitcast(value, wide) ^ lowest


def _best(keys: Tensor, k: Extent, name: str) -> Tensor:
    """The positions of the `k` greatest keys of each row. They all lie in the `k` runs with the greatest maxima."""
    *outer, length = keys.shape
    if greatest(length) <= max(8 * greatest(k), _FEW) or k == 0:
        return _counted(keys, k, name)
    run = round(math.sqrt(greatest(length) / greatest(k)))
    # A row that is short at run time gets empty runs, which lose every tie.
    count = ceil_div(length, run) if at_most(k * run, length) else ceil_div(length, run) + k
    if greatest(count) >= greatest(length):
        return _counted(keys, k, name)
    lowest, counter, j = keys.dtype.limits[0], index_type(count * run), lang.reduce_axis(run, "j")
    peaks = lang.compute(
        (*outer, count), lambda *at: lang.max(keys.get((*at[:-1], at[-1] * run + j), lowest), j), f"{name}.peaks"
    )
    chosen = _best(peaks, k, name)
    # Back in the row's order, so that ties fall as they did there.
    reordered = _counted(lang.compute(chosen.shape, lambda *at: ~chosen[at], f"{name}.earliest"), k, name)
    runs = lang.compute(chosen.shape, lambda *at: chosen[(*at[:-1], lang.clamp(reordered[at], k))], f"{name}.runs")

    def source(row: tuple[Value, ...], place: Value) -> Value:
        return lang.clamp(runs[(*row, lang.clamp(place // run, k))], count) * run + place % run

    def kept(*at: Value) -> Value:
        return keys.get((*at[:-2], lang.clamp(runs[at[:-1]], count) * run + at[-1]), lowest)

    best = _best(reshape(lang.compute((*outer, k, run), kept, f"{name}.kept"), (*outer, k * run)), k, name)
    return lang.compute(best.shape, lambda *at: source(at[:-1], best[at]), f"{name}.places", counter)


def _counted(keys: Tensor, k: Extent, name: str) -> Tensor:
    """The same, from each key's rank: the number of keys that precede it. A long row is sorted instead."""
    *outer, length = keys.shape
    if greatest(length) > _MOST_COUNTED:
        order = descending_order(keys, name)
        return lang.compute((*outer, k), lambda *at: order[at], f"{name}.places", index_type(length))
    counter, i, j = index_type(length), lang.reduce_axis(length, "i"), lang.reduce_axis(length, "j")

    def rank(*at: Value) -> Value:
        other = keys[(*at[:-1], j)]
        ties = lang.where(j < at[-1], (other == keys[at]).astype(counter), 0)
        return lang.sum((other > keys[at]).astype(counter) + ties, j)

    def place(*at: Value) -> Value:
        return lang.sum(lang.where(ranks[(*at[:-1], i)] == at[-1].astype(counter), i.astype(counter), 0), i)

    ranks = lang.compute(keys.shape, rank, f"{name}.ranks", counter)
    return lang.compute((*outer, k), place, f"{name}.places", counter)
