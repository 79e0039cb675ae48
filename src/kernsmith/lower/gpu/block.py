"""Lowers what one GPU block does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import ScheduleError
from kernsmith.ir.expr import Memory, Tensor, walk
from kernsmith.ir.index import Var
from kernsmith.ir.kernel import Kernel, Let
from kernsmith.ir.program import Binding, Loop, Path, Tree, leaves
from kernsmith.ir.size import greatest, product
from kernsmith.lower.gpu.barriers import Barriers
from kernsmith.lower.gpu.exchange import Team
from kernsmith.lower.gpu.ownership import across_cluster, in_registers
from kernsmith.lower.gpu.statements import GpuStatements
from kernsmith.lower.gpu.workers import distributed, privatised, width
from kernsmith.lower.reductions import explicit
from kernsmith.lower.statements import Context
from kernsmith.lower.storage import lifetimes, shared_offsets
from kernsmith.targets.hardware import Gpu

MAX_REGISTER_BYTES = 4096  # Of one thread. What does not fit the registers goes to slow memory of its own.
VECTOR_BYTES = 16
SWIZZLE_ALIGNMENT = 1024  # The pattern of the widest swizzle repeats after this many bytes.


def block_kernel(name: str, trees: Sequence[Tree], grid: Path, gpu: Gpu) -> Kernel:
    """The kernel whose body is the trees, with the counters of the grid still to be set and no sizes."""
    threads, cluster = width(trees, Binding.THREAD), width(trees, Binding.CLUSTER)
    _require(name, "blocks in a cluster", cluster, gpu.max_cluster)
    _require(name, "threads in a block", threads, gpu.max_threads)
    if not gpu.float64 and any(node.dtype is DType.FLOAT64 for x in leaves(*trees) for node in walk(*x.values)):
        raise ScheduleError(f"{name} computes in float64, which {gpu.name} lacks: convert the model to float32")
    # Only CUDA's language has shuffles.
    team = Team(Var("thread", threads), Var("rank", cluster), gpu.warp if gpu.architecture else 1)

    trees = distributed(privatised(trees), team)
    trees = [part for tree in trees for part in explicit(tree)]
    trees = across_cluster(in_registers(trees, {team.thread, team.rank}), team.rank)

    lives = lifetimes(trees)
    registers = tuple(tensor for tensor in lives if tensor.memory is Memory.REGISTER)
    _require(name, "bytes of registers in a thread", sum(map(_bytes, registers)), MAX_REGISTER_BYTES)
    bytes_of, shared_bytes = _shared_memory(lives)
    _require(name, "bytes of shared memory", shared_bytes, gpu.max_shared_bytes)
    trees = Barriers(team, bytes_of, set()).placed(trees)

    whole = Loop(Var(name, 1), tuple(trees))
    body = GpuStatements(team).body(whole, Context((*grid, whole)))
    item = Var("item", product(loop.var.extent for loop in grid) * cluster)
    return Kernel(
        parameters=tuple(tensor for tensor in lives if tensor.memory is Memory.GLOBAL),
        sizes=(),
        item=item,
        body=(Let(team.rank, item.index % cluster, body),) if cluster > 1 else body,
        registers=registers,
        shared=tuple((tensor, place.start) for tensor, place in bytes_of.items()),
        shared_bytes=shared_bytes,
        thread=team.thread,
        cluster=cluster,
    )


def _require(name: str, what: str, needed: int, limit: int) -> None:
    if needed > limit:
        raise ScheduleError(f"the kernel of {name} needs {needed} {what}, and the target allows {limit}")


def _bytes(tensor: Tensor) -> int:
    return greatest(tensor.size) * tensor.dtype.bytes


def _shared_memory(lives: dict[Tensor, range]) -> tuple[dict[Tensor, range], int]:
    """The bytes that each tensor takes in one block's shared memory, and their total."""
    parts = {
        replace(tensor, shape=tensor.shape[tensor.memory is Memory.CLUSTER :], memory=Memory.SHARED): tensor
        for tensor in lives
        if tensor.memory in (Memory.SHARED, Memory.CLUSTER)
    }
    alignment = SWIZZLE_ALIGNMENT if any(tensor.swizzle for tensor in parts) else VECTOR_BYTES
    offsets, total = shared_offsets({part: lives[tensor] for part, tensor in parts.items()}, alignment)
    return {parts[part]: range(offset, offset + _bytes(part)) for part, offset in offsets}, total
