"""Tuning with real workers: bad candidates, broken compilers, and the many ways in which a process ends."""

import fcntl
import os
import threading
import time
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
from pretend_tuning import Listener
from real_tuning import (
    CRASH,
    HANG,
    ONE_BUILDER,
    Saboteur,
    children,
    matmul,
    private_device_lock,
    split_rows,
    started,
    wait_until_gone,
)

import kernsmith as ks
from kernsmith.tune.measuring.device_lock import device_lock
from kernsmith.tune.trials import worker as workers

pytestmark = pytest.mark.usefixtures(private_device_lock.__name__)


def test_a_candidate_that_crashes_hangs_or_errs_is_a_failure_and_the_search_goes_on():
    before = children()
    builder = Saboteur({1: CRASH, 2: HANG, 3: "tail", 4: "nonsense"})
    runner = ks.LocalRunner(timeout_sec=5)
    database = ks.tune(
        matmul(),
        work_dir=ks.Database.in_memory(),
        space=split_rows,
        builder=builder,
        runner=runner,
        max_trials_global=6,
        seed=0,
    )
    reasons = [record.failure for record in database.records()]
    assert reasons[0] is None and reasons[5] is None
    assert "run failed: the worker crashed (Segmentation fault)" in reasons[1]
    assert "run failed: timed out after 5 s" in reasons[2]
    assert "run failed: wrong answer: output 0 is nan" in reasons[3]
    assert "build failed: AttributeError" in reasons[4]
    assert children() <= before


def test_the_deadline_ends_a_hung_candidate_without_blaming_it():
    database = ks.tune(matmul(), work_dir=ks.Database.in_memory(), builder=Saboteur({0: HANG}), seconds=2)
    assert database.records() == []


def test_tuning_touches_neither_module_nor_weights_and_its_records_are_found(tmp_path):
    rng = np.random.default_rng(0)
    table, weights = rng.standard_normal((50, 32), np.float32), rng.standard_normal((32, 40), np.float32)
    ids, w = ks.placeholder((ks.dim("tokens", max=64, typical=[9]),), "int64"), ks.placeholder((32, 40))
    rows = ks.ops.softmax(ks.ops.matmul(ks.ops.take(ks.constant(table), ids, axis=0), w))
    module = ks.function([ids, w], [ks.ops.argmax(rows, axis=1), rows], params={w: weights})
    text, saved = repr(module), (table.copy(), weights.copy())
    table.flags.writeable = weights.flags.writeable = False
    database = ks.tune(module, work_dir=tmp_path / "a folder", max_trials_per_task=2, seed=0)
    assert not database.failures()
    assert repr(module) == text and np.array_equal(table, saved[0]) and np.array_equal(weights, saved[1])
    executable = ks.compile(module, database=tmp_path / "a folder")
    assert {kernel.origin for kernel in executable.kernels} == {"tuned"}
    np.testing.assert_array_equal(executable(np.arange(11))[0], (table[:11] @ weights).argmax(1))


def test_a_worker_that_is_stuck_in_native_code_dies_with_its_parent():
    body = """
    import threading, time
    from kernsmith.tune.trials.worker import Worker
    worker = Worker("ctypes:CDLL", None)
    print(worker.call("getpid"), flush=True)
    threading.Timer(0.2, os._exit, [0]).start()
    worker.call("sleep", 100)
    """
    with started(body) as process:
        worker = int(process.stdout.readline())
    wait_until_gone([worker])


def test_a_worker_is_reused_and_in_the_end_replaced(monkeypatch):
    monkeypatch.setattr(workers, "MOST_CALLS", 3)
    with closing(workers.Worker("ctypes:CDLL", None)) as worker:
        served_by = [worker.call("getpid") for _ in range(5)]
    assert sorted(Counter(served_by).values()) == [2, 3]
    wait_until_gone(served_by)


def test_a_forked_child_and_its_parent_tune_into_one_folder(tmp_path):
    body = """
    import numpy as np
    ks.compile(module)(np.ones((48, 64), "f"), np.ones((64, 80), "f"))
    child = os.fork()
    ks.tune(module, work_dir=sys.argv[1], builder=builder, max_trials_global=4, seed=int(not child))
    os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if child else 0)
    """
    with started(body, tmp_path) as process:
        assert process.wait(120) == 0, process.stderr.read()
    assert len(ks.Database(tmp_path).get_all_tuning_records()) == 8


def test_nothing_is_measured_while_another_tuner_holds_the_device():
    other, listener = ks.LocalRunner().open(ks.Target("cpu")), Listener()
    other.close()
    with other.exclusive(0):
        ks.tune(matmul(), work_dir=ks.Database.in_memory(), seconds=1.5, builder=ONE_BUILDER, callbacks=[listener])
    assert listener.events == ["start", "finish"]
    assert "build" not in listener.progress.spent
    assert "no trial finished within 1.5 s" in listener.notices[0]


def test_a_tuner_that_waits_for_the_device_is_next(tmp_path):
    bench, order = ks.LocalRunner().open(ks.Target("cpu")), []
    bench.close()

    def use(name):
        with bench.exclusive(60):
            order.append(name)

    with bench.exclusive(0):
        (waiter := threading.Thread(target=use, args=["waiter"])).start()
        (lock,) = tmp_path.glob("*.lock")
        with pytest.raises(BlockingIOError):
            for _ in range(1000):
                with lock.with_suffix(".queue").open() as queue:
                    fcntl.flock(queue, fcntl.LOCK_SH | fcntl.LOCK_NB)
                time.sleep(0.02)
    use("holder")
    waiter.join()
    assert order == ["waiter", "holder"]


def test_tuners_take_turns_at_a_card_by_whatever_number_they_know_it(monkeypatch):
    def card(visible, number):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        with closing(ks.LocalRunner().open(ks.Target("nvidia/nvidia-h100", device=number))) as bench:
            return bench.exclusive(0)

    with card("0,1", 1), card("0,1", 0):
        with pytest.raises(TimeoutError), card("1", None):
            pass


def test_builds_share_a_processor_with_each_other_but_not_with_timing():
    with device_lock("cpu", 0, shared=True), device_lock("cpu", 0, shared=True):
        with pytest.raises(TimeoutError), device_lock("cpu", 0):
            pass


def test_a_compiler_that_aborts_is_quoted(tmp_path, monkeypatch):
    (tmp_path / "llvmlite").mkdir()
    (tmp_path / "llvmlite" / "__init__.py").write_text("import os; os.write(2, b'LLVM ERROR: out of ink'); os.abort()")
    target = ks.Target("cpu")
    ks.compile(matmul(), target)  # This process has the real one from now on.
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ks.Error, match=r"even the default schedule fails.*Aborted.*LLVM ERROR: out of ink"):
        ks.tune(matmul(), target, builder=ONE_BUILDER)


def test_a_target_that_this_machine_cannot_run_is_refused_at_once():
    with pytest.raises(ks.Error, match=r"even the default schedule fails.*this executable is for"):
        foreign = "x86_64" if os.uname().machine == "aarch64" else "aarch64"
        ks.tune(matmul(), f"llvm -mtriple={foreign}-linux-gnu", builder=ONE_BUILDER)
