"""Applying a graph to new tensors: a copy of its nodes that reads them, at their sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import cast

from kernsmith.ir import expr as ir
from kernsmith.ir.copier import Copier
from kernsmith.ir.errors import Error
from kernsmith.ir.graph import Graph
from kernsmith.ir.size import Dim, Extent, Size, dims_of, greatest, least, resized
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
    copier = Copier(sizes, Tensor)
    copier.tensors.update(zip(graph.inputs, arguments.values(), strict=True))
    copier.tensors.update({tensor: constant(array, tensor.name) for tensor, array in graph.constants.items()})
    for node in graph.nodes:
        copy = copier.node(node)
        scans = frozenset().union(*(operand.scans for operand in _own(copy.operands)))
        for output in _own(copy.outputs):
            annotate(output, node=copy, scans=scans)
    return _own(copier.copies(graph.outputs))


def _own(tensors: Sequence[ir.Tensor]) -> tuple[Tensor, ...]:
    return cast("tuple[Tensor, ...]", tensors)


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
