"""Copying nodes, with new tensors and variables, at other sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from kernsmith.ir.expr import Expr, Gathered, Read, Tensor, gathered, read, rebuilt
from kernsmith.ir.guard import Guard
from kernsmith.ir.index import Digit, Index, Part, Var, linear
from kernsmith.ir.size import Dim, Extent, resized
from kernsmith.ir.stage import Node, Recurrence, Scatter, Stage


class Copier:
    """Replaces named sizes as it copies. `tensors` maps each tensor to its copy, and may be filled in beforehand."""

    def __init__(self, sizes: Mapping[Dim, Extent], tensor_type: type[Tensor] = Tensor) -> None:
        self._tensor_type = tensor_type
        self._sizes = sizes
        self._vars: dict[Var, Var] = {}
        self._exprs: dict[Expr, Expr] = {}
        self.tensors: dict[Tensor, Tensor] = {}

    def _extent(self, extent: Extent) -> Extent:
        return resized(extent, self._sizes)

    def _length(self, extent: Extent) -> Extent:
        length = self._extent(extent)
        return max(length, 0) if isinstance(length, int) else length

    def _axes(self, axes: Sequence[Var]) -> tuple[Var, ...]:
        for axis in axes:
            if axis not in self._vars:
                self._vars[axis] = Var(axis.name, self._length(axis.extent))
        return tuple(self._vars[axis] for axis in axes)

    def copies(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        for tensor in tensors:
            if tensor not in self.tensors:
                self.tensors[tensor] = self._tensor_type(
                    tensor.name, tuple(map(self._length, tensor.shape)), tensor.dtype
                )
        return tuple(self.tensors[tensor] for tensor in tensors)

    def _digit(self, digit: Digit) -> Index:
        match digit:
            case Part(form, divisor, modulus):
                quotient = self._index(form) // (self._extent(divisor) or 1)
                return quotient if modulus is None else quotient % (self._extent(modulus) or 1)
            case Gathered(value, extent, checked):
                return gathered(self._expr(value), self._extent(extent), checked)
        assert isinstance(digit, Var)
        return self._axes([digit])[0].index

    def _index(self, index: Index) -> Index:
        return linear([(self._digit(d), self._extent(c)) for d, c in index.terms.items()], self._extent(index.offset))

    def _guard(self, guard: Guard) -> Guard:
        return Guard.of(map(self._index, guard.conditions))

    def _expr(self, node: Expr) -> Expr:
        if node not in self._exprs:
            if isinstance(node, Read):
                indices = [self._index(index) for index in node.indices]
                (tensor,) = self.copies([node.tensor])
                self._exprs[node] = read(tensor, indices, self._guard(node.guard), node.fill)
            else:
                self._exprs[node] = rebuilt(node, self._expr, self._index)
        return self._exprs[node]

    def _stage(self, stage: Stage) -> Stage:
        values = tuple(map(self._expr, stage.values))
        return Stage(
            self.copies(stage.outputs), self._axes(stage.axes), values, self._axes(stage.reduce_axes), stage.reducer
        )

    def node(self, node: Node) -> Node:
        match node:
            case Stage():
                return self._stage(node)
            case Scatter(output, base, axes, indices, value, reducer, guard):
                result, source = self.copies([output, base])
                places = tuple(map(self._index, indices))
                return Scatter(result, source, self._axes(axes), places, self._expr(value), reducer, self._guard(guard))
            case Recurrence(outputs, axes, step, starts, steps, updates):
                firsts, others = tuple(map(self._stage, starts)), tuple(map(self._stage, steps))
                (time,) = self._axes([step])
                return Recurrence(self.copies(outputs), self._axes(axes), time, firsts, others, self.copies(updates))
