"""Cuts a contraction into work items: a block of one operand stays in cache while the other's tiles stream past."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kernsmith.ir.expr import Read
from kernsmith.schedule import Schedule
from kernsmith.spaces.cpu.products import SHORT_RUN, Tiled, packs_free
from kernsmith.spaces.cpu.tiles import Tile, balanced
from kernsmith.spaces.nest import Nest, Sides, size
from kernsmith.targets.hardware import Cpu

ITEMS_A_THREAD = 8  # Enough that a thread which falls behind can be relieved.
ROWS_A_PACKING = 128  # With fewer, packing a block of columns is a large part of using it.


@dataclass(frozen=True)
class Blocking:
    holds_rows: bool
    passes: int  # Over parts of the reduction.
    row_tiles: int  # In a work item, as is the next.
    column_tiles: int
    rows_outermost: bool  # Around the batch, whose matrices lie side by side in each row as groups of channels do.


@dataclass(frozen=True)
class _Operand:
    """One side of one matrix of the batch."""

    bytes: int
    tiles: int
    is_weights: bool

    @property
    def tile_bytes(self) -> int:
        return max(self.bytes // self.tiles, 1)

    def fewest_passes(self, room: int) -> int:
        """A reduction too deep for a block of several tiles is taken in passes."""
        return math.ceil(self.tile_bytes * min(self.tiles, 8) / room)


def choose_blocking(
    schedule: Schedule, cpu: Cpu, nest: Nest, sides: Sides, loops: Tiled, tile: Tile, threads: int, turned: bool
) -> Blocking:
    def operand(accesses: Sequence[Read], length: int, tiles: str) -> _Operand:
        return _Operand(length, size([schedule.counter(tiles)]), all(packs_free(schedule, r) for r in accesses))

    room, batch = cpu.l2_bytes // 2, size(sides.batch)
    left_bytes = sum(nest.footprint(r) // size(r.variables & {*sides.batch}) for r in sides.left)
    right_bytes = sum(size(r.variables & {*sides.columns, *sides.depth}) * r.dtype.bytes for r in sides.right)
    left = operand(sides.left, left_bytes, loops.row_tiles)
    right = operand(sides.right, right_bytes, loops.column_tiles)
    holds_rows = _holds_rows(schedule, left, right, size(sides.rows + sides.columns) * 4, room)
    held, streamed = (left, right) if holds_rows else (right, left)

    needed, longest = held.fewest_passes(room), max(size([schedule.counter(loop)]) for loop in loops.depth)
    options = (needed, 2 * needed, 1, math.ceil(needed / 2), 4 * needed)
    passes = schedule.choose("passes", [n for n in options if n == 1 or longest // n >= SHORT_RUN])

    # Each item packs the block that it holds, so then few items should hold the same one.
    repacks = not holds_rows and not right.is_weights
    sparing = repacks and threads > 1 and size(sides.rows) < 2 * threads * ROWS_A_PACKING
    if sparing:
        shares, items_a_thread = math.ceil(4 * threads / batch), [1, 2, ITEMS_A_THREAD]
    else:
        shares = 1 if streamed.tiles * batch >= 4 * threads else threads
        items_a_thread = [2, 1, ITEMS_A_THREAD] if repacks else [ITEMS_A_THREAD, 2, 4 * ITEMS_A_THREAD]

    # Sums that wait in a scratch area, for another pass or to be turned, must stay in cache too.
    most = room // 2 // (tile.rows * tile.columns * 4) if passes > 1 or turned else held.tiles * streamed.tiles
    fits = max(min(room * passes // held.tile_bytes, most // min(streamed.tiles, 4)), 1)
    blocks = [balanced(held.tiles, int(fits * scale), shares) for scale in (1, 0.5, 1.5, 0.25, 4)]
    held_tiles = schedule.choose("held_tiles", blocks)

    # Rows of run-time length may all lie in one block.
    varies = holds_rows and not all(isinstance(var.extent, int) for var in sides.rows)
    items = batch * (1 if varies else math.ceil(held.tiles / held_tiles))
    most, rows_outermost = most // held_tiles, _shares_rows(nest, sides)
    if rows_outermost and not holds_rows:
        most = min(most, room // 2 // (left.tile_bytes * batch))
    even = items % threads == 0 or (sparing and items > 2 * threads)
    lengths = [min(most, math.ceil(streamed.tiles / math.ceil(threads * n / items))) for n in items_a_thread]
    blocks = [balanced(streamed.tiles, length, 1 if even else threads) for length in lengths]
    streamed_tiles = schedule.choose("streamed_tiles", blocks)

    row_tiles, column_tiles = (held_tiles, streamed_tiles) if holds_rows else (streamed_tiles, held_tiles)
    if turned:
        # Whole squares of lanes are turned without masks.
        whole = tile.lanes // math.gcd(tile.lanes, tile.rows)
        row_tiles = row_tiles // whole * whole or row_tiles
    return Blocking(holds_rows, passes, row_tiles, column_tiles, rows_outermost)


def _holds_rows(schedule: Schedule, left: _Operand, right: _Operand, result_bytes: int, room: int) -> bool:
    spacious = room + room // 8  # A block that is a little too large stays in cache too.

    def traffic(held: _Operand, streamed: _Operand) -> int:
        """A pass over the streamed operand for each held block, and a visit to the sums for each further pass."""
        moved = held.bytes + streamed.bytes * math.ceil(held.bytes / spacious)
        moved += 2 * (held.fewest_passes(room) - 1) * result_bytes
        # Weights too large to stay in cache had better stream, since a stream can be fetched ahead.
        return moved + held.bytes * (held.is_weights and held.bytes > spacious)

    costs = {"columns": traffic(right, left), "rows": traffic(left, right)}
    if left.bytes > spacious and not right.is_weights:
        costs["rows"] += 2 * right.bytes  # It must be packed whole first, in a pass of its own.
    if left.is_weights and right.fewest_passes(room) > 1:
        costs["columns"] += 2 * right.bytes  # The scratch area holds few rows, and each block of them packs it again.
    return schedule.choose("hold", sorted(costs, key=costs.__getitem__)) == "rows"


def _shares_rows(nest: Nest, sides: Sides) -> bool:
    batch, rows = ([nest.output_stride(var) for var in loops] for loops in (sides.batch, sides.rows))
    inside = bool(batch and rows) and max(batch) < min(rows) and nest.output_stride(sides.columns[-1]) == 1
    return inside and all(access.variables >= {*sides.batch} for access in sides.left)
