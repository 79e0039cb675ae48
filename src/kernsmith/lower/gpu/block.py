"""Lowers what one GPU block does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import ScheduleError
from kernsmith.ir.expr import Memory, Tensor, walk
from kernsmith.ir.guard import Guard
from kernsmith.ir.index import Var
from kernsmith.ir.kernel import Barrier, If, Instruction, Kernel, Let, Statement
from kernsmith.ir.program import Binding, Leaf, Loop, Path, Tree, descend, leaves, mapped
from kernsmith.ir.size import greatest, product
from kernsmith.lower.gpu.atoms import with_instructions
from kernsmith.lower.gpu.barriers import Barriers
from kernsmith.lower.gpu.boxes import BulkCopy, bulk_copies
from kernsmith.lower.gpu.effects import Issue, ordering
from kernsmith.lower.gpu.exchange import Team
from kernsmith.lower.gpu.ownership import across_cluster, in_registers
from kernsmith.lower.gpu.pipelines import pipelined
from kernsmith.lower.gpu.producers import Roles, specialised
from kernsmith.lower.gpu.statements import GpuStatements
from kernsmith.lower.gpu.workers import distributed, privatised, width
from kernsmith.lower.reductions import explicit
from kernsmith.lower.statements import Context
from kernsmith.lower.storage import lifetimes, shared_offsets
from kernsmith.targets.atoms import PRODUCTS, VECTOR_BYTES
from kernsmith.targets.hardware import Gpu

MAX_REGISTER_BYTES = 4096  # Of one thread. What does not fit the registers goes to slow memory of its own.
ATOM_ALIGNMENT = 1024  # The pattern of the widest swizzle repeats after this many bytes.


def block_kernel(name: str, trees: Sequence[Tree], grid: Path, gpu: Gpu, constants: frozenset[Tensor]) -> Kernel:
    """The kernel whose body is the trees, with the counters of the grid still to be set and no sizes."""
    threads, cluster = width(trees, Binding.THREAD), width(trees, Binding.CLUSTER)
    _require(name, "blocks in a cluster", cluster, gpu.max_cluster)
    if not gpu.float64 and any(node.dtype is DType.FLOAT64 for x in leaves(*trees) for node in walk(*x.values)):
        raise ScheduleError(f"{name} computes in float64, which {gpu.name} lacks: convert the model to float32")
    team = Team(Var("thread", threads), Var("rank", cluster), gpu.warp if gpu.has_assembly else 1)
    roles, views = _roles(trees, grid, team, gpu, constants)
    thread = Var("thread", threads + team.warp * roles.warp.extent) if roles.producer else team.thread
    _require(name, "threads in a block", greatest(thread.extent), gpu.max_threads)

    lives = lifetimes([*roles.setup, *roles.producer, *roles.consumers])
    # The producer runs ahead, and a barrier's memory may be put to no other use.
    end = max((life.stop for life in lives.values()), default=0)
    for tensor in roles.rings if roles.producer else ():
        lives[tensor] = range(lives[tensor].stop if tensor not in roles.barriers else end)
    for view, part in views.items():
        spans = [lives[tensor] for tensor in (view, part) if tensor in lives]
        lives[part] = range(min((span.start for span in spans), default=0), end)
    registers = tuple(tensor for tensor in lives if tensor.memory is Memory.REGISTER)
    _require(name, "bytes of registers in a thread", sum(map(_bytes, registers)), MAX_REGISTER_BYTES)
    aligned = roles.producer or any(tensor.swizzle for tensor in lives)
    offsets, shared_bytes = shared_offsets(lives, ATOM_ALIGNMENT if aligned else VECTOR_BYTES)
    bytes_of = {tensor: range(offset, offset + _bytes(tensor)) for tensor, offset in offsets}
    bytes_of |= {view: bytes_of[part] for view, part in views.items()}
    _require(name, "bytes of shared memory", shared_bytes, gpu.max_shared_bytes)
    consumers = _fenced(Barriers(team, bytes_of, roles.rings, {*views.values()}).placed(roles.consumers), roles)

    def statements(trees: Sequence[Tree]) -> tuple[Statement, ...]:
        whole = Loop(Var(name, 1), tuple(trees))
        return GpuStatements(team, gpu).body(whole, Context((*grid, whole)))

    # A kernel that starts early touches global memory only once the one before it is done.
    entry = (Instruction("griddepcontrol.wait; griddepcontrol.launch_dependents;"),) if gpu.overlaps_kernels else ()
    if not roles.producer:
        body = (*entry, *statements(consumers))
    else:
        own = thread.index // team.warp - threads // team.warp
        producing = If(Guard.of([-(thread.index % team.warp)]), (Let(roles.warp, own, statements(roles.producer)),))
        body = (
            If(Guard.of([thread.index - threads, threads - thread.index]), statements(roles.setup)),
            Barrier(Memory.CLUSTER, shared_only=True) if roles.multicast else Barrier(Memory.SHARED),
            *(entry if roles.warp.extent == 1 else (If(Guard.of([-own]), entry),)),
            If(
                Guard.of([-1 - own]),
                (Let(team.thread, thread.index, statements(_among_consumers(consumers, threads, roles.barriers))),),
                (producing,),
            ),
        )
    copies = bulk_copies(*roles.producer)
    parameters = [tensor for tensor in lives if tensor.memory is Memory.GLOBAL]
    parameters = list(dict.fromkeys([*parameters, *(copy.source for copy in copies)]))
    item = Var("item", product(loop.var.extent for loop in grid) * cluster)
    return Kernel(
        parameters=tuple(parameters),
        sizes=(),
        item=item,
        body=(Let(team.rank, item.index % cluster, body),) if cluster > 1 else body,
        registers=registers,
        shared=tuple((tensor, place.start) for tensor, place in bytes_of.items()),
        shared_bytes=shared_bytes,
        thread=thread,
        cluster=cluster,
        counters=tuple(roles.counters),
        tensor_maps=tuple(replace(copy.tensor_map, buffer=parameters.index(copy.source)) for copy in copies),
        overlapped=gpu.overlaps_kernels,
        rough=any(PRODUCTS[leaf.atom].dtype.is_half for leaf in leaves(*trees) if leaf.atom in PRODUCTS),
    )


def _roles(
    trees: Sequence[Tree], grid: Path, team: Team, gpu: Gpu, constants: frozenset[Tensor]
) -> tuple[Roles, dict[Tensor, Tensor]]:
    """The trees as each thread runs them, but for the barriers between stages; and the views of other blocks."""
    written = {tensor for leaf in leaves(*trees) for tensor in leaf.targets}
    trees = with_instructions(privatised(trees), gpu)
    eager: set[Tensor] = set()
    for leaf, path in descend(trees, grid):
        if isinstance(leaf, BulkCopy):
            warps = max(loop.specialised for loop in path) if path else 0
            if leaf.source in written or not warps:
                raise ScheduleError(
                    f"the bulk copy {leaf.name} needs specialise_warps, and a tensor made before its kernel"
                )
            eager |= {leaf.source} & constants if warps > 1 else set()
    trees = [part for tree in distributed(trees, team) for part in explicit(tree)]
    trees, views = across_cluster(in_registers(trees, {team.thread, team.rank}), team.rank)
    roles = specialised(trees, team, eager)
    roles.consumers, rings = pipelined(roles.consumers, {*views.values()})
    roles.rings |= rings
    return roles, views


def _barrier_scope(leaf: Leaf) -> Memory | None:
    return leaf.effect.scope if isinstance(leaf, Issue) and isinstance(leaf.effect, Barrier) else None


def _fenced(trees: Sequence[Tree], roles: Roles) -> Sequence[Tree]:
    """Asynchronous products see what threads wrote to shared memory only after a fence in those threads."""
    copied = {copy.targets[0] for copy in bulk_copies(*roles.producer)}
    products = [leaf for leaf in leaves(*trees) if isinstance(leaf, Issue) and leaf.asynchronous]
    if all(r.tensor in copied or r.tensor.memory is Memory.REGISTER for leaf in products for r in leaf.reads):
        return trees

    def fenced(body: Sequence[Tree]) -> tuple[Tree, ...]:
        result: list[Tree] = []
        for tree in body:
            if isinstance(tree, Loop):
                tree = replace(tree, body=fenced(tree.body))
            elif _barrier_scope(tree):
                result.append(ordering("fence.proxy.async.shared::cta;"))
            result.append(tree)
        return tuple(result)

    return fenced(trees)


def _among_consumers(trees: Sequence[Tree], threads: int, signals: set[Tensor]) -> Sequence[Tree]:
    """The trees with barriers that leave out the producer's warp. A cluster's barrier waits for that to end."""
    clustered = False
    for leaf, path in descend(trees):
        if isinstance(leaf, Leaf):
            repeated = any(loop.var.extent != 1 and loop.binding is Binding.SERIAL for loop in path)
            clustered |= (scope := _barrier_scope(leaf)) is Memory.CLUSTER
            if (scope is Memory.CLUSTER and repeated) or (clustered and not signals.isdisjoint(leaf.targets)):
                raise ScheduleError("with specialised warps, a cluster can share results only after the last copy")
    named = ordering(f"bar.sync 1, {threads};")
    return [
        mapped(x, lambda leaf: named if _barrier_scope(leaf) in (Memory.SHARED, Memory.GLOBAL) else leaf) for x in trees
    ]


def _require(name: str, what: str, needed: int, limit: int) -> None:
    if needed > limit:
        raise ScheduleError(f"the kernel of {name} needs {needed} {what}, and the target allows {limit}")


def _bytes(tensor: Tensor) -> int:
    return greatest(tensor.size) * tensor.dtype.bytes
