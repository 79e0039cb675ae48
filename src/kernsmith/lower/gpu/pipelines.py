"""Software pipelines, in which the threads that compute also fetch the tiles of later iterations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import ScheduleError
from kernsmith.ir.expr import Apply, Const, Expr, Memory, Op, Read, Rewriter, Tensor, cast, holds, select
from kernsmith.ir.guard import Guard
from kernsmith.ir.index import ZERO, Index, Var, flattened
from kernsmith.ir.kernel import Role
from kernsmith.ir.program import Binding, Leaf, Loop, Path, Tree, descend, leaves, mapped, rewrapped
from kernsmith.ir.size import greatest, round_up
from kernsmith.lower.gpu.effects import Issue, accesses, barrier, instruction, ordering, relocated
from kernsmith.targets.atoms import ATOMS, WORD

VECTOR_SIZES = (4, 8, 16)


def ringed(body: Sequence[Tree], tensors: Sequence[Tensor], stages: int, slot: Index) -> tuple[Tree, ...]:
    """The trees with each of the tensors as one slot of a ring. A slot starts where its swizzle's pattern does."""
    ends = {tensor: greatest(tensor.size) for tensor in tensors}
    for leaf in leaves(*body):
        # An atom may read rows past the last that matters.
        for access in leaf.reads if isinstance(leaf, Issue) and leaf.together else ():
            if access.tensor in ends:
                last = greatest(flattened(access.indices, access.tensor.shape).bounds[1])
                ends[access.tensor] = max(ends[access.tensor], last + 1)
    units = {tensor: max(8 * tensor.swizzle, 128) // tensor.dtype.bytes for tensor in tensors}
    moved = {t: replace(t, shape=(stages, round_up(ends[t], units[t]))) for t in tensors}
    return relocated(body, moved, lambda r: replace(r, indices=(slot, flattened(r.indices, r.tensor.shape))))


def pipelined(trees: Sequence[Tree], exposed: set[Tensor]) -> tuple[tuple[Tree, ...], set[Tensor]]:
    """The trees with their pipelines written out, and the rings whose accesses those order.

    A pipeline orders only its own block, so the `exposed` tensors, which other blocks read, are not fetched ahead.
    """
    everything = leaves(*trees)
    written = {tensor for leaf in everything for tensor in leaf.targets}
    rings: set[Tensor] = set()

    def fetches(tree: Tree, loop: Loop) -> bool:
        leaf, *others = leaves(tree)
        if others or isinstance(leaf, Issue) or leaf.targets[0].memory is not Memory.SHARED or leaf.targets[1:]:
            return False
        users = [user for user in everything if any(r.tensor in leaf.targets for r, _ in accesses(user))]
        private = set(users) <= set(leaves(loop)) and sum(user.targets == leaf.targets for user in users) == 1
        return (
            private and exposed.isdisjoint(leaf.targets) and written.isdisjoint(access.tensor for access in leaf.reads)
        )

    def rebuilt(tree: Tree) -> Tree:
        if isinstance(tree, Leaf):
            return tree
        copies = [child for child in tree.body if fetches(child, tree)] if tree.stages > 1 else []
        if not copies:
            return replace(tree, body=tuple(map(rebuilt, tree.body)))
        rest = [rebuilt(child) for child in tree.body if child not in copies]
        body = ringed(
            [*copies, *rest], [leaves(c)[0].targets[0] for c in copies], tree.stages, tree.var.index % tree.stages
        )
        rings.update(leaves(copy)[0].targets[0] for copy in body[: len(copies)])
        return _skewed(tree, body[: len(copies)], body[len(copies) :])

    return tuple(map(rebuilt, trees)), rings


def _skewed(loop: Loop, copies: Sequence[Tree], rest: Sequence[Tree]) -> Loop:
    """A longer loop, each turn of which fetches for one iteration and computes an earlier one."""
    lead = loop.stages - 1
    turn = Var(loop.name, loop.var.extent + lead)

    def at(trees: Sequence[Tree], iteration: Index) -> list[Tree]:
        inside = Guard.inside([iteration], [loop.var.extent])

        def shifted(leaf: Leaf) -> Leaf:
            leaf = leaf.substituted({loop.var: iteration})
            return replace(leaf, guard=leaf.guard & inside)

        return [mapped(tree, shifted) for tree in trees]

    early: list[Tree] = []
    late: list[Tree] = []
    for leaf, path in descend(copies):
        if isinstance(leaf, Leaf) and leaf.atom is not None:
            early += _asynchronous(leaf, path)
        elif isinstance(leaf, Leaf):
            loads, store = _through_registers(leaf, path)
            early += loads
            late.append(store)
    start: list[Tree] = [barrier(Memory.SHARED), *at(early, turn.index)]
    if len(late) < len(copies):
        # Groups are counted, so every turn must close one.
        commit = replace(ordering("cp.async.commit_group;"), passive=False)
        start = [ordering(f"cp.async.wait_group {lead - 1};"), *start, commit]
    return Loop(turn, (*start, *at(rest, turn.index - lead), *at(late, turn.index)))


def _through_registers(leaf: Leaf, path: Path) -> tuple[list[Tree], Tree]:
    """A copy as loads, and a store that waits for them much later. Till then nothing may need what they bring."""
    if any(loop.binding is Binding.SERIAL and loop.var.extent != 1 for loop in path):
        return [], rewrapped(path, leaf)[0]  # Registers have no addresses for a serial loop to step through.
    loads: list[Tree] = []

    def held(access: Read) -> Expr:
        loops = [loop for loop in path if loop.var in access.variables | leaf.guard.variables]
        slot, dtype = tuple(loop.var.index for loop in loops), access.dtype
        value: Expr = replace(access, guard=access.guard & leaf.guard)
        address = flattened(access.indices, access.tensor.shape)
        each = WORD // dtype.bytes
        by_words = loops and loops[-1].binding is Binding.VECTOR and address.is_aligned_run(loops[-1].var, max(each, 1))
        # Packing small elements into a word would wait for each.
        spread = each > 1 and not by_words and dtype is not DType.BOOL
        if spread:
            value = cast(Apply(Op.BITCAST, (value,), DType(f"uint{dtype.bits}")), DType.UINT32)
        tensor = Tensor(f"{leaf.name}_held", tuple(loop.var.extent for loop in loops), value.dtype, Memory.REGISTER)
        guard = leaf.guard.somewhere({loop.var for loop in path})
        loads.extend(rewrapped(loops, Leaf(leaf.name, (tensor,), slot, (value,), guard)))
        result = Read(tensor, slot)
        return Apply(Op.BITCAST, (cast(result, DType(f"uint{dtype.bits}")),), dtype) if spread else result

    hold = Rewriter(lambda node: held(node) if isinstance(node, Read) and not node.children else node)
    return loads, rewrapped(path, replace(leaf, values=tuple(map(hold, leaf.values))))[0]


def _asynchronous(leaf: Leaf, path: Path) -> Sequence[Tree]:
    (access,), (target,) = leaf.reads, leaf.targets
    lane = path[-1].var if path and path[-1].binding is Binding.VECTOR else Var("lane", 1)
    lanes, first = greatest(lane.extent), {lane: ZERO}
    ends = Read(target, leaf.indices), Read(access.tensor, access.indices)
    addresses = [flattened(end.indices, end.tensor.shape) for end in ends]
    whole = lanes == 1 or all(address.is_aligned_run(lane, lanes) for address in addresses)
    size = lanes * target.dtype.bytes
    if not whole or size not in VECTOR_SIZES or lane in leaf.guard.variables | access.guard.variables:
        raise ScheduleError(f"{leaf.atom} needs {leaf.name} in aligned, unmasked vectors of 4, 8 or 16 bytes")
    # Of a source whose guard fails no byte is read.
    read = select(holds(access.guard), Const(size, DType.INT32), Const(0, DType.INT32))
    text = ATOMS[str(leaf.atom)].text.format(cache="cg" if size == max(VECTOR_SIZES) else "ca", bytes=size)
    operands = [*((Role.ADDRESS, end) for end in ends), (Role.INTEGER, read)]
    issue = instruction(leaf.name, text, operands, [target], leaf.guard).substituted(first)
    return rewrapped([loop for loop in path if loop.var is not lane], issue)
