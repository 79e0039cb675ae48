"""The operators of ONNX Runtime's own domain that published transformer models use, but for attention."""

from __future__ import annotations

import functools

from kernsmith import ops
from kernsmith.frontends.onnx.operators.products import gemm
from kernsmith.frontends.onnx.registry import Node, contributed, require
from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import Error
from kernsmith.ir.size import ceil_div
from kernsmith.lang import Tensor
from kernsmith.ops.arguments import axis_of


def plus(x: Tensor, *others: Tensor | None) -> Tensor:
    return functools.reduce(ops.add, [other for other in others if other is not None], x)


@contributed("Gelu", "BiasGelu")
def gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return ops.gelu(plus(x, bias))


@contributed("FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return ops.gelu(plus(x, bias), "tanh")


@contributed("QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return ops.silu(x, alpha, name="gelu")


@contributed("BiasSplitGelu")
def bias_split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    values, gates = ops.split(ops.add(x, bias), 2, -1)
    return ops.multiply(values, ops.gelu(gates))


@contributed("SkipLayerNormalization", limits="No mean or deviation outputs")
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor | None]:
    total = plus(x, bias, skip)
    return [ops.layer_norm(total, scale, shift, -1, epsilon), None, None, total]


@contributed("SkipSimplifiedLayerNormalization", limits="No mean or deviation outputs")
def skip_rms_norm(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> list[Tensor | None]:
    total = plus(x, bias, skip)
    return [ops.rms_norm(total, scale, -1, epsilon), None, None, total]


@contributed("EmbedLayerNormalization")
def embed_layer_norm(
    ids: Tensor,
    segment_ids: Tensor | None = None,
    words: Tensor | None = None,
    positions: Tensor | None = None,
    segments: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor]:
    require("mask_index_type", mask_index_type, 0, 1)
    if words is None or positions is None:
        raise Error("the tables of words and of positions are required")
    places = ops.slice(positions, 0, 0, ids.shape[1]) if position_ids is None else ops.take(positions, position_ids)
    kinds = None if segments is None or segment_ids is None else ops.take(segments, segment_ids)
    total = plus(ops.take(words, ids), places, kinds)
    lengths = ops.full(ids.shape[:1], 0, DType.INT32) if mask is None else ops.sum(mask, 1)
    return [ops.layer_norm(total, scale, shift, -1, epsilon), lengths, total]


@contributed("FusedMatMul", limits="No transposed batch axes")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    require("transBatchA", transBatchA, 0)
    require("transBatchB", transBatchB, 0)
    return gemm(a, b, alpha=alpha, transA=transA, transB=transB)


@contributed("MatMulNBits", limits="2, 4 or 8 bits, not prepacked, and no `g_idx`")
def matmul_n_bits(
    a: Tensor,
    packed: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    g_idx: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    # `accuracy_level` only permits less precision than is used here.
    require("bits", bits, 2, 4, 8)
    require("weight_prepacked", weight_prepacked, 0)
    if g_idx is not None:
        raise Error("its input g_idx is not supported")
    blocks = ceil_div(K, block_size)
    zeros = None if zero_points is None else ops.reshape(zero_points, (N, -1))
    if zeros is not None and zeros.dtype is DType.UINT8:
        zeros = ops.unpack_bits(zeros, bits, blocks)
    steps = ops.unpack_bits(ops.reshape(packed, (N, -1)), bits, K)
    centre = 2 ** (bits - 1) if zeros is None else zeros
    weight = ops.dequantize(steps, ops.reshape(scales, (N, blocks)), centre, a.dtype, 1, block_size)
    return ops.linear(a, weight, bias, name="matmul")


@contributed("GatherBlockQuantized", limits="2, 4 or 8 bits, gathered along another axis than the blocks")
def gather_block_quantized(
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    node: Node,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    require("bits", bits, 2, 4, 8)
    gathered, blocked = (axis_of(axis, table.ndim) for axis in (gather_axis, quantize_axis))
    if gathered == blocked:
        raise Error("gathering along the axis of the blocks is not supported")
    steps, factors = (ops.take(part, indices, gathered) for part in (table, scales))
    zeros: Tensor | int | None = None if zero_points is None else ops.take(zero_points, indices, gathered)
    if table not in node.packed_bits:  # Bytes, which hold several steps each along the last axis.
        steps = ops.unpack_bits(steps, bits)
        zeros = ops.unpack_bits(zeros, bits, factors.shape[-1]) if isinstance(zeros, Tensor) else 2 ** (bits - 1)
    axis = blocked if blocked < gathered else blocked - table.ndim
    return ops.dequantize(steps, factors, zeros, axis=axis, block=block_size)
