"""Host memory for kernels: aligned, on huge pages when large, and reused once the caller has dropped it."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from sys import getrefcount
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kernsmith.ir.size import round_up
from kernsmith.runtime import system
from kernsmith.runtime.records import NumpyArray
from kernsmith.targets.processors import CACHE_LINE

Array: TypeAlias = NDArray[Any]

POISON = 0xFF  # NaN in every float type, so that an element which was never written shows.
FREE_REFERENCES = 2  # To the owner of a recycled block that nobody uses: the block's, and its kept array's.

_DATA_FIELD = NumpyArray.data.offset
_pointer_at = ctypes.c_size_t.from_address


def address_of(array: Array) -> int:
    """`array.ctypes.data`, which costs as much as a small kernel, read directly."""
    return _pointer_at(id(array) + _DATA_FIELD).value


def packed(sizes: Sequence[int], alignment: int) -> tuple[list[int], int]:
    """Aligned offsets that lay these sizes end to end, and the total."""
    offsets, total = [], 0
    for size in sizes:
        offsets.append(total)
        total += round_up(size, alignment)
    return offsets, total


def bytes_of(array: Array) -> Array:
    """The array's elements in row-major order as bytes: a view, if the array is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class Block:
    """Aligned bytes. Every array made from them refers to `owner`, so its reference count tells if any is alive."""

    def __init__(self, size: int) -> None:
        self.size = size
        if size >= system.HUGE_PAGE // 2:
            alignment = system.HUGE_PAGE
            self.owner = np.frombuffer(system.pages(round_up(size, alignment) + alignment), np.uint8)
        else:
            alignment = CACHE_LINE
            self.owner = np.empty(size + alignment, np.uint8)
        self.start = -address_of(self.owner) % alignment
        self.address = address_of(self.owner) + self.start

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any], offset: int = 0) -> Array:
        return np.ndarray(shape, dtype, self.owner, self.start + offset)


def aligned_arrays(forms: Sequence[tuple[tuple[int, ...], np.dtype[Any]]]) -> list[Array]:
    """Uninitialised arrays of these shapes and types that lie together in one block, each on a cache line."""
    offsets, total = packed([math.prod(shape) * dtype.itemsize for shape, dtype in forms], CACHE_LINE)
    block = Block(total)
    return [block.array(shape, dtype, offset) for (shape, dtype), offset in zip(forms, offsets, strict=True)]


def aligned_copies(arrays: Sequence[Array]) -> list[Array]:
    copies = aligned_arrays([(array.shape, array.dtype) for array in arrays])
    for copy, array in zip(copies, arrays, strict=True):
        copy[...] = array
    return copies


def aligned(arrays: Sequence[Array]) -> list[Array]:
    """The arrays themselves if each is contiguous and on a cache line, and otherwise copies that are."""
    ready = all(array.flags.c_contiguous and address_of(array) % CACHE_LINE == 0 for array in arrays if array.size)
    return list(arrays) if ready else aligned_copies(arrays)


def poisoned(shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> Array:
    array = Block(size).array(shape, dtype)
    bytes_of(array).fill(POISON)
    return array


class Recycler:
    """Memory for one output. Fresh pages fault when first written, which can take longer than the kernel."""

    KEPT = 2  # In `y = f(x)` the last result is still alive while the next is computed.

    def __init__(self) -> None:
        # An array to make views of, with its block. A repeated call's generated code takes from this same list.
        self.kept: list[tuple[Array, Block]] = []

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> Array:
        for last, block in self.kept:
            if getrefcount(block.owner) == FREE_REFERENCES + 1:  # The argument is one more.
                if last.shape == shape:
                    return last.view()
                if size <= block.size <= 2 * size:
                    break
        else:
            block = Block(size)
        last = block.array(shape, dtype)
        self.kept[:] = [(last, block), *(kept for kept in self.kept if kept[1] is not block)][: self.KEPT]
        return last.view()
