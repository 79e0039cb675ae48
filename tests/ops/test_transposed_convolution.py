"""A transposed convolution's phases, for every way in which a stride and a dilation can meet."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import kernsmith as ks
from kernsmith.ir.reference import evaluate


def module_of(x, weight, **settings):
    data = ks.placeholder(x.shape)
    return ks.function([data], [ks.ops.conv_transpose(data, ks.constant(weight), **settings)])


@pytest.mark.parametrize("stride", [1, 2, 3, 4, 6])
@pytest.mark.parametrize("dilation", [1, 2, 3, 4, 6])
def test_it_equals_pytorchs(stride, dilation):
    draw = np.random.default_rng(0)
    for taps, padding, extra in [(1, 0, 0), (2, 1, stride - 1), (3, 2, 0), (5, 3, max(stride, dilation) - 1)]:
        x, weight = draw.standard_normal((1, 2, 7), np.float32), draw.standard_normal((2, 3, taps), np.float32)
        settings = {"stride": stride, "padding": padding, "output_padding": extra, "dilation": dilation}
        module = module_of(x, weight, **settings)
        (got,) = evaluate(module.nodes, {module.inputs[0]: x, **module.constants}, module.outputs, {})
        expected = F.conv_transpose1d(torch.from_numpy(x), torch.from_numpy(weight), **settings)
        np.testing.assert_allclose(got, expected.numpy(), atol=1e-5)


@pytest.mark.parametrize(("stride", "dilation", "taps"), [(1, 4, 3), (2, 3, 4), (4, 2, 2), (3, 1, 1)])
def test_the_zeros_between_inputs_and_between_taps_are_not_multiplied(stride, dilation, taps):
    x, weight = np.ones((1, 8, 500), np.float32), np.ones((8, 8, taps), np.float32)
    module = module_of(x, weight, stride=stride, dilation=dilation)
    needed = 2 * 500 * 8 * 8 * taps
    assert needed <= sum(task.flops for task in ks.extract_tasks(module)) < 1.3 * needed
    expected = F.conv_transpose1d(torch.from_numpy(x), torch.from_numpy(weight), stride=stride, dilation=dilation)
    np.testing.assert_allclose(ks.compile(module)(x), expected.numpy(), atol=1e-4)
