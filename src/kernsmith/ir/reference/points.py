"""Evaluating expressions at many points at once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np

from kernsmith.ir.dtype import DType
from kernsmith.ir.expr import Apply, Const, Expr, Gathered, Holds, IndexValue, Number, Operand, Read
from kernsmith.ir.guard import Guard
from kernsmith.ir.index import Digit, Index, Part, Var
from kernsmith.ir.reference.functions import Array, applied
from kernsmith.ir.size import Dim, value_of


class Precision(Enum):
    FLOAT64 = "float64"  # Every float is a float64, rounded only by a cast to a narrower float.
    DECLARED = "declared"  # As in the kernels.

    def computed(self, dtype: DType) -> np.dtype[Any]:
        return np.dtype(np.float64) if dtype.is_float and self is Precision.FLOAT64 else dtype.arithmetic.numpy

    def stored(self, dtype: DType) -> np.dtype[Any]:
        return self.computed(dtype) if self is Precision.FLOAT64 else dtype.numpy


class Points:
    """The points at which each variable has the values of its array. The arrays broadcast against each other.

    Expressions here read no tensor. `operands` fill the holes of a reducer's rule.
    """

    def __init__(
        self,
        coordinates: Mapping[Var, Any],
        sizes: Mapping[Dim, int] = {},
        precision: Precision = Precision.FLOAT64,
        operands: Sequence[Array] = (),
    ) -> None:
        self.precision = precision
        self._sizes = sizes
        self._operands = operands
        self._digits: dict[Digit, Any] = {var: values for var, values in coordinates.items()}
        self._values: dict[Expr, Array] = {}

    def index(self, index: Index) -> Array:
        total: Any = np.int64(value_of(index.offset, self._sizes))
        for digit, coefficient in index.terms.items():
            total = total + self._digit(digit) * value_of(coefficient, self._sizes)
        return np.asarray(total)

    def _digit(self, digit: Digit) -> Any:
        if digit not in self._digits:
            match digit:
                case Part(form, divisor, modulus):
                    part = self.index(form) // (value_of(divisor, self._sizes) or 1)
                    self._digits[digit] = part if modulus is None else part % (value_of(modulus, self._sizes) or 1)
                case Gathered(value, extent):
                    self._digits[digit] = np.clip(self.value(value), 0, max(value_of(extent, self._sizes) - 1, 0))
        return self._digits[digit]

    def guard(self, guard: Guard) -> Array:
        holds: Any = np.True_
        for condition in guard.conditions:
            holds = holds & (self.index(condition) >= 0)
        return np.asarray(holds)

    def value(self, node: Expr) -> Array:
        if (known := self._values.get(node)) is None:
            with np.errstate(all="ignore"):
                known = self._values[node] = np.asarray(self._evaluated(node), self.precision.computed(node.dtype))
        return known

    def _evaluated(self, node: Expr) -> Any:
        match node:
            case Const(value, dtype):
                return literal(value, dtype)
            case Operand(position):
                return self._operands[position]
            case IndexValue(index):
                return self.index(index)
            case Holds(guard):
                return self.guard(guard)
            case Read():
                return self.read(node, self.precision.computed(node.dtype))
        assert isinstance(node, Apply)
        return applied(node, [self.value(arg) for arg in node.args])

    def read(self, node: Read, dtype: np.dtype[Any]) -> Array:
        raise NotImplementedError("these points hold no tensors")


def literal(value: Number, dtype: DType) -> Array:
    """A number as the kernels hold it, so that comparing with it gives the same answer."""
    return np.asarray(value).astype(dtype.arithmetic.numpy)
