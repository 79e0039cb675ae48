"""Programs: immutable loop trees whose leaves are stages with their axes bound to loops.

A program means what its loops do when run one after another, whatever they are bound to.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import TypeAlias

from kernsmith.ir.expr import Expr, Holds, IndexValue, Read, Rewriter, Tensor, reads, substituted
from kernsmith.ir.guard import ALWAYS, Guard
from kernsmith.ir.index import Index, Substitution, Var
from kernsmith.ir.stage import Reducer


class Binding(Enum):
    """How a loop's iterations are run. Nested loops of one parallel kind share its workers, outermost slowest."""

    SERIAL = "serial"
    UNROLLED = "unrolled"
    VECTOR = "vector"
    PARALLEL = "parallel"  # CPU threads.
    BLOCK = "block"
    CLUSTER = "cluster"
    THREAD = "thread"


@dataclass(frozen=True, eq=False)
class Leaf:
    """Where the guard holds, `targets[n][indices] = values[n]`.

    With a reducer, the values are folded over the enclosing loops in `reduced`, starting from `initial` or else from
    the reducer's identities. Guard conditions on those loops skip terms; the others skip elements.
    """

    name: str
    targets: tuple[Tensor, ...]
    indices: tuple[Index, ...]
    values: tuple[Expr, ...]
    guard: Guard = ALWAYS
    reducer: Reducer | None = None
    reduced: frozenset[Var] = frozenset()
    initial: tuple[Expr, ...] = ()

    @cached_property
    def reads(self) -> list[Read]:
        return reads(*self.values, *self.initial, Holds(self.guard), *map(IndexValue, self.indices))

    @cached_property
    def variables(self) -> frozenset[Var]:
        used = [value.variables for value in self.values + self.initial] + [i.variables for i in self.indices]
        return self.reduced.union(self.guard.variables, *used)

    def substituted(self, values: Substitution) -> Leaf:
        """The leaf with indices in place of loop counters. The caller updates `reduced`."""
        if self.variables.isdisjoint(values):
            return self
        return replace(
            self,
            indices=tuple(index.substituted(values) for index in self.indices),
            values=tuple(substituted(value, values) for value in self.values),
            guard=self.guard.substituted(values),
            initial=tuple(substituted(value, values) for value in self.initial),
        )

    def rewritten(self, rewriter: Rewriter) -> Leaf:
        return replace(
            self,
            indices=tuple(map(rewriter.index, self.indices)),
            values=tuple(map(rewriter, self.values)),
            guard=rewriter.guard(self.guard),
            initial=tuple(map(rewriter, self.initial)),
        )


@dataclass(frozen=True, eq=False)
class Loop:
    """`for var in range(var.extent): body`. The variable's name, unique in its program, names the loop."""

    var: Var
    body: tuple[Tree, ...]
    binding: Binding = Binding.SERIAL
    ordered: bool = False  # An iteration depends on the ones before it: a recurrence, or a scatter with duplicates.
    peeled: bool = False  # Iterations at a border get code of their own, and the others lose their guards.

    @property
    def name(self) -> str:
        return self.var.name


Tree: TypeAlias = Loop | Leaf
Path: TypeAlias = tuple[Loop, ...]


def descend(body: Sequence[Tree], path: Path = ()) -> Iterator[tuple[Tree, Path]]:
    """Every node in program order, with the loops around it, outermost first."""
    stack = [(node, path) for node in reversed(body)]
    while stack:
        node, path = stack.pop()
        yield node, path
        if isinstance(node, Loop):
            inside = (*path, node)
            stack.extend([(child, inside) for child in reversed(node.body)])


def leaves(*body: Tree) -> list[Leaf]:
    return [node for node, _ in descend(body) if isinstance(node, Leaf)]


def nested(variables: Sequence[Var], *body: Tree) -> tuple[Tree, ...]:
    """The body inside serial loops over the variables, outermost first."""
    for var in reversed(variables):
        body = (Loop(var, body),)
    return body


@dataclass(frozen=True, eq=False)
class Program:
    """A task with a schedule. Each top-level nest becomes one kernel, or runs at compile time if it reads only
    constants. A tensor outside global memory lives in the innermost loop around all its uses."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    constant: frozenset[Tensor]
    body: tuple[Tree, ...]

    @cached_property
    def places(self) -> dict[str, tuple[Tree, Path]]:
        """Each loop and leaf by name, in program order, with the loops around it."""
        return {node.name: (node, path) for node, path in descend(self.body)}

    @cached_property
    def leaves(self) -> list[Leaf]:
        return [node for node, _ in self.places.values() if isinstance(node, Leaf)]

    def __repr__(self) -> str:
        from kernsmith.ir.printer import Printer

        return Printer().program(self)
