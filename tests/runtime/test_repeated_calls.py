"""A call like the last takes a short way, which must turn down all that the general call converts or refuses."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import kernsmith as ks

X = np.arange(16, dtype=np.float32).reshape(4, 4)


@pytest.fixture(scope="module")
def compiled():
    x, ids = ks.placeholder((ks.dim("n", min=1, max=8), 4), name="x"), ks.placeholder((2,), "int64", "ids")
    return ks.compile(ks.function([x, ids], [ks.ops.take(x, ids), ks.ops.add(x, x)]))


@pytest.fixture
def model(compiled):
    for _ in range(2):
        compiled(X, np.array([0, 1]))
    return compiled


def check(model, x, ids):
    rows, doubled = model(x, ids)
    assert type(rows) is type(doubled) is (torch.Tensor if torch.is_tensor(x) else np.ndarray)
    x = np.array(x.tolist(), np.float32)
    assert_array_equal(rows, x[np.array(ids.tolist())])
    assert_array_equal(doubled, 2 * x)


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
def test_a_repeated_call_runs_little_python(model, convert):
    arguments, called = (convert(X), convert([3, 1])), []
    check(model, *arguments)
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
    model(*arguments)
    sys.setprofile(None)
    assert called == ["__call__"]


def test_other_forms_of_arrays_give_their_own_answers(model):
    shifted = np.ndarray(X.shape, X.dtype, np.zeros(X.nbytes + 1, np.uint8), 1)
    shifted[...] = X
    for x in (X.T, X[::-1], shifted, X[:3], X, X, X[:1], np.ma.masked_array(X), np.tile(X, (2, 1))):
        check(model, x, np.array([0, 0]))


def test_other_forms_of_tensors_give_their_own_answers(model):
    x = torch.from_numpy(X)
    for other in (x.T, x[:1].expand(4, 4), torch._neg_view(x), x.clone().requires_grad_(), x[1:], x, x, x):
        check(model, other, torch.tensor([2, 0]))


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
def test_wrong_arguments_are_still_refused(model, convert):
    ids = np.array([0, 1])
    for arguments, message in (
        ((X.view(np.int32), ids), "type"),
        ((X.reshape(2, 8), ids), "shape"),
        ((X.reshape(4, 4, 1), ids), "shape"),
        ((X, ids + 3), "out of range"),
        ((X,), "missing"),
        ((X, ids, X), "3 arguments"),
    ):
        with pytest.raises(ks.Error, match=message):
            model(*map(convert, arguments))
        check(model, convert(X), convert(ids))


def test_tensors_with_no_dense_memory_are_refused(model):
    for x in (torch.from_numpy(X).to_sparse(), torch.empty(4, 4, device="meta")):
        with pytest.raises(ks.Error, match="dense"):
            model(x, torch.tensor([0, 1]))


def test_results_outlast_later_calls_from_any_thread(model):
    with ThreadPoolExecutor(4) as pool:
        kept = list(pool.map(lambda n: model(X + n, np.array([0, 1]))[1][1:], range(400)))
    assert_array_equal(kept, [2 * (X[1:] + n) for n in range(400)])


def test_tensors_outlast_later_calls_and_their_executable():
    x = ks.placeholder((4, 4))
    double = ks.compile(ks.function([x], [ks.ops.add(x, x)]))
    # Dropping two results in three leaves memory to recycle, and keeping a view of the third must not.
    kept = [result[1:] for n in range(12) for result in [double(torch.from_numpy(X + n))] if n % 3 == 2]
    del double
    assert_array_equal(torch.stack(kept), [2 * (X[1:] + n) for n in range(2, 12, 3)])


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "bfloat16", "float16", "float64"])
@pytest.mark.parametrize("shape", [(), (3, 1, 2)])
def test_repeated_tensors_keep_their_type_and_leak_nothing(dtype, shape):
    x = ks.placeholder(shape, dtype)
    copy = ks.compile(ks.function([x], [ks.compute(shape, lambda *at: x[at])]))
    given = torch.nn.Parameter(torch.ones(shape, dtype=getattr(torch, dtype)), requires_grad=False)
    addresses = set()
    for _ in range(6):
        result = copy(given)
        torch.testing.assert_close(result, given.data)
        addresses.add(result.data_ptr())
    assert len(addresses) == 2


def test_reshaping_a_result_leaves_the_next_alone(model):
    model(X, np.array([0, 1]))[1].resize((16,), refcheck=False)
    check(model, X, np.array([0, 1]))
