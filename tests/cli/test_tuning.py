"""`tune`, and the `db` commands on what it leaves."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.special
import torch
from numpy.testing import assert_allclose

import kernsmith as ks
from kernsmith.frontends.workloads import workload

GPUS = ["opencl", pytest.param("cuda", marks=pytest.mark.gpu)]

# Every process that starts with this on its path gives NVRTC an option that it refuses.
BROKEN_NVRTC = """
from cuda.bindings import nvrtc

compile_program = nvrtc.nvrtcCompileProgram
nvrtc.nvrtcCompileProgram = lambda program, count, options: compile_program(program, 1, [b"--out-of-order"])
"""


def test_tune_shows_progress_prints_times_and_saves_a_right_model(kernsmith, model, weights):
    status, out, err = kernsmith("tune model.onnx --dim batch=5 --trials 6 --work-dir tuning -o model.ksx")
    assert status == 0, err
    assert "6 trials" in err and "\x1b" not in err
    executable = ks.load("model.ksx")
    assert "Default us" in out and "Tuned us" in out
    for kernel in executable.kernels:
        assert kernel.name in out and kernel.origin == "tuned"
    x = np.random.default_rng(1).standard_normal((5, 24), np.float32)
    assert_allclose(executable(x), scipy.special.softmax(x @ weights, axis=1), atol=1e-5)

    for options, origin in [("--work-dir tuning", "tuned"), ("", "default")]:
        kernels = kernsmith(f"compile model.onnx --dim batch=5 -o again.ksx --json {options}").json["kernels"]
        assert {kernel["origin"] for kernel in kernels} == {origin}


def test_every_option_reaches_the_tuner(kernsmith, monkeypatch):
    seen = {}

    def record(module, target, **options):
        seen.update(options, target=target)
        raise ks.Error("seen")

    monkeypatch.setattr(ks, "tune", record)
    kernsmith(
        "tune op:gmm --seconds 7 --trials 8 --strategy annealing --parallel 3 --timeout 9 --task gm --seed 4"
        " --threads 5 --precision bfloat16 --work-dir here"
    )
    assert (seen["seconds"], seen["max_trials_global"], seen["strategy"], seen["seed"]) == (7, 8, "annealing", 4)
    assert (seen["builder"].max_workers, seen["builder"].timeout_sec, seen["runner"].timeout_sec) == (3, 9, 9)
    assert (seen["op_names"], seen["precision"], seen["work_dir"]) == (["gm"], "bfloat16", Path("here"))
    assert seen["target"] == ks.Target("cpu", threads=5)


@pytest.mark.parametrize("target", GPUS)
def test_a_yolo_layer_tunes_on_a_gpu_target(kernsmith, target):
    result = kernsmith(f"tune yolo:9 --target {target} --trials 3 --json -o layer.ksx").json
    assert result["trials"] == 3 and 0 < result["best_secs"] <= result["default_secs"]
    x = np.random.default_rng(1).standard_normal((1, 512, 28, 28), np.float32)
    [weight] = workload("yolo:9").constants.values()
    expected = torch.nn.functional.conv2d(torch.from_numpy(x), torch.tensor(weight))
    assert_allclose(ks.load("layer.ksx")(x), expected, atol=1e-4)


@pytest.mark.parametrize("target", GPUS)
def test_a_broken_compiler_stops_tuning_with_its_own_message(kernsmith, target, tmp_path, monkeypatch):
    if target == "opencl":
        monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", "-include out-of-order")
    else:
        (tmp_path / "sitecustomize.py").write_text(BROKEN_NVRTC)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    status, out, err = kernsmith(f"tune yolo:9 --target {target} --seconds 300 --work-dir tuning")
    assert (status, out) == (1, "")
    assert "out-of-order" in err[err.index("error: ") :]
    assert len(ks.Database("tuning").records()) < 20


def test_a_terminal_gets_a_live_table_and_ctrl_c_keeps_the_trials(tmp_path):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "kernsmith", "tune", "op:gmm", "--seconds", "120", "--work-dir", tmp_path]
    shown = b""
    with subprocess.Popen(command, stderr=terminal, env=os.environ | {"TERM": "xterm", "COLUMNS": "100"}) as process:
        os.close(terminal)
        while b" -> " not in shown:
            shown += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(OSError):  # Reading fails once the other end is closed.
            while more := os.read(screen, 4096):
                shown += more
    os.close(screen)
    assert process.returncode == 130
    assert b"Slowest tasks" in shown and b"trial is kept" in shown and b"Traceback" not in shown
    assert ks.Database(tmp_path).get_all_tuning_records()


def test_records_can_be_listed_moved_and_pruned(kernsmith):
    assert "no records" in kernsmith("db list").err
    [task] = kernsmith("tune op:gmm --trials 4 --json").json["tasks"]
    [entry] = kernsmith("db list --json").json
    assert (entry["task"], entry["trials"]) == (task["name"], 4)
    assert task["name"] in kernsmith("db list").out
    assert len(kernsmith("db list --failures --json").json) == task["failures"]

    assert kernsmith("db export all.jsonl --json").json == {"exported": 4}
    assert kernsmith("db import all.jsonl --work-dir copy").out == "Added 4 records\n"
    assert kernsmith("db prune -o best --json").json == {"copied": 1}
    assert kernsmith("db merge copy --work-dir best --json").json == {"added": 3}
    assert kernsmith("db prune --json").json == {"removed": 3}
    assert kernsmith("db list --json").json == [entry | {"trials": 1}]
