"""Buffers that are live together never overlap, and the others share memory."""

import itertools
import random

import pytest
from small_models import BATCH, LENGTH

from kernsmith.graph.arena import Lifetime, planned
from kernsmith.ir.size import dims_of, value_of
from kernsmith.runtime.plan import ARENA_ALIGNMENT


@pytest.mark.parametrize("seed", range(10))
def test_live_buffers_are_apart_at_every_size(seed):
    draw = random.Random(seed)
    scales = [1, 1, BATCH, LENGTH, BATCH * LENGTH, LENGTH * LENGTH, (LENGTH + 1) // 2]
    lifetimes = [
        Lifetime(draw.choice(scales) * draw.randint(1, 3000), first, first + draw.randint(0, 6))
        for first in sorted(draw.randrange(30) for _ in range(40))
    ]
    places = planned(lifetimes)
    for values in itertools.product((1, 4), (1, 7, 40)):
        sizes = dict(zip(dims_of(BATCH, LENGTH), values, strict=True))
        spans = [(value_of(place.offset, sizes), value_of(place.offset + place.bytes, sizes)) for place in places]
        assert all(start % ARENA_ALIGNMENT == 0 for start, _ in spans)
        for (a, (start, stop)), (b, (begin, end)) in itertools.combinations(zip(lifetimes, spans, strict=True), 2):
            assert a.last < b.first or stop <= begin or end <= start


def test_a_chain_takes_turns_in_two_buffers():
    places = planned([Lifetime(4096, step, step + 1) for step in range(100)])
    assert max(place.offset + place.bytes for place in places) == 2 * 4096
