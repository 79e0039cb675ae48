"""The units that can multiply matrices, and a model of how long each takes with a given tile."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from kernsmith.ir.dtype import DType
from kernsmith.ir.expr import Read, factors, reads
from kernsmith.ir.program import Leaf
from kernsmith.targets.atoms import WARP, has_atom, operand_of
from kernsmith.targets.hardware import Gpu

WARPGROUP = 4 * WARP
# In cycles of one processor, fitted to float16 products and convolutions on an H100.
SECOND_KERNEL = 2000
CLUSTER_EXCHANGE = 330
BYTES_A_CYCLE = 90  # That one processor can take from the second-level cache, when few others do.
CROWDED_BYTES_A_CYCLE = 44


@dataclass(frozen=True)
class Engine(ABC):
    """With `split`, a float32 product is three of the engine's. With `bulk`, the copy engine brings the operands."""

    dtype: DType
    split: bool = False
    bulk: bool = False

    family: ClassVar[str]
    # The rows and columns that a tile may have at most, and the most sums that fit the registers.
    heights: ClassVar[tuple[int, ...]]
    widths: ClassVar[tuple[int, ...]]
    most_sums: ClassVar[int] = 256 * 128

    @property
    def name(self) -> str:
        return self.family + " tma" * self.bulk + " split" * self.split

    @property
    @abstractmethod
    def terms(self) -> int:
        """The terms that one instruction takes."""

    @property
    @abstractmethod
    def granules(self) -> tuple[int, int]:
        """A tile's rows and columns are multiples of these."""

    @abstractmethod
    def threads(self, gpu: Gpu, rows: int, columns: int) -> int:
        """How many multiply a tile."""

    @abstractmethod
    def step_cycles(self, gpu: Gpu, rows: int, columns: int) -> float:
        """Cycles for one term of a tile, on a processor that has nothing else to do."""

    def shapes(self) -> Iterator[tuple[int, int]]:
        return ((m, n) for m in self.heights for n in self.widths if m * n * (1 + self.split) <= self.most_sums)


class Fma(Engine):
    """Each thread multiplies and adds on its own."""

    family = "fma"
    heights = widths = (16, 32, 64, 128)
    most_sums = 128 * 128
    terms, granules = 4, (8, 8)

    def threads(self, gpu: Gpu, rows: int, columns: int) -> int:
        return rows * columns // math.prod(thread_tile(gpu, rows, columns))

    def step_cycles(self, gpu: Gpu, rows: int, columns: int) -> float:
        down, across = thread_tile(gpu, rows, columns)
        loads = 2 * (down + across) / (down * across)
        return rows * columns / 128 * (1.1 + loads) * math.sqrt(max(1, 256 / self.threads(gpu, rows, columns)))


class TensorCores(Engine):
    """A team of threads issues each atom."""

    team: ClassVar[int]

    @abstractmethod
    def atom(self, gpu: Gpu, columns: int) -> str:
        """The atom for a team that has so many columns."""

    @abstractmethod
    def teams(self, rows: int, columns: int) -> tuple[int, int]:
        """How many teams share a tile's rows, and its columns."""

    @property
    def terms(self) -> int:
        return 32 // self.dtype.bytes

    @property
    def atoms_a_term(self) -> float:
        return (3 if self.split else 1) / self.terms

    def threads(self, gpu: Gpu, rows: int, columns: int) -> int:
        return self.team * math.prod(self.teams(rows, columns))


class Mma(TensorCores):
    family, team = "mma", WARP
    heights, widths = (16, 32, 64, 128, 256), (8, 16, 32, 64, 128)
    granules = 16, 8

    def atom(self, gpu: Gpu, columns: int) -> str:
        return f"mma.{self.dtype}" if has_atom(gpu, f"mma.{self.dtype}") else f"mma.turing.{self.dtype}"

    def teams(self, rows: int, columns: int) -> tuple[int, int]:
        """Enough warps to fill a processor, each with a squarish part."""
        down = across = 1
        while down * across < (8 if rows * columns >= 128 * 128 else 4):
            if rows // down % 32 == 0 and (rows // down >= columns // across or columns // across % 16):
                down *= 2
            elif columns // across % 16 == 0:
                across *= 2
            else:
                break
        return down, across

    def step_cycles(self, gpu: Gpu, rows: int, columns: int) -> float:
        down, across = self.teams(rows, columns)
        products = rows * columns / 128 * (1.4 if gpu.architecture >= 90 else 2)
        return self.atoms_a_term * max(products, (rows * across + columns * down) / 4) * 4 / min(down * across, 4)


class Wgmma(TensorCores):
    family, team = "wgmma", WARPGROUP
    heights, widths = (64, 128, 256), (8, 16, 32, 48, 64, 96, 128, 192, 256)

    @property
    def granules(self) -> tuple[int, int]:
        return 64, 16 if self.dtype is DType.INT8 else 8

    def atom(self, gpu: Gpu, columns: int) -> str:
        return f"wgmma.n{columns}.{self.dtype}"

    def teams(self, rows: int, columns: int) -> tuple[int, int]:
        return min(rows // 64, 2), 1

    def step_cycles(self, gpu: Gpu, rows: int, columns: int) -> float:
        # Without the copy engine, each step waits for its products before the next is fetched.
        return self.atoms_a_term * rows / 64 * max(columns / 2, 16 + columns / 4) * (1 if self.bulk else 2)


def engines(gpu: Gpu, leaf: Leaf) -> list[Engine]:
    """The engines that can do a sum of products on this GPU, fastest first."""
    values, dtypes = zip(*map(operand_of, factors(leaf.values[0])), strict=True)
    plain = Fma(max((value.dtype for value in values), key=lambda dtype: dtype.bytes))
    fits = gpu.warp == WARP and gpu.max_threads >= 2 * (WARPGROUP + WARP)
    if not fits or len(values) != 2 or dtypes[0] is not dtypes[1] or not all(map(reads, values)):
        return [plain]
    split = dtypes[0] is None
    splittable = all(
        isinstance(v, Read) and v.dtype is DType.FLOAT32 and v.fill == 0 and not v.children for v in values
    )
    # On other cards, three products on tensor cores are no faster than one without them.
    if split and not (splittable and gpu.architecture in (80, 90)):
        return [plain]
    found = Wgmma(plain.dtype, split, bulk=True), Mma(plain.dtype, split), Wgmma(plain.dtype, split)
    return [*(engine for engine in found if has_atom(gpu, engine.atom(gpu, 64))), plain]


def thread_tile(gpu: Gpu, rows: int, columns: int) -> tuple[int, int]:
    """The rows and columns of sums that each thread keeps, when threads multiply on their own."""
    down = across = 2
    while rows * columns // (down * across) > (min(256, gpu.max_threads) if down * across >= 16 else 64):
        down, across = (2 * down, across) if down < across or across * 2 > columns else (down, 2 * across)
    return down, across


def cycles(gpu: Gpu, engine: Engine, tiles: int, shape: tuple[int, int], depth: int, split: int, gathers: int) -> float:
    """About the time of a kernel with this many tiles, each shared by `split` blocks.

    For each term, `gathers` of a tile's rows and columns are fetched element by element.
    """
    rows, columns = shape
    clustered = 1 < split <= gpu.max_cluster
    # A cluster must find room for all its blocks in one group of processors.
    processors = gpu.processors * (0.97 if split == 2 else 0.91) if clustered else gpu.processors
    load, crowd = math.ceil(tiles * split / processors), min(tiles * split / gpu.processors, 1)
    rate = (BYTES_A_CYCLE + (CROWDED_BYTES_A_CYCLE - BYTES_A_CYCLE) * crowd) / (1 if engine.bulk else 1.5)
    fetch = (rows + columns) * engine.dtype.bytes * (1 + engine.split) / rate + gathers / 4
    compute = engine.step_cycles(gpu, rows, columns)
    loop = math.ceil(depth / split) * (max(compute, fetch) + 0.2 * min(compute, fetch))
    ending = 150 + rows * columns * (1 / 6 + (0 if split == 1 else 1 / 4 if clustered else 5 / 8))
    joining = 0 if split == 1 else CLUSTER_EXCHANGE if clustered else SECOND_KERNEL
    return load * (loop + ending) + joining + engine.split * SECOND_KERNEL
