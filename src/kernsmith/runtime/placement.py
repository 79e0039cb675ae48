"""Decides where kernels may write the caller's memory directly, and where a copy must stand in for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kernsmith.ir.errors import Error
from kernsmith.runtime.plan import Plan
from kernsmith.runtime.sizing import Sizing


class ArrayKind(NamedTuple):
    """What placement needs from an array library."""

    is_dense: Callable[[Any], bool]  # Contiguous, and aligned as kernels need.
    dense_copy: Callable[[Any], Any]
    overlap: Callable[[Any, Any], bool]


class Placement(NamedTuple):
    inputs: list[Any]  # What kernels read.
    direct: dict[int, Any]  # What they write, by output. The other outputs need new memory.
    wanted: list[tuple[int, Any]]  # The caller's arrays that must hold an output afterwards.


def place(plan: Plan, sizing: Sizing, kind: ArrayKind, arguments: Sequence[Any], given: Sequence[Any]) -> Placement:
    """`given` holds the caller's array for each output, or None."""
    inputs = [array if kind.is_dense(array) else kind.dense_copy(array) for array in arguments]
    direct: dict[int, Any] = {}
    wanted: list[tuple[int, Any]] = []
    for output, position in plan.aliases:
        wanted.append((output, arguments[position]))
        direct[output] = inputs[position]
        for other, array in enumerate(inputs):
            if other != position and kind.overlap(array, inputs[position]):
                inputs[other] = kind.dense_copy(array)
    for output, array in enumerate(given):
        if array is None:
            continue
        if (found := tuple(array.shape)) != (shape := sizing.results[output][0]):
            raise Error(f"out= for {plan.outputs[output].name!r} must have shape {shape}, but has shape {found}")
        wanted.append((output, array))
        if kind.is_dense(array) and not any(kind.overlap(array, other) for other in inputs):
            direct.setdefault(output, array)
    for count, (output, array) in enumerate(wanted):
        if any(other != output and kind.overlap(array, earlier) for other, earlier in wanted[:count]):
            raise Error(f"the memory for output {plan.outputs[output].name!r} overlaps another's: give each its own")
    return Placement(inputs, direct, wanted)
