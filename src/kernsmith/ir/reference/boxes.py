"""Boxes: grids of points small enough to hold, in which a linear read is a strided view and not a gather."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from kernsmith.ir.expr import Read, Tensor
from kernsmith.ir.guard import Guard
from kernsmith.ir.index import Index, Var, flattened
from kernsmith.ir.reference.functions import Array
from kernsmith.ir.reference.points import Points, Precision, literal

Positions: TypeAlias = range | Array  # Increasing.
Grid: TypeAlias = Mapping[Var, Positions]

# A strided read copies the smallest block around its elements, which pays only if they are not spread thin.
_MOST_SPREAD = 8


@dataclass(frozen=True)
class Held:
    """A tensor's elements: all of them, or those on the grid of the `kept` positions along each axis."""

    array: Array
    kept: tuple[Positions, ...] | None = None

    def at(self, indices: Sequence[Array]) -> Array:
        if self.kept is not None:
            indices = [np.searchsorted(kept, index) for kept, index in zip(self.kept, indices, strict=True)]
        return np.asarray(self.array[tuple(indices)])


def static(extent: Any) -> int:
    assert isinstance(extent, int), "sizes are bound before evaluating"
    return extent


def sliced(array: Array, cuts: Sequence[slice]) -> Array:
    """A view, even of an array with no axes."""
    key: Any = (*cuts, ...)
    return np.asarray(array[key])


def whole(axes: Sequence[Var]) -> dict[Var, Positions]:
    return {axis: range(static(axis.extent)) for axis in axes}


def pieces(grid: Grid, groups: Sequence[Collection[Var]], most: int) -> Iterator[dict[Var, slice]]:
    """Cuts of the grid in which no group of axes spans over `most` points. One group gives row-major order."""
    stack = [{axis: slice(0, len(positions)) for axis, positions in grid.items()}]
    while stack and all(map(len, grid.values())):
        piece = stack.pop()
        counts = [{a: cut.stop - cut.start for a, cut in piece.items() if a in group} for group in groups]
        largest = max(counts, key=lambda lengths: math.prod(lengths.values()))
        if math.prod(largest.values()) <= most:
            yield piece
            continue
        # Products run fastest on blocks that are nearly square.
        axis = max(largest, key=largest.__getitem__) if len(groups) > 1 else next(a for a in largest if largest[a] > 1)
        cut = piece[axis]
        middle = (cut.start + cut.stop) // 2
        stack += [piece | {axis: slice(middle, cut.stop)}, piece | {axis: slice(cut.start, middle)}]


class Box(Points):
    """A grid of points. A value has one dimension for each axis, of length one where it does not vary, or none."""

    def __init__(self, grid: Grid, tensors: Mapping[Tensor, Held], precision: Precision) -> None:
        self.shape = tuple(map(len, grid.values()))
        self._grid = grid
        self._tensors = tensors
        lines = [np.arange(p.start, p.stop) if isinstance(p, range) else p for p in grid.values()]
        super().__init__(dict(zip(grid, np.ix_(*lines), strict=True)), precision=precision)

    def read(self, node: Read, dtype: np.dtype[Any]) -> Array:
        held = self._tensors[node.tensor]
        fill = literal(node.fill, node.dtype).astype(dtype)
        if held.array.size == 0:
            return fill
        if held.kept is None:
            if (view := self._view(held.array, node.indices, fill)) is not None:
                return self._masked(view, node.guard.given(Guard.inside(node.indices, held.array.shape)), fill)
            # A reshape is linear in the flat position, though not along each axis.
            if held.array.flags.c_contiguous:
                position = flattened(node.indices, held.array.shape)
                if (view := self._view(held.array.reshape(-1), [position], fill)) is not None:
                    return self._masked(view, node.guard, fill)
        indices = [self.index(index) for index in node.indices]
        if not node.guard.always:
            indices = [np.clip(i, 0, static(n) - 1) for i, n in zip(indices, node.tensor.shape, strict=True)]
        return self._masked(held.at(indices).astype(dtype, copy=False), node.guard, fill)

    def _masked(self, elements: Array, guard: Guard, fill: Array) -> Array:
        return elements if guard.always else np.where(self.guard(guard), elements, fill)

    def _view(self, array: Array, indices: Sequence[Index], fill: Array) -> Array | None:
        """The elements at linear indices, in the type of `fill`, which stands for those outside the array."""
        starts, spans, used = [], [], set()
        for index in indices:
            start = low = high = static(index.offset)
            for digit, coefficient in index.terms.items():
                if not isinstance(digit, Var) or not isinstance(positions := self._grid[digit], range):
                    return None
                first, last = static(coefficient) * positions[0], static(coefficient) * positions[-1]
                start, low, high = start + first, low + min(first, last), high + max(first, last)
                used.add(digit)
            starts.append(start - low)
            spans.append(range(low, high + 1))
        shape = [len(positions) if axis in used else 1 for axis, positions in self._grid.items()]
        inside = [range(max(s.start, 0), max(min(s.stop, n), 0)) for s, n in zip(spans, array.shape, strict=True)]
        block = sliced(array, [slice(part.start, part.stop) for part in inside])
        dense = math.prod(map(len, spans)) <= _MOST_SPREAD * math.prod(shape)
        if inside != spans:
            if not dense:
                return None
            padded = np.full([len(span) for span in spans], fill)
            if block.size:
                place = (slice(p.start - s.start, p.stop - s.start) for p, s in zip(inside, spans, strict=True))
                padded[tuple(place)] = block
            block = padded
        elif dense:
            block = block.astype(fill.dtype, copy=False)
        strides = [
            sum(static(index.terms.get(axis, 0)) * step for index, step in zip(indices, block.strides, strict=True))
            for axis in self._grid
        ]
        origin = sliced(block, [slice(start, None) for start in starts])
        return as_strided(origin, shape, strides, writeable=False).astype(fill.dtype, copy=False)
