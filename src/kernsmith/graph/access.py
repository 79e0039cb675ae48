"""What the structure of a stage says: how it reads its operands, and which kind of work it is."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeGuard

from kernsmith.ir.expr import Expr, Op, Read, factors, gathers, reads
from kernsmith.ir.index import Index, Part, Var, flattened
from kernsmith.ir.size import Extent, greatest, product, typical
from kernsmith.ir.stage import Node, Stage

# Inlining stops at this many operations and digits, which bounds every later pass's time and recursion.
LARGEST_EXPRESSION = 160


def long_axes(axes: Iterable[Var]) -> list[Var]:
    return [axis for axis in axes if axis.extent != 1]


def points(axes: Iterable[Var]) -> Extent:
    return product(axis.extent for axis in axes)


def parts(index: Index) -> list[Part]:
    """The quotients and remainders in an index, nested ones included."""
    return [found for digit in index.terms if isinstance(digit, Part) for found in (digit, *parts(digit.form))]


def is_small(value: Expr, limit: int = LARGEST_EXPRESSION) -> bool:
    """Whether the expression, written out with its shared nodes repeated, stays within the limit."""
    pending = [value]
    while pending and limit >= 0:
        node = pending.pop()
        limit -= 1 + sum(len(parts(index)) for index in node.indices_used)
        pending += node.children
    return limit >= 0


def is_gather(access: Read) -> bool:
    return any(any(gathers(index)) for index in access.indices_used)


def is_one_to_one(access: Read, stage: Stage) -> bool:
    """Whether the stage's points and the tensor's elements correspond."""
    axes = stage.axes + stage.reduce_axes
    if not access.guard.always or is_gather(access) or access.tensor.size != points(axes):
        return False
    address = flattened(access.indices, access.tensor.shape)
    remaining = dict(address.terms)
    stride: Extent = 1
    while remaining:
        digit = next((digit for digit, step in remaining.items() if step in (stride, -stride)), None)
        if digit is None:
            return False
        del remaining[digit]
        stride = stride * (digit.bounds[1] - digit.bounds[0] + 1)
    return address.variables.issuperset(long_axes(axes))


def is_repeated(access: Read, stage: Stage) -> bool:
    """Whether the stage reads an element many times over, as a broadcast or a sliding window does."""
    axes = stage.axes + stage.reduce_axes
    used = frozenset().union(*(index.variables for index in access.indices))
    # A guarded read in a map is a piece of a concatenation, or padding.
    is_piece = stage.reducer is None and not access.guard.always
    return not used.issuperset(long_axes(axes)) or (
        typical(points(axes)) > typical(access.tensor.size) and not is_piece
    )


def is_map(node: Node | None) -> TypeGuard[Stage]:
    return isinstance(node, Stage) and node.reducer is None


def multiplicands(stage: Stage) -> list[Expr]:
    """The factors of a sum of products that read memory and vary along the sum."""
    if stage.reducer is None or stage.reducer.op is not Op.ADD:
        return []
    return [f for f in factors(stage.values[0]) if reads(f) and not f.variables.isdisjoint(stage.reduce_axes)]


def is_contraction(node: Node | None) -> TypeGuard[Stage]:
    """Whether the node sums a product whose factors span different axes, so that at least one is reused."""
    return isinstance(node, Stage) and len({factor.variables for factor in multiplicands(node)}) > 1


def is_pool(stage: Stage) -> bool:
    """Whether the stage reduces windows that overlap, skip elements or leave their tensor."""
    return any(
        not index.variables.isdisjoint(stage.axes)
        and not index.variables.isdisjoint(stage.reduce_axes)
        and not is_one_to_one(access, stage)
        for access in reads(*stage.values)
        for index in access.indices
    )


def ordered_like(axes: Sequence[Var], access: Read) -> list[Var]:
    """The axes, with those that the read uses put in its tensor's order. The others keep their places."""
    ranks = {
        axis: (dimension, -max(abs(greatest(step)), 1))
        for dimension, index in enumerate(access.indices)
        for digit, step in index.terms.items()
        for axis in digit.variables
    }
    used = iter(sorted((axis for axis in axes if axis in ranks), key=ranks.__getitem__))
    return [next(used) if axis in ranks else axis for axis in axes]
