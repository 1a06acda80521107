"""The copy's kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from tailrace.kernels.cpu.copy.shuffles import Shuffle
from tailrace.kernels.cpu.copy.walk import TILE, Axes, Axis, Ends, Line, walk
from tailrace.kernels.cpu.llvm import (
    CACHE_LINE,
    Pointer,
    Value,
    copy_bytes,
    covering,
    fence,
    jit,
    larger,
    loop,
    smaller,
    stack,
)
from tailrace.kernels.cpu.moves import SHUFFLE_BYTES, Mover, load_columns, move, move_block
from tailrace.registry import DType

ROWS_AHEAD = 8  # of a staged tile, that are prefetched


class Item(NamedTuple):
    """What the code is made for: the runs along a short axis, or else one run."""

    mover: Mover
    runs: int
    shuffle: Shuffle | None


@jit
def few_bytes(ends: Ends, run: Value) -> None:
    source, target = ends.starts()
    copy_bytes(target, source, run)


@jit
def moving_row(ends: Ends, run: Value) -> None:
    """One run at a place that moves, as a loop reads or writes a row. The next iteration's is likely next."""
    source, target = ends.starts()
    with covering(run, CACHE_LINE) as at:
        target.store(at, source.load(at, CACHE_LINE))
        if ends.take is not None:
            source.prefetch(at + run)
        if ends.put is not None:
            target.prefetch(at + run, write=True)


@jit
def blocks(ends: Ends, axes: Axes, *, streams: bool) -> None:
    """The innermost axis counts bytes, so that tasks can share a long run."""
    with walk(ends, axes) as line:
        move_block(line.target + line.start, line.source + line.start, line.stop - line.start, streams)
    if streams:
        fence()


@jit
def items(ends: Ends, run: Value, short: Axis, ahead: Value, axes: Axes, *, item: Item) -> None:
    """It prefetches `ahead` items on."""
    with walk(ends, axes) as line, _each_item(line, item, ahead) as (i, source, target):
        upcoming = line.upcoming(i, ahead)
        for n in range(item.runs):
            at = n * short.source
            move(target + n * short.target, source + at, run, item.mover, upcoming + at)
    if item.mover.streams:
        fence()


@jit
def tiles(ends: Ends, run: Value, across: Axis, axes: Axes, *, item: Item) -> None:
    """The second axis counts bands of TILE lines, which take turns, to share what is in the cache."""
    length = TILE * (item.shuffle.items if item.shuffle else 1)
    with walk(ends, axes) as band:
        lines = smaller(across.size - band.number * TILE, TILE)
        with loop(band.start, band.stop, length) as at, loop(lines) as n:
            source, target = band.source + n * across.source, band.target + n * across.target
            line = band._replace(source=source, target=target, start=at, stop=smaller(at + length, band.stop))
            with _each_item(line, item) as (_, source, target):
                move(target, source, run, item.mover)


@contextlib.contextmanager
def _each_item(
    line: Line, item: Item, ahead: Value | None = None
) -> Iterator[tuple[Value, Pointer, Pointer]]:
    """Those that are left after shuffling: the index, the source and the target."""
    with loop(item.shuffle.cover(line, ahead) if item.shuffle else line.start, line.stop) as i:
        yield i, line.source + i * line.along.source, line.target + i * line.along.target


@jit
def transposed(ends: Ends, across: Axis, axes: Axes, *, dtype: DType, rows: int, staged: bool) -> None:
    """Tiles of small blocks, transposed in registers. One that would cross an edge moves back instead.

    A `staged` tile is first copied to the stack, since each line of the source is visited several times.
    """
    side = SHUFFLE_BYTES // dtype.itemsize
    with walk(ends, axes) as band, loop(band.start, band.stop, TILE) as at:
        top, beyond = smaller(at, band.along.size - rows), across.size - band.number * TILE
        height, left = larger(smaller(at + TILE, band.stop) - top, rows), smaller(beyond - side, 0)
        width = smaller(beyond, TILE) - left
        source = (band.source + top * band.along.source).cast(dtype) + left
        target, pitch = band.target + left * across.target, band.along.source // dtype.itemsize
        if staged:
            source, pitch = _staged(source, pitch, height, width, side)
        with covering(width, side) as j, covering(height, rows) as i:
            for n, column in enumerate(load_columns(source + (i * pitch + j), pitch, rows)):
                place = (target + (j + n) * across.target).cast(dtype) + (top + i)
                place.store(0, column)
                if staged:
                    place.prefetch(TILE, write=True)


def _staged(source: Pointer, pitch: Value, height: Value, width: Value, lanes: int) -> tuple[Pointer, Any]:
    """A copy of a tile, and its pitch."""
    padded = TILE + lanes
    tile = stack(source.dtype, TILE * padded)
    with loop(height) as i, covering(width, lanes) as j:
        source.prefetch((i + ROWS_AHEAD) * pitch + j)
        tile.store(i * padded + j, source.load(i * pitch + j, lanes))
    return tile, padded
