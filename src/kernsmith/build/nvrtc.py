"""Compiles CUDA source with NVRTC, which needs no device."""

from __future__ import annotations

from typing import Any

from kernsmith.ir.errors import CompilerError, Error, missing_extra
from kernsmith.targets.hardware import Gpu


def nvrtc_version() -> str:
    """Raises `Error` if NVRTC is not installed."""
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError):
        raise Error(missing_extra("CUDA", "cuda")) from None
    return f"{major}.{minor}"


def compile_cuda(text: str, gpu: Gpu, assembly: bool = False) -> bytes:
    """A cubin, or PTX."""
    nvrtc_version()
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernels.cu", 0, [], [])

    def fetched(what: str) -> bytes:
        _, size = getattr(nvrtc, f"nvrtcGet{what}Size")(program)
        content = bytes(int(size))
        getattr(nvrtc, f"nvrtcGet{what}")(program, content)
        return content

    # Hopper's own instructions are only in the form of its architecture that later ones do not inherit.
    options: list[Any] = [f"--gpu-architecture=sm_{gpu.architecture}{'a' * (gpu.architecture == 90)}".encode()]
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if failed:
            log = fetched("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise CompilerError(f"NVRTC refused a kernel ({failed.name}): {log.strip()}")
        return fetched("PTX").rstrip(b"\0") if assembly else fetched("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(program)
