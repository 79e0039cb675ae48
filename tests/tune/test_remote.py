"""Tuning on another machine: over a real sshd, through a stand-in adb, and with all that can go wrong there."""

import json
import math
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np
import psutil
import pytest
from emulation import QEMU
from real_tuning import CRASH, HANG, ONE_BUILDER, matmul, split_rows, with_code
from remote_devices import Device, SshDevice, script, wait_until, with_linker

import kernsmith as ks
from kernsmith.cli import main
from kernsmith.spaces import default_schedule
from kernsmith.targets.llvm import compile_llvm
from kernsmith.tune.remote import connection, rig
from kernsmith.tune.remote.rig import RemoteRig
from kernsmith.tune.remote.url import shell_command
from kernsmith.tune.trials.builder import BuildService
from kernsmith.tune.trials.runner import Job

PHONE = "adb://phone-1"
CPU = ks.Target("cpu", threads=2)
LIMIT = 300.0


@pytest.fixture
def board(tmp_path_factory, monkeypatch):
    with closing(SshDevice(tmp_path_factory.mktemp("board"))) as device:
        monkeypatch.setenv("PATH", device.path)
        yield device
        wait_until(device.is_clean)


@pytest.fixture
def phone(tmp_path_factory, monkeypatch):
    device = Device(tmp_path_factory.mktemp("phone"))
    monkeypatch.setenv("PATH", device.path)
    yield device
    wait_until(device.is_clean)


@pytest.fixture
def rig_on(phone, monkeypatch):
    """Makes rigs in this process, where a worker would hold them."""
    monkeypatch.setattr(rig, "PAUSES", (0.0,) * len(rig.PAUSES))
    made = []

    def make(target=CPU, **config):
        made.append(RemoteRig(target.hardware, ks.EvaluatorConfig(**config), 1, PHONE))
        return made[-1]

    yield make
    for each in made:
        each.disconnect()


def job_of(module=None, target=CPU, cold=False):
    (task,) = ks.extract_tasks(module or matmul(), target)
    return Job(task.name, BuildService(target).build(task, default_schedule(task, target).program), cold)


def spoilt(job, body):
    return replace(job, built=with_code(job.built, body))


def around(job, before="", after=""):
    """The job with instructions before and after its own."""
    parameters = "(ptr %buffers, ptr %sizes, ptr %scratch, i64 %begin, i64 %end)"
    artifact = job.built.artifact
    (launch,) = artifact.launches
    text = artifact.source.replace(f"@{launch.symbol}(", "@inner(") + (
        "declare i32 @access(ptr, i32)\ndeclare i32 @usleep(i32)\n"
        f"define void @{launch.symbol}{parameters} {{\n{before}\ncall void @inner{parameters}\n{after}\nret void\n}}"
    )
    return replace(job, built=replace(job.built, artifact=replace(artifact, code=compile_llvm(text, CPU.hardware))))


def measured(rig, job, limit=LIMIT):
    times = rig.within(limit, "measure", job, math.inf)
    assert times and all(0 < time < limit for time in times)
    return times


class After(ks.Callback):
    """Does something after the trials with these numbers."""

    def __init__(self, actions):
        self.actions = actions

    def on_trial(self, record, progress):
        self.actions.get(progress.trials, lambda: None)()


def test_a_cut_connection_is_made_again_and_a_lost_one_is_reported_with_every_trial_kept(board, tmp_path):
    with pytest.raises(ks.DeviceLostError, match=f"lost the connection to {board.url}.*refused"):
        ks.tune(
            matmul(),
            "cpu",
            tmp_path,
            runner=ks.RemoteRunner(board.url, evaluator_config=ks.EvaluatorConfig(repeat=2), alloc_repeat=2),
            builder=ONE_BUILDER,
            space=split_rows,
            strategy="replay-func",
            max_trials_global=50,
            callbacks=[After({2: board.cut, 5: board.close})],
        )
    database = ks.Database(tmp_path)
    records = database.get_all_tuning_records()
    assert len(records) in (5, 6) and not database.failures()  # One may have been under way.
    assert all(record.device.endswith(board.url) and len(record.run_secs) == 4 for record in records)


def test_opencl_is_described_and_tuned_over_ssh(board):
    with_linker(board.tools)
    runner = ks.RemoteRunner(board.url)
    target = runner.target("opencl", max_threads=64)
    assert target.hardware == ks.Target("opencl", max_threads=64).hardware
    here = ks.Target("cpu").hardware
    assert replace(target.host.hardware, model=here.model, threads=here.threads) == here
    x = ks.placeholder((37, 53))
    module = ks.function([x], [ks.ops.sum(x, axis=1)])
    database = ks.tune(
        module, target, ks.Database.in_memory(), runner=runner, builder=ONE_BUILDER, max_trials_global=2, seed=0
    )
    assert len(database.get_all_tuning_records()) == 2
    assert [kernel.origin for kernel in ks.compile(module, target, database).kernels] == ["tuned"]


def test_the_command_tunes_an_arm_phone_and_makes_its_library(phone, tmp_path, capsys):
    script(phone.tools / "uname", '[ "$1" = -m ] && echo aarch64 || echo Linux')
    qemu = " ".join([shutil.which(QEMU[0]), *QEMU[1:], "-cpu cortex-a76"])
    move, allow = shutil.which("mv"), shutil.which("chmod")
    script(phone.tools / "chmod", f'{move} agent elf; echo "exec {qemu} ./elf" >agent; {allow} 700 agent elf')
    words = f"tune op:sfm --runner {PHONE} --trials 2 --parallel 1 --json -o {tmp_path}/model.so"
    assert main(words.split()) == 0
    assert [kernel["origin"] for kernel in json.loads(capsys.readouterr().out)["kernels"]] == ["tuned"]
    assert "aarch64" in (tmp_path / "model.h").read_text()
    assert all("features=dotprod,fullfp16,neon;" in record.target for record in ks.Database().get_all_tuning_records())


def test_a_candidate_that_crashes_or_errs_fails_alone_on_one_connection(rig_on, phone):
    remote, job = rig_on(), job_of()
    measured(remote, job)
    keeper, _ = phone.agents()
    for body, message in ((CRASH, "Segmentation fault"), ("ret void", r"wrong answer: output 0 is nan at \[0, 0\]")):
        with pytest.raises(ks.Error, match=message) as caught:
            measured(remote, spoilt(job, body))
        assert type(caught.value) is ks.Error
        measured(remote, job)
    assert phone.agents()[0] == keeper


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_one_unwritten_element_of_a_large_output_is_found_on_the_device(rig_on, dtype):
    x = ks.placeholder((630_001,), dtype)
    remote, job = rig_on(), job_of(ks.function([x], [ks.compute(x.shape, lambda i: x[i] * 2)]))
    measured(remote, job)
    (oracle,) = remote._oracles(job)
    hole = np.setdiff1d(np.arange(400_001, 630_001, 2), oracle.positions[0])[0]
    bits = f"i{x.dtype.bits}"
    after = (
        "%at = getelementptr ptr, ptr %buffers, i64 1\n%output = load ptr, ptr %at\n"
        f"%hole = getelementptr {bits}, ptr %output, i64 {hole}\nstore {bits} -1, ptr %hole"
    )
    with pytest.raises(ks.Error, match=re.escape(f"not written at [{hole}]")):
        measured(remote, around(job, after=after))


def test_a_hang_is_the_candidates_fault_only_on_a_device_that_runs_others(rig_on, phone, tmp_path, monkeypatch):
    monkeypatch.setattr(rig, "_SLOWDOWN", 0)  # Then the time that the control happens to take does not matter.
    monkeypatch.setattr(rig, "_SLOWDOWN_SECS", 0.4)
    remote, job, flag = rig_on(number=1), job_of(target=ks.Target("cpu", threads=1)), tmp_path / "hot"
    with pytest.raises(ks.DeviceLostError, match=r"timed out .* on its first trial"):
        measured(remote, spoilt(job, HANG), 0.1)
    name = f"[{len(bytes(flag)) + 1} x i8]"
    throttled = (
        f'%name = alloca {name}\nstore {name} c"{flag}\\00", ptr %name\n%found = call i32 @access(ptr %name, i32 0)\n'
        "%hot = icmp eq i32 %found, 0\n%pause = select i1 %hot, i32 500000, i32 0\ncall i32 @usleep(i32 %pause)"
    )
    measured(remote, around(job, throttled))  # The control.
    with pytest.raises(ks.Error, match=r"^timed out after 0.1 s") as caught:
        measured(remote, spoilt(job, HANG), 0.1)
    assert type(caught.value) is ks.Error

    flag.touch()
    monkeypatch.setattr(rig, "PAUSES", (0.0, 0.0))
    with pytest.raises(ks.DeviceLostError, match=r"timed out .* slower than it was"):
        measured(remote, around(job, throttled), 0.1)


def test_a_stall_or_a_silent_connection_costs_no_trial(rig_on, phone, monkeypatch):
    remote, job = rig_on(), job_of()
    measured(remote, job)
    keeper, server = phone.agents()
    server.suspend()
    monkeypatch.setattr(connection, "SILENCE_SECS", 2.5)
    measured(remote, job, limit=3)  # The keeper speaks meanwhile.
    assert phone.agents()[0] == keeper

    keeper.suspend()
    with pytest.raises(ConnectionError, match=r"silent for 2\.5 s"):
        remote._attempt(LIMIT, "measure", job, math.inf)
    keeper.kill()
    monkeypatch.setattr(connection, "SILENCE_SECS", LIMIT)
    measured(remote, job)


def test_a_device_is_left_clean_when_the_host_goes_during_a_hang(phone):
    with closing(ks.RemoteRunner(PHONE).open(CPU)) as bench, ThreadPoolExecutor(1) as pool:
        hanging = pool.submit(bench.measure, spoilt(job_of(), HANG), math.inf)
        wait_until(lambda: any(is_running_a_kernel(process) for process in phone.agents()))
        bench.close()
        assert isinstance(hanging.exception(), ks.Error)


def is_running_a_kernel(process):
    with suppress(psutil.Error):
        return process.cpu_times().user > 0.05
    return False


def test_cold_weights_flushed_caches_finalists_and_the_peak_work_remotely(rig_on):
    target = ks.Target("cpu", l2_bytes=1 << 18, l3_bytes=1 << 20)
    x = ks.placeholder((ks.dim("rows", max=64, typical=[3, 40]), 256))
    job = job_of(ks.function([x], [ks.ops.linear(x, ks.constant(np.ones((128, 256), np.float32)))]), target, cold=True)
    remote = rig_on(target, repeat=3, enable_cpu_cache_flush=True)
    assert len(measured(remote, job)) == 3
    assert list(map(len, remote.within(LIMIT, "compare", [job, job], 0.0))) == [3, 3]
    assert 1e6 < remote.within(LIMIT, "peak_flops") < 1e13


def test_inputs_and_weights_cross_the_connection_once(rig_on, monkeypatch):
    x = ks.placeholder((200, 256))
    job = job_of(ks.function([x], [ks.ops.linear(x, ks.constant(np.ones((300, 256), np.float32)))]))
    remote, sent, send = rig_on(), [], connection.Connection.send
    monkeypatch.setattr(connection.Connection, "send", lambda self, data: sent.append(len(data)) or send(self, data))
    measured(remote, job)
    assert sum(sent) > 500 * 256 * 4
    sent.clear()
    measured(remote, job)
    assert sum(sent) < 100 * 256 * 4


def test_a_device_that_cannot_take_a_candidate_is_not_the_candidates_fault(rig_on, phone):
    remote, job = rig_on(), job_of()
    measured(remote, job)
    shutil.rmtree(next(phone.temporary.iterdir()))
    with pytest.raises(ks.DeviceLostError, match=f"cannot use {PHONE}: it cannot load code: cannot make a file"):
        measured(remote, job)


def test_the_opencl_compilers_message_comes_back(rig_on):
    target = ks.Target("arm/mali")
    job = job_of(target=target)
    broken = replace(job.built, artifact=replace(job.built.artifact, code=b"__kernel void f() { no_such_name; }"))
    with pytest.raises(ks.Error, match=r"(?s)error -11.*no_such_name"):
        measured(rig_on(target), replace(job, built=broken))


def test_a_device_that_cannot_be_used_is_named_with_the_cause(phone, rig_on, monkeypatch):
    with pytest.raises(ks.Error, match="cannot connect to adb://other: adb: device 'other' not found"):
        ks.RemoteRunner("adb://other").target("cpu")
    with pytest.raises(ks.Error, match="no OpenCL device with this number"):
        ks.RemoteRunner(PHONE).target("opencl -device=99")
    with pytest.raises(ks.Error, match="for CPU and OpenCL"):
        ks.RemoteRunner(PHONE).open(ks.Target("nvidia/nvidia-h100"))
    with pytest.raises(ks.DeviceLostError, match=r"the target is aarch64.*runner.target"):
        measured(rig_on(ks.Target("llvm -mtriple=aarch64-linux-gnu")), None)
    script(phone.tools / "chmod", "true")
    with pytest.raises(ks.Error, match="a TMPDIR that allows programs"):
        ks.RemoteRunner(PHONE).target("cpu")
    script(phone.tools / "uname", "echo Darwin")
    with pytest.raises(ks.Error, match="must be Linux or Android"):
        ks.RemoteRunner(PHONE).target("cpu")
    monkeypatch.setenv("PATH", str(phone.tools))
    with pytest.raises(ks.Error, match="cannot run adb"):
        ks.RemoteRunner(PHONE).target("cpu")


@pytest.mark.parametrize(
    "url",
    [
        *("ssh://-oProxyCommand=x", "ssh://-l@host", "ssh://me@-host", "ssh://a;b", "ssh://$(x)@host", "ssh://a b"),
        *("ssh://host\n", "ssh://host:0", "ssh://host:65536", "ssh://host/path", "ssh://", "ssh://me:secret@host"),
        *("adb://-d", "adb://a&b", "http://host", "host", None),
    ],
)
def test_a_url_that_is_not_just_an_address_is_refused(url):
    with pytest.raises(ks.Error, match="URL") as caught:
        ks.RemoteRunner(url)
    assert "secret" not in str(caught.value)


def test_a_url_gives_only_the_parts_that_it_has():
    assert shell_command("ssh://me@[::1]:2222")[-5:] == ["-lme", "-p2222", "--", "::1", "sh"]
    assert shell_command("ssh://my-board")[-4:] == ["-oForwardX11=no", "--", "my-board", "sh"]
    assert shell_command("adb://") == ["adb", "shell", "-T", "sh"]
    assert shell_command("adb://phone.local:5555")[:3] == ["adb", "-s", "phone.local:5555"]
