"""The space of contractions: matrix products, convolutions, and any sum whose operands use different axes.

Each block makes one tile of the result, from tiles of the operands that pass through a pipeline in shared memory. A
window's operand is gathered on the way, so no matrix of patches ever exists.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kernsmith.ir.expr import Read, reads
from kernsmith.ir.index import Var
from kernsmith.ir.size import greatest
from kernsmith.schedule import Schedule
from kernsmith.spaces.gpu.copies import axis_of, by_box, by_threads, has_atom, is_box, operands, runs_along, staged
from kernsmith.spaces.gpu.engines import Engine, cycles, engines, patch, thread_tile, warp_grid
from kernsmith.spaces.gpu.maps import map_stage
from kernsmith.spaces.gpu.multiply import Inner, load_quads, on_tensor_cores, on_threads, thread_count
from kernsmith.spaces.gpu.reductions import reduction
from kernsmith.spaces.gpu.tiles import VECTOR_BYTES, aligned_width, bind_all, ceil_power, fused
from kernsmith.spaces.groups import take_epilogue
from kernsmith.spaces.nest import Nest, Sides, is_constant, names, size, stride
from kernsmith.targets.hardware import Gpu

SKINNY = 4  # With no more rows than this, a product is bound by memory even without tensor cores.
MAX_PLANS = 24


@dataclass(frozen=True)
class Form:
    """How an engine meets a contraction whose columns are chosen."""

    sides: Sides
    term: Var | None  # The loop that a step's terms run along; None if they run along all of the depth as one.
    bulk: bool  # The copy engine brings both operands.
    turned: tuple[bool, bool]  # Each operand lies along its rows, or columns, and not along the terms.
    patched: tuple[bool, bool]  # Its tile is a box with an axis for each of its loops.

    def cover(self, side: int, most: int, granule: int) -> tuple[int, tuple[int, ...], int]:
        """The number of tiles along a side, the extents of one, and its points rounded up to what the engine takes."""
        loops = self.sides.columns if side else self.sides.rows
        granule = max(granule, 16 * self.turned[side])
        if self.patched[side]:
            # A box spans at most 256 elements, and may take every second one.
            count, shape = patch(tuple(size([var]) for var in loops), most)
            return count, shape, math.ceil(math.prod(shape) / granule) * granule
        points = max(min(math.ceil(most / granule) * granule, ceil_power(size(loops))), granule)
        return math.ceil(size(loops) / points), (points,), points


def contraction(schedule: Schedule, gpu: Gpu, stage: str, epilogue: Sequence[str]) -> None:
    nest = Nest.of(schedule, stage)
    plans = {engine: found for engine in engines(gpu, nest.leaf) if (found := _plans(schedule, gpu, nest, engine))}
    best = min((found[0][0] for found in plans.values()), default=0)
    ranked = sorted((x for x in plans if plans[x][0][0] <= 2 * best), key=lambda engine: plans[engine][0][0])
    fewest = max((min(size(sides.rows), size(sides.columns)) for sides in nest.sides()), default=0)
    options: list[str | None] = [engine.name for engine in ranked]
    if fewest <= 4 * SKINNY or not options:
        options.insert(
            0 if fewest <= SKINNY * (2 if ranked and ranked[0].dtype.bytes > 2 else 1) else len(options), None
        )
    if (name := schedule.choose("engine", options)) is None:
        return reduction(schedule, gpu, stage, epilogue)
    engine = next(engine for engine in ranked if engine.name == name)
    side, rows, columns, split = schedule.choose("tile", [plan for _, plan in plans[engine]])
    _Tiling(schedule, gpu, engine, stage, side, (rows, columns)).finish(split, epilogue)


def _form(schedule: Schedule, gpu: Gpu, nest: Nest, sides: Sides, engine: Engine, passes: Sequence[Var] = ()) -> Form:
    values = operands(schedule, nest.name)
    term = max((var for var in sides.depth if var not in passes), key=lambda var: size([var]))
    padded = math.ceil(size([term]) / engine.terms) * engine.terms
    if size([term]) < 0.7 * padded or size([term]) < 8 < size(sides.depth):
        return Form(sides, None, False, (False, False), (False, False))
    if engine.family == "fma":
        return Form(sides, term, False, (False, False), (False, False))
    bulk, turned, patched = engine.family == "wgmma" and has_atom(gpu, "tma"), [], []
    for loops in (sides.rows, sides.columns):
        value = next(value for value in values if not value.variables.isdisjoint(loops))
        packed = isinstance(value, Read) and not value.children and is_constant(schedule, value.tensor)
        turned.append(not packed and engine.dtype.is_half and len(loops) == 1 and runs_along(value, loops[0]))
        axis = axis_of(value, term)
        # The zeros past the last term must be those past the end of an axis.
        ends = (
            axis is not None and isinstance(value, Read) and (value.indices[axis].var is term or _divides(term, engine))
        )
        bulk &= packed or (is_box(value, [*loops, term]) and ends and len(loops) + engine.split < 4)
        patched.append(not packed and len(loops) > 1)
    return Form(sides, term, bulk, (turned[0], turned[1]), (bulk and patched[0], bulk and patched[1]))


def _divides(term: Var, engine: Engine) -> bool:
    return isinstance(term.extent, int) and term.extent % engine.terms == 0


def _plans(schedule: Schedule, gpu: Gpu, nest: Nest, engine: Engine) -> list[tuple[float, tuple[int, int, int, int]]]:
    """Choices of the columns, the tile and the split of the depth, each with its modelled time, best first."""
    found: dict[tuple[int, ...], tuple[float, tuple[int, int, int, int]]] = {}
    for side, sides in enumerate(nest.sides()):
        if not sides.rows or any(
            not reads(value) for value in operands(schedule, nest.name)[: 2 * (engine.family != "fma")]
        ):
            continue
        form, depth = _form(schedule, gpu, nest, sides, engine), size(sides.depth)
        fixed = all(isinstance(var.extent, int) for var in sides.depth)
        scattered = nest.output_stride(sides.columns[-1]) != 1
        for most in engine.shapes():
            (down, _, rows), (across, _, columns) = map(form.cover, (0, 1), most, engine.granules)
            least = 2 * (rows + columns + 8) * engine.terms * engine.dtype.bytes * (1 + engine.split)
            if least * max(len(nest.leaf.reads) - 1, 1) > gpu.max_shared_bytes - 2048:
                continue
            if thread_count(gpu, engine, rows, columns) > gpu.max_threads or (form.bulk and _too_wide(form, most)):
                continue
            tiles = size(sides.batch) * down * across
            for split in (1, 2, 3, 4, 6, 8, 16, 32):
                fits = split > gpu.max_cluster or _sums_bytes(nest, rows, columns) <= gpu.max_shared_bytes - 2048
                if split == 1 or (
                    fixed and fits and depth >= 8 * engine.terms * split and tiles * split <= 4 * gpu.processors
                ):
                    time = cycles(gpu, engine, tiles, (rows, columns), depth, split)
                    time *= (1 + 0.1 * scattered) * (1.25 if engine.family == "wgmma" and not form.bulk else 1)
                    found.setdefault((side, down, across, rows, columns, split), (time, (side, *most, split)))
    return sorted(found.values())[:MAX_PLANS]


def _too_wide(form: Form, most: tuple[int, int]) -> bool:
    """A box spans at most 256 elements of an axis, of which it may take every second one."""
    accesses = form.sides.left + form.sides.right
    for side, loops in enumerate((form.sides.rows, form.sides.columns)):
        for var, extent in zip(loops[::-1], form.cover(side, most[side], 8)[1][::-1], strict=False):
            if extent > 128 and any(index.stride(var) == 2 for access in accesses for index in access.indices):
                return True
    return False


def _sums_bytes(nest: Nest, rows: int, columns: int) -> int:
    return (rows + 8) * (columns + 8) * nest.leaf.targets[0].dtype.bytes


class _Tiling:
    """Cuts a contraction into tiles, and then schedules the work of one."""

    def __init__(
        self, schedule: Schedule, gpu: Gpu, engine: Engine, stage: str, side: int, most: tuple[int, int]
    ) -> None:
        self.schedule, self.gpu, self.engine = schedule, gpu, engine
        nest = Nest.of(schedule, stage)
        form = _form(schedule, gpu, nest, nest.sides()[side], engine)
        self.early = schedule.rewrite(stage, "split_precision") if engine.split else []
        nest = Nest.of(schedule, stage)
        sides = nest.sides()[side]
        pair = sides.depth[-1:] if engine.split else []
        depth = [var for var in sides.depth if var not in pair]
        self.stage, self.form = stage, form
        self.across_columns = nest.output_stride(sides.columns[-1]) <= nest.output_stride(sides.rows[-1])
        self.sums_bytes = 0

        moving = max(nest.leaf.reads, key=lambda r: (not is_constant(schedule, r.tensor), nest.footprint(r)))
        term = max(depth, key=lambda var: size([var])) if form.term else None
        depth.sort(key=lambda var: (var is term, -stride(moving.tensor, moving.indices, var)))
        schedule.reorder(*names(sides.batch + sides.rows + sides.columns + depth + pair))
        self.passes = schedule.split(pair[0].name, 2) if pair else []
        self.taps, self.term = (names(depth[:-1]), depth[-1].name) if term else ([], fused(schedule, depth))
        self.positions = [
            [
                n
                for n, value in enumerate(operands(schedule, stage))
                if reads(value) and value.variables.isdisjoint(other)
            ]
            for other in (sides.columns, sides.rows)
        ]
        self.positions[1] = [n for n in self.positions[1] if n not in self.positions[0]]
        for index, loops in enumerate((sides.rows, sides.columns)):
            for position in self.positions[index]:
                self._lay_out(position, names(sides.batch), names(loops), form.turned[index])

        covers = list(map(form.cover, (0, 1), most, engine.granules))
        self.patches = [shape for _, shape, _ in covers]
        self.shape = covers[0][2], covers[1][2]
        self.sums_bytes = _sums_bytes(nest, *self.shape)
        self.tiles = size(sides.batch) * covers[0][0] * covers[1][0]
        self.threads = thread_count(gpu, engine, *self.shape)
        cuts = [
            [
                schedule.split(loop, extent)
                for loop, extent in zip(names(loops) if patched else [fused(schedule, loops)], shape, strict=True)
            ]
            for loops, patched, shape in zip((sides.rows, sides.columns), form.patched, self.patches, strict=True)
        ]
        last = sides.columns[-1] if self.across_columns else sides.rows[-1]
        self.width = math.gcd(aligned_width(last.extent, 8), self.patches[self.across_columns][-1])
        self.grid = [*names(sides.batch), *(outer for cut in cuts for outer, _ in cut)]
        schedule.reorder(*self.grid, *(inner for cut in cuts for _, inner in cut))
        self.rows, self.columns = (fused(schedule, [inner for _, inner in cut]) for cut in cuts)

    def _lay_out(self, position: int, batch: list[str], own: list[str], turned: bool) -> None:
        """Put an operand in global memory into the order in which tiles read it: weights always, others if it pays."""
        schedule, stage, term = self.schedule, self.stage, self.schedule.counter(self.term)
        value = operands(schedule, stage)[position]
        if not isinstance(value, Read) or value.children:
            return
        operand, unit = schedule.stage(stage).reads.index(value), VECTOR_BYTES // value.dtype.bytes
        plain = self.engine.family == "fma"
        used = {var.name for var in value.variables}
        if is_constant(schedule, value.tensor) and isinstance(term.extent, int):
            if plain:
                order = [*batch, *self.taps, self.term, *own]
                if stride(value.tensor, value.indices, schedule.counter(own[-1])) != 1:
                    schedule.stage_in(stage, operand, None, by=[loop for loop in order if loop in used])
            elif (
                len(own) > 1
                or self.taps
                or not (runs_along(value, term) and is_box(value, [schedule.counter(own[0])]) and value.indices[-1].var)
            ):
                # Rows are filled up with zeros to a length that keeps them aligned.
                terms = schedule.split(self.term, unit) if term.extent % unit else [self.term]
                by = [loop for loop in (*self.passes, *batch, *own, *self.taps) if loop in used]
                schedule.stage_in(stage, operand, None, by=[*by, *terms])
                self.term = schedule.fuse(*terms)
            return
        axis = axis_of(value, term)
        if plain or turned or axis is None or runs_along(value, term):
            return
        if self.form.bulk or schedule.choose("repacked", [True, False]):
            maker = next((name for name in self.early if value.tensor in schedule.stage(name).targets), None)
            if maker is None:
                self.early.append(maker := schedule.stage_in(stage, operand, None))
            shape = schedule.stage(maker).targets[0].shape
            schedule.set_layout(
                maker, sorted(range(len(shape)), key=lambda n: n == axis), -greatest(shape[axis]) % unit
            )

    def finish(self, split: int, epilogue: Sequence[str]) -> None:
        schedule, gpu, engine, stage = self.schedule, self.gpu, self.engine, self.stage
        depth, stage_bytes = self._depth(split)
        outer, terms = schedule.split(self.term, depth)
        schedule.pad(stage, terms)
        schedule.reorder(*self.taps, outer, self.rows, self.columns, terms, *self.passes)
        steps = fused(schedule, [*self.taps, outer])
        part = None
        if split > 1 and (count := size([schedule.counter(steps)])) > 1:
            part, steps = schedule.split(steps, math.ceil(count / min(split, count)))
        late: list[str] = []
        if part is not None and split > gpu.max_cluster:
            late, epilogue = [schedule.factor_reduction(stage, [part]), *epilogue], ()
            self.grid, part = [*self.grid, part], None
        through_memory = part is not None or self._stages_sums(bool(late))
        home = self._blocks(persistent=self.form.bulk and not through_memory and not late)

        final = None
        if through_memory:
            final = schedule.factor_reduction(stage, [part] if part else [], home, "shared")
            axes = len(schedule.stage(stage).indices)
            order = list(range(axes)) if self.across_columns else [*range(axes - 2), axes - 1, axes - 2]
            schedule.set_layout(stage, order, 8 if self.across_columns else 4)
        if part is not None:
            schedule.bind(part, "cluster")
        self._multiply(Inner(stage, self.rows, self.columns, terms, self.passes), steps, part or home)
        schedule.pipeline(steps, self._stages(stage_bytes, size([schedule.counter(steps)])))
        if self.form.bulk:
            schedule.specialise_warps(steps)

        left = take_epilogue(schedule, epilogue, self._write_out(final, home) if final else home)
        for name in (*self.early, *left):
            if name != stage and name in schedule.stages and not is_constant(schedule, schedule.stage(name).targets[0]):
                map_stage(schedule, gpu, name)
        if late:
            reduction(schedule, gpu, late[0], late[1:])

    def _depth(self, split: int) -> tuple[int, int]:
        """The terms in each step, and the bytes of shared memory that a step's operands take."""
        schedule, engine = self.schedule, self.engine
        term, values = schedule.counter(self.term), operands(schedule, self.stage)
        each = sum(
            (extent + 4) * values[n].dtype.bytes
            for extent, own in zip(self.shape, self.positions, strict=True)
            for n in own
        )
        each *= 1 + engine.split
        steps = (
            (4, 2, 8, 1)
            if self.form.bulk or engine.family == "fma"
            else (2, 4, 1)
            if sum(self.shape) > 128
            else (4, 2, 8, 1)
        )
        options = [
            n * engine.terms for n in steps if n == 1 or 2 * n * engine.terms * each + 4096 <= self.gpu.max_shared_bytes
        ]
        length = size([term])
        if self.form.bulk and not all(isinstance(v, Read) and any(i.var is term for i in v.indices) for v in values):
            options = [n for n in options if length % n == 0 or n == engine.terms]
        options.sort(key=lambda n: math.ceil(length / n) * n > 1.2 * math.ceil(length / engine.terms) * engine.terms)
        depth = schedule.choose("terms_a_step", options[:3])
        return depth, depth * each

    def _stages(self, stage_bytes: int, steps: int) -> int:
        gpu = self.gpu
        room = max((gpu.max_shared_bytes - 4096) // stage_bytes, 1)
        if self.form.bulk:
            # Leave room for a second block, of this kernel or of the next, where that keeps the ring deep enough.
            best = min(room // 2 if room >= 8 else room, 8)
            options = [best, min(room, 12), best - 1, best // 2]
        else:
            options = [3, 4, 2, 6] if has_atom(gpu, "cp.async") and self.engine.family != "fma" else [2, 3, 1]
        limit = room if self.form.bulk and self.tiles > gpu.processors else min(room, max(steps, 2))
        least = min(2, room) if self.form.bulk else 1
        return self.schedule.choose("stages", [max(min(n, limit), least) for n in options])

    def _stages_sums(self, partial: bool) -> bool:
        """Whether sums pass through shared memory, so that they are written in whole lines whatever their layout."""
        if self.sums_bytes > self.gpu.max_shared_bytes - 2048 or partial:
            return False
        if self.engine.family == "fma":
            return not self.across_columns and self.schedule.choose("through_shared", [True, False])
        first = not self.across_columns or self.tiles <= self.gpu.processors
        return self.schedule.choose("through_shared", [first, not first])

    def _blocks(self, persistent: bool) -> str:
        """Bind the grid, and return the loop in each iteration of which one tile is made."""
        schedule, grid = self.schedule, self.grid
        if self.tiles > 2 * self.gpu.processors and len(grid) > 1 and size([schedule.counter(grid[-1])]) > 8:
            # Blocks that run together should share as many rows and columns as they can in the cache.
            rows = size([schedule.counter(grid[-2])])
            if (group := schedule.choose("rows_a_group", [math.gcd(rows, n) for n in (16, 8, 1)])) > 1:
                groups, member = schedule.split(grid[-2], group)
                schedule.reorder(groups, grid[-1], member)
                grid = [*grid[:-2], groups, grid[-1], member]
        if persistent and self.tiles > self.gpu.processors:
            large = math.prod(self.shape) >= 128 * 128
            if each := schedule.choose("blocks_a_processor", [1, 0, 2] if large else [0, 2, 1]):
                turns = math.ceil(self.tiles / (each * self.gpu.processors))
                turn, block = schedule.split(fused(schedule, grid), math.ceil(self.tiles / turns))
                schedule.reorder(block, turn)
                schedule.bind(block, "block")
                return turn
        bind_all(schedule, "block", grid)
        return grid[-1]

    def _multiply(self, inner: Inner, steps: str, home: str) -> None:
        schedule, gpu, engine, stage = self.schedule, self.gpu, self.engine, self.stage
        for side, own in enumerate((inner.rows, inner.columns)):
            for position in self.positions[side]:
                used = {var.name for var in operands(schedule, stage)[position].variables}
                if engine.family == "fma":
                    copy = schedule.stage_factor(stage, position, steps, [inner.terms, own])
                    schedule.set_layout(copy, [0, 1], padding=4)
                else:
                    by = [inner.terms, own] if self.form.turned[side] else [own, inner.terms]
                    copy = staged(schedule, stage, position, steps, [*(x for x in inner.passes if x in used), *by])
                if self.form.bulk:
                    by_box(schedule, copy, steps, () if self.form.turned[side] else self.patches[side])
                else:
                    by_threads(schedule, gpu, copy, steps, self.threads)
        if engine.family == "fma":
            depth = size([schedule.counter(inner.terms)])
            unroll = schedule.choose("unroll", [depth, min(depth, 4)] if gpu.warp > 1 else [2, depth])
            term = on_threads(schedule, inner, thread_tile(gpu, *self.shape), unroll)
            schedule.stage_out(stage, home, "register")
            return load_quads(schedule, stage, term)
        teams = (min(self.shape[0] // 64, 2), 1) if engine.family == "wgmma" else warp_grid(*self.shape)
        on_tensor_cores(schedule, gpu, engine, inner, self.shape, teams)
        schedule.stage_out(stage, home, "register")
        if engine.split:
            # Tensor cores cut their sums short instead of rounding them, so a long sum is kept outside them.
            schedule.stage_out(stage, steps, "register")
        return None

    def _write_out(self, final: str, home: str) -> str:
        """Share the stage that takes the sums from shared memory. Returns the loop in which its results are done."""
        schedule, nest = self.schedule, Nest.of(self.schedule, final, home)
        spatial = nest.spatial if self.across_columns else nest.spatial[::-1]
        schedule.reorder(*names(spatial + nest.reduced))
        points, blocks = size(spatial), size(nest.reduced)
        width = min(self.width, 4 if points < 8 * self.threads * blocks else 8)
        turns = math.ceil(points / (blocks * self.threads * width))
        turn, rank, thread, lane = schedule.split(fused(schedule, spatial), blocks, self.threads, width)
        schedule.reorder(rank, turn, thread, *names(nest.reduced), lane)
        schedule.bind(rank, "cluster" if nest.reduced else "unrolled")
        bind_all(schedule, "unrolled", [*([turn] if turns <= 8 else []), *names(nest.reduced)])
        schedule.bind(thread, "thread")
        schedule.bind(lane, "vector")
        if nest.reduced:
            schedule.stage_out(final, thread, "register")
        return thread
