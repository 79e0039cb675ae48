"""A step that would change the result is refused with its reason, and leaves the schedule as it was."""

import pytest

import kernsmith as ks
from kernsmith.ir.trace import Trace


def small_schedule():
    a, b, k = ks.placeholder((10, 6), name="A"), ks.placeholder((6, 7), name="B"), ks.reduce_axis(6, name="k")
    c = ks.compute((10, 7), lambda i, j: ks.sum(a[i, k] * b[k, j], axis=k), name="C")
    d = ks.compute((10, 7, 2), lambda i, j, copy: c[i, j] + 1, name="D")
    running = ks.scan((10,), 6, lambda i: 0.0, lambda state, t, i: state + a[i, t], name="R")
    return ks.Schedule(ks.function([a, b], [d, running]))


def step_loop(schedule):
    return schedule.loops("R")[1]


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda s: s.split("C.z", 2), "no loop 'C.z'; the loops are C.i"),
        (lambda s: s.split("C.i", 0), "positive integers"),
        (lambda s: s.fuse("C.i", "C.k"), "each must hold the next"),
        (lambda s: s.fuse("C.j", "C.k"), "C reduces over only some"),
        (lambda s: s.reorder("C.i", "D.j"), "one unbranched nest"),
        (lambda s: s.bind("C.k", "parallel"), "use factor_reduction"),
        (lambda s: s.bind("C.i", "fast"), "use one of serial"),
        (lambda s: s.bind(step_loop(s), "vector"), "must run in order"),
        (lambda s: s.inline("C"), "it is a reduction"),
        (lambda s: s.inline("D"), "it is an output"),
        (lambda s: s.compute_at("C", step_loop(s)), "D is not inside"),
        (lambda s: s.consume_at("D", "C.i"), "more than once"),
        (lambda s: s.consume_at("D", "C.k"), "not finished there"),
        (lambda s: s.stage_in("C", "Z", None), "has no operand 'Z'"),
        (lambda s: s.stage_in("C", "A", "C.i", by=["C.j"]), r"list the loops \['C.k'\]"),
        (lambda s: s.stage_out("C", "C.i", "global"), "shared or register"),
        (lambda s: s.factor_reduction("C", ["C.j"]), "must reduce over each"),
        (lambda s: s.set_layout("D", [2, 1, 0]), "it is an output"),
        (lambda s: s.stream_reduction("C", 4), "must be a maximum"),
        (lambda s: s.rewrite("C", "winograd4"), "does not match C"),
        (lambda s: s.replay(Trace.from_json([["__import__", "os"]])), "no call of a primitive"),
        (lambda s: s.replay(Trace.from_json([["split"]])), "no call of a primitive"),
    ],
)
def test_an_illegal_step_is_refused(step, reason):
    schedule = small_schedule()
    before = repr(schedule)
    with pytest.raises(ks.ScheduleError, match=reason):
        step(schedule)
    assert (repr(schedule), schedule.trace.steps) == (before, ())


def test_a_tail_cannot_be_padded_into_a_tensor_that_has_no_room():
    schedule = small_schedule()
    _, inner = schedule.split("C.i", 4)
    with pytest.raises(ks.ScheduleError, match="no room for the tail"):
        schedule.pad("C", inner)


def test_a_parallel_loop_inside_two_serial_ones_is_refused_when_compiling():
    schedule = small_schedule()
    schedule.split("C.i", 2)
    schedule.bind("C.j", "parallel")
    with pytest.raises(ks.ScheduleError, match="outermost"):
        ks.compile(schedule)


def test_a_decision_takes_its_first_option_unless_steered():
    task = ks.extract_tasks(small_schedule().graph)[0]
    assert ks.Schedule(task).choose("tile", [(4, 2), (2, 4)]) == (4, 2)
    steered = ks.Schedule(task, decide=lambda name, options: options[-1])
    assert steered.choose("tile", [(4, 2), (2, 4)]) == (2, 4)
    assert str(steered.trace) == "schedule.choose('tile', [(2, 4)])"
