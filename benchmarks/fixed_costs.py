"""Fixed costs: importing, a tiny call, loading, compiling ResNet-50, and ten times the nodes or the records.

`python -m benchmarks.fixed_costs [PART ...]`. Each figure comes from a fresh process.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import kernsmith as ks
from benchmarks.memory import added_bytes
from benchmarks.models import MODELS
from kernsmith import ops
from kernsmith.spaces import default_schedule
from kernsmith.tune.records.identity import Identity

WIDTH = 16


def _dense(x: ks.Tensor, features: int = WIDTH) -> ks.Tensor:
    return ops.matmul(x, ks.constant(np.ones((x.shape[-1], features), np.float32)))


def _stacked(step: Callable[[ks.Tensor, ks.Tensor], ks.Tensor], x: ks.Tensor, count: int) -> list[ks.Tensor]:
    return [functools.reduce(lambda y, _: step(y, x), range(count), x)]


# The outputs for a tensor and a count of repeats.
GRAPHS: dict[str, Callable[[ks.Tensor, int], list[ks.Tensor]]] = {
    "a chain of maps": functools.partial(_stacked, lambda y, x: ops.tanh(ops.add(y, x))),
    "residual layers": functools.partial(_stacked, lambda y, _: ops.layer_norm(ops.add(y, ops.relu(_dense(y))))),
    "branches of one result": lambda x, count: [functools.reduce(ops.add, (_dense(x) for _ in range(count)))],
    "joined branches": lambda x, count: [_dense(_dense(x), 2) for _ in range(count)],
    "many outputs": lambda x, count: [ops.exp(_dense(x)) for _ in range(count)],
    "one concatenation": lambda x, count: [ops.concat([ops.relu(_dense(x)) for _ in range(count)], 1)],
}


def _in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _resnet_seconds(cache: str) -> float:
    os.environ["KERNSMITH_CACHE"] = cache
    module = ks.from_onnx(MODELS["resnet50"].onnx_path())
    start = time.perf_counter()
    ks.compile(module)
    return time.perf_counter() - start


def _graph_cost(name: str, count: int) -> tuple[int, float, int]:
    """The nodes, and the processor seconds and bytes of compiling them once the compiler is loaded."""
    with tempfile.TemporaryDirectory() as os.environ["KERNSMITH_CACHE"]:
        x = ks.placeholder((4, WIDTH))
        ks.compile(ks.function([x], [ops.sin(_dense(x, 3))]))
        module = ks.function([x], GRAPHS[name](ops.relu(_dense(x)), count))
        start = time.process_time()
        _, size = added_bytes(lambda: ks.compile(module))
        return len(module.nodes), time.process_time() - start, size


def _records_cost(tasks: int) -> tuple[int, float, int]:
    """The records, and the processor seconds and bytes of storing, reading, compiling from and pruning them."""
    x, target = ks.placeholder((4, WIDTH)), ks.Target("cpu")
    module = ks.function([x], [_dense(x)])
    (task,) = ks.extract_tasks(module, target)
    trace, key = default_schedule(task, target).trace, Identity.of(task).key
    record = ks.TuningRecord(task_name=task.name, task_key=key, target=target.key, trace=trace)
    records = [
        replace(record, task_key=f"{key}{other or ''}", run_secs=(1.0 + trial,), id=f"{other}.{trial}")
        for other in range(tasks)
        for trial in range(50)
    ]
    ks.compile(module, target)

    def use(folder: Path) -> None:
        database = ks.Database(folder / "all")
        database.add(records, sync=False)
        database.get_all_tuning_records()
        ks.compile(module, target, database)
        ks.Database(folder / "merged").merge(database)
        database.prune()

    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        _, size = added_bytes(lambda: use(Path(folder)))
        return len(records), time.process_time() - start, size


def _script_seconds(before: str, timed: str, repeats: int = 5) -> float:
    script = f"import time; {before}; start = time.perf_counter(); {timed}; print(time.perf_counter() - start)"
    return statistics.median(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(repeats))


def importing() -> None:
    for timed in ("import kernsmith", "from kernsmith import load", "from kernsmith import compile"):
        print(f"{timed}: {_script_seconds('pass', timed):.3f} s", flush=True)


def _call_seconds(name: str) -> dict[str, float]:
    import onnxruntime
    import torch

    from benchmarks.layers import layer

    case = layer(name, "tiny", 1, 0)
    model, (feed, _) = case.model("float32", ()), case.arrays("float32")
    tensors, executable = [*map(torch.from_numpy, feed.values())], ks.compile(ks.from_onnx(model))
    calls = {
        "NumPy": functools.partial(executable, *feed.values()),
        "tensors": functools.partial(executable, *tensors),
        "ONNX Runtime": functools.partial(onnxruntime.InferenceSession(model.SerializeToString()).run, None, feed),
        "PyTorch": functools.partial(case.function, *tensors),
    }
    return {side: min(timeit.repeat(call, number=100, repeat=200)) / 100 for side, call in calls.items()}


def calls() -> None:
    for name in ("abs", "add", "matmul"):
        times = _in_fresh_process(_call_seconds, name)
        print(f"A tiny {name}: {', '.join(f'{side} {time * 1e6:.2f} us' for side, time in times.items())}", flush=True)


def loading() -> None:
    """Kernels are linked by the first call, so that counts too, on both sides. Imports do not."""
    path, image = MODELS["resnet50"].onnx_path(), "import numpy; x = numpy.ones((1, 3, 224, 224), 'float32')"
    with tempfile.TemporaryDirectory() as folder:
        ks.compile(ks.from_onnx(path)).save(saved := Path(folder) / "resnet50.ksx")
        sides = {
            "kernsmith": ("from kernsmith import load", f"load({str(saved)!r})", "(x)"),
            "ONNX Runtime": (
                "from onnxruntime import InferenceSession",
                f"InferenceSession({str(path)!r})",
                ".run(None, {'pixel_values': x})",
            ),
        }
        for side, (imports, opening, call) in sides.items():
            opened, run = (_script_seconds(f"{image}; {imports}", timed, 3) for timed in (opening, opening + call))
            print(f"ResNet-50 in {side}: open in {opened:.3f} s, first answer in {run:.3f} s", flush=True)


def resnet50(repeats: int = 3) -> None:
    pairs = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as cache:
            pairs.append([_in_fresh_process(_resnet_seconds, cache) for _ in range(2)])
    first, second = map(statistics.median, zip(*pairs, strict=True))
    print(f"ResNet-50, untuned: {first:.2f} s the first time, {second:.2f} s the second", flush=True)


def _say_growth(name: str, unit: str, small: tuple[int, float, int], large: tuple[int, float, int]) -> None:
    figures = (f"{count} {unit} {seconds:.2f} s {size / 2**20:.0f} MiB" for count, seconds, size in (small, large))
    print(f"{name}: {', '.join(figures)}: {large[1] / small[1]:.1f}x the time", flush=True)


def growth(count: int = 60) -> None:
    for name in GRAPHS:
        _say_growth(name, "nodes", *(_in_fresh_process(_graph_cost, name, n) for n in (count, 10 * count)))


def records(tasks: int = 20) -> None:
    _say_growth("a database", "records", *(_in_fresh_process(_records_cost, n) for n in (tasks, 10 * tasks)))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (importing, calls, loading, resnet50, growth, records)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar=" | ".join(parts), type=parts.__getitem__)
    for part in parser.parse_args().parts or parts.values():
        part()
