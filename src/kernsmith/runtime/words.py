"""Generates native functions from structured Python. Every value, addresses included, is a 64-bit word."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from llvmlite import ir

WORD_BYTES = 8
_WORD = ir.IntType(8 * WORD_BYTES)

Operand: TypeAlias = "Word | int"


def _raw(operand: Operand) -> Any:
    return operand.raw if isinstance(operand, Word) else _WORD(operand)


def _arithmetic(instruction: str) -> Callable[[Word, Operand], Word]:
    return lambda self, other: Word(self.code, getattr(self.code.builder, instruction)(self.raw, _raw(other)))


@dataclass(frozen=True)
class Word:
    """A value in the function that is being generated. Arithmetic is unsigned, and a comparison gives 0 or 1."""

    code: Code
    raw: Any

    __add__, __sub__, __mul__ = map(_arithmetic, ("add", "sub", "mul"))
    __floordiv__, __mod__ = map(_arithmetic, ("udiv", "urem"))
    __and__, __or__, __lshift__, __rshift__ = map(_arithmetic, ("and_", "or_", "shl", "lshr"))

    def _compared(self, relation: str, other: Operand) -> Word:
        builder = self.code.builder
        return Word(self.code, builder.zext(builder.icmp_unsigned(relation, self.raw, _raw(other)), _WORD))

    def __lt__(self, other: Operand) -> Word:
        return self._compared("<", other)

    def equals(self, other: Operand) -> Word:
        return self._compared("==", other)

    def choose(self, then: Operand, otherwise: Operand) -> Word:
        return Word(self.code, self.code.builder.select(self.truth, _raw(then), _raw(otherwise)))

    @property
    def truth(self) -> Any:
        return self.code.builder.icmp_unsigned("!=", self.raw, _WORD(0))

    def field(self, field: Any) -> Word:
        """The address of a field of the `ctypes` structure at this address."""
        return self + int(field.offset)

    def item(self, position: Operand) -> Word:
        """The address of an item in the array of words at this address."""
        return self + position * WORD_BYTES

    @property
    def _pointer(self) -> Any:
        return self.code.builder.inttoptr(self.raw, _WORD.as_pointer())

    def load(self, ordering: str | None = None) -> Word:
        builder, at = self.code.builder, self._pointer
        return Word(self.code, builder.load_atomic(at, ordering, WORD_BYTES) if ordering else builder.load(at))

    def __getitem__(self, field: Any) -> Word:
        return self.field(field).load()

    def store(self, value: Operand, ordering: str | None = None) -> None:
        if ordering:
            self.code.builder.store_atomic(_raw(value), self._pointer, ordering, WORD_BYTES)
        else:
            self.code.builder.store(_raw(value), self._pointer)

    def subtract_and_release(self, value: Operand) -> None:
        self.code.builder.atomic_rmw("sub", self._pointer, _raw(value), "release")

    def swap_and_acquire(self, expected: Operand, new: Operand) -> Word:
        """Whether the word at this address was as expected, and is now replaced."""
        builder = self.code.builder
        outcome = builder.cmpxchg(self._pointer, _raw(expected), _raw(new), "acquire", "monotonic")
        return Word(self.code, builder.zext(builder.extract_value(outcome, 1), _WORD))

    def __call__(self, *arguments: Operand) -> Word:
        """Call the function at this address."""
        kind = ir.FunctionType(_WORD, [_WORD] * len(arguments)).as_pointer()
        builder = self.code.builder
        return Word(self.code, builder.call(builder.inttoptr(self.raw, kind), list(map(_raw, arguments))))


class Variable:
    """Words on the stack."""

    def __init__(self, code: Code, first: Operand, words: int = 1) -> None:
        self._code = code
        with code.builder.goto_entry_block():
            code.builder.position_at_start(code.builder.block)
            self._slot = code.builder.alloca(_WORD, words)
        self.set(first)

    def get(self) -> Word:
        return Word(self._code, self._code.builder.load(self._slot))

    def set(self, value: Operand) -> None:
        self._code.builder.store(_raw(value), self._slot)

    @property
    def address(self) -> Word:
        return Word(self._code, self._code.builder.ptrtoint(self._slot, _WORD))


class Code:
    """A module of functions. Each is generated once, when first asked for, by running the Python that describes it."""

    def __init__(self) -> None:
        self.module = ir.Module()
        self.builder: Any = None

    def define(self, body: Callable[..., Word | None]) -> Any:
        """The function that `body(code, *arguments)` describes, under the same name."""
        if body.__name__ not in self.module.globals:
            kind = ir.FunctionType(_WORD, [_WORD] * (len(inspect.signature(body).parameters) - 1))
            function, outer = ir.Function(self.module, kind, body.__name__), self.builder
            self.builder = ir.IRBuilder(function.append_basic_block())
            result = body(self, *(Word(self, argument) for argument in function.args))
            self.builder.ret(_raw(result or 0))
            self.builder = outer
        return self.module.globals[body.__name__]

    def address_of(self, body: Callable[..., Word | None]) -> Word:
        function = self.define(body)
        return Word(self, self.builder.ptrtoint(function, _WORD))

    def call(self, body: Callable[..., Word | None], *arguments: Operand) -> Word:
        function = self.define(body)
        return Word(self, self.builder.call(function, list(map(_raw, arguments))))

    def library(self, name: str, *arguments: Operand) -> Word:
        """Call a C function whose arguments are all integers or pointers."""
        kind = ir.FunctionType(_WORD, [_WORD] * len(arguments))
        function = self.module.globals.get(name) or ir.Function(self.module, kind, name)
        return Word(self, self.builder.call(function, list(map(_raw, arguments))))

    def instruction(self, text: str) -> None:
        self.builder.asm(ir.FunctionType(ir.VoidType(), []), text, "", [], side_effect=True)

    def variable(self, first: Operand, words: int = 1) -> Variable:
        return Variable(self, first, words)

    @contextmanager
    def when(self, condition: Word) -> Iterator[None]:
        with self.builder.if_then(condition.truth):
            yield

    @contextmanager
    def loop(self) -> Iterator[Callable[[Word], None]]:
        """Repeats its body. It gives a function that leaves the loop unless a condition holds."""
        head, after = self.builder.append_basic_block(), self.builder.append_basic_block()

        def go_on_if(condition: Word) -> None:
            rest = self.builder.append_basic_block()
            self.builder.cbranch(condition.truth, rest, after)
            self.builder.position_at_end(rest)

        self.builder.branch(head)
        self.builder.position_at_end(head)
        yield go_on_if
        self.builder.branch(head)
        self.builder.position_at_end(after)

    @contextmanager
    def counting(self, start: Operand, stop: Word) -> Iterator[Word]:
        counter = self.variable(start)
        with self.loop() as go_on_if:
            go_on_if((position := counter.get()) < stop)
            yield position
            counter.set(position + 1)
