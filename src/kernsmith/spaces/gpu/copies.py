"""How a product's operands reach shared memory: as boxes for the copy engine, or by the threads themselves."""

from __future__ import annotations

from collections.abc import Sequence

from kernsmith.ir.expr import Expr, Read, factors, reads
from kernsmith.ir.guard import Guard
from kernsmith.ir.index import ZERO, Index, Var, flattened
from kernsmith.ir.size import divide, greatest
from kernsmith.schedule import Schedule
from kernsmith.spaces.gpu.tiles import bind_all, dealt, fused
from kernsmith.spaces.nest import IRREGULAR, Nest, names, stride
from kernsmith.targets.atoms import MAX_BOX_AXES, VECTOR_BYTES, WORD, has_atom, operand_of
from kernsmith.targets.hardware import Gpu

SWIZZLES = (128, 64, 32)


def operands(schedule: Schedule, stage: str) -> list[Expr]:
    """A product's factors, in their own types."""
    return [operand_of(factor)[0] for factor in factors(schedule.stage(stage).values[0])]


def axis_of(value: Expr, var: Var) -> int | None:
    """The one axis of a plain read along which a loop moves, in short and even steps."""
    if not isinstance(value, Read) or value.children or value.fill != 0:
        return None
    axes = [n for n, index in enumerate(value.indices) if var in index.variables]
    return axes[0] if len(axes) == 1 and value.indices[axes[0]].stride(var) in (1, 2) else None


def is_box(value: Expr, loops: Sequence[Var], more_axes: int = 0) -> bool:
    """Whether a tile along these loops is a box of a tensor, with zeros only outside the tensor."""
    axes = [axis_of(value, var) for var in loops]
    if not isinstance(value, Read) or None in axes or len(set(axes)) < len(axes):
        return False
    shape = value.tensor.shape
    small = sum(extent != 1 for extent in shape) + more_axes <= MAX_BOX_AXES and all(
        greatest(extent) < 2**31 for extent in shape
    )
    return small and value.guard.given(Guard.inside(value.indices, shape)).always


def runs_along(value: Expr, var: Var) -> bool:
    """Whether a loop runs along the rows of a tensor, from places that suit the widest accesses."""
    if not isinstance(value, Read) or axis_of(value, var) != len(value.indices) - 1:
        return False
    unit, index = VECTOR_BYTES // value.dtype.bytes, value.indices[-1]
    return divide(value.tensor.shape[-1], unit)[1] == 0 and (index - var.index) % unit == ZERO


def swizzled(schedule: Schedule, stage: str, position: int, at: str, by: Sequence[str]) -> str:
    """Stage a factor for tensor cores: in panels as wide as the last loop allows."""
    size, length = operands(schedule, stage)[position].dtype.bytes, greatest(schedule.counter(by[-1]).extent)
    copy = schedule.stage_factor(stage, position, at, by)
    schedule.set_layout(copy, list(range(len(by))), swizzle=next(row for row in SWIZZLES if length * size % row == 0))
    return copy


def padded(schedule: Schedule, stage: str, position: int, at: str, by: Sequence[str]) -> str:
    """Stage a factor for threads: rows are one vector longer, so that a column is spread over the banks."""
    copy = schedule.stage_factor(stage, position, at, by)
    schedule.set_layout(copy, [0, 1], padding=4)
    return copy


def by_box(schedule: Schedule, copy: str, at: str, shape: Sequence[int] = (), blocks: int = 1) -> None:
    """Leave each panel to the copy engine. Its rows may stand for a patch of several axes, with this `shape`.

    Where some `blocks` all need the panel, each fetches a part of its rows for them all.
    """
    *outer, rows, last = names(Nest.of(schedule, copy, at).spatial)
    panel, run = schedule.split(last, greatest(schedule.stage(copy).targets[0].shape[-1]))
    schedule.reorder(panel, rows, run)
    bind_all(schedule, "unrolled", [*outer, panel])
    if blocks > 1:
        part, rows = schedule.split(rows, greatest(schedule.counter(rows).extent) // blocks)
        schedule.bind(part, "unrolled")
    if len(shape) > 1:
        schedule.split(rows, *shape[1:])
    schedule.use_atom(copy, "tma.multicast" if blocks > 1 else "tma")


def by_threads(schedule: Schedule, gpu: Gpu, copy: str, at: str, threads: int) -> None:
    """Share a copy among a block's threads, with neighbours on neighbouring elements of the source."""
    nest = Nest.of(schedule, copy, at)
    leaf, source = nest.leaf, max(reads(*nest.leaf.values), key=nest.footprint)
    last = min(reversed(nest.spatial), key=lambda var: stride(source.tensor, source.indices, var) or IRREGULAR)
    order = [*(var for var in nest.spatial if var is not last), last]
    schedule.reorder(*names(order))
    target, size = Read(leaf.targets[0], leaf.indices), leaf.targets[0].dtype.bytes
    widths = [n for n in (16, 8, 4, 2) if n * size <= VECTOR_BYTES and greatest(last.extent) % n == 0]
    widths = [n for n in widths if n * threads <= nest.points or n * size <= WORD]
    width = next((n for n in widths if _is_aligned(source, last, n)), 1)
    whole = _is_aligned(target, last, width) and _is_whole(leaf.guard & source.guard, last, width)
    plain = leaf.values == (source,) and source.fill == 0 and not source.children
    asynchronous = plain and (whole or width == 1) and width * size >= WORD and has_atom(gpu, "cp.async")
    if width * size < WORD:
        # Shared memory is written by whole words even where the source is read by elements.
        width = next((n for n in widths if n * size <= WORD and _is_aligned(target, last, n)), width)
    turn, _, _ = dealt(schedule, fused(schedule, order), threads, width)
    schedule.bind(turn, "unrolled")
    if asynchronous:
        schedule.use_atom(copy, "cp.async")


def _in_runs(var: Var, width: int) -> tuple[dict[Var, Index], Var]:
    run, lane = Var("run", greatest(var.extent) // width), Var("lane", width)
    return {var: run.index * width + lane.index}, lane


def _is_aligned(access: Read, var: Var, width: int) -> bool:
    """Whether each run of `width` steps of a loop is one aligned vector."""
    runs, lane = _in_runs(var, width)
    return flattened(access.indices, access.tensor.shape).substituted(runs).is_aligned_run(lane, width)


def _is_whole(guard: Guard, var: Var, width: int) -> bool:
    """Whether a guard masks each such run as a whole."""
    runs, lane = _in_runs(var, width)
    return lane not in guard.substituted(runs).variables
