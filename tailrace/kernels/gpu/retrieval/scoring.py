"""Scoring: the ways in which the sieve gets its tiles. Each adds up as the product alone would."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from tailrace.kernels.gpu.grids import index_type, pack_length, reach, shared_limit
from tailrace.kernels.gpu.matmul import cublas, tilings
from tailrace.kernels.gpu.matmul.matmul import SHALLOW, is_thin, tiles_beat_cublas
from tailrace.kernels.gpu.matmul.operands import has_packs, left_operand, right_operand, whole_packs
from tailrace.kernels.gpu.matmul.tiles import uses_matrix_units
from tailrace.kernels.gpu.matmul.tilings import Tile
from tailrace.kernels.gpu.source import spelled
from tailrace.kernels.native import Buffer, Step
from tailrace.kernels.native.precision import converted, operand_dtype
from tailrace.kernels.native.retrieval import stretches, stretches_to_copy
from tailrace.registry import DType
from tailrace.registry.dtypes import float32
from tailrace.registry.layout import Layout
from tailrace.registry.sizes import Int, ceil_div, hint, same

# For the matrix units. With two groups of warps, more of the sieving overlaps the arithmetic.
TALL_TILE, SHORT_TILE = Tile(128, 128, 256, 97, 2, 0), Tile(64, 128, 128, 73, 3, 0)
STORED_TILE = Tile(64, 128, 256, 0, 3, 0, 8)
STORED_BYTES = 128 << 20  # of the scores that cuBLAS writes at a time, with its copy of the table
MATRIX_TEAM = 4
MATRIX_BYTES_PER_STORE, PLAIN_BYTES_PER_STORE = 512, 128  # of terms, that take as long as a stored score


class Stretch(NamedTuple):
    """Some columns of the table, ready for the kernels. Without `queries`, `table` holds their scores."""

    start: Int
    columns: Int
    queries: Buffer | None
    table: Buffer


class Scoring(NamedTuple):
    """If it is `swapped`, the table is the tiles' left operand, which spares it a transposed copy."""

    a: Buffer
    b: Buffer
    dtype: DType
    tile: Tile
    swapped: bool = False

    @classmethod
    def of(cls, step: Step, a: Buffer, b: Buffer) -> Scoring | None:
        """None if the scores are better stored whole."""
        dtype, (terms, columns) = operand_dtype(step, a, b), map(hint, b.shape)
        tiled = tiles_beat_cublas(step, a, b)
        if is_thin(a, b, matrix_units := tiled and uses_matrix_units(step, dtype)):
            return None
        if matrix_units:
            return cls(a, b, dtype, TALL_TILE if hint(a.shape[0]) > SHORT_TILE.height else SHORT_TILE)
        swapped = same(b.strides[0], 1)
        height, width = (hint(a.shape[0]), columns)[:: -1 if swapped else 1]
        product = tilings.Product(terms * dtype.itemsize, width, 1)
        choices = [tile for tile in tilings.PLAIN_TILES if tile.options["shared"] <= shared_limit(step)]
        tile = min(choices, key=lambda tile: product.nanoseconds(height, (tile, 1)))
        plain, stored = cls(a, b, dtype, tile, swapped), cls(a, b, dtype, STORED_TILE)
        # In exact float32, cuBLAS too adds the terms of a shallow product in order.
        exact = dtype == float32 and not uses_matrix_units(step, dtype) and terms <= SHALLOW
        if tiled or (exact and plain.reads_in_place):
            return plain
        copies_more = b.storage.slot is not None and terms > hint(a.shape[0])  # than the scores would take
        return stored if stored.stored_stretches > 1 and not copies_more else None

    @property
    def matrix_units(self) -> bool:
        return not self.tile.columns

    @property
    def sides(self) -> tuple[int, int]:
        """The queries of a band, and the table's columns in a strip."""
        return (self.tile.width, self.tile.height) if self.swapped else (self.tile.height, self.tile.width)

    @property
    def team(self) -> int:
        """The threads that share a query's scores in a tile."""
        across = MATRIX_TEAM if self.matrix_units else self.tile.width // self.tile.columns
        return self.tile.threads // across if self.swapped else across

    @property
    def packs(self) -> Int:
        return whole_packs(self.b.shape[0], self.dtype) // pack_length(self.dtype)

    @property
    def cost(self) -> float:
        """Of computing a score, over that of storing it and reading it again."""
        if self.tile is STORED_TILE:
            return 1 / 2
        row_bytes = hint(self.b.shape[0]) * self.dtype.itemsize
        return row_bytes / (MATRIX_BYTES_PER_STORE if self.matrix_units else PLAIN_BYTES_PER_STORE)

    @property
    def reads_in_place(self) -> bool:
        lying = _flipped(self.b) if self.matrix_units or self.swapped else self.b
        return self.b.dtype == self.dtype and has_packs(lying)

    @property
    def stored_stretches(self) -> int:
        a, b, dtype = self[:3]
        copied = 0 if b.constant else b.size * dtype.itemsize
        return ceil_div(hint(a.shape[0] * b.shape[1] * float32.itemsize + copied), STORED_BYTES)

    def spelled(self, stretch: Stretch, lanes: int) -> str:
        """Its type in scoring.cuh, for scores that are finished `lanes` at a time."""
        operands = [x for x in (stretch.queries, stretch.table) if x is not None]
        tile = self.tile.spelled(stretch.table.dtype, lanes), self.swapped, self.tile.options["shared"]
        reading = index_type(*map(reach, operands)), all(x.storage.slot is None for x in operands)
        parameters: tuple[Any, ...] = *tile, *reading, lanes
        return f"Scoring<{', '.join(map(spelled, parameters))}>"

    def stretches(self, step: Step) -> Iterator[Stretch]:
        """The launches made for one are skipped if it is empty, as the first never is."""
        if self.tile is STORED_TILE:
            yield from self._stored(step)
            return
        queries = self._operand(step, _flipped(self.a), left=not self.swapped)
        for start, b in stretches(step, self.b, 1 if self.reads_in_place else stretches_to_copy(self.b)):
            yield Stretch(start, b.shape[1], queries, self._operand(step, b, left=self.swapped))

    def _stored(self, step: Step) -> Iterator[Stretch]:
        a = converted(step, self.a, self.dtype)
        table = converted(step, self.b, self.dtype) if self.b.constant else self.b
        widest = None
        for start, b in stretches(step, table, self.stored_stretches):
            widest = widest or step.scratch(float32, (a.shape[0], b.shape[1]))
            scores = widest.at(Layout.dense((a.shape[0], b.shape[1])))
            cublas.gemm(step, a, _off_its_slot(step, converted(step, b, self.dtype)), scores)
            yield Stretch(start, b.shape[1], None, scores)

    def _operand(self, step: Step, x: Buffer, left: bool) -> Buffer:
        """x has the terms on its first axis."""
        if left:
            return left_operand(step, _flipped(x), self.dtype)
        layout = Layout((1, x.shape[0], 1, x.shape[1]), (0, x.strides[0], 0, x.strides[1]), x.layout.offset)
        return right_operand(step, x.at(layout), self.dtype, self.matrix_units)


def _off_its_slot(step: Step, x: Buffer) -> Buffer:
    """A graph would copy all of a feed for each call of cuBLAS."""
    if x.storage.slot is None:
        return x
    if same(x.strides[0], 1) and not same(x.strides[1], 1):
        return _flipped(_off_its_slot(step, _flipped(x)))
    step.copy(x, copy := step.scratch(x.dtype, x.shape))
    return copy


def _flipped(x: Buffer) -> Buffer:
    return x.at(x.layout.transpose((1, 0)))
