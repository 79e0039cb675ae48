"""Divides a task's stages into groups that become one kernel each, by structure alone. The same for every target."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from kernsmith.ir.expr import Apply, Op, Tensor, walk
from kernsmith.ir.index import Var
from kernsmith.ir.inverse import inverted
from kernsmith.ir.program import Leaf, Program, leaves
from kernsmith.ir.size import typical
from kernsmith.schedule import Schedule
from kernsmith.schedule.tree import readers, writers
from kernsmith.spaces.nest import IRREGULAR, Nest, size

MAX_INLINED_NODES = 150
MAX_COMPOSED_TERMS = 50_000
MAX_ROWLESS_POINTS = 1 << 16  # Stages with no axis in common share a kernel only while one worker is enough.
FREE = (Op.CAST, Op.BITCAST, Op.SELECT)


@dataclass(frozen=True)
class Group:
    """A root stage, with the stages computed inside its `rows` and the maps that take over its result.

    Each producer makes one slice for each point of the rows: `axes[stage][n]` is the axis of the stage's tensor that
    follows `rows[n]`. Producers and epilogue are in program order.
    """

    root: str
    rows: tuple[Var, ...]
    producers: tuple[str, ...]
    axes: dict[str, tuple[int, ...]]
    epilogue: tuple[str, ...]


@dataclass(frozen=True)
class Recurrent:
    """A nest that is already shared by several stages: the loops over its independent runs, and the stages."""

    runs: tuple[Var, ...]
    stages: tuple[str, ...]


def inline_maps(schedule: Schedule) -> None:
    """Inline each map for which that repeats no real work. Maps of constants go too: their inputs stay packed."""
    for name in schedule.stages:
        leaf, program = schedule.stage(name), schedule.program
        users = readers(program, leaf.targets)
        if leaf.reducer is not None or leaf.targets[0] in program.outputs:
            continue
        nodes = list(walk(*leaf.values))
        free = all(node.op in FREE for node in nodes if isinstance(node, Apply))
        constant = bool(leaf.reads) and all(access.tensor in program.constant for access in leaf.reads)
        # In a recurrence, the map runs again in each iteration of the loops that it shares with its users.
        uses = sum(
            size(loop.var for loop in program.places[user.name][1] if loop not in program.places[name][1])
            for user in users
            for access in user.reads
            if access.tensor in leaf.targets
        )
        once = uses <= typical(leaf.targets[0].size) or _rejoins(program, leaf, users)
        largest = max((len(list(walk(*user.values))) for user in users), default=0)
        # One index is written into each digit of another, so a chain of reshapes grows exponentially.
        composed = _index_length(leaf) * max(map(_index_length, users), default=0)
        if (free or constant or once) and len(nodes) + largest <= MAX_INLINED_NODES and composed <= MAX_COMPOSED_TERMS:
            with schedule.attempt():
                schedule.inline(name)


def _index_length(leaf: Leaf) -> int:
    return max((sum(1 for index in access.indices for _ in index.extents()) for access in leaf.reads), default=0)


def _rejoins(program: Program, leaf: Leaf, users: list[Leaf]) -> bool:
    """Whether only maps of the leaf's own size read it, and all end in one: inlined there, it is computed once."""
    ends, pending = set(), list(users)
    seen = set(pending)
    while pending:
        user = pending.pop()
        if user.reducer is not None or user.targets[0].size != leaf.targets[0].size:
            return False
        following = readers(program, user.targets)
        if user.targets[0] in program.outputs or any(other.reducer is not None for other in following):
            ends.add(user)
        else:
            pending += [other for other in following if other not in seen]
            seen.update(following)
    single = all(sum(access.tensor in leaf.targets for access in user.reads) == 1 for user in users)
    return len(ends) == 1 and single


def groups(schedule: Schedule) -> list[Group | Recurrent]:
    """The groups of all stages that run at call time, last first."""
    program = schedule.program
    found: list[Group | Recurrent] = []
    free: list[Leaf] = []
    for tree in program.body:
        if len(inside := leaves(tree)) > 1:
            runs = program.places[inside[0].name][1]
            runs = runs[: next(depth + 1 for depth, loop in enumerate(runs) if len(loop.body) > 1)]
            found.append(Recurrent(tuple(loop.var for loop in runs), tuple(leaf.name for leaf in inside)))
        elif tree not in program.prepared:
            free += inside
    while free:
        root, epilogue = _anchor(schedule, free)
        free = [leaf for leaf in free if leaf is not root and leaf not in epilogue]
        rows, axes = _producers(schedule, root, epilogue, free)
        producers = tuple(leaf.name for leaf in free if leaf.name in axes)
        found.append(Group(root.name, rows, producers, axes, tuple(leaf.name for leaf in epilogue)))
        free = [leaf for leaf in free if leaf.name not in axes]
    return found


def _anchor(schedule: Schedule, free: list[Leaf]) -> tuple[Leaf, list[Leaf]]:
    """The last reduction with its epilogue, if that ends in the last stage; else the last stage alone."""
    for leaf in reversed(free):
        if leaf.reducer is not None:
            epilogue = epilogue_of(schedule, leaf, free)
            if [leaf, *epilogue][-1] is free[-1]:
                return leaf, epilogue
            break
    return free[-1], []


def epilogue_of(schedule: Schedule, anchor: Leaf, candidates: list[Leaf]) -> list[Leaf]:
    """The maps among the candidates that each read one tensor of the anchor, or of an earlier such map, one to one."""
    made: set[Tensor] = set(anchor.targets)
    tainted = set(made)
    epilogue = []
    for leaf in candidates[candidates.index(anchor) + 1 :]:
        accesses = [access for access in leaf.reads if access.tensor in tainted]
        if accesses:
            tainted.update(leaf.targets)
            first, loops = accesses[0], Nest.of(schedule, leaf.name).spatial
            plain = leaf.reducer is None and len(writers(schedule.program, leaf.targets[0])) == 1
            single = len(accesses) == 1 and first.tensor in made and first.guard.always
            if plain and single and len(anchor.targets) == 1 and inverted(first.indices, loops, first.indices):
                made.update(leaf.targets)
                epilogue.append(leaf)
    return epilogue


def _producers(
    schedule: Schedule, root: Leaf, epilogue: list[Leaf], free: list[Leaf]
) -> tuple[tuple[Var, ...], dict[str, tuple[int, ...]]]:
    """The root's loops that its producers can share with no work repeated, and each one's axes along them."""
    program, nest = schedule.program, Nest.of(schedule, root.name)
    rows = nest.spatial
    counters: dict[Leaf, dict[Var, Var | None]] = {root: {row: row for row in rows}}
    # An epilogue that reads the root directly may read its producers too.
    for leaf, access in [(each, r) for each in epilogue for r in each.reads if r.tensor in root.targets]:
        counters[leaf] = dict.fromkeys(rows) | {
            own.var: index.var for own, index in zip(root.indices, access.indices, strict=True) if own.var
        }
    places: dict[str, dict[Var, int]] = {}
    settled = False
    for leaf in reversed(free):
        users = readers(program, leaf.targets)
        private = all(t not in program.outputs and len(writers(program, t)) == 1 for t in leaf.targets)
        if nest.ordered or not nest.loops or not private or not users or any(user not in counters for user in users):
            continue
        accesses = [(user, access) for user in users for access in user.reads if access.tensor in leaf.targets]
        follows = {
            row: axis
            for row in rows
            for axis in range(len(leaf.indices))
            if all(access.indices[axis].var is (counters[user][row] or row) for user, access in accesses)
        }
        small = max(nest.points, Nest.of(schedule, leaf.name).points) <= MAX_ROWLESS_POINTS
        # The first reduction settles the rows. A stage that does not follow them all then gets a kernel of its own.
        if len(follows) == len(rows) or (not settled and (follows or small)):
            rows = [row for row in rows if row in follows]
            counters[leaf] = {row: leaf.indices[axis].var for row, axis in follows.items()}
            places[leaf.name] = follows
            settled |= leaf.reducer is not None
    if not settled:
        return (), {}
    return tuple(rows), {name: tuple(follows[row] for row in rows) for name, follows in places.items()}


def lay_out_as_written(schedule: Schedule, group: Group) -> None:
    """Where an epilogue turns a product's result, give that its order, so that a space sees where the sums go."""
    if not group.epilogue or not (root := Nest.of(schedule, group.root)).sides():
        return
    writer = Nest.of(schedule, group.epilogue[0])
    access = next(access for access in writer.leaf.reads if access.tensor in root.leaf.targets)
    steps = [writer.output_stride(index.var) if index.var else IRREGULAR for index in access.indices]
    order = sorted(range(len(steps)), key=lambda axis: -steps[axis])
    if order[-1] != len(steps) - 1 and steps[order[-1]] == 1 and access.indices[-1].var:
        with schedule.attempt():
            schedule.set_layout(group.root, order)


def take_epilogue(schedule: Schedule, epilogue: Sequence[str], at: str) -> list[str]:
    """Move the epilogue's stages into a loop. Returns those that could not follow, which need kernels of their own."""
    left = list(epilogue)
    for stage in epilogue:
        with schedule.attempt():
            schedule.consume_at(stage, at)
            left.remove(stage)
    return left
