"""The space of stages that share rows, such as softmax and the norms, and of recurrences: one kernel for them all."""

from __future__ import annotations

import math
from collections.abc import Sequence

from kernsmith.ir.expr import Memory
from kernsmith.ir.size import Extent, greatest, product
from kernsmith.schedule import Schedule
from kernsmith.schedule.tree import readers
from kernsmith.spaces.gpu.maps import by_output, map_stage
from kernsmith.spaces.gpu.tiles import (
    RESIDENT_THREADS,
    aligned_width,
    around,
    block_sizes,
    ceil_power,
    dealt,
    floor_power,
    fused,
    tensor_bytes,
    unroll_if_short,
    vector_width,
)
from kernsmith.spaces.groups import Group, Recurrent, take_epilogue
from kernsmith.spaces.nest import Nest, names, size, stride, unit_loop
from kernsmith.targets.hardware import Gpu

MAX_HELD = 32  # Elements of one row that a thread keeps in registers.
EXCHANGE_BYTES = 16  # Of shared memory for each thread, kept free for reductions across threads.


def rows(schedule: Schedule, gpu: Gpu, group: Group) -> bool:
    """Give each row to a team of threads. False, with nothing done, if a row's tensors fit in no block."""
    nests = [Nest.of(schedule, stage) for stage in (*group.producers, group.root)]
    root, count = nests[-1], size(group.rows)
    slices = {stage: _slice(schedule, group, stage) for stage in group.producers}
    if root.reduced:
        slices[root.name] = [var.extent for var in root.spatial if var not in group.rows]
    lengths = {stage: greatest(product(extents)) for stage, extents in slices.items()}
    sizes = {s: n * sum(t.dtype.bytes for t in schedule.stage(s).targets) for s, n in lengths.items() if n > 1}
    room = gpu.max_shared_bytes - EXCHANGE_BYTES * min(gpu.max_threads, 256)
    if not root.loops or sum(n for stage, n in sizes.items() if schedule.stage(stage).reducer) > room:
        return False

    longest = max(nests, key=lambda nest: nest.points)
    length = longest.points // count
    own = [var for var in root.spatial + root.reduced if var not in group.rows]
    width = min((vector_width(root, var) for var in own[-1:]), default=1)
    largest = max(longest.leaf.reads, key=longest.footprint, default=None)
    # Where neighbouring rows are neighbours in memory, so must their threads be.
    across = largest is not None and any(stride(largest.tensor, largest.indices, var) == 1 for var in longest.spatial)
    across &= bool(longest.reduced) and count > 1
    wanted = max(floor_power(gpu.processors * RESIDENT_THREADS // count), 1 if across else 32)
    best = wanted if across else min(max(wanted, ceil_power(length // MAX_HELD)), 256)
    most = min(gpu.max_threads, 256 if gpu.warp == 1 else 1024, 8 if across else ceil_power(math.ceil(length / width)))
    lanes = schedule.choose("threads_a_row", around(best, 1, most))

    held = {stage for stage in sizes if _stays_with_its_thread(schedule, group, stage, slices[stage], lanes)}
    stored = sum(n for stage, n in sizes.items() if stage not in held)
    heights = [min(max(threads // lanes, 1), ceil_power(count)) for threads in block_sizes(gpu, lanes * count)]
    if stored * heights[0] > room:
        # A map is cheaper to repeat than to keep in global memory.
        for stage in [stage for stage in sizes if stage not in held and schedule.stage(stage).reducer is None]:
            schedule.inline(stage)
            stored -= sizes[stage]
    height = schedule.choose("rows_a_block", [min(n, floor_power(room // max(stored, 1))) for n in heights])

    schedule.reorder(*names(group.rows), *names(own))
    outer = fused(schedule, group.rows) if group.rows else unit_loop(schedule, own[0].name)[0]
    block, row = schedule.split(outer, height)
    schedule.bind(block, "block")
    schedule.bind(row, "thread")
    late: Sequence[str] = group.epilogue
    if root.reduced:
        schedule.stage_out(root.name, row, "shared" if root.name in sizes else "register")
        late = take_epilogue(schedule, group.epilogue, row)
    for stage in reversed(group.producers):
        if stage in schedule.stages:
            schedule.compute_at(stage, row, "register" if stage in held or stage not in sizes else "shared")
    for stage in schedule.stages:
        if row in schedule.loops(stage):
            inside(schedule, stage, row, lanes, width)
    for stage in late:
        map_stage(schedule, gpu, stage)
    return True


def _slice(schedule: Schedule, group: Group, stage: str) -> list[Extent]:
    """The extents of the part of a stage's tensor that belongs to one row."""
    shape = schedule.stage(stage).targets[0].shape
    return [extent for axis, extent in enumerate(shape) if axis not in group.axes[stage] and extent != 1]


def _stays_with_its_thread(schedule: Schedule, group: Group, stage: str, extents: list[Extent], lanes: int) -> bool:
    """Whether a map along one axis is read only by stages that run along that axis alone, element by element."""
    leaf = schedule.stage(stage)
    if leaf.reducer is not None or len(extents) != 1 or not isinstance(length := extents[0], int):
        return False
    (axis,) = (n for n, extent in enumerate(leaf.targets[0].shape) if n not in group.axes[stage] and extent != 1)
    for user in readers(schedule.program, leaf.targets):
        if Nest.of(schedule, user.name).points != size(group.rows) * length:
            return False
        along = (r.indices[axis].var for r in user.reads if r.tensor in leaf.targets)
        if not all(var is not None and var.extent == length for var in along):
            return False
    return length <= MAX_HELD * lanes


def inside(schedule: Schedule, stage: str, at: str, threads: int, width: int = 1) -> None:
    """Share a stage's own loops inside `at` among some threads."""
    nest = Nest.of(schedule, stage, at)
    outputs, terms = by_output(nest), nest.reduced
    schedule.reorder(*names(outputs + terms))
    if not outputs and not terms:
        return
    if not (outputs and terms):
        loops = outputs or terms
        turn, *_ = dealt(schedule, fused(schedule, loops), threads, aligned_width(loops[-1].extent, width))
        unroll_if_short(schedule, turn, MAX_HELD)
        return
    count = min(ceil_power(size(outputs)), threads)
    turn, thread = schedule.split(fused(schedule, outputs), count)
    schedule.bind(thread, "thread")
    if (parts := min(threads // count, floor_power(size(terms) // 2))) > 1:
        dealt(schedule, fused(schedule, terms), parts, 1)
    elif nest.leaf.targets[0].memory is not Memory.REGISTER:
        schedule.stage_out(stage, turn, "register")


def recurrent(schedule: Schedule, gpu: Gpu, group: Recurrent) -> None:
    """Give each run to a team of threads, as many as its largest stage can use."""
    count, most = size(group.runs), min(gpu.max_threads, 256)
    work = ceil_power(max(Nest.of(schedule, stage).points for stage in group.stages))
    makers = {schedule.stage(stage).targets: stage for stage in group.stages}
    local = [stage for targets, stage in makers.items() if targets[0].memory is Memory.SHARED]
    local.sort(key=lambda stage: tensor_bytes(schedule, stage))
    room = gpu.max_shared_bytes - EXCHANGE_BYTES * most
    while (stored := sum(tensor_bytes(schedule, stage) for stage in local)) > max(room, 0):
        schedule.spill(local.pop())
    lanes = schedule.choose("threads_a_run", around(work if work > 4 else 1, 1, min(most, work))[:3])
    heights = [max(min(threads, most) // lanes, 1) for threads in block_sizes(gpu, lanes * count)]
    height = schedule.choose("runs_a_block", [min(n, floor_power(room // max(stored, 1))) for n in heights])
    block, run = schedule.split(fused(schedule, group.runs), height)
    schedule.bind(block, "block")
    schedule.bind(run, "thread")
    for stage in group.stages:
        inside(schedule, stage, run, lanes)
