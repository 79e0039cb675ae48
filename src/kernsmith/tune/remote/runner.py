"""The runner for a device that is reached through `ssh` or `adb`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from kernsmith.targets import Target
from kernsmith.targets.hardware import Gpu
from kernsmith.tune.measuring.bench import RigBench
from kernsmith.tune.remote.url import shell_command
from kernsmith.tune.trials.runner import Bench, DeviceRunner


@dataclass(frozen=True)
class RemoteRunner(DeviceRunner):
    """Runs on the processor or OpenCL device of the machine at "ssh://user@host:22" or "adb://serial".

    That machine needs nothing installed, and is left as it was. `timeout_sec` counts only its own time.
    """

    url: str

    def __post_init__(self) -> None:
        super().__post_init__()
        shell_command(self.url)

    def target(self, spec: str = "cpu", threads: int | None = None, **limits: Any) -> Target:
        """Asks the device. A GPU's `host` is the processor beside it."""
        from kernsmith.tune.remote.machine import RemoteMachine

        machine = RemoteMachine(self.url)
        target = Target.on(machine, spec, threads, **limits)
        if isinstance(target.hardware, Gpu) and target.host is None:
            target.host = Target.on(machine, "cpu")
        return target

    def open(self, target: Target) -> Bench:
        from kernsmith.export.engine import engine_for
        from kernsmith.export.toolchain import linker_path

        # Each refuses at once what could never work.
        engine_for(target.hardware)
        linker_path()
        return _RemoteBench(target, self, "kernsmith.tune.remote.rig:RemoteRig", self.url, self.url)


class _RemoteBench(RigBench):
    def _within(self, seconds: float, method: str, *arguments: Any) -> Any:
        return self._worker.call("within", seconds, method, *arguments)
