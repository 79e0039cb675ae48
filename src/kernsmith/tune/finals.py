"""A task's finalists. Times taken minutes apart differ by more than good schedules do, so these meet side by side."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kernsmith.ir.program import Program
from kernsmith.tune.records.record import TuningRecord
from kernsmith.tune.trials.builder import Built
from kernsmith.tune.trials.runner import Times

_FEWEST_CHALLENGERS, _MOST_CHALLENGERS, _TRIALS_A_CHALLENGER = 2, 6, 12
_IN_REACH = 1.12  # Of the fastest time. A candidate further behind seldom wins, and timing it again costs a trial.
_MARGIN = 0.99  # Within this of the default, the default stays.
# Alone, a task finds its input in its own cores' caches. In a model it does not, and a small gain may be a loss there.
_MARGIN_IN_A_MODEL = 0.95
_DOUBT = 3.7  # Two standard errors of a median, in median deviations.


@dataclass(eq=False)
class Finalist:
    record: TuningRecord
    program: Program
    built: Built | None = None  # A stored record has to be built again.


class Finals:
    """The default, the fastest of this call's trials, and the `holders` of the best record from other calls."""

    def __init__(self, in_a_model: bool = False) -> None:
        self._margin = _MARGIN_IN_A_MODEL if in_a_model else _MARGIN
        self.default: Finalist | None = None
        self.holders: list[Finalist] = []
        self.winner: Finalist | None = None
        self._challengers: list[Finalist] = []
        self._entries = 0

    def enter(self, finalist: Finalist, is_default: bool) -> None:
        if is_default:
            self.default = finalist
            return
        self._entries += 1
        places = min(_FEWEST_CHALLENGERS + self._entries // _TRIALS_A_CHALLENGER, _MOST_CHALLENGERS)
        ranked = sorted([*self._challengers, finalist], key=lambda each: each.record.seconds)[:places]
        # Only this call's times count, since a stored one may be from a faster day.
        fastest = min(each.record.seconds for each in (*ranked, self.default) if each and each.built)
        self._challengers = [each for each in ranked if each.record.seconds <= _IN_REACH * fastest]

    @property
    def field(self) -> list[Finalist]:
        """Each finalist once, the default first."""
        distinct: dict[str, Finalist] = {}
        for finalist in filter(None, (self.default, *self._challengers, *self.holders)):
            distinct.setdefault(finalist.record.id, finalist)
        return list(distinct.values())

    @property
    def leader(self) -> Finalist | None:
        """The fastest of this call's trials, while no final has been held."""
        built = [finalist for finalist in self.field if finalist.built and not self.winner]
        return min(built, key=lambda finalist: finalist.record.seconds, default=None)

    def decide(self, finalists: Sequence[Finalist], times: Sequence[Times], device: str) -> Finalist:
        """Give the finalists their new times, all taken on one device, and name the winner."""
        for finalist, taken in zip(finalists, times, strict=True):
            finalist.record = replace(finalist.record, run_secs=taken, device=device)
        self.winner = min(finalists, key=lambda finalist: finalist.record.seconds)
        if self.default in finalists and self.default is not None:
            # Round by round too, since a burst of noise can shift a median.
            ours, theirs = self.winner.record, self.default.record
            ratios = [mine / other for mine, other in zip(ours.run_secs, theirs.run_secs, strict=True)]
            # The best of several looks better than it is, and more so after few rounds.
            middle = statistics.median(ratios)
            doubt = _DOUBT * statistics.median(abs(ratio - middle) for ratio in ratios) / math.sqrt(len(ratios))
            if max(middle, ours.seconds / theirs.seconds) + doubt > self._margin:
                self.winner = self.default
        return self.winner
