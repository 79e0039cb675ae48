"""Grouping nodes into tasks. Any grouping without a cycle is correct; these rules are for speed."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from kernsmith.graph.access import (
    is_contraction,
    is_gather,
    is_map,
    is_one_to_one,
    is_pool,
    is_repeated,
    long_axes,
    points,
)
from kernsmith.graph.rewriting import consumers, reads_of
from kernsmith.graph.updates import as_scatter
from kernsmith.ir.expr import Apply, Op, Read, Tensor, reads, walk
from kernsmith.ir.graph import Graph
from kernsmith.ir.index import Index, flattened
from kernsmith.ir.size import Extent
from kernsmith.ir.stage import Node, Stage

_LARGEST_GROUP = 32


class _Kind(Enum):
    MAPS = auto()
    ROWS = auto()  # Reductions over the same rows, and the maps around them.
    ANCHORED = auto()  # A contraction or a pool, which comes first, and its epilogue.
    CLOSED = auto()


@dataclass(eq=False)
class _Group:
    kind: _Kind
    nodes: list[Node]
    time: int  # Later than that of every group that it reads.
    rows: tuple[Extent, Extent] | None = None  # How many rows are reduced, and their length.


def groups(graph: Graph) -> list[list[Node]]:
    """The nodes of each task, with the tasks and their nodes in dependency order."""
    fusion = _Fusion(graph)
    for node in graph.nodes:
        fusion.add(node)
    for group in fusion.groups():
        fusion.chain(group)
    for group in fusion.groups():
        fusion.trim(group)
    position = {node: count for count, node in enumerate(graph.nodes)}
    return [sorted(group.nodes, key=position.__getitem__) for group in fusion.groups()]


class _Fusion:
    def __init__(self, graph: Graph) -> None:
        self._outputs = frozenset(graph.outputs)
        self._consumers = consumers(graph.nodes)
        self._clock = itertools.count()
        self._owners: dict[Tensor, _Group] = {}
        self._depths: dict[Tensor, int] = {}
        # Which row of its group, or which element of its anchor, each element of a tensor belongs to.
        self._places: dict[Tensor, tuple[Stage, Index]] = {}

    def groups(self) -> list[_Group]:
        return sorted(dict.fromkeys(self._owners.values()), key=lambda group: group.time)

    def add(self, node: Node) -> None:
        """Put a node in the best group that takes it, or in a new one."""
        own = _Group(_Kind.CLOSED, [node], next(self._clock))
        self._owners.update(dict.fromkeys(node.outputs, own))
        depth = 1 + max((self._depths.get(tensor, 0) for tensor in node.operands), default=0)
        self._depths.update(dict.fromkeys(node.outputs, depth))
        if not isinstance(node, Stage) or self._updates_an_input(node):
            return
        if is_map(node):
            own.kind = _Kind.MAPS
        elif is_contraction(node) or is_pool(node):
            own.kind = _Kind.ANCHORED
        else:
            own.kind, own.rows = _Kind.ROWS, (points(node.axes), points(node.reduce_axes))
        place = None
        if own.kind is not _Kind.ANCHORED:
            for hosts in self._options(node, own):
                places = {self._place(access) for access in self._reads_from(node, hosts)} - {None}
                if len(places) <= 1 and all(_is_row(found, node) for found in places) and self._merge([*hosts, own]):
                    place = next(iter(places), None)
                    break
        if node.reducer is not None:
            place = flattened([axis.index for axis in node.axes], node.outputs[0].shape)
        if place is not None:
            self._places.update(dict.fromkeys(node.outputs, (node, place)))

    def _updates_an_input(self, stage: Stage) -> bool:
        """Whether the stage replaces rows of a cache. Left alone, it can be made to do so in place."""
        scatter = as_scatter(stage) if stage.outputs[0] in self._outputs else None
        return scatter is not None and scatter.base not in self._owners

    def _reads_from(self, stage: Stage, hosts: Sequence[_Group]) -> list[Read]:
        return [access for access in reads(*stage.values) if self._owners.get(access.tensor) in hosts]

    def _place(self, access: Read) -> Index | None:
        if access.tensor not in self._places:
            return None
        producer, place = self._places[access.tensor]
        return place.substituted(dict(zip(producer.axes, access.indices, strict=True)))

    def _options(self, stage: Stage, own: _Group) -> Iterator[list[_Group]]:
        """The sets of groups that the stage could join, best first."""
        # The main branch takes a residual sum: its task is then the same in blocks with and without a projection.
        sources = sorted(
            self._sources([own]), key=lambda group: (-self._depths[group.nodes[0].outputs[0]], -group.time)
        )
        fitting = [group for group in sources if self._fits(stage, own, group)]
        anchored, rows, maps = ([g for g in fitting if g.kind is k] for k in (_Kind.ANCHORED, _Kind.ROWS, _Kind.MAPS))
        private = [group for group in maps if self._serves_only(group, own)]
        options = []
        for group in anchored:
            # Maps that read the anchor and are not in its group already do not read it one to one.
            options += [[group, *(other for other in private if group not in self._sources([other]))], [group]]
        options += [[group for group in rows if group.rows == rows[0].rows] + extra for extra in (maps, private)]
        options += [[group] for group in rows + maps]
        return filter(None, options)

    def _fits(self, stage: Stage, own: _Group, group: _Group) -> bool:
        accesses = self._reads_from(stage, [group])
        if group.kind is _Kind.ANCHORED:
            return is_map(stage) and all(is_one_to_one(access, stage) for access in accesses)
        if group.rows is not None:
            count, length = group.rows
            spans_rows = own.rows == group.rows or (own.rows is None and points(stage.axes) == count * length)
            return (spans_rows or own.rows is None) and all(
                is_one_to_one(access, stage)
                or (spans_rows and access.tensor.size == count and access.guard.always and not is_gather(access))
                for access in accesses
            )
        if group.kind is not _Kind.MAPS or len({access.tensor for access in accesses}) < len(accesses):
            return False
        # A slice or a piece of a concatenation is worth taking only if it is then never stored.
        return all(is_one_to_one(access, stage) for access in accesses) or (
            self._serves_only(group, own) and not any(is_repeated(access, stage) for access in accesses)
        )

    def _sources(self, members: Sequence[_Group]) -> list[_Group]:
        found = (self._owners.get(tensor) for group in members for node in group.nodes for tensor in node.operands)
        return [group for group in dict.fromkeys(found) if group is not None and group not in members]

    def _readers(self, nodes: Iterable[Node]) -> set[_Group | None]:
        """The groups that read the nodes' results. None stands for the caller, and for nodes with no group yet."""
        tensors = [tensor for node in nodes for tensor in node.outputs]
        found = {self._owners.get(reader.outputs[0]) for tensor in tensors for reader in self._consumers[tensor]}
        return found if self._outputs.isdisjoint(tensors) else {None, *found}

    def _serves_only(self, group: _Group, reader: _Group) -> bool:
        return self._readers(group.nodes) <= {group, reader}

    def _merge(self, members: Sequence[_Group]) -> bool:
        """Make one group of several, if a time can be found for it between its sources and its readers."""
        nodes = [node for group in members for node in group.nodes]
        if len(nodes) > _LARGEST_GROUP:
            return False
        readers = [group for group in self._readers(nodes) if group is not None and group not in members]
        time = max(group.time for group in (members[:-1] if readers else members))
        if any(group.time >= time for group in self._sources(members)) or any(g.time <= time for g in readers):
            return False
        leader = next((group for group in members if group.kind is not _Kind.MAPS), members[0])
        leader.nodes, leader.time = nodes, time
        self._owners.update({tensor: leader for node in nodes for tensor in node.outputs})
        return True

    def chain(self, second: _Group) -> None:
        """Join to a contraction the softmax whose rows it sums over, and the contraction before that."""
        contraction = second.nodes[0]
        if second.kind is not _Kind.ANCHORED or not is_contraction(contraction):
            return
        for softmax in self._sources([second]):
            if softmax.rows is None or not _is_softmax(softmax.nodes) or not self._serves_only(softmax, second):
                continue
            count, length = softmax.rows
            places = [self._place(access) for access in self._reads_from(contraction, [softmax])]
            if length != points(contraction.reduce_axes) or not places:
                continue
            if any(place is None or not place.variables.isdisjoint(contraction.reduce_axes) for place in places):
                continue
            for first in self._sources([softmax]):
                scores = first.nodes[0]
                is_source = (
                    first.kind is _Kind.ANCHORED and is_contraction(scores) and self._serves_only(first, softmax)
                )
                if is_source and scores.outputs[0].size == count * length:
                    self._move(first.nodes + softmax.nodes, second)
                    second.kind = _Kind.CLOSED
                    return

    def trim(self, group: _Group) -> None:
        """Hand to its only reader each map of an epilogue that would be stored beside its own operands."""
        if group.kind is not _Kind.ANCHORED:
            return
        for node in group.nodes[:0:-1]:
            host, *others = self._readers([node])
            if others or host is None or host.kind not in (_Kind.MAPS, _Kind.ROWS):
                continue
            inner = [other for other in group.nodes if not set(other.outputs).isdisjoint(node.operands)]
            uses = [(r, reader) for reader in self._consumers[node.outputs[0]] for r in reads_of(reader, *node.outputs)]
            is_direct = all(isinstance(reader, Stage) and not is_repeated(access, reader) for access, reader in uses)
            if is_direct and all(self._readers([other]) != {group} for other in inner):
                group.nodes.remove(node)
                self._move([node], host)

    def _move(self, nodes: Sequence[Node], host: _Group) -> None:
        host.nodes += nodes
        self._owners.update({tensor: host for node in nodes for tensor in node.outputs})


def _is_row(place: Index | None, stage: Stage) -> bool:
    """Whether each result of the stage draws on just one row, and a reduction's on a row of its own."""
    return place is None or stage.reducer is None or place.variables == frozenset(long_axes(stage.axes))


def _is_softmax(nodes: Sequence[Node]) -> bool:
    stages = [node for node in nodes if isinstance(node, Stage)]
    values = walk(*(value for stage in stages for value in stage.values))
    has_maximum = any(stage.reducer is not None and stage.reducer.op is Op.MAX for stage in stages)
    return has_maximum and any(isinstance(value, Apply) and value.op is Op.EXP for value in values)
