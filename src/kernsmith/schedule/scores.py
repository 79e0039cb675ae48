"""The scores of a softmax that is streamed: the cheapest form of them, and where they are masked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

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
    reads,
    replacing_reads,
    select,
    substituted,
    without_float_casts,
)
from kernsmith.ir.guard import ALWAYS, Guard
from kernsmith.ir.program import Leaf, Program
from kernsmith.schedule.tree import readers, replaced, writers


def _map_of(program: Program, value: Expr) -> Leaf | None:
    """The map that alone makes what a value reads, if that is no output."""
    if not isinstance(value, Read) or value.tensor in program.outputs:
        return None
    makers = writers(program, value.tensor)
    return makers[0] if len(makers) == len(makers[0].targets if makers else ()) == 1 and not makers[0].reducer else None


def with_scores_unscaled(
    program: Program, peak: Leaf, sums: Sequence[Leaf], others: Sequence[Expr]
) -> tuple[Program, float]:
    """Take a positive constant factor out of the scores: it costs nothing beside the exponential's own.

    Only the maximum and the exponentials of the `sums` may read them, and none of those sums' `others` factors.
    """
    if (maker := _map_of(program, score := peak.values[0])) is None or not isinstance(score, Read):
        return program, 1
    tensors = {*maker.targets, *peak.targets}
    private = {peak, *sums}.issuperset(readers(program, tensors))
    private &= tensors.isdisjoint(access.tensor for access in reads(*others))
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


def with_scores_widened(program: Program, peak: Leaf) -> Program:
    """Keep scores of a half type in float32: rounding each would cost as much as its exponential."""
    score = without_float_casts(peak.values[0])
    if not score.dtype.is_half or (maker := _map_of(program, score)) is None:
        return program
    (half,) = maker.targets
    wide = replace(half, dtype=half.dtype.arithmetic)
    narrowed = replacing_reads(lambda r: cast(replace(r, tensor=wide), half.dtype) if r.tensor is half else r)
    kept = Rewriter(
        lambda node: without_float_casts(node) if node.dtype is wide.dtype and is_read_of(node, wide) else node
    )
    for user in readers(program, [half]):
        program = replaced(program, user.name, user.rewritten(narrowed).rewritten(kept))
    return replaced(program, maker.name, replace(maker, targets=(wide,), values=(_wide(maker.values[0]),)))


def _wide(value: Expr) -> Expr:
    """A value of a half type, computed in float32 with no rounding on the way."""
    if isinstance(value, Const):
        return Const(value.value, value.dtype.arithmetic)
    if isinstance(value, Apply) and value.op in (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.SELECT):
        return apply(value.op, *(_wide(arg) if arg.dtype is value.dtype else arg for arg in value.args))
    return cast(without_float_casts(value), value.dtype.arithmetic)


def is_read_of(value: Expr, tensor: Tensor) -> bool:
    return isinstance(value := without_float_casts(value), Read) and value.tensor is tensor


def unmasked(program: Program, score: Expr) -> Guard:
    """A guard outside which the score is minus infinity."""
    match score := without_float_casts(score):
        case Apply(Op.SELECT, (Holds(guard), _, Const(value))) if value == score.dtype.limits[0]:
            return guard
        case Read(_, _, guard, fill) if not guard.always:
            return guard if fill == score.dtype.limits[0] else ALWAYS
        case Read(tensor, indices) if len(found := writers(program, tensor)) == 1 and found[0].reducer is None:
            (maker,) = found
            if all(index.var or index.constant == 0 for index in maker.indices):
                place = {i.var: index for i, index in zip(maker.indices, indices, strict=True) if i.var}
                return unmasked(program, substituted(maker.values[0], place))
    return ALWAYS
