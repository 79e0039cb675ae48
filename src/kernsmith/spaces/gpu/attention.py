"""The space of two contractions around a softmax: a block takes some rows, and streams the keys past them.

On tensor cores every stage keeps the layout of a product's result, so the scores never leave the registers.
Otherwise the stages meet in shared memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kernsmith.ir.expr import Memory, Op, reads
from kernsmith.ir.index import Var
from kernsmith.ir.size import greatest
from kernsmith.schedule import Schedule
from kernsmith.spaces.gpu.copies import by_box, by_threads, is_box, operands, padded, runs_along, swizzled
from kernsmith.spaces.gpu.engines import Engine, Fma, Mma, TensorCores, Wgmma, engines
from kernsmith.spaces.gpu.maps import map_stage
from kernsmith.spaces.gpu.multiply import Inner, load_quads, on_tensor_cores, on_threads
from kernsmith.spaces.gpu.rows import inside
from kernsmith.spaces.gpu.tiles import bind_all, ceil_power, shared_room, tensor_bytes
from kernsmith.spaces.groups import Group, take_epilogue
from kernsmith.spaces.nest import Nest, names, size
from kernsmith.targets.atoms import WARP
from kernsmith.targets.hardware import Gpu

MAX_WIDTH = 128  # Of a head: the sums of a wider one do not fit the registers.
WARP_ROWS = 16
TILES = {
    Fma: [(32, 64), (16, 64), (64, 64), (32, 32), (16, 32), (16, 16), (8, 16), (8, 8), (4, 8)],
    Mma: [(64, 64), (128, 64), (32, 64), (64, 128), (16, 64), (64, 32)],
    Wgmma: [(64, 128), (64, 64), (128, 128), (128, 64), (192, 128), (192, 64), (256, 64)],
}


@dataclass(frozen=True)
class _Chain:
    scores: Nest
    peak: str
    root: Nest
    query: Var  # The root's loop over rows.
    width: Var  # The root's loop over columns.


def attention(schedule: Schedule, gpu: Gpu, group: Group) -> bool:
    """False, with nothing done, if the group is no such chain or no tile of it fits."""
    if (chain := _chain(schedule, group)) is not None:
        with schedule.attempt():
            _schedule(schedule, gpu, group, chain)
            return True
    return False


def _chain(schedule: Schedule, group: Group) -> _Chain | None:
    nests, root = [Nest.of(schedule, stage) for stage in group.producers], Nest.of(schedule, group.root)
    products = [nest for nest in nests if any(sides.rows for sides in nest.sides())]
    peaks = [nest.name for nest in nests if nest.leaf.reducer and nest.leaf.reducer.op is Op.MAX]
    columns = [var for var in root.spatial if var not in group.rows]
    rows = [var for sides in root.sides() if sides.columns == columns for var in sides.rows]
    if len(products) != 1 or len(peaks) != 1 or len(columns) != 1 or not rows:
        return None
    (scores,), query = products, max(rows, key=lambda var: size([var]))
    fixed = all(isinstance(var.extent, int) and var.extent <= MAX_WIDTH for var in (*columns, *scores.reduced))
    simple = len(scores.reduced) == len(root.reduced) == 1 and len(scores.spatial) == len(group.rows) + 1
    pairs = all(len(operands(schedule, nest.name)) == 2 for nest in (scores, root))
    # In every tensor the rows come before the keys.
    wide = [nest for nest in nests if len(nest.spatial) > len(group.rows)]
    last = [len(nest.leaf.indices) - 1 not in group.axes[nest.name] for nest in wide]
    return _Chain(scores, peaks[0], root, query, columns[0]) if fixed and simple and pairs and all(last) else None


def _tiles(gpu: Gpu, engine: Engine, chain: _Chain, heads: int) -> list[tuple[int, int]]:
    """The rows of a block and the keys of a step, best first."""
    queries, keys = size([chain.query]), max(ceil_power(size(chain.root.reduced)), WARP_ROWS)
    depth, width = size(chain.scores.reduced), size([chain.width])

    def shared_bytes(m: int, n: int) -> int:
        if isinstance(engine, Fma):
            return 4 * (depth * (m + n + 8) + n * (width + 4) + 4 * m * n + 2 * m * width)
        return 2 * (m * depth + 2 * n * (depth + width))

    room = shared_room(gpu)
    fitting = [(m, min(n, keys)) for m, n in TILES[type(engine)] if shared_bytes(m, n) <= room]
    # The sums of a large block must fit its share of the registers.
    fitting = [(m, n) for m, n in fitting if m <= 128 or (width <= 64 and 2 * m + WARP <= gpu.max_threads)]
    if isinstance(engine, Fma):
        fitting.sort(key=lambda tile: tile[0] > 16 and heads * math.ceil(queries / tile[0]) < gpu.processors)
    return fitting


def _schedule(schedule: Schedule, gpu: Gpu, group: Group, chain: _Chain) -> None:
    root, scores = chain.root, chain.scores
    even = size([chain.width]) % 16 == 0 and size(scores.reduced) % 16 == 0
    usable = [
        engine
        for engine in engines(gpu, scores.leaf)
        if isinstance(engine, Fma) or (even and engine.dtype.is_half and engine in engines(gpu, root.leaf))
    ]
    # Tensor cores, where they apply, are several times as fast.
    usable = usable[:-1] or usable
    name = schedule.choose("engine", [engine.name for engine in usable])
    engine = next(engine for engine in usable if engine.name == name)
    outer = [var for var in group.rows if var is not chain.query]
    height, keys = schedule.choose("tile", _tiles(gpu, engine, chain, size(outer)))
    memory = (Memory.SHARED if isinstance(engine, Fma) else Memory.REGISTER).value

    item, row = schedule.split(chain.query.name, height)
    schedule.reorder(*names(outer), item, row, chain.width.name, *names(root.reduced))
    schedule.stage_out(root.name, item, memory)
    late = take_epilogue(schedule, group.epilogue, item)
    for stage in reversed(group.producers):
        schedule.compute_at(stage, item, memory)
    stream = schedule.stream_reduction(chain.peak, keys, isinstance(engine, TensorCores))
    for stage in reversed(group.producers[: group.producers.index(chain.peak)]):
        schedule.compute_at(stage, stream, memory)

    stages = [stage for stage in schedule.stages if item in schedule.loops(stage)]
    second = next(stage for stage in stages if stage != scores.name and Nest.of(schedule, stage, item).sides())
    products = [Inner(stage, *schedule.loops(stage)[-3:]) for stage in (scores.name, second)]
    others = [stage for stage in stages if stage not in (scores.name, second)]
    schedule.pad(second, products[1].terms)
    if isinstance(engine, TensorCores):
        _in_registers(schedule, gpu, engine, products, others, item, stream)
    else:
        _in_shared_memory(schedule, gpu, products, others, item, stream)
    grid, both = [*names(outer), item], {schedule.counter(item), schedule.counter(stream)}
    if any(both <= condition.variables for condition in schedule.stage(second).guard.conditions):
        grid = _longest_first(schedule, gpu, chain, grid)
    bind_all(schedule, "block", grid)
    for stage in late:
        map_stage(schedule, gpu, stage)


def _longest_first(schedule: Schedule, gpu: Gpu, chain: _Chain, grid: list[str]) -> list[str]:
    """Under a causal mask the last rows take longest. They start first, in as many heads as the cache holds."""
    *outer, item = grid
    schedule.reverse(item)
    if not outer or not isinstance(count := schedule.counter(outer[-1]).extent, int):
        return grid
    each = size(chain.root.reduced) * (size(chain.scores.reduced) + size([chain.width])) * 4
    most = min(max(gpu.l2_bytes // each, 1), count)
    groups, head = schedule.split(outer[-1], max(n for n in range(1, most + 1) if count % n == 0))
    schedule.reorder(item, head)
    return [*outer[:-1], groups, item, head]


def _operands(
    schedule: Schedule, products: Sequence[Inner], item: str, stream: str
) -> list[tuple[Inner, int, str, str]]:
    """Each factor that comes from global memory: its product, its position, its own loop, and where it is staged."""
    found = []
    for inner in products:
        for position, value in enumerate(operands(schedule, inner.stage)):
            own = inner.rows if schedule.counter(inner.rows) in value.variables else inner.columns
            if all(access.tensor.memory is Memory.GLOBAL for access in reads(value)):
                streamed = schedule.counter(stream) in value.variables or own is inner.columns
                found.append((inner, position, own, stream if streamed else item))
    return found


def _shape(schedule: Schedule, inner: Inner) -> tuple[int, int]:
    return greatest(schedule.counter(inner.rows).extent), greatest(schedule.counter(inner.columns).extent)


def _in_registers(
    schedule: Schedule,
    gpu: Gpu,
    engine: TensorCores,
    products: Sequence[Inner],
    others: Sequence[str],
    item: str,
    stream: str,
) -> None:
    threads = _shape(schedule, products[0])[0] // WARP_ROWS * WARP
    fetched = _operands(schedule, products, item, stream)
    orders, bulk = [], engine.bulk
    for inner, position, own, _ in fetched:
        value = operands(schedule, inner.stage)[position]
        order = [inner.terms, own] if runs_along(value, schedule.counter(own)) else [own, inner.terms]
        loops = [schedule.counter(loop) for loop in order]
        bulk &= is_box(value, loops) and runs_along(value, loops[-1])
        orders.append(order)
    sizes = {item: 0, stream: 0}
    for (inner, position, _, at), order in zip(fetched, orders, strict=True):
        copy = swizzled(schedule, inner.stage, position, at, order)
        sizes[at] += tensor_bytes(schedule, copy)
        if bulk:
            by_box(schedule, copy, at)
        else:
            by_threads(schedule, gpu, copy, at, threads)
    for inner in products:
        on_tensor_cores(schedule, gpu, engine, inner, _shape(schedule, inner), (threads // engine.team, 1))
    for stage in others:
        _as_fragments(schedule, Nest.of(schedule, stage, item))
    room = (shared_room(gpu) - sizes[item]) // max(sizes[stream], 1)
    schedule.pipeline(stream, schedule.choose("stages", [min(stages, room) for stages in (2, 3, 4)]))
    if bulk:
        schedule.specialise_warps(item)


def _as_fragments(schedule: Schedule, nest: Nest) -> None:
    """Give a stage over rows, or over rows and columns, the layout of a product's result."""
    rows, *columns = (loop.name for loop in nest.loops)
    with schedule.attempt():  # Rows past the last are computed too, so that no warp diverges.
        schedule.pad(nest.name, rows)
    warp, half, group = schedule.split(rows, 2, 8)
    threads, unrolled = [warp, group], [half]
    if columns:
        tile, member, pair = schedule.split(columns[0], 4, 2)
        threads, unrolled = [*threads, member], [half, tile, pair]
    schedule.reorder(*threads, *unrolled)
    bind_all(schedule, "thread", threads)
    bind_all(schedule, "unrolled", unrolled)
    if columns and not nest.reduced:
        schedule.bind(unrolled[-1], "vector")
        # Only the steps at the edge of a mask test it for each element.
        schedule.peel(half)


def _in_shared_memory(
    schedule: Schedule, gpu: Gpu, products: Sequence[Inner], others: Sequence[str], item: str, stream: str
) -> None:
    most = min(gpu.max_threads, 256, math.prod(_shape(schedule, products[0])))
    threads = schedule.choose("threads", [min(n, most) for n in (128, 256, 64)])
    for inner, position, own, at in _operands(schedule, products, item, stream):
        by_threads(schedule, gpu, padded(schedule, inner.stage, position, at, [inner.terms, own]), at, threads)
    for inner in products:
        rows, columns = _shape(schedule, inner)
        each = max(rows * ceil_power(columns) // threads, 1)
        across = min(each, 4, ceil_power(columns))
        term = on_threads(schedule, inner, (each // across, across), 4 if gpu.warp > 1 else 1)
        schedule.stage_out(inner.stage, stream, "register")
        load_quads(schedule, inner.stage, term)
    for stage in others:
        inside(schedule, stage, item, threads, 4)
