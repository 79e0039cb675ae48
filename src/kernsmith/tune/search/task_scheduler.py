"""Task schedulers: which task gets the next trials, and when a task has had enough."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from kernsmith.tune.progress import State
from kernsmith.tune.search.state import Search

_WINDOW = 12  # The trials over which the recent rate of gain is taken.


class TaskScheduler(ABC):
    """A task has converged once `patience` trials, and the later half of all its trials, have gained under 1%.
    With a patience of None, tasks end only at a limit or when their space is exhausted."""

    def __init__(self, patience: int | None = 150) -> None:
        self.patience = patience

    @abstractmethod
    def choose(self, searches: Sequence[Search]) -> Search:
        """One of the searches, all of which can take more trials."""

    def reason_to_stop(self, search: Search) -> str | None:
        if self.patience is None:
            return None
        if search.trials_since_gain >= max(self.patience, search.trials // 2):
            return State.CONVERGED
        # Well above the peak, either the peak or the count of operations is wrong.
        if search.trials_since_gain >= _WINDOW and 0.97 <= (search.peak_share or 0) <= 1.03:
            return State.AT_HARDWARE_LIMIT
        return None


class RoundRobin(TaskScheduler):
    """Every task gets as many trials as the others."""

    def choose(self, searches: Sequence[Search]) -> Search:
        return min(searches, key=lambda search: search.trials + len(search.pending))


class Gradient(TaskScheduler):
    """Trials go where a second of tuning is expected to take most off the whole model's time."""

    def choose(self, searches: Sequence[Search]) -> Search:
        return max(searches, key=_gain_per_second)


def _gain_per_second(search: Search) -> float:
    if not search.ranked:
        return math.inf  # Its default failed, so any success is worth more than any speed-up.
    best, trials = search.best.seconds, len(search.ranked) + search.failures + len(search.pending)
    earlier = [seconds for seconds in search.history[-_WINDOW:] if seconds < math.inf]
    recent = (1 - best / earlier[0]) / _WINDOW if earlier else 0.0
    # What is left to gain is bounded by the distance from the peak, and is found at a falling rate.
    room = 0.5 if search.peak_share is None else min(max(1 - search.peak_share, 0.1), 0.5)
    hoped = room / math.pow(trials + 4, 1.5)
    cost = (search.spent + 0.1) / (search.trials + 1)
    return search.weight * best * (0.3 * recent + hoped) / cost
