"""The interface of cost models, and the meter that keeps any of them within its share of the time."""

from __future__ import annotations

import random
from abc import ABC, abstractmethod
from collections.abc import Sequence

from kernsmith.tune.clock import Clock
from kernsmith.tune.records.identity import Identity
from kernsmith.tune.search.features import prior
from kernsmith.tune.search.point import Point

SHARE = 0.2
PHASE = "cost model"


class CostModel(ABC):
    """Predicts which points are fast. One model serves all the tasks of a call."""

    @abstractmethod
    def update(self, task: Identity, point: Point, seconds: float) -> None:
        """Note a result, stored or new. A failure has an infinite time."""

    @abstractmethod
    def predict(self, task: Identity, points: Sequence[Point]) -> Sequence[float]:
        """A score for each point: the lower, the more it deserves a trial."""

    def train(self, task: Identity, seconds: float) -> None:  # noqa: B027
        """Called before `predict`, with the time that may go to slow fitting."""


class RandomModel(CostModel):
    """Knows nothing: the baseline for the others."""

    def __init__(self, seed: int = 0) -> None:
        self._rng = random.Random(seed)

    def update(self, task: Identity, point: Point, seconds: float) -> None:
        pass

    def predict(self, task: Identity, points: Sequence[Point]) -> Sequence[float]:
        return [self._rng.random() for _ in points]


class MeteredModel:
    """A model that is passed over, in favour of the prior, while it is close to its share of the elapsed time."""

    def __init__(self, model: CostModel, clock: Clock) -> None:
        self._model, self._clock = model, clock

    def update(self, task: Identity, point: Point, seconds: float) -> None:
        with self._clock.phase(PHASE):
            self._model.update(task, point, seconds)

    def predict(self, task: Identity, points: Sequence[Point]) -> Sequence[float]:
        # The margin pays for the call that crosses the line.
        spare = 0.9 * SHARE * self._clock.elapsed - self._clock.spent.get(PHASE, 0.0)
        if spare <= 0:
            return list(prior(points))
        with self._clock.phase(PHASE):
            self._model.train(task, min(spare, SHARE * self._clock.remaining))
            return self._model.predict(task, points)
