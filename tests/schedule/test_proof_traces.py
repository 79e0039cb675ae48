"""Hand-written traces of the kernels that the primitives must be able to express."""

import math
import re

import numpy as np
import pytest
from random_modules import assert_matches_reference

import kernsmith as ks
from kernsmith.build import assembly

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype("float32")


def bind_tile(schedule, *loops):
    for loop in loops[:-1]:
        schedule.bind(loop, "unrolled")
    schedule.bind(loops[-1], "vector")


def prime_matmul(target, rows, vectors, lanes, m=211, k=509, n=1031):
    a, w, bias = ks.placeholder((m, k), name="A"), ks.constant(normal(k, n), name="W"), ks.constant(normal(n), name="b")
    r = ks.reduce_axis(k, name="k")
    product = ks.compute((m, n), lambda i, j: ks.sum(a[i, r] * w[r, j], axis=r), name="C")
    module = ks.function([a], [ks.compute((m, n), lambda i, j: ks.maximum(product[i, j] + bias[j], 0), name="Y")])

    schedule = ks.Schedule(module, target)
    i, j, depth = schedule.loops("C")
    row_tiles, row = schedule.split(i, rows)
    panels, vector, lane = schedule.split(j, vectors, lanes)
    schedule.reorder(panels, row_tiles, depth, row, vector, lane)
    schedule.bind(panels, "parallel")
    bind_tile(schedule, row, vector, lane)
    schedule.peel(row_tiles)
    schedule.stage_in("C", "W", None, by=[panels, depth, vector, lane])
    schedule.stage_out("C", row_tiles, "register")
    schedule.consume_at("Y", row_tiles)
    return module, schedule


def test_a_prime_sized_matmul_with_bias_and_relu():
    module, schedule = prime_matmul("cpu", 6, 2, 8)
    assert_matches_reference(ks.compile(schedule), module)


@pytest.mark.parametrize(
    ("processor", "tile", "register"), [("haswell", (6, 2, 8), "ymm"), ("skylake-avx512", (6, 4, 16), "zmm")]
)
def test_the_matmuls_inner_loop_is_products_and_loads_with_nothing_spilled(processor, tile, register):
    target = ks.Target(f"llvm -mtriple=x86_64-linux-gnu -mcpu={processor}")
    text = assembly(prime_matmul(target, *tile)[1].program, target)
    loops = [block.split("\tj")[0] for block in re.split(r"\n\.LBB\w+:", text)]
    inner = max(loops, key=lambda block: block.count("vfmadd") - block.count("\n") / 10)
    instructions = re.findall(r"^\t([a-z]\w+)\t(.*)", inner, re.MULTILINE)
    rows, vectors, _ = tile
    assert sum(name.startswith("vfmadd") and register in operands for name, operands in instructions) == rows * vectors
    assert len(instructions) <= rows * vectors + rows + vectors + 4
    assert "rsp" not in inner


def attention_stages(q, keys, values, visible):
    (heads, queries, depth), length = q.shape, keys.shape[1]
    d, j = ks.reduce_axis(depth, name="d"), ks.reduce_axis(length, name="j")
    square, rows = (heads, queries, length), (heads, queries)
    s = ks.compute(square, lambda h, i, j: ks.sum(q[h, i, d] * keys[h, j, d], axis=d), name="S")
    x = ks.compute(square, lambda h, i, j: ks.where(visible(i, j), s[h, i, j] / math.sqrt(depth), -math.inf), name="X")
    peak = ks.compute(rows, lambda h, i: ks.max(x[h, i, j], axis=j), name="M")
    e = ks.compute(square, lambda h, i, j: ks.exp(x[h, i, j] - peak[h, i]), name="E")
    total = ks.compute(rows, lambda h, i: ks.sum(e[h, i, j], axis=j), name="L")
    return ks.compute(q.shape, lambda h, i, c: ks.sum(e[h, i, j] / total[h, i] * values[h, j, c], axis=j), name="O")


def fuse_attention(schedule, queries, keys):
    head, query, *_ = schedule.loops("O")
    tiles, _ = schedule.split(query, queries)
    for loop in (head, tiles):
        schedule.bind(loop, "parallel")
    schedule.stage_out("O", tiles)
    for stage in ("L", "E", "M", "X", "S"):
        schedule.compute_at(stage, tiles)
    blocks = schedule.stream_reduction("M", keys)
    for stage in ("X", "S"):
        schedule.compute_at(stage, blocks)
    return blocks


def softmax_product(q, k, v, visible):
    scores = np.where(visible, q.astype("float64") @ k.transpose(0, 2, 1) / math.sqrt(q.shape[-1]), -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def test_causal_attention_is_one_kernel_that_never_visits_a_masked_block():
    q, k, v = (ks.placeholder((3, 67, 16), name=name) for name in "qkv")
    schedule = ks.Schedule(ks.function([q, k, v], [attention_stages(q, k, v, lambda i, j: j <= i)]))
    fuse_attention(schedule, queries=16, keys=16)
    attention = ks.compile(schedule)
    assert len(attention.plan.steps) == 1
    assert max(leaf.targets[0].size for leaf in schedule.program.leaves if leaf.name != "O_out") == 16 * 16

    arrays = [normal(3, 67, 16) for _ in range(3)]
    expected = softmax_product(*arrays, np.tri(67, dtype=bool))
    np.testing.assert_allclose(attention(*arrays), expected, atol=1e-5)
    # A visit to a later block of values would multiply this NaN by zero.
    arrays[2][:, 32:] = np.nan
    np.testing.assert_allclose(attention(*arrays)[:, :32], expected[:, :32], atol=1e-5)


def test_an_append_to_a_cache_of_run_time_length_then_attention_over_it():
    past = ks.dim("past", max=100)
    q, new_key, new_value = (ks.placeholder((2, n, 8), name=name) for name, n in (("q", 2), ("k", 1), ("v", 1)))
    old_keys, old_values = (ks.placeholder((2, past, 8), name=name) for name in ("keys", "values"))

    def appended(old, new, name):
        return ks.compute((2, past + 1, 8), lambda h, j, d: ks.where(j < past, old[h, j, d], new[h, 0, d]), name=name)

    keys, values = appended(old_keys, new_key, "K"), appended(old_values, new_value, "V")
    mixed = attention_stages(q, keys, values, lambda i, j: j <= past)
    schedule = ks.Schedule(ks.function([q, new_key, new_value, old_keys, old_values], [keys, values, mixed]))
    fuse_attention(schedule, queries=2, keys=16)
    step = ks.Executable(ks.compile(schedule).plan, guarded=True)

    caches = [np.zeros((2, 0, 8), "float32")] * 2
    for _ in range(35):
        query, *new = normal(2, 2, 8), normal(2, 1, 8), normal(2, 1, 8)
        expected = [np.concatenate(pair, 1) for pair in zip(caches, new, strict=True)]
        *caches, result = step(query, *new, *caches)
        np.testing.assert_array_equal(caches, expected)
        np.testing.assert_allclose(result, softmax_product(query, *expected, True), atol=1e-5)


@pytest.mark.parametrize("tile", [2, 4])
def test_winograd_with_its_transforms_fused_around_the_products(tile):
    x = ks.placeholder((1, 13, 11, 16), name="x")
    module = ks.function([x], [ks.ops.conv(x, ks.constant(normal(24, 16, 3, 3)), padding=1, channels_last=True)])
    schedule = ks.Schedule(module)
    (convolution,) = (stage for stage in schedule.stages if schedule.stage(stage).reducer)
    for stage in schedule.stages[: schedule.stages.index(convolution)]:
        schedule.inline(stage)

    *_, input_rows, inputs, product, output_rows, outputs = schedule.rewrite(convolution, f"winograd{tile}")
    t, p, q, k = schedule.loops(outputs)
    blocks, each = schedule.split(t, 5)
    vectors, lane = schedule.split(k, 8)
    schedule.reorder(blocks, each, vectors, p, q, lane)
    schedule.bind(blocks, "parallel")
    bind_tile(schedule, p, q, lane)
    schedule.compute_at(output_rows, vectors, "register")
    bind_tile(schedule, *schedule.loops(output_rows)[-3:])
    for stage in (product, inputs, input_rows):
        schedule.compute_at(stage, blocks)
    for stage in schedule.stages[schedule.stages.index(convolution) :]:
        schedule.consume_at(stage, vectors)

    executable = ks.compile(schedule)
    assert len(executable.plan.steps) == 1
    assert_matches_reference(executable, module)
