"""An R.function as tensors."""

from __future__ import annotations

import ast
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

from kernsmith import lang
from kernsmith.frontends.script.relax_layers import LAYERS
from kernsmith.frontends.script.relax_operators import OPERATORS
from kernsmith.frontends.script.scalars import Scalars, call, within
from kernsmith.frontends.script.signatures import PrimFunc, check_type, sizes_named
from kernsmith.frontends.script.source import at, unsupported
from kernsmith.frontends.script.syntax import argument, called, is_declaration, items, required
from kernsmith.ir.errors import Error
from kernsmith.lang import Module, Tensor, Value
from kernsmith.lang.tensor import extent_of

MOST_CALLS = 20_000
_SYMBOLS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.USub: "negative",
    ast.Lt: "less",
    ast.Gt: "greater",
    ast.LtE: "less_equal",
    ast.GtE: "greater_equal",
}


class RelaxFunction:
    def __init__(self, definition: ast.FunctionDef, neighbours: Mapping[str, PrimFunc | RelaxFunction]) -> None:
        self.definition = definition
        self.neighbours = neighbours

    def as_module(self, outside: Mapping[str, Any]) -> Module:
        frame = _Frame(self, outside, [], [])
        inputs = {}
        for parameter in self.definition.args.args:
            with at(parameter):
                inputs[parameter.arg] = frame.declared(parameter.annotation, parameter.arg)
        result = frame.run(list(inputs.values()))
        with at(self.definition.body[-1]):
            return lang.function(inputs, _flat(result))


def _flat(value: Any) -> list[Any]:
    return [item for item in within(value) if not isinstance(item, tuple | list)]


class _Frame(Scalars):
    """One call of a function. `callers` are the functions under way, and `calls` all those made so far."""

    def __init__(
        self, function: RelaxFunction, outside: Mapping[str, Any], callers: list[RelaxFunction], calls: list[str]
    ) -> None:
        super().__init__(ChainMap({}, dict(outside)))
        self._function, self._outside = function, outside
        self._callers, self._calls = [*callers, function], calls

    def declared(self, annotation: ast.expr | None, name: str) -> Tensor:
        """A placeholder of the annotated shape and type."""
        if isinstance(annotation, ast.Call) and called(annotation) == "Tensor":
            shape, dtype = argument(annotation, 0, "shape"), argument(annotation, 1, "dtype")
            if isinstance(shape, ast.Call) and called(shape) == "shape":
                shape = required(shape, 0, "values")
            if shape is not None and dtype is not None:
                return lang.placeholder(self.shape(shape), self.dtype(dtype), name)
        raise Error(f"`{name}` needs a full type, such as R.Tensor((32, 32), 'float32')")

    def _match(self, annotation: ast.expr | None, value: Any, name: str) -> None:
        """Check a tensor against its annotation, whose new names take its sizes."""
        if not (isinstance(annotation, ast.Call) and called(annotation) == "Tensor" and isinstance(value, Tensor)):
            return
        shape = argument(annotation, 0, "shape")
        if isinstance(shape, ast.Tuple | ast.List) and argument(annotation, 1, "dtype") is not None:
            for size, extent in sizes_named(shape, value.shape).items():
                self.names.maps[0].setdefault(size, extent)
            check_type(f"`{name}`", self.declared(annotation, name), value)

    def run(self, arguments: Sequence[Any]) -> Any:
        definition = self._function.definition
        if len(arguments) != len(definition.args.args):
            raise Error(f"`{definition.name}` takes {len(definition.args.args)} arguments, not {len(arguments)}")
        for parameter, value in zip(definition.args.args, arguments, strict=True):
            self._match(parameter.annotation, value, parameter.arg)
            self.names[parameter.arg] = value
        *body, last = definition.body
        self._execute(body)
        with at(last):
            if not isinstance(last, ast.Return) or last.value is None:
                raise Error(f"`{definition.name}` must end by returning its result")
            result = self.evaluate(last.value)
            self._match(definition.returns, result, "the result")
            return result

    def _execute(self, body: Sequence[ast.stmt]) -> None:
        for statement in body:
            with at(statement):
                match statement:
                    case _ if is_declaration(statement):
                        pass
                    case ast.Expr(hint) if called(hint) in ("output", "func_attr"):
                        pass
                    case ast.With([ast.withitem(block)], inner) if called(block) == "dataflow":
                        self._execute(inner)
                    case ast.Assign([ast.Name()], ast.Name(module)) if module not in self.names:
                        pass  # `cls = Module`: a function is found by its own name alone.
                    case ast.Assign([target], value):
                        self.bind(target, self.evaluate(value))
                    case ast.AnnAssign(ast.Name(name), annotation, ast.expr() as value):
                        self.names[name] = self.evaluate(value)
                        self._match(annotation, self.names[name], name)
                    case _:
                        raise unsupported(statement)

    def operate(self, op: ast.AST, *operands: Any) -> Any:
        if type(op) in _SYMBOLS and any(isinstance(operand, Tensor) for operand in operands):
            self._count(_SYMBOLS[type(op)])
            return OPERATORS[_SYMBOLS[type(op)]](*map(_plain, operands))
        return super().operate(op, *operands)

    def call(self, node: ast.Call) -> Any:
        name = called(node)
        if name == "call_tir":
            return self._call_tir(node)
        if name == "tuple":
            return self.evaluate(ast.copy_location(ast.Tuple(node.args), node))
        if name == "match_cast":
            value = self.evaluate(required(node, 0, "value"))
            self._match(required(node, 1, "struct_info", "ty"), value, ast.unparse(node.args[0]))
            return value
        is_neighbour = isinstance(node.func, ast.Attribute) and ast.unparse(node.func.value) not in ("R", "T", "relax")
        if is_neighbour and isinstance(callee := self._function.neighbours.get(name), RelaxFunction):
            if callee in self._callers:
                raise Error(f"`{name}` calls itself, and recursion is not supported")
            self._count(name)
            frame = _Frame(callee, self._outside, self._callers, self._calls)
            return frame.run([self.evaluate(arg) for arg in node.args])
        if (operator := OPERATORS.get(name) or LAYERS.get(name)) is None:
            return super().call(node)
        self._count(name)
        args = [_plain(self.evaluate(arg)) for arg in node.args]
        keywords = {keyword.arg or "": _plain(self.evaluate(keyword.value)) for keyword in node.keywords}
        if not any(isinstance(leaf, Tensor) for leaf in _flat(args)) and name in ("max", "min"):
            return super().call(node)
        try:
            return call(node, operator, args, keywords)
        except (TypeError, ValueError, AttributeError, LookupError, ArithmeticError) as error:
            raise Error(f"an argument of `{ast.unparse(node.func)}` is of the wrong kind ({error})") from error

    def subscript(self, base: Any, key: ast.expr) -> Any:
        if isinstance(base, Tensor):
            raise Error("a tensor cannot be indexed here: use R.strided_slice or R.take")
        return super().subscript(base, key)

    def _count(self, name: str) -> None:
        self._calls.append(name)
        if len(self._calls) > MOST_CALLS:
            raise Error(f"the script makes more calls than the limit of {MOST_CALLS:,}")

    def _call_tir(self, node: ast.Call) -> Any:
        target = required(node, 0, "gvar", "func")
        name = str(target.value) if isinstance(target, ast.Constant) else called(target)
        if not isinstance(callee := self._function.neighbours.get(name), PrimFunc):
            raise Error(f"`{ast.unparse(target)}` is not a T.prim_func of this script")
        self._count(name)
        arguments = _flat(self.evaluate(required(node, 1, "args")))
        types = required(node, 2, "out_sinfo", "out_ty")
        listed = types.args if isinstance(types, ast.Call) and called(types) == "Tuple" else items(types)
        outputs = [self.declared(annotation, "the result") for annotation in listed]
        if (given := argument(node, 3, "tir_vars")) is not None:
            arguments += _flat(self.evaluate(given) or ())
        inputs = [value for value in arguments if isinstance(value, Tensor)]
        sizes = [extent_of(value, name) for value in arguments if not isinstance(value, Tensor)]
        results = callee.call(inputs, outputs, sizes, self._outside)
        return results[0] if len(results) == 1 else tuple(results)


def _plain(value: Any) -> Any:
    """The value with its sizes as extents and its literals as Python numbers."""
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    if isinstance(value, Value):
        return value.index.offset if value.index is not None else getattr(value.expr, "value", value)
    return value
