"""Decorators that turn a function or a class into a module, by reading its source."""

from __future__ import annotations

import ast
import inspect
import numbers
import sys
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any

from kernsmith.frontends.script.modules import Script
from kernsmith.frontends.script.source import parse
from kernsmith.ir.errors import Error
from kernsmith.ir.size import Size
from kernsmith.lang import Module


class Dialect:
    """A namespace in which any other name can be called or indexed to no effect, as annotations need."""

    def __init__(self, **decorators: Callable[..., Any]) -> None:
        self.__dict__.update(decorators)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return Dialect()

    def __call__(self, *args: Any, **keywords: Any) -> Dialect:
        return self

    def __getitem__(self, key: Any) -> Dialect:
        return self


def function(definition: FunctionType | None = None, **options: Any) -> Any:
    """The function as a module. A method stays as it is, for `ir_module` to read with its neighbours."""
    if definition is None:
        return function
    if "." in definition.__qualname__.rpartition("<locals>.")[2]:
        return definition
    return _module([definition], sys._getframe(1).f_locals)


def ir_module(definition: type | None = None, **options: Any) -> Any:
    """The class as a module, which computes its `main`."""
    if definition is None:
        return ir_module
    methods = [member for member in vars(definition).values() if isinstance(member, FunctionType)]
    return _module(methods, sys._getframe(1).f_locals)


def _module(functions: Sequence[FunctionType], enclosing: Mapping[str, Any]) -> Module:
    statements: list[ast.stmt] = []
    visible: dict[str, Any] = {}
    for definition in functions:
        try:
            lines, first = inspect.getsourcelines(definition)
        except OSError:
            raise Error(f"Python kept no source for `{definition.__name__}`: pass its text to ks.from_script") from None
        statements += parse("".join(lines), first)
        visible |= {**definition.__globals__, **enclosing}
    return Script(statements, {name: value for name, value in visible.items() if _is_data(value)}).module()


def _is_data(value: Any) -> bool:
    return all(
        isinstance(item, numbers.Real | str | Size) for item in (value if isinstance(value, tuple | list) else [value])
    )
