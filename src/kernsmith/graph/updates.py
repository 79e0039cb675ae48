"""Recognising a map that replaces a few rows of a tensor, which as a scatter need not touch the others."""

from __future__ import annotations

from kernsmith.graph.access import is_map
from kernsmith.ir.dtype import DType
from kernsmith.ir.expr import Apply, Const, Expr, Holds, IndexValue, Op, Read, apply, gathered, index_value, substituted
from kernsmith.ir.guard import Guard
from kernsmith.ir.index import Index, Var
from kernsmith.ir.size import Extent, least
from kernsmith.ir.stage import Node, Scatter


def as_scatter(node: Node) -> Scatter | None:
    """The scatter that equals `where(condition, new, old[...])`, if the condition picks rows by their position."""
    if not is_map(node):
        return None
    (output,), places = node.outputs, tuple(axis.index for axis in node.axes)
    match node.values[0]:
        case Apply(Op.SELECT, (condition, new, Read(base) as old)):
            if base.shape != output.shape or old != Read(base, places):
                return None
        case _:
            return None
    if isinstance(condition, Holds):
        return Scatter(output, base, node.axes, places, new, guard=condition.guard)
    if (window := _window(condition)) is None or window[0] in window[1].variables:
        return None
    axis, start, length = window
    step = Var(axis.name, length)
    position = apply(Op.ADD, start, index_value(step.index))
    inside = apply(
        Op.AND,
        apply(Op.LE, Const(0, DType.INT64), position),
        apply(Op.LT, position, index_value(Index.of(axis.extent))),
    )
    row = {axis: gathered(position, axis.extent)}
    return Scatter(
        output,
        base,
        tuple(step if other is axis else other for other in node.axes),
        tuple(place.substituted(row) for place in places),
        substituted(new, row),
        guard=Guard.of([gathered(inside, 2) - 1]),
    )


def _window(condition: Expr) -> tuple[Var, Expr, Extent] | None:
    """The axis, start and length in `axis == start`, or in `start <= axis < start + length`."""
    match condition:
        case Apply(Op.EQ, (IndexValue(index), start) | (start, IndexValue(index))) if index.var is not None:
            return index.var, start, 1
        case Apply(Op.AND, (Apply(Op.LE, (start, IndexValue(index))), Apply(Op.LT, (IndexValue(again), stop)))):
            match stop:
                case Apply(Op.ADD, (first, Const(int(count)))) if first == start:
                    length: Extent = count
                case Apply(Op.ADD, (first, IndexValue(size))) if first == start and not size.terms:
                    length = size.offset
                case _:
                    return None
            if index.var is not None and again == index and least(length) >= 0:
                return index.var, start, length
    return None
