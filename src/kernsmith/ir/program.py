"""Programs: immutable loop trees whose leaves are stages with their axes bound to loops.

A program means what its loops do when run one after another, whatever they are bound to.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import TypeAlias

from kernsmith.ir.expr import Expr, Holds, IndexValue, Read, Rewriter, Tensor, reads, substituted, walk
from kernsmith.ir.guard import ALWAYS, Guard
from kernsmith.ir.index import Index, Substitution, Var
from kernsmith.ir.size import dims_of
from kernsmith.ir.stage import Reducer, Stage

# Under a peeled loop, each length of a run-time tail gets code of its own if the tile has at most so many rows.
MAX_TAIL_LENGTHS = 4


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
    atom: str | None = None  # The instruction that does the work of its innermost loops.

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

    def own_nest(self, path: Path) -> Path | None:
        """The innermost loops around the leaf, if they are still those of a stage: one for each axis, and its alone."""
        axes = {index.var for index in self.indices if index.constant != 0} | self.reduced
        nest = path[max(len(path) - len(axes), 0) :]
        sides = zip(self.indices, self.targets[0].shape, strict=True)
        whole = all(index.var.extent == extent if index.var else extent in (0, 1) for index, extent in sides)
        alone = all(len(loop.body) == 1 and not loop.ordered for loop in nest)
        return nest if whole and alone and {loop.var for loop in nest} == axes else None

    def as_stage(self, nest: Path) -> Stage:
        """The stage that this leaf is, if `nest` has one loop for each of its axes. Its guard is left out."""
        axes = tuple(
            i.var or Var("unit", extent) for i, extent in zip(self.indices, self.targets[0].shape, strict=True)
        )
        reduce_axes = tuple(loop.var for loop in nest if loop.var in self.reduced)
        return Stage(self.targets, axes, self.values, reduce_axes, self.reducer)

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
    prefetched: tuple[tuple[Tensor, str], ...] = ()  # Tensors to fetch ahead, each for the next turn of an outer loop.
    stages: int = 1  # Copies into shared memory run ahead through a ring of this many buffers.
    specialised: int = 0  # The warps of their own that issue the bulk copies inside.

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


def mapped(tree: Tree, change: Callable[[Leaf], Leaf]) -> Tree:
    """The tree with every leaf changed. Unchanged parts stay the same objects."""
    if isinstance(tree, Leaf):
        return change(tree)
    body = tuple([mapped(child, change) for child in tree.body])
    return tree if body == tree.body else replace(tree, body=body)


def rewrapped(loops: Sequence[Loop], *body: Tree) -> tuple[Tree, ...]:
    """The body inside copies of the loops, outermost first."""
    for loop in reversed(loops):
        body = (replace(loop, body=body),)
    return body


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

    @cached_property
    def prepared(self) -> dict[Tree, Stage]:
        """The top-level nests that run at compile time: unscheduled stages of fixed size that read only constants."""
        found, known = {}, set(self.constant)
        writes = Counter(tensor for leaf in self.leaves for tensor in leaf.targets)
        for tree in self.body:
            leaf, *others = leaves(tree)
            if others or not known.issuperset(access.tensor for access in leaf.reads):
                continue
            path = self.places[leaf.name][1]
            inner = all(writes[tensor] == 1 and tensor not in self.outputs for tensor in leaf.targets)
            extents = [*leaf.targets[0].shape, *(loop.var.extent for loop in path)]
            extents += [e for node in walk(*leaf.values) for index in node.indices_used for e in index.extents()]
            if inner and leaf.guard.always and leaf.own_nest(path) == path and not dims_of(*extents):
                found[tree] = leaf.as_stage(path)
                known.update(leaf.targets)
        return found

    def __repr__(self) -> str:
        from kernsmith.ir.printer import Printer

        return Printer().program(self)
