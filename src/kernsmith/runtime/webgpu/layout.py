"""How a plan meets WebGPU, in Python and in a browser alike: its buffers, its bindings and the limits that it needs."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from kernsmith.ir.size import Extent, greatest
from kernsmith.runtime.plan import Plan, Step
from kernsmith.targets.bindings import GRANULE, Binding, Piece, binding_bytes
from kernsmith.targets.hardware import Gpu

WORD = 4  # Every copy is a whole number of these bytes.


class Bound(NamedTuple):
    """One binding of a step. A piece's `buffer` is its slot."""

    pieces: Binding
    writable: bool
    pooled: bool  # The pieces are copied into a pool before the step, and back if it writes them.


def bindings_of(plan: Plan, step: Step) -> list[Bound]:
    slots = [plan.slot(place) for place in step.places]
    bindings = [
        tuple(piece._replace(buffer=slots[piece.buffer]) for piece in map(Piece._make, binding))
        for binding in step.launch.bindings
    ]
    written = {piece.buffer for binding in bindings for piece in binding if piece.written}

    def bound(pieces: Binding) -> Bound:
        writable = any(piece.written for piece in pieces)
        # WebGPU forbids a second way to what a kernel writes, so an aliased input is read from a copy.
        return Bound(pieces, writable, len(pieces) > 1 or (pieces[0].buffer in written and not writable))

    return list(map(bound, bindings))


def memory_numbers(plan: Plan) -> list[int]:
    """For each temporary, the first one with which it shares buffers.

    A kernel may not read one part of a buffer and write another, so the arena is cut wherever a temporary starts.
    Those that start at one place are never live together.
    """
    firsts: dict[Extent, int] = {}
    return [
        firsts.setdefault(temporary.offset, number) if temporary.bytes != 0 else number
        for number, temporary in enumerate(plan.temporaries)
    ]


def folded(blocks: int, gpu: Gpu) -> tuple[int, int]:
    """The width and height of a dispatch with at least so many blocks."""
    height = -(-blocks // gpu.max_grid)
    return -(-blocks // height), height


def needed_limits(plan: Plan, gpu: Gpu) -> dict[str, int]:
    """The least limits that an adapter must have."""
    launches = [step.launch for step in plan.steps]
    layouts = [bindings_of(plan, step) for step in plan.steps]
    return limits_of(
        replace(
            gpu,
            max_threads=max((launch.threads for launch in launches), default=1),
            max_shared_bytes=max((launch.shared_bytes for launch in launches), default=0),
            max_grid=min(max((greatest(launch.grid) for launch in launches), default=1), gpu.max_grid),
            max_bindings=max(map(len, layouts), default=0),
            max_binding_bytes=max(
                (binding_bytes(each.pieces) for layout in layouts for each in layout), default=GRANULE
            ),
        )
    )


def limits_of(gpu: Gpu) -> dict[str, int]:
    """A target's limits, by their names in WebGPU."""
    return {
        "maxComputeInvocationsPerWorkgroup": gpu.max_threads,
        "maxComputeWorkgroupSizeX": gpu.max_threads,
        "maxComputeWorkgroupStorageSize": gpu.max_shared_bytes,
        "maxComputeWorkgroupsPerDimension": gpu.max_grid,
        "maxStorageBuffersPerShaderStage": gpu.max_bindings,
        "maxStorageBufferBindingSize": gpu.max_binding_bytes,
        "maxBufferSize": gpu.max_binding_bytes,
    }
