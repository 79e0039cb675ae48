"""Which weights `torch.compile` packs, and noticing that one has changed since.

PyTorch's version counters miss edits through `.data` and through NumPy, so each call reads the packed weights' sources
once, for a checksum of each.
"""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Set
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kernsmith import lang, ops
from kernsmith.graph import assemble, partition
from kernsmith.graph.access import is_contraction, points
from kernsmith.graph.rewriting import consumers, scopes
from kernsmith.graph.simplify import simplified
from kernsmith.ir.size import typical
from kernsmith.lang import Module, Tensor
from kernsmith.runtime import Executable
from kernsmith.targets import Target
from kernsmith.targets.hardware import Cpu

_SMALL = 1 << 16  # Elements. The checksum of so few costs next to nothing, and folding them may save a pass.
_LEAST_USES = 8  # Of each element in a call. With fewer, reading the weight is all that its kernel waits for.


def is_weight(argument: Any) -> bool:
    """Whether an argument that a graph was captured with is a module's parameter or buffer."""
    return isinstance(argument, torch.nn.Parameter) or hasattr(argument, "_dynamo_static_input_type")


def can_watch(weight: torch.Tensor) -> bool:
    """Whether its elements fill one run of the host's memory. On a GPU every call would have to wait for the check."""
    ordered = weight.permute(sorted(range(weight.ndim), key=weight.stride, reverse=True))
    return weight.is_cpu and weight.numel() > 0 and ordered.is_contiguous()


def needs_copy(weight: torch.Tensor) -> bool:
    """Whether kernels cannot read it where it lies, as in a mapped file whose header has an odd length."""
    return not weight.is_contiguous() or weight.data_ptr() % weight.itemsize != 0


def _words(weight: torch.Tensor) -> NDArray[np.uint32]:
    """The aligned words that the weight lies in. What little they add at its ends is on the same pages."""
    first, end = weight.data_ptr() // 4, (weight.data_ptr() + weight.nbytes + 3) // 4
    return np.frombuffer(memoryview((ctypes.c_uint32 * (end - first)).from_address(4 * first)), np.uint32)


def worth_packing(module: Module, weights: Set[Tensor]) -> set[Tensor]:
    """Less those that cost more to check than packing gains.

    Those are tables, matrices that meet only a few rows, and every weight of a graph that multiplies no matrices.
    """
    nodes = simplified(module).nodes
    if not any(map(is_contraction, nodes)):
        return set()
    readers = consumers(nodes)

    def uses(weight: Tensor) -> int:
        return sum(typical(points(axes)) for node in readers[weight] for _, axes in scopes(node))

    return {w for w in weights if typical(w.size) <= _SMALL or uses(w) >= _LEAST_USES * typical(w.size)}


class Watch:
    """The state of some of a call's arguments, by position. It keeps their memory, but not the tensors themselves."""

    def __init__(self, weights: Mapping[int, torch.Tensor], target: Target) -> None:
        self._positions = list(weights)
        self._addresses = [weight.data_ptr() for weight in weights.values()]
        self._storages = [weight.untyped_storage() for weight in weights.values()]
        self._words = list(map(_words, weights.values()))
        tensors = [lang.placeholder(words.shape, "uint32") for words in self._words]
        module = lang.function(tensors, ops.stack(list(map(_checksum, tensors))))
        host = target if isinstance(target.hardware, Cpu) else Target("cpu")
        self._checksums = Executable(assemble(partition(module, host), host, {}))
        self._sums: list[int] = self._checksums(*self._words).tolist()

    def changed(self, arguments: tuple[Any, ...]) -> list[int]:
        """The positions of the weights that have moved or been written to."""
        found, known = [arguments[position].data_ptr() for position in self._positions], self._addresses
        # Memory that a tensor has left may be gone.
        if found == known:
            found, known = self._checksums(*self._words).tolist(), self._sums
        return [] if found == known else [n for n, a, b in zip(self._positions, found, known, strict=True) if a != b]


def _checksum(words: Tensor) -> Tensor:
    """Each word is scrambled one to one, so a change to one word always shows. Others hide once in 2**32 times."""
    k = lang.reduce_axis(words.shape[0])
    mixed = words[k] + k.astype("uint32") * 0x9E3779B1
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        mixed = (mixed ^ (mixed >> shift)) * factor
    return lang.compute((), lambda: lang.sum(mixed ^ (mixed >> 16), k), "checksum")
