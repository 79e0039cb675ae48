"""Loads machine code into this process: kernels, and the generated thread pool that runs them."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable, Iterable
from typing import Any

from kernsmith.ir.errors import Error
from kernsmith.runtime import system
from kernsmith.runtime.records import SPIN_NANOSECONDS, Pool, Share
from kernsmith.targets.llvm import compile_llvm, llvm_binding
from kernsmith.targets.local_cpu import local_cpu, usable_threads

_pools: dict[int, int] = {}


class Linker:
    """Object files linked into this process. Their memory is freed with the linker."""

    def __init__(self) -> None:
        self._jit = _llvm_with_libraries().create_lljit_compiler(use_jit_link=True, suppress_errors=True)
        self._libraries: list[Any] = []

    def link(self, code: bytes, symbols: Iterable[str]) -> dict[str, int]:
        """The address of each symbol."""
        symbols = set(symbols)
        builder = llvm_binding().JITLibraryBuilder().add_object_img(code).add_current_process()
        for symbol in symbols:
            builder.export_symbol(symbol)
        try:
            library = builder.link(self._jit, f"library{len(self._libraries)}")
        except RuntimeError as error:
            raise Error(f"cannot link a kernel: {error}") from None
        self._libraries.append(library)
        return {symbol: library[symbol] for symbol in symbols}

    def keep_for_ever(self) -> None:
        for handle in (*self._libraries, self._jit):
            handle.detach()


@functools.cache
def _llvm_with_libraries() -> Any:
    for library in system.LIBRARIES:
        llvm_binding().load_library_permanently(library)
    return llvm_binding()


@functools.cache
def native_functions() -> dict[str, int]:
    """The addresses of the pool's `run`, and of `run_arrays`, which Python calls as a built-in function."""
    from kernsmith.runtime.pool_code import run
    from kernsmith.runtime.repeats_code import run_arrays
    from kernsmith.runtime.words import Code

    code, linker = Code(local_cpu().triple), Linker()
    names = [code.define(body, exported_as=body.__name__).name for body in (run, run_arrays)]
    addresses = linker.link(compile_llvm(str(code.module), local_cpu()), names)
    linker.keep_for_ever()
    return addresses


def native_run() -> Callable[[int], int]:
    """The pool's `run`, which takes the address of a `Call` and releases the interpreter's lock while it works."""
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(native_functions()["run"])


def pool_address(threads: int) -> int:
    """The pool that all executables with this many threads share. Its workers start when first needed."""
    if threads not in _pools:
        address = system.immortal_memory(_pool_bytes(threads))
        # With more threads than cores, a spinning worker would only keep a working one waiting.
        spin = SPIN_NANOSECONDS if threads <= usable_threads() else 0
        pool = Pool.from_address(address)
        pool.threads, pool.spin_nanoseconds = threads, spin
        _pools.setdefault(threads, address)
    return _pools[threads]


def _pool_bytes(threads: int) -> int:
    return ctypes.sizeof(Pool) + threads * ctypes.sizeof(Share)


def _forget_workers() -> None:
    for threads, address in _pools.items():
        ctypes.memset(address + Pool.started.offset, 0, _pool_bytes(threads) - Pool.started.offset)


os.register_at_fork(after_in_child=_forget_workers)
