"""Every operating-system call that the CPU runtime makes, from Python and from generated code. Linux for now."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import platform
from typing import TYPE_CHECKING

from kernsmith.ir.errors import Error

if TYPE_CHECKING:
    from kernsmith.runtime.words import Code, Word

PAGE = mmap.PAGESIZE
HUGE_PAGE = 2 << 20

# Kernels call the first for rare functions, and the second to convert half types where no instruction does.
LIBRARIES = ("libm.so.6", "libgcc_s.so.1")

_MAP_NORESERVE = 0x4000
_FUTEX_CALL = {"x86_64": 202, "aarch64": 98}
_FUTEX_WAIT_PRIVATE, _FUTEX_WAKE_PRIVATE = 128, 129
_CLOCK_MONOTONIC = 1
_RELAX = {"x86_64": "pause", "aarch64": "yield"}


@functools.cache
def physical_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * PAGE


def pages(size: int) -> mmap.mmap:
    """Zeroed memory that costs nothing until touched, and that a forked child does not share."""
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    except (OSError, OverflowError) as error:
        raise Error(f"cannot reserve {size:,} bytes of memory ({error}): lower the sizes or their bounds") from None
    if size >= HUGE_PAGE:
        # Only advice: a kernel without huge pages refuses it, and nothing is lost.
        _libc().madvise(ctypes.byref(ctypes.c_char.from_buffer(memory)), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return memory


def protect(address: int, size: int, readable: bool) -> None:
    """Make a write to these pages fault, and a read too unless they stay readable."""
    if _libc().mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.PROT_READ if readable else 0):
        raise Error(f"cannot protect memory: {os.strerror(ctypes.get_errno())}")


def immortal_memory(size: int) -> int:
    """The address of zeroed pages that outlive the interpreter, as native threads do."""
    allocate = _libc().valloc
    allocate.restype = ctypes.c_void_p
    address: int = allocate(ctypes.c_size_t(size))
    ctypes.memset(address, 0, size)
    return address


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def nanoseconds(code: Code) -> Word:
    time = code.variable(0, words=2).address
    code.library("clock_gettime", _CLOCK_MONOTONIC, time)
    return time.load() * 10**9 + time.item(1).load()


def relax(code: Code) -> None:
    """Tell the processor that this is a loop that only waits."""
    code.instruction(_RELAX[platform.machine()])


def yield_core(code: Code) -> None:
    code.library("sched_yield")


def sleep_while_set(code: Code, flag: Word) -> None:
    # A futex is the low half of the word, which comes first on these little-endian processors.
    code.library("syscall", _FUTEX_CALL[platform.machine()], flag, _FUTEX_WAIT_PRIVATE, 1, 0)


def wake_all(code: Code, flag: Word) -> None:
    code.library("syscall", _FUTEX_CALL[platform.machine()], flag, _FUTEX_WAKE_PRIVATE, 2**31 - 1, 0)


def start_thread(code: Code, function: Word, argument: Word) -> None:
    code.library("pthread_create", code.variable(0).address, 0, function, argument)
