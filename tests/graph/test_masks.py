"""What lies under a mask in attention, whichever way the mask is written and the task is scheduled."""

import numpy as np
import pytest
import scipy.special
from random_modules import compiled_with

import kernsmith as ks
from kernsmith.spaces import default_space

LENGTH, SPOILT = 40, 29
MASKS = {
    "selected": lambda score, i, j: ks.where(j <= i, score, -np.inf),
    "added": lambda score, i, j: score + ks.where(j > i, -np.inf, 0.0),
    "added first": lambda score, i, j: ks.where(j <= i, 0.0, -np.inf) + score,
}


def attention(mask):
    """The inputs, the masked scores, and the result."""
    q, k, v = (ks.placeholder((LENGTH, 16), name=name) for name in "qkv")
    products = ks.ops.matmul(q, k, transpose_b=True)
    scores = ks.compute(products.shape, lambda i, j: MASKS[mask](products[i, j] * 0.25, i, j))
    return [q, k, v], scores, ks.ops.matmul(ks.ops.softmax(scores), v)


def arrays():
    q, k, v = np.random.default_rng(0).standard_normal((3, LENGTH, 16), np.float32)
    k[SPOILT] = np.nan
    return q, k, v


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("streamed", [True, False])
def test_a_key_of_nan_reaches_only_the_queries_that_see_it(mask, streamed):
    def decide(name, options):
        return 0 if name == "keys_a_block" and not streamed else options[0]

    inputs, _, result = attention(mask)
    executable, (trace,) = compiled_with(ks.function(inputs, [result]), "cpu", default_space, decide)
    assert ("stream_reduction" in str(trace)) == streamed
    q, k, v = arrays()
    expected = scipy.special.softmax(np.where(np.tri(LENGTH), q @ k.T / 4, -np.inf), axis=1) @ v
    assert np.isfinite(expected[:SPOILT]).all()
    np.testing.assert_allclose(executable(q, k, v), expected, atol=1e-5)


def test_scores_that_are_used_elsewhere_keep_their_nan():
    inputs, scores, result = attention("added")
    for other in (scores, ks.ops.min(scores, 1)):
        for output in ks.compile(ks.function(inputs, [result, other]))(*arrays()):
            assert np.isnan(output).reshape(LENGTH, -1).any(axis=1).all()
