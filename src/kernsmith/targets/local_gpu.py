"""Finds the GPUs of this machine through their drivers, and describes them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from typing import Any

from kernsmith.ir.errors import Error, missing_extra
from kernsmith.targets.hardware import Gpu, Language
from kernsmith.targets.local_cpu import usable_threads
from kernsmith.targets.processors import KIB, MIB
from kernsmith.targets.tags import nvidia_gpu, opencl_gpu, web_gpu

# Kinds of WebGPU adapter, fastest first, each with a guess at the processors that the API does not tell.
_ADAPTER_KINDS = {"DiscreteGPU": 64, "IntegratedGPU": 16, "Unknown": 16, "CPU": 0}


class NoDeviceError(Error):
    """The machine lacks a device of the kind asked for, or the library that talks to it."""


def cuda_result(result: tuple[Any, ...]) -> Any:
    """The value that a driver call gave back. A failure is raised."""
    if result[0]:
        raise Error(f"the CUDA driver reports {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


@functools.cache
def cuda_driver() -> Any:
    """The driver's API, initialised."""
    try:
        from cuda.bindings import driver
    except ImportError:
        raise NoDeviceError(missing_extra("CUDA", "cuda")) from None
    try:
        cuda_result(driver.cuInit(0))
    except (RuntimeError, OSError, Error) as error:
        raise NoDeviceError(f"no CUDA device was found ({str(error).splitlines()[0].rstrip(': ')})") from None
    return driver


def cuda_device(index: int = 0) -> Any:
    driver = cuda_driver()
    if not 0 <= index < (count := cuda_result(driver.cuDeviceGetCount())):
        raise NoDeviceError(f"there is no CUDA device {index}: this machine has {count}")
    return cuda_result(driver.cuDeviceGet(index))


def local_cuda(index: int = 0) -> Gpu:
    driver, device = cuda_driver(), cuda_device(index)

    def attribute(name: str) -> int:
        number = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(cuda_result(driver.cuDeviceGetAttribute(number, device)))

    return nvidia_gpu(
        name=cuda_result(driver.cuDeviceGetName(256, device)).split(b"\0")[0].decode(),
        architecture=10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
        processors=attribute("MULTIPROCESSOR_COUNT"),
        l2_bytes=attribute("L2_CACHE_SIZE"),
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
    )


def opencl_device(index: int = 0) -> Any:
    """Devices are numbered across all platforms, GPUs first."""
    try:
        import pyopencl as cl
    except ImportError:
        raise NoDeviceError(missing_extra("OpenCL", "opencl")) from None
    try:
        devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.Error as error:
        raise NoDeviceError(f"no OpenCL device was found ({error})") from None
    if not 0 <= index < len(devices):
        raise NoDeviceError(f"there is no OpenCL device {index}: this machine has {len(devices)}")
    return sorted(devices, key=lambda device: not device.type & cl.device_type.GPU)[index]


def local_opencl(index: int = 0) -> Gpu:
    return described_opencl(opencl_device(index))


def described_opencl(device: Any) -> Gpu:
    """`device` is pyopencl's, or anything with the same attributes."""
    # A CPU driver reports limits far beyond any GPU's, and schedules that reach them are only slow to compile.
    return opencl_gpu(
        name=device.name.strip(),
        processors=device.max_compute_units,
        threads=min(device.max_work_group_size, device.max_work_item_sizes[0], 1024),
        shared_bytes=min(device.local_mem_size, 64 * KIB),
        l2_bytes=device.global_mem_cache_size,
        float64="cl_khr_fp64" in device.extensions,
    )


@functools.cache
def webgpu_process() -> int:
    """Starts wgpu, and gives the process in which that was done."""
    try:
        from wgpu.backends.wgpu_native.extras import set_instance_extras
    except ImportError:
        raise NoDeviceError(missing_extra("WebGPU", "webgpu")) from None
    if "XDG_RUNTIME_DIR" not in os.environ:
        # Mesa's layer that orders devices would look for a display, and complain on the terminal.
        os.environ.setdefault("NODEVICE_SELECT", "1")
    # OpenGL is slow to start, and would list each device again. The caller may have started wgpu already.
    with contextlib.suppress(RuntimeError):
        set_instance_extras(backends=["Primary"])
    return os.getpid()


@functools.cache
def _webgpu_adapters() -> list[Any]:
    webgpu_process()
    import wgpu

    adapters = [each for each in wgpu.gpu.enumerate_adapters_sync() if "GL" not in each.info["backend_type"]]
    return sorted(adapters, key=lambda adapter: list(_ADAPTER_KINDS).index(adapter.info["adapter_type"]))


def webgpu_adapter(index: int = 0) -> Any:
    """Adapters are numbered with discrete GPUs first, and those that run on the processor last."""
    if not (adapters := _webgpu_adapters()):
        raise NoDeviceError("no WebGPU device was found (on Linux it needs a Vulkan driver, such as Mesa's)")
    if not 0 <= index < len(adapters):
        raise NoDeviceError(f"there is no WebGPU device {index}: this machine has {len(adapters)}")
    return adapters[index]


def local_webgpu(index: int = 0) -> Gpu:
    adapter = webgpu_adapter(index)
    limits = adapter.limits
    return web_gpu(
        name=adapter.info["device"].strip(),
        processors=_ADAPTER_KINDS[adapter.info["adapter_type"]] or usable_threads(),
        threads=min(limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"], 1024),
        shared_bytes=min(limits["max-compute-workgroup-storage-size"], 64 * KIB),
        bindings=min(limits["max-storage-buffers-per-shader-stage"], 64),
        binding_bytes=min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], 1024 * MIB),
        grid=min(limits["max-compute-workgroups-per-dimension"], 65535),
    )


LOCAL_GPUS = {Language.CUDA: local_cuda, Language.OPENCL: local_opencl, Language.WGSL: local_webgpu}


def likeliest_device(gpu: Gpu) -> int:
    """The number of the first local device that has this one's name, or else of the first of all."""
    try:
        return next(number for number in itertools.count() if LOCAL_GPUS[gpu.language](number).name == gpu.name)
    except NoDeviceError:
        return 0
