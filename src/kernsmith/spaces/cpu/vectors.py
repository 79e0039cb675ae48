"""The space of maps, scatters and plain reductions: vectors along the loop that is most often contiguous."""

from __future__ import annotations

import math
from collections.abc import Sequence, Set

from kernsmith.ir.expr import Apply, Op, Read, gathers, walk
from kernsmith.ir.index import Var, flattened
from kernsmith.ir.program import Leaf
from kernsmith.ir.size import least, typical
from kernsmith.schedule import Schedule
from kernsmith.spaces.cpu.tiles import PARALLEL_POINTS, balanced, bind_tile, lanes_for, pack
from kernsmith.spaces.groups import take_epilogue
from kernsmith.spaces.nest import IRREGULAR, Nest, index_step, names, packs_free, size, stride, unit_loop
from kernsmith.targets.hardware import Cpu

MAX_WINDOW = 49  # Reductions of at most this many terms are unrolled, so that neighbouring outputs share loads.
SPLIT_POINTS = 1 << 16
_LONG = {Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P, Op.ERF, Op.TANH, Op.ATAN, Op.ASIN, Op.ACOS}
WIDE_ROW_BYTES = 256
STRIP = 2048  # Results that stay in the first-level cache while rows stream past them.
MOST_ITEMS = 32  # For each thread.


def vectorise(schedule: Schedule, cpu: Cpu, stage: str, at: str | None = None, epilogue: Sequence[str] = ()) -> None:
    """Schedule a stage's own loops inside `at`, or across threads at the top level, and then its epilogue's."""
    nest = Nest.of(schedule, stage, at)
    top = len(nest.loops) == len(schedule.loops(stage))
    parallel = top and cpu.threads > 1 and nest.points >= PARALLEL_POINTS
    if nest.reduced and parallel and nest.points >= SPLIT_POINTS and _starved(nest, cpu):
        combining = _split_across_threads(schedule, cpu, nest)
        _vectorise(schedule, cpu, Nest.of(schedule, stage), parallel, ())
        nest, parallel = Nest.of(schedule, combining), False
    for late in _vectorise(schedule, cpu, nest, parallel, epilogue):
        vectorise(schedule, cpu, late, at)


def put_last(schedule: Schedule, copy: str, access: Read, loop: Var) -> None:
    """Lay out the copy of an operand so that the axis which a loop moves along is innermost."""
    schedule.set_layout(copy, sorted(range(len(access.indices)), key=lambda n: loop in access.indices[n].variables))


def _vectorise(schedule: Schedule, cpu: Cpu, nest: Nest, parallel: bool, epilogue: Sequence[str]) -> Sequence[str]:
    """Returns the stages of the epilogue that were not taken in."""
    lanes = lanes_for(cpu, nest.leaf)
    ranked = sorted(reversed(nest.spatial + nest.reduced), key=lambda var: _lane_cost(schedule, nest, var, lanes))
    if not ranked:
        return epilogue
    threads = cpu.threads if parallel else 0
    if not nest.reduced and _transposed(schedule, nest, lanes, threads):
        return epilogue
    costs = [_lane_cost(schedule, nest, var, lanes) for var in ranked]
    close = [var for var, cost in zip(ranked, costs, strict=True) if cost <= 1.5 * costs[0]]
    lane = ranked[schedule.choose("lanes_along", range(len(close)))] if len(close) > 1 else ranked[0]
    if lane in nest.reduced:
        return _along_reduction(schedule, nest, lane, lanes, threads, epilogue)
    if _strides_through_memory(schedule, cpu, nest, lane) and (rows := schedule.choose("rows_a_pass", [8, 4, 0])):
        return _in_passes(schedule, nest, lane, lanes, threads, rows, epilogue)
    if nest.reduced:
        return _across_outputs(schedule, cpu, nest, lane, lanes, threads, epilogue)
    _map(schedule, nest, lane, lanes, threads)
    return epilogue


def is_costly(leaf: Leaf) -> bool:
    return any(isinstance(node, Apply) and node.op in _LONG for node in walk(*leaf.values))


def _lane_cost(schedule: Schedule, nest: Nest, var: Var, lanes: int) -> float:
    """About the cycles for each point, with vectors along a loop."""
    extent = size([var])
    cycles = 1.0 + 0.5 * sum(isinstance(node, Apply) for node in walk(*nest.leaf.values))
    for access in nest.leaf.reads:
        step = stride(access.tensor, access.indices, var)
        repacked = nest.reduced and var in nest.spatial and packs_free(schedule, access)
        uneven = flattened(access.indices, access.tensor.shape).stride(var) is None
        cycles += 0.5 if repacked else {0: 0.5, 1: 0.5, 2: 2}.get(IRREGULAR if uneven else step, lanes)
        # Digits are worked out for every lane, where gathered positions are simply loaded.
        cycles += lanes * bool(uneven and not repacked and not access.children)
    if var in nest.reduced:
        cycles += 12 * lanes / size(nest.reduced)
    elif nest.output_stride(var) != 1:
        cycles += 1.5 * lanes / size(nest.reduced)
    return cycles * math.ceil(extent / lanes) / extent


def _starved(nest: Nest, cpu: Cpu) -> bool:
    """Whether the outputs are too few to share among the threads."""
    shares = size(nest.spatial)
    if any(stride(r.tensor, r.indices, var) == 1 for r in nest.leaf.reads for var in nest.spatial):
        shares //= 4 * lanes_for(cpu, nest.leaf)
    return shares < cpu.threads


def _split_across_threads(schedule: Schedule, cpu: Cpu, nest: Nest) -> str:
    longest = max(nest.reduced, key=lambda var: size([var]))
    parts = cpu.threads * schedule.choose("parts_a_thread", [2, 1, 8])
    chunk = math.ceil(size([longest]) / parts)
    part, rest = schedule.split(longest.name, -(-chunk // 32) * 32 if chunk > 512 else chunk)
    schedule.reorder(part, *(rest if loop.var is longest else loop.name for loop in nest.loops))
    return schedule.factor_reduction(nest.name, [part])


def _widths(loop: Var, lanes: int, most: int) -> list[int]:
    """Vector widths for a loop, in elements: the widest that leaves no longer a tail first."""
    # A length that is usually short may be long too.
    extent = size([loop]) if isinstance(loop.extent, int) else max(size([loop]), lanes)
    if extent < lanes:
        return [1 << (extent - 1).bit_length()]
    widths = [width for n in (8, 4, 2, 1) if n <= most and (width := n * lanes) <= min(64, max(extent, lanes))]
    return sorted(widths, key=lambda width: -extent % width > max(-extent % lanes, extent / 16))


def _share(schedule: Schedule, outer: Sequence[str], chunks: str, threads: int) -> str:
    """Run the outer loops on all threads, with a part of `chunks` if they are too short. Returns the rest of it."""
    if threads:
        counts = [size([schedule.counter(loop)]) for loop in (*outer, chunks)]
        if (wanted := math.ceil(8 * threads / math.prod(counts[:-1]))) > 1:
            part, chunks = schedule.split(chunks, math.ceil(counts[-1] / wanted))
            outer = [*outer, part]
        items = 1
        # Finding an item's counters takes divisions, so loops stay serial once there are items enough.
        for loop in outer:
            if items < MOST_ITEMS * threads:
                schedule.bind(loop, "parallel")
                items *= max(least(schedule.counter(loop).extent), 1)
    return chunks


def _map(schedule: Schedule, nest: Nest, lane: Var, lanes: int, threads: int) -> None:
    def nearness(var: Var) -> int:
        steps = (stride(r.tensor, r.indices, var) for r in nest.leaf.reads)
        return min(filter(None, steps), default=IRREGULAR)

    # A scatter whose lanes lie apart stores them one by one anyway, so it goes in the order of its operands.
    one_by_one = bool(nest.ordered) and nest.output_stride(lane) != 1
    if one_by_one:
        lane = min(reversed(nest.spatial), key=nearness)
    outer = [var.name for var in nest.spatial if var is not lane]
    if _repeats_elements(nest, lane, lanes):
        lane = schedule.counter(schedule.fuse(outer.pop(), lane.name))
    # A polynomial is a long chain of dependent steps: more vectors at once keep the units busy.
    costly = is_costly(nest.leaf) and nest.points > 8 * lanes
    widths = [1] if one_by_one else _widths(lane, lanes, most=4 if costly else 2)
    chunks, vector = schedule.split(lane.name, schedule.choose("width", widths) if threads or costly else widths[0])
    if nest.ordered and (not outer or (one_by_one and nearness(nest.ordered[-1]) < nearness(lane))):
        outer, chunks = [*outer, chunks], ""
    schedule.reorder(*outer, *names(nest.ordered), *filter(None, [chunks]), vector)
    schedule.bind(vector, "vector")
    if nest.ordered:
        _share(schedule, outer[:-1], outer[-1], threads)
    else:
        chunks = _share(schedule, outer, chunks, threads)
    if chunks:
        schedule.peel(chunks)


def _repeats_elements(nest: Nest, lane: Var, lanes: int) -> bool:
    """Whether the innermost loop only writes each element a few times over, as upsampling does."""
    if nest.ordered or len(nest.spatial) < 2 or lane is not nest.spatial[-1] or not nest.leaf.guard.always:
        return False
    row, count = nest.spatial[-2], lane.extent
    if not isinstance(count, int) or count >= lanes or lanes % count or not isinstance(row.extent, int):
        return False
    return nest.output_stride(row) == count and all(
        r.guard.always and lane not in r.variables and flattened(r.indices, r.tensor.shape).stride(row) in (0, 1)
        for r in nest.leaf.reads
    )


def _transposed(schedule: Schedule, nest: Nest, lanes: int, threads: int) -> bool:
    """Where an operand is contiguous along another loop, load square blocks of it and turn them in registers."""
    lane = next((var for var in nest.spatial if nest.output_stride(var) == 1 and 8 * size([var]) > lanes), None)
    if lane is None or nest.ordered:
        return False
    turned: dict[Var, list[Read]] = {}
    for access in nest.leaf.reads:
        if (stride(access.tensor, access.indices, lane) > 2) and not access.children:
            for var in nest.spatial:
                # A block with a few rows or columns costs only the shuffles that they need.
                shorter, longer = sorted((size([var]), size([lane])))
                if stride(access.tensor, access.indices, var) == 1 and min(8 * shorter, 2 * longer) > lanes:
                    turned.setdefault(var, []).append(access)
    if not turned:
        return False
    cross, accesses = next(iter(turned.items()))
    if len(accesses) > 2 or len({access.tensor for access in nest.leaf.reads}) < len(nest.leaf.reads):
        return False
    outer = [var.name for var in nest.spatial if var not in (lane, cross)]
    # Prefetchers follow only a few long runs. Where the result's rows are short, a tall block of them is one run.
    blocks = [(1024, 16), (512, 128)] if size([cross]) >= size([lane]) else [(512, 128), (1024, 16)]
    tall, wide = schedule.choose("block", [*blocks, (128, 64), (16, 128), (16, 16)]) if threads else blocks[0]
    down, *rows = schedule.split(
        cross.name, balanced(math.ceil(size([cross]) / lanes), tall // lanes, threads or 1), lanes
    )
    across, *columns = schedule.split(lane.name, balanced(math.ceil(size([lane]) / lanes), wide // lanes), lanes)
    schedule.reorder(*outer, down, across, rows[0], columns[0], rows[1], columns[1])
    bind_tile(schedule, rows[1:], columns[1])
    for access in accesses:
        block = schedule.stage_in(nest.name, access.tensor.name, columns[0], "register", [columns[1], rows[1]])
        *_, each_row, row = schedule.loops(block)
        bind_tile(schedule, [each_row], row)
    schedule.peel(columns[0])
    _share(schedule, [*outer, down], across, threads)
    return True


def _across_outputs(
    schedule: Schedule, cpu: Cpu, nest: Nest, lane: Var, lanes: int, threads: int, epilogue: Sequence[str]
) -> list[str]:
    """Each lane reduces to an output of its own, in a tile of accumulators: pools, depthwise windows, column sums."""
    others = [var for var in nest.spatial if var is not lane]
    # Each lane of a gather or of a wide stride is a load of its own, so copies of one make much code and gain nothing.
    varying = [r for r in nest.leaf.reads if lane in r.variables and not packs_free(schedule, r)]
    places = {digit for r in varying for index in r.indices for digit in gathers(index) if lane in digit.variables}
    apart = bool(places) or min((stride(r.tensor, r.indices, lane) for r in varying), default=0) > 2
    loads = size(nest.reduced) * (lanes if places else 1)
    window = all(isinstance(var.extent, int) for var in nest.reduced) and loads <= MAX_WINDOW
    for access in nest.leaf.reads:
        # Only an unrolled window can have its borders peeled.
        repays = not window and nest.points > 2 * typical(access.tensor.size)
        if lane in access.guard.variables and schedule.choose("padded_copy", [repays, not repays]):
            with schedule.attempt():
                vectorise(schedule, cpu, schedule.stage_in(nest.name, access.tensor.name, None))
    # What differs from lane to lane and not along the reduction stays in registers too.
    kept = [r for r in nest.leaf.reads if lane in r.variables and r.variables.isdisjoint(nest.reduced)]
    budget = max(cpu.vector_registers // 2 // (len(nest.leaf.targets) + len(kept)), 1)
    # Rows go along a loop that shares loads with its neighbours, if any does.
    down = max(reversed(others), key=lambda var: _shared_loads(nest, var), default=None)
    # A short loop that decides which taps count is taken whole, so that its tests fold away.
    whole = down and window and size([down]) <= budget and any(down in r.guard.variables for r in nest.leaf.reads)
    width = schedule.choose(
        "width", _widths(lane, lanes, most=1 if whole or apart else 2 if window and others else budget)
    )
    tallest = max(1, min(budget * lanes // max(width, lanes), 160 // size(nest.reduced) if window else 4))
    shared = _shared_loads(nest, down) if down else 0
    usual = tallest
    if window and not whole and len(nest.leaf.reads) == 1:
        # A pool has no weights for its rows to share, and each further row is a further stream to fetch.
        usual = min(tallest, 4 * lanes // width if shared else 1)
    elif window and not whole and not shared:
        usual = min(tallest, 4 * lanes // width)  # Enough to hide latency. More only crowd the registers.
    height = size([down]) if down and (not apart or whole or shared) else 1
    height = schedule.choose("rows", [balanced(height, n) for n in (usual, tallest, tallest // 2, tallest * 3 // 2)])
    chunks, vector = schedule.split(lane.name, width)
    tiles, row = schedule.split(down.name, height) if down else unit_loop(schedule, chunks)[::-1]
    outer = [var.name for var in others if var is not down]
    order = [*outer, tiles, chunks] if down else [tiles]
    # The tap that slides along the rows goes innermost, so that a load is shared soon and then let go.
    taps = sorted(nest.reduced, key=lambda tap: window and down is not None and _slides(nest, down, {tap}))
    schedule.reorder(*order, *names(taps), row, vector)
    bind_tile(schedule, [*(names(nest.reduced) if window else ()), row], vector)
    if down:
        schedule.peel(tiles)
    at = _share(schedule, order[:-1], order[-1], threads)
    schedule.peel(at)
    for access in nest.leaf.reads:
        if packs_free(schedule, access) and stride(access.tensor, access.indices, lane) > 1:
            with schedule.attempt():
                pack(schedule, nest.name, access.tensor.name, None, schedule.loops(nest.name))
    schedule.stage_out(nest.name, at, "register")
    return take_epilogue(schedule, epilogue, at)


def _strides_through_memory(schedule: Schedule, cpu: Cpu, nest: Nest, lane: Var) -> bool:
    """Whether the reduction runs down the columns of a wide matrix that is read once, and is not in the cache."""
    if size(nest.reduced[-1:]) <= MAX_WINDOW:
        return False
    largest = max(nest.leaf.reads, key=nest.footprint, default=None)
    return (
        largest is not None
        and not packs_free(schedule, largest)
        and nest.footprint(largest) > cpu.l2_bytes
        and largest.variables >= {*nest.spatial, *nest.reduced}
        and stride(largest.tensor, largest.indices, lane) == 1
        and size([lane]) * largest.dtype.bytes >= WIDE_ROW_BYTES
    )


def _in_passes(
    schedule: Schedule, nest: Nest, lane: Var, lanes: int, threads: int, rows: int, epilogue: Sequence[str]
) -> list[str]:
    """Add a few rows at a time to a long strip of results, so that memory is read in runs that prefetchers follow."""
    outer, width = [var for var in nest.spatial if var is not lane], 2 * lanes
    count = balanced(math.ceil(size([lane]) / width), STRIP // width, math.ceil(max(threads, 1) / size(outer)))
    strips, chunks, vector = schedule.split(lane.name, count, width)
    passes, row = schedule.split(nest.reduced[-1].name, rows)
    schedule.reorder(*names(outer), strips, *names(nest.reduced[:-1]), passes, chunks, row, vector)
    bind_tile(schedule, [row], vector)
    for loop in (*names(outer), strips) if threads else ():
        schedule.bind(loop, "parallel")
    schedule.peel(passes)
    schedule.peel(chunks)
    schedule.stage_out(nest.name, strips)
    schedule.stage_out(nest.name, chunks, "register")
    return take_epilogue(schedule, epilogue, strips)


def _slides(nest: Nest, var: Var, taps: Set[Var]) -> bool:
    """Whether the windows of neighbouring iterations overlap."""
    for index in (index for access in nest.leaf.reads for index in access.indices if var in index.variables):
        _, window = index.separated(frozenset(taps))
        if window.terms and index_step(index, var) <= typical(window.bounds[1] - window.bounds[0]):
            return True
    return False


def _shared_loads(nest: Nest, var: Var) -> int:
    repeats = any(all(var not in index.variables for index in access.indices) for access in nest.leaf.reads)
    return 2 * _slides(nest, var, nest.leaf.reduced) + repeats


def _along_reduction(
    schedule: Schedule, nest: Nest, lane: Var, lanes: int, threads: int, epilogue: Sequence[str]
) -> list[str]:
    """Each lane keeps a partial result, and they are folded at the end: row sums, and dot products."""
    depth = [var.name for var in nest.reduced if var is not lane]
    shares = bool(nest.spatial) and _shared_loads(nest, nest.spatial[-1]) > 0
    widths = _widths(lane, lanes, most=2 if shares else 4)
    chunks, vector = schedule.split(lane.name, schedule.choose("width", widths) if threads else widths[0])
    if nest.spatial:
        *outer, down = names(nest.spatial)
        shares_needed = math.ceil(max(threads, 1) / size(nest.spatial[:-1]))
        heights = [
            balanced(size(nest.spatial[-1:]), rows, shares_needed) for rows in ((4, 2, 6, 1) if shares else (2, 1, 4))
        ]
        tiles, row = schedule.split(down, schedule.choose("rows", heights))
        rows = [row]
    else:
        outer, rows = [], []
        tiles, chunks = unit_loop(schedule, chunks)
    schedule.reorder(*outer, tiles, *depth, chunks, *rows, vector)
    bind_tile(schedule, rows, vector)
    at = _share(schedule, outer, tiles, threads)
    schedule.peel(at)
    schedule.peel(chunks)
    schedule.stage_out(nest.name, at, "register")
    folding = schedule.factor_reduction(nest.name, [vector], at, "register")
    schedule.bind(schedule.loops(folding)[-1], "vector")
    return take_epilogue(schedule, epilogue, at)
