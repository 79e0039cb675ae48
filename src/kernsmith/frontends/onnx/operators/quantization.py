"""Linear quantisation, and the products of quantised tensors."""

from __future__ import annotations

from typing import Any

from kernsmith import ops
from kernsmith.frontends.onnx.files import PACKED_TYPES, dtype_of
from kernsmith.frontends.onnx.operators.windows import CONVOLUTION, conv_options
from kernsmith.frontends.onnx.registry import Node, operator
from kernsmith.ir.dtype import DType
from kernsmith.lang import Tensor


@operator("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    node: Node,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    # `saturate` applies only to 8-bit floats, which are refused.
    bits: int | None
    if zero_point is not None:
        bits, dtype = node.packed_bits.get(zero_point), zero_point.dtype
    elif output_dtype in PACKED_TYPES:
        bits, dtype = PACKED_TYPES[output_dtype]
    else:
        bits, dtype = None, dtype_of(output_dtype) if output_dtype else DType.UINT8
    if precision:
        x, scale = (ops.cast(tensor, dtype_of(precision)) for tensor in (x, scale))
    result = ops.quantize(x, scale, 0 if zero_point is None else zero_point, dtype, axis, block_size, bits)
    if bits is not None:
        node.packed_bits[result] = bits
    return result


@operator("DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    return ops.dequantize(x, scale, zero_point, dtype_of(output_dtype) if output_dtype else None, axis, block_size)


def _before(values: Tensor, trailing: int) -> Tensor:
    """A vector of quantisation parameters, lined up with the axis that `trailing` others follow."""
    return ops.reshape(values, () if values.size == 1 else (-1, *[1] * trailing)) if values.ndim == 1 else values


def _centred(x: Tensor, zero_point: Tensor | None, trailing: int) -> Tensor:
    if zero_point is None:
        return x
    return ops.subtract(ops.cast(x, DType.INT16), _before(zero_point, trailing), name="centre")


def _requantized(sums: Tensor, first: Tensor, second: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    factor = ops.elementwise(lambda a, b, c: a.astype("float32") * b / c, first, second, scale, name="rescale")
    return ops.quantize(ops.multiply(sums, factor, name="rescale"), 1.0, zero_point, zero_point.dtype, -2)


@operator("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return ops.matmul(_centred(a, a_zero, 1), _centred(b, b_zero, 0), dtype=DType.INT32)


@operator("QLinearMatMul")
def quantized_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    sums = matmul_integer(a, b, a_zero, b_zero)
    return _requantized(sums, _before(a_scale, 1), _before(b_scale, 0), _before(scale, 1), zero)


@operator("ConvInteger", attributes=CONVOLUTION)
def conv_integer(
    x: Tensor, weight: Tensor, x_zero: Tensor | None = None, weight_zero: Tensor | None = None, **shared: Any
) -> Tensor:
    data, weights = _centred(x, x_zero, x.ndim - 2), _centred(weight, weight_zero, weight.ndim - 1)
    return ops.conv(data, weights, dtype=DType.INT32, **conv_options(weight, **shared))


@operator("QLinearConv", attributes=CONVOLUTION)
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **shared: Any,
) -> Tensor:
    sums = conv_integer(x, weight, x_zero, weight_zero, **shared)
    if bias is not None:
        sums = ops.add(sums, _before(bias, x.ndim - 2))
    return _requantized(sums, x_scale, _before(weight_scale, x.ndim - 2), scale, zero)
