"""Taking the calls, tuples and declarations of a syntax tree apart."""

from __future__ import annotations

import ast
import re

from kernsmith.frontends.script.source import unsupported
from kernsmith.ir.errors import Error


def called(node: ast.AST | None) -> str:
    """What the node calls or names, less the module: "axis.remap" for `T.axis.remap(...)`. Empty if neither."""
    if isinstance(node, ast.Call | ast.Subscript):
        node = node.func if isinstance(node, ast.Call) else node.value
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    if not isinstance(node, ast.Name):
        return ""
    path = ".".join(reversed(parts)) or node.id
    return re.sub(r"^(script\.)?(tirx?\.|relax\.|ir\.)?", "", path)


def argument(call: ast.Call, position: int, *keywords: str) -> ast.expr | None:
    if position < len(call.args):
        return call.args[position]
    return next((keyword.value for keyword in call.keywords if keyword.arg in keywords), None)


def required(call: ast.Call, position: int, *keywords: str) -> ast.expr:
    if (found := argument(call, position, *keywords)) is None:
        raise Error(f"`{ast.unparse(call.func)}` lacks its argument `{keywords[0]}`")
    return found


def items(node: ast.expr) -> list[ast.expr]:
    """The elements of a tuple or list, or else the node alone."""
    return list(node.elts) if isinstance(node, ast.Tuple | ast.List) else [node]


def names_in(target: ast.expr) -> list[str]:
    """The variables that an assignment or a loop binds."""
    if not all(isinstance(item, ast.Name) for item in items(target)):
        raise unsupported(target, "only plain names can be bound")
    return [item.id for item in items(target) if isinstance(item, ast.Name)]


def is_declaration(statement: ast.stmt) -> bool:
    """Whether the statement computes nothing: a docstring, an import, or `n = T.int64()` and its like."""
    match statement:
        case ast.Pass() | ast.Import() | ast.ImportFrom() | ast.Expr(ast.Constant()):
            return True
        case ast.Assign([ast.Name() | ast.Tuple()], value):
            return all(
                isinstance(item, ast.Call)
                and (
                    called(item) in ("var", "Var", "TypeVar") or (called(item) in ("int32", "int64") and not item.args)
                )
                for item in items(value)
            )
    return False
