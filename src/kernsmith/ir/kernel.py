"""Kernels: what lowering makes and printers print. Buffers are flat, loops are serial, and vectors are explicit."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import TypeAlias

from kernsmith.ir.artifact import TensorMap
from kernsmith.ir.expr import Expr, Memory, Tensor
from kernsmith.ir.guard import ALWAYS, Guard
from kernsmith.ir.index import Index, Var
from kernsmith.ir.size import Dim


@dataclass(frozen=True, eq=False)
class Store:
    """`buffers[n][address] = values[n]`, all values computed first.

    With a `lane` it is a vector statement, done at once for every value of that variable where `mask` holds.
    """

    buffers: tuple[Tensor, ...]
    address: Index
    values: tuple[Expr, ...]
    lane: Var | None = None
    mask: Guard = ALWAYS


@dataclass(frozen=True, eq=False)
class For:
    """A serial loop over the values of `var` that are at least every start and below every stop."""

    var: Var
    body: tuple[Statement, ...]
    starts: tuple[Index, ...] = ()
    stops: tuple[Index, ...] = ()
    unrolled: bool = False  # By the back-end compiler.


@dataclass(frozen=True, eq=False)
class Let:
    var: Var
    value: Index
    body: tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class If:
    guard: Guard
    body: tuple[Statement, ...]
    otherwise: tuple[Statement, ...] = ()


@dataclass(frozen=True, eq=False)
class Prefetch:
    """A hint that the element will be read soon. The address may lie outside the buffer."""

    buffer: Tensor
    address: Index


@dataclass(frozen=True, eq=False)
class Barrier:
    """Waits for all threads that can see this kind of memory in a block or cluster, and orders their accesses to it."""

    scope: Memory
    operands: tuple[Expr, ...] = ()
    shared_only: bool = False  # A cluster's barrier is far quicker if it need not order global memory.


@dataclass(frozen=True, eq=False)
class Shuffle:
    """The first operand, a register, takes the second's value in the lane whose number is this one's xor `distance`."""

    distance: int
    operands: tuple[Expr, ...] = ()


@dataclass(frozen=True, eq=False)
class Assign:
    """One of the kernel's counters takes the value of the operand."""

    var: Var
    operands: tuple[Expr, ...] = ()


class Role(Enum):
    """How an instruction takes an operand. A register is the 32-bit word that starts at the element read."""

    INTEGER = "integer"
    ADDRESS = "address"
    TENSOR_MAP = "tensor map"  # The operand is its position among the kernel's.
    READ = "read"
    WRITTEN = "written"
    UPDATED = "updated"


@dataclass(frozen=True, eq=False)
class Instruction:
    """Assembly text in which `%n` stands for an operand. Those that it writes come first."""

    text: str
    roles: tuple[Role, ...] = ()
    operands: tuple[Expr, ...] = ()


Effect: TypeAlias = Barrier | Shuffle | Assign | Instruction
Statement: TypeAlias = Store | For | Let | If | Prefetch | Effect


@dataclass(frozen=True, eq=False)
class Kernel:
    """A body that runs once for each value of `item`, in any order: a CPU work item or a GPU block."""

    parameters: tuple[Tensor, ...]  # The program's own global tensors; the body reads them at flat addresses.
    sizes: tuple[Dim, ...]
    item: Var
    body: tuple[Statement, ...]
    registers: tuple[Tensor, ...] = ()
    shared: tuple[tuple[Tensor, int], ...] = ()  # Each with its byte offset.
    shared_bytes: int = 0
    thread: Var | None = None  # A GPU thread's number within its block.
    cluster: int = 1  # Consecutive items that share a cluster.
    counters: tuple[Var, ...] = ()  # Variables that start at zero and change by `Assign`.
    tensor_maps: tuple[TensorMap, ...] = ()
    overlapped: bool = False  # It waits for the kernel before it by itself.
    rough: bool = False  # It multiplies half types, beside whose rounding a quick `exp` is exact enough.
    wave: int = 0  # If not zero, so many consecutive items run at a time, and the next start when those have ended.
