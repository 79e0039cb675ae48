"""What the GPU spaces share: sizes of blocks and vectors, and dealing a loop's iterations out to threads."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from kernsmith.ir.index import Var
from kernsmith.ir.size import Extent, divide, greatest
from kernsmith.schedule import Schedule
from kernsmith.spaces.nest import Nest, stride
from kernsmith.targets.atoms import VECTOR_BYTES
from kernsmith.targets.hardware import Gpu

RESIDENT_THREADS = 1024  # On each processor: about what it takes to hide the latency of memory.
MAX_UNROLLED = 16
RESERVED_BYTES = 3072  # Of shared memory: barriers, and the alignment of buffers.


def shared_room(gpu: Gpu) -> int:
    return gpu.max_shared_bytes - RESERVED_BYTES


def ceil_power(count: int) -> int:
    """The least power of two that is no less than a count."""
    return 1 << max(count - 1, 0).bit_length()


def floor_power(count: int) -> int:
    return 1 << max(count.bit_length() - 1, 0)


def around(best: int, least: int, most: int) -> list[int]:
    """A power of two and its neighbours, kept within a range."""
    return [max(min(value, floor_power(most)), least) for value in (best, best * 2, best // 2, best * 4, best // 4)]


def block_sizes(gpu: Gpu, threads: int) -> list[int]:
    """Threads in a block, for this many in all: small blocks where large ones would leave processors idle."""
    best = min(max(floor_power(threads // gpu.processors), 64), 256)
    return around(best, 1, min(gpu.max_threads, ceil_power(threads)))[:3]


def vector_width(nest: Nest, var: Var, row: Extent | None = None) -> int:
    """The widest vector along a loop that keeps every row aligned."""
    leaf = nest.leaf
    moving = [r.dtype.bytes for r in leaf.reads if stride(r.tensor, r.indices, var) == 1]
    moving += [leaf.targets[0].dtype.bytes] if nest.output_stride(var) == 1 else []
    return aligned_width(row or var.extent, VECTOR_BYTES // min(moving, default=VECTOR_BYTES))


def aligned_width(extent: Extent, most: int) -> int:
    return next(width for width in (16, 8, 4, 2, 1) if width <= most and divide(extent, width)[1] == 0)


def fused(schedule: Schedule, loops: Sequence[Var | str]) -> str:
    return schedule.fuse(*(loop if isinstance(loop, str) else loop.name for loop in loops))


def bind_all(schedule: Schedule, kind: str, loops: Iterable[str]) -> None:
    for loop in loops:
        schedule.bind(loop, kind)


def unroll_if_short(schedule: Schedule, loop: str, most: int = MAX_UNROLLED) -> None:
    if isinstance(extent := schedule.counter(loop).extent, int) and extent <= most:
        schedule.bind(loop, "unrolled")


def dealt(schedule: Schedule, loop: str, threads: int, width: int) -> list[str]:
    """Deal a loop out in turns, a vector to each thread. Returns the loops over turns, threads and lanes."""
    turn, thread, lane = schedule.split(loop, threads, width)
    schedule.bind(thread, "thread")
    schedule.bind(lane, "vector")
    return [turn, thread, lane]


def tensor_bytes(schedule: Schedule, stage: str) -> int:
    return sum(greatest(tensor.size) * tensor.dtype.bytes for tensor in schedule.stage(stage).targets)
