"""A guarded executable gives the same answers, and catches a kernel that strays."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
from handmade_plans import DEVICES, chain_answer, chain_plan, operands
from numpy.testing import assert_array_equal

from kernsmith.ir.errors import Error
from kernsmith.runtime import Executable


@pytest.mark.parametrize("device", DEVICES)
def test_a_right_kernel_passes(device):
    chain = Executable(chain_plan(device), guarded=True)
    for length in (0, 1, 131, 1024):
        x, y = operands(length)
        assert_array_equal(chain(x, y), chain_answer(x, y))


@pytest.mark.parametrize("shift", [-1, 1])
@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_stray_write_on_a_gpu_is_an_error(device, shift):
    with pytest.raises(Error, match="wrote outside 'c'"):
        Executable(chain_plan(device, shift), guarded=True)(*operands(131))


@pytest.mark.parametrize("shift", [-1, 1])
def test_a_stray_write_on_a_cpu_faults(shift):
    script = (
        "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "from handmade_plans import *; from kernsmith.runtime import Executable\n"
        f"Executable(chain_plan('cpu', {shift}), guarded=True)(*operands(131))"
    )
    finished = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], timeout=120)
    assert finished.returncode == -signal.SIGSEGV
