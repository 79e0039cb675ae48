"""An exported program's graph, node by node, as tensors."""

from __future__ import annotations

import inspect
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch.export import ExportedProgram
from torch.fx import Node

from kernsmith import lang, ops
from kernsmith.frontends.torch import complex_numbers
from kernsmith.frontends.torch.complex_numbers import Complex
from kernsmith.frontends.torch.operators import OPERATORS
from kernsmith.frontends.torch.sizes import Sizes, tensor_inputs
from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import Error
from kernsmith.lang import Module, Tensor

# These say where a result lives, or repeat its type, which the node itself records.
_PLACEMENT = ("device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory")


def translated(program: ExportedProgram, sizes: Sizes) -> Module:
    """The module of the program's tensor results. The new values of what it changes in place come first."""
    signature = program.graph_signature
    results = [node for node in program.graph.output_node().all_input_nodes if _is_tensor(node)]
    if any(example.is_complex() for example in tensor_inputs(program).values()) or any(map(_is_complex, results)):
        raise Error("complex numbers can only be used inside a model: pass and return them with torch.view_as_real")
    nodes = _needed(program, results)
    _check_supported(nodes)
    placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    translator = _Translator(sizes)
    inputs = {name: translator.declared(example, name) for name, example in tensor_inputs(program).items()}
    translator.values.update({placeholders[name]: tensor for name, tensor in inputs.items()})
    stored = {**program.state_dict, **program.constants}
    for spec in signature.input_specs:
        if (node := placeholders[spec.arg.name]) in nodes and spec.target is not None:
            translator.values[node] = _constant(stored[spec.target], spec.target)
    for node in nodes:
        if node.op != "placeholder":
            translator.translate(node)
    listed: Any = program.graph.output_node().args[0]
    outputs = [translator.argument(node) for node in listed if _is_tensor(node)]
    names = ["output"] if len(outputs) == 1 else [f"output_{position}" for position in range(len(outputs))]
    return lang.function(inputs, dict(zip(names, outputs, strict=True)))


def _is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), torch.Tensor)


def _is_complex(node: Node) -> bool:
    return _is_tensor(node) and node.meta["val"].is_complex()


def _is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | int)


def _needed(program: ExportedProgram, results: Sequence[Node]) -> dict[Node, None]:
    """The nodes that make tensors on which the results depend, in order. A size is known from its formula alone."""
    needed = set(results)
    for node in reversed(program.graph.nodes):
        if node in needed:
            needed.update(source for source in node.all_input_nodes if not _is_size(source))
    return {node: None for node in program.graph.nodes if node in needed}


def _translation(node: Node) -> Callable[..., Any] | None:
    if node.target is operator.getitem:
        return lambda results, position: results[position]
    table = complex_numbers.OPERATORS if _meets_complex(node) else OPERATORS
    name = str(node.target).removeprefix("aten.")
    return table.get(name) or table.get(name.rpartition(".")[0])


def _meets_complex(node: Node) -> bool:
    return any(map(_is_complex, (node, *node.all_input_nodes)))


def _described(node: Node) -> str:
    return getattr(node.target, "__name__", str(node.target)) + " of complex numbers" * _meets_complex(node)


def _check_supported(nodes: Mapping[Node, None]) -> None:
    calls = [node for node in nodes if node.op == "call_function"]
    if missing := Counter(_described(node) for node in calls if _translation(node) is None):
        listed = ", ".join(name if count == 1 else f"{name} ({count} times)" for name, count in missing.items())
        way_out = "Call .eval() on the model" if "dropout" in listed else "Compute them outside the model"
        raise Error(f"these PyTorch operators are not supported: {listed}. {way_out}")


def _dtype(dtype: torch.dtype) -> DType:
    return DType.of(str(dtype).removeprefix("torch."))


def _constant(tensor: torch.Tensor, name: str) -> Tensor | Complex:
    if tensor.is_meta:
        raise Error(f"{name!r} has no values: load the model's weights first")
    if tensor.is_complex():
        return Complex(*(lang.constant(array_of(part.resolve_neg()), name) for part in (tensor.real, tensor.imag)))
    return lang.constant(array_of(tensor), name)


def array_of(tensor: torch.Tensor) -> NDArray[Any]:
    """The tensor's values, in the same memory if that is the host's."""
    dtype, host = _dtype(tensor.dtype), tensor.detach().cpu()
    # NumPy and PyTorch exchange bfloat16 only as its bits.
    return (host.view(torch.int16) if dtype.is_half else host).numpy().view(dtype.numpy)


class _Translator:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self.values: dict[Node, Any] = {}

    def declared(self, example: torch.Tensor, name: str) -> Tensor:
        """A placeholder like the example, or like each part of a complex one."""
        shape = [self._sizes.extent(size) for size in example.shape]
        return lang.placeholder(shape, _dtype(example.dtype.to_real()), name)

    def argument(self, node: Node) -> Any:
        if _is_size(node):
            return self._sizes.extent(node.meta["val"])
        if self.values.get(node) is None:
            raise Error(f"{node.name} is a secondary result that is not computed, or a number left open")
        return self.values[node]

    def translate(self, node: Node) -> None:
        try:
            self.values[node] = self._result(node)
        except Error as error:
            raise Error(f"{node.name} ({node.target}): {error}") from None

    def _result(self, node: Node) -> Any:
        function = _translation(node)
        assert function is not None
        args: Any = torch.fx.map_arg(node.args, self.argument)
        given: Any = torch.fx.map_arg(node.kwargs, self.argument)
        keywords = {name: value for name, value in given.items() if name not in _PLACEMENT}
        example = node.meta["val"]
        out = self.declared(example, node.name) if _is_tensor(node) else None
        signature = inspect.signature(function)
        if "out" in signature.parameters:
            keywords["out"] = out
        try:
            signature.bind(*args, **keywords)
        except TypeError as error:
            raise Error(f"this form of the operator is not supported ({error})") from None
        result = function(*args, **keywords)
        if out is None or result is None:
            return result
        if not isinstance(result, Complex):
            return _conformed(result, out)
        if not example.is_complex():
            raise Error("complex numbers cannot be converted to real ones: take .real or .abs()")
        return Complex(_conformed(result.real, out), _conformed(result.imag, out))


def _conformed(result: Tensor, out: Tensor) -> Tensor:
    differ = any(a != b and isinstance(a - b, int) for a, b in zip(result.shape, out.shape, strict=False))
    if differ or result.ndim != out.ndim:
        raise Error(f"this form of the operator is not supported: it has shape {out.shape}, not {result.shape}")
    return result if result.dtype is out.dtype else ops.cast(result, out.dtype)
