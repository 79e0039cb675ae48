"""Moving constant scales out of the way of sums of products: behind them, or into their weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kernsmith.graph.access import is_contraction, is_map, is_one_to_one, is_small, multiplicands
from kernsmith.graph.rewriting import (
    consumers,
    defining,
    inlining,
    producers,
    product_of,
    rewritten,
    sizes_of,
    spliced,
    without_dead_code,
)
from kernsmith.graph.simplify import simplified
from kernsmith.ir.expr import Apply, Const, Expr, Op, Read, Tensor, apply, factors, reads, replacing_reads, substituted
from kernsmith.ir.graph import Graph
from kernsmith.ir.index import Index, Var
from kernsmith.ir.reference import fold
from kernsmith.ir.stage import Node, Stage

# Moving a larger scale could overflow where the model does not.
_LARGEST_SCALE = 2.0**32


@dataclass(frozen=True)
class _Affine:
    """`access * scale + shift`, where the scale and the shift read only constants."""

    access: Read
    scale: Expr
    shift: Expr


def with_factors_hoisted(graph: Graph) -> Graph:
    """Multiply a sum of products by its scalar factors once, those of the maps just before it included."""
    makers, readers = producers(graph.nodes), consumers(graph.nodes)

    def opened(access: Read) -> Expr:
        maker = makers.get(access.tensor)
        if is_map(maker) and access.guard.always and len(readers[access.tensor]) == 1:
            scale, rest = _scalar_apart(maker.values[0])
            if scale != 1 and len(rest) == 1 and isinstance(rest[0], Read):
                return maker.value_at(access)
        return access

    nodes: list[Node] = []
    for node in graph.nodes:
        if is_contraction(node) and (result := node.outputs[0]).dtype.is_float:
            scale, rest = _scalar_apart(replacing_reads(opened)(node.values[0]))
            if scale != 1 and abs(scale) < _LARGEST_SCALE:
                total = Tensor(result.name, result.shape, result.dtype)
                nodes.append(replace(node, outputs=(total,), values=(product_of(rest),)))
                access = Read(total, tuple(axis.index for axis in node.axes))
                node = Stage((result,), node.axes, (apply(Op.MUL, access, Const(scale, result.dtype)),))
        nodes.append(node)
    return without_dead_code(replace(graph, nodes=tuple(nodes)))


def _scalar_apart(value: Expr) -> tuple[float, list[Expr]]:
    """The product of an expression's scalar factors and signs, and its other factors."""
    scale, rest = 1.0, []
    pending = factors(value)
    while pending:
        match factor := pending.pop(0):
            case Const(number) | Apply(Op.CAST, (Const(number),)):
                scale *= number
            case Apply(Op.NEG, (inner,)):
                scale, pending = -scale, factors(inner) + pending
            case _:
                rest.append(factor)
    return scale, rest


def with_scales_folded(graph: Graph) -> Graph:
    """Fold a constant scale for each channel into the weights before it, as for batch norm, leaving one addition."""
    readers = consumers(graph.nodes)
    for tensor in graph.outputs:
        readers[tensor] = []
    replacements: dict[Node, Sequence[Node]] = {}
    for node in graph.nodes:
        if is_contraction(node):
            replacements.update(_folding(node, graph, readers))
    return simplified(spliced(graph, replacements)) if replacements else graph


def _folding(contraction: Stage, graph: Graph, readers: Mapping[Tensor, list[Node]]) -> dict[Node, Sequence[Node]]:
    """New nodes for a contraction and for the last of the affine maps after it, if those scale it."""
    (result,) = contraction.outputs
    weights = [
        factor
        for factor in multiplicands(contraction)
        # A shared weight would be stored twice, and a narrow one would be rounded twice.
        if isinstance(factor, Read) and factor.tensor in graph.constants and len(readers[factor.tensor]) == 1
    ]
    if not weights or not result.dtype.is_float:
        return {}
    weight = weights[-1]
    uses = sum(access.tensor is weight.tensor for f in factors(contraction.values[0]) for access in reads(f))
    if uses > 1 or weight.fill != 0:
        return {}

    chain: list[Stage] = []
    best: tuple[int, _Affine, Stage] | None = None
    last = Stage((result,), contraction.axes, (Read(result, tuple(axis.index for axis in contraction.axes)),))
    while len(following := readers[last.outputs[0]]) == 1 and is_map(stage := following[0]):
        last = rewritten(stage, inlining(last))
        affine = _as_affine(last.values[0], result, graph) if is_small(last.values[0]) else None
        if affine is None or not is_one_to_one(affine.access, stage):
            break
        if (scale := _scale_of(weight, contraction, affine, graph)) is None:
            break
        chain.append(stage)
        if affine.scale != Const(1, result.dtype):
            best = len(chain), affine, scale
    if best is None:
        return {}

    length, affine, scale = best
    end = chain[length - 1]
    scaled = Tensor(weight.tensor.name, weight.tensor.shape, weight.dtype)
    scaling = defining(scaled, lambda at: apply(Op.MUL, Read(weight.tensor, at), scale.value_at(Read(scaled, at))))
    shift = Tensor(f"{end.outputs[0].name}.shift", end.outputs[0].shape, result.dtype)
    total = apply(Op.ADD, affine.access, Read(shift, tuple(axis.index for axis in end.axes)))
    redirect = replacing_reads(lambda access: replace(access, tensor=scaled) if access == weight else access)
    return {
        contraction: [scaling, rewritten(contraction, redirect)],
        end: [Stage((shift,), end.axes, (affine.shift,)), replace(end, values=(total,))],
    }


def _as_affine(value: Expr, result: Tensor, graph: Graph) -> _Affine | None:
    def is_constant(part: Expr) -> bool:
        return all(access.tensor in graph.constants for access in reads(part))

    match value:
        case Read(tensor) if tensor is result:
            return _Affine(value, Const(1, value.dtype), Const(0, value.dtype))
        case Apply(Op.ADD | Op.MUL as op, (first, second)) if is_constant(first):
            varying, constant = second, first
        case Apply(Op.ADD | Op.SUB | Op.MUL | Op.DIV as op, (first, second)) if is_constant(second):
            varying, constant = first, second
        case _:
            return None
    if (inner := _as_affine(varying, result, graph)) is None:
        return None
    scale = apply(op, inner.scale, constant) if op in (Op.MUL, Op.DIV) else inner.scale
    return _Affine(inner.access, scale, apply(op, inner.shift, constant))


def _scale_of(weight: Read, contraction: Stage, affine: _Affine, graph: Graph) -> Stage | None:
    """The scale for each element of the weight, if each has just one and none is huge."""
    axes = tuple(Var(f"i{position}", extent) for position, extent in enumerate(weight.tensor.shape))
    on_weight = {index.var: axis for index, axis in zip(weight.indices, axes, strict=True) if index.var}
    places: dict[Var, Index] = {}
    for index, axis in zip(affine.access.indices, contraction.axes, strict=True):
        if index.var is not None and axis in on_weight and on_weight[axis].extent == axis.extent:
            places[index.var] = on_weight[axis].index
    if not affine.scale.variables.issubset(places):
        return None
    value = substituted(affine.scale, places)
    channels = tuple(axis for axis in axes if axis in value.variables)
    table = Stage((Tensor("scale", tuple(axis.extent for axis in channels), value.dtype),), channels, (value,))
    if sizes_of(table):
        return None
    (scales,) = fold([table], {tensor: graph.constants[tensor] for tensor in table.operands}, table.outputs)
    return Stage((weight.tensor,), axes, (value,)) if (np.abs(scales) < _LARGEST_SCALE).all() else None
