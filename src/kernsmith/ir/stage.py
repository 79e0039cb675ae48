"""Stages, scatters and recurrences: the three ways to define a tensor."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from kernsmith.ir.dtype import DType
from kernsmith.ir.expr import (
    Const,
    Expr,
    Holds,
    IndexValue,
    Op,
    Operand,
    Read,
    Tensor,
    apply,
    filled,
    holds,
    made_safe,
    reads,
    select,
    substituted,
)
from kernsmith.ir.guard import ALWAYS, Guard
from kernsmith.ir.index import Index, Var


@dataclass(frozen=True)
class Reducer:
    """An associative and commutative rule on tuples of `n` values.

    In `results`, operands `0..n-1` are the running values and `n..2n-1` the new ones.
    """

    results: tuple[Expr, ...]
    identities: tuple[Const, ...]

    @staticmethod
    def of(op: Op, dtype: DType) -> Reducer:
        """The reducer that folds with ADD, MUL, MAX, MIN, or with AND or OR on booleans."""
        lowest, highest = dtype.limits
        identity = {Op.ADD: 0, Op.MUL: 1, Op.MAX: lowest, Op.MIN: highest, Op.AND: True, Op.OR: False}[op]
        return Reducer((apply(op, Operand(0, dtype), Operand(1, dtype)),), (Const(identity, dtype),))

    @cached_property
    def op(self) -> Op | None:
        """The function that it folds with, if it is one that `of` makes."""
        op = getattr(self.results[0], "op", None)
        plain = op in (Op.ADD, Op.MUL, Op.MAX, Op.MIN, Op.AND, Op.OR)
        return op if op and plain and self == Reducer.of(op, self.results[0].dtype) else None

    def combined(self, running: Sequence[Expr], new: Sequence[Expr]) -> tuple[Expr, ...]:
        operands = (*running, *new)
        if self.op is not None:
            return (apply(self.op, *operands),)
        return tuple(filled(result, operands.__getitem__) for result in self.results)


def _tensors_read(values: Iterable[Expr]) -> tuple[Tensor, ...]:
    return tuple(dict.fromkeys(access.tensor for access in reads(*values)))


@dataclass(frozen=True, eq=False)
class Stage:
    """`outputs[n][axes] = values[n]`, folded by the reducer over `reduce_axes` if there is one.

    Only a reducer of several values gives several outputs. A value has its output's type, and a reduction never
    has a half type: a later stage narrows it.
    """

    outputs: tuple[Tensor, ...]
    axes: tuple[Var, ...]
    values: tuple[Expr, ...]
    reduce_axes: tuple[Var, ...] = ()
    reducer: Reducer | None = None

    @cached_property
    def operands(self) -> tuple[Tensor, ...]:
        return _tensors_read(self.values)

    def value_at(self, access: Read) -> Expr:
        """What a read of this stage's output gives, with no tensor between. Not for reductions."""
        value = substituted(self.values[0], dict(zip(self.axes, access.indices, strict=True)))
        if access.guard.always:
            return value
        return select(holds(access.guard), made_safe(value), Const(access.fill, access.dtype))


@dataclass(frozen=True, eq=False)
class Scatter:
    """A copy of `base` in which, for each point of `axes` in row-major order where the guard holds,
    the element at `indices` is replaced by `value`, or combined with it if there is a reducer."""

    output: Tensor
    base: Tensor
    axes: tuple[Var, ...]
    indices: tuple[Index, ...]
    value: Expr
    reducer: Reducer | None = None
    guard: Guard = ALWAYS

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.output,)

    @cached_property
    def operands(self) -> tuple[Tensor, ...]:
        used = _tensors_read([self.value, Holds(self.guard), *map(IndexValue, self.indices)])
        return tuple(dict.fromkeys((self.base, *used)))


@dataclass(frozen=True, eq=False)
class Recurrence:
    """A loop over `step` that carries tensors, run separately for each point of `axes`.

    Each of `starts` defines one carried tensor's first value. The `steps` may read the carried tensors, and use
    `axes` and `step` as indices. After them, carried tensor `n` takes the value of `updates[n]`, which is also
    kept as `outputs[n][*axes, step]`.
    """

    outputs: tuple[Tensor, ...]
    axes: tuple[Var, ...]
    step: Var
    starts: tuple[Stage, ...]
    steps: tuple[Stage, ...]
    updates: tuple[Tensor, ...]

    @cached_property
    def operands(self) -> tuple[Tensor, ...]:
        stages = self.starts + self.steps
        inner = {tensor for stage in stages for tensor in stage.outputs}
        return tuple(dict.fromkeys(t for stage in stages for t in stage.operands if t not in inner))


Node: TypeAlias = Stage | Scatter | Recurrence
