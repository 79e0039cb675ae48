"""Buffers, which a prim_func overwrites, as a succession of tensors, which nothing overwrites."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from kernsmith import lang
from kernsmith.frontends.script.order import Access
from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import Error
from kernsmith.ir.expr import (
    Apply,
    Const,
    Expr,
    Holds,
    IndexValue,
    Op,
    Operand,
    Rewriter,
    apply,
    filled,
    made_safe,
    select,
    substituted,
    walk,
)
from kernsmith.ir.index import Index, Var, unflattened
from kernsmith.ir.size import Extent, at_most, greatest, least, product
from kernsmith.ir.stage import Reducer, Stage
from kernsmith.lang import Tensor, Value
from kernsmith.lang.value import applied

_REDUCTIONS = {Op.ADD: lang.sum, Op.MUL: lang.prod, Op.MAX: lang.max, Op.MIN: lang.min}
_REDUCTIONS |= {Op.OR: lang.max, Op.AND: lang.min}
_COMBINATIONS = {Op.ADD: "add", Op.MUL: "mul", Op.MAX: "max", Op.MIN: "min", Op.OR: "max", Op.AND: "min"}


@dataclass(eq=False)
class Buffer:
    """One that is allocated inside loops has a copy for each iteration: `loops` index those."""

    declared: Tensor
    label: str
    loops: tuple[Var, ...] = ()
    is_parameter: bool = False
    can_be_input: bool = False  # Whether the caller gives its first contents, should they be read.
    is_input: bool = False
    is_written: bool = False
    contents: Tensor | None = None
    accesses: list[Access] = field(default_factory=list)

    def current(self) -> Tensor:
        if self.contents is None:
            if not self.can_be_input:
                raise Error(f"`{self.declared.name}` is read before anything is stored in it: initialise it first")
            self.contents, self.is_input = self.declared, True
        return self.contents

    @property
    def uniform(self) -> Const | None:
        """The value of every element, if they all have the same."""
        match self.contents and self.contents.node:
            case Stage(values=(Const() as value,), reducer=None):
                return value
        return None

    def element(self, place: Sequence[Value]) -> Expr:
        return self.uniform or self.current()[place].expr

    def untouched(self, place: Sequence[Value]) -> Expr:
        """What remains where a store does not reach."""
        return Const(0, self.declared.dtype) if self.contents is None else self.element(place)


@dataclass(frozen=True)
class Update:
    """`targets[n][indices] = values[n]` at each point of `axes`, in order, where all the conditions hold.

    Operand `n` is what target `n` holds there. `initial` is stored before the first point that reaches an element.
    """

    targets: tuple[Buffer, ...]
    axes: tuple[Var, ...]
    indices: tuple[Index, ...]
    values: tuple[Expr, ...]
    initial: tuple[Expr, ...]
    conditions: tuple[Expr, ...]

    @property
    def repeated(self) -> list[Var]:
        """The axes along which the same element is stored again."""
        return [axis for axis in self.axes if axis.extent != 1 and all(axis not in i.variables for i in self.indices)]


def has_operands(*values: Expr) -> bool:
    return any(isinstance(node, Operand) for node in walk(*values))


def perform(update: Update) -> None:
    """Give each target its next contents."""
    if any(axis.extent == 0 for axis in update.axes):
        results = [_zeros(target) if target.contents is None else target.contents for target in update.targets]
    elif is_invertible(update.indices):
        results = _gathered(update)
    else:
        results = [_scattered(update)]
    for target, tensor in zip(update.targets, results, strict=True):
        target.contents, target.is_written = tensor, True


def _zeros(target: Buffer) -> Tensor:
    return lang.compute(target.declared.shape, lambda *_: 0, target.label, target.declared.dtype)


def _by_stride(index: Index) -> list[tuple[Var, Extent]]:
    terms = [(digit, stride) for digit, stride in index.terms.items() if isinstance(digit, Var)]
    return sorted(terms, key=lambda term: greatest(term[1]), reverse=True)


def is_invertible(indices: Sequence[Index]) -> bool:
    """Whether each index is a mixed-radix number whose digits are variables that no other index uses."""
    digits = [digit for index in indices for digit in index.terms]
    if len(set(digits)) < len(digits) or not all(isinstance(digit, Var) for digit in digits):
        return False
    for index in indices:
        reach: Extent = 0
        for axis, stride in reversed(_by_stride(index)):
            if least(stride) < 0 or not at_most(reach + 1, stride):
                return False
            reach = reach + stride * (axis.extent - 1)
    return True


class _Element:
    """An update as one element of its targets sees it."""

    def __init__(self, update: Update, place: Sequence[Value]) -> None:
        self._update, self._place = update, place
        self._point: dict[Var, Index] = {}
        reached = Value.of(True)
        for index, position in zip(update.indices, place, strict=True):
            rest = position - index.offset
            for axis, stride in _by_stride(index):
                digit, rest = rest // stride, rest % stride
                assert digit.index is not None
                self._point[axis] = digit.index
                reached &= (digit >= 0) & (digit < axis.extent)
            reached &= rest == 0
        for condition in update.conditions:
            if condition.variables.isdisjoint(update.repeated):
                reached &= Value(self.moved(condition))
        self._reached = reached.expr

    def moved(self, value: Expr, repeats: Sequence[Index] = ()) -> Expr:
        return made_safe(substituted(value, self._point | dict(zip(self._update.repeated, repeats, strict=False))))

    def start(self, position: int) -> Expr:
        initial = self.moved(self._update.initial[position])
        return filled(initial, lambda n: self._update.targets[n].element(self._place))

    def stored(self, position: int, value: Expr) -> Value:
        return Value(select(self._reached, value, self._update.targets[position].untouched(self._place)))


def with_init_found(update: Update) -> Update:
    """The update with `if k == 0: C[i] = x`, ahead of all other uses of the element, as its initial value."""
    held, first = Operand(0, update.values[0].dtype), {-axis.index for axis in update.repeated}
    origin = dict.fromkeys(update.repeated, Index.of(0))
    tests = [substituted(test, origin) for test in update.conditions if not test.variables.isdisjoint(origin)]
    if len(update.targets) > 1 or not is_invertible(update.indices) or set(tests) - {Const(True, DType.BOOL)}:
        return update
    users = [node for node in walk(*update.values) if held in node.children]
    match users:
        case [Apply(Op.SELECT, (Holds(guard), start, otherwise)) as test] if set(guard.conditions) == first:
            if otherwise == held and not has_operands(start):
                value = Rewriter(lambda node: held if node == test else node)(update.values[0])
                return replace(update, values=(value,), initial=(substituted(start, origin),))
    return update


def _gathered(update: Update) -> list[Tensor]:
    """Each element computes its own value: at once, by a reduction, or else by following the stores in order."""
    values = list(update.values)
    for condition in update.conditions:
        if not condition.variables.isdisjoint(update.repeated):
            values = [select(condition, value, Operand(n, value.dtype)) for n, value in enumerate(values)]
    folds = [_as_fold(value, Operand(n, value.dtype)) for n, value in enumerate(values)]
    histories = _histories(update, values) if update.repeated and None in folds else None

    def define(position: int, *place: Value) -> Value:
        element = _Element(update, place)
        if histories is not None:
            last = product(axis.extent for axis in update.repeated) - 1
            return element.stored(position, histories[position].get((*place, last)).expr)
        if not update.repeated or (fold := folds[position]) is None:
            return element.stored(position, filled(element.moved(values[position]), element.start))
        op, term = fold
        over = [lang.reduce_axis(axis.extent, axis.name) for axis in update.repeated]
        total = _REDUCTIONS[op](Value(element.moved(term, [k.axis.index for k in over])), over)
        if (start := element.start(position)) != Reducer.of(op, term.dtype).identities[0]:
            total = applied(op, Value(start), total)
        return element.stored(position, total.as_expr(term.dtype))

    return [
        lang.compute(target.declared.shape, functools.partial(define, position), target.label)
        for position, target in enumerate(update.targets)
    ]


def _histories(update: Update, values: Sequence[Expr]) -> tuple[Tensor, ...]:
    shape, extents = update.targets[0].declared.shape, [axis.extent for axis in update.repeated]
    if any(target.declared.shape != shape for target in update.targets):
        raise Error("buffers that are reduced together must have one shape")

    def start(*place: Value) -> list[Value]:
        element, used = _Element(update, place), set(walk(*update.values))
        # A value that is only ever overwritten needs no first contents.
        return [
            Value(element.start(n) if Operand(n, target.declared.dtype) in used else target.untouched(place))
            for n, target in enumerate(update.targets)
        ]

    def step(state: Sequence[Value], time: Value, *place: Value) -> list[Value]:
        assert time.index is not None
        element, repeats = _Element(update, place), unflattened(time.index, extents)
        return [Value(filled(element.moved(value, repeats), lambda n: state[n].expr)) for value in values]

    return tuple(lang.scan(shape, product(extents), start, step, f"{update.targets[0].label}.steps"))


def _as_fold(value: Expr, held: Operand) -> tuple[Op, Expr] | None:
    """`op` and `term` such that the value is `op(held, term)`."""
    match value:
        case Apply(Op.SELECT, (condition, then, otherwise)) if held in (then, otherwise):
            if otherwise != held:
                condition, then = apply(Op.NOT, condition), otherwise
            if not has_operands(condition) and (fold := _as_fold(then, held)):
                return fold[0], select(condition, fold[1], Reducer.of(fold[0], held.dtype).identities[0])
        case Apply(Op.SUB, (left, right)):
            return _as_fold(apply(Op.ADD, left, _negated(right)), held)
        case Apply(op, (left, right)) if op in _REDUCTIONS and (op in (Op.AND, Op.OR)) == (held.dtype is DType.BOOL):
            inner, term = (right, left) if has_operands(right) else (left, right)
            if not has_operands(term):
                if inner == held:
                    return op, term
                if (fold := _as_fold(inner, held)) and fold[0] is op:
                    return op, apply(op, fold[1], term)
    return None


def _negated(value: Expr) -> Expr:
    """The sign goes on a factor, so that a negated product is still a product."""
    match value:
        case Apply(Op.MUL, (left, right)):
            return apply(Op.MUL, _negated(left), right)
    return apply(Op.NEG, value)


def _scattered(update: Update) -> Tensor:
    target, value, initial = update.targets[0], update.values[0], update.initial[0]
    held, conditions = Operand(0, value.dtype), list(update.conditions)
    while isinstance(value, Apply) and value.op is Op.SELECT and value.args[2] == held:
        conditions.append(value.args[0])
        value = value.args[1]
    fold = _as_fold(value, held)
    if len(update.targets) > 1 or has_operands(*conditions, value if fold is None else fold[1]):
        raise Error(
            f"several iterations may store to one element of `{target.declared.name}`, "
            "so the store must replace the element or combine with it by +, *, T.max or T.min"
        )

    def scatter(base: Tensor, stored: Expr, combine: str | None, tests: Sequence[Expr]) -> Tensor:
        def body(*point: Value) -> tuple[list[Value], Value, Value]:
            places = {axis: p.index for axis, p in zip(update.axes, point, strict=True) if p.index is not None}
            test = functools.reduce(operator.and_, map(Value, tests), Value.of(True)).expr
            result, holds, *indices = (
                Value(substituted(part, places)) for part in (stored, test, *map(IndexValue, update.indices))
            )
            return indices, result, holds

        return lang.scatter(base, [axis.extent for axis in update.axes], body, combine, target.label)

    if fold is not None and initial == held:
        target.current()
    base = _zeros(target) if target.contents is None else target.contents
    if fold is None:
        return scatter(base, value, None, conditions)
    if initial != held:
        if has_operands(initial):
            raise Error(f"T.init may not read `{target.declared.name}` when the store's indices are not plain")
        base = scatter(base, initial, None, update.conditions)
    return scatter(base, fold[1], _COMBINATIONS[fold[0]], conditions)
