"""Deciding when the order of a prim_func's loops can be forgotten.

Each store becomes a tensor of its own, computed whole before the next. That keeps the meaning only if no value
passes from one iteration of a shared loop to another, and a block's own axes can stand for its loops only if the
loops reach each point of the axes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kernsmith.ir.errors import Error
from kernsmith.ir.expr import Expr, IndexValue, gathers, reads
from kernsmith.ir.index import Digit, Index, Var
from kernsmith.ir.reference.points import Points
from kernsmith.ir.size import Dim, Extent, at_most, greatest, least, product, value_of
from kernsmith.lang.bounds import dims_in, size_choices

MOST_TRACED_ITERATIONS = 1 << 25


@dataclass(frozen=True)
class Access:
    """A read or a store by statement number `statement`, at indices in terms of the loops around it.

    A store is `final` along the loops in which it gives each element its first value and no other.
    """

    statement: int
    loops: tuple[Var, ...]
    indices: tuple[Index, ...]
    is_store: bool = False
    final: frozenset[Var] = frozenset()


def check_order(name: str, earlier: Access, later: Access) -> None:
    """Raise unless running all of `earlier` before any of `later` changes nothing."""
    shared = {loop for loop in earlier.loops if loop in later.loops and loop.extent != 1}
    if earlier.statement == later.statement or not (earlier.is_store or later.is_store) or not shared:
        return
    if (shared <= earlier.final and not later.is_store) or _in_own_tiles(earlier, later, shared):
        return
    for one, other in zip(earlier.indices, later.indices, strict=True):
        if at_most(one.bounds[1] + 1, other.bounds[0]) or at_most(other.bounds[1] + 1, one.bounds[0]):
            return
    loops = ", ".join(loop.name for loop in earlier.loops if loop in shared)
    raise Error(
        f"`{name}` may carry values between iterations of {loops}, which only a reduction can: "
        "allocate a temporary buffer inside its loops, or write a recurrence with ks.scan"
    )


def _in_own_tiles(first: Access, second: Access, shared: set[Var]) -> bool:
    """Whether both stay, in each iteration of the shared loops, within elements that no other iteration touches."""
    told: dict[Digit, Extent] = {}
    for one, other in zip(first.indices, second.indices, strict=True):
        (inner, outer), (other_inner, other_outer) = one.separated(shared), other.separated(shared)
        if outer != other_outer or not outer.variables <= shared or any(gathers(outer)):
            continue
        low = min(inner.bounds[0], other_inner.bounds[0], key=least)
        reach = max(inner.bounds[1], other_inner.bounds[1], key=greatest) - low
        digits = {}
        for digit, stride in sorted(outer.terms.items(), key=lambda term: greatest(term[1])):
            if not at_most(reach + 1, stride):
                break
            digits[digit] = digit.bounds[1] - digit.bounds[0] + 1
            reach = reach + stride * (digits[digit] - 1)
        else:
            told |= digits
    return shared <= {var for digit in told for var in digit.variables} and at_most(
        product(loop.extent for loop in shared), product(told.values())
    )


def uneven_loops(loops: Sequence[Var], bindings: Mapping[Var, Index], conditions: Sequence[Expr]) -> set[Var] | None:
    """The loops through which the bound axes miss a point of their domain or reach one twice.

    None if an axis leaves its domain, or if that cannot be told.
    """
    if reads(*conditions, *map(IndexValue, bindings.values())) or not all(c.variables for c in conditions):
        return None
    if any(not index.variables and (axis.extent != 1 or index.constant != 0) for axis, index in bindings.items()):
        return None
    groups = [frozenset([loop]) for loop in loops if loop.extent != 1]
    for tied in [index.variables for index in bindings.values()] + [condition.variables for condition in conditions]:
        joined = frozenset().union(*(group for group in groups if group & tied))
        groups = [group for group in groups if not group & tied] + [joined] * bool(joined)
    uneven: set[Var] = set()
    for group in groups:
        bound = {axis: index for axis, index in bindings.items() if index.variables & group}
        tests = [condition for condition in conditions if condition.variables & group]
        if not tests and list(bound) == list(group):
            continue
        dims = dims_in([*map(IndexValue, bound.values()), *tests], [var.extent for var in (*group, *bound)])
        for sizes in size_choices(dims):
            if (once := _reaches_once(list(group), bound, tests, sizes)) is None:
                return None
            if not once:
                uneven |= group
    return uneven


def _reaches_once(
    loops: Sequence[Var], bindings: Mapping[Var, Index], conditions: Sequence[Expr], sizes: Mapping[Dim, int]
) -> bool | None:
    counts, shape = ([max(value_of(var.extent, sizes), 0) for var in axes] for axes in (loops, bindings))
    if max(math.prod(counts), math.prod(shape)) > MOST_TRACED_ITERATIONS:
        return None
    points = Points(dict(zip(loops, np.ix_(*map(np.arange, counts)), strict=True)), sizes)
    taken, place = np.ones(counts, bool), np.zeros((), np.int64)
    for condition in conditions:
        taken &= points.value(condition)
    for index, extent in zip(bindings.values(), shape, strict=True):
        values = points.index(index)
        if (taken & ((values < 0) | (values >= extent))).any():
            return None
        place = place * extent + values
    return bool((np.bincount(np.broadcast_to(place, counts)[taken], minlength=math.prod(shape)) == 1).all())
