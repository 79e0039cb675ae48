"""`alias=` writes an output over an input."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernsmith as ks
from kernsmith import ops
from kernsmith.runtime.plan import Place, Region

CACHE, ROWS = ks.placeholder((50, 4), name="cache"), ks.placeholder((2, 4), name="rows")
START = ks.placeholder((), "int64", "start")


def scattered(cache=CACHE):
    return ks.scatter(cache, (2, 4), lambda i, j: ((START[()] + i, j), ROWS[i, j]))


def scattered_twice():
    first = ks.scatter(CACHE, (4,), lambda j: ((START[()], j), ROWS[0, j]))
    return ks.scatter(first, (4,), lambda j: ((START[()] + 1, j), ROWS[1, j]))


def selected_row_by_row():
    first = ks.compute(CACHE.shape, lambda i, j: ks.where(i == START[()], ROWS[0, j], CACHE[i, j]))
    return ks.scatter(first, (4,), lambda j: ((START[()] + 1, j), ROWS[1, j]))


def selected_by_range():
    start = START[()]
    return ks.compute(
        CACHE.shape, lambda i, j: ks.where((i >= start) & (i < start + 2), ROWS[i - start, j], CACHE[i, j])
    )


def arguments():
    return np.arange(200, dtype=np.float32).reshape(50, 4), -np.ones((2, 4), np.float32), np.array(7)


def compiled(outputs, target, alias):
    return ks.compile(ks.function([CACHE, ROWS, START], outputs), target, alias=alias)


@pytest.mark.parametrize("update", [scattered, scattered_twice, selected_row_by_row, selected_by_range])
def test_an_append_touches_only_its_rows(update, target):
    grown = update()
    executable = compiled({"grown": grown, "total": ops.sum(grown, 0)}, target, {"grown": "cache"})
    cache, rows, start = arguments()
    wanted = cache.copy()
    wanted[7:9] = rows
    result, total = executable(cache, rows, start)
    assert result is cache
    assert_array_equal(cache, wanted)
    assert_allclose(total, wanted.sum(0))
    # No launch reads the old cache, so none copies it.
    assert all(Place(Region.INPUT, 0) not in step.places for step in executable.plan.steps)


def test_the_old_value_can_still_be_read_after_the_update(target):
    grown = scattered()
    executable = compiled([grown, ops.subtract(CACHE, grown)], target, {0: 0})
    cache, rows, start = arguments()
    old = cache.copy()
    _, change = executable(cache, rows, start)
    assert_array_equal(cache[7:9], rows)
    assert_array_equal(change, old - cache)


def test_an_output_that_moves_its_elements_is_right(target):
    flipped = ops.flip(CACHE, 0)
    cache, rows, start = arguments()
    compiled([flipped], target, {flipped: CACHE})(cache, rows, start)
    assert_array_equal(cache, arguments()[0][::-1])


def test_two_inputs_can_trade_places(target):
    a, b = ks.placeholder((5,), name="a"), ks.placeholder((5,), name="b")
    swap = ks.compile(ks.function([a, b], {"new a": b, "new b": a}), target, alias={"new a": "a", "new b": "b"})
    first, second = np.zeros(5, np.float32), np.ones(5, np.float32)
    swap(first, second)
    assert (first.sum(), second.sum()) == (5, 0)


@pytest.mark.parametrize(
    ("alias", "message"),
    [
        ({"cache": "grown"}, "'cache' is no output: use one of 'grown', 'again'"),
        ({"grown": "rows"}, r"cannot alias 'grown'.*\(50, 4\).*\(2, 4\)"),
        ({"grown": "cache", "again": "cache"}, "twice"),
        (["grown"], "must be a dict"),
    ],
)
def test_a_wrong_alias_is_refused(alias, message):
    with pytest.raises(ks.Error, match=message):
        compiled({"grown": scattered(), "again": scattered()}, "cpu", alias)
