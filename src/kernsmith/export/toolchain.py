"""Links object files for Linux or Android, with no system linker and none of the device's files."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from subprocess import PIPE
from typing import IO, NamedTuple

from kernsmith.ir.errors import CompilerError, Error, missing_extra
from kernsmith.runtime.words import Code
from kernsmith.targets.hardware import Cpu
from kernsmith.targets.llvm import compile_llvm
from kernsmith.targets.processors import architecture_of, named_cpu

PAGE = 16 << 10  # Segments aligned to this load with pages of 4 KiB, and with the 16 KiB of newer phones and boards.

_HALF_CONVERSION = re.compile(rb"__(?:extend|trunc)[hbsd]f[hbsd]f2")


class System(NamedTuple):
    """Where a system keeps what generated code calls."""

    libraries: tuple[str, ...]
    half_conversions: str  # The library that converts half types where no instruction does, if there is one.
    loaders: dict[str, str]  # By architecture.


SYSTEMS = {
    # Before version 2.34, glibc keeps threads and `dlopen` in libraries of their own.
    "gnu": System(
        ("libc.so.6", "libm.so.6", "libpthread.so.0", "libdl.so.2"),
        "libgcc_s.so.1",
        {"x86_64": "/lib64/ld-linux-x86-64.so.2", "aarch64": "/lib/ld-linux-aarch64.so.1"},
    ),
    "android": System(
        ("libc.so", "libm.so", "libdl.so"), "", dict.fromkeys(("x86_64", "aarch64"), "/system/bin/linker64")
    ),
}


def system_of(triple: str) -> System:
    if (found := re.fullmatch(r"\w+(?:-\w+)?-linux(?:-(gnu|android)\d*)?", triple)) is None:
        raise Error(f"cannot link for {triple}: the triple must end in -linux-gnu or -linux-android")
    return SYSTEMS[found[1] or "gnu"]


def baseline(triple: str) -> Cpu:
    """The least processor of an architecture. The code that looks for missing features must not need them."""
    return named_cpu(triple, {"x86_64": "x86-64", "aarch64": "generic"}[architecture_of(triple)], 1)


def compiled(code: Code, triple: str) -> bytes:
    return compile_llvm(str(code.module), baseline(triple))


@functools.cache
def linker_path() -> Path:
    if (package := importlib.util.find_spec("ziglang")) is None or package.origin is None:
        raise Error(missing_extra("linking", "cross"))
    return Path(package.origin).with_name("zig")


def path_of(file: IO[bytes]) -> str:
    """A name by which the linker can open a file that has none. A process that is killed leaves no such file behind."""
    return f"{os.path.realpath('/proc/self')}/fd/{file.fileno()}"


class Linker:
    """A process that starts at once, and links one thing. Starting is most of the time that a small link takes."""

    def __init__(self) -> None:
        command = [str(linker_path()), "ld.lld", "--threads=1", "--output=-", "@/dev/stdin"]
        self._process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE)

    def shared_library(self, triple: str, objects: Sequence[bytes], *options: str | bytes) -> bytes:
        """With an `--output` among the options, the result is empty."""
        return self._link(triple, objects, "-shared", "-Bsymbolic", *options)

    def program(self, triple: str, code: bytes, entry: str) -> bytes:
        loader = system_of(triple).loaders[architecture_of(triple)]
        # Only a shared library may leave symbols to the loader unasked.
        options = "-pie", f"--entry={entry}", f"--dynamic-linker={loader}", "--unresolved-symbols=ignore-all"
        return self._link(triple, [code], *options)

    def close(self) -> None:
        with self._process:
            self._process.kill()

    def _link(self, triple: str, objects: Sequence[bytes], *options: str | bytes) -> bytes:
        with closing(self):
            stubs = [_stub(triple, library) for library in _libraries(triple, objects)]
            pages = f"-zmax-page-size={PAGE}", f"-zcommon-page-size={PAGE}"
            inputs: list[str | bytes] = ["--whole-archive", _archive(objects), "--no-whole-archive", *stubs]
            return self.run(*inputs, *pages, "-znow", "-znoexecstack", "--eh-frame-hdr", *options)

    def run(self, *arguments: str | bytes) -> bytes:
        """Bytes stand for the path of a file that holds them."""
        words = []
        with ExitStack() as files:
            for argument in arguments:
                if isinstance(argument, bytes):
                    file = files.enter_context(open(os.memfd_create("input"), "wb"))
                    file.write(argument)
                    file.flush()
                    argument = path_of(file)
                words.append('"' + re.sub(r'["\\]', r"\\\g<0>", argument) + '"')
            output, messages = self._process.communicate(os.fsencode(" ".join(words)))
        if self._process.returncode:
            raise CompilerError(f"the linker failed: {messages.decode(errors='replace').strip()}")
        return output


def _archive(objects: Sequence[bytes]) -> bytes:
    """In `ar`'s format. A model may have more kernels than a process may have open files."""
    parts = [b"!<arch>\n"]
    for number, code in enumerate(objects):
        header = f"{f'{number}.o/':16}{0:<12}{0:<6}{0:<6}{644:<8}{len(code):<10}`\n"
        parts += [header.encode(), code, b"\n" * (len(code) % 2)]
    return b"".join(parts)


def _libraries(triple: str, objects: Sequence[bytes]) -> tuple[str, ...]:
    system = system_of(triple)
    if not any(map(_HALF_CONVERSION.search, objects)):
        return system.libraries
    if not system.half_conversions:
        raise Error(
            f"the model converts a half type in a way that {triple} has no instruction for: "
            "name a newer processor with -mcpu, or convert through float32"
        )
    return *system.libraries, system.half_conversions


@functools.cache
def _stub(triple: str, library: str) -> bytes:
    """An empty library. That is enough to be asked for by name, and the device's loader finds the functions."""
    return Linker().run(compiled(Code(triple), triple), "-shared", f"--soname={library}")
