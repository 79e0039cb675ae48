"""Normalisations. Their statistics are held in float32 at least, which is what `stash_type` asks for."""

from __future__ import annotations

from kernsmith import ops
from kernsmith.frontends.onnx.files import dtype_of
from kernsmith.frontends.onnx.registry import Node, operator, require
from kernsmith.lang import Tensor
from kernsmith.ops.arguments import axis_of
from kernsmith.ops.normalization import inverse_deviation


def _from_axis(x: Tensor, axis: int) -> range:
    return range(axis_of(axis, x.ndim), x.ndim)


@operator("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    node: Node,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    result = ops.layer_norm(x, scale, bias, _from_axis(x, axis), epsilon)
    if node.output_count == 1:
        return [result]
    mean, variance = ops.moments(x, _from_axis(x, axis))
    return [result, *(ops.cast(part, dtype_of(stash_type)) for part in (mean, inverse_deviation(variance, epsilon)))]


@operator("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    return ops.cast(ops.rms_norm(x, scale, _from_axis(x, axis), epsilon), scale.dtype)


@operator("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Tensor]:
    require("spatial", spatial, 1)
    if not training_mode:
        return [ops.batch_norm(x, mean, variance, scale, bias, epsilon)]
    current = [ops.flatten(part) for part in ops.moments(x, [0, *range(2, x.ndim)])]
    running = [
        ops.elementwise(lambda a, b: a * momentum + b * (1 - momentum), old, new, name="batch_norm", dtype=old.dtype)
        for old, new in zip((mean, variance), current, strict=True)
    ]
    return [ops.batch_norm(x, current[0], current[1], scale, bias, epsilon), *running]


@operator("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return ops.instance_norm(x, scale, bias, epsilon)


@operator("GroupNormalization")
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, node: Node, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    if node.opset < 21:  # One scale and bias for each group, not for each channel.
        shape = (num_groups, x.shape[1] // num_groups)
        scale, bias = (ops.flatten(ops.broadcast_to(ops.unsqueeze(part, 1), shape)) for part in (scale, bias))
    return ops.group_norm(x, num_groups, scale, bias, epsilon)


@operator("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    require("p", p, 1, 2)
    return ops.normalize(x, p, axis)


@operator("LRN")
def local_response_norm(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    return ops.local_response_norm(x, size, alpha, beta, bias)
