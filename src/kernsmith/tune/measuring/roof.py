"""Small modules whose speed shows a device's limits. They go through the compiler, so they serve every target."""

from __future__ import annotations

import functools

import numpy as np

from kernsmith import lang
from kernsmith.graph import assemble, partition
from kernsmith.ir.graph import Graph
from kernsmith.targets import Target
from kernsmith.targets.hardware import Gpu
from kernsmith.tune.measuring.stopwatch import Loader, Stopwatch
from kernsmith.tune.trials.runner import EvaluatorConfig

_STREAMS = 8  # Read side by side into one output, since reading is faster than writing.
_DEGREE, _CHAINS = 32, 8
_ELEMENTS_A_PROCESSOR = 1 << 15
_SAMPLES = EvaluatorConfig(repeat=5)


def bandwidth(target: Target, size: int, load: Loader) -> float:
    """The bytes a second that a kernel moves when its data is of about that size, and so in the same cache."""
    length = size // 4 // _STREAMS
    x = lang.placeholder((_STREAMS, length))
    total = lang.compute((length,), lambda i: functools.reduce(lambda a, b: a + b, [x[n, i] for n in range(_STREAMS)]))
    return 4 * (_STREAMS + 1) * length / _seconds(lang.function([x], [total]), target, (_STREAMS, length), load)


def gpu_peak_flops(target: Target, load: Loader) -> float:
    """Float32 operations in a second, from polynomials that are long enough to hide the memory."""
    assert isinstance(target.hardware, Gpu)
    length = target.hardware.processors * _ELEMENTS_A_PROCESSOR
    x = lang.placeholder((length,))

    def polynomials(i: lang.Value) -> lang.Value:
        chains = [x[i] + float(n) for n in range(_CHAINS)]
        for _ in range(_DEGREE):
            chains = [chain * x[i] + 0.5 for chain in chains]
        return functools.reduce(lambda a, b: a + b, chains)

    module = lang.function([x], [lang.compute((length,), polynomials)])
    return 2 * _DEGREE * _CHAINS * length / _seconds(module, target, (length,), load)


def _seconds(module: Graph, target: Target, shape: tuple[int, ...], load: Loader) -> float:
    timer = load(assemble(partition(module, target), target, {}), [np.full(shape, 0.5, np.float32)])
    timer.seconds(1)
    return min(Stopwatch([timer], _SAMPLES).times(np.inf))
