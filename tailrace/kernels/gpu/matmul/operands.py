"""The operands of tiles: of the type in which they are multiplied, and in whole, aligned packs."""

from __future__ import annotations

import functools
import math

import numpy as np

from tailrace.kernels.gpu.grids import (
    VECTOR_BYTES,
    blocks_for,
    divisor,
    divisors,
    index_type,
    pack_length,
    reach,
)
from tailrace.kernels.gpu.source import Source
from tailrace.kernels.gpu.windows import Windows
from tailrace.kernels.native import Buffer, Step
from tailrace.kernels.native.precision import converted
from tailrace.registry import DType, Ints
from tailrace.registry.dtypes import float32
from tailrace.registry.layout import Layout
from tailrace.registry.sizes import Int, ceil_div, provably, same

TILES_CU = Source("matmul/tiles.cu")
# A larger b that can be read where it lies gets no second copy. The matrix units then cut its last bits off.
MOST_ROUNDED_BYTES = 64 << 20
TF32_DROPPED_BITS = 13


def whole_packs(n: Int, dtype: DType) -> Int:
    pack = pack_length(dtype)
    return n if pack_length(dtype, n) == pack else ceil_div(n, pack) * pack


def has_packs(x: Buffer) -> bool:
    """Whether its last axis is whole packs, which are aligned if its storage is."""
    steps = [stride for n, stride in zip(x.shape[:-1], x.strides) if not same(n, 1)]
    whole = pack_length(x.dtype, x.shape[-1], x.layout.offset, *steps) * x.dtype.itemsize == VECTOR_BYTES
    return whole and same(x.strides[-1], 1) and all(provably(stride >= 0) for stride in steps)


def left_operand(step: Step, a: Buffer, dtype: DType) -> Buffer:
    """a, with the terms on its last axis."""
    if a.dtype == dtype and has_packs(a):
        return a
    return _padded(step, step.dense(a), (*a.shape[:-1], whole_packs(a.shape[-1], dtype)), dtype)


def right_operand(step: Step, b: Buffer, dtype: DType, matrix_units: bool) -> Buffer:
    """b is [taps, terms, groups, columns]. It becomes a matrix, with a row for each column or each term."""
    taps, terms, groups, columns = b.shape
    terms, tf32 = whole_packs(terms, dtype), matrix_units and dtype == float32
    if matrix_units:
        b, shape = b.at(b.layout.transpose((2, 3, 0, 1))), (groups, columns, taps, terms)
    else:
        shape = taps, terms, groups, whole_packs(columns, dtype)
    matrix = math.prod(shape[:2]), math.prod(shape[2:])
    rounded = tf32 and b.constant and b.size * dtype.itemsize <= MOST_ROUNDED_BYTES
    lying = b.layout.reshape(matrix) if same(b.shape, shape) and b.dtype == dtype and not rounded else None
    if lying and has_packs(b.at(lying)):
        return b.at(lying)
    return _padded(step, b, shape, dtype, tf32).at(Layout.dense(matrix))


def spread_windows(step: Step, x: Buffer, windows: Windows, dtype: DType) -> tuple[Buffer, Windows]:
    """The same convolution with one tap across, whose channels are those of a whole row of taps.

    A few channels, such as an image's three, would leave most of each pack empty.
    """
    (*outer, width, channels), across, pack = windows.shape, windows.size[2], pack_length(dtype)
    taken, stride, before = (axes[2] * channels for axes in (windows.taps, windows.strides, windows.before))
    out = step.scratch(dtype, (*outer, across, whole_packs(taken, dtype)))
    with step.unless_zero(out.size):
        step.launch(
            TILES_CU["spread_windows", windows.offset_type(out.size)],
            *(x, out, out.size // pack, divisor(out.shape[-1] // pack), divisor(across)),
            *(width * channels, taken, stride, before),
            blocks=blocks_for(out.size // pack),
        )
    changed = {"taps": 1, "strides": 1, "before": 0}
    return out, windows._replace(
        shape=out.shape, **{k: (*getattr(windows, k)[:2], n) for k, n in changed.items()}
    )


def _padded(step: Step, x: Buffer, shape: Ints, dtype: DType, tf32: bool = False) -> Buffer:
    """A dense copy, with zeros beyond the ends of x."""
    if x.constant:
        return step.packed(x, (shape, dtype, tf32), functools.partial(_pad_array, shape, dtype, tf32))
    if same(x.shape, shape) and x.layout.contiguous and x.dtype != dtype:
        return converted(step, x, dtype)
    out, pack = step.scratch(dtype, shape), pack_length(dtype)
    counts = (*shape[:-1], shape[-1] // pack)
    with step.unless_zero(out.size):
        step.launch(
            TILES_CU["pad_packs", index_type(out.size, reach(x)), len(shape)],
            *(x, out, math.prod(counts), divisors(counts[1:]), x.shape, x.strides),
            blocks=blocks_for(math.prod(counts)),
        )
    return out


def _pad_array(shape: Ints, dtype: DType, tf32: bool, values: np.ndarray) -> np.ndarray:
    out = np.zeros(shape, dtype)
    with np.errstate(over="ignore"):
        out[tuple(map(slice, values.shape))] = values
    if tf32:  # as `to_tf32` rounds
        bits, last = out.view(np.uint32), np.uint32(1 << TF32_DROPPED_BITS)
        bits[...] = np.where(np.isnan(out), 0x7FFFFFFF, bits + last // 2) // last * last
    return out
