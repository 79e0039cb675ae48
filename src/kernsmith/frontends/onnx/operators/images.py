"""Resizing and sampling."""

from __future__ import annotations

import numpy as np

from kernsmith import ops
from kernsmith.frontends.onnx.registry import Floats, Ints, Node, Sizes, operator, option, require
from kernsmith.ir.errors import Error
from kernsmith.ir.size import Extent
from kernsmith.lang import Tensor
from kernsmith.ops.arguments import axes_of, fixed


def _scaled(extent: Extent, scale: float) -> Extent:
    if isinstance(extent, int):
        return int(np.float32(extent) * np.float32(scale))  # In float32, 10 * 0.7 is 7, as the model's author meant.
    numerator, denominator = scale.as_integer_ratio()
    return extent * numerator // denominator


@operator("Upsample")
def upsample(x: Tensor, scales: Floats, *, mode: str = "nearest") -> Tensor:
    sizes = [_scaled(extent, scale) for extent, scale in zip(x.shape, scales, strict=True)]
    return ops.resize(x, sizes, mode=mode, scales=scales, transform="asymmetric", rounding="floor")


@operator("Resize")
def resize(
    x: Tensor,
    roi: Floats = (),
    scales: Floats = (),
    sizes: Sizes = (),
    *,
    node: Node,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    if node.opset < 11:  # The scales are the second input.
        return upsample(x, roi, mode=mode)
    if bool(scales) == bool(sizes):
        raise Error("it needs either scales or sizes")
    chosen = axes_of(axes, x.ndim)
    old = [x.shape[axis] for axis in chosen]
    policy = option(
        "keep_aspect_ratio_policy", keep_aspect_ratio_policy, {"stretch": None, "not_larger": min, "not_smaller": max}
    )
    if scales:
        sizes = [_scaled(extent, scale) for extent, scale in zip(old, scales, strict=True)]
    elif policy is not None:
        before, after = ([fixed(n, "an axis that keeps its aspect ratio") for n in shape] for shape in (old, sizes))
        scales = [policy(new / extent for new, extent in zip(after, before, strict=True))] * len(old)
        sizes = [int(extent * scales[0] + 0.5) for extent in before]
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    return ops.resize(
        x,
        sizes,
        chosen,
        mode,
        scales=scales or None,
        transform="align_corners" if crops else coordinate_transformation_mode,
        rounding=nearest_mode,
        cubic_a=cubic_coeff_a,
        antialias=bool(antialias),
        exclude_outside=bool(exclude_outside),
        regions=list(zip(roi[: len(old)], roi[len(old) :], strict=True)) if crops else None,
        fill=extrapolation_value,
    )


@operator("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    return ops.grid_sample(x, grid, mode.removeprefix("bi"), padding_mode, bool(align_corners))


@operator("RoiAlign", limits="Only `mode=avg`, with a positive `sampling_ratio`")
def roi_align(
    x: Tensor,
    boxes: Tensor,
    items: Tensor,
    *,
    node: Node,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    require("mode", mode, "avg")
    if sampling_ratio < 1:
        raise Error("attribute sampling_ratio=0 makes the number of samples depend on the boxes: give it a value")
    transforms = {None: node.opset >= 16, "half_pixel": True, "output_half_pixel": False}
    aligned = option("coordinate_transformation_mode", coordinate_transformation_mode, transforms)
    return ops.roi_align(x, boxes, items, (output_height, output_width), sampling_ratio, spatial_scale, aligned)
