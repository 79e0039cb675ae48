"""Strategies that sample at random and learn nothing: the baselines."""

from __future__ import annotations

from collections.abc import Iterator

from kernsmith.tune.point import DEFAULT, Point, point_of
from kernsmith.tune.search import Search
from kernsmith.tune.strategies.strategy import Strategy


class ReplayFunc(Strategy):
    """Runs the space again and again, taking any of the options that each decision then has."""

    def propose(self, search: Search) -> Iterator[Point]:
        while True:
            yield search.random_point()


class ReplayTrace(Strategy):
    """Draws each decision of a fixed trace anew, from the options that it had there.

    There is one such trace for each option of the first decision, since that one may change all the rest.
    """

    def propose(self, search: Search) -> Iterator[Point]:
        while choices := search.choices(DEFAULT):
            first = choices[0]._replace(rank=search.rng.randrange(len(choices[0].options)))
            rest = search.choices(point_of([first]))[1:]
            yield point_of([first, *(each._replace(rank=search.rng.randrange(len(each.options))) for each in rest)])
