"""Turns points of a space into schedules, and remembers which have been visited."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from kernsmith.ir.errors import ScheduleError
from kernsmith.ir.graph import Task
from kernsmith.ir.program import Program
from kernsmith.ir.trace import Call, Plain, Trace
from kernsmith.schedule import Schedule
from kernsmith.targets import Target
from kernsmith.tune.search.point import Choice, Point, nearest, point_of

Space: TypeAlias = Callable[[Schedule], object]


def digest_of_calls(trace: Trace) -> bytes:
    """Equal for traces that make the same calls, whatever decisions led to them."""
    calls = [(step.primitive, step.arguments) for step in trace.steps if isinstance(step, Call)]
    return hashlib.blake2b(repr(calls).encode(), digest_size=12).digest()


@dataclass(frozen=True)
class Candidate:
    """A schedule that has not been measured."""

    point: Point
    trace: Trace
    program: Program


@dataclass(slots=True)
class _Fork:
    """A place in the tree of decisions. Until a run of the space has passed through it, it has no options."""

    name: str = ""
    options: tuple[Plain, ...] = ()
    branches: dict[int, _Fork] = field(default_factory=dict)
    is_end: bool = False
    made: bytes | None = None  # At an end, the schedule's digest; None if the space refused the point.
    spent: bool = False  # Every end below has been visited.

    def open_ranks(self) -> list[int]:
        return [rank for rank in range(len(self.options)) if rank not in self.branches or not self.branches[rank].spent]


_Pick: TypeAlias = Callable[[_Fork], int]


@dataclass(frozen=True)
class _Run:
    choices: tuple[Choice, ...]
    forks: tuple[_Fork, ...]  # From the root to the end.
    outcome: Schedule | ScheduleError


class Explorer:
    """One task's space. Running a space takes milliseconds, so what the tree of past runs can answer, it does."""

    def __init__(self, task: Task, target: Target, space: Space) -> None:
        self._task, self._target, self._space = task, target, space
        self._root = _Fork()
        self._latest: _Run | None = None
        self.visited: set[bytes] = set()  # Digests, of this call's candidates and of stored records.

    @property
    def exhausted(self) -> bool:
        return self._root.spent

    def visit(self, point: Point) -> Candidate | None:
        """The schedule at a point, or None if it has been visited. Raises ScheduleError if the point is invalid."""
        if not self.is_new(point):
            return None
        end = self._recall(point)[1]
        run = self._latest if self._latest and self._latest.forks[-1] is end else self._run(_towards(point))
        run.forks[-1].spent = True
        for fork in reversed(run.forks[:-1]):
            fork.spent = not fork.open_ranks()
        if isinstance(run.outcome, ScheduleError):
            raise run.outcome
        trace = run.outcome.trace
        if digest_of_calls(trace) in self.visited:
            return None
        self.visited.add(digest_of_calls(trace))
        return Candidate(point_of(run.choices), trace, run.outcome.program)

    def is_new(self, point: Point) -> bool:
        """False if the point is known to have been visited."""
        end = self._recall(point)[1]
        return end is None or not end.spent

    def choices(self, point: Point) -> tuple[Choice, ...]:
        """Every decision on the way to a point."""
        choices, end = self._recall(point)
        return choices if end else self._run(_towards(point)).choices

    def made(self, point: Point) -> bytes | None:
        """The digest of the schedule at a point that has been reached."""
        end = self._recall(point)[1]
        return end.made if end else None

    def random_point(self, rng: random.Random, falloff: float = 1.0) -> Point:
        """A point not yet visited, if any is left. Each option is `falloff` times as likely as the one before it."""

        def pick(fork: _Fork) -> int:
            ranks = fork.open_ranks() or [0]
            return rng.choices(ranks, [falloff**place for place in range(len(ranks))])[0]

        return point_of(self._run(pick).choices)

    def _recall(self, point: Point) -> tuple[tuple[Choice, ...], _Fork | None]:
        """The known part of the way to a point, and its end if that is known too."""
        pick, choices = _towards(point), []
        fork: _Fork | None = self._root
        while fork and fork.options:
            choices.append(Choice(fork.name, fork.options, pick(fork)))
            fork = fork.branches.get(choices[-1].rank)
        return tuple(choices), fork if fork and fork.is_end else None

    def _run(self, pick: _Pick) -> _Run:
        choices: list[Choice] = []
        forks = [self._root]

        def decide(name: str, options: tuple[Plain, ...]) -> Plain:
            fork = forks[-1]
            fork.name, fork.options = name, options
            choices.append(Choice(name, options, pick(fork)))
            forks.append(fork.branches.setdefault(choices[-1].rank, _Fork()))
            return choices[-1].value

        schedule = Schedule(self._task, self._target, decide)
        outcome: Schedule | ScheduleError = schedule
        try:
            self._space(schedule)
            forks[-1].made = digest_of_calls(schedule.trace)
        except ScheduleError as error:
            outcome = error
        forks[-1].is_end = True
        self._latest = _Run(tuple(choices), tuple(forks), outcome)
        return self._latest


def _towards(point: Point) -> _Pick:
    """Takes each of the point's values, or the nearest on offer, and the default elsewhere."""
    values = {move.name: move.value for move in point}

    def pick(fork: _Fork) -> int:
        if fork.name not in values:
            return 0
        value = values[fork.name]
        return fork.options.index(value) if value in fork.options else nearest(value, fork.options)

    return pick
