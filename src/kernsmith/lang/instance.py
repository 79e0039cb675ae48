"""Applying a graph to new tensors: a copy of its nodes that reads them, at their sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from kernsmith.ir import expr as ir
from kernsmith.ir.errors import Error
from kernsmith.ir.graph import Graph
from kernsmith.ir.guard import Guard
from kernsmith.ir.index import Digit, Index, Part, Var, linear
from kernsmith.ir.size import Dim, Extent, Size, dims_of, greatest, least, resized
from kernsmith.ir.stage import Node, Recurrence, Scatter, Stage
from kernsmith.lang.tensor import Tensor, annotate, constant


def instantiate(graph: Graph, arguments: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
    """The graph's outputs for these inputs, which are in order and named for errors."""
    for name, argument in arguments.items():
        if not isinstance(argument, Tensor):
            raise Error(f"{name!r} is {type(argument).__name__}, not a ks tensor: to run a module, ks.compile it")
    sizes = _sizes(graph.inputs, list(arguments.values()))
    for formal, (name, actual) in zip(graph.inputs, arguments.items(), strict=True):
        if actual.dtype is not formal.dtype or actual.shape != tuple(resized(e, sizes) for e in formal.shape):
            raise Error(
                f"{name!r} must be {formal.dtype} of shape {formal.shape}, not {actual.dtype} of shape {actual.shape}"
            )
    copier = _Copier(sizes)
    copier.tensors.update(zip(graph.inputs, arguments.values(), strict=True))
    copier.tensors.update({tensor: constant(array, tensor.name) for tensor, array in graph.constants.items()})
    for node in graph.nodes:
        copy = copier.node(node)
        scans = frozenset().union(*(copier.tensors[operand].scans for operand in node.operands))
        for output in node.outputs:
            annotate(copier.tensors[output], node=copy, scans=scans)
    return tuple(copier.tensors[output] for output in graph.outputs)


def _sizes(formals: Sequence[ir.Tensor], actuals: Sequence[Tensor]) -> dict[Dim, Extent]:
    """The value of each dim that is alone in some extent, up to a constant."""
    sizes: dict[Dim, Extent] = {}
    for formal, actual in zip(formals, actuals, strict=True):
        for declared, extent in zip(formal.shape, actual.shape, strict=False):
            for dim in dims_of(declared):
                if dim not in sizes and isinstance(shift := declared - Size.of(dim), int):
                    size = sizes[dim] = extent - shift
                    if least(size) < dim.min or greatest(size) > dim.max:
                        raise Error(f"{actual.name!r} makes {dim} = {size}, which can leave {dim.min}..{dim.max}")
    return sizes


class _Copier:
    def __init__(self, sizes: Mapping[Dim, Extent]) -> None:
        self._sizes = sizes
        self._vars: dict[Var, Var] = {}
        self._exprs: dict[ir.Expr, ir.Expr] = {}
        self.tensors: dict[ir.Tensor, Tensor] = {}

    def _extent(self, extent: Extent) -> Extent:
        return resized(extent, self._sizes)

    def _axes(self, axes: Sequence[Var]) -> tuple[Var, ...]:
        for axis in axes:
            if axis not in self._vars:
                self._vars[axis] = Var(axis.name, self._extent(axis.extent))
        return tuple(self._vars[axis] for axis in axes)

    def _tensors(self, tensors: Sequence[ir.Tensor]) -> tuple[Tensor, ...]:
        for tensor in tensors:
            if tensor not in self.tensors:
                self.tensors[tensor] = Tensor(tensor.name, tuple(map(self._extent, tensor.shape)), tensor.dtype)
        return tuple(self.tensors[tensor] for tensor in tensors)

    def _digit(self, digit: Digit) -> Index:
        match digit:
            case Part(form, divisor, modulus):
                quotient = self._index(form) // (self._extent(divisor) or 1)
                return quotient if modulus is None else quotient % (self._extent(modulus) or 1)
            case ir.Gathered(value, extent, checked):
                return ir.gathered(self._expr(value), self._extent(extent), checked)
        assert isinstance(digit, Var)
        return self._axes([digit])[0].index

    def _index(self, index: Index) -> Index:
        return linear([(self._digit(d), self._extent(c)) for d, c in index.terms.items()], self._extent(index.offset))

    def _guard(self, guard: Guard) -> Guard:
        return Guard.of(map(self._index, guard.conditions))

    def _expr(self, node: ir.Expr) -> ir.Expr:
        if node not in self._exprs:
            if isinstance(node, ir.Read):
                indices = [self._index(index) for index in node.indices]
                self._exprs[node] = ir.read(self.tensors[node.tensor], indices, self._guard(node.guard), node.fill)
            else:
                self._exprs[node] = ir.rebuilt(node, self._expr, self._index)
        return self._exprs[node]

    def _stage(self, stage: Stage) -> Stage:
        values = tuple(map(self._expr, stage.values))
        return Stage(
            self._tensors(stage.outputs), self._axes(stage.axes), values, self._axes(stage.reduce_axes), stage.reducer
        )

    def node(self, node: Node) -> Node:
        match node:
            case Stage():
                return self._stage(node)
            case Scatter(output, base, axes, indices, value, reducer, guard):
                (result,) = self._tensors([output])
                places = tuple(map(self._index, indices))
                return Scatter(
                    result, self.tensors[base], self._axes(axes), places, self._expr(value), reducer, self._guard(guard)
                )
            case Recurrence(outputs, axes, step, starts, steps, updates):
                firsts, others = tuple(map(self._stage, starts)), tuple(map(self._stage, steps))
                (time,) = self._axes([step])
                return Recurrence(
                    self._tensors(outputs), self._axes(axes), time, firsts, others, self._tensors(updates)
                )
