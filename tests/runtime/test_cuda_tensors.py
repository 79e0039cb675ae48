"""Calls with torch's CUDA tensors."""

import pytest
import torch
from handmade_plans import chain_answer, chain_plan, operands, sum_plan
from numpy.testing import assert_array_equal

from kernsmith.ir.errors import Error
from kernsmith.runtime import Executable

pytestmark = pytest.mark.gpu


def on_gpu(*arrays):
    return [torch.from_numpy(array).cuda() for array in arrays]


def assert_holds(results, expected):
    assert all(result.is_cuda for result in results)
    assert_array_equal([result.cpu().numpy() for result in results], expected)


def test_the_graph_follows_new_buffers_and_sizes():
    chain = Executable(chain_plan("cuda"))
    cases = [operands(length, seed) for seed, length in enumerate((131, 131, 0, 70_001, 131))]
    inputs = [on_gpu(*case) for case in cases]
    results = [chain(*tensors) for tensors in inputs]
    for got, case in zip(results, cases, strict=True):
        assert_holds(got, chain_answer(*case))


def test_strided_and_misaligned_tensors_are_read_as_their_copies():
    x, y = operands(200)
    tensors = on_gpu(x, y)
    assert_holds(Executable(chain_plan("cuda"))(tensors[0][::2], tensors[1][1:101]), chain_answer(x[::2], y[1:101]))


def test_work_is_ordered_on_the_current_stream():
    chain, (x, y) = Executable(chain_plan("cuda")), operands(1 << 20)
    with torch.cuda.stream(torch.cuda.Stream()):
        first, second = on_gpu(x, y)
        chain(first, second)
        torch.cuda._sleep(50_000_000)
        assert_holds(chain(first * 2, second), chain_answer(x * 2, y))


def test_a_call_can_be_captured_in_the_callers_graph():
    chain, (x, y) = Executable(chain_plan("cuda")), operands(500)
    first, second = on_gpu(x, y)
    chain(first, second)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = chain(first, second)
    first *= 2
    graph.replay()
    assert_holds(results, chain_answer(x * 2, y))
    assert_holds(chain(second, first), chain_answer(y, x * 2))


def test_out_and_alias_use_the_callers_tensors():
    x, y = operands(64)
    first, second = on_gpu(x, y)
    out = torch.empty_like(first)
    assert Executable(sum_plan("cuda"))(first, second, out=out) is out
    assert Executable(sum_plan("cuda", aliases=((0, 0),)))(first, second) is first
    assert_holds([out, first], [x + y, x + y])


def test_tensors_on_the_wrong_device_are_refused():
    x, y = operands(4)
    with pytest.raises(Error, match="'y' must be a tensor on cuda:0"):
        Executable(sum_plan("cuda"))(*on_gpu(x), y)
    with pytest.raises(Error, match="'x' must be a dense tensor on the CPU"):
        Executable(sum_plan("cpu"))(*on_gpu(x, y))


def test_code_for_another_generation_is_refused():
    other = "nvidia/nvidia-t4" if torch.cuda.get_device_capability()[0] > 7 else "nvidia/nvidia-h100"
    with pytest.raises(Error, match="this executable is for sm_"):
        Executable(sum_plan(other))(*operands(4))
