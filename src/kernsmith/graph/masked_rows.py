"""Moving the repair of a softmax's wholly masked rows behind the product that follows it.

Exporters write `where(isnan(p), 0, p) @ v`. With the test between the softmax and the product, the two cannot be
streamed. A row of `p` is NaN throughout if its maximum is not finite, and else nowhere, so the test can come last.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from kernsmith.graph.access import is_contraction, is_map, long_axes
from kernsmith.graph.rewriting import producers, product_of, without_dead_code
from kernsmith.ir.expr import Apply, Const, Expr, Op, Read, Tensor, apply, cast, factors, select, substituted
from kernsmith.ir.graph import Graph
from kernsmith.ir.index import Var
from kernsmith.ir.stage import Node, Stage


def with_masked_rows_last(graph: Graph) -> Graph:
    makers = producers(graph.nodes)
    nodes = [new for old in graph.nodes for new in (_repaired_last(old, makers) if is_contraction(old) else [old])]
    return without_dead_code(replace(graph, nodes=tuple(nodes)))


def _repaired_last(stage: Stage, makers: Mapping[Tensor, Node]) -> list[Node]:
    (result,), (term, *others) = stage.outputs, long_axes(stage.reduce_axes)
    first, *rest = factors(stage.values[0])
    softmax = _Softmax(makers, term)
    match softmax.opened(first):
        case Apply(Op.SELECT, (test, Const(0), share)) if not others:
            if softmax.opened(test) == apply(Op.NE, share, share) and (peak := softmax.peak_of(share)) is not None:
                total = Tensor(result.name, result.shape, result.dtype)
                product = replace(stage, outputs=(total,), values=(product_of([cast(share, first.dtype), *rest]),))
                is_finite = apply(Op.LT, apply(Op.ABS, peak), Const(math.inf, peak.dtype))
                kept = Read(total, tuple(axis.index for axis in stage.axes))
                return [product, Stage((result,), stage.axes, (select(is_finite, kept, Const(0, result.dtype)),))]
    return [stage]


class _Softmax:
    """Recognises a softmax along the axis `term`."""

    def __init__(self, makers: Mapping[Tensor, Node], term: Var) -> None:
        self._makers, self._term = makers, term

    def opened(self, value: Expr) -> Expr:
        """The operation that gives a value, seen through stored maps and casts between floats."""
        while True:
            match value:
                case Apply(Op.CAST, (inner,), dtype) if dtype.is_float and inner.dtype.is_float:
                    value = inner
                case Read(tensor, _, guard) if guard.always and is_map(maker := self._makers.get(tensor)):
                    value = maker.value_at(value)
                case _:
                    return value

    def peak_of(self, share: Expr) -> Expr | None:
        """The row's maximum, if the value is `exp(x - max(x)) / sum(exp(x - max(x)))`."""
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
                        return peak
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
