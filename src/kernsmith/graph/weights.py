"""Packing a model's weights straight into the memory that they run from."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from kernsmith.ir.expr import Tensor
from kernsmith.ir.reference import fold_into
from kernsmith.ir.reference.nodes import shape_of
from kernsmith.ir.stage import Stage
from kernsmith.runtime.memory import Array, aligned_arrays
from kernsmith.targets.local_cpu import usable_threads

# Each thread holds a few temporaries of its weight's size, and more would only wait for memory.
_MOST_THREADS = 4

# Limits that overlapped in time could be undone in the wrong order.
_limiting = threading.Lock()
os.register_at_fork(before=_limiting.acquire, after_in_parent=_limiting.release, after_in_child=_limiting.release)


@dataclass(frozen=True, eq=False)
class Weight:
    """A constant buffer: one of the arrays, or what the stages make of them."""

    tensor: Tensor
    stages: Sequence[Stage]
    arrays: Mapping[Tensor, Array]  # Each has the size, not always the shape, of its tensor.


def packed(weights: Sequence[Weight]) -> tuple[Array, ...]:
    """The weights in one aligned block. They share no memory with the module, whose arrays are the user's."""
    results = aligned_arrays([(shape_of(weight.tensor), weight.tensor.dtype.numpy) for weight in weights])

    # What one call makes of its arrays is made together, since it may share stages.
    calls: dict[int, dict[Weight, Array]] = {}
    for weight, result in zip(weights, results, strict=True):
        calls.setdefault(id(weight.arrays), {})[weight] = result

    def pack(made: Mapping[Weight, Array]) -> None:
        first = next(iter(made))
        arrays = {tensor: array.reshape(shape_of(tensor)) for tensor, array in first.arrays.items()}
        fold_into(first.stages, arrays, {weight.tensor: result for weight, result in made.items()})

    # The block costs nothing until it is written, so the largest temporaries come first.
    order = sorted(calls.values(), key=lambda made: -sum(result.size for result in made.values()))
    multiplies = any(stage.reducer for weight in weights for stage in weight.stages)
    limit = _one_blas_thread() if multiplies and len(calls) > 1 else contextlib.nullcontext()
    with limit, ThreadPoolExecutor(min(usable_threads(), _MOST_THREADS)) as pool:
        list(pool.map(pack, order))
    return tuple(results)


@contextlib.contextmanager
def _one_blas_thread() -> Iterator[None]:
    """NumPy's own threads would spin on the cores that pack other weights."""
    from threadpoolctl import threadpool_limits

    with _limiting, threadpool_limits(1, "blas"):
        yield


def as_given(weights: Sequence[Weight]) -> tuple[Array, ...]:
    """The caller's own arrays where there is nothing to compute, so that a device can tell that it has them already."""
    return tuple(
        packed([weight])[0] if weight.stages else np.asarray(weight.arrays[weight.tensor], order="C")
        for weight in weights
    )
