"""Scheduled modules: a model's calls, with a loop program for each of its tasks."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from kernsmith.graph import Partition
from kernsmith.ir.expr import Tensor
from kernsmith.ir.graph import Task
from kernsmith.ir.printer import Printer
from kernsmith.ir.program import Program
from kernsmith.targets import Target


@dataclass(frozen=True, eq=False, repr=False)
class ScheduledModule:
    """What `apply_database` gives and `compile` takes. Two are equal if they differ only in names."""

    model: Partition
    target: Target
    precision: str | None
    programs: Mapping[Task, tuple[Program, str]]  # Each with its origin.

    def _main(self, printer: Printer, names: Mapping[Task, str]) -> Iterator[str]:
        def listed(tensors: tuple[Tensor, ...]) -> str:
            return ", ".join(map(printer.name, tensors))

        yield from (f"input {printer.tensor(tensor)}" for tensor in self.model.inputs)
        yield from (f"constant {printer.tensor(tensor)}" for tensor in self.model.constants)
        for call in self.model.calls:
            yield f"{listed(call.results)} = {names[call.task]}({listed(call.arguments)})"
        yield f"return {listed(self.model.outputs)}"

    def __repr__(self) -> str:
        names = {task: task.name if task.name.isprintable() else repr(task.name) for task in self.programs}
        sections = {
            f"task {names[task]} ({origin})": repr(program) for task, (program, origin) in self.programs.items()
        }
        sections[f"main for {self.target}"] = "\n".join(self._main(Printer(), names))
        return "\n\n".join(f"{title}:\n{textwrap.indent(body, '  ')}" for title, body in sections.items())

    def _structure(self) -> list[str]:
        main = self._main(Printer(anonymous=True), {task: str(number) for number, task in enumerate(self.programs)})
        return [self.target.key, *main, *(Printer(anonymous=True).program(p) for p, _ in self.programs.values())]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ScheduledModule) or self._structure() != other._structure():
            return False
        pairs = zip(self.model.constants.values(), other.model.constants.values(), strict=True)
        return all(mine is theirs or mine.tobytes() == theirs.tobytes() for mine, theirs in pairs)

    def __hash__(self) -> int:
        return hash((self.target.key, len(self.model.calls)))
