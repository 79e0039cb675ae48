"""`exp`, `log`, `erf` and `tanh` of float32, as branch-free arithmetic that runs in vectors.

The coefficients are minimax fits of the relative error, lowest power first. Each result is within 5e-7 of the true
value, relatively; `exp` gives zero below 2e-38.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from kernsmith.ir.dtype import DType
from kernsmith.ir.expr import Apply, Const, Expr, Op, apply, cast, select

LN2_HIGH = 0.693145751953125  # Has few enough bits that its product with any exponent is exact.
LN2_LOW = math.log(2) - LN2_HIGH
MANTISSA_BITS = 23

EXP = (1.0, 0.999999702, 0.499991477, 0.166676387, 0.0418980904, 0.00829020422)
LOG = (-0.499999911, 0.333339512, -0.250017554, 0.199620649, -0.165704831, 0.149180338, -0.143077537, 0.0873496458)
ERF_ABOVE = (1.12837911, 0.193548188, 0.0531021208, 0.00388346799, 0.000284566981, 1.9867357e-06)
ERF_BELOW = (1.0, 0.504860163, 0.115351252, 0.0152075002, 0.00118559808, 3.7419748e-05)
TANH_ABOVE = (1.0, 0.133810133, 0.0034955733, 2.06088389e-05, 1.3354323e-08)
TANH_BELOW = (1.0, 0.467143297, 0.0258769263, 0.000328561058, 7.77642015e-07)


def _real(value: float) -> Expr:
    return Const(value, DType.FLOAT32)


def _whole(value: int) -> Expr:
    return Const(value, DType.INT32)


def _clamped(x: Expr, low: float, high: float) -> Expr:
    return apply(Op.MIN, apply(Op.MAX, x, _real(low)), _real(high))


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = _real(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = apply(Op.FMA, result, x, _real(coefficient))
    return result


def _exp(x: Expr) -> Expr:
    # exp(x) = 2 exp(r) * 2^(n-1), whose second factor stays finite at the top and is exactly zero at the bottom.
    x = _clamped(x, -87.5, 89.0)
    # Adding this rounds to an integer, and leaves the biased exponent of 2^(n-1) in the low bits.
    rounder = _real(1.5 * 2**MANTISSA_BITS + 126)
    biased = apply(Op.FMA, x, _real(1 / math.log(2)), rounder)
    n = apply(Op.SUB, biased, rounder)
    r = apply(Op.FMA, n, _real(-LN2_LOW), apply(Op.FMA, n, _real(-LN2_HIGH), x))
    power = apply(Op.SHL, Apply(Op.BITCAST, (biased,), DType.INT32), _whole(MANTISSA_BITS))
    return apply(Op.MUL, _polynomial(r, [2 * c for c in EXP]), Apply(Op.BITCAST, (power,), DType.FLOAT32))


def _log(x: Expr) -> Expr:
    # x = (1 + f) * 2^n, with 1 + f between sqrt(1/2) and sqrt(2).
    subnormal = apply(Op.LT, x, _real(2.0**-126))
    bits = Apply(Op.BITCAST, (select(subnormal, apply(Op.MUL, x, _real(2.0**24)), x),), DType.INT32)
    exponent = apply(Op.SHR, apply(Op.SUB, bits, _whole(0x3F3504F3)), _whole(MANTISSA_BITS))
    mantissa = apply(Op.SUB, bits, apply(Op.SHL, exponent, _whole(MANTISSA_BITS)))
    f = apply(Op.SUB, Apply(Op.BITCAST, (mantissa,), DType.FLOAT32), _real(1))
    n = apply(Op.SUB, cast(exponent, DType.FLOAT32), select(subnormal, _real(24), _real(0)))
    result = apply(Op.FMA, n, _real(math.log(2)), apply(Op.FMA, apply(Op.MUL, f, f), _polynomial(f, LOG), f))
    result = select(apply(Op.LT, x, _real(math.inf)), result, x)
    return select(
        apply(Op.LE, x, _real(0)), select(apply(Op.EQ, x, _real(0)), _real(-math.inf), _real(math.nan)), result
    )


def _saturating(above: Sequence[float], below: Sequence[float], limit: float) -> Callable[[Expr], Expr]:
    """An odd rational function that has passed one at `limit`, so that it ends at exactly one."""

    def function(x: Expr) -> Expr:
        x = _clamped(x, -limit, limit)
        square = apply(Op.MUL, x, x)
        return _clamped(apply(Op.DIV, apply(Op.MUL, x, _polynomial(square, above)), _polynomial(square, below)), -1, 1)

    return function


POLYNOMIALS: dict[Op, Callable[[Expr], Expr]] = {
    Op.EXP: _exp,
    Op.LOG: _log,
    Op.ERF: _saturating(ERF_ABOVE, ERF_BELOW, 4.5),
    Op.TANH: _saturating(TANH_ABOVE, TANH_BELOW, 10.0),
}
