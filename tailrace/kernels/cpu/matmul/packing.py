"""Rearranges weights. Constants are packed while planning, natively, since the first answer waits."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from tailrace.kernels.cpu.llvm import (
    Pointer,
    Value,
    first,
    fma,
    iota,
    jit,
    loop,
    runs_of,
    share,
    smaller,
    splat,
    tasks_for,
    variable,
    where,
)
from tailrace.kernels.cpu.llvm.bfloat import SIDE
from tailrace.kernels.cpu.matmul.operands import STREAMS, Tile
from tailrace.kernels.cpu.runtime.blocks import aligned
from tailrace.kernels.native import ALIGNMENT, Buffer, Device, Launch, Step, Storage
from tailrace.registry import DType, Ints
from tailrace.registry.dtypes import bfloat16, float32, int64, uint8, uint16, uint32, widened
from tailrace.registry.layout import Layout
from tailrace.registry.sizes import ceil_div, same
from tailrace.system import Lock

POOL_BYTES = 48 << 20  # of which only what is used is ever resident
BYTES_WORTH_POOLING = 128 << 10
BYTES_WORTH_NARROWING = 256 << 10
SAMPLE = 16  # weights that are looked at before all of them are
ROWS, PANELS = 8, 64  # that are moved together, so that both sides are touched in runs


class _Pool:
    """NumPy asks for huge pages only for large arrays, and they fill three times as fast as small pages."""

    def __init__(self) -> None:
        self._filling: Callable[[], np.ndarray | None] = lambda: None  # held weakly, by its slices alone
        self._used, self._lock = 0, Lock()

    def allocate(self, nbytes: int) -> np.ndarray:
        if not BYTES_WORTH_POOLING <= nbytes <= POOL_BYTES // 2:
            return aligned(nbytes)
        with self._lock:
            if (block := self._filling()) is None or self._used + nbytes > POOL_BYTES:
                block = np.empty(POOL_BYTES, uint8)
                self._filling, self._used = weakref.ref(block), -block.ctypes.data % ALIGNMENT
            start = self._used
            self._used += nbytes + -nbytes % ALIGNMENT
        return block[start : start + nbytes]


# Each session has a device of its own, so no block holds the weights of two.
_pools: weakref.WeakKeyDictionary[Device, _Pool] = weakref.WeakKeyDictionary()


def seems_narrow(x: Any) -> bool:
    large = x.dtype == float32 and x.nbytes >= BYTES_WORTH_NARROWING
    return large and _fits_bfloat16(x.flat[:: x.size // SAMPLE + 1])


def _fits_bfloat16(x: np.ndarray) -> bool:
    return not np.bitwise_or.reduce(x.view(uint32), axis=None) & 0xFFFF


def _stored(x: np.ndarray, tile: Tile) -> DType:
    """Weights that were trained in bfloat16 lose nothing by going back to it, and stream twice as fast."""
    narrow = not tile.half and seems_narrow(x) and _fits_bfloat16(x)
    return bfloat16 if narrow else packed_dtype(x.dtype, tile)


def packed_dtype(dtype: DType, tile: Tile) -> DType:
    return uint32 if tile.paired else tile.half or dtype


def _empty(step: Step, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    pool = _pools.setdefault(step.device, _Pool())
    return pool.allocate(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


def pack_columns(step: Step, x: np.ndarray, tile: Tile) -> np.ndarray:
    """[matrix, k, column] as [matrix, column, k]."""
    packed = _empty(step, x.swapaxes(1, 2).shape, _stored(x, tile))
    with np.errstate(over="ignore"):
        packed[...] = x.swapaxes(1, 2)
    return packed


def panels_shape(shape: Ints, tile: Tile) -> Ints:
    """[matrix, k, column] becomes [stream, matrix, panel, k // streams, width], where a k may be a pair."""
    matrices, depth, columns = shape
    if tile.form == "amx":
        return 1, matrices, ceil_div(columns, tile.width), ceil_div(depth, 2 * SIDE) * SIDE, tile.width
    depth = ceil_div(depth, 2 * STREAMS if tile.paired else STREAMS)
    return STREAMS, matrices, ceil_div(columns, tile.width), depth, tile.width


def pack_panels(step: Step, x: np.ndarray, tile: Tile, mixing: np.ndarray | None = None) -> np.ndarray:
    """With `mixing`, each of its rows gives a matrix: the sum of those in x, weighted by that row."""
    shape = panels_shape((len(x if mixing is None else mixing), *x.shape[1:]), tile)
    packed = _empty(step, shape, _stored(x, tile) if mixing is None else widened(x.dtype))
    launch = packing(step, _buffer(x), _buffer(packed), tile, None if mixing is None else _buffer(mixing))
    step.device.load([launch])(step.device.workspace(), (), None)
    return packed


def packing(step: Step, x: Buffer, packed: Buffer, tile: Tile, mixing: Buffer | None = None) -> Launch:
    streams, matrices, panels, depth, width = packed.shape
    code = _pack(streams=streams, width=width, gathers=not same(x.strides[2], 1), half=tile.half)
    counts = matrices, panels, depth * streams
    arguments: Any = x, packed, mixing, x.shape, counts, x.strides, packed.strides
    return Launch(code, arguments, {"tasks": tasks_for(step, packed.size, matrices * panels)}, "")


def _buffer(x: np.ndarray) -> Buffer:
    """Over all the bytes that a view spans. The caller keeps x alive."""
    reaches = [(n - 1) * stride for n, stride in zip(x.shape, x.strides)]
    low = x.ctypes.data + sum(min(reach, 0) for reach in reaches)
    high = low + sum(map(abs, reaches)) + x.itemsize
    span = np.frombuffer(memoryview((ctypes.c_uint8 * (high - low)).from_address(low)), uint8)
    strides = tuple(stride // x.itemsize for stride in x.strides)
    layout = Layout(x.shape, strides, (x.ctypes.data - low) // x.itemsize)
    return Buffer(Storage(high - low, array=span), x.dtype, layout)


@jit
def _pack(
    x: Pointer,
    packed: Pointer,
    mixing: Pointer | None,
    shape: tuple[Value, ...],
    counts: tuple[Value, ...],
    x_strides: tuple[Value, ...],
    strides: tuple[Value, ...],
    *,
    streams: int,
    width: int,
    gathers: bool,
    half: DType | None,
) -> None:
    """Whatever lies beyond the matrix is zero."""
    (given, depth, columns), (matrices, panels, packed_depth) = shape, counts

    def load(matrix: Value, k: Value, column: Value) -> Value:
        row = x + matrix * x_strides[0] + k * x_strides[1] + column * x_strides[2]
        mask = first(where(k < depth, smaller(columns - column, width), 0), width)
        found = row.gather(iota(width, int64) * x_strides[2], mask) if gathers else row.load(0, width, mask)
        return found.astype(half) if half else found

    def element(matrix: Value, k: Value, column: Value) -> Value:
        if packed.dtype == uint32:
            low, high = (load(matrix, 2 * k + i, column).bitcast(uint16).astype(uint32) for i in (0, 1))
            return low | high << 16
        if mixing is None:
            return load(matrix, k, column).astype(packed.dtype)
        total = variable(splat(0, packed.dtype, width))
        with loop(given) as i:
            total.set(fma(load(i, k, column).astype(packed.dtype), mixing[matrix * given + i], total.get()))
        return total.get()

    # Matrices that are mixed read the same input, so one task makes a panel of them all.
    together = 1 if mixing is None else matrices
    with (
        runs_of(*share(matrices // together * panels), panels) as (line, start, count),
        loop(start, start + count, PANELS) as left,
        loop(0, packed_depth, ROWS) as top,
        loop(line, line + together) as matrix,
        loop(left, smaller(left + PANELS, start + count)) as panel,
        loop(top, smaller(top + ROWS, packed_depth)) as k,
    ):
        place = k % streams * strides[0] + matrix * strides[1] + panel * strides[2] + k // streams * width
        packed[place] = element(matrix, k, panel * width)
