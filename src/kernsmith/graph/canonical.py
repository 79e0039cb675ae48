"""Tasks in canonical form, and the key under which their schedules are stored."""

from __future__ import annotations

import re
from collections.abc import Container, Sequence
from dataclasses import replace

from kernsmith.graph.access import is_contraction, is_map
from kernsmith.graph.rewriting import producers, rewritten, sizes_of
from kernsmith.graph.shapes import with_plain_shapes
from kernsmith.ir.copier import Copier
from kernsmith.ir.dtype import DType
from kernsmith.ir.expr import Apply, Expr, Op, Read, Rewriter, Tensor, reads, replacing_reads
from kernsmith.ir.graph import Task
from kernsmith.ir.index import Var
from kernsmith.ir.printer import Printer, digest
from kernsmith.ir.size import Dim
from kernsmith.ir.stage import Node, Recurrence, Stage

_TYPE = re.compile(rf"\b(?:{'|'.join(map(str, DType))})\b")
_NUMBER = re.compile(r"(?<![\w$.])\d[\d.]*(?:e[+-]?\d+)?")
_ROLE = re.compile(r"^(?:constant|input)\b", re.MULTILINE)


def with_operands_sorted(nodes: Sequence[Node], constants: Container[Tensor]) -> list[Node]:
    """The nodes with the larger side of a map's sums and products first: `a + b` and `b + a` are one task."""
    defined = producers(nodes)

    def rank(value: Expr) -> tuple[int, ...]:
        tensors = [access.tensor for access in reads(value)]
        return sum(t in defined for t in tensors), sum(t not in constants for t in tensors), len(tensors)

    def rule(node: Expr) -> Expr:
        if isinstance(node, Apply) and node.op in (Op.ADD, Op.MUL) and rank(node.args[0]) < rank(node.args[1]):
            return replace(node, args=node.args[::-1])
        return node

    ordering = Rewriter(rule)
    return [rewritten(node, ordering) if is_map(node) else node for node in nodes]


def with_factors_apart(nodes: Sequence[Node]) -> tuple[list[Node], dict[Tensor, Tensor]]:
    """The nodes with an input of its own for each read in a contraction, and the buffer that each such input is.

    Schedules copy and pack operands by name, and attention may read all three of its own from one buffer.
    """
    defined = producers(nodes)
    twins: dict[Tensor, Tensor] = {}

    def apart(access: Read) -> Expr:
        if access.tensor in defined:
            return access
        twin = Tensor(access.tensor.name, access.tensor.shape, access.dtype)
        twins[twin] = access.tensor
        return replace(access, tensor=twin)

    return [rewritten(node, replacing_reads(apart)) if is_contraction(node) else node for node in nodes], twins


def canonical(task: Task) -> Task:
    """The task with plain shapes, and with fresh tensors and axes whose names depend on its structure alone."""
    task = with_plain_shapes(task)
    tensors: dict[Tensor, Tensor] = {}
    inner = [s for node in task.nodes if isinstance(node, Recurrence) for s in node.starts + node.steps]
    for position, tensor in enumerate([*task.inputs, *(t for node in (*task.nodes, *inner) for t in node.outputs)]):
        letter = "w" if tensor in task.constant else "x" if position < len(task.inputs) else "s"
        tensors[tensor] = Tensor(f"{letter}{position}", tensor.shape, tensor.dtype)
    return Task(
        task.name,
        tuple(tensors[tensor] for tensor in task.inputs),
        tuple(tensors[tensor] for tensor in task.outputs),
        tuple(_Renamer(node, tensors).node(node) for node in task.nodes),
        frozenset(tensors[tensor] for tensor in task.constant),
    )


class _Renamer(Copier):
    """Copies one node, naming its axes by position."""

    def __init__(self, node: Node, tensors: dict[Tensor, Tensor]) -> None:
        super().__init__({})
        self.tensors = tensors
        stages = node.starts + node.steps if isinstance(node, Recurrence) else ()
        spatial = [axis for part in (node, *stages) for axis in part.axes]
        reduced = [axis for part in (node, *stages) if isinstance(part, Stage) for axis in part.reduce_axes]
        ordered = [node.step] if isinstance(node, Recurrence) else []
        for letter, axes in (("i", spatial), ("r", reduced), ("t", ordered)):
            self._vars.update({axis: Var(f"{letter}{n}", axis.extent) for n, axis in enumerate(dict.fromkeys(axes))})


def task_sizes(task: Task) -> tuple[Dim, ...]:
    """The run-time sizes that a task depends on."""
    return tuple(dict.fromkeys(dim for node in task.nodes for dim in sizes_of(node)))


def _text(task: Task) -> str:
    constants = [tensor for tensor in task.inputs if tensor in task.constant]
    text = Printer(anonymous=True).function(task.inputs, constants, task.nodes, task.outputs)
    return f"{text} in place" if task.in_place else text


def task_key(task: Task) -> str:
    """A digest of a task's structure, shapes, types and which inputs are constant, but of no name or weight."""
    return digest(_text(task) + " frugal" * task.frugal + " dense" * task.dense)


def key_parts(task: Task) -> dict[str, str]:
    """Digests of the parts of a key, to say how two tasks differ. The anchor is a task's first contraction."""
    text = anchor = _text(task)
    if (stage := next(filter(is_contraction, task.nodes), None)) is not None:
        anchor = _text(replace(task, inputs=stage.operands, outputs=stage.outputs, nodes=(stage,)))
    return {
        "structure": digest(_structure(text)),
        "shapes": digest(" ".join(_NUMBER.findall(text))),
        "types": digest(" ".join(_TYPE.findall(text))),
        "constant inputs": digest(" ".join(_ROLE.findall(text))),
        "anchor": digest(anchor),
        "anchor structure": digest(_structure(anchor)),
    }


def _structure(text: str) -> str:
    return _NUMBER.sub("#", _TYPE.sub("type", _ROLE.sub("input", text)))
