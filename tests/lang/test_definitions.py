"""Reductions, scatters and scans compute what NumPy does, in well-formed stages."""

import numpy as np
import pytest
from evaluating import assert_close, normal, values_of

from kernsmith import lang as ks
from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import Error
from kernsmith.ir.reference import fold


@pytest.mark.parametrize("name", ["sum", "prod", "max", "min"])
@pytest.mark.parametrize("shape", [(3, 5, 2), (1, 13, 1), (0, 2, 2)])
def test_a_reduction_over_two_axes(name, shape):
    x = -np.abs(normal(*shape, dtype="float64"))
    tensor, j, k = ks.constant(x), ks.reduce_axis(shape[1]), ks.reduce_axis(shape[2])
    result = ks.compute(shape[0], lambda i: getattr(ks, name)(tensor[i, j, k], axis=[j, k]))
    assert_close(values_of(result), getattr(np, name)(x, axis=(1, 2)), 1e-12)
    assert len(ks.function([], [result]).nodes) == 1


def test_a_reduction_over_nothing_gives_its_identity():
    x, k = ks.constant(np.zeros(0, "float32")), ks.reduce_axis(0)
    assert [values_of(ks.compute((), lambda f=f: f(x[k], axis=k))) for f in (ks.sum, ks.prod, ks.max)] == [
        0,
        1,
        -np.inf,
    ]


def test_reductions_inside_an_expression_become_stages_over_only_their_own_axes():
    x = normal(3, 7)
    tensor, k = ks.constant(x), ks.reduce_axis(7)

    def softmax(i, j):
        top = ks.max(tensor[i, k], axis=k)
        return ks.exp(tensor[i, j] - top) / ks.sum(ks.exp(tensor[i, k] - top), axis=k)

    result = ks.compute((3, 7), softmax, name="softmax")
    assert_close(values_of(result), np.exp(x) / np.exp(x).sum(1, keepdims=True))
    nodes = ks.function([], [result]).nodes
    assert [node.outputs[0].shape for node in nodes] == [(3,), (3,), (3, 7)]
    assert [node.outputs[0].name for node in nodes] == ["softmax.reduce", "softmax.reduce1", "softmax"]
    axes = [axis for node in nodes for axis in node.axes + node.reduce_axes]
    assert len(set(axes)) == len(axes)


def test_a_reduction_inside_a_reduction():
    x = normal(4, 5)
    tensor, j, k = ks.constant(x), ks.reduce_axis(4), ks.reduce_axis(5)
    assert_close(values_of(ks.compute((), lambda: ks.max(ks.sum(tensor[j, k], axis=k), axis=j))), x.sum(1).max())


def test_half_types_accumulate_in_float32_until_the_store():
    threes, k = ks.constant(np.full(30_000, 3, "float16")), ks.reduce_axis(30_000)
    mean = ks.compute((), lambda: ks.sum(threes[k], axis=k) / 30_000, name="mean")
    assert values_of(mean, evaluator=fold) == 3
    assert [node.outputs[0].dtype for node in ks.function([], [mean]).nodes] == [DType.FLOAT32, DType.FLOAT16]


def test_conditions_are_counted_or_joined():
    x, k = ks.constant(np.array([True, False, True])), ks.reduce_axis(3)
    assert values_of(*ks.compute((), lambda: [f(x[k], axis=k) for f in (ks.sum, ks.max, ks.min)])) == [2, True, False]


def test_a_reducer_of_several_values():
    def better(a, b):
        first = (a[1] > b[1]) | (a[1] == b[1]) & (a[0] < b[0])
        return ks.where(first, a[0], b[0]), ks.where(first, a[1], b[1])

    x = np.random.default_rng(0).integers(0, 4, (6, 11)).astype("float32")
    tensor, k = ks.constant(x), ks.reduce_axis(11)
    argmax = ks.reducer(better, (-1, -np.inf))
    position, value = values_of(*ks.compute(6, lambda i: argmax((k, tensor[i, k]), axis=k)))
    assert (position.tolist(), value.tolist()) == (x.argmax(1).tolist(), x.max(1).tolist())


def test_a_reducer_whose_parts_disagree_is_refused():
    x, k = ks.placeholder(3), ks.reduce_axis(3)
    with pytest.raises(Error, match="must agree"):
        ks.reducer(lambda a, b: a + b, (0, 0))(x[k], axis=k)
    with pytest.raises(Error, match="only its two arguments"):
        ks.reducer(lambda a, b: a + b * x[0], 0)(x[k], axis=k)


@pytest.mark.parametrize(
    ("combine", "expected"),
    [(None, [2, 1, 4, 1]), ("add", [3, 1, 10, 1]), ("max", [2, 1, 5, 1]), ("mul", [2, 1, 20, 1])],
)
def test_a_scatter_resolves_duplicates_in_order(combine, expected):
    places, values = ks.constant(np.array([2, 0, 2, 3])), ks.constant(np.float32([5, 2, 4, -9]))
    result = ks.scatter(ks.constant(np.ones(4, "float32")), 4, lambda i: (places[i], values[i], values[i] > 0), combine)
    assert values_of(result).tolist() == expected


def test_a_scatter_that_can_leave_its_base_needs_a_condition():
    base = ks.constant(np.zeros(4, "float32"))
    assert values_of(ks.scatter(base, 3, lambda i: (2 * i, i + 1, i < 2))).tolist() == [1, 0, 2, 0]
    with pytest.raises(Error, match="leaves the bounds"):
        ks.scatter(base, 3, lambda i: (2 * i, 1))


@pytest.mark.parametrize("shape", [(3, 6), (1, 1), (2, 0)])
def test_a_scan_of_elements(shape):
    x = normal(*shape)
    tensor = ks.constant(x)
    sums = ks.scan(shape[0], shape[1], lambda b: 0.0, lambda total, t, b: total + tensor[b, t])
    assert_close(values_of(sums), x.cumsum(1))


def test_a_scan_of_several_tensors_with_a_reduction_in_its_step():
    x, w, first = normal(2, 5, 3), normal(3, 3), normal(2, 3)
    inputs, weight, initial = map(ks.constant, (x, w, first))
    k = ks.reduce_axis(3)

    def step(state, t, b):
        hidden, _ = state
        return ks.compute(3, lambda j: ks.tanh(ks.sum(hidden[k] * weight[k, j], axis=k) + inputs[b, t, j])), hidden

    def start(b):
        return ks.compute(3, lambda j: initial[b, j]), ks.constant(np.zeros(3, "float32"))

    states = [first]
    for t in range(5):
        states.append(np.tanh(states[-1] @ w + x[:, t]))
    current, previous = values_of(*ks.scan(2, 5, start, step))
    assert_close(current, np.stack(states[1:], 1))
    assert_close(previous, np.stack(states[:-1], 1))


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda s, t: ks.compute(2, lambda i: s), "has shape"),
        (lambda s, t: s + 0.5, "start from a float"),
        (lambda s, t: (s, s), "returns 2"),
        (lambda s, t: ks.scan((), 2, lambda: s, lambda inner, u: inner + 1)[1], "inside another scan"),
    ],
)
def test_a_step_that_does_not_fit_its_state_is_refused(step, words):
    with pytest.raises(Error, match=words):
        ks.scan((), 3, lambda: 0, step)
