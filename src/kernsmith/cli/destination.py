"""What `-o` can name, and how each kind is checked beforehand and written."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import kernsmith as ks
from kernsmith.ir.errors import Error
from kernsmith.runtime.files import check_writable, checked_path
from kernsmith.targets.hardware import Cpu


@dataclass(frozen=True)
class Destination:
    """A `.ksx` file."""

    path: Path

    def spec(self, given: str | None) -> str:
        """The target that `--target` means here."""
        return "cpu" if given is None else given

    def check(self, target: ks.Target) -> None:
        """Refuse what could not be written, before any long work."""
        check_writable(self.path)

    def write(self, executable: ks.Executable) -> None:
        executable.save(self.path)

    def bytes(self) -> int:
        return self.path.stat().st_size

    def __str__(self) -> str:
        return str(self.path)


class _Library(Destination):
    def check(self, target: ks.Target) -> None:
        from kernsmith.export.library import check_library

        host = target.host and target.host.hardware
        check_library(self.path, target.hardware, host if isinstance(host, Cpu) else None)

    def write(self, executable: ks.Executable) -> None:
        ks.export_library(executable, self.path)

    def __str__(self) -> str:
        return f"{self.path} and {self.path.with_suffix('.h')}"


class _WebFolder(Destination):
    def spec(self, given: str | None) -> str:
        from kernsmith.export.web import web_target

        return web_target(given)

    def check(self, target: ks.Target) -> None:
        from kernsmith.export.web import DESCRIPTION

        if self.path.exists() and not self.path.is_dir():
            raise Error(f"cannot write {self}: it exists and is not a folder")
        check_writable(self.path / DESCRIPTION if self.path.exists() else self.path)

    def write(self, executable: ks.Executable) -> None:
        from kernsmith.export.web import export_web

        export_web(executable.plan, self.path)

    def bytes(self) -> int:
        return sum(file.stat().st_size for file in self.path.glob("kernsmith[.-]*"))

    def __str__(self) -> str:
        return f"{self.path}{os.sep}"


def destination_at(text: str) -> Destination:
    path = checked_path(text)
    if text.endswith(os.sep) or (text and path.is_dir() and path.suffix not in (".ksx", ".so")):
        return _WebFolder(path)
    if path.suffix not in (".ksx", ".so"):
        raise Error(f"cannot write {text}: end the name in .ksx, in .so for a shared library, or in / for the web")
    return _Library(path) if path.suffix == ".so" else Destination(path)
