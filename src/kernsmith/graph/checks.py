"""Stages that count the gathered indices that are out of range, so that a call can fail instead of clamping."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from kernsmith.graph.access import is_map, points
from kernsmith.graph.rewriting import expressions, producers, scopes, without_dead_code
from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import Error
from kernsmith.ir.expr import (
    Apply,
    Const,
    Expr,
    Gathered,
    Op,
    Read,
    Tensor,
    apply,
    cast,
    gathers,
    holds,
    index_value,
    reads,
    select,
    walk,
)
from kernsmith.ir.graph import Graph
from kernsmith.ir.index import Index
from kernsmith.ir.stage import Node, Reducer, Scatter, Stage
from kernsmith.runtime.plan import Check

_FALSE: Expr = Const(False, DType.BOOL)


def with_checks(graph: Graph, keeps_outputs: bool) -> tuple[Graph, list[Check]]:
    """The graph with a further output for each range check."""
    nodes: list[Node] = []
    checks: list[Check] = []
    for node in graph.nodes:
        for stage, check in _range_checks(node):
            nodes.append(stage)
            checks.append(check)
        nodes.append(node)
    outputs = graph.outputs * keeps_outputs + tuple(check.flag for check in checks)
    return without_dead_code(replace(graph, nodes=tuple(nodes), outputs=outputs)), checks


def without_settled_checks(graph: Graph, checks: Sequence[Check]) -> tuple[Graph, list[Check]]:
    """Drop the checks that folding decided or found to repeat another. One that must fail does so now."""
    makers = producers(graph.nodes)
    kept: list[Check] = []
    for check in checks:
        match maker.values[0] if is_map(maker := makers[check.flag]) else None:
            case Const(count):
                if count:
                    raise Error(check.message)
            case Read(tensor) if any(tensor is other.flag for other in kept):
                pass
            case _:
                kept.append(check)
    outputs = (*graph.outputs[: len(graph.outputs) - len(checks)], *(check.flag for check in kept))
    return without_dead_code(replace(graph, outputs=outputs)), kept


def _range_checks(node: Node) -> Iterator[tuple[Stage, Check]]:
    """For each checked index of a node, a stage whose result is not zero if the index is ever out of range."""
    for part, axes in scopes(node):
        values = expressions(part)
        digits = (digit for e in walk(*values) for index in e.indices_used for digit in gathers(index))
        for digit in dict.fromkeys(digit for digit in digits if digit.checked):
            fault = _any(*map(_fault_finder(digit), values))
            if isinstance(part, Scatter):
                fault = apply(Op.AND, holds(part.guard), fault)
            # An index that a recurrence computes as it goes exists nowhere else, and is only clamped.
            if points(axes) != 0 and all(access.tensor in node.operands for access in reads(fault)):
                flag = Tensor("index_check", (), DType.INT32)
                over = tuple(axis for axis in axes if axis in fault.variables)
                stage = Stage((flag,), (), (cast(fault, DType.INT32),), over, Reducer.of(Op.ADD, DType.INT32))
                yield stage, Check(flag, _message(digit, node))


def _message(digit: Gathered, node: Node) -> str:
    sources = " and ".join(dict.fromkeys(repr(access.tensor.name) for access in reads(digit.value)))
    origin = f" from {sources}" if sources else ""
    return (
        f"an index{origin} is out of range for the {digit.extent} positions that {node.outputs[0].name!r} can use: "
        "correct the indices"
    )


def _any(*conditions: Expr) -> Expr:
    return functools.reduce(functools.partial(apply, Op.OR), dict.fromkeys(conditions), _FALSE)


def _fault_finder(digit: Gathered) -> Callable[[Expr], Expr]:
    """Gives the condition under which an expression's value depends on the digit while that is out of range."""
    below = apply(Op.LT, digit.value, Const(0, DType.INT64))
    outside = _any(below, apply(Op.LE, index_value(Index.of(digit.extent)), digit.value))

    @functools.cache
    def fault(node: Expr) -> Expr:
        found = _any(*map(fault, node.children))
        if any(digit in gathers(index) for index in node.indices_used):
            found = _any(found, outside)
        match node:
            case Apply(Op.SELECT, (condition, then, otherwise)) if found != _FALSE:
                return _any(fault(condition), select(condition, fault(then), fault(otherwise)))
            case Read(_, _, guard):
                return apply(Op.AND, holds(guard), found)
        return found

    return fault
