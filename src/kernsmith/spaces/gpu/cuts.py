"""Cuts a contraction into tiles, after putting its operands in global memory into the order that tiles read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kernsmith.ir.expr import Read, reads
from kernsmith.ir.size import greatest
from kernsmith.schedule import Schedule
from kernsmith.spaces.gpu.copies import axis_of, is_box, operands, runs_along
from kernsmith.spaces.gpu.engines import Engine, Fma, TensorCores
from kernsmith.spaces.gpu.multiply import INTERLEAVED, interleave
from kernsmith.spaces.gpu.tiles import aligned_width, fused
from kernsmith.spaces.gpu.tilings import Cover, Edge, Form, Tiling, form_of, is_weight, longest
from kernsmith.spaces.nest import Nest, is_constant, names, size, stride
from kernsmith.targets.atoms import VECTOR_BYTES


@dataclass(frozen=True)
class Cut:
    """A contraction's loops, outermost first: `grid`, a tile's `rows` and `columns`, `taps`, `term` and `passes`."""

    stage: str
    form: Form
    batch: list[str]
    outer: list[list[str]]  # Over the tiles along the rows, and along the columns.
    rows: str
    columns: str
    taps: list[str]
    term: str
    passes: list[str]  # Over the parts of a split float32.
    count: int  # Of tiles.
    shape: tuple[int, int]
    patches: list[tuple[int, ...]]
    factors: list[list[int]]  # The positions of those that follow the rows, and of those that follow the columns.
    along_columns: bool  # The result lies along the columns in memory, rather than along the rows.
    interleaved: bool  # Each thread holds runs of columns, which it can write as they are.
    width: int  # The widest vector in which a tile of it can be written.
    early: list[str]  # New stages that come before it.

    @property
    def grid(self) -> list[str]:
        return [*self.batch, *self.outer[0], *self.outer[1]]


def cut(schedule: Schedule, engine: Engine, stage: str, tiling: Tiling) -> Cut:
    form = form_of(schedule, stage, Nest.of(schedule, stage).sides()[tiling.side], engine)
    covers = list(map(Edge.cover, form.edges, (tiling.rows, tiling.columns), engine.granules))
    interleaved = _interleaved(schedule, engine, stage, tiling, covers)
    early = _split_precision(schedule, stage) if engine.split else []
    nest = Nest.of(schedule, stage)
    sides = nest.sides()[tiling.side]
    both, last = (sides.rows, sides.columns), len(sides.depth) - engine.split
    depth, pair = sides.depth[:last], sides.depth[last:]
    moving = max(nest.leaf.reads, key=lambda r: (not is_constant(schedule, r.tensor), nest.footprint(r)))
    inmost = longest(depth) if form.along_one else None
    depth.sort(key=lambda var: (var is inmost, -stride(moving.tensor, moving.indices, var)))
    schedule.reorder(*names(sides.batch + sides.rows + sides.columns + depth + pair))
    passes = schedule.split(pair[0].name, 2) if pair else []
    taps, term = (names(depth[:-1]), depth[-1].name) if inmost else ([], fused(schedule, depth))

    values = {n: value for n, value in enumerate(operands(schedule, stage)) if reads(value)}
    factors = [
        [n for n, v in values.items() if v.variables.isdisjoint(sides.columns) != right] for right in (False, True)
    ]
    for loops, positions, edge in zip(both, factors, form.edges, strict=True):
        for position in positions:
            if is_weight(schedule, values[position]) and isinstance(schedule.counter(term).extent, int):
                term = _pack(
                    schedule, engine, stage, position, [*passes, *names(sides.batch)], names(loops), taps, term
                )
            elif isinstance(engine, TensorCores) and not edge.turned and not edge.gathered:
                _turn(schedule, stage, position, term, form.bulk, early)

    splits = [
        list(map(schedule.split, names(loops) if edge.patched else [fused(schedule, loops)], cover.patch))
        for loops, edge, cover in zip(both, form.edges, covers, strict=True)
    ]
    outer = [[loop for loop, _ in side] for side in splits]
    schedule.reorder(*names(sides.batch), *outer[0], *outer[1], *(inner for side in splits for _, inner in side))
    rows, columns = (fused(schedule, [inner for _, inner in side]) for side in splits)
    along_columns = nest.output_stride(sides.columns[-1]) <= nest.output_stride(sides.rows[-1])
    return Cut(
        *(stage, form, names(sides.batch), outer, rows, columns, taps, term, passes),
        count=size(sides.batch) * covers[0].tiles * covers[1].tiles,
        shape=(covers[0].points, covers[1].points),
        patches=[cover.patch for cover in covers],
        factors=factors,
        along_columns=along_columns,
        interleaved=interleaved,
        width=math.gcd(aligned_width(both[along_columns][-1].extent, 8), covers[along_columns].patch[-1]),
        early=early,
    )


def _split_precision(schedule: Schedule, stage: str) -> list[str]:
    """Returns the stages that split the operands."""
    loops = schedule.loops(stage)
    made = schedule.rewrite(stage, "split_precision")
    # The new loops follow the result's layout, and a tiling counts the sides in the order of the old ones.
    schedule.reorder(*loops)
    return [name for name in made if name != stage]


def _interleaved(schedule: Schedule, engine: Engine, stage: str, tiling: Tiling, covers: Sequence[Cover]) -> bool:
    """Weights can be packed in any order, so let theirs be the one in which results leave tensor cores as vectors."""
    nest = Nest.of(schedule, stage)
    *others, columns = nest.sides()[tiling.side].columns
    rows, width = (cover.points for cover in covers)
    weights = all(is_weight(schedule, value) for value in operands(schedule, stage) if columns in value.variables)
    fixed = all(isinstance(var.extent, int) for var in (columns, *nest.reduced))
    if not isinstance(engine, TensorCores) or engine.split or tiling.split > 1 or others or not weights or not fixed:
        return False
    each = width // engine.teams(rows, width)[1]
    if math.gcd(size([columns]), each) % INTERLEAVED or nest.output_stride(columns) != 1:
        return False
    narrow = all(tensor.dtype.bytes < 4 for tensor in schedule.program.outputs)
    if chosen := schedule.choose("interleaved", [narrow, not narrow]):
        interleave(schedule, columns.name)
    return chosen


def _pack(
    schedule: Schedule,
    engine: Engine,
    stage: str,
    position: int,
    batch: Sequence[str],
    own: Sequence[str],
    taps: Sequence[str],
    term: str,
) -> str:
    """Lay weights out as the engine reads them, whatever the tile. Returns the loop over terms, which may be new."""
    value, counter = operands(schedule, stage)[position], schedule.counter(term)
    assert isinstance(value, Read)
    operand, used = schedule.stage(stage).reads.index(value), names(value.variables)
    if isinstance(engine, Fma):
        if stride(value.tensor, value.indices, schedule.counter(own[-1])) != 1:
            schedule.stage_in(stage, operand, None, by=[loop for loop in (*batch, *taps, term, *own) if loop in used])
        return term
    in_order = len(own) == 1 and runs_along(value, counter) and value.indices[-1].var is counter
    if (
        in_order
        and is_box(value, [schedule.counter(own[0])])
        and all(i.stride(schedule.counter(own[0])) in (0, 1) for i in value.indices)
    ):
        return term
    # Rows are filled up with zeros to a length that keeps them aligned.
    unit = VECTOR_BYTES // value.dtype.bytes
    terms = schedule.split(term, unit) if greatest(counter.extent) % unit else [term]
    schedule.stage_in(stage, operand, None, by=[*(loop for loop in (*batch, *own, *taps) if loop in used), *terms])
    return schedule.fuse(*terms)


def _turn(schedule: Schedule, stage: str, position: int, term: str, needed: bool, early: list[str]) -> None:
    """Copy an operand so that its terms lie in aligned rows. The kernel for that joins the `early` stages."""
    value, counter = operands(schedule, stage)[position], schedule.counter(term)
    axis = axis_of(value, counter)
    if axis is None or not isinstance(value, Read) or runs_along(value, counter):
        return
    if not isinstance(value.tensor.shape[axis], int) or not (needed or schedule.choose("repacked", [True, False])):
        return
    maker = next((name for name in early if value.tensor in schedule.stage(name).targets), None)
    if maker is None:
        early.append(maker := schedule.stage_in(stage, schedule.stage(stage).reads.index(value), None))
    shape = schedule.stage(maker).targets[0].shape
    padding = -greatest(shape[axis]) % (VECTOR_BYTES // value.dtype.bytes)
    schedule.set_layout(maker, sorted(range(len(shape)), key=lambda n: n == axis), padding)
