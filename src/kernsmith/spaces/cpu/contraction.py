"""The space of contractions: matrix products, convolutions, and any sum whose operands use different axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kernsmith.ir.expr import Expr, Read, halves, reads
from kernsmith.ir.program import MAX_TAIL_LENGTHS
from kernsmith.ir.size import greatest, least, typical
from kernsmith.schedule import Schedule
from kernsmith.spaces.cpu.blocking import choose_blocking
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

ALIASED_STRIDE = 256  # In elements.
USES_A_COPY = 24  # Products for each element copied, and each step of a run.


@dataclass(frozen=True)
class _Use:
    """How the loops go through one operand."""

    order: list[str]  # All that it moves along, outermost first.
    at: str  # An iteration of this takes a part that is worth a copy: a held block, or a streamed tile.
    streams: bool


def contraction(schedule: Schedule, cpu: Cpu, stage: str, side: int, epilogue: Sequence[str]) -> str | None:
    """Schedule a top-level contraction by its `side`th choice of columns.

    Returns a loop, if there is one, of which each iteration takes whole rows that few others take.
    """
    nest = Nest.of(schedule, stage)
    dots = [dot.name for dot in dots_for(schedule, cpu, nest, ways_to_tile(nest)[side])]
    if dot := DOTS.get(schedule.choose("instruction", [*dots, "plain"])) if dots else None:
        terms = [split_into_words(schedule, cpu, stage, side, dot)]
    else:
        terms = []
        _copy_left(schedule, cpu, nest, side)
    nest = Nest.of(schedule, stage)
    sides = ways_to_tile(nest)[side]
    spare = int(dot is not None and not dot.accumulates)
    tile = _register_tile(schedule, cpu, nest, sides, spare)
    # Lanes that lie apart in the result are stored one by one, unless they would share a few sets of the cache.
    crowded = (apart := nest.output_stride(sides.columns[-1])) % ALIASED_STRIDE == 0
    turned = apart != 1 and schedule.choose("turn_in_scratch", [crowded, not crowded])
    # A tail in each row of an image wastes little, but leaves gaps among the sums that are to be turned.
    divides = -size(sides.rows[-1:]) % tile.rows <= (0 if turned else 0.03 * size(sides.rows[-1:]))
    whole_rows = len(sides.rows) > 1 and schedule.choose("whole_rows", [divides, not divides])
    loops = tiled(schedule, nest, sides, tile, whole_rows, terms)
    threads = cpu.threads if nest.points >= 8 * PARALLEL_POINTS else 1
    blocking = choose_blocking(schedule, cpu, nest, sides, loops, tile, threads, turned)

    row_blocks, row_tiles = schedule.split(loops.row_tiles, blocking.row_tiles)
    column_blocks, column_tiles = schedule.split(loops.column_tiles, blocking.column_tiles)
    if blocking.holds_rows:
        grid, held, streamed = [*loops.batch, row_blocks, column_blocks], row_tiles, column_tiles
    else:
        grid, held, streamed = [*loops.batch, column_blocks, row_blocks], column_tiles, row_tiles
    if blocking.rows_outermost:
        grid = [row_blocks, *loops.batch, column_blocks]
    schedule.reorder(*grid, row_tiles, loops.row, column_tiles, loops.vector, loops.lane)
    for loop in grid if threads > 1 else ():
        schedule.bind(loop, "parallel")

    late, in_scratch = list(epilogue), turned or (blocking.passes > 1 and (bool(epilogue) or apart != 1))
    if in_scratch:
        late = _finish_from_scratch(schedule, cpu, stage, grid[-1], epilogue)
    passes = _passes(schedule, loops, blocking.passes)
    arrange(schedule, loops, [*passes, streamed, held])

    def use(blocks: str, tiles: str, *inner: str) -> _Use:
        order = [*loops.batch, blocks, *passes, tiles, *loops.depth, *inner]
        return _Use(order, streamed if tiles == streamed else (passes or grid)[-1], tiles == streamed)

    panels = use(column_blocks, column_tiles, loops.vector, loops.lane, *terms)
    strips = use(row_blocks, row_tiles, loops.row)
    again = panels.streams and size([schedule.counter(row_blocks)]) > 1
    packs, fetched = [], []
    for access, how in [*((r, panels) for r in sides.right), *((r, strips) for r in sides.left)]:
        if packs_free(schedule, access):
            packs.append(packed := pack(schedule, stage, access.tensor.name, None, how.order))
            if nest.footprint(access) > cpu.l2_bytes // 4 and (how.streams or passes):
                fetched.append((packed, how.at))
        elif how is panels:
            place = schedule.choose("pack", _places(cpu, nest, sides, access, again, dot is not None))
            if place != "no":
                at = None if place == "whole" else how.at
                vectorise(
                    schedule, cpu, pack(schedule, stage, access.tensor.name, at, _inside(schedule, stage, how, at)), at
                )
        elif _lies_across(cpu, nest, sides, access) and not dot:
            repays = size(sides.columns) >= 16 * tile.columns
            if schedule.choose("pack_strips", [repays, not repays]):
                vectorise(schedule, cpu, pack(schedule, stage, access.tensor.name, None, how.order))

    if not dot and (converting := conversion_steps(nest.leaf, sides.right)) and packs_free(schedule, sides.right[0]):
        # Packed weights are widened in registers, unless enough rows would repeat that to repay a panel.
        repays = blocking.row_tiles > 2 and converting > 1
        if schedule.choose("widen_panels", [repays, not repays]):
            operand, order = schedule.stage(packs[0]).targets[0].name, _inside(schedule, stage, panels, panels.at)
            vectorise(schedule, cpu, schedule.stage_in(stage, operand, panels.at, by=order, converted=True), panels.at)
            fetched = []

    steps = unroll(schedule, loops, schedule.choose("unroll", [1, 2] if spare else [2, 4, 1]))
    for packed, at in fetched:
        prefetch_panels(schedule, packed, steps, at, size(sides.rows) > tile.rows)
    accumulate_in_registers(schedule, loops, held)
    if dot:
        schedule.use_atom(stage, dot.name)
    for name in late if in_scratch else take_epilogue(schedule, late, held):
        vectorise(schedule, cpu, name)
    return strips.at if not passes and size([schedule.counter(column_blocks)]) <= 2 else None


def _register_tile(schedule: Schedule, cpu: Cpu, nest: Nest, sides: Sides, spare: int) -> Tile:
    uneven = len(sides.rows) > 1 or any(not access.guard.always for access in sides.left)
    tallest = ADDRESS_REGISTERS if uneven else 14
    if any(least(var.extent) < SHORT_RUN < greatest(var.extent) for var in sides.rows):
        tallest = MAX_TAIL_LENGTHS  # Each length that a run-time tail can have gets code of its own.
    lanes = lanes_for(cpu, nest.leaf)
    # Where the factors each combine a row's elements with a column's, all of those are live at once, and so are they.
    combined = sum(_combines(factor, sides) for factor in halves(nest.leaf.values[0]) or ())
    operands = len(sides.right) if combined else 1
    rows, columns = size(sides.rows), size(sides.columns)
    return choose_tile(schedule, tiles_by_speed(cpu, lanes, rows, columns, tallest, spare + combined, operands))


def _combines(factor: Expr, sides: Sides) -> bool:
    return all(not set(side).isdisjoint(reads(factor)) for side in (sides.left, sides.right))


def _inside(schedule: Schedule, stage: str, how: _Use, at: str | None) -> list[str]:
    around = schedule.loops(stage)
    return [loop for loop in how.order if at is None or around.index(loop) > around.index(at)]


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
