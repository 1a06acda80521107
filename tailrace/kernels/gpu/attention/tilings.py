"""Tilings of attention: which engine multiplies, and how queries and keys are shared out."""

from __future__ import annotations

from typing import NamedTuple

from tailrace.kernels.gpu.grids import WARP, power_of_two
from tailrace.registry import DType
from tailrace.registry.dtypes import float32
from tailrace.registry.sizes import ceil_div

# Those of a large GPU. They are not read from the device, so that no sum's order depends on that.
MULTIPROCESSORS, MULTIPROCESSOR_BYTES = 128, 220 << 10
BUSY_BLOCKS = 2 * MULTIPROCESSORS
LEAST_SPLIT = 256  # keys, which repay the launch that merges their shares
PADDING = 16  # bytes after each row of a Tile


class Tiling(NamedTuple):
    """Its first fields are the parameters of an engine: see engines.cuh."""

    engine: str
    dtype: DType
    rows: int
    team: int
    keys: int
    d: int
    e: int
    warps: int
    stages: int
    resident: int

    @property
    def height(self) -> int:
        """A block's queries."""
        return self.warps * WARP // self.team * self.rows

    @property
    def shared(self) -> int:
        """Bytes, of the `Shared` of attention.cu."""
        shapes = [(self.keys, self.d), (self.keys, self.e)] * self.stages + [(self.height, self.d)]
        if self.engine == "MultiplyAdds":
            shapes.append((self.height, self.keys))
        return sum(self._tile_bytes(height, width * self.dtype.itemsize) for height, width in shapes)

    def _tile_bytes(self, height: int, row: int) -> int:
        swizzled = self.engine == "MatrixUnits" and row % 64 == 0
        return height * (row if swizzled else row + PADDING)

    def __str__(self) -> str:
        return f"{self.engine}<{self.dtype.name}, {', '.join(map(str, self[2:8]))}>"


def _rounded(n: int, unit: int) -> int:
    return ceil_div(n, unit) * unit


def on_matrix_units(dtype: DType, batch: int, m: int, n: int, d: int, e: int) -> Tiling:
    d, e = _rounded(d, 32 // dtype.itemsize), _rounded(e, 16)
    width = max(d, e) * dtype.itemsize
    rows = 4 if width <= 256 and m > 64 and batch * ceil_div(m, 128) >= BUSY_BLOCKS else 2
    keys = min(max(power_of_two(n), 16), 64 if width <= 512 // rows else 32)
    resident = 1 if max(d, e) > 32 else 3 if keys > 32 else 4
    return _trimmed(Tiling("MatrixUnits", dtype, rows, 4, keys, d, e, 4, 2, resident), batch, m, n)


def by_multiply_adds(batch: int, m: int, n: int, d: int, e: int) -> Tiling:
    """Many rows for each lane spare shared memory, and few fill the GPU."""
    queries = batch * m // BUSY_BLOCKS
    if m <= 4 or (queries <= 4 and n < LEAST_SPLIT):
        rows, team = 1, 32
    elif m <= 16 or queries <= 32:
        rows, team = (2 if e <= 64 or m <= 16 else 4), 16
    else:
        rows, team = (4 if m <= 64 or queries <= 128 or e > 128 else 8), (8 if e <= 64 else 16)
    keys = 64 if n > 32 and team > 8 and max(d, e) <= 128 else 32
    d, e = _rounded(d, 8), _rounded(e, team * min(power_of_two(ceil_div(e, team)), 4))
    warps, resident = (8 if (rows, team) == (8, 16) else 4), (1 if e > 32 else 3 if rows == 8 else 4)
    return _trimmed(Tiling("MultiplyAdds", float32, rows, team, keys, d, e, warps, 1, resident), batch, m, n)


def _trimmed(tiling: Tiling, batch: int, m: int, n: int) -> Tiling:
    """Warps without queries help to copy, but in a large batch of short rows they only take up room."""
    if batch < 2 * BUSY_BLOCKS or n > tiling.keys:
        return tiling
    needed = max(ceil_div(m * tiling.warps, tiling.height), tiling.keys // WARP)
    return tiling._replace(warps=min(tiling.warps, power_of_two(needed)))


def fitted(tiling: Tiling, limit: int, per_key: int) -> Tiling | None:
    """Cut down to so many bytes of shared memory, where each key may bring some more."""
    while tiling.shared + per_key * tiling.keys * tiling.stages > limit:
        if tiling.stages > 1:
            tiling = tiling._replace(stages=1)
        elif tiling.keys > max(16, tiling.team) and tiling.keys * 2 >= tiling.height:
            tiling = tiling._replace(keys=tiling.keys // 2)
        elif tiling.warps > 1:
            tiling = tiling._replace(warps=tiling.warps // 2)
        else:
            return None
    return tiling


def shares(tiling: Tiling, blocks: int, m: int, n: int) -> int:
    """Into how many parts to split the keys, so that few queries still fill the GPU."""
    at_once = MULTIPROCESSORS * min(max(MULTIPROCESSOR_BYTES // tiling.shared, 1), 3)
    least = max(64, 4 * min(m, LEAST_SPLIT))  # the more queries, the more there is to merge
    return max(1, min(at_once // blocks, n // least)) if n >= LEAST_SPLIT else 1
