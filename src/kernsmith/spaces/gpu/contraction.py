"""The space of contractions: matrix products, convolutions, and any sum whose operands use different axes.

Each block makes one tile of the result, from tiles of the operands that pass through a pipeline in shared memory. A
window's operand is gathered on the way, so no matrix of patches ever exists.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from kernsmith.ir.expr import Read
from kernsmith.ir.size import divide, product, round_up
from kernsmith.schedule import Schedule
from kernsmith.schedule.memory import PANEL_ROWS
from kernsmith.spaces.gpu.copies import by_box, by_threads, operands, padded, swizzled
from kernsmith.spaces.gpu.cuts import Cut, cut
from kernsmith.spaces.gpu.engines import Engine, Fma, TensorCores, engines, thread_tile
from kernsmith.spaces.gpu.maps import map_stage
from kernsmith.spaces.gpu.multiply import Inner, in_runs, load_quads, on_tensor_cores, on_threads
from kernsmith.spaces.gpu.reductions import reduction
from kernsmith.spaces.gpu.tiles import bind_all, fused, shared_room
from kernsmith.spaces.gpu.tilings import Tiling, is_weight, sums_bytes, tilings
from kernsmith.spaces.groups import take_epilogue
from kernsmith.spaces.nest import Nest, is_constant, names, size
from kernsmith.targets.atoms import has_atom
from kernsmith.targets.hardware import Gpu

SKINNY = 4  # With no more rows than this, a product is bound by memory even without tensor cores.


def ranked_engines(schedule: Schedule, gpu: Gpu, nest: Nest) -> dict[Engine, list[tuple[float, Tiling]]]:
    return {engine: ranked for engine in engines(gpu, nest.leaf) if (ranked := tilings(schedule, gpu, nest, engine))}


def contraction(schedule: Schedule, gpu: Gpu, stage: str, epilogue: Sequence[str]) -> None:
    nest = Nest.of(schedule, stage)
    found = ranked_engines(schedule, gpu, nest)
    times = {engine: ranked[0][0] for engine, ranked in found.items()}
    order = sorted(times, key=times.__getitem__)
    options = {engine.name: engine for engine in order if times[engine] <= 2 * times[order[0]]}
    fewest = max(min(size(sides.rows), size(sides.columns)) for sides in nest.sides())
    offered = list(options)
    if fewest <= 4 * SKINNY or not offered:
        offered.insert(0 if fewest <= SKINNY else len(offered), "none")
    if (name := schedule.choose("engine", offered)) == "none":
        reduction(schedule, gpu, stage, epilogue)
        return
    engine = options[name]
    tiling = Tiling(*schedule.choose("tile", [tuple(tiling) for _, tiling in found[engine]]))
    _Kernel(schedule, gpu, engine, cut(schedule, engine, stage, tiling)).schedule(tiling.split, epilogue)


class _Kernel:
    """Schedules the blocks of a contraction that is cut into tiles."""

    def __init__(self, schedule: Schedule, gpu: Gpu, engine: Engine, tiles: Cut) -> None:
        self._schedule, self._gpu, self._engine, self._cut = schedule, gpu, engine, tiles
        self._threads = engine.threads(gpu, *tiles.shape)
        self._has_weights = any(is_weight(schedule, value) for value in operands(schedule, tiles.stage))
        self._plain = isinstance(engine, Fma)
        self._room = shared_room(gpu)

    def _extent(self, loop: str) -> int:
        return size([self._schedule.counter(loop)])

    def schedule(self, split: int, epilogue: Sequence[str]) -> None:
        schedule, gpu, tiles, stage = self._schedule, self._gpu, self._cut, self._cut.stage
        depth, step_bytes = self._depth()
        outer, terms = schedule.split(tiles.term, depth)
        schedule.pad(stage, terms)
        schedule.reorder(*tiles.taps, outer, tiles.rows, tiles.columns, terms, *tiles.passes)
        steps, part, grid = fused(schedule, [*tiles.taps, outer]), None, tiles.grid
        if min(split, self._extent(steps)) > 1:
            part, steps = schedule.split(steps, math.ceil(self._extent(steps) / split))
        combining = None
        if part is not None and split > gpu.max_cluster:
            combining, grid, part = schedule.factor_reduction(stage, [part]), [*grid, part], None
        through_shared = part is not None or (not combining and self._through_shared())
        alone = tiles.form.bulk and part is None and not combining
        sharing = self._sharing() if alone else (1, 1)
        home = self._blocks(grid, sharing, persistent=alone and not through_shared)

        final = None
        if through_shared:
            final = schedule.factor_reduction(stage, [part] if part else [], home, "shared")
            *first, down, across = range(len(schedule.stage(stage).indices))
            # Either padding keeps a warp's fragments on different banks.
            schedule.set_layout(
                stage, *(([*first, down, across], 8) if tiles.along_columns else ([*first, across, down], 4))
            )
        if part is not None:
            schedule.bind(part, "cluster")
        self._multiply(Inner(stage, tiles.rows, tiles.columns, terms, tiles.passes), steps, part or home, sharing)
        schedule.pipeline(steps, self._stages(step_bytes, self._extent(steps), tiles.count * split))
        if tiles.form.bulk:
            schedule.specialise_warps(steps, schedule.choose("copying_warps", [2, 1]) if self._has_weights else 1)

        late = [] if combining else take_epilogue(schedule, epilogue, self._write_out(final, home) if final else home)
        for name in (*tiles.early, *late):
            if not is_constant(schedule, schedule.stage(name).targets[0]):
                map_stage(schedule, gpu, name)
        if combining:
            reduction(schedule, gpu, combining, epilogue)

    def _depth(self) -> tuple[int, int]:
        """The terms in each step, and the bytes of shared memory that a step's operands take."""
        schedule, engine, tiles = self._schedule, self._engine, self._cut
        term, values = schedule.counter(tiles.term), operands(schedule, tiles.stage)
        sides = zip(tiles.shape, tiles.factors, strict=True)
        each = sum((points + 4 * self._plain) * values[n].dtype.bytes for points, own in sides for n in own)
        each *= 1 + engine.split
        # What threads fetch by elements waits in their registers.
        held = any(edge.gathered for edge in tiles.form.edges) or not (self._plain or has_atom(self._gpu, "cp.async"))
        counts = (2, 1, 4) if held else (4, 2, 8, 1)
        options = [n * engine.terms for n in counts if n == 1 or 2 * n * engine.terms * each <= self._room]
        length = size([term])
        if tiles.form.bulk and not all(isinstance(v, Read) and any(i.var is term for i in v.indices) for v in values):
            options = [n for n in options if length % n == 0 or n == engine.terms]
        options.sort(key=lambda n: round_up(length, n) > 1.35 * round_up(length, engine.terms))
        depth = schedule.choose("terms_a_step", options[:3])
        return depth, depth * each

    def _stages(self, step_bytes: int, steps: int, blocks: int) -> int:
        gpu, bulk = self._gpu, self._cut.form.bulk
        room = max(self._room // step_bytes, 1)
        if bulk:
            # Leave room for a second block, of this kernel or of the next, where that keeps the ring deep enough.
            best = min((self._room // 2 - 1024) // step_bytes if room >= 7 else room, 8)
            options = [best, min(room, 12), best - 1, best // 2]
        else:
            options = [3, 4, 2, 6] if has_atom(gpu, "cp.async") and not self._plain else [2, 3, 1]
        limit = room if bulk and blocks > gpu.processors and steps > 4 else min(room, max(steps, 2))
        return self._schedule.choose("stages", [max(min(n, limit), min(2, room) if bulk else 1) for n in options])

    def _through_shared(self) -> bool:
        """Whether sums pass through shared memory, so that they are written in whole lines whatever their layout."""
        schedule, tiles = self._schedule, self._cut
        if tiles.interleaved or sums_bytes(Nest.of(schedule, tiles.stage), *tiles.shape) > self._room:
            return False
        if self._plain and tiles.along_columns:
            return False
        best = not tiles.along_columns or tiles.count <= self._gpu.processors
        return schedule.choose("through_shared", [best, not best])

    def _sharing(self) -> tuple[int, int]:
        """How many blocks of a cluster share each tile of the rows' operand, and of the columns'."""
        tiles, options = self._cut, [(1, 1)]
        for side, blocks in itertools.product((1, 0), (2, 4)):
            patch = (self._engine.terms,) if tiles.form.edges[side].turned else tiles.patches[side]
            even = patch[0] % blocks == 0 and math.prod(patch) // blocks % PANEL_ROWS == 0
            # Every block of a cluster needs a tile, at every run-time size.
            sharers = product(self._schedule.counter(loop).extent for loop in tiles.outer[1 - side])
            if even and blocks <= self._gpu.max_cluster and divide(sharers, blocks)[1] == 0:
                options.append((1, blocks) if side else (blocks, 1))
        return self._schedule.choose("multicast", options)

    def _blocks(self, grid: list[str], sharing: tuple[int, int], persistent: bool) -> str:
        """Bind the grid, and return the loop in each iteration of which one tile is made."""
        schedule, blocks, members = self._schedule, max(sharing), []
        count, processors = self._cut.count // blocks, self._gpu.processors // blocks
        if blocks > 1:
            apart = self._cut.outer[1 - sharing.index(blocks)]
            clusters, *members = schedule.split(fused(schedule, apart), blocks)
            grid = [clusters if loop == apart[0] else loop for loop in grid if loop not in apart[1:]]
            schedule.reorder(*grid, *members)
            bind_all(schedule, "cluster", members)
        if count > 2 * processors and self._extent(grid[-1]) > 8:
            # Blocks that run together should share as many rows and columns as they can in the cache.
            group = schedule.choose(
                "rows_a_group", [math.gcd(self._extent(grid[-2]), n) for n in (16 // sharing[1], 8, 1)]
            )
            if group > 1:
                groups, member = schedule.split(grid[-2], group)
                schedule.reorder(groups, grid[-1], member)
                grid = [*grid[:-2], groups, grid[-1], member]
        if persistent and count > processors:
            # A block that stays fetches its next tile while it writes the last one out.
            large = math.prod(self._cut.shape) >= 128 * 128
            if resident := schedule.choose("blocks_a_processor", [1, 0, 2] if large else [0, 2, 1]):
                turns = math.ceil(count / (resident * processors))
                turn, block = schedule.split(fused(schedule, grid), math.ceil(count / turns))
                schedule.reorder(block, *members, turn)
                schedule.bind(block, "block")
                return turn
        bind_all(schedule, "block", grid)
        return [*grid, *members][-1]

    def _multiply(self, inner: Inner, steps: str, home: str, sharing: tuple[int, int]) -> None:
        schedule, gpu, engine, tiles = self._schedule, self._gpu, self._engine, self._cut
        sides = zip((inner.rows, inner.columns), tiles.factors, tiles.form.edges, tiles.patches, sharing, strict=True)
        for own, positions, edge, patch, blocks in sides:
            for position in positions:
                used = names(operands(schedule, inner.stage)[position].variables)
                by = [inner.terms, own] if edge.turned or self._plain else [own, inner.terms]
                by = [*(loop for loop in inner.passes if loop in used), *by]
                copy = (padded if self._plain else swizzled)(schedule, inner.stage, position, steps, by)
                if tiles.form.bulk:
                    by_box(schedule, copy, steps, () if edge.turned else patch, blocks)
                else:
                    by_threads(schedule, gpu, copy, steps, self._threads)
        if not isinstance(engine, TensorCores):
            depth = self._extent(inner.terms)
            unroll = schedule.choose("unroll", [depth, 4] if gpu.warp > 1 else [2, depth])
            term = on_threads(schedule, inner, thread_tile(gpu, *tiles.shape), unroll)
            schedule.stage_out(inner.stage, home, "register")
            load_quads(schedule, inner.stage, term)
            return
        on_tensor_cores(schedule, gpu, engine, inner, tiles.shape, engine.teams(*tiles.shape))
        out = schedule.stage_out(inner.stage, home, "register")
        if tiles.interleaved:
            in_runs(schedule, out)
        if engine.split:
            # Tensor cores cut their sums short instead of rounding them, so a long sum is kept outside them.
            schedule.stage_out(inner.stage, steps, "register")

    def _write_out(self, final: str, home: str) -> str:
        """Share the stage that takes the sums from shared memory. Returns the loop in which its results are done."""
        schedule, nest = self._schedule, Nest.of(self._schedule, final, home)
        spatial = nest.spatial if self._cut.along_columns else nest.spatial[::-1]
        schedule.reorder(*names(spatial + nest.reduced))
        points, blocks = size(spatial), size(nest.reduced)
        # Other blocks' memory is read by whole sectors, which one load of a warp should use up.
        width = min(self._cut.width, 4 if blocks > 1 or points < 8 * self._threads else 8)
        turn, rank, thread, lane = schedule.split(fused(schedule, spatial), blocks, self._threads, width)
        schedule.reorder(rank, turn, thread, *names(nest.reduced), lane)
        batch = rank
        if self._extent(turn) > 16:
            batch, turn = schedule.split(turn, 8)
        bind_all(schedule, "unrolled", [turn, *names(nest.reduced)])
        schedule.bind(thread, "thread")
        schedule.bind(lane, "vector")
        if not nest.reduced:
            return thread
        # All of a batch's loads are in flight together, since none waits behind a test or a store.
        schedule.bind(rank, "cluster")
        schedule.stage_out(final, batch, "register")
        schedule.pad(final, turn, thread)
        return batch
