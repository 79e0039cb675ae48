"""A prim_func's parameters: standing alone as a module, or called on tensors."""

from __future__ import annotations

import ast
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

from kernsmith import lang
from kernsmith.frontends.script.buffers import Buffer
from kernsmith.frontends.script.prim_func import Body
from kernsmith.frontends.script.scalars import Scalars
from kernsmith.frontends.script.source import at, unsupported
from kernsmith.frontends.script.syntax import argument, called, required
from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import Error
from kernsmith.ir.size import Extent
from kernsmith.lang import Module, Tensor


class PrimFunc:
    def __init__(self, definition: ast.FunctionDef) -> None:
        self._definition = definition
        self.name = definition.name
        self._body: list[ast.stmt] = []
        matched: dict[str, tuple[str, ast.Call]] = {}
        for statement in definition.body:
            match statement:
                case ast.Assign([ast.Name(name)], ast.Call(args=[ast.Name(handle), *_]) as call) if (
                    called(call) == "match_buffer"
                ):
                    matched[handle] = name, call
                case _:
                    self._body.append(statement)
        self._buffers: dict[str, tuple[ast.expr, ast.expr | None]] = {}
        self._numbers: list[ast.arg] = []
        self._order: list[str] = []
        for parameter in definition.args.args:
            with at(parameter):
                self._declare(parameter, matched.pop(parameter.arg, None))
        for _, call in matched.values():
            with at(call):
                raise unsupported(call, "only a parameter can be matched to a buffer")

    def _declare(self, parameter: ast.arg, matched: tuple[str, ast.Call] | None) -> None:
        name, annotation, first = (parameter.arg, parameter.annotation, 0) if matched is None else (*matched, 1)
        self._order.append(name)
        match annotation:
            case ast.Call() if called(annotation) in ("Buffer", "match_buffer"):
                # Tensors are dense, so a declared stride or offset would be silently wrong. A free offset may be zero.
                given = {
                    k.arg for k in annotation.keywords if not (k.arg == "elem_offset" and type(k.value) is ast.Name)
                }
                if given & {"strides", "elem_offset"} or annotation.args[first + 2 :]:
                    raise unsupported(annotation, "buffers are dense, with no strides or offset")
                self._buffers[name] = required(annotation, first, "shape"), argument(annotation, first + 1, "dtype")
            case ast.Subscript(_, ast.Tuple([shape, dtype])) if called(annotation) == "Buffer":
                self._buffers[name] = shape, dtype
            case ast.Attribute(_, dtype_name) if dtype_name in map(str, DType):
                self._numbers.append(parameter)
            case _:
                raise Error(
                    f"`{name}` needs a type: T.Buffer(shape, dtype), a number's, or T.handle and T.match_buffer"
                )

    def _declared(self, names: ChainMap[str, Any]) -> dict[str, Tensor]:
        scalars, tensors = Scalars(names), {}
        for name, (shape, dtype) in self._buffers.items():
            with at(shape):
                tensors[name] = lang.placeholder(scalars.shape(shape), scalars.dtype(dtype), name)
        return tensors

    def _perform(self, buffers: Mapping[str, Buffer], names: ChainMap[str, Any]) -> None:
        Body(self.name).perform(self._body, names.new_child(dict(buffers)))

    def as_module(self, outside: Mapping[str, Any]) -> Module:
        """Its inputs are the parameters that it reads before storing or never stores to; its outputs, those stored."""
        names = ChainMap(dict(outside))
        buffers = {
            name: Buffer(tensor, f"{self.name}.{name}", is_parameter=True, can_be_input=True)
            for name, tensor in self._declared(names).items()
        }
        numbers = {
            number.arg: lang.placeholder((), Scalars(names).dtype(number.annotation), number.arg)
            for number in self._numbers
            if number.arg not in outside
        }
        names.update({name: tensor[()] for name, tensor in numbers.items()})
        self._perform(buffers, names)
        given = numbers | {name: b.declared for name, b in buffers.items() if b.is_input or not b.is_written}
        inputs = {name: given[name] for name in self._order if name in given}
        with at(self._definition):
            if not any(buffer.is_written for buffer in buffers.values()):
                raise Error(f"`{self.name}` stores to none of its parameters, so it has no result")
            return lang.function(inputs, {name: b.current() for name, b in buffers.items() if b.is_written})

    def call(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], sizes: Sequence[Extent], outside: Mapping[str, Any]
    ) -> list[Tensor]:
        """The results for these inputs. `outputs` give only their shapes and types."""
        actuals = [*inputs, *outputs]
        if len(actuals) != len(self._buffers) or len(sizes) != len(self._numbers):
            raise Error(
                f"`{self.name}` takes {len(self._buffers)} buffers and {len(self._numbers)} sizes, "
                f"but the call has {len(inputs)} inputs, {len(outputs)} outputs and {len(sizes)} sizes"
            )
        known = {number.arg: size for number, size in zip(self._numbers, sizes, strict=True)}
        for (shape, _), actual in zip(self._buffers.values(), actuals, strict=True):
            known = sizes_named(shape, actual.shape) | known
        names = ChainMap({**outside, **known})
        buffers = {}
        for position, ((name, formal), actual) in enumerate(zip(self._declared(names).items(), actuals, strict=True)):
            check_type(f"`{name}` of `{self.name}`", formal, actual)
            contents = actual if position < len(inputs) else None
            buffers[name] = Buffer(formal, f"{self.name}.{name}", is_parameter=True, contents=contents)
        self._perform(buffers, names)
        for position, (name, buffer) in enumerate(buffers.items()):
            if buffer.is_written != (position >= len(inputs)):
                fault = "stores to its input" if buffer.is_written else "never stores to its output"
                raise Error(f"`{self.name}` {fault} `{name}`")
        return [buffer.current() for buffer in buffers.values()][len(inputs) :]


def sizes_named(shape: ast.expr, extents: Sequence[Extent]) -> dict[str, Extent]:
    """The value of each name that stands alone in a declared shape."""
    found: dict[str, Extent] = {}
    for item, extent in zip(shape.elts if isinstance(shape, ast.Tuple | ast.List) else (), extents, strict=False):
        match item:
            case ast.Name(name) | ast.Constant(str(name)):
                found.setdefault(name, extent)
    return found


def check_type(what: str, declared: Tensor, actual: Tensor) -> None:
    if (declared.shape, declared.dtype) != (actual.shape, actual.dtype):
        raise Error(
            f"{what} is declared {declared.dtype} of shape {declared.shape}, "
            f"but is {actual.dtype} of shape {actual.shape}"
        )
