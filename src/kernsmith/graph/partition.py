"""From a graph to the calls of distinct tasks that compute it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from kernsmith.graph.access import is_map, points
from kernsmith.graph.canonical import canonical, task_key, task_sizes, with_factors_apart, with_operands_sorted
from kernsmith.graph.channel_groups import with_groups_in_rows, with_groups_unfolded
from kernsmith.graph.checks import with_checks, without_settled_checks
from kernsmith.graph.density import has_dense_weights
from kernsmith.graph.fusion import groups
from kernsmith.graph.growth import frugal_tasks
from kernsmith.graph.inlining import with_maps_inlined
from kernsmith.graph.integers import with_integer_products
from kernsmith.graph.layouts import with_layouts
from kernsmith.graph.masks import with_masks_streamable
from kernsmith.graph.precision import with_precision
from kernsmith.graph.ranges import Range, ranges_of
from kernsmith.graph.reciprocals import with_reciprocals
from kernsmith.graph.rewriting import consumers, copying, producers, without_dead_code
from kernsmith.graph.scales import with_factors_hoisted, with_scales_folded
from kernsmith.graph.siblings import with_siblings_joined
from kernsmith.graph.simplify import simplified
from kernsmith.ir.errors import Error
from kernsmith.ir.expr import Read, Tensor
from kernsmith.ir.graph import Graph, Task
from kernsmith.ir.index import flattened
from kernsmith.ir.size import greatest, least
from kernsmith.ir.stage import Node, Scatter
from kernsmith.lang import Module
from kernsmith.runtime.plan import Check
from kernsmith.runtime.system import physical_bytes
from kernsmith.targets import Target
from kernsmith.targets.hardware import Cpu

PASSES = (
    with_masks_streamable,
    with_factors_hoisted,
    with_scales_folded,
    with_reciprocals,
    with_siblings_joined,
)
_LARGEST_ON_A_GPU = 2**38


@dataclass(frozen=True)
class Call:
    """One use of a task, on the model's buffers. Each has the size, not always the shape, of the task's tensor."""

    task: Task
    arguments: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    only: Range | None = None  # The run-time sizes at which the call is made, if not all.


@dataclass(frozen=True, eq=False)
class Partition:
    """A model as calls in order. Inputs and outputs are distinct tensors, with the user's names and shapes."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    constants: Mapping[Tensor, NDArray[Any]]
    calls: tuple[Call, ...]
    checks: tuple[Check, ...] = ()
    aliases: tuple[tuple[int, int], ...] = ()  # The positions of an output and an input that are the same memory.

    @cached_property
    def tasks(self) -> tuple[Task, ...]:
        return tuple(dict.fromkeys(call.task for call in self.calls))


def partition(graph: Graph, target: Target | str, precision: str | None = None) -> Partition:
    """Run every pass over a graph, and cut it into tasks."""
    if not isinstance(graph, Graph):
        raise Error(f"expected a module, from ks.function, ks.from_onnx or the like, not {type(graph).__name__}")
    inputs, outputs = _interface(graph)
    return _partition(graph, inputs, outputs, Target.of(target), precision)


def whole(task: Task, graph: Graph | None, target: Target) -> Partition:
    """The model whose first call is a task just as it is, for a schedule made by hand. Range checks follow it.

    The task is all of the graph. With no graph, all its inputs are arguments.
    """
    if graph is None:
        graph, task = Graph(task.inputs, task.outputs, task.nodes), replace(task, constant=frozenset())
    inputs, outputs = _interface(graph)
    refuse_oversized((*inputs, *outputs), target)
    checks = _partition(graph, inputs, (), target, None)
    buffers = dict(zip(graph.inputs, inputs, strict=True))
    call = Call(task, tuple(buffers.get(tensor, tensor) for tensor in task.inputs), outputs)
    return Partition(
        inputs,
        outputs,
        {**graph.constants, **checks.constants},
        (call, *checks.calls),
        checks.checks,
        own_aliases(task, graph.inputs),
    )


def own_aliases(task: Task, inputs: Sequence[Tensor]) -> tuple[tuple[int, int], ...]:
    """The aliases of a model that is just this task, and has these of its inputs."""
    return tuple((0, inputs.index(node.base)) for node in task.nodes if task.in_place and isinstance(node, Scatter))


def _partition(
    graph: Graph, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...], target: Target, precision: str | None
) -> Partition:
    """The calls that read `inputs` and write `outputs`. With no outputs, only the range checks are left."""
    graph, checks = with_checks(without_dead_code(graph), bool(outputs))
    given = dict(zip(graph.inputs, inputs, strict=True))
    graph = with_integer_products(simplified(graph), target.hardware)
    for step in PASSES:
        graph = step(graph)
    graph = with_precision(graph, precision, target.hardware)
    graph, checks = without_settled_checks(graph, checks)
    graph = with_groups_in_rows(with_layouts(with_groups_unfolded(_with_own_outputs(graph))))
    buffers = given | dict(zip(graph.outputs, (*outputs, *(check.flag for check in checks)), strict=True))

    readers = consumers(graph.nodes)
    returned = frozenset(graph.outputs)
    calls = []
    for group in groups(graph):
        members = set(group)
        defined = (tensor for node in group for tensor in node.outputs)
        results = [tensor for tensor in defined if tensor in returned or not members.issuperset(readers[tensor])]
        call = calling(_name_of(group), with_maps_inlined(group, results), results, graph.constants)
        arguments, stored = (tuple(buffers.get(t, t) for t in listed) for listed in (call.arguments, call.results))
        ranges = ranges_of(call.task) if isinstance(target.hardware, Cpu) else []
        parts = [Call(each.narrowed(call.task), arguments, stored, only=each) for each in ranges]
        calls += parts or [Call(call.task, arguments, stored)]
    refuse_oversized((*inputs, *(tensor for call in calls for tensor in call.results)), target)
    shared = _within_memory(sharing_tasks(calls), graph)
    if isinstance(target.hardware, Cpu) and target.hardware.has_spare_adders:
        shared = _with_density(shared, graph)
    return Partition(inputs, outputs, graph.constants, shared, tuple(checks))


def _with_density(calls: Sequence[Call], graph: Graph) -> tuple[Call, ...]:
    """A task is dense if the weights of all its calls are."""
    dense = {call.task: replace(call.task, dense=True) for call in calls}
    for call in calls:
        given = zip(call.task.inputs, call.arguments, strict=True)
        constants = {own: graph.constants[tensor] for own, tensor in given if own in call.task.constant}
        if call.task in dense and not has_dense_weights(call.task, constants):
            del dense[call.task]
    return tuple(replace(call, task=dense.get(call.task, call.task)) for call in calls)


def _within_memory(calls: Sequence[Call], graph: Graph) -> tuple[Call, ...]:
    weights = {tensor for call in calls for tensor in call.arguments if tensor in graph.constants}
    tasks = list(dict.fromkeys(call.task for call in calls))
    chosen = frugal_tasks(tasks, sum(graph.constants[tensor].nbytes for tensor in weights))
    frugal = {task: replace(task, frugal=True) for task in chosen}
    return tuple(replace(call, task=frugal.get(call.task, call.task)) for call in calls)


def _interface(graph: Graph) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """Fresh tensors for a graph's inputs and outputs, under the names that its user knows."""
    module = graph if isinstance(graph, Module) else Module(graph.inputs, graph.outputs, graph.nodes)
    inputs, outputs = (
        tuple(Tensor(name, tensor.shape, tensor.dtype) for name, tensor in zip(names, tensors, strict=True))
        for names, tensors in ((module.input_names, graph.inputs), (module.output_names, graph.outputs))
    )
    return inputs, outputs


def calling(name: str, nodes: Sequence[Node], results: Sequence[Tensor], constants: Mapping[Tensor, Any]) -> Call:
    """The call of a canonical task that runs the nodes."""
    defined = producers(nodes)
    nodes, twins = with_factors_apart(with_operands_sorted(nodes, constants))
    inputs = tuple(dict.fromkeys(t for node in nodes for t in node.operands if t not in defined))
    known = {tensor for tensor in inputs if twins.get(tensor, tensor) in constants}
    for node in nodes:
        # What folding left must not be run at compile time after all, for it is large, an output or sized at run time.
        if all(twins.get(tensor, tensor) in constants for tensor in node.operands):
            known.difference_update(node.operands)
    task = Task(name, inputs, tuple(results), tuple(nodes), frozenset(known))
    return Call(canonical(task), tuple(twins.get(tensor, tensor) for tensor in inputs), tuple(results))


def sharing_tasks(calls: Sequence[Call]) -> tuple[Call, ...]:
    """The calls with one task object for those that differ only in names, weighted and uniquely named."""
    keys = [(task_key(call.task), task_sizes(call.task)) for call in calls]
    weights = Counter(keys)
    tasks: dict[Hashable, Task] = {}
    taken: set[str] = set()
    for key, call in zip(keys, calls, strict=True):
        if key not in tasks:
            name = call.task.name
            while name in taken:
                name = f"{name}_{len(tasks)}"
            taken.add(name)
            tasks[key] = replace(call.task, name=name, weight=weights[key])
    return tuple(replace(call, task=tasks[key]) for key, call in zip(keys, calls, strict=True))


def refuse_oversized(tensors: Iterable[Tensor], target: Target) -> None:
    limit = physical_bytes() if isinstance(target.hardware, Cpu) else _LARGEST_ON_A_GPU
    for tensor in tensors:
        if (size := least(tensor.size) * tensor.dtype.bytes) > limit:
            raise Error(
                f"{tensor.name!r} of shape {tensor.shape} takes {size:,} bytes, more than the memory limit of "
                f"{limit:,} bytes: use smaller shapes"
            )


def _name_of(group: Sequence[Node]) -> str:
    names = list(dict.fromkeys(node.outputs[0].name for node in group))
    parts = [name for name in names if not any(name.startswith(f"{other}.") for other in names)]
    return parts[0] if len(parts) == 1 else "_".join(["fused", *parts])


def _with_own_outputs(graph: Graph) -> Graph:
    """Have each output written by a node, and only once. One that merely reshapes a result is that result."""
    makers = producers(graph.nodes)
    claimed = set(graph.outputs)
    outputs: dict[Tensor, None] = {}
    copies: list[Node] = []
    for tensor in graph.outputs:
        source = _reshaped_from(makers.get(tensor))
        if tensor not in outputs and source is not None and source in makers and source not in claimed:
            claimed.add(tensor := source)
        elif tensor in outputs or tensor not in makers:
            original, tensor = tensor, Tensor("copy", tensor.shape, tensor.dtype)
            copies += [copying(original, tensor)] * (greatest(tensor.size) > 0)
        outputs[tensor] = None
    return without_dead_code(replace(graph, outputs=tuple(outputs), nodes=(*graph.nodes, *copies)))


def _reshaped_from(node: Node | None) -> Tensor | None:
    if is_map(node) and isinstance(access := node.values[0], Read) and access.guard.always:
        address = flattened([axis.index for axis in node.axes], node.outputs[0].shape)
        if access.tensor.size == points(node.axes) and flattened(access.indices, access.tensor.shape) == address:
            return access.tensor
    return None
