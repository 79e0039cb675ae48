"""What the spaces ask of one stage: its loops, and how its operands move along them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from kernsmith.ir.expr import Apply, Expr, Op, Read, Tensor, factors, halves, reads, walk
from kernsmith.ir.index import Index, Part, Var, flattened
from kernsmith.ir.program import Leaf, Loop
from kernsmith.ir.size import greatest, typical
from kernsmith.schedule import Schedule

IRREGULAR = 1 << 40  # The stride of a read that jumps about.
LONG_RUN = 128  # So many columns fill tiles with little waste.


def size(loops: Iterable[Var]) -> int:
    """The iterations of some loops together, at typical sizes."""
    return math.prod(max(typical(var.extent), 1) for var in loops)


def names(loops: Iterable[Var]) -> list[str]:
    return [var.name for var in loops]


def stride(tensor: Tensor, indices: Sequence[Index], var: Var) -> int:
    """How many elements one step of a loop usually moves an access: a wrap-around now and then is ignored."""
    return index_step(flattened(indices, tensor.shape), var)


def index_step(index: Index, var: Var) -> int:
    """The same for one index."""
    step = 0
    for digit, coefficient in index.terms.items():
        if digit is var:
            step += typical(coefficient)
        elif isinstance(digit, Part) and var in digit.variables:
            step += index_step(digit.form, var) // max(typical(digit.divisor), 1) * typical(coefficient)
        elif var in digit.variables:
            return IRREGULAR
    return min(abs(step), IRREGULAR)


@dataclass(frozen=True)
class Nest:
    """A stage with the loops that are its own to schedule, outermost first."""

    leaf: Leaf
    loops: tuple[Loop, ...]

    @staticmethod
    def of(schedule: Schedule, stage: str, at: str | None = None) -> Nest:
        """The stage and the loops around it inside `at`, down from the last that it shares with another stage."""
        leaf, path = schedule.stage(stage), schedule.program.places[stage][1]
        shared = [depth + 1 for depth, loop in enumerate(path) if loop.name == at or len(loop.body) > 1]
        return Nest(leaf, path[max(shared, default=0) :])

    @property
    def name(self) -> str:
        return self.leaf.name

    @property
    def spatial(self) -> list[Var]:
        """The loops that may run in any order, or at once."""
        return [loop.var for loop in self.loops if loop.var not in self.leaf.reduced and not loop.ordered]

    @property
    def reduced(self) -> list[Var]:
        return [loop.var for loop in self.loops if loop.var in self.leaf.reduced]

    @property
    def ordered(self) -> list[Var]:
        return [loop.var for loop in self.loops if loop.ordered]

    @property
    def points(self) -> int:
        return size(loop.var for loop in self.loops)

    def output_stride(self, var: Var) -> int:
        return stride(self.leaf.targets[0], self.leaf.indices, var)

    def footprint(self, access: Read) -> int:
        """About how many bytes of a tensor the nest reads."""
        touched = size(loop.var for loop in self.loops if loop.var in access.variables)
        return min(touched, typical(access.tensor.size)) * access.dtype.bytes

    def sides(self, combined: bool = False) -> list[Sides]:
        """The ways to see a sum of products as a batch of matrix products: one for each choice of the columns.

        With `combined`, each factor may combine a row's element with a column's, as in a distance.
        """
        leaf = self.leaf
        if leaf.reducer is None or leaf.reducer.op is not Op.ADD or not self.reduced:
            return []
        operands = [factor for factor in factors(leaf.values[0]) if reads(factor)]
        if combined := combined and all(factor.variables >= {*self.spatial} for factor in operands):
            operands = [*_direct_reads(*operands)]
        users = {var: frozenset(n for n, f in enumerate(operands) if var in f.variables) for var in self.spatial}
        found = []
        for right in dict.fromkeys(users[var] for var in reversed(self.spatial)):
            if 0 < len(right) < len(operands):
                columns = [var for var in self.spatial if users[var] == right]
                rows = [var for var in self.spatial if not users[var] & right]
                # Where a result's rows come between long runs of its columns, each run is a matrix of its own.
                step = min(map(self.output_stride, rows), default=IRREGULAR)
                run = [var for var in columns if self.output_stride(var) < step]
                columns = run if size(run) >= LONG_RUN else columns
                batch = [var for var in self.spatial if var not in columns and var not in rows]
                on_right = _direct_reads(*(operands[n] for n in sorted(right)))
                on_left = [access for access in _direct_reads(*operands) if access not in on_right]
                # Reads that are merely added up gain by a tile only if each is shared, along the whole sum.
                shared = rows and all(any(r.variables >= {*self.reduced} for r in side) for side in (on_left, on_right))
                if on_left and on_right and (shared or not combined):
                    found.append(Sides(batch, rows, columns, self.reduced, on_left, on_right))
        return found


def _direct_reads(*values: Expr) -> list[Read]:
    """The reads that give operands, and not those that give other reads their indices."""
    every = reads(*values)
    indices = reads(*(child for access in every for child in access.children))
    return [access for access in every if access not in indices]


@dataclass(frozen=True)
class Sides:
    """A contraction's loops by the operands that use them. The right operands use the columns and not the rows."""

    batch: list[Var]
    rows: list[Var]
    columns: list[Var]
    depth: list[Var]
    left: list[Read]
    right: list[Read]


def split_by_digits(schedule: Schedule, nest: Nest, tails: bool = False) -> Nest:
    """Split each loop of a reduction that its operands use through `//` or `%`, so that each uses only its digits.

    That turns the groups of a convolution, the phases of a transposed one, or the blocks of quantised weights into
    loops of their own. A loop over outputs that does not divide evenly is split only with `tails`.
    """
    parts = [d for access in nest.leaf.reads for index in access.indices for d in index.terms if isinstance(d, Part)]
    for var in nest.spatial + nest.reduced if nest.reduced else ():
        found = {part.modulus if part.divisor == 1 else part.divisor for part in parts if part.form.stride(var) == 1}
        cuts = sorted((cut for cut in found if isinstance(cut, int) and cut < greatest(var.extent)), reverse=True)
        nested = all(larger % smaller == 0 for larger, smaller in pairwise(cuts))
        if cuts and nested and (tails or var in nest.reduced or var.extent % cuts[0] == 0):
            schedule.split(var.name, *(larger // smaller for larger, smaller in pairwise([*cuts, 1])))
    return Nest.of(schedule, nest.name)


def conversion_steps(leaf: Leaf, accesses: Sequence[Read]) -> int:
    """The operations on the side of a product that is computed from just these reads."""
    tensors = {access.tensor for access in accesses}
    sides = [half for half in halves(leaf.values[0]) or () if {access.tensor for access in reads(half)} == tensors]
    return sum(isinstance(node, Apply) for node in walk(*sides[:1]))


def unit_loop(schedule: Schedule, loop: str) -> list[str]:
    """A loop of one iteration around a loop, for a recipe that needs a place there; and the old loop's new name."""
    whole, unit = schedule.split(loop, 1)
    schedule.reorder(unit, whole)
    return [unit, whole]


def is_constant(schedule: Schedule, tensor: Tensor) -> bool:
    """Whether a tensor is known when compiling, so that copying it into another layout is free."""
    program = schedule.program
    return tensor in program.constant or any(tensor in stage.outputs for stage in program.prepared.values())


def packs_free(schedule: Schedule, access: Read) -> bool:
    """Whether what a read gives is known when compiling. It is not if data picks among the constant's elements."""
    return is_constant(schedule, access.tensor) and not access.children
