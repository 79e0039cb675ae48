"""Winograd's rewrite of a 3x3 convolution: transforms around a batch of matrix products that multiply far less."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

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
    select,
    substituted,
    walk,
)
from kernsmith.ir.guard import Guard
from kernsmith.ir.index import ZERO, Index, Var, flattened, unflattened
from kernsmith.ir.size import ceil_div, product
from kernsmith.ir.stage import Stage

TAPS = 3
# Interpolation points by tile size. Pairs of opposite sign share their sums, and points near 1 round least.
POINTS = {
    2: [Fraction(0), Fraction(1), Fraction(-1)],
    4: [Fraction(0), Fraction(5, 8), Fraction(-5, 8), Fraction(3, 2), Fraction(-3, 2)],
}

Matrix = list[list[Fraction]]


@dataclass(frozen=True)
class Window:
    """A sum of `image * kernel` in which two reduction axes slide over two output axes, one step at a time."""

    image: Expr
    kernel: Expr
    slides: tuple[tuple[Var, Var], ...]  # Each output axis with its tap axis.
    batch: tuple[Var, ...]
    features: tuple[Var, ...]
    channels: tuple[Var, ...]


def window_of(stage: Stage) -> Window | None:
    operands = factors(stage.values[0])
    is_sum = stage.reducer is not None and stage.reducer.op is Op.ADD
    if not is_sum or stage.outputs[0].dtype is not DType.FLOAT32 or len(operands) != 2:
        return None
    axes = [axis for axis in stage.axes if axis.extent != 1]
    for image, kernel in (operands, operands[::-1]):
        indices = [index for node in walk(image) for index in node.indices_used]
        slides = tuple(
            (axis, tap)
            for axis in axes
            for tap in stage.reduce_axes
            if tap.extent == TAPS and axis in image.variables - kernel.variables and tap in kernel.variables
            if all(index.stride(axis) is not None and index.stride(axis) == index.stride(tap) for index in indices)
        )
        sliding = {var for pair in slides for var in pair}
        if len(slides) == 2 and len(sliding) == 4 and not image.variables & kernel.variables & set(axes):
            rest = [axis for axis in axes if axis not in sliding]
            batch = tuple(axis for axis in rest if axis not in kernel.variables)
            features = tuple(axis for axis in rest if axis in kernel.variables)
            return Window(
                image, kernel, slides, batch, features, tuple(a for a in stage.reduce_axes if a not in sliding)
            )
    return None


def _matrices(tile: int) -> tuple[Matrix, Matrix, Matrix]:
    """The input, kernel and output transforms, by Cook and Toom's construction with a last point at infinity."""
    points, size = POINTS[tile], tile + TAPS - 1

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
    kernel = [[entry / scale for entry in row] for row, scale in zip(powers(TAPS), scales, strict=True)]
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
    """Stages that give the same tensor from tiles of `tile` x `tile` outputs, or None if the stage is no 3x3 window."""
    if (window := window_of(stage)) is None:
        return None
    (result,), size = stage.outputs, tile + TAPS - 1
    input_matrix, kernel_matrix, output_matrix = _matrices(tile)
    (y, r), (x, s) = window.slides
    grid = [*(axis.extent for axis in window.batch), ceil_div(y.extent, tile), ceil_div(x.extent, tile)]
    t, a, b, p, q = Var("t", product(grid)), Var("a", size), Var("b", size), Var("p", tile), Var("q", tile)
    c, k = (Var(n, product(v.extent for v in group)) for n, group in (("c", window.channels), ("k", window.features)))
    *batch, row, column = unflattened(t.index, grid)
    places = dict(zip(window.batch, batch, strict=True))
    for var, group in ((c, window.channels), (k, window.features)):
        places.update(zip(group, unflattened(var.index, [axis.extent for axis in group]), strict=True))
    stages: list[Stage] = []

    def define(name: str, axes: Sequence[Var], value: Expr, over: Sequence[Var] = ()) -> Callable[..., Expr]:
        tensor = Tensor(f"{result.name}_{name}", tuple(axis.extent for axis in axes), result.dtype)
        stages.append(Stage((tensor,), tuple(axes), (value,), tuple(over), stage.reducer if over else None))
        return lambda *indices: Read(tensor, tuple(map(Index.of, indices)))

    def transformed(matrix: Matrix, axis: Var, element: Callable[[int], Expr]) -> Expr:
        combine = _by_parity if matrix is input_matrix else _sum
        return _case(axis.index, [combine([(w, element(n)) for n, w in enumerate(line)]) for line in matrix])

    def patch(down: int) -> Expr:
        at = [row * tile + down, column * tile + b.index]
        value = substituted(window.image, {**places, y: at[0], x: at[1], r: ZERO, s: ZERO})
        # Past the last window the image need not be zero, and would leak into the tile through rounding.
        covered = Guard.inside(at, [y.extent + TAPS - 1, x.extent + TAPS - 1])
        return select(holds(covered), made_safe(value), Const(0, value.dtype))

    table = [_case(r.index, [Const(float(weight), result.dtype) for weight in line]) for line in kernel_matrix]
    entry = _case(a.index, table)
    g = define("table", [a, b, r, s], apply(Op.MUL, entry, substituted(entry, {a: b.index, r: s.index})))
    u = define("kernel", [a, b, k, c], apply(Op.MUL, g(a, b, r, s), substituted(window.kernel, places)), [r, s])
    half = define("input_rows", [t, b, a, c], transformed(input_matrix, a, patch))
    v = define("input", [t, a, b, c], transformed(input_matrix, b, lambda n: half(t, n, a, c)))
    m = define("product", [t, a, b, k], apply(Op.MUL, v(t, a, b, c), u(a, b, k, c)), [c])
    rows = define("output_rows", [t, b, p, k], transformed(output_matrix, p, lambda n: m(t, n, b, k)))
    tiles = define("output", [t, p, q, k], transformed(output_matrix, q, lambda n: rows(t, n, p, k)))
    place = flattened([*(axis.index for axis in window.batch), y.index // tile, x.index // tile], grid)
    feature = flattened([axis.index for axis in window.features], [axis.extent for axis in window.features])
    return [*stages, Stage(stage.outputs, stage.axes, (tiles(place, y.index % tile, x.index % tile, feature),))]
