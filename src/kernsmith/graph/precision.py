"""Narrowing the operands of contractions, where the user allows it."""

from __future__ import annotations

from dataclasses import replace

from kernsmith.graph.access import is_contraction, multiplicands
from kernsmith.graph.rewriting import defining, product_of
from kernsmith.graph.simplify import simplified
from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import Error
from kernsmith.ir.expr import Apply, Expr, Op, Read, Tensor, cast, factors
from kernsmith.ir.graph import Graph
from kernsmith.ir.stage import Node

# Rounding to tf32 gains nothing without an instruction that takes it, so it leaves float32 as it is.
_OPERAND_TYPES = {None: None, "tf32": None, "bfloat16": DType.BFLOAT16, "float16": DType.FLOAT16}


def with_precision(graph: Graph, precision: str | None) -> Graph:
    """The graph with the float32 operands of its contractions rounded. Their sums stay in float32."""
    if not isinstance(precision, str | None) or precision not in _OPERAND_TYPES:
        raise Error(f"unknown precision {precision!r}: use 'tf32', 'bfloat16' or 'float16', or leave it out")
    if (half := _OPERAND_TYPES[precision]) is None:
        return graph
    nodes: list[Node] = []

    def narrowed(factor: Expr) -> Expr:
        match factor:
            case Read(source):
                # A stage of its own, so that a weight is stored narrow and an activation is written so.
                narrow = Tensor(str(half), source.shape, half)
                nodes.append(defining(narrow, lambda indices: cast(Read(source, indices), half)))
                return cast(replace(factor, tensor=narrow), DType.FLOAT32)
            case Apply(Op.CAST, (value,)) if value.dtype.is_half:
                return factor
        return cast(cast(factor, half), DType.FLOAT32)

    for node in graph.nodes:
        if is_contraction(node) and node.outputs[0].dtype is DType.FLOAT32:
            operands = multiplicands(node)
            terms = [narrowed(factor) if factor in operands else factor for factor in factors(node.values[0])]
            node = replace(node, values=(product_of(terms),))
        nodes.append(node)
    return simplified(replace(graph, nodes=tuple(nodes)))
