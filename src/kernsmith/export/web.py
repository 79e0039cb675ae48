"""Exports a plan for browsers: its shaders, its weights, a description of its steps, and the loader that runs them."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import re
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from kernsmith.ir.errors import Error
from kernsmith.ir.expr import Tensor
from kernsmith.ir.size import Dim, Extent, Quotient, Size, dims_of, divide
from kernsmith.runtime import Executable
from kernsmith.runtime.files import checked_path, written_whole
from kernsmith.runtime.memory import Array, bytes_of
from kernsmith.runtime.plan import Plan, Step
from kernsmith.runtime.webgpu.layout import WORD, bindings_of, limits_of, memory_numbers, needed_limits
from kernsmith.targets import Target
from kernsmith.targets.bindings import page_bytes
from kernsmith.targets.hardware import Gpu, Hardware, Language
from kernsmith.targets.tags import BROWSER, TAGS

logger = logging.getLogger("kernsmith")

LOADER, DESCRIPTION = "kernsmith.js", "kernsmith.json"
SHARD_BYTES = 32 << 20  # A browser holds one file of weights in memory at a time.
_DATA_FILE = re.compile(r"kernsmith-[0-9a-f]{16}\.(wgsl|bin)")


def web_target(spec: str | None) -> str:
    """The target to export for. The page will run on other machines, so "webgpu" does not mean this one's adapter."""
    kind, *options = (spec or "").split() or ["webgpu"]
    spec = " ".join([BROWSER if kind == "webgpu" else kind, *options])
    _webgpu(Target(spec).hardware)
    return spec


def export_web(executable: Executable | Plan, folder: str | os.PathLike[str]) -> None:
    """Write a model for WebGPU into a folder, in place of any that was exported there. Other files are left alone.

    Shaders and weights are named by their contents and the description comes last, so the folder is whole at any time.
    """
    if not isinstance(plan := executable.plan if isinstance(executable, Executable) else executable, Plan):
        raise Error(f"export_web takes what ks.compile or ks.load gives, not a {type(executable).__name__}")
    gpu, root = _webgpu(plan.hardware), checked_path(folder)
    description = _Description(plan, gpu).data()
    _warn_of_limits(plan, gpu)
    try:
        root.mkdir(exist_ok=True)
        stale = {path.name for path in root.iterdir() if _DATA_FILE.fullmatch(path.name)}
        shaders = [_store(root, kernel.code, "wgsl") for kernel in plan.kernels]
        shards = [_shard(root, plan.constants, pieces) for pieces in _shards(plan.constants, gpu)]
        _write(root / LOADER, resources.files(__package__).joinpath("web_loader.js").read_bytes())
        _write(root / DESCRIPTION, json.dumps(description | {"shaders": shaders, "weights": shards}).encode())
        for name in stale.difference(shaders, (shard["file"] for shard in shards)):
            (root / name).unlink()
    except OSError as error:
        raise Error(f"cannot write the folder {os.fspath(folder)}: {error.strerror or error}") from None


def _webgpu(hardware: Hardware) -> Gpu:
    if not isinstance(hardware, Gpu) or hardware.language is not Language.WGSL:
        raise Error(f"only a model for WebGPU can be exported to a folder for browsers: use the target {BROWSER!r}")
    return hardware


def _warn_of_limits(plan: Plan, gpu: Gpu) -> None:
    promised = limits_of(TAGS[BROWSER])
    if passed := [name for name, needed in needed_limits(plan, gpu).items() if needed > promised[name]]:
        logger.warning("some browsers will refuse this model's %s: %r suits them all", " and ".join(passed), BROWSER)


def _write(path: Path, content: bytes) -> None:
    with written_whole(path) as partial:
        partial.write_bytes(content)


def _store(root: Path, content: bytes, suffix: str) -> str:
    name = f"kernsmith-{hashlib.sha256(content).hexdigest()[:16]}.{suffix}"
    _write(root / name, content)
    return name


def _shards(constants: Sequence[Array], gpu: Gpu) -> list[list[tuple[int, range]]]:
    """For each file of weights, its constants' numbers and which of their bytes it holds. None crosses a page."""
    shards: list[list[tuple[int, range]]] = []
    step, room = min(SHARD_BYTES, page_bytes(gpu)), 0
    for number, constant in enumerate(constants):
        for start in range(0, constant.nbytes, step):
            span = range(start, min(start + step, constant.nbytes))
            if len(span) > room:
                shards.append([])
                room = SHARD_BYTES
            shards[-1].append((number, span))
            room -= len(span)
    return shards


def _shard(root: Path, constants: Sequence[Array], pieces: Sequence[tuple[int, range]]) -> dict[str, Any]:
    contents = [bytes_of(constants[number])[span.start : span.stop].tobytes() for number, span in pieces]
    contents = [content + bytes(-len(content) % WORD) for content in contents]
    parts = [
        {"constant": number, "start": span.start, "bytes": len(content)}
        for (number, span), content in zip(pieces, contents, strict=True)
    ]
    return {"file": _store(root, b"".join(contents), "bin"), "parts": parts}


class _Description:
    """The plan as JSON. An extent is a number, or a list of terms: each a coefficient and then its factors.

    A factor is the position of a size, or a pair of extents to divide.
    """

    def __init__(self, plan: Plan, gpu: Gpu) -> None:
        self._plan, self._gpu = plan, gpu
        self._dims: list[Dim] = []

    def data(self) -> dict[str, Any]:
        plan, gpu = self._plan, self._gpu
        sizes = self._sizes()
        temporaries = zip(plan.temporaries, memory_numbers(plan), strict=True)
        results = zip(plan.results, plan.result_slots, strict=True)
        return {
            "limits": needed_limits(plan, gpu),
            "pageBytes": page_bytes(gpu),
            "maxGrid": gpu.max_grid,
            "sizes": sizes,
            "lengths": [self._extent(length) for length in sorted(plan.lengths, key=str)],
            "inputs": [self._tensor(tensor) for tensor in plan.inputs],
            "results": [self._tensor(tensor) | {"slot": slot} for tensor, slot in results],
            "checks": [check.message for check in plan.checks],
            "constants": [constant.nbytes for constant in plan.constants],
            "temporaries": [{"bytes": self._extent(each.bytes), "memory": memory} for each, memory in temporaries],
            "steps": [self._step(step) for step in plan.steps],
        }

    def _sizes(self) -> list[dict[str, Any]]:
        """How each size follows from the length of an input's axis, and from the sizes before it."""
        axes = [(n, axis, extent) for n, t in enumerate(self._plan.inputs) for axis, extent in enumerate(t.shape)]
        sizes: list[dict[str, Any]] = []
        while True:
            lines = [
                (number, axis, dim, *divide(extent, Size.of(dim)))
                for number, axis, extent in axes
                for dim in dims_of(extent)
                if dim not in self._dims
            ]
            lines = [line for line in lines if set(dims_of(*line[3:])) <= set(self._dims)]
            if not lines:
                return sizes
            # A slope that is a size may be zero, and then tells nothing.
            number, axis, dim, slope, rest = min(lines, key=lambda line: isinstance(line[3], Size))
            source = {"input": number, "axis": axis, "slope": self._extent(slope), "rest": self._extent(rest)}
            sizes.append({"name": dim.name, "min": dim.min, "max": dim.max, **source})
            self._dims.append(dim)

    def _extent(self, extent: Extent) -> Any:
        if isinstance(extent, int):
            return extent
        if unknown := [dim.name for dim in dims_of(extent) if dim not in self._dims]:
            raise Error(f"no input's shape gives the size {unknown[0]!r}: give it an axis of its own, or a number")
        return [[coefficient, *map(self._factor, monomial)] for monomial, coefficient in extent.terms]

    def _factor(self, factor: Dim | Quotient) -> Any:
        if isinstance(factor, Dim):
            return self._dims.index(factor)
        return [self._extent(factor.dividend), self._extent(factor.divisor)]

    def _tensor(self, tensor: Tensor) -> dict[str, Any]:
        return {"name": tensor.name, "dtype": str(tensor.dtype), "shape": list(map(self._extent, tensor.shape))}

    def _step(self, step: Step) -> dict[str, Any]:
        bindings = bindings_of(self._plan, step)
        return {
            "shader": step.kernel,
            "entryPoint": step.launch.symbol,
            "grid": self._extent(step.launch.grid),
            "sizes": [self._extent(Size.of(dim)) for dim in step.launch.sizes],
            "bindings": [each._asdict() | {"pieces": [piece._asdict() for piece in each.pieces]} for each in bindings],
        }
