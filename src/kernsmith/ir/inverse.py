"""Inverting one-to-one maps from variables to indices."""

from __future__ import annotations

from collections.abc import Sequence

from kernsmith.ir.guard import Guard
from kernsmith.ir.index import ZERO, Digit, Index, Part, Var
from kernsmith.ir.size import Extent, divide, greatest, least


def inverted(
    indices: Sequence[Index], variables: Sequence[Var], values: Sequence[Index]
) -> tuple[dict[Var, Index], Guard] | None:
    """Solve `indices == values` for the variables: the solution, and the guard under which it is one.

    None unless the indices are proved to determine the variables.
    """
    if any(value != var.index for var, value in _solved(indices, variables, indices).items()):
        return None
    solution = _solved(indices, variables, values)
    errors = [index.substituted(solution) - value for index, value in zip(indices, values, strict=True)]
    in_range = Guard.inside([solution[var] for var in variables], [var.extent for var in variables])
    return solution, in_range & Guard.of(side for error in errors for side in (error, -error))


def _solved(indices: Sequence[Index], variables: Sequence[Var], values: Sequence[Index]) -> dict[Var, Index]:
    """Read each index as a mixed-radix number, then each form whose parts were found, until variables are left."""
    solution = dict.fromkeys(variables, ZERO)
    unknown = frozenset(variables)
    equations = list(zip(indices, values, strict=True))
    parts: dict[Part, Index] = {}
    while equations or parts:
        if not equations:
            # Outer forms first: their digits may be further parts of the inner ones.
            form = max((part.form for part in parts), key=_depth)
            found = [part for part in parts if part.form == form]
            equations.append((form, sum((parts.pop(part) * part.divisor for part in found), ZERO)))
        for digit, value in _digits(*equations.pop(), unknown):
            if isinstance(digit, Var):
                solution[digit] = value
            elif isinstance(digit, Part):
                parts[digit] = value
    return solution


def _depth(form: Index) -> int:
    return max((1 + _depth(digit.form) for digit in form.terms if isinstance(digit, Part)), default=0)


def _digits(index: Index, value: Index, unknown: frozenset[Var]) -> list[tuple[Digit, Index]]:
    known, varying = index.separated(unknown)
    rest = value - known - varying.bounds[0]
    found = []
    above: Extent = 0
    for digit, coefficient in sorted(varying.terms.items(), key=lambda t: -max(greatest(t[1]), -least(t[1]))):
        falling = least(coefficient) < 0
        step = -coefficient if falling else coefficient
        # With nested steps the digit is cut straight from the whole, in the form that `//` and `%` give.
        if above != 0 and divide(above, step)[1] != 0:
            rest, above = rest % above, 0
        count = rest // step if above == 0 else rest // step % (above // step)
        found.append((digit, digit.bounds[1] - count if falling else count + digit.bounds[0]))
        above = step
    return found
