"""Places a kernel's local tensors, reusing shared memory by lifetime."""

from __future__ import annotations

from collections.abc import Sequence

from kernsmith.ir.expr import Memory, Tensor
from kernsmith.ir.program import Leaf, Loop, Path, Tree, descend
from kernsmith.ir.size import greatest, round_up


def lifetimes(body: Sequence[Tree]) -> dict[Tensor, range]:
    """Every tensor that the trees use, in order of appearance, with the leaves during which it holds live values."""
    placed = [(leaf, path) for leaf, path in descend(body) if isinstance(leaf, Leaf)]
    spans: dict[Loop, range] = {}
    uses: dict[Tensor, list[tuple[int, Path]]] = {}
    for time, (leaf, path) in enumerate(placed):
        for loop in path:
            spans[loop] = range(spans.get(loop, range(time, time)).start, time + 1)
        for tensor in (*(access.tensor for access in leaf.reads), *leaf.targets):
            uses.setdefault(tensor, []).append((time, path))

    def lifetime(found: list[tuple[int, Path]]) -> range:
        # Inside the innermost loop around all uses, the tensor outlives every loop that holds one of them.
        (first, early), (last, late) = found[0], found[-1]
        depth = sum(a is b for a, b in zip(early, late, strict=False))
        start = spans[early[depth]].start if depth < len(early) else first
        return range(start, spans[late[depth]].stop if depth < len(late) else last + 1)

    return {tensor: lifetime(found) for tensor, found in uses.items()}


def shared_offsets(lives: dict[Tensor, range], alignment: int) -> tuple[tuple[tuple[Tensor, int], ...], int]:
    """The byte offset of each tensor in shared memory, and the bytes needed in all."""
    placed: dict[Tensor, range] = {}
    for tensor, life in lives.items():
        if tensor.memory is Memory.SHARED:
            length, start = round_up(greatest(tensor.size) * tensor.dtype.bytes, alignment), 0
            rivals = (
                at for other, at in placed.items() if lives[other].stop > life.start and life.stop > lives[other].start
            )
            for taken in sorted(rivals, key=lambda at: at.start):
                if taken.start < start + length:
                    start = max(start, taken.stop)
            placed[tensor] = range(start, start + length)
    return tuple((t, at.start) for t, at in placed.items()), max((at.stop for at in placed.values()), default=0)
