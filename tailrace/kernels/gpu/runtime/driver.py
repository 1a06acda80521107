"""The CUDA driver: its errors, and compiled kernels on a card."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cuda

from tailrace.kernels.gpu.runtime import compiler
from tailrace.registry import Error
from tailrace.registry.errors import DeviceError, LimitError

LOADED_KERNELS = 2048  # that no program uses any more
CONDITIONAL_NODES_VERSION = 12080  # switches came last
OVERLAPPED_LAUNCH_ARCHITECTURE = 90
_OWNER = os.getpid()  # this module is imported just before the first use of a GPU


def check_process() -> None:
    if os.getpid() != _OWNER:
        raise DeviceError(
            "CUDA does not work after a fork from a process that has used the GPU;"
            ' start workers with "spawn", or open the first GPU session after the fork'
        )


def failure(problem: object) -> Error:
    check_process()
    if isinstance(problem, MemoryError) or problem is cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        return LimitError(f"out of memory on the GPU: {getattr(problem, 'name', problem)}")
    return DeviceError(f"the GPU failed: {getattr(problem, 'name', problem)}")


def checked(returned: tuple[Any, ...]) -> Any:
    """The first thing that a call of the driver gives back after its status."""
    if returned[0]:
        raise failure(returned[0])
    return returned[1] if len(returned) > 1 else None


def release_with(owner: object, release: Callable[[Any], Any], handle: Any) -> None:
    weakref.finalize(owner, release, handle).atexit = False  # the driver may be gone by then


class Card:
    """One for each GPU, shared by all sessions. It is made and used while its GPU is the current one."""

    def __init__(self, index: int) -> None:
        self.index = index
        device, attribute = checked(cuda.cuDeviceGet(index)), cuda.CUdevice_attribute
        major = attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
        minor = attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
        tens, units = (checked(cuda.cuDeviceGetAttribute(part, device)) for part in (major, minor))
        self.architecture = 10 * tens + units
        self.context = checked(cuda.cuDevicePrimaryCtxRetain(device))
        self.conditional_nodes = checked(cuda.cuDriverGetVersion()) >= CONDITIONAL_NODES_VERSION
        self.overlaps_launches = (
            self.conditional_nodes and self.architecture >= OVERLAPPED_LAUNCH_ARCHITECTURE
        )
        self.module = functools.lru_cache(LOADED_KERNELS)(self._module)

    def _module(self, name: str, text: str) -> Module:
        cubin = compiler.compiled(name, text, self.architecture)
        checked(cuda.cuCtxPushCurrent(self.context))  # several threads compile at once
        try:
            return Module(name, cubin)
        finally:
            cuda.cuCtxPopCurrent()


class Module:
    def __init__(self, name: str, cubin: bytes) -> None:
        handle = checked(cuda.cuModuleLoadData(cubin))
        release_with(self, cuda.cuModuleUnload, handle)
        self.function = checked(cuda.cuModuleGetFunction(handle, name.encode()))
        self._shared = 0

    def allow_shared(self, nbytes: int) -> None:
        if nbytes > self._shared:
            limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(cuda.cuFuncSetAttribute(self.function, limit, nbytes))
            self._shared = nbytes


card = functools.cache(Card)
