"""Reads a target's description: a local device, a tag or one of TVM's strings, with limits on top."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from numbers import Integral
from typing import Any, Protocol

from kernsmith.ir.errors import Error
from kernsmith.targets.hardware import Cpu, Gpu, Hardware, Language
from kernsmith.targets.local_cpu import local_cpu
from kernsmith.targets.local_gpu import LOCAL_GPUS, NoDeviceError
from kernsmith.targets.processors import architecture_of, named_cpu, switched, vector_unit
from kernsmith.targets.tags import BROWSER, TAGS

MAX_THREADS = 1024

_TVM_NAMES = {
    "num_cores": "threads",
    "max_num_threads": "max_threads",
    "max_threads_per_block": "max_threads",
    "max_shared_memory_per_block": "max_shared_bytes",
    "thread_warp_size": "warp",
    "l2_cache_size_bytes": "l2_bytes",
}
_LOCAL_GPUS = {language.value: describe for language, describe in LOCAL_GPUS.items()}
_EXAMPLE_TAGS = {"cuda": "nvidia/nvidia-h100", "opencl": "arm/mali", "webgpu": BROWSER}
_WEBGPU_LIMITS = ("max_bindings", "max_binding_bytes", "max_grid")


class Machine(Protocol):
    """Another machine, which can describe its devices."""

    def cpu(self) -> Cpu: ...

    def opencl(self, index: int) -> Gpu: ...


class Target:
    """The hardware to make code for.

    `spec` is "cpu", "cuda", "opencl" or "webgpu" for the local device, a tag such as "nvidia/nvidia-h100", or a string
    such as "llvm -mcpu=znver4 --num-cores=16". A limit replaces a field of `hardware`, as in `max_shared_bytes=49152`,
    or switches a processor's feature, as in `avx512f=False`. `host` is the processor beside a GPU.
    """

    def __init__(self, spec: str, threads: int | None = None, host: Target | str | None = None, **limits: Any) -> None:
        self._read(None, spec, threads, host, limits)

    @staticmethod
    def on(
        machine: Machine, spec: str, threads: int | None = None, host: Target | str | None = None, **limits: Any
    ) -> Target:
        """The target in which "cpu" and "opencl" mean the devices of another machine."""
        target = object.__new__(Target)
        target._read(machine, spec, threads, host, limits)
        return target

    def _read(
        self, machine: Machine | None, spec: str, threads: int | None, host: Target | str | None, limits: dict[str, Any]
    ) -> None:
        if not isinstance(spec, str) or not spec.split():
            raise Error(f"a target is a string such as 'cpu', 'cuda' or 'nvidia/nvidia-h100', not {spec!r}")
        kind, options = _parsed(spec)
        options.update({_TVM_NAMES.get(name, name): value for name, value in limits.items()})
        if threads is not None:
            options["threads"] = threads
        self.spec = " ".join(spec.split())
        self.hardware: Hardware
        if kind in ("cpu", "llvm"):
            self.hardware = _cpu(local_cpu() if machine is None else machine.cpu(), options)
        else:
            self.hardware = _gpu(kind, _LOCAL_GPUS if machine is None else {"opencl": machine.opencl}, options)
        self.host = None if host is None else Target.of(host)
        if self.host is not None and not isinstance(self.host.hardware, Cpu):
            raise Error(f"host= must describe a processor, such as 'llvm -mtriple=aarch64-linux-gnu', not {host}")

    @staticmethod
    def of(target: Target | str) -> Target:
        return target if isinstance(target, Target) else Target(target)

    @property
    def key(self) -> str:
        """All that a schedule's speed or legality depends on, as `name=value` parts joined by `;`."""
        parts = [part for part in hardware_to_json(self.hardware).items() if part[0] != "device"]
        return ";".join(f"{name}={','.join(value) if isinstance(value, list) else value}" for name, value in parts)

    def to_json(self) -> dict[str, Any]:
        return {
            "spec": self.spec,
            "hardware": hardware_to_json(self.hardware),
            "host": self.host and self.host.to_json(),
        }

    @staticmethod
    def from_json(data: dict[str, Any]) -> Target:
        """The target that `to_json` described. No device is asked."""
        target = object.__new__(Target)
        target.spec, target.hardware = data["spec"], hardware_from_json(data["hardware"])
        target.host = data["host"] and Target.from_json(data["host"])
        return target

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Target) and (self.hardware, self.host) == (other.hardware, other.host)

    def __hash__(self) -> int:
        return hash(self.hardware)

    def __str__(self) -> str:
        hardware = self.hardware
        if isinstance(hardware, Cpu):
            threads = f"{hardware.threads} thread{'s' * (hardware.threads > 1)}"
            return f"{self.spec} ({hardware.model}, {8 * hardware.vector_bytes}-bit vectors, {threads})"
        architecture = f", sm_{hardware.architecture}" if hardware.architecture else ""
        return f"{self.spec} ({hardware.name}{architecture})"

    def __repr__(self) -> str:
        return f"<Target {self}>"


def key_fields(key: str) -> dict[str, str]:
    """The parts of a `Target.key`, by name."""
    return {name: value for name, _, value in (part.partition("=") for part in key.split(";"))}


def hardware_to_json(hardware: Hardware) -> dict[str, Any]:
    data = {field.name: getattr(hardware, field.name) for field in fields(hardware)}
    if isinstance(hardware, Cpu):
        return data | {"features": sorted(hardware.features)}
    return data | {"language": hardware.language.value}


def hardware_from_json(data: dict[str, Any]) -> Hardware:
    data = dict(data)
    if "language" in data:
        return Gpu(language=Language(data.pop("language")), **data)
    return Cpu(features=frozenset(data.pop("features")), **data)


def checked_threads(threads: Any) -> int:
    if isinstance(threads, bool) or not isinstance(threads, Integral) or not 1 <= int(threads) <= MAX_THREADS:
        raise Error(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    return int(threads)


def _parsed(spec: str) -> tuple[str, dict[str, Any]]:
    """The first word, and the options after it, each written `-name=value` or `-name value` with one dash or two."""
    kind, *words = spec.split()
    remaining = iter(words)
    options: dict[str, Any] = {}
    for word in remaining:
        name, _, value = word.lstrip("-").replace("=", " ", 1).partition(" ")
        value = value or next(remaining, "")
        if not word.startswith("-") or not value:
            raise Error(f"cannot read {word!r} in the target {spec!r}: write options as -name=value")
        name = name.replace("-", "_")
        options[_TVM_NAMES.get(name, name)] = int(value) if re.fullmatch("[0-9]{1,18}", value) else value
    options.pop("keys", None)  # TVM picks operator implementations by these; here the hardware decides.
    return kind, options


def _cpu(cpu: Cpu, options: dict[str, Any]) -> Cpu:
    triple, model = str(options.pop("mtriple", cpu.triple)), options.pop("mcpu", None)
    foreign = architecture_of(triple) != architecture_of(cpu.triple)
    if foreign or model not in (None, "native", cpu.model):
        cpu = named_cpu(triple, model, 4 if foreign else cpu.threads)
    switches = {word.lstrip("+-"): word[0] != "-" for word in str(options.pop("mattr", "")).split(",") if word}
    switches |= {name: bool(options.pop(name)) for name in list(options) if name not in _limit_names(cpu)}
    features = switched(triple, cpu.features, switches)
    widest, registers = vector_unit(features)
    checked_threads(options.get("threads", cpu.threads))
    cpu = replace(cpu, triple=triple, features=features, vector_bytes=widest, vector_registers=registers)
    cpu = replace(cpu, **_checked_limits(cpu, options))
    if cpu.vector_bytes not in (16, 32, 64) or cpu.vector_bytes > widest:
        raise Error(f"vector_bytes must be a power of two from 16 to {widest} on {cpu.model}, not {cpu.vector_bytes}")
    return cpu


def _gpu(kind: str, devices: Mapping[str, Callable[[int], Gpu]], options: dict[str, Any]) -> Gpu:
    if "threads" in options:
        raise Error(f"threads are for processors: on {kind!r}, limit the threads of a block with max_threads")
    if not isinstance(number := options.pop("device", None), int | None):
        raise Error(f"device must be a number, not {number!r}; a tag such as 'arm/mali' names a GPU that is absent")
    if kind == "cuda" and "arch" in options:
        cards = {f"sm_{gpu.architecture}": gpu for gpu in TAGS.values() if gpu.architecture}
        if (name := str(options.pop("arch")).removesuffix("a")) not in cards:
            raise Error(f"unknown CUDA architecture {name!r}: use one of {', '.join(cards)}")
        gpu = replace(cards[name], name=name)
    elif kind in devices:
        try:
            gpu = devices[kind](number or 0)
        except NoDeviceError as error:
            tag = _EXAMPLE_TAGS[kind]
            raise NoDeviceError(f"{error}. To compile without the device, name it with a tag such as {tag!r}") from None
    elif kind in TAGS:
        gpu = TAGS[kind]
    else:
        known = f"cpu, {', '.join(devices)}, llvm with options, or one of {', '.join(TAGS)}"
        raise Error(f"unknown target {kind!r}: use {known}")
    return replace(gpu, device=number, **_checked_limits(gpu, options))


def _limit_names(hardware: Hardware) -> list[str]:
    values = {field.name: getattr(hardware, field.name) for field in fields(hardware)}
    return [name for name, value in values.items() if isinstance(value, int) and (value or name not in _WEBGPU_LIMITS)]


def _checked_limits(hardware: Hardware, limits: dict[str, Any]) -> dict[str, Any]:
    checked: dict[str, Any] = {}
    for name, value in limits.items():
        if name not in _limit_names(hardware):
            raise Error(f"unknown limit {name!r}: this target has {', '.join(_limit_names(hardware))}")
        is_switch = isinstance(getattr(hardware, name), bool)
        if not isinstance(value, Integral) or int(value) < (0 if is_switch else 1):
            raise Error(f"the limit {name} must be {'true or false' if is_switch else 'above zero'}, not {value!r}")
        checked[name] = bool(value) if is_switch else int(value)
    return checked
