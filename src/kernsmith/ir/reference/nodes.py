"""Evaluating a whole stage, scatter or recurrence."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping

import numpy as np

from kernsmith.ir.expr import Read, Tensor, replacing_reads
from kernsmith.ir.index import flattened
from kernsmith.ir.reference.boxes import Box, Held, pieces, static, whole
from kernsmith.ir.reference.functions import Array, ufunc_of
from kernsmith.ir.reference.points import Precision
from kernsmith.ir.reference.stages import BOX_POINTS, combined, evaluate_stage, split_by_digits
from kernsmith.ir.stage import Node, Recurrence, Reducer, Scatter, Stage


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    return tuple(map(static, tensor.shape))


def evaluate_node(
    node: Node, tensors: Mapping[Tensor, Held], precision: Precision, into: Array | None = None
) -> list[Array]:
    """`into` is memory that a stage with one output uses for it."""
    match node:
        case Stage():
            split = split_by_digits(node)
            results = evaluate_stage(split, whole(split.axes), tensors, precision, into=into)
            return [result.reshape(shape_of(output)) for result, output in zip(results, node.outputs, strict=True)]
        case Scatter():
            return [_scattered(node, tensors, precision)]
        case Recurrence():
            return _scanned(node, tensors, precision)


def _scattered(node: Scatter, tensors: Mapping[Tensor, Held], precision: Precision) -> Array:
    result = np.array(tensors[node.base].array, precision.stored(node.output.dtype), order="C")
    flat, grid = result.reshape(-1), whole(node.axes)
    for piece in pieces(grid, [grid], BOX_POINTS) if result.size else ():
        box = Box({axis: grid[axis][cut] for axis, cut in piece.items()}, tensors, precision)
        written = np.broadcast_to(box.guard(node.guard), box.shape)
        places = np.broadcast_to(box.index(flattened(node.indices, result.shape)), box.shape)[written]
        values = np.broadcast_to(box.value(node.value), box.shape)[written]
        if node.reducer is None:
            last = len(places) - 1 - np.unique(places[::-1], return_index=True)[1]
            flat[places[last]] = values[last]
        else:
            _accumulate(flat, places, values, node.reducer, precision)
    return result


def _accumulate(flat: Array, places: Array, values: Array, reducer: Reducer, precision: Precision) -> None:
    if reducer.op is not None:
        ufunc_of(reducer.op).at(flat, places, values.astype(flat.dtype))
        return
    while len(places):
        first = np.unique(places, return_index=True)[1]
        (flat[places[first]],) = combined(reducer, [flat[places[first]]], [values[first]], precision)
        places, values = np.delete(places, first), np.delete(values, first)


def _scanned(node: Recurrence, tensors: Mapping[Tensor, Held], precision: Precision) -> list[Array]:
    """All points of the recurrence's axes step together: each inner tensor gains those axes in front."""
    front = tuple(axis.index for axis in node.axes)
    batched = {
        tensor: Tensor(tensor.name, (*(axis.extent for axis in node.axes), *tensor.shape), tensor.dtype)
        for stage in node.starts + node.steps
        for tensor in stage.outputs
    }
    rewrite = replacing_reads(
        lambda r: Read(batched[r.tensor], front + r.indices, r.guard, r.fill) if r.tensor in batched else r
    )
    starts, steps = (
        [
            Stage(
                tuple(batched[output] for output in stage.outputs),
                node.axes + stage.axes,
                tuple(map(rewrite, stage.values)),
                stage.reduce_axes,
                stage.reducer,
            )
            for stage in stages
        ]
        for stages in (node.starts, node.steps)
    )
    inner: dict[Tensor, Held] = {}
    visible = ChainMap(inner, dict(tensors))

    def run(stages: list[Stage], time: int) -> None:
        for stage in stages:
            values = evaluate_stage(stage, whole(stage.axes), visible, precision, {node.step: range(time, time + 1)})
            inner.update(zip(stage.outputs, map(Held, values), strict=True))

    results = [np.empty(shape_of(output), precision.stored(output.dtype)) for output in node.outputs]
    run(starts, 0)
    for time in range(static(node.step.extent)):
        run(steps, time)
        states = [inner[batched[update]] for update in node.updates]
        for start, state, result in zip(starts, states, results, strict=True):
            inner[start.outputs[0]] = state
            result[(slice(None),) * len(node.axes) + (time,)] = state.array
    return results
