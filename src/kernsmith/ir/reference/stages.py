"""Evaluating one stage, box by box."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kernsmith.ir.expr import Apply, Const, Expr, Op, Read, Tensor, factors, substituted, walk
from kernsmith.ir.index import Index, Part, Var, flattened
from kernsmith.ir.reference.boxes import Box, Grid, Held, pieces, sliced, static, whole
from kernsmith.ir.reference.functions import Array, ufunc_of
from kernsmith.ir.reference.points import Points, Precision
from kernsmith.ir.stage import Reducer, Stage

BOX_POINTS = 1 << 18  # The temporaries of a map stay in cache.
_OPERAND_POINTS = 1 << 22


def evaluate_stage(
    stage: Stage,
    grid: Grid,
    tensors: Mapping[Tensor, Held],
    precision: Precision,
    outer: Mapping[Var, range] = {},
    into: Array | None = None,
) -> list[Array]:
    """The stage's outputs on a grid of its axes. `outer` gives one position for each other variable that it uses.

    A lone output may be written `into` a contiguous array of its size and type.
    """
    shape = [len(positions) for positions in grid.values()]
    dtypes = [precision.stored(output.dtype) for output in stage.outputs]
    results = [np.empty(shape, dtype) for dtype in dtypes] if into is None else [into.reshape(shape)]
    reducer, kept = stage.reducer, len(grid)
    identities = [Points({}).value(identity) for identity in reducer.identities] if reducer else []
    grid = {**grid, **whole(stage.reduce_axes), **outer}
    product = _factors(stage.values[0]) if reducer is not None and reducer.op is Op.ADD else []
    if len(product) > 1:
        cuts = pieces(grid, [stage.axes, *(factor.variables for factor in product)], _OPERAND_POINTS)
    else:
        cuts = pieces(grid, [grid], BOX_POINTS)
    if len(product) <= 1 or not all(map(len, grid.values())):
        for result, identity in zip(results, identities, strict=False):
            result[...] = identity
    for piece in cuts:
        box = Box({axis: grid[axis][cut] for axis, cut in piece.items()}, tensors, precision)
        parts = [sliced(result, list(piece.values())[:kept]) for result in results]
        if reducer is None:
            (value,) = stage.values
            new = [box.read(value, parts[0].dtype) if isinstance(value, Read) else box.value(value)]
            new = [np.broadcast_to(new[0], box.shape).reshape(parts[0].shape)]
        elif len(product) > 1:
            is_first = not any(piece[axis].start for axis in stage.reduce_axes)
            np.add(identities[0] if is_first else parts[0], _contracted(box, product, kept), parts[0], casting="unsafe")
            continue
        else:
            terms = [np.broadcast_to(box.value(value), box.shape) for value in stage.values]
            new = combined(reducer, parts, _folded(reducer, terms, kept, precision), precision)
        for part, values in zip(parts, new, strict=True):
            part[...] = values
    return results


def _factors(value: Expr) -> list[Expr]:
    match value:
        case Apply(Op.NEG, (inner,), dtype) if dtype.is_float:
            return [Const(-1.0, dtype), *_factors(inner)]
    return factors(value)


def _contracted(box: Box, product: Sequence[Expr], kept: int) -> Array:
    """The sum of the product over all but the first `kept` axes."""
    arguments: list[Any] = []
    seen: set[int] = set()
    for factor in product:
        values = box.value(factor)
        labels = [axis for axis, length in enumerate(values.shape) if length > 1]
        arguments += [values.squeeze(), labels]
        seen.update(labels)
    total = np.asarray(np.einsum(*arguments, sorted(seen & set(range(kept))), optimize=("greedy", _OPERAND_POINTS)))
    repeats = math.prod(length for axis, length in enumerate(box.shape) if axis >= kept and axis not in seen)
    total = total.reshape([length if axis in seen else 1 for axis, length in enumerate(box.shape[:kept])])
    return total if repeats == 1 else total * np.asarray(repeats).astype(total.dtype)


def combined(reducer: Reducer, running: Sequence[Array], new: Sequence[Array], precision: Precision) -> list[Array]:
    points = Points({}, precision=precision, operands=[*running, *new])
    return [np.broadcast_to(points.value(result), new[0].shape) for result in reducer.results]


def _folded(reducer: Reducer, terms: Sequence[Array], kept: int, precision: Precision) -> list[Array]:
    """The terms folded over all but their first `kept` axes."""
    if reducer.op is not None:
        return [ufunc_of(reducer.op).reduce(terms[0], tuple(range(kept, terms[0].ndim)), terms[0].dtype)]
    rows = [term.reshape(*term.shape[:kept], -1) for term in terms]
    while (length := rows[0].shape[-1]) > 1:
        even = length - length % 2
        pairs = combined(reducer, [r[..., 0:even:2] for r in rows], [r[..., 1:even:2] for r in rows], precision)
        rows = [np.concatenate([pair, row[..., even:]], axis=-1) for pair, row in zip(pairs, rows, strict=True)]
    return [row[..., 0] for row in rows]


def split_by_digits(stage: Stage) -> Stage:
    """The stage with each axis that is used through `//` or `%` cut into digits, which makes those uses linear.

    The outputs have the same elements in the same order.
    """
    cuts: dict[Var, set[int]] = {}
    for index in (index for node in walk(*stage.values) for index in node.indices_used):
        for part in _parts(index):
            if part.form.var is not None:
                divisor = static(part.divisor)
                cuts.setdefault(part.form.var, set()).update((divisor, divisor * static(part.modulus or 1)))
    digits = {axis: _digits(axis, cuts[axis]) for axis in stage.axes + stage.reduce_axes if axis in cuts}
    if not digits:
        return stage
    places = {a: flattened([d.index for d in parts], [d.extent for d in parts]) for a, parts in digits.items()}
    axes, reduce_axes = (tuple(d for a in old for d in digits.get(a, [a])) for old in (stage.axes, stage.reduce_axes))
    return Stage(stage.outputs, axes, tuple(substituted(v, places) for v in stage.values), reduce_axes, stage.reducer)


def _parts(index: Index) -> Iterator[Part]:
    for digit in index.terms:
        if isinstance(digit, Part):
            yield digit
            yield from _parts(digit.form)


def _digits(axis: Var, cuts: set[int]) -> list[Var]:
    strides = [static(axis.extent)]
    for cut in sorted(cuts | {1}, reverse=True):
        if strides[-1] % cut == 0:
            strides.append(cut)
    return [Var(axis.name, high // low) for high, low in itertools.pairwise(strides)]
