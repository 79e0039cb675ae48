"""Measures how the trial rate grows with the workers of a Dask cluster, whose devices are simulated by waiting."""

from __future__ import annotations

import argparse
import logging
import sys
import time
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dask
from distributed import LocalCluster

import kernsmith as ks
from benchmarks.summary import markdown
from kernsmith.frontends.workloads import workload
from kernsmith.tune.search.task_scheduler import Gradient
from kernsmith.tune.trials.runner import Bench, Job, Runner, Times

GOAL = 12 / 16  # Of the rate that perfect scaling would give.
WARM_TRIALS = 3  # On each device, before the rate is taken.
# Each worker would have a machine to itself. Here their self-monitoring would take most of the cores that they share.
QUIET = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.tick.limit": "1h",
    "distributed.admin.system-monitor.interval": "10s",
}


class WaitingDevice(Runner, Bench):
    """Runs nothing. A candidate's time is a hash of its code."""

    device = "simulated"
    shares_cores = False

    def __init__(self, wait: float) -> None:
        self._wait = wait

    def open(self, target: ks.Target) -> Bench:
        return self

    def measure(self, job: Job, best: float) -> Times:
        time.sleep(self._wait)
        return (1e-3 * (1 + zlib.crc32(job.built.artifact.code) / 2**32),)

    def compare(self, jobs: Sequence[Job], seconds: float) -> list[Times]:
        return [self.measure(job, 0) for job in jobs]

    def close(self) -> None:
        pass


@dataclass(frozen=True)
class SimulatedRunner(ks.DaskRunner):
    wait: float = 1.0

    def offered(self) -> Runner:
        return WaitingDevice(self.wait)


class Enough(Exception):
    """Carries the trials in a second, and the tuner's own processor time for one."""


class Meter(ks.Callback):
    def __init__(self, workers: int, seconds: float) -> None:
        self._workers, self._seconds = workers, seconds
        self._counts: Counter[str] = Counter()
        self._start: tuple[float, int, float] | None = None

    def on_trial(self, record: ks.TuningRecord, progress: Any) -> None:
        self._counts[record.device] += record.failure is None
        if self._start is None:
            if sum(count >= WARM_TRIALS for count in self._counts.values()) == self._workers:
                self._start = progress.elapsed, progress.trials, time.process_time()
        elif (elapsed := progress.elapsed - self._start[0]) >= self._seconds:
            trials = progress.trials - self._start[1]
            raise Enough(trials / elapsed, (time.process_time() - self._start[2]) / trials)


def measured(source: str, workers: int, wait: float, seconds: float) -> tuple[float, float]:
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        memory_limit=0,
        resources={"simulated": 1},
        silence_logs=logging.CRITICAL + 1,
        **loopback,
    ) as cluster:
        try:
            ks.tune(
                workload(source),
                work_dir=ks.Database.in_memory(),
                runner=SimulatedRunner(cluster.scheduler_address, "simulated", wait),
                task_scheduler=Gradient(patience=None),
                callbacks=[Meter(workers, seconds)],
                max_trials_global=10**6,
                seed=0,
            )
        except Enough as enough:
            rate, tuner_secs = enough.args
            return rate, tuner_secs
    sys.exit(f"the spaces of {source} were exhausted first: choose a larger workload, or fewer seconds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", default="op:gmm")
    parser.add_argument("--workers", type=int, default=16)
    parser.add_argument("--wait", type=float, default=1.0, help="seconds that a device takes for a candidate")
    parser.add_argument("--seconds", type=float, default=20.0, help="over which each rate is taken")
    options = parser.parse_args()
    dask.config.set(QUIET)
    results = {n: measured(options.workload, n, options.wait, options.seconds) for n in (1, options.workers)}
    rows = [
        [str(workers), f"{rate:.2f}", f"{rate / results[1][0]:.1f}x", f"{1e3 * tuner_secs:.0f}"]
        for workers, (rate, tuner_secs) in results.items()
    ]
    print(markdown([["Workers", "Trials a second", "Over one", "Tuner and scheduler, ms a trial"], *rows]))
    if results[options.workers][0] < GOAL * options.workers * results[1][0]:
        sys.exit(f"{options.workers} workers gave under {GOAL * options.workers:g} times the rate of one")


if __name__ == "__main__":
    main()
