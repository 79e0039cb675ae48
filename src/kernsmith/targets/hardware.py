"""Hardware as data: what lowering and the spaces may ask of a target."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import TypeAlias


@dataclass(frozen=True)
class Cpu:
    triple: str
    model: str  # LLVM's name for the processor.
    features: frozenset[str]  # LLVM's names for the features that are on.
    threads: int
    vector_bytes: int
    vector_registers: int
    l1_bytes: int
    l2_bytes: int  # Of one core.
    l3_bytes: int

    @property
    def has_spare_adders(self) -> bool:
        """Whether it can do a vector addition beside each multiply-add, in the same cycle."""
        return self.model in ("znver3", "znver4", "znver5")


class Language(Enum):
    CUDA = "cuda"
    OPENCL = "opencl"
    WGSL = "webgpu"


@dataclass(frozen=True)
class Gpu:
    language: Language
    name: str
    architecture: int  # CUDA's compute capability, as 75 or 90; otherwise 0.
    processors: int  # Multiprocessors, or compute units.
    warp: int  # Threads that can exchange registers; 1 where no such size may be assumed.
    max_threads: int  # In a block.
    max_shared_bytes: int  # In a block.
    max_cluster: int  # Blocks that can read each other's shared memory.
    l2_bytes: int
    float64: bool
    # Only WebGPU has these limits. Elsewhere they are zero.
    max_bindings: int = 0  # Storage buffers in a kernel.
    max_binding_bytes: int = 0
    max_grid: int = 0  # Blocks along one axis of a dispatch.
    # The number of the device to run on, if the target gives one. Devices that are alike share records.
    device: int | None = field(default=None, compare=False)

    @property
    def has_math_library(self) -> bool:
        """Whether its language has all of C's element functions, to nearly the last place."""
        return self.language is not Language.WGSL

    @property
    def has_assembly(self) -> bool:
        """Whether its language takes shuffles and the text of atoms."""
        return self.language is Language.CUDA

    @property
    def overlaps_kernels(self) -> bool:
        """Whether a kernel may start while the one before it ends."""
        return self.architecture >= 90


Hardware: TypeAlias = Cpu | Gpu
