"""Local identities on expressions."""

from __future__ import annotations

import math

import numpy as np

from kernsmith.ir.dtype import DType
from kernsmith.ir.expr import (
    Apply,
    Const,
    Expr,
    Holds,
    IndexValue,
    Op,
    Tensor,
    apply,
    cast,
    holds,
    index_value,
    select,
)
from kernsmith.ir.guard import Guard
from kernsmith.ir.index import Index
from kernsmith.ir.reference import fold
from kernsmith.ir.size import greatest, least
from kernsmith.ir.stage import Stage

# Indices do not wrap as int64 values do, so only values far from that stand for indices.
_LARGEST_INDEX = 2**40


def simplest(node: Expr) -> Expr:
    """The simplest form of a node whose arguments are in theirs."""
    if not isinstance(node, Apply):
        return node
    if all(isinstance(argument, Const) for argument in node.args):
        result = Tensor("result", (), node.dtype)
        (array,) = fold([Stage((result,), (), (node,))], {}, [result])
        return Const(array.item(), node.dtype)
    match node.op, node.args:
        case (Op.MUL, (x, Const(1)) | (Const(1), x)) | (Op.DIV | Op.POW, (x, Const(1))):
            return x
        case (Op.ADD, (x, Const(0)) | (Const(0), x)) | (Op.SUB, (x, Const(0))):
            return x
        case Op.POW, (x, Const(2)):
            return apply(Op.MUL, x, x)
        case Op.POW, (x, Const(3)):
            return apply(Op.MUL, apply(Op.MUL, x, x), x)
        case Op.DIV, (x, Const(divisor)) if node.dtype.is_float and abs(math.frexp(divisor)[0]) == 0.5:
            return multiplied(node)
        case Op.SELECT, (_, then, otherwise) if then == otherwise:
            return then
        case Op.SELECT, (Holds() as inside, Apply(Op.CAST, (x,)), Const(0)):
            # Padding belongs to the read, where schedules look for it.
            return cast(simplest(select(inside, x, Const(0, x.dtype))), node.dtype)
        case Op.CAST, (x,) if x.dtype is node.dtype:
            return x
        case Op.CAST, (Apply(Op.CAST, (x,), wide),) if wide.holds(x.dtype):
            # Out of range, a float saturates where an integer wraps.
            if node.dtype.is_float or wide.is_float == x.dtype.is_float or x.dtype is node.dtype:
                return cast(x, node.dtype)
    return _on_indices(node) or node


def _as_index(value: Expr) -> Index | None:
    match value:
        case IndexValue(index) if max(-least(index.bounds[0]), greatest(index.bounds[1])) < _LARGEST_INDEX:
            return index
        case Const(number, DType.INT64) if abs(number) < _LARGEST_INDEX:
            return Index.of(int(number))
    return None


def _on_indices(node: Apply) -> Expr | None:
    """Arithmetic on positions as an index, and their comparison as a guard, which schedules can reason about."""
    if len(node.args) != 2 or (a := _as_index(node.args[0])) is None or (b := _as_index(node.args[1])) is None:
        return None
    match node.op:
        case Op.ADD:
            return index_value(a + b)
        case Op.SUB:
            return index_value(a - b)
        case Op.MUL if not (a.terms and b.terms):
            result = index_value(a * b.offset if a.terms else b * a.offset)
            return result if _as_index(result) is not None else None
        case Op.LT:
            return holds(Guard.of([b - a - 1]))
        case Op.LE:
            return holds(Guard.of([b - a]))
        case Op.EQ:
            return holds(Guard.of([b - a, a - b]))
    return None


def multiplied(node: Expr) -> Expr:
    """A division by a constant as a multiplication, if the reciprocal is a normal number."""
    match node:
        case Apply(Op.DIV, (x, Const(divisor)), dtype) if dtype.is_float and not dtype.is_half:
            tiny = float(np.finfo(dtype.numpy).tiny)
            if tiny <= abs(divisor) <= 1 / tiny:
                return apply(Op.MUL, x, Const(float(dtype.numpy.type(1 / divisor)), dtype))
    return node
