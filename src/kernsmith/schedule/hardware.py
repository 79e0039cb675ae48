"""Primitives that use a GPU's own machinery: stage_factor, use_atom, pipeline and specialise_warps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kernsmith.ir.errors import ScheduleError
from kernsmith.ir.expr import Memory, Op, Read, Rewriter, Tensor, factors, made_safe, reads
from kernsmith.ir.index import ZERO, Index, Var
from kernsmith.ir.program import Binding, Leaf, Loop, Path, Program, nested, rewrapped
from kernsmith.ir.size import ceil_div, divide
from kernsmith.schedule.tree import Names, find_leaf, find_loop, parted, replaced, written_in
from kernsmith.targets.atoms import ATOMS, Axis, Product, operand_of

MAX_STAGES = 16
PANEL_ROWS = 8  # Tensor cores read rows in groups of this many.


def stage_factor(program: Program, stage: str, position: int, at: str, loops: Sequence[str], panel: int = 0) -> Program:
    """Compute one factor of a sum of products into shared memory in each iteration of `at`, before it is widened.

    The buffer has one axis for each of the loops, and stays unwritten where the stage is masked. With `panel`, the
    last axis is cut into runs of that length, and the last two axes are stored one panel of runs after another.
    """
    leaf, path = find_leaf(program, stage)
    _, inner = parted(leaf, path, at)
    operands = factors(leaf.values[0])
    if leaf.reducer is None or leaf.reducer.op is not Op.ADD or position not in range(len(operands)):
        raise ScheduleError(f"{stage} has no factor {position!r}: it must be a sum of products")
    value, _ = operand_of(operands[position])
    variables, inside = [find_loop(program, loop)[0].var for loop in loops], {loop.var for loop in inner}
    if not value.variables & inside <= set(variables) <= inside or len(set(variables)) != len(variables):
        used = [loop.name for loop in inner if loop.var in value.variables]
        raise ScheduleError(f"cannot stage a factor of {stage} by {loops}: list the loops {used} in some order")
    first = inner[0] if inner else leaf
    if any(access.tensor in written_in(first) for access in reads(value)):
        raise ScheduleError(f"cannot stage a factor of {stage} outside {first.name}, in which it is made")
    if panel and (len(variables) < 2 or panel < 0 or divide(variables[-1].extent, panel)[1] != 0):
        raise ScheduleError(f"cannot stage by {loops} in panels of {panel}: that must divide the last of two loops")

    names = Names(program)
    name = names.fresh(f"{stage}_factor{position}")
    counters = names.copies(name, variables)
    axes, indices = list(counters.values()), [var.index for var in variables]
    places = {old: new.index for old, new in counters.items()}
    shape = [axis.extent for axis in axes]
    if panel:
        panels, axes[-1] = Var(names.fresh(f"{name}.panel"), axes[-1].extent // panel), Var(axes[-1].name, panel)
        places[variables[-1]] = panels.index * panel + axes[-1].index
        axes.insert(-2, panels)
        indices[-2:] = [indices[-1] // panel, indices[-2], indices[-1] % panel]
        shape[-2:] = [panels.extent, ceil_div(shape[-2], PANEL_ROWS) * PANEL_ROWS, panel]
    buffer = Tensor(name, tuple(shape), value.dtype, Memory.SHARED)
    others = inside - set(variables)
    # Conditions on the other loops may be what keeps the factor's reads inside their tensors.
    safe = made_safe(value) if leaf.guard.separated(others)[1].variables & value.variables else value
    filler = Leaf(name, (buffer,), (), (safe,), leaf.guard.somewhere(others)).substituted(places)
    filler = replace(filler, indices=tuple(axis.index for axis in axes))
    staged = Rewriter(lambda node: Read(buffer, tuple(indices)) if node == value else node)
    program = replaced(program, stage, replace(leaf, values=tuple(map(staged, leaf.values))))
    return replaced(program, first.name, *nested(axes, filler), program.places[first.name][0])


def use_atom(program: Program, stage: str, atom: str) -> Program:
    """Run a stage's innermost loops as one instruction. A target with no instructions of its own runs the loops.

    For a product they are its rows, columns and terms, and become the threads and registers that hold its result:
    follow with `stage_out` into registers. For a copy they are its vector or, for "tma", its box.
    """
    leaf, path = find_leaf(program, stage)
    if atom not in ATOMS:
        raise ScheduleError(f"there is no atom {atom!r}; try 'mma.float16', 'wgmma.n64.float16', 'cp.async' or 'tma'")
    if leaf.atom is not None:
        raise ScheduleError(f"{stage} already uses the atom {leaf.atom}")
    if isinstance(found := ATOMS[atom], Product):
        return _as_product(program, replace(leaf, atom=atom), path[-3:], found)
    value = leaf.values[0]
    plain = leaf.reducer is None and isinstance(value, Read) and value.fill == 0 and not value.children
    if not plain or leaf.targets[0].memory is not Memory.SHARED or leaf.reads[0].tensor.memory is not Memory.GLOBAL:
        raise ScheduleError(f"cannot use {atom} for {stage}: it must copy from global to shared memory, filling zeros")
    return replaced(program, stage, replace(leaf, atom=atom))


def _as_product(program: Program, leaf: Leaf, nest: Path, atom: Product) -> Program:
    refusal = f"cannot use {atom.name} for {leaf.name}"
    operands = factors(leaf.values[0])
    if (
        leaf.reducer is None
        or leaf.reducer.op is not Op.ADD
        or [operand_of(f)[1] for f in operands] != [atom.dtype] * 2
    ):
        raise ScheduleError(f"{refusal}: it must sum products of two {atom.dtype} factors")
    own = all(len(loop.body) == 1 and loop.binding is Binding.SERIAL and not loop.ordered for loop in nest)
    if not own or tuple(loop.var.extent for loop in nest) != atom.shape:
        raise ScheduleError(f"{refusal}: its innermost loops must be serial, with the extents {atom.shape}")
    row, column, term = (loop.var for loop in nest)
    if leaf.reduced & {row, column, term} != {term} or any({row, column} <= f.variables for f in operands):
        raise ScheduleError(f"{refusal}: its innermost loops must be the rows, the columns and the terms")

    names = Names(program)
    digits = (*atom.result.threads, *atom.result.slots)
    counters = [Var(names.fresh(f"{leaf.name}.{digit.axis.value}"), digit.extent) for digit in digits]
    places: dict[Var, Index] = {row: ZERO, column: ZERO}
    for digit, counter in zip(digits, counters, strict=True):
        places[row if digit.axis is Axis.ROW else column] += counter.index * digit.step
    threads = [Loop(counter, (), Binding.THREAD) for counter in counters[: len(atom.result.threads)]]
    slots = [Loop(counter, (), Binding.UNROLLED) for counter in counters[len(threads) : -1]]
    loops = [*threads, nest[-1], *slots, Loop(counters[-1], (), Binding.VECTOR)]
    return replaced(program, nest[0].name, *rewrapped(loops, leaf.substituted(places)))


def pipeline(program: Program, name: str, stages: int) -> Program:
    """Let the copies into shared memory that open a loop's body run ahead of the rest, through a ring of buffers."""
    loop, _ = find_loop(program, name)
    if loop.binding is not Binding.SERIAL or not isinstance(stages, int) or not 1 <= stages <= MAX_STAGES:
        raise ScheduleError(f"cannot pipeline {name}: it must be serial, with 1 to {MAX_STAGES} stages")
    return replaced(program, name, replace(loop, stages=stages))


def specialise_warps(program: Program, name: str) -> Program:
    """Give the bulk copies inside a loop to one more warp, which does nothing else and so is never held up."""
    return replaced(program, name, replace(find_loop(program, name)[0], specialised=True))
