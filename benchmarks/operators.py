"""The operators that benchmarks run, each written twice: as ONNX nodes and as a PyTorch function."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import torch
import torch.nn.functional as F
from onnx.helper import make_node
from onnx.numpy_helper import from_array

from benchmarks.architectures import architecture
from benchmarks.layers import layer

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Operator:
    """The nodes define "y". `function` takes the inputs and then the weights."""

    inputs: dict[str, Shape]
    nodes: list[onnx.NodeProto]
    function: Callable[..., torch.Tensor]
    weights: dict[str, Shape | np.ndarray] = field(default_factory=dict)  # Drawn at random, unless given.
    opset: int = 17
    has_layouts: bool = False  # PyTorch may run it with channels first or last.

    def arrays(self, dtype: str) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Seeded inputs, and weights scaled so that float16 sums stay in range."""
        random = np.random.default_rng(0)

        def normal(shape: Shape, scale: float = 1) -> np.ndarray:
            return (scale * random.standard_normal(shape, np.float32)).astype(dtype)

        inputs = {name: normal(shape) for name, shape in self.inputs.items()}
        return inputs, {
            name: each.astype(dtype) if isinstance(each, np.ndarray) else normal(each, math.prod(each[1:]) ** -0.5)
            for name, each in self.weights.items()
        }

    def model(self, dtype: str, output_shape: Shape) -> onnx.ModelProto:
        element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        inputs = [onnx.helper.make_tensor_value_info(name, element, shape) for name, shape in self.inputs.items()]
        output = onnx.helper.make_tensor_value_info("y", element, output_shape)
        made = {name for node in self.nodes for name in node.output}
        weights = [from_array(array, name) for name, array in self.arrays(dtype)[1].items() if name not in made]
        graph = onnx.helper.make_graph(self.nodes, "operator", inputs, [output], weights)
        return onnx.helper.make_model_gen_version(graph, opset_imports=[onnx.helper.make_opsetid("", self.opset)])


def matmul(m: int, k: int, n: int, batch: Shape = ()) -> Operator:
    return Operator({"a": (*batch, m, k), "b": (*batch, k, n)}, [make_node("MatMul", ["a", "b"], ["y"])], torch.matmul)


def linear(m: int, k: int, n: int) -> Operator:
    return Operator({"x": (m, k)}, [make_node("Gemm", ["x", "w"], ["y"], transB=1)], F.linear, {"w": (n, k)})


def linear_4_bit(m: int, k: int, n: int, block: int = 128) -> Operator:
    """Float16, with a scale for each block of weights. PyTorch is given the weights that these stand for."""
    random = np.random.default_rng(0)
    steps = random.integers(-8, 8, (n, k), np.int8)
    scales = (random.uniform(0.1, 0.3, (n, k // block)) * k**-0.5).astype(np.float16)
    nodes = [
        make_node("Constant", [], ["steps"], value=from_array(steps.astype(ml_dtypes.int4))),
        make_node("Constant", [], ["scales"], value=from_array(scales)),
        make_node("DequantizeLinear", ["steps", "scales"], ["w"], axis=1, block_size=block),
        make_node("Gemm", ["x", "w"], ["y"], transB=1),
    ]
    return Operator({"x": (m, k)}, nodes, F.linear, {"w": steps * scales.repeat(block, 1)}, opset=21)


def conv(
    channels: int,
    size: Shape,
    filters: int,
    kernel: int,
    stride: int = 1,
    groups: int = 1,
    dilation: int = 1,
    channels_last: bool = False,
) -> Operator:
    """Batch 1, padded by half the kernel."""
    rank, padding = len(size), dilation * (kernel // 2)
    weights = {"w": (filters, channels // groups, *[kernel] * rank)}
    attributes = _window(rank, kernel, stride, padding) | {"group": groups, "dilations": [dilation] * rank}

    def function(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return getattr(F, f"conv{rank}d")(x, w, None, stride, padding, dilation, groups)

    if not channels_last:
        nodes = [make_node("Conv", ["x", "w"], ["y"], **attributes)]
        return Operator({"x": (1, channels, *size)}, nodes, function, weights, has_layouts=rank == 2)
    nodes = [
        make_node("Transpose", ["x"], ["image"], perm=[0, rank + 1, *range(1, rank + 1)]),
        make_node("Conv", ["image", "w"], ["features"], **attributes),
        make_node("Transpose", ["features"], ["y"], perm=[0, *range(2, rank + 2), 1]),
    ]
    inputs = {"x": (1, *size, channels)}
    return Operator(inputs, nodes, lambda x, w: function(x.movedim(-1, 1), w).movedim(1, -1), weights, has_layouts=True)


def conv_transpose(channels: int, size: Shape, filters: int, kernel: int, stride: int) -> Operator:
    nodes = [make_node("ConvTranspose", ["x", "w"], ["y"], **_window(2, kernel, stride, 1))]
    weights = {"w": (channels, filters, kernel, kernel)}
    inputs = {"x": (1, channels, *size)}
    return Operator(inputs, nodes, lambda x, w: F.conv_transpose2d(x, w, None, stride, 1), weights, has_layouts=True)


def attention(heads: int, length: int, width: int, causal: bool = False) -> Operator:
    inputs = dict.fromkeys("qkv", (1, heads, length, width))

    def function(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal)

    if causal:
        return Operator(inputs, [make_node("Attention", ["q", "k", "v"], ["y"], is_causal=1)], function, opset=23)
    # Spelled out as exporters write it, which every peer reads.
    nodes = [
        make_node("Constant", [], ["number"], value=from_array(np.array(width**-0.5, np.float32))),
        make_node("CastLike", ["number", "q"], ["scale"]),
        make_node("Transpose", ["k"], ["keys"], perm=[0, 1, 3, 2]),
        make_node("MatMul", ["q", "keys"], ["products"]),
        make_node("Mul", ["products", "scale"], ["scores"]),
        make_node("Softmax", ["scores"], ["shares"], axis=-1),
        make_node("MatMul", ["shares", "v"], ["y"]),
    ]
    return Operator(inputs, nodes, function)


def softmax(rows: int, columns: int) -> Operator:
    return Operator({"x": (rows, columns)}, [make_node("Softmax", ["x"], ["y"], axis=-1)], lambda x: x.softmax(-1))


def layer_norm(rows: int, columns: int) -> Operator:
    nodes = [make_node("LayerNormalization", ["x", "scale", "bias"], ["y"])]
    weights = dict.fromkeys(("scale", "bias"), (columns,))
    return Operator({"x": (rows, columns)}, nodes, lambda x, *affine: F.layer_norm(x, (columns,), *affine), weights)


def mean(shape: Shape, axis: int) -> Operator:
    nodes = [make_node("ReduceMean", ["x"], ["y"], axes=[axis], keepdims=0)]
    return Operator({"x": tuple(shape)}, nodes, lambda x: x.mean(axis))


def transpose(shape: Shape, order: Shape) -> Operator:
    nodes = [make_node("Transpose", ["x"], ["y"], perm=order)]
    return Operator({"x": tuple(shape)}, nodes, lambda x: x.permute(order).contiguous())


def _window(rank: int, kernel: int, stride: int, padding: int) -> dict[str, Any]:
    return {"kernel_shape": [kernel] * rank, "strides": [stride] * rank, "pads": [padding] * 2 * rank}


OPERATORS = {
    operator.__name__: operator
    for operator in (
        matmul,
        linear,
        linear_4_bit,
        conv,
        conv_transpose,
        attention,
        softmax,
        layer_norm,
        mean,
        transpose,
        layer,
        architecture,
    )
}
