"""ATen's products, convolutions, pools, norms and resampling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from kernsmith import lang, ops
from kernsmith.frontends.torch.arithmetic import vector_norm
from kernsmith.ir.errors import Error
from kernsmith.lang import Tensor
from kernsmith.ops.arguments import fixed, replaced
from kernsmith.ops.elementwise import elementwise


def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if beta == alpha == 1:
        return ops.matmul(a, b, bias)
    scaled = ops.multiply(ops.matmul(a, b), alpha)
    return ops.add(scaled, ops.multiply(bias, beta)) if beta else scaled


def _bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    products = ops.einsum("...i,oij,...j->...o", a, weight, b)
    return products if bias is None else ops.add(products, bias)


def _embedding_bag(
    table: Tensor,
    indices: Tensor,
    starts: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor, None, None, None]:
    """Modes 0, 1 and 2 are the sum, mean and maximum of a bag's rows. An empty bag gives zeros."""
    count, bags = indices.shape[0], starts.shape[0] - include_last_offset
    marks = ops.put_along_axis(ops.full((count + 1,), 0, "int64"), starts, 1, 0, "add")
    owners = ops.subtract(ops.slice(ops.cumsum(marks, 0), 0, 0, count), 1)
    # Padding goes to one more bag, which is dropped.
    places = ops.unsqueeze(ops.where(ops.equal(indices, padding_idx), bags, owners), 1)
    rows = ops.cast(ops.take(table, indices), table.dtype.arithmetic)
    rows = rows if weights is None else ops.multiply(rows, ops.unsqueeze(weights, 1))
    empty = ops.full((bags + 1, table.shape[1]), -np.inf if mode == 2 else 0, rows.dtype)
    totals = ops.scatter_nd(empty, places, rows, "max" if mode == 2 else "add")
    if mode:
        sizes = ops.scatter_nd(ops.full((bags + 1, 1), 0, "int32"), places, 1, "add")
        totals = ops.where(ops.equal(sizes, 0), 0, totals if mode == 2 else ops.divide(totals, sizes))
    return ops.slice(totals, 0, 0, bags), None, None, None


def _each(values: int | Sequence[int]) -> Any:
    """One value stands for every axis."""
    return values if isinstance(values, int) else values[0] if len(values) == 1 else list(values)


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    steps, border, spacing = map(_each, (stride, padding, dilation))
    if transposed:
        return ops.conv_transpose(x, weight, bias, steps, border, _each(output_padding), spacing, groups)
    return ops.conv(x, weight, bias, steps, border, spacing, groups)


def _batched(rank: int, x: Tensor, pool: Callable[[Tensor], Tensor]) -> Tensor:
    """PyTorch's pools also take a tensor with no batch axis."""
    return pool(x) if x.ndim == rank + 2 else ops.squeeze(pool(ops.unsqueeze(x, 0)), 0)


def _max_pool(
    rank: int, x: Tensor, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> list[Tensor]:
    window = (_each(size), _each(stride or size), _each(padding), _each(dilation), ceil_mode)
    return [
        _batched(rank, x, lambda images: ops.max_pool(images, *window)),
        _batched(rank, x, lambda images: ops.max_pool_positions(images, *window)),
    ]


def _avg_pool(
    rank: int,
    x: Tensor,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    if divisor_override is not None:
        raise Error("divisor_override is not supported: scale the result instead")
    window = (_each(size), _each(stride or size), _each(padding), 1, ceil_mode, count_include_pad)
    return _batched(rank, x, lambda images: ops.avg_pool(images, *window))


def _adaptive_avg_pool(x: Tensor, sizes: Sequence[int]) -> Tensor:
    return _batched(len(sizes), x, lambda images: ops.adaptive_avg_pool(images, sizes))


def _adaptive_max_pool(x: Tensor, sizes: Sequence[int]) -> tuple[Tensor, None]:
    for axis, count in enumerate(sizes, x.ndim - len(sizes)):
        if (length := x.shape[axis]) % count == 0:
            cells = ops.reshape(x, replaced(x.shape, axis, count, length // count))
        else:
            # A cell that is narrower than the widest repeats its last element.
            edges = np.arange(count + 1)[:, None] * fixed(length, "an axis that is pooled into uneven cells")
            firsts, lasts = edges[:-1] // count, (edges[1:] - 1) // count
            places = np.minimum(firsts + np.arange(np.max(lasts - firsts) + 1), lasts)
            cells = ops.take(x, lang.constant(places), axis)
        x = ops.max(cells, axis + 1)
    return x, None


def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, momentum: float, epsilon: float
) -> tuple[Tensor, None, None]:
    return ops.batch_norm(x, mean, variance, weight, bias, epsilon), None, None


def _batch_norm_by_itself(
    x: Tensor, weight: Any, bias: Any, training: bool, momentum: float, epsilon: float
) -> tuple[Tensor, None, None]:
    mean, variance = (ops.reshape(moment, [-1]) for moment in ops.moments(x, [0, *range(2, x.ndim)]))
    return _batch_norm(x, weight, bias, mean, variance, momentum, epsilon)


def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn_enable: bool = True
) -> Tensor:
    return ops.layer_norm(x, weight, bias, range(-len(shape), 0), eps)


def _rms_norm(x: Tensor, shape: Sequence[int], weight: Any = None, eps: float | None = None) -> Tensor:
    epsilon = float(np.finfo(x.dtype.arithmetic.numpy).eps) if eps is None else eps
    return ops.rms_norm(x, weight, range(-len(shape), 0), epsilon)


def _group_norm(
    x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn_enabled: bool = True
) -> Tensor:
    return ops.group_norm(x, groups, weight, bias, eps)


def _native_group_norm(
    x: Tensor, weight: Any, bias: Any, batch: Any, channels: Any, area: Any, groups: int, eps: float
) -> tuple[Tensor, None, None]:
    return _group_norm(x, groups, weight, bias, eps), None, None


def _distances(a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return vector_norm(ops.subtract(ops.unsqueeze(a, -2), ops.unsqueeze(b, -3)), p, -1, out=a)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout_p:
        raise Error("dropout is for training: call .eval() on the model")
    return ops.attention(query, key, value, attn_mask, causal=is_causal, scale=scale, offset=0)


def _nearest(x: Tensor, size: Any, factors: Sequence[float] | None, *, out: Tensor) -> Tensor:
    return ops.resize(x, out.shape[2:], scales=factors, transform="asymmetric", rounding="floor")


def _interpolated(
    mode: str, x: Tensor, size: Any, align_corners: bool, factors: Sequence[float] | None, *, out: Tensor
) -> Tensor:
    if align_corners:
        return ops.resize(x, out.shape[2:], mode=mode, transform="align_corners")
    return ops.resize(x, out.shape[2:], mode=mode, scales=factors)


def _antialiased(mode: str, x: Tensor, size: Any, align_corners: bool, *factors: float | None, out: Tensor) -> Tensor:
    if align_corners:
        raise Error("antialias=True with align_corners=True is not supported")
    scales = [factor for factor in factors if factor is not None] or None
    return ops.resize(x, out.shape[2:], mode=mode, scales=scales, cubic_a=-0.5, antialias=True, exclude_outside=True)


def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    return ops.grid_sample(
        x, grid, ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding], align_corners
    )


def _fake_quantize(x: Tensor, scale: float, zero_point: int, low: int, high: int) -> tuple[Tensor, None]:
    # PyTorch multiplies by the inverse, in float32, which settles some ties otherwise than dividing would.
    inverse = float(1 / np.float32(scale))

    def rounded(value: lang.Value) -> lang.Value:
        return lang.clip(lang.rint(value * inverse), low - zero_point, high - zero_point) * scale

    return elementwise(rounded, x, name="fake_quantize"), None


OPERATORS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("mm", "bmm", "matmul"), ops.matmul),
    **dict.fromkeys(("addmm", "addmv"), _addmm),
    **dict.fromkeys(
        ("_grouped_mm", "transformers.grouped_mm_fallback"), lambda x, w, offs: ops.grouped_matmul(x, w, offs)
    ),
    **dict.fromkeys(("_embedding_bag", "_embedding_bag_forward_only"), _embedding_bag),
    "bilinear": _bilinear,
    "linear": ops.linear,
    "einsum": lambda equation, operands, path=None: ops.einsum(equation, *operands),
    "convolution": _convolution,
    **{f"max_pool{rank}d_with_indices": partial(_max_pool, rank) for rank in (2, 3)},
    **{f"avg_pool{rank}d": partial(_avg_pool, rank) for rank in (2, 3)},
    **{f"{kind}adaptive_avg_pool{rank}d": _adaptive_avg_pool for kind in ("", "_") for rank in (1, 2, 3)},
    **{f"adaptive_max_pool{rank}d": _adaptive_max_pool for rank in (2, 3)},
    "_native_batch_norm_legit_no_training": _batch_norm,
    "_native_batch_norm_legit.no_stats": _batch_norm_by_itself,
    "layer_norm": _layer_norm,
    "native_layer_norm": lambda *arguments: (_layer_norm(*arguments), None, None),
    "native_group_norm": _native_group_norm,
    "fake_quantize_per_tensor_affine_cachemask": _fake_quantize,
    "_cdist_forward": _distances,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "scaled_dot_product_attention": _attention,
    **{f"upsample_nearest{rank}d.vec": _nearest for rank in (1, 2, 3)},
    **{f"upsample_{name}.vec": partial(_interpolated, "linear") for name in ("linear1d", "bilinear2d", "trilinear3d")},
    "upsample_bicubic2d.vec": partial(_interpolated, "cubic"),
    **{f"_upsample_bi{mode}2d_aa.default": partial(_antialiased, mode) for mode in ("linear", "cubic")},
    **{f"grid_sampler_{rank}d": _grid_sample for rank in (2, 3)},
}
