"""Each built-in workload is the operator that its name stands for, as PyTorch computes it."""

import numpy as np
import pytest
import torch
from evaluating import assert_close, normal, run
from torch.nn import functional

from kernsmith.frontends.workloads import OPERATORS, workload
from kernsmith.ir.errors import Error
from kernsmith.ir.reference import sample


def channels_last(function, **options):
    return lambda x, weight: function(x.movedim(-1, 1), weight, **options).movedim(1, -1)


def cbr(x, named):
    y = functional.conv2d(x.movedim(-1, 1), named["weight"], stride=2, padding=3)
    y = functional.batch_norm(y, named["mean"], named["variance"], named["scale"], named["shift"])
    return y.relu().movedim(1, -1)


def capsules(x, weight):
    windows = functional.pad(x, (0, 0, 0, 0, 0, 0, 1, 1, 1, 1)).unfold(1, 3, 2).unfold(2, 3, 2)
    return torch.einsum("nhwikcrs,rskjco->nhwijo", windows, weight)


def block_circulant(x, weight):
    spectra = torch.einsum("pqf,nqf->npf", torch.fft.rfft(weight), torch.fft.rfft(x.reshape(64, 64, 16)))
    return torch.fft.irfft(spectra).reshape(64, 1024)


EXPECTED = {
    "c1d": channels_last(functional.conv1d, stride=2, padding=1),
    "c2d": channels_last(functional.conv2d, stride=2, padding=3),
    "c3d": channels_last(functional.conv3d, stride=2, padding=3),
    "dil": channels_last(functional.conv2d, stride=2, padding=3, dilation=2),
    "dep": channels_last(functional.conv2d, padding=1, groups=32),
    "grp": channels_last(functional.conv2d, stride=2, padding=1, groups=4),
    "t1d": channels_last(functional.conv_transpose1d, stride=2, padding=1),
    "t2d": channels_last(functional.conv_transpose2d, stride=2, padding=1),
    "t3d": channels_last(functional.conv_transpose3d, stride=2, padding=1),
    "cap": capsules,
    "gmm": torch.matmul,
    "tbg": lambda query, key: torch.einsum("bihd,bjhd->bhij", query, key),
    "nrm": lambda x: x.norm(dim=(1, 2)),
    "sfm": lambda x: x.softmax(-1),
    "gemv": lambda x, weight: weight @ x,
    "bilinear": functional.bilinear,
    "mttkrp": lambda x, b, c: x.reshape(128, -1) @ (b[:, None] * c).reshape(-1, 32),
    "block-circulant": block_circulant,
    "shift": lambda x: channels_last(functional.conv2d, padding=1, groups=144)(
        x, torch.eye(9).repeat(16, 1).reshape(144, 1, 3, 3)
    ),
}


def check(module, expected):
    inputs = [normal(*tensor.shape, seed=seed) for seed, tensor in enumerate(module.inputs)]
    named = {tensor.name: torch.from_numpy(array) for tensor, array in module.constants.items()}
    wanted = expected(*map(torch.from_numpy, inputs), named).numpy()
    taken = run(module, *inputs, evaluator=lambda *args: sample(*args, points=2000))
    assert module.outputs[0].shape == wanted.shape
    assert_close(taken.values, taken.taken(wanted), 1e-3)


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_agrees_with_pytorch(name):
    check(
        workload(f"op:{name}"), cbr if name == "cbr" else lambda *args: EXPECTED[name](*args[:-1], *args[-1].values())
    )


def test_yolo_is_channels_first_in_float32_and_channels_last_in_float16():
    check(workload("yolo:1"), lambda x, named: functional.conv2d(x, named["weight"], stride=2, padding=3))
    half = workload("yolo:7", "float16")
    assert (half.inputs[0].shape, half.outputs[0].shape) == ((1, 28, 28, 512), (1, 28, 28, 256))
    assert [array.dtype for array in half.constants.values()] == [np.float16]


def test_a_range_holds_each_layer_with_the_same_seeded_weights():
    several = workload("yolo:3-5")
    assert several.output_names == ("yolo3.y", "yolo4.y", "yolo5.y")
    assert np.array_equal([*several.constants.values()][2], *workload("yolo:5").constants.values())


@pytest.mark.parametrize("source", ["yolo:0", "yolo:16", "yolo:5-3", "yolo:", "op:nope", "op:gmm,", "gmm"])
def test_an_unknown_workload_lists_the_known(source):
    with pytest.raises(Error, match=r"yolo:1 to yolo:15.*c1d"):
        workload(source)
