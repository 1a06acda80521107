"""A row as the kernels see it, and the two that need no scratch memory: for k = 1, and for short rows."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from tailrace.kernels.cpu.layer import (
    Pointer,
    Value,
    jit,
    lanes,
    larger,
    leave,
    loop,
    share,
    smaller,
    splat,
    stack,
    variable,
    when,
    where,
)
from tailrace.kernels.cpu.moves import SHUFFLE_BYTES, load_columns
from tailrace.kernels.cpu.topk.keys import BLOCK, WIDTH, key_dtype, key_of, lowest, matches, top_keys
from tailrace.registry.dtypes import int8, int64

FEW_SLOTS = 4  # it is quicker to pass a key through so few than to ask whether it beats any
ARGMAX_CHUNK = 1024  # elements. Only the chunk that holds the maximum is read twice


class Row(NamedTuple):
    source: Pointer
    length: Value
    values: Pointer
    indices: Pointer
    k: Value

    def emit(self, order: Pointer, stride: int = 1) -> None:
        """Values come from the row, since a key has lost the sign of a zero and the bits of a NaN."""
        with loop(self.k) as i:
            place = order[i * stride]
            self.values[i], self.indices[i] = self.source[place], place.astype(self.indices.dtype)

    def keys(self, at: Any, count: int) -> Value:
        return key_of(self.source.load(at, count))


@contextlib.contextmanager
def each_row(*job: Any) -> Iterator[Row]:
    """A piece counts as a row of its own. The last one takes what is left over."""
    source, values, indices, rows, width, k, pieces = job
    with loop(*share(rows * pieces)) as unit:
        start, length = variable(unit * width), variable(width)
        with when(pieces > 1, likely=False):
            piece, each = unit % pieces, width // pieces
            start.set(unit // pieces * width + piece * each)
            length.set(where(piece == pieces - 1, width - piece * each, each))
        yield Row(source + start.get(), length.get(), values + unit * k, indices + unit * k, k)


@jit
def trace_back(
    indices: Pointer, origins: Pointer, rows: Value, width: Value, k: Value, pieces: Value
) -> None:
    """From places among the best of each piece to places in the row."""
    with loop(rows) as row, loop(row * k, (row + 1) * k) as i:
        at = indices[i].astype(int64)
        indices[i] = origins[row * pieces * k + at] + (at // k * (width // pieces)).astype(indices.dtype)


@jit
def argmax(*job: Any) -> None:
    with each_row(*job) as row:
        best, place = variable(lowest(dtype := key_dtype(row.source.dtype)), dtype), variable(0)
        with loop(0, row.length, ARGMAX_CHUNK) as chunk:
            top = _maximum(row, chunk, smaller(chunk + ARGMAX_CHUNK, row.length))
            place.set(chunk, top > best.get())
            best.set(larger(top, best.get()))
        with loop(place.get(), row.length, WIDTH) as at:
            at = smaller(at, row.length - WIDTH)
            found = matches(row.source.load(at, WIDTH), best.get()).bits()
            with when(found != 0):
                place.set(at + found.trailing_zeros())
                leave()
        row.values[0], row.indices[0] = row.source[place.get()], place.get().astype(row.indices.dtype)


def _maximum(row: Row, start: Value, stop: Value) -> Value:
    """It may look before `start`, at keys that have had their turn."""
    width = min(lanes(row.source.dtype), WIDTH)
    top, whole = variable(row.keys(stop - width, width)), start + (stop - start & -BLOCK)
    with loop(start, whole, BLOCK) as at:
        top.set(larger(top.get(), top_keys(row.source.load(at, BLOCK), width)))
    with loop(whole, stop - width, width) as at:
        top.set(larger(top.get(), row.keys(at, width)))
    return top.get().reduce(larger)


@jit
def short_rows(*job: Any) -> None:
    """An insertion sort that keeps k slots, with one row in each lane."""
    source, values, indices, rows, width, k, _ = job
    columns, keys = (stack(key_dtype(source.dtype), BLOCK * WIDTH) for _ in range(2))
    places = stack(int8, BLOCK * WIDTH)
    start, stop = share(rows, WIDTH)
    with loop(start, stop, WIDTH) as top:
        count = smaller(stop - top, WIDTH)
        _turn(source + top * width, rows - top, width, columns)
        with loop(width) as column:
            _insert(columns.load(column * WIDTH, WIDTH), column, keys, places, smaller(column, k) * WIDTH)
        with loop(top, top + count) as i:
            Row(source + i * width, width, values + i * k, indices + i * k, k).emit(places + (i - top), WIDTH)


def _insert(key: Value, place: Value, keys: Pointer, places: Pointer, filled: Value) -> None:
    """What falls out at the bottom lands in the slot after the filled ones."""
    displaced = variable(key), variable(splat(place.astype(places.dtype), lanes=WIDTH))
    start = variable(0)
    with when(filled > FEW_SLOTS * WIDTH):
        start.set(filled, (key <= keys.load(filled - WIDTH, WIDTH)).all())
    with loop(start.get(), filled, WIDTH) as slot:
        beaten = key > keys.load(slot, WIDTH)
        for slots, moving in zip((keys, places), displaced):
            # A plain choice would become a masked store, which is very slow on AMD.
            held = slots.load(slot, WIDTH)
            swap = where(beaten, held ^ moving.get(), 0)
            slots.store(slot, held ^ swap)
            moving.set(moving.get() ^ swap)
    for slots, moving in zip((keys, places), displaced):
        slots.store(filled, moving.get())


def _turn(source: Pointer, rows: Value, width: Value, columns: Pointer) -> None:
    """Transposes the keys of the first WIDTH rows. Loads run on into the next row, if enough is left."""
    side = SHUFFLE_BYTES // source.dtype.itemsize
    with when((rows - WIDTH) * width >= side), loop(0, width, side) as at:
        for n, column in enumerate(load_columns(source + at, width, WIDTH)):
            columns.store((at + n) * WIDTH, key_of(column))
    with when((rows - WIDTH) * width < side), loop(smaller(rows, WIDTH)) as row, loop(width) as at:
        columns[at * WIDTH + row] = key_of(source[row * width + at])
