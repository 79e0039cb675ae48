"""Derives barriers: one goes between any two accesses that may be to the same bytes from different threads."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from kernsmith.ir.expr import Memory, Tensor
from kernsmith.ir.index import Index
from kernsmith.ir.inverse import inverted
from kernsmith.ir.kernel import Barrier
from kernsmith.ir.program import Leaf, Loop, Tree, leaves
from kernsmith.lower.gpu.effects import Issue, accesses, barrier
from kernsmith.lower.gpu.exchange import Team
from kernsmith.lower.gpu.ownership import slot_of

SCOPES = (Memory.SHARED, Memory.GLOBAL, Memory.CLUSTER)  # Each orders all that those before it do.


@dataclass(frozen=True)
class _Access:
    stage: str | None  # None for an instruction, whose threads may each touch the elements of others.
    tensor: Tensor
    indices: tuple[Index, ...]
    writes: bool


_Accesses = frozenset[_Access]


class Barriers:
    """`bytes_of` places the tensors in shared memory. Accesses to the `ringed` ones are ordered by their pipelines,
    and other blocks of the cluster read the `exposed` ones."""

    def __init__(self, team: Team, bytes_of: Mapping[Tensor, range], ringed: set[Tensor], exposed: set[Tensor]) -> None:
        self._team, self._bytes_of, self._ringed, self._exposed = team, bytes_of, ringed, exposed
        self._written: set[Tensor] = set()
        self._shared_only = False  # No two accesses to global memory need ordering.

    def placed(self, trees: Sequence[Tree]) -> tuple[Tree, ...]:
        self._written = {tensor for leaf in leaves(*trees) for tensor in leaf.targets} | self._bytes_of.keys()
        if self._team.rank.extent != 1:
            touched = [a for leaf in leaves(*trees) for a in self._leaf(leaf)[1] if a.tensor.memory is Memory.GLOBAL]
            self._shared_only = self._needed(frozenset(touched), frozenset(touched)) is None
        body, _, pending = self._sequence(trees)
        # A block must outlive the reads of its shared memory.
        return (*body, self._barrier(Memory.CLUSTER)) if any(map(self._is_remote, pending)) else body

    def _barrier(self, scope: Memory) -> Issue:
        return barrier(scope, self._shared_only and scope is Memory.CLUSTER)

    def _sequence(self, trees: Sequence[Tree]) -> tuple[tuple[Tree, ...], _Accesses, _Accesses]:
        """The trees with barriers, the accesses that none orders with what came before, and with what comes after."""
        body: list[Tree] = []
        head: _Accesses = frozenset()
        pending: _Accesses = frozenset()
        passed: list[Memory] = []
        for tree in trees:
            tree, first, last = self._leaf(tree) if isinstance(tree, Leaf) else self._loop(tree)
            if isinstance(tree, Issue) and isinstance(tree.effect, Barrier):
                scope: Memory | None = tree.effect.scope
            elif (scope := self._needed(pending, first)) is not None:
                body.append(self._barrier(scope))
            if scope is not None:
                pending = self._unordered(pending, [scope])
                passed.append(scope)
            body.append(tree)
            head, pending = head | self._unordered(first, passed), pending | last
        return tuple(body), head, pending

    def _leaf(self, leaf: Leaf) -> tuple[Tree, _Accesses, _Accesses]:
        stage = None if isinstance(leaf, Issue) else leaf.name
        touched = frozenset(
            _Access(stage, access.tensor, access.indices, writes)
            for access, writes in accesses(leaf)
            if access.tensor in self._written and access.tensor.memory is not Memory.REGISTER
        )
        return leaf, touched, touched

    def _loop(self, loop: Loop) -> tuple[Tree, _Accesses, _Accesses]:
        # The loop may not run at all, so its barriers order nothing that is outside it.
        body, head, tail = self._sequence(loop.body)
        if loop.var.extent != 1 and (scope := self._needed(tail, head)) is not None:
            body, head = (self._barrier(scope), *body), self._unordered(head, [scope])
        return replace(loop, body=body), head, tail

    def _unordered(self, touched: _Accesses, scopes: Iterable[Memory]) -> _Accesses:
        strength = max(map(SCOPES.index, scopes), default=-1)
        return frozenset(access for access in touched if SCOPES.index(self._reach(access.tensor)) > strength)

    def _reach(self, tensor: Tensor) -> Memory:
        shared_by_blocks = tensor.memory is Memory.GLOBAL and self._team.rank.extent != 1
        return Memory.CLUSTER if shared_by_blocks or tensor in self._exposed else tensor.memory

    def _needed(self, earlier: _Accesses, later: _Accesses) -> Memory | None:
        scopes = (self._scope(a, b) for a in earlier for b in later if (a.writes or b.writes) and self._clash(a, b))
        return max(scopes, key=SCOPES.index, default=None)

    def _scope(self, a: _Access, b: _Access) -> Memory:
        if a.tensor.memory is Memory.GLOBAL:
            return self._reach(a.tensor)
        return Memory.CLUSTER if self._is_remote(a) or self._is_remote(b) else Memory.SHARED

    def _is_remote(self, access: _Access) -> bool:
        return access.tensor.memory is Memory.CLUSTER

    def _clash(self, a: _Access, b: _Access) -> bool:
        if a.tensor is b.tensor:
            return a.tensor not in self._ringed and not self._same_thread(a, b)
        first, second = self._bytes_of.get(a.tensor), self._bytes_of.get(b.tensor)
        return bool(first and second and first.start < second.stop and second.start < first.stop)

    def _same_thread(self, a: _Access, b: _Access) -> bool:
        """Whether any element that both touch is touched by one thread."""
        if a.stage is None or b.stage is None:
            return a == b
        # A stage gives each element to one iteration of its worker loops.
        if a.stage == b.stage and a.indices == b.indices:
            return True
        if self._scope(a, b) is Memory.CLUSTER:
            return False
        thread = self._team.thread
        owner = [index.separated({thread})[1] for index in a.indices]
        pairs = (pair for access in (a, b) for pair in zip(access.indices, owner, strict=True))
        owned = all(slot_of(index, own, {thread}) is not None for index, own in pairs)
        return owned and inverted(owner, [thread], owner) is not None
