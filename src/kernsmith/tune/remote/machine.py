"""Describes a remote machine's processor and OpenCL devices, by asking an agent there."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace

from kernsmith.export import cpu_engine, opencl_engine
from kernsmith.export.engine import Engine
from kernsmith.export.features import feature_names
from kernsmith.export.opencl_driver import Cl, OpenClDevice
from kernsmith.ir.errors import Error
from kernsmith.targets.hardware import Cpu, Gpu
from kernsmith.targets.local_gpu import described_opencl
from kernsmith.targets.processors import MODELS, architecture_of, found_cpu, switched
from kernsmith.tune.remote.agent import Agent
from kernsmith.tune.remote.device import RemoteDevice
from kernsmith.tune.remote.shell import Survey, agent_at
from kernsmith.tune.trials.errors import DeviceLostError

OPENING_SECS = 120.0

# LLVM's models that stand for no one maker, best first. A phone has cores of several kinds.
_NEUTRAL_MODELS = {"x86_64": ("x86-64-v4", "x86-64-v3", "x86-64-v2", "x86-64"), "aarch64": ("generic",)}
_ANSWER_BYTES = 1 << 15


class RemoteMachine:
    def __init__(self, url: str) -> None:
        self._url = url

    def cpu(self) -> Cpu:
        with self._asking(cpu_engine.ENGINE) as (agent, survey):
            return processor(agent, survey)

    def opencl(self, index: int) -> Gpu:
        with self._asking(opencl_engine.ENGINE) as (agent, _):
            return _described(RemoteDevice(agent, index))

    @contextmanager
    def _asking(self, engine: Engine) -> Iterator[tuple[Agent, Survey]]:
        try:
            with agent_at(self._url, engine) as (agent, survey), blaming(self._url):
                agent.allow(OPENING_SECS)
                yield agent, survey
        except ConnectionError as error:
            raise DeviceLostError(f"cannot connect to {self._url}: {error}") from None


@contextmanager
def blaming(url: str) -> Iterator[None]:
    """For work in which no candidate has a part."""
    try:
        yield
    except (Error, TimeoutError) as error:
        raise DeviceLostError(f"cannot use {url}: {str(error) or 'it does not answer'}") from None


def processor(agent: Agent, survey: Survey) -> Cpu:
    triple, architecture = survey.triple, architecture_of(survey.triple)
    features = switched(triple, feature_names(architecture, agent.call("present_features")), {})
    model = next(name for name in _NEUTRAL_MODELS[architecture] if features.issuperset(MODELS[architecture][name]))
    return found_cpu(triple, model, features, agent.call("allowed_processors"), survey.cache_bytes)


def opencl_device_named(agent: Agent, name: str) -> RemoteDevice:
    """The first device with the name. A tag names a family, and gets the first of all."""
    devices = [RemoteDevice(agent, 0)]
    while _described(devices[-1]).name != name:
        try:
            devices.append(RemoteDevice(agent, len(devices)))
        except Error:
            return devices[0]
    return devices[-1]


def _described(device: RemoteDevice) -> Gpu:
    agent, ask, identity = device.agent, device.field(OpenClDevice.GetDeviceInfo), device.field(OpenClDevice.id)

    def answer(query: Cl) -> bytes:
        agent.later("memset", agent.outbox, 0, _ANSWER_BYTES)
        agent.later(ask, identity, query, _ANSWER_BYTES, agent.outbox, 0)
        return agent.flush(_ANSWER_BYTES)[1]

    def text(query: Cl) -> str:
        return answer(query).partition(b"\0")[0].decode(errors="replace")

    def number(query: Cl) -> int:
        return int(struct.unpack_from("<Q", answer(query))[0])

    return described_opencl(
        SimpleNamespace(
            name=text(Cl.DEVICE_NAME),
            extensions=text(Cl.DEVICE_EXTENSIONS),
            max_compute_units=number(Cl.DEVICE_MAX_COMPUTE_UNITS),
            max_work_group_size=number(Cl.DEVICE_MAX_WORK_GROUP_SIZE),
            max_work_item_sizes=[number(Cl.DEVICE_MAX_WORK_ITEM_SIZES)],
            local_mem_size=number(Cl.DEVICE_LOCAL_MEM_SIZE),
            global_mem_cache_size=number(Cl.DEVICE_GLOBAL_MEM_CACHE_SIZE),
        )
    )
