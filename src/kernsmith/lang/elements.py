"""Element functions, named as in NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import Error
from kernsmith.ir.expr import Apply, Const, Expr, Gathered, Holds, Op, Read, Rewriter, apply, gathered, reads, select
from kernsmith.ir.index import Index, linear
from kernsmith.lang.bounds import assuming
from kernsmith.lang.value import Scalar, Value, applied, binary, unified


def const(number: Scalar, dtype: Any) -> Value:
    """A number of a fixed type."""
    return Value.of(number).astype(dtype)


def where(condition: Scalar, then: Scalar, otherwise: Scalar) -> Value:
    """`then` where the condition holds, else `otherwise`. A branch may read out of bounds where it is not taken."""
    test, first, second = Value.of(condition).astype(DType.BOOL), Value.of(then), Value.of(otherwise)
    claims = [*test.claims, *assuming(first.claims, test.expr, True), *assuming(second.claims, test.expr, False)]
    (chosen, other), dtype = unified([first, second])
    if tested := reads(test.expr):
        chosen, other = _trusting(tested, chosen), _trusting(tested, other)
    negated = apply(Op.NOT, test.expr)
    if isinstance(chosen, Const) and isinstance(other, Read) and isinstance(negated, Holds):
        result = select(negated, other, chosen)  # In this order it is one guarded read.
    else:
        result = select(test.expr, chosen, other)
    return Value(result, claims, dtype, first.weak and second.weak).above([test, first, second])


def _trusting(tested: list[Read], branch: Expr) -> Expr:
    """The branch, with no error for an index out of range that is made from the `tested` data."""

    def unchecked(index: Index) -> Index:
        terms: list[tuple[Any, Any]] = list(index.terms.items())
        for position, (digit, coefficient) in enumerate(terms):
            if isinstance(digit, Gathered) and not set(tested).isdisjoint(reads(digit.value)):
                terms[position] = gathered(digit.value, digit.extent), coefficient
        return linear(terms, index.offset)

    def rule(node: Expr) -> Expr:
        if isinstance(node, Read) and node.children:
            return Read(node.tensor, tuple(map(unchecked, node.indices)), node.guard, node.fill)
        return node

    return Rewriter(rule)(branch) if any(access.children for access in reads(branch)) else branch


def _of_floats(op: Op) -> Callable[[Scalar], Value]:
    def function(x: Scalar) -> Value:
        return applied(op, x, floating=True)

    return function


def _rounding(op: Op) -> Callable[[Scalar], Value]:
    def function(x: Scalar) -> Value:
        value = Value.of(x)
        return applied(op, value) if value.dtype.is_float else value

    return function


sqrt, erf = _of_floats(Op.SQRT), _of_floats(Op.ERF)
exp, expm1, log, log1p = _of_floats(Op.EXP), _of_floats(Op.EXPM1), _of_floats(Op.LOG), _of_floats(Op.LOG1P)
sin, cos, tan = _of_floats(Op.SIN), _of_floats(Op.COS), _of_floats(Op.TAN)
sinh, cosh, tanh = _of_floats(Op.SINH), _of_floats(Op.COSH), _of_floats(Op.TANH)
arcsin, arccos, arctan = _of_floats(Op.ASIN), _of_floats(Op.ACOS), _of_floats(Op.ATAN)
arcsinh, arccosh, arctanh = _of_floats(Op.ASINH), _of_floats(Op.ACOSH), _of_floats(Op.ATANH)
floor, ceil, trunc, rint = _rounding(Op.FLOOR), _rounding(Op.CEIL), _rounding(Op.TRUNC), _rounding(Op.ROUND)


def maximum(x: Scalar, y: Scalar) -> Value:
    """The greater value; NaN if either is."""
    return binary(Op.MAX, x, y)


def minimum(x: Scalar, y: Scalar) -> Value:
    """The lesser value; NaN if either is."""
    return binary(Op.MIN, x, y)


def clip(x: Scalar, low: Scalar | None, high: Scalar | None) -> Value:
    raised = Value.of(x) if low is None else maximum(x, low)
    return raised if high is None else minimum(raised, high)


def absolute(x: Scalar) -> Value:
    return abs(Value.of(x))


def sign(x: Scalar) -> Value:
    value = Value.of(x)
    return where(value > 0, 1, where(value < 0, -1, value) if value.dtype.limits[0] < 0 else value)


def square(x: Scalar) -> Value:
    return Value.of(x) * x


def exp2(x: Scalar) -> Value:
    return applied(Op.POW, 2, x, floating=True)


def log2(x: Scalar) -> Value:
    return log(x) / math.log(2)


def log10(x: Scalar) -> Value:
    return log(x) / math.log(10)


def fmod(x: Scalar, y: Scalar) -> Value:
    """The remainder with the sign of `x`, as in C."""
    return applied(Op.REM, x, y)


def trunc_divide(x: Scalar, y: Scalar) -> Value:
    """The quotient as in C: rounded towards zero for integers, and not rounded for floats."""
    return applied(Op.DIV, x, y)


def fma(x: Scalar, y: Scalar, z: Scalar) -> Value:
    """`x * y + z`."""
    return applied(Op.FMA, x, y, z, floating=True)


def isnan(x: Scalar) -> Value:
    return Value.of(x) != x


def isinf(x: Scalar) -> Value:
    return absolute(x) == math.inf


def isfinite(x: Scalar) -> Value:
    return absolute(x) < math.inf


def bitcast(x: Scalar, dtype: Any) -> Value:
    """The same bits as another type of the same width."""
    value, wanted = Value.of(x), DType.of(dtype)
    if wanted.bits != value.dtype.bits or DType.BOOL in (wanted, value.dtype):
        raise Error(f"cannot read {value.dtype} as {wanted}: bitcast needs two numeric types of one width")
    return Value(Apply(Op.BITCAST, (value.as_expr(value.dtype),), wanted), value.claims)
