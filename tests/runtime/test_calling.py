"""How an executable takes arguments and gives results, on every device."""

import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from handmade_plans import DEVICES, N, chain_answer, chain_plan, operands, sum_plan, vector
from numpy.testing import assert_array_equal

from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import Error
from kernsmith.ir.expr import Tensor
from kernsmith.runtime import Executable
from kernsmith.runtime.plan import Check, Temporary


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def chain(device):
    return Executable(chain_plan(device))


@pytest.fixture(scope="module")
def add(device):
    return Executable(sum_plan(device))


def misaligned(array):
    shifted = np.ndarray(array.shape, array.dtype, np.empty(array.nbytes + 1, np.uint8), 1)
    shifted[...] = array
    return shifted


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype)


def test_sizes_may_change_from_call_to_call(chain):
    for length in (131, 0, 1, 300_007, 2, 131):
        x, y = operands(length, seed=length)
        assert_array_equal(chain(x, y), chain_answer(x, y))


def test_one_output_is_bare_and_several_are_a_tuple(add, chain):
    assert isinstance(add(*operands(3)), np.ndarray)
    assert isinstance(chain(*operands(3)), tuple)


def test_arguments_go_by_position_or_name(chain):
    x, y = operands(9)
    assert_array_equal(chain(y=y, x=x), chain_answer(x, y))
    assert_array_equal(chain(x, y=y), chain_answer(x, y))


def test_inputs_may_be_named_like_the_calls_own_parameters():
    x, y = operands(9)
    add = Executable(sum_plan("cpu", inputs=(vector("self"), vector("out"))))
    assert_array_equal(add(self=x, out=y), x + y)


def test_ports_and_kernels_are_described(chain):
    assert [(port.name, port.shape, port.dtype) for port in chain.inputs] == [
        ("x", (N,), "float32"),
        ("y", (N,), "float32"),
    ]
    assert [port.name for port in chain.outputs] == ["total", "double"]
    assert [(kernel.name, kernel.origin) for kernel in chain.kernels] == [
        ("add", "default"),
        ("add_weights", "default"),
    ]


@pytest.mark.parametrize(
    "form", [lambda a: np.repeat(a, 2)[::2], lambda a: a[::-1].copy()[::-1], misaligned, read_only, np.ndarray.tolist]
)
def test_any_layout_is_read_as_its_contiguous_copy(add, form):
    x, y = operands(37)
    assert_array_equal(add(form(x), y), x + y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f, x: f(x), "'y' is missing"),
        (lambda f, x: f(x, x, x), "3 arguments"),
        (lambda f, x: f(x, x=x), "'x' was given twice"),
        (lambda f, x: f(x, x, z=x), "'z' is unknown"),
        (lambda f, x: f(x, x.astype(np.float64)), "'y' must have type float32, but has type float64"),
        (lambda f, x: f(x, torch.zeros(5, dtype=torch.int64)), "'y' must have type float32, but has type int64"),
        (lambda f, x: f(x, x[:4]), r"'y' must have shape \(n,\) with n = 5 from 'x', but has shape \(4,\)"),
        (lambda f, x: f(x[None], x), r"'x' must have shape \(n,\), but has shape \(1, 5\)"),
        (lambda f, x: f(*operands(2**20 + 1)), "n = 1048577, outside the range 0 to 1048576"),
        (lambda f, x: f(x, "text"), "'y' must be a NumPy array.*but is a str"),
        (lambda f, x: f(x, x, out=np.empty(4, np.float32)), r"out= for 'total' must have shape \(5,\)"),
        (lambda f, x: f(x, x, out=np.empty(5)), "out= for 'total' must have type float32"),
        (lambda f, x: f(x, x, out=read_only(x)), "writable"),
        (lambda f, x: f(x, x, out=(x, x)), "each of the 1 outputs"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(Error, match=message):
        call(Executable(sum_plan("cpu")), operands(5)[0])


@pytest.mark.parametrize("length", [5, 400_000])
def test_later_calls_never_change_a_result_or_a_view_of_one(add, length):
    x, y = operands(length)
    kept = [add(x, y), add(x, y)[1:], torch.from_numpy(add(x, y)), memoryview(add(x, y))]
    for _ in range(5):
        add(y, y)
    for result in kept:
        assert_array_equal(np.asarray(result)[-4:], (x + y)[-4:])


def test_a_dropped_result_lends_its_aligned_memory_to_the_next():
    add, (x, y) = Executable(sum_plan("cpu")), operands(400_000)
    result, addresses = None, set()
    for _ in range(10):
        result = add(x, y)
        addresses.add(result.ctypes.data)
    assert len(addresses) == 2
    assert all(address % 64 == 0 for address in addresses)


def test_out_receives_the_results(chain):
    x, y = operands(33)
    dense, strided = np.empty(33, np.float32), np.zeros(66, np.float32)[::2]
    total, double = chain(x, y, out=(dense, strided))
    assert total is dense and double is strided
    assert_array_equal((dense, strided), chain_answer(x, y))
    assert_array_equal(chain(x, y, out=(None, dense)), chain_answer(x, y))


def test_out_may_be_an_input_that_a_later_kernel_reads(chain):
    x, y = operands(33)
    expected = chain_answer(x, y)
    assert_array_equal(chain(x, y, out=(x, None)), expected)


def test_two_outputs_cannot_share_memory(chain):
    x, y = operands(8)
    memory = np.empty(12, np.float32)
    with pytest.raises(Error, match="overlaps"):
        chain(x, y, out=(memory[:8], memory[4:]))


@pytest.mark.parametrize("step", [1, 2])
def test_an_aliased_output_updates_its_input(device, step):
    accumulate = Executable(sum_plan(device, aliases=((0, 0),)))
    cache, ones = np.zeros(40 * step, np.float32)[::step], np.ones(40, np.float32)
    for _ in range(3):
        assert accumulate(cache, ones) is cache
    assert_array_equal(cache, np.full(40, 3))
    with pytest.raises(Error, match="'x' is written in place"):
        accumulate(read_only(cache), ones)


def test_an_input_that_overlaps_an_aliased_one_keeps_its_values(device):
    memory = np.arange(41, dtype=np.float32)
    expected = memory[1:] + memory[:-1]
    assert_array_equal(Executable(sum_plan(device, aliases=((0, 0),)))(memory[1:], memory[:-1]), expected)


def test_torch_in_gives_torch_out(add):
    x, y = map(torch.from_numpy, operands(21))
    assert torch.equal(add(x.clone().requires_grad_(), y), x + y)
    out = torch.empty(21)
    assert add(x, y, out=out) is out
    assert torch.equal(out, x + y)


def test_torch_bfloat16_keeps_its_bits():
    # Adding zero as float32 copies a pair of bfloat16 values.
    halves = [Tensor(name, (2 * N,), DType.BFLOAT16) for name in "xz"]
    same = Executable(sum_plan("cpu", inputs=(halves[0], vector("y")), outputs=(halves[1],)))
    x = torch.linspace(1, 9, 12, dtype=torch.bfloat16)
    assert torch.equal(same(x, torch.zeros(6)), x)


def test_any_dlpack_array_is_accepted(add):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    x, y = operands(6)
    assert_array_equal(add(Foreign(x), y), x + y)


def test_a_set_flag_fails_the_call(device):
    plan = chain_plan(device)
    checked = Executable(replace(plan, outputs=plan.outputs[:1], checks=(Check(plan.outputs[1], "x is not zero"),)))
    x, y = operands(10)
    with pytest.raises(Error, match="x is not zero"):
        checked(x, y)
    assert_array_equal(checked(0 * x, y), chain_answer(0 * x, y)[0])


def test_eight_threads_all_get_their_own_answers(device):
    chain = Executable(chain_plan(device))

    def work(seed):
        x, y = operands(5000 + 131 * seed, seed)
        for _ in range(30):
            assert_array_equal(chain(x, y), chain_answer(x, y))

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))


def test_a_copy_works_after_the_original_is_gone(device):
    original, (x, y) = Executable(chain_plan(device)), operands(50)
    original(x, y)
    duplicate = copy.deepcopy(original)
    del original
    assert_array_equal(duplicate(x, y), chain_answer(x, y))


def test_a_tensor_larger_than_memory_is_refused(device):
    huge = Executable(replace(chain_plan(device), temporaries=(Temporary(0, N * (1 << 50)),)))
    with pytest.raises(Error, match="larger than the device's memory limit"):
        huge(*operands(3))


@pytest.mark.parametrize("copies", [1, 3])
def test_a_timer_runs_every_kernel_on_every_copy_of_the_constants(chain, copies):
    x, y = operands(1000)
    timer = chain.timer(x, y, copies=copies)
    assert np.isnan(timer.outputs()).all()
    for number in (1, 1, 5):
        assert timer.seconds(number) > 0
        assert_array_equal(timer.outputs(), chain_answer(x, y))


def test_a_timer_leaves_the_callers_arrays_alone(device):
    cache, ones = np.zeros(40, np.float32), np.ones(40, np.float32)
    timer = Executable(sum_plan(device, aliases=((0, 0),))).timer(cache, ones)
    timer.seconds(1)
    assert_array_equal(timer.outputs(), [ones])
    assert not cache.any()


def test_a_profile_has_a_time_for_each_kernel(chain):
    profile = chain.profile(*operands(1000))
    assert [name for name, _ in profile] == ["add", "add_weights"]
    assert all(seconds > 0 for _, seconds in profile)
