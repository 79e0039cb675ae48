"""Runs plans for AArch64 under qemu-user, through the agent that remote devices get."""

import atexit
import contextlib
import ctypes
import functools
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

from kernsmith.export import cpu_engine
from kernsmith.ir.size import round_up
from kernsmith.runtime import executable
from kernsmith.runtime.guards import initial_contents, written_slots
from kernsmith.runtime.memory import POISON, bytes_of
from kernsmith.runtime.records import Call
from kernsmith.tune.remote.agent import Agent
from kernsmith.tune.remote.agent_code import agent_program
from kernsmith.tune.remote.connection import Connection
from kernsmith.tune.remote.device import RemoteDevice
from kernsmith.tune.remote.linking import CandidateLinker
from kernsmith.tune.remote.timer import RemoteTimer

TRIPLE = "aarch64-linux-gnu"
ARM = f"llvm -mtriple={TRIPLE}"
QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]

_EVERY_FEATURE = "max,sve=off,sme=off,pauth=off"
_FENCE = 1 << 16
_NO_ACCESS, _READ, _READ_WRITE, _PRIVATE_ANONYMOUS = 0, 1, 3, 0x22

_linker = CandidateLinker()
atexit.register(_linker.close)


@contextlib.contextmanager
def emulating():
    """Within this, an executable for AArch64 can be called like any other. A guarded one has pages that fault."""
    native = executable._open

    def opened(plan, threads, number):
        is_arm = getattr(plan.hardware, "triple", "").startswith("aarch64")
        return EmulatedDevice(plan, threads) if is_arm else native(plan, threads, number)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(executable, "_open", opened)
        yield


@functools.cache
def emulated_agent(processor=_EVERY_FEATURE):
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    (folder / "agent").write_bytes(agent_program(cpu_engine.ENGINE, TRIPLE))
    (folder / "agent").chmod(0o700)
    connection = Connection(["env", "-C", str(folder), *QEMU, "-cpu", processor, "agent"])
    atexit.register(connection.close)
    return Agent(connection, cpu_engine.ENGINE)


@functools.cache
def _device(threads, life):
    return RemoteDevice(emulated_agent(), threads)


def _loaded(plan, threads, inputs):
    device = _device(threads, emulated_agent().life)
    return RemoteTimer(device, plan, _linker.library(plan), [array.copy() for array in inputs])


@functools.cache
def _function(agent, name, library=0):
    return agent.call("dlsym", library, _sent(agent, name.encode() + b"\0"))


def _sent(agent, data):
    address = agent.call("allocate", len(data))
    agent.write(address, data)
    return address


def call_library(path, sizes, inputs, outputs, processor=_EVERY_FEATURE):
    """Create, run and destroy the model in `model.so`, as a C program would. Fills the outputs, and gives a status."""
    agent = emulated_agent(processor)

    def call(name, *arguments):
        return ctypes.c_int(agent.call(_function(agent, f"ks_model_{name}", library), *arguments)).value

    def table(words):
        return _sent(agent, np.array(words, "i8").tobytes())

    library = agent.call(_function(agent, "dlopen"), _sent(agent, bytes(path) + b"\0"), os.RTLD_NOW)
    assert library
    if status := call("create", place := table([0]), 0):
        return status
    given, wanted = ([_sent(agent, array.tobytes()) for array in arrays] for arrays in (inputs, outputs))
    status = call("run", handle := agent.read_word(place), table(sizes), table(given), table(wanted))
    call("destroy", handle)
    for output, address in zip(outputs, wanted, strict=True):
        bytes_of(output)[:] = np.frombuffer(agent.read(address, output.nbytes), "u1")
    return status


class EmulatedDevice:
    memory_bytes = 1 << 40

    def __init__(self, plan, threads):
        self.plan, self._threads = plan, threads

    def frame(self):
        return self

    def guarded_frame(self):
        return GuardedFrame(self.plan, self._threads)

    def run(self, sizing, inputs, results):
        timer = _loaded(self.plan, self._threads, inputs)
        timer.seconds()
        for result, excerpt in zip(results, timer.excerpts([None] * len(results)), strict=True):
            result[...] = excerpt.values
        timer.close()


class GuardedFrame:
    """Runs twice: with a page that faults right after every buffer, and then right before."""

    def __init__(self, plan, threads):
        self._plan, self._threads = plan, threads

    def run(self, sizing, inputs, results):
        plan, agent = self._plan, emulated_agent()
        timer = _loaded(plan, self._threads, inputs)
        call = timer.frame + cpu_engine.CpuFrame.call.offset
        rows, scratch = (agent.read_word(call + field.offset) for field in (Call.rows, Call.scratch))
        contents, writable = initial_contents(plan, sizing, inputs), written_slots(plan)
        blank = np.full(plan.scratch_bytes, POISON, "u1")
        for at_end in (True, False):
            buffers = [fenced(agent, content, at_end, slot in writable) for slot, content in enumerate(contents)]
            areas = [fenced(agent, blank, at_end, True) for _ in range(self._threads)]
            for table, mappings in ((rows, buffers), (scratch, areas)):
                agent.write(table, np.array([address for address, _ in mappings], "i8").tobytes())
            timer.seconds()
            for result, slot in zip(results, plan.result_slots, strict=True):
                bytes_of(result)[:] = np.frombuffer(agent.read(buffers[slot][0], result.nbytes), "u1")
            for _, mapping in buffers + areas:
                agent.later(_function(agent, "munmap"), *mapping)
        timer.close()


def fenced(agent, content, at_end, writable):
    """The address of a copy, and the mapping around it."""
    inside = round_up(content.size, _FENCE)
    start = agent.call(_function(agent, "mmap"), 0, inside + 2 * _FENCE, _NO_ACCESS, _PRIVATE_ANONYMOUS, -1, 0)
    address = start + _FENCE + (inside - content.size if at_end else 0)
    agent.later(_function(agent, "mprotect"), start + _FENCE, inside, _READ_WRITE)
    agent.later("memset", start + _FENCE, POISON, inside)
    agent.write(address, content.tobytes())
    agent.later(_function(agent, "mprotect"), start + _FENCE, inside, _READ_WRITE if writable else _READ)
    return address, (start, inside + 2 * _FENCE)
