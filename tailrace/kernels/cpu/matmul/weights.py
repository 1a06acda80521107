"""Lays out the right-hand matrix of a product, and picks the tile that will read it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from tailrace.kernels.cpu.geometry import with_dense_rows
from tailrace.kernels.cpu.llvm import REGISTERS, bfloat, lanes
from tailrace.kernels.cpu.matmul.operands import MOST_ROWS, Tile
from tailrace.kernels.cpu.matmul.packing import (
    pack_columns,
    pack_panels,
    packed_dtype,
    packing,
    panels_shape,
    seems_narrow,
)
from tailrace.kernels.native import Buffer, Step
from tailrace.kernels.native.precision import operand_dtype
from tailrace.registry import DType, Ints
from tailrace.registry.dtypes import HALVES, bfloat16, widened
from tailrace.registry.layout import Layout
from tailrace.registry.sizes import hint, lower_bound, same

# Heights and vectors, for each number of registers: the sums, a row of weights and one input must fit.
PANEL_TILES = {16: ((6, 2), (4, 3)), 32: ((6, 4), (8, 3), (8, 2))}
WORTH_COMPILING = 0.85  # the share of the usual tile's time below which another tile is used
FMAS_PER_CYCLE = 2
CYCLES_TO_FOLD = 2.5  # the partial sums of one result, and to store it
TYPICAL_DEPTH = 64
AMX_PRODUCTS_PER_CYCLE = 256  # half of its peak, which needs both operands in the first cache
CYCLES_TO_FINISH = 0.3  # a sum, beside which AMX is not slow
LEAST_PAIRED = 16  # depth and columns, and the rows for which it pays to pair weights in each run
# A transposed constant this large and this wide is likely an embedding, which a gather reads as it is.
BYTES_READ_IN_PLACE = 16 << 20
COLUMNS_PER_DEPTH = 8
DEPTH_PER_TRANSPOSED_ROW = 32  # with fewer rows, long dot products are quicker than transposing their columns
BYTES_PACKED_EACH_RUN = 256 << 10  # a smaller matrix stays in the cache, where each block can copy it


class Weights(NamedTuple):
    """Matrices in the form that `tile` wants. The buffer's axes are the batch's, then others."""

    buffer: Buffer
    tile: Tile
    steps: tuple[int, int]  # those of `Columns`

    @classmethod
    def in_panels(cls, packed: Buffer, tile: Tile) -> Weights:
        """From what `pack_panels` made."""
        layout = Layout(packed.shape[1:], packed.strides[1:], packed.layout.offset)
        return cls(packed.at(layout), tile, (packed.shape[-2], packed.strides[0]))


def cycles_per_row(tile: Tile, depth: int, columns: int) -> float:
    """An estimate, for data that is in the cache."""
    padded = -(-columns // tile.width) * tile.width
    if tile.form == "amx":
        return padded * (max(depth, tile.width) / AMX_PRODUCTS_PER_CYCLE + CYCLES_TO_FINISH)
    sums, loads = tile.height * tile.vectors, tile.height + tile.vectors
    each = max(sums, loads) / sums / FMAS_PER_CYCLE / (2 if tile.paired else 1)
    if tile.form == "columns":
        return padded * (-(-depth // tile.lanes) * each + CYCLES_TO_FOLD)
    return padded / tile.lanes * (depth * each + 1)


@functools.lru_cache(1024)
def panel_tile(dtype: DType, columns: int) -> Tile:
    full = lanes(dtype)
    if columns <= full:
        return Tile("panels", 8, 1, full if 2 * columns > full else max(full // 2, 2))
    usual, *others = (Tile("panels", *shape, full) for shape in PANEL_TILES[REGISTERS])
    return _cheapest(usual, others, TYPICAL_DEPTH, columns)


def _cheapest(usual: Tile, others: Sequence[Tile], depth: int, columns: int) -> Tile:
    cycles = functools.partial(cycles_per_row, depth=depth, columns=columns)
    best = min(others, key=cycles)
    return best if cycles(best) < WORTH_COMPILING * cycles(usual) else usual


@functools.lru_cache(1024)
def _candidates(dtype: DType, few_rows: bool, depth: int, columns: int) -> tuple[Tile, Tile]:
    """The best tile for weights in any form, and the best for weights in columns."""
    sides = (8, 1) if columns == 1 else (4, 2) if columns == 2 else (4, 3 if REGISTERS == 16 else 4)
    along = Tile("columns", *sides, lanes(dtype))
    best = _cheapest(panel_tile(dtype, columns), [along], depth, columns)
    if few_rows and columns > 2:
        along = along._replace(height=2, vectors=4)
    return along if best.form == "columns" else best, along


def half_of(step: Step, *operands: Buffer) -> DType | None:
    """The half to which a product rounds these operands, if it does."""
    dtype = operand_dtype(step, *operands)
    return dtype if dtype in HALVES else None


def pairs_form(half: DType | None) -> Literal["amx", "pairs"] | None:
    """How this processor multiplies such halves without widening them, if it can."""
    if half != bfloat16:
        return None
    return "amx" if bfloat.has_tiles() else "pairs" if bfloat.has_quick_pairs() else None


def _paired_tile(usual: Tile, depth: int, columns: int) -> Tile | None:
    if min(depth, columns) < LEAST_PAIRED or not (form := pairs_form(usual.half)):
        return None
    if form == "amx":
        return Tile(form, 2 * bfloat.SIDE, 2, bfloat.SIDE, usual.half)
    return panel_tile(widened(bfloat16), columns)._replace(form=form, lanes=bfloat.SIDE, half=usual.half)


def arrange(step: Step, b: Buffer, rows: int, depth_axes: int = 1, half: DType | None = None) -> Weights:
    """`b` is [*batch, *depth, columns], and each of its matrices will meet this many rows.

    The rows never decide how a constant is packed, so a session holds one copy of it.
    """
    *batch, columns = b.shape
    batch, depth = batch[:-depth_axes], math.prod(batch[-depth_axes:])
    tiles = _candidates(widened(b.dtype), hint(rows) <= 2, hint(depth), hint(columns))
    best, along = (tile._replace(half=half) for tile in tiles)
    paired = _paired_tile(best, hint(depth), hint(columns))
    transposed = depth_axes == 1 and same(b.strides[-2], 1) and not same(b.strides[-1], 1)
    large = hint(depth * columns) * b.dtype.itemsize >= BYTES_READ_IN_PLACE
    embedding = transposed and large and hint(columns) >= COLUMNS_PER_DEPTH * hint(depth)
    constant = _distinct(b, tuple(batch)).constant
    if constant and (paired or (half and half != b.dtype)):
        return _packed(step, b, tuple(batch), depth, paired or best)
    if constant and (not embedding or seems_narrow(b.storage.host)):
        return _packed(step, b, tuple(batch), depth, along if embedding else best)
    if paired and hint(rows) >= LEAST_PAIRED:
        return _packed_each_run(step, _reshaped(step, b, (*batch, depth, columns)), paired)
    few = hint(rows) <= 2 * along.height
    if embedding:  # transposing it costs the same however few rows come
        few = lower_bound(rows) <= max(2 * along.height, hint(depth) // DEPTH_PER_TRANSPOSED_ROW)
    by_columns = best.form == "columns" or (transposed and few)
    if by_columns or embedding:
        last = len(b.shape) - 1
        b = b.at(b.layout.transpose([*range(len(batch)), last, *range(len(batch), last)]))
        b = _reshaped(step, b, (*batch, columns, depth))
        return Weights(b, along if by_columns else best._replace(form="transposed"), (b.strides[-2], 1))
    b = _reshaped(step, b, (*batch, depth, columns))
    if hint(rows) > MOST_ROWS and hint(depth * columns) * b.dtype.itemsize >= BYTES_PACKED_EACH_RUN:
        return _packed_each_run(step, b, best)
    return Weights(b, best._replace(form="rows"), (1, b.strides[-2]))


def _reshaped(step: Step, x: Buffer, shape: Ints) -> Buffer:
    """With dense rows, by a copy if need be."""
    layout = x.layout if same(x.shape, shape) else x.layout.reshape(shape)
    return with_dense_rows(step, x.at(layout)) if layout else _reshaped(step, step.dense(x), shape)


def _distinct(b: Buffer, batch: Ints) -> Buffer:
    """Without the matrices that only repeat others, and with strides that do not tell how often they did."""
    shape = tuple(1 if same(stride, 0) else n for n, stride in zip(batch, b.strides)) + b.shape[len(batch) :]
    return b.at(b.layout._replace(shape=shape).broadcast(shape)) if batch else b


def _repeated(weights: Weights, distinct: Ints, batch: Ints) -> Weights:
    """From one axis of distinct matrices to the axes of the batch."""
    if not batch:
        return weights
    buffer, numbers = weights.buffer, Layout.dense(distinct[: len(batch)]).broadcast(batch)
    strides = tuple(n * buffer.strides[0] for n in numbers.strides)
    return weights._replace(buffer=buffer.at(Layout(batch, strides, buffer.layout.offset)))


def _packed(step: Step, b: Buffer, batch: Ints, depth: int, tile: Tile) -> Weights:
    source, shape = _distinct(b, batch), (-1, depth, b.shape[-1])
    if tile.form == "columns":
        packed = step.packed(
            source, ("columns", tile.half), lambda x: pack_columns(step, x.reshape(shape), tile)
        )
        return _repeated(Weights(packed, tile, (depth, 1)), source.shape, batch)
    key = tile.form, tile.width, tile.half
    packed = step.packed(source, key, lambda x: pack_panels(step, x.reshape(shape), tile))
    return _repeated(Weights.in_panels(packed, tile), source.shape, batch)


def _packed_each_run(step: Step, b: Buffer, tile: Tile) -> Weights:
    source = _distinct(b, b.shape[:-2])
    matrices = _reshaped(step, source, (math.prod(source.shape[:-2]), *b.shape[-2:]))
    packed = step.scratch(packed_dtype(b.dtype, tile), panels_shape(matrices.shape, tile))
    launch = packing(step, matrices, packed, tile)
    step.launch(launch.code, *launch.arguments, **launch.options)
    return _repeated(Weights.in_panels(packed, tile), source.shape, b.shape[:-2])
