"""The central property: any legal trace, on awkward shapes, gives the reference's values and stays in its buffers."""

import pytest
from random_modules import KINDS, assert_matches_reference, compiled_with, random_module
from random_traces import random_space

import kernsmith as ks
from kernsmith.ir.trace import Trace
from kernsmith.schedule.schedule import PRIMITIVES


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("kind", KINDS)
def test_a_random_legal_trace_equals_the_reference(kind, seed):
    module = random_module(kind, seed)
    executable, _ = compiled_with(module, ks.Target("cpu", threads=3), random_space(seed))
    assert_matches_reference(executable, module, seed)


def test_random_traces_reach_the_primitives_and_replay_from_json_and_as_python():
    used = set()
    for kind in ("matmul", "convolution", "softmax"):
        for seed in range(10):
            for task in ks.extract_tasks(random_module(kind, seed)):
                original, stored, printed = (ks.Schedule(task) for _ in range(3))
                random_space(seed)(original)
                stored.replay(Trace.from_json(original.trace.to_json()))
                exec(str(original.trace), {"schedule": printed})
                assert repr(stored) == repr(printed) == repr(original)
                used |= {step.primitive for step in original.trace.steps}
    general = {"split", "fuse", "reorder", "peel", "pad", "bind", "inline", "compute_at", "consume_at", "stage_in"}
    assert (
        general | {"stage_out", "factor_reduction", "set_layout", "stream_reduction", "rewrite", "distribute"}
        <= used
        <= {*PRIMITIVES}
    )
