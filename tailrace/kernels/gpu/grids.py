"""The arithmetic with which kernels size their launches."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from tailrace.kernels.native import Buffer, Step
from tailrace.registry import DType
from tailrace.registry.dtypes import int32, int64, uint64

WARP = 32
THREADS = 256  # of a block, unless the launch says otherwise; as in common.cuh
VECTOR_BYTES = 16  # the widest load
MAX_BLOCKS = 2**31 - 1
MAX_INT32_COUNT = 2**31 - 2**16  # which leaves room to step past the end
# Blocks that keep a large GPU busy. It is not read from the device, so that no sum's order depends on that.
FULL_GRID = 1024


def pieces(total: int, each: int) -> int:
    return -(-total // each)


def power_of_two(n: int) -> int:
    """The least that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


def divisor(n: int) -> tuple[int, int]:
    """The argument for a `Divisor`."""
    return n, pieces(1 << 63, n)


def divisors(sizes: Iterable[int]) -> tuple[int, ...]:
    """The argument for the `Axes` of formula.cuh, from all the sizes but the first."""
    return tuple(word for n in sizes for word in divisor(n))


def index_type(*extents: int) -> DType:
    """For counting up to these. Arithmetic in 64 bits is several times dearer on a GPU."""
    return int32 if max(extents) < MAX_INT32_COUNT else int64


def blocks_for(threads: int) -> int:
    return min(pieces(threads, THREADS), MAX_BLOCKS)


def pack_length(dtype: DType, *extents: int) -> int:
    """The most elements that one load can hold without straddling a multiple of any extent."""
    return math.gcd(VECTOR_BYTES // dtype.itemsize, *extents)


def aligned_pack(x: Buffer, *extents: int) -> int:
    """A `pack_length` whose loads from x need no test. Where a feed lies is not known yet."""
    return pack_length(x.dtype, x.layout.offset, *extents) if x.storage.slot is None else 1


def zeroed_words(step: Step, count: int) -> Buffer:
    """Scratch that every run clears before the launches that follow."""
    words, zero = step.scratch(uint64, [count]), step.constant(np.zeros(1, uint64))
    step.copy(zero.at(zero.layout.broadcast([count])), words)
    return words
