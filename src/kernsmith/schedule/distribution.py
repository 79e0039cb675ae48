"""The primitive that moves a loop around several stages into each of them."""

from __future__ import annotations

from dataclasses import replace

from kernsmith.ir.errors import ScheduleError
from kernsmith.ir.expr import Memory, Tensor
from kernsmith.ir.program import Binding, Leaf, Loop, Program, Tree, descend, leaves, mapped
from kernsmith.schedule.memory import with_tensors
from kernsmith.schedule.tree import Names, find_loop, read_in, replaced, written_in


def distribute(program: Program, name: str) -> Program:
    """Give each stage inside a loop a copy of it, in place of the one that they share.

    The runs of a recurrence then take each step together, so that its products with a vector become one with a matrix.
    A tensor that lived in the loop gets an axis for it, and moves to global memory if no loop is left around it.
    """
    loop, path = find_loop(program, name)
    if loop.ordered or any(loop.var in leaf.reduced for leaf in leaves(loop)):
        raise ScheduleError(f"cannot distribute {name}: its iterations depend on each other")
    for node, _ in descend([loop]):
        if node.atom if isinstance(node, Leaf) else node.binding is not Binding.SERIAL or node.prefetched:
            raise ScheduleError(f"cannot distribute {name}: {node.name} is already bound, or prefetches")

    others = replaced(program, name).body
    private = written_in(loop) - written_in(*others) - read_in(*others)
    for targets in dict.fromkeys(leaf.targets for leaf in leaves(loop)):
        if targets[0].memory is not Memory.GLOBAL and private.issuperset(targets):
            users = [tree for tree in loop.body if not (written_in(tree) | read_in(tree)).isdisjoint(targets)]
            memory = targets[0].memory if path or len(users) == 1 else Memory.GLOBAL
            widened = {t: Tensor(t.name, (loop.var.extent, *t.shape), t.dtype, memory) for t in targets}
            program = with_tensors(program, widened, lambda indices: (loop.var.index, *indices))
    names = Names(program)

    def entered(tree: Tree) -> Tree:
        first, *more = leaves(tree)
        if more and isinstance(tree, Loop):
            return replace(tree, body=tuple(map(entered, tree.body)))
        if loop.var.extent == 1:
            return tree
        (own,) = names.copies(first.name, [loop.var]).values()
        return Loop(own, (mapped(tree, lambda leaf: leaf.substituted({loop.var: own.index})),))

    return replaced(program, name, *map(entered, find_loop(program, name)[0].body))
