"""Turns loops and plain leaves into statements: flat addresses, tight bounds, peeled borders, and unrolling last."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from kernsmith.ir.errors import ScheduleError
from kernsmith.ir.expr import Const, Expr, Holds, Read, Rewriter, holds, substituted
from kernsmith.ir.guard import ALWAYS, Guard
from kernsmith.ir.index import Index, Var, flattened
from kernsmith.ir.kernel import For, If, Statement, Store
from kernsmith.ir.program import Binding, Leaf, Loop, Path, Tree
from kernsmith.ir.size import greatest
from kernsmith.lower.arithmetic import Arithmetic
from kernsmith.lower.peeling import cuts, guards_in, interior_tests
from kernsmith.lower.prefetches import prefetches

MAX_STORES = 20_000


@dataclass(frozen=True)
class Context:
    """What is known at a place in a kernel."""

    path: Path = ()
    unrolled: dict[Var, Index] = field(default_factory=dict)
    known: Guard = ALWAYS
    # What `known` leaves of each guard. Every copy of an unrolled loop asks again, so a kernel's contexts share it.
    residues: dict[tuple[Guard, Guard], Guard] = field(default_factory=dict)

    def inside(self, loop: Loop) -> Context:
        return Context((*self.path, loop), self.unrolled, self.known, self.residues)

    def at(self, var: Var, value: Index | int) -> Context:
        """In the code of one iteration of a loop."""
        return Context(self.path, {**self.unrolled, var: Index.of(value)}, self.known, self.residues)

    def knowing(self, guard: Guard) -> Context:
        return self if guard.always else Context(self.path, self.unrolled, self.known & guard, self.residues)

    def remaining(self, guard: Guard) -> Guard:
        """What must still be tested here."""
        guard = self._residue(guard)
        return guard if guard.variables.isdisjoint(self.unrolled) else self._residue(guard.substituted(self.unrolled))

    def _residue(self, guard: Guard) -> Guard:
        if guard.always or self.known.always:
            return guard
        if (residue := self.residues.get((guard, self.known))) is None:
            residue = self.residues[guard, self.known] = guard.given(self.known)
        return residue


class Statements:
    """Lowers the serial, unrolled and vector loops of one kernel."""

    def __init__(self, arithmetic: Arithmetic, tails_apart: bool = False) -> None:
        """With `tails_apart`, a peeled loop is cut into several, with its tail and its borders between them."""
        self._tails_apart = tails_apart
        self._arithmetic = arithmetic
        self._templates: dict[tuple[Leaf, Var | None, Guard], tuple[Guard, Store, bool]] = {}
        self._needs: dict[Loop, Guard] = {}
        self._stores = 0

    def sequence(self, trees: Sequence[Tree], context: Context) -> tuple[Statement, ...]:
        return tuple(statement for tree in trees for statement in self.tree(tree, context))

    def tree(self, tree: Tree, context: Context) -> tuple[Statement, ...]:
        if isinstance(tree, Leaf):
            return self._store(tree, None, context)
        if tree.var.extent == 0:
            return ()
        if tree.var.extent == 1 and tree.binding in (Binding.SERIAL, Binding.UNROLLED, Binding.VECTOR):
            return self.body(tree, context.inside(tree))
        match tree:
            case Loop(_, _, Binding.SERIAL):
                return self._serial(tree, context.inside(tree))
            case Loop(var, _, Binding.UNROLLED):
                copies = (context.inside(tree).at(var, value) for value in range(greatest(var.extent)))
                return tuple(statement for copy in copies for statement in self.body(tree, copy))
            case Loop(var, (Leaf() as leaf,), Binding.VECTOR):
                return self._store(leaf, var, context)
            case Loop(_, _, Binding.VECTOR):
                raise ScheduleError(f"the vector loop {tree.name} must be innermost, and hold one stage")
        raise ScheduleError(f"the {tree.binding.value} loop {tree.name} cannot run here: such loops go outermost")

    def _serial(self, loop: Loop, context: Context) -> tuple[Statement, ...]:
        """A loop over only the iterations in which something happens."""
        var = loop.var
        needed = context.remaining(self._needed(loop))
        outside, inside = needed.separated({var})
        limits = [(c, step) for c in inside.conditions if isinstance(step := c.stride(var), int)]
        starts = tuple((step - 1 - (c - var.index * step)) // step for c, step in limits if step > 0)
        stops = tuple((c - var.index * step) // -step + 1 for c, step in limits if step < 0)
        running = context.knowing(outside & Guard(tuple(c for c, _ in limits)))
        marks = cuts(loop, running.remaining, context.unrolled) if self._tails_apart and loop.peeled else []
        pieces: list[Statement] = []
        for low, high in pairwise([None, *marks, None]):
            lows, highs = ([] if end is None else [end] for end in (low, high))
            within = Guard.of([*(var.index - end for end in lows), *(end - 1 - var.index for end in highs)])
            if running.remaining(within).never:
                continue
            if low is not None and high == low + 1:
                exists = context.remaining(Guard.inside(lows, [var.extent]))
                pieces += conditional(exists, self.body(loop, context.at(var, low).knowing(outside & exists)))
            elif body := self.body(loop, running.knowing(within)):
                pieces.append(For(var, body, (*starts, *lows), (*stops, *highs)))
        return conditional(outside, tuple(pieces))

    def body(self, loop: Loop, context: Context) -> tuple[Statement, ...]:
        """One iteration of a loop, in a context inside it."""
        needed = context.remaining(self._needed(loop))
        if needed.never:
            return ()
        context = context.knowing(needed)
        tests = interior_tests(loop, context.remaining) if loop.peeled else []
        hints = prefetches(loop, context.path, context.known, context.unrolled)
        return conditional(needed, (*hints, *self._versions(loop.body, tests, context)))

    def _versions(self, body: Sequence[Tree], tests: Sequence[Guard], context: Context) -> tuple[Statement, ...]:
        """A copy of the body for each outcome of the tests, lowered knowing that outcome."""
        if not tests:
            return self.sequence(body, context)
        test = context.remaining(tests[0])
        if test.always or test.never:
            return self._versions(body, tests[1:], context)
        failed = Guard.of([-1 - test.conditions[0]]) if len(test.conditions) == 1 else ALWAYS
        return (If(test, *(self._versions(body, tests[1:], context.knowing(known)) for known in (test, failed))),)

    def _needed(self, loop: Loop) -> Guard:
        """A guard without which an iteration of the loop does nothing."""
        if loop not in self._needs:
            common = Guard.common(
                [c.guard if isinstance(c, Leaf) else self._needed(c).somewhere({c.var}) for c in loop.body]
            ).conditions
            # A gathered index may be read from a tensor that the iteration itself fills.
            self._needs[loop] = Guard(tuple(c for c in common if not Holds(Guard((c,))).children))
        return self._needs[loop]

    def _store(self, leaf: Leaf, lane: Var | None, context: Context) -> tuple[Statement, ...]:
        self._stores += 1
        if self._stores > MAX_STORES:
            raise ScheduleError(f"unrolling makes more than {MAX_STORES} statements around {leaf.name}; unroll less")
        # Facts about unrolled loops differ from copy to copy; the template is for all of them.
        key = leaf, lane, context.known
        if key not in self._templates:
            self._templates[key] = self._template(leaf, lane, context.known)
        guard, store, guarded = self._templates[key]
        guard, mask = context.remaining(guard), context.remaining(store.mask)
        if guard.never or mask.never:
            return ()
        values = tuple(substituted(value, context.unrolled) for value in store.values)
        if guarded:
            values = tuple(map(_assuming(context.known & guard), values))
        return conditional(
            guard, (Store(store.buffers, store.address.substituted(context.unrolled), values, lane, mask),)
        )

    def _template(self, leaf: Leaf, lane: Var | None, known: Guard) -> tuple[Guard, Store, bool]:
        """A leaf's guard, its store before unrolling, and whether that still holds guards."""
        uniform, mask = leaf.guard.given(known).separated({lane} if lane else set())
        uniform &= mask.somewhere({lane} if lane else set()).given(known)

        def flat(node: Expr) -> Expr:
            # A selection may have folded into a read that is flat already.
            if isinstance(node, Read) and len(node.indices) == len(node.tensor.shape):
                address = flattened(node.indices, node.tensor.shape)
                guard = node.guard
                # A masked lane computes nonsense, which is harmless as long as it loads nothing from outside.
                if mask.variables & (address.variables | guard.variables) and not address.within(node.tensor.size):
                    guard &= mask if lane in address.variables else Guard.inside([address], [node.tensor.size])
                node = Read(node.tensor, (address,), guard, node.fill)
            return _assumed(node, known)

        flatten = Rewriter(flat)
        leaf = replace(leaf, guard=ALWAYS).rewritten(flatten)
        values = tuple(self._arithmetic.stored(v, t.dtype) for v, t in zip(leaf.values, leaf.targets, strict=True))
        address = self._arithmetic.index(flattened(leaf.indices, leaf.targets[0].shape))
        uniform, mask = (self._arithmetic.guard(flatten.guard(guard)) for guard in (uniform, mask))
        return uniform, Store(leaf.targets, address, values, lane, mask), bool(guards_in(*values))


def conditional(guard: Guard, body: tuple[Statement, ...]) -> tuple[Statement, ...]:
    if guard.never or not body:
        return ()
    return body if guard.always else (If(guard, body),)


def _assumed(node: Expr, known: Guard) -> Expr:
    if isinstance(node, Holds):
        return holds(node.guard.given(known))
    if isinstance(node, Read) and not node.guard.always:
        guard = node.guard.given(known)
        return Const(node.fill, node.dtype) if guard.never else replace(node, guard=guard)
    return node


def _assuming(known: Guard) -> Rewriter:
    return Rewriter(lambda node: _assumed(node, known))
