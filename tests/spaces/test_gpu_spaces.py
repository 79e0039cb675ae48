"""Every point of the GPU spaces is right, and within its target's limits."""

import math
import re

import numpy as np
import pytest
from gpu_modules import TILED, on_this_card, planned, tiled_module
from random_modules import KINDS, assert_matches_reference, random_decisions, random_module

import kernsmith as ks
from kernsmith.ir.index import Index
from kernsmith.lower import lower
from kernsmith.spaces import default_schedule, default_space
from kernsmith.spaces.gpu.winograd import winograd

HOPPER, AMPERE, TURING = "nvidia/nvidia-h100", "nvidia/nvidia-a100", "nvidia/geforce-rtx-2060"
SMALL = "qualcomm/adreno"


def decisions(seed):
    """Seed zero is the default point."""
    return random_decisions(seed) if seed else None


def linear(m, k, n, dtype):
    x = ks.placeholder((m, k), dtype)
    weights = np.random.default_rng(0).standard_normal((n, k)).astype(x.dtype.numpy)
    return ks.function([x], [ks.ops.linear(x, ks.constant(weights))])


def default_source(module, target):
    return "\n".join(kernel.source for kernel in planned(module, target).kernels)


@pytest.mark.parametrize("target", [HOPPER, AMPERE, TURING, SMALL])
def test_every_point_lowers_within_the_limits_of_its_target(target):
    modules = [random_module(kind, seed) for seed, kind in enumerate(KINDS)]
    modules += [tiled_module(kind, seed) for kind in TILED for seed in range(4)]
    for number, module in enumerate(modules):
        for task in ks.extract_tasks(module, target):
            schedule = ks.Schedule(task, target, decisions(number % 2 * number))
            default_space(schedule)
            gpu = schedule.target.hardware
            for kernel in lower(schedule.program, gpu).kernels:
                assert kernel.thread.extent <= gpu.max_threads
                assert kernel.shared_bytes <= gpu.max_shared_bytes
                assert kernel.cluster <= gpu.max_cluster


@pytest.mark.parametrize(
    ("target", "dtype", "instructions"),
    [
        (HOPPER, "float16", ["mma", "cp.async", "griddepcontrol"]),
        (HOPPER, "float32", ["f32.tf32.tf32"]),
        (AMPERE, "bfloat16", ["m16n8k16.row.col.f32.bf16", "ldmatrix", "cp.async.cg"]),
        (TURING, "float16", ["m16n8k8.row.col.f32.f16", "ldmatrix"]),
    ],
)
def test_a_large_product_uses_the_instructions_of_its_card_untuned(target, dtype, instructions):
    source = default_source(linear(1024, 1024, 1024, dtype), target)
    assert [name for name in instructions if name not in source] == []


@pytest.mark.parametrize("target", [HOPPER, TURING, SMALL])
def test_attention_softmax_and_norms_are_one_kernel_each(target):
    q, k, v = (ks.placeholder((4, 256, 64), "float16", name=name) for name in "qkv")
    scale = ks.constant(np.ones(64, "float16"))
    for inputs, output in (
        ([q, k, v], ks.ops.attention(q, k, v, causal=True)),
        ([q], ks.ops.softmax(q, -1)),
        ([q], ks.ops.layer_norm(q, scale, scale)),
    ):
        assert len(planned(ks.function(inputs, [output]), target).steps) == 1


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(KINDS)))
def test_a_random_point_equals_the_reference_on_a_small_device(seed, kind):
    module = random_module(kind, seed)
    target = ks.Target("opencl", max_threads=256, max_shared_bytes=16 * 1024, processors=4)
    assert_matches_reference(ks.Executable(planned(module, target, decide=decisions(seed))), module)


@pytest.mark.parametrize(("kind", "seed"), [("linear", 1), ("product", 2), ("window", 5), ("heads", 3)])
def test_tiles_equal_the_reference_on_opencl(kind, seed):
    module = tiled_module(kind, seed)
    assert_matches_reference(ks.Executable(planned(module, "opencl")), module)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", KINDS)
def test_a_random_point_equals_the_reference_on_cuda(kind, seed):
    module = random_module(kind, seed)
    assert_matches_reference(ks.Executable(planned(module, "cuda", decide=decisions(seed))), module)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("target", "seed"), [(t, s) for t, n in (("cuda", 24), (AMPERE, 8), (TURING, 6)) for s in range(n)]
)
@pytest.mark.parametrize("kind", TILED)
def test_a_random_point_with_atoms_equals_the_reference(kind, target, seed):
    module = tiled_module(kind, seed)
    if target != "cuda" and ks.Target(target).hardware.architecture > ks.Target("cuda").hardware.architecture:
        pytest.skip(f"this card is older than {target}")
    plan = planned(module, target, decide=decisions(seed % 3 * seed))
    assert_matches_reference(ks.Executable(plan) if target == "cuda" else on_this_card(plan), module, seed)


def test_a_recurrence_too_large_for_shared_memory_carries_its_state_in_global_memory():
    x = ks.placeholder((2, 3, 5000))

    def step(state, t, b):
        return ks.compute((5000,), lambda i: state[4999 - i] * 0.5 + x[b, t, i])

    module = ks.function([x], [ks.scan((2,), 3, lambda b: ks.compute((5000,), lambda i: x[b, 0, i]), step)])
    assert_matches_reference(ks.compile(module, ks.Target("opencl", max_shared_bytes=16 * 1024)), module)


@pytest.mark.parametrize("transposed", [False, True])
def test_weights_that_the_data_pick_are_not_packed_at_each_call(transposed):
    x, picks = ks.placeholder((2, 1, 256)), ks.placeholder((2,), "int64")
    weights = ks.ops.take(ks.constant(np.arange(4 << 16, dtype="float32").reshape(4, 256, 256)), picks)
    module = ks.function([x, picks], [ks.ops.matmul(x, weights, transpose_b=transposed)])
    task = max(ks.extract_tasks(module, HOPPER), key=lambda task: task.flops)
    assert len(default_schedule(task, HOPPER).program.body) == 1


def test_a_structure_that_defeats_its_recipe_still_gets_a_schedule(monkeypatch):
    def refusing(schedule, gpu, stage, epilogue):
        schedule.split(schedule.loops(stage)[0], 4)
        raise ks.ScheduleError("unforeseen")

    monkeypatch.setattr("kernsmith.spaces.gpu.contraction", refusing)
    module = linear(24, 16, 40, "float32")
    schedule = default_schedule(module, ks.Target("opencl"))
    assert schedule.trace.decisions[0].name == "fallback"
    assert_matches_reference(ks.compile(schedule), module)


def test_tf32_runs_on_tensor_cores_where_a_card_has_it():
    module = linear(512, 512, 512, "float32")
    (kernel,) = ks.compile(module, HOPPER, precision="tf32").kernels[-1:]
    assert "tf32" in kernel.source
    assert "tf32" not in ks.compile(module, TURING, precision="tf32").kernels[-1].source


@pytest.mark.gpu
def test_tf32_rounds_its_operands_to_the_nearest():
    a, b = np.random.default_rng(0).random((2, 256, 256), "float32")
    x, y = ks.placeholder(a.shape, name="x"), ks.placeholder(b.shape, name="y")
    product = ks.compile(ks.function([x, y], [ks.ops.matmul(x, y)]), "cuda", precision="tf32")(a, b)
    # Cutting the operands short would make every result smaller by 7e-4.
    np.testing.assert_allclose(product, a.astype("float64") @ b, rtol=2e-4)


@pytest.mark.gpu
def test_persistent_blocks_equal_the_reference():
    def persistent(name, options):
        wanted = {"engine": "wgmma tma", "through_shared": False, "blocks_a_processor": 1}.get(name)
        return wanted if wanted in options else options[0]

    module = linear(2100, 136, 4100, "float16")
    assert_matches_reference(ks.Executable(planned(module, "cuda", decide=persistent)), module)


@pytest.mark.gpu
def test_split_precision_keeps_the_accuracy_and_the_infinities_of_float32():
    def split(name, options):
        return next((option for option in options if "split" in str(option)), options[0])

    random = np.random.default_rng(0)
    # Positive terms show a bias that mixed signs would hide.
    a, b = random.random((256, 8192), "float32"), np.round(random.random((8192, 256), "float32") * 2**20 + 1)
    a[3, 5], a[4, 6], b[5, :128] = np.inf, np.nan, 2
    x, y = ks.placeholder(a.shape, name="x"), ks.placeholder(b.shape, name="y")
    plan = planned(ks.function([x, y], [ks.ops.matmul(x, y)]), "cuda", decide=split)
    np.testing.assert_allclose(ks.Executable(plan)(a, b), a.astype("float64") @ b, rtol=3e-6)


def deciding(**wanted):
    def decide(name, options):
        return wanted.get(name, options[0])

    return decide


def convolution(channels, size, features, dtype, channels_last):
    x = ks.placeholder((2, size, size, channels) if channels_last else (2, channels, size, size), dtype)
    filters = np.random.default_rng(0).standard_normal((features, channels, 3, 3)) / 16
    y = ks.ops.conv(x, ks.constant(filters.astype(dtype)), None, 1, 1, channels_last=channels_last)
    return ks.function([x], [ks.ops.relu(y)])


MULTICASTS = [
    (linear(4090, 136, 4096, "float16"), sharing, resident)
    for sharing in ((1, 2), (2, 1), (1, 4), (4, 1))
    for resident in (0, 1)
]


@pytest.mark.parametrize(("module", "sharing", "resident"), MULTICASTS[1::2])
def test_blocks_of_a_cluster_each_fetch_a_part_of_what_they_share(module, sharing, resident):
    plan = planned(module, HOPPER, decide=deciding(multicast=sharing, blocks_a_processor=resident))
    (step,), whole = plan.steps, planned(module, HOPPER, decide=deciding(multicast=(1, 1))).steps[0]
    assert step.launch.cluster == max(sharing)
    assert plan.kernels[0].source.count(".multicast::cluster") == 1
    boxes = [[each.box[1] for each in launch.tensor_maps] for launch in (step.launch, whole.launch)]
    assert [rows * blocks for rows, blocks in zip(boxes[0], sharing, strict=True)] == boxes[1]


@pytest.mark.gpu
@pytest.mark.parametrize(("module", "sharing", "resident"), MULTICASTS)
def test_multicast_equals_the_reference(module, sharing, resident):
    if ks.Target("cuda").hardware.architecture != 90:
        pytest.skip("wgmma is Hopper's alone")
    decide = deciding(multicast=sharing, blocks_a_processor=resident)
    assert_matches_reference(ks.Executable(planned(module, "cuda", decide=decide)), module)


def test_every_multicast_on_offer_suits_a_run_time_size():
    (task,) = ks.extract_tasks(linear(ks.dim("rows", min=1, max=4096, typical=[4096]), 256, 1024, "float16"), HOPPER)
    default = default_schedule(task, ks.Target(HOPPER))
    (offered,) = (decision.options for decision in default.trace.decisions if decision.name == "multicast")
    assert len(offered) > 1
    for sharing in offered:
        schedule = ks.Schedule(task, HOPPER, deciding(multicast=sharing))
        default_space(schedule)
        assert lower(schedule.program, schedule.target.hardware).kernels[0].cluster == math.prod(sharing)


@pytest.mark.parametrize(("size", "features", "groups"), [(14, 512, 1), (56, 64, 2)])
def test_a_float32_convolution_with_channels_first_lowers_untuned(size, features, groups):
    x, filters = ks.placeholder((2, 64, size, size)), np.ones((features, 64 // groups, 3, 3), np.float32)
    y = ks.ops.relu(ks.ops.conv(x, ks.constant(filters), None, 1, 1, groups=groups))
    (task,) = ks.extract_tasks(ks.function([x], [y]), HOPPER)
    schedule = default_schedule(task, ks.Target(HOPPER))
    assert "split_precision" in str(schedule.trace)
    assert lower(schedule.program, schedule.target.hardware).kernels


@pytest.mark.parametrize("target", [HOPPER, AMPERE])
def test_interleaved_weights_let_half_results_leave_in_the_widest_vectors(target):
    source = default_source(linear(2048, 256, 2048, "float16"), target)
    assert re.search(r"\*\(uint4\*\)&g\d+\[.*\] = ", source)
    assert not re.search(r"\*\(uint2?\*\)&g\d+\[.*\] = ", source)


@pytest.mark.parametrize("target", ["opencl", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("tile", "channels_last"), [(2, True), (4, False)])
def test_winograd_equals_the_reference(target, tile, channels_last):
    module = convolution(20, 13, 24, "float32", channels_last)
    plan = planned(
        module,
        target,
        lambda schedule: winograd(schedule, schedule.target.hardware, schedule.stages[0], tile, schedule.stages[1:]),
    )
    assert_matches_reference(ks.Executable(plan), module)


def test_the_longest_rows_of_causal_attention_start_first():
    q = ks.placeholder((4, 1024, 64), "float16")
    (task,) = ks.extract_tasks(ks.function([q], [ks.ops.attention(q, q, q, causal=True)]), HOPPER)
    schedule = default_schedule(task, ks.Target(HOPPER))
    last = schedule.stages[-1]
    first = {schedule.counter(loop): Index.of(0) for loop in schedule.loops(last)}
    assert schedule.stage(last).indices[1].substituted(first).constant >= 1024 - 256


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_causal_mask_that_is_added_skips_blocks_too(dtype):
    q = ks.placeholder((2, 200, 32), dtype)
    products = ks.ops.matmul(q, q, transpose_b=True)

    def masked(head, i, j):
        return products[head, i, j] * 0.125 + ks.where(j > i, -np.inf, 0.0).astype(dtype)

    module = ks.function([q], [ks.ops.matmul(ks.ops.softmax(ks.compute(products.shape, masked), -1), q)])
    (task,) = ks.extract_tasks(module, HOPPER)
    assert "reverse" in str(default_schedule(task, ks.Target(HOPPER)).trace)
    assert_matches_reference(ks.compile(module), module)


def test_what_other_blocks_of_a_cluster_read_is_not_fetched_ahead():
    def space(stages):
        def schedule_it(schedule):
            (stage,) = schedule.stages
            rows, terms = schedule.loops(stage)
            schedule.factor_reduction(stage, [terms], rows, "shared")
            schedule.bind(terms, "cluster")
            schedule.pipeline(rows, stages)

        return schedule_it

    x = ks.placeholder((9, 4))
    module = ks.function([x], [ks.ops.sum(x, 1)])
    plain, pipelined = (planned(module, HOPPER, space(stages)).kernels[0].source for stages in (1, 3))
    assert "in_block" in plain
    assert pipelined == plain
