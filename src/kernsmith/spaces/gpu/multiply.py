"""Shares the products of one tile among a block's threads, warps or warpgroups."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from kernsmith.ir.expr import Memory
from kernsmith.schedule import Schedule
from kernsmith.spaces.gpu.engines import TensorCores
from kernsmith.spaces.gpu.tiles import bind_all
from kernsmith.spaces.nest import Nest, names
from kernsmith.targets.atoms import PRODUCTS
from kernsmith.targets.hardware import Gpu

QUAD = 4  # Neighbouring elements that a thread takes from shared memory at once.
INTERLEAVED = 2 * QUAD * QUAD  # The columns that `interleave` permutes among themselves.


@dataclass(frozen=True)
class Inner:
    """A product's innermost loops: the rows, columns and terms of a tile, with any others that it sums over."""

    stage: str
    rows: str
    columns: str
    terms: str
    passes: Sequence[str] = ()


def on_tensor_cores(
    schedule: Schedule, gpu: Gpu, engine: TensorCores, inner: Inner, shape: tuple[int, int], teams: tuple[int, int]
) -> None:
    """Give each of a grid of warps, or of warpgroups, an equal part of a tile, as unrolled atoms."""
    height, width = shape[0] // teams[0], shape[1] // teams[1]
    atom = PRODUCTS[engine.atom(gpu, width)]
    rows, columns, terms = atom.shape
    down, tile_row, row = schedule.split(inner.rows, height // rows, rows)
    across, tile_column, column = schedule.split(inner.columns, width // columns, columns)
    step, term = schedule.split(inner.terms, terms)
    unrolled = [step, *inner.passes, tile_row, tile_column]
    schedule.reorder(down, across, *unrolled, row, column, term)
    bind_all(schedule, "thread", [down, across])
    bind_all(schedule, "unrolled", unrolled)
    schedule.use_atom(inner.stage, atom.name)


def interleave(schedule: Schedule, columns: str) -> None:
    """Order a loop so that the pairs of columns that a thread holds of four neighbouring atoms are one run."""
    groups, thread, atom, pair = schedule.split(columns, QUAD, QUAD, 2)
    schedule.reorder(atom, thread)
    schedule.fuse(groups, atom, thread, pair)


def in_runs(schedule: Schedule, stage: str) -> None:
    """Make each such run one vector, in the stage that takes a product's sums from its registers."""
    nest = Nest.of(schedule, stage)
    *others, pair = names(nest.spatial)
    (atoms,) = (loop for loop in others if nest.output_stride(schedule.counter(loop)) == 2)
    bind_all(schedule, "serial", [atoms, pair])
    groups, atom = schedule.split(atoms, QUAD)
    schedule.reorder(*others[others.index(atoms) + 1 :], atom, pair)
    schedule.bind(groups, "unrolled")
    schedule.bind(schedule.fuse(atom, pair), "vector")


def on_threads(schedule: Schedule, inner: Inner, each: tuple[int, int], unroll: int) -> str:
    """Give each thread a small tile, whose quads lie apart so that neighbouring threads read neighbouring ones.

    Returns the innermost loop over terms.
    """
    tiles = []
    for loop, count in zip((inner.rows, inner.columns), each, strict=True):
        quad = min(count, QUAD)
        threads = -(-schedule.counter(loop).extent // count)
        assert isinstance(threads, int)
        tiles.append(schedule.split(loop, threads, quad))
    (row_quads, down, row), (column_quads, across, column) = tiles
    steps, term = schedule.split(inner.terms, unroll)
    schedule.reorder(down, across, steps, term, row_quads, row, column_quads, column)
    bind_all(schedule, "thread", [down, across])
    bind_all(schedule, "unrolled", [term, row_quads, row, column_quads])
    schedule.bind(column, "vector")
    return term


def load_quads(schedule: Schedule, stage: str, term: str) -> None:
    """For each term, bring a thread's operands from shared memory into registers, and multiply with no guard."""
    loops = schedule.loops(stage)
    with schedule.attempt():
        schedule.pad(stage, *(loop for loop in loops if loop in loops[-4:] or schedule.binding(loop) == "thread"))
    for access in schedule.stage(stage).reads:
        own = [loop for loop in loops[-4:] if schedule.counter(loop) in access.variables]
        if own and access.tensor.memory is Memory.SHARED and schedule.counter(term) in access.variables:
            copy = schedule.stage_in(stage, access.tensor.name, term, "register", own)
            *outer, lane = schedule.loops(copy)[-len(own) :]
            bind_all(schedule, "unrolled", outer)
            schedule.bind(lane, "vector")
