"""The space of contractions: matrix products, convolutions, and any sum whose operands use different axes.

A block of one operand is held in the second-level cache while the other's tiles stream past it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kernsmith.ir.expr import Read
from kernsmith.ir.program import MAX_TAIL_LENGTHS
from kernsmith.ir.size import greatest, least, typical
from kernsmith.schedule import Schedule
from kernsmith.spaces.cpu.dots import dots_for, run_of, split_into_words
from kernsmith.spaces.cpu.products import (
    FEW_ROWS,
    SHORT_RUN,
    Tiled,
    accumulate_in_registers,
    arrange,
    contiguous,
    is_planar,
    packs_free,
    prefetch_panels,
    tiled,
    unroll,
)
from kernsmith.spaces.cpu.tiles import (
    ADDRESS_REGISTERS,
    PARALLEL_POINTS,
    Tile,
    balanced,
    choose_tile,
    lanes_for,
    pack,
    tiles_by_speed,
    ways_to_tile,
)
from kernsmith.spaces.cpu.vectors import put_last, vectorise
from kernsmith.spaces.groups import take_epilogue
from kernsmith.spaces.nest import Nest, Sides, conversion_steps, size
from kernsmith.targets.dots import DOTS
from kernsmith.targets.hardware import Cpu

ITEMS_A_THREAD = 8  # Enough that a thread which falls behind can be relieved.
ALIASED_STRIDE = 256  # In elements.
USES_A_COPY = 24  # Products for each element copied, and each step of a run.
ROWS_A_PACKING = 128  # With fewer, packing a block of columns is a large part of using it.


@dataclass(frozen=True)
class Blocking:
    holds_rows: bool
    passes: int  # Over parts of the reduction.
    held_tiles: int  # In a work item, as is the next.
    streamed_tiles: int


def contraction(schedule: Schedule, cpu: Cpu, stage: str, side: int, epilogue: Sequence[str]) -> None:
    """Schedule a top-level contraction by its `side`th choice of columns."""
    nest = Nest.of(schedule, stage)
    dots = [dot.name for dot in dots_for(schedule, cpu, nest, ways_to_tile(nest)[side])]
    if dot := DOTS.get(schedule.choose("instruction", [*dots, "plain"])) if dots else None:
        terms = [split_into_words(schedule, cpu, stage, side, dot)]
    else:
        terms = []
        _copy_left(schedule, cpu, nest, side)
    nest = Nest.of(schedule, stage)
    sides = ways_to_tile(nest)[side]
    uneven = len(sides.rows) > 1 or any(not access.guard.always for access in sides.left)
    tallest = ADDRESS_REGISTERS if uneven else 14
    if any(least(var.extent) < SHORT_RUN < greatest(var.extent) for var in sides.rows):
        tallest = MAX_TAIL_LENGTHS  # Each length that a run-time tail can have gets code of its own.
    lanes, spare = lanes_for(cpu, nest.leaf), int(dot is not None and not dot.accumulates)
    tile = choose_tile(schedule, tiles_by_speed(cpu, lanes, size(sides.rows), size(sides.columns), tallest, spare))
    # Lanes that lie apart in the result are stored one by one, unless they would share a few sets of the cache.
    crowded = (apart := nest.output_stride(sides.columns[-1])) % ALIASED_STRIDE == 0
    turned = apart != 1 and schedule.choose("turn_in_scratch", [crowded, not crowded])
    divides = -size(sides.rows[-1:]) % tile.rows < 0.03 * size(sides.rows[-1:])
    whole_rows = len(sides.rows) > 1 and schedule.choose("whole_rows", [divides, not divides])
    loops = tiled(schedule, nest, sides, tile, whole_rows, terms)
    threads = cpu.threads if nest.points >= 8 * PARALLEL_POINTS else 1
    blocking = _blocking(schedule, cpu, nest, sides, loops, tile, threads, turned)

    def by_role(rows: str, columns: str) -> tuple[str, str]:
        """The held loop, then the streamed one."""
        return (rows, columns) if blocking.holds_rows else (columns, rows)

    row_count, column_count = (blocking.held_tiles, blocking.streamed_tiles)[:: 1 if blocking.holds_rows else -1]
    if turned:
        # Whole squares of lanes are turned without masks.
        whole = tile.lanes // math.gcd(tile.lanes, tile.rows)
        row_count = row_count // whole * whole or row_count
    row_blocks, row_tiles = schedule.split(loops.row_tiles, row_count)
    column_blocks, column_tiles = schedule.split(loops.column_tiles, column_count)
    held, streamed = by_role(row_tiles, column_tiles)
    blocks = by_role(row_blocks, column_blocks)
    *_, item = grid = (
        [row_blocks, *loops.batch, column_blocks] if _shares_rows(nest, sides) else [*loops.batch, *blocks]
    )
    schedule.reorder(*grid, row_tiles, loops.row, column_tiles, loops.vector, loops.lane)
    for loop in grid if threads > 1 else ():
        schedule.bind(loop, "parallel")

    late, in_scratch = list(epilogue), turned or (blocking.passes > 1 and (bool(epilogue) or apart != 1))
    if in_scratch:
        late = _finish_from_scratch(schedule, cpu, stage, item, epilogue)
    passes = _passes(schedule, loops, blocking.passes)
    arrange(schedule, loops, [*passes, streamed, held])

    panels = [*loops.batch, column_blocks, *passes, column_tiles, *loops.depth, loops.vector, loops.lane, *terms]
    strips = [*loops.batch, row_blocks, *passes, row_tiles, *loops.depth, loops.row]
    packs, weights = [], []
    for access in sides.right + sides.left:
        right = access in sides.right
        at = streamed if right == blocking.holds_rows else (passes or grid)[-1]
        if packs_free(schedule, access):
            packed = pack(schedule, stage, access.tensor.name, None, panels if right else strips)
            packs.append(packed)
            if nest.footprint(access) > cpu.l2_bytes // 4 and (at == streamed or passes):
                weights.append((packed, at))
        elif right:
            again = at == streamed and size([schedule.counter(row_blocks)]) > 1
            place = schedule.choose("pack", _places(cpu, nest, sides, access, again, dot is not None))
            if place != "no":
                order = panels if place == "whole" else [x for x in panels if x not in (*grid, *passes, at)]
                copy_at = None if place == "whole" else at
                vectorise(schedule, cpu, pack(schedule, stage, access.tensor.name, copy_at, order), copy_at)
        elif _lies_across(cpu, nest, sides, access) and not dot:
            repays = size(sides.columns) >= 16 * tile.columns
            if schedule.choose("pack_strips", [repays, not repays]):
                vectorise(schedule, cpu, pack(schedule, stage, access.tensor.name, None, strips))

    at = streamed if blocking.holds_rows else (passes or grid)[-1]
    if not dot and (converting := conversion_steps(nest.leaf, sides.right)) and packs_free(schedule, sides.right[0]):
        # Packed weights are widened in registers, unless enough rows would repeat that to repay a panel.
        repays = row_count > 2 and converting > 1
        if schedule.choose("widen_panels", [repays, not repays]):
            order = [loop for loop in panels if loop not in (*grid, *passes, at)]
            operand = schedule.stage(packs[0]).targets[0].name
            vectorise(schedule, cpu, schedule.stage_in(stage, operand, at, by=order, converted=True), at)
            weights = []

    steps = unroll(schedule, loops, schedule.choose("unroll", [1, 2] if spare else [2, 4, 1]))
    for packed, at in weights:
        prefetch_panels(schedule, packed, steps, at, size(sides.rows) > tile.rows)
    accumulate_in_registers(schedule, loops, held)
    if dot:
        schedule.use_atom(stage, dot.name)
    for name in late if in_scratch else take_epilogue(schedule, late, held):
        vectorise(schedule, cpu, name)


def _copy_left(schedule: Schedule, cpu: Cpu, nest: Nest, side: int) -> None:
    """Copy the left operand where that repays: converted, with its padding, or with its channels last."""
    sides = ways_to_tile(nest)[side]
    (access, *others), converted = sides.left, conversion_steps(nest.leaf, sides.left) > 0
    if others or packs_free(schedule, access) or access.children:
        return
    run = run_of(sides)
    short, planar = size([run]) < SHORT_RUN, is_planar(sides)
    # Padding is tested once for each run, so a copy repays where runs are short and its elements are used often.
    padded = short and not access.guard.always and nest.points > USES_A_COPY * size([run]) * typical(access.tensor.size)
    wanted = converted or planar or padded
    if (wanted or not access.guard.always) and schedule.choose("copy_left", [wanted, not wanted]):
        with schedule.attempt():
            copy = schedule.stage_in(nest.name, access.tensor.name, None, converted=converted)
            if planar:
                put_last(schedule, copy, access, run)
            vectorise(schedule, cpu, copy)


def _blocking(
    schedule: Schedule, cpu: Cpu, nest: Nest, sides: Sides, loops: Tiled, tile: Tile, threads: int, turned: bool
) -> Blocking:
    room, batch = cpu.l2_bytes // 2, size(sides.batch)
    left = sum(map(nest.footprint, sides.left)) // batch
    right = size(sides.columns) * size(sides.depth) * max(access.dtype.bytes for access in sides.right)
    # Holding one operand costs a pass over the other for each of its blocks. Weights too large to stay in cache
    # had better stream, since a stream can be fetched ahead.
    traffic = {"columns": right + left * math.ceil(right / room), "rows": left + right * math.ceil(left / room)}
    for side, accesses, length in (("columns", sides.right, right), ("rows", sides.left, left)):
        traffic[side] += length * (length > room and all(packs_free(schedule, access) for access in accesses))
    if left > room and not all(packs_free(schedule, access) for access in sides.right):
        traffic["rows"] += 2 * right  # It must be packed whole first, in a pass of its own.
    tiles = {"rows": size([schedule.counter(loops.row_tiles)]), "columns": size([schedule.counter(loops.column_tiles)])}
    bytes_a_tile = {side: max(length // tiles[side], 1) for side, length in (("rows", left), ("columns", right))}
    # A reduction too deep for a block of several tiles is taken in passes, each of which revisits the sums.
    fewest_passes = {side: math.ceil(bytes_a_tile[side] * min(tiles[side], 8) / room) for side in tiles}
    for side, count in fewest_passes.items():
        traffic[side] += 2 * (count - 1) * size(sides.rows + sides.columns) * 4
    side = schedule.choose("hold", sorted(traffic, key=traffic.__getitem__))
    holds_rows, tile_bytes, needed = side == "rows", bytes_a_tile[side], fewest_passes[side]
    held, streamed = tiles[side], tiles["columns" if holds_rows else "rows"]

    longest = max(size([schedule.counter(loop)]) for loop in loops.depth)
    options = (needed, 2 * needed, 1, math.ceil(needed / 2), 4 * needed)
    passes = schedule.choose("passes", [n for n in options if n == 1 or longest // n >= SHORT_RUN])

    # Sums that wait in a scratch area, for another pass or to be turned, must stay in cache too.
    most = room // 2 // (tile.rows * tile.columns * 4) if passes > 1 or turned else held * streamed
    fits = max(min(room * passes // tile_bytes, most // min(streamed, 4)), 1)
    # Each item packs the block that it holds, so then few items should hold the same one.
    repacks = not holds_rows and not all(packs_free(schedule, access) for access in sides.right)
    sparing = repacks and threads > 1 and size(sides.rows) < 2 * threads * ROWS_A_PACKING
    shares = math.ceil(4 * threads / batch) if sparing else 1 if streamed * batch >= 4 * threads else threads
    blocks = [balanced(held, int(fits * scale), shares) for scale in (1, 0.5, 1.5, 0.25, 4)]
    held_tiles = schedule.choose("held_tiles", blocks)

    # Rows of run-time length may all lie in one block.
    varies = holds_rows and not all(isinstance(var.extent, int) for var in sides.rows)
    items = batch * (1 if varies else math.ceil(held / held_tiles))
    counts = (
        [1, 2, ITEMS_A_THREAD]
        if sparing
        else [2, 1, ITEMS_A_THREAD]
        if repacks
        else [ITEMS_A_THREAD, 2, 4 * ITEMS_A_THREAD]
    )
    longest_blocks = [min(most // held_tiles, math.ceil(streamed / math.ceil(threads * n / items))) for n in counts]
    if _shares_rows(nest, sides) and not holds_rows:
        longest_blocks = [min(length, room // 2 // (bytes_a_tile["rows"] * batch)) for length in longest_blocks]
    even = items % threads == 0 or (sparing and items > 2 * threads)
    blocks = [balanced(streamed, length, 1 if even else threads) for length in longest_blocks]
    return Blocking(holds_rows, passes, held_tiles, schedule.choose("streamed_tiles", blocks))


def _shares_rows(nest: Nest, sides: Sides) -> bool:
    """Whether the batch's matrices lie side by side in each row, as groups of channels do. Rows then go outermost."""
    steps = [[nest.output_stride(var) for var in loops] for loops in (sides.batch, sides.rows)]
    return all(steps) and max(steps[0]) < min(steps[1]) and nest.output_stride(sides.columns[-1]) == 1


def _passes(schedule: Schedule, loops: Tiled, count: int) -> list[str]:
    if count == 1:
        return []
    longest = max(loops.depth, key=lambda loop: size([schedule.counter(loop)]))
    length = math.ceil(size([schedule.counter(longest)]) / count / 16) * 16
    outer, loops.depth[loops.depth.index(longest)] = schedule.split(longest, length)
    return [outer]


def _finish_from_scratch(schedule: Schedule, cpu: Cpu, stage: str, item: str, epilogue: Sequence[str]) -> list[str]:
    """Sum a work item's block in a scratch matrix, and write it out as a map. Returns the epilogue left over."""
    schedule.stage_out(stage, item)
    late = take_epilogue(schedule, epilogue, item)
    for name in schedule.stages[schedule.stages.index(stage) + 1 :]:
        if item in schedule.loops(name):
            row_tiles, row, *columns = schedule.loops(name)[-5:]
            schedule.fuse(row_tiles, row)
            schedule.fuse(*columns)
            vectorise(schedule, cpu, name, item)
    return late


def _lies_across(cpu: Cpu, nest: Nest, sides: Sides, access: Read) -> bool:
    """Whether a large left operand lies along the rows, so that each step of a tile takes a little of a new line."""
    plain = bool(sides.rows) and access.guard.always and not access.children and len(sides.depth) == 1
    return plain and contiguous(access, sides.rows) and nest.footprint(access) // size(sides.batch) > cpu.l1_bytes


def _places(cpu: Cpu, nest: Nest, sides: Sides, access: Read, again: bool, in_words: bool) -> list[str]:
    """Where a right operand may be packed at run time: nowhere, in each block, or whole beforehand."""
    copied = ["whole", "block"] if again else ["block", "whole"]
    if in_words or not (contiguous(access, sides.columns) and access.guard.always):
        return copied
    # Unpacked rows lie far apart, which only matters if they are read again and again. A trial would then flatter
    # them too, since its arrays start on a cache line and a caller's seldom do.
    cached = nest.footprint(access) // size(sides.batch) <= cpu.l1_bytes
    return ["no", *copied] if cached or size(sides.rows) <= FEW_ROWS else copied
