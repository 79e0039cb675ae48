"""Small modules that between them meet every graph pass, random ones, and a way to run a partition with no back end."""

import math
import random

import numpy as np

import kernsmith as ks
from kernsmith import ops
from kernsmith.ir.reference import evaluate
from kernsmith.ir.size import dims_of, value_of

BATCH, LENGTH = ks.dim("batch", min=1, max=4), ks.dim("length", min=1, max=40)
SIZES = dict(zip(dims_of(BATCH, LENGTH), (3, 7), strict=True))
MODELS = {}


def model(build):
    MODELS[build.__name__] = build
    return build


def weight(*shape, dtype="float32", seed=0):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape) / math.sqrt(math.prod(shape[1:]))
    return ks.constant(values.astype(dtype), "weight")


def conv_norm(x, features, size, stride=1, groups=1, seed=0):
    y = ops.conv(x, weight(features, x.shape[1] // groups, size, size, seed=seed), None, stride, size // 2, 1, groups)
    mean, variance, gain, bias = (weight(features, seed=seed + n) for n in range(4))
    return ops.batch_norm(y, mean, ops.add(ops.abs(variance), 0.5), gain, bias)


def dense(x, features, seed=0):
    return ops.linear(x, weight(features, x.shape[-1], dtype=x.dtype.numpy, seed=seed), bias(features, x, seed))


def bias(features, like, seed=0):
    return weight(features, dtype=like.dtype.numpy, seed=seed + 100)


def norm(x, seed=0):
    return ops.layer_norm(x, bias(x.shape[-1], x, seed), bias(x.shape[-1], x, seed + 1))


def encoder_layer(x, mask, seed=0, heads=2):
    batch, length, width = x.shape
    q, k, v = (
        ops.transpose(ops.reshape(dense(x, width, seed + n), (batch, length, heads, width // heads)), (0, 2, 1, 3))
        for n in range(3)
    )
    mixed = ops.reshape(ops.transpose(ops.attention(q, k, v, mask), (0, 2, 1, 3)), x.shape)
    x = norm(ops.add(x, dense(mixed, width, seed + 3)), seed)
    return norm(ops.add(x, dense(ops.gelu(dense(x, 2 * width, seed + 4)), width, seed + 5)), seed + 2)


def encoder(batch, length, dtype="float32"):
    ids, seen = (ks.placeholder((batch, length), "int64", name) for name in ("ids", "seen"))
    positions = ops.slice(weight(40, 16, dtype=dtype), 0, 0, length)
    x = norm(ops.add(ops.take(weight(11, 16, dtype=dtype), ids), positions))
    spread = ops.broadcast_to(ops.reshape(seen, (batch, 1, 1, length)), (batch, 1, length, length))
    mask = ops.multiply(ops.subtract(1.0, ops.cast(ops.greater(spread, 2), dtype)), -100.0)
    for layer in range(2):
        x = encoder_layer(x, mask, 10 * layer)
    return ks.function([ids, seen], [x])


@model
def residual_network(batch=1):
    image = ks.placeholder((batch, 3, 18, 18), name="image")
    x = ops.max_pool(ops.relu(conv_norm(image, 8, 3, 2)), 3, 2, 1)
    for seed in (10, 20):
        inner = ops.relu(conv_norm(ops.relu(conv_norm(x, 4, 1, seed=seed)), 4, 3, seed=seed))
        x = ops.relu(ops.add(x, conv_norm(inner, 8, 1, seed=seed)))
    return ks.function([image], [dense(ops.mean(x, (2, 3)), 5)])


@model
def residual_network_of_any_batch():
    return residual_network(BATCH)


@model
def text_encoder():
    return encoder(2, 5)


@model
def text_encoder_of_any_size():
    return encoder(BATCH, LENGTH)


@model
def half_text_encoder():
    return encoder(1, 6, "float16")


@model
def patch_encoder():
    image = ks.placeholder((1, 3, 12, 12), name="image")
    patches = ops.transpose(ops.reshape(ops.conv(image, weight(8, 3, 4, 4), weight(8), 4), (1, 8, 9)), (0, 2, 1))
    x = ops.add(ops.concat([weight(1, 1, 8), patches], 1), weight(1, 10, 8))
    return ks.function([image], [ops.take(ops.add(x, dense(norm(x), 8)), 0, 1)])


@model
def mobile_block():
    x = ks.placeholder((2, 4, 7, 7), name="x")
    y = ops.silu(conv_norm(ops.hard_swish(conv_norm(x, 12, 1)), 12, 3, groups=12))
    gate = ops.sigmoid(ops.conv(ops.mean(y, (2, 3), True), weight(12, 12, 1, 1)))
    grouped = ops.relu(conv_norm(ops.multiply(y, gate), 6, 3, groups=3))
    return ks.function([x], [dense(ops.flatten(ops.avg_pool(grouped, 3, 2, 1), 1), 4)])


@model
def decoder_of_images():
    x = ks.placeholder((1, 4, 5, 5), name="x")
    low = ops.silu(ops.group_norm(ops.conv(x, weight(8, 4, 3, 3), padding=1), 2, weight(8), weight(8, seed=1)))
    high = ops.conv_transpose(low, weight(8, 4, 4, 4), weight(4), 2, 1)
    joined = ops.concat([ops.relu(high), ops.resize(x, (10, 10)), ops.depth_to_space(ops.relu(low), 2)], 1)
    return ks.function([x], [ops.tanh(ops.conv(joined, weight(3, 10, 3, 3), padding=1)), low])


@model
def parallel_branches():
    x = ks.placeholder((1, 4, 5, 5), name="x")
    narrow = [ops.relu(conv_norm(x, features, 1, seed=features)) for features in (2, 3, 5)]
    others = [ops.tanh(conv_norm(x, 4, 1)), ops.relu(conv_norm(x, 4, 3))]
    return ks.function([x], [ops.concat([conv_norm(y, 3, 3) for y in narrow + others], 1)])


@model
def gated_block():
    x = ks.placeholder((LENGTH, 8), name="x")
    y = ops.add(x, dense(x, 8))
    normed = ops.rms_norm(y, weight(8))
    return ks.function([x], [ops.add(y, dense(ops.multiply(ops.silu(dense(normed, 12)), dense(normed, 12, 1)), 8))])


@model
def exported_attention():
    q, k, v = (ks.placeholder((1, 2, 5, 4), name=name) for name in "qkv")
    mask = ks.placeholder((5, 5), name="mask")
    scores = ops.matmul(ops.multiply(q, 0.7), ops.multiply(ops.transpose(k, (0, 1, 3, 2)), 0.7))
    shares = ops.softmax(ops.add(scores, ops.where(ops.less(mask, 0.9), -math.inf, mask)))
    return ks.function([q, k, v, mask], [ops.matmul(ops.where(ops.isnan(shares), 0.0, shares), v)])


@model
def causal_attention():
    q, k, v = (ks.placeholder((heads, LENGTH, 4), name=name) for name, heads in zip("qkv", (4, 2, 2), strict=True))
    return ks.function([q, k, v], [ops.attention(q, k, v, causal=True)])


@model
def quantised_weights():
    x = ks.placeholder((3, 16), name="x")
    packed = ks.constant(np.random.default_rng(0).integers(-100, 100, (16, 6), np.int8), "packed")
    return ks.function([x], [ops.matmul(x, ops.dequantize(packed, weight(6)))])


@model
def scatters_and_scans():
    x, rows = ks.placeholder((6, 4), name="x"), ks.placeholder((3,), "int64", "rows")
    base, updates = ops.transpose(ops.exp(x)), ops.relu(dense(x, 6))
    placed = ks.scatter(base, (3, 6), lambda n, j: ((rows[n] % 4, j), updates[n, j]), combine="add")
    marked = ks.scatter(weight(11), (3,), lambda n: ((rows[n],), x[n, 0]))
    return ks.function([x, rows], [ops.cumsum(ops.tanh(placed), 1), ops.argmax(placed, 0), marked])


@model
def awkward_outputs():
    x, unused = ks.placeholder((2, 3), name="x"), ks.placeholder((4,), name="unused")
    y, twin = ops.exp(x), ops.exp(x)
    views = [ops.reshape(y, (6,)), ops.transpose(y), ops.reshape(ops.sin(x), (3, 2)), ops.slice(y, 1, 2, 2)]
    return ks.function([x, unused], [y, y, twin, x, weight(2, 2), ops.exp(weight(3)), ops.full((2,), 7.0), *views])


def random_module(seed):
    """A few random operators on small tensors, some of a run-time length."""
    draw = random.Random(seed)
    shape = [draw.choice([1, 2, 3, 4, 6]) for _ in range(draw.randint(2, 4))]
    if seed % 3 == 0:
        shape[0] = LENGTH
    inputs = [ks.placeholder(tuple(shape), name=name) for name in "xy"]
    tensors = list(inputs)
    for step in range(draw.randint(3, 10)):
        x = draw.choice(tensors[-3:])
        tensors.append(_random_step(draw, x, draw.choice([t for t in tensors if t.shape == x.shape]), step))
    return ks.function(inputs, [tensors[-1], *draw.sample(tensors, draw.randint(0, 2))])


def _random_step(draw, x, other, seed):
    axis = draw.randrange(x.ndim)
    steps = [
        lambda: draw.choice([ops.relu, ops.tanh, ops.gelu, ops.negative])(x),
        lambda: draw.choice([ops.add, ops.multiply, ops.maximum])(x, draw.choice([other, 0.0, 1.0, 3.0])),
        lambda: ops.transpose(x, draw.sample(range(x.ndim), x.ndim)),
        lambda: ops.subtract(x, draw.choice([ops.max, ops.mean])(other, axis, True)),
        lambda: ops.sum(x, axis, x.ndim < 3),
        lambda: ops.softmax(x, axis),
        lambda: ops.concat([x, other], axis),
        lambda: ops.flip(x, axis),
        lambda: ops.pad(x, [(draw.randint(0, 1), draw.randint(0, 1)) for _ in x.shape], value=draw.choice([0, 2])),
        lambda: ops.flatten(x, min(axis, x.ndim - 2), min(axis + 1, x.ndim - 1)) if x.ndim > 2 else ops.unsqueeze(x, 0),
        lambda: ops.broadcast_to(x, [2 if extent == 1 else extent for extent in x.shape]),
        lambda: ops.matmul(x, other, transpose_b=True),
    ]
    if isinstance(last := x.shape[-1], int):
        steps += [
            lambda: ops.multiply(dense(x, draw.choice([1, 4, 6]), seed), 0.3),
            lambda: ops.divide(x, ops.add(ops.abs(weight(last, seed=seed)), 1.0)),
            lambda: ops.slice(x, -1, last // 3, last, draw.choice([1, 2])),
            lambda: ops.reshape(x, (*x.shape[:-2], last, x.shape[-2])),
        ]
    if x.ndim > 2 and all(isinstance(extent, int) for extent in x.shape[1:]):
        window = [draw.choice([1, 3])] * (x.ndim - 2)
        steps += [
            lambda: ops.conv(
                x, weight(4, x.shape[1], *window, seed=seed), weight(4), draw.randint(1, 2), window[0] // 2
            ),
            lambda: ops.max_pool(x, 3, 2, 1),
        ] * 2
    return draw.choice(steps)()


def shape_at(tensor, sizes=SIZES):
    return tuple(value_of(extent, sizes) for extent in tensor.shape)


def arguments_for(module, sizes=SIZES):
    draw = np.random.default_rng(1)
    return [
        (draw.standard_normal(shape) if tensor.dtype.is_float else draw.integers(0, 11, shape)).astype(
            tensor.dtype.numpy
        )
        for tensor in module.inputs
        for shape in [shape_at(tensor, sizes)]
    ]


def expected(graph, arguments, sizes=SIZES):
    arrays = {**graph.constants, **dict(zip(graph.inputs, arguments, strict=True))}
    return evaluate(graph.nodes, arrays, graph.outputs, sizes)


def interpreted(partition, arguments, sizes=SIZES):
    """A partition's outputs, with each call run by the reference evaluator on its buffers' bare memory."""
    memory = {**partition.constants, **dict(zip(partition.inputs, arguments, strict=True))}
    for call in partition.calls:
        pairs = zip(call.task.inputs, call.arguments, strict=True)
        arrays = {inner: memory[outer].reshape(shape_at(inner, sizes)) for inner, outer in pairs}
        memory.update(zip(call.results, evaluate(call.task.nodes, arrays, call.task.outputs, sizes), strict=True))
    return [memory.get(tensor, np.empty(0)).reshape(shape_at(tensor, sizes)) for tensor in partition.outputs]


def assert_close(results, wanted, tolerance=1e-5):
    results = results if isinstance(results, list | tuple) else [results]
    for result, want in zip(results, wanted, strict=True):
        assert result.shape == want.shape
        scale = float(np.abs(want).max(initial=1))
        np.testing.assert_allclose(result.astype(float), want.astype(float), rtol=0, atol=tolerance * scale)


def tolerance_of(module):
    return 2e-2 if any(tensor.dtype.is_half for tensor in module.outputs) else 2e-5
