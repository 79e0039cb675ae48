"""`Schedule`: a program under construction, with the trace of how it was made."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias, TypeVar, cast

from kernsmith.ir.errors import Error, ScheduleError
from kernsmith.ir.graph import Graph, Task
from kernsmith.ir.index import Var
from kernsmith.ir.program import Leaf, Program
from kernsmith.ir.trace import Call, Decision, Plain, Trace, plain
from kernsmith.schedule import distribution, hardware, loops, memory, placement, rewrite, streaming
from kernsmith.schedule.initial import unscheduled
from kernsmith.schedule.tree import find_leaf, find_loop
from kernsmith.targets import Target

Decide: TypeAlias = Callable[[str, tuple[Plain, ...]], Plain]
Option = TypeVar("Option")

PRIMITIVES: dict[str, Callable[..., Program]] = {
    primitive.__name__: primitive
    for primitive in cast(
        list[Callable[..., Program]],
        [
            *(loops.split, loops.fuse, loops.reorder, loops.reverse, loops.peel, loops.pad, loops.bind, loops.prefetch),
            *(placement.inline, placement.compute_at, placement.consume_at, distribution.distribute),
            *(memory.stage_in, memory.stage_out, memory.set_layout, memory.factor_reduction),
            *(streaming.stream_reduction, rewrite.rewrite),
            *(hardware.stage_factor, hardware.spill, hardware.use_atom, hardware.pipeline, hardware.specialise_warps),
        ],
    )
}


class Schedule:
    """Schedules a task, or a whole module as one task. Stages and loops go by name: print the schedule to see them.

    Each method applies the primitive of its name, or raises `ScheduleError` and changes nothing.
    """

    def __init__(
        self, module_or_task: Task | Graph, target: Target | str = "cpu", decide: Decide | None = None
    ) -> None:
        if not isinstance(module_or_task, Task | Graph):
            raise Error(f"expected a task, or a module from ks.function, not {type(module_or_task).__name__}")
        self.graph = module_or_task if isinstance(module_or_task, Graph) else None
        self.task = _as_task(module_or_task) if isinstance(module_or_task, Graph) else module_or_task
        self.target = Target.of(target)
        self.program = unscheduled(self.task)
        self.departures = 0  # Decisions that left their default, those of abandoned attempts included.
        self._decide = decide
        self._steps: list[Decision | Call] = []

    @property
    def trace(self) -> Trace:
        return Trace(tuple(self._steps))

    @property
    def stages(self) -> list[str]:
        return [leaf.name for leaf in self.program.leaves]

    def stage(self, name: str) -> Leaf:
        return find_leaf(self.program, name)[0]

    def loops(self, stage: str) -> list[str]:
        """The loops around a stage, outermost first."""
        return [loop.name for loop in find_leaf(self.program, stage)[1]]

    def counter(self, loop: str) -> Var:
        """A loop's variable, which has its extent."""
        return find_loop(self.program, loop)[0].var

    def binding(self, loop: str) -> str:
        return find_loop(self.program, loop)[0].binding.value

    def choose(self, name: str, options: Sequence[Option]) -> Option:
        """A decision that tuning may change. List the options best first: the first is the default."""
        offered = {plain(option): option for option in options}
        if not offered:
            raise ScheduleError(f"the decision {name!r} has no options")
        taken = {step.name for step in self._steps if isinstance(step, Decision)}
        name = next(unique for n in range(len(taken) + 1) if (unique := f"{name}_{n}" if n else name) not in taken)
        value = self._decide(name, tuple(offered)) if self._decide else next(iter(offered))
        if value not in offered:
            raise ScheduleError(f"{value!r} is not among the options for {name!r}")
        self.departures += value != next(iter(offered))
        self._steps.append(Decision(name, value, tuple(offered)))
        return offered[value]

    def replay(self, trace: Trace) -> None:
        """Apply every step of a trace."""
        for step in trace.steps:
            if isinstance(step, Decision):
                self._steps.append(step)
                continue
            try:
                inspect.signature(PRIMITIVES[step.primitive]).bind(self.program, *step.arguments)
                self._apply(PRIMITIVES[step.primitive], *step.arguments)
            except (KeyError, TypeError) as error:
                raise ScheduleError(f"cannot replay {step}: it is no call of a primitive") from error

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Keep the steps taken inside only if none of them is refused."""
        program, count = self.program, len(self._steps)
        with suppress(ScheduleError):
            yield
            return
        self.program = program
        del self._steps[count:]

    def _apply(self, primitive: Callable[..., Program], *arguments: Any) -> list[str]:
        """Returns the names of the new loops and stages, in program order."""
        before, call = self.program, Call(primitive.__name__, tuple(map(plain, arguments)))
        self.program = primitive(before, *call.arguments)
        self._steps.append(call)
        return [name for name in self.program.places if name not in before.places]

    def split(self, loop: str, *factors: int) -> list[str]:
        """Returns the outer loop, then one loop for each factor."""
        return self._apply(loops.split, loop, *factors)

    def fuse(self, *names: str) -> str:
        return names[0] if len(names) == 1 else self._apply(loops.fuse, *names)[0]

    def reorder(self, *names: str) -> None:
        self._apply(loops.reorder, *names)

    def reverse(self, loop: str) -> None:
        self._apply(loops.reverse, loop)

    def peel(self, loop: str) -> None:
        self._apply(loops.peel, loop)

    def pad(self, stage: str, *names: str) -> None:
        self._apply(loops.pad, stage, *names)

    def bind(self, loop: str, kind: str) -> None:
        self._apply(loops.bind, loop, kind)

    def prefetch(self, loop: str, tensor: str, outer: str) -> None:
        self._apply(loops.prefetch, loop, tensor, outer)

    def inline(self, stage: str) -> None:
        self._apply(placement.inline, stage)

    def compute_at(self, stage: str, at: str, into: str | None = None) -> None:
        self._apply(placement.compute_at, stage, at, into)

    def consume_at(self, stage: str, at: str) -> None:
        self._apply(placement.consume_at, stage, at)

    def distribute(self, loop: str) -> None:
        self._apply(distribution.distribute, loop)

    def stage_in(
        self,
        stage: str,
        operand: str | int,
        at: str | None,
        into: str | None = None,
        by: Sequence[str] | None = None,
        converted: bool | str = False,
    ) -> str:
        """Returns the stage that makes the copy."""
        return self._apply(memory.stage_in, stage, operand, at, into, by, converted)[-1]

    def stage_out(self, stage: str, at: str | None, into: str | None = None) -> str:
        """Returns the stage that copies the result out."""
        return self._apply(memory.stage_out, stage, at, into)[-1]

    def factor_reduction(self, stage: str, over: Sequence[str], at: str | None = None, into: str | None = None) -> str:
        """Returns the stage that combines the partial results."""
        return self._apply(memory.factor_reduction, stage, over, at, into)[-1]

    def set_layout(self, stage: str, order: Sequence[int], padding: int = 0, swizzle: int = 0) -> None:
        self._apply(memory.set_layout, stage, order, padding, swizzle)

    def stream_reduction(self, stage: str, size: int, narrow: bool = False) -> str:
        """Returns the loop over blocks of terms."""
        created = self._apply(streaming.stream_reduction, stage, size, narrow)
        return next(name for name in created if getattr(self.program.places[name][0], "ordered", False))

    def rewrite(self, stage: str, rule: str) -> list[str]:
        """Returns the new stages. The one that defines the original tensor keeps its name."""
        return [name for name in self._apply(rewrite.rewrite, stage, rule) if name in self.stages]

    def stage_factor(self, stage: str, position: int, at: str, by: Sequence[str]) -> str:
        """Returns the stage that fills the buffer."""
        return self._apply(hardware.stage_factor, stage, position, at, by)[-1]

    def spill(self, stage: str) -> None:
        self._apply(hardware.spill, stage)

    def use_atom(self, stage: str, atom: str) -> None:
        self._apply(hardware.use_atom, stage, atom)

    def pipeline(self, loop: str, stages: int) -> None:
        self._apply(hardware.pipeline, loop, stages)

    def specialise_warps(self, loop: str, warps: int = 1) -> None:
        self._apply(hardware.specialise_warps, loop, warps)

    def __repr__(self) -> str:
        return repr(self.program)


def _as_task(graph: Graph) -> Task:
    defined = {tensor for node in graph.nodes for tensor in node.outputs}
    if len(set(graph.outputs)) != len(graph.outputs) or not defined.issuperset(graph.outputs):
        raise Error("a module is scheduled by hand only if each output is computed, and listed once")
    name = graph.outputs[0].name if graph.outputs else "main"
    return Task(name, (*graph.inputs, *graph.constants), graph.outputs, graph.nodes, frozenset(graph.constants))
