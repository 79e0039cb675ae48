"""`export_library`: an executable as a shared library and a C header."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from kernsmith.export import toolchain
from kernsmith.export.engine import engine_for
from kernsmith.export.entry_points import WEIGHTS, EntryPoints
from kernsmith.export.header import header, identifier
from kernsmith.ir.errors import Error
from kernsmith.runtime import Executable
from kernsmith.runtime.files import check_writable, checked_path, written_whole
from kernsmith.runtime.memory import bytes_of, packed
from kernsmith.runtime.words import Code
from kernsmith.targets.hardware import Cpu, Hardware
from kernsmith.targets.local_cpu import local_cpu
from kernsmith.targets.processors import CACHE_LINE

# The weights come last, so that however large they are, all else stays within reach of the code.
_LAYOUT = """
SECTIONS {{ .weights ALIGN({page}) : {{ {weights} = .; "{file}"(.data) BYTE(0) }} }} INSERT AFTER .bss;
VERSION {{ {{ global: {prefix}_*; local: *; }}; }}
"""


def export_library(executable: Executable, path: str | os.PathLike[str]) -> None:
    """Write `NAME.so`, which holds the code and the weights and needs no Python, and `NAME.h` beside it.

    Names in C start with `ks_NAME`, less a leading "lib". An OpenCL library is for its target's `host`, or else for
    this machine.
    """
    if not isinstance(executable, Executable):
        raise Error(f"export_library takes what ks.compile or ks.load gives, not a {type(executable).__name__}")
    plan, path = executable.plan, checked_path(path)
    triple = check_library(path, plan.hardware, plan.host)
    prefix = f"ks_{identifier(path.stem.removeprefix('lib')) or 'model'}"
    offsets, _ = packed([constant.nbytes for constant in plan.constants], CACHE_LINE)
    code = Code(triple)
    EntryPoints(plan, offsets).define(code, prefix)
    objects = [toolchain.compiled(code, triple)]
    if isinstance(plan.hardware, Cpu):
        objects += [kernel.code for kernel in plan.kernels]
    hardware = plan.hardware.model if isinstance(plan.hardware, Cpu) else f"OpenCL on {plan.hardware.name}"

    with written_whole(path.with_suffix(".h")) as text, written_whole(path) as library:
        text.write_text(header(plan, prefix, f"{hardware}, {triple}"))
        with tempfile.TemporaryFile(dir=library.parent) as weights:
            for offset, constant in zip(offsets, plan.constants, strict=True):
                weights.seek(offset)
                weights.write(bytes_of(constant).data)
            weights.flush()
            file = toolchain.path_of(weights)
            script = _LAYOUT.format(page=toolchain.PAGE, weights=WEIGHTS, file=file, prefix=prefix).encode()
            names = f"--soname={path.name}", f"--output={library}"
            toolchain.Linker().shared_library(triple, objects, "--script", script, *names, "--format=binary", file)


def check_library(path: Path, hardware: Hardware, host: Cpu | None) -> str:
    """Refuse a library that cannot be made, before any long work. Gives the triple of one that can."""
    if path.suffix != ".so":
        raise Error(f"cannot write {path}: the name of a shared library ends in .so")
    for each in (path, path.with_suffix(".h")):
        check_writable(each)
    engine_for(hardware)
    toolchain.linker_path()
    triple = (hardware if isinstance(hardware, Cpu) else host or local_cpu()).triple
    toolchain.system_of(triple)
    return triple
