"""Activation functions, in forms that do not overflow."""

from __future__ import annotations

import math

from kernsmith import lang
from kernsmith.ir.errors import Error
from kernsmith.lang import Tensor, Value
from kernsmith.ops.arguments import Operand
from kernsmith.ops.elementwise import elementwise, unary


def _sigmoid(x: Value) -> Value:
    # Where the exponential is infinite the quotient is zero, which is right.
    return 1 / (1 + lang.exp(-x))


def _softplus(x: Value) -> Value:
    return lang.maximum(x, 0) + lang.log1p(lang.exp(-abs(x)))


def _hard_sigmoid(x: Value, slope: float = 1 / 6, offset: float = 0.5) -> Value:
    return lang.clip(x * slope + offset, 0, 1)


relu = unary("relu", lambda x: lang.maximum(x, 0))
sigmoid = unary("sigmoid", _sigmoid)
softplus = unary("softplus", _softplus)
softsign = unary("softsign", lambda x: x / (1 + abs(x)))
mish = unary("mish", lambda x: x * lang.tanh(_softplus(x)))
hard_swish = unary("hard_swish", lambda x: x * _hard_sigmoid(x))


def hard_sigmoid(x: Tensor, slope: float = 1 / 6, offset: float = 0.5, *, name: str = "hard_sigmoid") -> Tensor:
    return elementwise(lambda value: _hard_sigmoid(value, slope, offset), x, name=name)


def leaky_relu(x: Operand, slope: Operand = 0.01, *, name: str = "leaky_relu") -> Tensor:
    """With a tensor of slopes, this is PReLU."""
    return elementwise(lambda value, factor: lang.where(value < 0, value * factor, value), x, slope, name=name)


def elu(x: Tensor, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0, *, name: str = "elu") -> Tensor:
    """`scale * x` above zero, else `scale * alpha * (exp(input_scale * x) - 1)`. This covers SELU and CELU."""
    return elementwise(lambda v: scale * lang.where(v > 0, v, alpha * lang.expm1(v * input_scale)), x, name=name)


def silu(x: Tensor, alpha: float = 1.0, *, name: str = "silu") -> Tensor:
    """`x * sigmoid(alpha * x)`."""
    return elementwise(lambda value: value / (1 + lang.exp(value * -alpha)), x, name=name)


def gelu(x: Tensor, approximate: str = "none", *, name: str = "gelu") -> Tensor:
    """`approximate` is "none" or "tanh"."""
    if approximate == "none":
        return elementwise(lambda v: 0.5 * v * (1 + lang.erf(v * math.sqrt(0.5))), x, name=name)
    if approximate == "tanh":
        # (1 + tanh(y)) / 2 is sigmoid(2 * y), which costs less and does not cancel.
        twice = 2 * math.sqrt(2 / math.pi)
        return elementwise(lambda v: v / (1 + lang.exp(v * (-twice - twice * 0.044715 * v * v))), x, name=name)
    raise Error(f"gelu has no approximation {approximate!r}: use 'none' or 'tanh'")
