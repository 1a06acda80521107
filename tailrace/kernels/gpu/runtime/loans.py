"""Other libraries' arrays, used where they lie and kept alive until our stream has read them."""

from __future__ import annotations

import contextlib
from collections import deque
from typing import Any

import cupy

from tailrace.kernels.gpu.runtime.workspace import CUDA_ERRORS
from tailrace.registry import Array

Returning = deque[tuple[Any, Array]]  # each array, after the event that frees it


class Loans:
    def __init__(self) -> None:
        self._returning: Returning = deque()

    def borrow(self, value: Any) -> Array:
        """Through DLPack, by which the lender makes our stream wait for what it still has to write."""
        with cupy.cuda.Device(value.__dlpack_device__()[1]):
            array = cupy.from_dlpack(value)
        with contextlib.suppress(IndexError):
            while (oldest := self._returning.popleft())[0].done:
                pass
            self._returning.appendleft(oldest)
        owner = _Loan(array, cupy.cuda.get_current_stream(), self._returning)
        memory = cupy.cuda.UnownedMemory(array.data.ptr, array.nbytes, owner, array.data.device_id)
        pointer = cupy.cuda.MemoryPointer(memory, 0)
        return cupy.asarray(cupy.ndarray(array.shape, array.dtype, pointer, array.strides))


class _Loan:
    """Keeps an array from being freed, which its library would do without regard for our stream."""

    def __init__(self, array: Array, stream: Any, returning: Returning) -> None:
        self.array, self.stream, self.returning = array, stream, returning

    def __del__(self) -> None:
        with contextlib.suppress(*CUDA_ERRORS), self.array.device:
            if not self.stream.done:
                self.returning.append((self.stream.record(), self.array))
