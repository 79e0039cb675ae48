"""Extents: constants, or polynomials of bounded sizes that are known only at call time."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias


@dataclass(frozen=True)
class Dim:
    """A named size in `min..max`, both included. Tuning favours the `typical` values."""

    name: str
    min: int
    max: int
    typical: tuple[int, ...] = field(default=(), compare=False)

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Quotient:
    """`dividend // divisor` where that is no polynomial. A divisor of zero counts as one."""

    dividend: Extent
    divisor: Extent

    @functools.cached_property
    def _text(self) -> str:
        return f"(({self.dividend}) // ({self.divisor}))"

    def __str__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)


Monomial: TypeAlias = tuple[Dim | Quotient, ...]


@dataclass(frozen=True)
class Size:
    """A polynomial of run-time sizes, never a constant: arithmetic whose result is constant returns an `int`."""

    terms: tuple[tuple[Monomial, int], ...]

    @staticmethod
    def of(factor: Dim | Quotient) -> Size:
        return Size((((factor,), 1),))

    def __add__(self, other: Extent) -> Extent:
        if isinstance(other, int):
            # The constant term is the last. Most sums only shift it, and need no sorting.
            *rest, (monomial, coefficient) = self.terms
            terms, constant = (self.terms, other) if monomial else (tuple(rest), coefficient + other)
            return Size((*terms, ((), constant)) if constant else terms)
        return _polynomial([*self.terms, *other.terms]) if isinstance(other, Size) else NotImplemented

    def __mul__(self, other: Extent) -> Extent:
        if isinstance(other, int):
            return Size(tuple([(monomial, c * other) for monomial, c in self.terms])) if other else 0
        if not isinstance(other, Size):
            return NotImplemented
        return _polynomial((tuple(sorted(m + n, key=str)), a * b) for m, a in self.terms for n, b in other.terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Extent:
        return self * -1

    def __sub__(self, other: Extent) -> Extent:
        return self + -other if isinstance(other, int | Size) else NotImplemented

    def __rsub__(self, other: int) -> Extent:
        return -self + other if isinstance(other, int) else NotImplemented

    def __floordiv__(self, other: Extent) -> Extent:
        return _floor_divide(self, other) if isinstance(other, int | Size) else NotImplemented

    def __rfloordiv__(self, other: int) -> Extent:
        return _floor_divide(other, self) if isinstance(other, int) else NotImplemented

    def __mod__(self, other: Extent) -> Extent:
        return self - self // other * other if isinstance(other, int | Size) else NotImplemented

    def __rmod__(self, other: int) -> Extent:
        return other - other // self * self if isinstance(other, int) else NotImplemented

    def __repr__(self) -> str:
        products = ["*".join(map(str, m if m and c == 1 else (c, *m))) for m, c in self.terms]
        return " + ".join(products).replace("+ -", "- ")


Extent: TypeAlias = int | Size


def terms_of(extent: Extent) -> tuple[tuple[Monomial, int], ...]:
    return extent.terms if isinstance(extent, Size) else (((), extent),)


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Extent:
    """The sum of terms whose factors are in order."""
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    kept = sorted(((m, c) for m, c in sums.items() if c), key=lambda term: (-len(term[0]), [*map(str, term[0])]))
    return Size(tuple(kept)) if kept and kept[0][0] else sums.get((), 0)


def divide(dividend: Extent, divisor: Extent) -> tuple[Extent, Extent]:
    """Polynomial long division: `dividend == quotient * divisor + remainder`."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return divmod(dividend, divisor)
    if isinstance(divisor, int):
        whole = sum(
            Size(((m, c // divisor),)) if m else c // divisor
            for m, c in terms_of(dividend)
            if not m or c % divisor == 0
        )
        return whole, dividend - whole * divisor
    leading, scale = divisor.terms[0]
    quotient: Extent = 0
    while True:
        for monomial, coefficient in terms_of(dividend):
            if coefficient and coefficient % scale == 0 and not Counter(leading) - Counter(monomial):
                step = _polynomial([(tuple((Counter(monomial) - Counter(leading)).elements()), coefficient // scale)])
                quotient, dividend = quotient + step, dividend - step * divisor
                break
        else:
            return quotient, dividend


def _floor_divide(dividend: Extent, divisor: Extent) -> Extent:
    if isinstance(divisor, int) and divisor < 0:
        return _floor_divide(-dividend, -divisor)
    quotient, remainder = divide(dividend, divisor)
    if remainder == 0 or (at_most(0, remainder) and at_most(remainder + 1, divisor)):
        return quotient
    if remainder == -1 or (at_most(remainder, -1) and at_most(-divisor, remainder)):
        return quotient - 1
    return quotient + Size.of(Quotient(remainder, divisor))


def ceil_div(dividend: Extent, divisor: Extent) -> Extent:
    return (dividend + divisor - 1) // divisor


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def product(extents: Iterable[Extent]) -> Extent:
    result: Extent = 1
    for extent in extents:
        result = result * extent
    return result


def _interval(factor: Dim | Quotient) -> tuple[int, int]:
    if isinstance(factor, Dim):
        return factor.min, factor.max
    dividends, divisors = ((least(e), greatest(e)) for e in (factor.dividend, factor.divisor))
    corners = [n // max(d, 1) for n in dividends for d in divisors]
    return min(corners), max(corners)


@functools.lru_cache(4096)
def _least(size: Size) -> int:
    # Counted from its minimum every factor is non-negative, so each term is least at one end of its range.
    shifted = sum(c * product(Size.of(f) + _interval(f)[0] for f in m) for m, c in size.terms)
    bound = sum(
        c * math.prod(_interval(f)[1] - _interval(f)[0] for f in m) for m, c in terms_of(shifted) if c < 0 or not m
    )
    # Intervals forget that `x // d` follows `x`. Put back `x - d + 1 <= d * (x // d) <= x`.
    for monomial, c in size.terms:
        match monomial:
            case (Quotient(dividend, int(d)) as quotient,):
                scaled = (size - c * Size.of(quotient)) * d + c * (dividend - d + 1 if c > 0 else dividend)
                return max(bound, -(-least(scaled) // d))
    return bound


def least(extent: Extent) -> int:
    """A value that the extent never goes below."""
    return _least(extent) if isinstance(extent, Size) else extent


def greatest(extent: Extent) -> int:
    """A value that the extent never goes above."""
    return -least(-extent) if isinstance(extent, Size) else extent


def at_most(low: Extent, high: Extent) -> bool:
    """Whether `low <= high` is proved for all sizes."""
    return least(high - low) >= 0


def dims_of(*extents: Extent) -> tuple[Dim, ...]:
    """The named sizes that the extents mention, in order of appearance."""
    found: dict[Dim, None] = {}
    for factor in (f for extent in extents for monomial, _ in terms_of(extent) for f in monomial):
        found.update(dict.fromkeys((factor,) if isinstance(factor, Dim) else dims_of(factor.dividend, factor.divisor)))
    return tuple(found)


def resized(extent: Extent, sizes: Mapping[Dim, Extent]) -> Extent:
    """The extent with some named sizes replaced."""
    if isinstance(extent, int):
        return extent

    def value(factor: Dim | Quotient) -> Extent:
        if isinstance(factor, Dim):
            return sizes.get(factor, Size.of(factor))
        return resized(factor.dividend, sizes) // (resized(factor.divisor, sizes) or 1)

    return sum(coefficient * product(map(value, monomial)) for monomial, coefficient in extent.terms)


def value_of(extent: Extent, sizes: Mapping[Dim, int]) -> int:
    """The extent's value, given every size that it mentions."""
    value = resized(extent, sizes)
    assert isinstance(value, int), f"no value for {value}"
    return value


def typical(extent: Extent) -> int:
    """The value to plan for: at each size's largest typical value, or else its bound."""
    if isinstance(extent, int):
        return extent
    return value_of(extent, {dim: max(dim.typical, default=dim.max) for dim in dims_of(extent)})
