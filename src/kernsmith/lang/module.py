"""Modules: whole functions, from named inputs to named outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kernsmith.ir import expr as ir
from kernsmith.ir.errors import Error
from kernsmith.ir.graph import Graph
from kernsmith.ir.index import Var
from kernsmith.ir.names import NameSupply
from kernsmith.ir.printer import Printer
from kernsmith.ir.size import Dim, dims_of
from kernsmith.ir.stage import Node
from kernsmith.lang.instance import instantiate
from kernsmith.lang.tensor import Tensor, array_for


class _DistinctPrinter(Printer):
    """Tells apart the tensors that share a name."""

    def __init__(self) -> None:
        super().__init__()
        self._supply = NameSupply()
        self._given: dict[ir.Tensor, str] = {}

    def name(self, thing: ir.Tensor | Var) -> str:
        if isinstance(thing, Var):
            return super().name(thing)
        if thing not in self._given:
            self._given[thing] = self._supply.fresh(super().name(thing))
        return self._given[thing]


@dataclass(frozen=True, eq=False, repr=False)
class Module(Graph):
    """A graph with distinct names for its inputs and for its outputs, which default to those of the tensors.

    Two modules are equal if they differ only in names. Calling one on tensors applies it to them.
    """

    input_names: tuple[str, ...] = ()
    output_names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for field, tensors in (("input_names", self.inputs), ("output_names", self.outputs)):
            if not getattr(self, field):
                supply = NameSupply()
                object.__setattr__(self, field, tuple(supply.fresh(tensor.name) for tensor in tensors))

    def __call__(self, *args: Tensor, **named: Tensor) -> Any:
        given = dict(zip(self.input_names, args, strict=False)) | named
        if len(args) + len(named) != len(self.inputs) or given.keys() != set(self.input_names):
            raise Error(f"the module takes {', '.join(map(repr, self.input_names))}: give each once")
        outputs = instantiate(self, {name: given[name] for name in self.input_names})
        return outputs[0] if len(outputs) == 1 else outputs

    def _text(self, printer: Printer) -> str:
        return printer.function(self.inputs, self.constants, self.nodes, self.outputs)

    def __repr__(self) -> str:
        return self._text(_DistinctPrinter())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Module) or type(self) is not type(other):
            return False
        if self._text(Printer(anonymous=True)) != other._text(Printer(anonymous=True)):
            return False
        return all(map(_same_bits, self.constants.values(), other.constants.values()))

    def __hash__(self) -> int:
        return hash((len(self.inputs), len(self.outputs), len(self.nodes)))


def _same_bits(first: NDArray[Any], second: NDArray[Any]) -> bool:
    bits = f"u{first.itemsize}"
    return first is second or np.array_equal(first.view(bits), second.view(bits))


def in_order(results: Iterable[Tensor], is_given: Callable[[Tensor], bool]) -> tuple[list[Node], list[Tensor]]:
    """The nodes that define the results, in dependency order, and the given or undefined tensors that they read."""
    nodes: dict[Node, None] = {}
    leaves: dict[Tensor, None] = {}
    stack: list[tuple[Any, bool]] = [(tensor, False) for tensor in reversed(list(results))]
    while stack:
        tensor, ready = stack.pop()
        if ready:
            nodes[tensor.node] = None
        elif tensor.node is None or is_given(tensor):
            leaves[tensor] = None
        elif tensor.node not in nodes:
            stack.append((tensor, True))
            stack.extend((operand, False) for operand in reversed(tensor.node.operands))
    return list(nodes), list(leaves)


def _tensors(listed: Any, role: str) -> tuple[Tensor, ...]:
    if isinstance(listed, Mapping):
        listed = listed.values()
    tensors = tuple(listed) if isinstance(listed, Iterable) else (listed,)
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise Error(f"the {role} of a function must be ks tensors, not {type(tensor).__name__}")
    return tensors


def _bound(tensor: Tensor, value: ArrayLike) -> NDArray[Any]:
    array = array_for(tensor.name, value).copy()
    if array.shape != tensor.shape or array.dtype != tensor.dtype.numpy:
        raise Error(
            f"the parameter {tensor.name!r} is {tensor.dtype} of shape {tensor.shape}, "
            f"but its value is {array.dtype} of shape {array.shape}"
        )
    return array


def function(
    inputs: Sequence[Tensor] | Mapping[str, Tensor] | Tensor,
    outputs: Sequence[Tensor] | Mapping[str, Tensor] | Tensor,
    params: Mapping[Tensor, ArrayLike] | None = None,
) -> Module:
    """The module that computes `outputs` from `inputs`. Give either as a dict to rename its tensors.

    `params` binds tensors to copies of constant values; a bound input is no longer an argument.
    """
    if not isinstance(params := params or {}, Mapping):
        raise Error(f"params= must be a dict from tensors to their values, not {type(params).__name__}")
    bound = {tensor: _bound(tensor, params[tensor]) for tensor in _tensors(list(params), "keys of params")}
    arguments = tuple(tensor for tensor in _tensors(inputs, "inputs") if tensor not in bound)
    results = _tensors(outputs, "outputs")
    given = set(arguments)
    if len(given) < len(arguments):
        raise Error(f"an input is listed twice among {', '.join(repr(tensor.name) for tensor in arguments)}")
    if not results:
        raise Error("a function needs at least one output")
    for tensor in results:
        if tensor.scans:
            raise Error(f"{tensor.name!r} exists only inside its scan: make it part of the state to return it")
    nodes, leaves = in_order(results, lambda tensor: tensor in given or tensor in bound)
    constants: dict[ir.Tensor, NDArray[Any]] = {}
    for tensor in leaves:
        if tensor not in given:
            if (array := bound.get(tensor, tensor.array)) is None:
                raise Error(f"the outputs depend on {tensor.name!r}: list it among the inputs, or bind it in params")
            constants[tensor] = array
    _check_dims(arguments, nodes)
    input_names = [name for name, t in inputs.items() if t in given] if isinstance(inputs, Mapping) else []
    output_names = list(outputs) if isinstance(outputs, Mapping) else []
    return Module(arguments, results, tuple(nodes), constants, tuple(input_names), tuple(output_names))


def _check_dims(inputs: Sequence[Tensor], nodes: Sequence[Node]) -> None:
    known: dict[str, Dim] = {}
    for dim in dims_of(*(extent for tensor in inputs for extent in tensor.shape)):
        if known.setdefault(dim.name, dim) != dim:
            raise Error(f"two dims are named {dim.name!r} but have different ranges: make one, and use it for both")
    for tensor in (tensor for node in nodes for tensor in node.outputs):
        for dim in dims_of(*tensor.shape):
            if known.get(dim.name) != dim:
                raise Error(f"{tensor.name!r} uses the dim {dim.name!r}, so some input must have it in its shape")
