"""A small module, a builder that spoils candidates, and ways to start tuners and watch their processes."""

import re
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from remote_devices import wait_until

import kernsmith as ks
from kernsmith.ir.expr import Read, Rewriter
from kernsmith.ir.guard import Guard
from kernsmith.ir.program import mapped
from kernsmith.targets.llvm import compile_llvm
from kernsmith.tune.trials.builder import Builder, Workshop

ONE_BUILDER = ks.LocalBuilder(max_workers=1)
SCRIPT = """
import os, sys
import kernsmith as ks

a, b = ks.placeholder((48, 64)), ks.placeholder((64, 80))
module = ks.function([a, b], [ks.ops.matmul(a, b)])
builder = ks.LocalBuilder(max_workers=1)

class Echo(ks.Callback):
    def on_trial(self, record, progress):
        print(record.id, flush=True)
"""


@pytest.fixture
def private_device_lock(tmp_path, monkeypatch):
    """A hung candidate here must not keep the tuners of other tests waiting."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def matmul():
    a, b = ks.placeholder((48, 64)), ks.placeholder((64, 80))
    return ks.function([a, b], [ks.ops.matmul(a, b)])


def started(body, *arguments, **options):
    """A script with no main guard."""
    command = [sys.executable, "-c", SCRIPT + textwrap.dedent(body), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def children():
    return set(psutil.Process().children())


def processes_in(folder):
    """Those that run in a folder, as a tuner's workers do in their tuner's."""
    return [process.pid for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(folder)]


def wait_until_gone(processes):
    def is_running(process):
        try:
            return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False

    wait_until(lambda: not any(map(is_running, processes)))


def with_code(built, body):
    """The candidate with the given LLVM instructions in place of its own."""
    signature = "(ptr %buffers, ptr %sizes, ptr %scratch, i64 %begin, i64 %end)"
    text = "".join(f"define void @{launch.symbol}{signature} {{\n{body}\n}}\n" for launch in built.artifact.launches)
    return replace(built, artifact=replace(built.artifact, code=compile_llvm(text, ks.Target("cpu").hardware)))


def without_tail(tree):
    """The loops with the last iteration of the outermost one skipped."""
    guard = Guard.of([tree.var.extent - 2 - tree.var.index])
    return mapped(tree, lambda leaf: replace(leaf, guard=leaf.guard & guard))


def with_swapped_reads(tree):
    """The loops with the two indices exchanged wherever a square matrix is read."""

    def swapped(node):
        is_square = isinstance(node, Read) and len(node.indices) == 2 and len(set(node.tensor.shape)) == 1
        return replace(node, indices=node.indices[::-1]) if is_square else node

    return mapped(tree, lambda leaf: leaf.rewritten(Rewriter(swapped)))


def without_barriers(built):
    """For OpenCL, whose code is its source."""
    code, count = re.subn(rb"\bbarrier\([^)]*\);", b"", built.artifact.code)
    assert count
    return replace(built, artifact=replace(built.artifact, code=code))


class Saboteur(Builder, Workshop):
    """Spoils the builds with these numbers."""

    width = 1

    def __init__(self, faults):
        self.faults, self.count = faults, 0

    def open(self, target):
        self.real = ONE_BUILDER.open(target)
        return self

    def build(self, task, program):
        fault, self.count = self.faults.get(self.count), self.count + 1
        if change := {"tail": without_tail, "swap": with_swapped_reads}.get(fault):
            return self.real.build(task, replace(program, body=tuple(map(change, program.body))))
        if fault == "barrier":
            return without_barriers(self.real.build(task, program))
        if fault == "nonsense":
            return self.real.build(task, replace(program, body=(None,)))
        built = self.real.build(task, program)
        return with_code(built, fault) if fault else built

    def close(self):
        self.real.close()


CRASH = "store volatile i64 0, ptr inttoptr (i64 8 to ptr)\nret void"
HANG = "br label %again\nagain:\n%again.value = load volatile ptr, ptr %buffers\nbr label %again"


def split_rows(schedule):
    rows, columns = schedule.loops(schedule.stages[0])[:2]
    schedule.split(rows, schedule.choose("rows", [4, 2, 3, 6, 8, 12, 16, 24]))
    schedule.split(columns, schedule.choose("columns", range(80, 1, -1)))
