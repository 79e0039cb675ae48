"""Turns the nest of a bulk copy into its instruction, and the tensor map that the host builds for it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from kernsmith.ir.artifact import TensorMap
from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import ScheduleError
from kernsmith.ir.expr import Const, Read, Tensor, index_value, substituted
from kernsmith.ir.guard import Guard
from kernsmith.ir.index import ZERO, Index, Var, flattened
from kernsmith.ir.kernel import Role
from kernsmith.ir.program import Binding, Leaf, Loop, Path, Tree, leaves
from kernsmith.ir.size import Extent, at_most, divide, greatest, product
from kernsmith.lower.gpu.effects import Issue, instruction
from kernsmith.targets.atoms import MAX_BOX, MAX_BOX_AXES, VECTOR_BYTES, Copy

MAX_STEP = 8
PLACE_ALIGNMENT = 128  # Of a box in shared memory.
BARRIER = 2  # The place among a copy's operands of the barrier that it completes on.


@dataclass(frozen=True, eq=False, kw_only=True)
class BulkCopy(Issue):
    """Its barrier is left for its pipeline to fill in. It may write masked elements too, which nothing reads."""

    source: Tensor
    tensor_map: TensorMap
    bytes: int  # That reach each block.
    multicast: bool


def bulk_copies(*trees: Tree) -> list[BulkCopy]:
    return [leaf for leaf in leaves(*trees) if isinstance(leaf, BulkCopy)]


@dataclass(frozen=True)
class _Dimension:
    index: Index
    extent: Extent
    stride: Extent


def bulk_copy(leaf: Leaf, path: Path, atom: Copy, number: int) -> tuple[Loop, BulkCopy]:
    """The outermost loop of the box, and the copy that replaces it, through the kernel's tensor map of this number."""
    (access,), (target,) = leaf.reads, leaf.targets
    box: list[Loop] = []
    for loop in reversed(path):
        if loop.binding is not Binding.SERIAL or len(loop.body) > 1:
            break
        box.append(loop)
    variables = [loop.var for loop in box if loop.var.extent != 1]

    def refuse(reason: str) -> ScheduleError:
        return ScheduleError(f"{leaf.name} is no box that {atom.name} can copy: {reason}")

    if not variables or any(loop.binding is Binding.THREAD for loop in path):
        raise refuse("its own loops must be serial, and inside no thread loop")
    blocks = _blocks_sharing(leaf, path, path[-len(box) - 1 : -len(box)]) if atom.multicast else None
    size, corner = target.dtype.bytes, dict.fromkeys(variables, ZERO)
    place, row = flattened(leaf.indices, target.shape), greatest(variables[0].extent) * size
    first = place.substituted(corner)
    dense = flattened([var.index for var in variables[::-1]], [var.extent for var in variables[::-1]])
    if place != first + dense or first * size % max(PLACE_ALIGNMENT, 8 * target.swizzle) != ZERO:
        raise refuse("it must fill an aligned run of shared memory in the order of its loops")
    if row % VECTOR_BYTES or target.swizzle not in (0, row):
        raise refuse(f"its rows of {row} bytes must be a multiple of {VECTOR_BYTES}, and as long as the swizzle")

    dimensions = _dimensions(access, variables)
    moving = [[d for d in dimensions if var in d.index.variables] for var in variables]
    if any(len(found) != 1 or len(found[0].index.variables & set(variables)) != 1 for found in moving):
        raise refuse("each loop must move along an axis of its own")
    dimensions = [found[0] for found in moving] + [d for d in dimensions if d.index.variables.isdisjoint(variables)]
    steps = [d.index.stride(var) for d, var in zip(dimensions, variables, strict=False)]
    if steps[0] != 1 or dimensions[0].stride != 1 or not all(step in range(1, MAX_STEP + 1) for step in steps):
        raise refuse(f"its last loop must be contiguous, and the others take steps of at most {MAX_STEP}")
    strides = [greatest(step or 1) for step in steps] + [1] * (len(dimensions) - len(steps))
    lengths = [greatest(var.extent) * step for var, step in zip(variables, strides, strict=False)]
    if len(dimensions) > MAX_BOX_AXES or max(lengths) > MAX_BOX or max(greatest(d.extent) for d in dimensions) >= 2**31:
        raise refuse(f"it may have {MAX_BOX_AXES} axes, and span {MAX_BOX} elements of each")
    starts = [d.index.substituted(corner) for d in dimensions]
    if (
        any(divide(d.stride * size, VECTOR_BYTES)[1] != 0 for d in dimensions[1:])
        or starts[0] * size % VECTOR_BYTES != ZERO
    ):
        raise refuse(f"the rows of {access.tensor.name} must start at multiples of {VECTOR_BYTES} bytes")
    borders = Guard.inside([d.index for d in dimensions], [d.extent for d in dimensions])
    if not access.guard.given(borders & leaf.guard & Guard.inside(access.indices, access.tensor.shape)).always:
        raise refuse(f"its zeros must be those outside {access.tensor.name}")

    senders = greatest(blocks.extent) if blocks else 1
    coordinates = ", ".join(f"%{BARRIER + 1 + n}" for n in range(len(dimensions)))
    operands = [
        (Role.ADDRESS, Read(target, tuple(index.substituted(corner) for index in leaf.indices))),
        (Role.TENSOR_MAP, Const(number, DType.INT32)),
        (Role.ADDRESS, Const(0, DType.INT32)),
        *((Role.INTEGER, index_value(start)) for start in starts),
    ]
    text = atom.text.format(rank=len(dimensions), corner=f"{{{coordinates}}}", all=2**senders - 1)
    if blocks:
        box.append(path[-len(box) - 1])
        operands = [(role, substituted(value, {box[-1].var: blocks.index})) for role, value in operands]
    issue = instruction(leaf.name, text, operands, [target], leaf.guard.somewhere({loop.var for loop in box}))
    tensor_map = TensorMap(
        buffer=0,
        dtype=str(DType.UINT8 if size == 1 else target.dtype if target.dtype.is_float else f"uint{8 * size}"),
        shape=tuple(d.extent for d in dimensions),
        strides=tuple(d.stride * size for d in dimensions[1:]),
        box=(*lengths, *[1] * (len(dimensions) - len(lengths))),
        steps=tuple(strides),
        swizzle=target.swizzle,
    )
    moved = greatest(product(var.extent for var in variables)) * size * senders
    fields = issue.name, issue.targets, (), issue.values, issue.guard
    return box[-1], BulkCopy(
        *fields, effect=issue.effect, source=access.tensor, tensor_map=tensor_map, bytes=moved, multicast=atom.multicast
    )


def _blocks_sharing(leaf: Leaf, path: Path, parts: Path) -> Var:
    """The loop over the blocks of a cluster, each of which sends one iteration of `parts` to them all."""
    clusters = [loop.var for loop in path if loop.binding is Binding.CLUSTER]
    dealt = [loop.var.extent for loop in parts if loop.binding is Binding.UNROLLED and len(loop.body) == 1]
    if len(dealt) != 1 or [var.extent for var in clusters] != dealt or clusters[0] in leaf.variables:
        raise ScheduleError(
            f"cannot multicast {leaf.name}: it must be the same in each iteration of one cluster loop, "
            "and have an unrolled loop of that length around its box"
        )
    return clusters[0]


def _dimensions(access: Read, variables: list[Var]) -> list[_Dimension]:
    """The axes of a read. Neighbours that one loop runs through are joined, and each ends where its guard says."""
    dimensions: list[_Dimension] = []
    stride: Extent = 1
    for index, extent in zip(access.indices[::-1], access.tensor.shape[::-1], strict=True):
        wraps = dimensions and any(dimensions[-1].index.stride(var) is None for var in variables)
        if wraps and dimensions[-1].index.within(dimensions[-1].extent):
            inner = dimensions.pop()
            dimensions.append(_Dimension(index * inner.extent + inner.index, extent * inner.extent, inner.stride))
        elif extent != 1 or index != ZERO:
            dimensions.append(_Dimension(index, extent, stride))
        stride = stride * extent
    for n, dimension in enumerate(dimensions):
        for end in (condition + dimension.index + 1 for condition in access.guard.conditions):
            if not end.terms and at_most(end.offset, dimension.extent):
                dimensions[n] = replace(dimension, extent=end.offset)
    return dimensions
