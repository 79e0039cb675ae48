"""Replaces the loops of each atom with its instructions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kernsmith.ir.errors import ScheduleError
from kernsmith.ir.program import Leaf, Loop, Tree, descend
from kernsmith.lower.gpu.boxes import bulk_copy
from kernsmith.lower.gpu.products import product
from kernsmith.targets.atoms import ATOMS, Product
from kernsmith.targets.hardware import Gpu


def with_instructions(trees: Sequence[Tree], gpu: Gpu) -> tuple[Tree, ...]:
    """The copies of single threads are left for their pipelines."""
    before: dict[Tree, list[Tree]] = {}
    instead: dict[Tree, Sequence[Tree]] = {}
    after: dict[Tree, Sequence[Tree]] = {}
    tensor_maps = 0
    for leaf, path in descend(trees):
        if not isinstance(leaf, Leaf) or leaf.atom is None:
            continue
        atom = ATOMS[leaf.atom]
        if not gpu.has_assembly:
            instead[leaf] = [replace(leaf, atom=None)]
        elif gpu.architecture not in atom.architectures:
            raise ScheduleError(f"{leaf.name} uses {atom.name}, which {gpu.name} (sm_{gpu.architecture}) lacks")
        elif isinstance(atom, Product):
            expansion = product(leaf, path, atom)
            for loop, start in expansion.before.items():
                before.setdefault(loop, []).extend(start)
            instead.update(expansion.instead.items())
            after.update(expansion.after.items())
        elif atom.bulk:
            box, copy = bulk_copy(leaf, path, atom, tensor_maps)
            instead[box], tensor_maps = [copy], tensor_maps + 1

    def rebuilt(body: Sequence[Tree]) -> tuple[Tree, ...]:
        result: list[Tree] = []
        for tree in body:
            own = instead.get(tree) or [replace(tree, body=rebuilt(tree.body)) if isinstance(tree, Loop) else tree]
            result += [*before.get(tree, ()), *own, *after.get(tree, ())]
        return tuple(result)

    return rebuilt(trees) if instead else tuple(trees)
