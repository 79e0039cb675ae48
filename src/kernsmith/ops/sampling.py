"""Reading a tensor between its elements: resizing, and sampling at coordinates that come from data."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kernsmith import lang
from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import Error
from kernsmith.ir.size import Extent, divide, product
from kernsmith.lang import Tensor, Value
from kernsmith.ops.arguments import Shape, axes_of, fixed, index_type, rank_of, replaced, widened
from kernsmith.ops.elementwise import cast
from kernsmith.ops.views import inside, reshape

_REACH = {"linear": 1, "cubic": 2}
_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "floor": lang.floor,
    "ceil": lang.ceil,
    "round": lang.rint,
    "round_prefer_floor": lambda x: lang.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: lang.floor(x + 0.5),
}
_TRANSFORMS = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric")


def _check(what: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise Error(f"{what} cannot be {value!r}: use one of {', '.join(map(repr, choices))}")


def _weight(mode: str, distance: Value, a: float = -0.75) -> Value:
    """The share of an element at this distance: a triangle, or Keys' cubic with the coefficient `a`."""
    d = abs(distance)
    if mode == "linear":
        return lang.maximum(1 - d, 0)
    return lang.where(
        d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, lang.where(d < 2, (((d - 5) * d + 8) * d - 4) * a, 0)
    )


def _real(number: Value | Extent | float) -> Value:
    return lang.const(number, DType.FLOAT32)


@dataclass(frozen=True)
class _Stretch:
    """One axis of a resize. Without a `scale`, it is the ratio of the two sizes."""

    old: Extent
    new: Extent
    scale: float | None
    transform: str
    region: tuple[float, float] | None

    def source(self, i: Value) -> Value:
        # The division comes last, so that a coordinate which is a whole number comes out as one.
        over, under = (_real(self.old), _real(self.new)) if self.scale is None else (_real(1), _real(self.scale))
        place, last = _real(i), _real(self.old - 1)
        steps = _real(self.new - 1)
        if self.region is not None:
            first, end = self.region
            return last * lang.where(steps > 0, first + place * (end - first) / steps, (first + end) / 2)
        if self.transform == "asymmetric":
            return place * over / under
        if self.transform == "align_corners":
            return lang.where(steps > 0, place * last / steps, 0)
        centred = (place + 0.5) * over / under - 0.5
        if self.transform == "half_pixel_symmetric":
            return centred + _real(self.old) / 2 * (1 - _real(self.new) * over / (_real(self.old) * under))
        return lang.where(steps > 0, centred, 0) if self.transform == "pytorch_half_pixel" else centred

    def repeats(self, rounding: str) -> int | None:
        """How often the nearest mode repeats each element, if that is all it does."""
        count, rest = divide(self.new, self.old) if self.old != 0 else (0, 1)
        whole = isinstance(count, int) and count > 0 and rest == 0 and self.scale in (None, count) and not self.region
        even = (
            rounding == "floor" if self.transform == "asymmetric" else "half" in self.transform and "round" in rounding
        )
        return count if whole and even and isinstance(count, int) else None


def resize(
    x: Tensor,
    sizes: Shape,
    axes: Sequence[int] | None = None,
    mode: str = "nearest",
    *,
    scales: Sequence[float] | None = None,
    transform: str = "half_pixel",
    rounding: str = "round_prefer_floor",
    cubic_a: float = -0.75,
    antialias: bool = False,
    exclude_outside: bool = False,
    regions: Sequence[tuple[float, float]] | None = None,
    fill: float = 0,
    name: str = "resize",
) -> Tensor:
    """`x` stretched to `sizes` along `axes`, by default the last ones. The options are those of ONNX's Resize.

    `mode` is "nearest", "linear" or "cubic". `scales` replaces the ratios of the sizes when coordinates are mapped.
    `regions` crops each axis to a range given in fractions of it, and what falls outside the tensor is `fill`.
    """
    _check("the mode of resize", mode, ("nearest", *_REACH))
    _check("the transform of resize", transform, _TRANSFORMS)
    _check("the rounding of resize", rounding, list(_ROUNDINGS))
    chosen = axes_of(range(-len(sizes), 0) if axes is None else axes, rank_of(x, name))
    if any(len(given) != len(chosen) for given in (sizes, scales, regions) if given is not None):
        raise Error(f"{name} needs one size, scale and region for each of the axes {chosen}")
    result = x
    for n, axis in enumerate(chosen):
        stretch = _Stretch(
            x.shape[axis], sizes[n], scales[n] if scales else None, transform, regions[n] if regions else None
        )
        if stretch.old == stretch.new and stretch.scale in (None, 1) and stretch.region in (None, (0, 1)):
            continue
        if mode == "nearest":
            result = _nearest(result, axis, stretch, rounding, name)
        else:
            result = _interpolated(result, axis, stretch, mode, cubic_a, antialias, exclude_outside, name)
        if stretch.region is not None:
            result = _cropped(result, axis, stretch, fill, name)
    if not x.dtype.is_float and result.dtype.is_float:
        return lang.compute(result.shape, lambda *at: lang.rint(result[at]), name, x.dtype)
    return cast(result, x.dtype, name=name)


def _nearest(x: Tensor, axis: int, stretch: _Stretch, rounding: str, name: str) -> Tensor:
    shape = replaced(x.shape, axis, stretch.new)
    if (count := stretch.repeats(rounding)) is not None:
        return lang.compute(shape, lambda *at: x[replaced(at, axis, at[axis] // count)], name)
    positions = lang.compute(
        (stretch.new,), lambda i: _ROUNDINGS[rounding](stretch.source(i)), f"{name}.positions", index_type(stretch.old)
    )
    return lang.compute(shape, lambda *at: x[replaced(at, axis, lang.clamp(positions[at[axis]], stretch.old))], name)


def _interpolated(
    x: Tensor, axis: int, stretch: _Stretch, mode: str, a: float, antialias: bool, exclude_outside: bool, name: str
) -> Tensor:
    narrowing = 1.0
    if antialias:
        what = "an axis that is resized with antialiasing"
        narrowing = min(stretch.scale or fixed(stretch.new, what) / fixed(stretch.old, what), 1)
    reach = math.ceil(_REACH[mode] / narrowing)

    def position(i: Value, tap: Value) -> Value:
        return lang.floor(stretch.source(i)).astype(DType.INT64) + (tap + 1 - reach)

    def share(i: Value, tap: Value) -> Value:
        weight = _weight(mode, (_real(position(i, tap)) - stretch.source(i)) * narrowing, a)
        return lang.where(inside([position(i, tap)], [stretch.old]), weight, 0) if exclude_outside else weight

    # The tables depend on sizes alone, so with fixed sizes they are computed when compiling.
    positions = lang.compute((stretch.new, 2 * reach), position, f"{name}.positions", index_type(stretch.old))
    shares = lang.compute((stretch.new, 2 * reach), share, f"{name}.shares")
    k = lang.reduce_axis(2 * reach, "tap")
    weights = lang.compute(shares.shape, lambda i, tap: shares[i, tap] / lang.sum(shares[i, k], k), f"{name}.weights")

    def mixed(*at: Value) -> Value:
        source = lang.clamp(positions[at[axis], k], stretch.old)
        return lang.sum(x[replaced(at, axis, source)] * weights[at[axis], k], k)

    return lang.compute(replaced(x.shape, axis, stretch.new), mixed, name)


def _cropped(x: Tensor, axis: int, stretch: _Stretch, fill: float, name: str) -> Tensor:
    def kept(*at: Value) -> Value:
        source = stretch.source(at[axis])
        return lang.where((source < 0) | (source > stretch.old - 1), lang.const(fill, x.dtype), x[at])

    return lang.compute(x.shape, kept, name)


def _taps(rank: int, mode: str) -> list[lang.ReduceAxis]:
    return [] if mode == "nearest" else [lang.reduce_axis(2 * _REACH[mode], "tap") for _ in range(rank)]


def _tap(coordinates: Sequence[Value], taps: Sequence[Value], mode: str) -> tuple[list[Value], Value]:
    """The position of one of the elements around a point, and its weight."""
    if mode == "nearest":
        return [lang.rint(coordinate) for coordinate in coordinates], Value.of(1)
    positions = [lang.floor(each) + (tap + 1 - _REACH[mode]) for each, tap in zip(coordinates, taps, strict=True)]
    weights = (_weight(mode, position - each) for position, each in zip(positions, coordinates, strict=True))
    return positions, functools.reduce(operator.mul, weights)


def sampled(x: Tensor, leading: Sequence[Value], coordinates: Sequence[Value]) -> Value:
    """`x[leading]` interpolated linearly at real coordinates, with zeros outside."""
    space, taps = x.shape[len(leading) :], _taps(len(coordinates), "linear")
    positions, weight = _tap(coordinates, taps, "linear")
    indices = [lang.clamp(p.astype(index_type(extent)), extent) for p, extent in zip(positions, space, strict=True)]
    return lang.sum(lang.where(inside(positions, space), x[(*leading, *indices)], 0) * weight, taps)


def grid_sample(
    x: Tensor,
    grid: Tensor,
    mode: str = "linear",
    padding: str = "zeros",
    align_corners: bool = False,
    *,
    name: str = "grid_sample",
) -> Tensor:
    """`x` (N, C, *space) at the points of `grid` (N, *shape, rank), given in -1..1 with the last axis first."""
    _check("the mode of grid_sample", mode, ("nearest", *_REACH))
    _check("the padding of grid_sample", padding, ("zeros", "border", "reflection"))
    if rank_of(grid, name) != rank_of(x, name, 3) or grid.shape[-1] != x.ndim - 2:
        raise Error(f"a grid of shape {grid.shape} does not fit a tensor of shape {x.shape}")
    space, margin = x.shape[2:], 0 if align_corners else 0.5

    def span(axis: int) -> Value:
        return _real(space[axis] - int(align_corners))

    def fold(coordinate: Value, axis: int) -> Value:
        if padding == "reflection":
            turned = lang.fmod(abs(coordinate + margin), 2 * span(axis))
            coordinate = lang.where(span(axis) > 0, lang.minimum(turned, 2 * span(axis) - turned) - margin, 0)
        return lang.clip(coordinate, 0, space[axis] - 1)

    def tap(item: Value, *at: Value) -> tuple[Value, Value]:
        """Its place in a channel, or -1 outside, and its weight. All channels share them."""
        points = [widened(grid[(item, *at[len(taps) :], len(space) - 1 - axis)]) for axis in range(len(space))]
        coordinates = [(point + 1) / 2 * span(axis) - margin for axis, point in enumerate(points)]
        if padding != "zeros" and mode != "cubic":
            coordinates = [fold(coordinate, axis) for axis, coordinate in enumerate(coordinates)]
        positions, weight = _tap(coordinates, at[: len(taps)], mode)
        if padding != "zeros":
            positions = [fold(position, axis) for axis, position in enumerate(positions)]
        place = lang.const(0, counter := index_type(channels.shape[2]))
        for position, extent in zip(positions, space, strict=True):
            place = place * Value.of(extent).astype(counter) + position.astype(counter)
        return lang.where(inside(positions, space), place, -1) if padding == "zeros" else place, weight

    def value(item: Value, channel: Value, *at: Value) -> Value:
        place = places[(item, *taps, *at)]
        found = channels[item, channel, lang.clamp(place, channels.shape[2])]
        found = lang.where(place < 0, 0, found) if padding == "zeros" else found
        return lang.sum(found * weights[(item, *taps, *at)], taps) if taps else found

    channels, taps = reshape(x, (*x.shape[:2], product(space))), _taps(len(space), mode)
    places, weights = lang.compute(
        (x.shape[0], *[2 * _REACH[mode] for _ in taps], *grid.shape[1:-1]), tap, f"{name}.taps"
    )
    return lang.compute((*x.shape[:2], *grid.shape[1:-1]), value, name, x.dtype)


def roi_align(
    x: Tensor,
    boxes: Tensor,
    items: Tensor,
    sizes: Sequence[int],
    samples: int,
    scale: float = 1.0,
    aligned: bool = True,
    *,
    name: str = "roi_align",
) -> Tensor:
    """The mean of `samples`² points in each cell of each box (x1, y1, x2, y2), from image `items[box]` of `x`."""
    if rank_of(x, name) != 4 or rank_of(boxes, name) != 2 or boxes.shape[1] != 4 or samples < 1:
        raise Error(f"{name} needs images (N, C, H, W), boxes (count, 4) and a positive number of samples")

    def mean(box: Value, channel: Value, *cell: Value) -> Value:
        points, coordinates, valid = [lang.reduce_axis(samples, "sample") for _ in sizes], [], Value.of(True)
        for axis, extent in enumerate(x.shape[2:]):
            start, end = (widened(boxes[box, first - axis]) * scale - 0.5 * aligned for first in (1, 3))
            length = end - start if aligned else lang.maximum(end - start, 1)
            coordinate = start + (cell[axis] + (points[axis] + 0.5) / samples) * length / sizes[axis]
            valid = valid & (coordinate >= -1) & (coordinate <= extent)
            coordinates.append(lang.clip(coordinate, 0, extent - 1))
        value = sampled(x, (items[box], channel), coordinates)
        return lang.sum(lang.where(valid, value, 0), points) / samples**2

    return lang.compute((boxes.shape[0], x.shape[1], *sizes), mean, name, x.dtype)
