"""The geometry of a window that slides over the spatial axes of a tensor, shared by convolutions and pools."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from kernsmith import lang
from kernsmith.ir.errors import Error
from kernsmith.ir.size import Extent, ceil_div, greatest, least
from kernsmith.lang import ReduceAxis, Value
from kernsmith.ops.arguments import Shape, per_axis

PerAxis: TypeAlias = int | Sequence[int]
# One width for all sides; one width or (before, after) for each axis; or "valid", "same" or "same_lower".
Padding: TypeAlias = int | str | Sequence[int | tuple[Extent, Extent]]
Item = TypeVar("Item")


def split_channels(items: Sequence[Item], channels_last: bool) -> tuple[Item, Item, tuple[Item, ...]]:
    """The batch, the channel and the spatial part of a shape or of indices."""
    return (items[0], items[-1], tuple(items[1:-1])) if channels_last else (items[0], items[1], tuple(items[2:]))


def join_channels(batch: Item, channels: Sequence[Item], space: Sequence[Item], channels_last: bool) -> list[Item]:
    return [batch, *space, *channels] if channels_last else [batch, *channels, *space]


def explicit_padding(padding: Padding, totals: Shape) -> list[tuple[Extent, Extent]]:
    """(before, after) for each axis. "same" shares out `totals`, with the odd one after; "same_lower" before."""
    if padding in ("same", "same_lower"):
        halves = [(total // 2, total - total // 2) for total in totals]
        return halves if padding == "same" else [(more, fewer) for fewer, more in halves]
    widths = [0 if padding == "valid" else padding] * len(totals) if isinstance(padding, int | str) else padding
    if len(widths) != len(totals) or any(isinstance(width, str) for width in widths):
        raise Error(
            f"padding must be an integer, {len(totals)} integers or (before, after) pairs, "
            f"'valid', 'same' or 'same_lower', not {padding!r}"
        )
    return [(width, width) if isinstance(width, int) else (width[0], width[1]) for width in widths]  # type: ignore[misc]


@dataclass(frozen=True)
class Window:
    """Each field has one entry for each spatial axis. `counts` is the number of places that the window takes."""

    sizes: Shape
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[tuple[Extent, Extent]]
    counts: Shape

    @staticmethod
    def over(
        space: Shape, sizes: Shape, stride: PerAxis, padding: Padding, dilation: PerAxis, ceil_mode: bool = False
    ) -> Window:
        strides, dilations = per_axis(stride, len(space), "stride"), per_axis(dilation, len(space), "dilation")
        spans = [(size - 1) * gap + 1 for size, gap in zip(sizes, dilations, strict=True)]
        axes = list(zip(space, spans, strides, strict=True))
        totals = [(ceil_div(extent, step) - 1) * step + span - extent for extent, span, step in axes]
        if padding in ("same", "same_lower") and any(least(total) < 0 < greatest(total) for total in totals):
            raise Error("'same' padding with a stride beyond the window's size needs fixed sizes")
        pads = explicit_padding(padding, [total if greatest(total) > 0 else 0 for total in totals])
        counts = []
        for (extent, span, step), (before, after) in zip(axes, pads, strict=True):
            if not ceil_mode:
                counts.append((extent + before + after - span) // step + 1)
            elif greatest(after - span + step) > 0:  # No window starts in the padding at the end.
                counts.append(ceil_div(extent + before, step))
            else:
                counts.append(ceil_div(extent + before + after - span, step) + 1)
        if any(greatest(count) < 1 and extent != 0 for count, extent in zip(counts, space, strict=True)):
            raise Error(f"a window that spans {tuple(spans)} does not fit in {tuple(space)} with padding {pads}")
        return Window(sizes, strides, dilations, pads, counts)

    def taps(self) -> list[ReduceAxis]:
        return [lang.reduce_axis(size, f"r{axis}") for axis, size in enumerate(self.sizes)]

    def positions(self, places: Sequence[Value], taps: Sequence[Value]) -> list[Value]:
        """Where a tap of the window lies in the tensor without its padding."""
        axes = zip(places, taps, self.strides, self.dilations, self.pads, strict=True)
        return [place * stride + tap * dilation - before for place, tap, stride, dilation, (before, _) in axes]
