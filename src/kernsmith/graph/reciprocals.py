"""Turning divisions into multiplications, where the reciprocal is cheap and safe."""

from __future__ import annotations

import functools
from dataclasses import replace

from kernsmith.graph.access import is_map, is_repeated
from kernsmith.graph.algebra import multiplied
from kernsmith.graph.rewriting import expressions, producers, rewritten, without_dead_code
from kernsmith.ir.expr import COMPARISONS, Apply, Const, Expr, Op, Read, Rewriter, Tensor, apply, walk
from kernsmith.ir.graph import Graph
from kernsmith.ir.stage import Node, Stage

_STEPS = COMPARISONS | {Op.FLOOR, Op.CEIL, Op.TRUNC, Op.ROUND, Op.REM, Op.MOD, Op.FLOORDIV, Op.BITCAST}


def with_reciprocals(graph: Graph) -> Graph:
    """Multiply by the reciprocal of a constant, or of a square root that a whole row shares.

    A square root is never so small or large that its reciprocal leaves the normal numbers.
    """
    makers = producers(graph.nodes)
    exact = _ahead_of_steps(graph)
    inverses: dict[Tensor, Tensor] = {}
    nodes: list[Node] = []

    def inverse_of(root: Stage) -> Tensor:
        (old,) = root.outputs
        if old not in inverses:
            inverses[old] = Tensor(old.name, old.shape, old.dtype)
            value = apply(Op.DIV, Const(1, old.dtype), root.values[0])
            nodes.append(Stage((inverses[old],), root.axes, (value,)))
        return inverses[old]

    def rule(node: Expr, reader: Node) -> Expr:
        match node:
            case Apply(Op.DIV, (x, Read(tensor) as divisor), dtype) if divisor.guard.always and not dtype.is_half:
                root = makers.get(tensor)
                if is_map(root) and getattr(root.values[0], "op", None) is Op.SQRT:
                    if isinstance(reader, Stage) and is_repeated(divisor, reader):
                        return apply(Op.MUL, x, replace(divisor, tensor=inverse_of(root)))
        return multiplied(node)

    for node in graph.nodes:
        changed = node if node in exact else rewritten(node, Rewriter(functools.partial(rule, reader=node)))
        nodes.append(changed)
    return without_dead_code(replace(graph, nodes=tuple(nodes)))


def _ahead_of_steps(graph: Graph) -> set[Node]:
    """The nodes whose last bit matters, since only maps lie between them and a rounding: `floor(49 / 49)` is 1."""
    found: set[Node] = set()
    tensors: set[Tensor] = set()
    for node in reversed(graph.nodes):
        if _has_step(node) or (is_map(node) and not tensors.isdisjoint(node.outputs)):
            found.add(node)
            tensors.update(node.operands)
    return found


def _has_step(node: Node) -> bool:
    return any(
        isinstance(part, Apply)
        and part.args[0].dtype.is_float
        and (part.op in _STEPS or (part.op is Op.CAST and not part.dtype.is_float))
        for part in walk(*expressions(node))
    )
