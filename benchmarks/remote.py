"""What a trial costs through `RemoteRunner`, beside the same trial through `LocalRunner`.

The device is this machine, behind an sshd on loopback. Both runners check and time the same built candidates, in turns.
"""

from __future__ import annotations

import argparse
import math
import os
import statistics
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import kernsmith as ks
from kernsmith.frontends.sources import from_source
from kernsmith.spaces import default_schedule
from kernsmith.tune.trials.builder import BuildService
from kernsmith.tune.trials.runner import Job
from tests.remote_devices import SshDevice, wait_until, with_linker


def trial_seconds(source: str, target: ks.Target, url: str, trials: int) -> list[float]:
    """The median trial of the source's heaviest task: local, and then remote."""
    task = max(ks.extract_tasks(from_source(source, {}, None), target), key=lambda task: task.flops)
    built = BuildService(target).build(task, default_schedule(task, target).program)
    with closing(ks.LocalRunner().open(target)) as local, closing(ks.RemoteRunner(url).open(target)) as remote:
        taken: list[list[float]] = [[], []]
        for trial in range(trials + 1):
            # Spaces after the code make it another candidate's, which has to be linked and loaded afresh.
            artifact = replace(built.artifact, code=built.artifact.code + b" " * trial)
            job = Job(task.name, replace(built, artifact=artifact))
            for bench, times in zip((local, remote), taken, strict=True):
                started = time.perf_counter()
                bench.measure(job, math.inf)
                times.append(time.perf_counter() - started)
    return [statistics.median(times[1:]) for times in taken]  # The first also connects and sends the inputs.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", default=["op:gmm", "op:sfm", "yolo:2", "yolo:9"])
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--trials", type=int, default=30)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, closing(SshDevice(Path(folder))) as device:
        with_linker(device.tools)
        os.environ["PATH"] = device.path
        print("| Task | Local ms | Remote ms | More |\n|---|--:|--:|--:|")
        for source in arguments.sources:
            local, remote = trial_seconds(source, ks.Target(arguments.target), device.url, arguments.trials)
            print(f"| {source} | {1e3 * local:.1f} | {1e3 * remote:.1f} | {1e3 * (remote - local):+.1f} |", flush=True)
        wait_until(device.is_clean)


if __name__ == "__main__":
    main()
