"""Specialised warps: one thread issues every bulk copy, and hands tiles to the others through rings of buffers.

Each slot of a ring has a barrier in shared memory that says it is full, and one that says it is empty again. Both sides
count their turns, and so know the slot and the phase to wait for.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import ScheduleError
from kernsmith.ir.expr import Expr, Memory, Read, Tensor, index_value
from kernsmith.ir.guard import ALWAYS, Guard
from kernsmith.ir.index import ZERO, Index, Var
from kernsmith.ir.kernel import Assign, Role
from kernsmith.ir.program import Binding, Leaf, Loop, Tree, descend, leaves, mapped
from kernsmith.ir.size import greatest, product
from kernsmith.lower.gpu.boxes import BARRIER, BulkCopy
from kernsmith.lower.gpu.effects import Issue, instruction, ordering
from kernsmith.lower.gpu.exchange import Team
from kernsmith.lower.gpu.pipelines import ringed

WAIT = "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
FULL, EMPTY = ZERO, ZERO + 1


@dataclass
class Roles:
    """A block's work, divided. The producer does the `setup` before any other thread starts."""

    setup: list[Tree] = field(default_factory=list)
    producer: Sequence[Tree] = ()
    consumers: Sequence[Tree] = ()
    counters: list[Var] = field(default_factory=list)
    rings: set[Tensor] = field(default_factory=set)


def specialised(trees: Sequence[Tree], team: Team) -> Roles:
    roles = Roles(consumers=trees)
    if any(isinstance(leaf, BulkCopy) for leaf in leaves(*trees)):
        if greatest(team.thread.extent) % team.warp:
            raise ScheduleError(f"specialised warps need whole warps, not {team.thread.extent} threads")
        roles.producer, roles.consumers = _divided(trees, 1, False, team, roles)
        roles.setup.append(instruction("setup", "fence.proxy.async.shared::cta;"))
    return roles


def _only_copies(tree: Tree) -> bool:
    nodes = [node for node, _ in descend([tree])]
    return all(isinstance(x, BulkCopy) or (isinstance(x, Loop) and x.binding is Binding.UNROLLED) for x in nodes)


def _divided(
    body: Sequence[Tree], stages: int, repeats: bool, team: Team, roles: Roles
) -> tuple[list[Tree], list[Tree]]:
    """What the producer does of a loop's body, and what the consumers do."""
    producer: list[Tree] = []
    consumers: list[Tree] = []
    while body:
        copies = list(itertools.takewhile(_only_copies, body))
        if copies:
            ring = _Ring(copies, stages, team, roles)
            body = ringed(body, [leaf.targets[0] for leaf in leaves(*copies)], stages, ring.slot)
            copies, body = list(body[: len(copies)]), body[len(copies) :]
            roles.rings.update(leaf.targets[0] for leaf in leaves(*copies))
            issued, used = _divided(body, stages, repeats, team, roles)
            producer += [*ring.filled(copies), *issued]
            consumers += [ring.wait(FULL, ring.turn.index), *used, *(ring.released(used) if repeats else ())]
            break
        tree, *body = body
        if isinstance(tree, Loop) and any(isinstance(leaf, BulkCopy) for leaf in leaves(tree)):
            issued, used = _divided(tree.body, tree.stages, repeats or tree.var.extent != 1, team, roles)
            producer.append(replace(tree, body=tuple(issued), stages=1))
            consumers.append(replace(tree, body=tuple(used), stages=1))
        else:
            consumers.append(tree)
    return producer, consumers


class _Ring:
    def __init__(self, copies: Sequence[Tree], stages: int, team: Team, roles: Roles) -> None:
        self._stages, self._team, self._roles = stages, team, roles
        self._barriers = Tensor("barriers", (2, stages), DType.UINT64, Memory.SHARED)
        self.turn = Var("turn", 2 * stages)
        self.slot = self.turn.index % stages
        placed = [(leaf, path) for leaf, path in descend(copies) if isinstance(leaf, BulkCopy)]
        self._bytes = sum(leaf.bytes * greatest(product(x.var.extent for x in path)) for leaf, path in placed)
        self._guard = Guard.common([leaf.guard.somewhere({x.var for x in path}) for leaf, path in placed])
        roles.counters.append(self.turn)
        roles.rings.add(self._barriers)
        for kind, arrivals in ((FULL, 1), (EMPTY, greatest(team.thread.extent) // team.warp)):
            slot = Var("slot", stages)
            start = self._on(kind, slot.index, f"mbarrier.init.shared::cta.b64 [%0], {arrivals};")
            roles.setup.append(Loop(slot, (replace(start, guard=ALWAYS),), Binding.UNROLLED))
        roles.setup += [
            instruction("setup", "prefetch.tensormap [%0];", [(Role.TENSOR_MAP, x.values[1])]) for x, _ in placed
        ]

    def _on(self, kind: Index, turn: Index, text: str, *more: tuple[Role, Expr]) -> Issue:
        address = Role.ADDRESS, Read(self._barriers, (kind, turn % self._stages))
        return instruction("ring", text, [address, *more], [self._barriers], self._guard)

    def wait(self, kind: Index, turn: Index) -> Issue:
        return self._on(kind, turn, WAIT, (Role.INTEGER, index_value(turn // self._stages % 2)))

    def _assigned(self, var: Var, value: Index) -> Issue:
        return Issue("ring", (), (), (index_value(value % var.extent),), self._guard, effect=Assign(var))

    def filled(self, copies: Sequence[Tree]) -> list[Tree]:
        """A new barrier counts as having ended the phase before its first, so the first round waits for nothing."""
        turn = self.turn.index
        expect = self._on(FULL, turn, f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], {self._bytes};")

        def completed(leaf: Leaf) -> Leaf:
            values = (*leaf.values[:BARRIER], expect.values[0], *leaf.values[BARRIER + 1 :])
            return replace(leaf, values=values, guard=self._guard)

        issued = [mapped(copy, completed) for copy in copies]
        return [self.wait(EMPTY, turn + self._stages), expect, *issued, self._assigned(self.turn, turn + 1)]

    def released(self, used: Sequence[Tree]) -> list[Tree]:
        """Each warp hands the slot back; or the slot before, where products on this one are still running."""
        lagging = any(isinstance(tree, Issue) and tree.lagging for tree in used)
        turn, leader = self.turn.index, Guard.of([-(self._team.thread.index % self._team.warp)])
        release = self._on(EMPTY, turn + (self._stages - 1) * lagging, "mbarrier.arrive.shared::cta.b64 _, [%0];")
        advance = self._assigned(self.turn, turn + 1)
        if not lagging:
            return [ordering("bar.warp.sync 0xffffffff;"), replace(release, guard=self._guard & leader), advance]
        # A loop's last slot is handed back in the first turn of its next run, if it has one.
        self._roles.counters.append(begun := Var("begun", 2))
        release = replace(release, guard=self._guard & leader & Guard.of([begun.index - 1]))
        return [release, self._assigned(begun, ZERO + 1), advance]
