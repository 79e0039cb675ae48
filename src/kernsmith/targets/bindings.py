"""Lays a kernel's buffers out over WebGPU's storage bindings, which are few and limited in size."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from kernsmith.ir.errors import ScheduleError
from kernsmith.ir.expr import Tensor
from kernsmith.ir.size import greatest, round_up
from kernsmith.targets.hardware import Gpu

GRANULE = 16  # The widest access. Every binding and every piece is a whole number of these bytes, and none is empty.


class Piece(NamedTuple):
    """One page of a buffer, which takes at most `bytes` from `offset` in its binding."""

    buffer: int  # A position among the kernel's buffers.
    page: int
    bytes: int
    offset: int
    written: bool


Binding = tuple[Piece, ...]  # One with several pieces is a pool, which the runtime fills.


def page_bytes(gpu: Gpu) -> int:
    """Tensors are held in pages of this size, of which only the last may be shorter."""
    return max(1 << gpu.max_binding_bytes.bit_length() - 1, GRANULE)


def page_sizes(size: int, gpu: Gpu) -> list[int]:
    """The bytes of each page that holds a tensor."""
    size, page = round_up(max(size, 1), GRANULE), page_bytes(gpu)
    return [min(page, size - start) for start in range(0, size, page)]


def bindings(buffers: Sequence[Tensor], written: Collection[Tensor], gpu: Gpu) -> tuple[Binding, ...]:
    """A binding for each page of each buffer, but that the smallest share pools where there would be too many."""
    sizes = [greatest(tensor.size) * tensor.dtype.bytes for tensor in buffers]
    if sum(sizes) <= gpu.max_bindings * page_bytes(gpu):
        pieces = (
            Piece(number, page, length, 0, buffers[number] in written)
            for number, size in enumerate(sizes)
            for page, length in enumerate(page_sizes(size, gpu))
        )
        alone = sorted(pieces, key=lambda piece: -piece.bytes)
        pools: list[Binding] = []
        while alone and len(alone) + len(pools) > gpu.max_bindings:
            piece = alone.pop()
            if pools and binding_bytes(pools[-1]) + piece.bytes <= page_bytes(gpu):
                pools[-1] += (piece._replace(offset=binding_bytes(pools[-1])),)
            else:
                pools.append((piece,))
        if len(pools) <= gpu.max_bindings:
            return tuple(sorted([*((piece,) for piece in alone), *pools]))
    largest = buffers[sizes.index(max(sizes))]
    raise ScheduleError(
        f"a kernel's {len(buffers)} tensors can take {sum(sizes):,} bytes, {max(sizes):,} of them for "
        f"{largest.name!r}, and do not fit the {gpu.max_bindings} bindings of {page_bytes(gpu):,} bytes that the "
        "target allows: use smaller shapes, or lower bounds on run-time sizes"
    )


def binding_bytes(binding: Binding) -> int:
    return binding[-1].offset + binding[-1].bytes
