"""The learned cost models: the prior, corrected by what has been measured on a family of tasks.

With tens of measurements the correction is a Gaussian process, which also says where it is unsure. With more, and
once the time for importing and fitting it has been earned, boosted trees or an MLP join in.
"""

from __future__ import annotations

import math
import sys
import time
import warnings
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from kernsmith.tune.records.identity import Identity
from kernsmith.tune.search.cost_model import CostModel
from kernsmith.tune.search.features import Matrix, features, prior
from kernsmith.tune.search.point import Point

# All in units of the logarithm of a time.
_NOISE = 0.03
_MOVE_EFFECT = 0.12
_INTERACTION = 0.06
_LEVEL = 0.3
_WORST = 0.5  # How much slower than its task's best a point is taken to be at most: only the order of the good matters.

_SHARED = 0.8  # The part of a move's effect that tasks of one shape and family have in common.
_REACH = 20.0  # The distance between tasks at which that part has fallen to 1/e.
_OPTIMISM = 1.5  # In standard deviations.

_KEPT_BEST, _KEPT_LATEST = 40, 120  # Of each task.
_BORROWED = 160  # From the other tasks of the family.
_ENOUGH_TO_FIT = 100
_IMPORT_SECS = 3.0


@dataclass
class _Family:
    results: dict[Identity, list[tuple[Point, float]]] = field(default_factory=dict)
    count: int = 0
    regressor: Any = None
    columns: Any = None  # The features that varied when the regressor was fitted.
    fitted_at: int = 0
    fit_secs: float = 0.3


@dataclass(frozen=True)
class _Sample:
    """Results of several tasks: for each row, its task, its features, and what the prior left unexplained."""

    tasks: list[Identity]
    owners: Any
    rows: Matrix
    residuals: Matrix

    @staticmethod
    def of(results: dict[Identity, list[tuple[Point, float]]]) -> _Sample:
        residuals = []
        for measured in results.values():
            logs = np.log([seconds for _, seconds in measured])
            best = logs.min()
            excess = np.minimum(logs - best, _WORST) if math.isfinite(best) else np.zeros(len(logs))
            unexplained = excess - prior([point for point, _ in measured])
            residuals.append(unexplained - unexplained.mean())
        owners = np.repeat(np.arange(len(results)), [len(measured) for measured in results.values()])
        rows = features([point for measured in results.values() for point, _ in measured])
        return _Sample(list(results), owners, rows, np.concatenate(residuals))


class _Process:
    """A Gaussian process. A move has an effect that similar tasks share in part; moves interact within a task."""

    def __init__(self, sample: _Sample) -> None:
        self._sample = sample
        likeness = np.array([self._likeness(task) for task in sample.tasks])[sample.owners]
        same = sample.owners[:, None] == sample.owners
        covariance = self._covariance(sample.rows, likeness, same) + _NOISE**2 * np.eye(len(sample.rows))
        self._precision = np.linalg.inv(covariance)
        self._weights = self._precision @ sample.residuals

    def predict(self, task: Identity, rows: Matrix) -> tuple[Matrix, Matrix]:
        """The mean and the standard deviation of each row's residual."""
        same = np.array([other == task for other in self._sample.tasks])[self._sample.owners]
        covariance = self._covariance(rows, self._likeness(task), same)
        variance = _MOVE_EFFECT**2 * np.square(rows).sum(1) + _INTERACTION**2 + _LEVEL**2
        explained = (covariance @ self._precision * covariance).sum(1)
        return covariance @ self._weights, np.sqrt(np.maximum(variance - explained, 0))

    def _likeness(self, task: Identity) -> Matrix:
        each = [math.exp(-task.distance(other) / _REACH) for other in self._sample.tasks]
        return np.asarray(np.array(each)[self._sample.owners])

    def _covariance(self, rows: Matrix, likeness: Matrix, same: Any) -> Matrix:
        known = self._sample.rows
        overlap = rows @ known.T
        gap = np.square(rows).sum(1)[:, None] + np.square(known).sum(1) - 2 * overlap
        effects = _MOVE_EFFECT**2 * overlap * (_SHARED * likeness + (1 - _SHARED) * same)
        return np.asarray(effects + same * (_INTERACTION**2 * np.exp(-gap / 3) + _LEVEL**2))


class LearnedModel(CostModel):
    """Scores are logarithms of time, up to a constant for each task, less `optimism` standard deviations."""

    def __init__(self, seed: int = 0, optimism: float = _OPTIMISM) -> None:
        self._seed, self._optimism = seed % 2**32, optimism
        self._families: dict[str, _Family] = {}
        self._latest: tuple[Identity, int, _Process] | None = None

    @abstractmethod
    def _regressor(self) -> Any:
        """A new scikit-learn estimator."""

    def update(self, task: Identity, point: Point, seconds: float) -> None:
        family = self._families.setdefault(task.family, _Family())
        family.count += 1
        results = family.results.setdefault(task, [])
        results.append((point, seconds))
        if len(results) > _KEPT_BEST + _KEPT_LATEST:
            del results[max(range(_KEPT_BEST + 1), key=lambda position: results[position][1])]

    def train(self, task: Identity, seconds: float) -> None:
        family = self._families.get(task.family)
        if family is None or family.count < max(_ENOUGH_TO_FIT, 1.3 * family.fitted_at):
            return
        if seconds < 2 * family.fit_secs + _IMPORT_SECS * ("sklearn.base" not in sys.modules):
            return
        regressor, sample = self._regressor(), _Sample.of(_neighbourhood(family, task, 8 * _BORROWED))
        started = time.monotonic()
        family.fitted_at, columns = family.count, np.flatnonzero(np.count_nonzero(sample.rows, axis=0) >= 3)
        if columns.size:
            with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
                regressor.fit(sample.rows[:, columns], sample.residuals)
            family.regressor, family.columns, family.fit_secs = regressor, columns, time.monotonic() - started

    def predict(self, task: Identity, points: Sequence[Point]) -> Sequence[float]:
        family = self._families.get(task.family)
        if family is None or not points:
            return list(prior(points))
        if self._latest is None or self._latest[:2] != (task, family.count):
            self._latest = task, family.count, _Process(_Sample.of(_neighbourhood(family, task, _BORROWED)))
        rows = features(points)
        correction, spread = self._latest[2].predict(task, rows)
        if family.regressor is not None:
            with threadpool_limits(1, "openmp"):
                correction = (2 * correction + family.regressor.predict(rows[:, family.columns])) / 3
        return list(prior(points) + correction - self._optimism * spread)


def _neighbourhood(family: _Family, task: Identity, borrowed: int) -> dict[Identity, list[tuple[Point, float]]]:
    """The task's own results, and so many more from the nearest tasks."""
    chosen = {}
    for other in sorted(family.results, key=task.distance):
        if other == task:
            chosen[other] = family.results[other]
        elif borrowed > 0:
            chosen[other] = family.results[other][-borrowed:]
            borrowed -= len(chosen[other])
    return chosen


class TreeModel(LearnedModel):
    """The default: corrected by gradient-boosted trees."""

    def _regressor(self) -> Any:
        from sklearn.ensemble import HistGradientBoostingRegressor

        return HistGradientBoostingRegressor(
            learning_rate=0.2, max_iter=30, max_leaf_nodes=12, min_samples_leaf=4, random_state=self._seed
        )


class MlpModel(LearnedModel):
    """Corrected by a small neural network."""

    def _regressor(self) -> Any:
        from sklearn.neural_network import MLPRegressor

        return MLPRegressor(hidden_layer_sizes=(32,), solver="lbfgs", alpha=0.1, max_iter=60, random_state=self._seed)
