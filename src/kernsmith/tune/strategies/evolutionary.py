"""Evolutionary search: a population bred from the best points and scored by the cost model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from kernsmith.ir.errors import Error
from kernsmith.tune.search.point import DEFAULT, Choice, Point, moved
from kernsmith.tune.search.state import Search
from kernsmith.tune.strategies.strategy import Strategy

_PARENTS = 4
_SURVIVORS = 8
_CROSSOVER = 0.4

# Each member has the decisions of a measured ancestor: learning its own would take a run of the space.
_Population = dict[Point, tuple[Choice, ...]]


@dataclass(frozen=True)
class Evolutionary(Strategy):
    """Each generation adds up to `population_size` children. A share `eps_greedy` of the trials ignores the model."""

    population_size: int = 96
    generations: int = 2
    eps_greedy: float = 0.05

    def __post_init__(self) -> None:
        if self.population_size < 1 or self.generations < 1 or not 0 <= self.eps_greedy <= 1:
            raise Error("population_size and generations must be at least 1, and eps_greedy from 0 to 1")

    def propose(self, search: Search) -> Iterator[Point]:
        yield from search.hints()[:2]
        # No other trial would say anything about another algorithm.
        if first := search.first_choice:
            yield from (moved(DEFAULT, first, rank) for rank in range(1, min(len(first.options), 3)))
        while True:
            informed_by = search.trials
            for point in _spread_out(search, self._evolved(search)):
                yield search.random_point(falloff=0.5) if search.rng.random() < self.eps_greedy else point
                if search.trials != informed_by:
                    break
            else:
                yield search.random_point(falloff=0.5)

    def _evolved(self, search: Search) -> list[Point]:
        """New points, most promising first."""
        parents = {point: search.choices(point) for point in _parents(search)}
        best, choices = next(iter(parents.items()))
        # One step from the best is where gains most often lie, so none of those is left to chance.
        children = {moved(best, choice, rank): choices for choice in choices for rank in range(len(choice.options))}
        children |= dict.fromkeys(search.hints(), choices)
        population: _Population = {}
        scores: dict[Point, float] = {}
        for _ in range(self.generations):
            children |= dict(_child(search, parents) for _ in range(self.population_size))
            fresh = {tuple(sorted(point, key=lambda move: move.name)): met for point, met in children.items()}
            fresh = {point: met for point, met in fresh.items() if point not in population and search.is_new(point)}
            population |= fresh
            scores |= zip(fresh, search.scores(list(fresh)), strict=True)
            survivors = sorted(scores, key=scores.__getitem__)[:_SURVIVORS]
            parents, children = parents | {point: population[point] for point in survivors}, {}
        return sorted(scores, key=scores.__getitem__)


def _parents(search: Search) -> list[Point]:
    """The best points, and the best of each algorithm that is not far behind: it may be less well tuned yet."""
    first = search.first_choice
    leaders: dict[Point, Point] = {}
    for seconds, point in search.ranked:
        if seconds > 1.5 * search.best.seconds or len(leaders) == _PARENTS:
            break
        leaders.setdefault(tuple(move for move in point if first and move.name == first.name), point)
    return [*(point for _, point in search.ranked[:_PARENTS]), *leaders.values()] or [DEFAULT]


def _child(search: Search, parents: _Population) -> tuple[Point, tuple[Choice, ...]]:
    rng, points = search.rng, list(parents)
    point = rng.choice(points)
    choices = parents[point]
    if rng.random() < _CROSSOVER:
        gifts = [move for move in rng.choice(points) if rng.random() < 0.5]
        return tuple({move.name: move for move in (*point, *gifts)}.values()), choices
    if free := [choice for choice in choices if len(choice.options) > 1]:
        choice = rng.choice(free)
        point = moved(point, choice, rng.randrange(len(choice.options)))
    return point, choices


def _spread_out(search: Search, points: list[Point]) -> Iterator[Point]:
    """The points in order, but those last that change a decision which a pending trial is testing already."""

    def changes(point: Point) -> set[str]:
        return {move.name for move in set(point) ^ set(search.best.point)}

    postponed = []
    for point in points:
        if any(changes(point) & changes(other) for other in search.pending):
            postponed.append(point)
        else:
            yield point
    yield from postponed
