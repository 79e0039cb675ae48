"""The composite operators that are expanded from the function bodies in ONNX's own schemas."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
from onnx.defs import OpSchema

from kernsmith.frontends.onnx.files import TYPE_CODES
from kernsmith.ir.errors import Error
from kernsmith.lang import Tensor

EXPANDED = frozenset(
    [("ai.onnx.preview", "FlexAttention")]
    + [
        ("", name)
        for name in """
        AffineGrid Attention BlackmanWindow CastLike CausalConvWithState CenterCropPad DynamicQuantizeLinear GeGLU
        GroupedMatMul HammingWindow HannWindow LinearAttention LogCumSumExp MeanVarianceNormalization
        NegativeLogLikelihoodLoss Pack RotaryEmbedding Shrink SoftmaxCrossEntropyLoss SwiGLU ThresholdedRelu Unpack
        """.split()
    ]
)


def standard_body(
    schema: OpSchema, opset: int, node: onnx.NodeProto, inputs: Sequence[Tensor | None]
) -> onnx.FunctionProto:
    """The body of a node whose attributes are all given by value, with the schema's defaults."""
    fixed, varying = schema.function_opset_versions, schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    if not fixed and not varying:
        raise Error(f"opset {opset} gives this operator no definition: convert the model to a newer opset")
    version = max((v for v in fixed + varying if v <= opset), default=min(fixed + varying))
    if version in fixed:
        encoded = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    else:
        types = [_type_of(tensor).SerializeToString() for tensor in inputs]
        encoded = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)  # type: ignore[attr-defined]
    body: onnx.FunctionProto = onnx.FunctionProto.FromString(encoded)
    if not body.node:
        raise Error("ONNX defines no computation for these inputs and attributes")
    body.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.name)
    return body


def _type_of(tensor: Tensor | None) -> onnx.TypeProto:
    if tensor is None:
        return onnx.TypeProto()
    shape = [extent if isinstance(extent, int) else str(extent) for extent in tensor.shape]
    return onnx.helper.make_tensor_type_proto(TYPE_CODES[tensor.dtype], shape)
