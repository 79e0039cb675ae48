"""Collects a function's instructions, writing equal ones once and each outside the loops that it can leave."""

from __future__ import annotations

import functools
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kernsmith.ir.dtype import DType
from kernsmith.ir.expr import Number

FLOATS = {DType.FLOAT16: "half", DType.BFLOAT16: "i16", DType.FLOAT32: "float", DType.FLOAT64: "double"}


class Value(NamedTuple):
    """An operand. `level` is the innermost scope that it depends on, and `lanes` is zero for a scalar."""

    text: str
    element: str
    lanes: int = 0
    level: int = 0

    @property
    def type(self) -> str:
        return vector_of(self.element, self.lanes)

    def __str__(self) -> str:
        text, element, lanes, _ = self
        return f"<{lanes} x {element}> {text}" if lanes else f"{element} {text}"


def vector_of(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


@functools.cache
def element_of(dtype: DType, in_memory: bool = False) -> str:
    return "i1" if dtype is DType.BOOL and not in_memory else FLOATS.get(dtype) or f"i{dtype.bits}"


def constant(value: Number, dtype: DType, in_memory: bool = False) -> Value:
    element = element_of(dtype, in_memory)
    if not dtype.is_float:
        return Value(str(int(value)), element)
    with np.errstate(over="ignore"):
        rounded = np.array(float(value)).astype(dtype.numpy)
    if dtype is DType.BFLOAT16:
        return Value(str(rounded.view(np.uint16)), element)
    return Value("0x" + struct.pack(">d", float(rounded)).hex(), element)


def numbers(values: list[int], element: str = "i32") -> Value:
    return Value(f"<{', '.join(f'{element} {value}' for value in values)}>", element, len(values))


@dataclass
class Scope:
    """The text of a loop body or branch. An inner scope's text joins it on closing, so additions land before that."""

    block: str
    lines: list[str] = field(default_factory=list)
    numbered: dict[str, Value] = field(default_factory=dict)


class Writer:
    def __init__(self, declarations: dict[str, str]) -> None:
        self.scopes = [Scope("entry", ["entry:"])]
        self.declarations = declarations
        self.least_level = 0  # Of new instructions: none leaves a branch that is there to skip it.
        self._count = 0

    @property
    def level(self) -> int:
        return len(self.scopes) - 1

    def fresh(self, prefix: str = "%v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def line(self, text: str) -> None:
        self.scopes[-1].lines.append(text)

    def effect(self, text: str, element: str, lanes: int = 0) -> Value:
        """An instruction that must run just here: it touches memory, or could trap."""
        value = Value(self.fresh(), element, lanes, self.level)
        self.line(f"  {value.text} = {text}")
        return value

    def pure(self, text: str, element: str, lanes: int, *operands: Value) -> Value:
        level = max(self.least_level, *[operand.level for operand in operands])
        scope = self.scopes[level]
        if (value := scope.numbered.get(text)) is None:
            value = scope.numbered[text] = Value(self.fresh(), element, lanes, level)
            scope.lines.append(f"  {value.text} = {text}")
        return value

    def widened(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        if value.text[0] not in "%@":
            return Value(f"splat ({value})", value.element, lanes)
        first = self.inserted(Value("poison", value.element, lanes), value, 0)
        return self.shuffled(first, Value("poison", value.element, lanes), [0] * lanes)

    def alike(self, *values: Value) -> list[Value]:
        lanes = max([value.lanes for value in values])
        return [value if value.lanes == lanes else self.widened(value, lanes) for value in values]

    def binary(self, instruction: str, a: Value, b: Value) -> Value:
        a, b = self.alike(a, b)
        return self.pure(f"{instruction} {a}, {b.text}", "i1" if "cmp" in instruction else a.element, a.lanes, a, b)

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        a, b = self.alike(condition, a, b)[1:] if condition.lanes else self.alike(a, b)
        return self.pure(f"select {condition}, {a}, {b}", a.element, a.lanes, condition, a, b)

    def converted(self, instruction: str, value: Value, element: str) -> Value:
        if value.element == element:
            return value
        return self.pure(f"{instruction} {value} to {vector_of(element, value.lanes)}", element, value.lanes, value)

    def inserted(self, vector: Value, value: Value, lane: int) -> Value:
        return self.pure(f"insertelement {vector}, {value}, i32 {lane}", vector.element, vector.lanes, vector, value)

    def extracted(self, vector: Value, lane: int) -> Value:
        return self.pure(f"extractelement {vector}, i32 {lane}", vector.element, 0, vector) if vector.lanes else vector

    def gathered(self, values: list[Value]) -> Value:
        vector = Value("poison", values[0].element, len(values))
        for lane, value in enumerate(values):
            vector = self.inserted(vector, value, lane)
        return vector

    def shuffled(self, a: Value, b: Value, lanes: list[int]) -> Value:
        return self.pure(f"shufflevector {a}, {b}, {numbers(lanes)}", a.element, len(lanes), a, b)

    def call_text(self, name: str, result: str, *arguments: Value | str) -> str:
        """The text of a call, with the function declared. An argument given as text is its type, then the rest."""
        types = [a.type if isinstance(a, Value) else a.rpartition(" align")[0] or a.split()[0] for a in arguments]
        self.declarations[name] = f"declare {result} @{name}({', '.join(types)})"
        return f"call {result} @{name}({', '.join(map(str, arguments))})"

    def intrinsic(self, name: str, *arguments: Value) -> Value:
        first, *_ = alike = self.alike(*arguments)
        return self.pure(self.call_text(f"llvm.{name}.{suffix(first)}", first.type, *alike), *first[1:3], *alike)


def suffix(value: Value) -> str:
    """A type as the names of intrinsics spell it."""
    element = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}.get(value.element, value.element)
    return f"v{value.lanes}{element}" if value.lanes else element
