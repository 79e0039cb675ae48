"""A processor's dot-product instructions as data: each lane adds the products of one 32-bit word of each operand."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import ScheduleError
from kernsmith.ir.expr import Op, Read, halves, unwidened
from kernsmith.ir.index import ZERO, flattened
from kernsmith.ir.program import Leaf, Path
from kernsmith.targets.hardware import Cpu


@dataclass(frozen=True)
class DotProduct:
    """`total[lane] += first[lane, term] * second[lane, term]`, for the terms that fill a word.

    `forms` gives, for each width of vector in bytes, the feature needed and then LLVM's intrinsics. Several
    intrinsics take one term each, from operands that hold all first terms and then all second ones.
    """

    name: str
    first: DType
    second: DType
    speed: float  # Its products in a cycle, against those of float32.
    forms: Mapping[int, tuple[str, ...]]
    accumulates: bool = True  # Otherwise it gives the sum alone, which takes one more register and an addition.

    @property
    def terms(self) -> int:
        return 4 // self.first.bytes

    def types_for(self, left: DType, right: DType) -> tuple[DType, DType] | None:
        """The operand type that each of two stored types is widened to, if they fit."""
        orders = (self.first, self.second), (self.second, self.first)
        alike = left.is_float == right.is_float == self.first.is_float
        return next(((a, b) for a, b in orders if alike and a.holds(left) and b.holds(right)), None)


_I8, _U8, _I16, _BF16, _F16 = DType.INT8, DType.UINT8, DType.INT16, DType.BFLOAT16, DType.FLOAT16


def _vnni(name: str) -> dict[int, tuple[str, ...]]:
    return {64: ("avx512vnni", f"x86.avx512.{name}.512"), 32: ("avxvnni", f"x86.avx512.{name}.256")}


def _neon(feature: str, types: str, *names: str) -> dict[int, tuple[str, ...]]:
    return {16: (feature, *(f"aarch64.neon.{name}.{types}" for name in names))}


_PAIRS_OF_WORDS: dict[int, tuple[str, ...]] = {
    64: ("avx512bw", "x86.avx512.pmaddw.d.512"),
    32: ("avx2", "x86.avx2.pmadd.wd"),
    16: ("sse4.2", "x86.sse2.pmadd.wd"),
}
# None saturates: `vpmaddubsw`, which does, is left out.
DOTS = {
    dot.name: dot
    for dot in (
        DotProduct("vpdpbusd", _U8, _I8, 4, _vnni("vpdpbusd")),
        DotProduct("sdot", _I8, _I8, 4, _neon("dotprod", "v4i32.v16i8", "sdot")),
        DotProduct("usdot", _U8, _I8, 4, _neon("i8mm", "v4i32.v16i8", "usdot")),
        DotProduct("vpdpwssd", _I16, _I16, 2, _vnni("vpdpwssd")),
        DotProduct("vpmaddwd", _I16, _I16, 2, _PAIRS_OF_WORDS, accumulates=False),
        DotProduct("vdpbf16ps", _BF16, _BF16, 2, {64: ("avx512bf16", "x86.avx512bf16.dpbf16ps.512")}),
        DotProduct("bfdot", _BF16, _BF16, 2, _neon("bf16", "v4f32.v8bf16", "bfdot")),
        DotProduct("fmlal", _F16, _F16, 1, _neon("fp16fml", "v4f32.v8f16", "fmlal", "fmlal2")),
    )
}


def dots_of(cpu: Cpu) -> list[DotProduct]:
    """The instructions that a processor has at the full width of its vectors, fastest first."""
    present = [dot for dot in DOTS.values() if dot.forms.get(cpu.vector_bytes, ("",))[0] in cpu.features]
    return sorted(present, key=lambda dot: -dot.speed)


def narrow_factors(leaf: Leaf) -> tuple[Read, Read] | None:
    """The two reads whose products a stage sums in 32 bits, if it does no more to them than widen them."""
    if leaf.reducer is None or leaf.reducer.op is not Op.ADD or (sides := halves(leaf.values[0])) is None:
        return None
    total = leaf.targets[0].dtype
    left, right = (unwidened(side) for side in sides)
    if total not in (DType.INT32, DType.FLOAT32) or not (isinstance(left, Read) and isinstance(right, Read)):
        return None
    plain = all(not access.children and access.dtype.is_float == total.is_float for access in (left, right))
    return (left, right) if plain else None


def dot_operands(leaf: Leaf, path: Path, dot: DotProduct) -> tuple[Read, Read]:
    """The first term of each operand, in the instruction's order. The innermost loops are the terms and the lanes."""
    refusal = f"cannot use {dot.name} for {leaf.name}"
    operands = narrow_factors(leaf)
    if operands is None or (types := dot.types_for(operands[0].dtype, operands[1].dtype)) is None:
        raise ScheduleError(f"{refusal}: it must sum products of a {dot.first} and a {dot.second} element")
    if len(path) < 2 or any(len(loop.body) > 1 for loop in path[-2:]):
        raise ScheduleError(f"{refusal}: it must be alone in its two innermost loops")
    term, lane = (loop.var for loop in path[-2:])
    if term.extent != dot.terms or leaf.reduced & {term, lane} != {term}:
        raise ScheduleError(f"{refusal}: its innermost loops must be {dot.terms} terms of the sum, then the lanes")
    if any(term in part.guard.variables for part in (leaf, *operands)):
        raise ScheduleError(f"{refusal}: {term.name} has a tail; pad it, and stage the operands")
    for access in operands:
        if not flattened(access.indices, access.tensor.shape).is_aligned_run(term, dot.terms):
            raise ScheduleError(f"{refusal}: {access.tensor.name} must hold its terms side by side; stage it")
    left, right = (
        Read(r.tensor, tuple(i.substituted({term: ZERO}) for i in r.indices), r.guard, r.fill) for r in operands
    )
    return (left, right) if types[0] is dot.first else (right, left)
