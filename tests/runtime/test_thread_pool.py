"""The CPU's thread pool and the loading of machine code."""

import gc
import os
import signal
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
from handmade_plans import chain_answer, chain_plan, operands, sum_plan
from numpy.testing import assert_array_equal

from kernsmith.ir.errors import Error
from kernsmith.runtime import Executable
from kernsmith.targets import Target


def thread_ids():
    return set(os.listdir("/proc/self/task"))


def thread_state(thread):
    return Path(f"/proc/self/task/{thread}/stat").read_text().rpartition(")")[2].split()[0]


@pytest.mark.parametrize("threads", [1, 2, 3, 64])
def test_every_item_runs_exactly_once(threads):
    accumulate = Executable(sum_plan("cpu", aliases=((0, 0),)), threads=threads)
    for length in (1, 2, 3, 63, 64, 65, 2047, 2049, 100_003):
        counts, ones = np.zeros(length, np.float32), np.ones(length, np.float32)
        for _ in range(20):
            accumulate(counts, ones)
        assert_array_equal(counts, np.full(length, 20))


@pytest.mark.parametrize("threads", [2, 64])
def test_a_launch_sees_all_of_the_one_before(threads):
    chain = Executable(chain_plan("cpu"), threads=threads)
    for seed in range(100):
        x, y = operands(997, seed)
        assert_array_equal(chain(x, y), chain_answer(x, y))


def test_workers_start_for_the_first_parallel_launch_and_sleep_when_idle():
    add = Executable(sum_plan("cpu"), threads=11)
    before = thread_ids()
    add(*operands(1))
    assert not thread_ids() - before
    add(*operands(1000))
    workers = thread_ids() - before
    assert len(workers) == 10
    deadline = time.monotonic() + 30
    while any(thread_state(worker) != "S" for worker in workers):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_forked_child_has_workers_and_memory_of_its_own():
    chain = Executable(chain_plan("cpu"), threads=3)
    x, y = operands(500_000)
    results = chain(x, y)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if child == 0:
        right = False
        try:
            signal.alarm(60)
            results[0][:] = 0
            right = np.array_equal(chain(y, x), chain_answer(y, x)) and len(thread_ids()) >= 3
        finally:
            os._exit(0 if right else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert_array_equal(results, chain_answer(x, y))


def test_dropping_an_executable_unloads_its_code():
    def code_bytes():
        rows = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
        spans = [row[0].split("-") for row in rows if "x" in row[1] and len(row) == 5]
        return sum(int(end, 16) - int(start, 16) for start, end in spans)

    plan, arguments = chain_plan("cpu"), operands(4)
    Executable(plan)(*arguments)
    gc.collect()
    before = code_bytes()
    loaded = [Executable(plan) for _ in range(20)]
    assert all(executable(*arguments) for executable in loaded)
    assert code_bytes() > before
    loaded.clear()
    assert code_bytes() <= before


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", 100_000])
def test_a_senseless_thread_count_is_refused(threads):
    with pytest.raises(Error, match="threads must be"):
        Executable(sum_plan("cpu"), threads=threads)


def test_the_targets_threads_are_the_default():
    assert Executable(sum_plan(Target("cpu", threads=5))).threads == 5
