"""Cuts the output of a batch of products into blocks, and deals them to tasks."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from tailrace.kernels.cpu.llvm import Value, loop, share, smaller
from tailrace.kernels.cpu.llvm.launch import CYCLES_PER_TASK
from tailrace.kernels.cpu.matmul import amx
from tailrace.kernels.cpu.matmul.operands import MOST_ROWS, Tile
from tailrace.kernels.cpu.matmul.weights import cycles_per_row
from tailrace.registry import DType
from tailrace.registry.dtypes import bfloat16, widened
from tailrace.registry.sizes import Int, ceil_div, hint, indicator, scaled, sym_max, sym_min, symbols_in

BLOCK_BYTES = 2 << 20  # of the rows of a block ...
CACHED_BYTES = 256 << 10  # ... and of those that must stay in the second cache
CYCLES_PER_FETCHED_BYTE = 0.1
MOST_TASKS_PER_THREAD = 16
STRAGGLER = 0.25  # the part of a block by which the last thread is expected to finish late


class Costs(NamedTuple):
    """In cycles. A block must fetch, or prepare, each of its rows and each of its columns."""

    result: float
    row: float
    column: float


class Grid(NamedTuple):
    """Numbers while planning, and Values in a kernel. Blocks hold whole tiles, as evenly as can be."""

    matrices: Any
    rows: Any
    columns: Any
    row_blocks: Any
    column_blocks: Any
    height: Any  # of a tile
    width: Any

    @property
    def most_rows(self) -> Int:
        return sym_min(self.rows, _longest(self.rows, self.height, self.row_blocks))

    @contextlib.contextmanager
    def blocks(self) -> Iterator[tuple[Value, Value, Value, Value, Value]]:
        """Loops over this task's: the matrix, then the start and the stop of its rows and of its columns."""
        with loop(*share(self.matrices * self.row_blocks * self.column_blocks)) as block:
            band = block // self.column_blocks
            rows = _part(self.rows, self.height, band % self.row_blocks, self.row_blocks)
            columns = _part(self.columns, self.width, block % self.column_blocks, self.column_blocks)
            yield band // self.row_blocks, *rows, *columns


def _part(size: Value, unit: Value, number: Value, parts: Value) -> tuple[Value, Value]:
    units = (size + unit - 1) // unit
    each, spare = units // parts, units % parts
    start = number * each + smaller(number, spare)
    return start * unit, smaller((start + each + (number < spare).astype(size.dtype)) * unit, size)


def _longest(size: int, unit: int, parts: int) -> int:
    return ceil_div(size, unit * parts) * unit


@functools.lru_cache(4096)
def plan_blocks(
    threads: int, shape: tuple[int, int, int], depth: int, tile: Tile, dtype: DType
) -> tuple[Grid, int]:
    """For plain products: the grid, and the number of tasks."""
    columns, depth = hint(shape[2]), hint(depth)
    row_bytes = depth * (bfloat16 if tile.paired else widened(dtype)).itemsize
    fetch = row_bytes * CYCLES_PER_FETCHED_BYTE
    costs = Costs(cycles_per_row(tile, depth, columns) / max(columns, tile.width), fetch, fetch)
    # Weights in columns have no slabs, so all of the block is read again for each few of them.
    room = CACHED_BYTES if tile.form == "columns" else BLOCK_BYTES
    most_rows = min(amx.MOST_ROWS if tile.form == "amx" else MOST_ROWS, room // row_bytes)
    return cut(threads, shape, (tile.height, tile.width), most_rows, costs)


@functools.lru_cache(4096)
def cut(
    threads: int, shape: tuple[int, int, int], tile: tuple[int, int], most_rows: int, costs: Costs
) -> tuple[Grid, int]:
    """The grid for [matrices, rows, columns] that should finish soonest, and its number of tasks."""
    (matrices, rows, columns), (height, width) = shape, tile
    row_tiles, column_tiles = ceil_div(rows, height), ceil_div(columns, width)
    fewest = ceil_div(row_tiles, max(1, most_rows // height))
    if symbols_in(shape):
        return _cut_in_run(threads, Grid(*shape, fewest, 1, *tile), costs)

    def cycles(m: float, n: float) -> float:
        return m * n * costs.result + m * costs.row + n * costs.column

    worthwhile = int(matrices * cycles(rows, max(columns, width)) / CYCLES_PER_TASK)
    threads = min(threads, worthwhile)
    if threads <= 1:
        return Grid(*shape, fewest, 1, *tile), 1

    def finish(blocks: tuple[int, int]) -> float:
        down, across = blocks
        largest = cycles(min(rows, _longest(rows, height, down)), _longest(columns, width, across))
        rounds = -(-matrices * down * across // threads)
        return (rounds - 1) * cycles(rows / down, max(width, columns / across)) + (1 + STRAGGLER) * largest

    candidates = [(min(row_tiles, -(-fewest // threads) * threads), 1)]
    for wanted in (threads, 2 * threads, 4 * threads):
        for across in range(1, min(wanted, column_tiles) + 1):
            if wanted % across == 0:
                candidates.append((min(row_tiles, max(fewest, -(-wanted // (across * matrices)))), across))
    best = min(candidates, key=finish)
    tasks = threads * min(worthwhile // threads, MOST_TASKS_PER_THREAD)
    return Grid(*shape, *best, *tile), min(tasks, matrices * best[0] * best[1])


def _cut_in_run(threads: int, fewest: Grid, costs: Costs) -> tuple[Grid, Int]:
    """Symbolic sizes allow no search. Each matrix is shared out by rows or by columns, as costs less."""
    matrices, rows, columns, least, _, height, width = fewest
    if threads == 1:
        return fewest, 1
    each = scaled(rows * sym_max(columns, width), costs.result) + scaled(rows, costs.row)
    worthwhile = sym_max(matrices * (each + scaled(columns, costs.column)) // CYCLES_PER_TASK, 1)
    parts = ceil_div(sym_min(worthwhile, threads), matrices)
    row_tiles, column_tiles = ceil_div(rows, height), ceil_div(columns, width)

    def down(multiple: Int) -> Int:
        return sym_min(ceil_div(least, multiple) * multiple, row_tiles)

    across = sym_min(parts, column_tiles)
    # A further block of rows reads all the columns again, and the other way round.
    again = scaled((down(parts) - least) * columns, costs.column) - scaled((across - 1) * rows, costs.row)
    across = sym_max(across * indicator(again > 0), 1)
    row_blocks = down(ceil_div(parts, across))
    column_blocks = sym_max(across, sym_min(parts // row_blocks, column_tiles))
    tasks = sym_min(worthwhile, threads * MOST_TASKS_PER_THREAD, matrices * row_blocks * column_blocks)
    return fewest._replace(row_blocks=row_blocks, column_blocks=column_blocks), sym_max(tasks, 1)
