"""Divides tensors among their owners: registers among threads, and shared memory among the blocks of a cluster."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kernsmith.ir.errors import ScheduleError
from kernsmith.ir.expr import Memory, Read, Tensor
from kernsmith.ir.index import ZERO, Index, Var
from kernsmith.ir.program import Tree, leaves
from kernsmith.ir.size import greatest
from kernsmith.lower.gpu.boxes import bulk_copies
from kernsmith.lower.gpu.effects import accesses, relocated


def slot_of(index: Index, owner: Index, workers: set[Var]) -> Index | None:
    """The place of an element among those of one worker, whose digits on this axis are `owner`.

    None unless the index is proved to name one of that worker's elements.
    """
    if not owner.terms:
        return index
    slot, own = index.separated(workers)
    if own != owner or not owner.variables <= workers or not all(isinstance(c, int) for c in owner.terms.values()):
        return None
    for digit, coefficient in sorted(owner.terms.items(), key=lambda term: -greatest(term[1])):
        count = greatest(digit.bounds[1]) + 1
        if greatest(coefficient) < 0 or slot // coefficient % count != ZERO:
            return None
        slot = slot // (coefficient * count) * coefficient + slot % coefficient
    return slot


def _uses(trees: Sequence[Tree], memory: Memory) -> dict[Tensor, list[tuple[str, Read, bool]]]:
    uses: dict[Tensor, list[tuple[str, Read, bool]]] = {}
    for leaf in leaves(*trees):
        for access, writes in accesses(leaf):
            if access.tensor.memory is memory:
                uses.setdefault(access.tensor, []).append((leaf.name, access, writes))
    return uses


def in_registers(trees: Sequence[Tree], workers: set[Var]) -> tuple[Tree, ...]:
    """The trees with each register tensor cut down to one worker's part."""
    moved: dict[Tensor, Tensor] = {}
    owners: dict[Tensor, list[Index]] = {}
    for tensor, uses in _uses(trees, Memory.REGISTER).items():
        written = [access.indices for _, access, writes in uses if writes]
        owner = [next((i for i in axis if i.variables & workers), ZERO) for axis in zip(*written, strict=True)]
        owner = [index.separated(workers)[1] for index in owner]
        if not any(index.terms for index in owner):
            continue
        shape = [1 if own.terms else extent for own, extent in zip(owner, tensor.shape, strict=True)]
        for name, access, _ in uses:
            for axis, (index, own) in enumerate(zip(access.indices, owner, strict=True)):
                if (slot := slot_of(index, own, workers)) is None:
                    raise ScheduleError(
                        f"{name} uses registers of {tensor.name} that another thread holds: "
                        "bind its loops as those of the stage that makes them, or put that stage in shared memory"
                    )
                if own.terms:
                    shape[axis] = max(greatest(shape[axis]), greatest(slot.bounds[1]) + 1)
        moved[tensor], owners[tensor] = replace(tensor, shape=tuple(shape)), owner

    def own_part(access: Read) -> Read:
        slots = (slot_of(i, own, workers) for i, own in zip(access.indices, owners[access.tensor], strict=True))
        return replace(access, indices=tuple(slot or ZERO for slot in slots))

    return relocated(trees, moved, own_part)


def across_cluster(trees: Sequence[Tree], rank: Var) -> tuple[tuple[Tree, ...], dict[Tensor, Tensor]]:
    """The trees with each shared tensor that the blocks of a cluster write in parts cut down to one block's part.

    Reads of other blocks' parts go through views, which are returned with the part that each stands for.
    """
    views: dict[Tensor, Tensor] = {}
    moves: dict[Tensor, tuple[int, Tensor, Tensor]] = {}
    whole = {copy.targets[0] for copy in bulk_copies(*trees) if copy.multicast}
    for tensor, uses in _uses(trees, Memory.SHARED).items():
        written = [access for _, access, writes in uses if writes]
        if tensor not in whole and any(rank in access.variables for access in written):
            axis = next((n for n in range(len(tensor.shape)) if all(a.indices[n].var is rank for a in written)), None)
            if axis is None:
                raise ScheduleError(f"the blocks of a cluster can share {tensor.name} only along a whole axis")
            part = replace(tensor, shape=tensor.shape[:axis] + tensor.shape[axis + 1 :])
            view = replace(tensor, shape=(tensor.shape[axis], *part.shape), memory=Memory.CLUSTER)
            moves[tensor], views[view] = (axis, part, view), part

    def placed(access: Read) -> Read:
        axis, part, view = moves[access.tensor]
        owner, rest = access.indices[axis], access.indices[:axis] + access.indices[axis + 1 :]
        if owner.var is rank:
            return replace(access, tensor=part, indices=rest)
        return replace(access, tensor=view, indices=(owner, *rest))

    return relocated(trees, {tensor: part for tensor, (_, part, _) in moves.items()}, placed), views
