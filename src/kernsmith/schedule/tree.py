"""Finding the parts of a program by name, and replacing them."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace

from kernsmith.ir.errors import ScheduleError
from kernsmith.ir.expr import Memory, Tensor
from kernsmith.ir.index import Var
from kernsmith.ir.names import NameSupply
from kernsmith.ir.program import Leaf, Loop, Path, Program, Tree, leaves


def find_loop(program: Program, name: str) -> tuple[Loop, Path]:
    node, path = program.places.get(name, (None, ()))
    if not isinstance(node, Loop):
        known = [name for name, (node, _) in program.places.items() if isinstance(node, Loop)]
        raise ScheduleError(f"there is no loop {name!r}; the loops are {', '.join(known)}")
    return node, path


def find_leaf(program: Program, name: str) -> tuple[Leaf, Path]:
    node, path = program.places.get(name, (None, ()))
    if not isinstance(node, Leaf):
        raise ScheduleError(f"there is no stage {name!r}; the stages are {', '.join(x.name for x in program.leaves)}")
    return node, path


def parted(leaf: Leaf, path: Path, at: str | None) -> tuple[Path, Path]:
    """The loops around a leaf down to and including `at`, and those inside. None stands for the top level."""
    names = [loop.name for loop in path]
    if at is not None and at not in names:
        raise ScheduleError(f"{leaf.name} is not inside a loop {at!r}; it is inside {', '.join(names)}")
    depth = 0 if at is None else names.index(at) + 1
    return path[:depth], path[depth:]


def own_nest(leaf: Leaf, path: Path) -> tuple[Path, Path]:
    """The loops that a leaf shares, and the nest that is still its own: one loop for each axis, as in a stage."""
    if (nest := leaf.own_nest(path)) is None:
        raise ScheduleError(f"the loops of {leaf.name} are already changed: place a stage before scheduling its loops")
    return path[: len(path) - len(nest)], nest


def readers(program: Program, tensors: Container[Tensor]) -> list[Leaf]:
    return [leaf for leaf in program.leaves if any(access.tensor in tensors for access in leaf.reads)]


def writers(program: Program, tensor: Tensor) -> list[Leaf]:
    return [leaf for leaf in program.leaves if tensor in leaf.targets]


def written_in(*trees: Tree) -> set[Tensor]:
    return {tensor for leaf in leaves(*trees) for tensor in leaf.targets}


def read_in(*trees: Tree) -> set[Tensor]:
    return {access.tensor for leaf in leaves(*trees) for access in leaf.reads}


def replaced(program: Program, name: str, *new: Tree) -> Program:
    """The program with `new` in place of the named loop or leaf. A loop left empty goes too."""
    old, path = program.places[name]
    for loop in reversed(path):
        body = _spliced(loop.body, old, new)
        old, new = loop, (replace(loop, body=body),) if body else ()
    return replace(program, body=_spliced(program.body, old, new))


def _spliced(body: tuple[Tree, ...], old: Tree, new: Sequence[Tree]) -> tuple[Tree, ...]:
    position = body.index(old)
    return (*body[:position], *new, *body[position + 1 :])


class Names(NameSupply):
    """Hands out names that no loop, stage or tensor of a program has."""

    def __init__(self, program: Program | None = None) -> None:
        super().__init__([*program.places, *(t.name for t in written_in(*program.body))] if program else ())

    def copies(self, stage: str, variables: Sequence[Var]) -> dict[Var, Var]:
        """Loop counters for a new stage, named after the given ones."""
        return {var: Var(self.fresh(f"{stage}.{var.name.rpartition('.')[2]}"), var.extent) for var in variables}


def memory_at(at: str | None, memory: str | None) -> Memory:
    """A new tensor's memory: global at the top level, and never inside a loop, whose iterations may be parallel."""
    allowed = [Memory.GLOBAL] if at is None else [Memory.SHARED, Memory.REGISTER]
    for candidate in allowed:
        if memory in (None, candidate.value):
            return candidate
    place = "at the top level" if at is None else "inside a loop"
    raise ScheduleError(f"a tensor {place} is in {' or '.join(m.value for m in allowed)} memory, not {memory!r}")
