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
from kernsmith.spaces.nest import Nest, names, packs_free, size, stride, unit_loop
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
    if access is not None and packs_free(schedule, access) and size(nest.reduced) >= 128:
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


def _most_threads(gpu: Gpu, nest: Nest, results: int) -> int:
    """The largest block whose threads can each pass this many results through shared memory."""
    each = results * sum(tensor.dtype.bytes for tensor in nest.leaf.targets)
    return floor_power(min(gpu.max_threads, gpu.max_shared_bytes // each))


def _over_terms(schedule: Schedule, gpu: Gpu, nest: Nest) -> str:
    sharing, access = _sharing(nest), _largest(nest)
    outputs = [var for var in by_output(nest) if var not in sharing]
    # Terms that share an element of the largest operand, as the nibbles of a byte do, stay with one thread.
    within = [var for var in nest.reduced[1:] if access and var not in access.variables and var.extent in (2, 4)]
    terms = sorted((var for var in nest.reduced if var not in within), key=lambda var: -_step(nest, var))
    schedule.reorder(*names(outputs + terms + sharing + within))
    if access is not None and outputs and packs_free(schedule, access) and _step(nest, terms[-1]) != 1:
        used = [var for var in outputs + terms + within if var in access.variables]
        with schedule.attempt():
            schedule.stage_in(nest.name, nest.leaf.reads.index(access), None, by=names(used))
        nest = Nest.of(schedule, nest.name)

    width = vector_width(nest, terms[-1])
    vectors, count, inner = math.ceil(size(terms) / width), size(outputs), names(sharing + within)
    # One load of a small operand serves several outputs, if there are enough to spare.
    reuse = [2, 1, 4] if count * vectors > 4 * gpu.processors * RESIDENT_THREADS else [1, 2, 4]
    several = schedule.choose("outputs_a_thread", reuse) if nest.sides() and count > 8 >= size(sharing) else 1
    count = math.ceil(count / several)
    wanted = max(floor_power(gpu.processors * RESIDENT_THREADS // 2 // count), 32)
    most = _most_threads(gpu, nest, several * size(sharing))
    lanes = schedule.choose("threads_an_output", around(min(wanted, 256), 1, min(most, ceil_power(vectors))))
    each = [max(min(threads, most) // lanes, 1) for threads in block_sizes(gpu, lanes * count)]
    height = schedule.choose("outputs_a_block", [min(n, ceil_power(count)) for n in each])
    depth = fused(schedule, terms)
    if outputs:
        block, row, own = schedule.split(fused(schedule, outputs), height, several)
        inner.insert(0, own)
        schedule.bind(row, "thread")
    else:
        block, depth = unit_loop(schedule, depth)
    turns = schedule.choose("loads_in_flight", [min(n, floor_power(vectors // lanes)) for n in (4, 8, 2)])
    rounds, turn, thread, lane = schedule.split(depth, turns, lanes, width)
    schedule.reorder(rounds, turn, thread, *inner, lane)
    schedule.bind(block, "block")
    schedule.bind(thread, "thread")
    bind_all(schedule, "unrolled", [turn, *inner])
    schedule.bind(lane, "vector")
    for read in schedule.stage(nest.name).reads if within else ():
        if read.variables.issuperset([*within, schedule.counter(lane)]):
            by = [loop for loop in inner[: -len(within)] if schedule.counter(loop) in read.variables]
            copy = schedule.stage_in(nest.name, read.tensor.name, thread, "register", [*by, lane, *names(within)])
            loops = names(Nest.of(schedule, copy).spatial)
            run = [loop for loop in loops if len(loops) - loops.index(loop) <= len(within) + (width > 1)]
            bind_all(schedule, "unrolled", loops[: -len(run)])
            schedule.bind(fused(schedule, run), "vector")
    schedule.stage_out(nest.name, block, "register")
    if lanes > 1 and 1 < width <= 4 * MAX_VECTORS // (several * size(sharing)):
        # With a partial result for each lane, a term costs one operation.
        folding = Nest.of(schedule, schedule.factor_reduction(nest.name, [thread, lane], block, "register"))
        schedule.bind(folding.reduced[0].name, "thread")
        schedule.bind(folding.reduced[1].name, "unrolled")
    return block


def _over_outputs(schedule: Schedule, gpu: Gpu, nest: Nest) -> str:
    sharing = _sharing(nest)
    outputs = sorted((var for var in by_output(nest) if var not in sharing), key=lambda var: -_step(nest, var))
    terms, count = sorted(nest.reduced, key=lambda var: -_step(nest, var)), size(outputs)
    schedule.reorder(*names(outputs + terms + sharing))
    for access in nest.leaf.reads:
        if packs_free(schedule, access) and stride(access.tensor, access.indices, outputs[-1]) > 1:
            used = [var for var in terms + sharing + outputs if var in access.variables]
            with schedule.attempt():
                schedule.stage_in(nest.name, access.tensor.name, None, by=names(used))
    nest = Nest.of(schedule, nest.name)

    widest = min(vector_width(nest, outputs[-1]), floor_power(2 * MAX_VECTORS // size(sharing)))
    width = schedule.choose("width", [min(widest, floor_power(count // (128 * gpu.processors))), widest, 1])
    spare = min(gpu.processors * RESIDENT_THREADS * width // count, size(terms) // 4, 32)
    most = _most_threads(gpu, nest, 2 * width * size(sharing))
    parts = schedule.choose("threads_an_output", around(floor_power(spare), 1, min(size(terms), most))[:3])
    sizes = block_sizes(gpu, count // width)
    if parts > 1:
        sizes = around(min(max(256 // parts, 8), 32), 1, min(most // parts, ceil_power(count)))[:3]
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
