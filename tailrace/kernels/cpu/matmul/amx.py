"""Multiplies a block of rows by a range of columns on AMX, as two tiles of sums by two."""

from __future__ import annotations

from tailrace.kernels.cpu.llvm import (
    CACHE_LINE,
    Pointer,
    Value,
    loop,
    otherwise,
    smaller,
    subroutine,
    variable,
    when,
)
from tailrace.kernels.cpu.llvm.bfloat import SIDE, TileRegisters, tile_registers
from tailrace.kernels.cpu.matmul.operands import STREAMS
from tailrace.registry.dtypes import uint8

WIDTH = 2 * SIDE  # of a panel
SUMS, LEFT, RIGHT = ((0, 1), (2, 3)), (4, 5), (6, 7)  # the registers
SLAB = 256  # pairs of a panel, which stay in the first cache while the rows go by
MOST_ROWS = 64  # of a block, so that they and their sums leave the second cache to the weights


def place_of(row: Value, pair: Value, depth: Value) -> Value:
    """Where a run of SIDE pairs lies among the staged rows. Each tile of them is dense."""
    return (row & -SIDE) * depth + (pair + (row & SIDE - 1)) * SIDE


@subroutine
def multiply_tiles(
    a: Pointer, rows: Value, depth: Value, b: Pointer, c: Pointer, c_pitch: Value, columns: Value
) -> None:
    """`b` is [column // WIDTH, pair, WIDTH], and `depth` counts pairs, in whole tiles.

    Tiles overhang the last row and column, so `a` and `c` must have room for that.
    """
    height, passes, slabs = smaller(rows, SIDE), (rows + (WIDTH - 1)) // WIDTH, (depth + (SLAB - 1)) // SLAB
    slab = (depth + slabs * SIDE - 1) // (slabs * SIDE) * SIDE
    # While pass after pass reads a slab, each prefetches its share of the next, in several streams.
    pair_bytes = WIDTH * b.dtype.itemsize // STREAMS
    share = (SIDE * pair_bytes // CACHE_LINE + passes - 1) // passes * CACHE_LINE
    with (
        tile_registers([height] * 6 + [SIDE] * 2) as registers,
        loop(0, columns, WIDTH) as column,
        loop(0, depth, slab) as start,
    ):
        panel, stop = b + column * depth, smaller(start + slab, depth)
        ahead = variable((panel + stop * WIDTH).cast(uint8))

        def sweep(top: Value, tiles: int) -> None:
            sums = {
                SUMS[i][j]: c + (top + i * SIDE) * c_pitch + column + j * SIDE
                for i in range(tiles)
                for j in range(2)
            }
            _begin(registers, sums, c_pitch, start > 0)
            with loop(start, stop, SIDE) as pair:
                for i in range(tiles):
                    registers.load(LEFT[i], a + place_of(top + i * SIDE, pair, depth), SIDE, once=True)
                    for j in range(2):
                        if not i:
                            registers.load(RIGHT[j], panel + pair * WIDTH + j * SIDE, WIDTH)
                        registers.add_product(SUMS[i][j], LEFT[i], RIGHT[j])
                with loop(0, share, CACHE_LINE) as at:
                    for stream in range(STREAMS):
                        ahead.get().prefetch(stream * slab * pair_bytes + at, locality=2)
                ahead.add(share)
            for tile, place in sums.items():
                registers.store(tile, place, c_pitch)

        with loop(0, rows, WIDTH) as top:
            with when(rows - top > SIDE):
                sweep(top, 2)
            with otherwise():
                sweep(top, 1)


def _begin(registers: TileRegisters, sums: dict[int, Pointer], pitch: Value, resume: Value) -> None:
    with when(resume):
        for tile, place in sums.items():
            registers.load(tile, place, pitch)
    with otherwise():
        for tile in sums:
            registers.zero(tile)
