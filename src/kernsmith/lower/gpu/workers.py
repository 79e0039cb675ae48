"""Gives the iterations of thread and cluster loops to workers: the loops go, and their counters become digits of a
worker's number.

Nested loops share the workers, outermost slowest. A nest with fewer iterations than workers runs on the first ones,
unless it touches registers: then neighbours repeat each iteration, and hold copies of its registers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from kernsmith.ir.errors import ScheduleError
from kernsmith.ir.expr import Memory, Read, Tensor
from kernsmith.ir.guard import ALWAYS, Guard
from kernsmith.ir.index import Index, Var
from kernsmith.ir.program import Binding, Leaf, Loop, Path, Tree, descend, leaves
from kernsmith.ir.size import greatest
from kernsmith.lower.gpu.effects import Issue, accesses, relocated
from kernsmith.lower.gpu.exchange import SHARERS, WORKERS, Share, Team, exchanged


def width(trees: Sequence[Tree], binding: Binding) -> int:
    """How many workers of one kind the trees need."""
    widths = (
        width(tree.body, binding) * (greatest(tree.var.extent) if tree.binding is binding else 1)
        for tree in trees
        if isinstance(tree, Loop)
    )
    return max((1, *widths))


def privatised(trees: Sequence[Tree]) -> tuple[Tree, ...]:
    """The trees with a copy of a shared tensor for each iteration of the thread loops in which it lives."""
    homes: dict[Tensor, list[Var]] = {}
    for leaf, path in descend(trees):
        if isinstance(leaf, Leaf):
            around = [loop.var for loop in path if loop.binding is Binding.THREAD and loop.var.extent != 1]
            for access, writes in accesses(leaf):
                if access.tensor.memory is Memory.SHARED:
                    apart = access.variables | leaf.reduced if writes else frozenset()
                    home = homes.get(access.tensor, around)
                    homes[access.tensor] = [var for var in home if var in around and var not in apart]
    moved = {t: replace(t, shape=(*(var.extent for var in home), *t.shape)) for t, home in homes.items() if home}
    return relocated(trees, moved, lambda r: replace(r, indices=(*(var.index for var in homes[r.tensor]), *r.indices)))


@dataclass(frozen=True)
class _Place:
    """The workers that reach a place: for each kind, a worker's number among them and their count."""

    slots: dict[Binding, tuple[Index, int]]
    shares: dict[Var, Share] = field(default_factory=dict)
    path: Path = ()


class _Distribution:
    def __init__(self, team: Team) -> None:
        self._team = team
        self._before: dict[Tree, list[Tree]] = {}
        self._after: dict[Tree, list[Tree]] = {}

    def trees(self, trees: Sequence[Tree], place: _Place) -> tuple[Tree, ...]:
        result: list[Tree] = []
        for tree in trees:
            own = [self._leaf(tree, place)] if isinstance(tree, Leaf) else self._loop(tree, place)
            result += [*self._before.pop(tree, ()), *own, *self._after.pop(tree, ())]
        return tuple(result)

    def _loop(self, loop: Loop, place: _Place) -> Sequence[Tree]:
        place = replace(place, path=(*place.path, loop))
        if loop.binding not in WORKERS:
            return [replace(loop, body=self.trees(loop.body, place))]
        (number, count), extent = place.slots[loop.binding], greatest(loop.var.extent)
        if extent == 0:
            return []
        repeated = loop.binding is Binding.THREAD and any(
            access.tensor.memory is Memory.REGISTER for leaf in leaves(loop) for access, _ in accesses(leaf)
        )
        step = count // extent if repeated else width(loop.body, loop.binding)
        share = Share(loop.binding, number // step, step, extent)
        slots = {**place.slots, loop.binding: (number % step, step)}
        return self.trees(loop.body, _Place(slots, {**place.shares, loop.var: share}, place.path))

    def _leaf(self, leaf: Leaf, place: _Place) -> Leaf:
        values = {var: share.value for var, share in place.shares.items()}
        if isinstance(leaf, Issue):
            threaded = any(share.binding is Binding.THREAD for share in place.shares.values())
            if leaf.together and threaded and not leaf.passive:
                _require_all_threads(leaf, place)
            runs = self._runs(leaf, place) if threaded and not leaf.together else ALWAYS
            return replace(leaf, guard=leaf.guard & runs).substituted(values)
        _require_apart(leaf, place)
        across = {var: share for var, share in place.shares.items() if var in leaf.reduced and share.extent > 1}
        reduced = leaf.reduced.difference(values)
        if not across:
            return replace(leaf, guard=leaf.guard & self._runs(leaf, place), reduced=reduced).substituted(values)
        span = place.path[next(n for n, loop in enumerate(place.path) if loop.var in leaf.reduced) :]
        start, update, finish = exchanged(leaf, span, place.shares, self._runs(leaf, place), self._team)
        self._before.setdefault(span[0], []).extend(start)
        self._after.setdefault(span[0], []).extend(finish)
        return update

    def _runs(self, leaf: Leaf, place: _Place) -> Guard:
        """The workers that run a leaf: one for each copy of what it writes."""
        kinds = SHARERS[leaf.targets[0].memory]
        spare = [-place.slots[kind][0] for kind in kinds]
        return Guard.of([*(c for s in place.shares.values() if s.binding in kinds for c in s.runs.conditions), *spare])


def _require_apart(leaf: Leaf, place: _Place) -> None:
    target = leaf.targets[0]
    known = Read(target, leaf.indices).variables | leaf.reduced
    for var, share in place.shares.items():
        if share.binding in SHARERS[target.memory] and share.extent > 1 and var not in known:
            raise ScheduleError(f"the iterations of {var.name} would race: each writes the same part of {target.name}")


def _require_all_threads(leaf: Leaf, place: _Place) -> None:
    threads = [share for share in place.shares.values() if share.binding is Binding.THREAD]
    if place.slots[Binding.THREAD][1] != 1 or not all(share.runs.always for share in threads):
        raise ScheduleError(f"the atom of {leaf.name} needs every thread of the block: make no other nest wider")


def distributed(trees: Sequence[Tree], team: Team) -> tuple[Tree, ...]:
    """The trees with no thread or cluster loop, and with no reduction across workers."""
    numbers = zip(WORKERS, (team.thread, team.rank), strict=True)
    return _Distribution(team).trees(trees, _Place({kind: (v.index, greatest(v.extent)) for kind, v in numbers}))
