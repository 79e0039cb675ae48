"""The space of reductions that need no tile: sums, pools, depthwise windows, and products with a few vectors.

Neighbouring threads take neighbouring elements of the largest operand, whether those are terms or outputs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from kernsmith.ir.expr import Read
from kernsmith.ir.index import Var
from kernsmith.schedule import Schedule
from kernsmith.spaces.gpu.maps import by_output, map_stage
from kernsmith.spaces.gpu.tiles import (
    RESIDENT_THREADS,
    around,
    bind_all,
    block_sizes,
    ceil_power,
    floor_power,
    fused,
    unroll_if_short,
    vector_width,
)
from kernsmith.spaces.groups import take_epilogue
from kernsmith.spaces.nest import Nest, is_constant, names, size, stride, unit_loop
from kernsmith.targets.hardware import Gpu

MAX_WINDOW = 49  # Reductions of at most this many terms are unrolled.
MAX_VECTORS = 16  # Outputs that one thread makes from each element of the largest operand.
TERMS_A_BLOCK = 1 << 14  # With fewer, a second kernel costs more than sharing the terms among blocks saves.


def reduction(schedule: Schedule, gpu: Gpu, stage: str, epilogue: Sequence[str] = ()) -> None:
    nest = Nest.of(schedule, stage)
    if nest.reduced and (parts := _parts(schedule, gpu, nest)) > 1:
        longest = max(nest.reduced, key=lambda var: size([var]))
        part, rest = schedule.split(longest.name, ceil_power(math.ceil(size([longest]) / parts)))
        schedule.reorder(part, *(rest if loop.var is longest else loop.name for loop in nest.loops))
        combining = schedule.factor_reduction(stage, [part])
        _in_blocks(schedule, gpu, Nest.of(schedule, stage), ())
        nest = Nest.of(schedule, combining)
    for late in _in_blocks(schedule, gpu, nest, epilogue):
        map_stage(schedule, gpu, late)


def _parts(schedule: Schedule, gpu: Gpu, nest: Nest) -> int:
    """Among how many blocks the terms of each output are shared, where the outputs are too few to go round."""
    blocks = max(size(nest.spatial) // (1 if _along_terms(schedule, nest) else 32), 1)
    parts = floor_power(min(4 * gpu.processors // blocks, nest.points // blocks // TERMS_A_BLOCK))
    return schedule.choose("parts", [*around(parts, 1, size(nest.reduced))[:3], 1]) if parts > 3 else 1


def _largest(nest: Nest) -> Read | None:
    return max(nest.leaf.reads, key=nest.footprint, default=None)


def _step(nest: Nest, var: Var) -> int:
    access = _largest(nest)
    return (stride(access.tensor, access.indices, var) if access else 0) or 1 << 50


def _along_terms(schedule: Schedule, nest: Nest) -> bool:
    """Whether threads are better spread over the terms than over the outputs."""
    if not nest.spatial or not nest.reduced:
        return bool(nest.reduced)
    access = _largest(nest)
    if access is not None and is_constant(schedule, access.tensor) and size(nest.reduced) >= 128:
        return True
    steps = [min(_step(nest, var) for var in loops) for loops in (nest.reduced, nest.spatial)]
    return steps[0] < steps[1] and steps[1] >= 8


def _in_blocks(schedule: Schedule, gpu: Gpu, nest: Nest, epilogue: Sequence[str]) -> Sequence[str]:
    """Returns the stages of the epilogue that were not taken in."""
    if not nest.reduced:
        map_stage(schedule, gpu, nest.name)
        return epilogue
    along = _along_terms(schedule, nest)
    return take_epilogue(schedule, epilogue, (_over_terms if along else _over_outputs)(schedule, gpu, nest))


def _sharing(nest: Nest) -> list[Var]:
    """A few outputs that all use the same elements of the largest operand, so that one thread should make them."""
    access = _largest(nest)
    loops = [var for var in nest.spatial if access is not None and var not in access.variables]
    few = all(isinstance(var.extent, int) for var in loops) and size(loops) <= MAX_VECTORS
    return loops if few and len(loops) < len(nest.spatial) else []


def _over_terms(schedule: Schedule, gpu: Gpu, nest: Nest) -> str:
    sharing = _sharing(nest)
    outputs = [var for var in by_output(nest) if var not in sharing]
    terms = sorted(nest.reduced, key=lambda var: -_step(nest, var))
    schedule.reorder(*names(outputs + terms + sharing))
    access = _largest(nest)
    if access is not None and outputs and is_constant(schedule, access.tensor) and _step(nest, terms[-1]) != 1:
        used = [var for var in outputs + terms if var in access.variables]
        with schedule.attempt():
            schedule.stage_in(nest.name, nest.leaf.reads.index(access), None, by=names(used))
        nest = Nest.of(schedule, nest.name)

    width = vector_width(nest, terms[-1])
    vectors, count = math.ceil(size(terms) / width), size(outputs)
    wanted = max(floor_power(gpu.processors * RESIDENT_THREADS // count), 32)
    lanes = schedule.choose("threads_an_output", around(min(wanted, 256), 1, min(gpu.max_threads, ceil_power(vectors))))
    each = [max(threads // lanes, 1) for threads in block_sizes(gpu, lanes * count)]
    height = schedule.choose("outputs_a_block", [min(n, ceil_power(count)) for n in each])
    depth = fused(schedule, terms)
    if outputs:
        block, row = schedule.split(fused(schedule, outputs), height)
    else:
        (block, depth), row = unit_loop(schedule, depth), None
    turns = min(max(floor_power(vectors // lanes), 1), schedule.choose("loads_in_flight", [4, 8, 2]))
    rounds, turn, thread, lane = schedule.split(depth, turns, lanes, width)
    schedule.reorder(rounds, turn, thread, *names(sharing), lane)
    schedule.bind(block, "block")
    bind_all(schedule, "thread", filter(None, [row, thread]))
    bind_all(schedule, "unrolled", [turn, *names(sharing)])
    schedule.bind(lane, "vector")
    schedule.stage_out(nest.name, block, "register")
    if width > 1 and width * size(sharing) <= 4 * MAX_VECTORS and lanes > 1:
        # With a partial result for each lane, a term costs one operation.
        loops = schedule.loops(schedule.factor_reduction(nest.name, [thread, lane], block, "register"))
        schedule.bind(loops[-2 - len(sharing)], "thread")
        schedule.bind(loops[-1], "unrolled")
    return block


def _over_outputs(schedule: Schedule, gpu: Gpu, nest: Nest) -> str:
    sharing = _sharing(nest)
    outputs = sorted((var for var in by_output(nest) if var not in sharing), key=lambda var: -_step(nest, var))
    terms, count = sorted(nest.reduced, key=lambda var: -_step(nest, var)), size(outputs)
    schedule.reorder(*names(outputs + terms + sharing))
    for access in nest.leaf.reads:
        if is_constant(schedule, access.tensor) and stride(access.tensor, access.indices, outputs[-1]) > 1:
            used = [var for var in terms + sharing + outputs if var in access.variables]
            with schedule.attempt():
                schedule.stage_in(nest.name, access.tensor.name, None, by=names(used))
    nest = Nest.of(schedule, nest.name)

    widest = min(vector_width(nest, outputs[-1]), floor_power(2 * MAX_VECTORS // size(sharing)))
    width = schedule.choose("width", [min(widest, floor_power(count // (128 * gpu.processors))), widest, 1])
    spare = min(gpu.processors * RESIDENT_THREADS * width // count, size(terms) // 4, 32)
    parts = schedule.choose("threads_an_output", around(floor_power(spare), 1, min(size(terms), gpu.max_threads))[:3])
    room = gpu.max_shared_bytes // (2 * width * size(sharing) * sum(t.dtype.bytes for t in nest.leaf.targets))
    if parts > 1:
        parts = min(parts, floor_power(room))
        sizes = around(min(max(256 // parts, 8), 32), 1, min(min(gpu.max_threads, room) // parts, ceil_power(count)))[
            :3
        ]
    else:
        sizes = block_sizes(gpu, count // width)
    block, thread, lane = schedule.split(fused(schedule, outputs), schedule.choose("threads", sizes), width)
    depth, across = names(terms), []
    if parts > 1:
        rounds, turn, part = schedule.split(fused(schedule, terms), min(floor_power(size(terms) // parts), 4), parts)
        depth, across = [rounds, turn], [part]
        schedule.bind(turn, "unrolled")
    elif size(terms) <= MAX_WINDOW:
        for loop in depth:
            unroll_if_short(schedule, loop, MAX_WINDOW)
    schedule.reorder(block, *across, thread, *depth, *names(sharing), lane)
    schedule.bind(block, "block")
    bind_all(schedule, "thread", [*across, thread])
    bind_all(schedule, "unrolled", names(sharing))
    schedule.bind(lane, "vector")
    schedule.stage_out(nest.name, block, "shared" if across else "register")
    return block
