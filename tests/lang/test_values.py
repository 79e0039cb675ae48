"""Element expressions have the values and the types that the language promises."""

import math

import numpy as np
import pytest
from evaluating import assert_close, values_of

from kernsmith import lang as ks
from kernsmith.ir.errors import Error
from kernsmith.ir.expr import Holds, Read, gathers

FLOATS = np.array([-np.inf, -2.5, -1, -0.5, 0, 0.25, 0.5, 1, 1.5, 2.5, 30, np.inf, np.nan])


def mapped(function, *arrays):
    tensors = [ks.constant(array) for array in arrays]
    return ks.compute(tensors[0].shape, lambda i: function(*(tensor[i] for tensor in tensors)))


@pytest.mark.parametrize(
    "name",
    """absolute arccos arccosh arcsin arcsinh arctan arctanh ceil cos cosh exp exp2 expm1 floor isfinite isinf isnan
    log log10 log1p log2 rint sign sin sinh sqrt square tan tanh trunc""".split(),
)
def test_a_function_of_one_value_agrees_with_numpy(name):
    with np.errstate(all="ignore"):
        assert_close(values_of(mapped(getattr(ks, name), FLOATS)), getattr(np, name)(FLOATS), 1e-12)


@pytest.mark.parametrize("name", ["maximum", "minimum", "fmod", "power"])
def test_a_function_of_two_values_agrees_with_numpy(name):
    x, y = (grid.ravel() for grid in np.meshgrid(FLOATS, FLOATS))
    with np.errstate(all="ignore"):
        assert_close(values_of(mapped(getattr(ks, name), x, y)), getattr(np, name)(x, y), 1e-12)


def test_erf_agrees_with_the_math_module():
    assert_close(values_of(mapped(ks.erf, FLOATS)), [math.erf(x) for x in FLOATS], 1e-12)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: x // 3,
        lambda x: x % -3,
        lambda x: (x - 7) // 2 * 3 % 5,
        lambda x: x * x - 2**3,
        lambda x: x**5,
        lambda x: (x << 2) ^ (x >> 1) & 6 | 1,
        lambda x: (x > 2) & (x != 5) | (x == 0),
        lambda x: 20 // (x + 1) + abs(4 - x),
    ],
)
def test_operators_agree_with_python_on_indices_and_on_data(formula):
    expected = [formula(x) for x in range(9)]
    assert values_of(ks.compute(9, formula)).tolist() == expected
    assert values_of(mapped(formula, np.arange(9, dtype="int32"))).tolist() == expected


def test_integer_division_never_traps():
    low = np.iinfo("int32").min
    x, y = np.array([7, low, -7, 7], "int32"), np.array([0, -1, 2, -2], "int32")
    assert values_of(mapped(lambda a, b: a // b, x, y)).tolist() == [0, low, -4, -4]
    assert values_of(mapped(ks.trunc_divide, x, y)).tolist() == [0, low, -3, -3]
    assert values_of(mapped(lambda a, b: a % b, x, y)).tolist() == [0, 0, 1, -1]
    assert values_of(mapped(ks.fmod, x, y)).tolist() == [0, 0, -1, 1]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64"])
def test_a_cast_to_an_integer_truncates_and_saturates(dtype):
    limits = np.iinfo(dtype)
    got = values_of(mapped(lambda x: x.astype(dtype), np.array([np.nan, -1e30, 1e30, 2.9, -2.9, np.inf])))
    assert got.tolist() == [0, limits.min, limits.max, 2, max(-2, limits.min), limits.max]


def test_a_cast_to_a_narrower_float_rounds_and_a_bitcast_keeps_bits():
    assert values_of(mapped(lambda x: x.astype("float16"), np.array([2049.0, 1e6]))).tolist() == [2048, np.inf]
    assert values_of(mapped(lambda x: ks.bitcast(x, "uint32"), np.float32([1]))).tolist() == [0x3F800000]


@pytest.mark.parametrize(
    ("dtypes", "formula", "expected"),
    [
        (["float16"], lambda x: x * 0.5 + 1, "float16"),
        (["float16"], lambda x: np.float64(2) * x, "float16"),
        (["int8"], lambda x: x + 1, "int8"),
        (["int8"], lambda x: x * 0.5, "float32"),
        (["int32"], lambda x: x / 2, "float32"),
        (["int32"], ks.exp, "float32"),
        (["bool"], lambda x: x * 2, "int64"),
        (["int64", "float16"], lambda x, y: x + y, "float16"),
        (["float16", "float32"], lambda x, y: x + y, "float32"),
        (["float16", "bfloat16"], lambda x, y: x + y, "float32"),
        (["int8", "uint8"], lambda x, y: x + y, "int16"),
        (["float16"], lambda x: x * ks.where(x > 0, 1.0, 0.5), "float16"),
        (["float32"], lambda x: x > 0, "bool"),
    ],
)
def test_the_type_of_a_result(dtypes, formula, expected):
    tensors = [ks.placeholder(3, dtype) for dtype in dtypes]
    assert str(ks.compute(3, lambda i: formula(*(tensor[i] for tensor in tensors))).dtype) == expected


def test_a_large_index_beside_a_half_is_not_rounded_first():
    small = ks.constant(np.float16([2**-10]))
    assert values_of(ks.compute(70_000, lambda i: small[0] * i))[-1] == np.float16(69_999 / 1024)


def test_index_arithmetic_stays_linear_and_padding_is_one_guarded_read():
    x = ks.placeholder(8)
    (padded,) = ks.compute(20, lambda i: ks.where((i >= 2) & (i < 18), x[(i - 2) // 2], 0)).node.values
    assert isinstance(padded, Read)
    assert not any(gathers(padded.indices[0]))
    assert isinstance(ks.compute((4, 4), lambda i, j: i >= j).node.values[0], Holds)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda x, i: x[i] if i > 0 else 0, "ks.where"),
        (lambda x, i: 0 < i < 3, "chained comparisons"),
        (lambda x, i: max(x[i], 0), "ks.maximum"),
        (lambda x, i: math.exp(x[i]), "ks.exp"),
        (lambda x, i: x, "index the tensor"),
        (lambda x, i: None, "NoneType"),
        (lambda x, i: x[i, i], "one index for each"),
        (lambda x, i: x[1:], "gives one element"),
        (lambda x, i: x[i / 2], "use //"),
        (lambda x, i: x + x, "ks.ops.add"),
        (lambda x, i: np.exp(x[i]), "in place of NumPy's"),
        (lambda x, i: np.ones(4)[i], "ks.constant"),
        (lambda x, i: (np.float32(2) * x[i] < np.int8(1)) + (np.float64(2) < x[i]) + np.ones(4), "tensor of it"),
        (lambda x, i: x[i] & 1, "parentheses"),
        (lambda x, i: x[i].astype("int8") + 300, "300 does not fit in int8"),
        (lambda x, i: x[i].astype("float8"), "unknown type"),
        (lambda x, i: x[ks.reduce_axis(4, "k")], "reduce over it"),
        (lambda x, i: ks.sum(x[i], axis=0), "ks.reduce_axis"),
        (lambda x, i: sum(x[i] for _ in range(5000)), "limit of 200"),
        (lambda x, i: ks.bitcast(x[i], "int8"), "one width"),
    ],
)
def test_a_mistake_names_the_way_out(mistake, words):
    x = ks.placeholder(4)
    with pytest.raises(Error, match=words):
        ks.compute(4, lambda i: mistake(x, i))
