"""Named sizes are solved from the shapes of the inputs."""

import pytest
from handmade_plans import N, operands, sum_plan, vector

from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import Error
from kernsmith.ir.expr import Tensor
from kernsmith.ir.size import Dim, Size
from kernsmith.runtime import Executable
from kernsmith.runtime.sizing import solve

BATCH, PAST = Dim("batch", 1, 8), Dim("past", 0, 100)
B, P = Size.of(BATCH), Size.of(PAST)


def solved(declared, given):
    return solve([Tensor(f"x{n}", shape, DType.FLOAT32) for n, shape in enumerate(declared)], given)


def test_a_size_may_be_scaled_shifted_or_multiplied_by_a_later_one():
    assert solved([(B * (P + 1),), (2 * B + 3,)], [(18,), (9,)]) == {BATCH: 3, PAST: 5}


def test_a_quotient_is_checked_once_its_size_is_known():
    assert solved([(P // 2, P)], [(3, 7)]) == {PAST: 7}
    with pytest.raises(Error, match="past = 7"):
        solved([(P // 2, P)], [(4, 7)])


@pytest.mark.parametrize(
    ("declared", "given", "message"),
    [
        ([(2 * B,)], [(5,)], "must have shape"),
        ([(P + 1,)], [(0,)], "past = -1, outside the range 0 to 100"),
        ([(B, 3)], [(2, 4)], r"must have shape \(batch, 3\), but has shape \(2, 4\)"),
        ([(B * P,)], [(6,)], "cannot solve batch\\*past"),
    ],
)
def test_shapes_that_no_sizes_give_are_refused(declared, given, message):
    with pytest.raises(Error, match=message):
        solved(declared, given)


def test_sizes_that_make_a_length_negative_are_refused():
    with pytest.raises(Error, match="with n = 2, a length of n - 3 is negative"):
        Executable(sum_plan("cpu", outputs=(vector("total", N - 3),)))(*operands(2))
