"""Runs a program through lowering, its target's printer and its target's compiler."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from kernsmith.build.nvrtc import compile_cuda
from kernsmith.emit.c import c_module
from kernsmith.emit.llvm import llvm_module
from kernsmith.ir.artifact import Artifact, Launch
from kernsmith.ir.kernel import Kernel
from kernsmith.ir.printer import Printer
from kernsmith.ir.program import Program
from kernsmith.ir.size import greatest
from kernsmith.lower import Lowered, lower
from kernsmith.targets import Target
from kernsmith.targets.hardware import Cpu, Hardware, Language
from kernsmith.targets.llvm import compile_llvm


def _show(form: Callable[[], object]) -> None:
    if os.environ.get("KERNSMITH_DEBUG") == "1":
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
    # An OpenCL driver compiles source when it loads it.
    return compile_cuda(text, hardware, assembly) if hardware.language is Language.CUDA else text.encode()


def _launch(symbol: str, kernel: Kernel) -> Launch:
    threads = greatest(kernel.thread.extent) if kernel.thread else 1
    shape = kernel.item.extent, threads, kernel.shared_bytes, kernel.cluster
    return Launch(symbol, kernel.parameters, kernel.sizes, *shape, kernel.tensor_maps, kernel.overlapped)


def source(program: Program, target: Target) -> str:
    return _printed(program, target.hardware, "kernel")[2]


def assembly(program: Program, target: Target) -> str:
    return _compiled(source(program, target), target.hardware, assembly=True).decode()


def build(program: Program, target: Target, symbol: str = "kernel") -> Artifact:
    """`symbol` starts the names of the functions, and must be an identifier."""
    lowered, kernels, text = _printed(program, target.hardware, symbol)
    launches = tuple(_launch(name, kernel) for name, kernel in kernels.items())
    return Artifact(_compiled(text, target.hardware), text, launches, lowered.prepared, lowered.workspace)
