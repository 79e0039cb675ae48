"""The inner loops that every contraction shares: a register tile, stepping along the reduction."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kernsmith.ir.expr import Holds, Memory, Read, walk
from kernsmith.ir.index import Var, flattened, unflattened
from kernsmith.ir.size import product
from kernsmith.schedule import Schedule
from kernsmith.spaces.cpu.dots import dots_for, run_of
from kernsmith.spaces.cpu.tiles import Tile, bind_tile, choose_tile, lanes_for, pack, tiles_by_speed, ways_to_tile
from kernsmith.spaces.cpu.vectors import MAX_WINDOW, vectorise
from kernsmith.spaces.groups import epilogue_of, take_epilogue
from kernsmith.spaces.nest import Nest, Sides, conversion_steps, is_constant, names, size, stride, unit_loop
from kernsmith.targets.hardware import Cpu

SHORT_RUN = 32  # A loop of fewer steps than this does not repay what is done before it.
MAX_UNROLLED = 8  # Steps of a reduction that are unrolled whole.
FEW_ROWS = 12  # An operand that only this many rows use is not worth packing.


@dataclass
class Tiled:
    """A contraction's loops once its register tile is cut out."""

    stage: str
    batch: list[str]
    row_tiles: str
    column_tiles: str
    depth: list[str]
    row: str
    vector: str
    lane: str
    terms: list[str]  # The loop over those that a dot-product instruction takes at once, if one is used.


def contiguous(access: Read, loops: Sequence[Var]) -> bool:
    """Whether a read moves one element for each step of the loops taken as one."""
    fused = Var("fused", product(var.extent for var in loops))
    parts = dict(zip(loops, unflattened(fused.index, [var.extent for var in loops]), strict=True))
    return flattened(access.indices, access.tensor.shape).substituted(parts).stride(fused) == 1


def packs_free(schedule: Schedule, access: Read) -> bool:
    return is_constant(schedule, access.tensor) and not access.children


def ranked_sides(schedule: Schedule, cpu: Cpu, nest: Nest) -> list[Sides | None]:
    """The ways to tile a stage that are worth trying, best first. None is no tile, but vectors along any loop."""
    lanes, top = lanes_for(cpu, nest.leaf), len(nest.loops) == len(schedule.loops(nest.name))

    def with_tile(sides: Sides) -> float:
        rows, columns, depth = size(sides.rows), size(sides.columns), size(sides.depth)
        cycles = tiles_by_speed(cpu, lanes, rows, columns)[0].cycles(rows, columns) * depth
        if top and (dots := dots_for(schedule, cpu, nest, sides)):
            cycles /= dots[0].speed
        # Weights stay packed, so on the left they would be converted one element at a time, for every tile.
        if packs_free(schedule, sides.left[0]):
            cycles *= 1 + 0.3 * conversion_steps(nest.leaf, sides.left)
        for access in sides.right:
            if not packs_free(schedule, access):
                cycles += columns * depth * _packing_cycles(access, sides)
        cycles += is_planar(sides) * nest.footprint(sides.left[0]) / 4 / size(sides.batch)
        return (cycles + rows * columns * _storing_cycles(nest, sides, lanes)) * size(sides.batch)

    # Without a tile every product needs a load, and a dot product ends in a fold across lanes.
    without = [
        nest.points
        / size([var])
        * math.ceil(size([var]) / lanes)
        * (0.8 if size(nest.reduced) <= MAX_WINDOW or var in nest.reduced else 1.3)
        + 6 * size(nest.spatial) * (var in nest.reduced)
        for var in nest.spatial + nest.reduced
        if all(
            stride(access.tensor, access.indices, var) <= 2 or (var in nest.spatial and packs_free(schedule, access))
            for access in nest.leaf.reads
        )
    ]
    # Where positions come from data, each lane can gather its own.
    without += [1.5 * nest.points] * any(access.children for access in nest.leaf.reads)
    costs: list[tuple[float, Sides | None]] = [(with_tile(sides), sides) for sides in ways_to_tile(nest)]
    costs.append((min(without, default=4.0 * nest.points), None))
    costs.sort(key=lambda option: option[0])
    return [sides for cost, sides in costs if cost <= 1.5 * costs[0][0]]


def is_planar(sides: Sides) -> bool:
    """Whether the left operand is an image under a window, with many channels that each have a plane of their own."""
    left, run = sides.left[0], run_of(sides)
    windowed = any(index.variables & {*sides.rows} and index.variables & {*sides.depth} for index in left.indices)
    return windowed and size([run]) >= SHORT_RUN and stride(left.tensor, left.indices, run) > 1


def _packing_cycles(access: Read, sides: Sides) -> float:
    """For each element, from a plain copy to one in which each lane works out its own place and padding."""
    masked = not access.guard.variables.isdisjoint(sides.columns)
    if contiguous(access, sides.columns) and not masked:
        return 0.15
    if len(sides.columns) > 1:
        return 3
    near = any(stride(access.tensor, access.indices, var) in (1, 2) for var in sides.columns + sides.depth)
    return (0.6 if near else 2) + 0.8 * masked


def _storing_cycles(nest: Nest, sides: Sides, lanes: int) -> float:
    """For each element, beyond a vector's store: at fixed distances, or where each lane works out its own place."""
    if contiguous(Read(nest.leaf.targets[0], nest.leaf.indices), sides.columns):
        return 0
    return 0.5 if len(sides.columns) == 1 or lanes % size(sides.columns[1:]) == 0 else 2


def tiled(
    schedule: Schedule, nest: Nest, sides: Sides, tile: Tile, whole_rows: bool = False, terms: Sequence[str] = ()
) -> Tiled:
    """Cut out a register tile. With `whole_rows` it stays within the last row loop, so its rows are evenly spaced."""
    # The loop that reads neighbouring elements on the left, and tests no padding, goes innermost.
    left = max(sides.left, key=nest.footprint)
    # A tap that slides along the tile's rows does not, or LLVM would keep the elements that they share in registers.
    sliding = {var for index in left.indices if index.variables & {*sides.rows[-1:]} for var in index.variables}
    # One that picks the form of a term goes inside all, where unrolling decides it.
    picking = {var for node in walk(*nest.leaf.values) if isinstance(node, Holds) for var in node.variables}
    order = {
        v: (
            v in picking and size([v]) <= MAX_UNROLLED,
            v not in sliding,
            v not in left.guard.variables,
            -stride(left.tensor, left.indices, v),
        )
        for v in sides.depth
    }
    depth = [name for name in names(sorted(sides.depth, key=order.__getitem__)) if name not in terms]
    schedule.reorder(*names(sides.batch + sides.rows + sides.columns), *depth, *terms)
    columns, rows = schedule.fuse(*names(sides.columns)), names(sides.rows)
    if not rows:
        *rows, columns = unit_loop(schedule, columns)
    outer = rows[:-1] if whole_rows else []
    row_tiles, row = schedule.split(schedule.fuse(*rows[len(outer) :]), tile.rows)
    row_tiles = schedule.fuse(*outer, row_tiles)
    column_tiles, vector, lane = schedule.split(columns, tile.vectors, tile.lanes)
    return Tiled(nest.name, names(sides.batch), row_tiles, column_tiles, depth, row, vector, lane, list(terms))


def arrange(schedule: Schedule, loops: Tiled, outer: Sequence[str]) -> None:
    """Order the loops as `outer`, the reduction, the tile. The last of `outer` steps from tile to tile."""
    schedule.reorder(*outer, *loops.depth, loops.row, loops.vector, *loops.terms, loops.lane)
    bind_tile(schedule, [loops.row, loops.vector], loops.lane)
    schedule.peel(outer[-1])


def unroll(schedule: Schedule, loops: Tiled, factor: int) -> str | None:
    """Unroll the innermost steps of the reduction, unless each would need a test. Returns the loop around them."""
    *outer, name = loops.depth
    last = schedule.counter(name)
    tails = [c + last.index + 1 for c in schedule.stage(loops.stage).guard.conditions if last in c.variables]
    ends = [extent for tail in tails for extent in (tail.offset, *tail.terms.values())]
    if isinstance(last.extent, int) and last.extent <= MAX_UNROLLED and not ends:
        schedule.bind(name, "unrolled")
        return outer[-1] if outer else None
    if factor := next((n for n in range(factor, 1, -1) if all(end % n == 0 for end in (last.extent, *ends))), 0):
        name, steps = schedule.split(name, factor)
        schedule.bind(steps, "unrolled")
    return name


def prefetch_panels(schedule: Schedule, packed: str, steps: str | None, panels: str, reused: bool) -> None:
    """While one panel of packed weights is in use, fetch the next."""
    # A panel that is read only once streams as fast as the hardware's own prefetcher can go.
    if steps is not None and schedule.choose("prefetch", [reused, not reused]):
        schedule.prefetch(steps, schedule.stage(packed).targets[0].name, panels)


def accumulate_in_registers(schedule: Schedule, loops: Tiled, at: str) -> None:
    schedule.stage_out(loops.stage, at, "register")
    # Spare lanes may add up anything, as they are never written out.
    schedule.pad(loops.stage, loops.lane)


def inner_contraction(
    schedule: Schedule,
    cpu: Cpu,
    nest: Nest,
    sides: Sides,
    tile: Tile,
    at: str | None,
    epilogue: Sequence[str] = (),
    packed_whole: bool = False,
) -> list[str]:
    """A contraction inside a work item `at`, small enough to need no blocking. Returns the epilogue left over.

    With `packed_whole`, the right operand is packed before the work items start, as weights always are.
    """
    loops = tiled(schedule, nest, sides, tile)
    outer = [*loops.batch, loops.column_tiles, loops.row_tiles]
    arrange(schedule, loops, outer)
    around = schedule.loops(nest.name)
    shared = around[: around.index(outer[0])]
    order = [loop for loop in around if loop not in (loops.row_tiles, loops.row)]
    streamed = []
    for access in sides.right:
        operand, in_memory = access.tensor.name, access.tensor.memory is Memory.GLOBAL
        if packed_whole or packs_free(schedule, access):
            packed = pack(schedule, nest.name, operand, None, order)
            streamed += [packed] * (nest.footprint(access) > cpu.l1_bytes)
        elif not contiguous(access, sides.columns) or (in_memory and size(sides.rows) > FEW_ROWS):
            # As far out as the operand stays the same: a tile of queries is packed once for all blocks of keys.
            used = {var.name for var in access.variables}
            place = next((loop for loop in shared[::-1] if loop == at or loop in used or not in_memory), None)
            vectorise(schedule, cpu, pack(schedule, nest.name, operand, place, order[len(shared) :]), place)
    steps = unroll(schedule, loops, 2)
    for packed in streamed:
        prefetch_panels(schedule, packed, steps, loops.column_tiles, size(sides.rows) > tile.rows)
    accumulate_in_registers(schedule, loops, loops.row_tiles)
    return take_epilogue(schedule, epilogue, loops.row_tiles)


def inner_stages(schedule: Schedule, cpu: Cpu, stages: Sequence[str], at: str | None) -> None:
    """Schedule stages that lie inside a work item, each contraction with the maps that follow it."""
    pending = list(stages)
    while pending:
        nest = Nest.of(schedule, pending.pop(0), at)
        options = ranked_sides(schedule, cpu, nest) if nest.sides() else [None]
        if (sides := options[0]) is None:
            vectorise(schedule, cpu, nest.name, at)
            continue
        following = [leaf for leaf in schedule.program.leaves if leaf.name in pending[:1]]
        epilogue = [leaf.name for leaf in epilogue_of(schedule, nest.leaf, [nest.leaf, *following])]
        tiles = tiles_by_speed(cpu, lanes_for(cpu, nest.leaf), size(sides.rows), size(sides.columns))
        left = inner_contraction(schedule, cpu, nest, sides, choose_tile(schedule, tiles), at, epilogue)
        pending = [stage for stage in pending if stage not in epilogue or stage in left]
