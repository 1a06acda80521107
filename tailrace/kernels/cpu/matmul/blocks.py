"""A block of a product, from its rows to its epilogue, and the memory in which a worker computes it.

Rows that a tile cannot read as they are, since they must be rounded or paired, are staged once for all the
block's columns. Sums that the output cannot hold stay in the worker's scratch until the epilogue takes them.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tailrace.kernels.cpu.fusion import finishing
from tailrace.kernels.cpu.llvm import (
    CACHE_LINE,
    Callback,
    Pointer,
    Value,
    jit,
    lanes,
    loop,
    smaller,
    vectors,
    worker,
    workers_for,
)
from tailrace.kernels.cpu.llvm.bfloat import SIDE, narrowed
from tailrace.kernels.cpu.matmul import amx
from tailrace.kernels.cpu.matmul.grid import Grid
from tailrace.kernels.cpu.matmul.operands import Columns, Rows, Tile
from tailrace.kernels.cpu.matmul.tiles import multiply
from tailrace.kernels.native import Buffer, Step
from tailrace.kernels.native.formula import Formula, Fusion, Term, cast
from tailrace.registry import DType
from tailrace.registry.dtypes import uint32, widened
from tailrace.registry.sizes import Int, ceil_div, hint

RESULT_BYTES = 96 << 10  # that are computed before the epilogue takes them


class Room(NamedTuple):
    """Buffers and numbers while planning, and Pointers and Values in a kernel."""

    sums: Any  # the output, or scratch
    sums_each: Any  # elements for each worker, or 0 in the output
    pitch: Any
    at_once: Any  # columns
    rows: Any  # scratch, or None
    rows_each: Any


def room_for(
    step: Step, grid: Grid, tasks: Int, tile: Tile, rows: DType, depth: Int, out: Buffer | None
) -> Room:
    """For rows of this dtype and depth. With no `out`, the sums go to scratch."""
    dtype, workers = widened(rows), workers_for(step, tasks)
    height = ceil_div(grid.most_rows, SIDE) * SIDE if tile.form == "amx" else grid.most_rows
    panels = max(1, RESULT_BYTES // (hint(height) * tile.width * dtype.itemsize))
    at_once = min(panels, ceil_div(max(1, hint(grid.columns)), tile.width)) * tile.width
    if out is not None:
        sums = out, 0, out.shape[-1]
    else:
        pitch = skewed(at_once, dtype)
        sums = step.scratch(dtype, (workers, height * pitch)), height * pitch, pitch
    if not (tile.paired or tile.half):
        return Room(*sums, at_once, None, 0)
    run, staged = (2 * SIDE, uint32) if tile.paired else (lanes(dtype), dtype)
    each = height * ceil_div(depth, run) * (SIDE if tile.paired else run)
    return Room(*sums, at_once, step.scratch(staged, (workers, each)), each)


def skewed(elements: Int, dtype: DType) -> Int:
    """An odd number of cache lines, so that arrays this far apart fall in different sets of the cache."""
    line = CACHE_LINE // dtype.itemsize
    return (ceil_div(elements, line) // 2 * 2 + 1) * line


def ending(step: Step, epilogue: Fusion | None, tile: Tile) -> tuple[Buffer | None, tuple[Any, ...]]:
    """The output if it can take the sums as they are, and the Callback that finishes them."""
    (out,) = step.outputs
    if out.dtype == widened(out.dtype) and tile.form != "amx":
        return out, finishing(step, epilogue) if epilogue else (_nothing(),)
    if epilogue is None:
        terms = Term("result", widened(out.dtype)), cast(0, out.dtype)
        epilogue = Fusion(Formula(terms, (1,)), (), (out,), {})
    return None, finishing(step, epilogue, apart=True)


@jit
def _nothing() -> None:
    """Stands in for an epilogue, so that products with one and without one share their code."""


def compute_block(
    a: Rows, b: Columns, corner: tuple[Value, Value], columns: Value, room: Room, then: Callback, tile: Tile
) -> None:
    """`corner` is the row and the column of the block's first result. `finishing` describes `then`."""
    if room.rows is not None:
        a = _staged(a, room.rows + worker() * room.rows_each, tile)
    with loop(0, columns, room.at_once) as done:
        row, column, count = corner[0], corner[1] + done, smaller(room.at_once, columns - done)
        in_output = (room.sums_each == 0).astype(row.dtype)
        sums = room.sums + worker() * room.sums_each + (row * room.pitch + column) * in_output
        if tile.form == "amx":
            amx.multiply_tiles(a.base, a.size, a.depth, b.after(done).base, sums, room.pitch, count)
        else:
            multiply(a, b.after(done), sums, room.pitch, count, tile)
        then(row, a.size, column, count, sums.address, room.pitch)


def _staged(a: Rows, target: Pointer, tile: Tile) -> Rows:
    """A rounded copy, whose rows end in zeros. If it is of pairs, its depth counts them."""
    run = 2 * SIDE if tile.paired else lanes(target.dtype)
    pitch = (a.depth + (run - 1)) // run * (SIDE if tile.paired else run)
    upcoming = a.base + a.offsets[a.size - 1] + a.depth
    with loop(a.size) as i:
        source = a.base + a.offsets[i]
        a.offsets[i] = i * pitch
        for k, mask in vectors(0, a.depth, run):
            x = source.load(k, run, mask)
            if tile.paired:
                at = amx.place_of(i, k >> 1, pitch) if tile.form == "amx" else i * pitch + (k >> 1)
                target[at] = narrowed(x).bitcast(uint32)
            else:
                target[i * pitch + k] = tile.operand(x)
    depth = pitch if tile.form == "amx" else (a.depth + 1) >> 1 if tile.paired else a.depth
    return Rows(target, a.offsets, a.size, depth, upcoming)
