"""Values at import time: what a tensor holds when it depends only on constants and shapes.

Shape arithmetic is translated to stages like everything else. When an operator needs a value, such as a reshape's
sizes, those stages are evaluated here, and the ones that nothing else reads drop out of the module.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernsmith import lang
from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import Error
from kernsmith.ir.expr import Apply, Const, Expr, Gathered, Holds, IndexValue, Op, Read, Tensor, substituted, walk
from kernsmith.ir.guard import Guard
from kernsmith.ir.index import Index, Var
from kernsmith.ir.reference import fold
from kernsmith.ir.size import Extent, Size, at_most, ceil_div, least
from kernsmith.ir.stage import Node, Stage

LARGEST = 1 << 24  # Elements. Sizes and axes are tiny, and evaluating far more could exhaust the memory.


class NotKnown(Error):
    """A value that import needs is known only when the model runs."""


class KnownValues:
    """Evaluates tensors on demand, each once. An array that holds run-time sizes has NumPy's `object` type."""

    def __init__(self) -> None:
        self._arrays: dict[Tensor, NDArray[Any]] = {}

    def __call__(self, wanted: lang.Tensor) -> NDArray[Any]:
        pending = [wanted]
        while pending:
            tensor = pending[-1]
            if tensor in self._arrays:
                pending.pop()
            elif tensor.array is not None:
                self._arrays[tensor] = tensor.array
            elif tensor.scans:
                raise NotKnown("its shape or structure changes from one step of a loop to the next")
            elif tensor.node is None:
                raise NotKnown(
                    f"its shape or structure depends on the values of input {tensor.name!r}: give them in constants="
                )
            elif missing := [t for t in tensor.node.operands if t not in self._arrays and isinstance(t, lang.Tensor)]:
                pending.extend(missing)
            else:
                self._arrays.update(zip(tensor.node.outputs, self._evaluated(tensor.node), strict=True))
        return self._arrays[wanted]

    def _evaluated(self, node: Node) -> Sequence[NDArray[Any]]:
        if any(least(tensor.size) > LARGEST for tensor in node.outputs):
            raise NotKnown(f"its shape or structure depends on a tensor of more than {LARGEST:,} elements")
        operands = {tensor: self._arrays[tensor] for tensor in node.operands}
        static = not any(isinstance(extent, Size) for tensor in node.outputs for extent in tensor.shape)
        if static and not _mentions_sizes(node) and all(array.dtype != object for array in operands.values()):
            return fold([node], operands, node.outputs)
        if not (static and isinstance(node, Stage) and len(node.outputs) == 1):
            raise _undecided(node.outputs[0].name)
        array = np.empty(_counts(node.axes), object)
        for point in np.ndindex(array.shape):
            array[point] = self._element(node, point)
        symbolic = any(isinstance(element, Size | Ratio) for element in array.flat)
        return [array if symbolic else array.astype(node.outputs[0].dtype.numpy)]

    def _element(self, stage: Stage, point: tuple[int, ...]) -> Any:
        def term(rest: tuple[int, ...]) -> Any:
            where = dict(zip(stage.axes + stage.reduce_axes, map(Index.of, point + rest), strict=True))
            return self._scalar(substituted(stage.values[0], where))

        if stage.reducer is None:
            return term(())
        result = stage.reducer.identities[0].value
        for rest in itertools.product(*map(range, _counts(stage.reduce_axes))):
            result = _applied(stage.reducer.op, stage.outputs[0].dtype.is_float, [result, term(rest)])
        return result

    def _scalar(self, value: Expr) -> Any:
        match value:
            case Const(number):
                return number
            case IndexValue(index):
                return self._position(index)
            case Holds(guard):
                return self._holds(guard)
            case Read(tensor, indices, guard, fill):
                if not self._holds(guard):
                    return fill
                point = tuple(map(self._position, indices))
                if not any(isinstance(position, Size) for position in point):
                    return self._arrays[tensor].item(*point)
            case Apply(Op.SELECT, (condition, then, otherwise)):
                return self._scalar(then if self._scalar(condition) else otherwise)
            case Apply(op, args, dtype):
                numbers = list(map(self._scalar, args))
                if any(isinstance(number, Size | Ratio) for number in numbers):
                    if op is Op.CAST and dtype is DType.BOOL:
                        return _applied(Op.NE, False, [numbers[0], 0])
                    return _applied(op, dtype.is_float, numbers)
                plain = Apply(op, tuple(Const(n, arg.dtype) for n, arg in zip(numbers, args, strict=True)), dtype)
                result = Tensor("element", (), dtype)
                return fold([Stage((result,), (), (plain,))], {}, [result])[0].item()
        raise _undecided("an index")

    def _position(self, index: Index) -> Any:
        position = index.offset
        for digit, coefficient in index.terms.items():
            if not isinstance(digit, Gathered):
                raise _undecided("an index")
            value = self._scalar(digit.value)
            if not Index.of(value).within(digit.extent):
                raise Error(f"index {value} is outside an axis of size {digit.extent}")
            position += value * coefficient
        return position

    def _holds(self, guard: Guard) -> bool:
        return all(_ordered(0, self._position(condition)) for condition in guard.conditions)


@dataclass(frozen=True)
class Ratio:
    """A float that is a fraction of run-time sizes: exporters write a scaled size as `floor(size * 0.5)`."""

    numerator: Extent
    denominator: int

    @staticmethod
    def of(number: Any) -> Ratio:
        if isinstance(number, Ratio):
            return number
        return Ratio(number, 1) if isinstance(number, Size) else Ratio(*number.as_integer_ratio())


def _counts(axes: Sequence[Var]) -> list[int]:
    counts = [axis.extent for axis in axes if isinstance(axis.extent, int)]
    if len(counts) < len(axes):
        raise _undecided("a reduction")
    return counts


def _extents(node: Node) -> Iterator[Extent]:
    if isinstance(node, Stage):
        for part in walk(*node.values):
            for index in part.indices_used:
                yield from (index.offset, *index.terms.values(), *(var.extent for var in index.variables))


def _mentions_sizes(node: Node) -> bool:
    return any(isinstance(extent, Size) for extent in _extents(node))


def _undecided(what: str) -> Error:
    return NotKnown(f"{what} cannot be worked out for all run-time sizes: fix the sizes, or narrow their ranges")


def _ordered(low: Extent, high: Extent) -> bool:
    """Whether `low <= high`, if that is the same at all sizes."""
    if at_most(low, high) or at_most(high + 1, low):
        return at_most(low, high)
    raise _undecided(f"{low} <= {high}")


def _equal(left: Extent, right: Extent) -> bool:
    if left == right or at_most(left + 1, right) or at_most(right + 1, left):
        return left == right
    raise _undecided(f"{left} == {right}")


def _sorted(left: Extent, right: Extent) -> tuple[Extent, Extent]:
    return (right, left) if at_most(right, left) or not _ordered(left, right) else (left, right)


def _truncated(dividend: Extent, divisor: Extent) -> Extent:
    if not _ordered(0, divisor):
        return -_truncated(dividend, -divisor)
    return dividend // divisor if _ordered(0, dividend) else -(-dividend // divisor)


_ON_SIZES: dict[Op | None, Callable[..., Any]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.NEG: operator.neg,
    Op.FLOORDIV: operator.floordiv,
    Op.MOD: operator.mod,
    Op.DIV: _truncated,
    Op.REM: lambda a, b: a - _truncated(a, b) * b,
    Op.ABS: lambda a: _sorted(-a, a)[1],
    Op.MIN: lambda a, b: _sorted(a, b)[0],
    Op.MAX: lambda a, b: _sorted(a, b)[1],
    Op.LT: lambda a, b: _ordered(a + 1, b),
    Op.LE: _ordered,
    Op.EQ: _equal,
    Op.NE: lambda a, b: not _equal(a, b),
}


def _applied(op: Op | None, gives_float: bool, numbers: list[Any]) -> Any:
    """An element function of numbers that may hold run-time sizes."""
    if not gives_float and op in _ON_SIZES and all(isinstance(number, int | Size) for number in numbers):
        return _ON_SIZES[op](*numbers)
    match op, *map(Ratio.of, numbers):
        case Op.CAST, Ratio(a, b):
            return Ratio(a, b) if gives_float else _truncated(a, b)
        case Op.FLOOR | Op.CEIL, Ratio(a, b):
            return Ratio(a // b if op is Op.FLOOR else ceil_div(a, b), 1)
        case Op.ADD | Op.SUB, Ratio(a, b), Ratio(c, d):
            return Ratio(_ON_SIZES[op](a * d, c * b), b * d)
        case Op.MUL, Ratio(a, b), Ratio(c, d):
            return Ratio(a * c, b * d)
        case Op.DIV, Ratio(a, b), Ratio(int(c), d) if c > 0:
            return Ratio(a * d, b * c)
    raise _undecided(f"{op.name.lower() if op else 'a reduction'} of a size")
