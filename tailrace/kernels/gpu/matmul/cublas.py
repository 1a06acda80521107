"""cuBLAS, called directly: CuPy refuses to call it while a stream is captured."""

from __future__ import annotations

import ctypes
import functools
import math
import threading
import weakref
from ctypes import c_int, c_int64, c_void_p
from typing import Any

import numpy as np

from tailrace.kernels.gpu.source import Library
from tailrace.kernels.native import Buffer, Step
from tailrace.registry import DType
from tailrace.registry.dtypes import (
    bfloat16,
    complex64,
    complex128,
    float16,
    float32,
    float64,
    uint8,
    widened,
)
from tailrace.registry.errors import DeviceError
from tailrace.registry.layout import Layout, merge_axes
from tailrace.registry.sizes import Int, provably, same, sym_max

# From cublas_api.h and library_types.h.
DATA_TYPES = {float32: 0, float64: 1, float16: 2, complex64: 4, complex128: 5, bfloat16: 14}
COMPUTE_32F, COMPUTE_64F, COMPUTE_32F_FAST_TF32 = 68, 70, 77
GEMM_DEFAULT = -1
DISALLOW_REDUCED_PRECISION_REDUCTION = 16

WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends from Hopper on

_MATRICES = c_void_p, c_int, c_int64, c_int64  # an address, a type, and the strides of lines and of matrices
_PRODUCT = *[c_int] * 2, *[c_int64] * 3, c_void_p, *_MATRICES * 2, c_void_p, *_MATRICES
PARAMETERS = {
    "cublasSetStream_v2": (c_void_p, c_void_p),
    "cublasSetWorkspace_v2": (c_void_p, c_void_p, c_int64),
    "cublasGemmStridedBatchedEx_64": (c_void_p, *_PRODUCT, c_int64, c_int, c_int),
}

_handles = threading.local()  # a handle serves one thread and one device


def gemm(step: Step, a: Buffer, b: Buffer, out: Buffer) -> None:
    """out = a @ b, for operands of one batch shape and any strides. The rows of `out` are contiguous.

    It may be float32 where they are halves.
    """
    (m, k), n = a.shape[-2:], b.shape[-1]
    a, b = (x if _operand(x.layout) else step.dense(x) for x in (a, b))
    compute = COMPUTE_64F if a.dtype in (float64, complex128) else COMPUTE_32F
    if a.dtype == float32 and step.device.precision == "tf32":
        compute = COMPUTE_32F_FAST_TF32
    # cuBLAS counts in columns, so it is asked for the transpose, b' a'.
    operands: Any = [_operand(x.layout) for x in (b, a, out)]
    call = functools.partial(_gemm, a.dtype, out.dtype, compute, [int(x[0]) for x in operands[:2]])
    library = Library("cublas gemm", call, reads=(0, 1), writes=(2, 3), prepare=_handle)
    strides = [stride for _, pitch, apart in operands for stride in (sym_max(pitch, 1), apart)]
    workspace = step.scratch(uint8, [WORKSPACE_BYTES])
    step.launch(library, b, a, out, workspace, math.prod(out.shape[:-2]), n, m, k, *strides)


def _operand(layout: Layout) -> tuple[bool, Int, Int] | None:
    """Whether its contiguous lines are columns, and the strides of lines and of matrices, if it has such."""
    (batch,) = merge_axes([Layout(layout.shape[:-2], layout.strides[:-2])])
    apart = 0 if same(batch.size, 1) else batch.strides[0]
    if layout.contiguous:
        return False, layout.shape[-1], apart
    if len(batch.shape) > 1 or not provably(apart >= 0):
        return None
    axes = list(zip(layout.shape[-2:], layout.strides[-2:]))
    for transposed, ((lines, pitch), (length, stride)) in ((False, axes), (True, axes[::-1])):
        if (same(stride, 1) or same(length, 1)) and (same(lines, 1) or provably(pitch >= length)):
            return transposed, length if same(lines, 1) else pitch, apart
    return None


def _gemm(dtype: DType, result: DType, compute: int, flips: list[int], stream: int, *words: int) -> None:
    a, b, out, workspace, batch, m, n, k, *strides = words
    handle, kind, (one, zero) = _handle(), DATA_TYPES[dtype], _factors(dtype)
    _call("cublasSetStream_v2", handle, stream)
    # Setting the stream forgets the workspace, and cuBLAS may not allocate one inside a graph's loop.
    _call("cublasSetWorkspace_v2", handle, workspace, WORKSPACE_BYTES)
    operands = a, kind, *strides[:2], b, kind, *strides[2:4]
    product = *flips, m, n, k, one, *operands, zero, out, DATA_TYPES[result], *strides[4:]
    _call("cublasGemmStridedBatchedEx_64", handle, *product, batch, compute, GEMM_DEFAULT)


@functools.cache
def _factors(dtype: DType) -> list[c_void_p]:
    """One and zero. Each pointer keeps its array alive."""
    return [np.array(n, widened(dtype)).ctypes.data_as(c_void_p) for n in (1, 0)]


def _handle() -> c_void_p:
    from cupy.cuda.runtime import getDevice  # planning needs no CUDA

    owned, device = vars(_handles), str(getDevice())
    if device not in owned:
        _call("cublasCreate_v2", ctypes.byref(handle := c_void_p()))
        _call("cublasSetMathMode", handle, DISALLOW_REDUCED_PRECISION_REDUCTION)
        weakref.finalize(handle, _library().cublasDestroy_v2, c_void_p(handle.value)).atexit = False
        owned[device] = handle
    return owned[device]


@functools.cache
def _library() -> Any:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
    library.cublasGetStatusString.restype = ctypes.c_char_p
    for function, parameters in PARAMETERS.items():
        getattr(library, function).argtypes = parameters
    return library


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_library(), function)(*arguments):
        raise DeviceError(f"{function} failed: {_library().cublasGetStatusString(status).decode()}")
