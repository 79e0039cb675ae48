"""Fourier transforms."""

from __future__ import annotations

from kernsmith import ops
from kernsmith.frontends.onnx.registry import Node, operator
from kernsmith.lang import Tensor
from kernsmith.ops.arguments import fixed

_QUADRATIC = "A product with a table, so quadratic in the length"


@operator("DFT", limits=_QUADRATIC)
def dft(
    x: Tensor, length: int | None = None, axis: int | None = None, *, node: Node, inverse: int = 0, onesided: int = 0
) -> Tensor:
    default_axis = 1 if node.opset < 20 else -2
    return ops.dft(x, default_axis if axis is None else axis, length, bool(inverse), bool(onesided))


@operator("STFT", limits=_QUADRATIC)
def stft(x: Tensor, step: int, window: Tensor | None = None, length: int | None = None, *, onesided: int = 1) -> Tensor:
    length = length or fixed(x.shape[1] if window is None else window.shape[0], "the length of a frame")
    return ops.stft(x, length, step, window, bool(onesided))
