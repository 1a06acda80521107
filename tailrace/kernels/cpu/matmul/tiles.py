"""Multiplies a block of rows by a range of columns, a tile of registers at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tailrace.kernels.cpu.llvm import (
    CACHE_LINE,
    Pointer,
    Value,
    Variable,
    constant,
    copy_bytes,
    either,
    fma,
    forever,
    leave_if,
    loop,
    otherwise,
    smaller,
    splat,
    stack,
    subroutine,
    variable,
    vectors,
    when,
    where,
)
from tailrace.kernels.cpu.llvm.bfloat import add_pairs
from tailrace.kernels.cpu.matmul.operands import MOST_ROWS, STREAMS, Columns, Rows, Tile, widen
from tailrace.kernels.cpu.matmul.slabs import shares_copy, slabs_of, widened_slab
from tailrace.registry.dtypes import HALVES, bfloat16, float32, int64, uint8, uint32

SHORT_TILES = (4, 2)  # the heights that finish a block
THIN_ROWS = 2  # by one narrow panel have too few sums to keep up with the memory, if it holds halves
NEAR_BYTES = 512  # how far ahead a lone tile prefetches. Any farther gets in the processor's own way


def multiply(a: Rows, b: Columns, c: Pointer, c_pitch: Value, columns: Value, tile: Tile) -> None:
    if tile.form == "panels" and tile.vectors == 2 and b.base.dtype in HALVES:
        reach = where(a.size <= THIN_ROWS, columns // (2 * tile.width) * tile.width, 0)
        with when(reach > 0):
            _thin_sweep(*a[:4], *b, c, c_pitch, reach, tile=tile)
        b, c, columns = b.after(2 * reach), c + 2 * reach, columns - 2 * reach
    (_by_columns if tile.form == "columns" else _by_panels)(a, b, c, c_pitch, columns, tile)


def _by_panels(a: Rows, b: Columns, c: Pointer, c_pitch: Value, columns: Value, tile: Tile) -> None:
    width = tile.width
    spare = stack(c.dtype, MOST_ROWS * width)  # takes the sums of a last panel that is not full
    with slabs_of(a, b, columns, tile) as (column, k, depth, panel, k_step):
        # A tile prefetches the next tile's rows, if they are dense. Or once, those of the next block.
        lead = depth
        if a.upcoming is not None:
            far = (a.upcoming.address - a.base.address) // a.base.dtype.itemsize
            lead = where(column == 0, far + (k - a.depth) * (tile.height - 1), depth)
        rows = a.base + k, a.offsets, a.size, depth, lead
        full = column + width <= columns
        sums = either(full, c + column, spare), where(full, c_pitch, width), k > 0
        if tile.form == "transposed":
            upcoming = b.after(column + width).base + k * width  # this slab's share of the next panel
            _sweep(*rows, upcoming, k_step, panel, *sums, tile=tile)
        elif panel.dtype in HALVES:
            with when(shares_copy(a, b, tile)):
                _sweep(*rows, panel, k_step, widened_slab(panel, k_step, depth, tile), *sums, tile=tile)
            with otherwise():
                _sweep(*rows, panel, k_step, None, *sums, tile=tile)
        else:
            _sweep(*rows, panel, k_step, None, *sums, tile=tile)
    left = columns % width
    with loop(where(left > 0, a.size, 0)) as i:
        copy_bytes(c + i * c_pitch + (columns - left), spare + i * width, left * c.dtype.itemsize)


@subroutine
def _sweep(
    a: Pointer,
    offsets: Pointer,
    size: Value,
    depth: Value,
    lead: Value,
    panel: Pointer,
    k_step: Value,
    copy: Pointer | None,
    c: Pointer,
    c_pitch: Value,
    resume: Value,
    *,
    tile: Tile,
) -> None:
    """All rows by one panel, or by its `copy`. Unrolling the inner loop would spill the sums.

    Beside a transposed copy, `panel` is only what to prefetch.
    """
    packed, line = tile.form not in ("rows", "transposed"), tile.width * panel.dtype.itemsize
    upcoming = variable(panel)
    hops = stack(int64, STREAMS)  # from one row of a packed panel to the next
    for step in range(STREAMS):
        hops[step] = k_step if step < STREAMS - 1 else tile.width - step * k_step
    lookahead = _Lookahead(depth * (line // STREAMS), line // STREAMS, size, tile)
    for picked in _tiles(size, tile.height):
        places = [c + i * c_pitch + at for i in picked for at in tile.starts]
        sums = [variable(splat(0, c.dtype, tile.lanes)) for _ in places]
        with when(resume):
            for total, place in zip(sums, places):
                total.set(place.load(0, tile.lanes))
        rows, weights = [a + offsets[i] for i in picked], variable(panel)
        with loop(depth) as k:
            source = weights.get() if copy is None else copy + k * tile.width
            right = [widen(source.load(at, tile.lanes)) for at in tile.starts]
            _accumulate(sums, (row[k] for row in rows), right, add_pairs if tile.paired else fma)
            if len(rows) == tile.height and tile.vectors > 1:
                rows[-1].prefetch(lead + k * tile.height)
            if packed:
                lookahead.fetch([weights.get().cast(uint8) + at for at in range(0, line, CACHE_LINE)])
            if tile.form == "transposed":
                upcoming.get().prefetch(locality=2)
                upcoming.add(k_step)
            weights.add(hops[k & (STREAMS - 1)] if packed else k_step)
        lookahead.rewind()
        for total, place in zip(sums, places):
            place[0] = total.get()


@subroutine
def _thin_sweep(
    a: Pointer,
    offsets: Pointer,
    size: Value,
    depth: Value,
    b: Pointer,
    column_step: Value,
    k_step: Value,
    c: Pointer,
    c_pitch: Value,
    reach: Value,
    *,
    tile: Tile,
) -> None:
    """THIN_ROWS by twice `reach` columns, as two panels that far apart. The sums are `_sweep`'s."""
    picked = _clamped(constant(0), THIN_ROWS, size)
    rows = [a + offsets[i] for i in picked]
    with loop(0, reach, tile.width) as left:
        columns = left, left + reach
        sums = [variable(splat(0, c.dtype, tile.lanes)) for _ in range(THIN_ROWS * 2 * tile.vectors)]

        def add(step: Value, stream: Any) -> None:
            places = [b + column * column_step + stream * k_step + step * tile.width for column in columns]
            right = [x for place in places for x in _unpacked(place, tile)]
            _accumulate(sums, (row[step * STREAMS + stream] for row in rows), right)
            for place in places:
                place.cast(uint8).prefetch(NEAR_BYTES)

        with loop(depth // STREAMS) as step:
            for stream in range(STREAMS):
                add(step, stream)
        with loop(depth % STREAMS) as last:
            add(depth // STREAMS, last)
        woven = [i // 2 + i % 2 * tile.lanes for i in range(tile.width)]
        order = woven if b.dtype == bfloat16 else range(tile.width)
        for (i, column), x, y in zip(itertools.product(picked, columns), sums[::2], sums[1::2]):
            c[i * c_pitch + column] = x.get().shuffle(order, y.get())


def _unpacked(row: Pointer, tile: Tile) -> list[Value]:
    """A panel's row as two vectors. For bfloat16 they are its even and odd columns, which is cheaper."""
    if row.dtype != bfloat16:
        return [widen(row.load(at, tile.lanes)) for at in tile.starts]
    pairs = row.cast(uint32).load(0, tile.lanes)
    return [(pairs << 16).bitcast(float32), (pairs & 0xFFFF0000).bitcast(float32)]


def _tiles(size: Value, tallest: int) -> Iterator[list[Value]]:
    """The rows of each tile. The body is traced once for each height."""
    done, short = variable(0), [height for height in SHORT_TILES if height < tallest]
    with forever():
        left = size - done.get()
        # Two middling tiles are quicker than a tall one and a stub.
        leave_if((left < tallest) | ((tallest < left) & (left <= 2 * short[0])))
        yield [done.get() + i for i in range(tallest)]
        done.add(tallest)
    for height, shorter in zip(short, (*short[1:], 0)):
        with forever():
            leave_if(size - done.get() <= shorter)
            yield _clamped(done.get(), height, size)
            done.add(height)


def _clamped(start: Value, count: int, stop: Value, step: Value | int = 1) -> list[Value]:
    """A tile that overhangs an edge repeats the last row or column, and stores the same sums twice."""
    return [start, *(smaller(start + i * step, stop - 1) for i in range(1, count))]


def _accumulate(
    sums: Sequence[Variable], left: Iterator[Value], right: Sequence[Value], add: Callable[..., Value] = fma
) -> None:
    totals = iter(sums)
    for x in left:
        for y, total in zip(right, totals):
            total.set(add(x, y, total.get()))


class _Lookahead:
    """While tile after tile reads the same weights, each prefetches its share of those that come next."""

    def __init__(self, length: Value, step: int, rows: Value, tile: Tile) -> None:
        """A tile reads `length` bytes of each stream, `step` of them at a time."""
        passes = (rows + (tile.height - 1)) // tile.height
        self.length, self.gain = length, (passes + (step - 1)) // passes - step
        self.lead = variable(where(passes > 1, length, NEAR_BYTES))

    def fetch(self, places: Sequence[Pointer]) -> None:
        """Once for each k, with the places that are being read."""
        for place in places:
            place.cast(uint8).prefetch(self.lead.get())
        self.lead.add(self.gain)

    def rewind(self) -> None:
        self.lead.add(self.length)


def _by_columns(a: Rows, b: Columns, c: Pointer, c_pitch: Value, columns: Value, tile: Tile) -> None:
    """A tile's columns lie far apart, so that each is the head of a long stream."""
    gap, itemsize = (columns + (tile.width - 1)) // tile.width, b.base.dtype.itemsize
    with loop(gap) as column:
        across = _clamped(column, tile.width, columns, gap)
        weights = [b.after(j).base for j in across]
        lookahead = _Lookahead(a.depth * itemsize, tile.lanes * itemsize, a.size, tile)
        with loop(0, a.size, tile.height) as top:
            down = _clamped(top, tile.height, a.size)
            rows = [a.base + a.offsets[i] for i in down]
            sums = [variable(splat(0, c.dtype, tile.lanes)) for _ in range(tile.height * tile.width)]
            for k, mask in vectors(0, a.depth, tile.lanes):
                right = [tile.operand(place.load(k, tile.lanes, mask)) for place in weights]
                _accumulate(sums, (row.load(k, tile.lanes, mask) for row in rows), right)
                if tile.width > 1:
                    lookahead.fetch([place + k for place in weights])
            lookahead.rewind()
            for (i, j), total in zip(itertools.product(down, across), _totals([x.get() for x in sums])):
                c[i * c_pitch + j] = total


def _totals(parts: list[Value]) -> list[Value]:
    """The sum of each vector's lanes. Vectors are folded in pairs, so that no lane is idle."""
    count, lanes = len(parts), parts[0].lanes
    half = lanes // 2
    while half:
        low = [i for i in range(2 * lanes) if not i & half]
        pairs = zip(parts[::2], [*parts[1::2], parts[-1]])
        parts = [x.shuffle(low, y) + x.shuffle([i + half for i in low], y) for x, y in pairs]
        half //= 2
    return [parts[i // lanes][i % lanes] for i in range(count)]
