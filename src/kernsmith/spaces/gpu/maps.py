"""The space of maps and scatters: a vector for each thread, and transposes through shared memory."""

from __future__ import annotations

from kernsmith.ir.expr import Read
from kernsmith.ir.index import Var
from kernsmith.schedule import Schedule
from kernsmith.spaces.gpu.tiles import bind_all, block_sizes, dealt, floor_power, fused, vector_width
from kernsmith.spaces.nest import Nest, names, size, stride
from kernsmith.targets.atoms import VECTOR_BYTES
from kernsmith.targets.hardware import Gpu

TILE = 32  # A row of banks, and a whole line of the cache.


def by_output(nest: Nest) -> list[Var]:
    """The spatial loops, with the one along which the output is contiguous last."""
    return sorted(nest.spatial, key=lambda var: -nest.output_stride(var))


def map_stage(schedule: Schedule, gpu: Gpu, stage: str) -> None:
    nest = Nest.of(schedule, stage)
    if not (loops := by_output(nest)) or _transposed(schedule, gpu, nest, loops):
        return
    points = size(loops)
    schedule.reorder(*names(loops), *names(nest.ordered))
    # Elements in one line are contiguous whatever their number, and only the last block meets their tail.
    widest = 1 if nest.ordered else vector_width(nest, loops[-1], VECTOR_BYTES if len(loops) == 1 else None)
    narrow = min(widest, floor_power(points // (128 * gpu.processors)))
    width = schedule.choose("width", [narrow, widest, 1])
    threads = schedule.choose("threads", block_sizes(gpu, points // width))
    block, _, lane = dealt(schedule, fused(schedule, loops), threads, width)
    schedule.reorder(*names(nest.ordered), lane)
    schedule.bind(block, "block")
    if width > 1:
        schedule.peel(block)


def _transposed(schedule: Schedule, gpu: Gpu, nest: Nest, loops: list[Var]) -> bool:
    """Where an operand is contiguous along another loop than the output, turn square tiles of it."""
    turned: list[tuple[Var, Read]] = [
        (var, access)
        for access in nest.leaf.reads
        for var in loops[:-1]
        if stride(access.tensor, access.indices, var) == 1 and stride(access.tensor, access.indices, loops[-1]) > 2
    ]
    if not turned or nest.ordered:
        return False
    down, access = max(turned, key=lambda pair: nest.footprint(pair[1]))
    fits = TILE * (TILE + 1) * access.dtype.bytes <= gpu.max_shared_bytes and gpu.max_threads >= TILE
    if not fits or min(size([down]), size(loops[-1:])) < TILE // 4 or not schedule.choose("turned", [True, False]):
        return False
    height = schedule.choose("rows_a_turn", [min(n, floor_power(gpu.max_threads // TILE)) for n in (8, 4, 16)])
    tiles_down, row = schedule.split(down.name, TILE)
    tiles_across, column = schedule.split(loops[-1].name, TILE)
    grid = [*(var.name for var in loops[:-1] if var is not down), tiles_down, tiles_across]
    schedule.reorder(*grid, row, column)
    bind_all(schedule, "block", grid)
    copy = schedule.stage_in(nest.name, nest.leaf.reads.index(access), tiles_across, "shared", [column, row])
    schedule.set_layout(copy, [0, 1], padding=1)
    for stage in (copy, nest.name):
        *_, outer, inner = schedule.loops(stage)
        turn, thread = schedule.split(outer, height)
        schedule.bind(turn, "unrolled")
        bind_all(schedule, "thread", [thread, inner])
    return True
