"""Finding a point at which an unguarded read leaves its tensor.

Every read carries its own bounds test, so this search protects the user from a mistake, not the memory from a read.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import Error
from kernsmith.ir.expr import (
    Apply,
    Const,
    Expr,
    Holds,
    IndexValue,
    Op,
    Tensor,
    apply,
    index_value,
    reads,
    substituted,
    walk,
)
from kernsmith.ir.guard import ALWAYS, Guard
from kernsmith.ir.index import Index, Substitution, Var
from kernsmith.ir.reference.points import Points
from kernsmith.ir.size import Dim, Extent, dims_of, value_of

_MOST_POINTS = 1 << 20
_MOST_SIZE_CHOICES = 64


@dataclass(frozen=True, eq=False)
class Claim:
    """That `position` lies within an axis of the tensor wherever all the `conditions` hold."""

    tensor: Tensor
    axis: int
    position: Expr
    conditions: tuple[Expr, ...] = ()

    def substituted(self, values: Substitution) -> Claim:
        position, *conditions = (substituted(part, values) for part in (self.position, *self.conditions))
        return Claim(self.tensor, self.axis, position, tuple(conditions))


def assuming(claims: Sequence[Claim], condition: Expr, truth: bool) -> list[Claim]:
    """The claims still open in the branch where `condition` has this truth."""
    if not claims:
        return []
    condition = condition if truth else apply(Op.NOT, condition)
    if isinstance(condition, Const):
        return list(claims) if condition.value else []
    facts = tuple(_conjuncts(condition))
    narrowed = [replace(claim, conditions=claim.conditions + facts) for claim in claims]
    return [claim for claim in narrowed if not _proved(claim)]


def _conjuncts(condition: Expr) -> Iterator[Expr]:
    match condition:
        case Holds(guard):
            yield from (Holds(Guard((part,))) for part in guard.conditions)
        case Apply(Op.AND, parts):
            for part in parts:
                yield from _conjuncts(part)
        case Apply(Op.NOT, (Apply(Op.OR, parts),)):
            for part in parts:
                yield from _conjuncts(apply(Op.NOT, part))
        case Apply(Op.NOT, (Apply(Op.NOT, (inner,)),)):
            yield from _conjuncts(inner)
        case _:
            yield condition


def _proved(claim: Claim) -> bool:
    if not isinstance(claim.position, IndexValue):
        return False
    known = ALWAYS
    for condition in claim.conditions:
        if isinstance(condition, Holds):
            known &= condition.guard
    return Guard.inside([claim.position.index], [claim.tensor.shape[claim.axis]]).given(known).always


def check(claims: Sequence[Claim], stage: str) -> None:
    """Raise if some claim fails."""
    for claim in claims:
        conditions, variables = _relevant(claim)
        extent = claim.tensor.shape[claim.axis]
        dims = dims_in([claim.position, *conditions], [extent, *(var.extent for var in variables)])
        for sizes in size_choices(dims):
            grid = grid_of([value_of(var.extent, sizes) for var in variables])
            points = Points(dict(zip(variables, grid, strict=True)), sizes)
            position = points.value(claim.position)
            outside = (position < 0) | (position >= value_of(extent, sizes))
            for condition in conditions:
                outside = outside & _can_be(True, condition, points)
            outside, position, *grid = np.broadcast_arrays(outside, position, *grid)
            if outside.any():
                first = np.unravel_index(outside.argmax(), outside.shape)
                place = [f"{var.name} = {values[first]}" for var, values in zip(variables, grid, strict=True)]
                place += [f"{dim} = {size}" for dim, size in sizes.items()]
                shown = claim.position.index if isinstance(claim.position, IndexValue) else claim.position
                raise Error(
                    f"{stage!r} leaves the bounds of {claim.tensor.name!r}: on axis {claim.axis}, of size {extent}, "
                    f"the index {shown} is {position[first]}{' at ' if place else ''}{', '.join(place)}. "
                    "Guard it with ks.where(condition, ..., fill), or correct the shape"
                )


def claim_inside(tensor: Tensor, axis: int, position: Index | Expr) -> list[Claim]:
    """The claim that a position needs: none if it is proved in bounds or comes from data."""
    if isinstance(position, Index):
        if position.within(tensor.shape[axis]):
            return []
        position = index_value(position)
    return [] if reads(position) else [Claim(tensor, axis, position)]


def _relevant(claim: Claim) -> tuple[list[Expr], list[Var]]:
    """The conditions tied to the position through shared variables, and all those variables."""
    variables = claim.position.variables
    while True:
        tied = [c for c in claim.conditions if not c.variables or not c.variables.isdisjoint(variables)]
        wider = variables.union(*(condition.variables for condition in tied))
        if wider == variables:
            return tied, sorted(variables, key=lambda var: var.name)
        variables = wider


def dims_in(values: Sequence[Expr], extents: Sequence[Extent]) -> tuple[Dim, ...]:
    used = [index for node in walk(*values) for index in node.indices_used]
    return dims_of(*extents, *(extent for index in used for extent in index.extents()))


def size_choices(dims: Sequence[Dim]) -> Iterator[dict[Dim, int]]:
    """Values near the ends of each range."""
    # Zero is left out: taking the first or last token is no mistake merely because a sequence may be empty.
    options = [
        sorted({min(max(size, dim.min, 1), dim.max) for size in (dim.min, dim.min + 2, dim.max - 1, dim.max)})
        for dim in dims
    ]
    for sizes in itertools.islice(itertools.product(*options), _MOST_SIZE_CHOICES):
        yield dict(zip(dims, sizes, strict=True))


def grid_of(extents: Sequence[int]) -> Sequence[NDArray[np.int64]]:
    """Every point, or where they are too many, those near the ends of the longest axes."""
    counts = [max(extent, 0) for extent in extents]
    while math.prod(counts) > _MOST_POINTS and max(counts) > 2:
        counts[counts.index(max(counts))] = max(2, max(counts) // 2)
    return np.ix_(*(np.r_[: n // 2, extent - n + n // 2 : extent] for n, extent in zip(counts, extents, strict=True)))


def _can_be(truth: bool, condition: Expr, points: Points) -> Any:
    """Where the condition can have this truth, whatever the data."""
    match condition:
        case Apply(Op.NOT, (inner,), DType.BOOL):
            return _can_be(not truth, inner, points)
        case Apply(Op.AND | Op.OR as op, (left, right), DType.BOOL):
            first, second = _can_be(truth, left, points), _can_be(truth, right, points)
            return first & second if truth == (op is Op.AND) else first | second
    return np.True_ if reads(condition) else points.value(condition) == truth
