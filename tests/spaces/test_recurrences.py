"""Recurrences on processors: runs that step together, and threads that share a step."""

import numpy as np
import pytest
import torch
from random_modules import compiled_with

import kernsmith as ks
from kernsmith.lower import lower
from kernsmith.spaces import default_space

HIDDEN, FEATURES = 37, 5


def lstm_and_module(steps, batch):
    torch.manual_seed(0)
    layer = torch.nn.LSTM(FEATURES, HIDDEN, bias=False).requires_grad_(False)
    x = ks.placeholder((steps, batch, FEATURES))
    weights = (ks.constant(weight.numpy()) for weight in layer.parameters())
    return layer, ks.function([x], [ks.ops.lstm(x, *weights)[0]])


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("batch", "threads"), [(1, 2), (13, 3), (2, 64)])
def test_an_lstm_equals_pytorchs_however_threads_divide_it(shared, batch, threads):
    layer, module = lstm_and_module(ks.dim("steps", min=1, max=40), batch)
    executable, _ = compiled_with(
        module,
        ks.Target("cpu", threads=threads),
        default_space,
        lambda name, options: shared if name == "share_steps" else options[0],
    )
    assert any(step.launch.wave for step in executable.plan.steps) == shared
    for steps in (1, 40):
        x = torch.randn(steps, batch, FEATURES)
        np.testing.assert_allclose(executable(x.numpy()), layer(x)[0].numpy(), atol=1e-5)


def test_runs_that_step_together_read_each_weight_once_for_several():
    target = ks.Target("cpu", threads=2)
    _, traces = compiled_with(lstm_and_module(3, 32)[1], target, default_space)
    decisions = {decision.name: decision.value for decision in traces[1].decisions}
    assert decisions["runs_an_item"] == 16 and decisions["tile"][0] > 1


def running_sums():
    x = ks.placeholder((4, 6, 8))

    def step(total, t, i):
        return ks.compute((8,), lambda j: total[j] + x[i, t, j], name="added")

    sums = ks.scan((4,), 6, lambda i: ks.compute((8,), lambda j: ks.const(0, "float32")), step, name="sums")
    schedule = ks.Schedule(ks.function([x], [sums]), ks.Target("cpu", threads=2))
    return schedule, *schedule.loops("added")


def test_parallel_loops_inside_the_steps_run_in_waves():
    schedule, runs, _, _ = running_sums()
    schedule.distribute(runs)
    schedule.spill("added")
    schedule.bind(schedule.loops("added")[1], "parallel")
    x = np.random.default_rng(0).standard_normal((4, 6, 8), np.float32)
    np.testing.assert_allclose(ks.compile(schedule)(x), x.cumsum(1), atol=1e-5)
    assert lower(schedule.program, schedule.target.hardware).kernels[-1].wave == 4


def test_steps_are_not_distributed():
    schedule, _, steps, _ = running_sums()
    with pytest.raises(ks.ScheduleError, match="its iterations depend on each other"):
        schedule.distribute(steps)


def test_one_threads_scratch_is_not_handed_to_another():
    schedule, runs, _, _ = running_sums()
    schedule.distribute(runs)
    schedule.bind(schedule.loops("added")[1], "parallel")
    with pytest.raises(ks.ScheduleError, match="must be in global memory"):
        ks.compile(schedule)
