"""Times an executable as its user calls it, alone or in turns with ONNX Runtime."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kernsmith.ir.errors import Error
from kernsmith.ir.size import Extent, dims_of, resized, typical
from kernsmith.runtime import Executable
from kernsmith.runtime.memory import Array

ROUNDS = 5
SETTLE_SECONDS = 0.05  # For the other side's threads to stop spinning.


def example_inputs(executable: Executable, given: Mapping[str, Array], sizes: Mapping[str, Extent]) -> list[Array]:
    """The given arrays, and for the other inputs seeded normal floats, or ones, which suit token ids and masks.

    A run-time size takes its value from `sizes`, from a given array's axis, or else its typical one.
    """
    dims = {dim.name: dim for port in executable.inputs for dim in dims_of(*port.shape)}
    if unknown := sizes.keys() - dims.keys():
        raise Error(f"the executable has no run-time size {min(unknown)!r}: it has {', '.join(dims) or 'none'}")
    chosen = {dims[name]: size for name, size in sizes.items()}
    for port in executable.inputs:
        for extent, length in zip(port.shape, given[port.name].shape if port.name in given else (), strict=False):
            if str(extent) in dims:
                chosen.setdefault(dims[str(extent)], length)
    for dim, size in chosen.items():
        if not dim.min <= typical(size) <= dim.max:
            raise Error(f"{dim} = {typical(size)} is outside the range {dim.min} to {dim.max} that was compiled for")
    random = np.random.default_rng(0)
    arrays = []
    for name, extents, dtype in executable.inputs:
        shape = [max(0, typical(resized(extent, chosen))) for extent in extents]
        if name in given:
            arrays.append(given[name])
        elif "float" in dtype.name:
            arrays.append(np.asarray(random.standard_normal(shape, np.float32), dtype))
        else:
            arrays.append(np.ones(shape, dtype))
    return arrays


def median_seconds(calls: Sequence[Callable[[], Any]], seconds: float) -> list[float]:
    """Each call's median time. They take turns, each for about `seconds` in all."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, taken in zip(calls, times, strict=True):
            time.sleep(SETTLE_SECONDS * (len(calls) > 1))
            call()
            now = time.perf_counter()
            deadline = now + seconds / ROUNDS
            while True:
                started = now
                call()
                now = time.perf_counter()
                taken.append(now - started)
                if now >= deadline:
                    break
    return [statistics.median(taken) for taken in times]


def device_seconds(executable: Executable, inputs: Sequence[Array], seconds: float) -> float:
    """The median time of the kernels alone, with the inputs already on the device."""
    timer = executable.timer(*inputs)
    timer.seconds()
    number = min(max(1, int(seconds / ROUNDS / max(timer.seconds(2), 1e-7))), 10_000)
    return statistics.median(timer.seconds(number) for _ in range(ROUNDS))


def onnxruntime_call(path: Path, executable: Executable, inputs: Sequence[Array], threads: int) -> Callable[[], Any]:
    """A call of the same model in ONNX Runtime, on the CPU, that gives the executable's outputs."""
    try:
        import onnxruntime
    except ImportError:
        raise Error("comparing with ONNX Runtime needs it installed: run `pip install onnxruntime`") from None

    feed = {port.name: array for port, array in zip(executable.inputs, inputs, strict=True)}
    names = [port.name for port in executable.outputs]
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    settings.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
        session.run(names, feed)
    except Exception as error:  # Its errors have no common base.
        raise Error(f"ONNX Runtime cannot run {path}: {error}") from None
    return lambda: session.run(names, feed)


def relative_difference(ours: Any, theirs: Sequence[Array]) -> float:
    """The largest over the outputs of ‖ours - theirs‖ / ‖theirs‖. Where both are NaN or one infinity, they agree."""
    worst = 0.0
    for mine, other in zip(ours if isinstance(ours, tuple) else (ours,), theirs, strict=True):
        if mine.shape != other.shape:
            raise Error(f"an output has shape {mine.shape} here and {other.shape} in the peer: the models differ")
        mine, other = mine.astype(np.float64).ravel(), other.astype(np.float64).ravel()
        finite = np.isfinite(mine) & np.isfinite(other)
        if not np.array_equal(mine[~finite], other[~finite], equal_nan=True):
            return float("inf")
        distance, length = (np.sqrt(np.square(each[finite]).sum()) for each in (np.nan_to_num(mine) - other, other))
        worst = max(worst, float(distance / (length or 1)))
    return worst
