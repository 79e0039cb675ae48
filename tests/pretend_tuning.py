"""A toy space, and a builder and a runner that only pretend, so that searches are quick and their times known."""

import math
from dataclasses import replace
from unittest import mock

import numpy as np

import kernsmith as ks
from kernsmith.ir.artifact import Artifact
from kernsmith.ir.program import Loop, descend
from kernsmith.tune.search import cost_model
from kernsmith.tune.trials.builder import Builder, Built, Workshop
from kernsmith.tune.trials.runner import Bench, Runner

FACTORS = [8, 4, 16, 2, 32, 12, 6]


def transpose(size=96, name="turned"):
    x = ks.placeholder((size,) * 4, name="x")
    return ks.function([x], [ks.compute((size,) * 4, lambda a, b, c, d: x[d, c, b, a] + 1, name=name)])


def layers(width, depth):
    x = y = ks.placeholder((4, width), name="x")
    for _ in range(depth):
        y = ks.ops.matmul(y, ks.constant(np.ones((width, width), np.float32)))
    return ks.function([x], [y])


def side_by_side(*modules):
    inputs = [[ks.placeholder(t.shape, t.dtype, name=t.name) for t in module.inputs] for module in modules]
    outputs = [module(*tensors) for module, tensors in zip(modules, inputs, strict=True)]
    return ks.function([tensor for tensors in inputs for tensor in tensors], outputs)


def tiles(schedule, options=FACTORS, count=4):
    """Splits each loop by a factor."""
    for number, loop in enumerate(schedule.loops(schedule.stages[0])[:count]):
        schedule.split(loop, schedule.choose(f"factor{number}", options))


def bowl(factors, extents):
    """Least, at a millisecond, for the factors 16, 4, 8 and 32."""
    return 1e-3 * (1 + sum(0.15 * abs(math.log2(f / best)) for f, best in zip(factors, (16, 4, 8, 32), strict=False)))


def factors_of(record):
    return tuple(decision.value for decision in record.trace.decisions)


class PretendBuilder(Builder, Workshop):
    """Its artifact lists the extents of the inner loops."""

    width = 1

    def open(self, target):
        return self

    def build(self, task, program):
        loops = [node.var.extent for node, _ in descend(program.body) if isinstance(node, Loop)]
        return Built(task, Artifact(b"", " ".join(map(str, loops[1::2])), (), (), ()))

    def close(self):
        pass


class PretendRunner(Runner, Bench):
    """A candidate takes `cost(factors, the output's extents)`, or `final_cost` when timed again."""

    device = "pretend"
    shares_cores = True

    def __init__(self, cost=bowl, final_cost=None, peak=None):
        self.cost, self.final_cost, self.peak = cost, final_cost or cost, peak
        self.jobs, self.finals = [], []

    def open(self, target):
        return self

    def measure(self, job, best):
        self.jobs.append(job)
        return (self.cost(*_described(job)),)

    def compare(self, jobs, seconds):
        self.finals.append([_described(job)[0] for job in jobs])
        return [(self.final_cost(*_described(job)),) * 3 for job in jobs]

    def peak_flops(self):
        return self.peak

    def close(self):
        pass


def _described(job):
    return tuple(map(int, job.built.artifact.source.split())), job.built.task.outputs[0].shape


class Listener(ks.Callback):
    def __init__(self):
        self.events, self.records, self.notices, self.progress = [], [], [], None

    def on_start(self, progress):
        self.events.append("start")

    def on_trial(self, record, progress):
        self.events.append("trial")
        self.records.append(record)

    def on_notice(self, text):
        self.notices.append(text)

    def on_finish(self, progress):
        self.events.append("finish")
        self.progress = progress


def pretend_tune(module=None, target="cpu", work_dir=None, **settings):
    """The database, and a listener that followed the call."""
    listener = Listener()
    defaults = {"space": tiles, "builder": PretendBuilder(), "runner": PretendRunner(), "seed": 0}
    settings = defaults | settings | {"callbacks": [listener, *settings.get("callbacks", ())]}
    # Pretended trials take no time, so by the clock the cost model would often have to be passed over.
    with mock.patch.object(cost_model, "SHARE", 2.0):
        return ks.tune(module or transpose(), target, work_dir or ks.Database.in_memory(), **settings), listener


def copied(record, **changes):
    """A record like another, that a database takes for a new one."""
    return replace(record, id=f"{record.id} {changes}", **changes)
