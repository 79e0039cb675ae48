"""A merge sort in which no element waits for another, and none is scattered.

Two runs are merged block by block. A search finds how far into each run a block of the result begins. The next entries
of the one, each set against the next of the other in reverse, give the block's entries, which are then put in order.
"""

from __future__ import annotations

import functools

from kernsmith import lang
from kernsmith.ir.dtype import DType
from kernsmith.ir.size import ceil_div, greatest
from kernsmith.lang import Tensor, Value
from kernsmith.ops.arguments import index_type
from kernsmith.ops.views import reshape

_BLOCK = 32
_PROBES = 8  # A step of the search leaves one part in so many.
_HALF = 32  # Bits. An entry is a key and then its position, so no two are equal.
_LAST = DType.INT64.limits[1]


def descending_order(keys: Tensor, name: str) -> Tensor:
    """The positions of each row's signed integer keys, greatest first. Ties keep their order."""
    if keys.dtype.bits <= _HALF:
        return _order(keys, name)

    def half(shift: int, sign: int) -> Tensor:
        return lang.compute(keys.shape, lambda *at: (keys[at] >> shift) ^ sign, f"{name}.half", DType.INT32)

    def permuted(x: Tensor, order: Tensor) -> Tensor:
        return lang.compute(x.shape, lambda *at: x[(*at[:-1], lang.clamp(order[at], x.shape[-1]))], f"{name}.moved")

    by_low_half = _order(half(0, 1 << _HALF - 1), name)
    return permuted(by_low_half, _order(permuted(half(_HALF, 0), by_low_half), name))


def _order(keys: Tensor, name: str) -> Tensor:
    *outer, length = keys.shape

    def entry(*at: Value) -> Value:
        place = at[-2] * _BLOCK + at[-1]
        key = keys.get((*at[:-2], place), keys.dtype.limits[0])
        return (~key).astype(DType.INT64) << _HALF | place.astype(DType.INT64)

    blocks = _each_sorted(lang.compute((*outer, ceil_div(length, _BLOCK), _BLOCK), entry, f"{name}.entries"), name)
    run = _BLOCK
    while run < greatest(length):
        blocks, run = _each_sorted(_merged(blocks, run, name), name), 2 * run
    rows = reshape(blocks, (*outer, blocks.shape[-2] * _BLOCK))
    return lang.compute(keys.shape, lambda *at: rows.get(at) & (1 << _HALF) - 1, f"{name}.order")


def _each_sorted(blocks: Tensor, name: str) -> Tensor:
    """By each entry's rank in its block."""
    i, j = lang.reduce_axis(_BLOCK, "i"), lang.reduce_axis(_BLOCK, "j")

    def rank(*at: Value) -> Value:
        return lang.sum((blocks[(*at[:-1], j)] < blocks[at]).astype(DType.INT64), j)

    def ranked(*at: Value) -> Value:
        return lang.sum(lang.where(ranks[(*at[:-1], i)] == at[-1].astype(DType.INT64), blocks[(*at[:-1], i)], 0), i)

    ranks = lang.compute(blocks.shape, rank, f"{name}.ranks")
    return lang.compute(blocks.shape, ranked, f"{name}.blocks")


def _merged(blocks: Tensor, run: int, name: str) -> Tensor:
    """Each pair of sorted runs of this length as one, but for the order within its blocks."""
    *outer, count, _ = blocks.shape
    length, span = count * _BLOCK, 2 * run // _BLOCK
    rows = reshape(blocks, (*outer, length))

    def entry(at: tuple[Value, ...], second: int, place: Value) -> Value:
        """Of one of the two runs that a block is made from, at a place that is not negative."""
        position = (at[-1] // span * 2 + second) * run + place
        return lang.where(place < run, rows.get((*at[:-1], position), _LAST), _LAST)

    def searched(known: Tensor | None, step: int, *at: Value) -> Value:
        """How many entries of the first run come before a block, rounded down to a step."""
        probe, counter = lang.reduce_axis(_PROBES - 1, "probe"), index_type(2 * length)
        first, before = (at[-1] // span * 2 * run).astype(counter), (at[-1] % span * _BLOCK).astype(counter)
        low = lang.const(0, counter) if known is None else known[at]
        taken = low + (probe.astype(counter) + 1) * step
        own, rival = first + taken - 1, first + run + before - taken
        # Clamped reads cost far less than guarded ones, where every lane reads from a place of its own.
        wins = rows[(*at[:-1], lang.clamp(own, length))] < rows[(*at[:-1], lang.clamp(rival, length))]
        has_no_rival = (before - taken >= run) | (rival >= length)
        is_before = (taken <= lang.minimum(before, run)) & (has_no_rival | wins)
        return low + step * lang.sum(is_before.astype(counter), probe)

    steps = [1]
    while steps[0] * _PROBES <= run:
        steps.insert(0, steps[0] * _PROBES)
    starts = None
    for step in steps:
        starts = lang.compute((*outer, count), functools.partial(searched, starts, step), f"{name}.starts")

    def lesser(*at: Value) -> Value:
        assert starts is not None
        block = at[:-1]
        first, second = (lang.clamp(n, run + 1) for n in (starts[block], block[-1] % span * _BLOCK - starts[block]))
        return lang.minimum(entry(block, 0, first + at[-1]), entry(block, 1, second + _BLOCK - 1 - at[-1]))

    return lang.compute(blocks.shape, lesser, f"{name}.merged")
