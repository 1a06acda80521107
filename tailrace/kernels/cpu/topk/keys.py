"""Integers that order as the values do, and how to find the k-th of them."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator

import numpy as np

from tailrace.kernels.cpu.layer import (
    Pointer,
    Value,
    fma,
    forever,
    lanes,
    larger,
    leave_if,
    loop,
    smaller,
    splat,
    subroutine,
    variable,
    vectors,
    when,
    where,
)
from tailrace.kernels.cpu.moves import UNSIGNED
from tailrace.registry import DType
from tailrace.registry.dtypes import FLOATS, HALVES, int64

WIDTH = 16  # keys that are compared at once
BLOCK = 64  # elements, so that one word says which of them are wanted. Arrays of keys have this many to spare


def key_dtype(dtype: DType) -> DType:
    return np.dtype(f"int{8 * dtype.itemsize}")


def lowest(dtype: DType) -> int:
    return int(np.iinfo(dtype).min)


def highest(dtype: DType) -> int:
    return int(np.iinfo(dtype).max)


def key_of(x: Value) -> Value:
    """A signed integer that orders as x does. The zeros tie, and every NaN is the highest."""
    bits = x.bitcast(dtype := key_dtype(x.dtype))
    if x.dtype not in FLOATS:
        return bits if x.dtype == dtype else bits ^ lowest(dtype)
    is_nan = bits & highest(dtype) > _bits_of(np.inf, x.dtype)
    return where(is_nan, highest(dtype), where(bits < 0, lowest(dtype) - bits, bits))


def _bits_of(number: float, dtype: DType) -> int:
    return int(np.array(number, dtype).view(UNSIGNED[dtype.itemsize]))


def fold(x: Value, count: int, choose: Callable[[Value, Value], Value] = larger) -> Value:
    while x.lanes > count:
        x = choose(x[: x.lanes // 2], x[x.lanes // 2 :])
    return x


def top_keys(x: Value, count: int) -> Value:
    """`fold(key_of(x), count)`, in a third of the instructions."""
    if x.dtype.kind != "f" or x.dtype in HALVES:
        return fold(key_of(x), count)
    # The processor's maximum may drop a NaN. A sum of squares is NaN only if a term is.
    width = max(count, lanes(x.dtype))
    squares = splat(1, x.dtype, width)
    for at in range(0, x.lanes, width):
        squares = fma(x[at : at + width], x[at : at + width], squares)
    squares = fold(squares, count, operator.add)
    return where(squares != squares, highest(key_dtype(x.dtype)), key_of(fold(x, count)))


def under_flushing(floor: Value, dtype: DType) -> Value:
    """Lowers a floor from `top_keys`, which gives zero for subnormals if a library has asked for that."""
    if dtype not in FLOATS - HALVES:
        return floor
    return where(floor == 0, -_bits_of(float(np.finfo(dtype).tiny), dtype), floor)


def matches(x: Value, key: Value) -> Value:
    """Where x has a key that `top_keys` gave."""
    return (key_of(x) == key) | (x == 0) & (key == 0) if x.dtype in FLOATS - HALVES else key_of(x) == key


@contextlib.contextmanager
def each_bit(word: Value) -> Iterator[Value]:
    left = variable(word)
    with forever():
        leave_if(left.get() == 0)
        yield left.get().trailing_zeros()
        left.set(left.get() & left.get() - 1)


def distance(high: Value, low: Value) -> Value:
    return (high - low).bitcast(UNSIGNED[high.dtype.itemsize])


def extremes(keys: Pointer, count: Value, within: tuple[Value, Value] | None = None) -> tuple[Value, Value]:
    """Of at least one key. Those outside a range can be left out."""
    low, high = (variable(splat(end(keys.dtype), keys.dtype, WIDTH)) for end in (highest, lowest))
    for at, mask in vectors(0, count, WIDTH):
        x = keys.load(at, WIDTH)
        present = splat(True, lanes=WIDTH) if mask is None else mask
        low.set(smaller(low.get(), x), present if within is None else (x >= within[0]) & present)
        high.set(larger(high.get(), x), present if within is None else (x <= within[1]) & present)
    return low.get().reduce(smaller), high.get().reduce(larger)


@subroutine
def bound(keys: Pointer, count: Value, k: Value, slack: Value) -> tuple[Value, Value]:
    """A floor that at least k of the keys reach, found by bisection, and how many may equal it.

    If only that many of its equals are kept, along with all above it, there are from k to k + slack.
    """
    low, high = map(variable, extremes(keys, count))
    keys.store(count, splat(lowest(keys.dtype), keys.dtype, WIDTH))
    reaching, beyond = variable(count), variable(0)  # how many are >= low, and how many are > high
    with forever():
        leave_if((reaching.get() <= k + slack) | (low.get() == high.get()))
        middle = low.get() + (distance(high.get(), low.get()) >> 1).astype(keys.dtype)
        above = variable(0)
        with loop(0, count, WIDTH) as at:
            above.add((keys.load(at, WIDTH) > middle).bits().popcount())
        enough = above.get() >= k
        stalled = above.get() == where(enough, reaching.get(), beyond.get())
        low.set(middle + 1, enough)
        reaching.set(above.get(), enough)
        high.set(middle, ~enough)
        beyond.set(above.get(), ~enough)
        with when(stalled):  # ties, or a gap, could otherwise take a turn for every bit
            for end, key in zip((low, high), extremes(keys, count, (low.get(), high.get()))):
                end.set(key)
    return low.get(), k + slack - beyond.get()


@subroutine
def thin(keys: Pointer, places: Pointer, count: Value, k: Value) -> tuple[Value, Value]:
    """Keeps, in order, the best k entries and up to an eighth more. Gives their count and their floor."""
    floor, ties = bound(keys, count, k, k >> 3)
    kept, room = variable(0), variable(ties)
    with loop(0, count, BLOCK) as at:
        block, present = keys.load(at, BLOCK), ~(-2 << smaller(count - at, BLOCK) - 1)
        with each_bit(
            where(room.get() > 0, (block >= floor).bits(), (block > floor).bits()) & present
        ) as bit:
            key = keys[at + bit]
            keys[kept.get()], places[kept.get()] = key, places[at + bit]
            room.add(-(key == floor).astype(int64))
            kept.add(((key > floor) | (room.get() >= 0)).astype(int64))
    return kept.get(), floor
