"""Sorts records into what a report says: each target's kernels, how their times fell, and why trials failed."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

from kernsmith.targets.target import key_fields
from kernsmith.tune.records.database import Database
from kernsmith.tune.records.record import TuningRecord

_Key = TypeVar("_Key", bound=Hashable)

_EXAMPLES = 3
# What follows these words differs from one trial to the next.
_BEFORE_DETAILS = re.compile(r"\w+ failed: (wrong answer|timed out|the worker crashed \(.*?\))")


@dataclass(frozen=True, eq=False)
class Kernel:
    """A task that has a winner. `records` are its trials, oldest first."""

    winner: TuningRecord
    records: Sequence[TuningRecord]

    @cached_property
    def default_secs(self) -> float | None:
        return next((each.seconds for each in reversed(self.records) if not each.point and each.failure is None), None)

    @cached_property
    def first_secs(self) -> float:
        """Where its search began."""
        return self.default_secs or next(each.seconds for each in self.records if each.failure is None)

    @cached_property
    def curve(self) -> list[float]:
        """The best time after each trial. One that the finals did not bear out counts as the winner's."""
        best, curve = self.first_secs, []
        for record in self.records:
            best = max(min(best, record.seconds), self.winner.seconds)
            curve.append(best)
        return curve

    @property
    def total_secs(self) -> float:
        return self.winner.work.uses * self.winner.seconds

    @property
    def longest_secs(self) -> float:
        """Of its two bars."""
        return self.winner.work.uses * max(self.winner.seconds, self.first_secs)


class Cause(NamedTuple):
    text: str
    trials: int
    tasks: list[tuple[str, int]]
    examples: list[TuningRecord]


@dataclass(frozen=True)
class Section:
    """All that was measured for one target and precision. The slowest kernel is first."""

    records: Sequence[TuningRecord]
    kernels: Sequence[Kernel]

    @property
    def title(self) -> str:
        first = self.records[0]
        parts = key_fields(first.target)
        threads = f"{parts['threads']} thread{'s' * (parts['threads'] != '1')}" if "threads" in parts else ""
        words = parts.get("name") or parts.get("model") or first.target, parts.get("language"), threads, first.precision
        return ", ".join(filter(None, words))

    @property
    def devices(self) -> list[tuple[str, int]]:
        return Counter(record.device for record in self.records).most_common()

    @property
    def first_secs(self) -> float:
        return sum(kernel.winner.work.uses * kernel.first_secs for kernel in self.kernels)

    @cached_property
    def best_secs(self) -> float:
        return sum(kernel.total_secs for kernel in self.kernels)

    @property
    def passes_limit(self) -> bool:
        return any(kernel.winner.work.limit_secs > kernel.winner.seconds for kernel in self.kernels)

    @property
    def curve(self) -> list[float]:
        """The time of all kernels after each trial."""
        changes: dict[str, float] = {}
        for kernel in self.kernels:
            for record, before, after in zip(
                kernel.records, [kernel.first_secs, *kernel.curve], kernel.curve, strict=False
            ):
                changes[record.id] = kernel.winner.work.uses * (after - before)
        total, curve = self.first_secs, []
        for record in self.records:
            total += changes.get(record.id, 0.0)
            curve.append(max(total, self.best_secs))
        return curve

    @cached_property
    def causes(self) -> list[Cause]:
        """The commonest first."""
        groups = _grouped((record for record in self.records if record.failure is not None), _cause)
        causes = [
            Cause(_heading(group), len(group), Counter(r.task_name for r in group).most_common(), group[:_EXAMPLES])
            for group in groups.values()
        ]
        return sorted(causes, key=lambda cause: -cause.trials)


def sections(database: Database) -> list[Section]:
    """The most recently tuned first."""
    winners = {record.owner: record for record in database.best_records()}
    found = []
    for newest_first in _grouped(reversed(database.records()), lambda each: (each.target, each.precision)).values():
        records = newest_first[::-1]
        by_task = _grouped(records, lambda each: each.owner)
        kernels = [Kernel(winners[task], trials) for task, trials in by_task.items() if task in winners]
        found.append(Section(records, sorted(kernels, key=lambda kernel: -kernel.total_secs)))
    return found


def _first_line(record: TuningRecord) -> str:
    return (record.failure or "").strip().partition("\n")[0]


def _heading(failures: Sequence[TuningRecord]) -> str:
    line, *others = set(map(_first_line, failures))
    return _cause(failures[0]) if others or _BEFORE_DETAILS.match(line) else line


def _cause(record: TuningRecord) -> str:
    line = _first_line(record)
    known = _BEFORE_DETAILS.match(line)
    return known[0] if known else re.sub(r"\b\d[\d.,]*(e[-+]?\d+)?\b", "N", line)


def _grouped(records: Iterable[TuningRecord], key: Callable[[TuningRecord], _Key]) -> dict[_Key, list[TuningRecord]]:
    groups = defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return groups
