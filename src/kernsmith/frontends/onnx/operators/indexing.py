"""Gathers and scatters."""

from __future__ import annotations

from kernsmith import ops
from kernsmith.frontends.onnx.operators.elementwise import literal
from kernsmith.frontends.onnx.registry import operator, option
from kernsmith.lang import Tensor

_COMBINE = {"none": None, "add": "add", "mul": "mul", "max": "max", "min": "min", "mean": "mean"}


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return ops.take(x, literal(indices), axis)


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return ops.take_along_axis(x, indices, axis)


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return ops.gather_nd(x, indices, batch_dims)


@operator("Scatter", "ScatterElements")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    return ops.put_along_axis(x, indices, updates, axis, option("reduction", reduction, _COMBINE))


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    return ops.scatter_nd(x, indices, updates, option("reduction", reduction, _COMBINE))


@operator("TensorScatter")
def tensor_scatter(
    cache: Tensor, update: Tensor, write_indices: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    circular = option("mode", mode, {"linear": False, "circular": True})
    return ops.update_cache(cache, update, 0 if write_indices is None else write_indices, axis, circular)


@operator("OneHot")
def one_hot(indices: Tensor, depth: float, values: Tensor, *, axis: int = -1) -> Tensor:
    return ops.one_hot(ops.cast(indices, "int64"), int(depth), ops.take(values, 1), ops.take(values, 0), axis)


@operator("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    return ops.reverse_sequence(x, lengths, batch_axis, time_axis)
