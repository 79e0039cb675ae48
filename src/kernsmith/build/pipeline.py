"""Runs a program through lowering, its target's printer and its target's compiler."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from kernsmith.emit.llvm import llvm_module
from kernsmith.ir.artifact import Artifact, Launch
from kernsmith.ir.kernel import Kernel
from kernsmith.ir.printer import Printer
from kernsmith.ir.program import Program
from kernsmith.lower import Lowered, lower
from kernsmith.targets import Target
from kernsmith.targets.hardware import Cpu, Hardware
from kernsmith.targets.llvm import compile_llvm


def _show(form: Callable[[], object]) -> None:
    if os.environ.get("KERNSMITH_DEBUG") == "1":
        print(form(), end="\n\n", file=sys.stderr)


def _printed(program: Program, hardware: Hardware, symbol: str) -> tuple[Lowered, dict[str, Kernel], str]:
    _show(lambda: program)
    lowered = lower(program, hardware)
    _show(lambda: "\n".join(map(Printer().kernel, lowered.kernels)))
    kernels = {f"{symbol}_{number}": kernel for number, kernel in enumerate(lowered.kernels)}
    assert isinstance(hardware, Cpu)
    text = llvm_module(kernels, hardware)
    _show(lambda: text)
    return lowered, kernels, text


def _compiled(text: str, hardware: Hardware, assembly: bool = False) -> bytes:
    assert isinstance(hardware, Cpu)
    return compile_llvm(text, hardware, assembly)


def source(program: Program, target: Target) -> str:
    return _printed(program, target.hardware, "kernel")[2]


def assembly(program: Program, target: Target) -> str:
    return _compiled(source(program, target), target.hardware, assembly=True).decode()


def build(program: Program, target: Target, symbol: str = "kernel") -> Artifact:
    """`symbol` starts the names of the functions, and must be an identifier."""
    lowered, kernels, text = _printed(program, target.hardware, symbol)
    launches = tuple(
        Launch(name, kernel.parameters, kernel.sizes, kernel.item.extent, shared_bytes=kernel.shared_bytes)
        for name, kernel in kernels.items()
    )
    return Artifact(_compiled(text, target.hardware), text, launches, lowered.prepared, lowered.workspace)
