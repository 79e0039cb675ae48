"""Straight-line statements of a prim_func, run on symbols to find what they store."""

from __future__ import annotations

import ast
from collections import ChainMap
from collections.abc import Iterator, Sequence
from typing import Any

from kernsmith import lang
from kernsmith.frontends.script.buffers import Buffer
from kernsmith.frontends.script.scalars import Scalars
from kernsmith.frontends.script.source import at, unsupported
from kernsmith.frontends.script.syntax import called, is_declaration, items
from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import Error
from kernsmith.ir.expr import Operand
from kernsmith.ir.index import Index
from kernsmith.lang import Value
from kernsmith.lang.bounds import Claim, assuming

ALLOCATIONS = ("alloc_buffer", "sblock_alloc_buffer", "alloc_local", "alloc_shared")
_HINTS = (
    "attr",
    "reads",
    "writes",
    "block_attr",
    "sblock_attr",
    "func_attr",
    "func_name",
    "assume",
    "tvm_storage_sync",
)


def is_hint(statement: ast.stmt) -> bool:
    """Whether the statement has no bearing on the result."""
    match statement:
        case ast.Expr(ast.Call(args=[ast.Constant()]) as call) if called(call) == "evaluate":
            return True
        case ast.Expr(call) if called(call) in _HINTS:
            return True
    return is_declaration(statement)


def stores_in(statement: ast.stmt) -> list[ast.Subscript] | None:
    """The elements that the statement assigns to; None if it holds loops, blocks or allocations."""
    match statement:
        case ast.Assign([ast.Subscript() as element]) | ast.AugAssign(ast.Subscript() as element):
            return [element]
        case ast.Assign([_], value) | ast.AnnAssign(value=value) if called(value) not in ALLOCATIONS:
            return []
        case ast.If(_, then, otherwise):
            inner = [stores_in(part) for part in then + otherwise]
            return None if None in inner else [element for found in inner for element in found or ()]
    return [] if is_hint(statement) else None


def runs(body: Sequence[ast.stmt]) -> Iterator[list[ast.stmt] | ast.stmt]:
    """The body as runs of straight-line statements that store at the same indices, and the other statements."""
    run: list[ast.stmt] = []
    waiting: list[ast.stmt] = []
    place: set[str] = set()
    for statement in body:
        stores = stores_in(statement)
        places = {ast.dump(element.slice) for element in stores or ()}
        if stores is None or len(places) > 1:
            yield from filter(None, (run, waiting))
            yield statement
            run, waiting, place = [], [], set()
        elif not places:
            waiting.append(statement)
        else:
            if run and places != place:
                yield run
                run = []
            run, waiting, place = [*run, *waiting, statement], [], places
    yield from filter(None, (run, waiting))


class Run(Scalars):
    """One iteration of some statements. The element that they store to starts as an operand, one for each target."""

    def __init__(self, names: ChainMap[str, Any], statements: Sequence[ast.stmt] = ()) -> None:
        super().__init__(names)
        self.loads: list[tuple[Buffer, tuple[Index, ...]]] = []
        self.claims: list[Claim] = []
        self.indices: tuple[Index, ...] | None = None
        self.values: dict[Buffer, Value] = {}
        stores = [element for statement in statements for element in stores_in(statement) or ()]
        self.targets = tuple(dict.fromkeys(self._buffer(element.value) for element in stores))
        self.values = self.operands()

    def operands(self) -> dict[Buffer, Value]:
        return {target: Value(Operand(n, target.declared.dtype)) for n, target in enumerate(self.targets)}

    def _buffer(self, node: ast.expr) -> Buffer:
        with at(node):
            if not isinstance(buffer := self.evaluate(node), Buffer):
                raise Error(f"`{ast.unparse(node)}` is not a buffer")
            return buffer

    def _place(self, buffer: Buffer, key: ast.expr) -> list[Value]:
        if any(isinstance(part, ast.Slice) for part in items(key)):
            raise unsupported(key, "index one element at a time")
        return [Value.of(loop.index) for loop in buffer.loops] + [self.number(part) for part in items(key)]

    def _locate_target(self, buffer: Buffer, key: ast.expr) -> list[Claim]:
        indices, claims = buffer.declared.locate(self._place(buffer, key))
        if self.indices not in (None, tuple(indices)):
            raise Error(
                f"`{buffer.declared.name}` is read at one element and stored at another, so an iteration may depend "
                "on an earlier one: store to a second buffer, or write a recurrence with ks.scan"
            )
        self.indices = tuple(indices)
        return claims

    def subscript(self, base: Any, key: ast.expr) -> Any:
        if not isinstance(base, Buffer):
            return super().subscript(base, key)
        if base in self.values:
            self._locate_target(base, key)
            return self.values[base]
        place = self._place(base, key)
        self.loads.append((base, tuple(base.declared.locate(place)[0])))
        return base.current()[place]

    def execute(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            with at(statement):
                self._execute(statement)

    def _execute(self, statement: ast.stmt) -> None:
        match statement:
            case _ if is_hint(statement):
                pass
            case ast.Assign([ast.Subscript() as element], value):
                self._store(element, self.number(value))
            case ast.AugAssign(ast.Subscript() as element, op, value):
                self._store(element, self.number(ast.copy_location(ast.BinOp(element, op, value), statement)))
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                self.bind(target, self.evaluate(value))
            case ast.If(test, then, otherwise):
                self._branch(self.number(test).astype(DType.BOOL), then, otherwise)
            case _:
                raise unsupported(statement)

    def _store(self, element: ast.Subscript, value: Value) -> None:
        buffer = self._buffer(element.value)
        self.claims += [*value.claims, *self._locate_target(buffer, element.slice)]
        self.values[buffer] = Value(value.as_expr(buffer.declared.dtype))

    def _branch(self, test: Value, then: Sequence[ast.stmt], otherwise: Sequence[ast.stmt]) -> None:
        names, before, claims = self.names, self.values, [*self.claims, *test.claims]
        outcomes = []
        for truth, statements in ((True, then), (False, otherwise)):
            self.names, self.values, self.claims = names.new_child(), dict(before), []
            self.execute(statements)
            claims += assuming(self.claims, test.expr, truth)
            outcomes.append(self.values)
        self.names, self.claims = names, claims
        self.values = {t: lang.where(Value(test.expr), outcomes[0][t], outcomes[1][t]) for t in self.targets}
