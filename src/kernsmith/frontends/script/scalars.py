"""The meaning of TVMScript's expressions on numbers, sizes and buffer elements."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import operator
from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from kernsmith import lang
from kernsmith.frontends.script.source import at, parse, unsupported
from kernsmith.frontends.script.syntax import called, items, names_in
from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import Error
from kernsmith.ir.size import Extent, Size, greatest, least
from kernsmith.lang import Value
from kernsmith.lang.bounds import assuming
from kernsmith.lang.tensor import extent_of

MOST_ITEMS = 100_000
_LARGEST_INTEGER = 1 << 64


def within(value: Any) -> Iterator[Any]:
    """The value, and all that it holds at any depth, in order."""
    pending = [value]
    while pending:
        yield (item := pending.pop())
        if isinstance(item, tuple | list):
            pending += reversed(item)


def _cast(dtype: Any, value: Any) -> Value:
    wanted = DType.of(dtype)
    if isinstance(value, str) and wanted.is_float and value.lstrip("-") in ("inf", "nan"):
        value = float(value)
    number = Value.of(value)
    # An index keeps its meaning in either width, and must stay an index to be analysed.
    return number if number.index is not None and wanted in (DType.INT32, DType.INT64) else number.astype(wanted)


def _limit(end: int, dtype: Any) -> Value:
    wanted = DType.of(dtype)
    if wanted.is_float:
        largest = np.nextafter(*np.array([np.inf, 0], wanted.numpy))
        return lang.const(float(largest) * (1 if end else -1), wanted)
    return lang.const(wanted.limits[end], wanted)


def _divide(x: Value, y: Value) -> Value:
    if not (x.dtype.is_float or y.dtype.is_float):
        raise Error("`/` on integers is ambiguous: use // or T.truncdiv")
    return x / y


def _truncating(flooring: Callable[..., Value], general: Callable[..., Value]) -> Callable[[Value, Value], Value]:
    def function(x: Value, y: Value) -> Value:
        natural = all(v.index is not None and least(v.index.bounds[0]) >= 0 for v in (x, y))
        return flooring(x, y) if natural else general(x, y)

    return function


def _and(x: Value, y: Value) -> Value:
    """The second operand is evaluated only where the first holds, so the first guards its reads."""
    first, second = x.astype(DType.BOOL), y.astype(DType.BOOL)
    return first & Value(second.expr, assuming(second.claims, first.expr, True))


def _or(x: Value, y: Value) -> Value:
    first, second = x.astype(DType.BOOL), y.astype(DType.BOOL)
    return first | Value(second.expr, assuming(second.claims, first.expr, False))


def _not(x: Value) -> Value:
    return ~x.astype(DType.BOOL)


_OPERATORS: dict[type[ast.AST], Callable[..., Value]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _divide,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.And: _and,
    ast.Or: _or,
    ast.Not: _not,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
}

_SAME_NAME = (
    "abs ceil cos cosh erf exp exp2 floor fmod isfinite isinf isnan log log1p log2 log10 sin sinh sqrt tan tanh"
)
_OF_NUMBERS: dict[str, Callable[..., Value]] = {
    **{name: getattr(lang, name) for name in (*_SAME_NAME.split(), "trunc", "fma")},
    **{f"a{name}": getattr(lang, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **dict.fromkeys(("max", "Max"), lang.maximum),
    **dict.fromkeys(("min", "Min"), lang.minimum),
    **dict.fromkeys(("if_then_else", "Select"), lang.where),
    **dict.fromkeys(("pow", "power"), lang.power),
    **dict.fromkeys(("round", "nearbyint"), lang.rint),
    **dict.fromkeys(("floordiv", "FloorDiv"), operator.floordiv),
    **dict.fromkeys(("floormod", "FloorMod"), operator.mod),
    **dict.fromkeys(("truncdiv", "Div", "div"), _truncating(operator.floordiv, lang.trunc_divide)),
    **dict.fromkeys(("truncmod", "Mod"), _truncating(operator.mod, lang.fmod)),
    "fabs": lang.absolute,
    "ceildiv": lambda x, y: (x + y - 1) // y,
    "rsqrt": lambda x: 1 / lang.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + lang.exp(-x)),
    "exp10": lambda x: 10.0**x,
    "likely": lambda x: x,
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "And": _and,
    "Or": _or,
    "Not": _not,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
}
_OF_TYPES: dict[str, Callable[..., Value]] = {
    **{str(dtype): functools.partial(_cast, dtype) for dtype in DType},
    "Cast": _cast,
    "cast": lambda value, dtype: _cast(dtype, value),
    "reinterpret": lambda dtype, value: lang.bitcast(value, dtype),
    "min_value": functools.partial(_limit, 0),
    "max_value": functools.partial(_limit, 1),
    "infinity": lambda dtype: lang.const(np.inf, dtype),
}


def call(node: ast.Call, function: Callable[..., Any], args: list[Any], keywords: dict[str, Any]) -> Any:
    try:
        inspect.signature(function).bind(*args, **keywords)
    except TypeError as error:
        raise Error(f"`{ast.unparse(node.func)}` cannot take these arguments: {error}") from None
    return function(*args, **keywords)


class Scalars:
    """Evaluates expressions. A name stands for a number, a string, a tuple, or whatever a subclass can index."""

    def __init__(self, names: ChainMap[str, Any]) -> None:
        self.names = names

    def bind(self, target: ast.expr, value: Any) -> None:
        names = names_in(target)
        values = [value] if isinstance(target, ast.Name) else value
        if not isinstance(values, tuple | list) or len(values) != len(names):
            raise Error(f"`{ast.unparse(target)}` needs {len(names)} values")
        for name, item in zip(names, values, strict=True):
            # The last scope holds the sizes and constants from outside the function, which it may shadow.
            if any(name in scope for scope in self.names.maps[1:-1]):
                raise Error(f"`{name}` is assigned again in an inner scope: keep a changing value in a buffer")
            self.names[name] = item

    def number(self, node: ast.expr) -> Value:
        with at(node):
            return Value.of(self.evaluate(node))

    def extent(self, node: ast.expr) -> Extent:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            return self._quoted(node, node.value)
        with at(node):
            return extent_of(self.evaluate(node), ast.unparse(node))

    def _quoted(self, node: ast.expr, text: str) -> Extent:
        """A size written as a string, as in `R.Tensor(("n", "n * 2"))`."""
        match parse(text, node.lineno):
            case [ast.Expr(value)]:
                return self.extent(value)
        raise unsupported(node, "a size must be an expression")

    def shape(self, node: ast.expr) -> tuple[Extent, ...]:
        if isinstance(node, ast.Name) and isinstance(known := self.evaluate(node), tuple | list):
            return tuple(extent_of(size, node.id) for size in known)
        return tuple(map(self.extent, items(node)))

    def dtype(self, node: ast.expr | None) -> DType:
        if isinstance(node, ast.Attribute):
            return DType.of(node.attr)
        spec = "float32" if node is None else self.evaluate(node)
        return DType.of(spec if isinstance(spec, str | DType) else repr(spec))

    def evaluate(self, node: ast.expr) -> Any:
        with at(node):
            result = self._evaluate(node)
            size = result.index.offset if isinstance(result, Value) and result.index is not None else result
            if isinstance(size, int | Size) and max(greatest(size), -least(size)) >= _LARGEST_INTEGER:
                raise Error("an integer does not fit in 64 bits")
            return result

    def _evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Subscript(ast.Name("metadata")) if "metadata" not in self.names:
                raise Error("TVM left this constant out of the text: print it with mod.script(show_meta=True)")
            case ast.Name(name):
                if name not in self.names:
                    raise Error(
                        f"`{name}` has no value here: if it is a size, give it one, as in "
                        f"dims={{{name!r}: 128}} or dims={{{name!r}: ks.dim({name!r}, max=512)}} (--dim {name}=1:512)"
                    )
                return self.names[name]
            case ast.Tuple(elements) | ast.List(elements):
                fields = tuple(map(self.evaluate, elements))
                if len(list(itertools.islice(within(fields), MOST_ITEMS + 1))) > MOST_ITEMS:
                    raise Error(f"a tuple holds more than the limit of {MOST_ITEMS:,} items")
                return fields
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return self.operate(op, self.evaluate(left), self.evaluate(right))
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return -number
            case ast.UnaryOp(op, operand):
                return self.operate(op, self.evaluate(operand))
            case ast.BoolOp(op, values):
                return functools.reduce(_OPERATORS[type(op)], map(self.number, values))
            case ast.Compare(left, ops, others) if all(type(op) in _OPERATORS for op in ops):
                sides = [self.evaluate(side) for side in (left, *others)]
                return functools.reduce(_and, map(self.operate, ops, sides, sides[1:]))
            case ast.IfExp(test, then, otherwise):
                return lang.where(self.number(test), self.number(then), self.number(otherwise))
            case ast.Subscript(base, key):
                return self.subscript(self.evaluate(base), key)
            case ast.Call(ast.Attribute(value, "astype"), [dtype]) if called(node) != "astype":
                return _cast(self.dtype(dtype), self.number(value))
            case ast.Call():
                return self.call(node)
        raise unsupported(node)

    def operate(self, op: ast.AST, *operands: Any) -> Any:
        return _OPERATORS[type(op)](*map(Value.of, operands))

    def subscript(self, base: Any, key: ast.expr) -> Any:
        position = self.evaluate(key)
        if isinstance(base, dict) and isinstance(position, str) and position in base:
            return base[position]
        if not (isinstance(base, tuple | list) and isinstance(position, int) and -len(base) <= position < len(base)):
            raise Error(f"there is no item `{ast.unparse(key)}` to take here")
        return base[position]

    def call(self, node: ast.Call) -> Any:
        name = called(node)
        if name in _OF_NUMBERS:
            # Older scripts repeat the type of the result, which the operands already decide.
            keywords = {k.arg or "": self.number(k.value) for k in node.keywords if k.arg != "dtype"}
            return call(node, _OF_NUMBERS[name], [self.number(arg) for arg in node.args], keywords)
        if name in _OF_TYPES:
            named = {k.arg or "": self.evaluate(k.value) for k in node.keywords}
            return call(node, _OF_TYPES[name], [self.evaluate(arg) for arg in node.args], named)
        if name == "meta_var" and len(node.args) == 1:
            return self.evaluate(node.args[0])
        raise unsupported(node.func)
