"""Seeded modules large enough for tiles and tensor cores, and a way to run another card's kernels on this one."""

from dataclasses import replace

import numpy as np
from random_modules import Draw, compiled_with

import kernsmith as ks
from kernsmith.build.nvrtc import compile_cuda
from kernsmith.spaces import default_space

SIZES = [9, 24, 40, 64, 72, 100, 128, 131, 200, 264]
FLOATS = ["float16", "float16", "bfloat16", "float32"]


def weight(draw, *shape, dtype):
    values = draw.random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
    return ks.constant(values.astype(ks.placeholder((), dtype).dtype.numpy), name="w")


def linear(draw):
    dtype, depth, outputs = draw.pick(*FLOATS), draw.pick(*SIZES, 1024), draw.size()
    x = draw.input(draw.maybe_dim("rows", least=1), depth, dtype=dtype)
    return ks.ops.relu(ks.ops.linear(x, weight(draw, outputs, depth, dtype=dtype), weight(draw, outputs, dtype=dtype)))


def product(draw):
    """Either operand may lie either way."""
    dtype, batch, turned = draw.pick(*FLOATS), draw.pick((), (), (3,)), [draw.pick(False, True) for _ in range(2)]
    m, k, n = draw.size(), draw.maybe_dim("k", least=1), draw.size()
    a = draw.input(*batch, *((k, m) if turned[0] else (m, k)), dtype=dtype)
    b = draw.input(*batch, *((n, k) if turned[1] else (k, n)), dtype=dtype)
    return ks.ops.matmul(a, b, transpose_a=turned[0], transpose_b=turned[1])


def integer_product(draw):
    m, depth, n = draw.size(), draw.pick(64, 100, 288), draw.size()
    a, k = draw.input(m, depth, dtype="int8"), ks.reduce_axis(depth)
    b = ks.constant(draw.random.integers(-128, 128, (n, depth), "int8"))
    return ks.compute((m, n), lambda i, j: ks.sum(a[i, k].astype("int32") * b[j, k].astype("int32"), axis=k))


def window(draw):
    dtype, channels, features = draw.pick(*FLOATS), draw.pick(3, 20, 32, 64, 72), draw.pick(24, 64, 100)
    rank, last, taps = draw.pick(1, 2, 2, 2, 3), draw.pick(False, True, True), draw.pick(1, 3, 3)
    space = [draw.pick(*{1: (50, 300), 2: (7, 14, 23), 3: (4, 7)}[rank]) for _ in range(rank)]
    batch = ks.dim("batch", max=3, min=1) if draw.dynamic else draw.pick(1, 1, 2)
    x = draw.input(batch, *space, channels, dtype=dtype) if last else draw.input(batch, channels, *space, dtype=dtype)
    filters, bias = weight(draw, features, channels, *[taps] * rank, dtype=dtype), weight(draw, features, dtype=dtype)
    return ks.ops.relu(ks.ops.conv(x, filters, bias, draw.pick(1, 1, 2), taps // 2, channels_last=last))


def heads(draw):
    dtype, causal, depth = draw.pick(*FLOATS), draw.pick(False, True), draw.pick(32, 64, 64, 80, 128)
    length, groups = draw.maybe_dim("length", least=1), draw.pick(1, 2)
    q = draw.input(1, 2, length if causal else draw.size(), depth, dtype=dtype)
    k, v = (draw.input(1, groups, length, depth, dtype=dtype) for _ in range(2))
    return ks.ops.attention(q, k, v, causal=causal)


def packed_linear(draw):
    outputs, depth = draw.size(), draw.pick(128, 1024)
    steps = ks.ops.unpack_bits(ks.constant(draw.random.integers(0, 256, (outputs, depth // 2), "uint8")), 4)
    weights = ks.ops.dequantize(steps, weight(draw, outputs, depth // 32, dtype="float16"), 8, "float16", 1, 32)
    return ks.ops.linear(draw.input(draw.pick(1, 3, 40), depth, dtype="float16"), weights)


TILED = {kind.__name__: kind for kind in (linear, product, integer_product, window, heads, packed_linear)}


def tiled_module(kind, seed):
    draw = Draw(seed, dynamic=seed % 4 == 3, sizes=SIZES)
    output = TILED[kind](draw)
    return ks.function(draw.inputs, [output])


def planned(module, target, space=default_space, decide=None):
    """The module's plan with each task scheduled by `space`. No device is needed."""
    return compiled_with(module, target, space, decide)[0].plan


def on_this_card(plan):
    """An executable of a plan for an older card, whose PTX the driver compiles for the one that is here."""
    kernels = [
        replace(kernel, code=compile_cuda(kernel.source, plan.hardware, assembly=True)) for kernel in plan.kernels
    ]
    return ks.Executable(replace(plan, kernels=tuple(kernels)))
