"""Tensors that know how they are defined, and the sizes and axes that shape them."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kernsmith.ir import expr as ir
from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import Error
from kernsmith.ir.guard import Guard
from kernsmith.ir.index import Index, Var
from kernsmith.ir.size import Dim, Extent, Size, divide, greatest, least, product
from kernsmith.ir.stage import Node
from kernsmith.lang.bounds import Claim, claim_inside
from kernsmith.lang.value import INDEX_LEVELS, Scalar, Value

MOST_AXES = 32
LONGEST_AXIS = 2**62


class Role(Enum):
    SPATIAL = 0
    REDUCED = 1
    SCANNED = 2  # A scan's own axes and step, which the stages inside it use without defining.


@dataclass(frozen=True, eq=False)
class Axis(Var):
    """A variable that remembers its role, and its place among the axes made so far."""

    role: Role = field(default=Role.SPATIAL, repr=False)
    order: int = field(default_factory=itertools.count().__next__, repr=False)


class ReduceAxis(Value):
    """An index that a reduction runs over."""

    __slots__ = ("axis",)

    def __init__(self, axis: Axis) -> None:
        super().__init__(ir.index_value(axis.index), weak=True)
        self.axis = axis


class Tensor(ir.Tensor):
    """A tensor of the expression language. Indexing it gives one element.

    `node` defines it; a constant has an `array` instead, and a placeholder has neither.
    """

    node: Node | None = None
    array: NDArray[Any] | None = None
    scans: frozenset[Var] = frozenset()  # The axes of the unfinished scans on which it depends.
    __iter__ = None  # Else Python would iterate through __getitem__ for ever.

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, key: Scalar | Sequence[Scalar]) -> Value:
        indices, claims = self.locate(key)
        return self._nested(Value(ir.read(self, indices, self.not_empty(indices)), claims), key)

    def get(self, key: Scalar | Sequence[Scalar], fill: ir.Number = 0) -> Value:
        """The element, or `fill` where the indices lie outside the tensor."""
        indices: list[Index] = []
        claims: list[Claim] = []
        for position, extent in zip(self._positions(key), self.shape, strict=True):
            claims += position.claims
            # One position beyond each end is enough to tell that data points outside.
            shifted = position.astype(DType.INT64) + 1
            indices.append(ir.gathered(shifted.expr, extent + 2) - 1 if position.index is None else position.index)
        filler = Value.of(fill).as_expr(self.dtype)
        if not isinstance(filler, ir.Const):
            raise Error(f"the fill {fill!r} is no number that fits in {self.dtype}, the type of {self.name!r}")
        return self._nested(Value(ir.read(self, indices, self.not_empty(indices), filler.value), claims), key)

    def _nested(self, element: Value, key: Any) -> Value:
        positions = self._positions(key)
        from_data = any(position.expr.children for position in positions)
        return element.above(positions, INDEX_LEVELS * from_data) if positions else element

    def not_empty(self, indices: Sequence[Index]) -> Guard:
        """Holds where no axis is empty. A clamp or a remainder counts as inside any axis, even one with no elements."""
        return Guard.of(
            Index.of(extent - 1)
            for index, extent in zip(indices, self.shape, strict=True)
            if least(extent) < 1 and not _never_runs_at_zero(index, extent)
        )

    def locate(self, key: Scalar | Sequence[Scalar]) -> tuple[list[Index], list[Claim]]:
        """The indices that a key stands for, and what must still be shown about them."""
        indices: list[Index] = []
        claims: list[Claim] = []
        for axis, position in enumerate(self._positions(key)):
            claims += position.claims
            if position.index is None:
                indices.append(ir.gathered(position.expr, self.shape[axis], checked=bool(ir.reads(position.expr))))
                claims += claim_inside(self, axis, position.expr)
            else:
                indices.append(position.index)
                claims += claim_inside(self, axis, position.index)
        return indices, claims

    def _positions(self, key: Any) -> list[Value]:
        parts = key if isinstance(key, tuple | list) else (key,)
        if any(isinstance(part, slice) or part is ... or part is None for part in parts):
            raise Error(f"indexing {self.name!r} gives one element: use a ks.reduce_axis or ks.ops.slice for a range")
        if len(parts) != self.ndim:
            raise Error(f"{self.name!r} has shape {self.shape}: give one index for each of its {self.ndim} axes")
        positions = [Value.of(part) for part in parts]
        for position in positions:
            if not position.dtype.is_integer:
                raise Error(f"an index of {self.name!r} is {position.dtype}: use // to divide, or .astype('int64')")
        return positions

    def _as_a_whole(self, *args: Any, **options: Any) -> NoReturn:
        raise Error(
            f"{self.name!r} is a whole tensor, with no values until it runs: use ks.ops, as in ks.ops.add(A, B), "
            "or compute with its elements, as in ks.compute(A.shape, lambda i: A[i] + B[i])"
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _as_a_whole
    __matmul__ = __rmatmul__ = __pow__ = __neg__ = __array__ = _as_a_whole

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy leaves the definition behind, so that pickling one node does not recurse through the whole graph.
        return Tensor, (self.name, self.shape, self.dtype)

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {self.shape}, {self.dtype})"


def _never_runs_at_zero(index: Index, extent: Extent) -> bool:
    """Whether the axes in the index have no points whenever the extent is zero, or else its bounds tell."""
    if all(isinstance(digit, Var) for digit in index.terms):
        return True
    return extent != 0 and divide(product(var.extent for var in index.variables), extent)[1] == 0


def annotate(tensor: Tensor, **facts: Any) -> None:
    """Complete a tensor that has just been made: it and its node refer to each other."""
    tensor.__dict__.update(facts)


def extent_of(size: Any, owner: str) -> Extent:
    if isinstance(size, Value) and size.index is not None and not size.index.terms:
        size = size.index.offset
    if isinstance(size, numbers.Integral) and not isinstance(size, bool):
        size = int(size)
    if isinstance(size, bool) or not isinstance(size, int | Size):
        raise Error(f"a size of {owner!r} is {size!r}: use an int or a ks.dim")
    if greatest(size) < 0:
        raise Error(f"a size of {owner!r} is {size}: sizes cannot be negative")
    if least(size) > LONGEST_AXIS:
        raise Error(f"a size of {owner!r} is {size}, past the limit of 2**62: use a smaller one")
    return size


def shape_of(shape: Extent | Iterable[Extent], owner: str) -> tuple[Extent, ...]:
    if not isinstance(owner, str):
        raise Error(f"a name must be a string, not {owner!r}")
    sizes = tuple(shape) if isinstance(shape, Iterable) else (shape,)
    if len(sizes) > MOST_AXES:
        raise Error(f"{owner!r} has {len(sizes)} axes, past the limit of {MOST_AXES}: join some of them")
    return tuple(extent_of(size, owner) for size in sizes)


def dim(name: str, max: int, min: int = 0, typical: Iterable[int] | int = ()) -> Size:
    """A size in `min..max` that is known only at call time. Tuning favours the `typical` values."""
    usual = tuple(typical) if isinstance(typical, Iterable) else (typical,)
    if not isinstance(name, str) or not all(isinstance(size, numbers.Integral) for size in (min, max, *usual)):
        raise Error(f"dim {name!r} needs a name and whole numbers, as in ks.dim('seq', max=512, typical=[16, 128])")
    if not 0 <= min <= max <= LONGEST_AXIS or max == 0:
        raise Error(f"dim {name!r} has min={min} and max={max}: it needs 0 <= min <= max <= 2**62, and max above 0")
    if not all(min <= size <= max for size in usual):
        raise Error(f"the typical sizes of dim {name!r}, {list(usual)}, must lie in {min}..{max}")
    return Size.of(Dim(name, int(min), int(max), tuple(map(int, usual))))


def placeholder(shape: Extent | Iterable[Extent], dtype: Any = "float32", name: str = "input") -> Tensor:
    """A tensor whose value is an argument."""
    return Tensor(name, shape_of(shape, name), DType.of(dtype))


def array_for(name: str, value: ArrayLike) -> NDArray[Any]:
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"the value of {name!r} must be a NumPy array, or convert to one: {error}") from None


def constant(array: ArrayLike, name: str = "constant") -> Tensor:
    """A tensor whose value is known when compiling. The array is not copied."""
    values = array_for(name, array)
    tensor = placeholder(values.shape, values.dtype, name)
    annotate(tensor, array=values.astype(tensor.dtype.numpy, copy=False))
    return tensor


def reduce_axis(extent: Extent, name: str = "k") -> ReduceAxis:
    """An index in `range(extent)` for a reduction to run over."""
    return ReduceAxis(Axis(name, extent_of(extent, name), Role.REDUCED))


def clamp(position: Scalar, extent: Extent) -> Value:
    """The index in `range(extent)` nearest to `position`. Unlike a plain index from data, it is never an error."""
    value = Value.of(position)
    if not value.dtype.is_integer:
        raise Error(f"clamp makes an index, so it needs an integer, not {value.dtype}: use ks.clip for floats")
    index = ir.gathered(value.expr, extent_of(extent, "clamp"))
    return Value(ir.index_value(index), value.claims, weak=True).above([value], 0)
