"""RNN, GRU and LSTM, whose weights and states have an axis for the direction."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from kernsmith import ops
from kernsmith.frontends.onnx.registry import Floats, operator, option, require
from kernsmith.ir.errors import Error
from kernsmith.lang import Tensor
from kernsmith.ops.recurrent import Activation

# Each function, with the defaults of the parameters that it takes from `activation_alpha` and `activation_beta`.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], Floats]] = {
    "affine": (lambda x, alpha, beta: ops.add(ops.multiply(x, alpha), beta), (1.0, 0.0)),
    "elu": (ops.elu, (1.0,)),
    "hardsigmoid": (ops.hard_sigmoid, (0.2, 0.5)),
    "leakyrelu": (ops.leaky_relu, (0.01,)),
    "relu": (ops.relu, ()),
    "scaledtanh": (lambda x, alpha, beta: ops.multiply(ops.tanh(ops.multiply(x, beta)), alpha), (1.0, 1.0)),
    "sigmoid": (ops.sigmoid, ()),
    "softplus": (ops.softplus, ()),
    "softsign": (ops.softsign, ()),
    "tanh": (ops.tanh, ()),
    "thresholdedrelu": (lambda x, alpha: ops.where(ops.greater(x, alpha), x, 0), (1.0,)),
}
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@dataclass
class _Layer:
    """The attributes that all three layers have."""

    activation_alpha: Floats = ()
    activation_beta: Floats = ()
    activations: Sequence[str] = ()
    clip: float | None = None
    direction: str = "forward"
    hidden_size: int | None = None
    layout: int = 0

    def run(
        self,
        layer: Callable[..., list[Tensor]],
        default_activations: list[str],
        x: Tensor,
        lengths: Tensor | None,
        weights: dict[str, Tensor | None],
        states: dict[str, Tensor | None],
        **options: Any,
    ) -> list[Tensor]:
        require("layout", self.layout, 0, 1)
        ways, count = option("direction", self.direction, _DIRECTIONS), len(default_activations)
        functions = self._functions(self.activations or default_activations * len(ways), count)
        results = []
        for way, reverse in enumerate(ways):
            own = {name: ops.take(t, way) for name, t in weights.items() if t is not None}
            own |= {name: ops.take(t, way, self.layout) for name, t in states.items() if t is not None}
            if self.hidden_size not in (None, own["recurrence"].shape[1]):
                raise Error(f"attribute hidden_size={self.hidden_size} does not match the recurrent weights")
            options.update(lengths=lengths, reverse=reverse, activations=functions[way * count :][:count])
            results.append(layer(ops.moveaxis(x, self.layout, 0), **own, **options))
        sequences, *lasts = zip(*results, strict=True)
        sequence = ops.moveaxis(ops.stack(sequences, 1), 2, 0 if self.layout else 2)
        return [sequence, *(ops.stack(last, self.layout) for last in lasts)]

    def _functions(self, names: Sequence[str], count: int) -> list[Activation]:
        supplies = iter(self.activation_alpha), iter(self.activation_beta)

        def activation(position: int, name: str) -> Activation:
            function, defaults = option("activations", name.lower(), _ACTIVATIONS)
            parameters = [next(supply, default) for supply, default in zip(supplies, defaults, strict=False)]
            # An LSTM's third function reads its memory, which is not clipped.
            if self.clip is None or position % count == 2:
                return lambda x: function(x, *parameters)
            bound = self.clip
            return lambda x: function(ops.clip(x, -bound, bound), *parameters)

        return [activation(position, name) for position, name in enumerate(names)]


_SHARED = tuple(_Layer.__annotations__)


def _summed(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else ops.add(*ops.split(bias, 2, 1))


@operator("RNN", attributes=_SHARED)
def rnn(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    **shared: Any,
) -> list[Tensor]:
    weights = {"weight": weight, "recurrence": recurrence, "bias": _summed(bias)}
    return _Layer(**shared).run(ops.rnn, ["tanh"], x, lengths, weights, {"hidden": hidden})


@operator("GRU", attributes=_SHARED)
def gru(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **shared: Any,
) -> list[Tensor]:
    first, second = (None, None) if bias is None else ops.split(bias, 2, 1)
    weights = {"weight": weight, "recurrence": recurrence, "bias": first, "recurrent_bias": second}
    options = {"order": "zrn", "reset_after": bool(linear_before_reset)}
    return _Layer(**shared).run(ops.gru, ["sigmoid", "tanh"], x, lengths, weights, {"hidden": hidden}, **options)


@operator("LSTM", attributes=_SHARED, limits="Only `input_forget=0`")
def lstm(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **shared: Any,
) -> list[Tensor]:
    require("input_forget", input_forget, 0)
    weights = {"weight": weight, "recurrence": recurrence, "bias": _summed(bias), "peepholes": peepholes}
    states = {"hidden": hidden, "memory": memory}
    return _Layer(**shared).run(ops.lstm, ["sigmoid", "tanh", "tanh"], x, lengths, weights, states, order="iofg")
