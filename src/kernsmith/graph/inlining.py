"""Tidying the stages of one task: maps that are used once disappear into their readers."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from kernsmith.graph.access import is_contraction, is_map, is_repeated, is_small
from kernsmith.graph.rewriting import inlining, reads_of, rewritten
from kernsmith.ir.expr import Tensor
from kernsmith.ir.stage import Node, Stage


def with_maps_inlined(nodes: Sequence[Node], kept: Collection[Tensor]) -> list[Node]:
    """Inline each map that is not `kept` and is read once, by anything but a contraction."""
    later: list[Node] = []
    for node in reversed(nodes):
        readers = [reader for reader in later if node.outputs[0] in reader.operands]
        if is_map(node) and node.outputs[0] not in kept and len(readers) == 1:
            (reader,) = readers
            access, *others = reads_of(reader, node.outputs[0])
            if isinstance(reader, Stage) and not (others or is_contraction(reader) or is_repeated(access, reader)):
                merged = rewritten(reader, inlining(node))
                if all(map(is_small, merged.values)):
                    later[later.index(reader)] = merged
                    continue
        later.append(node)
    return later[::-1]
