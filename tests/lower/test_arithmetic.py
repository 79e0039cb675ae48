"""Element functions agree with NumPy in generated code, at their edges too."""

import ml_dtypes
import numpy as np
import pytest
import scipy.special

import kernsmith as ks

SPECIAL = np.array([0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 1e-45, 1e-38, 3e38, -3e38, 88.7, 88.8], "float32")


@pytest.fixture(params=["cpu", "opencl", "webgpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request):
    return request.param


def mapped(function, *arrays, target="cpu"):
    inputs = [ks.placeholder(array.shape, array.dtype, name=f"x{n}") for n, array in enumerate(arrays)]
    result = ks.compute(arrays[0].shape, lambda i: function(*(x[i] for x in inputs)))
    return ks.compile(ks.function(inputs, [result]), target)(*arrays)


@pytest.mark.parametrize(
    ("function", "exact"), [(ks.exp, np.exp), (ks.log, np.log), (ks.tanh, np.tanh), (ks.erf, scipy.special.erf)]
)
def test_vector_polynomials_are_within_their_stated_error(function, exact):
    every_magnitude = np.arange(0, 2**32, 4099, dtype="uint32").view("float32")
    x = np.concatenate([SPECIAL, every_magnitude, np.linspace(-12, 12, 500_001, dtype="float32")])
    with np.errstate(all="ignore"):
        expected = exact(x.astype("float64")).astype("float32")
    np.testing.assert_allclose(mapped(function, x), expected, rtol=5e-7, atol=2e-38)


@pytest.mark.parametrize(
    "name", "expm1 log1p sin cos tan arcsin arccos arctan sinh cosh arcsinh arccosh arctanh".split()
)
def test_the_other_functions_are_within_a_millionth_at_every_magnitude(name):
    near_one = 1 + np.outer([-1, 1], np.arange(50)).ravel() * 2.0**-24
    # The last is the float32 that lies nearest to a multiple of π/2.
    edges = np.array([*near_one, *-near_one, *np.arange(1, 999) * np.pi / 2, 89.2, 89.5, 16367173 * 2.0**72], "float32")
    every_magnitude = np.arange(0, 2**32, 16411, dtype="uint32").view("float32")
    x = np.concatenate([SPECIAL, edges, every_magnitude, np.linspace(-3, 3, 100_001, dtype="float32")])
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x.astype("float64")).astype("float32")
    np.testing.assert_allclose(mapped(getattr(ks, name), x), expected, rtol=1e-6, atol=2e-38)


def test_the_float_remainder_is_exact_however_large_the_quotient():
    drawn = np.random.default_rng(0).integers(0, 2**32, 300, dtype="uint32").view("float32")
    a, b = pairs([*SPECIAL, *drawn, 0.1, 3, 6, 49, 2**24], "float32")
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(mapped(ks.fmod, a, b), np.fmod(a, b))
    # Where every quotient in a vector is small, most of the division is skipped.
    b = np.random.default_rng(0).uniform(-2, 2, 1000).astype("float32")
    a = (b * 2.0 ** np.linspace(-2, 34, 1000) * 1.2345).astype("float32")
    np.testing.assert_array_equal(mapped(ks.fmod, a, b), np.fmod(a, b))
    # On either side of each small multiple, the rounded quotient misleads.
    b = np.tile(np.abs(drawn[np.isfinite(drawn)]), 3)[:, None].repeat(64, 1)
    with np.errstate(all="ignore"):
        multiples = b * np.random.default_rng(1).integers(1, 2048, b.shape).astype("float32")
        a = (multiples.view("int32") + np.arange(len(b), dtype="int32")[:, None] % 3 - 1).view("float32")
        np.testing.assert_array_equal(mapped(ks.fmod, a.ravel(), b.ravel()), np.fmod(a, b).ravel())


def test_mish_spelt_out_takes_no_logarithm():
    x = ks.placeholder((99,))
    module = ks.function([x], [ks.ops.multiply(x, ks.ops.tanh(ks.ops.softplus(x)))])
    (kernel,) = ks.compile(module, "arm/mali").kernels
    assert "exp" in kernel.source
    assert "log" not in kernel.source


def test_a_power_is_right_to_the_last_place_and_exact_where_it_can_be():
    special = [0, 1, 2, 3, 0.5, 2.5, 1e-45, 1e-39, 3e38, 2**24 - 1, 2**24 + 2, np.inf, np.nan, 1 + 2**-23, 1 - 2**-24]
    a, b = pairs([*special, *np.negative(special), -0.0], "float32")
    random = np.random.default_rng(0)
    bases = random.integers(1, 0x7F800000, 20_000, dtype="uint32").view("float32")
    bases[::2] = random.uniform(0.6, 1.5, 10_000)
    a, b = np.r_[a, bases], np.r_[b, (random.uniform(-150, 128, 20_000) / np.log2(bases)).astype("float32")]
    with np.errstate(all="ignore"):
        got, expected = mapped(ks.power, a, b), np.power(a.astype("float64"), b).astype("float32")
    np.testing.assert_allclose(got, expected, rtol=1.2e-7, atol=1.5e-45)
    np.testing.assert_array_equal(np.signbit(got[got == got]), np.signbit(expected[got == got]))
    a, b = (grid.ravel() for grid in np.mgrid[-63:64, 0:5].astype("float32"))
    np.testing.assert_array_equal(mapped(ks.power, a, b), a.astype(int) ** b.astype(int))


def test_saturating_functions_end_at_exactly_one():
    x = np.array([-1e30, -20, 20, 1e30], "float32")
    for function in (ks.tanh, ks.erf):
        np.testing.assert_array_equal(mapped(function, x), [-1, -1, 1, 1])


def pairs(values, dtype):
    return [grid.ravel() for grid in np.meshgrid(*[np.array(values).astype(dtype)] * 2)]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64"])
@pytest.mark.parametrize("name", ["floor_divide", "mod", "fmod", "left_shift", "right_shift", "maximum"])
def test_integer_functions_agree_with_numpy(name, dtype, target):
    ours = {
        "floor_divide": lambda a, b: a // b,
        "mod": lambda a, b: a % b,
        "left_shift": lambda a, b: a << b,
        "right_shift": lambda a, b: a >> b,
    }.get(name) or getattr(ks, name)
    limits = np.iinfo(dtype)
    a, b = pairs([limits.min, -7, -1, 0, 1, 3, 7, 8, 33, 64, limits.max], dtype)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(mapped(ours, a, b, target=target), getattr(np, name)(a, b))


@pytest.mark.parametrize("name", ["maximum", "minimum"])
def test_extremes_keep_nan_from_either_side(name, target):
    a, b = pairs([np.nan, -np.inf, -1, 2, np.inf], "float32")
    np.testing.assert_array_equal(mapped(getattr(ks, name), a, b, target=target), getattr(np, name)(a, b))


def test_float_floor_division_and_remainder_agree_with_numpy(target):
    a, b = pairs([-5.5, -3, -0.25, 1, 3, 7.5], "float32")
    np.testing.assert_array_equal(mapped(lambda x, y: x // y, a, b, target=target), a // b)
    np.testing.assert_array_equal(mapped(lambda x, y: x % y, a, b, target=target), a % b)


def test_casts_to_integers_truncate_and_saturate(target):
    x = np.array([np.nan, -np.inf, -3e9, -1.9, 1.9, 300, 3e9], "float32")
    low, high = -(2**31), 2**31 - 1
    assert mapped(lambda v: v.astype("int32"), x, target=target).tolist() == [0, low, low, -1, 1, 300, high]
    assert mapped(lambda v: v.astype("uint8"), x, target=target).tolist() == [0, 0, 0, 0, 1, 255, 255]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_types_round_to_nearest_even_and_widen_exactly(dtype, target):
    x = np.concatenate([SPECIAL, np.arange(0, 2**32, 2**12 * 37, dtype="uint32").view("float32")])
    with np.errstate(all="ignore"):
        half = x.astype(dtype)
        widened = half.astype("float32")
    np.testing.assert_array_equal(mapped(lambda v: v.astype(dtype), x, target=target).astype("float32"), widened)
    np.testing.assert_array_equal(mapped(lambda v: v.astype("float32"), half, target=target), widened)
