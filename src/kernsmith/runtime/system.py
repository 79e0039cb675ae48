"""Every operating-system call that the CPU runtime makes, from Python and from generated code. Linux for now."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os

from kernsmith.ir.errors import Error

PAGE = mmap.PAGESIZE
HUGE_PAGE = 2 << 20

# Kernels call the first for rare functions, and the second to convert half types where no instruction does.
LIBRARIES = ("libm.so.6", "libgcc_s.so.1")

_MAP_NORESERVE = 0x4000
_FUTEX_CALL = {"x86_64": 202, "aarch64": 98}
_RELAX = {
    "x86_64": ("@llvm.x86.sse2.pause()", "@llvm.x86.sse2.pause()"),
    "aarch64": ("@llvm.aarch64.hint(i32)", "@llvm.aarch64.hint(i32 1)"),
}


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


def primitives(architecture: str) -> str:
    """LLVM text of the functions that the thread pool stands on."""
    declaration, hint = _RELAX[architecture]
    return f"""
declare i64 @syscall(i64, ...)
declare i32 @clock_gettime(i32, ptr)
declare i32 @sched_yield()
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare void {declaration}

define internal i64 @nanoseconds() {{
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 1, ptr %time)  ; CLOCK_MONOTONIC
  %seconds = load i64, ptr %time
  %rest.at = getelementptr i64, ptr %time, i64 1
  %rest = load i64, ptr %rest.at
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %rest
  ret i64 %now
}}

define internal void @relax() {{
  call void {hint}
  ret void
}}

define internal void @yield() {{
  call i32 @sched_yield()
  ret void
}}

define internal void @sleep_while_set(ptr %flag) {{
  call i64 (i64, ...) @syscall(i64 {_FUTEX_CALL[architecture]}, ptr %flag, i64 128, i64 1, ptr null)  ; WAIT_PRIVATE
  ret void
}}

define internal void @wake_all(ptr %flag) {{
  call i64 (i64, ...) @syscall(i64 {_FUTEX_CALL[architecture]}, ptr %flag, i64 129, i64 2147483647)  ; WAKE_PRIVATE
  ret void
}}

define internal void @start_thread(ptr %function, ptr %argument) {{
  %thread = alloca i64
  call i32 @pthread_create(ptr %thread, ptr null, ptr %function, ptr %argument)
  ret void
}}
"""
