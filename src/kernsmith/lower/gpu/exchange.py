"""Reductions across workers: each folds its own terms in registers, and then all exchange their partial results.

The order is fixed, so every run gives the same bits, and every worker ends with the whole result.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from kernsmith.ir.errors import ScheduleError
from kernsmith.ir.expr import Expr, Memory, Read, Tensor, read
from kernsmith.ir.guard import Guard
from kernsmith.ir.index import ZERO, Index, Var
from kernsmith.ir.kernel import Shuffle
from kernsmith.ir.program import Binding, Leaf, Loop, Path, Tree, rewrapped
from kernsmith.ir.size import greatest
from kernsmith.lower.gpu.effects import Issue, uniform

MAX_RADIX = 16  # Partial results that one thread reads from shared memory between two barriers.
WORKERS = (Binding.THREAD, Binding.CLUSTER)
# The kinds of worker that see one copy of a tensor, and of which just one must write each element.
SHARERS = {Memory.GLOBAL: WORKERS, Memory.SHARED: (Binding.THREAD,), Memory.REGISTER: ()}


@dataclass(frozen=True)
class Team:
    """The workers of one block: its threads, and the blocks of its cluster."""

    thread: Var
    rank: Var
    warp: int


@dataclass(frozen=True)
class Share:
    """A loop's place in a worker's number: `digit` rises once in `step` workers, and may pass the loop's extent."""

    binding: Binding
    digit: Index
    step: int
    extent: int

    @property
    def value(self) -> Index:
        return self.digit % self.extent

    @property
    def runs(self) -> Guard:
        return Guard.of([self.extent - 1 - self.digit])


def exchanged(
    leaf: Leaf, span: Path, shares: Mapping[Var, Share], writes: Guard, team: Team
) -> tuple[Sequence[Tree], Leaf, Sequence[Tree]]:
    """What goes before a reduction's loops, in place of its leaf, and after them. `writes` picks its writers."""
    assert leaf.reducer is not None
    values = {var: share.value for var, share in shares.items()}
    across = [share for var, share in shares.items() if var in leaf.reduced and share.extent > 1]
    spatial = [Loop(x.var, (), x.binding) for x in span if x.var not in leaf.reduced and x.var not in shares]
    if not all(isinstance(loop.var.extent, int) for loop in spatial):
        raise ScheduleError(f"{leaf.name} is reduced across threads around a loop of run-time length: reorder them")
    elements = leaf.guard.separated(leaf.reduced)[0].substituted(values)
    anywhere = uniform(leaf.guard.separated(leaf.reduced)[0].somewhere(set(shares)), {x.var for x in span})
    partial = _Partial(leaf, spatial, anywhere, team)

    leaf = leaf.substituted(values)
    for share in shares.values():
        leaf = replace(leaf, guard=leaf.guard & share.runs) if share in across else leaf
    update = replace(
        leaf,
        targets=partial.tensors,
        indices=partial.slot,
        reduced=leaf.reduced.difference(shares),
        initial=partial.values,
    )
    writes &= Guard.of(-share.digit for share in across if share.binding in SHARERS[leaf.targets[0].memory])
    total = partial.reducer.combined(leaf.initial, partial.values) if leaf.initial else partial.values
    final = Leaf(leaf.name, leaf.targets, leaf.indices, total, elements & writes)
    rounds = [tree for share in reversed(across) for tree in partial.rounds(share)]
    start = rewrapped(spatial, partial.assigned(partial.reducer.identities))
    return start, update, (*rounds, *rewrapped(spatial, final))


class _Partial:
    """A worker's partial results, one for each iteration of the `spatial` loops."""

    def __init__(self, leaf: Leaf, spatial: Sequence[Loop], guard: Guard, team: Team) -> None:
        assert leaf.reducer is not None
        self.reducer, self._leaf, self._guard, self._team = leaf.reducer, leaf, guard, team
        self._loops = [replace(x, binding=Binding.UNROLLED) if x.binding is Binding.VECTOR else x for x in spatial]
        self._shape = tuple(greatest(loop.var.extent) for loop in spatial)
        self.slot = tuple(loop.var.index for loop in spatial)
        self.tensors = self._tensors("partial", self._shape, Memory.REGISTER)
        self.values = tuple(Read(tensor, self.slot) for tensor in self.tensors)

    def _tensors(self, suffix: str, shape: tuple[int, ...], memory: Memory) -> tuple[Tensor, ...]:
        return tuple(Tensor(f"{t.name}_{suffix}", shape, t.dtype, memory) for t in self._leaf.targets)

    def assigned(self, values: Sequence[Expr]) -> Leaf:
        return Leaf(self._leaf.name, self.tensors, self.slot, tuple(values), self._guard)

    def rounds(self, share: Share) -> Iterator[Tree]:
        """Fold over one loop's workers: by shuffles within a warp, and through shared memory beyond."""
        thread, warp = self._team.thread, self._team.warp
        digit, step, extent = share.digit, share.step, share.extent
        if share.binding is Binding.CLUSTER or not share.runs.always:
            yield from self._through_memory(share)
            return
        whole_warps = greatest(thread.extent) % warp == 0
        while extent > 1:
            if whole_warps and extent % 2 == 0 and warp % (2 * step) == 0 and digit % 2 == thread.index // step % 2:
                radix = 2
                yield from self._shuffled(step)
            else:
                radix = next((n for n in range(MAX_RADIX, 1, -1) if extent % n == 0), extent)
                yield from self._through_memory(Share(share.binding, digit % radix, step, radix))
            digit, step, extent = digit // radix, step * radix, extent // radix

    def _shuffled(self, distance: int) -> tuple[Tree, ...]:
        others = [Read(tensor, ()) for tensor in self._tensors("other", (), Memory.REGISTER)]
        moves = [
            Issue(self._leaf.name, (new.tensor,), (), (new, own), self._guard, effect=Shuffle(distance), together=True)
            for new, own in zip(others, self.values, strict=True)
        ]
        return rewrapped(self._loops, *moves, self.assigned(self.reducer.combined(self.values, others)))

    def _through_memory(self, share: Share) -> tuple[Tree, ...]:
        thread, rank = self._team.thread, self._team.rank
        workers = [thread] if share.binding is Binding.THREAD else [rank, thread]
        shape = (*(greatest(var.extent) for var in workers[:-1]), *self._shape, greatest(thread.extent))
        posted = self._tensors("posted", shape, Memory.SHARED)

        def place(moved: Index) -> tuple[Index, ...]:
            numbers = [workers[0].index + moved, thread.index]
            return (*numbers[: len(workers) - 1], *self.slot, numbers[len(workers) - 1])

        peer = Var("peer", share.extent)
        found = place((peer.index - share.digit) * share.step)
        terms = tuple(read(tensor, found) for tensor in posted)
        fold = replace(self.assigned(terms), reducer=self.reducer, reduced=frozenset([peer]))
        folding = Loop(peer, (fold,), Binding.UNROLLED if share.extent <= MAX_RADIX else Binding.SERIAL)
        post = Leaf(f"{self._leaf.name}_posted", posted, place(ZERO), self.values, self._guard)
        return (*rewrapped(self._loops, post), *rewrapped(self._loops, folding))
