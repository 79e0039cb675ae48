"""TVMScript text as a syntax tree, and errors that point into it."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from kernsmith.ir.errors import Error

MOST_CHARACTERS = 1 << 22
MOST_LINES = 200_000
DEEPEST_NESTING = 150
_PRINTED_WEIGHTS = re.compile(r'\\"P6G0lvBAXt[\w+/=]+')  # Base64 that starts with the mark of TVM's tensors.


class ScriptError(Error):
    """An error that already names its line."""

    def __init__(self, line: int | None, message: str) -> None:
        super().__init__(f"TVMScript, line {line}: {message}" if line else f"TVMScript: {message}")


@contextmanager
def at(node: ast.stmt | ast.expr | ast.arg) -> Iterator[None]:
    """Blame the node's line for any error that has none yet."""
    try:
        yield
    except ScriptError:
        raise
    except Error as error:
        raise ScriptError(node.lineno, str(error)) from None
    except RecursionError:
        raise ScriptError(node.lineno, "the expression nests too deeply: store a part of it in a buffer") from None


def unsupported(node: ast.AST, hint: str = "") -> Error:
    text = ast.unparse(node).splitlines()[0]
    return Error(f"`{text if len(text) <= 80 else text[:77] + '...'}` is not supported{': ' * bool(hint)}{hint}")


def parse(text: str, first_line: int = 1) -> list[ast.stmt]:
    """The statements of the text, which may be indented as a whole."""
    if (length := len(_PRINTED_WEIGHTS.sub("", text))) > MOST_CHARACTERS:
        raise ScriptError(None, f"the code has {length:,} characters, and the limit is {MOST_CHARACTERS:,}")
    lines = re.split(r"\r\n?|\n", text.removeprefix("\ufeff"))
    if len(lines) > MOST_LINES:
        raise ScriptError(None, f"the text has {len(lines):,} lines, and the limit is {MOST_LINES:,}")
    code = next((line for line in lines if line.strip() and not line.lstrip().startswith("#")), "")
    indented = code[:1].isspace()
    shift = first_line - 1 - indented
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse("\n".join(["if True:"] * indented + [line.expandtabs() for line in lines]))
    except SyntaxError as error:
        raise ScriptError(error.lineno and error.lineno + shift, error.msg) from None
    except (RecursionError, MemoryError):
        raise ScriptError(None, f"the text nests deeper than the limit of {DEEPEST_NESTING} levels") from None
    except ValueError as error:
        raise ScriptError(None, f"the text is not Python source: {error}") from None
    ast.increment_lineno(tree, shift)
    _check_nesting(tree)
    first = tree.body[0] if indented else None
    return first.body + tree.body[1:] if isinstance(first, ast.If) else tree.body


def _check_nesting(tree: ast.AST) -> None:
    stack = [(tree, 0)]
    while stack:
        node, depth = stack.pop()
        if depth > DEEPEST_NESTING and isinstance(node, ast.expr | ast.stmt):
            raise ScriptError(node.lineno, f"the text nests deeper than the limit of {DEEPEST_NESTING} levels")
        stack.extend((child, depth + 1) for child in ast.iter_child_nodes(node))
