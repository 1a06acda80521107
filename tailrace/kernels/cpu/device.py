"""The CPU, as a session uses it. Nothing here needs LLVM until `enable_native` is called."""

from __future__ import annotations

import contextlib
import functools
import importlib
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tailrace.kernels import cpu
from tailrace.kernels.cpu.runtime import blocks
from tailrace.kernels.cpu.runtime.workspace import CpuWorkspace
from tailrace.kernels.native import Buffer, Item, Program, Step
from tailrace.registry import Array
from tailrace.registry.dtypes import bfloat16
from tailrace.registry.errors import LimitError
from tailrace.system import cached_property, no_fork, usable_cores

if TYPE_CHECKING:
    from tailrace.kernels.native.formula import Fusion


_TO_HOST: dict[str, Any] = {"device": "cpu"} if np.lib.NumpyVersion(np.__version__) >= "2.1.0" else {}
FIRST_BUCKET = 16  # sizes up to this share a plan. Each further bucket reaches four times as far


class CpuDevice:
    kind = "cpu"
    xp: Any = np

    def __init__(self, threads: int | None = None, precision: str = "float32") -> None:
        self.threads = threads or usable_cores()
        self.precision = precision
        self.empty = blocks.Blocks().empty

    def __reduce__(self) -> tuple[Any, ...]:
        return CpuDevice, (self.threads, self.precision)

    def bucket(self, size: int) -> tuple[int, int, int]:
        """They are wide, since only the choice of code does not follow the exact size."""
        most = max(FIRST_BUCKET, 1 << ((size - 1).bit_length() + 1 & -2))
        return 2 if most == FIRST_BUCKET else most // 4 + 1, most, 1

    def enable_native(self) -> None:
        """Registers the native kernels."""
        _import_kernels()

    @cached_property
    def narrow_activations(self) -> bool:
        """Only a processor that multiplies halves gains by them. Any other would widen them again."""
        return self.precision == "bfloat16" and _module("matmul.weights").pairs_form(bfloat16) is not None

    def holds(self, value: Any) -> bool:
        return isinstance(value, np.ndarray)

    def upload(self, value: Any) -> Array:
        if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
            return np.asarray(value)
        try:
            return np.from_dlpack(value, **_TO_HOST)
        except (BufferError, RuntimeError, TypeError, ValueError):
            # An older producer, or a dtype that NumPy's DLPack lacks. CuPy refuses `asarray` on purpose.
            return value.get() if hasattr(value, "__cuda_array_interface__") else np.asarray(value)

    def download(self, array: Array) -> np.ndarray:
        return array

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        try:
            yield
        except MemoryError as problem:
            raise LimitError(f"out of memory: {problem}") from None

    def workspace(self) -> CpuWorkspace:
        return CpuWorkspace()

    def load(self, items: Sequence[Item], budget: int = sys.maxsize) -> Program:
        return _module("runtime.replay").load(items, self.threads, budget)

    def copy(
        self,
        step: Step,
        source: Buffer,
        target: Buffer,
        take: Buffer | None = None,
        put: Buffer | None = None,
    ) -> None:
        _module("copy").copy(step, source, target, take, put)

    def fuse(self, step: Step, fusion: Fusion) -> None:
        _module("fusion").fuse(step, fusion)


@functools.cache
def _module(name: str) -> Any:
    with no_fork:
        return importlib.import_module(f"{cpu.__name__}.{name}")


@functools.cache
def _import_kernels() -> None:
    for module in pkgutil.iter_modules(cpu.__path__):
        _module(module.name)
