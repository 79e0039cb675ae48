"""What an executable needs from a device. `cpu.py`, `opencl.py`, `webgpu/` and `cuda/` each provide it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from kernsmith.runtime.memory import Array
from kernsmith.runtime.plan import Plan
from kernsmith.runtime.sizing import Sizing


class Frame(Protocol):
    """The memory of one call. Calls that overlap in time have different frames."""

    def run(self, sizing: Sizing, inputs: Sequence[Array], results: Sequence[Array]) -> None:
        """Fill the results. All arrays are contiguous host arrays, and an aliased result is its input."""


class Timer(Protocol):
    """A plan with its own copy of some inputs, ready to be run repeatedly with no Python between the runs."""

    def seconds(self, number: int = 1) -> float:
        """The mean time of `number` runs, back to back."""

    def step_seconds(self) -> list[float]:
        """The time of each step in one run."""

    def outputs(self) -> list[Array]:
        """Copies of the last run's outputs. An element that no kernel wrote has all its bits set."""


class Device(Protocol):
    """A plan's code and constants, loaded."""

    plan: Plan
    memory_bytes: int  # The most that one tensor can take.

    def frame(self) -> Frame: ...

    def guarded_frame(self) -> Frame:
        """A slow frame that keeps every buffer apart, and fails on an access outside one."""

    def timer(self, sizing: Sizing, inputs: Sequence[Array], copies: int) -> Timer: ...
