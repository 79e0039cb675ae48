"""Plans: a compiled model as plain data, which a device runs and a `.ksx` file stores."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from kernsmith.ir.artifact import Launch
from kernsmith.ir.expr import Tensor
from kernsmith.ir.size import Extent, Size, round_up
from kernsmith.targets.hardware import Cpu, Hardware
from kernsmith.targets.processors import CACHE_LINE

ARENA_ALIGNMENT = 512  # The most that an OpenCL device asks of a sub-buffer's offset.


class Region(Enum):
    INPUT = "input"
    OUTPUT = "output"  # Numbered through `Plan.outputs` and then `Plan.checks`.
    CONSTANT = "constant"
    TEMPORARY = "temporary"


@dataclass(frozen=True)
class Place:
    """Where a buffer lives: a position in one of the plan's lists."""

    region: Region
    index: int


@dataclass(frozen=True)
class Temporary:
    """A part of the arena, at a multiple of `ARENA_ALIGNMENT`. Parts that are never live together may overlap."""

    offset: Extent
    bytes: Extent


@dataclass(frozen=True)
class CompiledKernel:
    """One task's code. Its `origin` is "tuned", "transferred" or "default"."""

    name: str
    origin: str
    source: str
    code: bytes

    def __repr__(self) -> str:
        return f"CompiledKernel(name={self.name!r}, origin={self.origin!r})"


@dataclass(frozen=True)
class Step:
    """A launch of a function in `Plan.kernels[kernel]`, with a place for each of the launch's buffers."""

    kernel: int
    launch: Launch
    places: tuple[Place, ...]


@dataclass(frozen=True)
class Check:
    """A hidden output. If any of its elements is not zero after a call, the call fails with the message."""

    flag: Tensor
    message: str


@dataclass(frozen=True, eq=False)
class Plan:
    """Steps run in order. They write every element of every output, and no input but an aliased one.

    Each named size must follow from the inputs' shapes. Only a shared library needs kernels' symbols to differ.
    """

    hardware: Hardware
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    constants: tuple[NDArray[Any], ...]
    temporaries: tuple[Temporary, ...]
    kernels: tuple[CompiledKernel, ...]
    steps: tuple[Step, ...]
    checks: tuple[Check, ...] = ()
    aliases: tuple[tuple[int, int], ...] = ()  # (output, input) of one shape and type, which are the same memory.
    host: Cpu | None = None  # The processor beside a GPU, if the target names it.

    @property
    def results(self) -> tuple[Tensor, ...]:
        """The tensors of `Region.OUTPUT`."""
        return self.outputs + tuple(check.flag for check in self.checks)

    @cached_property
    def lengths(self) -> frozenset[Size]:
        """The lengths of all axes that are known only at call time."""
        tensors = (*self.results, *(tensor for step in self.steps for tensor in step.launch.buffers))
        return frozenset(extent for tensor in tensors for extent in tensor.shape if isinstance(extent, Size))

    @property
    def first_constant(self) -> int:
        """The slot that follows the inputs and results."""
        return len(self.inputs) + len(self.outputs) + len(self.checks)

    @property
    def first_temporary(self) -> int:
        return self.first_constant + len(self.constants)

    @property
    def scratch_bytes(self) -> int:
        """What each of a processor's threads needs, in whole cache lines."""
        return round_up(max((step.launch.shared_bytes for step in self.steps), default=0), CACHE_LINE)

    def slot(self, place: Place) -> int:
        """The place's number among inputs, results, constants and temporaries. An aliased output has its input's."""
        if place.region is Region.OUTPUT and place.index in dict(self.aliases):
            return dict(self.aliases)[place.index]
        firsts = 0, len(self.inputs), self.first_constant, self.first_temporary
        return firsts[list(Region).index(place.region)] + place.index

    @property
    def result_slots(self) -> list[int]:
        return [self.slot(Place(Region.OUTPUT, index)) for index in range(len(self.results))]
