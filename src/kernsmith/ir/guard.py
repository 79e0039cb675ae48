"""Guards: conjunctions of index ranges, decided by the arithmetic of indices."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from kernsmith.ir.index import Index, Structural, Substitution, Var
from kernsmith.ir.size import Extent, at_most, greatest, least


@dataclass(frozen=True, eq=False)
class Guard(Structural):
    """Holds where every one of its conditions is at least zero. Build one with `Guard.of` or `Guard.inside`."""

    conditions: tuple[Index, ...]

    @staticmethod
    def of(conditions: Iterable[Index]) -> Guard:
        """The guard `condition >= 0 for each`, less the conditions that always hold or that another implies."""
        kept: list[Index] = []
        for condition in conditions:
            low, high = condition.bounds
            if least(low) >= 0:
                continue
            if greatest(high) < 0:
                return NEVER
            condition = _reduced(condition)
            if not any(_implies(other, condition) for other in kept):
                kept = [*(other for other in kept if not _implies(condition, other)), condition]
        return Guard(tuple(kept)) if kept else ALWAYS

    @staticmethod
    def inside(indices: Sequence[Index], shape: Sequence[Extent]) -> Guard:
        """Holds where the indices lie in the shape."""
        outside = [(index, extent) for index, extent in zip(indices, shape, strict=True) if not index.within(extent)]
        return Guard.of(condition for index, extent in outside for condition in (index, extent - 1 - index))

    @staticmethod
    def common(guards: Sequence[Guard]) -> Guard:
        """A guard that holds wherever any of the guards does."""
        first, *others = guards
        return Guard(tuple(c for c in first.conditions if all(Guard((c,)).given(other).always for other in others)))

    @cached_property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*(condition.variables for condition in self.conditions))

    @property
    def always(self) -> bool:
        return not self.conditions

    @property
    def never(self) -> bool:
        return self is NEVER or (len(self.conditions) == 1 and self.conditions[0].constant == -1)

    def __and__(self, other: Guard) -> Guard:
        if self.always or other.always:
            return other if self.always else self
        return Guard.of((*self.conditions, *other.conditions))

    def given(self, known: Guard) -> Guard:
        """What remains to be tested where `known` holds."""
        if self.always or known.always:
            return self
        if any(_implies(fact, -1 - condition) for fact in known.conditions for condition in self.conditions):
            return NEVER
        return Guard(tuple(c for c in self.conditions if not any(_implies(fact, c) for fact in known.conditions)))

    def separated(self, inner: frozenset[Var] | set[Var]) -> tuple[Guard, Guard]:
        """The conditions free of the `inner` variables, and the others."""
        fixed = tuple(condition for condition in self.conditions if condition.variables.isdisjoint(inner))
        return Guard(fixed), Guard(tuple(condition for condition in self.conditions if condition not in fixed))

    def somewhere(self, inner: frozenset[Var] | set[Var]) -> Guard:
        """A guard free of the `inner` variables that holds if this one does for some of their values."""
        return Guard.of(fixed + rest.bounds[1] for fixed, rest in (c.separated(inner) for c in self.conditions))

    def everywhere(self, inner: frozenset[Var] | set[Var]) -> Guard:
        """A guard free of the `inner` variables that holds only if this one does for all of their values."""
        return Guard.of(fixed + rest.bounds[0] for fixed, rest in (c.separated(inner) for c in self.conditions))

    def substituted(self, values: Substitution) -> Guard:
        if self.always or self.variables.isdisjoint(values):
            return self
        return Guard.of(condition.substituted(values) for condition in self.conditions)


ALWAYS = Guard(())
NEVER = Guard((Index({}, -1),))


def _implies(fact: Index, condition: Index) -> bool:
    if fact.terms == condition.terms:
        return at_most(fact.offset, condition.offset)
    for digit, coefficient in fact.terms.items():
        other = condition.terms.get(digit)
        if other is not None:
            # Conditions are kept in lowest terms, so the fact may need scaling to cancel a digit.
            scale = other // coefficient if isinstance(other, int) and isinstance(coefficient, int) else 1
            return least((condition - fact * max(scale, 1)).bounds[0]) >= 0
    return not (fact.terms and condition.terms) and least((condition - fact).bounds[0]) >= 0


def _reduced(condition: Index) -> Index:
    """An equivalent condition in lowest terms, without the digits that are too fine to change its sign."""
    terms = {digit: c for digit, c in condition.terms.items() if isinstance(c, int)}
    if len(terms) < len(condition.terms) or not isinstance(condition.offset, int):
        return condition
    unit = 0
    for coefficient in sorted(map(abs, terms.values()), reverse=True):
        if (unit := math.gcd(unit, coefficient)) == 1:
            break
        low, high = Index({digit: c for digit, c in terms.items() if c % unit}, condition.offset).bounds
        if least(low) // unit == greatest(high) // unit:
            return Index({digit: c // unit for digit, c in terms.items() if c % unit == 0}, least(low) // unit)
    return condition
