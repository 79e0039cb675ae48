"""GPU instructions as data: what each means, where its operands lie, how it completes, and its text."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple, TypeAlias

from kernsmith.ir.dtype import DType
from kernsmith.ir.expr import Apply, Const, Expr, Op, apply
from kernsmith.targets.hardware import Gpu

WARP = 32  # The threads that issue an instruction together.
WORD = 4  # The bytes of a register.
VECTOR_BYTES = 16  # The widest access, and the unit that swizzles, descriptors and boxes count in.
MAX_BOX = 256  # Elements that a bulk copy may span along an axis, those that it steps over included.
MAX_BOX_AXES = 5
TF32_BITS = 0xFFFFE000  # The bits of a float32 that tensor cores read.


class Axis(Enum):
    ROW = "row"
    COLUMN = "column"
    TERM = "term"


class Digit(NamedTuple):
    """A digit of a thread's number, or of a register's, each unit of which moves `step` along an axis."""

    extent: int
    axis: Axis
    step: int


class Layout(NamedTuple):
    """Which element of a matrix each thread holds in each of its slots. Digits are listed slowest first."""

    threads: tuple[Digit, ...]
    slots: tuple[Digit, ...]


@dataclass(frozen=True)
class Product:
    """`result[row, column] += left[row, term] * right[column, term]`, issued by all threads of its layouts at once.

    Operands of float32 count as `tf32` of them. In the text, `{result}`, `{left}` and `{right}` stand for operands,
    and `{left[n]}` for one register. With no `right` layout the atom is asynchronous and reads shared memory through
    descriptors: always for the right operand, and for the left one where that lies there too.
    """

    name: str
    architectures: range
    dtype: DType
    shape: tuple[int, int, int]
    result: Layout
    left: Layout
    right: Layout | None
    text: str


@dataclass(frozen=True)
class Copy:
    """A copy from global to shared memory that runs while its issuer goes on, and gives zeros where its guard fails.

    Each thread copies a vector, which completes with its group. Or, if `bulk`, one thread copies a box of a tensor
    map that the host builds, which completes on a barrier in shared memory. A `multicast` box reaches the same place
    in every block of the cluster.
    """

    name: str
    architectures: range
    bulk: bool
    text: str
    multicast: bool = False


Atom: TypeAlias = Product | Copy


def tf32(value: Expr) -> Expr:
    """A float32 cut to the ten bits of mantissa that tensor cores read."""
    bits = apply(Op.AND, Apply(Op.BITCAST, (value,), DType.UINT32), Const(TF32_BITS, DType.UINT32))
    return Apply(Op.BITCAST, (bits,), DType.FLOAT32)


def tf32_rounded(value: Expr) -> Expr:
    """The nearest float32 that `tf32` leaves as it is. The value must not be NaN."""
    half_place = Const((~TF32_BITS % 2**32 + 1) // 2, DType.UINT32)
    bits = apply(Op.ADD, Apply(Op.BITCAST, (value,), DType.UINT32), half_place)
    return tf32(Apply(Op.BITCAST, (bits,), DType.FLOAT32))


def operand_of(factor: Expr) -> tuple[Expr, DType | None]:
    """What a factor is widened or cut from, and the type of the atoms that can take that in the factor's place."""
    match factor:
        case Apply(Op.BITCAST, (Apply(Op.AND, (Apply(Op.BITCAST, (value,)), _)),)) if factor == tf32(value):
            return value, DType.FLOAT32
        case Apply(Op.CAST, (value,), DType.FLOAT32) if value.dtype.is_half:
            return value, value.dtype
        case Apply(Op.CAST, (value,), DType.INT32) if value.dtype is DType.INT8:
            return value, value.dtype
    return factor, None


def _products() -> Iterator[Product]:
    row, column, term = Axis
    types = {DType.FLOAT16: "f16", DType.BFLOAT16: "bf16", DType.FLOAT32: "tf32", DType.INT8: "s8"}
    for dtype, operand in types.items():
        each = 4 // dtype.bytes  # Elements in a register.
        depth, result = 8 * each, "f32" if dtype.is_float else "s32"
        lanes = Digit(8, row, 1), Digit(4, column, 2)
        pairs = Digit(2, row, 8), Digit(2, column, 1)
        quad, halves, word = Digit(4, term, each), Digit(2, term, 4 * each), Digit(each, term, 1)
        left = Layout((lanes[0], quad), (halves, pairs[0], word))
        right = Layout((Digit(8, column, 1), quad), (halves, word))
        kinds = f"{result}.{operand}.{operand}"

        text = f"mma.sync.aligned.m16n8k{depth}.row.col.{kinds}.{result} {{result}}, {{left}}, {{right}}, {{result}};"
        meaning = dtype, (16, 8, depth), Layout(lanes, pairs), left, right
        yield Product(f"mma.{dtype}", range(80, 1000), *meaning, text)
        if dtype is DType.FLOAT16:
            # Turing's instruction takes half as many terms.
            text = " ".join(
                f"mma.sync.aligned.m16n8k8.row.col.{kinds}.{result} "
                f"{{result}}, {{{{{{left[{2 * n}]}}, {{left[{2 * n + 1}]}}}}}}, {{{{{{right[{n}]}}}}}}, {{result}};"
                for n in range(2)
            )
            yield Product(f"mma.turing.{dtype}", range(75, 1000), *meaning, text)

        warps = Digit(4, row, 16)
        # The flags say to add to the result, to keep each operand's sign, and which operands are transposed.
        flags = "1" + ", 1, 1" * dtype.is_float + "{transposed}" * dtype.is_half
        for width in range(16 if dtype is DType.INT8 else 8, 257, 16 if dtype is DType.INT8 else 8):
            yield Product(
                f"wgmma.n{width}.{dtype}",
                range(90, 91),
                dtype,
                (64, width, depth),
                Layout((warps, *lanes), (Digit(width // 8, column, 8), *pairs)),
                Layout((warps, *left.threads), left.slots),
                None,
                f"wgmma.mma_async.sync.aligned.m64n{width}k{depth}.{kinds} {{result}}, {{left}}, {{right}}, {flags};",
            )


_BOX = "cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
_COPIES = (
    Copy("cp.async", range(80, 1000), False, "cp.async.{cache}.shared.global [%0], [%1], {bytes}, %2;"),
    Copy("tma", range(90, 1000), True, _BOX + " [%0], [%1, {corner}], [%2];"),
    Copy("tma.multicast", range(90, 1000), True, _BOX + ".multicast::cluster [%0], [%1, {corner}], [%2], {all};", True),
)

PRODUCTS = {atom.name: atom for atom in _products()}
ATOMS: dict[str, Atom] = {**PRODUCTS, **{atom.name: atom for atom in _COPIES}}


def has_atom(gpu: Gpu, name: str) -> bool:
    return name in ATOMS and gpu.architecture in ATOMS[name].architectures
