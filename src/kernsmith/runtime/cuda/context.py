"""A CUDA device's primary context, which torch uses too, and the driver's objects that live in it."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from kernsmith.runtime.memory import Array
from kernsmith.targets.local_gpu import cuda_device, cuda_driver, cuda_result


class Context:
    """Entering it makes it the calling thread's current context; leaving puts back the one before."""

    def __init__(self, number: int) -> None:
        self.driver = cuda_driver()
        self.number = number
        self.device = cuda_device(number)
        self._handle = cuda_result(self.driver.cuDevicePrimaryCtxRetain(self.device))

    def __enter__(self) -> None:
        cuda_result(self.driver.cuCtxPushCurrent(self._handle))

    def __exit__(self, *exception: object) -> None:
        self.driver.cuCtxPopCurrent()

    def release_with(self, owner: object, release: Callable[[Any], Any], handle: Any) -> Any:
        """The handle, which is released when its owner is dropped."""
        weakref.finalize(owner, self._release, release, handle).atexit = False
        return handle

    def _release(self, release: Callable[[Any], Any], handle: Any) -> None:
        # After a kernel's fault or a fork every call fails, and nothing is left to release.
        if not self.driver.cuCtxPushCurrent(self._handle)[0]:
            release(handle)
            self.driver.cuCtxPopCurrent()

    def stream(self, owner: object) -> int:
        handle = cuda_result(self.driver.cuStreamCreate(self.driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        return int(self.release_with(owner, self.driver.cuStreamDestroy, handle))

    def event(self, owner: object) -> Any:
        return self.release_with(owner, self.driver.cuEventDestroy, cuda_result(self.driver.cuEventCreate(0)))


@functools.cache
def primary_context(number: int) -> Context:
    return Context(number)


class DeviceMemory:
    def __init__(self, context: Context, size: int) -> None:
        self.size = size
        pointer = cuda_result(context.driver.cuMemAlloc(max(size, 1)))
        self.address = int(context.release_with(self, context.driver.cuMemFree, pointer))


class PinnedMemory:
    """Host memory that the device copies to and from while the host goes on. `bytes` must not outlive it."""

    def __init__(self, context: Context, size: int) -> None:
        self.size = size
        pointer = cuda_result(context.driver.cuMemHostAlloc(max(size, 1), 0))
        self.address = int(context.release_with(self, context.driver.cuMemFreeHost, pointer))
        self.bytes: Array = np.ctypeslib.as_array((ctypes.c_uint8 * max(size, 1)).from_address(self.address))
