"""One side's process. It answers requests to prepare a case and to time a round, one line of JSON each."""

from __future__ import annotations

import functools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.jobs import Job
from benchmarks.sides import SIDES

CALLS_IN_A_GRAPH = 20
WARM_UP_SECONDS = 0.03
SETTLE_SECONDS = 0.02
LONGEST_SPIN_SECONDS = 3

Clock = Callable[[], float]  # Makes the call, and gives the seconds that it took.


def time_on_host(call: Callable[[], Any]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def clock_on_cuda(call: Callable[[], Any]) -> Clock:
    import torch

    for _ in range(CALLS_IN_A_GRAPH):  # Each copy of a cold case is loaded by its first call.
        call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(CALLS_IN_A_GRAPH):
            call()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def clock(keep_alive: Any = call) -> float:
        graph.replay()  # Keeps the device busy while the timed replay is queued.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e-3 / CALLS_IN_A_GRAPH

    return clock


def one_round(clock: Clock, seconds: float) -> float:
    """The median of at least three calls, after a warm-up."""
    for duration, least in ((WARM_UP_SECONDS, 1), (seconds, 3)):
        times, deadline = [], time.perf_counter() + duration
        while len(times) < least or time.perf_counter() < deadline:
            times.append(clock())
    return statistics.median(times)


def settle() -> None:
    """Wait until this process's thread pools stop spinning, so that the next side has the cores to itself."""
    for _ in range(round(LONGEST_SPIN_SECONDS / SETTLE_SECONDS)):
        before = time.process_time()
        time.sleep(SETTLE_SECONDS)
        if time.process_time() - before < 0.05 * SETTLE_SECONDS:
            return


def prepare(side: str, job: Job) -> tuple[Callable[[float], float], dict[str, Any]]:
    """What times a round of so many seconds, and the reply."""
    started = time.perf_counter()
    prepared = SIDES[side](job)
    setup_seconds = time.perf_counter() - started - prepared.tuning_seconds
    ways = [
        (call, clock_on_cuda(call) if job.on_cuda else functools.partial(time_on_host, call)) for call in prepared.calls
    ]
    call, clock = min(ways, key=lambda way: one_round(way[1], 0.1)) if len(ways) > 1 else ways[0]
    answer = call().cpu() if job.on_cuda else call()
    np.save(Path(job.folder) / f"{side}.npy", answer if isinstance(answer, np.ndarray) else answer.numpy())
    return prepared.one_round or functools.partial(one_round, clock), {
        "version": prepared.version,
        "tuning_seconds": prepared.tuning_seconds,
        "trials": prepared.trials,
        "setup_seconds": setup_seconds,
    }


def serve(side: str) -> None:
    # Libraries print, so the replies get standard output to themselves.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    timed = None
    for request in map(json.loads, sys.stdin):
        try:
            if "job" in request:
                timed, reply = prepare(side, Job(**request["job"]))
            else:
                reply = {"seconds": timed(request["round"])}
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}"}
        settle()
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
