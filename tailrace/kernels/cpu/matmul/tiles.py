"""Multiplies a block of rows by a range of columns, a tile of registers at a time."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from tailrace.kernels.cpu.llvm import (
    CACHE_LINE,
    Pointer,
    Value,
    Variable,
    copy_bytes,
    either,
    first,
    fma,
    forever,
    join,
    larger,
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
from tailrace.kernels.cpu.llvm.target import AMD
from tailrace.kernels.cpu.moves import SHUFFLE_BYTES, transpose
from tailrace.registry import DType
from tailrace.registry.dtypes import HALVES, bfloat16, float16, float32, int64, uint8

MOST_ROWS = 144  # of a block, which meets a panel a slab at a time, so that both stay in the cache
SLAB_BYTES = 2048  # of each row
COPIED_BYTES = 32 << 10  # of a panel that was not packed, or is widened
# Up to this many tiles widen packed halves for themselves, and more share a widened copy. AMD's cores
# convert in pipes that their products leave idle.
TILES_IN_PLACE = {float16: MOST_ROWS, bfloat16: 6} if AMD else {float16: 2, bfloat16: 2}
CACHED_ELEMENTS = 512 << 10  # of a matrix that is not packed. A larger one is read ...
ROWS_IN_STEP = 8  # ... along this many of its rows at once
SHORT_TILES = (4, 2)  # the heights that finish a block
# A core draws half as much again from memory through four sequential streams as through one.
STREAMS = 4
NEAR_BYTES = 512  # how far ahead a lone tile prefetches. Any farther gets in the processor's own way


class Tile(NamedTuple):
    """The sums that are held in registers, and the form in which they want the right-hand matrix.

    - "panels" is [k % STREAMS, column // width, k // STREAMS, width]. A row has `vectors` of sums.
    - "rows" is [k, column], with any pitch. Panels are copied out of it as they are needed.
    - "turned" is [column, k], with any pitch. Panels are transposed out of it as they are needed.
    - "columns" is [column, k], with any pitch. Each of `vectors` columns has a vector of partial sums.
    - "pairs" is like "panels", with two neighbouring k of bfloat16 in each element.
    - "amx" is [column // width, k, width], also of pairs. It is for amx.py.
    """

    form: Literal["panels", "rows", "turned", "columns", "pairs", "amx"]
    height: int
    vectors: int
    lanes: int
    half: DType | None = None  # to which the operands are rounded

    @property
    def width(self) -> int:
        return self.vectors if self.form == "columns" else self.vectors * self.lanes

    @property
    def paired(self) -> bool:
        return self.form in ("pairs", "amx")

    def operand(self, x: Value) -> Value:
        """Rounded, and then as wide as the sums."""
        return _widened(x.astype(self.half) if self.half else x)


def _widened(x: Value) -> Value:
    return x.astype(float32) if x.dtype in HALVES else x


class Rows(NamedTuple):
    """The left-hand block. Row i is the `depth` elements from `base + offsets[i]` on, so rows may overlap."""

    base: Pointer
    offsets: Pointer
    size: Value
    depth: Value
    upcoming: Pointer | None = None  # if these are a copy, where the next block's probably lie


class Columns(NamedTuple):
    """The right-hand matrix, from some column on."""

    base: Pointer
    column_step: Value
    k_step: Value  # which for panels leads to the next stream

    def after(self, columns: Value) -> Columns:
        return self._replace(base=self.base + columns * self.column_step)


# A piece of one panel: its first column, its first k, its depth, where it lies, and its `k_step`.
Slab = tuple[Value, Value, Value, Pointer, Value]


def multiply(a: Rows, b: Columns, c: Pointer, c_pitch: Value, columns: Value, tile: Tile) -> None:
    (_by_columns if tile.form == "columns" else _by_panels)(a, b, c, c_pitch, columns, tile)


def _by_panels(a: Rows, b: Columns, c: Pointer, c_pitch: Value, columns: Value, tile: Tile) -> None:
    width = tile.width
    spare = stack(c.dtype, MOST_ROWS * width)  # takes the sums of a last panel that is not full
    slabs = {"rows": _loose_slabs, "turned": _turned_slabs}.get(tile.form, _packed_slabs)
    with slabs(a, b, columns, tile) as (column, k, depth, panel, k_step):
        # A tile prefetches the next tile's rows, if they are dense. Or once, those of the next block.
        lead = depth
        if a.upcoming is not None:
            far = (a.upcoming.address - a.base.address) // a.base.dtype.itemsize
            lead = where(column == 0, far + (k - a.depth) * (tile.height - 1), depth)
        rows = a.base + k, a.offsets, a.size, depth, lead
        full = column + width <= columns
        sums = either(full, c + column, spare), where(full, c_pitch, width), k > 0
        if tile.form == "turned":
            upcoming = b.after(column + width).base + k * width  # this slab's share of the next panel
            _sweep(*rows, upcoming, k_step, panel, *sums, tile=tile)
        elif panel.dtype in HALVES:
            with when(_widens(a, b, tile)):
                _sweep(*rows, panel, k_step, _widened_slab(panel, k_step, depth, tile), *sums, tile=tile)
            with otherwise():
                _sweep(*rows, panel, k_step, None, *sums, tile=tile)
        else:
            _sweep(*rows, panel, k_step, None, *sums, tile=tile)
    left = columns % width
    with loop(where(left > 0, a.size, 0)) as i:
        copy_bytes(c + i * c_pitch + (columns - left), spare + i * width, left * c.dtype.itemsize)


def _widens(a: Rows, b: Columns, tile: Tile) -> Value:
    return smaller(a.size, MOST_ROWS) > TILES_IN_PLACE[b.base.dtype] * tile.height


def _copied_depth(dtype: DType, tile: Tile) -> int:
    return min(SLAB_BYTES, COPIED_BYTES // tile.width) // dtype.itemsize // STREAMS * STREAMS


def _widened_slab(panel: Pointer, k_step: Value, depth: Value, tile: Tile) -> Pointer:
    """As [k, width]. Streams are equally long, so each has a row for the last few k."""
    copy = stack(float32, _copied_depth(float32, tile) * tile.width)
    with loop((depth + (STREAMS - 1)) // STREAMS) as i:
        for stream, at in itertools.product(range(STREAMS), _starts(tile)):
            halves = panel.load(stream * k_step + i * tile.width + at, tile.lanes)
            copy[(i * STREAMS + stream) * tile.width + at] = _widened(halves)
    return copy


@contextlib.contextmanager
def _packed_slabs(a: Rows, b: Columns, columns: Value, tile: Tile) -> Iterator[Slab]:
    deepest: Any = SLAB_BYTES // a.base.dtype.itemsize
    if b.base.dtype in HALVES:
        deepest = where(_widens(a, b, tile), _copied_depth(float32, tile), deepest)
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
                for at, mask in zip(_starts(tile), masks):
                    copy[i * tile.width + at] = tile.operand(panel.load(i * b.k_step + at, tile.lanes, mask))

        in_place = few & (left >= tile.width) & (tile.half is None and b.base.dtype == copy.dtype)
        with when(left < tile.width):
            copy_rows([first(smaller(larger(left - at, 0), tile.lanes), tile.lanes) for at in _starts(tile)])
        with otherwise(), when(~in_place):
            copy_rows([None] * tile.vectors)
        slab_at = either(in_place, panel.cast(copy.dtype), copy)
        yield column, k, depth, slab_at, where(in_place, b.k_step, tile.width)


@contextlib.contextmanager
def _turned_slabs(a: Rows, b: Columns, columns: Value, tile: Tile) -> Iterator[Slab]:
    """In place of a `k_step`, how far a tile must prefetch for each k, for them all to cover a slab."""
    deepest = _copied_depth(a.base.dtype, tile)
    copy, passes = stack(a.base.dtype, deepest * tile.width), (a.size + (tile.height - 1)) // tile.height
    with loop(0, columns, tile.width) as column, loop(0, a.depth, deepest) as k:
        depth = smaller(deepest, a.depth - k)
        turn(b.after(column).base + k, b.column_step, depth, columns - column, copy, tile=tile)
        yield column, k, depth, copy, (passes + (tile.width - 1)) // passes


@subroutine
def turn(b: Pointer, pitch: Value, depth: Value, columns: Value, panel: Pointer, *, tile: Tile) -> None:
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

    Beside a turned copy, `panel` is only what to prefetch.
    """
    packed, line = tile.form not in ("rows", "turned"), tile.width * panel.dtype.itemsize
    upcoming = variable(panel)
    hops = stack(int64, STREAMS)  # from one row of a packed panel to the next
    for step in range(STREAMS):
        hops[step] = k_step if step < STREAMS - 1 else tile.width - step * k_step
    lookahead = _Lookahead(depth * (line // STREAMS), line // STREAMS, size, tile)
    for picked in _tiles(size, tile.height):
        places = [c + i * c_pitch + at for i in picked for at in _starts(tile)]
        sums = [variable(splat(0, c.dtype, tile.lanes)) for _ in places]
        with when(resume):
            for total, place in zip(sums, places):
                total.set(place.load(0, tile.lanes))
        rows, weights = [a + offsets[i] for i in picked], variable(panel)
        with loop(depth) as k:
            source = weights.get() if copy is None else copy + k * tile.width
            right = [_widened(source.load(at, tile.lanes)) for at in _starts(tile)]
            _accumulate(sums, (row[k] for row in rows), right, add_pairs if tile.paired else fma)
            if len(rows) == tile.height and tile.vectors > 1:
                rows[-1].prefetch(lead + k * tile.height)
            if packed:
                lookahead.fetch([weights.get().cast(uint8) + at for at in range(0, line, CACHE_LINE)])
            if tile.form == "turned":
                upcoming.get().prefetch(locality=2)
                upcoming.add(k_step)
            weights.add(hops[k & (STREAMS - 1)] if packed else k_step)
        lookahead.rewind()
        for total, place in zip(sums, places):
            place[0] = total.get()


def _starts(tile: Tile) -> range:
    return range(0, tile.width, tile.lanes)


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
