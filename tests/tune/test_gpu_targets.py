"""A small float16 linear layer tunes on every kind of target, and each builder and runner setting takes effect."""

import os
import threading

import numpy as np
import pytest
from pretend_tuning import Listener, PretendRunner
from real_tuning import children

import kernsmith as ks
from kernsmith.frontends.workloads import workload

GPUS = ["opencl", pytest.param("cuda", marks=pytest.mark.gpu)]
WEIGHTS = (np.random.default_rng(0).standard_normal((768, 2048), np.float32) / 32).astype(np.float16)


def linear(rows=4):
    a, w = ks.placeholder((rows, 2048), "float16", name="A"), ks.placeholder((768, 2048), "float16", name="W")
    k = ks.reduce_axis(2048, name="k")
    y = ks.compute((rows, 768), lambda i, j: ks.sum(a[i, k] * w[j, k], axis=k), name="linear")
    return ks.function([a, w], [y], params={w: WEIGHTS})


def assert_tuned_and_right(executable, rows):
    a = np.random.default_rng(1).standard_normal((rows, 2048), np.float32).astype(np.float16)
    assert {kernel.origin for kernel in executable.kernels} == {"tuned"}
    np.testing.assert_allclose(executable(a), a.astype(float) @ WEIGHTS.astype(float).T, rtol=2e-3, atol=2e-3)


def test_it_compiles_for_a_card_that_is_not_here():
    target = ks.Target("nvidia/geforce-rtx-2060")
    assert "__global__" in ks.compile(linear(), target).kernels[0].source
    runner = PretendRunner()
    runner.measure, runner.compare = lambda job, best: (1.0,), lambda jobs, seconds: [(1.0,)] * len(jobs)
    database = ks.tune(linear(), target, ks.Database.in_memory(), runner=runner, max_trials_global=3)
    assert len(database.get_all_tuning_records()) == 3


@pytest.mark.parametrize("target", GPUS)
def test_it_tunes_with_metaschedules_settings(target, tmp_path, monkeypatch):
    class Census(ks.Callback):
        def on_start(self, progress):
            self.workers = children() - before

    pauses, wait, before = [], threading.Event.wait, children()
    monkeypatch.setattr(
        threading.Event, "wait", lambda self, timeout=None: pauses.append(timeout) or wait(self, timeout)
    )
    config = ks.EvaluatorConfig(number=1, repeat=2, min_repeat_ms=1, enable_cpu_cache_flush=True)
    database = ks.tune(
        linear(),
        target,
        work_dir=tmp_path,
        max_trials_global=2,
        num_trials_per_iter=2,
        strategy="evolutionary",
        module_equality="ignore-ndarray",
        builder=ks.LocalBuilder(max_workers=3, timeout_sec=120),
        runner=ks.LocalRunner(timeout_sec=120, cooldown_sec=0.0123, alloc_repeat=2, evaluator_config=config),
        callbacks=[census := Census()],
        seed=0,
    )
    assert [len(record.run_secs) for record in database.records()] == [2 * 2] * 2
    assert len(census.workers) == 3 + 1
    assert pauses.count(0.0123) >= 2
    assert all(os.uname().nodename in record.device for record in database.records())
    assert_tuned_and_right(ks.compile(linear(), target, database), 4)


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize(
    ("settings", "phase"),
    [
        ({"builder": ks.LocalBuilder(1, timeout_sec=1e-5)}, "build"),
        ({"runner": ks.LocalRunner(timeout_sec=1e-5)}, "run"),
    ],
)
def test_each_timeout_takes_effect(target, settings, phase):
    with pytest.raises(ks.Error, match=f"{phase} failed: timed out after 1e-05 s"):
        ks.tune(linear(), target, **settings)


@pytest.mark.parametrize("target", ["cpu", "webgpu", *GPUS])
def test_every_small_count_of_rows_tunes(target):
    counts = (1, 2, 4, 15, 16, 17)
    layers = [linear(rows) for rows in counts]
    module = ks.function([layer.inputs[0] for layer in layers], [layer(layer.inputs[0]) for layer in layers])
    trials = 1 + (target in ("cpu", "cuda"))
    database = ks.tune(module, target, ks.Database.in_memory(), max_trials_per_task=trials, seed=0)
    assert [record.failure for record in database.failures()] == []
    assert len(database.best_records()) == len(counts)
    assert_tuned_and_right(ks.compile(linear(17), target, database), 17)


def test_a_broken_opencl_compiler_stops_tuning_with_its_own_message(monkeypatch):
    monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", "-D__kernel=out_of_order")
    listener = Listener()
    with pytest.raises(ks.Error, match=r"(?s)even the default schedule fails.*out_of_order"):
        ks.tune(workload("yolo:9"), "opencl", callbacks=[listener])
    assert len(listener.records) == 1


def test_a_broken_cuda_compiler_stops_tuning_with_its_own_message():
    with pytest.raises(ks.Error, match=r"(?s)even the default schedule fails.*gpu-architecture"):
        ks.tune(workload("yolo:9"), ks.Target("nvidia/geforce-rtx-2060", architecture=11))
