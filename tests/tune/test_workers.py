"""Tuning with real workers: bad candidates, broken compilers, and the many ways in which a process ends."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from pretend_tuning import Listener

import kernsmith as ks
from kernsmith.ir.guard import Guard
from kernsmith.ir.program import Leaf
from kernsmith.targets.llvm import compile_llvm
from kernsmith.tune import process as workers
from kernsmith.tune.builder import Builder, Workshop

ONE_BUILDER = ks.LocalBuilder(max_workers=1)
SCRIPT = """
import os, sys
import kernsmith as ks

a, b = ks.placeholder((48, 64)), ks.placeholder((64, 80))
module = ks.function([a, b], [ks.ops.matmul(a, b)])
builder = ks.LocalBuilder(max_workers=1)

class Echo(ks.Callback):
    def on_trial(self, record, progress):
        print(record.id, flush=True)
"""


@pytest.fixture(autouse=True)
def private_device_lock(tmp_path, monkeypatch):
    """A hung candidate here must not keep the tuners of other tests waiting."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def matmul():
    a, b = ks.placeholder((48, 64)), ks.placeholder((64, 80))
    return ks.function([a, b], [ks.ops.matmul(a, b)])


def started(body, *arguments, **options):
    """A script with no main guard."""
    command = [sys.executable, "-c", SCRIPT + textwrap.dedent(body), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def children(process):
    lists = Path(f"/proc/{process}/task").glob("*/children")
    return {int(child) for path in lists for child in path.read_text().split()}


def wait_until_gone(processes):
    def is_running(process):
        try:
            return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False

    for _ in range(400):
        if not any(map(is_running, processes)):
            return
        time.sleep(0.05)
    pytest.fail("a worker was left behind")


def with_code(built, body):
    """The candidate with the given LLVM instructions in place of its own."""
    signature = "(ptr %buffers, ptr %sizes, ptr %scratch, i64 %begin, i64 %end)"
    text = "".join(f"define void @{launch.symbol}{signature} {{\n{body}\n}}\n" for launch in built.artifact.launches)
    return replace(built, artifact=replace(built.artifact, code=compile_llvm(text, ks.Target("cpu").hardware)))


def without_tail(tree):
    """The loops with the last iteration of the outermost one skipped."""
    guard = Guard.of([tree.var.extent - 2 - tree.var.index])

    def guarded(node):
        if isinstance(node, Leaf):
            return replace(node, guard=node.guard & guard)
        return replace(node, body=tuple(map(guarded, node.body)))

    return guarded(tree)


class Saboteur(Builder, Workshop):
    """Spoils the builds with these numbers."""

    width = 1

    def __init__(self, faults):
        self.faults, self.count = faults, 0

    def open(self, target):
        self.real = ONE_BUILDER.open(target)
        return self

    def build(self, task, program):
        fault, self.count = self.faults.get(self.count), self.count + 1
        if fault == "tail":
            return self.real.build(task, replace(program, body=tuple(map(without_tail, program.body))))
        if fault == "nonsense":
            return self.real.build(task, replace(program, body=(None,)))
        built = self.real.build(task, program)
        return with_code(built, fault) if fault else built

    def close(self):
        self.real.close()


CRASH = "store volatile i64 0, ptr inttoptr (i64 8 to ptr)\nret void"
HANG = "br label %again\nagain:\n%again.value = load volatile ptr, ptr %buffers\nbr label %again"


def split_rows(schedule):
    schedule.split(schedule.loops(schedule.stages[0])[0], schedule.choose("rows", [4, 2, 3, 6, 8, 12, 16, 24]))


def test_a_candidate_that_crashes_hangs_or_errs_is_a_failure_and_the_search_goes_on():
    before = children(os.getpid())
    builder = Saboteur({1: CRASH, 2: HANG, 3: "tail", 4: "nonsense"})
    runner = ks.LocalRunner(timeout_sec=3)
    database = ks.tune(
        matmul(),
        work_dir=ks.Database.in_memory(),
        space=split_rows,
        builder=builder,
        runner=runner,
        max_trials_global=6,
    )
    reasons = [record.failure for record in database.records()]
    assert reasons[0] is None and reasons[5] is None
    assert "run failed: the worker crashed (Segmentation fault)" in reasons[1]
    assert "run failed: timed out after 3 s" in reasons[2]
    assert "run failed: wrong answer: output 0 is nan" in reasons[3]
    assert "build failed: AttributeError" in reasons[4]
    assert children(os.getpid()) <= before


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
    database = ks.tune(module, work_dir=tmp_path / "a folder", max_trials_per_task=2)
    assert not database.failures()
    assert repr(module) == text and np.array_equal(table, saved[0]) and np.array_equal(weights, saved[1])
    executable = ks.compile(module, database=tmp_path / "a folder")
    assert {kernel.origin for kernel in executable.kernels} == {"tuned"}
    np.testing.assert_array_equal(executable(np.arange(11))[0], (table[:11] @ weights).argmax(1))


@pytest.mark.parametrize("death", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_tuner_keeps_its_trials_and_leaves_no_worker(death, tmp_path):
    with started("ks.tune(module, work_dir=sys.argv[1], builder=builder, callbacks=[Echo()])", tmp_path) as process:
        finished = {process.stdout.readline().strip() for _ in range(3)}
        its_workers = children(process.pid)
        process.send_signal(death)
        assert process.wait(30) == -death
    assert len(its_workers) == 2
    wait_until_gone(its_workers)
    assert finished <= {record.id for record in ks.Database(tmp_path).records()}


def test_a_worker_that_is_stuck_in_native_code_dies_with_its_parent():
    body = """
    import threading, time
    from kernsmith.tune.process import Worker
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
    ks.tune(module, work_dir=sys.argv[1], builder=builder, max_trials_global=4)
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
        with pytest.raises(TimeoutError):
            for _ in range(1000):
                with FileLock(lock.with_suffix(".queue"), timeout=0.1):
                    pass
                time.sleep(0.02)
    use("holder")
    waiter.join()
    assert order == ["waiter", "holder"]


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
