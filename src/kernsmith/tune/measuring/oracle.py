"""Decides whether a candidate's outputs are right, element by element, against the reference evaluator."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kernsmith.graph.access import is_contraction
from kernsmith.graph.rewriting import rewritten, scopes
from kernsmith.ir.dtype import DType
from kernsmith.ir.expr import Apply, Const, Expr, Op, Rewriter, Tensor, apply
from kernsmith.ir.graph import Task
from kernsmith.ir.reference import Sample, fold, sample
from kernsmith.ir.size import Dim, product, typical, value_of
from kernsmith.ir.stage import Node
from kernsmith.runtime.memory import Array
from kernsmith.tune.measuring.inputs import RANGES, all_expressions, draw
from kernsmith.tune.trials.errors import TrialError

_ROUNDOFF = {DType.FLOAT64: 2.0**-53, DType.FLOAT32: 2.0**-24, DType.FLOAT16: 2.0**-11, DType.BFLOAT16: 2.0**-8}
_TF32_ROUNDOFF = 2.0**-11
# In units of the arithmetic's roundoff: for polynomial functions, and for Winograd's transforms.
_FUNCTIONS, _TRANSFORMS = 300, 5000
_FEWEST_POINTS, _MOST_POINTS, _REFERENCE_FLOPS = 1 << 12, 1 << 17, 1e8
_PROBES = 2
_LOSSES = 32


def tolerance(task: Task, sizes: Mapping[Dim, int], precision: str = "") -> float:
    """The error allowed in an element, as a share of its own size plus a typical element's."""
    types = {part.dtype for part in all_expressions(task)} & _ROUNDOFF.keys()
    if not types:
        return 0.0
    arithmetic = max(_ROUNDOFF[dtype.arithmetic] for dtype in types)
    storage = max(*(_ROUNDOFF[dtype] for dtype in types), _TF32_ROUNDOFF * (precision == "tf32"))
    chains = (getattr(part, "reduce_axes", ()) for node in task.nodes for part, _ in scopes(node))
    length = max(value_of(product(axis.extent for axis in axes), sizes) for axes in chains)
    algorithm = _TRANSFORMS if any(map(is_contraction, task.nodes)) else _FUNCTIONS
    return 4 * storage + arithmetic * (algorithm + 4 * math.sqrt(length))


class Excerpt(NamedTuple):
    """What is checked of an output."""

    values: Array  # On the oracle's grid.
    hole: int | None  # If that is not the whole output, the flat position of the first element with all its bits set.


class Oracle:
    """Inputs for a task at some sizes, and the expected outputs: all, or for a large task a grid with the edges."""

    def __init__(self, task: Task, sizes: Mapping[Dim, int], precision: str = "") -> None:
        self._task, self._sizes = task, sizes
        self._tolerance = tolerance(task, sizes, precision)
        elements = max(typical(output.size) for output in task.outputs)
        self._points = int(np.clip(elements * _REFERENCE_FLOPS / max(task.flops, 1), _FEWEST_POINTS, _MOST_POINTS))
        self.inputs, self._expected = self._most_telling_draw()
        self._allowed = [self._allowance(*pair) for pair in zip(task.outputs, self._expected, strict=True)]
        self._probed = False

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.inputs + self._allowed * 2)

    @functools.cached_property
    def positions(self) -> list[Array | None]:
        """For each output, the flat positions of its grid, or None if that is all of it."""
        return [
            np.ravel_multi_index(np.ix_(*expected.indices), shape) if expected.values.shape != shape else None
            for expected, shape in zip(self._expected, map(self._shape, self._task.outputs), strict=True)
        ]

    def check(self, outputs: Sequence[Array]) -> None:
        """Raises TrialError at the first wrong element. What a kernel did not write must have all its bits set."""
        self.check_excerpts(list(map(_excerpt, outputs, self.positions)))

    def check_excerpts(self, outputs: Sequence[Excerpt]) -> None:
        if (fault := self._fault(outputs)) and self._tolerance and not self._probed:
            self._probed = True
            self._allow_for_sensitivity()
            if self._task.flops <= _REFERENCE_FLOPS:
                self._allow_for_rounding()
            fault = self._fault(outputs)
        if fault:
            raise TrialError(f"wrong answer: {fault}")

    def _shape(self, tensor: Tensor) -> tuple[int, ...]:
        return tuple(value_of(extent, self._sizes) for extent in tensor.shape)

    def _reference(self, inputs: Sequence[Array], nodes: Sequence[Node] = ()) -> list[Sample]:
        arrays = dict(zip(self._task.inputs, inputs, strict=True))
        return sample(nodes or self._task.nodes, arrays, self._task.outputs, self._sizes, self._points)

    def _most_telling_draw(self) -> tuple[list[Array], list[Sample]]:
        """The first draw whose results are all ordinary numbers, or else the one with the most."""
        best: tuple[float, list[Array], list[Sample]] = -1.0, [], []
        for magnitudes in RANGES:
            inputs = draw(self._task, self._sizes, magnitudes)
            expected = self._reference(inputs)
            share = min(map(_ordinary_share, self._task.outputs, expected))
            if share > best[0]:
                best = share, inputs, expected
            if share == 1:
                break
        return best[1:]

    def _allowance(self, output: Tensor, expected: Sample) -> Array:
        if not output.dtype.is_float:
            return np.zeros(expected.values.shape)
        magnitudes = np.nan_to_num(np.abs(expected.values), posinf=0)
        telling = magnitudes[magnitudes > 0]
        # The median keeps a few huge elements, such as a mask's, from excusing errors in the rest.
        usual = min(np.sqrt(np.mean(np.square(telling))), 4 * np.median(telling)) if telling.size else 0.0
        smallest_step = 2.0**-24 if output.dtype is DType.FLOAT16 else 2.0**-126
        return np.asarray(self._tolerance * (magnitudes + usual) + smallest_step)

    def _allow_for_sensitivity(self) -> None:
        """Also allow each element what it moves by when the inputs are jolted by the tolerance.

        That excuses a sum that happens to cancel, a near tie, and a value on the edge of a step. What is rounded to
        a whole number is jolted too, since it may come from integers alone.
        """
        rng = np.random.default_rng(1)
        moved = [np.zeros(allowed.shape) for allowed in self._allowed]
        for _ in range(_PROBES):
            jolts = [self._tolerance * rng.uniform(-1, 1, array.shape) for array in self.inputs]
            for sign in (1, -1):
                jolted = [
                    array.astype(np.float64) * (1 + sign * jolt) if tensor.dtype.is_float else array
                    for tensor, array, jolt in zip(self._task.inputs, self.inputs, jolts, strict=True)
                ]
                nodes = _with_rounding_nudged(self._task.nodes, sign * self._tolerance)
                for most, before, after in zip(moved, self._expected, self._reference(jolted, nodes), strict=True):
                    np.fmax(most, _gaps(after.values, before.values), out=most)
        self._allowed = [np.array(np.maximum(*pair)) for pair in zip(self._allowed, moved, strict=True)]

    def _allow_for_rounding(self) -> None:
        """Also allow a multiple of what NumPy loses in the task's own types: a result may be all rounding error."""
        task = self._task
        rounded = fold(task.nodes, dict(zip(task.inputs, self.inputs, strict=True)), task.outputs, self._sizes)
        for allowed, expected, output in zip(self._allowed, self._expected, rounded, strict=True):
            if allowed.any() and output.itemsize >= 4:
                lost = np.nan_to_num(_gaps(expected.taken(output), expected.values), posinf=0)
                np.maximum(allowed, _LOSSES * np.quantile(lost, 0.9), out=allowed)

    def _fault(self, outputs: Sequence[Excerpt]) -> str | None:
        for number, (output, expected, allowed) in enumerate(zip(outputs, self._expected, self._allowed, strict=True)):
            is_float = self._task.outputs[number].dtype.is_float
            got, wanted = output.values, expected.values
            if got.dtype == bool:
                got = got.view(np.uint8)  # Poison would pass for true.
            got = got.astype(np.float64) if is_float else got
            gaps = _gaps(got, wanted)
            # Integers beyond 2**53 can differ with no gap between them as floats.
            right = (got == wanted) | ((gaps <= allowed) & (allowed > 0)) | ((got != got) & (wanted != wanted))
            if not right.all():
                first = tuple(np.argwhere(~right)[0])
                position = [int(along[step]) for along, step in zip(expected.indices, first, strict=True)]
                return (
                    f"output {number} is {got[first]} at {position}, and should be {wanted[first]} "
                    f"({np.count_nonzero(~right)} of {right.size} checked elements are wrong)"
                )
            if is_float and output.hole is not None and not np.isnan(wanted).any():
                position = list(map(int, np.unravel_index(output.hole, self._shape(self._task.outputs[number]))))
                return f"output {number} was not written at {position}"
        return None


def _with_rounding_nudged(nodes: Sequence[Node], share: float) -> list[Node]:
    def nudged(node: Expr) -> Expr:
        if not (isinstance(node, Apply) and node.op is Op.ROUND and node.dtype.is_float):
            return node
        size = apply(Op.ADD, apply(Op.ABS, node.args[0]), Const(1, node.dtype))
        return apply(Op.ROUND, apply(Op.FMA, size, Const(share, node.dtype), node.args[0]))

    rewriter = Rewriter(nudged)
    return [rewritten(node, rewriter) for node in nodes]


def _gaps(first: Array, second: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.asarray(np.abs(np.subtract(first, second, dtype=np.float64)))


def _excerpt(output: Array, positions: Array | None) -> Excerpt:
    if positions is None:
        return Excerpt(output, None)
    poisoned = output.view(f"i{output.itemsize}") == -1
    return Excerpt(output.take(positions), int(poisoned.argmax()) if poisoned.any() else None)


def _ordinary_share(output: Tensor, expected: Sample) -> float:
    """The share of the values that the output's type holds with room to spare; little if they have all vanished."""
    if not output.dtype.is_float or not expected.values.size:
        return 1.0
    least, most = (1e-4, 3e4) if output.dtype is DType.FLOAT16 else (1e-20, 3.4028235e38)
    magnitudes = np.abs(expected.values)
    share = float(np.mean(magnitudes <= most))
    return share if (magnitudes >= least).any() else share / 2
