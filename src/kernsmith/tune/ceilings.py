"""The limits of the device that a call of `tune` measures on, and how near to them a task can come."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from kernsmith.ir.dtype import DType
from kernsmith.ir.graph import Task, operation_count
from kernsmith.ir.size import typical
from kernsmith.ir.trace import Call
from kernsmith.targets.hardware import Cpu, Hardware
from kernsmith.tune.clock import Clock
from kernsmith.tune.records.record import TuningRecord, Work
from kernsmith.tune.trials.runner import Bench, Roof, last_level_cache

# Runs a probe on an idle device, and gives None if that fails.
Probed: TypeAlias = Callable[[Callable[[Bench], Any]], Any]

_PEAK_WORTH_KNOWING = 1e7  # Operations in a task.
_TRIALS_BEFORE_SURVEY = 16
_SURVEY_SHARE = 0.01  # Of the call's time.
_CPU_PROBE_SECS, _GPU_PROBE_SECS = 0.05, 0.3  # What one is expected to take, with compiling it.
_DISCREDIT = 1.25  # A kernel so far above the probe shows that the probe does not suit the device.
_FEWEST_BYTES, _MOST_BYTES = 1 << 16, 1 << 27


def traffic(task: Task) -> int:
    """The bytes that one run has to read or write. A table counts only as far as it is looked into."""
    total = sum(typical(output.size) * output.dtype.bytes for output in task.outputs)
    for tensor in task.inputs:
        readers = [node for node in task.nodes if tensor in node.operands]
        reads = sum(max(operation_count(node), *(typical(each.size) for each in node.outputs)) for node in readers)
        total += min(typical(tensor.size), reads) * tensor.dtype.bytes
    return total


def _is_float32(task: Task) -> bool:
    return all(tensor.dtype is DType.FLOAT32 for tensor in task.inputs)


class Ceilings:
    """`cold` says that weights are timed out of the cache, so a task that mostly reads them is held to the memory."""

    def __init__(self, tasks: Iterable[Task], hardware: Hardware, precision: str, cold: bool, clock: Clock) -> None:
        self._least_bytes, self._clock = 2 * last_level_cache(hardware) * cold, clock
        self._probe_secs = _CPU_PROBE_SECS if isinstance(hardware, Cpu) else _GPU_PROBE_SECS
        self._traffic = {task: traffic(task) for task in sorted(tasks, key=lambda task: -task.weight * task.flops)}
        self._sizes = {task: self._probe_bytes(task) for task in self._traffic}
        self._float32 = {task for task in self._traffic if not precision and _is_float32(task)}
        self._unsurveyed = list(dict.fromkeys(self._sizes.values()))
        self._bandwidths: dict[int, float] = {}
        self._survey_secs = self._surveyed_flops = self._fastest = 0.0
        self._peak: float | None = None

    def peak_share(self, task: Task, record: TuningRecord, probed: Probed) -> float | None:
        """The record's share of the arithmetic peak, where that is known well enough to steer the search."""
        # A rewrite does fewer multiplications than the task counts, and a dense task has one to try.
        is_rewritten = any(isinstance(step, Call) and step.primitive == "rewrite" for step in record.trace.steps)
        if is_rewritten or task.dense or task not in self._float32 or task.flops < _PEAK_WORTH_KNOWING:
            return None
        rate = task.flops / record.seconds
        self._fastest = max(self._fastest, rate)
        # A busy machine makes the peak look low, so it is measured again before a task is said to have reached it.
        if self._peak is None or rate > 0.95 * self._peak > 0:
            self._peak = max(self._peak or 0.0, probed(lambda bench: bench.peak_flops()) or 0.0)
        return rate / self._peak if self._peak else None

    def survey(self, trials: int, spare: float, probed: Probed) -> None:
        """Measure the roof for one more size of data, if the search can afford it."""
        if self._clock.seconds is None:
            is_affordable = self._survey_secs <= _SURVEY_SHARE * self._clock.elapsed
        else:
            is_affordable = self._survey_secs + self._probe_secs <= min(_SURVEY_SHARE * self._clock.seconds, spare / 10)
        if not self._unsurveyed or trials < _TRIALS_BEFORE_SURVEY or not is_affordable:
            return
        size, started = self._unsurveyed.pop(0), time.monotonic()
        roof: Roof | None = probed(lambda bench: bench.roof(size))
        self._survey_secs += time.monotonic() - started
        if roof is not None:
            self._surveyed_flops, self._bandwidths[size] = max(self._surveyed_flops, roof.flops), roof.bandwidth

    def work(self, task: Task) -> Work:
        peak, moved = max(self._peak or 0.0, self._surveyed_flops), self._traffic[task]
        if self._fastest > _DISCREDIT * peak:
            return Work(task.weight, task.flops, moved)
        bandwidth = self._bandwidths.get(self._sizes[task], 0.0)
        computing, moving = task.flops / peak if peak else 0.0, moved / bandwidth if bandwidth else 0.0
        # Other types have units of their own, whose peak is not measured.
        is_known = bandwidth > 0 and (task in self._float32 or moving >= computing)
        return Work(task.weight, task.flops, moved, peak, bandwidth, max(computing, moving) if is_known else 0.0)

    def _probe_bytes(self, task: Task) -> int:
        """The nearest power of two."""
        is_mostly_weights = 2 * sum(typical(t.size) * t.dtype.bytes for t in task.constant) > self._traffic[task]
        size = max(self._traffic[task], self._least_bytes * is_mostly_weights, _FEWEST_BYTES)
        return min(1 << (size * 2 // 3).bit_length(), _MOST_BYTES)
