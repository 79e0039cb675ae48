"""How a built candidate is run: the evaluator's settings, cutting short, cold weights, and what is kept for reuse."""

import numpy as np
import pytest

import kernsmith as ks
from kernsmith.runtime import Executable
from kernsmith.spaces import default_space
from kernsmith.tune.measuring import rig, stopwatch
from kernsmith.tune.measuring.rig import LocalRig, Shelf
from kernsmith.tune.measuring.stopwatch import Stopwatch, in_turns
from kernsmith.tune.trials.builder import BuildService
from kernsmith.tune.trials.runner import Job

CPU = ks.Target("cpu", l2_bytes=1 << 18, l3_bytes=1 << 20)


class Steady:
    """A timer whose runs all take one time. It notes each count of runs in a list."""

    def __init__(self, seconds, log=None):
        self.each, self.log = seconds, [] if log is None else log

    def seconds(self, number=1):
        self.log.append((self.each, number))
        return self.each


def numbers_run(seconds, best=np.inf, **config):
    timer = Steady(seconds)
    times = Stopwatch([timer], ks.EvaluatorConfig(**config)).times(best)
    assert set(times) == {seconds}
    return len(times), [number for _, number in timer.log]


def test_number_and_repeat_are_exact():
    assert numbers_run(1e-6, number=7, repeat=3) == (3, [7, 7, 7])
    assert numbers_run(1.0, best=1e-6, number=2, repeat=4) == (4, [2] * 4)


def test_min_repeat_ms_raises_the_number():
    count, numbers = numbers_run(1e-3, number=2, repeat=2, min_repeat_ms=50)
    assert count == 2
    assert numbers[0] == 2 and 50 <= numbers[1] == numbers[2] <= 70


def test_the_caches_are_flushed_before_each_time(monkeypatch):
    flushes = []
    monkeypatch.setattr(stopwatch, "_sweep", lambda: flushes.append(np.zeros(256, np.uint8)) or flushes[-1])
    assert numbers_run(1e-6, repeat=3) != (3, [1, 1, 1]) and not flushes
    assert numbers_run(1e-6, repeat=3, enable_cpu_cache_flush=True) == (3, [1, 1, 1])
    assert [np.count_nonzero(lines) for lines in flushes] == [4, 4, 4]


def test_a_slow_candidate_is_cut_after_one_run():
    assert numbers_run(0.1, best=0.01) == (1, [1])
    assert numbers_run(0.1, best=0.08) == (2, [1, 1])
    assert numbers_run(0.1, best=0.1) == (3, [1, 1, 1])


def test_finalists_take_turns():
    log = []
    watches = [Stopwatch([Steady(seconds, log)], ks.EvaluatorConfig()) for seconds in (1.0, 2.0, 3.0)]
    assert in_turns(watches, 0, None) == [(1.0,) * 2, (2.0,) * 2, (3.0,) * 2]
    assert [seconds for seconds, _ in log] == [1, 1, 2, 2, 3, 3, 3, 2, 1]
    assert in_turns(watches, 0, 5) == [(1.0,) * 5, (2.0,) * 5, (3.0,) * 5]


@pytest.mark.parametrize(
    "make",
    [
        lambda: ks.EvaluatorConfig(number=0),
        lambda: ks.EvaluatorConfig(repeat=1.5),
        lambda: ks.EvaluatorConfig(min_repeat_ms=-1),
        lambda: ks.LocalRunner(timeout_sec=0),
        lambda: ks.LocalRunner(alloc_repeat=0),
        lambda: ks.LocalRunner(evaluator_config={"number": 3}),
        lambda: ks.LocalBuilder(max_workers=0),
    ],
)
def test_a_setting_that_makes_no_sense_is_refused(make):
    with pytest.raises(ks.Error, match="must be"):
        make()


def built_linear(rows):
    x = ks.placeholder((rows, 256))
    (task,) = ks.extract_tasks(ks.function([x], [ks.ops.linear(x, ks.constant(np.ones((128, 256), np.float32)))]), CPU)
    schedule = ks.Schedule(task, CPU)
    default_space(schedule)
    return BuildService(CPU).build(task, schedule.program)


@pytest.fixture
def timers_made(monkeypatch):
    """For each timer, the shape of its first input and its copies of the constants."""
    made, timer = [], Executable.timer

    def noted(self, *arguments, copies):
        made.append((arguments[0].shape, copies))
        return timer(self, *arguments, copies=copies)

    monkeypatch.setattr(Executable, "timer", noted)
    return made


def test_cold_weights_have_enough_copies_to_overflow_the_cache(timers_made):
    built = built_linear(8)
    for cold in (False, True):
        LocalRig(CPU.hardware, ks.EvaluatorConfig(), 1).measure(Job("linear", built, cold), np.inf)
    (_, warm), (_, cold) = timers_made
    (packed,) = built.artifact.prepared[-1].outputs
    assert warm == 1 and 1 << 20 < cold * packed.size * 4 < 1 << 21


def test_each_alloc_repeat_has_buffers_of_its_own(timers_made):
    times = LocalRig(CPU.hardware, ks.EvaluatorConfig(repeat=2), 3).measure(Job("linear", built_linear(8)), 1e-9)
    assert (len(times), len(timers_made)) == (6, 3)


def test_run_time_sizes_are_timed_at_their_typical_values(timers_made):
    built = built_linear(ks.dim("rows", max=512, typical=[5, 40]))
    LocalRig(CPU.hardware, ks.EvaluatorConfig(), 1).measure(Job("linear", built), np.inf)
    assert [shape[0] for shape, _ in timers_made] == [40, 5]


def test_weights_are_packed_once_for_candidates_that_want_them_alike(monkeypatch):
    folds, fold = [], rig.fold
    monkeypatch.setattr(rig, "fold", lambda stages, *rest: folds.append(stages) or fold(stages, *rest))
    bench = LocalRig(CPU.hardware, ks.EvaluatorConfig(), 1)
    for _ in range(2):
        bench.measure(Job("linear", built_linear(64)), np.inf)
    assert len(folds) == 1 and folds[0]


def test_the_shelf_drops_what_was_used_longest_ago():
    shelf, made = Shelf(300), []
    for key in "abcadab":
        shelf.get(key, lambda key=key: made.append(key) or [np.zeros(100, np.uint8)])
    assert "".join(made) == "abcdb"


def test_the_peak_probe_runs():
    assert 1e6 < LocalRig(ks.Target("cpu", threads=1).hardware, ks.EvaluatorConfig(), 1).peak_flops() < 1e12
