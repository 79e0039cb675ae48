"""Register tiles: which shapes fit a processor, how fast each is, and how a stage is put into one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kernsmith.ir.errors import ScheduleError
from kernsmith.ir.program import Leaf
from kernsmith.schedule import Schedule
from kernsmith.spaces.nest import Nest, Sides
from kernsmith.targets.hardware import Cpu

# What current cores of both x86 makers do in a cycle, and the cycles until a product can be added to again.
PRODUCTS_PER_CYCLE = 2
LOADS_PER_CYCLE = 2
LATENCY = 4
CACHE_WAYS = 8
ADDRESS_REGISTERS = 9  # Rows that can each keep a pointer of their own.
PARALLEL_POINTS = 1 << 14  # Less work than this is done before another thread would have started.


def lanes_for(cpu: Cpu, leaf: Leaf) -> int:
    """The elements in a vector, for a stage's widest float or else its result."""
    floats = [access.dtype for access in leaf.reads if access.dtype.is_float]
    return cpu.vector_bytes // max(4, *(dtype.arithmetic.bytes for dtype in (*floats, leaf.targets[0].dtype)))


def balanced(count: int, largest: int, multiple: int = 1) -> int:
    """The size of equal blocks that cover `count`: at most `largest`, and a multiple of `multiple` in number."""
    blocks = math.ceil(math.ceil(count / max(largest, 1)) / multiple) * multiple
    length = math.ceil(count / blocks)
    # Rounding up can leave fewer blocks than there are threads to take them.
    return length if math.ceil(count / length) >= multiple else max(count // multiple, 1)


def step_cycles(rows: int, vectors: int) -> float:
    """One step of a tile along the reduction: bound by products, by loads, or by the chain through an accumulator."""
    products, loads = rows * vectors / PRODUCTS_PER_CYCLE, (rows + vectors) / LOADS_PER_CYCLE
    # Vectors stream from the second-level cache, which costs even where it does not bind; so does the loop.
    cycles = max(products, loads, LATENCY) + 0.15 * vectors + 0.02 * rows + 0.2
    # Rows a power of two apart share one set of the first-level cache. With one vector, nothing hides their misses.
    return cycles * (1 if rows < CACHE_WAYS else 1.06 if vectors > 1 else 1 + 0.03 * (rows + 1 - CACHE_WAYS))


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    def cycles(self, rows: int, columns: int) -> float:
        """One step of the reduction over a whole matrix, whose tails get smaller tiles of their own."""
        down = [(self.rows, rows // self.rows), (rows % self.rows, 1)]
        vectors = math.ceil(columns / self.lanes)
        across = [(self.vectors, vectors // self.vectors), (vectors % self.vectors, 1)]
        total = sum(m * n * step_cycles(r, v) for r, m in down for v, n in across if r and v)
        # A tile that takes all the rows reads the other operand only once, and if wide enough as fast as it can come.
        total *= 0.92 if self.rows >= rows and self.vectors > 2 else 1
        # Each kind of tail is more code, and a test in every tile.
        return total * (1 + 0.003 * (bool(rows % self.rows) + bool(columns % self.columns)))


def tiles_by_speed(
    cpu: Cpu, lanes: int, rows: int, columns: int, tallest: int = 14, spare: int = 0, operands: int = 1
) -> list[Tile]:
    """The tiles whose accumulators and operands all stay in registers, with some to spare, fastest first."""
    fitting = [
        Tile(r, v, lanes)
        for r in range(1, min(rows, tallest) + 1)
        for v in range(1, min(math.ceil(columns / lanes), 8) + 1)
        if r * v + operands * ((v if r > 1 else 0) + 1) + spare <= cpu.vector_registers
    ]
    fitting.sort(key=lambda tile: tile.cycles(rows, columns))
    return [tile for tile in fitting[:8] if tile.cycles(rows, columns) < 1.35 * fitting[0].cycles(rows, columns)]


def ways_to_tile(nest: Nest) -> list[Sides]:
    """A contraction's sides. Where the columns are an image's, each of its rows may also be a matrix of its own."""
    whole = nest.sides(combined=True)
    images = (sides for sides in whole if len(sides.columns) > 1 and nest.output_stride(sides.columns[-1]) == 1)
    return whole + [replace(s, batch=s.batch + s.columns[:-1], columns=s.columns[-1:]) for s in images]


def choose_tile(schedule: Schedule, tiles: Sequence[Tile]) -> Tile:
    rows, vectors = schedule.choose("tile", [(tile.rows, tile.vectors) for tile in tiles])
    return Tile(rows, vectors, tiles[0].lanes)


def bind_tile(schedule: Schedule, unrolled: Sequence[str], lane: str) -> None:
    for loop in unrolled:
        schedule.bind(loop, "unrolled")
    schedule.bind(lane, "vector")


def pack(
    schedule: Schedule, stage: str, operand: str, at: str | None, order: Sequence[str], converted: bool = False
) -> str:
    """Copy what a stage reads of a tensor inside `at` into the order in which these loops read it."""
    around = schedule.loops(stage)
    others = set(around[around.index(at) + 1 :] if at else around) - set(order)
    # A tensor may be read twice, as in `x @ x.T`: these loops tell which read is meant.
    for position, access in enumerate(schedule.stage(stage).reads):
        used = {var.name for var in access.variables}
        if access.tensor.name == operand and used.isdisjoint(others):
            return schedule.stage_in(
                stage, position, at, by=[loop for loop in order if loop in used], converted=converted
            )
    raise ScheduleError(f"{stage} has no read of {operand} by the loops {', '.join(order)}")
