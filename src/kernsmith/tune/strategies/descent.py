"""Coordinate descent."""

from __future__ import annotations

from collections.abc import Iterator

from kernsmith.tune.search.point import Point, moved
from kernsmith.tune.search.state import Search
from kernsmith.tune.strategies.strategy import Strategy


class Descent(Strategy):
    """Changes one decision of the best point at a time. Every decision's better options come before any worse one.

    At a point that no single change improves, it goes on from the next best.
    """

    def propose(self, search: Search) -> Iterator[Point]:
        yield from search.hints()[:2]
        settled: set[Point] = set()
        while True:
            start = next((point for _, point in search.ranked if point not in settled), None)
            if start is None:
                yield search.random_point(falloff=0.5)
                continue
            choices = search.choices(start)
            steps = [(rank, choice) for choice in choices for rank in range(len(choice.options))]
            points = (moved(start, choice, rank) for rank, choice in sorted(steps, key=lambda step: step[0]))
            if (point := next(filter(search.is_new, points), None)) is None:
                settled.add(start)
            else:
                yield point
