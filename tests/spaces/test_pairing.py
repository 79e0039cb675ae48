"""A product with paired terms is as accurate as a plain one, and weights with which it would not be are left alone."""

import numpy as np
import pytest
from evaluating import normal
from random_modules import compiled_with, random_decisions

import kernsmith as ks
from kernsmith.spaces import default_space
from kernsmith.targets.hardware import Cpu

ZEN = "llvm -mcpu=znver5 --num-cores=2"


@pytest.fixture
def paired(monkeypatch):
    """Compiles with the terms paired, on any processor. Other decisions are drawn from a seed, if one is given."""
    monkeypatch.setattr(Cpu, "has_spare_adders", True)
    monkeypatch.setattr("kernsmith.spaces.cpu.pairing_options", lambda schedule, *_: [schedule.task.dense])

    def compiled(module, seed=None):
        decide = None if seed is None else random_decisions(seed)
        executable, traces = compiled_with(module, ks.Target("cpu", threads=2), default_space, decide)
        assert any("rewrite" in str(step) and "paired" in str(step) for trace in traces for step in trace.steps)
        return ks.Executable(executable.plan, guarded=True)

    return compiled


def linear(rows, weights):
    x = ks.placeholder((rows, len(weights)), name="x")
    return ks.function([x], [ks.ops.matmul(x, ks.constant(weights))])


def worst_error(got, x, weights):
    """As a share of the sum of the terms' sizes, which is what bounds a plain sum's error."""
    x = x.astype(np.float64)
    return np.max(np.abs(got - x @ weights) / (np.abs(x) @ np.abs(weights)))


@pytest.mark.parametrize("seed", [None, 0, 1, 2])
@pytest.mark.parametrize(("rows", "terms", "columns"), [(37, 211, 67), (131, 1031, 130)])
def test_odd_sizes_with_an_epilogue(paired, rows, terms, columns, seed):
    x, weights, bias = normal(rows, terms), normal(terms, columns), normal(columns)
    given = ks.placeholder(x.shape)
    module = ks.function(
        [given], [ks.ops.relu(ks.ops.add(ks.ops.matmul(given, ks.constant(weights)), ks.constant(bias)))]
    )
    expected = np.maximum(x.astype(np.float64) @ weights + bias, 0)
    np.testing.assert_allclose(paired(module, seed)(x), expected, rtol=0, atol=3e-6 * expected.max())


@pytest.mark.parametrize("seed", [None, 0, 1])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_pointwise_convolution_with_channels_first(paired, stride, seed):
    image, kernel = normal(2, 70, 13, 15), normal(90, 70, 1, 1)
    x = ks.placeholder(image.shape)
    module = ks.function([x], [ks.ops.conv(x, ks.constant(kernel), stride=stride)])
    expected = np.einsum("nchw,fc->nfhw", image[..., ::stride, ::stride].astype(np.float64), kernel[..., 0, 0])
    np.testing.assert_allclose(paired(module, seed)(image), expected, rtol=0, atol=3e-6 * expected.max())


def test_weights_may_come_first(paired):
    weights, x = normal(80, 96), normal(96, 50)
    given = ks.placeholder(x.shape)
    got = paired(ks.function([given], [ks.ops.matmul(ks.constant(weights), given)]))(x)
    assert worst_error(got.T, x.T, weights.T) < 1e-6


def test_rows_may_be_counted_at_run_time(paired):
    weights = normal(96, 80)
    executable = paired(linear(ks.dim("rows", max=100, typical=[64]), weights))
    for rows in (1, 19, 64, 100):
        x = normal(rows, 96)
        assert worst_error(executable(x), x, weights) < 1e-6


def test_rows_terms_and_columns_may_each_have_a_scale_of_their_own(paired):
    random = np.random.default_rng(0)
    rows, terms, columns = (10 ** random.uniform(-8, 8, count) for count in (40, 300, 70))
    x = (np.abs(normal(40, 300)) * rows[:, None] * terms).astype(np.float32)
    weights = (random.uniform(0.3, 3, (300, 70)) * np.sign(normal(300, 70)) * columns / terms[:, None]).astype(
        "float32"
    )
    assert worst_error(paired(linear(40, weights))(x), x, weights) < 1e-6


def test_a_row_with_outliers_keeps_its_accuracy(paired):
    x, weights = normal(32, 2048), normal(2048, 64)
    for row in range(32):
        x[row, 7 * row :: 512] *= 10.0 ** (row / 4)
    expected = x.astype(np.float64) @ weights
    errors = np.linalg.norm(paired(linear(32, weights))(x) - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < 7e-6


def test_zeros_infinities_and_nan_stay_in_their_rows_and_columns(paired):
    x, weights = normal(20, 128), normal(128, 64)
    x[1], x[2, 5], x[3, 40], x[4, 100], weights[:, 9] = 0, np.inf, -np.inf, np.nan, 0
    with np.errstate(invalid="ignore"):
        expected = x.astype(np.float64) @ weights
    got = paired(linear(20, weights))(x)
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-4)
    assert not got[1].any() and not got[5:, 9].any()


def with_one(value):
    weights = normal(256, 256)
    weights[3, 5] = value
    return weights


SPARSE = {
    "identity": np.eye(256),
    "all but the diagonal": 1 - np.eye(256),
    "triangle": np.tril(normal(256, 256)),
    "one column that picks one term": np.where(np.arange(256) == 7, np.eye(256), normal(256, 256)),
    "smooth bands": np.exp(-np.square(np.subtract.outer(np.arange(256), np.arange(256)) / 40)),
    "small integers": np.rint(2 * normal(256, 256)),
    "a NaN": with_one(np.nan),
    "an infinity": with_one(np.inf),
}


@pytest.mark.parametrize("kind", SPARSE)
def test_weights_that_could_pick_a_rows_small_elements_are_not_paired(kind):
    (task,) = ks.extract_tasks(linear(64, SPARSE[kind].astype(np.float32)), ZEN)
    assert not task.dense


def test_a_task_is_dense_only_if_all_its_calls_are_and_the_processor_gains():
    def layers(second):
        x = ks.placeholder((64, 256))
        return ks.function([x], [ks.ops.matmul(ks.ops.matmul(x, ks.constant(with_one(1))), ks.constant(second))])

    assert [task.dense for task in ks.extract_tasks(layers(with_one(2)), ZEN)] == [True]
    assert [task.dense for task in ks.extract_tasks(layers(np.eye(256, dtype="float32")), ZEN)] == [False]
    assert [task.dense for task in ks.extract_tasks(layers(with_one(2)), "llvm -mcpu=icelake-server")] == [False]
