"""The check passes honest rounding, catches planted faults, and draws inputs on which that means something."""

import numpy as np
import pytest

import kernsmith as ks
from kernsmith.ir.reference import evaluate, fold
from kernsmith.tune.measuring.oracle import Oracle
from kernsmith.tune.trials.errors import TrialError


def oracle_for(*inputs, output):
    task = max(ks.extract_tasks(ks.function(list(inputs), [output])), key=lambda task: task.outputs[0].size)
    return task, Oracle(task, {})


def in_own_types(task, oracle):
    return [np.array(a) for a in fold(task.nodes, dict(zip(task.inputs, oracle.inputs, strict=True)), task.outputs)]


def sum_in_order(terms):
    return np.cumsum(terms, axis=-1, dtype=np.float32)[..., -1]


def without_last_term(a, b):
    return a[:, :-1] @ b[:-1]


def one_element_without_a_term(a, b):
    product = a @ b
    product[-1, -1] -= a[-1, 7] * b[7, -1]
    return product


def tail_unwritten(a, b):
    product = a @ b
    product[:, -1] = np.nan
    return product


def indices_swapped(a, b):
    return (a @ b).T


def operand_shifted(a, b):
    return a @ np.roll(b, 1, axis=0)


@pytest.mark.parametrize(
    ("dtype", "size", "depth"),
    [("float32", 37, 4608), ("float16", 37, 2048), ("bfloat16", 37, 16), ("float32", 601, 301)],
)
def test_faults_planted_in_a_matmul_are_caught(dtype, size, depth):
    left, right = ks.placeholder((size, depth), dtype), ks.placeholder((depth, size), dtype)
    task, oracle = oracle_for(left, right, output=ks.ops.matmul(left, right))
    a, b = (array.astype(np.float32) for array in oracle.inputs)
    stored = task.outputs[0].dtype.numpy
    oracle.check([(a @ b).astype(stored)])
    faults = [without_last_term, tail_unwritten, indices_swapped, operand_shifted]
    for fault in faults + [one_element_without_a_term] * (dtype == "float32"):
        with pytest.raises(TrialError, match=r"wrong answer: output 0 is \S+ at \[\d+, \d+\], and should be"):
            oracle.check([fault(a, b).astype(stored)])
    oracle.check([(a @ b).astype(stored)])


def test_float32_is_not_allowed_the_errors_of_half():
    left, right = ks.placeholder((64, 256)), ks.placeholder((256, 64))
    _, oracle = oracle_for(left, right, output=ks.ops.matmul(left, right))
    a, b = oracle.inputs
    with pytest.raises(TrialError):
        oracle.check([a @ b.astype(ks.placeholder((), "bfloat16").dtype.numpy).astype(np.float32)])


def test_the_errors_of_winograd_are_allowed():
    left, right = ks.placeholder((256, 576)), ks.placeholder((576, 256))
    _, oracle = oracle_for(left, right, output=ks.ops.matmul(left, right))
    exact = np.matmul(*oracle.inputs)
    oracle.check([exact + np.random.default_rng(0).laplace(0, 1e-5 * exact.std(), exact.shape).astype(np.float32)])


def test_an_unwritten_element_is_found_outside_the_sample():
    x = ks.placeholder((1000, 1000))
    task, oracle = oracle_for(x, output=ks.compute((1000, 1000), lambda i, j: x[j, i] + 1))
    for position in range(400, 410):
        (output,) = in_own_types(task, oracle)
        output.view(np.int32)[position, position] = -1
        with pytest.raises(TrialError, match=rf"at \[{position}, {position}\]"):
            oracle.check([output])


def test_a_sum_that_cancels_is_judged_by_the_size_of_its_terms():
    x, k = ks.placeholder((3, 4096)), ks.reduce_axis(4096)
    mean = ks.compute((3,), lambda i: ks.sum(x[i, k], axis=k) / 4096)
    _, oracle = oracle_for(x, output=ks.compute((3,), lambda i: ks.sum(x[i, k] - mean[i], axis=k)))
    (values,) = oracle.inputs
    centred = values - sum_in_order(values)[:, None] / np.float32(4096)
    oracle.check([sum_in_order(centred)])
    with pytest.raises(TrialError):
        oracle.check([sum_in_order(centred[:, 1:])])


def test_a_value_on_the_edge_of_a_step_may_fall_either_way():
    x = ks.placeholder((100_000,))
    task, oracle = oracle_for(x, output=ks.compute((100_000,), lambda i: ks.floor(ks.exp(x[i]) * 1000)))
    (values,) = oracle.inputs
    (exact,) = evaluate(task.nodes, {task.inputs[0]: values}, task.outputs)
    rough = np.floor(np.exp(values) * np.float32(1 + 3e-7) * 1000)
    assert (rough != exact).any()
    oracle.check([rough])
    with pytest.raises(TrialError):
        oracle.check([rough + 1])


K = ks.reduce_axis(500)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    "body",
    [
        lambda x, y, i: ks.log(x[i, 0]),
        lambda x, y, i: ks.sqrt(x[i, 0]) / y[i, 1],
        lambda x, y, i: ks.power(x[i, 0], y[i, 0]),
        lambda x, y, i: ks.arccosh(x[i, 0]),
        lambda x, y, i: ks.arctanh(x[i, 0]),
        lambda x, y, i: ks.prod(x[i, K], axis=K),
        lambda x, y, i: ks.exp(ks.sum(x[i, K] * x[i, K], axis=K)),
        lambda x, y, i: ks.tanh(ks.sum(x[i, K] * y[0, K], axis=K)),
    ],
)
def test_inputs_lie_in_the_domain_of_their_use(body, dtype):
    x, y = ks.placeholder((64, 500), dtype), ks.placeholder((64, 500), dtype)
    task, oracle = oracle_for(x, y, output=ks.compute((64,), lambda i: body(x, y, i)))
    (output,) = in_own_types(task, oracle)
    assert np.isfinite(output).all()
    oracle.check([output])
    with pytest.raises(TrialError):
        oracle.check([np.roll(output, 1)])


def test_indices_cover_their_table_and_stay_inside_it():
    table, ids = ks.placeholder((300, 8)), ks.placeholder((200,), "int64")
    task, oracle = oracle_for(table, ids, output=ks.compute((200, 8), lambda i, j: table[ids[i], j]))
    rows, values = sorted(oracle.inputs, key=np.ndim)
    assert 0 <= rows.min() < 30 and 270 < rows.max() < 300
    oracle.check([values[rows].reshape(task.outputs[0].shape)])
    with pytest.raises(TrialError):
        oracle.check([values[rows[::-1]].reshape(task.outputs[0].shape)])


def test_integers_must_be_exact_and_poison_is_not_true():
    x = ks.placeholder((50,), "int64")
    _, oracle = oracle_for(x, output=ks.compute((50,), lambda i: x[i] + 2**60))
    oracle.check([oracle.inputs[0] + 2**60])
    with pytest.raises(TrialError):
        oracle.check([oracle.inputs[0] + 2**60 + 1])
    _, oracle = oracle_for(x, output=ks.compute((50,), lambda i: x[i] < 100))
    oracle.check([np.ones(50, bool)])
    with pytest.raises(TrialError):
        oracle.check([np.full(50, 255, np.uint8).view(bool)])


def test_a_requantised_product_may_round_a_near_tie_either_way_and_nothing_else():
    x, w = ks.placeholder((64, 8), "int8", name="x"), ks.placeholder((8, 64), "int8", name="w")
    sums = ks.ops.matmul(x, w, dtype="int32")
    # The factor is a hair over 0.1, which float32 loses in a product with 5, 25 or 45.
    steps = ks.compute((64, 64), lambda i, j: ks.rint(sums[i, j].astype("float32") * 0.1).astype("int8"))
    (task,) = ks.extract_tasks(ks.function([x, w], [steps]), "llvm -mcpu=x86-64-v3")
    oracle = Oracle(task, {})
    exact = oracle.inputs[0].astype("int32") @ oracle.inputs[1]
    rounded = np.rint(exact.astype("float32") * np.float32(0.1)).astype("int8")
    assert (rounded != np.rint(exact * float(np.float32(0.1)))).any()
    oracle.check([rounded])
    rounded[tuple(np.argwhere(exact % 10 == 2)[0])] += 1
    with pytest.raises(TrialError, match="1 of 4096"):
        oracle.check([rounded])
