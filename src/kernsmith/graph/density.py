"""Finding the products whose weights let their terms be paired with no loss of accuracy."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernsmith.ir.expr import Tensor
from kernsmith.ir.graph import Task
from kernsmith.ir.reference import fold
from kernsmith.ir.reference.nodes import shape_of
from kernsmith.ir.stage import Stage
from kernsmith.schedule.pairing import product_of, weight_sizes

_FEWEST = 16, 64, 64  # Rows, terms and columns with which pairing can repay.
_USUAL = 32  # A scaled weight is usually within this factor of one.
_MOST_UNUSUAL = 1 / 8  # Of any one column's weights.
_VANISHING = 2.0**-20
_MOST_VANISHING = 1 / 32  # For each column, on average. Chance leaves fewer.


def has_dense_weights(task: Task, constants: Mapping[Tensor, NDArray[Any]]) -> bool:
    """Whether the task is one large product with such weights. `constants` go by the task's own tensors.

    Paired, an output has the rounding error of a usual one in its row and column. A column with zeros, such as one
    of a filter bank, may pick only a row's small elements, and so give an output far smaller than that.
    """
    sums = [node for node in task.nodes if isinstance(node, Stage) and node.reduce_axes]
    found = product_of(sums[0], task.constant) if len(sums) == 1 else None
    if found is None or any(size < fewest for size, fewest in zip(found.sizes, _FEWEST, strict=True)):
        return False
    stages, tensor = weight_sizes(found), found.weights.tensor
    outputs = [output for stage in stages for output in stage.outputs]
    *scales, sizes = fold(stages, {tensor: constants[tensor].reshape(shape_of(tensor))}, outputs)
    if not all(np.isfinite(scale).all() for scale in scales):
        return False
    sizes = sizes.reshape(-1, sizes.shape[-1])
    # A column or a term with no weights at all has a scale of zero, and so adds no error.
    present = sizes > _VANISHING
    columns, terms = present.any(1), np.count_nonzero(present.any(0))
    usual = ((sizes >= 1 / _USUAL) & (sizes <= _USUAL)).sum(1, np.int32)[columns]
    vanishing = len(usual) * terms - np.count_nonzero(present)
    return bool((usual >= (1 - _MOST_UNUSUAL) * terms).all() and vanishing <= _MOST_VANISHING * len(usual))
