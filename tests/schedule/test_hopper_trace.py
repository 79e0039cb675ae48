"""A Hopper convolution from primitives alone: TMA, a producer warp, wgmma, and a reduction split over a cluster."""

from dataclasses import replace

import numpy as np
import pytest
from gpu_modules import planned
from random_modules import assert_matches_reference

import kernsmith as ks
from kernsmith.build.nvrtc import compile_cuda
from kernsmith.graph import assemble, partition
from kernsmith.ir.errors import ScheduleError
from kernsmith.ir.program import Binding, Leaf

HOPPER = "nvidia/nvidia-h100"


def convolution():
    """Its 13 x 13 outputs leave tails in tiles of 7 x 9, and its 40 filters in tiles of 32."""
    x = ks.placeholder((1, 26, 26, 128), "float16", name="x")
    filters = (np.random.default_rng(0).standard_normal((40, 128, 3, 3)) / 32).astype("float16")
    return ks.function([x], [ks.ops.relu(ks.ops.conv(x, ks.constant(filters), None, 2, 1, channels_last=True))])


def hopper(schedule, blocks=3, specialised=True):
    conv, relu = schedule.stages
    y, x, feature, r, s, channel = schedule.loops(conv)
    schedule.stage_in(conv, 1, None, by=[feature, r, s, channel])

    (down, y), (across, x), (features, feature) = map(schedule.split, (y, x, feature), (7, 9, 32))
    channels, channel = schedule.split(channel, 64)
    schedule.reorder(down, across, features, r, s, channels, y, x, feature, channel)
    pixel = schedule.fuse(y, x)
    rank, step = schedule.split(schedule.fuse(r, s, channels), 18 // blocks)
    for loop in (down, across, features):
        schedule.bind(loop, "block")
    total = schedule.factor_reduction(conv, [rank] * (blocks > 1), features, "shared")
    schedule.bind(rank, "cluster")

    # The zeros that TMA fills in are the padding and the tails.
    for position, own in enumerate((pixel, feature)):
        copy = schedule.stage_factor(conv, position, step, [own, channel])
        schedule.set_layout(copy, [0, 1], swizzle=128)
        if own == pixel:
            schedule.split(schedule.loops(copy)[-2], 9)
        schedule.use_atom(copy, "tma")
    schedule.pipeline(step, 4)
    if specialised:
        schedule.specialise_warps(step)

    (group, pixel), (quarter, channel) = schedule.split(pixel, 64), schedule.split(channel, 16)
    schedule.reorder(group, quarter, pixel, feature, channel)
    schedule.bind(group, "thread")
    schedule.bind(quarter, "unrolled")
    schedule.use_atom(conv, "wgmma.n32.float16")
    schedule.stage_out(conv, rank, "register")

    # Each block of the cluster sums a part of the tile.
    *_, partial, pixel, feature = schedule.loops(total)
    schedule.reorder(pixel, feature, partial)
    turn, part, thread, lane = schedule.split(schedule.fuse(pixel, feature), blocks, 128, 4)
    schedule.reorder(part, turn, thread, partial, lane)
    for loop, kind in ((part, "cluster"), (thread, "thread"), (partial, "unrolled"), (lane, "vector")):
        schedule.bind(loop, kind)
    schedule.stage_out(total, thread, "register")
    schedule.consume_at(relu, thread)


def test_it_compiles_to_one_kernel_of_hoppers_instructions():
    plan = planned(convolution(), HOPPER, hopper)
    (launch,) = (step.launch for step in plan.steps)
    assert (launch.grid, launch.threads, launch.cluster) == (2 * 2 * 2 * 3, 128 + 32, 3)
    image, filters = launch.tensor_maps
    assert (image.shape, image.box, image.steps, image.swizzle) == ((128, 26, 26), (64, 18, 14), (1, 2, 2), 128)
    assert (filters.shape, filters.strides, filters.box) == ((128, 40, 3, 3), (2304, 256, 768), (64, 32, 1, 1))
    text = compile_cuda(plan.kernels[0].source, plan.hardware, assembly=True).decode()
    for instruction in (
        "wgmma.mma_async.sync.aligned.m64n32k16",
        "cp.async.bulk.tensor.3d",
        "mapa",
        "wait_group.sync.aligned 1",
    ):
        assert instruction in text


def test_its_atoms_expand_to_plain_loops_on_opencl():
    module = convolution()
    plan = planned(module, "opencl", lambda schedule: hopper(schedule, blocks=1))
    assert_matches_reference(ks.Executable(plan), module)


def test_its_loops_run_one_after_another_give_the_convolution():
    def serial(tree):
        if isinstance(tree, Leaf):
            return tree
        return replace(tree, binding=Binding.SERIAL, body=tuple(map(serial, tree.body)))

    module, cpu = convolution(), ks.Target("cpu")
    model = partition(module, cpu)
    hopper(schedule := ks.Schedule(model.tasks[0], HOPPER))
    program = replace(schedule.program, body=tuple(map(serial, schedule.program.body)))
    assert_matches_reference(ks.Executable(assemble(model, cpu, {schedule.task: (program, "tuned")})), module)


def test_it_is_refused_without_a_producer_or_on_an_older_card():
    with pytest.raises(ScheduleError, match="needs specialise_warps"):
        planned(convolution(), HOPPER, lambda schedule: hopper(schedule, specialised=False))
    with pytest.raises(ScheduleError, match="tma, which NVIDIA A100"):
        planned(convolution(), "nvidia/nvidia-a100", lambda schedule: hopper(schedule, blocks=1))


@pytest.mark.gpu
@pytest.mark.parametrize("blocks", [1, 3, 6])
def test_it_equals_the_reference_on_hopper(blocks):
    if ks.Target("cuda").hardware.architecture != 90:
        pytest.skip("wgmma is Hopper's alone")
    module = convolution()
    plan = planned(module, "cuda", lambda schedule: hopper(schedule, blocks))
    assert_matches_reference(ks.Executable(plan), module)
