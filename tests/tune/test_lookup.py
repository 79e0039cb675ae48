"""What `compile` makes of the records that it finds."""

import numpy as np
import pytest
from pretend_tuning import PretendRunner, copied, pretend_tune

import kernsmith as ks
from kernsmith.ir.trace import Call, Trace
from kernsmith.spaces import default_space
from kernsmith.tune.records.lookup import best_schedules
from kernsmith.tune.search.point import Move
from kernsmith.tune.strategies import Strategy

CPU = ks.Target("cpu", threads=2)


def linear(rows=96, dtype="float32", epilogue=lambda y: y):
    x = ks.placeholder((rows, 128), dtype, name="x")
    weights = np.random.default_rng(0).standard_normal((128, 192)).astype(dtype)
    y = ks.ops.matmul(x, ks.constant(weights))
    return ks.function([x], [ks.compute(y.shape, lambda i, j: epilogue(y[i, j]), name="y")]), weights


class SecondTile(Strategy):
    def propose(self, search):
        (tile,) = (choice for choice in search.choices(()) if choice.name == "tile")
        yield (Move("tile", tile.options[1], 1),)


class Scripted(PretendRunner):
    """The default takes a second, and the second tile as long as is given."""

    def __init__(self, seconds):
        super().__init__()
        self.times = [(1.0,), (seconds,)]

    def measure(self, job, best):
        return self.times[best < np.inf]

    def compare(self, jobs, seconds):
        return self.times


def tuned(module, seconds=0.5, **settings):
    return pretend_tune(module, CPU, space=default_space, strategy=SecondTile(), runner=Scripted(seconds), **settings)[
        0
    ]


def found(module, database, target=CPU, precision=None):
    tasks = ks.extract_tasks(module, target, precision)[-1:]
    ((schedule, origin),) = best_schedules(tasks, target, database, precision)
    return {decision.name: decision.value for decision in schedule.trace.decisions}.get("tile"), origin


@pytest.fixture(scope="module")
def database():
    return tuned(linear()[0])


@pytest.fixture(scope="module")
def tiles(database):
    """The default tile, and the one that won."""
    default, winner = found(linear()[0], ks.Database.in_memory())[0], database.best_records()[0].point[0].value
    assert default != winner
    return default, winner


def test_a_tasks_own_best_record_is_replayed(database, tiles, caplog):
    caplog.clear()
    assert found(linear()[0], database) == (tiles[1], "tuned")
    assert not caplog.text


def test_a_near_shape_takes_over_the_decisions_and_is_right(database, tiles, caplog):
    module, weights = linear(192)
    assert found(module, database) == (tiles[1], "transferred")
    assert "the nearest differs in shapes" in caplog.text
    executable, x = ks.compile(module, CPU, database), np.random.default_rng(1).standard_normal((192, 128), np.float32)
    assert executable.kernels[0].origin == "transferred"
    np.testing.assert_allclose(executable(x), x.astype(float) @ weights, atol=1e-3)


def test_a_gain_within_the_noise_is_not_transferred(tiles):
    assert found(linear(192)[0], tuned(linear()[0], seconds=0.98))[0] == tiles[0]


@pytest.mark.parametrize(
    ("module", "target", "precision", "difference"),
    [
        (linear(960)[0], CPU, None, "shapes"),
        (linear(dtype="float64")[0], CPU, None, "types"),
        (linear()[0], ks.Target("cpu", threads=3), None, "target (threads 2 there, 3 here)"),
        (linear(dtype="float16")[0], CPU, None, "types"),
        (linear()[0], CPU, "tf32", "precision (none there, tf32 here)"),
        (linear()[0], CPU, "bfloat16", "precision (none there, bfloat16 here)"),
    ],
)
def test_a_record_that_is_too_different_is_explained_and_not_used(
    database, module, target, precision, difference, caplog
):
    assert found(module, database, target, precision)[1] == "default"
    assert f"the nearest differs in {difference}" in caplog.text
    assert "1 of 1 kernels use default schedules" in caplog.text


@pytest.mark.parametrize("step", [Call("split", ("gone", 2)), Call("explode", ()), Call("split", (None, "x", ()))])
def test_a_record_that_no_longer_replays_is_skipped_and_kept(database, tiles, step, caplog):
    stale = ks.Database.in_memory()
    stale.add([copied(database.best_records()[0], trace=Trace((step,)))])
    assert found(linear()[0], stale) == (tiles[0], "default")
    assert found(linear()[0], ks.UnionDatabase(stale, database)) == (tiles[1], "tuned")
    assert "no longer replays" in caplog.text
    assert len(stale.records()) == 1


@pytest.mark.parametrize(
    ("equality", "origins"),
    [
        ("structural", ["tuned", "tuned"]),
        ("ignore-ndarray", ["tuned", "tuned"]),
        ("anchor-block", ["tuned", "transferred"]),
    ],
)
def test_tasks_that_differ_in_their_epilogue_may_share_a_search(equality, origins, tiles):
    parts = [linear(epilogue=epilogue)[0] for epilogue in (ks.tanh, ks.exp)]
    module = ks.function([part.inputs[0] for part in parts], [part(part.inputs[0]) for part in parts])
    database = tuned(module, module_equality=equality)
    assert len(database.records()) == 2 * origins.count("tuned")
    schedules = best_schedules(ks.extract_tasks(module, CPU), CPU, database)
    assert [origin for _, origin in schedules] == origins
    assert all(repr(tiles[1]) in str(schedule.trace) for schedule, _ in schedules)


def test_with_no_work_dir_compile_finds_the_records_in_the_cache():
    module, _ = linear()
    tuned(module, work_dir=ks.Database())
    assert ks.compile(module, CPU).kernels[0].origin == "tuned"
