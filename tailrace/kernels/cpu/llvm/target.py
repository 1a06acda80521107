"""The processor that code is made for. TAILRACE_CPU names a lesser one, such as x86-64-v2."""

from __future__ import annotations

import os

import llvmlite.binding as llvm

from tailrace.registry import DType
from tailrace.registry.sizes import lower_bound
from tailrace.system import OBJECT_FORMAT

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

_LEVELS = {"x86-64": "", "x86-64-v2": "+sse4.2", "x86-64-v3": "+sse4.2,+avx2,+fma,+f16c"}


def _processor() -> tuple[str, str]:
    if (level := os.environ.get("TAILRACE_CPU", "")) in _LEVELS:
        return level, _LEVELS[level]
    try:
        return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # some systems tell only the name, which implies the features
        return llvm.get_host_cpu_name(), ""


TRIPLE: str = llvm.get_process_triple() + OBJECT_FORMAT
CPU, FEATURES = _processor()
X86 = TRIPLE.startswith("x86_64")
ARM = TRIPLE.startswith(("aarch64", "arm64"))
AMD = CPU.startswith("znver")
_PRESENT = frozenset(FEATURES.split(","))


def has(feature: str) -> bool:
    """By LLVM's name for it."""
    return f"+{feature}" in _PRESENT


VECTOR_BYTES = 64 if has("avx512bw") else 32 if has("avx2") else 16
CACHE_LINE = 64  # bytes
REGISTERS = 32 if ARM or has("avx512bw") else 16  # that hold vectors


def lanes(dtype: DType) -> int:
    """How many elements fill a vector register."""
    return VECTOR_BYTES // dtype.itemsize


def lanes_within(dtype: DType, count: int, registers: int = 1) -> int:
    """The widest vector that `count` elements surely fill, within these registers and a cache line."""
    least = max(lower_bound(count), 1)
    return min(registers * lanes(dtype), CACHE_LINE // dtype.itemsize, 1 << least.bit_length() - 1)


def masks_natively(dtype: DType) -> bool:
    return has("avx512bw") or (has("avx2") and dtype.itemsize >= 4)
