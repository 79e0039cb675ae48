"""A read that can leave its tensor is refused, unless it is guarded or its index comes from data."""

import numpy as np
import pytest
from evaluating import run, values_of

from kernsmith import lang as ks
from kernsmith.ir.errors import Error
from kernsmith.ir.expr import gathers, reads

X = ks.constant(np.float32([10, 20, 30, 40]), "X")
IDS = ks.constant(np.int32([2, -1, 7, 0, 0, 0, 0, 0]), "ids")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda i: ks.where(i < 4, X[i], 0), [10, 20, 30, 40, 0, 0, 0, 0]),
        (lambda i: ks.where(i < 4, X[i], X[7 - i]), [10, 20, 30, 40, 40, 30, 20, 10]),
        (lambda i: ks.where((i < 2) | (i > 5), -1, X[i - 2]), [-1, -1, 10, 20, 30, 40, -1, -1]),
        (lambda i: ks.where(~((i >= 2) & (i <= 5)), -1, X[i - 2] + 1), [-1, -1, 11, 21, 31, 41, -1, -1]),
        (lambda i: ks.where(i >= 3, ks.where(i < 7, X[i - 3], 2), 1), [1, 1, 1, 10, 20, 30, 40, 2]),
        (lambda i: ks.where(i % 2 == 1, X[(i - 1) // 2], 0), [0, 10, 0, 20, 0, 30, 0, 40]),
        (lambda i: ks.where((i >= 4) & (i % 2 == 0), X[(i - 4) // 2], 0), [0, 0, 0, 0, 10, 0, 20, 0]),
        (lambda i: ks.where((i < 4) & (IDS[i] > 0), X[i], 0), [10, 0, 30, 0, 0, 0, 0, 0]),
        (lambda i: ks.where(i * i < 4, X[i * i], 0), [10, 20, 0, 0, 0, 0, 0, 0]),
        (lambda i: X[ks.minimum(i, 3)], [10, 20, 30, 40, 40, 40, 40, 40]),
        (lambda i: X[ks.clamp(i - 2, 4)], [10, 10, 10, 20, 30, 40, 40, 40]),
        (lambda i: X.get(i - 1, fill=5), [5, 10, 20, 30, 40, 5, 5, 5]),
        (lambda i: X.get(IDS[i], fill=5), [30, 5, 5, 10, 10, 10, 10, 10]),
        (lambda i: X[IDS[i]], [30, 10, 40, 10, 10, 10, 10, 10]),
    ],
)
def test_a_guarded_read_is_accepted(body, expected):
    assert values_of(ks.compute(8, body)).tolist() == expected


@pytest.mark.parametrize(
    "body",
    [
        lambda i: X[i],
        lambda i: X[-1],
        lambda i: ks.where(i <= 4, X[i], 0),
        lambda i: ks.where(i < 4, 0, X[i]),
        lambda i: ks.where((i < 4) | (IDS[i] > 0), X[i], 0),
        lambda i: ks.where(IDS[i] > 0, X[i], 0),
        lambda i: ks.where(X[i] > 0, 1, 0),
        lambda i: ks.where(i < 4, X[i], 0) + X[i],
        lambda i: X[ks.minimum(i, 4)],
        lambda i: ks.sum(X[i % 4 + (k := ks.reduce_axis(2))], axis=k),
    ],
)
def test_an_unguarded_read_is_refused(body):
    with pytest.raises(Error, match="'Y' leaves the bounds of 'X'"):
        ks.compute(8, body, name="Y")


def test_the_refusal_shows_a_point_that_is_outside():
    wide = ks.placeholder((1 << 30, 1 << 20), name="wide")
    with pytest.raises(
        Error, match=f"axis 0, of size {1 << 30}, the index i \\+ 1 is {1 << 30} at i = {(1 << 30) - 1}"
    ):
        ks.compute(wide.shape, lambda i, j: wide[i + 1, j])


def test_a_where_outside_a_reduction_guards_the_reads_inside():
    k = ks.reduce_axis(2)
    assert values_of(ks.compute(5, lambda i: ks.where(i < 3, ks.sum(X[i + k], axis=k), 0))).tolist() == [
        30,
        50,
        70,
        0,
        0,
    ]


def test_run_time_sizes_are_checked_over_their_range():
    n = ks.dim("n", max=100)
    x = ks.placeholder(n, name="x")
    with pytest.raises(Error, match="n = 1"):
        ks.compute(n, lambda i: x[1])
    shifted = ks.compute(n + 1, lambda i: ks.where(i < n, x[n - 1 - i], x[0] * n))
    assert run(ks.function([x], [shifted]), np.float32([1, 2, 4]), n=3).tolist() == [4, 2, 1, 3]


@pytest.mark.parametrize(
    ("body", "checked"),
    [
        (lambda i: X[IDS[i]], True),
        (lambda i: X[ks.clamp(IDS[i], 4)], False),
        (lambda i: ks.where(IDS[i] >= 0, X[IDS[i]], 0), False),
        (lambda i: ks.where(X[0] > 0, X[IDS[i]], 0), True),
    ],
)
def test_an_index_from_data_is_checked_unless_clamped_or_tested(body, checked):
    accesses = [access for access in reads(*ks.compute(8, body).node.values) if access.tensor is X]
    assert [digit.checked for access in accesses for digit in gathers(access.indices[0])] == [checked]
