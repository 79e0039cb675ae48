"""Convolutions of any rank. Weights have PyTorch's layout, wherever the channels of the data lie."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from kernsmith import lang
from kernsmith.ir.errors import Error
from kernsmith.ir.size import Extent, ceil_div, greatest, product
from kernsmith.lang import Tensor, Value
from kernsmith.ops.arguments import Shape, per_axis, rank_of, widened
from kernsmith.ops.products import contraction, finished, result_type, times
from kernsmith.ops.sampling import sampled
from kernsmith.ops.views import flat_position, inside, reshape
from kernsmith.ops.windows import Padding, PerAxis, Window, explicit_padding, join_channels, split_channels


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    channels_last: bool = False,
    dtype: Any = None,
    name: str = "conv",
) -> Tensor:
    """`x` is (N, C, *space), or (N, *space, C). `weight` is (outputs, C / groups, *window), and `bias` (outputs,)."""
    batch, channels, space = _checked(x, weight, groups, channels_last, name)
    outputs, depth, *sizes = weight.shape
    if channels != depth * groups:
        raise Error(f"{name} has {channels} channels in {groups} groups, but its weights {weight.shape} read {depth}")
    window, result = Window.over(space, sizes, stride, padding, dilation), result_type(x, weight, dtype)
    shape = join_channels(batch, [outputs], window.counts, channels_last)
    shift = _per_channel(bias, outputs, len(space), channels_last, name)

    def total(item: Value, group: Value, output: Value, places: Sequence[Value]) -> Value:
        c, taps = lang.reduce_axis(depth, "c"), window.taps()
        pixel = x.get(join_channels(item, [group * depth + c], window.positions(places, taps), channels_last))
        return lang.sum(times(pixel, weight[(group * (outputs // groups) + output, c, *taps)], result), [c, *taps])

    def whole(*at: Value) -> Value:
        item, output, places = split_channels(at, channels_last)
        return total(item, Value.of(0), output, places)

    def grouped(item: Value, *at: Value) -> Value:
        (group, output), places = (at[-2:], at[:-2]) if channels_last else (at[:2], at[2:])
        return widened(total(item, group, output, places))

    if groups == 1:
        return contraction(shape, whole, result, name, shift)
    # With an axis of their own the groups are a batch, and no index divides.
    parts = join_channels(batch, [groups, outputs // groups], window.counts, channels_last)
    return finished(reshape(lang.compute(parts, grouped, f"{name}.sum"), shape, name=name), shift, result, name)


class _Phases:
    """One axis of a transposed convolution as dense ones, so that the zeros between its inputs are never multiplied.

    Input `i` and tap `k` meet at `i * stride + k * gap`, which is a multiple of the `grain`. Taps a `period` apart
    meet the same outputs, one in each cell of `stride`, and so form a phase: a convolution dilated by the `spacing`.
    """

    def __init__(self, stride: int, gap: int, taps: Extent, cut: Extent) -> None:
        self.stride, self.taps, self.cut, self.grain = stride, taps, cut, math.gcd(stride, gap)
        self.period, self.spacing = stride // self.grain, gap // self.grain
        self.count = min(self.period, greatest(taps))
        self.first_cell = ceil_div(cut - (self.count - 1) * gap, stride)

    def locate(self, output: Value) -> tuple[Value, Value]:
        """The phase and the cell of an output."""
        place = (output + self.cut) // self.grain
        phase = place * pow(self.spacing, -1, self.period) % self.period
        return phase, place // self.period - phase * self.spacing // self.period - self.first_cell


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    channels_last: bool = False,
    name: str = "conv_transpose",
) -> Tensor:
    """`weight` is (C, outputs / groups, *window). `padding` is cut from the result; "same" leaves size * stride."""
    batch, channels, space = _checked(x, weight, groups, channels_last, name)
    if channels != weight.shape[0]:
        raise Error(f"{name} has {channels} channels, but its weights {weight.shape} read {weight.shape[0]}")
    rank, depth, width = len(space), channels // groups, weight.shape[1]
    strides, extras = per_axis(stride, rank, "stride"), per_axis(output_padding, rank, "output_padding", 0)
    gaps = per_axis(dilation, rank, "dilation")
    uncut = [
        (n - 1) * s + (taps - 1) * gap + 1 + extra
        for n, s, taps, gap, extra in zip(space, strides, weight.shape[2:], gaps, extras, strict=True)
    ]
    pads = explicit_padding(padding, [size - n * s for size, n, s in zip(uncut, space, strides, strict=True)])
    sizes = [size - before - after for size, (before, after) in zip(uncut, pads, strict=True)]
    axes = [_Phases(*each) for each in zip(strides, gaps, weight.shape[2:], (cut for cut, _ in pads), strict=True)]
    result = result_type(x, weight)

    def total(item: Value, group: Value, output: Value, *at: Value) -> Value:
        c, taps = lang.reduce_axis(depth, "c"), [lang.reduce_axis(ceil_div(a.taps, a.period), "r") for a in axes]
        sources = [cell + a.first_cell - tap * a.spacing for a, cell, tap in zip(axes, at[rank:], taps, strict=True)]
        within = [phase + tap * a.period for a, phase, tap in zip(axes, at[:rank], taps, strict=True)]
        pixel = x.get(join_channels(item, [group * depth + c], sources, channels_last))
        return widened(lang.sum(times(pixel, weight.get((group * depth + c, output, *within)), result), [c, *taps]))

    cells = [ceil_div(size + a.cut, a.stride) - a.first_cell for a, size in zip(axes, sizes, strict=True)]
    phases = lang.compute((batch, groups, width, *(a.count for a in axes), *cells), total, f"{name}.sum")

    def interleaved(*at: Value) -> Value:
        item, output, places = split_channels(at, channels_last)
        phase, cell = zip(*map(_Phases.locate, axes, places), strict=True)
        reached = _multiples([place + a.cut for a, place in zip(axes, places, strict=True)], [a.grain for a in axes])
        return lang.where(reached, phases.get((item, output // width, output % width, *phase, *cell)), 0)

    sums = lang.compute(join_channels(batch, [groups * width], sizes, channels_last), interleaved, name)
    return finished(sums, _per_channel(bias, groups * width, rank, channels_last, name), result, name)


def deform_conv(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    name: str = "deform_conv",
) -> Tensor:
    """`conv`, with each tap moved by `offsets` (N, offset groups * taps * rank, *result) and scaled by `mask`."""
    batch, channels, space = _checked(x, weight, groups, False, name)
    window = Window.over(space, weight.shape[2:], stride, padding, dilation)
    rank, count = len(space), product(window.sizes)
    shared = channels * count * rank // offsets.shape[1]  # The channels that move together.

    def sample(item: Value, channel: Value, *at: Value) -> Value:
        taps, places = at[:rank], at[rank:]
        row = channel // shared * count + flat_position(taps, window.sizes)
        moves = [widened(offsets[(item, row * rank + axis, *places)]) for axis in range(rank)]
        points = [position + move for position, move in zip(window.positions(places, taps), moves, strict=True)]
        value = sampled(x, (item, channel), points)
        return value if mask is None else value * mask[(item, row, *places)]

    samples = lang.compute((batch, channels, *window.sizes, *window.counts), sample, f"{name}.samples", x.dtype)
    columns = reshape(samples, (batch, channels * count, *window.counts), name=name)
    return conv(columns, reshape(weight, (weight.shape[0], -1, *[1] * rank), name=name), bias, groups=groups, name=name)


def fold(
    columns: Tensor,
    space: Shape,
    size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    *,
    name: str = "fold",
) -> Tensor:
    """Windows (N, C * taps, places) added up into an image (N, C, *space), as in PyTorch."""
    window = Window.over(space, per_axis(size, len(space), "the size of a window"), stride, padding, dilation)
    batch, rows = columns.shape[: rank_of(columns, name, 3) - 1]
    channels = rows // product(window.sizes)
    windows = reshape(columns, (batch, channels, *window.sizes, *window.counts), name=name)

    def total(item: Value, channel: Value, *at: Value) -> Value:
        taps = window.taps()
        starts = [i - first for i, first in zip(at, window.positions([Value.of(0)] * len(at), taps), strict=True)]
        places = [start // step for start, step in zip(starts, window.strides, strict=True)]
        return lang.sum(
            lang.where(_multiples(starts, window.strides), windows.get((item, channel, *taps, *places)), 0), taps
        )

    return lang.compute((batch, channels, *space), total, name)


def _multiples(positions: Sequence[Value], steps: Sequence[int]) -> Value:
    return inside([position % step for position, step in zip(positions, steps, strict=True)], [1] * len(steps))


def _checked(x: Tensor, weight: Tensor, groups: int, channels_last: bool, name: str) -> tuple[Extent, Extent, Shape]:
    if rank_of(x, name, 3) != rank_of(weight, name):
        raise Error(f"{name} needs data and weights of one rank, not {x.shape} and {weight.shape}")
    if groups < 1 or weight.shape[0] % groups != 0:
        raise Error(f"{name} cannot divide weights of shape {weight.shape} into {groups} groups")
    return split_channels(x.shape, channels_last)


def _per_channel(bias: Tensor | None, outputs: Extent, rank: int, channels_last: bool, name: str) -> Tensor | None:
    if bias is None:
        return None
    if rank_of(bias, name) != 1 or bias.shape[0] != outputs:
        raise Error(f"{name} has {outputs} output channels, but its bias has shape {bias.shape}")
    return bias if channels_last else reshape(bias, (outputs, *[1] * rank), name=f"{name}.bias")
