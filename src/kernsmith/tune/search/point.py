"""Points of a space, each named by how it departs from the default."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from kernsmith.ir.trace import Plain


class Move(NamedTuple):
    """A decision that did not take its first option. `rank` is the value's position among the options."""

    name: str
    value: Plain
    rank: int


class Choice(NamedTuple):
    """A decision as one run of a space met it: the options, best first, and the rank of the one taken."""

    name: str
    options: tuple[Plain, ...]
    rank: int

    @property
    def value(self) -> Plain:
        return self.options[self.rank]


# Decisions that a point does not name take their first option, whatever the earlier ones made that. So a point
# keeps its meaning when one of its moves changes, and on a task of another shape.
Point: TypeAlias = tuple[Move, ...]
DEFAULT: Point = ()


def point_of(choices: Iterable[Choice]) -> Point:
    return tuple(Move(choice.name, choice.value, choice.rank) for choice in choices if choice.rank)


def moved(point: Point, choice: Choice, rank: int) -> Point:
    """The point with another option for one decision."""
    others = tuple(move for move in point if move.name != choice.name)
    return (*others, Move(choice.name, choice.options[rank], rank)) if rank else others


def distance(first: Plain, second: Plain) -> float:
    """How unlike two options are, in doublings of their numbers. Other differences count as two doublings."""
    if first == second:
        return 0.0
    if isinstance(first, tuple) and isinstance(second, tuple) and len(first) == len(second):
        return sum(map(distance, first, second))
    if isinstance(first, int) and isinstance(second, int) and min(first, second) > 0:
        return abs(math.log2(first / second))
    return 2.0


def nearest(value: Plain, options: Sequence[Plain]) -> int:
    """The rank of the option most like the value; of equals, the more promising."""
    return min(range(len(options)), key=lambda rank: distance(value, options[rank]))


def adjacent(choice: Choice, step: int) -> int | None:
    """The rank of the closest option above (`step` 1) or below (-1) the chosen one, if there is any.

    Numbers and tiles are ordered by size, so a step doubles a factor or shifts one between levels. Options of other
    kinds keep the space's order.
    """

    def position(rank: int) -> tuple[int, ...]:
        value = choice.options[rank]
        parts = value if isinstance(value, tuple) else (value,)
        return (*(part for part in parts if isinstance(part, int)), rank)

    here = position(choice.rank)
    beyond = [rank for rank in range(len(choice.options)) if (position(rank) > here) - (position(rank) < here) == step]
    return min(
        beyond, key=lambda rank: (distance(choice.value, choice.options[rank]), abs(rank - choice.rank)), default=None
    )
