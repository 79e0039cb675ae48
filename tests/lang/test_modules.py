"""Modules print, compare by structure, and apply to other tensors."""

import pickle

import numpy as np
import pytest
from evaluating import assert_close, normal, run

from kernsmith import lang as ks
from kernsmith.ir.errors import Error


def linear(rows=2, weights=None, name="linear"):
    x, w, k = ks.placeholder((rows, 3), name=f"{name}_in"), ks.placeholder((4, 3), name="W"), ks.reduce_axis(3)
    y = ks.compute((rows, 4), lambda i, j: ks.sum(x[i, k] * w[j, k], axis=k), name=name)
    return ks.function([x, w], [y], params={w: normal(4, 3) if weights is None else weights})


def test_a_bound_parameter_is_no_longer_an_argument_and_is_copied():
    weights = normal(4, 3)
    module = linear(weights=weights)
    weights[:] = 0
    assert (module.input_names, module.output_names) == (("linear_in",), ("linear",))
    assert_close(run(module, normal(2, 3)), normal(2, 3) @ normal(4, 3).T)


def test_a_module_prints_readably():
    assert "linear[i, j] += (linear_in[i, k] * W[j, k])" in repr(linear())


def test_equality_ignores_names_but_not_shapes_or_weights():
    assert linear() == linear(name="other")
    assert linear() != linear(rows=3)
    assert linear() != linear(weights=normal(4, 3, seed=1))
    assert len({linear(weights=np.full((4, 3), np.nan, "float32")) for _ in range(2)}) == 1


def test_names_are_made_distinct_or_given():
    a, b = ks.placeholder(2), ks.placeholder(2)
    assert ks.function([a, b], [a, a]).input_names == ("input", "input_1")
    renamed = ks.function({"left": a}, {"one": a, "two": a})
    assert (renamed.input_names, renamed.output_names) == (("left",), ("one", "two"))


def test_calling_a_module_builds_on_it_at_the_callers_sizes():
    inner, n = linear(ks.dim("rows", max=20)), ks.dim("n", max=10)
    x, y = ks.placeholder((2 * n, 3)), ks.placeholder((1, 3))
    first, second = inner(x), inner(linear_in=y)
    module = ks.function([x, y], [ks.compute(first.shape, lambda i, j: first[i, j] - second[0, j])])
    assert_close(run(module, normal(6, 3), normal(1, 3), n=3), (normal(6, 3) - normal(1, 3)) @ normal(4, 3).T, 1e-5)


def test_scatters_and_scans_survive_a_call_and_a_pickle():
    n = ks.dim("n", max=9)
    x = ks.placeholder(n)
    sums = ks.scan((), n, lambda: 0.0, lambda total, t: total + x[t])
    module = pickle.loads(pickle.dumps(ks.function([x], [ks.scatter(sums, n // 2, lambda i: (2 * i, -1))])))
    y = ks.placeholder(5)
    assert run(ks.function([y], [module(y)]), np.float32([1, 2, 3, 4, 5])).tolist() == [-1, 3, -1, 10, 15]


def test_a_graph_five_thousand_nodes_deep():
    x = y = ks.placeholder(2, "int32")
    for _ in range(5000):
        y = ks.compute(2, lambda i, y=y: y[i] + 1)
    module = ks.function([x], [y])
    again = ks.function([x], [module(x)])
    assert again == module
    assert run(again, np.int32([0, 7])).tolist() == [5000, 5007]


X = ks.placeholder(2, name="x")


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: ks.function([], [X]), "depend on 'x'"),
        (lambda: ks.function([X, X], [X]), "listed twice"),
        (lambda: ks.function([X], []), "at least one output"),
        (lambda: ks.function([X], [np.zeros(2)]), "ks tensors"),
        (lambda: ks.function([X], [X], params={X: np.zeros(2)}), "float32 of shape .2,., but its value is float64"),
        (lambda: ks.function([X], [ks.compute(ks.dim("n", max=4), lambda i: i)]), "some input must have it"),
        (lambda: ks.function([ks.placeholder((ks.dim("n", max=4), ks.dim("n", max=5))), X], [X]), "two dims"),
        (lambda: ks.placeholder((2, -1)), "negative"),
        (lambda: ks.placeholder((2, "n")), "an int or a ks.dim"),
        (lambda: ks.dim("n", max=4, typical=[8]), "must lie in 0..4"),
        (lambda: ks.dim("n", min=5, max=4), "min <= max"),
        (lambda: ks.compute((2, 2), lambda i: i), "must take 2 indices"),
        (lambda: linear()(X), "must be float32 of shape"),
        (lambda: linear()(np.zeros((2, 3))), "ks.compile"),
        (lambda: linear()(), "takes 'linear_in'"),
        (lambda: linear(ks.dim("n", max=4))(ks.placeholder((5, 3))), "can leave 0..4"),
    ],
)
def test_a_mistake_names_the_way_out(mistake, words):
    with pytest.raises(Error, match=words):
        mistake()


def test_a_value_that_is_no_array_is_named():
    w, ragged = ks.placeholder((2, 2), name="w"), [[1.0, 2.0], [3.0]]
    for bind in (lambda: ks.constant(ragged, "w"), lambda: ks.function([w], [w], params={w: ragged})):
        with pytest.raises(Error, match="the value of 'w' must be a NumPy array"):
            bind()
