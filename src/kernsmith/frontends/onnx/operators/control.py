"""Branches, and loops whose number of steps is known before they run."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx import GraphProto

from kernsmith import lang, ops
from kernsmith.frontends.onnx.known import NotKnown
from kernsmith.frontends.onnx.registry import Ints, Node, operator
from kernsmith.ir.errors import Error
from kernsmith.ir.size import Extent, greatest
from kernsmith.lang import Scalar, Tensor, Value
from kernsmith.ops.recurrent import last_state


@operator("If", limits="A condition that depends on data runs both branches, whose results must have equal shapes")
def branch(condition: Tensor, *, node: Node, then_branch: GraphProto, else_branch: GraphProto) -> list[Tensor]:
    try:
        taken = node.known(condition).item()
    except NotKnown:
        pairs = list(zip(node.run(then_branch, []), node.run(else_branch, []), strict=True))
        if any(then.shape != otherwise.shape for then, otherwise in pairs):
            raise
        return [ops.where(ops.reshape(condition, ()), then, otherwise, name="if") for then, otherwise in pairs]
    return node.run(then_branch if taken else else_branch, [])


def _repeated(
    length: Extent, firsts: Sequence[Tensor], body: Callable[[Sequence[Tensor], Scalar], list[Tensor]], name: str
) -> tuple[list[Tensor], list[Tensor]]:
    """The last states, and each further result of `body(states, step)` stacked over the steps."""
    # The further results are carried as states too, so a first pass must find their shapes.
    extras = body(firsts, 0)[len(firsts) :]
    starts = [*firsts, *(ops.full(extra.shape, 0, extra.dtype) for extra in extras)]
    histories = lang.scan((), length, lambda: starts, lambda states, t: body(states[: len(firsts)], t), name)
    lasts = [last_state(history, first, name=name) for history, first in zip(histories, firsts, strict=False)]
    return lasts, list(histories[len(firsts) :])


_IN_LOOPS = "The body keeps its shapes, and holds no scatter and no other loop"


@operator("Scan", limits=f"From opset 9. {_IN_LOOPS}")
def scan(
    *inputs: Tensor,
    node: Node,
    body: GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Ints | None = None,
    scan_input_directions: Ints | None = None,
    scan_output_axes: Ints | None = None,
    scan_output_directions: Ints | None = None,
) -> list[Tensor]:
    if node.opset < 9:
        raise Error("the batched form of opset 8 is not supported: convert the model to a newer opset")
    firsts, sequences = inputs[:-num_scan_inputs], list(inputs[-num_scan_inputs:])
    for n, sequence in enumerate(sequences):
        sequence = ops.moveaxis(sequence, scan_input_axes[n] if scan_input_axes else 0, 0)
        sequences[n] = ops.flip(sequence, 0) if scan_input_directions and scan_input_directions[n] else sequence
    if len({sequence.shape[0] for sequence in sequences}) > 1:
        raise Error(f"its sequences differ in length: {', '.join(str(sequence.shape[0]) for sequence in sequences)}")

    def step(states: Sequence[Tensor], t: Scalar) -> list[Tensor]:
        def item(sequence: Tensor) -> Tensor:
            return lang.compute(sequence.shape[1:], lambda *at: sequence[(t, *at)], "scan.item")

        return node.run(body, [*states, *map(item, sequences)])

    lasts, stacks = _repeated(sequences[0].shape[0], firsts, step, "scan")
    for n, stack in enumerate(stacks):
        stack = ops.flip(stack, 0) if scan_output_directions and scan_output_directions[n] else stack
        stacks[n] = ops.moveaxis(stack, 0, scan_output_axes[n] if scan_output_axes else 0)
    return lasts + stacks


@operator("Loop", limits=f"The number of steps is known at import, and there is no early exit. {_IN_LOOPS}")
def loop(*inputs: Tensor | None, node: Node, body: GraphProto) -> list[Tensor]:
    count, condition, *carried = inputs
    if count is None:
        raise Error("a loop needs a number of steps that is known at import")
    length = node.known(count).item()
    if greatest(length) < 0 or (condition is not None and not node.known(condition).item()):
        length = 0

    def step(states: Sequence[Tensor], t: Scalar) -> list[Tensor]:
        counter = lang.compute((), lambda: Value.of(t), "loop.counter", "int64")
        goes_on, *results = node.run(body, [counter, ops.full((), True, "bool"), *states])
        try:
            if condition is None or node.known(goes_on).item():
                return results
        except NotKnown:
            pass
        raise Error("a loop that may end early is not supported")

    lasts, stacks = _repeated(length, [state for state in carried if state is not None], step, "loop")
    return lasts + stacks
