"""Finds the iterations of a peeled loop in which its guards are settled."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from kernsmith.ir.expr import Expr, Holds, Read, walk
from kernsmith.ir.guard import ALWAYS, Guard
from kernsmith.ir.index import ZERO, Index, Substitution
from kernsmith.ir.program import MAX_TAIL_LENGTHS, Binding, Leaf, Loop, Path, descend
from kernsmith.ir.size import ceil_div, greatest

MAX_TAILS = 2  # Each doubles the code of a peeled loop.
MAX_CUTS = 40
_WIDEST_BORDER = 2  # Iterations, each of which gets code of its own.

Remaining: TypeAlias = Callable[[Guard], Guard]  # What must still be tested, given what is known around the loop.


class _Edge(NamedTuple):
    """A condition inside a loop, the loops between them, and a test for the iterations in which it cannot fail."""

    condition: Index
    path: Path
    test: Guard
    is_tail: bool  # It masks a stage. Otherwise it is a border, which masks a read.

    @property
    def among_lanes(self) -> bool:
        return any(loop.binding is Binding.VECTOR and loop.var in self.condition.variables for loop in self.path)


def guards_in(*values: Expr) -> list[Guard]:
    return [node.guard for node in walk(*values) if isinstance(node, Read | Holds) and not node.guard.always]


def _edges(loop: Loop, remaining: Remaining) -> Iterator[_Edge]:
    for leaf, path in descend(loop.body):
        if not isinstance(leaf, Leaf):
            continue
        # A serial loop simply stops at its tail, and a peeled one deals with its own.
        expanded = {inner.var for inner in path if inner.binding is not Binding.SERIAL}
        later = {inner.var for inner in path if inner.peeled}
        for guard in (leaf.guard, *guards_in(*leaf.values)):
            for condition in guard.conditions:
                test = remaining(Guard((condition,)).everywhere({inner.var for inner in path}))
                if test.always or test.never or Holds(test).children or condition.variables & later:
                    continue
                if guard is not leaf.guard or condition.variables & expanded:
                    yield _Edge(condition, path, test, guard is leaf.guard)


def cuts(loop: Loop, remaining: Remaining, unrolled: Substitution) -> list[Index]:
    """Rising values of the counter that set apart each iteration with a tail, or with a border among its lanes.

    Masks are constant in such an iteration, and between two of them each piece of a concatenation is a plain read.
    """
    found: list[Index] = []
    for edge in _edges(loop, remaining):
        condition = edge.condition.substituted(unrolled)
        fixed, inner = condition.separated({inner.var for inner in edge.path})
        (low, high), step = inner.bounds, fixed.stride(loop.var)
        if not (isinstance(step, int) and step and (edge.is_tail or edge.among_lanes)):
            continue
        slack, width = fixed + low - loop.var.index * step, greatest(ceil_div(high - low, abs(step)))
        is_exact = all(isinstance(c, int) and c % step == 0 for c in slack.terms.values())
        if is_exact and isinstance(slack.offset, int) and width <= _WIDEST_BORDER:
            first = -(slack // step) - width if step > 0 else slack // -step + 1
            found += [first + n for n in range(width + 1)]
    # Only values that move together with the outer loops have a known order.
    alike = {cut for cut in (*found, ZERO) if found and cut.terms == found[0].terms}
    return sorted(alike, key=lambda cut: greatest(cut.offset))[:MAX_CUTS]


def interior_tests(loop: Loop, remaining: Remaining) -> list[Guard]:
    """Tests that tell the iterations in which guards cannot fail: one for each tail, and one for all borders."""
    tails: dict[Guard, list[Guard]] = {}
    borders = ALWAYS
    for edge in _edges(loop, remaining):
        if edge.is_tail:
            tails[edge.test] = tails.get(edge.test) or _shorter_tails(edge.condition, edge.path)
        elif loop.var in edge.test.variables or loop.var.extent == 1:
            borders &= edge.test
    return [*(test for tail in list(tails)[:MAX_TAILS] for test in (tail, *tails[tail])), borders]


def _shorter_tails(condition: Index, path: Path) -> list[Guard]:
    """Tests that tell each length of a run-time tail, where a few unrolled rows would be tested at every step."""
    cut = [inner for inner in path if inner.var in condition.variables]
    if isinstance(condition.offset, int) or len(cut) != 1 or not any(x.binding is Binding.SERIAL for x in path):
        return []
    var = cut[0].var
    if cut[0].binding is not Binding.UNROLLED or greatest(var.extent) > MAX_TAIL_LENGTHS or condition.stride(var) != -1:
        return []
    return [Guard.of([condition.substituted({var: Index.of(row)})]) for row in range(greatest(var.extent) - 2, 0, -1)]
