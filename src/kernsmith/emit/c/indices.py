"""Prints extents, indices and guards, in 32 bits where every partial sum is proved to fit."""

from __future__ import annotations

import math
from collections.abc import Callable

from kernsmith.emit.c.writer import Writer
from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import ScheduleError
from kernsmith.ir.expr import Expr, Gathered
from kernsmith.ir.guard import Guard
from kernsmith.ir.index import Digit, Index, Part, Var
from kernsmith.ir.size import Dim, Extent, Quotient, Size, greatest, least, terms_of
from kernsmith.targets.atoms import WARP


def _magnitude(*extents: Extent) -> int:
    return max(max(greatest(extent), -least(extent)) for extent in extents)


def _reach(extent: Extent) -> int:
    """A bound on every partial result on the way to an extent."""
    return sum(abs(c) * math.prod(max(_magnitude(Size.of(f)), 1) for f in m) for m, c in terms_of(extent))


def is_wide(index: Index) -> bool:
    terms = (_reach(c) * max(_magnitude(*digit.bounds), 1) for digit, c in index.terms.items())
    return _reach(index.offset) + sum(terms) >= 2**31


class Indices:
    def __init__(self, writer: Writer, value_of: Callable[[Expr], str]) -> None:
        self.names: dict[Var | Dim, str] = {}
        self.warps: dict[Var, Index] = {}  # For a thread's number, that of its warp.
        self._writer = writer
        self._value_of = value_of

    def type(self, *indices: Index) -> str:
        if not any(map(is_wide, indices)):
            return "int"
        if self._writer.dialect.saturated:
            raise ScheduleError(
                "a kernel has an index that can pass 2**31, and this target's indices have 32 bits: "
                "use smaller shapes, or lower bounds on run-time sizes"
            )
        return self._writer.type(DType.INT64)

    def index(self, index: Index) -> str:
        """The text binds as tightly as a sum does."""
        widen = f"({self.type(index)})" if is_wide(index) else ""
        terms = [(self._digit(digit), m, c) for digit, scale in index.terms.items() for m, c in terms_of(scale)]
        terms += [("", m, c) for m, c in terms_of(index.offset) if c]
        text = ""
        for digit, monomial, c in terms:
            factors = [*filter(None, [digit]), *map(self._factor, monomial)]
            factors += [str(abs(c))] if abs(c) != 1 or not factors else []
            text += f" {'-' if c < 0 else '+'} {widen}{' * '.join(factors)}"
        return text.removeprefix(" +").strip() or "0"

    def guard(self, guard: Guard) -> str:
        return " && ".join(f"{self.index(condition)} >= 0" for condition in guard.conditions) or "true"

    def _factor(self, factor: Dim | Quotient) -> str:
        if isinstance(factor, Dim):
            return self.names[factor]
        return self._part(Index.of(factor.dividend), factor.divisor, None)

    def _digit(self, digit: Digit) -> str:
        match digit:
            case Part(form, int(divisor), modulus) if form.var in self.warps and divisor % WARP == 0:
                return self._part(self.warps[form.var], divisor // WARP, modulus)
            case Part(form, divisor, modulus):
                text = self._part(form, divisor, modulus)
                return f"(int){text}" if is_wide(form) and not is_wide(Index({digit: 1}, 0)) else text
            case Gathered(source, extent):
                writer, last = self._writer, self.index(Index.of(extent - 1))
                if writer.dialect.saturated:
                    value = writer.named("int", writer.dialect.saturated.format(self._value_of(source)))
                else:
                    value = writer.named(writer.type(DType.INT64), self._value_of(source))
                clamped = writer.choice(
                    f"{value} <= 0 || {last} < 0", "0", writer.choice(f"{value} < {last}", value, last)
                )
                return writer.named(self.type(Index.of(extent)), clamped)
        assert isinstance(digit, Var)
        return self.names[digit]

    def _part(self, form: Index, divisor: Extent, modulus: Extent | None) -> str:
        text = self.index(form) if form.var else f"({self.index(form)})"
        signed = self.type(form, Index.of(divisor), Index.of(modulus or 1))
        natural = "uint" if signed == "int" else "uint64"
        cast, choice = self._writer.cast, self._writer.choice
        for by, operator in ((divisor, "/"), (modulus, "%")):
            if by is None or (by == 1 and operator == "/"):
                continue
            if isinstance(by, int) and by.bit_count() == 1:
                text = cast(signed, text) if signed != "int" else text
                text = f"({text} >> {by.bit_length() - 1})" if operator == "/" else f"({text} & {by - 1})"
                continue
            # A loop that does not run may leave a size of zero to divide by.
            number = f"({self.index(Index.of(by))})" if isinstance(by, Size) else str(by)
            number = number if least(by) > 0 else choice(f"{number} > 0", number, "1")
            result = cast(signed, f"({cast(natural, text)} {operator} {cast(natural, number)})")
            if least(form.bounds[0]) < 0:
                # For a negative x, floor(x / d) is ~(~x / d).
                mirrored = cast(
                    signed, f"({cast(natural, '~' + cast(signed, text))} {operator} {cast(natural, number)})"
                )
                result = choice(f"{text} >= 0", result, f"~{mirrored}{f' + {number}' * (operator == '%')}")
            text = result
        return text
