"""Indices: linear forms over digits, normalised as they are built, so that bounds and strides are arithmetic."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

from kernsmith.ir.size import Extent, at_most, divide, greatest, least


class Structural:
    """A frozen dataclass node that compares by its fields and hashes once, since nodes are shared widely."""

    _hash: int

    def _key(self) -> tuple[Any, ...]:
        return tuple([getattr(self, name) for name in self.__match_args__])  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        try:
            return self._hash
        except AttributeError:
            object.__setattr__(self, "_hash", hash(self._key()))
            return self._hash

    def __eq__(self, other: Any) -> bool:
        return self is other or (
            type(self) is type(other) and hash(self) == hash(other) and self._key() == other._key()
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # Variables and tensors hash by identity, so a cached hash must not travel to another process.
        return type(self), tuple(getattr(self, field.name) for field in fields(self))  # type: ignore[arg-type]


class Digit:
    """An integer unknown with a known range: the unit of which an index is a linear form."""

    variables: frozenset[Var]
    bounds: tuple[Extent, Extent]

    def _describe(self, variables: frozenset[Var], low: Extent, high: Extent) -> None:
        self.__dict__.update(variables=variables, bounds=(low, high))

    def substituted(self, values: Substitution) -> Index:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Var(Digit):
    """An axis or a loop counter, in `range(extent)`. Two variables are the same only if they are one object."""

    name: str
    extent: Extent

    def __post_init__(self) -> None:
        self._describe(frozenset((self,)), 0, self.extent - 1)

    @property
    def index(self) -> Index:
        return ZERO if self.extent in (0, 1) else Index({self: 1}, 0)

    def substituted(self, values: Substitution) -> Index:
        return values[self]

    def __reduce__(self) -> tuple[Any, ...]:
        return Var, (self.name, self.extent)


@dataclass(frozen=True, eq=False)
class Part(Structural, Digit):
    """`form // divisor % modulus`, flooring. Made only by `//` and `%` on an index."""

    form: Index
    divisor: Extent
    modulus: Extent | None

    def __post_init__(self) -> None:
        if self.modulus is None:
            self._describe(self.form.variables, *(bound // self.divisor for bound in self.form.bounds))
        else:
            self._describe(self.form.variables, 0, self.modulus - 1)

    def of(self, form: Index) -> Index:
        """The same part of another form."""
        return form // self.divisor if self.modulus is None else form // self.divisor % self.modulus

    def substituted(self, values: Substitution) -> Index:
        return self.of(self.form.substituted(values))


class Index:
    """`offset + sum(coefficient * digit)`. Immutable; build one with arithmetic on `Var.index`."""

    __slots__ = ("_bounds", "_hash", "_variables", "offset", "terms")

    def __init__(self, terms: dict[Digit, Extent], offset: Extent) -> None:
        self.terms = terms
        self.offset = offset
        self._hash: int | None = None
        self._bounds: tuple[Extent, Extent] | None = None
        self._variables: frozenset[Var] | None = None

    @staticmethod
    def of(value: Index | Var | Extent) -> Index:
        if isinstance(value, Index):
            return value
        return value.index if isinstance(value, Var) else Index({}, value)

    @property
    def variables(self) -> frozenset[Var]:
        if self._variables is None:
            self._variables = frozenset().union(*[digit.variables for digit in self.terms])
        return self._variables

    @property
    def var(self) -> Var | None:
        """The variable, if the index is nothing else."""
        if len(self.terms) == 1 and self.offset == 0:
            ((digit, coefficient),) = self.terms.items()
            if coefficient == 1 and isinstance(digit, Var):
                return digit
        return None

    @property
    def constant(self) -> int | None:
        return self.offset if not self.terms and isinstance(self.offset, int) else None

    @property
    def bounds(self) -> tuple[Extent, Extent]:
        """The least and greatest value, both included."""
        if self._bounds is None:
            low = high = self.offset
            for digit, coefficient in self.terms.items():
                first, last = digit.bounds
                if least(coefficient) >= 0:
                    low, high = low + coefficient * first, high + coefficient * last
                elif greatest(coefficient) <= 0:
                    low, high = low + coefficient * last, high + coefficient * first
                else:
                    ends = coefficient * first, coefficient * last
                    low, high = low + min(map(least, ends)), high + max(map(greatest, ends))
            self._bounds = low, high
        return self._bounds

    def extents(self) -> Iterator[Extent]:
        """Every coefficient, offset, divisor and digit range in the index."""
        yield self.offset
        for digit, coefficient in self.terms.items():
            yield from (coefficient, digit.bounds[1])
            if isinstance(digit, Part):
                yield from (digit.divisor, *digit.form.extents())

    def within(self, extent: Extent) -> bool:
        """Whether the index is proved to lie in `range(extent)`."""
        return least(self.bounds[0]) >= 0 and at_most(self.bounds[1] + 1, extent)

    def stride(self, var: Var) -> Extent | None:
        """How far one step of `var` moves the index; None if that varies."""
        if any(digit is not var and var in digit.variables for digit in self.terms):
            return None
        return self.terms.get(var, 0)

    def is_aligned_run(self, var: Var, length: int) -> bool:
        """Whether `var` steps through consecutive places, from a multiple of `length`."""
        return self.stride(var) == 1 and (self - var.index) % length == ZERO

    def separated(self, inner: frozenset[Var] | set[Var]) -> tuple[Index, Index]:
        """The terms free of the `inner` variables, with the offset; and the others."""
        fixed = {digit: c for digit, c in self.terms.items() if digit.variables.isdisjoint(inner)}
        return Index(fixed, self.offset), Index({d: c for d, c in self.terms.items() if d not in fixed}, 0)

    def substituted(self, values: Substitution) -> Index:
        if self.variables.isdisjoint(values):
            return self
        return linear(
            [(d if d.variables.isdisjoint(values) else d.substituted(values), c) for d, c in self.terms.items()],
            self.offset,
        )

    def __add__(self, other: Index | Extent) -> Index:
        if isinstance(other, Index):
            return linear(((self, 1), (other, 1)))
        return Index(self.terms, self.offset + other)

    __radd__ = __add__

    def __sub__(self, other: Index | Extent) -> Index:
        if isinstance(other, Index):
            return linear(((self, 1), (other, -1)))
        return Index(self.terms, self.offset - other)

    def __rsub__(self, other: Extent) -> Index:
        return -self + other

    def __neg__(self) -> Index:
        return self * -1

    def __mul__(self, factor: Extent) -> Index:
        if factor == 1:
            return self
        if factor == 0:
            return ZERO
        return Index({digit: c * factor for digit, c in self.terms.items()}, self.offset * factor)

    __rmul__ = __mul__

    def __floordiv__(self, divisor: Extent) -> Index:
        """Floor division by a positive extent."""
        if divisor == 1:
            return self
        whole, rest = self._divided(divisor)
        if (period := rest._period(divisor)) is not None:
            return whole + period
        if (found := rest._coarsened(divisor)) is not None:
            unit, coarse, _ = found
            return whole + coarse // (divisor // unit)
        for digit, coefficient in rest.terms.items():
            if isinstance(digit, Part) and coefficient == 1 and len(rest.terms) == 1:
                if digit.modulus is None:
                    return whole + (digit.form + rest.offset * digit.divisor) // (digit.divisor * divisor)
                if rest.offset == 0 and divide(digit.modulus, divisor)[1] == 0:
                    return whole + digit.form // (digit.divisor * divisor) % (digit.modulus // divisor)
        return whole + Index({Part(rest, divisor, None): 1}, 0)

    def __mod__(self, modulus: Extent) -> Index:
        """The non-negative remainder by a positive extent."""
        _, rest = self._divided(modulus)
        if (period := rest._period(modulus)) is not None:
            return rest - period * modulus
        if (found := rest._coarsened(modulus)) is not None:
            unit, coarse, fine = found
            return coarse % (modulus // unit) * unit + fine
        for digit, coefficient in rest.terms.items():
            alone = isinstance(digit, Part) and coefficient == 1 and len(rest.terms) == 1
            if alone and isinstance(digit, Part) and divide(digit.modulus or 0, modulus)[1] == 0:
                if digit.divisor == 1:
                    return (digit.form + rest.offset) % modulus
                _, form = (digit.form + rest.offset * digit.divisor)._divided(digit.divisor * modulus)
                return Index({Part(form, digit.divisor, modulus): 1}, 0)
        return Index({Part(rest, 1, modulus): 1}, 0)

    def _divided(self, divisor: Extent) -> tuple[Index, Index]:
        """`whole` and `rest` with `self == whole * divisor + rest`, and no coefficient of `rest` a multiple."""
        whole, rest = {}, {}
        for digit, coefficient in self.terms.items():
            quotient, remainder = divide(coefficient, divisor)
            if remainder == 0:
                whole[digit] = quotient
            else:
                rest[digit] = coefficient
        quotient, remainder = divide(self.offset, divisor)
        return Index(whole, quotient), Index(rest, remainder)

    def _period(self, divisor: Extent) -> Extent | None:
        """`self // divisor`, if that is the same for all values of the digits."""
        if self.within(divisor):
            return 0
        low, high = self.bounds
        return low // divisor if low // divisor == high // divisor else None

    def _coarsened(self, divisor: Extent) -> tuple[Extent, Index, Index] | None:
        """A factor `unit` of the divisor, with `self == coarse * unit + fine` and `fine` in `range(unit)`."""
        units: dict[Extent, None] = {}
        for c in sorted(self.terms.values(), key=greatest, reverse=True):
            if isinstance(c, int) and isinstance(divisor, int):
                units[math.gcd(c, divisor)] = units[math.gcd(c, divisor, *map(least, units))] = None
            elif least(c) >= 0 and divide(divisor, c)[1] == 0:
                units[c] = None
        for unit in units:
            if unit != 1:
                coarse, fine = self._divided(unit)
                if fine.within(unit):
                    return unit, coarse, fine
        return None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.offset == other.offset and self.terms == other.terms

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((frozenset(self.terms.items()), self.offset))
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.terms, self.offset)

    def __repr__(self) -> str:
        from kernsmith.ir.printer import Printer

        return Printer().index(self)


Substitution: TypeAlias = Mapping[Var, Index]
ZERO = Index({}, 0)


def linear(terms: Iterable[tuple[Index | Digit, Extent]], offset: Extent = 0) -> Index:
    """The normalised sum of scaled indices and digits."""
    sums: dict[Digit, Extent] = {}
    for term, scale in terms:
        if isinstance(term, Index):
            offset = offset + term.offset * scale
            for digit, coefficient in term.terms.items():
                sums[digit] = sums.get(digit, 0) + coefficient * scale
        else:
            sums[term] = sums.get(term, 0) + scale
    if 0 in sums.values():
        sums = {digit: c for digit, c in sums.items() if c != 0}
    parts = [digit for digit in sums if type(digit) is Part]
    return _rejoined(sums, offset, parts) if len(parts) > 1 else Index(sums, offset)


def _rejoined(sums: dict[Digit, Extent], offset: Extent, parts: list[Part]) -> Index:
    """Join neighbouring parts of one form: `x % m + x // m * m` is `x`."""
    for low in parts:
        if low.modulus is None:
            continue
        for high in parts:
            if high.divisor == low.divisor * low.modulus and sums[high] == sums[low] * low.modulus:
                if (high.form - low.form)._divided(high.divisor)[1] == ZERO:
                    joined = high.form // low.divisor
                    if high.modulus is not None:
                        joined %= low.modulus * high.modulus
                    others = [(digit, c) for digit, c in sums.items() if digit is not low and digit is not high]
                    return linear([*others, (joined, sums[low])], offset)
    return Index(sums, offset)


def flattened(indices: Sequence[Index], shape: Sequence[Extent]) -> Index:
    """The row-major position of `indices` in `shape`."""
    terms: list[tuple[Index, Extent]] = []
    stride: Extent = 1
    for index, extent in zip(reversed(indices), reversed(shape), strict=True):
        terms.append((index, stride))
        stride = stride * extent
    return linear(reversed(terms))


def unflattened(position: Index, shape: Sequence[Extent]) -> tuple[Index, ...]:
    """The indices at a row-major position. The first is not wrapped, so it shows a position past the end."""
    indices: list[Index] = []
    stride: Extent = 1
    for axis, extent in reversed(list(enumerate(shape))):
        indices.append(position // stride % (extent or 1) if axis else position // stride)
        stride = stride * (extent or 1)
    return tuple(reversed(indices))
