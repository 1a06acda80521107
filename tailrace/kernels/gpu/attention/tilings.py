"""Tilings of attention: which engine multiplies, and how queries and keys are shared out."""

from __future__ import annotations

from typing import NamedTuple

from tailrace.kernels.gpu.grids import WARP, power_of_two
from tailrace.registry import DType
from tailrace.registry.sizes import ceil_div

BUSY_BLOCKS = 256  # about two for each multiprocessor of a large GPU
LEAST_SHARE = 256  # keys, which repay the launch that merges the shares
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
        q, v, scores = (width * self.dtype.itemsize + PADDING for width in (self.d, self.e, self.keys))
        scratch = self.height * scores if self.engine == "MultiplyAdds" else 0
        return self.height * q + self.stages * self.keys * (q + v) + scratch

    def __str__(self) -> str:
        return f"{self.engine}<{self.dtype.name}, {', '.join(map(str, self[2:8]))}>"


def _rounded(n: int, unit: int) -> int:
    return ceil_div(n, unit) * unit


def on_matrix_units(dtype: DType, batch: int, m: int, n: int, d: int, e: int) -> Tiling:
    d, e = _rounded(d, 32 // dtype.itemsize), _rounded(e, 16)
    width = max(d, e) * dtype.itemsize
    rows = 4 if width <= 256 and m > 64 and batch * ceil_div(m, 128) >= BUSY_BLOCKS else 2
    keys = min(max(power_of_two(n), 16), 64 if width <= 512 // rows and dtype.itemsize == 2 else 32)
    resident = 1 if max(d, e) > 32 else 3 if keys > 32 else 4
    return Tiling("MatrixUnits", dtype, rows, 4, keys, d, e, 4, 2, resident)


def by_multiply_adds(dtype: DType, batch: int, m: int, n: int, d: int, e: int) -> Tiling:
    if m <= 4 or batch * m <= 4 * BUSY_BLOCKS:
        rows, team = 1, 32
    elif m <= 32 or batch * m <= 32 * BUSY_BLOCKS or e > 128:
        rows, team = 4, 16
    else:
        rows, team = 8, 8 if e <= 64 else 16
    keys = 64 if n > 32 and team > 8 and max(d, e) <= 128 else 32
    e = _rounded(e, team * min(power_of_two(ceil_div(e, team)), 4))
    warps = 8 if (rows, team) == (8, 16) else 4
    return Tiling("MultiplyAdds", dtype, rows, team, keys, _rounded(d, 8), e, warps, 1, 3 if e <= 32 else 1)


def fitted(tiling: Tiling, limit: int) -> Tiling | None:
    """Cut down to so many bytes of shared memory."""
    while tiling.shared > limit:
        if tiling.stages > 1:
            tiling = tiling._replace(stages=1)
        elif tiling.keys > max(16, tiling.team) and tiling.keys * 2 >= tiling.height:
            tiling = tiling._replace(keys=tiling.keys // 2)
        elif tiling.warps > 1:
            tiling = tiling._replace(warps=tiling.warps // 2)
        else:
            return None
    return tiling


def shares(blocks: int, n: int) -> int:
    """Into how many parts to split the keys, so that few queries still fill the GPU."""
    return max(1, min(2 * BUSY_BLOCKS // blocks, n // LEAST_SHARE))
