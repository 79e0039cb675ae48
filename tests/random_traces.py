"""A space that applies primitives at random, keeping those that are legal."""

import numpy as np

from kernsmith import ScheduleError
from kernsmith.ir.program import Loop
from kernsmith.lower import lower


def random_space(seed, steps=12, bindings=("parallel", "vector", "unrolled")):
    random = np.random.default_rng(seed)

    def pick(options):
        return options[random.integers(len(options))]

    def shuffled(items):
        return [items[n] for n in random.permutation(len(items))]

    def step(schedule):
        stage = pick(schedule.stages)
        leaf, loops = schedule.stage(stage), schedule.loops(stage)
        every_loop = [name for name, (node, _) in schedule.program.places.items() if isinstance(node, Loop)]
        if not loops:
            return schedule.inline(stage)
        depth = int(random.integers(len(loops)))
        loop, at, memory = loops[depth], pick([None, loops[depth]]), pick(["shared", "register"])
        inside = loops[depth + 1 :] if at else loops
        operand = int(random.integers(max(len(leaf.reads), 1)))
        used = {var.name for var in leaf.reads[operand].variables} if leaf.reads else set()
        by = shuffled([name for name in inside if name in used])
        return pick(
            [
                lambda: schedule.split(loop, *(pick([1, 2, 3, 4, 5, 8]) for _ in range(pick([1, 1, 2])))),
                lambda: schedule.split(loops[-1], pick([3, 4, 8])),
                lambda: schedule.fuse(*loops[depth : depth + 2]),
                lambda: schedule.reorder(*shuffled(loops[depth:])),
                lambda: schedule.reverse(loop),
                lambda: schedule.peel(loop),
                lambda: schedule.pad(stage, loop),
                lambda: schedule.bind(loop, pick(bindings)),
                lambda: schedule.bind(loops[-1], "vector"),
                lambda: schedule.inline(stage),
                lambda: schedule.compute_at(stage, pick(every_loop), memory),
                lambda: schedule.consume_at(stage, pick(every_loop)),
                lambda: schedule.distribute(loop),
                lambda: schedule.stage_in(
                    stage, operand, at, memory if at else None, pick([None, by]), pick([False, True])
                ),
                lambda: schedule.stage_out(stage, at, memory if at else None),
                lambda: schedule.factor_reduction(
                    stage,
                    [pick([name for name in loops if schedule.counter(name) in leaf.reduced] or loops)],
                    at,
                    memory if at else None,
                ),
                lambda: schedule.set_layout(stage, shuffled(list(range(len(leaf.indices)))), pick([0, 3])),
                lambda: schedule.prefetch(loops[-1], leaf.reads[operand].tensor.name if leaf.reads else "", loop),
            ]
        )()

    def keep_if_legal(schedule, change):
        with schedule.attempt():
            before = schedule.program
            change(schedule)
            # Some rules, such as where a vector loop may stand, are the lowering's to enforce.
            lower(schedule.program, schedule.target.hardware)
            if repr(schedule.program) == repr(before):
                raise ScheduleError("the step changed nothing")

    def place_producers(schedule):
        """Stages move only while their own loops are untouched, so those steps get their turn first."""
        loops = schedule.loops(schedule.stages[-1])
        if loops and pick([False, True]):
            at = schedule.split(pick(loops), pick([1, 2, 4]))[0]
            for stage in reversed(schedule.stages[:-1]):
                keep_if_legal(schedule, lambda s, stage=stage: s.compute_at(stage, at, pick(["shared", "register"])))

    def place_consumers(schedule):
        first, *others = schedule.stages
        for stage in others if (loops := schedule.loops(first)) else ():
            keep_if_legal(schedule, lambda s, stage=stage: s.consume_at(stage, pick(loops)))

    def use_algebra(schedule):
        for stage in schedule.stages:
            if pick([False, True]):
                keep_if_legal(schedule, lambda s, stage=stage: s.rewrite(stage, pick(["winograd2", "winograd4"])))
                keep_if_legal(schedule, lambda s, stage=stage: s.stream_reduction(stage, pick([2, 5, 8])))

    def space(schedule):
        if schedule.stages:
            for phase in shuffled([use_algebra, place_producers, place_consumers])[:2]:
                keep_if_legal(schedule, phase)
            wanted = len(schedule.trace.steps) + steps
            for _ in range(8 * steps):
                if len(schedule.trace.steps) < wanted:
                    keep_if_legal(schedule, step)

    return space


def random_gpu_space(seed):
    """Random primitives, after which every loop that can run in parallel may be bound so."""
    random = np.random.default_rng(seed)

    def space(schedule):
        random_space(seed, steps=8, bindings=("block", "thread", "cluster", "vector", "unrolled"))(schedule)
        for name, (node, path) in schedule.program.places.items():
            if isinstance(node, Loop) and schedule.binding(name) == "serial" and random.random() < 0.7:
                with schedule.attempt():
                    if random.random() < 0.2:
                        schedule.pipeline(name, int(random.integers(2, 4)))
                    else:
                        schedule.bind(
                            name, random.choice(["block"] if not path else ["thread"] * 5 + ["cluster"]).item()
                        )
                    lower(schedule.program, schedule.target.hardware)

    return space
