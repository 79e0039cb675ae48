"""Runs a program through lowering, its target's printer and its target's compiler."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import replace

import llvmlite

from kernsmith.build.nvrtc import compile_cuda, nvrtc_version
from kernsmith.emit.c import c_module, stored_to
from kernsmith.emit.c.wgsl import turns
from kernsmith.emit.llvm import llvm_module
from kernsmith.ir.artifact import Artifact, Launch
from kernsmith.ir.kernel import Kernel
from kernsmith.ir.printer import Printer
from kernsmith.ir.program import Program
from kernsmith.ir.size import greatest
from kernsmith.lower import Lowered, lower
from kernsmith.targets import Target
from kernsmith.targets.bindings import bindings
from kernsmith.targets.hardware import Cpu, Hardware, Language
from kernsmith.targets.llvm import compile_llvm


def is_debugging() -> bool:
    return os.environ.get("KERNSMITH_DEBUG") == "1"


def _show(form: Callable[[], object]) -> None:
    if is_debugging():
        print(form(), end="\n\n", file=sys.stderr)


def _printed(program: Program, hardware: Hardware, symbol: str) -> tuple[Lowered, dict[str, Kernel], str]:
    _show(lambda: program)
    lowered = lower(program, hardware)
    _show(lambda: "\n".join(map(Printer().kernel, lowered.kernels)))
    kernels = {f"{symbol}_{number}": kernel for number, kernel in enumerate(lowered.kernels)}
    text = llvm_module(kernels, hardware) if isinstance(hardware, Cpu) else c_module(kernels, hardware)
    _show(lambda: text)
    return lowered, kernels, text


def _compiled(text: str, hardware: Hardware, assembly: bool = False) -> bytes:
    if isinstance(hardware, Cpu):
        return compile_llvm(text, hardware, assembly)
    # The drivers of OpenCL and WebGPU compile source when they load it.
    return compile_cuda(text, hardware, assembly) if hardware.language is Language.CUDA else text.encode()


def compiler_version(hardware: Hardware) -> str:
    if isinstance(hardware, Cpu):
        return str(llvmlite.__version__)
    return nvrtc_version() if hardware.language is Language.CUDA else ""


def _launch(symbol: str, kernel: Kernel, hardware: Hardware) -> Launch:
    threads = greatest(kernel.thread.extent) if kernel.thread else 1
    shape = kernel.item.extent, threads, kernel.shared_bytes, kernel.cluster
    launch = Launch(symbol, kernel.parameters, kernel.sizes, *shape, kernel.tensor_maps, kernel.overlapped)
    if isinstance(hardware, Cpu):
        return replace(launch, wave=kernel.wave)
    if hardware.language is not Language.WGSL:
        return launch
    return replace(launch, bindings=bindings(kernel.parameters, stored_to(kernel), hardware), turns=turns(kernel.body))


def source(program: Program, target: Target) -> str:
    return _printed(program, target.hardware, "kernel")[2]


def assembly(program: Program, target: Target) -> str:
    return _compiled(source(program, target), target.hardware, assembly=True).decode()


def build(program: Program, target: Target, symbol: str = "kernel") -> Artifact:
    """`symbol` starts the names of the functions, and must be an identifier."""
    lowered, kernels, text = _printed(program, target.hardware, symbol)
    launches = tuple(_launch(name, kernel, target.hardware) for name, kernel in kernels.items())
    return Artifact(_compiled(text, target.hardware), text, launches, lowered.prepared, lowered.workspace)
