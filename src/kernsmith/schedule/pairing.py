"""Winograd's inner product: two terms of a sum for one multiplication and two additions.

`(a0 + b1) * (a1 + b0)` is `a0 * b0 + a1 * b1`, plus `a0 * a1` and `b0 * b1`, which are summed once for a whole row or
column and taken off. That gains where adders would stand idle beside the multipliers. It adds the operands to each
other, so both are first brought near one by powers of two, which round nothing.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from kernsmith.ir.dtype import DType
from kernsmith.ir.expr import (
    Apply,
    Const,
    Expr,
    Op,
    Read,
    Tensor,
    apply,
    halves,
    holds,
    made_safe,
    reads,
    select,
    substituted,
)
from kernsmith.ir.guard import Guard
from kernsmith.ir.index import Index, Var
from kernsmith.ir.size import ceil_div, product, typical
from kernsmith.ir.stage import Reducer, Stage

PARTS = 3  # Of the sum. The first two are paired, and the last keeps the multipliers as busy as the adders.
_HEADROOM = 8  # A row's largest element becomes at least this, and less than twice it.
_REAL = DType.FLOAT32


@dataclass(frozen=True)
class Product:
    """A sum of data times constant weights, over one axis, in which no output axis moves both."""

    data: Expr
    weights: Read
    rows: tuple[Var, ...]
    columns: tuple[Var, ...]
    term: Var

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Its rows, terms and columns, at typical sizes."""
        rows, columns = (typical(product(axis.extent for axis in axes)) for axes in (self.rows, self.columns))
        return rows, typical(self.term.extent), columns


def product_of(stage: Stage, constants: Container[Tensor]) -> Product | None:
    terms = [axis for axis in stage.reduce_axes if axis.extent != 1]
    if stage.reducer != Reducer.of(Op.ADD, _REAL) or len(terms) != 1 or (sides := halves(stage.values[0])) is None:
        return None
    ordered = sorted(sides, key=lambda side: isinstance(side, Read) and side.tensor in constants)
    (data, weights), (term,) = ordered, terms
    if not (isinstance(weights, Read) and weights.tensor in constants and weights.guard.always):
        return None
    axes = [axis for axis in stage.axes if axis.extent != 1]
    rows, columns = (tuple(axis for axis in axes if axis in side.variables) for side in ordered)
    apart = rows and columns and len(rows + columns) == len(axes) == len({*rows, *columns})
    fixed = all(isinstance(axis.extent, int) for axis in (term, *columns))
    summed = all(side.variables <= {*axes, term} and term in side.variables for side in sides)
    gathers = any(access.children for access in reads(*sides))
    return Product(data, weights, rows, columns, term) if apart and fixed and summed and not gathers else None


@dataclass
class _Stages:
    prefix: str
    made: list[Stage] = field(default_factory=list)

    def define(self, name: str, axes: Sequence[Var], value: Expr, over: Sequence[Var] = (), op: Op = Op.ADD) -> Expr:
        tensor = Tensor(f"{self.prefix}_{name}", tuple(axis.extent for axis in axes), _REAL)
        self.made.append(Stage((tensor,), tuple(axes), (value,), tuple(over), Reducer.of(op, _REAL) if over else None))
        return Read(tensor, tuple(axis.index for axis in axes))


def _times(value: Expr, factor: Expr | float) -> Expr:
    return apply(Op.MUL, value, factor if isinstance(factor, Expr) else Const(factor, _REAL))


def _limited(value: Expr, low: float, high: float) -> Expr:
    return apply(Op.MIN, apply(Op.MAX, value, Const(low, _REAL)), Const(high, _REAL))


def _power_below(value: Expr) -> Expr:
    """Zero for a subnormal number, and infinity for one that is not finite."""
    exponent = apply(Op.AND, Apply(Op.BITCAST, (value,), DType.INT32), Const(0x7F800000, DType.INT32))
    return Apply(Op.BITCAST, (exponent,), _REAL)


def _inverse(power: Expr) -> Expr:
    return apply(Op.DIV, Const(1, _REAL), _limited(power, 2.0**-126, 2.0**126))


def _scaled_weights(stages: _Stages, found: Product) -> tuple[Expr, Expr, Expr]:
    """The weights with each column's mean size near one, and then each term's; and the scales of columns and terms."""
    _, terms, columns = found.sizes
    total = stages.define("column_total", found.columns, apply(Op.ABS, found.weights), [found.term])
    column_scale = stages.define("column_scale", found.columns, _power_below(_times(total, 1 / terms)))
    column_gain = stages.define("column_gain", found.columns, _inverse(column_scale))
    total = stages.define("term_total", [found.term], _times(apply(Op.ABS, found.weights), column_gain), found.columns)
    # Every other pair changes sign, or the sum of `a0 * a1` would grow with the length wherever the data is positive.
    flipped = holds(Guard.of([ceil_div(terms, PARTS) - 1 - found.term.index, found.term.index % 2 - 1]))
    sign, power = select(flipped, Const(-1, _REAL), Const(1, _REAL)), _power_below(_times(total, 1 / columns))
    term_scale = stages.define("term_scale", [found.term], _times(power, sign))
    term_gain = stages.define("term_gain", [found.term], _times(_inverse(power), sign))
    return _times(_times(found.weights, column_gain), term_gain), column_scale, term_scale


def weight_sizes(found: Product) -> list[Stage]:
    """Stages of which the last gives the size of each scaled weight, with the terms last."""
    stages = _Stages("weights")
    stages.define("sizes", [*found.columns, found.term], apply(Op.ABS, _scaled_weights(stages, found)[0]))
    return stages.made


def paired(stage: Stage, constants: Container[Tensor]) -> list[Stage] | None:
    """After the stages on the weights come each row's largest element, its scale and gain, the scaled data, the sum
    of its pairs, the products, and the stage's own tensor."""
    if (found := product_of(stage, constants)) is None:
        return None
    stages, rows, columns, term = _Stages(stage.outputs[0].name), found.rows, found.columns, found.term
    part, step, turn = Var("part", PARTS), Var("step", ceil_div(term.extent, PARTS)), Var("turn", PARTS - 1)
    place = part.index * step.extent + step.index

    def in_parts(value: Expr) -> Expr:
        inside = holds(Guard.inside([place], [term.extent]))
        return select(inside, made_safe(substituted(value, {term: place})), Const(0, _REAL))

    def at(value: Expr, position: Index | int) -> Expr:
        return substituted(value, {part: Index.of(position) if isinstance(position, int) else position})

    weights, column_scale, term_scale = _scaled_weights(stages, found)
    b = stages.define("weights", [*columns, part, step], in_parts(weights))
    b_pairs = stages.define("weight_pairs", columns, _times(at(b, 0), at(b, 1)), [step])

    data = _times(found.data, term_scale)
    largest = stages.define("largest", rows, apply(Op.ABS, data), [term], Op.MAX)
    row_scale = stages.define("row_scale", rows, _times(_power_below(largest), 1 / _HEADROOM))
    gain = stages.define("row_gain", rows, _inverse(row_scale))
    # In a row with an infinity, that alone is left and gives each output its sign. The row's scale is infinite.
    scaled = _limited(_times(data, gain), -2 * _HEADROOM, 2 * _HEADROOM)
    a = stages.define("data", [*rows, part, step], in_parts(scaled))
    a_pairs = stages.define("data_pairs", rows, _times(at(a, 0), at(a, 1)), [step])

    def factor(own: Expr, other: Expr) -> Expr:
        plain = at(own, turn.index + 1)
        return select(holds(Guard.of([-turn.index])), apply(Op.ADD, plain, at(other, 0)), plain)

    total = stages.define("products", stage.axes, _times(factor(a, b), factor(b, a)), [step, turn])
    total = apply(Op.SUB, apply(Op.SUB, total, a_pairs), b_pairs)
    return [*stages.made, Stage(stage.outputs, stage.axes, (_times(total, _times(row_scale, column_scale)),))]
