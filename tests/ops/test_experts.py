"""A grouped product multiplies each run of rows by its own matrix."""

import numpy as np
import pytest
from evaluating import assert_close, normal, run

import kernsmith as ks


def expected(x, weights, ends):
    result = np.zeros((len(x), weights.shape[2]))
    for start, end, matrix in zip([0, *ends], ends, weights, strict=False):
        result[start:end] = x[start:end] @ matrix
    return result


def module_of(rows, weights):
    x, ends = ks.placeholder((rows, weights.shape[1])), ks.placeholder(weights.shape[:1], "int32")
    return ks.function([x, ends], [ks.ops.grouped_matmul(x, ks.constant(weights), ends)])


@pytest.mark.parametrize("rows", [2, 50])
def test_any_division_of_the_rows(rows):
    x, weights = normal(rows, 5), normal(3, 5, 7)
    executable = ks.compile(module_of(rows, weights))
    # The third needs the most padding, and the last leaves rows to no group.
    for ends in [(rows, rows, rows), (0, 0, rows), (1, 2, rows), (0, rows // 2, rows - 1)]:
        assert_close(executable(x, np.array(ends, "int32")), expected(x, weights, ends), 1e-5)


def test_a_run_time_number_of_rows():
    x, weights, ends = normal(37, 5), normal(3, 5, 7), np.array([9, 26, 37], "int32")
    module = module_of(ks.dim("rows", min=24, max=64), weights)
    assert_close(run(module, x, ends, rows=37), expected(x, weights, ends), 1e-5)


def test_an_end_is_needed_for_each_group():
    with pytest.raises(ks.Error, match="an integer end for each group"):
        ks.ops.grouped_matmul(ks.placeholder((4, 5)), ks.placeholder((3, 5, 7)), ks.placeholder((2,), "int32"))
