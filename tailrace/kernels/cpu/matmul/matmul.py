"""Batches of matrix products."""

from __future__ import annotations

import functools
import math
from typing import Any

from tailrace.kernels.cpu.geometry import with_dense_rows
from tailrace.kernels.cpu.llvm import Callback, Pointer, Value, jit, loop, stack, variable
from tailrace.kernels.cpu.matmul.blocks import Room, compute_block, ending, room_for
from tailrace.kernels.cpu.matmul.grid import Grid, plan_blocks
from tailrace.kernels.cpu.matmul.operands import MOST_ROWS, Columns, Rows, Tile
from tailrace.kernels.cpu.matmul.weights import Weights, arrange, half_of
from tailrace.kernels.native import Buffer, Step
from tailrace.kernels.native.formula import Fusion
from tailrace.registry import Ints, kernel
from tailrace.registry.dtypes import FLOATS, int64
from tailrace.registry.layout import Layout, merge_axes
from tailrace.registry.sizes import Int


@kernel("_MatMul", device="cpu", dtypes=FLOATS, native=True, strided=True, mixed=True)
def matmul(step: Step, a: Buffer, b: Buffer, *, epilogue: Fusion | None = None) -> None:
    weights = arrange(step, b, a.shape[-2], half=half_of(step, a, b))
    out, then = ending(step, epilogue, weights.tile)
    launch_product(step, a, weights, b.shape[-1], out, then)


def launch_product(
    step: Step, a: Buffer, weights: Weights, columns: Int, out: Buffer | None, then: tuple[Any, ...]
) -> None:
    """With no `out`, each tile of sums lasts only while the Callback runs that `then` holds."""
    (*batch, rows, depth), a, tile = a.shape, with_dense_rows(step, a), weights.tile
    grid, tasks = plan_blocks(step.device.threads, (math.prod(batch), rows, columns), depth, tile, a.dtype)
    room = room_for(step, grid, tasks, tile, a.dtype, depth, out)
    axes = _batch_axes(a.shape[:-2], a.strides[:-2], weights.buffer.strides[: len(batch)])
    operands = a, weights.buffer, *room, grid, axes, len(axes), depth, a.strides[-2], weights.steps
    step.launch(_matmul(tile=tile), *operands, *then, tasks=tasks)


@functools.lru_cache(1024)
def _batch_axes(shape: Ints, a_strides: Ints, b_strides: Ints) -> list[int]:
    """The size of each and its two strides, from the last axis on."""
    a, b = merge_axes([Layout(shape, a_strides), Layout(shape, b_strides)])
    return [n for axis in zip(a.shape[::-1], a.strides[::-1], b.strides[::-1]) for n in axis]


@jit
def _matmul(
    a: Pointer,
    b: Pointer,
    room: Room,
    sizes: tuple[Value, ...],
    axes: Pointer,
    axes_size: Value,
    depth: Value,
    a_pitch: Value,
    b_steps: tuple[Value, ...],
    then: Callback,
    *,
    tile: Tile,
) -> None:
    grid, offsets = Grid(*sizes), stack(int64, MOST_ROWS)
    with grid.blocks() as (matrix, top, bottom, start, stop):
        rest, left, right = variable(matrix), variable(a), variable(b)
        with loop(0, axes_size, 3) as at:
            index = rest.get() % axes[at]
            left.add(index * axes[at + 1])
            right.add(index * axes[at + 2])
            rest.set(rest.get() // axes[at])
        with loop(top, bottom) as i:
            offsets[i - top] = i * a_pitch
        rows, weights = Rows(left.get(), offsets, bottom - top, depth), Columns(right.get(), *b_steps)
        corner = matrix * grid.rows + top, start
        compute_block(rows, weights.after(start), corner, stop - start, room, then, tile)
