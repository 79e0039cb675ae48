"""Artifacts: one task's machine code, with what is needed to launch it."""

from __future__ import annotations

from dataclasses import dataclass

from kernsmith.ir.expr import Tensor
from kernsmith.ir.size import Dim, Extent
from kernsmith.ir.stage import Stage


@dataclass(frozen=True)
class TensorMap:
    """A Hopper tiled tensor map over one of a launch's buffers. Dimensions are listed innermost first."""

    buffer: int  # A position in `Launch.buffers`.
    dtype: str
    shape: tuple[Extent, ...]
    strides: tuple[Extent, ...]  # In bytes, for all dimensions but the first.
    box: tuple[int, ...]
    steps: tuple[int, ...]
    swizzle: int  # In bytes: 0, 32, 64 or 128.


@dataclass(frozen=True)
class Launch:
    """One call of a compiled function. With a grid of zero, nothing is called.

    CPU: `void symbol(void **buffers, int64_t *sizes, void *scratch, int64_t begin, int64_t end)` runs the work items
    `begin..end-1` out of `grid`. Scratch is the calling thread's own `shared_bytes`, aligned to 64. Buffers need only
    their element's alignment.

    GPU: `symbol(buffers..., int64 sizes..., tensor maps by value...)` runs on a one-dimensional grid of blocks of
    `threads`. Buffers are aligned to 16 bytes. On CUDA `shared_bytes` is dynamic shared memory; OpenCL source declares
    its own. WGSL does too, takes the buffers through `bindings`, and then the sizes as int32 in a uniform buffer.
    """

    symbol: str
    buffers: tuple[Tensor, ...]
    sizes: tuple[Dim, ...]
    grid: Extent
    threads: int = 1
    shared_bytes: int = 0
    cluster: int = 1
    tensor_maps: tuple[TensorMap, ...] = ()
    overlapped: bool = False  # It may start before the launch before it ends, and waits for that by itself.
    bindings: tuple[tuple[tuple[int, int, int, int, bool], ...], ...] = ()  # For WGSL: see `targets.bindings.Piece`.
    turns: Extent = 0  # For WGSL: the most turns that the loops of one thread take in all.
    wave: int = 0  # For a CPU: as in `Kernel`.


@dataclass(frozen=True, eq=False)
class Artifact:
    """A launch's buffer is an input or output of the task, the output of a `prepared` stage, or workspace."""

    code: bytes  # An object file, a cubin, or source in OpenCL or WGSL.
    source: str
    launches: tuple[Launch, ...]
    prepared: tuple[Stage, ...]  # Read only constants, and run once on the host: weight packing.
    workspace: tuple[Tensor, ...]
