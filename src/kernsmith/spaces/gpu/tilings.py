"""The ways in which an engine can tile a contraction, ranked by a model of their time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from kernsmith.ir.expr import Expr, Read, reads
from kernsmith.ir.index import Var
from kernsmith.ir.size import round_up
from kernsmith.schedule import Schedule
from kernsmith.spaces.gpu.copies import axis_of, is_box, operands, runs_along
from kernsmith.spaces.gpu.engines import Engine, Fma, cycles
from kernsmith.spaces.gpu.tiles import ceil_power, shared_room
from kernsmith.spaces.nest import Nest, Sides, packs_free, size
from kernsmith.targets.atoms import MAX_BOX, MAX_BOX_AXES
from kernsmith.targets.hardware import Gpu

MAX_TILINGS = 24
SPLITS = (1, 2, 3, 4, 6, 8, 16, 32)


class Tiling(NamedTuple):
    side: int  # Which of the contraction's `sides`.
    rows: int  # The most in a tile.
    columns: int
    split: int  # The blocks that share a tile's terms.


class Cover(NamedTuple):
    """The tiles along one side: their number, the extents of one, and its points rounded up to suit the engine."""

    tiles: int
    patch: tuple[int, ...]
    points: int


@dataclass(frozen=True)
class Edge:
    """The rows or the columns of a contraction, and how their operand is fetched."""

    loops: Sequence[Var]
    turned: bool = False  # It lies along these loops in memory, and not along the terms.
    patched: bool = False  # A tile is a box, with an axis for each loop.
    step: int = 1  # The longest step that a loop takes through a box.
    gathered: bool = False  # Threads must fetch it element by element.

    def cover(self, most: int, granule: int) -> Cover:
        granule = max(granule, 16 * self.turned)
        if self.patched:
            count, shape = _patch(tuple(size([var]) for var in self.loops), most, MAX_BOX // self.step)
            return Cover(count, shape, round_up(math.prod(shape), granule))
        most = min(round_up(most, granule), MAX_BOX // self.step)
        points = max(min(most, ceil_power(size(self.loops))), granule)
        return Cover(math.ceil(size(self.loops) / points), (points,), points)


@dataclass(frozen=True)
class Form:
    """How an engine meets a contraction whose columns are chosen."""

    edges: tuple[Edge, Edge]
    along_one: bool  # A step's terms run along the longest loop of the depth, and not along all of them as one.
    bulk: bool = False  # The copy engine brings both operands.


@lru_cache(4096)
def _patch(extents: tuple[int, ...], most: int, longest: int) -> tuple[int, tuple[int, ...]]:
    """The fewest boxes of at most `most` points that cover these extents, and the smallest shape that does it."""
    if not extents:
        return 1, ()
    last = extents[-1]
    widths = {math.ceil(last / math.ceil(last / width)) for width in range(1, min(most, longest, last) + 1)}
    covers = ((w, *_patch(extents[:-1], most // w, longest)) for w in widths)
    count, _, _, shape = min((math.ceil(last / w) * n, w * math.prod(rest), -w, (*rest, w)) for w, n, rest in covers)
    return count, shape


def longest(loops: Sequence[Var]) -> Var:
    return max(loops, key=lambda var: size([var]))


def is_weight(schedule: Schedule, value: Expr) -> bool:
    """Whether a factor can be packed into any layout when compiling."""
    return isinstance(value, Read) and packs_free(schedule, value)


def form_of(schedule: Schedule, stage: str, sides: Sides, engine: Engine) -> Form:
    values, term = [value for value in operands(schedule, stage) if reads(value)], longest(sides.depth)
    length = size([term])
    along_one = length >= 0.7 * round_up(length, engine.terms) and length >= min(8, size(sides.depth))
    along_one &= all(isinstance(value, Read) for value in values) or len(sides.depth) == 1
    if isinstance(engine, Fma):
        return Form((Edge(sides.rows), Edge(sides.columns)), along_one)
    both = sides.rows, sides.columns
    values = [next(value for value in values if not value.variables.isdisjoint(loops)) for loops in both]
    weights = [is_weight(schedule, value) and isinstance(term.extent, int) for value in values]
    bulk = along_one and engine.bulk
    for weight, value, loops in zip(weights, values, both, strict=True):
        # Packed weights have an axis for their side, and one for each other loop that they use.
        packed_axes = 1 + engine.split + len(value.variables.difference(loops))
        bulk &= packed_axes <= MAX_BOX_AXES if weight else _boxes(value, loops, term, engine)

    def edge(loops: Sequence[Var], value: Expr, weight: bool) -> Edge:
        if weight or not isinstance(value, Read):
            return Edge(loops, gathered=not weight)
        turned = engine.dtype.is_half and len(loops) == 1 and runs_along(value, loops[0])
        step = 2 if bulk and any(index.stride(var) == 2 for index in value.indices for var in loops) else 1
        return Edge(
            loops, turned, bulk and len(loops) > 1, step, not turned and (not along_one or axis_of(value, term) is None)
        )

    left, right = map(edge, both, values, weights)
    return Form((left, right), along_one, bulk)


def _boxes(value: Expr, loops: Sequence[Var], term: Var, engine: Engine) -> bool:
    """Whether the copy engine can bring a factor's tiles, if need be from a copy with the terms last."""
    axis = axis_of(value, term)
    if axis is None or not isinstance(value, Read) or not is_box(value, [*loops, term], engine.split):
        return False
    index, extent = value.indices[axis], value.tensor.shape[axis]
    if not isinstance(extent, int) and not runs_along(value, term):
        return engine.dtype.is_half and len(loops) == 1 and runs_along(value, loops[0]) and index.var is term
    # The zeros past the last term must be those past the end of an axis.
    whole_steps = isinstance(term.extent, int) and term.extent % engine.terms == 0
    return index.var is term or (whole_steps and index.is_aligned_run(term, engine.terms // 2))


def sums_bytes(nest: Nest, rows: int, columns: int) -> int:
    """The shared memory that a tile of results takes."""
    return (rows + 8) * (columns + 8) * nest.leaf.targets[0].dtype.bytes


def tilings(schedule: Schedule, gpu: Gpu, nest: Nest, engine: Engine) -> list[tuple[float, Tiling]]:
    """The tilings that fit the target, each with its modelled time, best first."""
    found: dict[tuple[object, ...], tuple[float, Tiling]] = {}
    room = shared_room(gpu)
    widest = max(value.dtype.bytes for value in operands(schedule, nest.name))
    for side, sides in enumerate(nest.sides()):
        if not sides.rows:
            continue
        form, depth = form_of(schedule, nest.name, sides, engine), size(sides.depth)
        if form.bulk != engine.bulk:
            continue
        fixed = all(isinstance(var.extent, int) for var in sides.depth)
        scattered = nest.output_stride(sides.columns[-1]) != 1
        for most in engine.shapes():
            down, across = map(Edge.cover, form.edges, most, engine.granules)
            shape, tiles = (down.points, across.points), size(sides.batch) * down.tiles * across.tiles
            two_steps = 2 * (sum(shape) + 8) * engine.terms * widest * max(len(nest.leaf.reads) - 1 + engine.split, 1)
            if two_steps > room or engine.threads(gpu, *shape) > gpu.max_threads:
                continue
            gathers = sum(points for points, edge in zip(shape, form.edges, strict=True) if edge.gathered)
            gathers *= 1 + engine.split
            for split in SPLITS if fixed else SPLITS[:1]:
                worthwhile = depth >= 8 * engine.terms * split and tiles * split <= 4 * gpu.processors
                if split == 1 or (worthwhile and (split > gpu.max_cluster or sums_bytes(nest, *shape) <= room)):
                    time = cycles(gpu, engine, tiles, shape, depth, split, gathers) * (1.1 if scattered else 1)
                    found.setdefault((side, down, across, split), (time, Tiling(side, *most, split)))
    return sorted(found.values())[:MAX_TILINGS]
