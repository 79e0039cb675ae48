"""Strategies, cost models and task schedulers, on a landscape whose best point is known."""

import itertools
import math
import random
import statistics

import numpy as np
import pytest
from pretend_tuning import FACTORS, PretendRunner, bowl, factors_of, pretend_tune, side_by_side, tiles, transpose
from scipy.stats import spearmanr

import kernsmith as ks
from kernsmith.tune.clock import Clock
from kernsmith.tune.records.identity import Identity
from kernsmith.tune.search.cost_model import CostModel, MeteredModel
from kernsmith.tune.search.learned_model import MlpModel, TreeModel
from kernsmith.tune.search.point import Choice, Move, adjacent
from kernsmith.tune.search.task_scheduler import Gradient, RoundRobin, TaskScheduler
from kernsmith.tune.strategies import BY_NAME, Strategy

LEARNERS = ["evolutionary", "annealing", "q-learning", "descent"]


def best_seconds(database):
    return database.best_records()[0].seconds


def branching(schedule):
    """Later decisions depend on the first. One point is invalid, and `idle` makes every schedule twice."""
    first, second = schedule.loops(schedule.stages[0])[:2]
    outer = schedule.choose("outer", [4, 8, 16])
    schedule.split(first, outer)
    schedule.choose("idle", [True, False])
    if outer > 4:
        inner = schedule.choose("inner", [outer, outer // 2, 3])
        schedule.split(second, 0 if (outer, inner) == (16, 3) else inner)


@pytest.mark.parametrize("strategy", BY_NAME)
def test_a_small_space_is_measured_once_over_and_no_further(strategy):
    database, listener = pretend_tune(space=branching, strategy=strategy, max_trials_global=100)
    measured = [tuple(v for v in factors_of(r) if not isinstance(v, bool)) for r in database.records()]
    assert sorted(measured) == [(4,), (8, 3), (8, 4), (8, 8), (16, 8), (16, 16)]
    assert measured[0] == (4,)
    assert not database.failures()
    assert listener.progress.tasks[0].state == "exhausted"


@pytest.mark.parametrize("strategy", LEARNERS)
def test_a_strategy_that_learns_beats_random_sampling(strategy):
    def typical_best(name):
        runs = [pretend_tune(strategy=name, max_trials_global=40, seed=seed)[0] for seed in range(3)]
        return statistics.mean(map(best_seconds, runs))

    assert typical_best(strategy) < 0.95 * typical_best("replay-func")


def test_the_default_strategy_finds_the_best_of_2401_points_in_40_trials():
    database, _ = pretend_tune(max_trials_global=40)
    assert factors_of(database.best_records()[0]) == (16, 4, 8, 32)


def test_a_seed_fixes_the_points_that_are_tried():
    def tried(seed):
        return list(map(factors_of, pretend_tune(strategy="replay-trace", max_trials_global=9, seed=seed)[1].records))

    assert tried(1) == tried(1) != tried(2)


def test_another_algorithm_is_tried_at_once():
    def space(schedule):
        schedule.choose("nothing_to_choose", [0])
        tiles(schedule, {"direct": FACTORS, "other": [3, 5]}[schedule.choose("algorithm", ["direct", "other"])])

    _, listener = pretend_tune(space=space, max_trials_global=2)
    assert factors_of(listener.records[1]) == (0, "other", 3, 3, 3, 3)


def test_a_neighbour_is_the_next_size_up_or_down():
    sizes = Choice("factor", (8, 32, 2, 16, 4), 0)
    assert [sizes.options[adjacent(sizes, step)] for step in (1, -1)] == [16, 4]
    assert adjacent(sizes._replace(rank=1), 1) is None
    levels = Choice("tile", ((4, 16), (32, 2), (2, 32), (8, 8)), 0)
    assert [levels.options[adjacent(levels, step)] for step in (1, -1)] == [(8, 8), (2, 32)]


def test_a_users_strategy_sees_results_and_may_end_the_search():
    class Listed(Strategy):
        def propose(self, search):
            assert search.best.seconds == bowl((8,) * 4, None)
            yield (Move("factor0", 16, 2),)
            yield (Move("factor0", 16, 2),)
            yield (Move("factor1", 30, 1),)

    _, listener = pretend_tune(strategy=Listed(), max_trials_global=50)
    assert list(map(factors_of, listener.records)) == [(8, 8, 8, 8), (16, 8, 8, 8), (8, 32, 8, 8)]


def test_a_users_cost_model_steers_the_search():
    class LovesSix(CostModel):
        def update(self, task, point, seconds):
            pass

        def predict(self, task, points):
            return [-sum(move.value == 6 for move in point) for point in points]

    _, listener = pretend_tune(cost_model=LovesSix(), max_trials_global=12)
    assert sum(6 in factors_of(record) for record in listener.records[3:]) >= 7


def point_at(factors):
    return tuple(Move(f"factor{n}", value, FACTORS.index(value)) for n, value in enumerate(factors) if value != 8)


@pytest.mark.parametrize("kind", [TreeModel, MlpModel])
def test_a_learned_model_ranks_the_points_of_a_task_that_it_has_not_seen(kind):
    seen, unseen = (Identity.of(ks.extract_tasks(transpose(size))[0]) for size in (96, 64))
    everything = list(itertools.product(FACTORS, repeat=4))
    near_best = random.Random(0).sample([each for each in everything if bowl(each, None) < 1.7e-3], 220)
    model = kind(optimism=0)
    points, truth = list(map(point_at, near_best[120:])), [bowl(each, None) for each in near_best[120:]]
    before = spearmanr(model.predict(unseen, points), truth).statistic
    for factors in near_best[:120]:
        model.update(seen, point_at(factors), bowl(factors, None))
    model.update(seen, point_at((2, 32, 2, 2)), math.inf)
    without_regressor = model.predict(unseen, points)
    model.train(unseen, 100)
    assert not np.allclose(model.predict(unseen, points), without_regressor)
    assert spearmanr(model.predict(unseen, points), truth).statistic > 0.75 > before + 0.5


def test_a_slow_cost_model_gets_at_most_a_fifth_of_the_time(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])

    class Slow(TreeModel):
        def predict(self, task, points):
            now[0] += 1.0
            return [0.0]

    clock = Clock(None)
    model = MeteredModel(Slow(), clock)
    for _ in range(1000):
        now[0] += 0.1
        model.predict(Identity("key", "family", (), {}), [()])
    assert 0.15 < clock.spent["cost model"] / clock.elapsed <= 0.2


@pytest.mark.parametrize("cost_model", ["trees", "xgb", "mlp", "random"])
def test_every_cost_model_serves_a_search(cost_model):
    database, _ = pretend_tune(cost_model=cost_model, max_trials_global=30)
    assert best_seconds(database) < bowl((8,) * 4, None)


def heavy_and_light(factors, extents):
    return bowl(factors, extents) * (extents[0] / 48) ** 4


def trials_by_task(listener):
    return {task.name: task.trials for task in listener.progress.tasks}


def test_trials_go_to_the_task_that_takes_the_time_or_to_each_in_turn(monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 0.0)  # The gradient also weighs how long trials take.
    module = side_by_side(transpose(48, "light"), transpose(96, "heavy"))
    settings = {"runner": PretendRunner(heavy_and_light), "max_trials_global": 42}
    by_gain = trials_by_task(pretend_tune(module, **settings)[1])
    assert by_gain["heavy"] > 2 * by_gain["light"] > 0
    assert trials_by_task(pretend_tune(module, task_scheduler="round-robin", **settings)[1]) == dict(light=21, heavy=21)


def test_a_users_task_scheduler_and_the_trials_of_an_iteration():
    class Alternating(TaskScheduler):
        turn = itertools.count()

        def choose(self, searches):
            return searches[next(self.turn) % 2]

    module = side_by_side(transpose(48, "a"), transpose(96, "b"))
    _, listener = pretend_tune(module, task_scheduler=Alternating(), num_trials_per_iter=3, max_trials_global=11)
    assert "".join(record.task_name for record in listener.records) == "ba" + "aaabbbaaa"


@pytest.mark.parametrize("scheduler", [Gradient, RoundRobin])
def test_tuning_ends_early_once_nothing_is_gained(scheduler):
    _, listener = pretend_tune(runner=PretendRunner(lambda *_: 1e-3), task_scheduler=scheduler(patience=20))
    assert listener.progress.tasks[0].state == "converged"
    assert 20 <= listener.progress.trials <= 22


def test_a_task_at_the_hardwares_peak_gets_no_more_trials():
    def state(share):
        runner = PretendRunner(lambda *_: 1e-3, peak=96**4 / 1e-3 / share)
        return pretend_tune(runner=runner, max_trials_global=20)[1].progress.tasks[0].state

    assert (state(0.99), state(0.8)) == ("at hardware limit", "out of budget")


@pytest.mark.parametrize("target", ["cpu", "nvidia/geforce-rtx-2060"])
def test_a_search_starts_from_the_best_record_of_a_similar_task_on_any_target(target):
    database, _ = pretend_tune(max_trials_global=40)
    _, listener = pretend_tune(transpose(64), target, database, max_trials_global=2)
    assert list(map(factors_of, listener.records)) == [(8, 8, 8, 8), (16, 4, 8, 32)]


def test_a_transferred_value_that_is_not_on_offer_becomes_the_nearest():
    database, _ = pretend_tune(max_trials_global=40)
    _, listener = pretend_tune(
        transpose(64), "cpu", database, space=lambda schedule: tiles(schedule, [7, 5, 15, 27]), max_trials_global=2
    )
    assert factors_of(listener.records[1]) == (15, 5, 7, 27)
