"""Specialised warps: one thread of each issues bulk copies, and hands tiles to the others through rings of buffers.

Each slot of a ring has a barrier in shared memory that says it is full, and one that says it is empty again. Both sides
count their turns, and so know the slot and the phase to wait for. A slot that takes a multicast is empty only once
every block of the cluster is done with it.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import ScheduleError
from kernsmith.ir.expr import Expr, Memory, Read, Tensor, index_value
from kernsmith.ir.guard import ALWAYS, Guard
from kernsmith.ir.index import ZERO, Index, Var
from kernsmith.ir.kernel import Assign, Role
from kernsmith.ir.program import Binding, Leaf, Loop, Tree, descend, leaves, mapped
from kernsmith.ir.size import greatest, product
from kernsmith.lower.gpu.boxes import BARRIER, BulkCopy, bulk_copies
from kernsmith.lower.gpu.effects import Issue, barrier, instruction, ordering
from kernsmith.lower.gpu.exchange import Team
from kernsmith.lower.gpu.pipelines import ringed

WAIT = "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
ARRIVE = "mbarrier.arrive.shared::cta.b64 _, [%0];"
ARRIVE_IN = (
    "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [there]; }"
)
FULL, EMPTY = ZERO, ZERO + 1


@dataclass
class Roles:
    """A block's work, divided. The producer does the `setup` before any other thread starts.

    A second warp of the producer copies the `eager` tensors, if there are any.
    """

    eager: set[Tensor]
    setup: list[Tree] = field(default_factory=list)
    producer: Sequence[Tree] = ()
    consumers: Sequence[Tree] = ()
    counters: list[Var] = field(default_factory=list)
    rings: set[Tensor] = field(default_factory=set)
    barriers: set[Tensor] = field(default_factory=set)  # Those among the rings that hold barriers.
    multicast: bool = False  # The blocks of a cluster signal on each other's barriers.

    @cached_property
    def warp(self) -> Var:
        """A warp's number among the producer's."""
        return Var("producer", 1 + bool(self.eager))

    def warp_of(self, copy: BulkCopy) -> int:
        return int(copy.source in self.eager)


def specialised(trees: Sequence[Tree], team: Team, eager: set[Tensor]) -> Roles:
    roles = Roles(eager, consumers=trees)
    if bulk_copies(*trees):
        if greatest(team.thread.extent) % team.warp:
            raise ScheduleError(f"specialised warps need whole warps, not {team.thread.extent} threads")
        roles.producer, roles.consumers = _divided(trees, 1, False, team, roles)
        roles.setup.append(instruction("setup", "fence.proxy.async.shared::cta;"))
        if roles.multicast:
            roles.setup.append(instruction("setup", "fence.mbarrier_init.release.cluster;"))
            # A block must outlive the signals that it is sent.
            roles.consumers.append(barrier(Memory.CLUSTER, shared_only=True))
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
        if isinstance(tree, Loop) and bulk_copies(tree):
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
        self._bytes: Counter[int] = Counter()  # That each warp asks for.
        for leaf, path in placed:
            self._bytes[roles.warp_of(leaf)] += leaf.bytes * greatest(product(x.var.extent for x in path))
        self._guard = Guard.common([leaf.guard.somewhere({x.var for x in path}) for leaf, path in placed])
        self._blocks = greatest(team.rank.extent) if any(leaf.multicast for leaf, _ in placed) else 1
        if self._blocks > 1 and team.rank in self._guard.variables:
            raise ScheduleError(f"the multicast beside {placed[0][0].name} needs work for every block of its cluster")
        roles.multicast |= self._blocks > 1
        roles.counters.append(self.turn)
        roles.rings.add(self._barriers)
        roles.barriers.add(self._barriers)
        for kind, arrivals in (
            (FULL, len(self._bytes)),
            (EMPTY, greatest(team.thread.extent) // team.warp * self._blocks),
        ):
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
        turn, text = self.turn.index, "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], {};"
        expects = {warp: self._on(FULL, turn, text.format(count)) for warp, count in self._bytes.items()}

        def by(leaf: Leaf, *warps: int) -> Leaf:
            own = self._roles.warp.index
            return replace(leaf, guard=self._guard & Guard.of([own - min(warps), max(warps) - own]))

        def completed(leaf: Leaf) -> Leaf:
            assert isinstance(leaf, BulkCopy)
            warp = self._roles.warp_of(leaf)
            values = (*leaf.values[:BARRIER], expects[warp].values[0], *leaf.values[BARRIER + 1 :])
            return by(replace(leaf, values=values), warp)

        return [
            by(self.wait(EMPTY, turn + self._stages), *expects),
            *(by(expect, warp) for warp, expect in expects.items()),
            *(mapped(copy, completed) for copy in copies),
            self._assigned(self.turn, turn + 1),
        ]

    def released(self, used: Sequence[Tree]) -> list[Tree]:
        """Each warp hands the slot back; or the slot before, where products on this one are still running."""
        lagging = any(isinstance(tree, Issue) and tree.lagging for tree in used)
        turn, lane = self.turn.index, self._team.thread.index % self._team.warp
        leader, slot = Guard.of([self._blocks - 1 - lane]), turn + (self._stages - 1) * lagging
        if self._blocks == 1:
            release = self._on(EMPTY, slot, ARRIVE)
        else:
            release = self._on(EMPTY, slot, ARRIVE_IN, (Role.INTEGER, index_value(lane)))
        advance = self._assigned(self.turn, turn + 1)
        if not lagging:
            return [ordering("bar.warp.sync 0xffffffff;"), replace(release, guard=self._guard & leader), advance]
        # A loop's last slot is handed back in the first turn of its next run, if it has one.
        self._roles.counters.append(begun := Var("begun", 2))
        release = replace(release, guard=self._guard & leader & Guard.of([begun.index - 1]))
        return [release, self._assigned(begun, ZERO + 1), advance]
