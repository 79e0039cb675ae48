"""Scans: loops that carry tensors from one step to the next."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from kernsmith.ir.errors import Error
from kernsmith.ir.size import Extent
from kernsmith.ir.stage import Recurrence, Stage
from kernsmith.lang.module import in_order
from kernsmith.lang.stages import axes_for, compute, indices_of
from kernsmith.lang.tensor import Axis, Role, Tensor, annotate, extent_of, shape_of
from kernsmith.lang.value import Value


def scan(
    shape: Extent | Iterable[Extent],
    length: Extent,
    start: Callable[..., Any],
    step: Callable[..., Any],
    name: str = "scan",
) -> Any:
    """The states after each of `length` steps, run separately for each point of `shape`.

    `start(*point)` gives the first state: an element, a tensor, or a tuple of those. `step(state, t, *point)` gives
    the next, in the same form. Both may call `compute`. The result has shape `(*shape, length, *state.shape)`, and
    is a tuple if the state is.
    """
    axes = axes_for(shape_of(shape, name), start, name, Role.SCANNED)
    time = Axis("t", extent_of(length, name), Role.SCANNED)
    first = start(*indices_of(axes))
    several = isinstance(first, tuple | list)
    firsts = list(first) if several else [first]
    names = [f"{name}.{position}" for position in range(len(firsts))] if several else [name]
    carried = [_copy(state, f"{label}.state") for state, label in zip(firsts, names, strict=True)]
    outer = (*(axis.extent for axis in axes), time.extent)
    if 0 in outer:
        empty = [
            compute(outer + t.shape, lambda *_: 0, label, t.dtype) for label, t in zip(names, carried, strict=True)
        ]
        return tuple(empty) if several else empty[0]
    for tensor in carried:
        annotate(tensor, scans=tensor.scans | {time})
    states = tuple(t if isinstance(state, Tensor) else t[()] for t, state in zip(carried, firsts, strict=True))
    following = step(states if several else states[0], *indices_of([time, *axes]))
    nexts = list(following) if isinstance(following, tuple | list) else [following]
    if len(nexts) != len(carried):
        raise Error(f"{name!r} starts with {len(carried)} states, but its step returns {len(nexts)}")
    updates = [_update(state, old, f"{label}.next") for state, old, label in zip(nexts, carried, names, strict=True)]

    if any(tensor.scans.difference(axes, [time]) for tensor in (*carried, *updates)):
        raise Error(f"{name!r} is a scan inside another scan's step: run it before, or write it as a reduction")
    starts = _inner_stages(carried, ())
    if len(starts) > len(carried):
        raise Error(f"the start of {name!r} must be one compute for each state: compute the rest before the scan")
    for tensor in updates:
        annotate(tensor, scans=tensor.scans | {time})
    steps = _inner_stages(updates, carried)
    outputs = tuple(Tensor(label, outer + t.shape, t.dtype) for label, t in zip(names, carried, strict=True))
    node = Recurrence(outputs, tuple(axes), time, starts, steps, tuple(updates))
    for output in outputs:
        annotate(output, node=node)
    return outputs if several else outputs[0]


def _copy(state: Any, name: str, dtype: Any = None) -> Tensor:
    """A stage of the scan's own that holds the state."""
    if not isinstance(state, Tensor):
        return compute((), lambda: Value.of(state), name, dtype)
    copy = compute(state.shape, lambda *indices: state[indices], name, dtype)
    stage = state.node
    if state.scans and isinstance(stage, Stage) and len(stage.outputs) == 1 and dtype is None:
        # A first state that depends on the scan's axes exists nowhere else, so the carried tensor takes its definition.
        annotate(copy, node=Stage((copy,), stage.axes, stage.values, stage.reduce_axes, stage.reducer))
    return copy


def _update(state: Any, carried: Tensor, name: str) -> Tensor:
    shape = state.shape if isinstance(state, Tensor) else ()
    if shape != carried.shape:
        raise Error(f"{name!r} has shape {shape}, but the state that it replaces has shape {carried.shape}")
    dtype = state.dtype if isinstance(state, Tensor) else Value.of(state).dtype
    if dtype.is_float and not carried.dtype.is_float:
        raise Error(f"{name!r} is {dtype}, but the state starts as {carried.dtype}: start from a float, such as 0.0")
    return _copy(state, name, carried.dtype)


def _inner_stages(results: Sequence[Tensor], given: Sequence[Tensor]) -> tuple[Stage, ...]:
    nodes, _ = in_order(results, lambda tensor: tensor in given or not tensor.scans)
    return tuple(node for node in nodes if isinstance(node, Stage))
