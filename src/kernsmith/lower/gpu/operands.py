"""Brings a matrix to a product atom: as fragments in registers, or as a descriptor of shared memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kernsmith.ir.expr import Expr, Memory, Read, Tensor, index_value, made_safe, substituted
from kernsmith.ir.guard import Guard
from kernsmith.ir.index import ZERO, Index, Var, flattened, unflattened
from kernsmith.ir.kernel import Role
from kernsmith.ir.program import Binding, Leaf, Loop, Path, Tree, rewrapped
from kernsmith.ir.size import greatest
from kernsmith.lower.gpu.effects import instruction
from kernsmith.targets.atoms import VECTOR_BYTES, Axis, Layout

SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}
# The low word holds the address and the leading offset, and the high one the stride offset and the swizzle.
DESCRIPTOR = (
    ".reg .b32 {{name}}32; .reg .b64 {{name}}; bfe.u32 {{name}}32, {{address}}, 4, 14; "
    "add.u32 {{name}}32, {{name}}32, {{low}}; mov.b64 {{name}}, {{{{{{name}}32, {high}}}}}; "
)


@dataclass(frozen=True)
class Matrix:
    """One atom's operand, as a function of its own axis and of the term."""

    stage: str
    value: Expr
    axis: Var
    term: Var

    def at(self, along: Index | int, term: Index | int) -> Expr:
        return substituted(self.value, {self.axis: Index.of(along), self.term: Index.of(term)})

    def address(self, along: Index | int, term: Index | int) -> Index:
        element = self.at(along, term)
        assert isinstance(element, Read)
        return flattened(element.indices, element.tensor.shape)

    @property
    def shared(self) -> Tensor | None:
        """The tensor, if the operand is just a read of shared memory."""
        value = self.value
        plain = isinstance(value, Read) and value.guard.always and not value.children
        return value.tensor if isinstance(value, Read) and plain and value.tensor.memory is Memory.SHARED else None


@dataclass(frozen=True)
class Operand:
    """What an instruction takes for a matrix: registers that `loads` fill, or an address."""

    operands: Sequence[tuple[Role, Expr]]
    loads: Sequence[Tree] = ()
    descriptor: str = ""  # Text that makes the descriptor `{name}` of an `{address}`, adding to its `{low}` word.
    transposed: bool = False
    reach: tuple[Expr, ...] = ()  # The last element behind a descriptor.


def described(matrix: Matrix, batch: Path) -> Operand | None:
    """A descriptor, if the matrix lies in swizzled rows along either of its axes, in evenly spaced groups of eight."""
    if (tensor := matrix.shared) is None or not tensor.swizzle:
        return None
    size, row = tensor.dtype.bytes, tensor.swizzle // tensor.dtype.bytes
    along, term, first = matrix.axis.index, matrix.term.index, matrix.address(0, 0)
    length, depth = greatest(matrix.axis.extent), greatest(matrix.term.extent)

    def offset(along: int, term: int) -> int:
        inside = along < length and term < depth
        return ((matrix.address(along, term) - first).constant or 0) if inside else 0

    transposed = offset(0, 1) != 1
    if transposed:
        leading, stride = offset(row, 0), offset(0, 8)
        expected = along // row * leading + along % row + term // 8 * stride + term % 8 * row
    else:
        leading, stride = VECTOR_BYTES // size, offset(8, 0)
        expected = along // 8 * stride + along % 8 * row + term
    # The swizzle follows the address, so each group must start where its pattern does.
    aligned = first // row % 8 == ZERO and first % (VECTOR_BYTES // size) == ZERO and stride % (8 * row) == 0
    if matrix.address(along, term) != first + expected or not aligned or (transposed and not tensor.dtype.is_half):
        return None
    low, high = (
        leading * size // VECTOR_BYTES << 16,
        stride * size // VECTOR_BYTES | SWIZZLE_MODES[tensor.swizzle] << 30,
    )
    # The atoms of a batch share one address, so that each of their descriptors takes one addition.
    origin = {loop.var: ZERO for loop in batch}
    onward = (first - first.substituted(origin)) * size // VECTOR_BYTES
    return Operand(
        [(Role.ADDRESS, substituted(matrix.at(0, 0), origin)), (Role.INTEGER, index_value(onward + low))],
        descriptor=DESCRIPTOR.format(high=high),
        transposed=transposed,
        reach=(matrix.at(length - 1, depth - 1),),
    )


def loaded(matrix: Matrix, layout: Layout, batch: Path, guard: Guard) -> Operand:
    """Fragments of the matrix for every iteration of the `batch` loops."""
    tiles = [loop.var for loop in batch if loop.var in matrix.value.variables]
    threads = tuple(Loop(Var("lane", digit.extent), (), Binding.THREAD) for digit in layout.threads)
    slots = [Var("slot", digit.extent) for digit in layout.slots]
    tensor = Tensor("fragment", tuple(var.extent for var in (*tiles, *slots)), matrix.value.dtype, Memory.REGISTER)
    lanes, indices = [loop.var.index for loop in threads], [var.index for var in (*tiles, *slots)]

    loads = _by_matrices(matrix, layout, tiles, threads, tensor, guard)
    if loads is None:
        value = made_safe(matrix.at(*_position(layout, lanes, indices[len(tiles) :])))
        loops = [
            *(Loop(var, (), Binding.UNROLLED) for var in (*tiles, *slots[:-1])),
            Loop(slots[-1], (), Binding.VECTOR),
        ]
        loads = rewrapped([*threads, *loops], Leaf(matrix.stage, (tensor,), tuple(indices), (value,), guard))
    words = itertools.product(*(map(Index.of, range(digit.extent)) for digit in layout.slots[:-1]))
    return Operand([(Role.READ, Read(tensor, (*indices[: len(tiles)], *w, ZERO))) for w in words], loads)


def _position(layout: Layout, lanes: Sequence[Index], slots: Sequence[Index]) -> tuple[Index, Index]:
    """The element that a thread holds in a slot: its place along the matrix's own axis, and its term."""
    digits = list(zip((*layout.threads, *layout.slots), (*lanes, *slots), strict=True))
    along, term = ([i * d.step for d, i in digits if (d.axis is Axis.TERM) == is_term] for is_term in (False, True))
    return sum(along, ZERO), sum(term, ZERO)


def _by_matrices(
    matrix: Matrix, layout: Layout, tiles: Sequence[Var], threads: Path, fragments: Tensor, guard: Guard
) -> Sequence[Tree] | None:
    """Loads by `ldmatrix`, which fills up to four registers, each from eight rows whose addresses eight lanes give."""
    if (tensor := matrix.shared) is None:
        return None
    run = VECTOR_BYTES // tensor.dtype.bytes

    def contiguous(var: Var) -> bool:
        chunk, lane = Var("chunk", greatest(var.extent) // run), Var("lane", run)
        address = matrix.address(matrix.axis.index, matrix.term.index).substituted(
            {var: chunk.index * run + lane.index}
        )
        return address.is_aligned_run(lane, run)

    transposed = not contiguous(matrix.term)
    if transposed and not (tensor.dtype.is_half and contiguous(matrix.axis)):
        return None
    shape = fragments.shape[:-1]
    count = math.gcd(words := math.prod(map(greatest, shape)), 4)
    turn, (*warps, group, member) = Var("turn", words // count), (loop.var for loop in threads)
    lane = flattened([group.index, member.index], [group.extent, member.extent])

    word = unflattened(turn.index * count + lane // 8 % count, shape)
    along, term = _position(layout, [*(var.index for var in warps), ZERO, ZERO], [*word[len(tiles) :], ZERO])
    row = matrix.at(along, term + lane % 8) if transposed else matrix.at(along + lane % 8, term)
    row = substituted(row, dict(zip(tiles, word, strict=False)))
    filled = [
        (Role.WRITTEN, Read(fragments, (*unflattened(turn.index * count + n, shape), ZERO))) for n in range(count)
    ]
    registers = ", ".join(f"%{n}" for n in range(count))
    text = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16 {{{registers}}}, [%{count}];"
    issue = instruction(matrix.stage, text, [*filled, (Role.ADDRESS, row)], [fragments], guard)
    return rewrapped([*threads, Loop(turn, (), Binding.UNROLLED)], replace(issue, together=True))
