"""Operators agree with PyTorch: at fixed sizes, in a half type, and with one axis of run-time size."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx_models import listed, normal

import kernsmith as ks
from kernsmith import ops

N = None  # The axis whose size varies.


def channels_last(function):
    return lambda x, *rest: function(x.movedim(-1, 1), *rest).movedim(1, -1)


def lstm(x, weight, recurrence):
    layer = torch.nn.LSTM(3, 2, bias=False, dtype=x.dtype).requires_grad_(False)
    layer.weight_ih_l0.data, layer.weight_hh_l0.data = weight, recurrence
    sequence, (hidden, memory) = layer(x)
    return sequence, hidden[0], memory[0]


def gru(x, weight, recurrence):
    layer = torch.nn.GRU(3, 2, bias=False, dtype=x.dtype).requires_grad_(False)
    layer.weight_ih_l0.data, layer.weight_hh_l0.data = weight, recurrence
    return layer(x)[0]


attend = F.scaled_dot_product_attention
CASES = {
    "matmul": (ops.matmul, torch.matmul, (2, 1, N, 5), (3, 5, 4)),
    "matmul of vectors": (ops.matmul, torch.matmul, (N,), (N,)),
    "matmul transposed": (lambda a, b: ops.matmul(a, b, transpose_a=True), lambda a, b: a.T @ b, (N, 3), (N, 4)),
    "linear": (ops.linear, F.linear, (2, N, 5), (3, 5), (3,)),
    "einsum": (
        lambda *x: ops.einsum("...ij,jj->i...", *x),
        lambda *x: torch.einsum("...ij,jj->i...", *x),
        (2, N, 3),
        (3, 3),
    ),
    "conv1d": (lambda *x: ops.conv(*x, 2, 2, 2), lambda *x: F.conv1d(*x, 2, 2, 2), (2, 3, N), (4, 3, 3), (4,)),
    "conv3d": (
        lambda *x: ops.conv(*x, padding="same"),
        lambda *x: F.conv3d(*x, padding="same"),
        (1, 2, 3, N, 4),
        (3, 2, 3, 3, 1),
    ),
    "grouped conv": (
        lambda *x: ops.conv(*x, (1, 2), (1, 0), groups=2, channels_last=True),
        channels_last(lambda *x: F.conv2d(*x, (1, 2), (1, 0), groups=2)),
        (2, N, 5, 4),
        (6, 2, 3, 2),
        (6,),
    ),
    "depthwise conv": (
        lambda *x: ops.conv(*x, padding=1, groups=3),
        lambda *x: F.conv2d(*x, padding=1, groups=3),
        (N, 3, 4, 5),
        (3, 1, 3, 3),
    ),
    "conv_transpose": (
        lambda *x: ops.conv_transpose(*x, (2, 3), (1, 4), (1, 0), (1, 2), 2, channels_last=True),
        channels_last(lambda *x: F.conv_transpose2d(*x, (2, 3), (1, 4), (1, 0), 2, (1, 2))),
        (2, N, 4, 4),
        (4, 3, 3, 2),
        (6,),
    ),
    "max_pool": (
        lambda x: ops.max_pool(x, 3, 2, 1, ceil_mode=True, channels_last=True),
        channels_last(lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True)),
        (2, N, 6, 3),
    ),
    "avg_pool": (
        lambda x: ops.avg_pool(x, 3, 2, 1, ceil_mode=True),
        lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        (2, 3, N, 6),
    ),
    "adaptive pool": (
        lambda x: ops.adaptive_avg_pool(x, (3, 2)),
        lambda x: F.adaptive_avg_pool2d(x, (3, 2)),
        (2, 3, N, 5),
    ),
    "softmax": (lambda x: ops.softmax(x, 1), lambda x: x.softmax(1), (2, N, 3)),
    "layer_norm": (ops.layer_norm, lambda x, *rest: F.layer_norm(x, (5,), *rest), (N, 5), (5,), (5,)),
    "rms_norm": (ops.rms_norm, lambda x, weight: F.rms_norm(x, (5,), weight, 1e-5), (N, 5), (5,)),
    "group_norm": (
        lambda x, *rest: ops.group_norm(x, 2, *rest, axis=-1),
        channels_last(lambda x, *rest: F.group_norm(x, 2, *rest)),
        (2, N, 6),
        (6,),
        (6,),
    ),
    "causal attention": (
        lambda *x: ops.attention(*x, causal=True),
        lambda *x: attend(*x, is_causal=True, enable_gqa=True),
        (1, 4, N, 8),
        (1, 2, N, 8),
        (1, 2, N, 3),
    ),
    "masked attention": (
        lambda q, k, v, mask: ops.attention(q, k, v, ops.greater(mask, 0.5), scale=0.3),
        lambda q, k, v, mask: attend(q, k, v, mask > 0.5, scale=0.3),
        (2, 9, 4),
        (2, N, 4),
        (2, N, 3),
        (9, N),
    ),
    "moments": (lambda x: ops.cast(ops.moments(x, 0)[1], x.dtype), lambda x: x.var(0, False, keepdim=True), (N, 3)),
    "norm": (lambda x: ops.norm(x, 3, (0, 2)), lambda x: x.norm(3, (0, 2)), (N, 3, 2)),
    "logsumexp": (lambda x: ops.logsumexp(x, 0), lambda x: x.logsumexp(0), (N, 3)),
    "argmin": (ops.argmin, torch.argmin, (N, 3)),
    "top_k": (lambda x: ops.top_k(x, 3, 0, largest=False), lambda x: x.topk(3, 0, largest=False), (5, N)),
    "cumsum": (lambda x: ops.cumsum(x, 0, reverse=True), lambda x: x.flip(0).cumsum(0).flip(0), (N, 3)),
    "reshape": (lambda x: ops.reshape(x, (3, -1, 2)), lambda x: x.reshape(3, -1, 2), (2, N, 3)),
    "slice": (lambda x: ops.slice(x, 0, None, None, -2), lambda x: x.flip(0)[::2], (N, 3)),
    "stack": (lambda *x: ops.stack(x, 1), lambda *x: torch.stack(x, 1), (N, 3), (N, 3)),
    "pad": (lambda x: ops.pad(x, [(0, 0), (2, 1)], "edge"), lambda x: F.pad(x, (2, 1), "replicate"), (2, N)),
    "triu": (lambda x: ops.triu(x, 1), lambda x: x.triu(1), (N, N)),
    "pixel shuffle": (lambda x: ops.depth_to_space(x, 2), lambda x: F.pixel_shuffle(x, 2), (1, 8, N, 3)),
    "bicubic": (
        lambda x: ops.resize(x, (5, 9), mode="cubic"),
        lambda x: F.interpolate(x, (5, 9), mode="bicubic"),
        (1, 2, N, 4),
    ),
    "gelu": (lambda x: ops.gelu(x, "tanh"), lambda x: F.gelu(x, approximate="tanh"), (N,)),
    "lstm": (ops.lstm, lstm, (N, 2, 3), (8, 3), (8, 2)),
    "gru": (lambda *x: ops.gru(*x)[0], gru, (N, 2, 3), (6, 3), (6, 2)),
}


@pytest.mark.parametrize(
    ("dtype", "size", "lengths", "tolerance"),
    [("float32", 7, [7], 1e-4), ("float16", 7, [7], 1e-2), ("float32", ks.dim("n", max=12), [1, 5, 12], 1e-4)],
    ids=["fixed", "half", "run-time"],
)
@pytest.mark.parametrize("name", CASES)
def test_agrees(name, dtype, size, lengths, tolerance):
    ours, theirs, *shapes = CASES[name]
    inputs = [ks.placeholder([extent or size for extent in shape], dtype) for shape in shapes]
    executable = ks.compile(ks.function(inputs, ours(*inputs)), "cpu")
    for length in lengths:
        arrays = [normal(*[n or length for n in shape], seed=seed).astype(dtype) for seed, shape in enumerate(shapes)]
        expected = listed(theirs(*(torch.from_numpy(array).double() for array in arrays)))
        for got, wanted in zip(listed(executable(*arrays)), expected, strict=True):
            wanted = wanted.numpy().astype(dtype if wanted.is_floating_point() else np.int64)
            np.testing.assert_allclose(got, wanted, tolerance, tolerance, strict=True)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-14)])
def test_mish_keeps_its_relative_accuracy_in_both_tails(dtype, tolerance):
    array = np.concatenate([np.linspace(-80, 100, 3001), [1e-20, 1e30, np.inf, np.nan]]).astype(dtype)
    x = ks.placeholder(array.shape, dtype)
    expected = F.mish(torch.from_numpy(array).double())
    np.testing.assert_allclose(ks.compile(ks.function([x], [ops.mish(x)]))(array), expected, rtol=tolerance)
