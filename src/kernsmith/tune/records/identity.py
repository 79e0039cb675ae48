"""Says which task a record belongs to, and how alike two tasks are."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from kernsmith.graph import key_parts, task_key
from kernsmith.ir.graph import Task, operation_count
from kernsmith.ir.size import typical
from kernsmith.ir.stage import Stage
from kernsmith.tune.records.record import TuningRecord


@dataclass(frozen=True)
class Identity:
    """A task's key, its `family` (the structure of its main computation) and that computation's `extents`."""

    key: str
    family: str
    extents: tuple[int, ...]
    parts: Mapping[str, str] = field(compare=False)

    @staticmethod
    def of(source: Task | TuningRecord) -> Identity:
        if isinstance(source, TuningRecord):
            return Identity(source.task_key, source.family, source.extents, source.parts)
        parts = key_parts(source)
        main = max(source.nodes, key=operation_count)
        axes = main.axes + main.reduce_axes if isinstance(main, Stage) else main.axes
        extents = tuple(typical(axis.extent) for axis in axes)
        operands = " ".join(f"{'constant ' * (t in source.constant)}{t.dtype}" for t in main.operands)
        return Identity(task_key(source), parts["anchor structure"], extents, {**parts, "operands": operands})

    def ratios(self, other: Identity) -> Sequence[float]:
        """By how many doublings each extent differs; infinite if the tasks are not of one family."""
        if self.family != other.family or len(self.extents) != len(other.extents):
            return [math.inf]
        return [abs(math.log2(max(a, 1) / max(b, 1))) for a, b in zip(self.extents, other.extents, strict=True)]

    def distance(self, other: Identity) -> float:
        """The doublings between the two shapes, and one more for each other part of the key that differs."""
        others = ("structure", "types", "constant inputs")
        return sum(self.ratios(other)) + sum(self.parts.get(name) != other.parts.get(name) for name in others)
