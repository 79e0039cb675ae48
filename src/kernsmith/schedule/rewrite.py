"""The primitive that replaces a stage with equivalent ones, and its table of rules."""

from __future__ import annotations

from collections.abc import Callable, Set

from kernsmith.ir.errors import ScheduleError
from kernsmith.ir.expr import Tensor
from kernsmith.ir.program import Program
from kernsmith.ir.stage import Stage
from kernsmith.schedule.initial import nests
from kernsmith.schedule.pairing import paired
from kernsmith.schedule.split_precision import split_precision
from kernsmith.schedule.tree import Names, find_leaf, own_nest, replaced
from kernsmith.schedule.winograd import winograd

# Given a stage and the tensors that are known when compiling, a rule gives stages of which the last defines the
# original's tensor, or None where the structure does not match.
RULES: dict[str, Callable[[Stage, Set[Tensor]], list[Stage] | None]] = {
    "winograd2": lambda stage, _: winograd(stage, tile=2),
    "winograd4": lambda stage, _: winograd(stage, tile=4),
    "paired": paired,
    "split_precision": lambda stage, _: split_precision(stage),
}


def rewrite(program: Program, stage: str, rule: str) -> Program:
    """Replace a top-level stage by the equivalent stages that a rule gives."""
    leaf, path = find_leaf(program, stage)
    shared, nest = own_nest(leaf, path)
    if rule not in RULES:
        raise ScheduleError(f"there is no rule {rule!r}; the rules are {', '.join(RULES)}")
    stages = None if shared or not leaf.guard.always else RULES[rule](leaf.as_stage(nest), program.constant)
    if stages is None:
        raise ScheduleError(f"the rule {rule} does not match {stage}")
    names = Names(replaced(program, stage))
    return replaced(program, nest[0].name if nest else stage, *(tree for new in stages for tree in nests(new, names)))
