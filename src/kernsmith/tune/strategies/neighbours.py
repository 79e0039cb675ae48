"""FlexTensor's two strategies, which step from a measured point to a neighbouring one."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from kernsmith.tune.search.features import WIDTH, Matrix, column, features
from kernsmith.tune.search.point import DEFAULT, Point, adjacent, moved
from kernsmith.tune.search.state import Search
from kernsmith.tune.strategies.strategy import Strategy

Direction: TypeAlias = tuple[str, int]  # A decision, and whether its value goes up or down.

_STARTS = 32
_RESTARTS = 8
_REPLAYED = 32
_EPOCHS = 4


def neighbours(search: Search, point: Point) -> dict[Direction, Point]:
    """Where one step in each direction leads."""
    steps = [(choice, step, adjacent(choice, step)) for choice in search.choices(point) for step in (1, -1)]
    return {(choice.name, step): moved(point, choice, rank) for choice, step, rank in steps if rank is not None}


@dataclass(frozen=True)
class Annealing(Strategy):
    """Steps in a random direction. It starts from a point slower than the best by a fraction `f` with a likelihood of
    `exp(-f / t)`, where `t` begins at `temperature` and is multiplied by `cooling` with each trial."""

    temperature: float = 0.05
    cooling: float = 0.97

    def propose(self, search: Search) -> Iterator[Point]:
        yield from search.hints()[:2]
        while True:
            _, open_steps = self._start(search)
            yield search.rng.choice(list(open_steps.values())) if open_steps else search.random_point(falloff=0.5)

    def _start(self, search: Search) -> tuple[Point, dict[Direction, Point]]:
        """A point to step from, with its unvisited neighbours. There are none if several draws found none."""
        starts = search.ranked[:_STARTS]
        temperature = max(self.temperature * self.cooling**search.trials, 0.01)
        weights = [math.exp((1 - seconds / search.best.seconds) / temperature) for seconds, _ in starts]
        for _ in range(min(_RESTARTS, len(starts))):
            (position,) = search.rng.choices(range(len(starts)), weights)
            steps = neighbours(search, starts[position].point)
            if open_steps := {direction: point for direction, point in steps.items() if search.is_new(point)}:
                return starts[position].point, open_steps
            weights[position] = math.ulp(0)
        return DEFAULT, {}


@dataclass(frozen=True)
class QLearning(Annealing):
    """Starts as annealing does, and takes the direction that a Q-network values most, or with probability `epsilon`
    a random one. A step's reward is the logarithm of its speed-up."""

    epsilon: float = 0.15
    discount: float = 0.5

    def propose(self, search: Search) -> Iterator[Point]:
        yield from search.hints()[:2]
        network = _QNetwork(search, self.discount)
        taken: list[tuple[Point, Direction, Point]] = []
        while True:
            taken = [step for step in taken if not network.learn(*step)]
            start, open_steps = self._start(search)
            if not open_steps:
                yield search.random_point(falloff=0.5)
                continue
            directions = list(open_steps)
            if network.is_trained and search.rng.random() >= self.epsilon:
                direction = directions[int(network.values(start, directions).argmax())]
            else:
                direction = search.rng.choice(directions)
            taken.append((start, direction, open_steps[direction]))
            yield open_steps[direction]


class _QNetwork:
    """The worth of a step from a point, with the steps that it opens."""

    def __init__(self, search: Search, discount: float) -> None:
        from sklearn.neural_network import MLPRegressor

        self._search, self._discount = search, discount
        self._network = MLPRegressor(
            hidden_layer_sizes=(32,), learning_rate_init=0.01, random_state=search.rng.getrandbits(32)
        )
        self._memory: deque[tuple[Matrix, float]] = deque(maxlen=_REPLAYED)

    @property
    def is_trained(self) -> bool:
        return bool(self._memory)

    def values(self, point: Point, directions: list[Direction]) -> Matrix:
        return np.asarray(self._network.predict(_encoded(point, directions)))

    def learn(self, start: Point, direction: Direction, end: Point) -> bool:
        """Train on a step, if its result is in."""
        after = self._search.seconds_at(end)
        if after is None:
            return False
        before = self._search.seconds_at(start) or self._search.best.seconds
        worth = float(np.clip(math.log(before) - math.log(after), -0.5, 0.5)) if after < math.inf else -0.5
        if self.is_trained and after < math.inf and (onward := list(neighbours(self._search, end))):
            worth += self._discount * max(0.0, self.values(end, onward).max())
        self._memory.append((_encoded(start, [direction])[0], worth))
        rows, worths = zip(*self._memory, strict=True)
        for _ in range(_EPOCHS):
            self._network.partial_fit(np.array(rows), worths)
        return True


def _encoded(point: Point, directions: list[Direction]) -> Matrix:
    """For each direction, the point's features beside a mark for the direction."""
    marks = np.zeros((len(directions), WIDTH))
    marks[np.arange(len(directions)), [column(*direction) for direction in directions]] = 2.0
    return np.hstack([np.repeat(features([point]), len(directions), axis=0), marks])
