"""The arithmetic with which kernels size their launches. An `Int` may be symbolic, and an `int` may not."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from tailrace.kernels.gpu.constants import THREADS as THREADS
from tailrace.kernels.gpu.constants import VECTOR_BYTES as VECTOR_BYTES
from tailrace.kernels.gpu.constants import WARP as WARP
from tailrace.kernels.native import Buffer, Step
from tailrace.registry import DType
from tailrace.registry.dtypes import int32, int64, uint64
from tailrace.registry.sizes import Int, ceil_div, known_divisor, sym_min, upper_bound

MAX_BLOCKS = 2**31 - 1
MAX_INT32_COUNT = 2**31 - 2**16  # which leaves room to step past the end
# Blocks that keep a large GPU busy. It is not read from the device, so that no sum's order depends on that.
FULL_GRID = 1024
# Sizes above the first that are multiples of the second have plans of their own, with whole packs of halves.
LEAST_STEPPED, STEP = 16, 8
AMPERE = 80  # the first architecture with the instructions of mma.cuh


def architecture(step: Step) -> int:
    """The card's compute capability, such as 90."""
    return step.device.architecture  # type: ignore[attr-defined]


def shared_limit(step: Step) -> int:
    """Bytes of shared memory that a block may have."""
    card = architecture(step)
    return {75: 64, 80: 163, 90: 227, 100: 227}.get(card, 99 if card > AMPERE else 48) << 10


def bucket(size: int) -> tuple[int, int, int]:
    """They reach twice as far each, since tiles and teams that are chosen for one size suit only its like."""
    most = power_of_two(size)
    return most // 2 + 1, most, STEP if size > LEAST_STEPPED and size % STEP == 0 else 1


def power_of_two(n: int) -> int:
    """The least that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


def divisor(n: Int) -> tuple[Int, Int]:
    """For a `Divisor`. Its second word is one less than 2^63 / n rounded up, so that it fits."""
    return n, (2**63 - 1) // n


def divisors(sizes: Iterable[Int]) -> tuple[Int, ...]:
    """The argument for the `Axes` of formula.cuh, from all the sizes but the first."""
    return tuple(word for n in sizes for word in divisor(n))


def reach(x: Buffer) -> Int:
    """From the lowest element of a view to its highest."""
    return sum(abs(stride) * (n - 1) for n, stride in zip(x.shape, x.strides))


def fits_int32(*extents: Int) -> bool:
    return max(map(upper_bound, extents)) < MAX_INT32_COUNT


def index_type(*extents: Int) -> DType:
    """For counting up to these. Arithmetic in 64 bits is several times dearer on a GPU."""
    return int32 if fits_int32(*extents) else int64


def blocks_for(threads: Int) -> Int:
    return sym_min(ceil_div(threads, THREADS), MAX_BLOCKS)


def common_factor(*sizes: Int) -> int:
    """The largest integer that is sure to divide them all."""
    return math.gcd(*map(known_divisor, sizes))


def pack_length(dtype: DType, *extents: Int) -> int:
    """The most elements that one load can hold without straddling a multiple of any extent."""
    return common_factor(VECTOR_BYTES // dtype.itemsize, *extents)


def aligned_pack(x: Buffer, *extents: Int) -> int:
    """A `pack_length` whose loads from x need no test. Where a feed lies is not known yet."""
    return pack_length(x.dtype, x.layout.offset, *extents) if x.storage.slot is None else 1


def zeroed_words(step: Step, count: Int) -> Buffer:
    """Scratch that every run clears before the launches that follow."""
    words, zero = step.scratch(uint64, [count]), step.constant(np.zeros(1, uint64))
    step.copy(zero.at(zero.layout.broadcast([count])), words)
    return words
