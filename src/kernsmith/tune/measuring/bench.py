"""The bench of one device: a rig in a worker process, with limits on its time and a lock on the device."""

from __future__ import annotations

import os
import platform
import threading
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from kernsmith.targets import Target
from kernsmith.targets.hardware import Cpu, Hardware, Language
from kernsmith.tune.measuring.device_lock import device_lock
from kernsmith.tune.trials.runner import Bench, DeviceRunner, EvaluatorConfig, Job, Roof, Times
from kernsmith.tune.trials.worker import Worker

# With no timeout given, a candidate is taken to hang after so many times what its task's first trial took.
_PATIENCE, _LEAST_PATIENCE_SECS, _FIRST_PATIENCE_SECS = 20, 5.0, 120.0


def _lock_name(hardware: Hardware) -> str:
    if isinstance(hardware, Cpu):
        return "cpu"
    if hardware.language is not Language.CUDA:
        return str(hardware.language.value)
    # Each card has a lock of its own. A process numbers only the cards that it can see.
    number, visible = hardware.device or 0, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return f"cuda{dict(enumerate(visible)).get(number) or number}"


class RigBench(Bench):
    """A rig in a worker process. `url` names the machine that it runs candidates on, unless that is this one."""

    def __init__(self, target: Target, settings: DeviceRunner, rig: str, url: str = "", *arguments: Any) -> None:
        hardware, config = target.hardware, settings.evaluator_config or EvaluatorConfig()
        self._worker = Worker(rig, hardware, config, settings.alloc_repeat or 1, *arguments)
        self._target, self._settings = target, settings
        self._first_secs: dict[str, float] = {}
        self.device = f"{hardware.model if isinstance(hardware, Cpu) else hardware.name} on {url or platform.node()}"
        self.shares_cores = isinstance(hardware, Cpu) and not url
        self._lock_name = url + _lock_name(hardware)
        self._closed = threading.Event()

    def measure(self, job: Job, best: float) -> Times:
        self._prepare(job)
        started = time.monotonic()
        times: Times = self._within(self._timeout(job), "measure", job, best)
        self._first_secs.setdefault(job.key, time.monotonic() - started)
        self._cool_down()
        return times

    def compare(self, jobs: Sequence[Job], seconds: float) -> list[Times]:
        self._prepare(jobs[0])
        times: list[Times] = self._within(seconds + 3 * len(jobs) * self._timeout(jobs[0]), "compare", jobs, seconds)
        self._cool_down()
        return times

    def peak_flops(self) -> float | None:
        peak: float | None = self._within(_FIRST_PATIENCE_SECS, "peak_flops")
        return peak

    def roof(self, size: int) -> Roof | None:
        roof: Roof = self._within(_FIRST_PATIENCE_SECS, "roof", self._target, size)
        return roof

    def exclusive(self, seconds: float) -> AbstractContextManager[object]:
        return device_lock(self._lock_name, seconds)

    def close(self) -> None:
        self._closed.set()
        self._worker.close()

    def _within(self, seconds: float, method: str, *arguments: Any) -> Any:
        return self._worker.call(method, *arguments, timeout=seconds)

    def _prepare(self, job: Job) -> None:
        """Inputs and reference values are not the candidate's work, so its timeout does not cover them."""
        self._worker.call("prepare", job)

    def _timeout(self, job: Job) -> float:
        if self._settings.timeout_sec is not None:
            return self._settings.timeout_sec
        if job.key not in self._first_secs:
            return _FIRST_PATIENCE_SECS
        return max(_LEAST_PATIENCE_SECS, _PATIENCE * self._first_secs[job.key])

    def _cool_down(self) -> None:
        self._closed.wait(self._settings.cooldown_sec or 0.0)
