"""Tilings of products and convolutions, and the model of their time that chooses among them."""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

from tailrace.kernels.gpu.grids import pack_length
from tailrace.registry import DType
from tailrace.registry.sizes import ceil_div

MULTIPROCESSORS = 132  # that tilings are chosen for. The device's own count would decide the order of sums.
SHARES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)  # among which a tile's terms may be split
MOST_SHARED_SUMS = 1 << 24  # in scratch
PLAIN_RUN = 4  # neighbouring results that a thread has without the matrix units


class Tile(NamedTuple):
    height: int
    width: int
    threads: int
    kilobytes: int  # of shared memory, which holds as many slabs as fit
    resident: int  # blocks on a multiprocessor
    nanoseconds: int  # for a slab
    columns: int = 0  # for each thread. The matrix units have their own way
    together: int = 1  # blocks that a multiprocessor needs in order to reach that speed

    def longest_run(self, stored: DType) -> int:
        return PLAIN_RUN if self.columns else pack_length(stored)

    def spelled(self, dtype: DType, run: int) -> str:
        """Its type in tiles.cuh, for results that are stored `run` at a time."""
        kind, last = ("PlainTile", self.columns) if self.columns else ("MatrixTile", max(run, 2))
        return f"{kind}<{dtype.name}, {self.height}, {self.width}, {self.threads}, {last}>"

    @property
    def options(self) -> dict[str, Any]:
        return {"threads": self.threads, "resident": self.resident, "shared": self.kilobytes << 10}


MATRIX_TILES = (
    Tile(128, 128, 128, 97, 2, 460),
    Tile(128, 96, 256, 85, 2, 340),
    Tile(128, 64, 128, 73, 3, 280),
    Tile(64, 128, 128, 73, 3, 245),
    Tile(64, 64, 128, 49, 4, 195),
    Tile(64, 32, 128, 49, 4, 150),
)
PLAIN_TILES = (
    Tile(128, 128, 128, 97, 2, 2660, 8, 2),
    Tile(96, 128, 128, 85, 2, 2030, 8, 2),
    Tile(128, 64, 128, 49, 3, 1410, 8),
    Tile(64, 128, 128, 49, 3, 1400, 8),
    Tile(64, 64, 128, 49, 4, 790, 4),
    Tile(32, 32, 64, 33, 6, 240, 4, 2),
    Tile(128, 16, 128, 37, 4, 600, 4),
)
SMALLEST_TILES = (Tile(32, 32, 64, 33, 4, 240, 4, 2),)  # for other dtypes
# Like the times of slabs, these are fitted to an H100.
SLAB_BYTES, SLAB_NANOSECONDS = 128, 92  # of each row, and what a slab takes besides its arithmetic
RESULTS_PER_NANOSECOND = 13  # of a multiprocessor, as it finishes a tile
SHARING_NANOSECONDS, SUMS_PER_NANOSECOND = 1100, 730  # for adding shares up

Tiling = tuple[Tile, int]  # with the number of shares into which its terms are split


class Product(NamedTuple):
    """All its sizes but the rows."""

    row_bytes: int
    columns: int  # of a group
    groups: int

    def nanoseconds(self, rows: int, tiling: Tiling) -> float:
        (row_bytes, columns, groups), (tile, shares) = self, tiling
        tiles = ceil_div(rows, tile.height) * ceil_div(columns, tile.width) * groups * shares
        waves = ceil_div(tiles, MULTIPROCESSORS * tile.together) * tile.together
        slabs = ceil_div(row_bytes, SLAB_BYTES * shares) * (waves * tile.nanoseconds + SLAB_NANOSECONDS)
        adding = SHARING_NANOSECONDS + shares * rows * columns * groups / SUMS_PER_NANOSECOND
        return slabs + waves * tile.height * tile.width / RESULTS_PER_NANOSECOND + adding * (shares > 1)


@functools.lru_cache(1024)
def quickest(tiles: tuple[Tile, ...], product: Product, rows: int, most_results: int) -> Tiling:
    most = max(1, min(ceil_div(product.row_bytes, SLAB_BYTES), MOST_SHARED_SUMS // most_results))
    choices = itertools.product(tiles, [shares for shares in SHARES if shares <= most])
    return min(choices, key=functools.partial(product.nanoseconds, rows))
