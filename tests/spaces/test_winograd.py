"""Every kind of window that Winograd's rewrite takes gives PyTorch's answer, at each tile size."""

import numpy as np
import pytest
import torch
from evaluating import normal
from random_modules import compiled_with, random_decisions

import kernsmith as ks
from kernsmith.spaces import default_space
from kernsmith.spaces.windows import wide_window

# The image's size, the taps each way, the dilation, and whether it is a transposed convolution of stride 2.
WINDOWS = {
    "5x5": ((13, 18), 5, 1, False),
    "dilated": ((19, 14), 3, 2, False),
    "1-D": ((101,), 3, 1, False),
    "1-D dilated": ((131,), 5, 4, False),
    "7 taps": ((101,), 7, 1, False),
    "3-D": ((4, 9, 14), 3, 1, False),
    "transposed": ((15, 17), 3, 1, True),
    "transposed 1-D": ((99,), 4, 1, True),
}


@pytest.mark.parametrize(("seed", "constant"), [(0, True), (1, True), (1, False)])
@pytest.mark.parametrize("window", WINDOWS)
def test_a_window_under_the_rewrite_equals_pytorch(window, seed, constant, monkeypatch):
    space, taps, dilation, transposed = WINDOWS[window]
    image, kernel = normal(2, 35, *space), normal(*((35, 50) if transposed else (50, 35)), *[taps] * len(space))
    x = ks.placeholder((ks.dim("batch", min=1, max=2) if seed else 2, *image.shape[1:]), name="x")
    kind = "conv_transpose" if transposed else "conv"
    settings = {"stride": 1 + transposed, "padding": 1, "dilation": dilation}
    w = ks.placeholder(kernel.shape, name="w")
    module = ks.function([x, w], [getattr(ks.ops, kind)(x, w, **settings)], params={w: kernel} if constant else {})
    operands = (torch.from_numpy(array).double() for array in (image, kernel))
    expected = getattr(torch.nn.functional, f"{kind}{len(space)}d")(*operands, **settings).numpy()

    # Which tiles are worth offering depends on the processor.
    def one_tile(schedule, cpu, nest):
        return [(min, max)[seed](wide_window(nest, 1).tiles)]

    monkeypatch.setattr("kernsmith.spaces.cpu.algorithms", one_tile)
    executable, traces = compiled_with(module, ks.Target("cpu", threads=2), default_space, random_decisions(seed))
    assert any("winograd" in str(step) and "rewrite" in str(step) for trace in traces for step in trace.steps)
    got = ks.Executable(executable.plan, guarded=True)(*[image, kernel][: 2 - constant])
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
