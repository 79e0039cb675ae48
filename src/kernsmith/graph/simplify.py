"""One pass over a graph that inlines views, folds constants, shrinks broadcasts and shares common stages."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernsmith.graph.access import is_contraction, is_gather, is_small, long_axes, parts, points
from kernsmith.graph.algebra import simplest
from kernsmith.graph.rewriting import copying, defining, rebound, rewritten, sizes_of, without_dead_code
from kernsmith.ir.dtype import DType
from kernsmith.ir.expr import (
    COMPARISONS,
    Apply,
    Const,
    Expr,
    Op,
    Read,
    Rewriter,
    Tensor,
    index_value,
    reads,
    walk,
)
from kernsmith.ir.graph import Graph, operation_count
from kernsmith.ir.index import Var, flattened
from kernsmith.ir.reference import fold
from kernsmith.ir.size import Extent, greatest
from kernsmith.ir.stage import Node, Scatter, Stage

# What a reader may repeat for each use of an element, rather than load a stored result.
_CHEAP = COMPARISONS | {
    *(Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.MIN, Op.MAX, Op.SELECT, Op.CAST, Op.BITCAST),
    *(Op.AND, Op.OR, Op.XOR, Op.NOT, Op.SHL, Op.SHR),
}
_CHEAP_SIZE = 24
# Folding may make a table of this many elements out of smaller constants.
_LARGEST_TABLE = 2**24
_MOST_OPERATIONS = 2**33


def simplified(graph: Graph) -> Graph:
    """The graph with the same inputs and outputs. An empty output is left without a node."""
    simplifier = _Simplifier()
    for tensor, array in graph.constants.items():
        simplifier.add_constant(tensor, array)
    for node in graph.nodes:
        simplifier.add(node)
    return without_dead_code(Graph(graph.inputs, graph.outputs, tuple(simplifier.nodes), simplifier.constants))


@functools.lru_cache(4096)
def _common_axis(position: int, extent: Extent) -> Var:
    return Var(f"i{position}", extent)


def _formula(tensor: Tensor, array: NDArray[Any]) -> Stage | None:
    """A constant that needs no storage: one element, a uniform mask, or positions that count in even steps.

    Weights are never looked into, so that tasks do not depend on their values.
    """
    flat = array.reshape(-1)
    if flat.size == 1 or (flat.size and tensor.dtype is DType.BOOL and (flat == flat[0]).all()):
        return defining(tensor, lambda _: Const(flat[0].item(), tensor.dtype))
    if flat.size and tensor.dtype is DType.INT64:
        first, step = int(flat[0]), int(flat[1]) - int(flat[0])
        if max(abs(first), abs(step)) < 2**31 and (np.diff(flat) == step).all():
            return defining(tensor, lambda indices: index_value(flattened(indices, tensor.shape) * step + first))
    return None


class _Simplifier:
    """Takes nodes in dependency order. A stage that is inlined is kept too, for dead code removal to judge."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[Tensor, NDArray[Any]] = {}
        self._inlined: dict[Tensor, Stage] = {}
        self._computed: set[Tensor] = set()
        self._known: dict[Hashable, Stage] = {}
        self._rewriter = Rewriter(self._rule)

    def add_constant(self, tensor: Tensor, array: NDArray[Any]) -> None:
        if (formula := _formula(tensor, array)) is not None:
            self._inline(formula)
        else:
            self.constants[tensor] = array

    def add(self, node: Node) -> None:
        if all(greatest(tensor.size) == 0 for tensor in node.outputs):
            return
        if is_contraction(node) and (stored := {r.tensor for r in reads(*node.values) if self._breaks_window(r, node)}):
            node = rewritten(
                node, Rewriter(lambda e: e if isinstance(e, Read) and e.tensor in stored else self._rule(e))
            )
        else:
            node = rewritten(node, self._rewriter)
        if isinstance(node, Stage):
            self._add_stage(node)
        elif isinstance(node, Scatter) and (node.guard.never or points(node.axes) == 0):
            self.add(copying(node.base, node.output))
        else:
            node = replace(node, base=self._source(node.base)) if isinstance(node, Scatter) else node
            if not self._folded(node):
                self.nodes.append(node)

    def _rule(self, node: Expr) -> Expr:
        if not isinstance(node, Read):
            return simplest(node)
        if greatest(node.tensor.size) == 0:
            return Const(node.fill, node.dtype)
        if (stage := self._inlined.get(node.tensor)) is not None:
            return self._rewriter(stage.value_at(node))
        if node.tensor in self.constants and node.guard.always:
            position = tuple(place for index in node.indices if (place := index.constant) is not None)
            if len(position) == len(node.indices):
                return Const(self.constants[node.tensor][position].item(), node.dtype)
        return node

    def _breaks_window(self, access: Read, contraction: Stage) -> bool:
        """Whether inlining a view would put a division into a window, as upsampling would. A copy is cheaper."""
        if access.tensor not in self._inlined or any(map(parts, access.indices)):
            return False
        return any(
            not part.variables.isdisjoint(contraction.axes) and not part.variables.isdisjoint(contraction.reduce_axes)
            for inner in reads(self._rewriter(access))
            for index in inner.indices
            for part in parts(index)
        )

    def _source(self, tensor: Tensor) -> Tensor:
        """The tensor of which this one is an exact copy, or else itself."""
        if (stage := self._inlined.get(tensor)) is not None and isinstance(value := stage.values[0], Read):
            whole = Read(value.tensor, tuple(axis.index for axis in stage.axes))
            if value.tensor.shape == tensor.shape and value == whole:
                return value.tensor
        return tensor

    def _inline(self, stage: Stage) -> None:
        self.nodes.append(stage)
        self._inlined[stage.outputs[0]] = stage

    def _add_stage(self, stage: Stage) -> None:
        used = frozenset().union(*(value.variables for value in stage.values))
        if (values := _without_reduction(stage)) is not None:
            for output, value in zip(stage.outputs, values, strict=True):
                self.add(Stage((output,), stage.axes, (value,)))
        elif stage.reducer is None and _is_view(stage.values[0]):
            self._inline(stage)
        elif not used.issuperset(long_axes(stage.axes)):
            self._add_unexpanded(stage, used)
        elif stage.reducer is None and self._is_free(stage):
            self._inline(stage)
        elif not self._folded(stage):
            self._add_once(stage)

    def _is_free(self, stage: Stage) -> bool:
        """Whether every reader should compute this map for itself."""
        (value,), (output,) = stage.values, stage.outputs
        accesses = reads(value)
        if any(map(is_gather, accesses)) or not is_small(value, _CHEAP_SIZE):
            return False
        if all(access.tensor in self.constants for access in accesses):
            # Storing it would undo a narrow type or a broadcast.
            is_wider = any(access.dtype.bytes < output.dtype.bytes for access in accesses)
            is_larger = greatest(output.size) > sum(greatest(access.tensor.size) for access in accesses)
            is_cheap = all(part.op in _CHEAP for part in walk(value) if isinstance(part, Apply))
            return is_cheap and (is_wider or is_larger or not accesses)
        match value:
            case Apply(Op.CAST, (Read(tensor),), dtype):
                # A narrowing cast is better left to the task that computes its operand.
                return dtype.bytes > tensor.dtype.bytes or tensor not in self._computed
        return False

    def _add_unexpanded(self, stage: Stage, used: frozenset[Var]) -> None:
        """Compute each distinct value once, and broadcast it by a view."""
        axes = tuple(axis if axis in used else Var(axis.name, 1) for axis in stage.axes)
        shape = tuple(axis.extent for axis in axes)
        cores = tuple(Tensor(output.name, shape, output.dtype) for output in stage.outputs)
        self._add_stage(replace(stage, outputs=cores, axes=axes))
        for output, core in zip(stage.outputs, cores, strict=True):
            self._inline(Stage((output,), stage.axes, (Read(core, tuple(axis.index for axis in axes)),)))

    def _folded(self, node: Node) -> bool:
        """Evaluate the node now, if it reads only constants and its result is no burden to store."""
        if not all(tensor in self.constants for tensor in node.operands) or sizes_of(node):
            return False
        arrays = {tensor: self.constants[tensor] for tensor in node.operands}
        limit = max(_LARGEST_TABLE, sum(array.size for array in arrays.values()))
        if any(greatest(tensor.size) > limit for tensor in node.outputs) or operation_count(node) > _MOST_OPERATIONS:
            return False
        for tensor, array in zip(node.outputs, fold([node], arrays, node.outputs), strict=True):
            self.add_constant(tensor, array)
        return True

    def _add_once(self, stage: Stage) -> None:
        axes = stage.axes + stage.reduce_axes
        common = [_common_axis(position, axis.extent) for position, axis in enumerate(axes)]
        values = rebound(stage, (), (), {old: new.index for old, new in zip(axes, common, strict=True)}).values
        first = self._known.setdefault((len(stage.axes), *common, values, stage.reducer), stage)
        if first is stage:
            self.nodes.append(stage)
            self._computed.update(stage.outputs)
        else:
            for source, output in zip(first.outputs, stage.outputs, strict=True):
                self._inline(copying(source, output))


def _is_view(value: Expr) -> bool:
    return isinstance(value, Const) or (
        isinstance(value, Read) and not is_gather(value) and is_small(value, _CHEAP_SIZE)
    )


def _without_reduction(stage: Stage) -> tuple[Expr, ...] | None:
    """The values of a reduction that has no terms, only neutral ones, or just one."""
    if stage.reducer is None:
        return None
    if points(stage.reduce_axes) == 0 or stage.values == stage.reducer.identities:
        return stage.reducer.identities
    if long_axes(stage.reduce_axes):
        return None
    return stage.values if stage.reducer.op else stage.reducer.combined(stage.reducer.identities, stage.values)
