"""Primitives that use a device's own machinery: stage_factor, spill, use_atom, pipeline and specialise_warps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kernsmith.ir.errors import ScheduleError
from kernsmith.ir.expr import Memory, Op, Read, Tensor, factors, reads
from kernsmith.ir.index import ZERO, Index, Var
from kernsmith.ir.program import Binding, Leaf, Loop, Path, Program, rewrapped
from kernsmith.schedule.loops import bind
from kernsmith.schedule.memory import staged_value, with_tensors
from kernsmith.schedule.tree import Names, find_leaf, find_loop, readers, replaced, writers
from kernsmith.targets.atoms import ATOMS, Axis, Product, operand_of
from kernsmith.targets.dots import DOTS, dot_operands

MAX_STAGES = 16


def stage_factor(program: Program, stage: str, position: int, at: str, loops: Sequence[str]) -> Program:
    """Compute one factor of a product into shared memory in each iteration of `at`, in the type that atoms take.

    The buffer has one axis for each of the loops, and stays unwritten where the stage is masked.
    """
    leaf, _ = find_leaf(program, stage)
    operands = factors(leaf.values[0])
    if position not in range(len(operands)) or not reads(operands[position]):
        raise ScheduleError(f"{stage} has no factor {position!r} that reads a tensor")
    return staged_value(program, leaf, operand_of(operands[position])[0], at, Memory.SHARED.value, loops, sparse=True)


def spill(program: Program, stage: str) -> Program:
    """Move a stage's tensors from shared to global memory, with a copy for each independent run of their loops."""
    leaf, _ = find_leaf(program, stage)
    if leaf.targets[0].memory is not Memory.SHARED or leaf.targets[0].swizzle:
        raise ScheduleError(f"cannot spill {stage}: its tensor is not in shared memory, or is swizzled")
    users = [*readers(program, leaf.targets), *writers(program, leaf.targets[0])]
    paths = [program.places[user.name][1] for user in users]
    runs = [loop.var for loop in paths[0] if not loop.ordered and all(loop in path for path in paths)]
    moved = {t: Tensor(t.name, (*(var.extent for var in runs), *t.shape), t.dtype) for t in leaf.targets}
    prefix = tuple(var.index for var in runs)
    return with_tensors(program, moved, lambda indices: (*prefix, *indices))


def use_atom(program: Program, stage: str, atom: str) -> Program:
    """Run a stage's innermost loops as one instruction. A target with no instructions of its own runs the loops.

    For a product they are its rows, columns and terms, and become the threads and registers that hold its result:
    follow with `stage_out` into registers. For a copy they are its vector or, for "tma", its box. For a processor's
    dot product they are the terms in a word, unrolled, and then the lanes.
    """
    leaf, path = find_leaf(program, stage)
    if atom not in ATOMS and atom not in DOTS:
        some = "mma.float16", "wgmma.n64.float16", "cp.async", "tma", *DOTS
        raise ScheduleError(f"there is no atom {atom!r}; try {', '.join(some)}")
    if leaf.atom is not None:
        raise ScheduleError(f"{stage} already uses the atom {leaf.atom}")
    if atom in DOTS:
        dot_operands(leaf, path, DOTS[atom])
        program = bind(bind(program, path[-2].name, "unrolled"), path[-1].name, "vector")
        return replaced(program, stage, replace(leaf, atom=atom))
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


def specialise_warps(program: Program, name: str, warps: int = 1) -> Program:
    """Give the bulk copies inside a loop to one more warp, which does nothing else and so is never held up.

    A second warp takes the copies of constants, and starts on them while the kernel before this one still runs.
    """
    if warps not in (1, 2):
        raise ScheduleError(f"cannot give the copies in {name} to {warps!r} warps: use 1 or 2")
    return replaced(program, name, replace(find_loop(program, name)[0], specialised=warps))
