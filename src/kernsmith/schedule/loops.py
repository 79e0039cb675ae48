"""Primitives that change only loops: split, fuse, reorder, reverse, peel, pad, bind and prefetch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise

from kernsmith.ir.errors import ScheduleError
from kernsmith.ir.expr import (
    Apply,
    Const,
    Expr,
    Memory,
    Op,
    Read,
    apply,
    factors,
    holds,
    made_safe,
    replacing_reads,
    select,
)
from kernsmith.ir.guard import ALWAYS, Guard
from kernsmith.ir.index import Substitution, Var, flattened, unflattened
from kernsmith.ir.inverse import inverted
from kernsmith.ir.program import Binding, Leaf, Loop, Program, Tree, descend, leaves, mapped, rewrapped
from kernsmith.ir.size import ceil_div, product
from kernsmith.schedule.tree import Names, find_leaf, find_loop, read_in, replaced, writers

MAX_DEPTH = 64
MAX_TILE = 2**40  # Positions must fit 64 bits, with the tail that a guard masks.
MAX_LANES = 64
MAX_UNROLL = 1024


def split(program: Program, name: str, *factors: int) -> Program:
    """Make a loop into an outer one and an inner one for each factor. Any factors do: a guard masks the tail."""
    loop, path = find_loop(program, name)
    if not factors or not all(isinstance(factor, int) and factor > 0 for factor in factors):
        raise ScheduleError(f"cannot split {name} by {factors}: give one or more positive integers")
    if len(path) + len(factors) + max(len(inner) for _, inner in descend([loop])) > MAX_DEPTH:
        raise ScheduleError(f"cannot split {name}: loops would nest deeper than the limit of {MAX_DEPTH}")
    if math.prod(factors) > MAX_TILE:
        raise ScheduleError(f"cannot split {name} by {factors}: their product is past the limit of {MAX_TILE:,}")
    _require_serial("split", loop)
    extents = (ceil_div(loop.var.extent, product(factors)), *factors)
    names = Names(program)
    parts = [Var(names.fresh(f"{name}_{level}"), extent) for level, extent in enumerate(extents)]
    position = flattened([part.index for part in parts], extents)
    body = _recounted(
        loop.body,
        {loop.var: position},
        [part for part in parts if part.extent != 1],
        Guard.inside([position], [loop.var.extent]),
    )
    return replaced(program, name, *rewrapped([Loop(part, (), ordered=loop.ordered) for part in parts], *body))


def fuse(program: Program, *names: str) -> Program:
    """Make directly nested loops, given outermost first, into one."""
    loops = [find_loop(program, name)[0] for name in names]
    if not loops or any(outer.body != (inner,) for outer, inner in pairwise(loops)):
        raise ScheduleError(f"cannot fuse {', '.join(names)}: each must hold the next and nothing else")
    _require_serial("fuse", *loops)
    for leaf in leaves(loops[0]):
        if len({loop.var in leaf.reduced for loop in loops if loop.var.extent != 1}) > 1:
            raise ScheduleError(f"cannot fuse {', '.join(names)}: {leaf.name} reduces over only some of them")
    extents = [loop.var.extent for loop in loops]
    name = names[0] + "".join("_" + name.rpartition(".")[2] for name in names[1:])
    fused = Var(Names(program).fresh(name), product(extents))
    values = dict(zip([loop.var for loop in loops], unflattened(fused.index, extents), strict=True))
    body = _recounted(loops[-1].body, values, [fused], ALWAYS)
    return replaced(program, names[0], Loop(fused, body, ordered=any(loop.ordered for loop in loops)))


def _recounted(body: Sequence[Tree], values: Substitution, new: Sequence[Var], guard: Guard) -> tuple[Tree, ...]:
    """The body counted by new variables, which are reduced wherever the old ones were."""

    def change(leaf: Leaf) -> Leaf:
        leaf = leaf.substituted(values)
        reduced = leaf.reduced if leaf.reduced.isdisjoint(values) else leaf.reduced.difference(values).union(new)
        if reduced is leaf.reduced and guard.always:
            return leaf
        return replace(leaf, guard=leaf.guard & guard, reduced=reduced)

    return tuple(mapped(tree, change) for tree in body)


def _require_serial(action: str, *loops: Loop) -> None:
    for loop in loops:
        if loop.binding is not Binding.SERIAL:
            raise ScheduleError(f"cannot {action} {loop.name}: it is already bound as {loop.binding.value}")


def reorder(program: Program, *names: str) -> Program:
    """Put the loops in the given order, outermost first. They must lie on one unbranched nest."""
    if len(set(names)) != len(names):
        raise ScheduleError(f"cannot reorder {', '.join(names)}: a loop is listed twice")
    if len(names) < 2:
        return program
    places = [find_loop(program, name) for name in names]
    innermost, path = max(places, key=lambda place: len(place[1]))
    nest = (*path, innermost)[min(len(path) for _, path in places) :]
    given = [loop for loop, _ in places]
    if any(loop not in nest for loop in given) or any(len(loop.body) > 1 for loop in nest[:-1]):
        raise ScheduleError(f"cannot reorder {', '.join(names)}: they do not lie on one unbranched nest")
    remaining = iter(given)
    order = [next(remaining) if loop in given else loop for loop in nest]
    if [loop for loop in order if loop.ordered] != [loop for loop in nest if loop.ordered]:
        raise ScheduleError(f"cannot reorder: {', '.join(x.name for x in nest if x.ordered)} must run in that order")
    return replaced(program, nest[0].name, *rewrapped(order, *innermost.body))


def reverse(program: Program, name: str) -> Program:
    """Run a loop from its last iteration to its first."""
    loop, _ = find_loop(program, name)
    if loop.ordered:
        raise ScheduleError(f"cannot reverse {name}: its iterations must run in order")
    body = _recounted(loop.body, {loop.var: loop.var.extent - 1 - loop.var.index}, [loop.var], ALWAYS)
    return replaced(program, name, replace(loop, body=body))


def peel(program: Program, name: str) -> Program:
    """Give the iterations at a border or tail code of their own, so that the others test no guard."""
    return replaced(program, name, replace(find_loop(program, name)[0], peeled=True))


def pad(program: Program, stage: str, *names: str) -> Program:
    """Run a stage over the tails of these loops too, instead of testing for them. Where none of their iterations
    has work, it is still skipped.

    Extra elements need room in a staged tensor. Extra terms are for sums of products, whose factors become zero.
    """
    leaf, path = find_leaf(program, stage)
    variables = {find_loop(program, name)[0].var for name in names}
    kept, dropped = leaf.guard.separated(variables)
    elements, terms = dropped.separated(leaf.reduced)
    target, values = leaf.targets[0], leaf.values
    if not elements.always:
        apart = inverted(leaf.indices, list(Read(target, leaf.indices).variables), leaf.indices) is not None
        if target.memory is Memory.GLOBAL or not apart or not Guard.inside(leaf.indices, target.shape).always:
            raise ScheduleError(f"cannot pad {stage}: {target.name} has no room for the tail; use stage_out first")
        carried = len(writers(program, target)) > 1
        if carried and any(loop.ordered and loop.var in elements.variables for loop in path):
            raise ScheduleError(f"cannot pad {stage}: extra steps of a loop that runs in order would change its state")
    if not terms.always:
        if leaf.reducer is None or leaf.reducer.op is not Op.ADD:
            raise ScheduleError(f"cannot pad the reduction of {stage}: it is not a sum")
        values = (reduce(lambda a, b: apply(Op.MUL, a, b), (_zero_unless(terms, f) for f in factors(values[0]))),)
    if dropped.always:
        return program
    # Only the reads that move with the tail can now leave their tensors.
    protect = replacing_reads(lambda r: r if r.variables.isdisjoint(dropped.variables) else made_safe(r))
    padded = replace(leaf, guard=kept & dropped.somewhere(variables), values=values)
    return replaced(program, stage, padded.rewritten(protect))


def _zero_unless(guard: Guard, value: Expr) -> Expr:
    # These keep a zero, so the guard can join the read inside them.
    if isinstance(value, Apply) and value.op in (Op.CAST, Op.BITCAST, Op.AND):
        return replace(value, args=(_zero_unless(guard, value.args[0]), *value.args[1:]))
    return select(holds(guard), value, Const(0, value.dtype))


def bind(program: Program, name: str, kind: str) -> Program:
    """Run a loop as "parallel", "vector", "unrolled", "block", "cluster" or "thread"."""
    loop, _ = find_loop(program, name)
    if kind not in (kinds := [binding.value for binding in Binding]):
        raise ScheduleError(f"cannot bind {name} as {kind!r}: use one of {', '.join(kinds)}")
    if (reason := _obstacle(loop, Binding(kind))) is not None:
        raise ScheduleError(f"cannot bind {name} as {kind}: {reason}")
    return replaced(program, name, replace(loop, binding=Binding(kind)))


def _obstacle(loop: Loop, binding: Binding) -> str | None:
    extent = loop.var.extent
    if loop.ordered and binding not in (Binding.SERIAL, Binding.UNROLLED):
        return "its iterations must run in order"
    if binding in (Binding.PARALLEL, Binding.BLOCK):
        reducing = [leaf.name for leaf in leaves(loop) if loop.var in leaf.reduced]
        return f"{reducing[0]} reduces over it; use factor_reduction first" if reducing else None
    if binding is not Binding.SERIAL:
        if not isinstance(extent, int):
            return f"its extent {extent} is known only at run time; split it first"
        if extent > (limit := MAX_LANES if binding is Binding.VECTOR else MAX_UNROLL):
            return f"its extent {extent} is above {limit}; split it first"
    return None


def prefetch(program: Program, name: str, tensor: str, outer: str) -> Program:
    """Fetch the panel of a tensor that follows the one an outer loop is at, a little in each iteration of this loop.

    Spread out like this, weights come in from memory while the arithmetic goes on.
    """
    loop, path = find_loop(program, name)
    found = next((candidate for candidate in read_in(loop) if candidate.name == tensor), None)
    if found is None or find_loop(program, outer)[0] not in path:
        raise ScheduleError(
            f"cannot prefetch {tensor!r} for {outer}: name a tensor read in {name}, and a loop around it"
        )
    return replaced(program, name, replace(loop, prefetched=(*loop.prefetched, (found, outer))))
