"""Seeded modules of every structure, on awkward shapes, and the check of a schedule against the reference."""

import numpy as np

import kernsmith as ks
from kernsmith.graph import assemble, partition
from kernsmith.ir.dtype import DType
from kernsmith.ir.reference import evaluate
from kernsmith.ir.size import dims_of, value_of

AWKWARD = [1, 2, 3, 5, 7, 8, 13, 16, 17, 31, 37]


def random_values(random, shape, dtype):
    """An int64 can index five rows. Other integers are small, or now and then from the whole range of their type."""
    if dtype.is_float:
        values = random.standard_normal(shape)
    elif dtype.is_integer and dtype is not DType.INT64:
        low, high = dtype.limits if random.random() < 0.3 else (-4 * dtype.is_signed, 9)
        values = random.integers(low, high, shape, dtype.numpy, endpoint=True)
    else:
        values = random.integers(0, 5, shape)
    return np.asarray(values).astype(dtype.numpy)


class Draw:
    """Draws sizes and tensors. With `dynamic`, sizes from `maybe_dim` are known only at call time."""

    def __init__(self, seed, dynamic=False, sizes=AWKWARD):
        self.random, self.dynamic, self.sizes, self.inputs = np.random.default_rng(seed), dynamic, sizes, []

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def size(self, empty=False):
        return 0 if empty and self.random.random() < 0.08 else self.pick(*self.sizes)

    def maybe_dim(self, name, least=0):
        return ks.dim(name, max=self.size() + 3, min=least) if self.dynamic else self.size(empty=least == 0)

    def input(self, *shape, dtype="float32"):
        self.inputs.append(ks.placeholder(shape, dtype, name=f"x{len(self.inputs)}"))
        return self.inputs[-1]

    def weight(self, *shape, dtype="float32"):
        return ks.constant(random_values(self.random, shape, DType.of(dtype)), name="w")

    def either(self, *shape, dtype="float32"):
        return self.pick(self.input, self.weight)(*shape, dtype=dtype)


def matmul(draw):
    m, k, n, dtype = draw.maybe_dim("m"), draw.size(empty=True), draw.size(), draw.pick("float32", "float32", "float16")
    a = draw.input(m, k, dtype=dtype)
    if draw.pick(False, True):
        return ks.ops.relu(ks.ops.linear(a, draw.either(n, k, dtype=dtype), draw.weight(n, dtype=dtype)))
    return ks.ops.matmul(a, draw.either(k, n, dtype=dtype))


def batched_matmul(draw):
    batch, m, k, n = draw.pick(1, 2, 3), draw.maybe_dim("m"), draw.maybe_dim("k"), draw.size()
    product = ks.ops.matmul(draw.input(batch, m, k), draw.input(batch, k, n))
    return ks.ops.transpose(product, draw.pick((0, 1, 2), (0, 2, 1), (1, 0, 2)))


def convolution(draw):
    channels, features, last = draw.pick(1, 3, 8, 17), draw.pick(1, 5, 16, 19), draw.pick(False, True)
    window, space = draw.pick(1, 3, 3, 3, 5), (draw.pick(5, 7, 12), draw.pick(5, 9, 19))
    batch = ks.dim("batch", max=3, min=1) if draw.dynamic else draw.pick(1, 1, 2)
    x = draw.input(batch, *space, channels) if last else draw.input(batch, channels, *space)
    weight, stride, padding = (
        draw.weight(features, channels, window, window),
        draw.pick(1, 1, 2),
        draw.pick(0, window // 2),
    )
    return ks.ops.relu(ks.ops.conv(x, weight, draw.weight(features), stride, padding, channels_last=last))


def grouped_convolution(draw):
    groups, each, last = draw.pick(3, 8, 17), draw.pick(1, 1, 2), draw.pick(False, True)
    space = draw.pick(4, 7), draw.pick(5, 19)
    x = draw.input(1, *space, groups * each) if last else draw.input(1, groups * each, *space)
    return ks.ops.conv(
        x, draw.weight(groups * each, each, 3, 3), None, draw.pick(1, 2), 1, 1, groups, channels_last=last
    )


def pool(draw):
    x = ks.ops.subtract(draw.input(1, draw.pick(3, 9), draw.pick(7, 17), draw.pick(5, 17)), 9.0)
    return draw.pick(ks.ops.max_pool, ks.ops.avg_pool)(x, 3, draw.pick(1, 2), 1, channels_last=draw.pick(False, True))


def reduction(draw):
    x = draw.input(draw.maybe_dim("rows", least=1), draw.size(), draw.size())
    return draw.pick(ks.ops.sum, ks.ops.max, ks.ops.min)(x, draw.pick(0, 1, 2, (0, 2), (1, 2), (0, 1, 2)))


def argmax(draw):
    return ks.ops.argmax(draw.input(draw.maybe_dim("rows", least=1), draw.size()), draw.pick(0, 1))


def softmax(draw):
    return ks.ops.softmax(draw.input(draw.size(), draw.maybe_dim("columns", least=1)), draw.pick(0, 1))


def layer_norm(draw):
    width = draw.size() + 2
    x = draw.input(draw.maybe_dim("rows"), width)
    return ks.ops.layer_norm(ks.ops.add(x, draw.weight(width)), draw.weight(width), draw.weight(width))


def attention(draw):
    heads, length, depth, causal = (
        draw.pick(1, 3),
        draw.maybe_dim("length", least=1),
        draw.pick(5, 16),
        draw.pick(False, True),
    )
    queries = length if causal else draw.size()
    q, k, v = draw.input(heads, queries, depth), draw.input(heads, length, depth), draw.input(heads, length, depth)
    return ks.ops.attention(q, k, v, causal=causal)


def rearrangement(draw):
    a, b, c = draw.maybe_dim("a"), draw.size(), draw.size()
    joined = ks.ops.concat([draw.input(a, b, c), ks.ops.tanh(draw.input(a, 2, c))], 1)
    return ks.ops.transpose(joined, draw.pick((0, 2, 1), (2, 1, 0), (0, 1, 2)))


def gather(draw):
    table, ids = draw.weight(5, draw.size()), draw.input(draw.maybe_dim("tokens"), dtype="int64")
    return ks.ops.multiply(ks.ops.take(table, ids), 2.0)


def scatter(draw):
    count, width = draw.size(), draw.size()
    base, rows, values = draw.input(5, width), draw.input(count, dtype="int64"), draw.input(count, width)
    return ks.scatter(base, (count, width), lambda i, j: ((rows[i], j), values[i, j]), draw.pick(None, "add"))


def running_sum(draw):
    x = draw.input(draw.size(), draw.maybe_dim("steps", least=1))
    if draw.pick(True, False, False):
        return ks.ops.cumsum(x, draw.pick(0, 1))
    return ks.scan(x.shape[:1], x.shape[1], lambda i: ks.const(0, "float32"), lambda total, t, i: total + x[i, t])


def recurrent_layer(draw):
    layer, gates = draw.pick((ks.ops.rnn, 1), (ks.ops.gru, 3), (ks.ops.lstm, 4))
    x, hidden = draw.input(draw.pick(1, 3), draw.maybe_dim("batch"), 3), draw.pick(1, 5, 11)
    return layer(x, draw.weight(gates * hidden, 3), draw.either(gates * hidden, hidden))[0]


def three_operands(draw):
    rows, first, second, rank = draw.size(), draw.pick(2, 5), draw.size(), draw.size()
    x, b, c = draw.input(rows, first, second), draw.either(first, rank), draw.either(second, rank)
    j, k = ks.reduce_axis(first), ks.reduce_axis(second)
    return ks.compute((rows, rank), lambda i, r: ks.sum(x[i, j, k] * b[j, r] * c[k, r], axis=[j, k]))


def gram(draw):
    x = draw.input(draw.maybe_dim("rows"), draw.size())
    return ks.ops.matmul(x, x, transpose_b=True)


def gathered_product(draw):
    rows, terms, width = draw.size(), draw.pick(2, 4), draw.size()
    x, places, weights = draw.either(5, width), draw.input(rows, terms, dtype="int64"), draw.either(rows, terms)
    k = ks.reduce_axis(terms)
    return ks.compute((rows, width), lambda i, j: ks.sum(x[places[i, k], j] * weights[i, k], axis=k))


def transposed_convolution(draw):
    channels, last = draw.pick(3, 8), draw.pick(False, True)
    x = draw.input(1, 3, 7, channels) if last else draw.input(1, channels, 3, 7)
    return ks.ops.conv_transpose(x, draw.weight(channels, draw.size(), 3, 3), None, 2, 1, channels_last=last)


def two_layers(draw):
    depth, width = draw.size(), draw.size()
    hidden = ks.ops.gelu(ks.ops.linear(draw.input(draw.maybe_dim("rows"), depth), draw.weight(width, depth)))
    return ks.ops.softmax(ks.ops.linear(hidden, draw.weight(draw.size(), width)))


def quantised_linear(draw):
    outputs, depth = draw.size(), 8 * draw.pick(1, 3, 5)
    steps = ks.ops.unpack_bits(ks.constant(draw.random.integers(0, 256, (outputs, depth // 2), "uint8")), 4)
    weight = ks.ops.dequantize(steps, draw.weight(outputs, depth // 8), 8, "float32", 1, 8)
    return ks.ops.linear(draw.input(draw.maybe_dim("rows"), depth), weight)


def distances(draw):
    rows, depth, columns = draw.maybe_dim("rows"), draw.size(), draw.size()
    a, b, k = draw.input(rows, depth), draw.either(columns, depth), ks.reduce_axis(depth)
    length = draw.pick(abs, lambda gap: gap * gap)
    return ks.compute((rows, columns), lambda i, j: ks.sum(length(a[i, k] - b[j, k]), axis=k))


KINDS = {
    kind.__name__: kind
    for kind in (
        *(matmul, batched_matmul, convolution, grouped_convolution, pool, reduction, argmax, softmax),
        *(layer_norm, attention, rearrangement, gather, scatter, running_sum, three_operands),
        *(gram, gathered_product, transposed_convolution, two_layers, quantised_linear, recurrent_layer),
        distances,
    )
}


def random_module(kind, seed, sizes=AWKWARD):
    """Every fourth seed gives sizes that are known only at call time."""
    draw = Draw(seed, dynamic=seed % 4 == 3, sizes=sizes)
    output = KINDS[kind](draw)
    return ks.function(draw.inputs, [output])


def assert_matches_reference(executable, module, seed=0):
    """Run with guards around every buffer, on seeded inputs and sizes, and compare each element."""
    random = np.random.default_rng(seed)
    dims = dims_of(*(extent for tensor in module.inputs for extent in tensor.shape))
    guarded = ks.Executable(executable.plan, guarded=True)
    for _ in range(3 if dims else 1):
        sizes = {dim: int(random.integers(dim.min, dim.max + 1)) for dim in dims}
        arrays = {x: random_values(random, [value_of(n, sizes) for n in x.shape], x.dtype) for x in module.inputs}
        expected = evaluate(module.nodes, {**arrays, **module.constants}, module.outputs, sizes)
        results = guarded(*arrays.values())
        for tensor, got, want in zip(
            module.outputs, results if len(expected) > 1 else [results], expected, strict=True
        ):
            # For a half type, a little more than one unit in the last place.
            tolerance = {"float16": 5e-3, "bfloat16": 1e-2}.get(str(tensor.dtype), 2e-5)
            scale = max(1.0, float(np.abs(want).max(initial=0)))
            np.testing.assert_allclose(got.astype("float64"), want, rtol=0, atol=tolerance * scale)


def compiled_with(module, target, space, decide=None):
    """The module with each task scheduled by `space`, and the traces."""
    target = ks.Target.of(target)
    model = partition(module, target)
    schedules = {task: ks.Schedule(task, target, decide) for task in model.tasks}
    for schedule in schedules.values():
        space(schedule)
    programs = {task: (schedule.program, "tuned") for task, schedule in schedules.items()}
    return ks.Executable(assemble(model, target, programs)), [schedule.trace for schedule in schedules.values()]


def random_decisions(seed):
    random = np.random.default_rng(seed)
    return lambda name, options: options[random.integers(len(options))]
