"""Products whose results lie with their channels first."""

import numpy as np
import pytest
from random_modules import assert_matches_reference, compiled_with

import kernsmith as ks
from kernsmith.spaces import default_schedule, default_space


def biased_convolution(batch, size, taps):
    random = np.random.default_rng(0)
    x = ks.placeholder((batch, 20, *size))
    filters, bias = (ks.constant(random.standard_normal(shape, "float32")) for shape in ((19, 20, taps, taps), 19))
    return ks.function([x], [ks.ops.relu(ks.ops.conv(x, filters, bias, taps, 0))])


@pytest.mark.parametrize("batch", [1, 3])
def test_lanes_follow_the_pixels_that_the_epilogue_writes(batch):
    module = biased_convolution(batch, (23, 29), 1)
    (task,) = ks.extract_tasks(module, "cpu")
    schedule = default_schedule(task, ks.Target("cpu"))
    writer = schedule.stages[-1]
    assert schedule.stage(writer).indices[-1].stride(schedule.counter(schedule.loops(writer)[-1])) == 1
    assert_matches_reference(ks.compile(module), module)


@pytest.mark.parametrize("in_scratch", [False, True])
def test_lanes_along_the_channels_reach_their_planes_either_way(in_scratch):
    def decide(name, options):
        return {"columns": 0, "turn_in_scratch": in_scratch}.get(name, options[0])

    module = biased_convolution(2, (27, 33), 3)
    executable, (trace,) = compiled_with(module, "cpu", default_space, decide)
    assert "turn_in_scratch" in [decision.name for decision in trace.decisions]
    assert_matches_reference(executable, module)


def test_a_left_operand_that_lies_along_the_rows_is_packed_into_strips():
    x = ks.placeholder((150, 101))
    weights = ks.constant(np.random.default_rng(0).standard_normal((150, 37), "float32"))
    module = ks.function([x], [ks.ops.matmul(x, weights, transpose_a=True)])

    def decide(name, options):
        return {"columns": 0, "pack_strips": True}.get(name, options[0])

    executable, (trace,) = compiled_with(module, "cpu", default_space, decide)
    assert "pack_strips" in [decision.name for decision in trace.decisions]
    assert_matches_reference(executable, module)
