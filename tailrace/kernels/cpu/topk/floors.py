"""Thresholds: the k-th highest of some keys, or nearly, without sorting them."""

from __future__ import annotations

from tailrace.kernels.cpu.llvm import (
    Pointer,
    Value,
    forever,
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
from tailrace.kernels.cpu.topk.keys import BLOCK, WIDTH, each_bit, highest, lowest
from tailrace.registry.dtypes import int64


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


def count_above(keys: Pointer, count: Value, key: Value) -> Value:
    """It reads on to a multiple of WIDTH."""
    above = variable(0)
    with loop(0, count, WIDTH) as at:
        above.add((keys.load(at, WIDTH) > key).bits().popcount())
    return above.get()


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
        above = count_above(keys, count, middle)
        enough = above >= k
        stalled = above == where(enough, reaching.get(), beyond.get())
        low.set(middle + 1, enough)
        reaching.set(above, enough)
        high.set(middle, ~enough)
        beyond.set(above, ~enough)
        with when(stalled):  # ties, or a gap, could otherwise take a pass for every bit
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
        wanted = where(room.get() > 0, (block >= floor).bits(), (block > floor).bits())
        with each_bit(wanted & present) as bit:
            key = keys[at + bit]
            keys[kept.get()], places[kept.get()] = key, places[at + bit]
            room.add(-(key == floor).astype(int64))
            kept.add(((key > floor) | (room.get() >= 0)).astype(int64))
    return kept.get(), floor
