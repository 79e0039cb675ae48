"""Winograd's rewrite of a convolution: transforms around a batch of matrix products that multiply far less."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial, reduce

from kernsmith.ir.dtype import DType
from kernsmith.ir.expr import (
    Const,
    Expr,
    Op,
    Read,
    Tensor,
    apply,
    factors,
    holds,
    made_safe,
    reads,
    select,
    substituted,
    walk,
)
from kernsmith.ir.guard import Guard
from kernsmith.ir.index import Index, Var, flattened, unflattened
from kernsmith.ir.size import Extent, ceil_div, greatest, product, typical
from kernsmith.ir.stage import Stage

_PAIRS: dict[int, tuple[Fraction | int, ...]] = {
    4: (1,),
    6: (Fraction(5, 8), Fraction(3, 2)),
    8: (1, Fraction(1, 2), 2),
}
# Interpolation points by the inputs in a tile. Pairs of opposite sign share their sums, and points near 1 round least.
POINTS = {size: [Fraction(0), *(Fraction(s * p) for p in pairs for s in (1, -1))] for size, pairs in _PAIRS.items()}
POINTS[5] = [*POINTS[4], Fraction(1, 2)]
_MOST_POINTS = 36  # Rounding errors grow with the points in a tile.

Matrix = list[list[Fraction]]


@dataclass(frozen=True)
class Slide:
    """A reduction axis, each step of which moves the image as `gap` steps of an output axis do."""

    axis: Var
    tap: Var
    gap: int

    def tiles(self, tile: int) -> list[Extent]:
        """A tile takes outputs that are a gap apart: how many such spans there are, and how many tiles in each."""
        return [ceil_div(self.axis.extent, tile * abs(self.gap)), abs(self.gap)]


@dataclass(frozen=True)
class Window:
    """A sum of `image * kernel` in which one or two reduction axes of one length slide over output axes."""

    image: Expr
    kernel: Expr
    slides: tuple[Slide, ...]
    taps: int
    batch: tuple[Var, ...]
    features: tuple[Var, ...]
    channels: tuple[Var, ...]  # The last is the longest. The others may be further taps.

    def points(self, tile: int) -> int:
        """The products that give one tile of outputs, for each channel and feature."""
        return int((tile + self.taps - 1) ** len(self.slides))

    @property
    def tiles(self) -> list[int]:
        """The sizes of tile that it can be rewritten with."""
        return [tile for tile in (2, 4) if tile + self.taps - 1 in POINTS and self.points(tile) <= _MOST_POINTS]

    def grid(self, tile: int) -> list[Extent]:
        return [*(axis.extent for axis in self.batch), *(n for slide in self.slides for n in slide.tiles(tile))]

    def tile_count(self, tile: int) -> int:
        """At typical sizes."""
        return max(typical(product(self.grid(tile))), 1)

    @property
    def stored_bytes(self) -> int:
        return sum(greatest(access.tensor.size) * access.dtype.bytes for access in reads(self.kernel))

    def transformed_bytes(self, tile: int) -> int:
        return self.points(tile) * greatest(product(axis.extent for axis in self.channels + self.features)) * 4

    def at_most_doubles(self, tile: int) -> bool:
        return self.transformed_bytes(tile) <= 2 * self.stored_bytes


def window_of(stage: Stage) -> Window | None:
    operands = factors(stage.values[0])
    is_sum = stage.reducer is not None and stage.reducer.op is Op.ADD
    if not is_sum or stage.outputs[0].dtype is not DType.FLOAT32 or len(operands) != 2:
        return None
    axes = [axis for axis in stage.axes if axis.extent != 1]
    for image, kernel in (operands, operands[::-1]):
        taps = [tap for tap in stage.reduce_axes if tap in kernel.variables and tap.extent in (2, 3, 5, 7)]
        pairs = [(axis, tap) for axis in axes if axis not in kernel.variables for tap in taps]
        found = [Slide(axis, tap, gap) for axis, tap in pairs if (gap := _gap(image, axis, tap))]
        if not found or image.variables & kernel.variables & set(axes):
            continue
        length = greatest(found[-1].tap.extent)
        slides = [slide for slide in found if slide.tap.extent == length][-1 if length == 7 else -2 :]
        sliding = {var for slide in slides for var in (slide.axis, slide.tap)}
        if len(sliding) == 2 * len(slides):
            rest = [axis for axis in axes if axis not in sliding]
            batch = tuple(axis for axis in rest if axis not in kernel.variables)
            features = tuple(axis for axis in rest if axis in kernel.variables)
            others = [axis for axis in stage.reduce_axes if axis not in sliding]
            channels = tuple(sorted(others, key=lambda axis: greatest(axis.extent)))
            return Window(image, kernel, tuple(slides), length, batch, features, channels)
    return None


def _gap(image: Expr, axis: Var, tap: Var) -> int:
    """How many steps of the axis one of the tap's is worth, wherever the image uses either; or else zero."""
    gaps = set()
    for index in (index for node in walk(image) for index in node.indices_used if index.variables & {axis, tap}):
        match index.stride(axis), index.stride(tap):
            case int(along), int(across) if along and across % along == 0:
                gaps.add(across // along)
            case _:
                return 0
    return gaps.pop() if len(gaps) == 1 else 0


def _matrices(tile: int, taps: int) -> tuple[Matrix, Matrix, Matrix]:
    """The input, kernel and output transforms, by Cook and Toom's construction with a last point at infinity."""
    size = tile + taps - 1
    points = POINTS[size]

    def with_roots(roots: Sequence[Fraction]) -> list[Fraction]:
        coefficients = [Fraction(1)] + [Fraction(0)] * (size - 1)
        for root in roots:
            coefficients = [
                low - root * own for low, own in zip([Fraction(0), *coefficients], coefficients, strict=False)
            ]
        return coefficients

    def powers(count: int) -> Matrix:
        return [[point**n for n in range(count)] for point in points] + [
            [Fraction(n == count - 1) for n in range(count)]
        ]

    others = [[other for other in points if other != point] for point in points]
    scales = [math.prod(point - other for other in rest) for point, rest in zip(points, others, strict=True)] + [1]
    kernel = [[entry / scale for entry in row] for row, scale in zip(powers(taps), scales, strict=True)]
    return [*map(with_roots, others), with_roots(points)], kernel, [list(c) for c in zip(*powers(tile), strict=True)]


def _sum(terms: Sequence[tuple[Fraction, Expr]]) -> Expr:
    """A weighted sum with no zeros or ones, in which neighbours of equal magnitude are added before they are scaled."""
    paired: list[tuple[Fraction, Expr]] = []
    for weight, value in terms:
        if paired and abs(paired[-1][0]) == abs(weight):
            first, earlier = paired.pop()
            paired.append((first, apply(Op.ADD if first == weight else Op.SUB, earlier, value)))
        elif weight:
            paired.append((weight, value))
    (weight, total), *rest = sorted(paired, key=lambda term: term[0] != 1)
    if weight != 1:
        total = apply(Op.MUL, Const(float(weight), total.dtype), total)
    for weight, value in rest:
        if abs(weight) == 1:
            total = apply(Op.ADD if weight > 0 else Op.SUB, total, value)
        else:
            total = apply(Op.FMA, Const(float(weight), total.dtype), value, total)
    return total


def _by_parity(terms: Sequence[tuple[Fraction, Expr]]) -> Expr:
    """A weighted sum by its even and odd halves, which the rows for opposite points share."""
    halves = [[term for term in terms[start::2] if term[0]] for start in (0, 1)]
    return _sum([(half[-1][0], _sum([(w / half[-1][0], value) for w, value in half])) for half in halves if half])


def _case(index: Index, values: Sequence[Expr]) -> Expr:
    """`values[index]`, as selections that fold away once the index is unrolled."""
    result = values[-1]
    for position in reversed(range(len(values) - 1)):
        result = select(holds(Guard.of([position - index])), values[position], result)
    return result


def winograd(stage: Stage, tile: int) -> list[Stage] | None:
    """Stages that give the same tensor from tiles of `tile` outputs each way, or None if the stage has no window.

    They are the kernel's table and transform, one transform of the input for each slide, the product, one transform
    of the output for each slide, and the stage's own tensor.
    """
    if (window := window_of(stage)) is None or tile not in window.tiles:
        return None
    (result,), slides, taps, grid = stage.outputs, window.slides, window.taps, window.grid(tile)
    input_matrix, kernel_matrix, output_matrix = _matrices(tile, taps)
    points = [Var(name, len(input_matrix)) for name in "ab"[: len(slides)]]
    outputs = [Var(name, tile) for name in "pq"[: len(slides)]]
    t, joined = Var("t", product(grid)), {"e": window.channels[:-1], "c": window.channels[-1:], "k": window.features}
    e, c, k = (Var(name, product(axis.extent for axis in group)) for name, group in joined.items())
    cells = unflattened(t.index, grid)
    places = dict(zip(window.batch, cells, strict=False))
    for var, group in zip((e, c, k), joined.values(), strict=True):
        places.update(zip(group, unflattened(var.index, [axis.extent for axis in group]), strict=True))
    stages: list[Stage] = []

    def define(name: str, axes: Sequence[Var], value: Expr, over: Sequence[Var] = ()) -> Expr:
        tensor = Tensor(f"{result.name}_{name}", tuple(axis.extent for axis in axes), result.dtype)
        stages.append(Stage((tensor,), tuple(axes), (value,), tuple(over), stage.reducer if over else None))
        return Read(tensor, tuple(axis.index for axis in axes))

    def transformed(name: str, matrix: Matrix, value: Expr, new: Sequence[Var], last: Sequence[Var]) -> Expr:
        """Apply the matrix along each of the points in turn, which `new` then replace."""
        combine = _by_parity if matrix is input_matrix else _sum
        for n, (old, axis) in enumerate(zip(points, new, strict=True)):
            elements = [substituted(value, {old: Index.of(place)}) for place in range(len(input_matrix))]
            value = _case(axis.index, [combine(list(zip(line, elements, strict=True))) for line in matrix])
            value = define(name + "_rows" * (axis is not new[-1]), [t, *points[n + 1 :], *new[: n + 1], *last], value)
        return value

    table = [[Const(float(weight), result.dtype) for weight in line] for line in kernel_matrix]
    entries, corners, limits, firsts = [], [], [], {}
    for n, (slide, point) in enumerate(zip(slides, points, strict=True)):
        # Taps that run backwards are taken from the last.
        backwards, gap, (span, within) = slide.gap < 0, abs(slide.gap), cells[len(window.batch) + 2 * n :][:2]
        entries.append(_case(point.index, [_case(slide.tap.index, line[:: -1 if backwards else 1]) for line in table]))
        firsts[slide.tap] = Index.of((taps - 1) * backwards)
        corners.append((span * tile + point.index) * gap + within)
        limits.append(slide.axis.extent + (taps - 1) * gap)
    tapped = [slide.tap for slide in slides]
    g = define("table", [*points, *tapped], reduce(partial(apply, Op.MUL), entries))
    u = define("kernel", [*points, k, e, c], apply(Op.MUL, g, substituted(window.kernel, places)), tapped)

    patch = substituted(
        window.image, {**places, **firsts, **{s.axis: at for s, at in zip(slides, corners, strict=True)}}
    )
    # Past the last window the image need not be zero, and would leak into the tile through rounding.
    patch = select(holds(Guard.inside(corners, limits)), made_safe(patch), Const(0, patch.dtype))
    v = transformed("input", input_matrix, patch, points, [e, c])
    m = define("product", [t, *points, k], apply(Op.MUL, v, u), [e, c])
    tiles = transformed("output", output_matrix, m, outputs, [k])

    digits = [axis.index for axis in window.batch]
    wanted = {k: flattened([axis.index for axis in window.features], [axis.extent for axis in window.features])}
    for slide, output in zip(slides, outputs, strict=True):
        steps = slide.axis.index // abs(slide.gap)
        digits += [steps // tile, slide.axis.index % abs(slide.gap)]
        wanted[output] = steps % tile
    return [*stages, Stage(stage.outputs, stage.axes, (substituted(tiles, {**wanted, t: flattened(digits, grid)}),))]
