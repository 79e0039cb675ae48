"""Collects a kernel's lines, and names things so that no user's text reaches the source."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from kernsmith.emit.c.dialects import Dialect
from kernsmith.ir.dtype import DType


def unsigned(dtype: DType) -> DType:
    return DType(f"uint{dtype.bits}")


class Writer:
    def __init__(self, dialect: Dialect, rough: bool) -> None:
        self.dialect, self.rough = dialect, rough and "rough_exp" in dialect.functions
        self.lines: list[str] = []
        self._depth = 0
        self._counts: Counter[str] = Counter()

    def type(self, dtype: DType, in_memory: bool = False) -> str:
        return "uchar" if in_memory and dtype is DType.BOOL else self.dialect.types[dtype]

    def fresh(self, prefix: str) -> str:
        self._counts[prefix] += 1
        return f"{prefix}{self._counts[prefix] - 1}"

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def named(self, type: str, text: str) -> str:
        """A name for a value that is computed here, once."""
        return text if re.fullmatch(r"\w+", text) else self.declared(type, text)

    def declared(self, type: str, text: str, prefix: str = "v", constant: bool = True) -> str:
        name = self.fresh(prefix)
        self.line(
            (self.dialect.constant if constant else self.dialect.variable).format(type=type, name=name, value=text)
        )
        return name

    def cast(self, type: str, text: str) -> str:
        return self.dialect.cast.format(type=type, value=text)

    def converted(self, text: str, source: DType, target: DType) -> str:
        special = self.dialect.conversions.get((source, target))
        return special.format(text) if special else self.cast(self.type(target), text)

    def choice(self, test: str, then: str, otherwise: str) -> str:
        """Both sides may be evaluated."""
        return self.dialect.choice.format(test=test, then=then, otherwise=otherwise)

    def only_if(self, test: str, statement: str) -> str:
        return self.dialect.only_if.format(test=test, statement=statement)
