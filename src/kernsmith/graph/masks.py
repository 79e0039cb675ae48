"""Puts the masks that exporters write into attention in the forms that can be streamed."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import permutations

from kernsmith.graph.access import is_contraction, is_map, long_axes
from kernsmith.graph.rewriting import consumers, producers, product_of, spliced, without_dead_code
from kernsmith.ir.expr import (
    Apply,
    Const,
    Expr,
    Holds,
    Op,
    Read,
    Tensor,
    apply,
    cast,
    factors,
    reads,
    select,
    substituted,
    without_float_casts,
)
from kernsmith.ir.graph import Graph
from kernsmith.ir.index import Var
from kernsmith.ir.stage import Node, Stage


def with_masks_streamable(graph: Graph) -> Graph:
    return _with_masks_selected(_with_masked_rows_last(graph))


def _with_masked_rows_last(graph: Graph) -> Graph:
    """Exporters write `where(isnan(p), 0, p) @ v`, with a test between the softmax and the product.

    A row of `p` is NaN throughout if its maximum is not finite, and else nowhere, so the test can come last.
    """
    makers = producers(graph.nodes)
    nodes = [new for old in graph.nodes for new in (_repaired_last(old, makers) if is_contraction(old) else [old])]
    return without_dead_code(replace(graph, nodes=tuple(nodes)))


def _repaired_last(stage: Stage, makers: Mapping[Tensor, Node]) -> list[Node]:
    (result,), (term, *others) = stage.outputs, long_axes(stage.reduce_axes)
    first, *rest = factors(stage.values[0])
    softmax = _Softmax(makers, term)
    match softmax.opened(first):
        case Apply(Op.SELECT, (test, Const(0), share)) if not others:
            if softmax.opened(test) == apply(Op.NE, share, share) and (found := softmax.score_and_peak(share)):
                _, peak = found
                total = Tensor(result.name, result.shape, result.dtype)
                product = replace(stage, outputs=(total,), values=(product_of([cast(share, first.dtype), *rest]),))
                is_finite = apply(Op.LT, apply(Op.ABS, peak), Const(math.inf, peak.dtype))
                kept = Read(total, tuple(axis.index for axis in stage.axes))
                return [product, Stage((result,), stage.axes, (select(is_finite, kept, Const(0, result.dtype)),))]
    return [stage]


def _with_masks_selected(graph: Graph) -> Graph:
    """Where positions decide whether minus infinity is added to a score, select it, so that blocks can be skipped.

    That hides a NaN under the mask. Done here, it does so in the task itself, and therefore under every schedule.
    """
    makers, readers = producers(graph.nodes), consumers(graph.nodes)
    replacements: dict[Node, Sequence[Node]] = {}
    for product in filter(is_contraction, graph.nodes):
        for term in long_axes(product.reduce_axes)[:1]:
            match _Softmax(makers, term).score_and_peak(factors(product.values[0])[0]):
                case score, peak if isinstance(score := without_float_casts(score), Read):
                    peaks = {access.tensor for access in reads(peak)}
                    private = all(peaks & {*node.operands, *node.outputs} for node in readers[score.tensor])
                    if private and score.tensor not in graph.outputs and is_map(maker := makers.get(score.tensor)):
                        replacements[maker] = [replace(maker, values=(_mask_selected(maker.values[0]),))]
    return spliced(graph, replacements)


def _mask_selected(value: Expr) -> Expr:
    total, lowest = without_float_casts(value), Const(-math.inf, value.dtype)
    for score, mask in permutations(total.args) if isinstance(total, Apply) and total.op is Op.ADD else ():
        match without_float_casts(mask):
            case Apply(Op.SELECT, (Holds() as seen, Const(0), Const(lowest.value))):
                return select(seen, cast(score, value.dtype), lowest)
            case Apply(Op.SELECT, (Holds() as hidden, Const(lowest.value), Const(0))):
                return select(apply(Op.NOT, hidden), cast(score, value.dtype), lowest)
    return value


class _Softmax:
    """Recognises a softmax along the axis `term`."""

    def __init__(self, makers: Mapping[Tensor, Node], term: Var) -> None:
        self._makers, self._term = makers, term

    def opened(self, value: Expr) -> Expr:
        """The operation that gives a value, seen through stored maps and casts between floats."""
        while True:
            match value := without_float_casts(value):
                case Read(tensor, _, guard) if guard.always and is_map(maker := self._makers.get(tensor)):
                    value = maker.value_at(value)
                case _:
                    return value

    def score_and_peak(self, share: Expr) -> tuple[Expr, Expr] | None:
        """`x` and `max(x)`, if the value is `exp(x - max(x)) / sum(exp(x - max(x)))`."""
        match self.opened(share):
            case Apply(Op.DIV, (weight, total)):
                pass
            case Apply(Op.MUL, (weight, inverse)):
                match self.opened(inverse):
                    case Apply(Op.DIV, (Const(1), total)):
                        pass
                    case _:
                        return None
            case _:
                return None
        match self.opened(weight):
            case Apply(Op.EXP, (exponent,)) if self._folds(total, Op.ADD, weight):
                match self.opened(exponent):
                    case Apply(Op.SUB, (score, peak)) if self._folds(peak, Op.MAX, score):
                        return score, peak
        return None

    def _folds(self, result: Expr, op: Op, element: Expr) -> bool:
        """Whether one value is the reduction of another along the axis."""
        access = self.opened(result)
        if not isinstance(access, Read) or not access.guard.always or self._term in access.variables:
            return False
        stage = self._makers.get(access.tensor)
        if not isinstance(stage, Stage) or stage.reducer is None or stage.reducer.op is not op:
            return False
        axis, *others = long_axes(stage.reduce_axes)
        places = {**dict(zip(stage.axes, access.indices, strict=True)), axis: self._term.index}
        is_same_row = not others and axis.extent == self._term.extent
        return is_same_row and self.opened(substituted(stage.values[0], places)) == self.opened(element)
