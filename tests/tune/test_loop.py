"""Limits, failures, finals and resuming, with a builder and a runner that only pretend."""

import dataclasses
import json

import numpy as np
import pytest
from pretend_tuning import (
    PretendBuilder,
    PretendRunner,
    bowl,
    copied,
    factors_of,
    layers,
    pretend_tune,
    side_by_side,
    tiles,
    transpose,
)

import kernsmith as ks
from kernsmith.ir.trace import Call, Trace
from kernsmith.tune.trials.errors import TrialError

DEFAULT = (8, 8, 8, 8)


def three_tasks():
    return side_by_side(transpose(48, "small"), transpose(96, "large"), transpose(64, "medium"))


def names(records):
    return [record.task_name for record in records]


def failing_where(condition):
    def cost(factors, extents):
        if condition(factors, extents):
            raise TrialError("the driver says no")
        return bowl(factors, extents)

    return PretendRunner(cost)


@pytest.mark.parametrize("shares_cores", [True, False])
@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"max_trials_global": 0}, 0),
        ({"max_trials_per_task": 0}, 0),
        ({"seconds": 0}, 0),
        ({"max_trials_global": 7}, 7),
        ({"max_trials_per_task": 3}, 9),
        ({"max_trials_global": 8, "max_trials_per_task": 3, "num_trials_per_iter": 64}, 8),
        ({"max_trials_global": 4, "max_trials_per_task": 2, "op_names": ["arg"]}, 2),
    ],
)
def test_limits_are_exact(limits, expected, shares_cores):
    runner = PretendRunner()
    runner.shares_cores = shares_cores
    database, listener = pretend_tune(three_tasks(), runner=runner, **limits)
    assert len(database.records()) == len(runner.jobs) == listener.progress.trials == expected


def test_defaults_come_first_and_the_heaviest_task_leads():
    _, listener = pretend_tune(three_tasks(), max_trials_global=2)
    assert names(listener.records) == ["large", "medium"]
    assert set(map(factors_of, listener.records)) == {DEFAULT}
    assert [task.best_secs is None for task in listener.progress.tasks] == [True, False, False]


def test_time_runs_out_with_room_left_for_the_finals(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])

    def cost(factors, extents):
        now[0] += 2
        return bowl(factors, extents)

    runner = PretendRunner(cost)
    _, listener = pretend_tune(runner=runner)
    assert listener.progress.seconds == 60
    assert 50 < listener.progress.elapsed <= 60
    assert len(runner.finals) == 1


def test_callbacks_follow_the_call_and_the_summary_accounts_for_its_time():
    _, listener = pretend_tune(max_trials_global=20)
    assert listener.events == ["start", *["trial"] * 20, "finish"]
    progress = listener.progress
    assert progress.best_secs < progress.default_secs == bowl(DEFAULT, None)
    assert {"start-up", "search", "build", "measure", "finalists"} <= progress.spent.keys()
    assert "20 trials (0 failed)" in str(progress)
    assert json.loads(json.dumps(dataclasses.asdict(progress)))["tasks"][0]["name"] == "turned"


def test_a_lucky_time_does_not_win():
    def lucky(factors, extents):
        return 0.95e-3 if factors == (4, 8, 8, 8) else bowl(factors, extents)

    runner = PretendRunner(lucky, final_cost=bowl)
    database, listener = pretend_tune(runner=runner, max_trials_global=40)
    assert {DEFAULT, (4, 8, 8, 8)} <= set(runner.finals[0])
    winner = min(runner.finals[0], key=lambda factors: bowl(factors, None))
    assert factors_of(database.best_records()[0]) == winner != (4, 8, 8, 8)
    assert len(database.records()) == 40
    assert database.records()[1].seconds == bowl((4, 8, 8, 8), None)
    assert listener.progress.best_secs == bowl(winner, None)


def test_the_default_stays_when_a_gain_was_only_drift():
    # The machine speeds up during the search and is slow again for the finals, in which all are alike.
    drift = iter(np.linspace(2e-3, 1e-3, 20))
    runner = PretendRunner(lambda *_: next(drift), final_cost=lambda factors, _: 3e-3 - 1e-6 * (factors != DEFAULT))
    database, listener = pretend_tune(runner=runner, max_trials_global=20)
    assert factors_of(database.best_records()[0]) == DEFAULT
    assert factors_of(database.dump_pruned(ks.Database.in_memory()).records()[0]) == DEFAULT
    assert listener.progress.best_secs == listener.progress.default_secs


def test_a_second_call_goes_on_from_the_first():
    database, first = pretend_tune(max_trials_global=10)
    holder = factors_of(database.best_records()[0])
    runner = PretendRunner()
    _, second = pretend_tune(work_dir=database, runner=runner, max_trials_global=10)
    assert len(set(map(factors_of, first.records + second.records))) == len(database.records()) == 20
    assert {DEFAULT, holder} <= set(runner.finals[0])
    assert second.progress.best_secs <= first.progress.best_secs


def test_the_winner_of_a_tuner_that_finished_meanwhile_joins_the_finals():
    database, (other, _) = ks.Database.in_memory(), pretend_tune(max_trials_global=40)

    class Overtaken(ks.Callback):
        def on_trial(self, record, progress):
            database.merge(other)

    pretend_tune(work_dir=database, max_trials_global=3, callbacks=[Overtaken()])
    assert factors_of(database.best_records()[0]) == (16, 4, 8, 32)


def test_a_stale_record_does_not_stand_in_the_way(caplog):
    database, listener = pretend_tune(max_trials_global=1)
    database.add([copied(listener.records[0], trace=Trace((Call("split", ("gone", 2)),)), run_secs=(1e-9,))])
    _, listener = pretend_tune(work_dir=database, max_trials_global=10)
    assert "no longer replays" in caplog.text
    assert database.best_records()[0].seconds == listener.progress.best_secs >= 1e-3
    assert len(database.records()) == 12


def test_ctrl_c_keeps_every_finished_trial(tmp_path):
    class Interrupt(ks.Callback):
        finished = False

        def on_trial(self, record, progress):
            if progress.trials == 5:
                raise KeyboardInterrupt

        def on_finish(self, progress):
            self.finished = True

    with pytest.raises(KeyboardInterrupt):
        pretend_tune(work_dir=tmp_path, callbacks=[interrupt := Interrupt()])
    assert interrupt.finished
    assert len(ks.Database(tmp_path).records()) == 5


def test_a_failure_is_stored_with_its_reason_and_no_time():
    database, _ = pretend_tune(runner=failing_where(lambda factors, _: 4 in factors), max_trials_global=20)
    assert {(r.failure, r.run_secs) for r in database.failures()} == {("run failed: the driver says no", ())}
    assert all(4 in factors_of(record) for record in database.failures())
    assert not any(4 in factors_of(record) for record in database.get_all_tuning_records())
    assert len(database.records()) == 20


def test_when_every_default_fails_nothing_is_searched_and_a_later_call_tries_again():
    database, runner = ks.Database.in_memory(), failing_where(lambda *_: True)
    with pytest.raises(ks.Error, match=r"even the default schedule fails.*'large'.*the driver says no"):
        pretend_tune(three_tasks(), work_dir=database, runner=runner)
    assert set(map(factors_of, database.failures())) == {DEFAULT}
    _, listener = pretend_tune(three_tasks(), work_dir=database, max_trials_global=3)
    assert set(map(factors_of, listener.records)) == {DEFAULT}


def test_a_resumed_search_whose_trials_all_fail_stops():
    database, _ = pretend_tune(max_trials_global=2)
    with pytest.raises(ks.Error, match=r"every trial fails.*the driver says no"):
        pretend_tune(work_dir=database, runner=failing_where(lambda *_: True))
    assert len(database.failures()) == 8


def test_one_hopeless_task_is_given_up_and_the_others_are_tuned():
    runner = failing_where(lambda _, extents: extents[0] == 96)
    _, listener = pretend_tune(three_tasks(), runner=runner, max_trials_global=40)
    assert "the default schedule of 'large' does not work" in listener.notices[0]
    assert "gave up on 'large'" in listener.notices[1]
    assert [task.state for task in listener.progress.tasks] == ["out of budget", "failed", "out of budget"]


def test_a_point_that_lowering_refuses_is_no_trial():
    class Picky(PretendBuilder):
        def build(self, task, program):
            if "4" in (built := super().build(task, program)).artifact.source.split():
                raise ks.ScheduleError("too many threads")
            return built

    database, _ = pretend_tune(builder=Picky(), max_trials_global=15)
    assert len(database.get_all_tuning_records()) == 15
    assert not database.failures()


def test_a_space_whose_default_is_invalid_is_reported():
    with pytest.raises(ks.Error, match="cannot schedule 'turned' even by default"):
        pretend_tune(space=lambda schedule: tiles(schedule, [0, 4]))


@pytest.mark.parametrize("by_name", [True, False])
def test_a_task_may_have_a_space_of_its_own(by_name):
    key = "medium" if by_name else ks.extract_tasks(three_tasks())[2]
    special = {key: lambda schedule: tiles(schedule, [3, 5], count=1)}
    _, listener = pretend_tune(three_tasks(), special_space=special, max_trials_per_task=4)
    assert [factors_of(record) for record in listener.records if record.task_name == "medium"] == [(3,), (5,)]
    assert len(listener.records) == 10


@pytest.mark.parametrize(("width", "depth", "cold"), [(512, 1, False), (64, 3, False), (256, 3, True)])
def test_weights_are_cold_only_in_a_model_that_overflows_the_cache(width, depth, cold):
    runner, target = PretendRunner(), ks.Target("cpu", l2_bytes=1 << 18, l3_bytes=1 << 19)
    pretend_tune(layers(width, depth), target, runner=runner, max_trials_global=1)
    assert runner.jobs[0].cold == cold


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seconds": -1}, "seconds must be"),
        ({"seconds": float("nan")}, "seconds must be"),
        ({"seconds": "10"}, "seconds must be"),
        ({"max_trials_global": 2.5}, "max_trials_global must be"),
        ({"num_trials_per_iter": 0}, "num_trials_per_iter must be"),
        ({"strategy": "genetic"}, "unknown strategy 'genetic': use 'auto', 'evolutionary'"),
        ({"cost_model": 3}, "unknown cost_model 3"),
        ({"task_scheduler": "fair"}, "'gradient', 'round-robin'"),
        ({"module_equality": "same"}, "anchor-block"),
        ({"op_names": ["conv"]}, "matches no task: the module has 'turned'"),
        ({"op_names": [3]}, "op_names must be a list of str"),
        ({"space": "post-order-apply"}, "space must be a function"),
        ({"special_space": {"conv": tiles}}, "'conv', which is no task"),
        ({"callbacks": [print]}, "list of Callback"),
        ({"runner": "rpc"}, "unknown runner"),
        ({"precision": "fp8"}, "unknown precision"),
    ],
)
def test_a_wrong_argument_is_named(settings, message):
    with pytest.raises(ks.Error, match=message):
        pretend_tune(**settings)
