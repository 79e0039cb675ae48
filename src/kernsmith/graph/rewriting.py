"""Editing graphs: the expressions of any node, who reads what, moved tensors, and dead code."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from kernsmith.graph.access import parts
from kernsmith.ir.expr import (
    Expr,
    Holds,
    IndexValue,
    Op,
    Read,
    Rewriter,
    Tensor,
    apply,
    gathers,
    reads,
    replacing_reads,
    substituted,
    walk,
)
from kernsmith.ir.graph import Graph
from kernsmith.ir.index import Index, Substitution, Var
from kernsmith.ir.size import Dim, dims_of
from kernsmith.ir.stage import Node, Recurrence, Scatter, Stage

AnyNode = TypeVar("AnyNode", bound=Node)


def scopes(node: Node) -> list[tuple[Stage | Scatter, tuple[Var, ...]]]:
    """The node, or else the stages of a recurrence, each with all the axes that it runs over."""
    match node:
        case Stage():
            return [(node, node.axes + node.reduce_axes)]
        case Scatter():
            return [(node, node.axes)]
        case Recurrence():
            return [(s, (*node.axes, node.step, *s.axes, *s.reduce_axes)) for s in node.starts + node.steps]


def expressions(node: Node) -> list[Expr]:
    """Everything that a node evaluates, a scatter's indices and guard included."""
    match node:
        case Stage():
            return list(node.values)
        case Scatter():
            return [node.value, Holds(node.guard), *map(IndexValue, node.indices)]
        case Recurrence():
            return [value for stage in node.starts + node.steps for value in stage.values]


def reads_of(node: Node, tensor: Tensor) -> list[Read]:
    return [access for access in reads(*expressions(node)) if access.tensor is tensor]


def sizes_of(node: Node) -> tuple[Dim, ...]:
    """The run-time sizes that enter a node, in order of appearance."""
    extents = [extent for tensor in (*node.outputs, *node.operands) for extent in tensor.shape]
    extents += [axis.extent for _, axes in scopes(node) for axis in axes]
    for used in (index for part in walk(*expressions(node)) for index in part.indices_used):
        extents += [extent for part in parts(used) for extent in (part.divisor, part.modulus or 0)]
        for index in (used, *(part.form for part in parts(used))):
            extents += [index.offset, *index.terms.values(), *(digit.extent for digit in gathers(index))]
    return dims_of(*(extent for extent in extents if not isinstance(extent, int)))


def rewritten(node: AnyNode, rewriter: Rewriter) -> AnyNode:
    """The node with all its expressions rewritten. A scatter keeps its base."""
    if isinstance(node, Stage):
        return replace(node, values=tuple(map(rewriter, node.values)))
    if isinstance(node, Scatter):
        indices = tuple(map(rewriter.index, node.indices))
        return replace(node, indices=indices, value=rewriter(node.value), guard=rewriter.guard(node.guard))
    assert isinstance(node, Recurrence)
    starts, steps = (tuple(rewritten(stage, rewriter) for stage in part) for part in (node.starts, node.steps))
    return replace(node, starts=starts, steps=steps)


def inlining(producer: Stage) -> Rewriter:
    """Puts a map's value in place of the reads of its output."""
    return replacing_reads(lambda access: producer.value_at(access) if access.tensor in producer.outputs else access)


def rebound(stage: Stage, axes: Sequence[Var], reduce_axes: Sequence[Var], values: Substitution) -> Stage:
    """The stage over other axes, with `values` in place of the old ones."""
    bodies = tuple(substituted(value, values) for value in stage.values)
    return Stage(stage.outputs, tuple(axes), bodies, tuple(reduce_axes), stage.reducer)


def product_of(values: Iterable[Expr]) -> Expr:
    return functools.reduce(functools.partial(apply, Op.MUL), values)


def defining(output: Tensor, element: Callable[[tuple[Index, ...]], Expr]) -> Stage:
    """The map whose value at given indices is `element(indices)`."""
    axes = tuple(Var(f"i{position}", extent) for position, extent in enumerate(output.shape))
    return Stage((output,), axes, (element(tuple(axis.index for axis in axes)),))


def copying(source: Tensor, output: Tensor) -> Stage:
    return defining(output, lambda indices: Read(source, indices))


@dataclass(frozen=True)
class Move:
    """A tensor's elements in another shape or order: the new tensor, and where given old indices now lie."""

    tensor: Tensor
    indices: Callable[[tuple[Index, ...]], Iterable[Index]]


def following(moves: Mapping[Tensor, Move]) -> Rewriter:
    """Redirects reads to the moved tensors. A move must be entered before the first read of its tensor is seen."""

    def moved(access: Read) -> Expr:
        if (move := moves.get(access.tensor)) is None:
            return access
        return Read(move.tensor, tuple(move.indices(access.indices)), access.guard, access.fill)

    return replacing_reads(moved)


def producers(nodes: Iterable[Node]) -> dict[Tensor, Node]:
    return {tensor: node for node in nodes for tensor in node.outputs}


def consumers(nodes: Iterable[Node]) -> defaultdict[Tensor, list[Node]]:
    found: defaultdict[Tensor, list[Node]] = defaultdict(list)
    for node in nodes:
        for tensor in node.operands:
            found[tensor].append(node)
    return found


def spliced(graph: Graph, replacements: Mapping[Node, Sequence[Node]]) -> Graph:
    """The graph with several nodes in place of each of some."""
    return replace(graph, nodes=tuple(new for old in graph.nodes for new in replacements.get(old, [old])))


def without_dead_code(graph: Graph) -> Graph:
    """The graph less the nodes and constants on which no output depends."""
    needed = set(graph.outputs)
    kept: list[Node] = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            kept.append(node)
            needed.update(node.operands)
    constants = {tensor: array for tensor, array in graph.constants.items() if tensor in needed}
    return Graph(graph.inputs, graph.outputs, tuple(reversed(kept)), constants)
