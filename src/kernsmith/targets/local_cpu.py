"""Describes the processor that this process runs on."""

from __future__ import annotations

import functools
import os
from dataclasses import replace
from pathlib import Path

from kernsmith.targets.hardware import Cpu
from kernsmith.targets.processors import FEATURES, KIB, MIB, MODELS, architecture_of, found_cpu, named_cpu, switched


def local_cpu() -> Cpu:
    return replace(_processor(), threads=usable_threads())


def usable_threads() -> int:
    """The processors that this process may run on, or fewer if its container's quota would throttle that many."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, quota_threads(Path("/sys/fs/cgroup"), _read(Path("/proc/self/cgroup"))) or allowed)


def quota_threads(root: Path, membership: str) -> int | None:
    """The tightest processor quota on this process's control group or one above it, in either version's files."""
    quotas = []
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for folder in (root / controllers / level for level in (group, *group.parents)):
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            match " ".join(_read(folder / name) for name in files).split():
                case [quota, period] if quota.isdigit():
                    quotas.append(max(1, int(quota) // int(period)))
    return min(quotas, default=None)


@functools.cache
def _processor() -> Cpu:
    import llvmlite.binding as llvm

    triple, model = llvm.get_process_triple(), llvm.get_host_cpu_name()
    architecture = architecture_of(triple)
    try:
        present = [name for name, on in llvm.get_host_cpu_features().items() if on and name in FEATURES[architecture]]
    except RuntimeError:  # LLVM lists no features on some systems; there the model's name has to do.
        present = list(MODELS[architecture].get(model, ()))
    features = switched(triple, present or named_cpu(triple, None, 1).features, {})
    return found_cpu(triple, model, features, 1, _cache_bytes())


def _cache_bytes() -> dict[int, int]:
    sizes = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        size = _read(folder / "size")
        if size and _read(folder / "type") != "Instruction":
            sizes[int(_read(folder / "level"))] = int(size[:-1]) * {"K": KIB, "M": MIB}[size[-1]]
    return sizes


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
