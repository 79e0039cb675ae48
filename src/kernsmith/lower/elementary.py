"""The element functions of float32, as branch-free arithmetic that runs in vectors.

The coefficients are minimax fits of the relative error, lowest power first. `exp`, `log`, `erf` and `tanh` are within
5e-7 of the true value, relatively, and the others within 1e-6; `exp` gives zero below 2e-38.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from kernsmith.ir.dtype import DType
from kernsmith.ir.expr import Op
from kernsmith.lower.formulas import Term, where

LN2_HIGH = 0.693145751953125  # Has few enough bits that its product with any exponent is exact.
LN2_LOW = math.log(2) - LN2_HIGH
MANTISSA_BITS = 23

EXP = (1.0, 0.999999702, 0.499991477, 0.166676387, 0.0418980904, 0.00829020422)
LOG = (-0.499999911, 0.333339512, -0.250017554, 0.199620649, -0.165704831, 0.149180338, -0.143077537, 0.0873496458)
ERF_ABOVE = (1.12837911, 0.193548188, 0.0531021208, 0.00388346799, 0.000284566981, 1.9867357e-06)
ERF_BELOW = (1.0, 0.504860163, 0.115351252, 0.0152075002, 0.00118559808, 3.7419748e-05)
TANH_ABOVE = (1.0, 0.133810133, 0.0034955733, 2.06088389e-05, 1.3354323e-08)
TANH_BELOW = (1.0, 0.467143297, 0.0258769263, 0.000328561058, 7.77642015e-07)
EXPM1 = (0.500000298, 0.166666567, 0.0416615829, 0.00833363086, 0.00141004415, 0.000199518254)
SIN_OF_TURNS = (6.28318548, -41.3416786, 81.6022339, -76.5749893, 39.7109184)
ASIN = (0.166667506, 0.0749539137, 0.0454590246, 0.024233615, 0.0420774482)
ATAN = (-0.333331406, 0.199934587, -0.142083853, 0.106551901, -0.0752874613, 0.0429316014, -0.0161942896, 0.00287708337)
# 1 / 2π in parts of 29 bits, whose products with a float32 are exact in float64, and then the rest.
TURNS = (
    0.15915494272485375,
    3.6704158115630214e-10,
    5.690025167992954e-19,
    1.4703036846932608e-27,
    2.5867171752090537e-36,
    9.458140970740169e-46,
)
QUOTIENT_BITS = 28  # So many times a float32 is exact in float64.


def _exp(x: Term) -> Term:
    # exp(x) = 2 exp(r) * 2^(n-1), whose second factor stays finite at the top and is exactly zero at the bottom.
    x = x.clamped(-87.5, 89.0)
    # Adding this rounds to an integer, and leaves the biased exponent of 2^(n-1) in the low bits.
    rounder: float = 1.5 * 2**MANTISSA_BITS + 126
    biased = x.fma(1 / math.log(2), rounder)
    n = biased - rounder
    r = n.fma(-LN2_LOW, n.fma(-LN2_HIGH, x))
    power = biased.bits_as(DType.INT32).apply(Op.SHL, MANTISSA_BITS)
    return r.polynomial([2 * c for c in EXP]) * power.bits_as(DType.FLOAT32)


def _exponent(x: Term) -> Term:
    """The n for which a normal x / 2^n lies between sqrt(1/2) and sqrt(2), in the place of a float's exponent."""
    return (x.bits_as(DType.INT32) - 0x3F3504F3).apply(Op.AND, -(1 << MANTISSA_BITS))


def _over_power(x: Term, exponent: Term) -> Term:
    return (x.bits_as(DType.INT32) - exponent).bits_as(DType.FLOAT32)


def _near_one(x: Term) -> tuple[Term, Term]:
    """f and n such that x = (1 + f) * 2^n, with 1 + f between sqrt(1/2) and sqrt(2)."""
    subnormal = x < 2.0**-126
    exponent = _exponent(normal := where(subnormal, x * 2.0**24, x))
    n = exponent.cast(DType.FLOAT32).fma(2.0**-MANTISSA_BITS, where(subnormal, -24, 0))
    return _over_power(normal, exponent) - 1, n


def _logarithm(x: Term, f: Term, n: Term, unit: float = 1) -> Term:
    """log x, given that a usual x is (1 + f) * 2^(n * unit)."""
    result = where(x < math.inf, n.fma(unit * math.log(2), (f * f).fma(f.polynomial(LOG), f)), x)
    return where(x <= 0, where(x.apply(Op.EQ, 0), -math.inf, math.nan), result)


def _log(x: Term) -> Term:
    return _logarithm(x, *_near_one(x))


def _log1p(x: Term) -> Term:
    # The rounded sum gives only n. Then f = x / 2^n + (1 / 2^n - 1), whose parts are exact. 4 / 2^n is always normal.
    exponent = _exponent(x + 1)
    f = _over_power(x, exponent) + _over_power(Term(x.like(4)), exponent).fma(0.25, -1)
    return _logarithm(x + 1, f, exponent.cast(DType.FLOAT32), 2.0**-MANTISSA_BITS)


def _saturating(above: Sequence[float], below: Sequence[float], limit: float) -> Callable[[Term], Term]:
    """An odd rational function that has passed one at `limit`, so that it ends at exactly one."""

    def function(x: Term) -> Term:
        x = x.clamped(-limit, limit)
        return (x * (x * x).polynomial(above) / (x * x).polynomial(below)).clamped(-1, 1)

    return function


def _expm1(x: Term) -> Term:
    return where(abs(x) < 0.7, (x * x).fma(x.polynomial(EXPM1), x), _exp(x) - 1)


def _turns(x: Term) -> Term:
    """The angle in float64 turns, less some whole ones. It is as exact for the largest float32 as for a small one."""
    *parts, rest = (x.cast(DType.FLOAT64) * part for part in TURNS)
    total = rest
    for part in reversed(parts):
        total += part - part.apply(Op.ROUND)
    return total


def _sine(turns: Term) -> Term:
    halves = (turns * 2).apply(Op.ROUND)
    r = halves.fma(-0.5, turns).cast(DType.FLOAT32)
    # Adding this leaves the count's last bit in the float's.
    odd = (halves.cast(DType.FLOAT32) + 1.5 * 2**MANTISSA_BITS).bits_as(DType.UINT32).apply(Op.SHL, 31)
    return (r * (r * r).polynomial(SIN_OF_TURNS)).negated_as(odd.bits_as(DType.FLOAT32))


def _sin(x: Term) -> Term:
    # In turns, a tiny angle would be subnormal.
    return where(abs(x) < 1e-4, x, _sine(_turns(x)))


def _cos(x: Term) -> Term:
    return _sine(_turns(x) + 0.25)


def _odd_series(x: Term, square: Term, coefficients: Sequence[float]) -> Term:
    return (x * square).fma(square.polynomial(coefficients), x)


def _atan(x: Term) -> Term:
    steep = abs(x) > 1
    slope = where(steep, 1 / abs(x), abs(x))
    angle = _odd_series(slope, slope * slope, ATAN)
    return where(steep, math.pi / 2 - angle, angle).negated_as(x)


def _reduced_asin(x: Term) -> tuple[Term, Term]:
    """Whether |x| is above one half; and asin |x| if it is not, or else half of acos |x|."""
    high = abs(x) > 0.5
    square = where(high, abs(x).fma(-0.5, 0.5), x * x)
    return high, _odd_series(where(high, square.apply(Op.SQRT), abs(x)), square, ASIN)


def _asin(x: Term) -> Term:
    high, angle = _reduced_asin(x)
    return where(high, angle.fma(-2, math.pi / 2), angle).negated_as(x)


def _acos(x: Term) -> Term:
    high, angle = _reduced_asin(x)
    return where(high, where(x < 0, angle.fma(-2, math.pi), angle * 2), math.pi / 2 - angle.negated_as(x))


def _half_exp(size: Term) -> Term:
    """exp(size) / 2, which is finite a little further than `exp` is."""
    return _exp(size - where(size > 64, 1, 0)) * where(size > 64, math.e / 2, 0.5)


def _sinh(x: Term) -> Term:
    half, near = _half_exp(abs(x)), _odd_series(x, x * x, [1 / math.factorial(n) for n in (3, 5, 7, 9)])
    return where(abs(x) < 1, near, (half - 0.25 / half).negated_as(x))


def _cosh(x: Term) -> Term:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def _area(size: Term, growth: Term) -> Term:
    """log(1 + growth), or log(2 size) where the size's square would overflow and the two agree."""
    huge = size > 1e9
    return _log1p(where(huge, size, growth)) + where(huge, math.log(2), 0)


def _asinh(x: Term) -> Term:
    return _area(abs(x), abs(x) + x * x / (x.fma(x, 1).apply(Op.SQRT) + 1)).negated_as(x)


def _acosh(x: Term) -> Term:
    return where(x < 1, math.nan, _area(x, x - 1 + ((x - 1) * (x + 1)).apply(Op.SQRT)))


def _atanh(x: Term) -> Term:
    return (_log1p(abs(x) * 2 / (1 - abs(x))) * 0.5).negated_as(x)


def _fmod(x: Term, divisor: Term) -> Term:
    """Exact. Most quotients are small enough for float32; the others take a long division in float64."""
    size, unit = abs(x), abs(divisor)

    def signed(rest: Term, unit: Term) -> Term:
        rest = where(rest < 0, rest + unit, rest).cast(DType.FLOAT32)
        return where(size < abs(divisor), x, rest.negated_as(x))

    def divided(quotient_bits: int) -> Term:
        rest, wide = size.cast(DType.FLOAT64), unit.cast(DType.FLOAT64)
        for power in reversed(range(0, quotient_bits, QUOTIENT_BITS)):
            rest = (rest * (1 / wide * -(2.0**-power))).apply(Op.ROUND).fma(wide * 2.0**power, rest)
        return signed(rest, wide)

    # The whole quotient is right or one too many, and its products with the divisor's two halves are exact.
    quotient, upper = size / unit, unit.bits_as(DType.INT32).apply(Op.AND, -(1 << 12)).bits_as(DType.FLOAT32)
    times = quotient.apply(Op.TRUNC).apply(Op.NEG)
    short = signed(times.fma(unit - upper, times.fma(upper, size)), unit)
    long = where(quotient < 2.0**QUOTIENT_BITS, divided(QUOTIENT_BITS), divided(128 + 149))
    return where(quotient < 2.0**11, short, long)


def _pow(x: Term, y: Term) -> Term:
    """2^(y log2 |x|), in float64 and to 1e-8, so that a power which is a float32 comes out exactly."""
    size = abs(x)
    f, n = (part.cast(DType.FLOAT64) for part in _near_one(size))
    # log(1 + f) is twice the inverse hyperbolic tangent of this.
    s = f / (f + 2)
    logarithm = s.fma((s * s).polynomial([2 / math.log(2) / odd for odd in range(1, 13, 2)]), n)
    # Infinity and NaN are their own logarithms.
    limit = where(size <= 0, -math.inf, size).cast(DType.FLOAT64)
    is_usual = (size > 0).apply(Op.AND, size < math.inf)
    power = (where(is_usual, logarithm, limit) * y.cast(DType.FLOAT64)).clamped(-160, 160)
    rounder: float = 1.5 * 2**52 + 1023
    biased = power + rounder
    fraction = (power - (biased - rounder)).polynomial([math.log(2) ** k / math.factorial(k) for k in range(9)])
    result = (fraction * biased.bits_as(DType.INT64).apply(Op.SHL, 52).bits_as(DType.FLOAT64)).cast(DType.FLOAT32)

    is_whole, is_even = (each.apply(Op.EQ, each.apply(Op.ROUND)) for each in (y, y * 0.5))
    is_one = y.apply(Op.EQ, 0).apply(Op.OR, size.apply(Op.EQ, 1).apply(Op.AND, is_whole.apply(Op.OR, x > 0)))
    result = where(is_one, 1, result)
    signed = where(is_even, result, result.negated_as(x))
    return where(is_whole, signed, where(is_usual.apply(Op.AND, x < 0), math.nan, result))


POLYNOMIALS: dict[Op, Callable[..., Term]] = {
    Op.EXP: _exp,
    Op.LOG: _log,
    Op.ERF: _saturating(ERF_ABOVE, ERF_BELOW, 4.5),
    Op.TANH: _saturating(TANH_ABOVE, TANH_BELOW, 10.0),
    Op.EXPM1: _expm1,
    Op.LOG1P: _log1p,
    Op.SIN: _sin,
    Op.COS: _cos,
    Op.TAN: lambda x: _sin(x) / _cos(x),
    Op.ASIN: _asin,
    Op.ACOS: _acos,
    Op.ATAN: _atan,
    Op.SINH: _sinh,
    Op.COSH: _cosh,
    Op.ASINH: _asinh,
    Op.ACOSH: _acosh,
    Op.ATANH: _atanh,
    Op.POW: _pow,
    Op.REM: _fmod,
}
