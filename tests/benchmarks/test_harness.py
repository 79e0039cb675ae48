"""The benchmark harness checks answers before it times them, and sums up correctly."""

import contextlib
import json
import sys

import numpy as np
import onnxruntime
import pytest

from benchmarks.__main__ import main
from benchmarks.cases import Case
from benchmarks.harness import Result, Side, measure
from benchmarks.interfaces import INTERFACES
from benchmarks.jobs import Job
from benchmarks.suites import attention, layer_cases, random_cases, sampled, through
from benchmarks.summary import geometric_means, table

SETTINGS = {"target": "cpu", "threads": 1, "seconds": 0, "trials": 0}


def test_a_run_reports_every_side(tmp_path, capsys):
    options = "random --count 5 --cases layer_norm --peers onnxruntime --seconds 0 --rounds 2 --round-seconds 0"
    assert main([*options.split(), "--json", str(tmp_path / "results.json")]) == 0
    [case] = json.loads((tmp_path / "results.json").read_text())["cases"].values()
    assert [len(side["rounds"]) for side in case["sides"].values()] == [2, 2]
    assert (
        case["ratios"]["onnxruntime"] == case["sides"]["onnxruntime"]["seconds"] / case["sides"]["kernsmith"]["seconds"]
    )
    assert "Geometric mean against onnxruntime" in capsys.readouterr().out


def test_a_wrong_answer_gets_no_time(tmp_path):
    class Mistaken(Case):
        def reference(self):
            return super().reference() * 1.001

    with contextlib.closing(Side("onnxruntime", sys.executable, tmp_path / "log")) as side:
        [result] = measure(Mistaken("", "softmax", {"rows": 3, "columns": 5}), [side], SETTINGS, 1, 0).values()
    assert result.seconds is None and "wrong answer" in result.error


def test_each_operator_means_the_same_in_onnx_and_pytorch(tmp_path):
    channels_last = {"channels": 3, "size": (5, 6), "filters": 4, "kernel": 3, "channels_last": True}
    for case in [*random_cases(0, 14), attention(9, causal=True), Case("", "conv", channels_last)]:
        expected = case.reference()
        session = onnxruntime.InferenceSession(case.write(tmp_path, expected.shape)["onnx"])
        np.testing.assert_allclose(session.run(None, case.inputs())[0], expected, atol=1e-3, err_msg=case.name)


def test_a_seed_decides_the_shapes():
    assert random_cases(1, 20) == random_cases(1, 20) != random_cases(2, 20)


def test_a_sample_is_seeded_and_shared_among_the_interfaces():
    cases = through(layer_cases(0), list(INTERFACES))
    assert sampled(cases, 10, 1) == sampled(cases, 10, 1) != sampled(cases, 10, 2)
    assert sorted(case.interface for case in sampled(cases, 10, 1)) == sorted([*INTERFACES] * 2)


def test_a_layer_is_right_through_its_exported_library(tmp_path):
    case = next(case for case in layer_cases(0) if case.name == "linear, tiny, batch 1")
    expected = case.reference()
    [call] = INTERFACES["library"](Job(**case.write(tmp_path, expected.shape), **SETTINGS)).calls
    np.testing.assert_allclose(call(), expected, atol=1e-5)


def test_an_untuned_side_has_a_ratio_of_its_own():
    times = {"tuned well": (1, 8, 2), "even": (2, 2, 2)}
    results = {
        case: {side: Result(seconds=time) for side, time in zip(("kernsmith", "untuned", "a"), row, strict=True)}
        for case, row in times.items()
    }
    assert geometric_means(results)["best peer, untuned"] == (pytest.approx(0.5), 2)
    assert table(results).index("| tuned well") < table(results).index("| even")


def test_the_summary_puts_failures_and_the_worst_ratio_first():
    results = {
        "fast": {"kernsmith": Result(seconds=1), "a": Result(seconds=8), "b": Result(seconds=9)},
        "slow": {"kernsmith": Result(seconds=2), "a": Result(seconds=4), "b": Result(seconds=1)},
        "broken": {"kernsmith": Result(error="no kernel"), "a": Result(seconds=1), "b": Result(seconds=1)},
    }
    means = geometric_means(results)
    assert means["a"] == (pytest.approx(4), 2) and means["best peer"] == (pytest.approx(2), 2)
    text = table(results)
    assert text.index("| broken") < text.index("| slow") < text.index("| fast")
    assert "kernsmith failed on broken: no kernel" in text
