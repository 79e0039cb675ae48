"""Operators that only move elements. Each is a map stage, which costs nothing once it is fused into its reader."""

from __future__ import annotations

import builtins
import itertools
from collections.abc import Sequence

from kernsmith import lang
from kernsmith.ir.errors import Error
from kernsmith.ir.index import Index, flattened, unflattened
from kernsmith.ir.size import Extent, Size, at_most, ceil_div, dims_of, divide, greatest, least, product, resized
from kernsmith.lang import Scalar, Tensor, Value
from kernsmith.ops.arguments import (
    Axes,
    Operand,
    Shape,
    axes_of,
    axis_of,
    check_broadcast,
    element,
    rank_of,
    replaced,
)
from kernsmith.ops.creation import full

_MOST_PARTS = 16  # Every element of a concatenation tests every part, so more are joined in rounds.


def reshape(x: Tensor, shape: Shape, *, name: str = "reshape") -> Tensor:
    """One size may be -1, to be worked out from the others."""
    rank_of(x, name)
    sizes = [size if isinstance(size, Size) else int(size) for size in shape]
    if sizes.count(-1) == 1 and (others := product(size for size in sizes if size != -1)) != 0:
        sizes[sizes.index(-1)] = divide(x.size, others)[0]
    if product(sizes) != x.size or any(greatest(size) < 0 for size in sizes):
        raise Error(f"cannot reshape {x.name!r} from {x.shape} to {tuple(shape)}: the numbers of elements differ")
    if tuple(sizes) == x.shape:
        return x
    if x.size == 0:
        return full(sizes, 0, x.dtype, name=name)

    def moved(*at: Value) -> Value:
        indices: list[Index] = []
        for old, new in _matching_runs(x.shape, sizes):
            position = flattened([index.index for index in at[new] if index.index is not None], sizes[new])
            indices += unflattened(position, x.shape[old])
        return x[[Value.of(index) for index in indices]]

    return lang.compute(sizes, moved, name)


def _matching_runs(old: Shape, new: Shape) -> list[tuple[builtins.slice, builtins.slice]]:
    """The shortest runs of axes with equal numbers of elements. Reshaping each alone keeps the indices simple."""
    old_ends, new_ends = ({product(shape[:end]): end for end in range(1, len(shape) + 1)} for shape in (old, new))
    cuts = [(0, 0), *((end, new_ends[count]) for count, end in old_ends.items() if count in new_ends)]
    cuts.append((len(old), len(new)))
    return [(builtins.slice(a, c), builtins.slice(b, d)) for (a, b), (c, d) in itertools.pairwise(cuts)]


def flatten(x: Tensor, start: int = 0, end: int = -1, *, name: str = "flatten") -> Tensor:
    """The axes from `start` to `end`, both included, as one."""
    first, last = (axis_of(axis, max(rank_of(x, name), 1)) for axis in (start, end))
    return reshape(x, (*x.shape[:first], product(x.shape[first : last + 1]), *x.shape[last + 1 :]), name=name)


def squeeze(x: Tensor, axis: Axes = None, *, name: str = "squeeze") -> Tensor:
    """Without `axis`, drops every axis of fixed size 1."""
    dropped = [a for a in axes_of(axis, rank_of(x, name)) if axis is not None or x.shape[a] == 1]
    if any(x.shape[a] != 1 for a in dropped):
        raise Error(f"cannot squeeze axis {axis} of {x.name!r}, whose shape is {x.shape}: its size must be 1")
    return reshape(x, [extent for a, extent in enumerate(x.shape) if a not in dropped], name=name)


def unsqueeze(x: Tensor, axis: int | Sequence[int], *, name: str = "unsqueeze") -> Tensor:
    """New axes of size 1, at these places in the result."""
    rank = rank_of(x, name) + (len(axis) if isinstance(axis, Sequence) else 1)
    added, extents = axes_of(axis, rank), iter(x.shape)
    return reshape(x, [1 if a in added else next(extents) for a in range(rank)], name=name)


def transpose(x: Tensor, order: Sequence[int] | None = None, *, name: str = "transpose") -> Tensor:
    """Axis `n` of the result is axis `order[n]` of `x`. The default reverses the axes."""
    rank = rank_of(x, name)
    axes = list(range(rank))[::-1] if order is None else axes_of(order, rank)
    if len(axes) != rank:
        raise Error(f"the order {order} must list each of the {rank} axes of {x.name!r}")
    if axes == sorted(axes):
        return x
    return lang.compute([x.shape[a] for a in axes], lambda *at: x[[at[axes.index(a)] for a in range(rank)]], name)


def moveaxis(x: Tensor, source: int, destination: int, *, name: str = "transpose") -> Tensor:
    order = list(range(rank_of(x, name)))
    order.insert(axis_of(destination, x.ndim), order.pop(axis_of(source, x.ndim)))
    return transpose(x, order, name=name)


def broadcast_to(x: Operand, shape: Shape, *, name: str = "broadcast") -> Tensor:
    check_broadcast(x, shape, f"the operand of {name}")
    if isinstance(x, Tensor) and x.shape == tuple(shape):
        return x
    return lang.compute(shape, lambda *at: element(x, at), name)


def tile(x: Tensor, repeats: Shape, *, name: str = "tile") -> Tensor:
    if len(repeats) != rank_of(x, name):
        raise Error(f"tile needs one count for each axis of {x.name!r}, whose shape is {x.shape}, not {repeats}")
    shape = [extent * count for extent, count in zip(x.shape, repeats, strict=True)]
    return lang.compute(shape, lambda *at: x[[i % (n or 1) for i, n in zip(at, x.shape, strict=True)]], name)


def flip(x: Tensor, axis: Axes = None, *, name: str = "flip") -> Tensor:
    axes = axes_of(axis, rank_of(x, name))
    return lang.compute(
        x.shape, lambda *at: x[[-i + x.shape[a] - 1 if a in axes else i for a, i in enumerate(at)]], name
    )


def slice(
    x: Tensor, axis: int, start: Extent | None = None, stop: Extent | None = None, step: int = 1, *, name: str = "slice"
) -> Tensor:
    """`start:stop:step` along one axis, as in Python. Each end must be inside the axis at all sizes, or at none."""
    axis = axis_of(axis, rank_of(x, name))
    extent = x.shape[axis]
    if step == 0:
        raise Error("the step of a slice cannot be zero")
    low, high = (0, extent) if step > 0 else (-1, extent - 1)
    first = (low if step > 0 else high) if start is None else _clamped(start, extent, low, high)
    end = (high if step > 0 else low) if stop is None else _clamped(stop, extent, low, high)
    count = ceil_div(end - first, step) if step > 0 else ceil_div(first - end, -step)
    if (first, count, step) == (0, extent, 1):
        return x
    shape = replaced(x.shape, axis, count if greatest(count) > 0 else 0)
    return lang.compute(shape, lambda *at: x[replaced(at, axis, at[axis] * step + first)], name)


def _clamped(bound: Extent, extent: Extent, low: Extent, high: Extent) -> Extent:
    if _at_most_unless_empty(bound, -1):
        bound += extent
    elif least(bound) < 0 and not _at_most_unless_empty(0, bound):
        raise Error(f"the end {bound} of a slice changes sign with the run-time sizes: narrow their `min` and `max`")
    if _at_most_unless_empty(low, bound) and _at_most_unless_empty(bound, high):
        return bound
    if at_most(bound, low) or at_most(high, bound):
        return low if at_most(bound, low) else high
    raise Error(
        f"the end {bound} of a slice lies inside an axis of size {extent} at some run-time sizes only: "
        "narrow their `min` and `max`"
    )


def _at_most_unless_empty(low: Extent, high: Extent) -> bool:
    """Taking the last token is no mistake merely because a sequence may be empty."""
    gap = high - low
    nonempty = {dim: lang.dim(dim.name, dim.max, max(dim.min, 1)) for dim in dims_of(gap)}
    return least(resized(gap, nonempty)) >= 0


def split(x: Tensor, sizes: int | Shape, axis: int = 0, *, name: str = "split") -> list[Tensor]:
    """`sizes` is the number of equal parts, or the size of each."""
    axis = axis_of(axis, rank_of(x, name))
    extents = [x.shape[axis] // max(sizes, 1)] * sizes if isinstance(sizes, int) else list(sizes)
    if sum(extents) != x.shape[axis]:
        raise Error(f"cannot split axis {axis} of {x.name!r}, of size {x.shape[axis]}, into {sizes}")

    def part(start: Extent, extent: Extent) -> Tensor:
        return lang.compute(replaced(x.shape, axis, extent), lambda *at: x[replaced(at, axis, at[axis] + start)], name)

    return [part(sum(extents[:position]), extent) for position, extent in enumerate(extents)]


def concat(parts: Sequence[Tensor], axis: int = 0, *, name: str = "concat") -> Tensor:
    if not parts:
        raise Error("concat needs at least one tensor")
    axis = axis_of(axis, rank_of(parts[0], name))
    if len({(rank_of(part, name), replaced(part.shape, axis)) for part in parts}) > 1:
        raise Error(f"cannot join shapes {', '.join(str(part.shape) for part in parts)} along axis {axis}")
    kept = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    if len(kept) == 1:
        return kept[0]
    if len(kept) > _MOST_PARTS:
        runs = (kept[first : first + _MOST_PARTS] for first in range(0, len(kept), _MOST_PARTS))
        return concat([concat(run, axis, name=f"{name}.run") for run in runs], axis, name=name)
    starts = [0, *itertools.accumulate(part.shape[axis] for part in kept)]

    def among(at: Sequence[Value], first: int, end: int) -> Value:
        # Halving keeps the expression shallow however many parts there are.
        if end - first == 1:
            return kept[first].get(replaced(at, axis, at[axis] - starts[first]))
        middle = (first + end) // 2
        return lang.where(at[axis] < starts[middle], among(at, first, middle), among(at, middle, end))

    return lang.compute(replaced(parts[0].shape, axis, starts[-1]), lambda *at: among(at, 0, len(kept)), name)


def stack(parts: Sequence[Tensor], axis: int = 0, *, name: str = "stack") -> Tensor:
    return concat([unsqueeze(part, axis, name=f"{name}.part") for part in parts], axis, name=name)


def pad(
    x: Tensor,
    widths: Sequence[tuple[Extent, Extent]],
    mode: str = "constant",
    value: Operand = 0,
    *,
    name: str = "pad",
) -> Tensor:
    """`widths` holds (before, after) for each axis; a negative one crops. The modes are named as in NumPy."""
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise Error(f"pad has no mode {mode!r}: use 'constant', 'edge', 'reflect' or 'wrap'")
    if len(widths) != rank_of(x, name):
        raise Error(f"pad needs (before, after) for each axis of {x.name!r}, whose shape is {x.shape}, not {widths}")
    check_broadcast(value, (), "the value to pad with")

    axes = [axis for axis, width in enumerate(widths) if tuple(width) != (0, 0)]
    narrow = all(at_most(0, side) and at_most(side + 1, x.shape[axis]) for axis in axes for side in widths[axis])
    if mode != "constant" and narrow and axes:
        return _bordered(x, axes[-1], widths, mode, name)

    def padded(*at: Value) -> Value:
        if mode != "constant":
            return x[[_folded(i, n, width, mode) for i, n, width in zip(at, x.shape, widths, strict=True)]]
        source = [i - before for i, (before, _) in zip(at, widths, strict=True)]
        return lang.where(inside(source, x.shape), x.get(source), element(value, ()).astype(x.dtype))

    return lang.compute(_padded_shape(x, widths), padded, name)


def _padded_shape(x: Tensor, widths: Sequence[tuple[Extent, Extent]]) -> list[Extent]:
    return [n + before + after for n, (before, after) in zip(x.shape, widths, strict=True)]


def inside(indices: Sequence[Value], shape: Shape) -> Value:
    """Whether the indices lie in the shape."""
    condition = Value.of(True)
    for index, extent in zip(indices, shape, strict=True):
        condition = condition & (index >= 0) & (index < extent)
    return condition


def flat_position(indices: Sequence[Value], shape: Shape) -> Value:
    """The row-major position of the indices in the shape."""
    position = Value.of(0)
    for index, extent in zip(indices, shape, strict=True):
        position = position * extent + index
    return position


def _bordered(x: Tensor, axis: int, widths: Sequence[tuple[Extent, Extent]], mode: str, name: str) -> Tensor:
    """Along the last padded axis, narrow borders are pieces under guards, so the middle of a row is a plain copy."""
    length = x.shape[axis]

    def element_at(*at: Value) -> Value:
        i = at[axis] - widths[axis][0]
        row = [_folded(place, extent, width, mode) for place, extent, width in zip(at, x.shape, widths, strict=True)]
        ends: dict[str, tuple[Scalar, Scalar]] = {
            "edge": (0, length - 1),
            "reflect": (-i, -i + (2 * length - 2)),
            "wrap": (i + length, i - length),
        }
        low, middle, high = (x.get(replaced(row, axis, place)) for place in (ends[mode][0], i, ends[mode][1]))
        return lang.where(i < 0, low, lang.where(i < length, middle, high))

    return lang.compute(_padded_shape(x, widths), element_at, name)


def _folded(position: Value, extent: Extent, widths: tuple[Extent, Extent], mode: str) -> Scalar:
    """Where a padded axis reads. Cropping comes first, so what remains is what is wrapped or reflected."""
    if tuple(widths) == (0, 0):
        return position
    skipped, dropped = (-width if greatest(width) <= 0 and mode != "edge" else 0 for width in widths)
    kept, offset = extent - skipped - dropped, position - widths[0] - skipped
    if greatest(kept) <= 0 < greatest(extent + sum(widths)):
        raise Error(f"{mode} padding by {tuple(widths)} has no elements to repeat on an axis of size {extent}")
    if mode == "wrap":
        return offset % kept + skipped
    if mode == "reflect" and kept != 1 and any(greatest(width) > 0 for width in widths):
        offset = offset % (2 * kept - 2)
        offset = lang.minimum(offset, -offset + (2 * kept - 2))
    return lang.clamp(offset, kept) + skipped


def tril(x: Tensor, diagonal: Operand = 0, *, name: str = "tril") -> Tensor:
    """Zero above the diagonal of the last two axes."""
    rank_of(x, name, 2)
    return lang.compute(x.shape, lambda *at: lang.where(at[-1] - at[-2] <= element(diagonal, ()), x[at], False), name)


def triu(x: Tensor, diagonal: Operand = 0, *, name: str = "triu") -> Tensor:
    """Zero below the diagonal of the last two axes."""
    rank_of(x, name, 2)
    return lang.compute(x.shape, lambda *at: lang.where(at[-1] - at[-2] >= element(diagonal, ()), x[at], False), name)


def depth_to_space(x: Tensor, block: int, blocks_first: bool = False, *, name: str = "depth_to_space") -> Tensor:
    """(N, C * block², H, W) to (N, C, H * block, W * block). With `blocks_first`, C is the fastest part of axis 1."""
    batch, depth, height, width = _image_shape(x, name)
    channels = depth // block**2
    parts = (block, block, channels) if blocks_first else (channels, block, block)
    blocks = reshape(x, (batch, *parts, height, width), name=name)
    moved = transpose(blocks, (0, 3, 4, 1, 5, 2) if blocks_first else (0, 1, 4, 2, 5, 3), name=name)
    return reshape(moved, (batch, channels, height * block, width * block), name=name)


def space_to_depth(x: Tensor, block: int, blocks_first: bool = False, *, name: str = "space_to_depth") -> Tensor:
    """The inverse of `depth_to_space`."""
    batch, channels, height, width = _image_shape(x, name)
    blocks = reshape(x, (batch, channels, height // block, block, width // block, block), name=name)
    moved = transpose(blocks, (0, 3, 5, 1, 2, 4) if blocks_first else (0, 1, 3, 5, 2, 4), name=name)
    return reshape(moved, (batch, channels * block**2, height // block, width // block), name=name)


def _image_shape(x: Tensor, name: str) -> tuple[Extent, ...]:
    if rank_of(x, name) != 4:
        raise Error(f"{name} needs a tensor of shape (N, C, H, W), but {x.name!r} has shape {x.shape}")
    return x.shape
