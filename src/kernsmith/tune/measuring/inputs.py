"""Draws random inputs on which a task means something."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import numpy as np

from kernsmith.graph.access import is_contraction
from kernsmith.graph.rewriting import expressions, scopes
from kernsmith.ir.dtype import DType
from kernsmith.ir.expr import Expr, Tensor, gathers, reads, walk
from kernsmith.ir.graph import Task
from kernsmith.ir.size import Dim, product, value_of
from kernsmith.ir.stage import Stage
from kernsmith.runtime.memory import Array

# Magnitudes, and whether signs vary, in the order tried. None comes near zero, so no quotient is huge and no term of a
# sum is too small to be missed.
RANGES = (
    (0.25, 1.0, True),
    (0.25, 0.9, False),  # Logarithms, roots and powers.
    (1.1, 2.0, False),  # Functions that are defined above one.
    (0.99, 1.01, True),  # Long products.
    (0.005, 0.02, False),  # Whatever overflows.
)
_USUAL_PRODUCT = 20  # Of two integers as they are drawn.


def all_expressions(task: Task) -> Iterator[Expr]:
    return walk(*(value for node in task.nodes for part, _ in scopes(node) for value in expressions(part)))


def draw(task: Task, sizes: Mapping[Dim, int], magnitudes: tuple[float, float, bool], seed: int = 0) -> list[Array]:
    """An array for each input. Integers that are used as indices lie in the range that they index."""
    rng = np.random.default_rng(seed)
    index_limits, scales = _index_limits(task, sizes), _scales(task, sizes)
    gives_floats = any(output.dtype.is_float for output in task.outputs)
    low, high, signed = magnitudes
    arrays = []
    for tensor in task.inputs:
        shape = tuple(value_of(extent, sizes) for extent in tensor.shape)
        values: Array
        if tensor in index_limits and tensor.dtype.is_integer:
            values = rng.integers(0, max(1, min(index_limits[tensor], int(tensor.dtype.limits[1]))), shape)
        elif tensor.dtype.is_float:
            values = np.asarray(2 * rng.random(shape, np.float32) - 1)
            values = np.copysign(low + (high - low) * np.abs(values), values if signed else np.float32(1))
            values *= np.float32(scales.get(tensor, 1.0))
        elif tensor.dtype is DType.BOOL or (gives_floats and tensor.dtype.bytes > 2):
            # Among floats a wide integer is most often a mask, which other values would scale out of all proportion.
            values = rng.random(shape) < 0.75
        else:
            values = rng.integers(-7 if signed and tensor.dtype.is_signed else 1, 8, shape, np.int8)
        arrays.append(np.asarray(values).astype(tensor.dtype.numpy, copy=False))
    return arrays


def _index_limits(task: Task, sizes: Mapping[Dim, int]) -> dict[Tensor, int]:
    """For each tensor that an index is computed from, the least extent that it indexes."""
    limits: dict[Tensor, int] = {}

    def limit(tensor: Tensor, extent: int) -> None:
        limits[tensor] = min(extent, limits.get(tensor, extent))

    for expression in all_expressions(task):
        for digit in (digit for index in expression.indices_used for digit in gathers(index)):
            for access in reads(digit.value):
                limit(access.tensor, value_of(digit.extent, sizes))
    for node in reversed(task.nodes):
        for extent in [limits[output] for output in node.outputs if output in limits]:
            for operand in node.operands:
                limit(operand, extent)
    return limits


def _scales(task: Task, sizes: Mapping[Dim, int]) -> dict[Tensor, float]:
    """Factors that keep sums of products near one, where a softmax or an activation after them is not saturated."""
    scales = {}
    for node in task.nodes:
        if isinstance(node, Stage) and is_contraction(node) and node.operands[-1] in task.inputs:
            terms = value_of(product(axis.extent for axis in node.reduce_axes), sizes)
            scales[node.operands[-1]] = min(1.0, 2 / math.sqrt(terms or 1))
            if node.outputs[0].dtype.is_integer:
                # Integers cannot be made small, so the floats that rescale their sum are.
                floats = (tensor for tensor in task.inputs if tensor.dtype.is_float)
                scales.update(dict.fromkeys(floats, 1 / (_USUAL_PRODUCT * math.sqrt(terms or 1))))
    return scales
