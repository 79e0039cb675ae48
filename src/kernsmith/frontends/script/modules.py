"""A whole script: its constants, its functions, and which of them it computes."""

from __future__ import annotations

import ast
import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

from kernsmith.frontends.arguments import check_mappings
from kernsmith.frontends.script.constants import printed_constants
from kernsmith.frontends.script.relax import RelaxFunction
from kernsmith.frontends.script.signatures import PrimFunc
from kernsmith.frontends.script.source import ScriptError, at, parse, unsupported
from kernsmith.frontends.script.statements import Run
from kernsmith.frontends.script.syntax import called, is_declaration
from kernsmith.ir.errors import Error
from kernsmith.ir.size import Extent
from kernsmith.lang import Module
from kernsmith.lang.tensor import extent_of


def from_script(text: str, dims: Mapping[str, Extent] | None = None, entry: str | None = None) -> Module:
    """The module that TVMScript text defines.

    `dims` gives each symbolic size an int or a `ks.dim`. `entry` names the function to compute, where that is not
    `main` or the only one.
    """
    if not isinstance(text, str):
        raise Error(f"from_script takes the script's text, not {type(text).__name__}: read a file with .read_text()")
    if re.fullmatch(r"[^\n()=]+\.\w+", text):
        raise Error(f"from_script takes the script's text, not a file's name: pass Path({text!r}).read_text()")
    check_mappings(dims=dims)
    sizes = {name: extent_of(size, name) for name, size in (dims or {}).items()}
    return Script(parse(text), sizes).module(entry)


class Script:
    """`outside` holds the values that the text may name without defining."""

    def __init__(self, statements: Sequence[ast.stmt], outside: Mapping[str, Any]) -> None:
        self._outside = dict(outside)
        self._functions: dict[str, PrimFunc | RelaxFunction] = {}
        self._read(statements)

    def _read(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            with at(statement):
                match statement:
                    case ast.ClassDef(body=body):
                        self._read(body)
                    case ast.FunctionDef():
                        self._define(statement)
                    case ast.Expr(call) if called(call) in ("module_attrs", "module_global_infos"):
                        pass
                    case ast.Assign([ast.Name(name)], ast.Call(args=[ast.Constant(text)]) as call) if (
                        called(call) == "load_json"
                    ):
                        self._outside[name] = printed_constants(text)
                    case ast.Assign([ast.Name() | ast.Tuple()]):
                        Run(ChainMap(self._outside)).execute([statement])
                    case _ if not is_declaration(statement):
                        raise unsupported(statement, "a script holds only imports, constants and functions")

    def _define(self, definition: ast.FunctionDef) -> None:
        decorators = set(map(called, definition.decorator_list))
        if definition.name in self._functions:
            raise Error(f"`{definition.name}` is defined twice")
        if "prim_func" in decorators:
            self._functions[definition.name] = PrimFunc(definition)
        elif "function" in decorators:
            self._functions[definition.name] = RelaxFunction(definition, self._functions)
        else:
            raise Error(f"`{definition.name}` needs the decorator @T.prim_func or @R.function")

    def module(self, entry: str | None = None) -> Module:
        graphs = [name for name, function in self._functions.items() if isinstance(function, RelaxFunction)]
        candidates = ["main"] if "main" in self._functions else graphs or list(self._functions)
        if not candidates:
            raise ScriptError(None, "the text defines no @T.prim_func or @R.function")
        if entry not in self._functions and (entry is not None or len(candidates) > 1):
            raise ScriptError(None, f"name the function to compute `main`, or pass entry= one of {[*self._functions]}")
        return self._functions[entry or candidates[0]].as_module(self._outside)
