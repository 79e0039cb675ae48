"""Tuning on a real Dask cluster, started by the manual's commands with TLS, and bound to the loopback address."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing
from pathlib import Path

import dask
import distributed
import numpy as np
import psutil
import pytest
from pretend_tuning import Listener
from real_tuning import children, matmul, split_rows, wait_until_gone
from remote_devices import Device, wait_until

import kernsmith as ks
from kernsmith.cli import main
from kernsmith.tune.cluster import host, link, runner

MANUAL = Path(__file__).parents[2] / "docs" / "cluster.md"
LOOPBACK = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]


class Cluster:
    def __init__(self, folder, stack):
        self._folder, self._stack, self.workers = folder, stack, {}
        certificate, settings = re.findall(r"```sh\n(.*?)```", MANUAL.read_text(), re.DOTALL)[:2]
        script = f"set -e\n{certificate}\n{settings}\nenv -0"
        shell = subprocess.run(["bash", "-c", script], cwd=folder, capture_output=True, text=True, check=True)
        self.environment = dict(each.split("=", 1) for each in shell.stdout.split("\0") if each)
        self.environment["TMPDIR"] = str(folder)
        pem = str(folder / "cluster.pem")
        self.security = distributed.Security(tls_ca_file=pem, tls_client_cert=pem, require_encryption=True)
        self.scheduler = self._dask("scheduler", "--protocol", "tls", "--port", "0", "--scheduler-file", "address")
        self.client = distributed.Client(
            scheduler_file=folder / "address", security=self.security, timeout=120, set_as_default=False
        )
        stack.enter_context(closing(self.client))
        self.address = self.client.scheduler.address

    def add(self, *names, key="board", **environment):
        for name in names:
            options = "--resources", f"{key}=1", "--name", name, "--nthreads", "1", "--no-nanny"
            self.workers[name] = self._dask("worker", self.address, *options, **environment)
        while set(self.workers) != {each["name"] for each in self.client.scheduler_info(-1)["workers"].values()}:
            assert all(worker.poll() is None for worker in self.workers.values())
            time.sleep(0.1)

    def runner(self, key="board", **settings):
        return ks.DaskRunner(self.address, key=key, security=self.security, **settings)

    def _dask(self, *words, **more):
        command = [sys.executable, "-m", "dask", *words, *LOOPBACK]
        process = self._stack.enter_context(subprocess.Popen(command, cwd=self._folder, env=self.environment | more))
        self._stack.callback(process.kill)
        return process


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with ExitStack() as stack:
        yield Cluster(tmp_path_factory.mktemp("cluster"), stack)


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(link, "_CONNECT_SECS", 120)


@pytest.fixture
def cluster(started):
    started.add(*{"one", "two"} - started.workers.keys())
    return started


def helpers_of(cluster):
    return [child.pid for worker in cluster.workers.values() for child in psutil.Process(worker.pid).children()]


def event_loops():
    return {thread for thread in threading.enumerate() if thread.name in ("IO loop", "kernsmith-events")}


def test_the_command_line_tunes_on_both_workers(cluster, tmp_path, capsys):
    words = f"tune op:gmm --trials 12 --seed 0 --runner {cluster.address}/board --json --work-dir"
    with dask.config.set(dask.config.merge(dask.config.config, dask.config.collect_env(cluster.environment))):
        assert main([*words.split(), str(tmp_path), "-o", str(tmp_path / "gmm.ksx")]) == 0
    assert json.loads(capsys.readouterr().out)["devices"] == 2
    records = ks.Database(tmp_path).get_all_tuning_records()
    assert len(records) == 12
    places = {record.device.partition(" on ")[2] for record in records}
    # A finalist's record names the device of its final, so one worker's trials may all go by the other's name.
    assert places <= {f"{os.uname().nodename} (worker {name})" for name in ("one", "two")}
    executable = ks.load(tmp_path / "gmm.ksx")
    a, b = np.random.default_rng(0).standard_normal((2, 1, 128, 128), np.float32)
    np.testing.assert_allclose(executable(a, b), a @ b, atol=1e-3)
    assert executable.kernels[0].origin == "tuned"
    wait_until_gone(helpers_of(cluster))


def test_nothing_listens_beyond_the_loopback_address(cluster):
    for process in (cluster.scheduler, *cluster.workers.values()):
        sockets = psutil.Process(process.pid).net_connections()
        assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def test_a_key_that_no_worker_offers_is_refused(cluster):
    with pytest.raises(ks.Error, match=r"no worker at tls://\S+ offers the key 'phone'\. On offer: 'board'"):
        ks.tune(matmul(), runner=cluster.runner("phone"))


def test_a_scheduler_that_is_absent_or_wants_a_certificate_is_named(cluster, monkeypatch):
    monkeypatch.setattr(link, "_CONNECT_SECS", 0.5)
    before = event_loops()
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for address in (f"tcp://127.0.0.1:{deaf.getsockname()[1]}", cluster.address):
            with pytest.raises(ks.Error, match=f"cannot reach a Dask scheduler at {address}"):
                ks.tune(matmul(), runner=ks.DaskRunner(address, key="board"))
            wait_until(lambda: event_loops() <= before)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ks.DaskRunner(None, key="board"), "address must be"),
        (lambda: ks.DaskRunner("tls://127.0.0.1:1", key=""), "key must name"),
        (lambda: ks.DaskRunner("tls://127.0.0.1:1", key="board", alloc_repeat=0), "alloc_repeat must be"),
        (lambda: ks.tune(matmul(), runner="tls://127.0.0.1:1"), "tls://HOST:PORT/KEY"),
    ],
)
def test_a_setting_that_makes_no_sense_is_refused(make, message):
    with pytest.raises(ks.Error, match=message):
        make()


def test_a_worker_offers_a_remote_device_and_leaves_it_clean(started, tmp_path):
    phone = Device(tmp_path)
    started.add("desk", key="pixel", KERNSMITH_DEVICE="adb://phone-1", PATH=phone.path)
    try:
        database = ks.tune(matmul(), runner=started.runner("pixel"), max_trials_global=2)
        places = [record.device.partition(" on ")[2] for record in database.get_all_tuning_records()]
        assert places == ["adb://phone-1 (worker desk)"] * 2
        wait_until(phone.is_clean)
    finally:
        started.workers.pop("desk").kill()


def test_a_worker_cleans_up_after_a_tuner_that_vanished(monkeypatch):
    monkeypatch.setattr(host, "IDLE_SECS", 0.05)
    before = children()
    with host._Host().session("vanished") as session:
        session.workshop = ks.LocalBuilder(max_workers=1).open(ks.Target("cpu"))
        (helper,) = children() - before
    wait_until_gone([helper.pid])


def test_killing_workers_loses_no_finished_trial(cluster, tmp_path, monkeypatch):
    class Assassin(Listener):
        """Kills a worker once both have built and measured, and the other when it has gone on alone."""

        def on_trial(self, record, progress):
            super().on_trial(record, progress)
            self.helpers = getattr(self, "helpers", set()) | set(helpers_of(cluster))
            devices = {record.device for record in self.records}
            if "one" in cluster.workers and (len(devices), len(self.helpers)) == (2, 4):
                cluster.workers.pop("one").kill()
                self.killed_at = progress.trials
            elif list(cluster.workers) == ["two"] and progress.devices == 1 and progress.trials >= self.killed_at + 4:
                cluster.workers.pop("two").kill()

    monkeypatch.setattr(runner._Cluster, "patience", 0.5)
    settings = ks.EvaluatorConfig(number=1, repeat=2)
    with pytest.raises(ks.DeviceLostError, match="Every finished trial is kept"):
        ks.tune(
            matmul(),
            work_dir=tmp_path,
            space=split_rows,
            runner=cluster.runner(evaluator_config=settings),
            callbacks=[assassin := Assassin()],
            max_trials_global=1000,
        )
    stored = ks.Database(tmp_path).records()
    assert [record.id for record in stored] == [record.id for record in assassin.records]
    assert {(record.failure, len(record.run_secs)) for record in stored} == {(None, 2)}
    assert stored[-1].device.endswith("(worker two)") and not cluster.workers
    wait_until_gone(assassin.helpers)
