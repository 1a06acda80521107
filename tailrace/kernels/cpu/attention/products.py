"""The two products of attention, for a strip of queries and a chunk of keys, all of it in the cache.

The left-hand matrix and the sums are scratch, padded to whole tiles, so no tile has an edge to mind.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from tailrace.kernels.cpu.llvm import (
    Pointer,
    Value,
    first,
    fma,
    lanes,
    larger,
    loop,
    otherwise,
    smaller,
    splat,
    stack,
    subroutine,
    variable,
    when,
)
from tailrace.kernels.cpu.matmul import slabs, tiles
from tailrace.kernels.cpu.matmul.operands import Columns, Rows, Tile
from tailrace.registry.dtypes import int64

STRIP = 24  # queries whose scores are held at once. It is a multiple of each tile's height
SHORT_TILE = 4  # rows, of the one that finishes a strip


class Method(NamedTuple):
    """How a product reads its right-hand matrix, [depth, columns], and the tile of sums that it keeps.

    - "copied" and "transposed" pack it in panels first, from dense rows or from dense columns.
    - "amx" is not here but in amx.py.
    - "rows" and "columns" read it where it lies, for a few queries. Rows must hold whole tiles.
    """

    form: Literal["copied", "transposed", "amx", "rows", "columns"]
    height: int
    vectors: int

    @property
    def packs(self) -> bool:
        return self.form not in ("rows", "columns")


class Matrix(NamedTuple):
    """`pitch` leads from one row to the next, or from one column to the next if those are dense."""

    base: Pointer
    pitch: Value

    def from_row(self, row: Value | int) -> Matrix:
        return Matrix(self.base + row * self.pitch, self.pitch)


def prepared(b: Matrix, depth: Value, columns: Value, panels: Pointer, method: Method) -> Matrix:
    """b as `multiply` wants it: itself, or in `panels` as [column // width, depth, width]."""
    if not method.packs:
        return b
    (_copy if method.form == "copied" else _transpose)(*b, depth, columns, panels, vectors=method.vectors)
    return Matrix(panels, b.pitch)


@subroutine
def _copy(b: Pointer, pitch: Value, depth: Value, columns: Value, panels: Pointer, *, vectors: int) -> None:
    count = lanes(panels.dtype)
    with loop(0, columns, width := vectors * count) as column:

        def copy_rows(masks: list[Value | None]) -> None:
            with loop(depth) as k:
                for i, mask in enumerate(masks):
                    x = b.load(k * pitch + column + i * count, count, mask)
                    panels[column * depth + k * width + i * count] = x.astype(panels.dtype)

        with when(columns - column >= width):
            copy_rows([None] * vectors)
        with otherwise():
            left = [smaller(larger(columns - column - at, 0), count) for at in range(0, width, count)]
            copy_rows([first(n, count) for n in left])


@subroutine
def _transpose(
    b: Pointer, pitch: Value, depth: Value, columns: Value, panels: Pointer, *, vectors: int
) -> None:
    tile = Tile("transposed", 1, vectors, lanes(panels.dtype))
    with loop(0, columns, tile.width) as column:
        slabs.transpose_panel(
            b + column * pitch, pitch, depth, columns - column, panels + column * depth, tile=tile
        )


@subroutine
def multiply(
    a: Pointer,
    a_pitch: Value,
    b: Pointer,
    b_pitch: Value,
    c: Pointer,
    c_pitch: Value,
    rows: Value,
    depth: Value,
    columns: Value,
    *,
    method: Method,
    adds: bool,
) -> None:
    """c = a b, or if it `adds`, c += a b."""
    count = lanes(c.dtype)
    if method.form == "columns":
        offsets, tile = stack(int64, STRIP), Tile(method.form, method.height, method.vectors, count)
        with loop(rows) as i:
            offsets[i] = i * a_pitch
        queries, keys = Rows(a, offsets, rows, depth), Columns(b, b_pitch, b_pitch)
        return tiles.multiply(queries, keys, c, c_pitch, columns, tile)

    with loop(0, columns, width := method.vectors * count) as column, loop(0, rows, method.height) as top:
        panel, step = (b + column * depth, width) if method.packs else (b + column, b_pitch)

        def compute_tile(height: int) -> None:
            starts = range(0, width, count)
            places = [[c + (top + i) * c_pitch + column + at for at in starts] for i in range(height)]
            zero = splat(0, c.dtype, count)
            sums = [[variable(x.load(0, count) if adds else zero) for x in row] for row in places]
            lefts = [a + (top + i) * a_pitch for i in range(height)]
            with loop(depth) as k:
                rights = [panel.load(k * step + at, count).astype(c.dtype) for at in starts]
                for left, totals in zip(lefts, sums):
                    x = left[k]
                    for y, total in zip(rights, totals):
                        total.set(fma(x, y, total.get()))
            for row, totals in zip(places, sums):
                for place, total in zip(row, totals):
                    place[0] = total.get()

        if method.height <= SHORT_TILE:
            compute_tile(method.height)
        else:
            with when(rows - top > SHORT_TILE):
                compute_tile(method.height)
            with otherwise():
                compute_tile(SHORT_TILE)
