"""Collects a kernel's lines, and names things so that no user's text reaches the source."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from kernsmith.emit.c.dialects import Dialect
from kernsmith.ir.dtype import DType

TYPES = {
    DType.BOOL: "bool",
    DType.INT8: "signed char",
    DType.INT16: "short",
    DType.INT32: "int",
    DType.UINT8: "uchar",
    DType.UINT16: "ushort",
    DType.UINT32: "uint",
    DType.UINT64: "uint64",
    DType.FLOAT16: "ushort",
    DType.BFLOAT16: "ushort",
    DType.FLOAT32: "float",
    DType.FLOAT64: "double",
}


def unsigned(dtype: DType) -> DType:
    return DType(f"uint{dtype.bits}")


class Writer:
    def __init__(self, dialect: Dialect, rough: bool) -> None:
        self.dialect, self.rough = dialect, rough
        self.lines: list[str] = []
        self._depth = 0
        self._counts: Counter[str] = Counter()

    def type(self, dtype: DType, in_memory: bool = False) -> str:
        return "uchar" if in_memory and dtype is DType.BOOL else TYPES.get(dtype, self.dialect.long)

    def fresh(self, prefix: str) -> str:
        self._counts[prefix] += 1
        return f"{prefix}{self._counts[prefix] - 1}"

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def named(self, type: str, text: str, prefix: str = "v") -> str:
        """A name for a value that is computed here, once."""
        if re.fullmatch(r"\w+", text):
            return text
        name = self.fresh(prefix)
        self.line(f"const {type} {name} = {text};")
        return name
