"""The remote runner's worker: the same checks and timing as locally, and the blame for what goes wrong on the way."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from kernsmith.export.engine import engine_for
from kernsmith.export.toolchain import system_of
from kernsmith.ir.errors import Error
from kernsmith.runtime.memory import Array
from kernsmith.runtime.plan import Plan
from kernsmith.targets.hardware import Cpu, Hardware
from kernsmith.targets.processors import architecture_of
from kernsmith.tune.measuring.oracle import Oracle
from kernsmith.tune.measuring.rig import Rig
from kernsmith.tune.measuring.stopwatch import sweep_bytes
from kernsmith.tune.remote.agent import Agent
from kernsmith.tune.remote.device import RemoteDevice
from kernsmith.tune.remote.linking import CandidateLinker
from kernsmith.tune.remote.machine import OPENING_SECS, blaming, opencl_device_named, processor
from kernsmith.tune.remote.shell import agent_at
from kernsmith.tune.remote.timer import RemoteTimer
from kernsmith.tune.trials.errors import DeviceLostError
from kernsmith.tune.trials.runner import EvaluatorConfig, Job

PAUSES = (0.0, 0.0, 1.0, 2.0, 4.0)  # In seconds, before each attempt.

_SLOWDOWN, _SLOWDOWN_SECS = 3, 0.01  # A device is slow when a candidate takes so many times as long, and so much more.


class _Control(NamedTuple):
    """The first candidate that worked, with its time and the limit that it met."""

    job: Job
    seconds: float
    limit: float


class RemoteRig(Rig[RemoteTimer]):
    _agent: Agent
    _processor: Cpu

    def __init__(self, hardware: Hardware, config: EvaluatorConfig, alloc_repeat: int, url: str) -> None:
        super().__init__(hardware, config, alloc_repeat)
        self._url = url
        self._connection: ExitStack | None = None
        self._was_connected = False
        self._device: RemoteDevice | None = None
        self._loaded: list[RemoteTimer] = []
        self._linker = CandidateLinker()
        self._sweep = 0
        self._control: _Control | None = None

    def within(self, limit: float, method: str, *arguments: Any) -> Any:
        """A method's result, allowing the device so many seconds.

        A candidate is said to hang only when it has timed out twice, and each time one that worked before still runs at
        its old speed. All else that outlasts the attempts is the fault of the device or the connection.
        """
        hangs, trouble = 0, ""
        for pause in PAUSES:
            time.sleep(pause)
            try:
                try:
                    result = self._attempt(limit, method, *arguments)
                except TimeoutError:
                    trouble = f"{self._url} timed out after {limit:.3g} s, and is slower than it was: let it rest"
                    if (hangs := hangs + self._is_healthy(limit)) == 2:
                        raise Error(f"timed out after {limit:.3g} s, twice, on a device that runs others") from None
                    continue
            except ConnectionError as error:
                self.disconnect()
                what = "lost the connection to" if self._was_connected else "cannot connect to"
                trouble = f"{what} {self._url} ({len(PAUSES)} attempts): {error}"
                continue
            if method == "measure" and self._control is None:
                self._control = _Control(arguments[0], min(result), limit)
            return result
        raise DeviceLostError(trouble)

    def _is_healthy(self, limit: float) -> bool:
        if (control := self._control) is None:
            raise DeviceLostError(f"{self._url} timed out after {limit:.3g} s on its first trial: raise the timeout")
        with suppress(TimeoutError, Error):
            times = self._attempt(control.limit, "measure", control.job, math.inf)
            return bool(min(times) < _SLOWDOWN * control.seconds + _SLOWDOWN_SECS)
        return False

    def _attempt(self, limit: float, method: str, *arguments: Any) -> Any:
        self._open()
        self._agent.allow(limit)
        self._loaded.clear()
        try:
            result = getattr(self, method)(*arguments)
        except DeviceLostError as error:
            self._device = None
            raise DeviceLostError(f"cannot use {self._url}: {error}") from None
        except Error as error:
            # The candidate may have written anywhere on the device, but this process and the connection are sound.
            self._device = None
            raise Error(str(error)) from None
        for timer in self._loaded:
            timer.close()
        return result

    def _open(self) -> None:
        """Connect and open the device, unless that is done."""
        if self._connection is None:
            connection = ExitStack()
            self._agent, survey = connection.enter_context(agent_at(self._url, engine_for(self._hardware)))
            self._connection, self._was_connected = connection, True
            self._processor = processor(self._agent, survey)
        if self._device is not None and self._device.life == self._agent.life:
            return
        hardware, self._sweep = self._hardware, 0
        self._agent.allow(OPENING_SECS)
        with blaming(self._url):
            self._agent.restart()
            if isinstance(hardware, Cpu):
                _check_runs_on(hardware, self._processor)
                self._device = RemoteDevice(self._agent, hardware.threads)
            else:
                self._device = opencl_device_named(self._agent, hardware.name)

    def disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
        self._connection = self._device = None
        self._linker.close()

    def _load(self, plan: Plan, inputs: Sequence[Array], copies: int = 1) -> RemoteTimer:
        assert self._device is not None
        with self._device.explained():  # What an earlier timer queued may fail here.
            self._loaded.append(RemoteTimer(self._device, plan, self._linker.library(plan), inputs, copies))
        return self._loaded[-1]

    def _check(self, timer: RemoteTimer, oracle: Oracle) -> None:
        oracle.check_excerpts(timer.excerpts(oracle.positions))

    def _flush_caches(self) -> None:
        assert self._device is not None
        self._sweep = self._sweep or self._device.allocate(sweep_bytes(self._processor))
        self._agent.later("sweep", self._sweep, sweep_bytes(self._processor))


def _check_runs_on(target: Cpu, device: Cpu) -> None:
    advice = "describe it with runner.target('cpu')"
    is_alike = architecture_of(target.triple) == architecture_of(device.triple)
    if not is_alike or system_of(target.triple) != system_of(device.triple):
        raise Error(f"it is {device.triple}, and the target is {target.triple}: {advice}")
    if missing := sorted(target.features - device.features):
        raise Error(f"it lacks the target's {', '.join(missing)}: {advice}")
