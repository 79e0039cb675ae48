"""The space of a convolution after Winograd's rewrite: a kernel for each transform, and a batch of products between."""

from __future__ import annotations

from collections.abc import Sequence

from kernsmith.ir.expr import reads
from kernsmith.schedule import Schedule
from kernsmith.spaces.gpu.contraction import contraction, ranked_engines
from kernsmith.spaces.gpu.engines import SECOND_KERNEL
from kernsmith.spaces.gpu.maps import map_stage
from kernsmith.spaces.gpu.tiles import bind_all
from kernsmith.spaces.groups import take_epilogue
from kernsmith.spaces.nest import Nest, size, stride
from kernsmith.spaces.windows import keeps_transformed, rewritten_window, transform_loops, wide_window
from kernsmith.targets.hardware import Gpu

FEWEST_CHANNELS = 16
MEMORY_BYTES_A_CYCLE = 12  # For each processor.


def algorithms(schedule: Schedule, gpu: Gpu, nest: Nest) -> list[int]:
    """0 for no rewrite, and then the tile sizes of Winograd's that are worth trying."""
    window = wide_window(nest, FEWEST_CHANNELS)
    if window is None or any(access.dtype.bytes < 4 for access in nest.leaf.reads):
        return [0]
    if not (found := ranked_engines(schedule, gpu, nest)):
        return [0]
    direct = min(ranked[0][0] for ranked in found.values())
    channels, features = size(window.channels), size(window.features)

    def cycles(tile: int) -> float:
        tiles, points = window.tile_count(tile), window.points(tile)
        moved = 8 * points * (channels * features + tiles * (channels + features))
        multiplying = 1.3 * direct * points * tiles * channels * features / nest.points
        return max(multiplying, moved / MEMORY_BYTES_A_CYCLE / gpu.processors) + 4 * SECOND_KERNEL

    kept = [tile for tile in window.tiles if keeps_transformed(schedule, window, tile)]
    # Its four kernels have lost to one split-precision product wherever they were timed, so it is left to tuning.
    return [0, *(tile for tile in sorted(kept, key=cycles) if cycles(tile) < 1.5 * direct)]


def winograd(schedule: Schedule, gpu: Gpu, stage: str, tile: int, epilogue: Sequence[str]) -> None:
    nest = Nest.of(schedule, stage)
    window = wide_window(nest, FEWEST_CHANNELS)
    assert window is not None
    planar_input = any(stride(r.tensor, r.indices, window.channels[-1]) > 1 for r in reads(window.image))
    planar_output = nest.output_stride(window.features[-1]) != 1
    inputs, products, outputs = rewritten_window(schedule, stage, window, tile)
    _transform(schedule, gpu, inputs, planar_input)
    thread = _transform(schedule, gpu, outputs, planar_output)
    contraction(schedule, gpu, products, ())
    for late in take_epilogue(schedule, [stage, *epilogue], thread):
        map_stage(schedule, gpu, late)


def _transform(schedule: Schedule, gpu: Gpu, halves: Sequence[str], planar: bool) -> str:
    """Give each thread one channel of one tile, and return the loop in which it transforms that."""
    tiles, *places, channels = transform_loops(schedule, halves[-1])
    # Where pixels are neighbours on one side and channels on the other, a warp takes a few of each.
    width = schedule.choose("channels_a_block", [8, 4, 16] if planar else [32, 16])
    down, tile = schedule.split(tiles, max(min(128, gpu.max_threads) // width, 1))
    across, channel = schedule.split(channels, width)
    places, taps = places[: len(halves)], places[len(halves) :]
    schedule.reorder(down, *taps, across, tile, channel, *places)
    bind_all(schedule, "block", [down, *taps, across])
    bind_all(schedule, "thread", [tile, channel])
    bind_all(schedule, "unrolled", places)
    for half in halves[:-1]:
        schedule.compute_at(half, channel, "register")
        bind_all(schedule, "unrolled", schedule.loops(half)[-2:])
    return channel
