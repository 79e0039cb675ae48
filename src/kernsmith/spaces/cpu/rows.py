"""The space of stages that share rows: softmax, norms and attention, with all their passes in one core's cache."""

from __future__ import annotations

from collections.abc import Sequence

from kernsmith.ir.errors import ScheduleError
from kernsmith.ir.expr import Op
from kernsmith.ir.index import Var
from kernsmith.ir.size import greatest, typical
from kernsmith.schedule import Schedule
from kernsmith.spaces.cpu.products import contiguous, inner_stages
from kernsmith.spaces.cpu.tiles import PARALLEL_POINTS, balanced, lanes_for, pack, tiles_by_speed
from kernsmith.spaces.cpu.vectors import is_costly, vectorise
from kernsmith.spaces.groups import Group, take_epilogue
from kernsmith.spaces.nest import Nest, is_constant, names, size, stride, unit_loop
from kernsmith.targets.hardware import Cpu

LONGEST_SLICE = 1 << 23  # Elements of one stage in a work item.
MANY_QUERIES = 192


def rows(schedule: Schedule, cpu: Cpu, group: Group) -> None:
    nests = [Nest.of(schedule, stage) for stage in (*group.producers, group.root)]
    root, lanes = nests[-1], lanes_for(cpu, nests[-1].leaf)
    contractions = [nest for nest in nests if any(sides.rows for sides in nest.sides())]
    row = _tiled_row(group, root, bool(contractions))
    across, height = _shape(schedule, cpu, nests, contractions, group, row, lanes)

    if across and contractions and row is not None:
        _gather_keys(schedule, cpu, contractions, group, row)

    outer = [var.name for var in group.rows if var is not row]
    inner = [loop.name for loop in root.loops if loop.var not in group.rows]
    if row is None:
        item, inner[0] = unit_loop(schedule, inner[0])
    elif height > 1:
        item, each = schedule.split(row.name, height)
        inner.insert(0, each)
    else:
        item = row.name
    schedule.reorder(*outer, item, *inner)
    if cpu.threads > 1 and sum(nest.points for nest in nests) >= PARALLEL_POINTS:
        for loop in (*outer, item):
            schedule.bind(loop, "parallel")

    late = list(group.epilogue)
    row_axes = {stage: axes[group.rows.index(row)] for stage, axes in group.axes.items()} if row else {}
    if root.reduced:
        schedule.stage_out(root.name, item)
        late = take_epilogue(schedule, group.epilogue, item)
        row_axes[root.name] = 0
    for stage in reversed(group.producers):
        schedule.compute_at(stage, item)
    if any(greatest(schedule.stage(stage).targets[0].size) > LONGEST_SLICE for stage in group.producers):
        raise ScheduleError(f"the rows of {root.name} are too long to keep one for each thread")
    if across:
        for stage, axis in row_axes.items():
            schedule.set_layout(stage, sorted(range(len(schedule.stage(stage).indices)), key=lambda n: n == axis))
    if len(contractions) > 1:
        _stream(schedule, group, item)
    if across and contractions:
        _pad_rows(schedule, item)
    else:
        schedule.peel(item)
    inner_stages(schedule, cpu, [stage for stage in schedule.stages if item in schedule.loops(stage)], item)
    if not contractions and not across:
        _prefetch_rows(schedule, cpu, item)
    for stage in late:
        vectorise(schedule, cpu, stage)


def _tiled_row(group: Group, root: Nest, multiplies: bool) -> Var | None:
    """The shared loop of which a work item takes several iterations."""
    if multiplies:
        for sides in root.sides():
            if tiled := [var for var in sides.rows + sides.columns if var in group.rows]:
                return max(tiled, key=lambda var: size([var]))
    return group.rows[-1] if group.rows else None


def _shape(
    schedule: Schedule,
    cpu: Cpu,
    nests: Sequence[Nest],
    contractions: Sequence[Nest],
    group: Group,
    row: Var | None,
    lanes: int,
) -> tuple[bool, int]:
    """Whether each lane of a vector has a row of its own, and how many rows a work item takes."""
    if row is None:
        return False, 1
    count, root = size([row]), nests[-1]
    if contractions:
        # With a query in each lane, keys and values are used where they lie, and no fold crosses lanes.
        weights = any(is_constant(schedule, access.tensor) for nest in contractions for access in nest.leaf.reads)
        free = any(row in sides.columns for sides in root.sides())
        across = free and not weights and 2 * count >= lanes and schedule.choose("across", [True, False])
    else:
        largest = max(root.leaf.reads, key=root.footprint)
        # With a few rows in a vector, strided loads along each row are quicker.
        fills = count > min(lanes // 2, 4) or nests[0].points <= count * size(group.rows)
        across = stride(largest.tensor, largest.indices, row) == 1 and schedule.choose("across", [fills, not fills])
    if across:
        tiles = tiles_by_speed(cpu, lanes, 96, count)
        widths = [tile.columns for tile in tiles if tile.rows >= 4] if contractions else [4 * lanes, 8 * lanes]
        widths = [min(width, -(-count // lanes) * lanes) for width in (*widths, 4 * lanes, 2 * lanes, lanes)]
        widths.sort(key=lambda width: size(group.rows) < width * cpu.threads)
        return True, schedule.choose("rows_an_item", widths)
    heights = (48, 24, 96) if contractions else (1, 2, 4) if root.points > 1024 * size(group.rows) else (4, 2, 1, 8)
    return False, schedule.choose("rows_an_item", [balanced(count, height) for height in heights])


def _gather_keys(schedule: Schedule, cpu: Cpu, contractions: Sequence[Nest], group: Group, row: Var) -> None:
    """Copy each head's keys and values together, if they need widening, or lie apart and many queries read them."""
    for nest in contractions:
        axes = group.axes.get(nest.name)
        shared = group.rows if axes is None else [nest.leaf.indices[axis].var for axis in axes]
        for access in nest.leaf.reads:
            if access.tensor in schedule.program.inputs and shared[group.rows.index(row)] not in access.variables:
                used = [loop.var for loop in nest.loops if loop.var in access.variables]
                steps = {var: stride(access.tensor, access.indices, var) for var in used}
                used.sort(key=lambda var: (var not in shared, -steps[var]))
                narrow = access.dtype.is_half
                repays = narrow or size([row]) >= MANY_QUERIES
                if (narrow or not contiguous(access, used[-2:])) and schedule.choose("gather", [repays, not repays]):
                    with schedule.attempt():
                        copy = pack(schedule, nest.name, access.tensor.name, None, names(used), converted=narrow)
                        vectorise(schedule, cpu, copy)


def _stream(schedule: Schedule, group: Group, item: str) -> None:
    """Take the keys in blocks that stay in the first-level cache, if the stages allow it."""
    for stage in group.producers:
        nest = Nest.of(schedule, stage, item)
        if nest.leaf.reducer is not None and nest.leaf.reducer.op is Op.MAX:
            length = size(nest.reduced)
            # Blocks in multiples of 12 keys leave no tail in tiles of 4 or 6 rows.
            blocks = [min(-(-balanced(length, n) // 12) * 12, length) for n in (144, 72, 288, 576)]
            with schedule.attempt():
                if block := schedule.choose("keys_a_block", [*blocks, 0]):
                    loop = schedule.stream_reduction(stage, block)
                    for earlier in reversed(group.producers[: group.producers.index(stage)]):
                        with schedule.attempt():
                            schedule.compute_at(earlier, loop)
            return


def _prefetch_rows(schedule: Schedule, cpu: Cpu, item: str) -> None:
    """Only the first pass over a row waits for memory, so fetch the next row during a pass that is busy computing."""
    for leaf in schedule.program.leaves:
        loops = schedule.loops(leaf.name)
        steps = [loop for loop in loops if schedule.binding(loop) == "serial" and loop != item]
        for access in leaf.reads if item in loops and steps and is_costly(leaf) else ():
            large = typical(access.tensor.size) * access.dtype.bytes > cpu.l2_bytes
            if large and access.tensor in schedule.program.inputs and schedule.choose("prefetch", [True, False]):
                schedule.prefetch(steps[-1], access.tensor.name, item)


def _pad_rows(schedule: Schedule, item: str) -> None:
    """Lanes past the last row compute on zeros, which is quicker than masking them."""
    for stage in schedule.stages:
        if item in schedule.loops(stage) and (row := schedule.stage(stage).indices[-1:]) and row[0].var:
            with schedule.attempt():
                schedule.pad(stage, row[0].var.name)
