"""Relax's operators, with its names for their attributes, in terms of the operator library."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from kernsmith import lang, ops
from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import Error
from kernsmith.ir.size import Extent
from kernsmith.lang import Tensor

_UNSET = (None, "", "void")


def _as(x: Tensor, dtype: str | None) -> Tensor:
    return x if dtype in _UNSET or DType.of(dtype) is x.dtype else ops.cast(x, dtype)


def _const(value: Any, dtype: str | None = None) -> Tensor:
    array = np.asarray(value)
    default = {"f": "float32", "i": "int32"}.get(array.dtype.kind, array.dtype)
    return lang.constant(array.astype(DType.of(dtype or default).numpy))


def _full(shape: Sequence[Extent], fill_value: Any, dtype: str | None = None) -> Tensor:
    if isinstance(fill_value, Tensor):
        return _as(ops.broadcast_to(fill_value, shape), dtype)
    return ops.full(shape, fill_value, dtype or "float32")


def _matmul(x1: Tensor, x2: Tensor, out_dtype: str | None = None) -> Tensor:
    return ops.matmul(x1, x2, dtype=None if out_dtype in _UNSET else out_dtype)


def _linear(data: Tensor, weight: Tensor, bias: Tensor | None = None, out_dtype: str | None = None) -> Tensor:
    dtype = None if out_dtype in _UNSET else out_dtype
    return ops.matmul(data, weight, bias, transpose_b=weight.ndim > 1, dtype=dtype, name="linear")


def _split(x: Tensor, indices_or_sections: int | Sequence[Extent], axis: int = 0) -> list[Tensor]:
    cuts = indices_or_sections
    if isinstance(cuts, int):
        cuts = [(x.shape[axis] + cuts - 1) // cuts * part for part in range(1, cuts)]
    return [ops.slice(x, axis, start, stop) for start, stop in zip((None, *cuts), (*cuts, None), strict=True)]


def _strided_slice(
    x: Tensor,
    axes: Sequence[int],
    begin: Sequence[Extent],
    end: Sequence[Extent],
    strides: Sequence[int] | None = None,
    assume_inbound: bool = False,
) -> Tensor:
    for axis, start, stop, step in zip(axes, begin, end, strides or [1] * len(axes), strict=True):
        x = ops.slice(x, axis, start, stop, step)
    return x


def _take(x: Tensor, indices: Tensor | int, axis: int | None = None, mode: str = "fast") -> Tensor:
    if mode != "fast":
        raise Error(f"R.take supports only mode='fast', not {mode!r}")
    return ops.take(x, indices, axis or 0)


def _reshape(x: Tensor, shape: Sequence[Extent]) -> Tensor:
    """A size of zero keeps the input's."""
    return ops.reshape(x, [x.shape[axis] if size == 0 else size for axis, size in enumerate(shape)])


def _variance(x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    variance = _as(ops.moments(x, axis)[1], str(x.dtype))
    return variance if keepdims else ops.squeeze(variance, range(x.ndim) if axis is None else axis)


def _permuted(x: Tensor, layout: str, wanted: str) -> Tensor:
    if sorted(layout) != sorted(wanted):
        raise Error(f"the layout {layout!r} is not supported: use an order of the letters {wanted}")
    return x if layout == wanted else ops.transpose(x, [layout.index(letter) for letter in wanted])


def _windowed(
    space: str, x: Tensor, layout: str | None, out_layout: str | None, operator: Callable[..., Tensor]
) -> Tensor:
    """An operator over the axes named in `space`, on data in any order."""
    layout = layout or f"NC{space}"
    native = layout if layout == f"N{space}C" else f"NC{space}"
    result = operator(_permuted(x, layout, native), channels_last=native.endswith("C"))
    return _permuted(result, native, out_layout or layout)


def _each(space: str, values: Any) -> list[Any]:
    listed = list(values) if isinstance(values, Sequence) else [values]
    return listed * len(space) if len(listed) == 1 else listed


def _padding(space: str, padding: Any) -> list[tuple[int, int]]:
    """Relax lists all the amounts before, then all those after, if they differ."""
    amounts = _each(space, padding)
    return list(zip(amounts[: len(space)], amounts[-len(space) :], strict=True))


def _conv(
    space: str,
    data: Tensor,
    weight: Tensor,
    strides: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    data_layout: str | None = None,
    kernel_layout: str | None = None,
    out_layout: str | None = None,
    out_dtype: str | None = None,
) -> Tensor:
    operator = partial(
        ops.conv,
        weight=_permuted(weight, kernel_layout or f"OI{space}", f"OI{space}"),
        stride=_each(space, strides),
        padding=_padding(space, padding),
        dilation=_each(space, dilation),
        groups=groups,
        dtype=None if out_dtype in _UNSET else out_dtype,
        name=f"conv{len(space)}d",
    )
    return _windowed(space, data, data_layout, out_layout, operator)


def _conv_transpose(
    space: str,
    data: Tensor,
    weight: Tensor,
    strides: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    data_layout: str | None = None,
    kernel_layout: str | None = None,
    out_layout: str | None = None,
    out_dtype: str | None = None,
) -> Tensor:
    operator = partial(
        ops.conv_transpose,
        weight=_permuted(_as(weight, out_dtype), kernel_layout or f"IO{space}", f"IO{space}"),
        stride=_each(space, strides),
        padding=_padding(space, padding),
        output_padding=_each(space, output_padding),
        dilation=_each(space, dilation),
        groups=groups,
        name=f"conv{len(space)}d_transpose",
    )
    return _windowed(space, _as(data, out_dtype), data_layout, out_layout, operator)


def _pool(
    average: bool,
    space: str,
    data: Tensor,
    pool_size: Any = 1,
    strides: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    layout: str | None = None,
    out_layout: str | None = None,
) -> Tensor:
    pool: Callable[..., Tensor] = partial(ops.avg_pool, count_padding=count_include_pad) if average else ops.max_pool
    operator = partial(
        pool,
        size=_each(space, pool_size),
        stride=_each(space, strides),
        padding=_padding(space, padding),
        dilation=_each(space, dilation),
        ceil_mode=ceil_mode,
    )
    return _windowed(space, data, layout, out_layout, operator)


def _adaptive_avg_pool(
    space: str, data: Tensor, output_size: Any = None, layout: str | None = None, out_layout: str | None = None
) -> Tensor:
    sizes = [data.shape[(layout or f"NC{space}").index(letter)] for letter in space]
    operator = partial(ops.adaptive_avg_pool, sizes=_each(space, output_size or sizes))
    return _windowed(space, data, layout, out_layout, operator)


def _batch_norm(
    data: Tensor,
    gamma: Tensor,
    beta: Tensor,
    moving_mean: Tensor,
    moving_var: Tensor,
    axis: int,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
    momentum: float = 0.1,
    training: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    if training:
        raise Error("R.nn.batch_norm is supported for inference only: pass training=False")
    weight, bias = gamma if scale else None, beta if center else None
    return ops.batch_norm(data, moving_mean, moving_var, weight, bias, epsilon, axis), moving_mean, moving_var


def _layer_norm(
    data: Tensor, gamma: Tensor, beta: Tensor, axes: Any, epsilon: float = 1e-5, center: bool = True, scale: bool = True
) -> Tensor:
    _check_trailing(data, axes)
    return ops.layer_norm(data, gamma if scale else None, beta if center else None, axes, epsilon)


def _rms_norm(data: Tensor, weight: Tensor, axes: Any = -1, epsilon: float = 1e-5) -> Tensor:
    _check_trailing(data, axes)
    return ops.rms_norm(data, weight, axes, epsilon)


def _check_trailing(data: Tensor, axes: Any) -> None:
    listed = [axis % data.ndim for axis in _each("_", axes)]
    if listed != list(range(data.ndim - len(listed), data.ndim)):
        raise Error(f"only the last axes can be normalised, not {listed}: use R.permute_dims first")


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    scale: float | None = None,
    causal_mask: str | None = None,
    window_size: None = None,
) -> Tensor:
    """Relax's tensors are (batch, length, heads, depth)."""
    if window_size is not None or causal_mask not in (None, "TopLeft", "BottomRight"):
        raise Error("R.nn.attention supports causal_mask='TopLeft' or 'BottomRight', and no window_size")
    offset = key.shape[1] - query.shape[1] if causal_mask == "BottomRight" else 0
    q, k, v = (ops.transpose(x, (0, 2, 1, 3)) for x in (query, key, value))
    result = ops.attention(q, k, v, bias, causal=causal_mask is not None, scale=scale, offset=offset)
    return ops.transpose(result, (0, 2, 1, 3))


def _pad(data: Tensor, pad_width: Sequence[int], pad_mode: str = "constant", pad_value: Any = 0.0) -> Tensor:
    mode = {"replicate": "edge", "circular": "wrap"}.get(pad_mode, pad_mode)
    return ops.pad(data, list(zip(pad_width[::2], pad_width[1::2], strict=True)), mode, pad_value)


def _cumsum(data: Tensor, axis: int | None = None, dtype: str | None = None, exclusive: bool = False) -> Tensor:
    return ops.cumsum(_as(ops.flatten(data) if axis is None else data, dtype), axis or 0, exclusive)


_SAME_NAME = """
    abs add bitwise_and bitwise_or bitwise_xor broadcast_to ceil cos cosh equal erf exp floor floor_divide greater
    greater_equal isnan left_shift less less_equal log max maximum mean min minimum multiply negative not_equal power
    prod right_shift round rsqrt sigmoid sign sin sinh sqrt square squeeze stack subtract sum tan tanh trunc where
    argmax argmin flip tile
"""
_SPACES = ("W", "HW", "DHW")

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(ops, name) for name in _SAME_NAME.split()},
    **{f"a{name}": getattr(ops, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"nn.{name}": getattr(ops, name) for name in ("relu", "silu", "softmax", "log_softmax")},
    **{f"nn.conv{len(space)}d": partial(_conv, space) for space in _SPACES},
    **{f"nn.conv{len(space)}d_transpose": partial(_conv_transpose, space) for space in _SPACES},
    **{f"nn.max_pool{len(space)}d": partial(_pool, False, space) for space in _SPACES},
    **{f"nn.avg_pool{len(space)}d": partial(_pool, True, space) for space in _SPACES},
    **{f"nn.adaptive_avg_pool{len(space)}d": partial(_adaptive_avg_pool, space) for space in _SPACES},
    **dict.fromkeys(("shape", "prim_value", "str", "dtype"), lambda value: value),
    **dict.fromkeys(("nn.attention", "nn.attention_bias"), _attention),
    "tuple": lambda *fields: fields,
    "const": _const,
    "full": _full,
    "zeros": lambda shape, dtype: _full(shape, 0, dtype),
    "ones": lambda shape, dtype: _full(shape, 1, dtype),
    "zeros_like": lambda x, dtype=None: _as(ops.full(x.shape, 0, x.dtype), dtype),
    "ones_like": lambda x, dtype=None: _as(ops.full(x.shape, 1, x.dtype), dtype),
    "arange": lambda start, end=None, step=1, dtype=None: ops.arange(start, end, step, dtype),
    "astype": _as,
    "divide": lambda x1, x2: ops.trunc_divide(x1, x2, name="divide"),
    "mod": ops.fmod,
    "floor_mod": ops.mod,
    "logical_and": ops.bitwise_and,
    "logical_or": ops.bitwise_or,
    "logical_xor": ops.bitwise_xor,
    "logical_not": ops.invert,
    "bitwise_not": ops.invert,
    "clip": lambda x, min, max: ops.clip(x, min, max),
    "ewise_fma": lambda x1, x2, x3: ops.add(ops.multiply(x1, x2), x3),
    "matmul": _matmul,
    "linear": _linear,
    "einsum": lambda operands, subscripts: ops.einsum(subscripts, *operands),
    "permute_dims": lambda x, axes=None: ops.transpose(x, axes),
    "reshape": _reshape,
    "flatten": lambda x: ops.reshape(x, [-1]),
    "expand_dims": ops.unsqueeze,
    "concat": lambda tensors, axis=0: ops.concat(tensors, axis),
    "split": _split,
    "strided_slice": _strided_slice,
    "take": _take,
    "tril": lambda x, k=0: ops.tril(x, k),
    "triu": lambda x, k=0: ops.triu(x, k),
    "variance": _variance,
    "std": lambda x, axis=None, keepdims=False: ops.sqrt(_variance(x, axis, keepdims)),
    "cumsum": _cumsum,
    "nn.gelu": lambda data: ops.gelu(data),
    "nn.gelu_tanh": lambda data: ops.gelu(data, "tanh"),
    "nn.relu6": lambda data: ops.clip(data, 0, 6),
    "nn.leakyrelu": lambda data, alpha=0.01: ops.leaky_relu(data, alpha),
    "nn.batch_norm": _batch_norm,
    "nn.layer_norm": _layer_norm,
    "nn.rms_norm": _rms_norm,
    "nn.pad": _pad,
}
