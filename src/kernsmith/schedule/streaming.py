"""The primitive that turns a maximum and the sums that depend on it into one pass: online softmax."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import TypeVar

from kernsmith.ir.errors import ScheduleError
from kernsmith.ir.expr import (
    Apply,
    Const,
    Expr,
    Op,
    Read,
    Tensor,
    apply,
    cast,
    factors,
    select,
    substituted,
    without_float_casts,
)
from kernsmith.ir.guard import Guard
from kernsmith.ir.index import Index, Var
from kernsmith.ir.program import Leaf, Loop, Program, Tree, leaves, mapped
from kernsmith.ir.size import ceil_div
from kernsmith.schedule.initial import copy, nest
from kernsmith.schedule.placement import inline
from kernsmith.schedule.scores import is_read_of, unmasked, with_scores_unscaled, with_scores_widened
from kernsmith.schedule.tree import Names, find_leaf, own_nest, read_in, readers, replaced, written_in

Item = TypeVar("Item")


@dataclass(frozen=True)
class _Sum:
    """`sum(exp(score - maximum[row]) * product(weights))` over `term`, then scaled by each of `scales`."""

    leaf: Leaf
    axes: tuple[Var, ...]
    term: Var
    row: tuple[Index, ...]
    weights: tuple[Expr, ...]
    scales: tuple[tuple[Op, Expr], ...]  # To multiply or divide by.


def stream_reduction(program: Program, stage: str, size: int, narrow: bool = False) -> Program:
    """Compute a maximum, and the sums of `exp(x - maximum)` that follow it, in one pass over blocks of `size` terms.

    Whenever the maximum rises, the sums so far are scaled down. Blocks whose terms are all masked are skipped.
    With `narrow`, an exponential that multiplies a half type is rounded to it, as tensor cores need.
    """
    program = with_scores_widened(program, find_leaf(program, stage)[0])
    peak, path = find_leaf(program, stage)
    if peak.reducer is None or peak.reducer.op is not Op.MAX or len(peak.reduced) != 1:
        raise ScheduleError(f"cannot stream {stage}: it must be a maximum over one axis")
    if not isinstance(size, int) or size < 1:
        raise ScheduleError(f"cannot stream {stage} in blocks of {size!r}: give a positive integer")
    shared, own = own_nest(peak, path)
    (term,), (maximum,) = peak.reduced, peak.targets
    rows = [loop.var for loop in own if loop.var is not term]
    program = _maps_inlined(program, maximum)
    sums = [_as_sum(program, leaf, peak, len(shared)) for leaf in readers(program, [maximum]) if leaf.reducer]
    if not sums:
        raise ScheduleError(f"cannot stream {stage}: no sum depends on it")
    others = [value for found in sums for value in (*found.weights, *(scale for _, scale in found.scales))]
    program, factor = with_scores_unscaled(program, peak, [found.leaf for found in sums], others)

    def power(value: Expr, shift: Expr) -> Expr:
        gap = apply(Op.SUB, value, shift)
        return apply(Op.EXP, gap if factor == 1 else apply(Op.MUL, gap, Const(factor, gap.dtype)))

    names = Names(program)
    block = Var(names.fresh(f"{stage}.block"), ceil_div(term.extent, size))
    offset = Var(term.name, size)
    position = block.index * size + offset.index
    inside = Guard.inside([position], [term.extent])
    score = substituted(peak.values[0], {term: position})

    # The weights keep their terms innermost only where the scores do.
    terms_last = any(term in access.indices[-1].variables for access in peak.reads if access.indices)

    def widened(row: Sequence[Item], block: Item) -> tuple[Item, ...]:
        return (*row, block) if terms_last else (block, *row)

    def define(suffix: str, indices: Sequence[Index], axes: Sequence[Var], value: Expr) -> tuple[Tensor, Tree]:
        shape = tuple(index.var.extent if index.var else 1 for index in indices)
        tensor = Tensor(maximum.name + suffix, shape, value.dtype, maximum.memory)
        guard = peak.guard & inside if offset in axes else peak.guard
        return tensor, nest(Leaf(tensor.name, (tensor,), tuple(indices), (value,), guard), axes, (), names)[0]

    def restart(leaf: Leaf, axes: Sequence[Var]) -> tuple[Tree, ...]:
        assert leaf.reducer is not None
        start = Leaf(f"{leaf.name}_start", leaf.targets, leaf.indices, leaf.reducer.identities, leaf.guard)
        return nest(start, axes, (), names)

    def update(leaf: Leaf, axes: Sequence[Var], value: Expr, initial: Expr) -> tuple[Tree, ...]:
        leaf = replace(leaf, values=(value,), guard=leaf.guard & inside, initial=(initial,))
        return nest(leaf, axes, [offset], names)

    before = Read(maximum, peak.indices)
    risen = Tensor(f"{maximum.name}_next", maximum.shape, maximum.dtype, maximum.memory)
    after = Read(risen, peak.indices)
    # Until a row has met a term that is not masked, its maximum is no use as a shift.
    shift = select(apply(Op.EQ, after, peak.reducer.identities[0]), Const(0, after.dtype), after)
    scale, scaling = define("_scale", peak.indices, rows, power(before, shift))
    exponential = power(score, shift)
    weight, weighing = define("_weight", widened(peak.indices, offset.index), widened(rows, offset), exponential)
    starts = [*restart(peak, rows)]
    steps = [*update(replace(peak, name=risen.name, targets=(risen,)), rows, score, before), scaling, weighing]
    for found in sums:
        leaf, (result,) = found.leaf, found.leaf.targets
        total = Tensor(f"{result.name}_sum", result.shape, result.dtype, result.memory)
        running = replace(leaf, name=total.name, targets=(total,))
        share: Expr = Read(weight, widened(found.row, offset.index))
        share = cast(cast(share, found.weights[0].dtype) if narrow and found.weights else share, total.dtype)
        value = _folded(share, [(Op.MUL, substituted(factor, {found.term: position})) for factor in found.weights])
        scaled = apply(Op.MUL, Read(total, leaf.indices), cast(Read(scale, found.row), total.dtype))
        starts += restart(running, found.axes)
        steps += update(running, found.axes, value, scaled)
        quotient = _folded(Read(total, leaf.indices), found.scales)
        program = replaced(program, leaf.name, Leaf(leaf.name, leaf.targets, leaf.indices, (quotient,), leaf.guard))
        program = replaced(program, found.term.name, *_body_of(program, found.term.name))
    steps += copy(f"{maximum.name}_kept", risen, maximum, names)

    seen = unmasked(program, score).somewhere({*rows, offset})
    steps = [mapped(step, lambda leaf: replace(leaf, guard=leaf.guard & seen)) for step in steps]
    return _placed(program, own[0].name, starts, Loop(block, tuple(steps), ordered=True))


def _body_of(program: Program, name: str) -> tuple[Tree, ...]:
    loop, _ = program.places[name]
    return loop.body if isinstance(loop, Loop) else ()


def _folded(first: Expr, steps: Sequence[tuple[Op, Expr]]) -> Expr:
    return reduce(lambda value, step: apply(step[0], value, cast(step[1], value.dtype)), steps, first)


def _placed(program: Program, name: str, starts: Sequence[Tree], stream: Loop) -> Program:
    """Put the stream in place of the maximum's nest, after whatever else it reads."""
    old, path = program.places[name]
    siblings = path[-1].body if path else program.body
    if read_in(stream) & written_in(*siblings[siblings.index(old) + 1 :]):
        raise ScheduleError(f"cannot stream {leaves(old)[0].name}: its sums read tensors that are made after it")
    return replaced(program, name, *starts, stream)


def _maps_inlined(program: Program, maximum: Tensor) -> Program:
    """Inline the maps between the maximum and the sums, so that each sum shows its whole formula."""
    while maps := [
        leaf
        for leaf in readers(program, [maximum])
        if leaf.reducer is None and leaf.targets[0] not in program.outputs and readers(program, leaf.targets)
    ]:
        program = inline(program, maps[0].name)
    return program


def _as_sum(program: Program, leaf: Leaf, peak: Leaf, depth: int) -> _Sum:
    shared, own = own_nest(leaf, program.places[leaf.name][1])
    refusal = ScheduleError(f"cannot stream {peak.name}: {leaf.name} is not a sum of multiples of exp(x - maximum)")
    if leaf.reducer is None or leaf.reducer.op is not Op.ADD or len(leaf.reduced) != 1 or len(shared) != depth:
        raise refusal
    (term,), (peak_term,) = leaf.reduced, peak.reduced
    row, weights, scales = None, [], []
    pending = [leaf.values[0]]
    while pending:
        match factor := without_float_casts(pending.pop()):
            case Apply(Op.MUL):
                pending += factors(factor)
            case Apply(Op.DIV, (dividend, divisor)) if term not in divisor.variables:
                pending.append(dividend)
                scales.append((Op.DIV, divisor))
            case Apply(Op.EXP, (Apply(Op.SUB, (score, shift)),)) if row is None and is_read_of(shift, peak.targets[0]):
                row = shift.indices if isinstance(shift := without_float_casts(shift), Read) else ()
                renaming = {i.var: own for i, own in zip(peak.indices, row, strict=True) if i.var}
                if without_float_casts(score) != without_float_casts(
                    substituted(peak.values[0], {**renaming, peak_term: term.index})
                ):
                    raise refusal
            case _ if term not in factor.variables:
                scales.append((Op.MUL, factor))
            case _:
                weights.append(factor)
    if row is None or term.extent != peak_term.extent:
        raise refusal
    return _Sum(leaf, tuple(x.var for x in own if x.var is not term), term, row, tuple(weights), tuple(scales))
