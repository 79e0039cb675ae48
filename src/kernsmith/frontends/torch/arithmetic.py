"""ATen's element functions and reductions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from kernsmith import lang, ops
from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import Error
from kernsmith.ir.size import product
from kernsmith.lang import Tensor, Value


def _as(x: Any, dtype: DType) -> Any:
    return ops.cast(x, dtype) if isinstance(x, Tensor) and x.dtype is not dtype else x


def _promoting(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The function with its operands in the type of the result, which PyTorch's own rules have chosen."""
    return lambda *operands, out: function(*(_as(operand, out.dtype) for operand in operands))


def _scaling(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def scaled(a: Any, b: Any, alpha: Any = 1, *, out: Tensor) -> Tensor:
        b = _as(b, out.dtype)
        return function(_as(a, out.dtype), b if alpha == 1 else ops.multiply(b, alpha))

    return scaled


def _divide(a: Any, b: Any, rounding_mode: str | None = None, *, out: Tensor) -> Tensor:
    a, b = _as(a, out.dtype), _as(b, out.dtype)
    if rounding_mode == "trunc":
        return ops.trunc(ops.trunc_divide(a, b))
    return ops.floor_divide(a, b) if rounding_mode == "floor" else ops.divide(a, b)


def _axes(dim: int | Sequence[int] | None, x: Tensor) -> Any:
    """No axes listed means all of them, and a number has an axis 0 or -1 that changes nothing."""
    return None if dim is None or x.ndim == 0 or (not isinstance(dim, int) and not dim) else dim


def _reducing(function: Callable[..., Tensor], promote: bool = True) -> Callable[..., Tensor]:
    def reduced(x: Tensor, dim: Any = None, keepdim: bool = False, *, out: Tensor) -> Tensor:
        return function(_as(x, out.dtype) if promote else x, _axes(dim, x), keepdim)

    return reduced


def _with_positions(value: Callable[..., Tensor], position: Callable[..., Tensor]) -> Callable[..., Any]:
    return lambda x, dim, keepdim=False: (value(x, _axes(dim, x), keepdim), position(x, _axes(dim, x), keepdim))


def _variance(x: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False) -> Tensor:
    axes = _axes(dim, x) or range(x.ndim)
    count, lost = product(x.shape[axis] for axis in axes), 1 if correction is None else correction
    variance = ops.moments(x, axes)[1]
    if lost:
        variance = ops.divide(ops.multiply(variance, count), ops.subtract(ops.full((), count, variance.dtype), lost))
    return variance if keepdim else ops.squeeze(variance, axes)


def _variance_and_mean(x: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
    return _variance(x, dim, correction=correction, keepdim=keepdim), ops.mean(x, _axes(dim, x), keepdim)


def hypot(a: Tensor, b: Tensor) -> Tensor:
    def length(first: Value, second: Value) -> Value:
        long, short = lang.maximum(abs(first), abs(second)), lang.minimum(abs(first), abs(second))
        ratio = lang.where(long == short, 1, short / long)
        return long * lang.sqrt(1 + ratio * ratio)

    return ops.elementwise(length, a, b, name="hypot")


def _ignoring_nan(pick: Callable[[Value, Value], Value]) -> Callable[..., Tensor]:
    return partial(ops.elementwise, lambda a, b: lang.where(a != a, b, lang.where(b != b, a, pick(a, b))))


def _median(x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
    """The lower of the two in the middle, or the first NaN."""
    values, positions = _sorted(x, dim)
    numbers = ops.sum(ops.equal(x, x), dim, True)
    place = ops.where(ops.less(numbers, x.shape[dim]), numbers, ops.floor_divide(ops.subtract(numbers, 1), 2))
    found = [ops.take_along_axis(each, place, dim) for each in (values, positions)]
    return found if keepdim else [ops.squeeze(each, dim) for each in found]


def _histogram(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    if min == max:
        raise Error("a histogram needs its range: pass min and max")

    def counts(value: Value, place: Value) -> Value:
        own = lang.minimum(lang.floor((value - min) * bins / (max - min)), bins - 1)
        return (own == place) & (value <= max)

    return ops.sum(ops.elementwise(counts, ops.reshape(x, (1, x.size)), ops.unsqueeze(ops.arange(bins), 1)), 1)


def vector_norm(x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, out: Tensor) -> Tensor:
    if math.isinf(ord):
        return (ops.max if ord > 0 else ops.min)(ops.abs(x), _axes(dim, x), keepdim)
    return ops.norm(_as(x, out.dtype), ord, _axes(dim, x), keepdim)


def _sorted(x: Tensor, dim: int = -1, descending: bool = False, stable: bool = True) -> tuple[Tensor, Tensor]:
    return ops.top_k(x, x.shape[dim], dim, descending)


def _search(
    edges: Tensor, x: Tensor, *, out_int32: bool = False, right: bool = False, side: str | None = None
) -> Tensor:
    """Counts the edges before each value. NaN comes after all."""
    is_after = ops.greater if right or side == "right" else ops.greater_equal
    after = is_after(edges if edges.ndim == 1 else ops.unsqueeze(edges, -2), ops.unsqueeze(x, -1))
    return ops.sum(ops.invert(after), -1)


_PROMOTING = """
    abs bitwise_and bitwise_or bitwise_xor ceil cos cosh erf exp expm1 floor fmod log log1p maximum minimum mish
    reciprocal relu rsqrt sigmoid sign silu sin sinh sqrt tan tanh trunc
"""
_RENAMED: dict[str, Callable[..., Tensor]] = {
    **{f"a{name}": getattr(ops, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"logical_{name}": getattr(ops, f"bitwise_{name}") for name in ("and", "or", "xor")},
    "atan2": ops.arctan2,
    "hypot": hypot,
    "fmax": _ignoring_nan(lang.maximum),
    "fmin": _ignoring_nan(lang.minimum),
    "mul": ops.multiply,
    "neg": ops.negative,
    "pow": ops.power,
    "remainder": ops.mod,
    "round.default": ops.round,
    "logical_not": ops.invert,
    "bitwise_not": ops.invert,
    "bitwise_left_shift": ops.left_shift,
    "bitwise_right_shift": ops.right_shift,
    "__lshift__": ops.left_shift,
    "__rshift__": ops.right_shift,
    "max.other": ops.maximum,
    "min.other": ops.minimum,
    "hardswish": ops.hard_swish,
    "hardsigmoid": ops.hard_sigmoid,
    "hardtanh": lambda x, low=-1, high=1: ops.clip(x, low, high),
    "leaky_relu": ops.leaky_relu,
    "log2": lambda x: ops.divide(ops.log(x), math.log(2)),
    "log10": lambda x: ops.divide(ops.log(x), math.log(10)),
    "exp2": lambda x: ops.power(ops.full((), 2, x.dtype), x),
}

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _promoting(getattr(ops, name)) for name in _PROMOTING.split()},
    **{name: _promoting(function) for name, function in _RENAMED.items()},
    "add": _scaling(ops.add),
    "sub": _scaling(ops.subtract),
    "div": _divide,
    "eq": ops.equal,
    "ne": ops.not_equal,
    "lt": ops.less,
    "le": ops.less_equal,
    "gt": ops.greater,
    "ge": ops.greater_equal,
    "isnan": ops.isnan,
    "isinf": ops.isinf,
    "where.self": lambda condition, a, b, *, out: ops.where(condition, _as(a, out.dtype), _as(b, out.dtype)),
    "clamp": lambda x, min=None, max=None, *, out: ops.clip(*(_as(operand, out.dtype) for operand in (x, min, max))),
    "gelu": ops.gelu,
    "elu": ops.elu,
    "sum": _reducing(ops.sum),
    "prod": _reducing(ops.prod),
    "mean": _reducing(ops.mean),
    **dict.fromkeys(("amax", "max.default"), _reducing(ops.max)),
    **dict.fromkeys(("amin", "min.default"), _reducing(ops.min)),
    "any": _reducing(ops.any),
    "argmax": _reducing(ops.argmax, promote=False),
    "argmin": _reducing(ops.argmin, promote=False),
    "max.dim": _with_positions(ops.max, ops.argmax),
    "min.dim": _with_positions(ops.min, ops.argmin),
    "var.correction": _variance,
    "var_mean.correction": _variance_and_mean,
    "median.dim": _median,
    "median.default": lambda x: _median(ops.flatten(x), 0)[0],
    "histc": _histogram,
    "dist": lambda a, b, p=2, *, out: vector_norm(ops.subtract(a, b), p, out=out),
    "linalg_vector_norm": vector_norm,
    "cumsum": lambda x, dim, *, out: ops.cumsum(_as(x, out.dtype), dim),
    "cumprod": lambda x, dim, *, out: ops.cumprod(_as(x, out.dtype), dim),
    "topk": lambda x, k, dim=-1, largest=True, sorted=True: ops.top_k(x, k, dim, largest),
    "sort": _sorted,
    "searchsorted.Tensor": _search,
    "bucketize.Tensor": lambda x, edges, **options: _search(edges, x, **options),
    "_softmax": lambda x, dim, half_to_float, *, out: ops.softmax(_as(x, out.dtype), dim),
    "_log_softmax": lambda x, dim, half_to_float, *, out: ops.log_softmax(_as(x, out.dtype), dim),
}
