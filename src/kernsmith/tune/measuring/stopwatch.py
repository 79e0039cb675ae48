"""Decides how often a loaded candidate runs for its times."""

from __future__ import annotations

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import numpy as np

from kernsmith.runtime.memory import Array
from kernsmith.runtime.plan import Plan
from kernsmith.targets.hardware import Cpu
from kernsmith.targets.local_cpu import local_cpu
from kernsmith.targets.processors import CACHE_LINE
from kernsmith.tune.trials.runner import EvaluatorConfig, Times

_SAMPLE_SECS = 0.0007  # Long enough to drown the clock and the waking of threads.
_MOST_RUNS = 2000  # In one sample whose length was not asked for.
_TRIAL_SECS = 0.006
_SURE_SECS = 0.002
_LONG_RUN_SECS = 0.004
_FEWEST_SAMPLES, _MOST_SAMPLES = 3, 7
_HOPELESS, _UNLIKELY = 1.6, 1.15  # A candidate's time over the best, at which one sample is enough, or two.
_FEWEST_ROUNDS, _MOST_ROUNDS = 2, 41


class Timed(Protocol):
    """A plan that is loaded, here or on another machine."""

    def seconds(self, number: int = 1) -> float: ...


Loader: TypeAlias = Callable[[Plan, Sequence[Array]], Timed]


def sweep_bytes(cpu: Cpu) -> int:
    """So much memory pushes all else out of the caches."""
    return 2 * max(cpu.l3_bytes, cpu.l2_bytes)


@functools.cache
def _sweep() -> Array:
    return np.ones(sweep_bytes(local_cpu()), np.uint8)


def flush_cpu_caches() -> None:
    _sweep()[::CACHE_LINE] += 1


class Stopwatch:
    """Times one candidate. It has a timer for each typical size, and its time is their geometric mean."""

    def __init__(
        self, timers: Sequence[Timed], config: EvaluatorConfig, flush: Callable[[], None] = flush_cpu_caches
    ) -> None:
        self._timers, self._config, self._flush = timers, config, flush
        self._numbers = [config.number or 1] * len(timers)

    def sample(self) -> float:
        return math.pow(math.prod(map(self._seconds, range(len(self._timers)))), 1 / len(self._timers))

    def warm(self, expected: float) -> None:
        """Wake the threads, and bring back what other work pushed out of the cache. A long run needs neither."""
        if expected < _LONG_RUN_SECS:
            for timer in self._timers:
                timer.seconds(1)

    def times(self, best: float) -> Times:
        """As many samples as were asked for, or else as the candidate's chance of being the best deserves."""
        if not is_adaptive(self._config):
            return tuple(self.sample() for _ in range(self._config.repeat or 1))
        times = [self.sample()]
        wanted = int(np.clip(_TRIAL_SECS / max(times[0], _SAMPLE_SECS), _FEWEST_SAMPLES, _MOST_SAMPLES))
        while len(times) < wanted:
            # A short sample is easily spoilt by an interruption, and another costs next to nothing.
            is_sure = len(times) >= _FEWEST_SAMPLES or sum(times) >= _SURE_SECS
            if is_sure and min(times) > best * (_HOPELESS if len(times) == 1 else _UNLIKELY):
                break
            times.append(self.sample())
        return tuple(times)

    def _seconds(self, position: int) -> float:
        config, timer = self._config, self._timers[position]
        if config.min_repeat_ms is not None:
            least, most = config.min_repeat_ms / 1000, math.inf
        else:
            least, most = 0.0 if config.number or config.enable_cpu_cache_flush else _SAMPLE_SECS, _MOST_RUNS
        while True:
            if config.enable_cpu_cache_flush:
                self._flush()
            number = self._numbers[position]
            seconds = max(timer.seconds(number), 1e-9)
            if seconds * number >= least or number >= most:
                return seconds
            self._numbers[position] = int(min(math.ceil(1.2 * least / seconds), 100 * number, most))


def is_adaptive(config: EvaluatorConfig) -> bool:
    return config.number is None and config.repeat is None and config.min_repeat_ms is None


def in_turns(watches: Sequence[Stopwatch], seconds: float, count: int | None) -> list[Times]:
    """Times for each candidate, taken in alternating rounds so that drift treats all alike.

    With a `count`, each gets that many, every one the median of its share of the rounds.
    """
    samples: list[list[float]] = [[] for _ in watches]
    turns = list(zip(watches, samples, strict=True))
    deadline = time.monotonic() + seconds
    fewest = count or _FEWEST_ROUNDS
    while len(samples[0]) < fewest or (len(samples[0]) < _MOST_ROUNDS and time.monotonic() < deadline):
        for watch, taken in turns:
            watch.warm(min(taken, default=0.0))
            taken.append(watch.sample())
        turns.reverse()
    if count is None:
        return [tuple(taken) for taken in samples]
    return [tuple(statistics.median(taken[start::count]) for start in range(count)) for taken in samples]
