"""Graphs, which are whole models, and tasks, which are the pieces that get one schedule each."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from kernsmith.ir.expr import Apply, Op, Tensor, walk
from kernsmith.ir.size import product, typical
from kernsmith.ir.stage import Node, Recurrence, Scatter, Stage


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in dependency order. An output may be an input, a constant, or listed twice."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    nodes: tuple[Node, ...]
    constants: Mapping[Tensor, NDArray[Any]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Task:
    """Nodes in dependency order, scheduled together. Each output is defined by one of them, and listed once.

    `constant` holds the inputs whose values are known when compiling. `weight` counts the task's uses in its model.
    A task that is `in_place` is a lone scatter whose output is its base's memory, so that nothing is copied.
    A `frugal` one is in a model that has no room for its weights to more than double when they are packed.
    A `dense` one is a product whose weights are seldom near zero, on a processor that gains by pairing its terms.
    """

    name: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    nodes: tuple[Node, ...]
    constant: frozenset[Tensor] = frozenset()
    weight: int = 1
    in_place: bool = False
    frugal: bool = False
    dense: bool = False

    @cached_property
    def flops(self) -> int:
        """Arithmetic operations in one run, at typical sizes."""
        return sum(map(operation_count, self.nodes))


def operation_count(node: Node) -> int:
    match node:
        case Stage(_, axes, values, reduce_axes, reducer):
            axes += reduce_axes
        case Scatter(_, _, axes, _, value, reducer):
            values = (value,)
        case Recurrence(_, axes, step, _, steps):
            return typical(product(axis.extent for axis in (*axes, step))) * sum(map(operation_count, steps))
    each = sum(isinstance(part, Apply) and part.op is not Op.CAST for part in walk(*values)) + (reducer is not None)
    return typical(product(axis.extent for axis in axes)) * each
