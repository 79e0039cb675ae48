"""ATen's stacks of recurrent layers, which stay loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from kernsmith import ops
from kernsmith.ir.errors import Error
from kernsmith.lang import Tensor

Layer = Callable[..., list[Tensor]]


def staying_loops(graph: Any) -> set[Any]:
    """The recurrent operators that export need not unroll: all but LSTMs with projections, whose states differ."""
    nodes = [node for node in graph.nodes if str(node.target).removeprefix("aten.") in OPERATORS]
    projected = [node for node in nodes if node.meta["val"][1].shape != node.meta["val"][-1].shape]
    return {node.target for node in nodes} - {node.target for node in projected}


def _stack(
    layer: Layer,
    x: Tensor,
    initial: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    """The last layer's output, then each kind of state after the last step, for every layer and direction."""
    if training and dropout:
        raise Error("dropout is for training: call .eval() on the model")
    directions, each = 1 + bidirectional, 4 if has_biases else 2
    states, lasts = [initial] if isinstance(initial, Tensor) else initial, []
    x = ops.moveaxis(x, int(batch_first), 0)
    for first in range(0, layers * directions, directions):
        outputs = []
        for n in range(first, first + directions):
            weight, recurrence, *biases = parameters[n * each : (n + 1) * each]
            own = [ops.take(state, n) for state in states]
            output, *last = layer(x, weight, recurrence, *(biases or (None, None)), *own, reverse=n > first)
            outputs.append(output)
            lasts.append(last)
        x = ops.concat(outputs, -1)
    return [ops.moveaxis(x, 0, int(batch_first)), *map(ops.stack, zip(*lasts, strict=True))]


def _with_one_bias(layer: Layer) -> Layer:
    def run(
        x: Tensor, weight: Tensor, recurrence: Tensor, bias: Any, shift: Any, *states: Tensor, reverse: bool
    ) -> Any:
        return layer(x, weight, recurrence, None if bias is None else ops.add(bias, shift), *states, reverse=reverse)

    return run


OPERATORS: dict[str, Callable[..., Any]] = {
    "lstm.input": partial(_stack, _with_one_bias(ops.lstm)),
    "gru.input": partial(_stack, ops.gru),
    "rnn_tanh.input": partial(_stack, _with_one_bias(ops.rnn)),
    "rnn_relu.input": partial(_stack, _with_one_bias(partial(ops.rnn, activations=[ops.relu]))),
}
