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
    Holds,
    Op,
    Read,
    Rewriter,
    Tensor,
    apply,
    cast,
    factors,
    reads,
    replacing_reads,
    select,
    substituted,
)
from kernsmith.ir.guard import ALWAYS, Guard
from kernsmith.ir.index import Index, Var
from kernsmith.ir.program import Leaf, Loop, Program, Tree, leaves, mapped
from kernsmith.ir.size import ceil_div
from kernsmith.schedule.initial import copy, nest
from kernsmith.schedule.placement import inline
from kernsmith.schedule.tree import Names, find_leaf, own_nest, read_in, readers, replaced, writers, written_in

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
    for prepared in (_scores_widened, _mask_selected):
        program = prepared(program, find_leaf(program, stage)[0])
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
    program, factor = _scores_unscaled(program, peak, sums)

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

    unmasked = _unmasked(program, score).somewhere({*rows, offset})
    steps = [mapped(step, lambda leaf: replace(leaf, guard=leaf.guard & unmasked)) for step in steps]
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


def _map_of(program: Program, value: Expr) -> Leaf | None:
    """The map that alone makes what a value reads, if that is no output."""
    if not isinstance(value, Read) or value.tensor in program.outputs:
        return None
    makers = writers(program, value.tensor)
    return makers[0] if len(makers) == len(makers[0].targets if makers else ()) == 1 and not makers[0].reducer else None


def _scores_unscaled(program: Program, peak: Leaf, sums: Sequence[_Sum]) -> tuple[Program, float]:
    """Take a positive constant factor out of the scores: it costs nothing beside the exponential's own."""
    if (maker := _map_of(program, score := peak.values[0])) is None or not isinstance(score, Read):
        return program, 1
    tensors, members = {*maker.targets, *peak.targets}, {peak, *(found.leaf for found in sums)}
    others = reads(*(value for found in sums for value in (*found.weights, *(scale for _, scale in found.scales))))
    private = members.issuperset(readers(program, tensors)) and tensors.isdisjoint(r.tensor for r in others)
    if not private or peak.targets[0] in program.outputs or not score.guard.always:
        return program, 1
    value, kept, masked = maker.values[0], None, Const(score.dtype.limits[0], score.dtype)
    if isinstance(value, Apply) and value.op is Op.SELECT and value.args[2] == masked:
        kept, value, _ = value.args
    match value:
        case Apply(Op.MUL, (raw, Const(factor))) if 0 < factor <= 1:
            value = raw if kept is None else select(kept, raw, masked)
            return replaced(program, maker.name, replace(maker, values=(value,))), factor
    return program, 1


def _scores_widened(program: Program, peak: Leaf) -> Program:
    """Keep scores of a half type in float32: rounding each would cost as much as its exponential."""
    score = _unwrapped(peak.values[0])
    if not score.dtype.is_half or (maker := _map_of(program, score)) is None:
        return program
    (half,) = maker.targets
    wide = replace(half, dtype=half.dtype.arithmetic)
    narrowed = replacing_reads(lambda r: cast(replace(r, tensor=wide), half.dtype) if r.tensor is half else r)
    kept = Rewriter(lambda node: _unwrapped(node) if node.dtype is wide.dtype and _reads(node, wide) else node)
    for user in readers(program, [half]):
        program = replaced(program, user.name, user.rewritten(narrowed).rewritten(kept))
    return replaced(program, maker.name, replace(maker, targets=(wide,), values=(_wide(maker.values[0]),)))


def _mask_selected(program: Program, peak: Leaf) -> Program:
    """Where positions decide whether minus infinity is added to a score, select it: masked blocks are then skipped."""
    if (maker := _map_of(program, peak.values[0])) is not None:
        match maker.values[0]:
            case Apply(Op.ADD, (score, Apply(Op.SELECT, (Holds() as masked, Const(low) as lowest, Const(0))))):
                if low == score.dtype.limits[0]:
                    value = select(apply(Op.NOT, masked), score, lowest)
                    return replaced(program, maker.name, replace(maker, values=(value,)))
    return program


def _wide(value: Expr) -> Expr:
    """A value of a half type, computed in float32 with no rounding on the way."""
    if isinstance(value, Const):
        return Const(value.value, value.dtype.arithmetic)
    if isinstance(value, Apply) and value.op in (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.SELECT):
        return apply(value.op, *(_wide(arg) if arg.dtype is value.dtype else arg for arg in value.args))
    return cast(_unwrapped(value), value.dtype.arithmetic)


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
        match factor := _unwrapped(pending.pop()):
            case Apply(Op.MUL):
                pending += factors(factor)
            case Apply(Op.DIV, (dividend, divisor)) if term not in divisor.variables:
                pending.append(dividend)
                scales.append((Op.DIV, divisor))
            case Apply(Op.EXP, (Apply(Op.SUB, (score, shift)),)) if row is None and _reads(shift, peak.targets[0]):
                row = shift.indices if isinstance(shift := _unwrapped(shift), Read) else ()
                renaming = {i.var: own for i, own in zip(peak.indices, row, strict=True) if i.var}
                if _unwrapped(score) != _unwrapped(substituted(peak.values[0], {**renaming, peak_term: term.index})):
                    raise refusal
            case _ if term not in factor.variables:
                scales.append((Op.MUL, factor))
            case _:
                weights.append(factor)
    if row is None or term.extent != peak_term.extent:
        raise refusal
    return _Sum(leaf, tuple(x.var for x in own if x.var is not term), term, row, tuple(weights), tuple(scales))


def _unwrapped(value: Expr) -> Expr:
    """The value without casts between float types, whose rounding the stream is free to skip."""
    while isinstance(value, Apply) and value.op is Op.CAST and value.dtype.is_float and value.args[0].dtype.is_float:
        value = value.args[0]
    return value


def _reads(value: Expr, tensor: Tensor) -> bool:
    return isinstance(value := _unwrapped(value), Read) and value.tensor is tensor


def _unmasked(program: Program, score: Expr) -> Guard:
    """A guard outside which the score is minus infinity."""
    match score := _unwrapped(score):
        case Apply(Op.SELECT, (Holds(guard), _, Const(value))) if value == score.dtype.limits[0]:
            return guard
        case Read(_, _, guard, fill) if not guard.always:
            return guard if fill == score.dtype.limits[0] else ALWAYS
        case Read(tensor, indices) if len(found := writers(program, tensor)) == 1 and found[0].reducer is None:
            (maker,) = found
            if all(index.var or index.constant == 0 for index in maker.indices):
                place = {i.var: index for i, index in zip(maker.indices, indices, strict=True) if i.var}
                return _unmasked(program, substituted(maker.values[0], place))
    return ALWAYS
