"""How tuning records reach a compiled model."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from small_models import arguments_for, assert_close, dense, expected, norm, weight

import kernsmith as ks
from kernsmith import ops
from kernsmith.ir.trace import Call, Trace

MATMUL_AND_RELU = """
@I.ir_module
class Module:
    @T.prim_func
    def matmul(a: T.handle, b: T.handle, c: T.handle):
        A = T.match_buffer(a, (32, 32), "float32")
        B = T.match_buffer(b, (32, 32), "float32")
        C = T.match_buffer(c, (32, 32), "float32")
        for row, column, depth in T.grid(32, 32, 32):
            with T.block("C"):
                i, j, k = T.axis.remap("SSR", [row, column, depth])
                with T.init():
                    C[i, j] = 0.0
                C[i, j] = C[i, j] + A[i, k] * B[j, k]

    @T.prim_func
    def relu(A: T.Buffer((32, 32), "float32"), B: T.Buffer((32, 32), "float32")):
        for row, column in T.grid(32, 32):
            with T.block("B"):
                i, j = T.axis.remap("SS", [row, column])
                B[i, j] = T.max(A[i, j], 0.0)

    @R.function
    def main(x: R.Tensor((32, 32), "float32"), w: R.Tensor((32, 32), "float32")):
        cls = Module
        with R.dataflow():
            product = R.call_tir(cls.matmul, (x, w), R.Tensor((32, 32), dtype="float32"))
            result = R.call_tir(cls.relu, (product,), R.Tensor((32, 32), dtype="float32"))
            R.output(result)
        return result
"""


def linear(rows=24, name="x", seed=0):
    x = ks.placeholder((rows, 32), name=name)
    return ks.function([x], [dense(x, 48, seed)])


def origins(executable):
    return [kernel.origin for kernel in executable.kernels]


def assert_right(executable, module):
    arguments = arguments_for(module)
    assert_close(executable(*arguments), expected(module, arguments))


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    return ks.tune(linear(), "cpu", work_dir=tmp_path_factory.mktemp("tuned"), max_trials_global=3)


def test_tuning_a_script_leaves_it_equal_and_applying_the_records_does_not(tmp_path):
    module, target = ks.from_script(MATMUL_AND_RELU), ks.Target("llvm --num-cores=16")
    limits = {"max_trials_global": 4, "max_trials_per_task": 2}
    database = ks.tune(module, target, work_dir=tmp_path, op_names=["matmul"], **limits)
    assert module == ks.from_script(MATMUL_AND_RELU)
    assert ["matmul" in record.task_name for record in database.get_all_tuning_records()] == [True, True]
    scheduled = ks.apply_database(module, target, database)
    assert scheduled != module
    executable, (x, w) = ks.compile(scheduled), arguments_for(module)
    assert origins(executable) == ["tuned"]
    assert_allclose(executable(x, w), np.maximum(x @ w.T, 0), atol=1e-4)


def test_with_no_trials_a_script_compiles_for_a_gpu_that_is_not_there(tmp_path):
    module, target = ks.from_script(MATMUL_AND_RELU), "nvidia/geforce-rtx-3090-ti"
    database = ks.tune(module, target, work_dir=tmp_path, max_trials_global=0)
    assert " thread:" in str(ks.apply_database(module, target, database))
    (kernel,) = ks.compile(module, target, database).kernels
    assert kernel.origin == "default" and "threadIdx" in kernel.source


def test_fewer_trials_than_tasks_and_a_pruned_database(tmp_path):
    ids = ks.placeholder((2, 9), "int64", "ids")
    module = ks.function([ids], [ops.softmax(dense(norm(dense(ops.take(weight(11, 16), ids), 24)), 40))])
    tasks = ks.extract_tasks(module, "cpu")
    database = ks.tune(module, "cpu", work_dir=tmp_path / "all", max_trials_global=3)
    written = {record.task_name for record in database.get_all_tuning_records()}
    assert 0 < len(written) < len(tasks)
    database.dump_pruned(tmp_path / "pruned")
    executable = ks.compile(module, "cpu", ks.Database(tmp_path / "pruned"))
    assert {kernel.name for kernel in executable.kernels if kernel.origin == "tuned"} == written
    assert_right(executable, module)


def test_a_record_serves_a_task_with_other_names_and_weights(tuned):
    module = linear(name="other", seed=5)
    executable = ks.compile(module, "cpu", tuned)
    assert origins(executable) == ["tuned"]
    assert_right(executable, module)


def test_with_no_database_the_cache_is_used(tuned):
    assert origins(ks.compile(linear())) == ["default"]
    ks.Database().merge(tuned)
    assert origins(ks.compile(linear())) == ["tuned"]


@pytest.mark.parametrize(
    ("module", "options", "part"),
    [
        (linear(rows=25), {}, "shapes"),
        (linear(), {"target": ks.Target("cpu", threads=7)}, "target"),
        (linear(), {"precision": "tf32"}, "precision"),
    ],
    ids=["shapes", "target", "precision"],
)
def test_a_near_record_is_not_trusted_and_the_difference_is_named(tuned, caplog, module, options, part):
    executable = ks.compile(module, database=tuned, **options)
    assert origins(executable) in (["transferred"], ["default"])
    assert part in caplog.text
    assert_right(executable, module)


@pytest.mark.parametrize("step", [Call("split", ("no such loop", 4)), Call("no_such_primitive", ())])
def test_a_record_that_no_longer_replays_is_skipped_and_kept(tuned, tmp_path, caplog, step):
    (best,) = tuned.best_records()
    database = ks.Database(tmp_path)
    database.add([replace(best, trace=Trace((step,)))])
    executable = ks.compile(linear(), "cpu", database)
    assert "skipped" in caplog.text
    assert len(database.get_all_tuning_records()) == 1
    assert_right(executable, linear())


def test_a_record_that_replays_but_cannot_be_built_does_not_fail_the_compile(tuned, tmp_path, caplog):
    (best,) = tuned.best_records()
    (task,), target = ks.extract_tasks(linear(), "opencl"), ks.Target("opencl", max_threads=64)
    schedule = ks.Schedule(task, target)
    for loop in schedule.loops(schedule.stages[-1]):
        schedule.bind(loop, "thread")
    database = ks.Database(tmp_path)
    database.add([replace(best, target=target.key, trace=schedule.trace)])
    executable = ks.compile(linear(), target, database)
    assert origins(executable) == ["default"]
    assert "skipped" in caplog.text
    assert_right(executable, linear())
