"""Turns the nest of a product atom into its instruction, the loads of its operands and the waits for its result."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kernsmith.ir.errors import ScheduleError
from kernsmith.ir.expr import Expr, Memory, Read, factors, substituted
from kernsmith.ir.guard import Guard
from kernsmith.ir.index import Index, Var
from kernsmith.ir.kernel import Role
from kernsmith.ir.program import Binding, Leaf, Loop, Path, Tree, leaves, rewrapped
from kernsmith.lower.gpu.effects import Issue, instruction, ordering
from kernsmith.lower.gpu.operands import Matrix, Operand, described, loaded
from kernsmith.targets.atoms import ATOMS, Axis, Copy, Product, operand_of


@dataclass(frozen=True)
class Expansion:
    """Trees to put before some loops, in place of one, and after another."""

    before: dict[Loop, Sequence[Tree]]
    instead: dict[Loop, Sequence[Tree]]
    after: dict[Loop, Sequence[Tree]]


class _Registers(tuple[str, ...]):
    """Prints as a list in braces, and gives single registers by number."""

    def __format__(self, spec: str) -> str:
        return f"{{{', '.join(self)}}}"


def product(leaf: Leaf, path: Path, atom: Product) -> Expansion:
    outer, threads, term, slots = _nest(leaf, path, atom)
    inside = {loop.var for loop in (*threads, term, *slots)}
    guard = _atom_guard(leaf, inside, {loop.var for loop in path if loop.binding is Binding.THREAD})
    # Operands are loaded once for all the unrolled atoms around; a synchronous atom's, for one step of terms.
    count = len(outer)
    while count and _joins_batch(outer[count - 1], leaf, atom):
        count -= 1
    outer, batch = outer[:count], outer[count:]
    left, right = _operands(leaf, atom, threads, term, slots, batch, guard)

    places = itertools.product(*(map(Index.of, range(digit.extent)) for digit in atom.result.slots))
    result = Read(leaf.targets[0], leaf.indices)
    results = [(Role.UPDATED, substituted(result, dict(zip([x.var for x in slots], p, strict=True)))) for p in places]
    work = rewrapped([*batch, *threads], _instruction(leaf, atom, results, left, right, guard))

    span = path[next(n for n, loop in enumerate(path) if loop.var in leaf.reduced) :]
    assert leaf.reducer is not None
    start = Leaf(leaf.name, leaf.targets, leaf.indices, leaf.initial or leaf.reducer.identities)
    start = replace(start, guard=guard.separated(leaf.reduced)[0])
    whole = (*batch, *threads)[0]
    span = span if span[0] not in (*batch, term) else path[path.index(whole) :]
    before: dict[Loop, Sequence[Tree]] = {
        span[0]: rewrapped([Loop(x.var, (), x.binding) for x in span if x.var not in leaf.reduced], start)
    }
    if atom.right is not None:
        return Expansion(before, {whole: (*left.loads, *right.loads, *work)}, {})

    def pinned(loops: Sequence[Loop], operands: Sequence[tuple[Role, Expr]], guard: Guard) -> tuple[Tree, ...]:
        """No instruction, but the compiler moves no use of these registers past it."""
        pin = instruction(leaf.name, "", operands, leaf.targets, guard.somewhere({loop.var for loop in batch}))
        return rewrapped([*loops, *threads], replace(pin, together=True))

    launch = ordering("wgmma.fence.sync.aligned;"), *work, ordering("wgmma.commit_group.sync.aligned;")
    spatial, wait = [loop for loop in batch if loop.var not in leaf.reduced], "wgmma.wait_group.sync.aligned {};"
    if not left.loads and (ring := _overlapped(leaf, outer)) is not None:
        # The products of one turn run on while those of the next are issued.
        lag = replace(ordering(wait.format(1)), lagging=True)
        settle = rewrapped(outer[outer.index(ring) + 1 :], *pinned(spatial, results, start.guard))
        return Expansion(before, {whole: (*launch, lag)}, {ring: (ordering(wait.format(0)), *settle)})
    pins = pinned(spatial, results, guard)
    ready = *left.loads, *(pinned(batch, left.operands, guard) if left.loads else ()), *pins
    return Expansion(before, {whole: (*ready, *launch, ordering(wait.format(0)), *pins)}, {})


def _nest(leaf: Leaf, path: Path, atom: Product) -> tuple[Path, Path, Loop, Path]:
    """The loops outside the atom, and its own over threads, terms and slots."""
    threads, slots = atom.result
    wanted = [*(d.extent for d in threads), atom.shape[2], *(d.extent for d in slots)]
    outer, nest = path[: -len(wanted)], path[-len(wanted) :]
    intact = [loop.var.extent for loop in nest] == wanted and all(len(loop.body) == 1 for loop in nest)
    if not intact or any((loop.binding is Binding.THREAD) != (n < len(threads)) for n, loop in enumerate(nest)):
        raise ScheduleError(f"the loops of the atom of {leaf.name} were changed after use_atom")
    if leaf.targets[0].memory is not Memory.REGISTER:
        raise ScheduleError(f"the atom of {leaf.name} adds to registers: use stage_out into them")
    if any(x.var in leaf.reduced and x.binding in (Binding.THREAD, Binding.CLUSTER) for x in path):
        raise ScheduleError(f"the atom of {leaf.name} cannot reduce across threads: use factor_reduction first")
    return outer, nest[: len(threads)], nest[len(threads)], nest[len(threads) + 1 :]


def _atom_guard(leaf: Leaf, inside: set[Var], threads: set[Var]) -> Guard:
    """Where the atom runs. Its masked elements are computed too: they are never read, and no other depends on them."""
    elements, terms = leaf.guard.separated(leaf.reduced)
    if not terms.variables.isdisjoint(inside | threads):
        raise ScheduleError(f"the atom of {leaf.name} cannot skip terms: pad its reduction before staging operands")
    if not Guard.inside(leaf.indices, leaf.targets[0].shape).always:
        raise ScheduleError(f"the registers of {leaf.name} have no room for its atom: use stage_out after use_atom")
    return elements.somewhere(inside | threads) & terms


def _joins_batch(loop: Loop, leaf: Leaf, atom: Product) -> bool:
    unrolled = loop.binding is Binding.UNROLLED and len(loop.body) == 1
    return unrolled and (atom.right is None or loop.var not in leaf.reduced)


def _operands(
    leaf: Leaf, atom: Product, threads: Path, term: Loop, slots: Path, batch: Path, guard: Guard
) -> tuple[Operand, Operand]:
    axes = {Axis.ROW: Var("row", atom.shape[0]), Axis.COLUMN: Var("column", atom.shape[1]), Axis.TERM: term.var}
    digits = zip((*threads, *slots), (*atom.result.threads, *atom.result.slots), strict=True)
    places = {loop.var: axes[digit.axis].index // digit.step % digit.extent for loop, digit in digits}
    values = [substituted(operand_of(factor)[0], places) for factor in factors(leaf.values[0])]
    if axes[Axis.COLUMN] in values[0].variables or axes[Axis.ROW] in values[1].variables:
        values.reverse()
    left, right = (
        Matrix(leaf.name, value, axes[axis], term.var)
        for value, axis in zip(values, (Axis.ROW, Axis.COLUMN), strict=True)
    )
    guard = guard.somewhere({loop.var for loop in batch})
    if atom.right is not None:
        return loaded(left, atom.left, batch, guard), loaded(right, atom.right, batch, guard)
    if (second := described(right, batch)) is None:
        raise ScheduleError(f"{atom.name} needs the columns of {leaf.name} in shared memory, in swizzled panels")
    return described(left, batch) or loaded(left, atom.left, batch, guard), second


def _instruction(
    leaf: Leaf, atom: Product, results: Sequence[tuple[Role, Expr]], left: Operand, right: Operand, guard: Guard
) -> Issue:
    operands = [*results, *left.operands, *right.operands]
    numbers = iter(f"%{n}" for n in range(len(operands)))
    texts: dict[str, object] = {"result": _Registers(itertools.islice(numbers, len(results)))}
    setup = ""
    for side, operand in (("left", left), ("right", right)):
        texts[side] = own = _Registers(itertools.islice(numbers, len(operand.operands)))
        if operand.descriptor:
            setup, texts[side] = setup + operand.descriptor.format(name=side, address=own[0], low=own[1]), side
    transposed = "".join(f", {int(operand.transposed)}" for operand in (left, right) if operand.descriptor)
    text = atom.text.format(**texts, transposed=transposed)
    issue = instruction(leaf.name, f"{{ {setup}{text} }}" if setup else text, operands, leaf.targets, guard)
    return replace(issue, values=(*issue.values, *left.reach, *right.reach), together=True, asynchronous=bool(setup))


def _overlapped(leaf: Leaf, outer: Path) -> Loop | None:
    """The pipelined loop around the atom, if all else in it is bulk copies."""
    ring = next((loop for loop in reversed(outer) if loop.binding is not Binding.THREAD), None)
    if ring is None or ring.stages < 2 or ring.var not in leaf.reduced:
        return None
    atoms = (ATOMS.get(other.atom or "") for other in leaves(ring) if other is not leaf)
    return ring if all(isinstance(atom, Copy) and atom.bulk for atom in atoms) else None
