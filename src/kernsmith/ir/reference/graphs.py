"""Evaluating nodes in order: in float64, as the kernels would, or at a sample of the outputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from kernsmith.ir.copier import Copier
from kernsmith.ir.errors import Error
from kernsmith.ir.expr import Tensor
from kernsmith.ir.reference.boxes import Grid, Held
from kernsmith.ir.reference.functions import Array
from kernsmith.ir.reference.nodes import evaluate_node, shape_of
from kernsmith.ir.reference.points import Precision
from kernsmith.ir.reference.samples import Sample, chosen_positions, grids_needed
from kernsmith.ir.reference.stages import evaluate_stage
from kernsmith.ir.size import Dim
from kernsmith.ir.stage import Node, Stage


def evaluate(
    nodes: Iterable[Node], arrays: Mapping[Tensor, Array], outputs: Sequence[Tensor], sizes: Mapping[Dim, int] = {}
) -> list[Array]:
    """The outputs, with every float a float64 that only a cast to a narrower float rounds."""
    return _Evaluation(nodes, arrays, outputs, sizes).arrays(Precision.FLOAT64)


def fold(
    nodes: Iterable[Node], arrays: Mapping[Tensor, Array], outputs: Sequence[Tensor], sizes: Mapping[Dim, int] = {}
) -> list[Array]:
    """The outputs in their own types, computed in the types that the kernels use."""
    return _Evaluation(nodes, arrays, outputs, sizes).arrays(Precision.DECLARED)


def fold_into(nodes: Iterable[Node], arrays: Mapping[Tensor, Array], outputs: Mapping[Tensor, Array]) -> None:
    """As `fold`, into contiguous arrays of the outputs' shapes and types."""
    evaluation = _Evaluation(nodes, arrays, list(outputs), {})
    results = evaluation.run(Precision.DECLARED, {}, {(output,): memory for output, memory in outputs.items()})
    for held, memory in zip(results, outputs.values(), strict=True):
        if not np.may_share_memory(held.array, memory):
            memory[...] = held.array


def sample(
    nodes: Iterable[Node],
    arrays: Mapping[Tensor, Array],
    outputs: Sequence[Tensor],
    sizes: Mapping[Dim, int] = {},
    points: int = 1 << 16,
    seed: int = 0,
) -> list[Sample]:
    """As `evaluate`, on a seeded grid of about `points` elements of each output that includes its edges."""
    evaluation = _Evaluation(nodes, arrays, outputs, sizes)
    random = np.random.default_rng(seed)
    wanted = {output: chosen_positions(shape_of(output), points, random) for output in evaluation.outputs}
    results = evaluation.run(Precision.FLOAT64, grids_needed(evaluation.nodes, wanted))
    return [
        Sample(wanted[output], held.at(np.ix_(*wanted[output])).astype(Precision.FLOAT64.stored(output.dtype)))
        for output, held in zip(evaluation.outputs, results, strict=True)
    ]


class _Evaluation:
    """The nodes on which the outputs depend, at constant sizes, with the arrays that they read."""

    def __init__(
        self, nodes: Iterable[Node], arrays: Mapping[Tensor, Array], outputs: Sequence[Tensor], sizes: Mapping[Dim, int]
    ) -> None:
        needed = set(outputs)
        self.nodes: list[Node] = []
        for node in reversed(list(nodes)):
            if any(output in needed and output not in arrays for output in node.outputs):
                needed.difference_update(node.outputs)
                needed.update(node.operands)
                self.nodes.append(node)
        self.nodes.reverse()
        self.outputs = outputs
        self._given = {tensor: Held(np.asarray(arrays[tensor])) for tensor in needed}
        if sizes:
            copier = Copier(sizes)
            self.nodes = [copier.node(node) for node in self.nodes]
            self.outputs = copier.copies(outputs)
            self._given = dict(zip(copier.copies(list(self._given)), self._given.values(), strict=True))
        for tensor, held in self._given.items():
            if held.array.shape != tensor.shape:
                raise Error(f"{tensor.name!r} has shape {tensor.shape}, but its array has shape {held.array.shape}")

    def run(
        self, precision: Precision, grids: Mapping[Node, Grid], memory: Mapping[tuple[Tensor, ...], Array] = {}
    ) -> list[Held]:
        tensors = dict(self._given)
        uses = Counter([*self.outputs, *(operand for node in self.nodes for operand in node.operands)])
        for node in self.nodes:
            with np.errstate(all="ignore"):
                if isinstance(node, Stage) and node in grids:
                    kept = tuple(grids[node].values())
                    results = [Held(array, kept) for array in evaluate_stage(node, grids[node], tensors, precision)]
                else:
                    results = list(map(Held, evaluate_node(node, tensors, precision, memory.get(node.outputs))))
            tensors.update(zip(node.outputs, results, strict=True))
            for operand in node.operands:
                uses[operand] -= 1
                if not uses[operand]:
                    del tensors[operand]
        return [tensors[output] for output in self.outputs]

    def arrays(self, precision: Precision) -> list[Array]:
        results = zip(self.outputs, self.run(precision, {}), strict=True)
        return [np.asarray(held.array, precision.stored(output.dtype)) for output, held in results]
