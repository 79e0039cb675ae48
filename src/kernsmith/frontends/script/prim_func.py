"""A T.prim_func as tensors: its loops and blocks are read for their meaning, and their schedule is dropped."""

from __future__ import annotations

import ast
import itertools
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kernsmith import lang
from kernsmith.frontends.script.buffers import (
    Buffer,
    Update,
    has_operands,
    is_invertible,
    perform,
    with_init_found,
)
from kernsmith.frontends.script.order import Access, check_order, uneven_loops
from kernsmith.frontends.script.source import at, unsupported
from kernsmith.frontends.script.statements import ALLOCATIONS, Run, is_hint, runs
from kernsmith.frontends.script.syntax import argument, called, items, names_in, required
from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import Error
from kernsmith.ir.expr import Expr, Operand, filled, holds, select, substituted
from kernsmith.ir.guard import Guard
from kernsmith.ir.index import Index, Var
from kernsmith.ir.size import product
from kernsmith.lang import Value
from kernsmith.lang.bounds import assuming, check

DEEPEST_LOOPS = 48
MOST_ACCESSES = 1000  # Of one buffer. Each is compared with all those before it.
_LOOPS = ("range", "serial", "parallel", "vectorized", "unroll", "thread_binding")
_IS_REDUCED = {"spatial": False, "S": False, "opaque": False, "scan": False, "reduce": True, "R": True}


@dataclass(frozen=True)
class _BlockAxis:
    name: str
    is_reduced: bool
    value: Index
    start: Index
    stop: Index


@dataclass(frozen=True)
class _Nest:
    """What surrounds a statement. The last three fields belong to a block with no loops inside it."""

    names: ChainMap[str, Any]
    loops: tuple[Var, ...] = ()
    conditions: tuple[Expr, ...] = ()
    bindings: Mapping[Var, Index] = field(default_factory=dict)
    reduced: tuple[Index, ...] = ()
    init: Sequence[ast.stmt] = ()

    def inner(self) -> _Nest:
        return replace(self, names=self.names.new_child())

    def where(self, condition: Value) -> _Nest:
        test = condition.astype(DType.BOOL).expr
        return self if test == Value.of(True).expr else replace(self, conditions=(*self.conditions, test))


class Body:
    """Performs statements on the buffers among `names`. New tensors are named after the function."""

    def __init__(self, function: str) -> None:
        self._function = function
        self._statements = itertools.count()

    def perform(self, body: Sequence[ast.stmt], names: ChainMap[str, Any]) -> None:
        self._body(body, _Nest(names))

    def _body(self, body: Sequence[ast.stmt], nest: _Nest) -> None:
        for part in runs([statement for statement in body if not is_hint(statement)]):
            with at(part[-1] if isinstance(part, list) else part):
                if isinstance(part, list):
                    self._run(part, nest)
                else:
                    self._compound(part, nest)

    def _compound(self, statement: ast.stmt, nest: _Nest) -> None:
        match statement:
            case ast.For(target, ast.Call() as loop, body, []):
                self._body(body, self._loops(names_in(target), loop, nest.inner()))
            case ast.With([ast.withitem(block)], body) if called(block) in ("block", "sblock"):
                self._block(body, nest.inner())
            case ast.With([ast.withitem(attribute)], body) if called(attribute) == "attr":
                self._body(body, nest.inner())
            case ast.If(test, then, otherwise):
                condition = self._number(test, nest).astype(DType.BOOL)
                self._body(then, nest.inner().where(condition))
                self._body(otherwise, nest.inner().where(~condition))
            case ast.Assign([ast.Name(name)], ast.Call() as call) if called(call) in ALLOCATIONS:
                scalars = Run(nest.names)
                shape = (*(loop.extent for loop in nest.loops), *scalars.shape(required(call, 0, "shape")))
                declared = lang.placeholder(shape, scalars.dtype(argument(call, 1, "dtype")), name)
                nest.names[name] = Buffer(declared, f"{self._function}.{name}", nest.loops)
            case _:
                raise unsupported(statement)

    def _number(self, node: ast.expr, nest: _Nest) -> Value:
        run = Run(nest.names)
        value = run.number(node)
        run.claims += value.claims
        self._record(run, nest)
        self._check_bounds(run, nest.conditions, {})
        return value

    def _index(self, node: ast.expr, nest: _Nest) -> Index:
        if (index := self._number(node, nest).index) is None:
            raise unsupported(node, "loop bounds and block axes must be linear in outer loops, and not read buffers")
        return index

    def _range(self, bounds: Sequence[ast.expr], nest: _Nest) -> tuple[Index, Index]:
        if len(bounds) not in (1, 2):
            raise Error("a range is a stop, or a start and a stop")
        return (self._index(bounds[0], nest) if len(bounds) == 2 else Index.of(0)), self._index(bounds[-1], nest)

    def _loops(self, names: Sequence[str], call: ast.Call, nest: _Nest) -> _Nest:
        step = 1
        if called(call) == "grid":
            starred = [arg.value for arg in call.args if isinstance(arg, ast.Starred)]
            if len(starred) == len(call.args) == 1:
                ranges = [(Index.of(0), Index.of(extent)) for extent in Run(nest.names).shape(starred[0])]
            else:
                ranges = [self._range(items(arg), nest) for arg in call.args]
        elif called(call) in _LOOPS:
            bounds = [arg for arg in call.args if not isinstance(getattr(arg, "value", None), str)]
            bounds += [k.value for name in ("start", "stop") for k in call.keywords if k.arg == name]
            if (stride := argument(call, 2 if len(bounds) > 2 else len(call.args), "step")) is not None:
                step = self._index(stride, nest).constant or 0
            ranges = [self._range(bounds[:2], nest)]
        else:
            raise unsupported(call, f"a loop runs over T.grid or one of {', '.join(_LOOPS)}")
        if len(names) != len(ranges) or step < 1:
            raise Error("a loop needs one variable for each range, and a constant step above zero")
        if len(nest.loops) + len(names) > DEEPEST_LOOPS:
            raise Error(f"loops nest deeper than the limit of {DEEPEST_LOOPS}")
        for name, (start, stop) in zip(names, ranges, strict=True):
            count = ((stop - start + step - 1) // step).bounds[1]
            loop = Var(name, max(count, 0) if isinstance(count, int) else count)
            position = nest.names[name] = Value.of(start + loop.index * step)
            nest = replace(nest, loops=(*nest.loops, loop))
            if (stop - start).terms:
                nest = nest.where(position < Value.of(stop))
        return nest

    def _block(self, statements: Sequence[ast.stmt], nest: _Nest) -> None:
        body: list[ast.stmt] = []
        axes: list[_BlockAxis] = []
        for statement in statements:
            with at(statement):
                match statement:
                    case ast.Assign([target], ast.Call() as call) if called(call).startswith("axis."):
                        axes += self._axes(names_in(target), call, nest)
                    case ast.Expr(ast.Call(args=[test]) as call) if called(call) == "where":
                        nest = nest.where(self._number(test, nest))
                    case ast.With([ast.withitem(init)], stores) if called(init) == "init":
                        nest = replace(nest, init=stores)
                    case _ if not is_hint(statement):
                        body.append(statement)
        parts = list(runs([*nest.init, *body]))
        is_leaf = len(parts) == 1 and isinstance(parts[0], list) and bool(body)
        if nest.init and not is_leaf:
            raise Error("a block with T.init must have no loops inside it, and store at one set of indices")
        nest.names.update({axis.name: Value.of(axis.value) for axis in axes})
        self._body(body, _inside_leaf(nest, axes) if is_leaf else nest)

    def _axes(self, names: Sequence[str], call: ast.Call, nest: _Nest) -> list[_BlockAxis]:
        form = called(call).removeprefix("axis.")
        if form == "remap":
            kinds = Run(nest.names).evaluate(required(call, 0, "kinds"))
            values = [self._index(item, nest) for item in items(required(call, 1, "bindings"))]
            if not isinstance(kinds, str) or set(kinds) - {"S", "R"} or not len(kinds) == len(values) == len(names):
                raise Error("T.axis.remap needs one S or R, and one loop variable, for each axis")
            return [
                _BlockAxis(name, kind == "R", value, Index.of(value.bounds[0]), Index.of(value.bounds[1] + 1))
                for name, kind, value in zip(names, kinds, values, strict=True)
            ]
        if form not in _IS_REDUCED or len(names) != 1:
            raise unsupported(call)
        domain = self._range(items(required(call, 0, "dom")), nest)
        return [_BlockAxis(names[0], _IS_REDUCED[form], self._index(required(call, 1, "binding"), nest), *domain)]

    def _run(self, statements: Sequence[ast.stmt], nest: _Nest) -> None:
        run = Run(nest.names, [*nest.init, *statements])
        run.execute(nest.init)
        initial, run.values = tuple(value.expr for value in run.values.values()), run.operands()
        run.execute(statements)
        for name, value in list(nest.names.maps[0].items()):
            if isinstance(value, Value) and has_operands(value.expr):
                del nest.names[name]  # It names what an element held during these statements only.
        if run.indices is None:
            self._record(run, nest)
            return
        values = tuple(value.expr for value in run.values.values())
        update = Update(run.targets, tuple(nest.bindings), run.indices, values, initial, ())
        fresh = all(target.contents is None for target in run.targets)
        fresh &= not has_operands(*(initial if nest.init else values))
        repeating = {var for axis in update.repeated for var in nest.bindings[axis].variables}
        bindings: Mapping[Var, Index] = {}
        # An element that a condition skips keeps the value of the init, so it may not be computed after all.
        if _follows_its_init(update, nest, repeating) and _stands_for_its_loops(
            update, nest, repeating, fresh=not nest.conditions
        ):
            fresh = True
            run.targets[0].accesses.clear()
        elif not _stands_for_its_loops(update, nest, repeating, fresh):
            bindings = nest.bindings
            update = with_init_found(_over_loops(update, nest))
            fresh &= not nest.init or not has_operands(*update.initial)
            repeating = set(update.repeated) if is_invertible(update.indices) else set(nest.loops)
        self._check_bounds(run, update.conditions, bindings, any(axis.extent == 0 for axis in update.axes))
        self._record(run, nest, frozenset(nest.loops).difference(repeating) if fresh else frozenset())
        perform(update)

    def _check_bounds(
        self, run: Run, conditions: Sequence[Expr], bindings: Mapping[Var, Index], empty: bool = False
    ) -> None:
        claims = [claim.substituted(bindings) for claim in run.claims if not empty]
        for condition in conditions:
            claims = assuming(claims, condition, True)
        check(claims, self._function)

    def _record(self, run: Run, nest: _Nest, final: frozenset[Var] = frozenset()) -> None:
        statement = next(self._statements)
        stores = [(target, run.indices or ()) for target in run.targets]
        for position, (buffer, indices) in enumerate(stores + run.loads):
            in_loops = tuple(index.substituted(nest.bindings) for index in indices)
            access = Access(statement, nest.loops, in_loops, position < len(stores), final)
            for earlier in buffer.accesses:
                check_order(buffer.declared.name, earlier, access)
            buffer.accesses.append(access)
            if len(buffer.accesses) > MOST_ACCESSES:
                raise Error(f"`{buffer.declared.name}` is used in over {MOST_ACCESSES:,} places, the limit: use a loop")


def _inside_leaf(nest: _Nest, axes: Sequence[_BlockAxis]) -> _Nest:
    """The nest with a variable for each block axis: its loop's own, where the two run alike."""
    bindings: dict[Var, Index] = {}
    reduced = []
    for axis in axes:
        extent, offset = (axis.stop - axis.start).bounds[1], axis.value - axis.start
        if extent != 1:
            loop = offset.var
            var = loop if loop and loop.extent == extent and loop not in bindings else Var(axis.name, extent)
            bindings[var], offset = offset, var.index
            nest.names[axis.name] = Value.of(axis.start + offset)
        if axis.is_reduced:
            reduced.append(offset)
    return replace(nest, bindings=bindings, reduced=tuple(reduced))


def _over_loops(update: Update, nest: _Nest) -> Update:
    """The update over the loops themselves, in which T.init is a store made where every reduce axis is at its start."""
    first = holds(Guard.of(side for index in nest.reduced for side in (index, -index)))
    held = tuple(Operand(n, value.dtype) for n, value in enumerate(update.values))
    starts = [select(first, start, old) if nest.init else old for start, old in zip(update.initial, held, strict=True)]
    values = tuple(substituted(filled(value, starts.__getitem__), nest.bindings) for value in update.values)
    indices = tuple(index.substituted(nest.bindings) for index in update.indices)
    return Update(update.targets, nest.loops, indices, values, held, nest.conditions)


def _follows_its_init(update: Update, nest: _Nest, repeating: set[Var]) -> bool:
    """Whether this is a reduction whose T.init was moved to a block before it, which fills the same tile."""
    target = update.targets[0]
    if not nest.reduced or len(update.targets) > 1 or len(target.accesses) != 1 or target.uniform is None:
        return False
    (init,) = target.accesses
    shared = set(init.loops).intersection(nest.loops)
    indices = [index.substituted(nest.bindings) for index in update.indices]
    box = _tile(init.indices, shared, set(init.loops))
    if not init.is_store or box is None or shared & repeating:
        return False
    return box == _tile(indices, shared, set(nest.loops) - repeating)


def _tile(indices: Sequence[Index], outer: set[Var], loops: set[Var]) -> list[tuple[Index, Any]] | None:
    """The corner and the bounds of a box, if the loops inside `outer` reach each of its elements once."""
    parts = [index.separated(outer) for index in indices]
    inner = [own for own, _ in parts]
    volume = product(own.bounds[1] - own.bounds[0] + 1 for own in inner)
    if not is_invertible(inner) or volume != product(loop.extent for loop in loops - outer):
        return None
    return [(corner, own.bounds) for own, corner in parts]


def _stands_for_its_loops(update: Update, nest: _Nest, repeating: set[Var], fresh: bool) -> bool:
    """Whether running once over the block's axes does what its loops do.

    The `repeating` loops store to one element again and again. A `fresh` update gives elements their first values.
    """
    used = [value.variables for value in update.values + update.initial] + [index.variables for index in update.indices]
    if not nest.bindings or not nest.bindings.keys() >= frozenset().union(*used):
        return False
    if set(update.repeated) != {var for index in nest.reduced for var in index.variables}:
        return False
    if (uneven := uneven_loops(nest.loops, nest.bindings, nest.conditions)) is None:
        return False
    if not uneven:
        return True
    # A producer placed inside its consumer's loops computes some elements twice, and skips those that nobody reads.
    first = next(loop for loop in nest.loops if loop in uneven | repeating)
    private = not any(target.is_parameter for target in update.targets)
    return fresh and private and first in uneven and uneven.isdisjoint(repeating) and is_invertible(update.indices)
