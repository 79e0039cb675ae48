"""The space of contractions: matrix products, convolutions, and any sum whose operands use different axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kernsmith.ir.expr import Memory, Read
from kernsmith.ir.index import Var, flattened, unflattened
from kernsmith.ir.size import product
from kernsmith.schedule import Schedule
from kernsmith.spaces.cpu.tiles import (
    ADDRESS_REGISTERS,
    PARALLEL_POINTS,
    Tile,
    balanced,
    bind_tile,
    choose_tile,
    lanes_for,
    pack,
    read_of,
    tiles_by_speed,
)
from kernsmith.spaces.cpu.vectors import vectorise
from kernsmith.spaces.groups import take_epilogue
from kernsmith.spaces.nest import Nest, Sides, is_constant, names, size, stride, unit_loop
from kernsmith.targets.hardware import Cpu

SHORT_RUN = 32  # A padding test is too dear if fewer steps than this follow it.


@dataclass(frozen=True)
class Tiled:
    """A contraction's loops once its register tile is cut out."""

    stage: str
    batch: list[str]
    row_tiles: str
    column_tiles: str
    depth: list[str]
    inside: list[str]  # The tile's rows, vectors and lanes.


def _contiguous(access: Read, loops: Sequence[Var]) -> bool:
    """Whether a read moves one element for each step of the loops taken as one."""
    fused = Var("fused", product(var.extent for var in loops))
    parts = dict(zip(loops, unflattened(fused.index, [var.extent for var in loops]), strict=True))
    return flattened(access.indices, access.tensor.shape).substituted(parts).stride(fused) == 1


def cycles(schedule: Schedule, cpu: Cpu, nest: Nest, sides: Sides) -> float:
    """About the time of a contraction with vectors along these columns, with its copies."""
    rows, columns, depth = size(sides.rows), size(sides.columns), size(sides.depth)
    total = tiles_by_speed(cpu, lanes_for(cpu, nest.leaf), rows, columns)[0].cycles(rows, columns) * depth
    for access in sides.right:
        if not is_constant(schedule, access.tensor):
            step = min(stride(access.tensor, access.indices, var) for var in sides.columns)
            total += columns * depth * (0.15 if _contiguous(access, sides.columns) else 0.8 if step <= 2 else 0.6)
    if nest.output_stride(sides.columns[-1]) != 1:
        total += 1.5 * rows * columns
    return total * size(sides.batch)


def ranked_sides(schedule: Schedule, cpu: Cpu, nest: Nest) -> list[Sides | None]:
    """The ways to tile a stage that are worth trying, best first. None is no tile, but vectors along any loop."""
    costs: list[tuple[float, Sides | None]] = [(cycles(schedule, cpu, nest, sides), sides) for sides in nest.sides()]
    lanes = lanes_for(cpu, nest.leaf)
    plain = [
        # Without a tile every product needs a load, and a dot product ends in a fold across lanes.
        nest.points / size([var]) * math.ceil(size([var]) / lanes) * 0.8
        + 10 * size(nest.spatial) * (var in nest.reduced)
        for var in nest.spatial + nest.reduced
        if all(stride(access.tensor, access.indices, var) <= 1 for access in nest.leaf.reads)
    ]
    costs.append((min(plain, default=4.0 * nest.points), None))
    costs.sort(key=lambda option: option[0])
    return [sides for cost, sides in costs if cost <= 1.5 * costs[0][0]]


def tiled(schedule: Schedule, nest: Nest, sides: Sides, tile: Tile, whole_rows: bool = False) -> Tiled:
    """Cut out a register tile. With `whole_rows` it stays within the last row loop, so its rows are evenly spaced."""
    # The longest run of neighbouring elements on the left goes innermost.
    left = max(sides.left, key=nest.footprint)
    depth = names(sorted(sides.depth, key=lambda v: (size([v]) >= SHORT_RUN, -stride(left.tensor, left.indices, v))))
    schedule.reorder(*names(sides.batch + sides.rows + sides.columns), *depth)
    columns, rows = schedule.fuse(*names(sides.columns)), names(sides.rows)
    if not rows:
        rows[:], columns = (pair := unit_loop(schedule, columns))[:1], pair[1]
    outer = rows[:-1] if whole_rows else []
    row_tiles, row = schedule.split(schedule.fuse(*rows[len(outer) :]), tile.rows)
    row_tiles = schedule.fuse(*outer, row_tiles)
    column_tiles, vector, lane = schedule.split(columns, tile.vectors, tile.lanes)
    return Tiled(nest.name, names(sides.batch), row_tiles, column_tiles, depth, [row, vector, lane])


def accumulate(schedule: Schedule, loops: Tiled, outer: Sequence[str], unroll: int) -> list[str]:
    """Order the loops as `outer`, the reduction, the tile; the last two of `outer` step from tile to tile.

    Returns the loops of the reduction.
    """
    depth, unrolled = list(loops.depth), []
    last = schedule.counter(depth[-1])
    # Steps that must each be tested for a tail are not worth unrolling.
    tails = [c + last.index + 1 for c in schedule.stage(loops.stage).guard.conditions if last in c.variables]
    ends = [extent for tail in tails for extent in (tail.offset, *tail.terms.values())]
    if isinstance(last.extent, int) and last.extent <= 8 and not ends:
        unrolled = [depth.pop()]
    elif factor := next((n for n in range(unroll, 1, -1) if all(end % n == 0 for end in (last.extent, *ends))), 0):
        depth[-1], *unrolled = schedule.split(depth[-1], factor)
    schedule.reorder(*outer, *depth, *unrolled, *loops.inside)
    bind_tile(schedule, [*unrolled, *loops.inside[:-1]], loops.inside[-1])
    for loop in outer[-2:]:
        schedule.peel(loop)
    return [*depth, *unrolled]


def prefetch_panels(schedule: Schedule, stage: str, packed: str, depth: Sequence[str], panels: str) -> None:
    """While one panel of packed weights is in use, fetch the next."""
    serial = [loop for loop in depth if schedule.binding(loop) == "serial"]
    if serial:
        schedule.prefetch(serial[-1], schedule.stage(packed).targets[0].name, panels)


def contraction(schedule: Schedule, cpu: Cpu, stage: str, side: int, epilogue: Sequence[str]) -> None:
    """A top-level contraction, by its `side`th choice of columns: one operand's block is held in the second-level
    cache while the other's tiles stream past it."""
    nest = Nest.of(schedule, stage)
    _pad_short_runs(schedule, cpu, nest, nest.sides()[side])
    nest = Nest.of(schedule, stage)
    sides = nest.sides()[side]
    rows, columns, depth = size(sides.rows), size(sides.columns), size(sides.depth)
    uneven = len(sides.rows) > 1 or any(not access.guard.always for access in sides.left)
    lanes = lanes_for(cpu, nest.leaf)
    tile = choose_tile(schedule, tiles_by_speed(cpu, lanes, rows, columns, ADDRESS_REGISTERS if uneven else 14))
    spare = -size(sides.rows[-1:]) % tile.rows / size(sides.rows[-1:])
    whole_rows = len(sides.rows) > 1 and schedule.choose("whole_rows", [spare < 0.03, spare >= 0.03])
    loops = tiled(schedule, nest, sides, tile, whole_rows)

    element = max(access.dtype.bytes for access in sides.left + sides.right)
    left_bytes, right_bytes = sum(map(nest.footprint, sides.left)) // size(sides.batch), columns * depth * element
    room = cpu.l2_bytes // 2
    # Holding one operand costs a pass over the other for each of its blocks.
    traffic = {
        "columns": right_bytes + left_bytes * math.ceil(right_bytes / room),
        "rows": left_bytes + right_bytes * math.ceil(left_bytes / room),
    }
    small = left_bytes <= right_bytes
    hold = schedule.choose("hold", sorted(traffic, key=lambda side: (traffic[side], (side == "rows") != small)))
    held, streamed = (loops.row_tiles, loops.column_tiles)[:: 1 if hold == "rows" else -1]
    held_count, streamed_count = (size([schedule.counter(loop)]) for loop in (held, streamed))
    tile_bytes = max((left_bytes if hold == "rows" else right_bytes) // held_count, 1)

    # A reduction too deep for a block of several tiles is taken in passes.
    needed = math.ceil(tile_bytes * min(held_count, 8) / room)
    longest = max(loops.depth, key=lambda loop: size([schedule.counter(loop)]))
    length = size([schedule.counter(longest)])
    options = [n for n in (needed, 2 * needed, 1, math.ceil(needed / 2), 4 * needed) if n == 1 or length // n >= 32]
    passes = schedule.choose("passes", options)
    outer_depth = []
    if passes > 1:
        first, loops.depth[loops.depth.index(longest)] = schedule.split(longest, -(-length // (8 * passes)) * 8)
        outer_depth = [first]

    threads = cpu.threads if nest.points >= 8 * PARALLEL_POINTS else 1
    fits = max(room * passes // tile_bytes, 1)
    wanted = 1 if streamed_count * size(sides.batch) >= 4 * threads else threads
    blocks = [balanced(held_count, int(fits * scale), wanted) for scale in (1, 0.5, 1.5, 0.25, 4)]
    held_block = schedule.choose("held_tiles", blocks)
    # More work items even out the threads; with passes, each also keeps its partial sums in cache.
    items = size(sides.batch) * math.ceil(held_count / held_block)
    most = room // 2 // (held_block * tile.rows * tile.columns * 4) if passes > 1 else streamed_count
    packed_here = hold == "columns" and not all(is_constant(schedule, access.tensor) for access in sides.right)
    shares = [math.ceil(threads * n / items) for n in ((2, 1, 8) if packed_here else (8, 2, 32))]
    blocks = [
        balanced(streamed_count, min(most, math.ceil(streamed_count / n)), threads if items % threads else 1)
        for n in shares
    ]
    held_blocks, held = schedule.split(held, held_block)
    streamed_blocks, streamed = schedule.split(streamed, schedule.choose("streamed_tiles", blocks))

    grid = [*loops.batch, held_blocks, streamed_blocks]
    inner_depth = accumulate(
        schedule, loops, [*grid, *outer_depth, streamed, held], schedule.choose("unroll", [2, 4, 1])
    )
    if threads > 1:
        for loop in grid:
            schedule.bind(loop, "parallel")
    column_blocks, column_tiles = (streamed_blocks, streamed) if hold == "rows" else (held_blocks, held)
    row_blocks, row_tiles = (held_blocks, held) if hold == "rows" else (streamed_blocks, streamed)
    panels = [*loops.batch, column_blocks, *outer_depth, column_tiles, *inner_depth, *loops.inside[1:]]
    strips = [*loops.batch, row_blocks, *outer_depth, row_tiles, *inner_depth, loops.inside[0]]
    copies: list[tuple[str, str | None]] = []
    for accesses, order, is_streamed in ((sides.right, panels, hold == "rows"), (sides.left, strips, hold != "rows")):
        for access in accesses:
            operand, here = access.tensor.name, streamed if is_streamed else (outer_depth or grid)[-1]
            if is_constant(schedule, access.tensor) and not access.children:
                packed = pack(schedule, stage, operand, None, order)
                large = nest.footprint(access) > cpu.l2_bytes // 8
                if is_streamed and large and schedule.choose("prefetch", [held_count > 1, held_count == 1]):
                    prefetch_panels(schedule, stage, packed, inner_depth, streamed)
            elif accesses is sides.right:
                place = schedule.choose("pack", _places(nest, sides, access, cpu, is_streamed, held_count, held_block))
                if place != "no":
                    at = here if place == "block" else None
                    inside = schedule.loops(stage)[schedule.loops(stage).index(at) + 1 :] if at else order
                    copies.append((pack(schedule, stage, operand, at, [x for x in order if x in inside]), at))

    at = held
    if passes > 1 and (epilogue or nest.output_stride(sides.columns[-1]) != 1):
        schedule.stage_out(stage, at := streamed_blocks)
    schedule.stage_out(stage, held, "register")
    for copy, place_of_copy in copies:
        vectorise(schedule, cpu, copy, place_of_copy)
    for late in take_epilogue(schedule, epilogue, at):
        vectorise(schedule, cpu, late)


def _places(nest: Nest, sides: Sides, access: Read, cpu: Cpu, streamed: bool, held: int, block: int) -> list[str]:
    """Where a right operand that is not constant may be packed: nowhere, in each block, or whole beforehand."""
    direct = _contiguous(access, sides.columns) and access.guard.always
    # Unpacked rows lie far apart, which only matters if they are read again and again.
    cached = nest.footprint(access) // size(sides.batch) <= cpu.l1_bytes
    copied = ["whole", "block"] if streamed and held > block else ["block", "whole"]
    if not direct:
        return copied
    return ["no", *copied] if cached or size(sides.rows) <= 12 else [*copied, "no"]


def _pad_short_runs(schedule: Schedule, cpu: Cpu, nest: Nest, sides: Sides) -> None:
    """Copy a padded left operand with its padding, where a test for each tap would cost as much as the products."""
    for access in sides.left:
        if not access.guard.always and not is_constant(schedule, access.tensor):
            run = size(var for var in sides.depth if var not in access.guard.variables)
            if schedule.choose("padded_copy", [run < SHORT_RUN, run >= SHORT_RUN]):
                vectorise(schedule, cpu, schedule.stage_in(nest.name, access.tensor.name, None))


def inner_contraction(
    schedule: Schedule, cpu: Cpu, nest: Nest, sides: Sides, tile: Tile, at: str, epilogue: Sequence[str] = ()
) -> list[str]:
    """A contraction inside a work item `at`, small enough to need no blocking. Returns the epilogue left over."""
    loops = tiled(schedule, nest, sides, tile)
    outer = [*loops.batch, loops.column_tiles, loops.row_tiles]
    depth = accumulate(schedule, loops, outer, unroll=2)
    around = schedule.loops(nest.name)
    order = [loop for loop in around if loop not in (loops.row_tiles, loops.inside[0])]
    for access in sides.right:
        operand = access.tensor.name
        if is_constant(schedule, access.tensor) and not access.children:
            packed = pack(schedule, nest.name, operand, None, order)
            if nest.footprint(access) > cpu.l1_bytes and schedule.choose("prefetch", [True, False]):
                prefetch_panels(schedule, nest.name, packed, depth, loops.column_tiles)
        elif not _contiguous(access, sides.columns) or (
            access.tensor.memory is Memory.GLOBAL and size(sides.rows) > 12
        ):
            # As far out as the operand stays the same: a tile of queries is packed once for all blocks of keys.
            used = {var.name for var in read_of(schedule, nest.name, operand).variables}
            shared = around[: around.index(outer[0])]
            place = [loop for loop in shared if loop == at or loop in used][-1]
            place = place if access.tensor.memory is Memory.GLOBAL else shared[-1]
            vectorise(schedule, cpu, pack(schedule, nest.name, operand, place, order[len(shared) :]), place)
    schedule.stage_out(nest.name, loops.row_tiles, "register")
    return take_epilogue(schedule, epilogue, loops.row_tiles)
