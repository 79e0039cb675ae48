"""The state of one task's search, as strategies and task schedulers see it."""

from __future__ import annotations

import bisect
import math
import random
from collections.abc import Sequence
from typing import NamedTuple

from kernsmith.ir.graph import Task
from kernsmith.tune.records.identity import Identity
from kernsmith.tune.records.record import TuningRecord
from kernsmith.tune.search.cost_model import MeteredModel
from kernsmith.tune.search.explorer import Explorer, digest_of_calls
from kernsmith.tune.search.point import DEFAULT, Choice, Point

_SIGNIFICANT = 0.99  # A smaller gain is within the noise.


class Measured(NamedTuple):
    seconds: float
    point: Point


class Search:
    """Strategies and task schedulers only read it, and draw their random numbers from `rng`.

    - `ranked`: every success, stored ones included, fastest first.
    - `pending`: the points that are being built or measured.
    - `trials`, `failures`: this call's counts. `spent`: the seconds that its trials took.
    - `history`: the best time after each of this call's trials.
    - `peak_share`: the best schedule's share of the device's arithmetic peak, where that is known and binding.
    """

    def __init__(
        self, task: Task, identity: Identity, explorer: Explorer, model: MeteredModel, rng: random.Random
    ) -> None:
        self.task, self.identity, self.explorer, self.rng = task, identity, explorer, rng
        self.weight = task.weight
        self.ranked: list[Measured] = []
        self.pending: list[Point] = []
        self.history: list[float] = []
        self.trials = self.failures = 0
        self.spent = 0.0
        self.peak_share: float | None = None
        self.relatives: list[Search] = []  # The other searches of its family, nearest first.
        self.stored_hints: list[Point] = []
        self._model = model
        self._seconds: dict[bytes, float] = {}

    @property
    def best(self) -> Measured:
        """The fastest point so far; the default, with an infinite time, until something has succeeded."""
        return self.ranked[0] if self.ranked else Measured(math.inf, DEFAULT)

    @property
    def trials_since_gain(self) -> int:
        """How many of the latest trials together gained less than the noise."""
        return self.trials - bisect.bisect_left(self.history, True, key=lambda t: t * _SIGNIFICANT <= self.best.seconds)

    @property
    def first_choice(self) -> Choice | None:
        """The first decision that has alternatives. It may pick another algorithm, and so change all the rest."""
        return next((choice for choice in self.choices(DEFAULT) if len(choice.options) > 1), None)

    def hints(self) -> list[Point]:
        """The best points of similar tasks, nearest first: of this call's searches, then from the database."""
        points = [relative.best.point for relative in self.relatives] + self.stored_hints
        return [point for point in dict.fromkeys(points) if point]

    def choices(self, point: Point) -> tuple[Choice, ...]:
        """Every decision on the way to a point, with its options."""
        return self.explorer.choices(point)

    def is_new(self, point: Point) -> bool:
        return self.explorer.is_new(point)

    def random_point(self, falloff: float = 1.0) -> Point:
        """An unvisited point. Each option is `falloff` times as likely as the one before it."""
        return self.explorer.random_point(self.rng, falloff)

    def scores(self, points: Sequence[Point]) -> Sequence[float]:
        """The cost model's opinion of each point: the lower, the more it deserves a trial."""
        return self._model.predict(self.identity, points)

    def seconds_at(self, point: Point) -> float | None:
        """The time of a point that was proposed: infinite if it failed, None while it has no result."""
        made = self.explorer.made(point)
        if made is None:
            return None if self.is_new(point) else math.inf
        return self._seconds.get(made)

    def learn(self, record: TuningRecord) -> None:
        """Take in a result, stored or new."""
        made = digest_of_calls(record.trace)
        self.explorer.visited.add(made)
        self._seconds[made] = record.seconds
        self._model.update(self.identity, record.point, record.seconds)
        if record.failure is None:
            bisect.insort(self.ranked, Measured(record.seconds, record.point), key=lambda measured: measured.seconds)
