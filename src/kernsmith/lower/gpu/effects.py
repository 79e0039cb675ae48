"""Leaves that stand for barriers and instructions while a kernel is still a tree, and what any leaf touches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from kernsmith.ir.expr import Expr, Holds, Memory, Read, Tensor, replacing_reads
from kernsmith.ir.guard import ALWAYS, Guard
from kernsmith.ir.index import Var
from kernsmith.ir.kernel import Barrier, Effect, Instruction, Role
from kernsmith.ir.program import Leaf, Tree, leaves, mapped


@dataclass(frozen=True, eq=False, kw_only=True)
class Issue(Leaf):
    """An effect whose operands are the leaf's values. It writes the elements that these name in its targets.

    Values beyond an instruction's roles only declare that it touches those elements too.
    """

    effect: Effect
    together: bool = False  # All threads of the block must reach it at once.
    passive: bool = False  # It only orders other work, so an iteration that has none may skip it.
    asynchronous: bool = False  # It reads shared memory as the copy engine does, not as threads do.
    lagging: bool = False  # It waits for the products of the turn before, and leaves this turn's running.


def instruction(
    name: str,
    text: str,
    operands: Sequence[tuple[Role, Expr]] = (),
    written: Sequence[Tensor] = (),
    guard: Guard = ALWAYS,
) -> Issue:
    effect = Instruction(text, tuple(role for role, _ in operands))
    return Issue(name, tuple(written), (), tuple(value for _, value in operands), guard, effect=effect)


def ordering(text: str) -> Issue:
    """An instruction with no operands that all threads run together."""
    return replace(instruction("ordering", text), together=True, passive=True)


def barrier(scope: Memory, shared_only: bool = False) -> Issue:
    return Issue("barrier", (), (), (), effect=Barrier(scope, (), shared_only), together=True, passive=True)


def accesses(leaf: Leaf) -> Iterator[tuple[Read, bool]]:
    """Each element that a leaf touches, and whether it writes it."""
    if isinstance(leaf, Issue):
        yield from ((access, access.tensor in leaf.targets) for access in leaf.reads)
    else:
        yield from ((access, False) for access in leaf.reads)
        yield from ((Read(tensor, leaf.indices), True) for tensor in leaf.targets)


def relocated(trees: Sequence[Tree], moved: dict[Tensor, Tensor], place: Callable[[Read], Read]) -> tuple[Tree, ...]:
    """The trees with new tensors for some old ones. `place` gives each access to an old one its new indices."""

    def move(access: Read) -> Read:
        if access.tensor not in moved:
            return access
        placed = place(access)
        return replace(placed, tensor=moved[access.tensor]) if placed.tensor is access.tensor else placed

    rewriter = replacing_reads(move)

    def change(leaf: Leaf) -> Leaf:
        if any(access.tensor in moved for access in leaf.reads):
            leaf = leaf.rewritten(rewriter)
        if moved.keys().isdisjoint(leaf.targets):
            return leaf
        indices = () if isinstance(leaf, Issue) else move(Read(leaf.targets[0], leaf.indices)).indices
        return replace(leaf, targets=tuple(moved.get(tensor, tensor) for tensor in leaf.targets), indices=indices)

    return tuple(mapped(tree, change) for tree in trees) if moved else tuple(trees)


def uniform(guard: Guard, varying: set[Var]) -> Guard:
    """What of a guard is the same for all values of some variables. Data may differ from thread to thread."""
    return Guard(tuple(c for c in guard.somewhere(varying).conditions if not Holds(Guard((c,))).children))


def is_collective(*trees: Tree) -> bool:
    return any(isinstance(leaf, Issue) and leaf.together for leaf in leaves(*trees))
