"""The loop keeps many devices busy, and outlives those that go, with devices that only pretend."""

import threading
from collections import Counter

import pytest
from pretend_tuning import PretendRunner, bowl, factors_of, pretend_tune, side_by_side, transpose

import kernsmith as ks
from kernsmith.tune.trials import fleet
from kernsmith.tune.trials.errors import TrialError
from kernsmith.tune.trials.fleet import Farm, Fleet
from kernsmith.tune.trials.runner import Roof, Runner


class PretendFarm(Runner, Farm):
    def __init__(self, *costs):
        self.devices = []
        for cost in costs:
            self.add(cost)

    def add(self, cost):
        device = PretendRunner(cost)
        device.device, device.shares_cores = f"device {len(self.devices)}", False
        self.devices.append(device)

    def open(self, target):
        return self

    def benches(self):
        return list(self.devices)

    def close(self):
        pass


def lost_after(count):
    answers = iter(range(count))

    def cost(factors, extents):
        if next(answers, None) is None:
            raise ks.DeviceLostError("the cable is out")
        return bowl(factors, extents)

    return cost


def test_all_devices_work_at_once_and_each_on_one_candidate():
    everyone = threading.Barrier(8, timeout=60)

    def cost(factors, extents):
        if factors != (8, 8, 8, 8):
            everyone.wait()
        return bowl(factors, extents)

    farm = PretendFarm(*[cost] * 8)
    for device in farm.devices:
        device.final_cost = bowl
    _, listener = pretend_tune(runner=farm, max_trials_global=1 + 3 * 8)
    assert Counter(record.device for record in listener.records[1:]) == {f"device {n}": 3 for n in range(8)}
    assert listener.progress.devices == 8


def test_each_final_is_held_on_one_device_which_its_records_name():
    slowness = {"device 0": 1.0, "device 1": 1.05}
    farm = PretendFarm(*[lambda *candidate, factor=factor: factor * bowl(*candidate) for factor in slowness.values()])
    module = side_by_side(transpose(48, "small"), transpose(96, "large"))
    database, _ = pretend_tune(module, runner=farm, max_trials_per_task=20)
    assert [len(device.finals) for device in farm.devices] == [1, 1]
    for record in database.records():
        assert record.seconds == slowness[record.device] * bowl(factors_of(record), None)
    finalists = [record for record in database.records() if len(record.run_secs) == 3]
    assert len({(record.task_name, record.device) for record in finalists}) == 2 < len(finalists)


def test_a_lost_device_costs_no_trial_and_a_new_one_joins_in():
    farm, lost = PretendFarm(lost_after(5)), threading.Event()

    class Recruiter(ks.Callback):
        def on_trial(self, record, progress):
            if progress.trials == 3:
                farm.add(lambda *candidate: lost.wait(60) and bowl(*candidate))

        def on_notice(self, text):
            lost.set()

    database, listener = pretend_tune(runner=farm, max_trials_global=30, callbacks=[Recruiter()])
    assert Counter(record.device for record in listener.records) == {"device 0": 5, "device 1": 25}
    assert len(set(map(factors_of, database.get_all_tuning_records()))) == 30
    assert listener.notices == ["going on without a device: the cable is out"]


def test_a_final_moves_to_another_device():
    farm = PretendFarm(bowl, bowl)
    costs = iter([lost_after(0)])
    for device in farm.devices:
        device.final_cost = lambda *candidate: next(costs, bowl)(*candidate)
    database, listener = pretend_tune(runner=farm, max_trials_global=10)
    assert len(database.best_records()[0].run_secs) == 3 and listener.progress.devices == 1
    assert [len(device.finals) for device in farm.devices] == [1, 1]


@pytest.mark.parametrize("make", [PretendFarm, PretendRunner])
def test_losing_the_last_device_ends_tuning_and_blames_no_schedule(make):
    database = ks.Database.in_memory()
    with pytest.raises(ks.DeviceLostError, match=r"the cable is out\. Every finished trial is kept"):
        pretend_tune(work_dir=database, runner=make(lost_after(4)))
    assert [record.failure for record in database.records()] == [None] * 4


def test_a_candidate_that_brings_devices_down_does_not_get_them_all():
    def cost(factors, extents):
        return (lost_after(0) if factors == (4, 8, 8, 8) else bowl)(factors, extents)

    database, listener = pretend_tune(runner=PretendFarm(*[cost] * 4), max_trials_global=30)
    assert len(database.get_all_tuning_records()) == 30
    assert listener.progress.devices == 2


def test_a_device_on_which_nothing_works_is_dropped_and_no_schedule_is_blamed():
    def broken(factors, extents):
        raise TrialError("no driver")

    database, listener = pretend_tune(runner=PretendFarm(bowl, broken), max_trials_global=20)
    assert [(record.device, record.failure) for record in database.records()] == [("device 0", None)] * 20
    assert "device 1 cannot run a kernel that another device ran: no driver" in listener.notices[0]


def test_a_stuck_device_does_not_keep_the_others_from_the_finals(monkeypatch):
    now, over = [0.0], threading.Event()
    monkeypatch.setattr("time.monotonic", lambda: now[0])

    def slow(factors, extents):
        now[0] += 2
        return bowl(factors, extents)

    def await_any(self, *arguments):
        """Time passes while nothing but the stuck device is at work."""
        now[0] += 0.5 * (self.idle() == farm.devices[:1] and now[0] > 40)
        waiting(self, *arguments)

    farm, waiting = PretendFarm(slow, lambda *_: over.wait(60) and 1.0), Fleet.await_any
    farm.close, farm.devices[0].final_cost = over.set, bowl
    monkeypatch.setattr(Fleet, "await_any", await_any)
    monkeypatch.setattr(fleet, "_GLANCE_SECS", 0.01)
    _, listener = pretend_tune(runner=farm, seconds=100)
    assert len(farm.devices[1].jobs) == len(farm.devices[0].finals) == 1
    assert {record.device for record in listener.records} == {"device 0"}


@pytest.mark.parametrize(("target", "seconds", "probes"), [("cpu", 20, 1), ("arm/mali", 20, 0), ("arm/mali", 600, 1)])
def test_a_short_call_spends_nothing_on_probes(target, seconds, probes):
    runner, sizes = PretendRunner(), []
    runner.roof = sizes.append
    pretend_tune(transpose(16), target, runner=runner, seconds=seconds, max_trials_global=18)
    assert sizes == [2 * 4 * 16**4] * probes


def ten_rows():
    table = ks.placeholder((30_000, 64))
    return ks.function([table], [ks.compute((10, 64), lambda i, j: table[1000 * i, j])])


def product(dtype):
    a, b = ks.placeholder((200, 300), dtype), ks.placeholder((300, 400), dtype)
    return ks.function([a, b], [ks.ops.matmul(a, b)])


@pytest.mark.parametrize(
    ("module", "roof", "share"),
    [
        (product("float32"), Roof(96e9, 1e10), 2 * 200 * 300 * 400 / 96e9 / 1e-3),
        (product("float32"), Roof(1e12, 2e9), 4 * (200 * 300 + 300 * 400 + 200 * 400) / 2e9 / 1e-3),
        (ten_rows(), Roof(1e12, 1e7), 2 * 4 * 10 * 64 / 1e7 / 1e-3),
        (product("float16"), Roof(96e9, 1e10), None),  # Its units are not the ones that were probed.
        (product("float32"), Roof(1e9, 1e10), None),  # It runs far above the probe.
        (product("float32"), None, None),
    ],
)
def test_a_task_is_held_against_the_limit_that_binds_it(module, roof, share):
    runner = PretendRunner(lambda *_: 1e-3)
    runner.roof = lambda size: roof
    database, listener = pretend_tune(module, runner=runner, max_trials_global=20)
    (best,) = database.best_records()
    assert listener.progress.tasks[0].limit_share == best.work.limit_share(best.seconds) == pytest.approx(share)
