"""Describes points as numbers for the learned models, from their decisions alone: no space has to be run."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from kernsmith.tune.search.point import Move, Point

Matrix: TypeAlias = NDArray[np.float64]

WIDTH = 512
_COST_OF_A_RANK = 0.04


def prior(points: Sequence[Point]) -> Matrix:
    """The expected logarithm of each point's time over the default's, before anything is measured.

    A space orders each decision's options by its model of the hardware, so ranks carry that model's verdict.
    """
    return np.array([_COST_OF_A_RANK * sum(math.log2(1 + move.rank) for move in point) for point in points])


def column(*trait: object) -> int:
    return zlib.crc32(repr(trait).encode()) % WIDTH


def _traits(move: Move) -> Iterator[tuple[int, float]]:
    """What a move shares with others: its decision, its rank, its value, and the rough size of the value's parts."""
    yield column("rank"), 0.2 * math.log2(1 + move.rank)  # How far the prior as a whole is to be trusted.
    yield column(move.name), 0.5
    yield column(move.name, "rank"), 0.2 * math.log2(1 + move.rank)
    yield column(move.name, "value", move.value), 0.6
    parts = move.value if isinstance(move.value, tuple) else (move.value,)
    share = 0.35 / math.sqrt(len(parts) or 1)
    for position, part in enumerate(parts):
        # Two staggered grids, so that close numbers always share a cell.
        for shift in (0.0, 0.5):
            cell = math.floor(math.log2(part) / 2 + shift) if isinstance(part, int) and part > 0 else part
            yield column(move.name, position, shift, cell), share


@functools.lru_cache(2048)
def _vector(move: Move) -> Matrix:
    vector = np.zeros(WIDTH)
    for position, weight in _traits(move):
        vector[position] += weight
    return vector


def features(points: Sequence[Point]) -> Matrix:
    """One row for each point. The default's is zero, and each move adds a vector of about unit length."""
    matrix = np.zeros((len(points), WIDTH))
    for row, point in zip(matrix, points, strict=True):
        for move in point:
            row += _vector(move)
    return matrix
