"""Saving and loading executables."""

import os
import resource
import signal
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from handmade_plans import DEVICES, N, chain_answer, chain_plan, operands, vector
from numpy.testing import assert_array_equal

from kernsmith.ir.artifact import TensorMap
from kernsmith.ir.errors import Error
from kernsmith.runtime import Executable, ksx, load
from kernsmith.targets import Target


@pytest.fixture
def saved(tmp_path):
    Executable(chain_plan("cpu")).save(tmp_path / "a model.ksx")
    return tmp_path / "a model.ksx"


@pytest.mark.parametrize("device", DEVICES)
def test_a_loaded_executable_gives_the_same_answers(device, tmp_path):
    original = Executable(chain_plan(device))
    original.save(tmp_path / "model.ksx")
    loaded = load(tmp_path / "model.ksx")
    (tmp_path / "model.ksx").write_bytes(b"")
    x, y = operands(131)
    assert_array_equal(loaded(x, y), chain_answer(x, y))
    assert (loaded.inputs, loaded.outputs, loaded.kernels) == (original.inputs, original.outputs, original.kernels)


def test_every_part_of_a_plan_for_an_absent_device_survives(tmp_path):
    plan = chain_plan("nvidia/nvidia-h100")
    maps = (TensorMap(0, "float16", (64, N // 2), (128,), (64, 8), (1, 1), 128),)
    step = replace(plan.steps[0], launch=replace(plan.steps[0].launch, tensor_maps=maps, cluster=2))
    constants = (
        np.arange(6).reshape(2, 3).T,
        np.array(1.5, ml_dtypes.bfloat16),
        np.zeros((0, 3), bool),
    )
    inputs = (vector('"a" */ <script> é\n'), vector("y"))
    Executable(replace(plan, steps=(step,), constants=constants, inputs=inputs)).save(tmp_path / "model.ksx")
    loaded = load(tmp_path / "model.ksx").plan
    assert loaded.hardware == plan.hardware
    assert loaded.inputs[0].name == inputs[0].name
    assert (loaded.steps[0].launch.tensor_maps, loaded.steps[0].launch.cluster) == (maps, 2)
    for got, expected in zip(loaded.constants, constants, strict=True):
        assert_array_equal(got, expected, strict=True)


def test_a_file_cut_anywhere_is_refused_by_name(saved):
    whole = saved.read_bytes()
    for length in (0, 5, 20, 60, len(whole) // 2, len(whole) - 1):
        saved.write_bytes(whole[:length])
        with pytest.raises(Error, match=r"a model\.ksx .*truncated"):
            load(saved)


def test_a_changed_byte_of_code_is_noticed(saved):
    saved.write_bytes(saved.read_bytes().replace(b"\x7fELF", b"\x7fELG", 1))
    with pytest.raises(Error, match="checksum"):
        load(saved)


def test_foreign_and_missing_files_are_refused(tmp_path):
    safetensors.numpy.save_file({"weights": np.zeros(3)}, tmp_path / "other.ksx")
    with pytest.raises(Error, match=r"other\.ksx is not a kernsmith executable"):
        load(tmp_path / "other.ksx")
    with pytest.raises(Error, match=r"absent\.ksx: No such file"):
        load(tmp_path / "absent.ksx")


def test_another_version_is_refused(saved, monkeypatch):
    monkeypatch.setattr(ksx, "VERSION", ksx.VERSION + 1)
    with pytest.raises(Error, match="compile it again"):
        load(saved)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(saved):
    before, limits = saved.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    large = Executable(replace(chain_plan("cpu"), constants=(np.zeros(1 << 24),)))
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 26, limits[1]))
    try:
        with pytest.raises(Error, match=r"cannot write .*a model\.ksx"):
            large.save(saved)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert saved.read_bytes() == before
    assert os.listdir(saved.parent) == [saved.name]


def test_a_path_that_cannot_be_a_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, cause in [(tmp_path, "regular"), (tmp_path / "pipe", "regular"), (tmp_path / "no" / "a", "not exist")]:
        with pytest.raises(Error, match=cause):
            Executable(chain_plan("cpu")).save(path)


def test_code_for_a_feature_that_this_processor_lacks_is_refused(tmp_path):
    plan = chain_plan("cpu")
    hardware = replace(plan.hardware, features=plan.hardware.features | {"avx1024"})
    Executable(replace(plan, hardware=hardware)).save(tmp_path / "model.ksx")
    with pytest.raises(Error, match="needs avx1024"):
        load(tmp_path / "model.ksx")(*operands(3))


def test_code_for_another_architecture_is_refused():
    other = "aarch64" if os.uname().machine == "x86_64" else "x86_64"
    with pytest.raises(Error, match=f"is for {other}-linux-gnu"):
        Executable(chain_plan(f"llvm -mtriple={other}-linux-gnu"))(*operands(3))


def test_loading_respects_the_processs_affinity(tmp_path):
    Executable(chain_plan(Target("cpu", threads=64))).save(tmp_path / "model.ksx")
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert load(tmp_path / "model.ksx").threads == 1
        assert load(tmp_path / "model.ksx", threads=3).threads == 3
    finally:
        os.sched_setaffinity(0, allowed)
