"""Choosing the physical order of each stage's axes: channels last, found by structure."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from kernsmith.graph.access import is_contraction, long_axes, multiplicands, ordered_like, parts
from kernsmith.graph.rewriting import Move, expressions, following, rewritten
from kernsmith.ir.expr import Read, Tensor, reads
from kernsmith.ir.graph import Graph
from kernsmith.ir.index import Index, Var
from kernsmith.ir.size import greatest
from kernsmith.ir.stage import Node, Scatter, Stage


def with_layouts(graph: Graph) -> Graph:
    """Permute the tensors between stages. Inputs, outputs, constants and the bases of scatters stay as they are."""
    fixed = {*graph.outputs, *(node.base for node in graph.nodes if isinstance(node, Scatter))}
    accesses: defaultdict[Tensor, list[Read]] = defaultdict(list)
    for node in graph.nodes:
        for access in reads(*expressions(node)):
            accesses[access.tensor].append(access)
    inputs = frozenset(graph.inputs)
    moves: dict[Tensor, Move] = {}
    follow = following(moves)
    nodes: list[Node] = []
    for node in graph.nodes:
        node = rewritten(node, follow)
        if isinstance(node, Stage):
            leader = _leader(node, graph, inputs)
            if leader is not None:
                node = replace(node, reduce_axes=tuple(ordered_like(node.reduce_axes, leader)))
            if fixed.isdisjoint(node.outputs):
                axes = _with_features_last(node, leader, graph, inputs)
                node = _permuted(node, _as_read(node, axes, accesses[node.outputs[0]]), moves)
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _leader(stage: Stage, graph: Graph, inputs: frozenset[Tensor]) -> Read | None:
    """The read whose layout the stage should follow: the widest, and of a tensor whose layout we chose."""
    varying = [access for access in reads(*stage.values) if access.tensor not in graph.constants]
    return max(varying, key=lambda access: (len(access.variables), access.tensor not in inputs), default=None)


def _with_features_last(stage: Stage, leader: Read | None, graph: Graph, inputs: frozenset[Tensor]) -> list[Var]:
    """The leader's order, but in a contraction the axes that only the weights tell apart come last."""
    inherited = list(stage.axes) if leader is None else ordered_like(stage.axes, leader)
    if not is_contraction(stage):
        return inherited
    operands = multiplicands(stage)
    weights = [factor for factor in operands if all(access.tensor in graph.constants for access in reads(factor))]
    if not weights:
        # Weights may be arguments too. By custom they are the last factor.
        inherited = list(stage.axes)
        weights = [factor for factor in operands[-1:] if all(access.tensor in inputs for access in reads(factor))]
    # A grouped convolution uses its output channel in the activation too, but only through a quotient.
    shared = {digit for f in operands if f not in weights for r in reads(f) for i in r.indices for digit in i.terms}
    features = [axis for axis in stage.axes if axis not in shared and any(axis in f.variables for f in weights)]
    return [*(axis for axis in inherited if axis not in features), *features]


def _as_read(stage: Stage, axes: list[Var], accesses: Sequence[Read]) -> list[Var]:
    """Bring next to the innermost axis those that a reader counts through with it, such as attention's heads."""
    if not accesses or not (long := long_axes(axes)):
        return axes
    cuts = {
        axis: found[0] for axis, index in zip(stage.axes, accesses[0].indices, strict=True) if (found := parts(index))
    }
    if (innermost := cuts.get(long[-1])) is None or innermost.divisor != 1:
        return axes
    joined = [axis for axis in axes if axis in cuts and cuts[axis].form == innermost.form]
    joined.sort(key=lambda axis: -greatest(cuts[axis].divisor))
    return [*(axis for axis in axes if axis not in joined), *joined]


def _permuted(stage: Stage, axes: Sequence[Var], moves: dict[Tensor, Move]) -> Stage:
    if long_axes(axes) == long_axes(stage.axes):
        return stage
    order = [stage.axes.index(axis) for axis in axes]
    for old in stage.outputs:
        new = Tensor(old.name, tuple(axis.extent for axis in axes), old.dtype)
        moves[old] = Move(new, functools.partial(_picked, order))
    return replace(stage, outputs=tuple(moves[old].tensor for old in stage.outputs), axes=tuple(axes))


def _picked(order: Sequence[int], indices: Sequence[Index]) -> list[Index]:
    return [indices[position] for position in order]
