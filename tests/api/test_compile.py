"""What `compile` and `apply_database` take and give, and the package's names."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from small_models import MODELS, arguments_for, assert_close, dense, expected, weight

import kernsmith as ks
from kernsmith import ops
from kernsmith.ir.size import dims_of


def linear(name="x", seed=0):
    x = ks.placeholder((5, 16), name=name)
    return ks.function([x], [ops.relu(dense(x, 8, seed), name="y")])


def test_every_public_name_exists_and_importing_loads_nothing():
    assert all(getattr(ks, name) is not None for name in dir(ks))
    assert not hasattr(ks, "no_such_name")
    script = "import sys, kernsmith; assert 'numpy' not in sys.modules; import kernsmith.tune.records.record"
    script += "; assert callable(kernsmith.tune)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_executable_describes_itself():
    executable = ks.compile(linear())
    assert [tuple(port) for port in executable.inputs + executable.outputs] == [
        ("x", (5, 16), "f4"),
        ("y", (5, 8), "f4"),
    ]
    ((task,), (kernel,)) = ks.extract_tasks(linear(), "cpu"), executable.kernels
    assert (kernel.name, kernel.origin) == (task.name, "default")
    assert (task.name, task.weight, task.flops) == ("fused_linear_y", 1, 5 * 8 * (2 * 16 + 2))


def test_only_the_packed_copy_of_a_weight_is_kept_and_calls_share_it():
    x, matrix = ks.placeholder((64, 256)), weight(256, 256)
    y = ops.relu(ops.matmul(ops.relu(ops.matmul(x, matrix)), matrix))
    plan = ks.compile(ks.function([x], [y])).plan
    assert matrix.array.nbytes <= sum(array.nbytes for array in plan.constants) < 1.5 * matrix.array.nbytes


def test_a_scheduled_module_prints_compares_and_compiles(target):
    module = linear()
    scheduled = ks.apply_database(module, target)
    assert module == linear() and scheduled != module and module != scheduled
    assert scheduled == ks.apply_database(linear("renamed"), target)
    assert scheduled != ks.apply_database(linear(seed=1), target)
    assert "task fused_linear_y (default):" in str(scheduled) and "y = fused_linear_y(x, " in str(scheduled)
    arguments = arguments_for(module)
    assert_close(ks.compile(scheduled)(*arguments), expected(module, arguments))
    assert ks.compile(scheduled, target).plan.hardware == ks.Target(target).hardware


def test_a_schedule_made_by_hand_compiles():
    x, ids = ks.placeholder((10,), name="x"), ks.placeholder((10,), "int64", "ids")
    table = ks.constant(np.arange(4, dtype=np.float32))
    schedule = ks.Schedule(ks.function([x, ids], [ks.compute((10,), lambda i: x[i] + table[ids[i]], "y")]), "cpu")
    schedule.split(schedule.loops("y")[0], 4)
    executable = ks.compile(schedule)
    assert_array_equal(executable(x=np.ones(10, np.float32), ids=np.arange(10) % 4), 1 + np.arange(10) % 4)
    with pytest.raises(ks.Error, match="out of range"):
        executable(np.ones(10, np.float32), np.arange(10))


def test_a_schedule_of_a_task_takes_its_constants_as_arguments():
    (task,) = ks.extract_tasks(linear(), "cpu")
    x, matrix, bias = arguments_for(task)
    assert_allclose(ks.compile(ks.Schedule(task, "cpu"))(x, matrix, bias), (x @ matrix.T + bias).clip(0), atol=1e-5)


def test_mistakes_are_errors_that_say_what_to_do():
    scheduled = ks.apply_database(linear(), "cpu")
    with pytest.raises(ks.Error, match=r"expected a module.*not str"):
        ks.compile("model.onnx")
    with pytest.raises(ks.Error, match="is scheduled for"):
        ks.compile(scheduled, "nvidia/nvidia-h100")
    with pytest.raises(ks.Error, match="pass precision= to apply_database"):
        ks.compile(scheduled, precision="float16")


def test_eight_threads_share_one_executable(target):
    module = MODELS["gated_block"]()
    executable = ks.compile(module, target)
    inputs = [np.random.default_rng(n).standard_normal((5 + n, 8), np.float32) for n in range(8)]
    with ThreadPoolExecutor(8) as pool:
        runs = list(pool.map(lambda x: [executable(x) for _ in range(20)], inputs))
    (length,) = dims_of(*module.inputs[0].shape)
    for x, results in zip(inputs, runs, strict=True):
        assert_close(results, expected(module, [x], {length: len(x)}) * 20)
