"""An NVIDIA GPU, as a session uses it. Work goes to CuPy's current stream."""

from __future__ import annotations

import contextlib
import functools
import importlib
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tailrace.kernels import gpu
from tailrace.kernels.gpu.copy import copy
from tailrace.kernels.gpu.fusion import fuse
from tailrace.kernels.gpu.grids import bucket
from tailrace.kernels.native import Item, Program, Workspace
from tailrace.registry import Array, DType, Ints
from tailrace.registry.dtypes import PLAIN
from tailrace.registry.errors import DeviceError
from tailrace.system import usable_cores

try:
    import cupy

    from tailrace.kernels.gpu.runtime import driver
    from tailrace.kernels.gpu.runtime.loans import Loans
    from tailrace.kernels.gpu.runtime.program import GpuProgram
    from tailrace.kernels.gpu.runtime.workspace import CUDA_ERRORS, GpuWorkspace
except ImportError as problem:
    raise DeviceError(
        f"the GPU needs CuPy and cuda-bindings, but {problem.name or 'CuPy'} cannot be imported;"
        ' install "tailrace[gpu-cuda13]", or "tailrace[gpu-cuda12]" for an older driver'
    ) from problem

PINNED_BYTES = 64 << 20  # a larger array is not staged in pinned memory, which CuPy would keep for good
INLINE_BYTES = 64 << 10  # up to here, the driver takes the bytes along with the command
DLPACK_CUDA, DLPACK_MANAGED = 2, 13


class GpuDevice:
    kind = "gpu"
    xp: Any = cupy
    narrow_activations = True
    bucket, copy, fuse = staticmethod(bucket), staticmethod(copy), staticmethod(fuse)

    def __init__(self, index: int = 0, threads: int | None = None, precision: str = "float32") -> None:
        self.index, self.precision = index, precision
        self.threads = threads or usable_cores()
        driver.check_process()
        try:
            count = cupy.cuda.runtime.getDeviceCount()
        except CUDA_ERRORS as problem:
            raise DeviceError(f"there is no usable NVIDIA GPU: {problem}") from None
        if index >= count:
            raise DeviceError(f"there is no gpu:{index}; this machine has {count}, counted from gpu:0")
        with self.active():
            self.card = driver.card(index)
        self.architecture = self.card.architecture
        self._loans = Loans()

    def __reduce__(self) -> tuple[Any, ...]:
        return GpuDevice, (self.index, self.threads, self.precision)

    def enable_native(self) -> None:
        _import_kernels()

    def holds(self, value: Any) -> bool:
        return isinstance(value, cupy.ndarray) and value.data.device_id == self.index

    def upload(self, value: Any) -> Array:
        if self.holds(value):
            return value
        with self.active():
            if isinstance(value, cupy.ndarray):
                return cupy.asarray(value)
            if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
                if value.__dlpack_device__()[0] in (DLPACK_CUDA, DLPACK_MANAGED):
                    return self._loans.borrow(value)
                value = np.from_dlpack(value)
            value = np.asarray(value, order="C")
            if 0 < value.nbytes <= INLINE_BYTES and value.flags.writeable and value.dtype in PLAIN:
                array = cupy.ndarray(value.shape, value.dtype)
                array.data.copy_from_host_async(value.ctypes.data, value.nbytes)
                return array
            if value.nbytes <= PINNED_BYTES:
                # What cannot be written is a constant, which a run on any stream may read next.
                # CuPy would take a scalar for a number to fill with, and lose the sign of a zero.
                flat = cupy.asarray(value.reshape(-1), blocking=not value.flags.writeable)
                return flat.reshape(value.shape)
            array = cupy.empty(value.shape, value.dtype)
            array.set(value)
            cupy.cuda.get_current_stream().synchronize()
            return array

    def download(self, array: Array) -> np.ndarray:
        with self.active():
            return array.get()

    def empty(self, shape: Ints, dtype: DType) -> Array:
        try:
            if cupy.cuda.runtime.getDevice() == self.index:
                return cupy.ndarray(shape, dtype)
            with cupy.cuda.Device(self.index):
                return cupy.ndarray(shape, dtype)
        except CUDA_ERRORS as problem:
            raise driver.failure(problem) from None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        driver.check_process()
        try:
            with cupy.cuda.Device(self.index):
                yield
        except CUDA_ERRORS as problem:
            raise driver.failure(problem) from None

    def workspace(self) -> Workspace:
        with self.active():
            return GpuWorkspace(self)

    def load(self, items: Sequence[Item], budget: int = sys.maxsize) -> Program:
        with self.active():
            program = GpuProgram(items, self.card, self.threads, budget)
            cupy.cuda.get_current_stream().synchronize()  # any stream may use its constants next
        return program  # type: ignore[return-value]


@functools.cache
def _import_kernels() -> None:
    for module in pkgutil.iter_modules(gpu.__path__):
        importlib.import_module(f"{gpu.__name__}.{module.name}")
