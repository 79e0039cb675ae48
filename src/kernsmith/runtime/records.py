"""The records that Python and the generated thread pool share. Every field is a 64-bit word."""

from __future__ import annotations

import ctypes
from typing import Any

SPIN_NANOSECONDS = 200_000  # Long enough to bridge the Python between two calls in a loop.

_LINE_PAIR = 16  # Words in the two cache lines that a core fetches together.


def _apart(*groups: tuple[str, ...]) -> list[tuple[str, Any]]:
    """Each group of fields on cache lines of its own, so that writing one does not slow the readers of another."""
    fields: list[tuple[str, Any]] = []
    for group in groups:
        fields += [*word_fields(*group), (f"_after_{group[0]}", ctypes.c_int64 * (_LINE_PAIR - len(group)))]
    return fields


def word_fields(*names: str) -> list[tuple[str, Any]]:
    return [(name, ctypes.c_int64) for name in names]


class Step(ctypes.Structure):
    _fields_ = word_fields("function", "grid", "wave", "sizes", "first_buffer", "buffer_count")


class Call(ctypes.Structure):
    """`slots` has, for each of `buffers`, its place in a row of addresses. `times` is null, or a word for each step."""

    _fields_ = word_fields(
        *("pool", "steps", "step_count", "slots", "buffers", "scratch"),
        *("rows", "row_length", "row_count", "next_row", "runs", "times"),
    )


class Share(ctypes.Structure):
    """One thread's part of a launch. `units` holds the unclaimed range, as `front << 32 | back`.

    The units cut up `count` items from `first`: the whole launch, or one wave of it.
    """

    _fields_ = _apart(("units", "first", "count", "step", "call", "pool", "thread", "worker"))


class Pool(ctypes.Structure):
    """Followed in memory by a share for each thread. `started` is the process that has the workers, if any has."""

    _fields_ = _apart(("threads", "spin_nanoseconds", "started", "stopping"), ("owned",), ("asleep",), ("unfinished",))


class NumpyArray(ctypes.Structure):
    """The start of `PyArrayObject` in NumPy's C interface. `rank` and `flags` fill the low halves of their words."""

    _fields_ = (
        ("_before_type", ctypes.c_char * (object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p))),
        *word_fields("type", "data", "rank", "shape", "strides", "base", "dtype", "flags"),
    )
