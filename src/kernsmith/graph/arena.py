"""Placing temporary buffers in one arena, where those that are never live together share memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from kernsmith.ir.size import Extent, at_most, ceil_div, typical
from kernsmith.runtime.plan import ARENA_ALIGNMENT, Temporary

# Only the slots freed last are tried, which keeps planning linear. They are also the likeliest to be in cache.
_SLOTS_TRIED = 32


@dataclass(frozen=True)
class Lifetime:
    """A buffer that is in use from step `first` to step `last`, both included."""

    bytes: Extent
    first: int
    last: int


def planned(lifetimes: Sequence[Lifetime]) -> tuple[Temporary, ...]:
    """A place for each buffer, given in the order of their first steps.

    Buffers take turns in slots, each as large as its largest. Offsets are sums of the slots' sizes, so the arena
    follows a call's run-time sizes and not their bounds.
    """
    sizes: list[Extent] = []
    free: list[int] = []
    ending: defaultdict[int, list[int]] = defaultdict(list)
    slots: list[int] = []
    now = 0
    for lifetime in lifetimes:
        while now < lifetime.first:
            free += ending.pop(now, [])
            now += 1
        need = lifetime.bytes
        recent = free[: -_SLOTS_TRIED - 1 : -1]
        comparable = [slot for slot in recent if at_most(need, sizes[slot]) or at_most(sizes[slot], need)]
        if comparable:
            # The tightest slot that is large enough, or else the one that must grow least.
            gaps = {slot: typical(sizes[slot] - need) for slot in comparable}
            slot = min(comparable, key=lambda slot: (gaps[slot] < 0, abs(gaps[slot])))
            free.remove(slot)
            sizes[slot] = sizes[slot] if at_most(need, sizes[slot]) else need
        else:
            slot = len(sizes)
            sizes.append(need)
        slots.append(slot)
        ending[lifetime.last].append(slot)
    offsets: list[Extent] = [0]
    for size in sizes:
        offsets.append(offsets[-1] + ceil_div(size, ARENA_ALIGNMENT) * ARENA_ALIGNMENT)
    return tuple(Temporary(offsets[slot], lifetime.bytes) for slot, lifetime in zip(slots, lifetimes, strict=True))
