"""The reference evaluator's fast paths agree with plain loops and with NumPy."""

import itertools
import random

import ml_dtypes
import numpy as np
import pytest
from evaluating import assert_close, normal, run, values_of

from kernsmith import lang as ks
from kernsmith.ir.dtype import DType
from kernsmith.ir.expr import Const, Op, Operand, Tensor, apply, gathered, read
from kernsmith.ir.index import Var
from kernsmith.ir.reference import evaluate, fold, nodes, sample, stages
from kernsmith.ir.stage import Reducer, Scatter


@pytest.fixture(params=[False, True], ids=["one box", "many boxes"])
def boxes(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(stages, "BOX_POINTS", 7)
        monkeypatch.setattr(nodes, "BOX_POINTS", 7)
        monkeypatch.setattr(stages, "_OPERAND_POINTS", 7)


def random_index(chance):
    """A function of four positions that is valid on integers and on indices."""
    first, second = chance.sample(range(4), 2)
    scale, other, offset = chance.choice([1, 1, 2, -1, 9]), chance.choice([0, 0, 1, 3]), chance.randint(-2, 2)
    divisor, modulus = chance.choice([1, 1, 2, 3]), chance.choice([99, 99, 2, 3])
    if chance.random() < 0.5:
        return lambda p: p[first] * scale + p[second] * other + offset
    return lambda p: (p[first] + p[second] * other) // divisor % modulus * scale + offset


@pytest.mark.usefixtures("boxes")
@pytest.mark.parametrize("seed", range(60))
def test_a_random_stage_agrees_with_loops(seed):
    chance = random.Random(seed)
    extents = [chance.choice([1, 2, 4, 5, 6]) for _ in range(4)]
    arrays = [normal(5, 6, seed=seed), normal(7, 4, 3, seed=seed)[::-1, :, 1].T]
    places = [[random_index(chance) for _ in range(2)] for _ in arrays]
    tensors, over = [ks.constant(array) for array in arrays], [ks.reduce_axis(extent) for extent in extents[2:]]

    def plain(which, point):
        index = [place(point) for place in places[which]]
        inside = all(0 <= i < n for i, n in zip(index, arrays[which].shape, strict=True))
        return float(arrays[which][tuple(index)]) if inside else 0.5

    def element(which, point):
        return tensors[which].get([place(point) for place in places[which]], fill=0.5)

    a, b = (np.reshape([plain(n, p) for p in itertools.product(*map(range, extents))], extents) for n in range(2))
    copied = ks.compute(extents, lambda *p: element(0, p))
    contracted = ks.compute(extents[:2], lambda *p: ks.sum(element(0, (*p, *over)) * element(1, (*p, *over)), over))
    largest = ks.compute(extents[:2], lambda *p: ks.max(element(0, (*p, *over)) - element(1, (*p, *over)), over))
    own = ks.reducer(lambda x, y: y + x, 0)
    added = ks.compute(extents[:2], lambda *p: own(element(1, (*p, *over)), over))
    expected = [a, (a * b).sum((2, 3)), (a - b).max((2, 3)), b.sum((2, 3))]
    for evaluator, tolerance in ((evaluate, 1e-12), (fold, 1e-5)):
        for got, wanted in zip(
            values_of(copied, contracted, largest, added, evaluator=evaluator), expected, strict=True
        ):
            assert_close(got, wanted, tolerance)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.int8, np.uint64, np.bool_])
def test_folding_packs_weights_in_their_own_type(dtype):
    w = np.abs(normal(21, 5, 3, 3) * 20).astype(dtype)
    weight = ks.constant(w)
    packed = ks.compute((2, 9, 5, 16), lambda a, b, c, d: weight.get((a * 16 + d, c, b // 3, b % 3)))
    expected = np.concatenate([w, np.zeros((11, 5, 3, 3), dtype)]).reshape(2, 16, 5, 9).transpose(0, 3, 2, 1)
    got = values_of(packed, evaluator=fold)
    assert got.dtype == dtype
    assert got.flags.c_contiguous
    assert np.array_equal(got, expected)


def test_evaluating_keeps_the_digits_that_folding_rounds_away():
    x = ks.constant(np.float32([1e8]))
    difference = ks.compute(1, lambda i: x[i] + 1 - x[i])
    assert (values_of(difference)[0], values_of(difference, evaluator=fold)[0]) == (1, 0)


def test_a_literal_equals_the_same_number_in_a_tensor():
    x = ks.constant(np.float32([0.1]))
    assert values_of(ks.compute(1, lambda i: x[i] == 0.1)).all()


def test_integer_products_wrap():
    x, k = ks.constant(np.full(5, 100, "int8")), ks.reduce_axis(5)
    assert values_of(ks.compute((), lambda: ks.sum(x[k] * x[k], axis=k))) == (5 * 100 * 100 + 128) % 256 - 128


@pytest.mark.usefixtures("boxes")
def test_a_scatter_with_its_own_reducer_takes_every_duplicate():
    base, places = Tensor("base", (3,), DType.INT64), Tensor("places", (20,), DType.INT64)
    axis, output = Var("i", 20), Tensor("output", (3,), DType.INT64)
    xor = Reducer((apply(Op.XOR, Operand(0, DType.INT64), Operand(1, DType.INT64)),), (Const(0, DType.INT64),))
    values, at = np.arange(20) ** 2 % 7, read(places, [axis.index])
    node = Scatter(output, base, (axis,), (gathered(at, 3),), at, xor)
    expected = np.ones(3, "int64")
    np.bitwise_xor.at(expected, values.clip(0, 2), values)
    assert evaluate([node], {base: np.ones(3, "int64"), places: values}, [output])[0].tolist() == expected.tolist()


@pytest.mark.parametrize("length", [0, 1, 6])
def test_run_time_sizes_as_extents_strides_and_values(length):
    n = ks.dim("n", max=8)
    x = ks.placeholder((3, n))
    flat = ks.compute(3 * n, lambda i: x[i // n, i % n] * n)
    assert_close(run(ks.function([x], [flat]), normal(3, length), n=length), normal(3, length).ravel() * length)


def attention(length):
    q = ks.placeholder((length, 8))
    d, j = ks.reduce_axis(8), ks.reduce_axis(length)
    scores = ks.compute((length, length), lambda a, b: ks.exp(ks.sum(q[a, d] * q[b, d], axis=d) / 8))
    return ks.function(
        [q], [ks.compute(q.shape, lambda a, c: ks.sum(scores[a, j] * q[j, c], j) / ks.sum(scores[a, j], j))]
    )


def test_a_sample_holds_the_edges_and_computes_only_what_it_needs():
    q = normal(60_000, 8, dtype="float64")  # All the scores would take 29 GB.
    taken = run(attention(len(q)), q, evaluator=lambda *args: sample(*args, points=64))
    rows = taken.indices[0]
    assert (rows[0], rows[-1], taken.values.size) == (0, len(q) - 1, len(rows) * 8)
    scores = np.exp(q[rows] @ q.T / 8)
    assert_close(taken.values, scores @ q / scores.sum(1, keepdims=True), 1e-12)


@pytest.mark.parametrize("points", [16, 10_000])
def test_a_sample_agrees_with_the_whole_through_padding_gathers_and_scans(points):
    x, ids, k = ks.placeholder((40, 30)), ks.constant(np.arange(40)[::-1] % 7), ks.reduce_axis(3)
    doubled = ks.compute(x.shape, lambda i, j: x[i, j] * 2)
    pooled = ks.compute((20, 30), lambda i, j: ks.max(doubled.get((2 * i + k - 1, j), fill=-np.inf), axis=k))
    mixed = ks.compute((30, 20), lambda j, i: pooled[i, j] + doubled[ids[i], 29 - j])
    sums = ks.scan(20, 30, lambda i: 0.0, lambda total, t, i: total + pooled[i, t])
    for outputs in ([mixed, x], [sums, pooled]):
        module = ks.function([x], outputs)
        samples = run(module, normal(40, 30), evaluator=lambda *args: sample(*args, points=points))
        for taken, whole in zip(samples, run(module, normal(40, 30)), strict=True):
            assert 0 < taken.values.size <= points
            assert (taken.values.size == whole.size) == (whole.size <= points)
            assert_close(taken.values, taken.taken(whole), 1e-12)
