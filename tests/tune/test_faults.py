"""Real tuners meet real faults. Nothing finished is lost, nothing is left running, and no wrong kernel gets a time."""

import math
import os
import random
import signal
import sqlite3
import time
from contextlib import closing
from dataclasses import replace

import pytest
from pretend_tuning import pretend_tune, side_by_side, transpose
from real_tuning import (
    Saboteur,
    matmul,
    private_device_lock,
    processes_in,
    started,
    wait_until_gone,
)

import kernsmith as ks
from kernsmith.spaces import default_schedule
from kernsmith.tune.trials.errors import TrialError
from kernsmith.tune.trials.runner import Job
from kernsmith.tune.trials.worker import Worker

pytestmark = pytest.mark.usefixtures(private_device_lock.__name__)

ROUNDS = int(os.environ.get("KERNSMITH_TEST_KILLS", "3"))
TUNE = (
    "ks.tune(module, work_dir=sys.argv[1], max_trials_global=int(sys.argv[2]),"
    " builder=builder, callbacks=[Echo()], seed=0)"
)


def assert_sound(folder, reported):
    """The folder holds every reported trial, and a tuner goes on from it without measuring any again."""
    with closing(sqlite3.connect(folder / "tuning.sqlite")) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    records = ks.Database(folder).records()
    assert reported and reported <= {record.id for record in records}
    assert [record.failure for record in records] == [None] * len(records)
    return records


def test_tuners_that_are_killed_at_random_moments_go_on_from_each_other(tmp_path):
    rng, reported = random.Random(0), set()
    for number in range(ROUNDS):
        death = signal.SIGINT if number % 3 == 2 else signal.SIGKILL
        with started(TUNE, tmp_path, 10_000, cwd=tmp_path) as process:
            # The first dies while its workers start, and the others in the midst of the search.
            reported |= {process.stdout.readline().strip() for _ in range(rng.randrange(1, 4) * (number % 10 > 0))}
            while not set(processes_in(tmp_path)) - {process.pid}:
                time.sleep(0.01)
            time.sleep(rng.uniform(0, 0.2))
            process.send_signal(death)
            reported |= set(process.stdout.read().split())
            assert process.wait(60) == -death
        wait_until_gone(processes_in(tmp_path))
    records = assert_sound(tmp_path, reported)
    assert len({str(record.trace) for record in records}) == len(records)


def test_three_tuners_share_a_folder_and_one_winner_comes_out(tmp_path):
    tuners = [started(TUNE, tmp_path, 5, cwd=tmp_path) for _ in range(3)]
    results = [(*tuner.communicate(timeout=300), tuner.returncode) for tuner in tuners]
    assert [(errors, status) for _, errors, status in results] == [("", 0)] * 3
    assert processes_in(tmp_path) == []
    assert len(assert_sound(tmp_path, {line for output, _, _ in results for line in output.split()})) == 15
    assert ks.compile(matmul(), database=tmp_path).kernels[0].origin == "tuned"


def test_a_disk_that_fills_up_stops_tuning_and_loses_nothing(tmp_path):
    body = f"""
    import resource

    class Echo(Echo):
        def on_trial(self, record, progress):
            super().on_trial(record, progress)
            if progress.trials == 2:
                size = os.path.getsize(os.path.join(sys.argv[1], "tuning.sqlite"))
                resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    try:
        {TUNE}
    except ks.Error as error:
        sys.exit(str(error))
    """
    output, errors = started(body, tmp_path, 10_000, cwd=tmp_path).communicate(timeout=300)
    assert errors.startswith(f"cannot use the tuning database {tmp_path}/tuning.sqlite") and "free space" in errors
    assert processes_in(tmp_path) == []
    assert len(assert_sound(tmp_path, set(output.split()))) == len(output.split()) >= 2


def awkward_matmul():
    a, b = ks.placeholder((67, 67)), ks.placeholder((67, 67))
    return ks.function([a, b], [ks.ops.matmul(a, b)])


@pytest.mark.parametrize(("target", "faults"), [("cpu", ["tail", "swap"]), ("opencl", ["barrier"])])
def test_a_fault_that_is_planted_in_a_real_kernel_is_caught(target, faults):
    hardware = ks.Target(target)
    (task,) = ks.extract_tasks(awkward_matmul(), hardware)
    program = default_schedule(task, hardware).program
    builder = Saboteur(dict(enumerate(faults, 1)))
    with closing(builder.open(hardware)), closing(ks.LocalRunner().open(hardware)) as bench:
        assert bench.measure(Job("matmul", builder.build(task, program)), math.inf)
        for _ in faults:
            with pytest.raises(TrialError, match="wrong answer: output 0"):
                bench.measure(Job("matmul", builder.build(task, program)), math.inf)


def test_a_worker_whose_device_is_spoilt_is_replaced_and_one_that_only_refuses_is_kept():
    with closing(Worker("builtins:__import__", "builtins")) as worker:

        def process_after(error):
            with pytest.raises(ks.Error, match="the context is gone"):
                worker.call(
                    "exec", f"from {error.__module__} import *; raise {error.__name__}('the context is gone')", {}
                )
            return worker.call("eval", "__import__('os').getpid()", {})

        assert process_after(ks.ScheduleError) == process_after(ks.Error) != process_after(TrialError)


def test_with_fewer_trials_than_tasks_compiling_names_the_defaults(caplog):
    module = side_by_side(transpose(4, "small"), transpose(12, "large"))
    database, _ = pretend_tune(module, max_trials_global=1)
    database.update(replace(record, family="its own") for record in database.records())  # So nothing transfers.
    assert [kernel.origin for kernel in ks.compile(module, database=database).kernels] == ["default", "tuned"]
    assert "1 of 2 kernels use default schedules: 'small'" in caplog.text
