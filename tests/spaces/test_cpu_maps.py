"""Maps and scatters that the CPU's space treats apart give NumPy's values, and stay inside their buffers."""

import numpy as np
import pytest

import kernsmith as ks


def guarded(inputs, output):
    return ks.Executable(ks.compile(ks.function(inputs, [output]), ks.Target("cpu", threads=2)).plan, guarded=True)


@pytest.mark.parametrize(("width", "times"), [(1, 2), (3, 2), (23, 2), (16, 2), (7, 4), (5, 3)])
def test_repeating_each_element_fills_whole_vectors_and_any_tail(width, times):
    array = np.random.default_rng(0).standard_normal((3, width), "float32")
    x = ks.placeholder(array.shape)
    repeated = ks.compute((3, width * times), lambda i, j: x[i, j // times] * 2)
    np.testing.assert_array_equal(guarded([x], repeated)(array), 2 * array.repeat(times, 1))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_the_last_of_a_scatters_duplicates_wins_along_any_axis(axis):
    random, shape = np.random.default_rng(axis), (21, 33, 47)
    base, updates = random.standard_normal((2, *shape), "float32")
    places = random.integers(0, shape[axis], shape)
    inputs = [ks.placeholder(shape, array.dtype) for array in (base, places, updates)]
    got = guarded(inputs, ks.ops.put_along_axis(*inputs, axis))(base, places, updates)
    for step in range(shape[axis]):
        np.put_along_axis(base, places.take([step], axis), updates.take([step], axis), axis)
    np.testing.assert_array_equal(got, base)


@pytest.mark.parametrize(
    ("rows", "lengths"), [(3, (1, 30)), (3, (16, 32, 16)), (99, (37, 2, 3, 150)), (2, (20011, 9000))]
)
def test_the_pieces_of_a_concatenation_meet_anywhere_in_a_vector(rows, lengths):
    parts = [np.random.default_rng(n).standard_normal((rows, n), "float32") for n in lengths]
    inputs = [ks.placeholder(part.shape) for part in parts]
    np.testing.assert_array_equal(guarded(inputs, ks.ops.concat(inputs, 1))(*parts), np.concatenate(parts, 1))


@pytest.mark.parametrize("shape", [(67, 1100), (1100, 67), (531, 139), (5, 9), (3, 101), (101, 3), (2, 50)])
def test_a_transposition_has_tails_in_blocks_of_either_shape(shape):
    array, x = np.random.default_rng(0).standard_normal(shape, "float32"), ks.placeholder(shape)
    np.testing.assert_array_equal(guarded([x], ks.ops.transpose(x))(array), array.T)


def test_edge_padding_repeats_the_last_element_of_an_axis_that_is_cropped_away():
    x = ks.placeholder((4,))
    assert guarded([x], ks.ops.pad(x, [(-4, 5)], "edge"))(np.arange(4, dtype="float32")).tolist() == [3] * 5


@pytest.mark.parametrize("name", ["sum", "max", "argmax"])
@pytest.mark.parametrize("shape", [(1, 333, 4501), (7, 301, 259)])
def test_the_columns_of_a_large_matrix_are_reduced_a_few_rows_at_a_time(name, shape):
    array, x = -np.random.default_rng(0).integers(1, 999, shape).astype("float32"), ks.placeholder(shape)
    np.testing.assert_array_equal(guarded([x], getattr(ks.ops, name)(x, 1))(array), getattr(array, name)(1))


@pytest.mark.parametrize("last", [2, 3, 4, 5])
def test_softmax_runs_along_a_middle_axis_before_a_short_one(last):
    array, x = np.random.default_rng(0).standard_normal((3, 77, last), "float32"), ks.placeholder((3, 77, last))
    expected = np.exp(array) / np.exp(array).sum(1, keepdims=True)
    np.testing.assert_allclose(guarded([x], ks.ops.softmax(x, 1))(array), expected, rtol=1e-5)
