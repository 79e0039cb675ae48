"""Evaluating expressions at many points at once."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kernsmith.ir.dtype import DType
from kernsmith.ir.expr import Apply, Const, Expr, Gathered, Holds, IndexValue, Number, Operand, Read, Tensor
from kernsmith.ir.guard import Guard
from kernsmith.ir.index import Digit, Index, Part, Var
from kernsmith.ir.reference.functions import Array, applied, widened
from kernsmith.ir.size import Dim, value_of


class Points:
    """The points at which each variable has the values of its array. The arrays broadcast against each other.

    `load(tensor, indices)` gives a tensor's elements, and `operands` fill the holes of a reducer's rule.
    """

    def __init__(
        self,
        coordinates: Mapping[Var, Any],
        sizes: Mapping[Dim, int],
        load: Callable[[Tensor, tuple[Array, ...]], Any] | None = None,
        operands: Sequence[Array] = (),
    ) -> None:
        self.sizes = sizes
        self._load = load
        self._operands = operands
        self._digits: dict[Digit, Any] = {var: values for var, values in coordinates.items()}
        self._values: dict[Expr, Array] = {}

    def index(self, index: Index) -> Array:
        total: Any = np.int64(value_of(index.offset, self.sizes))
        for digit, coefficient in index.terms.items():
            total = total + self._digit(digit) * value_of(coefficient, self.sizes)
        return np.asarray(total)

    def _digit(self, digit: Digit) -> Any:
        if digit not in self._digits:
            match digit:
                case Part(form, divisor, modulus):
                    part = self.index(form) // (value_of(divisor, self.sizes) or 1)
                    self._digits[digit] = part if modulus is None else part % (value_of(modulus, self.sizes) or 1)
                case Gathered(value, extent):
                    self._digits[digit] = np.clip(self.value(value), 0, max(value_of(extent, self.sizes) - 1, 0))
        return self._digits[digit]

    def guard(self, guard: Guard) -> Array:
        holds: Any = np.True_
        for condition in guard.conditions:
            holds = holds & (self.index(condition) >= 0)
        return np.asarray(holds)

    def value(self, node: Expr) -> Array:
        if (known := self._values.get(node)) is None:
            known = self._values[node] = self._evaluated(node)
        return known

    def _evaluated(self, node: Expr) -> Array:
        match node:
            case Const(value, dtype):
                return number(value, dtype)
            case Operand(position):
                return self._operands[position]
            case IndexValue(index):
                return self.index(index)
            case Holds(guard):
                return self.guard(guard)
            case Read():
                return widened(self.read(node), node.dtype)
        assert isinstance(node, Apply)
        return applied(node, [self.value(arg) for arg in node.args])

    def read(self, node: Read) -> Array:
        """The elements, in the type in which they are stored."""
        assert self._load is not None
        shape = [value_of(extent, self.sizes) for extent in node.tensor.shape]
        if 0 in shape:
            return number(node.fill, node.dtype)
        indices = tuple(map(self.index, node.indices))
        if node.guard.always:
            return np.asarray(self._load(node.tensor, indices))
        inside = tuple(np.clip(index, 0, extent - 1) for index, extent in zip(indices, shape, strict=True))
        elements = np.asarray(self._load(node.tensor, inside))
        with np.errstate(over="ignore"):
            return np.where(self.guard(node.guard), elements, number(node.fill, node.dtype).astype(elements.dtype))


def number(value: Number, dtype: DType) -> Array:
    """A literal as the kernels hold it, so that comparing with it gives the same answer."""
    with np.errstate(over="ignore"):
        return widened(np.asarray(value).astype(dtype.arithmetic.numpy), dtype)
