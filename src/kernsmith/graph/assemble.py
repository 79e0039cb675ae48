"""Building a partition's tasks, and joining their launches into one plan."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from kernsmith.build import build
from kernsmith.graph.linking import Built, linked
from kernsmith.graph.partition import Partition, refuse_oversized
from kernsmith.ir.graph import Task
from kernsmith.ir.program import Program, leaves
from kernsmith.ir.stage import Scatter
from kernsmith.runtime.plan import Plan
from kernsmith.targets import Target
from kernsmith.targets.local_cpu import usable_threads


def assemble(model: Partition, target: Target, chosen: Mapping[Task, tuple[Program, str]]) -> Plan:
    """The plan that runs a model, given each task's program and where that came from."""
    variants = list(dict.fromkeys((call.task, call.in_place) for call in model.calls))

    def built(number: int) -> Built:
        task, in_place = variants[number]
        program, origin = chosen[task]
        artifact = build(_without_copy(program, task) if in_place else program, target, f"kernel{number}")
        refuse_oversized(artifact.workspace, target)
        return Built(artifact, origin)

    with ThreadPoolExecutor(usable_threads()) as pool:
        kernels = dict(zip(variants, pool.map(built, range(len(variants))), strict=True))
    return linked(model, target.hardware, kernels)


def _without_copy(program: Program, task: Task) -> Program:
    """A scatter's program less the nests that copy its base, which is the only use that it has for it."""
    (scatter,) = task.nodes
    assert isinstance(scatter, Scatter)
    body = (
        tree
        for tree in program.body
        if not all(any(access.tensor is scatter.base for access in leaf.reads) for leaf in leaves(tree))
    )
    return replace(program, body=tuple(body))
