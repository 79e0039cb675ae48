"""`DaskRunner`, and the farm, benches and workshop through which a call of `tune` uses a cluster."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, fields, replace
from typing import Any

from kernsmith.ir.errors import Error
from kernsmith.ir.graph import Task
from kernsmith.ir.program import Program
from kernsmith.targets import Target
from kernsmith.tune.cluster import host
from kernsmith.tune.cluster.link import PATIENCE_SECS, Link, Member
from kernsmith.tune.trials.builder import MOST_WORKERS, Builder, Built, LocalBuilder, Workshop
from kernsmith.tune.trials.fleet import Farm
from kernsmith.tune.trials.runner import Bench, DeviceRunner, Job, Roof, Runner, Times, runner_at


@dataclass(frozen=True)
class DaskRunner(DeviceRunner):
    """Runs on every device that a worker of the cluster at `address` offers under `key`, and builds on all workers.

    A worker offers a key as a Dask resource. `security` is a `distributed.Security`; by default TLS follows Dask's
    configuration. The other settings are those of LocalRunner, and hold for each device.
    """

    address: str
    key: str
    security: Any = field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.address, str) or not self.address:
            raise Error(f"address must be a scheduler's, such as 'tls://HOST:8786', not {self.address!r}")
        if not isinstance(self.key, str) or not self.key:
            raise Error(f"key must name what workers offer with --resources KEY=1, not {self.key!r}")

    @classmethod
    def at(cls, url: str, **settings: Any) -> DaskRunner:
        """The runner for `tls://HOST:PORT/KEY`."""
        scheme, _, rest = url.partition("://")
        scheduler, _, key = rest.partition("/")
        if not scheduler or not key:
            raise Error(f"write a cluster with its devices' key, as {scheme}://HOST:PORT/KEY, not {url!r}")
        return cls(f"{scheme}://{scheduler}", key, **settings)

    def offered(self) -> Runner:
        """Called on each worker, for the device that it offers: the one that KERNSMITH_DEVICE names, or its own."""
        settings = {each.name: getattr(self, each.name) for each in fields(DeviceRunner)}
        return runner_at(os.environ.get("KERNSMITH_DEVICE") or "local", **settings)

    def open(self, target: Target) -> Farm:
        return _Cluster(Link(self.address, self.key, self.security), self._shipped(), target)

    def target(self, spec: str = "cpu", threads: int | None = None, **limits: Any) -> Target:
        with closing(Link(self.address, self.key, self.security)) as link:
            target: Target = link.ask_any(host.describe, self._shipped(), spec, threads, limits)
        return target

    def _shipped(self) -> DaskRunner:
        """What workers are sent, which must not hold this machine's credentials."""
        return replace(self, security=None)


class _Cluster(Farm):
    def __init__(self, link: Link, runner: DaskRunner, target: Target) -> None:
        self._link, self._runner, self._target = link, runner, target
        self._benches: dict[Member, Bench] = {}

    @property
    def patience(self) -> float:
        return 0.0 if self._link.outage else PATIENCE_SECS

    def benches(self) -> Sequence[Bench]:
        self._benches = {
            member: self._benches.get(member) or _WorkerBench(self._link, member, self._runner, self._target)
            for member in self._link.offering
        }
        return list(self._benches.values())

    def workshop(self, builder: Builder, target: Target) -> Workshop:
        if isinstance(builder, LocalBuilder):
            return _ClusterWorkshop(self._link, builder, target)
        return builder.open(target)

    def close(self) -> None:
        self._link.close()


class _WorkerBench(Bench):
    shares_cores = False  # The worker keeps builds off its own processor while it times that.

    def __init__(self, link: Link, member: Member, runner: DaskRunner, target: Target) -> None:
        self._link, self._member, self._runner, self._target = link, member, runner, target
        self.device = f"worker {member.name}"

    def measure(self, job: Job, best: float) -> Times:
        times: Times = self._call("measure", job, best)
        return times

    def compare(self, jobs: Sequence[Job], seconds: float) -> list[Times]:
        times: list[Times] = self._call("compare", jobs, seconds)
        return times

    def peak_flops(self) -> float | None:
        peak: float | None = self._call("peak_flops")
        return peak

    def roof(self, size: int) -> Roof | None:
        roof: Roof | None = self._call("roof", size)
        return roof

    def close(self) -> None:
        self._link.close()

    def _call(self, method: str, *arguments: Any) -> Any:
        request = self._link.session, self._runner, self._target, method, arguments
        device, result = self._link.ask(self._member, host.use_device, *request)
        self.device = f"{device} (worker {self._member.name})"
        if isinstance(result, Error):
            raise result
        return result


class _ClusterWorkshop(Workshop):
    def __init__(self, link: Link, builder: LocalBuilder, target: Target) -> None:
        self._link, self._builder, self._target = link, builder, target
        self._closed = threading.Event()
        threads = sum(min(member.threads, builder.max_workers or member.threads) for member in link.members)
        self.width = min(threads, MOST_WORKERS)

    def build(self, task: Task, program: Program) -> Built:
        request = self._link.session, self._builder, self._target, task, program
        built: Built = self._link.ask(None, host.build, *request, abandoned=self._closed)
        return built

    def close(self) -> None:
        self._closed.set()
