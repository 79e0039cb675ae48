"""Choosing a grid of output points, and finding the elements of earlier stages on which it depends."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kernsmith.ir.expr import Tensor, gathers, reads
from kernsmith.ir.index import Index, Var
from kernsmith.ir.reference.boxes import Box, Grid, Positions, whole
from kernsmith.ir.reference.functions import Array
from kernsmith.ir.reference.nodes import shape_of
from kernsmith.ir.reference.points import Precision
from kernsmith.ir.stage import Node, Stage

_FEWEST_ALONG_AXIS = 4
_MOST_TRACED_POINTS = 1 << 22


@dataclass(frozen=True)
class Sample:
    """A tensor's `values` on the grid of these positions along each axis."""

    indices: tuple[Array, ...]
    values: Array

    def taken(self, array: Array) -> Array:
        """The same elements of a whole tensor."""
        return np.asarray(array[np.ix_(*self.indices)])


def chosen_positions(shape: Sequence[int], points: int, random: np.random.Generator) -> tuple[Array, ...]:
    """A grid of about `points` points. Along each axis, half lie at the two ends and half are drawn between them."""
    counts = list(shape)
    while math.prod(counts) > points and max(counts) > _FEWEST_ALONG_AXIS:
        counts[counts.index(max(counts))] = max(_FEWEST_ALONG_AXIS, max(counts) * 3 // 4)
    grid = []
    for count, extent in zip(counts, shape, strict=True):
        edge = count // 4
        between = edge + np.sort(random.choice(extent - 2 * edge, count - 2 * edge, replace=False))
        grid.append(np.r_[:edge, between, extent - edge : extent].astype(np.int64))
    return tuple(grid)


def grids_needed(nodes: Sequence[Node], wanted: Mapping[Tensor, Sequence[Array]]) -> dict[Node, Grid]:
    """For the stages that need not be evaluated whole, a grid that holds all that the wanted positions depend on."""
    defined = {tensor for node in nodes for tensor in node.outputs}
    marks = {tensor: [np.zeros(extent, bool) for extent in shape_of(tensor)] for tensor in defined}
    for tensor in defined.intersection(wanted):
        for marked, positions in zip(marks[tensor], wanted[tensor], strict=True):
            marked[positions] = True
    grids: dict[Node, Grid] = {}
    for node in reversed(nodes):
        if not isinstance(node, Stage):
            for marked in (marked for tensor in defined.intersection(node.operands) for marked in marks[tensor]):
                marked[:] = True
            continue
        lines = [np.any(along, axis=0) for along in zip(*(marks[output] for output in node.outputs), strict=True)]
        grid: dict[Var, Positions] = {}
        for axis, line in zip(node.axes, lines, strict=True):
            grid[axis] = range(len(line)) if line.all() else np.flatnonzero(line)
        if not all(line.all() for line in lines):
            grids[node] = grid
        for access in reads(*node.values):
            if access.tensor in defined:
                for marked, index in zip(marks[access.tensor], access.indices, strict=True):
                    _mark(marked, index, {**grid, **whole(node.reduce_axes)})
    return grids


def _mark(marked: Array, index: Index, grid: Grid) -> None:
    grid = {axis: positions for axis, positions in grid.items() if axis in index.variables}
    if any(gathers(index)) or math.prod(map(len, grid.values())) > _MOST_TRACED_POINTS:
        marked[:] = True
    elif len(marked):
        marked[np.clip(Box(grid, {}, Precision.FLOAT64).index(index), 0, len(marked) - 1)] = True
