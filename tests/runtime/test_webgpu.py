"""WebGPU's limits are met by pages, pools and folded grids, or else refused by name."""

from dataclasses import replace

import numpy as np
import pytest
from webgpu_limits import CRAMPED, assert_answers, call_of, sprawling

import kernsmith as ks
from kernsmith.runtime.webgpu.layout import bindings_of, limits_of, needed_limits


@pytest.fixture(scope="module")
def cramped():
    return ks.compile(sprawling(), CRAMPED)


def test_the_kernels_keep_within_the_limits_by_every_means(cramped):
    plan, gpu = cramped.plan, cramped.plan.hardware
    assert all(needed <= limits_of(gpu)[name] for name, needed in needed_limits(plan, gpu).items())
    bindings = [bound.pieces for step in plan.steps for bound in bindings_of(plan, step)]
    assert {piece.written for binding in bindings for piece in binding if piece.page} == {False, True}
    assert {piece.written for binding in bindings for piece in binding if len(binding) > 1} == {False, True}
    assert any("{ return; }" in kernel.source for kernel in plan.kernels)


@pytest.mark.parametrize("guarded", [False, True])
def test_a_model_past_every_limit_is_right_at_any_size(cramped, guarded, tmp_path):
    cramped.save(tmp_path / "model.ksx")
    executable = ks.Executable(ks.load(tmp_path / "model.ksx").plan, guarded=guarded)
    for rows in (3, 70, 0, 61, 1):
        arguments, expected = call_of(rows)
        assert_answers(executable(*arguments), expected)


def test_a_timer_gives_times_and_the_outputs(cramped):
    arguments, expected = call_of(70)
    timer = cramped.timer(*arguments, copies=2)
    assert timer.seconds(3) > 0
    assert len(timer.step_seconds()) == len(cramped.plan.steps)
    assert_answers(timer.outputs(), expected)


def test_a_table_over_the_adapters_binding_limit_is_split():
    table = np.arange(49408 * 768, dtype="int32").reshape(49408, 768)
    ids = np.array([0, 43690, 43691, 49407])  # A page ends inside the first of the middle rows.
    x = ks.placeholder(ids.shape, "int64")
    embed = ks.compile(ks.function([x], [ks.ops.take(ks.constant(table), x)]), "apple/m1-gpu-restricted")
    np.testing.assert_array_equal(embed(ids), table[ids])


def test_tensors_that_no_bindings_can_hold_are_refused():
    x = ks.placeholder((3000,), name="x")
    with pytest.raises(ks.Error, match=r"24,000 bytes.*do not fit the 5 bindings of 4,096 bytes"):
        ks.compile(ks.function([x], [ks.ops.exp(x)]), CRAMPED)


def test_kernels_past_the_adapters_limits_are_refused():
    x = ks.placeholder((4096,))
    schedule = ks.Schedule(ks.function([x], [ks.ops.exp(x)]), ks.Target("webgpu", max_threads=4096))
    for loop in schedule.split(schedule.loops(schedule.stages[0])[0], 64):
        schedule.bind(loop, "thread")
    with pytest.raises(ks.Error, match="maxComputeInvocationsPerWorkgroup of 4096"):
        ks.compile(schedule)(np.zeros(4096, "float32"))


def test_a_long_loop_is_right_or_refused():
    """Mesa's software driver stops it early, and says nothing."""
    x = ks.placeholder((ks.dim("n", max=70000),), "int32")
    total = ks.compile(ks.Schedule(ks.function([x], [ks.ops.sum(x)]), "webgpu"))
    assert total(np.ones(65000, "int32")) == 65000
    if "llvmpipe" in total.plan.hardware.name:
        with pytest.raises(ks.Error, match="would silently stop at 65535"):
            total(np.ones(70000, "int32"))
    else:
        assert total(np.ones(70000, "int32")) == 70000


def test_a_shader_that_does_not_compile_gives_the_compilers_message():
    x = ks.placeholder((5,))
    plan = ks.compile(ks.function([x], [ks.ops.negative(x, name="y")]), "webgpu").plan
    broken = replace(plan.kernels[0], code=plan.kernels[0].code.replace(b"= v;", b"= nonsense;"))
    with pytest.raises(ks.Error, match=r"(?s)refused kernel 'y'.*nonsense"):
        ks.Executable(replace(plan, kernels=(broken,)))(np.ones(5, "float32"))


def test_it_tunes_within_the_limits_of_a_tag():
    a, b = np.random.default_rng(0).standard_normal((2, 48, 48), "float32")
    x = ks.placeholder(a.shape)
    module, target = ks.function([x], [ks.ops.matmul(x, ks.constant(b))]), "apple/m1-gpu-restricted"
    database = ks.tune(module, target, ks.Database.in_memory(), max_trials_global=3)
    assert len(database.get_all_tuning_records()) == 3
    product = ks.compile(module, target, database)
    assert [kernel.origin for kernel in product.kernels] == ["tuned"]
    np.testing.assert_allclose(product(a), a @ b, atol=1e-4)
