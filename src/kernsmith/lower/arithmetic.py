"""Rewrites element functions to those that every printer has, keeping the IR's meaning at the edges.

Afterwards half types are only loaded, stored and converted. Integer DIV, REM and shifts, and casts from float to
integer, are left only where they cannot trap, or where their result is not used.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from kernsmith.ir.dtype import DType
from kernsmith.ir.expr import Apply, Const, Dot, Expr, Op, Read, Rewriter, apply, cast, select
from kernsmith.lower.elementary import POLYNOMIALS
from kernsmith.lower.formulas import Term

ON_BOOLEANS = {Op.ADD: Op.OR, Op.MAX: Op.OR, Op.MUL: Op.AND, Op.MIN: Op.AND, Op.SUB: Op.XOR}
DIVISIONS = (Op.DIV, Op.REM, Op.FLOORDIV, Op.MOD)
ROUNDINGS = (Op.FLOOR, Op.CEIL, Op.TRUNC, Op.ROUND)


class Arithmetic(Rewriter):
    """Call it on an expression. `polynomials` are the functions that the target has no good form of."""

    def __init__(self, polynomials: Collection[Op]) -> None:
        super().__init__(self._lowered)
        self._polynomials = {op: POLYNOMIALS[op] for op in polynomials}

    def __call__(self, node: Expr) -> Expr:
        # Left to the rule, the operand would be widened before its bits are taken.
        if isinstance(node, Apply) and node.op is Op.BITCAST and node.args[0].dtype.is_half:
            return self._lowered(_bits(self.stored(node.args[0], node.args[0].dtype), node.dtype))
        if isinstance(node, Dot):
            return replace(node, total=self(node.total))
        if isinstance(node, Apply) and node.op is Op.TANH and (x := _under_softplus(node.args[0])) is not None:
            # tanh(log(1 + e)) is a quotient of polynomials in e. From exp(20) on it is 1 in every type.
            power = Term(self._function(Term(self(x)).apply(Op.MIN, 20).apply(Op.EXP).expr))
            return (power * (power + 2) / (power * (power + 2) + 2)).expr
        return super().__call__(node)

    def stored(self, value: Expr, dtype: DType) -> Expr:
        """The value to store in a tensor of `dtype`."""
        if isinstance(value, Apply) and value.op is Op.CAST and dtype.is_half:
            return _narrowed(_converted(self(value.args[0]), DType.FLOAT32), dtype)
        return _narrowed(self(value), dtype) if dtype.is_half else self(value)

    def _lowered(self, node: Expr) -> Expr:
        match node:
            case Read() if node.dtype.is_half:
                return _widened(node)
            case Const(value, dtype) if dtype.is_half:
                return Const(value, DType.FLOAT32)
            case Apply(Op.CAST, (value,), dtype):
                value = _converted(value, dtype.arithmetic)
                return _widened(_narrowed(value, dtype)) if dtype.is_half else value
            case Apply(Op.BITCAST, (value,), dtype) if dtype.is_half:
                return _widened(node)
            case Apply(op, args) if op is not Op.SELECT and args[0].dtype is DType.BOOL:
                return _on_booleans(op, *args)
            case Apply(op, (a, b)) if op in DIVISIONS:
                if not a.dtype.is_float:
                    return _whole_division(op, a, b)
                return node if op is Op.DIV else _real_division(op, a, b, self._function(apply(Op.REM, a, b)))
            case Apply(Op.SHL | Op.SHR as op, (a, b), dtype):
                return _shift(op, a, b)
            case Apply(op, (a,), dtype) if dtype.is_integer and op in (Op.ABS, *ROUNDINGS):
                negative = op is Op.ABS and dtype.is_signed
                return select(apply(Op.LT, a, Const(0, dtype)), apply(Op.NEG, a), a) if negative else a
        return self._function(node)

    def _function(self, node: Expr) -> Expr:
        if isinstance(node, Apply) and node.dtype is DType.FLOAT32 and node.op in self._polynomials:
            return self._polynomials[node.op](*map(Term, node.args)).expr
        return node


def _under_softplus(value: Expr) -> Expr | None:
    """The x of `maximum(x, 0) + log1p(exp(-abs(x)))`. Models spell out mish, whose three functions cost thrice one."""
    match value:
        case Apply(Op.ADD, (Apply(Op.MAX, (x, Const(0))), rest) | (rest, Apply(Op.MAX, (x, Const(0))))):
            if rest == apply(Op.LOG1P, apply(Op.EXP, apply(Op.NEG, apply(Op.ABS, x)))):
                return x
    return None


def _bits(value: Expr, dtype: DType) -> Expr:
    return Apply(Op.BITCAST, (value,), dtype)


def _widened(value: Expr) -> Expr:
    if value.dtype is DType.FLOAT16:
        return cast(value, DType.FLOAT32)
    word = cast(_bits(value, DType.UINT16), DType.UINT32)
    return _bits(apply(Op.SHL, word, Const(16, DType.UINT32)), DType.FLOAT32)


def _narrowed(value: Expr, dtype: DType) -> Expr:
    match value:
        case Apply(Op.CAST, (half,)) | Apply(
            Op.BITCAST, (Apply(Op.SHL, (Apply(Op.CAST, (Apply(Op.BITCAST, (half,)),)), Const(16))),)
        ) if half.dtype is dtype:
            return half
    if dtype is DType.FLOAT16:
        return cast(value, dtype)
    # Round to nearest even on the upper 16 bits. A NaN could carry over into infinity.
    word, (one, half_place, shift, nan) = (
        _bits(value, DType.UINT32),
        (Const(n, DType.UINT32) for n in (1, 0x7FFF, 16, 0x7FC0)),
    )
    odd = apply(Op.AND, apply(Op.SHR, word, shift), one)
    rounded = apply(Op.SHR, apply(Op.ADD, word, apply(Op.ADD, half_place, odd)), shift)
    return _bits(cast(select(apply(Op.NE, value, value), nan, rounded), DType.UINT16), dtype)


def _converted(value: Expr, dtype: DType) -> Expr:
    source = value.dtype
    if dtype is DType.BOOL and source is not dtype:
        return apply(Op.NE, value, Const(0, source))
    match value:
        case Apply(Op.CAST, (real,)) if real.dtype is dtype and _is_whole(_clamped(real, source)):
            return real
    if not (source.is_float and dtype.is_integer) or _clamped(value, dtype) is not None:
        return cast(value, dtype)
    low, high = dtype.limits
    result = select(apply(Op.LE, Const(float(high + 1), source), value), Const(high, dtype), cast(value, dtype))
    result = select(apply(Op.LE, value, Const(float(low), source)), Const(low, dtype), result)
    return select(apply(Op.NE, value, value), Const(0, dtype), result)


def _clamped(value: Expr, dtype: DType) -> Expr | None:
    """What a value limits, if it is so limited as always to be a number that a narrow integer type has room for."""
    match value:
        case Apply(Op.MIN, (Apply(Op.SELECT, (Apply(Op.LT, (Const() as low, x)), chosen, otherwise)), Const(high))):
            fits = (
                dtype.is_integer
                and value.dtype.holds(dtype)
                and dtype.limits[0] <= low.value <= high <= dtype.limits[1]
            )
            if fits and (chosen, otherwise) == (x, low) and low.value % 1 == high % 1 == 0:
                return x
    return None


def _is_whole(value: Expr | None) -> bool:
    match value:
        case Apply(Op.ADD, (rounded, Const(number))):
            return number % 1 == 0 and _is_whole(rounded)
    return isinstance(value, Apply) and value.op in ROUNDINGS


def _on_booleans(op: Op, *args: Expr) -> Expr:
    if op in (Op.LT, Op.LE):
        return apply(op, *(cast(arg, DType.UINT8) for arg in args))
    return args[0] if op is Op.ABS else apply(ON_BOOLEANS.get(op, op), *args)


def _signs_differ(remainder: Expr, divisor: Expr) -> Expr:
    """Whether truncating and flooring disagree."""
    zero = Const(0, divisor.dtype)
    differ = apply(Op.XOR, apply(Op.LT, remainder, zero), apply(Op.LT, divisor, zero))
    return apply(Op.AND, apply(Op.NE, remainder, zero), differ)


def _real_division(op: Op, a: Expr, b: Expr, remainder: Expr) -> Expr:
    if op is Op.REM:
        return remainder
    zero = Const(0, a.dtype)
    adjust = _signs_differ(remainder, b)
    if op is Op.MOD:
        return select(adjust, apply(Op.ADD, remainder, b), remainder)
    quotient = apply(Op.ROUND, apply(Op.DIV, apply(Op.SUB, a, remainder), b))
    floored = select(adjust, apply(Op.SUB, quotient, Const(1, a.dtype)), quotient)
    return select(apply(Op.EQ, b, zero), apply(Op.DIV, a, b), floored)


def _whole_division(op: Op, a: Expr, b: Expr) -> Expr:
    dtype = a.dtype
    zero, one = Const(0, dtype), Const(1, dtype)
    plain = isinstance(b, Const) and b.value > 0
    traps = by_zero = apply(Op.EQ, b, zero)
    if dtype.is_signed:
        # Dividing the least integer by one instead of minus one gives the wrapped result.
        overflows = apply(Op.AND, apply(Op.EQ, a, Const(dtype.limits[0], dtype)), apply(Op.EQ, b, Const(-1, dtype)))
        traps = apply(Op.OR, by_zero, overflows)
    divisor = b if plain else select(traps, one, b)
    remainder = apply(Op.REM, a, divisor)
    result = remainder if op in (Op.REM, Op.MOD) else apply(Op.DIV, a, divisor)
    if dtype.is_signed and op in (Op.MOD, Op.FLOORDIV):
        adjusted = apply(Op.ADD, result, divisor) if op is Op.MOD else apply(Op.SUB, result, one)
        result = select(_signs_differ(remainder, divisor), adjusted, result)
    return result if plain else select(by_zero, zero, result)


def _shift(op: Op, a: Expr, b: Expr) -> Expr:
    dtype = a.dtype
    last = Const(dtype.bits - 1, dtype)
    if isinstance(b, Const) and 0 <= b.value < dtype.bits:
        return apply(op, a, b)
    count = apply(Op.AND, b, last)
    emptied = apply(op, a, last) if op is Op.SHR and dtype.is_signed else Const(0, dtype)
    return select(apply(Op.EQ, count, b), apply(op, a, count), emptied)
