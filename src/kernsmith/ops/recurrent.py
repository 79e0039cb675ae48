"""Recurrent layers, each running one way over an input of shape (time, batch, features).

The weights of a layer's gates are stacked along their first axis. The products with the input are taken for all steps
at once, so only those with the state stay inside the loop.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from kernsmith import lang
from kernsmith.ir.errors import Error
from kernsmith.lang import Tensor, Value
from kernsmith.ops.activations import sigmoid
from kernsmith.ops.arguments import check_broadcast, element, rank_of
from kernsmith.ops.creation import full
from kernsmith.ops.elementwise import add, elementwise, multiply, tanh
from kernsmith.ops.indexing import reverse_sequence
from kernsmith.ops.products import linear, matmul
from kernsmith.ops.views import flip, split

Activation: TypeAlias = Callable[[Tensor], Tensor]
Cell: TypeAlias = Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]]


def last_state(history: Tensor, first: Tensor, axis: int = 0, *, name: str = "last_state") -> Tensor:
    """The last step of a scan's history along `axis`, or the `first` state if there are no steps."""
    length = history.shape[axis]

    def last(*at: Value) -> Value:
        return lang.where(Value.of(length) > 0, history.get((*at[:axis], length - 1, *at[axis:])), first[at])

    return lang.compute(first.shape, last, name, first.dtype)


def _run(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None,
    gates: int,
    initial: Sequence[Tensor | None],
    cell: Cell,
    lengths: Tensor | None,
    reverse: bool,
    name: str,
) -> list[Tensor]:
    """The first state at every step, then each state after the last step."""
    if rank_of(x, name) != 3 or rank_of(recurrence, name) != 2 or recurrence.shape[0] != gates * recurrence.shape[1]:
        raise Error(
            f"{name} needs an input (time, batch, features) and recurrent weights ({gates} * hidden, hidden), "
            f"not {x.shape} and {recurrence.shape}"
        )
    (steps, batch, _), hidden = x.shape, recurrence.shape[1]

    def ordered(sequence: Tensor) -> Tensor:
        if not reverse:
            return sequence
        return flip(sequence, 0, name=name) if lengths is None else reverse_sequence(sequence, lengths, name=name)

    drive = matmul(ordered(x), weight, bias, transpose_b=True, dtype=x.dtype.arithmetic, name=f"{name}.input")
    firsts = [full((batch, hidden), 0, x.dtype) if state is None else state for state in initial]
    for state in firsts:
        check_broadcast(state, (batch, hidden), f"an initial state of {name}")

    def start(item: Value) -> list[Tensor]:
        def row(state: Tensor) -> Tensor:
            return lang.compute((hidden,), lambda j: element(state, (item, j)), f"{name}.start", drive.dtype)

        return list(map(row, firsts))

    def step(states: Sequence[Tensor], t: Value, item: Value) -> Sequence[Tensor]:
        following = cell(lang.compute(drive.shape[2:], lambda j: drive[t, item, j], f"{name}.drive"), states)
        if lengths is None:
            return following
        return [
            elementwise(lambda new, old: lang.where(t < lengths[item], new, old), new, old, name=name)
            for new, old in zip(following, states, strict=True)
        ]

    histories = lang.scan((batch,), steps, start, step, name)

    def output(t: Value, item: Value, j: Value) -> Value:
        return lang.where(True if lengths is None else t < lengths[item], histories[0][item, t, j], 0)

    lasts = [last_state(history, first, 1, name=name) for history, first in zip(histories, firsts, strict=True)]
    return [ordered(lang.compute((steps, batch, hidden), output, name, x.dtype)), *lasts]


def rnn(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    lengths: Tensor | None = None,
    reverse: bool = False,
    activations: Sequence[Activation] = (tanh,),
    name: str = "rnn",
) -> list[Tensor]:
    """The hidden state at every step, and after the last. Past a batch item's length the former is zero."""

    def cell(drive: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        return [activations[0](linear(states[0], recurrence, drive, name=name))]

    return _run(x, weight, recurrence, bias, 1, [hidden], cell, lengths, reverse, name)


def gru(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    recurrent_bias: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    lengths: Tensor | None = None,
    reverse: bool = False,
    order: str = "rzn",
    reset_after: bool = True,
    activations: Sequence[Activation] = (sigmoid, tanh),
    name: str = "gru",
) -> list[Tensor]:
    """As `rnn`. `order` is that of the reset, update (z) and new gates; the defaults are PyTorch's.

    With `reset_after`, the reset gate scales the product with the state, and not the state before it.
    """
    gate, squash = activations
    shift = full(recurrence.shape[:1], 0) if recurrent_bias is None else recurrent_bias
    weights, shifts = (_gates(stacked, order, "rzn", name) for stacked in (recurrence, shift))

    def cell(drive: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        drives, (state,) = _gates(drive, order, "rzn", name), states
        if reset_after:
            recalled = _gates(linear(state, recurrence, shift, name=name), order, "rzn", name)
        else:
            recalled = [linear(state, weights[n], shifts[n], name=name) for n in (0, 1)]
        reset, update = (gate(add(drives[n], recalled[n])) for n in (0, 1))
        if reset_after:
            kept = multiply(reset, recalled[2])
        else:
            kept = linear(multiply(reset, state), weights[2], shifts[2], name=name)
        new = squash(add(drives[2], kept))
        return [elementwise(lambda z, n, h: (1 - z) * n + z * h, update, new, state, name=name)]

    return _run(x, weight, recurrence, bias, 3, [hidden], cell, lengths, reverse, name)


def lstm(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    *,
    lengths: Tensor | None = None,
    reverse: bool = False,
    order: str = "ifgo",
    peepholes: Tensor | None = None,
    activations: Sequence[Activation] = (sigmoid, tanh, tanh),
    name: str = "lstm",
) -> list[Tensor]:
    """As `rnn`, and the memory after the last step. `order` is that of the input, forget, new (g) and output gates."""
    gate, squash, emit = activations
    looks = None if peepholes is None else _gates(peepholes, order.replace("g", ""), "ifo", name)

    def opened(total: Tensor, position: int, seen: Tensor) -> Tensor:
        return gate(total if looks is None else add(total, multiply(looks[position], seen)))

    def cell(drive: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        state, old = states
        admit, keep, new, reveal = _gates(linear(state, recurrence, drive, name=name), order, "ifgo", name)
        gates = opened(admit, 0, old), opened(keep, 1, old)
        stored = elementwise(lambda i, f, g, c: i * g + f * c, *gates, squash(new), old, name=name)
        return [multiply(opened(reveal, 2, stored), emit(stored)), stored]

    return _run(x, weight, recurrence, bias, 4, [hidden, memory], cell, lengths, reverse, name)


def _gates(stacked: Tensor, order: str, wanted: str, name: str) -> list[Tensor]:
    if sorted(order) != sorted(wanted):
        raise Error(f"the order of the gates of {name} must have the letters {wanted!r}, not {order!r}")
    parts = split(stacked, len(order), name=f"{name}.gate")
    return [parts[order.index(letter)] for letter in wanted]
