"""Strategies that sample at random and learn nothing: the baselines."""

from __future__ import annotations

from collections.abc import Iterator

from kernsmith.tune.search.point import Choice, Point, point_of
from kernsmith.tune.search.state import Search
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
        def drawn(choice: Choice) -> Choice:
            return choice._replace(rank=search.rng.randrange(len(choice.options)))

        while first := search.first_choice:
            first = drawn(first)
            trace = search.choices(point_of([first]))
            yield point_of(first if choice.name == first.name else drawn(choice) for choice in trace)
