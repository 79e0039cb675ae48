"""Arithmetic, logic, casts and activations."""

from __future__ import annotations

import functools
from collections.abc import Callable

from kernsmith import ops
from kernsmith.frontends.onnx.files import dtype_of
from kernsmith.frontends.onnx.registry import Node, operator, option
from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import Error
from kernsmith.lang import Tensor

_UNARY: dict[str, Callable[..., Tensor]] = {
    "Abs": ops.abs,
    "Acos": ops.arccos,
    "Acosh": ops.arccosh,
    "Asin": ops.arcsin,
    "Asinh": ops.arcsinh,
    "Atan": ops.arctan,
    "Atanh": ops.arctanh,
    "BitwiseNot": ops.invert,
    "Ceil": ops.ceil,
    "Cos": ops.cos,
    "Cosh": ops.cosh,
    "Erf": ops.erf,
    "Exp": ops.exp,
    "Expm1": ops.expm1,
    "Floor": ops.floor,
    "HardSwish": ops.hard_swish,
    "IsNaN": ops.isnan,
    "Log": ops.log,
    "Log1p": ops.log1p,
    "Mish": ops.mish,
    "Neg": ops.negative,
    "Not": ops.invert,
    "Reciprocal": ops.reciprocal,
    "Relu": ops.relu,
    "Round": ops.round,
    "Sigmoid": ops.sigmoid,
    "Sign": ops.sign,
    "Sin": ops.sin,
    "Sinh": ops.sinh,
    "Softplus": ops.softplus,
    "Softsign": ops.softsign,
    "Sqrt": ops.sqrt,
    "Tan": ops.tan,
    "Tanh": ops.tanh,
}
_BINARY: dict[str, Callable[..., Tensor]] = {
    "Add": ops.add,
    "And": ops.bitwise_and,
    "BitwiseAnd": ops.bitwise_and,
    "BitwiseOr": ops.bitwise_or,
    "BitwiseXor": ops.bitwise_xor,
    "Equal": ops.equal,
    "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
    "Mul": ops.multiply,
    "Or": ops.bitwise_or,
    "Pow": ops.power,
    "PRelu": ops.leaky_relu,
    "Sub": ops.subtract,
    "Xor": ops.bitwise_xor,
}
_VARIADIC: dict[str, Callable[..., Tensor]] = {"Max": ops.maximum, "Min": ops.minimum, "Sum": ops.add}


def literal(x: Tensor) -> Tensor:
    """A constant of one element goes into the kernel's code, so that `x ** 2` is a product and a scale is no load."""
    if x.array is None or x.array.size != 1:
        return x
    return ops.full(x.shape, float(x.array.item()) if x.dtype.is_float else x.array.item(), x.dtype)


def _unary(kind: str, function: Callable[..., Tensor]) -> None:
    @operator(kind)
    def translate(x: Tensor) -> Tensor:
        return function(x, name=kind.lower())


def _binary(kind: str, function: Callable[..., Tensor]) -> None:
    @operator(kind)
    def translate(a: Tensor, b: Tensor) -> Tensor:
        return function(literal(a), literal(b), name=kind.lower())


def _variadic(kind: str, function: Callable[..., Tensor]) -> None:
    @operator(kind)
    def translate(*operands: Tensor) -> Tensor:
        return functools.reduce(functools.partial(function, name=kind.lower()), map(literal, operands))


for _register, _table in ((_unary, _UNARY), (_binary, _BINARY), (_variadic, _VARIADIC)):
    for _kind, _function in _table.items():
        _register(_kind, _function)


@operator("Mean")
def mean(*operands: Tensor) -> Tensor:
    return ops.divide(functools.reduce(ops.add, operands), len(operands), name="mean")


@operator("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    return ops.trunc_divide(literal(a), literal(b), name="div")


@operator("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return (ops.fmod if fmod else ops.mod)(literal(a), literal(b))


@operator("BitShift")
def bit_shift(x: Tensor, amount: Tensor, *, direction: str) -> Tensor:
    shift = option("direction", direction, {"LEFT": ops.left_shift, "RIGHT": ops.right_shift})
    return shift(x, literal(amount))


@operator("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return ops.isinf(x, negative=bool(detect_negative), positive=bool(detect_positive))


@operator("Where")
def where(condition: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    return ops.where(condition, literal(then), literal(otherwise))


@operator("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    return ops.clip(x, *(literal(bound) if isinstance(bound, Tensor) else bound for bound in (min, max)))


@operator("Cast")
def cast(x: Tensor, *, node: Node, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    # `saturate` and `round_mode` apply only to 8-bit floats, which are refused.
    if x in node.packed_bits:  # Even a cast to the type that holds it makes it an ordinary tensor.
        return ops.elementwise(lambda value: value, x, name="cast", dtype=dtype_of(to))
    return ops.cast(literal(x), dtype_of(to))


@operator("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    return ops.bitcast(ops.cast(x, DType.UINT8) if x.dtype is DType.BOOL else x, dtype_of(to))


@operator("Identity")
def identity(x: Tensor) -> Tensor:
    return x


@operator("Dropout", limits="Not in training mode")
def dropout(
    x: Tensor, ratio: Tensor | float = 0.5, training_mode: bool = False, *, node: Node, seed: int = 0
) -> list[Tensor]:
    if training_mode and (node.known(ratio).item() if isinstance(ratio, Tensor) else ratio) != 0:
        raise Error("training mode draws random numbers: export the model in evaluation mode")
    return [x, ops.full(x.shape, 1, "bool" if node.opset >= 10 else x.dtype)]


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return ops.leaky_relu(x, alpha)


@operator("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.elu(x, alpha)


@operator("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.elu(x, alpha, input_scale=1 / alpha, name="celu")


@operator("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Tensor:
    return ops.elu(x, alpha, scale=gamma, name="selu")


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return ops.hard_sigmoid(x, alpha, beta)


@operator("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.silu(x, alpha, name="swish")


@operator("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return ops.gelu(x, approximate)
