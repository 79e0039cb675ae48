"""Divides a program into the stages that run at compile time and the kernels that run at each call."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from kernsmith.ir.errors import ScheduleError
from kernsmith.ir.expr import Memory, Tensor, walk
from kernsmith.ir.guard import Guard
from kernsmith.ir.index import Index, Var, unflattened
from kernsmith.ir.kernel import Kernel, Let, Statement
from kernsmith.ir.program import Binding, Leaf, Loop, Path, Program, Tree, descend, leaves
from kernsmith.ir.size import Dim, Extent, dims_of, greatest, product
from kernsmith.ir.stage import Stage
from kernsmith.lower.arithmetic import Arithmetic
from kernsmith.lower.elementary import POLYNOMIALS
from kernsmith.lower.gpu.block import block_kernel
from kernsmith.lower.reductions import explicit
from kernsmith.lower.statements import Context, Statements, conditional
from kernsmith.lower.storage import lifetimes, shared_offsets
from kernsmith.targets.hardware import Cpu, Gpu, Hardware
from kernsmith.targets.processors import CACHE_LINE

MAX_REGISTER_BYTES = 32 * 1024  # What does not fit the registers goes on the stack.
MAX_SCRATCH_BYTES = 2**30


@dataclass(frozen=True)
class Lowered:
    kernels: tuple[Kernel, ...]
    prepared: tuple[Stage, ...]
    workspace: tuple[Tensor, ...]


def lower(program: Program, hardware: Hardware) -> Lowered:
    prepared = program.prepared
    nests = [tree for tree in program.body if tree not in prepared]
    if isinstance(hardware, Cpu):
        kernels = tuple(_cpu_kernel(part) for tree in nests for part in explicit(tree, hardware))
    else:
        constants = program.constant.union(*(stage.outputs for stage in prepared.values()))
        kernels = tuple(_gpu_kernel(tree, hardware, constants) for tree in nests)
    written = (tensor for leaf in leaves(*nests) for tensor in leaf.targets if tensor.memory is Memory.GLOBAL)
    workspace = tuple(tensor for tensor in dict.fromkeys(written) if tensor not in program.outputs)
    return Lowered(kernels, tuple(prepared.values()), workspace)


def _gpu_kernel(tree: Tree, gpu: Gpu, constants: frozenset[Tensor]) -> Kernel:
    grid = _grid(tree, Binding.BLOCK)
    kernel = block_kernel(leaves(tree)[-1].name, grid[-1].body if grid else (tree,), grid, gpu, constants)
    body = _counted(grid, kernel.item.index // kernel.cluster, kernel.body) if kernel.item.extent != 0 else ()
    return replace(kernel, body=body, sizes=_sizes(tree, list(lifetimes([tree]))))


def _counted(grid: Path, item: Index, body: tuple[Statement, ...]) -> tuple[Statement, ...]:
    """The body with the grid's counters set from the number of a work item."""
    for loop, value in zip(grid[::-1], unflattened(item, [loop.var.extent for loop in grid])[::-1], strict=True):
        body = (Let(loop.var, value, body),)
    return body


def _cpu_kernel(tree: Tree) -> Kernel:
    statements = Statements(Arithmetic(POLYNOMIALS), tails_apart=True)
    if isinstance(tree, Loop) and tree.binding is Binding.SERIAL and any(map(_is_parallel, tree.body)):
        item, wave, body = _in_waves(tree, statements)
    else:
        item, wave = Var("item", _items([tree])), 0
        body = _work_item([tree], item.index, statements, ()) if item.extent != 0 else ()

    lives = lifetimes([tree])
    shared, shared_bytes = shared_offsets(lives, CACHE_LINE)
    registers = tuple(tensor for tensor in lives if tensor.memory is Memory.REGISTER)
    if sum(greatest(tensor.size) * tensor.dtype.bytes for tensor in registers) > MAX_REGISTER_BYTES:
        raise ScheduleError(f"the register tensors of {tree.name} are above {MAX_REGISTER_BYTES} bytes")
    if shared_bytes > MAX_SCRATCH_BYTES:
        raise ScheduleError(f"the shared tensors of {tree.name} are above {MAX_SCRATCH_BYTES} bytes")
    parameters = tuple(tensor for tensor in lives if tensor.memory is Memory.GLOBAL)
    return Kernel(parameters, _sizes(tree, list(lives)), item, body, registers, shared, shared_bytes, wave=wave)


def _is_parallel(tree: Tree) -> bool:
    return isinstance(tree, Loop) and tree.binding is Binding.PARALLEL


def _items(trees: Sequence[Tree]) -> Extent:
    """The work items of one parallel nest, or of trees that one thread runs."""
    return product(loop.var.extent for loop in _grid(trees[0], Binding.PARALLEL))


def _work_item(trees: Sequence[Tree], item: Index, statements: Statements, outer: Path) -> tuple[Statement, ...]:
    if grid := _grid(trees[0], Binding.PARALLEL):
        return _counted(grid, item, statements.body(grid[-1], Context((*outer, *grid))))
    return statements.sequence(trees, Context(outer))


def _in_waves(loop: Loop, statements: Statements) -> tuple[Var, int, tuple[Statement, ...]]:
    """A serial loop around parallel ones. Each of those is a wave of items, and so is what lies between them."""
    phases = [list(trees) for _, trees in groupby(loop.body, lambda tree: _is_parallel(tree) and tree)]
    counts = [_items(phase) for phase in phases]
    if not all(isinstance(count, int) for count in counts):
        raise ScheduleError(f"the parallel loops inside {loop.name} must have constant extents")
    uses = Counter(tensor for phase in phases for tensor in lifetimes(phase) if tensor.memory is not Memory.GLOBAL)
    if passed := [tensor.name for tensor, count in uses.items() if count > 1]:
        raise ScheduleError(f"{passed[0]} passes between the threads of {loop.name}, so it must be in global memory")
    wave = max(1, *map(greatest, counts))
    item = Var("item", loop.var.extent * len(phases) * wave)
    step, phase, place = unflattened(item.index, [loop.var.extent, len(phases), wave])
    branches: list[Statement] = []
    for number, (trees, count) in enumerate(zip(phases, counts, strict=True)):
        chosen = Guard.inside([phase - number, place], [1, count])
        branches += conditional(chosen, _work_item(trees, place, statements, (loop,)))
    return item, wave, (Let(loop.var, step, tuple(branches)),)


def _grid(tree: Tree, binding: Binding) -> Path:
    """The directly nested loops at the top whose iterations are separate work items."""
    grid: list[Loop] = []
    while isinstance(tree, Loop) and tree.binding is binding:
        grid.append(tree)
        if len(tree.body) > 1:
            break
        (tree,) = tree.body
    return tuple(grid)


def _sizes(tree: Tree, tensors: Sequence[Tensor]) -> tuple[Dim, ...]:
    extents = [extent for tensor in tensors for extent in tensor.shape]
    for node, _ in descend([tree]):
        if isinstance(node, Leaf):
            indices = [
                *node.indices,
                *node.guard.conditions,
                *(i for e in walk(*node.values, *node.reads) for i in e.indices_used),
            ]
            extents += [extent for index in indices for extent in index.extents()]
        else:
            extents.append(node.var.extent)
    return dims_of(*extents)
