"""Products and convolutions by tiles, which apply the epilogue as they store their results."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from tailrace.kernels.gpu.fusion import launch_finished_rows
from tailrace.kernels.gpu.grids import (
    AMPERE,
    architecture,
    blocks_for,
    common_factor,
    divisor,
    divisors,
    index_type,
    pack_length,
    reach,
    shared_limit,
)
from tailrace.kernels.gpu.matmul import tilings
from tailrace.kernels.gpu.matmul.operands import TILES_CU, left_operand, right_operand, spread_windows
from tailrace.kernels.gpu.matmul.tilings import Product, Tile
from tailrace.kernels.gpu.windows import Windows
from tailrace.kernels.native import Buffer, Step
from tailrace.kernels.native.formula import Fusion
from tailrace.kernels.native.precision import operand_dtype
from tailrace.registry import DType, Ints, kernel
from tailrace.registry.dtypes import HALVES, REALS, float32, widened
from tailrace.registry.layout import Layout
from tailrace.registry.sizes import ceil_div, hint, provably, same, sym_min, upper_bound


class Reader(NamedTuple):
    """How a's rows are read: a kernel of tiles.cu, and what it takes after those that the two share."""

    kernel: str
    offset_type: DType
    parameters: tuple[Any, ...]
    arguments: tuple[Any, ...]


def uses_matrix_units(step: Step, dtype: DType) -> bool:
    rounded = dtype in HALVES or (dtype == float32 and step.device.precision == "tf32")
    return rounded and architecture(step) >= AMPERE


def tiles_for(step: Step, dtype: DType) -> tuple[Tile, ...]:
    if uses_matrix_units(step, dtype):
        tiles: tuple[Tile, ...] = tilings.MATRIX_TILES
    else:
        tiles = tilings.PLAIN_TILES if dtype == float32 else tilings.SMALLEST_TILES
    return tuple(tile for tile in tiles if tile.options["shared"] <= shared_limit(step))


def multiply(step: Step, a: Buffer, b: Buffer, epilogue: Fusion | None) -> None:
    """For a single b, and an a with any batch axes."""
    dtype, (terms, columns) = operand_dtype(step, a, b), b.shape[-2:]
    shape = math.prod(a.shape[:-1]), terms
    a = a if a.layout.reshape(shape) else step.dense(a)
    a = left_operand(step, a.at(a.layout.reshape(shape)), dtype)  # type: ignore[arg-type]
    b = b.at(Layout((1, terms, 1, columns), (0, b.strides[-2], 0, b.strides[-1]), b.layout.offset))
    _launch(step, Reader("multiply_tiles", index_type(reach(a)), (), (a.strides[0],)), a, b, epilogue)


@kernel("_Conv", device="gpu", dtypes=REALS, native=True, mixed=True)
def conv(step: Step, x: Buffer, filter: Buffer, *, epilogue: Fusion | None, **geometry: Ints) -> None:
    *taps, taken, outputs = map(int, filter.shape)
    dtype, groups = operand_dtype(step, x, filter), int(x.shape[4] // taken)
    windows, pack = Windows(x.shape, tuple(taps), **geometry), pack_length(dtype)
    if groups == 1 and taken < pack and taps[2] > 1 and same(windows.dilations[2], 1):
        (x, windows), taken = spread_windows(step, x, windows, dtype), taken * taps[2]
    x = x.at(Layout.dense([math.prod(x.shape[:4]) * groups, x.shape[4] // groups], x.layout.offset))
    x = left_operand(step, x, dtype)
    windows = windows._replace(shape=(*windows.shape[:4], groups * x.shape[1]))
    shape = math.prod(windows.taps), taken, groups, outputs // groups
    arguments = windows.sliding, *map(divisor, (x.shape[1] // pack, *windows.taps[:0:-1])), windows.dilations
    reader = Reader("convolve_tiles", windows.offset_type(), (_padded(windows),), arguments)
    _launch(step, reader, x, filter.at(Layout.dense(shape, filter.layout.offset)), epilogue)


def _padded(windows: Windows) -> int:
    """A bit for each axis along which a window may leave the input."""
    axes = zip(windows.shape[1:4], *windows[1:])
    return sum(
        (not (provably(pad <= 0) and provably((size - 1) * stride + (taps - 1) * apart - pad < n))) << axis
        for axis, (n, taps, stride, apart, pad, size) in enumerate(axes)
    )


def _launch(step: Step, reader: Reader, a: Buffer, b: Buffer, epilogue: Fusion | None) -> None:
    """a comes from `left_operand`, and b is as `right_operand` takes it."""
    name, index, parameters, arguments = reader
    (out,), dtype, (taps, _, groups, columns) = step.outputs, a.dtype, b.shape
    rows, terms, matrix_units = math.prod(out.shape[:-1]), taps * a.shape[1], uses_matrix_units(step, dtype)
    b = right_operand(step, b, dtype, matrix_units)
    product = Product(hint(terms) * dtype.itemsize, hint(columns), groups)
    tile, shares = tilings.quickest(tiles_for(step, dtype), product, hint(rows), upper_bound(out.size))
    sums = step.scratch(widened(dtype), [shares, out.size]) if shares > 1 else out
    lanes = common_factor(columns, tile.longest_run(sums.dtype))

    counts = [ceil_div(columns, tile.width), ceil_div(rows, tile.height)]
    strips_first = hint(columns) <= hint(rows)
    tiles = math.prod(counts) * groups * shares
    grid = (
        rows,
        columns,
        tiles,
        shares,
        strips_first,
        *divisors([*counts[:: 1 if strips_first else -1], groups]),
    )
    index = max(index, index_type(sums.size, reach(b)), key=lambda x: x.itemsize)
    aligned = a.storage.slot is None and b.storage.slot is None
    launch_finished_rows(
        *(step, epilogue if shares == 1 else None, sums, lanes, matrix_units),
        TILES_CU[
            (name, tile.spelled(dtype, lanes), tile.options["shared"], index, lanes, aligned, *parameters)
        ],
        *(a, b, sums, grid, terms // pack_length(dtype), b.strides[0], *arguments),
        blocks=sym_min(tiles, tile.resident * tilings.MULTIPROCESSORS) if matrix_units else tiles,
        weights=b,
        **tile.options,
    )
    if shares > 1:
        lanes = common_factor(columns * groups, tilings.PLAIN_RUN)
        packs, code = out.size // lanes, TILES_CU["add_shares", lanes]
        arguments = sums, out, packs, shares, divisor(columns * groups // lanes)
        launch_finished_rows(
            step, epilogue, out, lanes, matrix_units, code, *arguments, blocks=blocks_for(packs)
        )
