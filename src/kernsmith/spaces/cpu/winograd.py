"""The space of a convolution after Winograd's rewrite: transforms fused around the products, block by block."""

from __future__ import annotations

import math
from collections.abc import Sequence

from kernsmith.ir.expr import reads
from kernsmith.schedule import Schedule
from kernsmith.schedule.tree import writers
from kernsmith.schedule.winograd import window_of
from kernsmith.spaces.cpu.dots import dots_for
from kernsmith.spaces.cpu.products import inner_contraction
from kernsmith.spaces.cpu.tiles import balanced, bind_tile, choose_tile, lanes_for, tiles_by_speed
from kernsmith.spaces.cpu.vectors import put_last, vectorise
from kernsmith.spaces.groups import take_epilogue
from kernsmith.spaces.nest import Nest, is_constant, size, stride
from kernsmith.spaces.windows import keeps_transformed, rewritten_window, transform_loops, wide_window
from kernsmith.targets.hardware import Cpu

BYTES_PER_CYCLE = 6  # What one core draws from memory.
TRANSFORM_CYCLES = 3  # For each vector of a transformed tile, in or out.
WEIGHT_CYCLES = 5  # To transform and pack one weight at each call.


def algorithms(schedule: Schedule, cpu: Cpu, nest: Nest) -> list[int]:
    """The tile sizes of Winograd's rewrite that are worth trying, and 0 for none, fastest first."""
    lanes = lanes_for(cpu, nest.leaf)
    if (window := wide_window(nest, lanes)) is None:
        return [0]
    channels, features = size(window.channels), size(window.features)
    dots = [dot for sides in nest.sides() for dot in dots_for(schedule, cpu, nest, sides)]
    direct_speed = max((dot.speed for dot in dots), default=1)
    stored_bytes = min(access.dtype.bytes for access in reads(window.kernel))

    def cycles(tile: int) -> float:
        tiles, products = window.tile_count(tile or 1), window.points(tile or 1)
        multiplying = products * channels * tiles_by_speed(cpu, lanes, tiles, features)[0].cycles(tiles, features)
        multiplying /= 1 if tile else direct_speed
        # The transformed weights are larger, and with few tiles it is they that take the time.
        loading = products * channels * features * (4 if tile else stored_bytes) / BYTES_PER_CYCLE
        transforming = products * tiles * (channels + features) / lanes * TRANSFORM_CYCLES if tile else 0
        if tile and not keeps_transformed(schedule, window, tile):
            transforming += products * channels * features * WEIGHT_CYCLES
        return math.hypot(multiplying, loading) + transforming

    ranked = sorted([0, *window.tiles], key=cycles)
    return [tile for tile in ranked if cycles(tile) < 2 * cycles(ranked[0])]


def winograd(schedule: Schedule, cpu: Cpu, stage: str, tile_size: int, epilogue: Sequence[str]) -> None:
    nest = Nest.of(schedule, stage)
    lanes = lanes_for(cpu, nest.leaf)
    window = window_of(nest.leaf.as_stage(nest.loops))
    assert window is not None
    planar_output = nest.output_stride(window.features[-1]) != 1
    kept = keeps_transformed(schedule, window, tile_size)
    # The transforms run in vectors: the image's of channels, and the weights' of features.
    for operand, along in [(window.image, window.channels[-1]), *[(window.kernel, window.features[-1])] * (not kept)]:
        for access in reads(operand):
            if stride(access.tensor, access.indices, along) > 1 and not is_constant(schedule, access.tensor):
                copy = schedule.stage_in(stage, access.tensor.name, None)
                put_last(schedule, copy, access, along)
                vectorise(schedule, cpu, copy)

    rank = len(window.slides)
    (*input_rows, inputs), products, (*output_rows, outputs) = rewritten_window(schedule, stage, window, tile_size)
    tiles, channels, features = window.tile_count(tile_size), size(window.channels), size(window.features)
    tile = choose_tile(schedule, tiles_by_speed(cpu, lanes, tiles, features))
    row_tiles, column_tiles = math.ceil(tiles / tile.rows), math.ceil(features / tile.columns)

    # A block of transformed inputs stays in cache while all the weights stream past it.
    points = window.points(tile_size)
    fits = cpu.l2_bytes // 2 // (points * channels * 4 * tile.rows)
    few = row_tiles < 2 * cpu.threads or points * channels * features * 4 > cpu.l3_bytes // 8
    fused = schedule.choose("fused_input", [not few, few])
    # Unfused, the threads share the columns first, so that each reads only its own part of the weights.
    row_shares = cpu.threads if fused else math.ceil(cpu.threads / column_tiles)
    heights = [max(fits, 2), 2 * max(fits, 2), max(fits // 2, 1)] if fused else [12, 6, 24]
    height = schedule.choose("row_tiles", [balanced(row_tiles, n, row_shares) for n in heights])
    fits = max(cpu.l2_bytes // 8 // (points * height * tile.rows * tile.columns * 4), 1)
    shares = 1 if fused else cpu.threads
    width = schedule.choose("column_tiles", [balanced(column_tiles, n, shares) for n in (fits, 2 * fits, 1, 4 * fits)])

    t, *places, k = transform_loops(schedule, outputs)
    row_blocks, each_tile = schedule.split(t, height * tile.rows)
    column_blocks, vectors, lane = schedule.split(k, width * tile.vectors, lanes)
    schedule.reorder(row_blocks, column_blocks, each_tile, vectors, *places, lane)
    for loop in [row_blocks] if fused else [row_blocks, column_blocks]:
        schedule.bind(loop, "parallel")
    _transform(schedule, output_rows, vectors, places, lane)
    schedule.compute_at(products, column_blocks)
    if fused:
        schedule.compute_at(inputs, row_blocks)

    t, *places, c = transform_loops(schedule, inputs)
    chunks, lane = schedule.split(c, lanes)
    schedule.reorder(t, *places[rank:], chunks, *places[:rank], lane)
    _transform(schedule, input_rows, chunks, places[:rank], lane)
    if not fused:
        schedule.bind(t, "parallel")
    # Rows of a power of two in length would all fall into the same few sets of the cache.
    schedule.set_layout(inputs, [*range(1, rank + 1), 0, rank + 1, rank + 2], padding=16)

    nest = Nest.of(schedule, products, column_blocks)
    sides = next(sides for sides in nest.sides() if sides.right[0].tensor not in schedule.stage(inputs).targets)
    (weights,) = (leaf.name for leaf in writers(schedule.program, sides.right[0].tensor))
    inner_contraction(schedule, cpu, nest, sides, tile, column_blocks, packed_whole=True)
    if planar_output and schedule.choose("separate_output", [True, False]):
        late = [stage, *epilogue]
        with schedule.attempt():
            schedule.inline(stage)
            late = list(epilogue)
    else:
        late = take_epilogue(schedule, [stage, *epilogue], vectors)
    if not kept:
        # Once it has a schedule, a stage runs at each call, and its tensor takes turns in the arena.
        schedule.set_layout(weights, sorted(range(rank + 3), key=lambda axis: axis == rank))
        late.append(weights)
    for name in late:
        vectorise(schedule, cpu, name)


def _transform(schedule: Schedule, first_halves: Sequence[str], at: str, unrolled: Sequence[str], lane: str) -> None:
    """Unroll all of a transform over one vector of channels, so that its tables fold into the code."""
    bind_tile(schedule, unrolled, lane)
    schedule.peel(at)
    for half in first_halves:
        schedule.compute_at(half, at, "register")
        *_, column, row, lane = schedule.loops(half)
        bind_tile(schedule, [column, row], lane)
