"""Rankings and running sums agree with NumPy where they are long enough to be taken in runs and blocks."""

import numpy as np
import pytest

import kernsmith as ks


def with_ties(dtype, *shape):
    random = np.random.default_rng(shape)
    if dtype == "bool":
        return random.random(shape) < 0.01
    if "int" in dtype:
        limits = np.iinfo(dtype)
        return random.choice(np.array([limits.min, 0, 1, 7, limits.max], dtype), shape, p=[0.9, 0.05, 0.03, 0.01, 0.01])
    values = [-np.inf, -2.5, -0.0, 0.0, 1e-7, 3, np.inf, np.nan]
    return random.choice(values, shape, p=[0.5, 0.3, 0.1, 0.08, 0.005, 0.005, 0.005, 0.005]).astype(dtype)


@pytest.mark.parametrize(
    ("dtype", "largest"), [("float32", True), ("float16", False), ("float64", True), ("uint64", True), ("int32", False)]
)
def test_top_k_is_a_stable_sort_cut_short_at_every_length(dtype, largest):
    x = ks.placeholder((ks.dim("length", min=9, max=400), 3), dtype, name="x")
    best = ks.Executable(ks.compile(ks.function([x], ks.ops.top_k(x, 9, 0, largest))).plan, guarded=True)
    for length in (9, 10, 77, 400):
        array = with_ties(dtype, length, 3)
        ranks = np.unique(array, return_inverse=True)[1].reshape(array.shape)
        expected = np.argsort(-ranks if largest else ranks, 0, stable=True)[:9]
        values, positions = best(array)
        np.testing.assert_array_equal(positions, expected, strict=True)
        np.testing.assert_array_equal(values, np.take_along_axis(array, expected, 0), strict=True)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_a_long_sort_is_stable_at_every_length(dtype):
    length = ks.dim("length", min=1, max=270)
    x = ks.placeholder((2, length), dtype, name="x")
    sort = ks.Executable(ks.compile(ks.function([x], ks.ops.top_k(x, length))).plan, guarded=True)
    for count in (1, 32, 33, 129, 256, 270):
        array = with_ties(dtype, 2, count)
        array[1] = np.random.default_rng(count).integers(-(2**33), 2**33, count)
        ranks = np.unique(array, return_inverse=True)[1].reshape(array.shape)
        np.testing.assert_array_equal(sort(array)[1], np.argsort(-ranks, stable=True), strict=True)


@pytest.mark.parametrize("dtype", ["float32", "int8", "bool"])
def test_argmax_and_argmin_take_the_first_or_last_of_equals(dtype):
    array = with_ties(dtype, 37, 131)
    x = ks.placeholder(array.shape, dtype, name="x")
    first, last = ks.compile(ks.function([x], [ks.ops.argmax(x, 1), ks.ops.argmin(x, 0, last=True)]))(array)
    np.testing.assert_array_equal(first, array.argmax(1), strict=True)
    np.testing.assert_array_equal(last, 36 - array[::-1].argmin(0), strict=True)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_running_sum_is_right_at_every_length_and_a_nan_reaches_only_what_follows_it(axis):
    x = ks.placeholder(np.roll(np.array([ks.dim("length", max=100), 11]), axis).tolist(), name="x")
    sums = ks.compile(ks.function([x], [ks.ops.cumsum(x, axis), ks.ops.cumsum(x, axis, True, True)]))
    for length in (0, 1, 8, 9, 65, 100):
        array = np.random.default_rng(length).integers(-9, 9, (length, 11)).astype("float32")
        array[length // 2 : length // 2 + 1, 3] = np.nan
        after = np.concatenate([np.cumsum(array[::-1], 0)[::-1][1:], np.zeros((1, 11))])[:length]
        for got, expected in zip(sums(np.moveaxis(array, 0, axis)), (np.cumsum(array, 0), after), strict=True):
            np.testing.assert_array_equal(np.moveaxis(got, axis, 0), expected)
