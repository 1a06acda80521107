"""Slabs: the pieces of a right-hand matrix that stay in the cache, read in place or copied into shape."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from tailrace.kernels.cpu.llvm import (
    Pointer,
    Value,
    either,
    first,
    join,
    larger,
    loop,
    otherwise,
    smaller,
    stack,
    subroutine,
    when,
    where,
)
from tailrace.kernels.cpu.llvm.target import AMD
from tailrace.kernels.cpu.matmul.operands import MOST_ROWS, STREAMS, Columns, Rows, Tile, widen
from tailrace.kernels.cpu.moves import SHUFFLE_BYTES, transpose
from tailrace.registry import DType
from tailrace.registry.dtypes import HALVES, bfloat16, float16, float32

SLAB_BYTES = 2048  # of each row
COPIED_BYTES = 32 << 10  # of a panel that was not packed, or is widened
# Up to this many tiles widen packed halves for themselves, and more share a widened copy. AMD's cores
# convert in pipes that their products leave idle.
TILES_IN_PLACE = {float16: MOST_ROWS, bfloat16: 6} if AMD else {float16: 2, bfloat16: 2}
CACHED_ELEMENTS = 512 << 10  # of a matrix that is not packed. A larger one is read ...
ROWS_IN_STEP = 8  # ... along this many of its rows at once

# A piece of one panel: its first column, its first k, its depth, where it lies, and its `k_step`.
Slab = tuple[Value, Value, Value, Pointer, Value]


def slabs_of(a: Rows, b: Columns, columns: Value, tile: Tile) -> contextlib.AbstractContextManager[Slab]:
    """Loops over them."""
    slabs = {"rows": _loose_slabs, "transposed": _transposed_slabs}.get(tile.form, _packed_slabs)
    return slabs(a, b, columns, tile)


def shares_copy(a: Rows, b: Columns, tile: Tile) -> Value:
    return smaller(a.size, MOST_ROWS) > TILES_IN_PLACE[b.base.dtype] * tile.height


def _copied_depth(dtype: DType, tile: Tile) -> int:
    return min(SLAB_BYTES, COPIED_BYTES // tile.width) // dtype.itemsize // STREAMS * STREAMS


def widened_slab(panel: Pointer, k_step: Value, depth: Value, tile: Tile) -> Pointer:
    """As [k, width]. Streams are equally long, so each has a row for the last few k."""
    copy = stack(float32, _copied_depth(float32, tile) * tile.width)
    with loop((depth + (STREAMS - 1)) // STREAMS) as i:
        for stream, at in itertools.product(range(STREAMS), tile.starts):
            halves = panel.load(stream * k_step + i * tile.width + at, tile.lanes)
            copy[(i * STREAMS + stream) * tile.width + at] = widen(halves)
    return copy


@contextlib.contextmanager
def _packed_slabs(a: Rows, b: Columns, columns: Value, tile: Tile) -> Iterator[Slab]:
    deepest: Any = SLAB_BYTES // a.base.dtype.itemsize
    if b.base.dtype in HALVES:
        deepest = where(shares_copy(a, b, tile), _copied_depth(float32, tile), deepest)
    slabs = (a.depth + (deepest - 1)) // deepest
    slab = (a.depth + slabs * STREAMS - 1) // (slabs * STREAMS) * STREAMS
    with loop(0, columns, tile.width) as column, loop(0, a.depth, slab) as k:
        yield (
            column,
            k,
            smaller(slab, a.depth - k),
            b.after(column).base + k // STREAMS * tile.width,
            b.k_step,
        )


@contextlib.contextmanager
def _loose_slabs(a: Rows, b: Columns, columns: Value, tile: Tile) -> Iterator[Slab]:
    """A full panel is read where it lies if few tiles will read it, and then along a few rows at a time."""
    deepest = _copied_depth(a.base.dtype, tile)
    copy, few = stack(a.base.dtype, deepest * tile.width), a.size <= 4 * tile.height
    slab = where(few & (a.depth * b.k_step > CACHED_ELEMENTS), ROWS_IN_STEP, deepest)
    with loop(0, a.depth, slab) as k, loop(0, columns, tile.width) as column:
        panel, depth, left = b.after(column).base + k * b.k_step, smaller(slab, a.depth - k), columns - column

        def copy_rows(masks: Sequence[Value | None]) -> None:
            with loop(depth) as i:
                for at, mask in zip(tile.starts, masks):
                    copy[i * tile.width + at] = tile.operand(panel.load(i * b.k_step + at, tile.lanes, mask))

        in_place = few & (left >= tile.width) & (tile.half is None and b.base.dtype == copy.dtype)
        with when(left < tile.width):
            copy_rows([first(smaller(larger(left - at, 0), tile.lanes), tile.lanes) for at in tile.starts])
        with otherwise(), when(~in_place):
            copy_rows([None] * tile.vectors)
        slab_at = either(in_place, panel.cast(copy.dtype), copy)
        yield column, k, depth, slab_at, where(in_place, b.k_step, tile.width)


@contextlib.contextmanager
def _transposed_slabs(a: Rows, b: Columns, columns: Value, tile: Tile) -> Iterator[Slab]:
    """In place of a `k_step`, how far a tile must prefetch for each k, for them all to cover a slab."""
    deepest = _copied_depth(a.base.dtype, tile)
    copy, passes = stack(a.base.dtype, deepest * tile.width), (a.size + (tile.height - 1)) // tile.height
    with loop(0, columns, tile.width) as column, loop(0, a.depth, deepest) as k:
        depth = smaller(deepest, a.depth - k)
        transpose_panel(b.after(column).base + k, b.column_step, depth, columns - column, copy, tile=tile)
        yield column, k, depth, copy, (passes + (tile.width - 1)) // passes


@subroutine
def transpose_panel(
    b: Pointer, pitch: Value, depth: Value, columns: Value, panel: Pointer, *, tile: Tile
) -> None:
    """Copies [column, k] to [k, width]. If there are too few columns, the last fills the panel."""
    side = SHUFFLE_BYTES // panel.dtype.itemsize
    with loop(0, tile.width, tile.lanes) as column:
        sources = [b + smaller(column + i, columns - 1) * pitch for i in range(tile.lanes)]
        with loop(0, depth & -side, side) as k:
            parts = [source.load(k, side) for source in sources]
            for i, row in enumerate(transpose([tile.operand(join(parts[j::side])) for j in range(side)])):
                panel[(k + i) * tile.width + column] = row
        with loop(depth & -side, depth) as k:
            panel[k * tile.width + column] = tile.operand(join([source[k] for source in sources]))
