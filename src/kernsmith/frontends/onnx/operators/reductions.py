"""Reductions, running totals, rankings and softmax."""

from __future__ import annotations

from collections.abc import Callable

from kernsmith import ops
from kernsmith.frontends.onnx.registry import Ints, Node, Sizes, operator
from kernsmith.lang import Tensor
from kernsmith.ops.arguments import Axes, axis_of


def _log_sum(x: Tensor, axis: Axes, keepdims: bool, name: str) -> Tensor:
    return ops.cast(ops.log(ops.sum(ops.cast(x, x.dtype.arithmetic), axis, keepdims, name=name), name=name), x.dtype)


def _sum_square(x: Tensor, axis: Axes, keepdims: bool, name: str) -> Tensor:
    squares = ops.square(ops.cast(x, x.dtype.arithmetic), name=name)
    return ops.cast(ops.sum(squares, axis, keepdims, name=name), x.dtype)


def _reduction(kind: str, function: Callable[..., Tensor]) -> None:
    @operator(kind)
    def translate(x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        over = axes or ([] if noop_with_empty_axes else None)
        return function(x, axis=over, keepdims=bool(keepdims), name=kind.lower())


_reduction("ReduceL1", lambda x, **options: ops.norm(x, 1, **options))
_reduction("ReduceL2", ops.norm)
_reduction("ReduceLogSum", _log_sum)
_reduction("ReduceLogSumExp", ops.logsumexp)
_reduction("ReduceMax", ops.max)
_reduction("ReduceMean", ops.mean)
_reduction("ReduceMin", ops.min)
_reduction("ReduceProd", ops.prod)
_reduction("ReduceSum", ops.sum)
_reduction("ReduceSumSquare", _sum_square)


@operator("ArgMax")
def argmax(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return ops.argmax(x, axis, bool(keepdims), bool(select_last_index))


@operator("ArgMin")
def argmin(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return ops.argmin(x, axis, bool(keepdims), bool(select_last_index))


@operator("TopK")
def top_k(x: Tensor, k: Sizes | int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    # A sorted result is also a right unsorted one.
    (count,) = [k] if isinstance(k, int) else k
    return ops.top_k(x, count, axis, bool(largest))


@operator("CumSum")
def cumsum(x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return ops.cumsum(x, axis, bool(exclusive), bool(reverse))


@operator("CumProd")
def cumprod(x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return ops.cumprod(x, axis, bool(exclusive), bool(reverse))


def _row_axes(x: Tensor, axis: int | None, node: Node) -> list[int]:
    """Before opset 13, a row is everything from `axis` on."""
    if node.opset >= 13:
        return [axis_of(-1 if axis is None else axis, x.ndim)]
    return list(range(axis_of(1 if axis is None else axis, x.ndim), x.ndim))


@operator("Softmax")
def softmax(x: Tensor, *, node: Node, axis: int | None = None) -> Tensor:
    return ops.softmax(x, _row_axes(x, axis, node))


@operator("LogSoftmax")
def log_softmax(x: Tensor, *, node: Node, axis: int | None = None) -> Tensor:
    return ops.log_softmax(x, _row_axes(x, axis, node))


@operator("Hardmax")
def hardmax(x: Tensor, *, node: Node, axis: int | None = None) -> Tensor:
    axes = _row_axes(x, axis, node)
    rows = ops.flatten(x, axes[0], axes[-1])
    marks = ops.one_hot(ops.argmax(rows, axes[0]), rows.shape[axes[0]], axis=axes[0], dtype=x.dtype, name="hardmax")
    return ops.reshape(marks, x.shape)
