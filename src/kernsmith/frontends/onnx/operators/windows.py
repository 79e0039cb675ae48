"""Convolutions and pools."""

from __future__ import annotations

from typing import Any

from kernsmith import ops
from kernsmith.frontends.onnx.registry import Ints, Node, Sizes, operator, option, require
from kernsmith.ir.errors import Error
from kernsmith.ir.size import greatest, product
from kernsmith.lang import Tensor
from kernsmith.ops.windows import Padding, explicit_padding

_AUTO_PAD = {"NOTSET": None, "": None, "VALID": "valid", "SAME_UPPER": "same", "SAME_LOWER": "same_lower"}
WINDOW = ("auto_pad", "dilations", "pads", "strides")
CONVOLUTION = (*WINDOW, "group", "kernel_shape")


def geometry(auto_pad: str = "NOTSET", pads: Ints = (), strides: Ints = (), dilations: Ints = ()) -> dict[str, Any]:
    """The arguments that place a window, from the `WINDOW` attributes."""
    padding: Padding | None = option("auto_pad", auto_pad, _AUTO_PAD)
    if padding is None:
        padding = list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True)) if pads else 0
    return {"stride": strides or 1, "padding": padding, "dilation": dilations or 1}


def conv_options(weight: Tensor, group: int = 1, kernel_shape: Ints = (), **window: Any) -> dict[str, Any]:
    """The arguments of a convolution, from the `CONVOLUTION` attributes."""
    if kernel_shape and tuple(kernel_shape) != weight.shape[2:]:
        raise Error(f"attribute kernel_shape={kernel_shape} does not match weights of shape {weight.shape}")
    return geometry(**window) | {"groups": group}


@operator("Conv", attributes=CONVOLUTION)
def conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **shared: Any) -> Tensor:
    return ops.conv(x, weight, bias, **conv_options(weight, **shared))


@operator("ConvTranspose", attributes=CONVOLUTION)
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    output_padding: Ints = (),
    output_shape: Ints = (),
    **shared: Any,
) -> Tensor:
    options = conv_options(weight, **shared)
    options["output_padding"] = output_padding or 0
    if output_shape:
        side = "same" if options.pop("padding") == "same" else "same_lower"
        uncut = ops.conv_transpose(x, weight, **options).shape[2:]
        excess = [size - wanted for size, wanted in zip(uncut, output_shape[-len(uncut) :], strict=True)]
        # A result that must grow does so at its end.
        cuts = zip(excess, explicit_padding(side, excess), strict=True)
        options["padding"] = [(0, total) if greatest(total) < 0 else pair for total, pair in cuts]
    return ops.conv_transpose(x, weight, bias, **options)


@operator("DeformConv", attributes=CONVOLUTION)
def deform_conv(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    offset_group: int = 1,
    **shared: Any,
) -> Tensor:
    if offsets.shape[1] != offset_group * product(weight.shape[2:]) * (x.ndim - 2):
        raise Error(f"attribute offset_group={offset_group} does not match offsets of shape {offsets.shape}")
    return ops.deform_conv(x, weight, offsets, bias, mask, **conv_options(weight, **shared))


@operator("Col2Im", attributes=WINDOW)
def columns_to_image(columns: Tensor, image_shape: Sizes, block_shape: Ints, **window: Any) -> Tensor:
    return ops.fold(columns, image_shape, block_shape, name="col2im", **geometry(**window))


@operator("MaxPool", attributes=WINDOW)
def max_pool(
    x: Tensor, *, node: Node, kernel_shape: Ints, ceil_mode: int = 0, storage_order: int = 0, **window: Any
) -> list[Tensor]:
    pooled = ops.max_pool(x, kernel_shape, ceil_mode=bool(ceil_mode), **geometry(**window))
    if node.output_count == 1:
        return [pooled]
    require("storage_order", storage_order, 0, 1)
    space, within = (
        x.shape[2:],
        ops.max_pool_positions(x, kernel_shape, ceil_mode=bool(ceil_mode), **geometry(**window)),
    )
    if storage_order:
        by_columns = ops.transpose(ops.reshape(ops.arange(product(space)), space[::-1]))
        within = ops.take(ops.flatten(by_columns), within)
    planes = ops.reshape(ops.arange(product(x.shape[:2])), (*x.shape[:2], *[1] * len(space)))
    return [pooled, ops.add(ops.multiply(planes, product(space)), within)]


@operator("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Sizes | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    rank = len(kernel_shape)
    steps, cut = strides or [1] * rank, pads or [0] * 2 * rank
    space = [(x.shape[2 + n] - 1) * steps[n] + kernel_shape[n] - cut[n] - cut[rank + n] for n in range(rank)]
    shape = output_shape or (*x.shape[:2], *space)
    flat = ops.put_along_axis(ops.full((product(shape),), 0, x.dtype), ops.flatten(indices), ops.flatten(x))
    return ops.reshape(flat, shape, name="max_unpool")


@operator(
    "AveragePool", attributes=WINDOW, limits="Not all of `ceil_mode`, `count_include_pad` and `dilations` at once"
)
def average_pool(
    x: Tensor, *, kernel_shape: Ints, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any
) -> Tensor:
    options = geometry(**window)
    if ceil_mode and count_include_pad and max(window.get("dilations") or [1]) > 1:
        # Without dilation, PyTorch settles it: what ceil_mode adds is not counted.
        raise Error(
            "attribute count_include_pad=1 with ceil_mode=1 and dilations is not supported: "
            "ONNX's reference and ONNX Runtime divide the last window by different counts"
        )
    return ops.avg_pool(x, kernel_shape, ceil_mode=bool(ceil_mode), count_padding=bool(count_include_pad), **options)


@operator("LpPool", attributes=WINDOW)
def lp_pool(x: Tensor, *, kernel_shape: Ints, ceil_mode: int = 0, p: int = 2, **window: Any) -> Tensor:
    return ops.lp_pool(x, p, kernel_shape, ceil_mode=bool(ceil_mode), **geometry(**window))


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return ops.mean(x, range(2, x.ndim), True, name="avg_pool")


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return ops.max(x, range(2, x.ndim), True, name="max_pool")


@operator("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return ops.norm(x, p, range(2, x.ndim), True, name="lp_pool")
