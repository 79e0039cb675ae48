"""The central property on GPUs: any legal trace gives the reference's values and stays in its buffers."""

import numpy as np
import pytest
from random_modules import KINDS, assert_matches_reference, compiled_with, random_module
from random_traces import random_space

from kernsmith.ir.program import Loop
from kernsmith.lower import lower

# OpenCL on a processor takes a second to build each kernel, so it gets few.
CASES = [
    *((kind, "opencl", number) for number, kind in enumerate(KINDS)),
    *(pytest.param(kind, "cuda", seed, marks=pytest.mark.gpu) for kind in KINDS for seed in range(8)),
]


def random_gpu_space(seed):
    """Random primitives, after which every loop that can run in parallel may be bound so."""
    random = np.random.default_rng(seed)

    def space(schedule):
        random_space(seed, steps=8, bindings=("block", "thread", "cluster", "vector", "unrolled"))(schedule)
        for name, (node, path) in schedule.program.places.items():
            if isinstance(node, Loop) and schedule.binding(name) == "serial" and random.random() < 0.7:
                with schedule.attempt():
                    if random.random() < 0.2:
                        schedule.pipeline(name, int(random.integers(2, 4)))
                    else:
                        schedule.bind(
                            name, random.choice(["block"] if not path else ["thread"] * 5 + ["cluster"]).item()
                        )
                    lower(schedule.program, schedule.target.hardware)

    return space


@pytest.mark.parametrize(("kind", "target", "seed"), CASES)
def test_a_random_legal_trace_equals_the_reference(kind, target, seed):
    module = random_module(kind, seed)
    executable, _ = compiled_with(module, target, random_gpu_space(seed))
    assert_matches_reference(executable, module, seed)
