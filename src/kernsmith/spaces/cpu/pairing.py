"""The space of a product whose terms are paired: passes over the data's rows, and then a contraction like any other."""

from __future__ import annotations

from collections.abc import Sequence

from kernsmith.ir.expr import Read, reads
from kernsmith.ir.size import greatest
from kernsmith.schedule import Schedule
from kernsmith.schedule.pairing import Product, product_of
from kernsmith.spaces.cpu.contraction import contraction
from kernsmith.spaces.cpu.products import contiguous, ranked_sides
from kernsmith.spaces.cpu.tiles import PRODUCTS_PER_CYCLE, lanes_for, ways_to_tile
from kernsmith.spaces.cpu.vectors import vectorise
from kernsmith.spaces.nest import Nest
from kernsmith.targets.hardware import Cpu
from kernsmith.targets.processors import CACHE_LINE

SAVING = 0.21  # Of the products' time. A third is the most that there could be.
ROW_CYCLES, TERM_CYCLES, OUTPUT_CYCLES = 60, 0.45, 0.1  # What scaling costs.
LAUNCH_CYCLES = 20_000
MARGIN = 1.5  # By which the estimates may be off.
MANY_ROWS = 32


def pairing_options(schedule: Schedule, cpu: Cpu, nest: Nest) -> list[bool]:
    found = product_of(nest.leaf.as_stage(nest.loops), schedule.program.constant) if schedule.task.dense else None
    if found is None:
        return [False]
    rows, terms, columns = found.sizes
    saved = SAVING * columns * terms / lanes_for(cpu, nest.leaf) / PRODUCTS_PER_CYCLE
    planar = _is_planar(nest, found)
    spent = (ROW_CYCLES + TERM_CYCLES * terms + OUTPUT_CYCLES * columns) * (1 + planar) + LAUNCH_CYCLES / rows
    # Scaling an image by strides, or interleaving the results, costs what pairing saves.
    regular = len(found.columns) == 1 and (not planar or contiguous(_source(nest, found), found.rows[-1:]))
    # Sixteen registers leave room for only a small tile, and few rows wait for their weights either way.
    repays = saved > MARGIN * spent and regular and rows >= MANY_ROWS and cpu.vector_registers > 16
    return [repays, not repays] if MARGIN * saved > spent else [False]


def _source(nest: Nest, found: Product) -> Read:
    return max(reads(found.data), key=nest.footprint)


def _is_planar(nest: Nest, found: Product) -> bool:
    """Whether a row's elements lie apart."""
    return not contiguous(_source(nest, found), [found.term])


def pairing(schedule: Schedule, cpu: Cpu, stage: str, epilogue: Sequence[str]) -> None:
    nest = Nest.of(schedule, stage)
    found = product_of(nest.leaf.as_stage(nest.loops), schedule.program.constant)
    assert found is not None
    planar = _is_planar(nest, found)
    *_, largest, scale, gain, data, pairs, products = schedule.rewrite(stage, "paired")
    rank = len(found.rows)
    if planar:
        schedule.set_layout(data, [rank, rank + 1, *range(rank)])
    nest = Nest.of(schedule, products)
    ranked = [ways_to_tile(nest).index(sides) for sides in ranked_sides(schedule, cpu, nest) if sides]
    rows_loop = contraction(schedule, cpu, products, schedule.choose("columns", ranked), [stage, *epilogue])

    passes, at = [largest, scale, gain, data, pairs], None
    if all(access.tensor not in schedule.stage(data).targets for access in schedule.stage(products).reads):
        schedule.inline(passes.pop(passes.index(data)))  # It is scaled as it is packed.
    elif not planar:
        if rows_loop and rank == 1 and schedule.choose("scale_in_cache", [True, False]):
            with schedule.attempt():
                for name in reversed(passes):
                    schedule.compute_at(name, rows_loop)
                at = rows_loop
        # A tile reads three parts of each row. An odd number of lines apart, they share no set of the cache.
        length, line = greatest(schedule.stage(data).targets[0].shape[-1]), CACHE_LINE // 4
        schedule.set_layout(data, [*range(rank + 2)], padding=(line - length) % (2 * line))
    for name in passes:
        vectorise(schedule, cpu, name, at)
