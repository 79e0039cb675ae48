"""Spreads the prefetch of a tensor's next panel over the iterations that work on this one."""

from __future__ import annotations

from kernsmith.ir.expr import Memory
from kernsmith.ir.guard import Guard
from kernsmith.ir.index import Index, Var, flattened
from kernsmith.ir.kernel import Prefetch
from kernsmith.ir.program import Leaf, Loop, Path, descend
from kernsmith.ir.size import Extent, ceil_div, dims_of, greatest, least, product
from kernsmith.targets.processors import CACHE_LINE


def prefetches(loop: Loop, path: Path, known: Guard, unrolled: dict[Var, Index]) -> tuple[Prefetch, ...]:
    """One iteration's share of the hints. `path` ends with the loop."""
    hints: list[Prefetch] = []
    for tensor, name in loop.prefetched:
        depth = next((n for n, outer in enumerate(path) if outer.name == name), None)
        found = [
            (access, below)
            for leaf, below in descend(loop.body)
            if isinstance(leaf, Leaf)
            for access in leaf.reads
            if access.tensor is tensor and not access.children
        ]
        # The hint is dropped if later steps changed the loop or the read that it named.
        if depth is None or not found or tensor.memory is Memory.REGISTER:
            continue
        (access, below), between = found[0], [inner.var for inner in path[depth + 1 :]]
        start, panel = flattened(access.indices, tensor.shape).separated({*between, *(inner.var for inner in below)})
        length = greatest(panel.bounds[1]) + 1
        extents = [_turns(var, known) if n == 0 else greatest(var.extent) for n, var in enumerate(between)]
        if 0 in extents:
            continue  # Where the tail is all there is, the panel streams best by itself.
        step, line = ceil_div(length, product(extents)), CACHE_LINE // tensor.dtype.bytes
        address = start + length + flattened([var.index for var in between], extents) * step
        longest = ceil_div(length, product(max(least(extent), 1) for extent in extents))
        count = min(greatest(ceil_div(longest, line)), 16 if isinstance(step, int) else 4)
        offsets = [n * line if isinstance(step, int) else n * step // count for n in range(count)]
        hints += [Prefetch(tensor, (address + offset).substituted(unrolled)) for offset in offsets]
    return tuple(hints)


def _turns(var: Var, known: Guard) -> Extent:
    """The whole iterations of a loop, or of all the blocks that it is one of. None count in a run-time tail."""
    ends = {
        step: c.offset
        for c in known.conditions
        if isinstance(step := c.stride(var), int) and step and dims_of(c.offset)
    }
    if not ends:
        return var.extent
    return 0 if max(ends) > 0 else ends[min(ends)] // -min(ends) + 1
