"""Operands: the two sides of a product as a kernel sees them, and the Tile that says how it reads them."""

from __future__ import annotations

from typing import Literal, NamedTuple

from tailrace.kernels.cpu.llvm import (
    Pointer,
    Value,
)
from tailrace.registry import DType
from tailrace.registry.dtypes import HALVES, float32

MOST_ROWS = 144  # of a block, which meets a panel a slab at a time, so that both stay in the cache
# A core draws half as much again from memory through four sequential streams as through one.
STREAMS = 4


class Tile(NamedTuple):
    """The sums that are held in registers, and the form in which they want the right-hand matrix.

    - "panels" is [k % STREAMS, column // width, k // STREAMS, width]. A row has `vectors` of sums.
    - "rows" is [k, column], with any pitch. Panels are copied out of it as they are needed.
    - "transposed" is [column, k], with any pitch. Panels are transposed out of it as they are needed.
    - "columns" is [column, k], with any pitch. Each of `vectors` columns has a vector of partial sums.
    - "pairs" is like "panels", with two neighbouring k of bfloat16 in each element.
    - "amx" is [column // width, k, width], also of pairs. It is for amx.py.
    """

    form: Literal["panels", "rows", "transposed", "columns", "pairs", "amx"]
    height: int
    vectors: int
    lanes: int
    half: DType | None = None  # to which the operands are rounded

    @property
    def width(self) -> int:
        return self.vectors if self.form == "columns" else self.vectors * self.lanes

    @property
    def starts(self) -> range:
        """The first column of each vector."""
        return range(0, self.width, self.lanes)

    @property
    def paired(self) -> bool:
        return self.form in ("pairs", "amx")

    def operand(self, x: Value) -> Value:
        """Rounded, and then as wide as the sums."""
        return widen(x.astype(self.half) if self.half else x)


def widen(x: Value) -> Value:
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
