"""Convolution as a product whose rows overlap.

A task copies the input that a block of outputs reads into its own scratch, as [x, taps, channel], where
the taps are those in depth and height and the padding is zeros. The window of each output is then one
run of memory, which shares all but a stride with its neighbour's: nothing is repeated along the width.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from tailrace.kernels.cpu.geometry import Axis, axes_of, strays, with_dense_rows
from tailrace.kernels.cpu.llvm import (
    CACHE_LINE,
    Callback,
    Pointer,
    Value,
    covering,
    jit,
    lanes,
    loop,
    runs_of,
    splat,
    stack,
    variable,
    where,
    worker,
    workers_for,
)
from tailrace.kernels.cpu.matmul import winograd
from tailrace.kernels.cpu.matmul.blocks import Room, compute_block, ending, room_for
from tailrace.kernels.cpu.matmul.grid import Grid, plan_blocks
from tailrace.kernels.cpu.matmul.operands import MOST_ROWS, Columns, Rows, Tile
from tailrace.kernels.cpu.matmul.weights import arrange, half_of, pairs_form
from tailrace.kernels.native import Buffer, Step
from tailrace.kernels.native.formula import Fusion
from tailrace.registry import DType, Ints, kernel
from tailrace.registry.dtypes import FLOATS, int64, widened
from tailrace.registry.layout import Layout
from tailrace.registry.sizes import ceil_div


class Staging(NamedTuple):
    """How input columns are laid side by side. Windows that are dilated or apart are copied one by one."""

    channels: Any  # of a group
    step: Any  # between the input columns of neighbouring staged columns
    advance: Any  # staged columns from one window to the next
    span: Any  # staged columns in a window
    taps: Any  # along the width, in each staged column


@kernel("_Conv", device="cpu", dtypes=FLOATS, native=True, strided=True, mixed=True)
def conv(step: Step, x: Buffer, filter: Buffer, *, epilogue: Fusion | None = None, **geometry: Ints) -> Any:
    if strays(axes_of(x, filter.shape, **geometry)):
        return NotImplemented
    x, half = with_dense_rows(step, x), half_of(step, x, filter)
    axes = axes_of(x, filter.shape, **geometry)
    if pairs_form(half) != "amx" and (patch := winograd.choose_patch(x, filter, axes)):
        return winograd.launch(step, x, filter, axes, patch, half, epilogue)
    return _launch(step, x, filter, axes, half, epilogue)


def _launch(
    step: Step, x: Buffer, filter: Buffer, axes: tuple[Axis, ...], half: DType | None, epilogue: Fusion | None
) -> None:
    *taps, channels, outputs = filter.shape
    groups, pixels, depth = (
        x.shape[4] // channels,
        math.prod(step.outputs[0].shape[:4]),
        math.prod(taps) * channels,
    )
    *apart, output = filter.strides
    grouped = Layout(
        (*taps, channels, groups, outputs // groups),
        (*apart, output * (outputs // groups), output),
        filter.layout.offset,
    )
    weights = arrange(step, filter.at(grouped.transpose((4, 2, 0, 1, 3, 5))), pixels, 4, half)
    shape, tile = (groups, pixels, outputs // groups), weights.tile
    grid, tasks = plan_blocks(step.device.threads, shape, depth, tile, x.dtype)
    across = axes[2]
    if across.dilation == 1 and across.stride < across.taps:
        staging = Staging(channels, 1, across.stride, across.taps, 1)
    else:
        staging = Staging(channels, across.stride, 1, 1, across.taps)
    # Windows are rounded as they are copied, but they overlap in ways that pairs cannot.
    each, dtype = ceil_div(grid.most_rows * depth, CACHE_LINE) * CACHE_LINE, widened(x.dtype)
    windows = step.scratch(x.dtype if tile.paired else dtype, (workers_for(step, tasks), each))
    out, then = ending(step, epilogue, tile)
    room = room_for(step, grid, tasks, tile if tile.paired else tile._replace(half=None), dtype, depth, out)
    sizes = x.strides[0], weights.buffer.strides[0], weights.steps
    operands = x, weights.buffer, *room, windows, each, grid, *axes, staging, *sizes
    code = _convolve(tile=tile, piece=min(int(channels), lanes(windows.dtype)))
    step.launch(code, *operands, *then, tasks=tasks)


@jit
def _convolve(
    x: Pointer,
    filter: Pointer,
    room: Room,
    windows: Pointer,
    each: Value,
    sizes: tuple[Value, ...],
    deep: tuple[Value, ...],
    down: tuple[Value, ...],
    across: tuple[Value, ...],
    layout: tuple[Value, ...],
    image_step: Value,
    group_step: Value,
    filter_steps: tuple[Value, ...],
    then: Callback,
    *,
    tile: Tile,
    piece: int,
) -> None:
    grid, staging = Grid(*sizes), Staging(*layout)
    depth, height, width = axes = Axis(*deep), Axis(*down), Axis(*across)
    staged, offsets = windows + worker() * each, stack(int64, MOST_ROWS)
    column_size = staging.taps * depth.taps * height.taps * staging.channels
    with grid.blocks() as (group, top, bottom, start, stop):
        used = variable(0)
        with runs_of(top, bottom, width.size) as (line, left, count):
            plane = line // height.size
            image = x + plane // depth.size * image_step + group * staging.channels
            corner = plane % depth.size, line % height.size, left
            columns = (count - 1) * staging.advance + staging.span
            _stage(image, staged + used.get(), axes, corner, columns, column_size, staging, piece, tile)
            with loop(count) as i:
                offsets[line * width.size + left - top + i] = used.get() + i * staging.advance * column_size
            used.add(columns * column_size)
        rows = Rows(staged, offsets, bottom - top, staging.span * column_size)
        weights = Columns(filter + group * group_step, *filter_steps).after(start)
        compute_block(rows, weights, (top, group * grid.columns + start), stop - start, room, then, tile)


def _stage(
    image: Pointer,
    staged: Pointer,
    axes: tuple[Axis, Axis, Axis],
    corner: tuple[Value, Value, Value],
    columns: Value,
    column_size: Value,
    staging: Staging,
    piece: int,
    tile: Tile,
) -> None:
    """Copies the input of neighbouring outputs in one line, the first of which is at `corner`."""
    (depth, height, width), target = axes, variable(staged)
    with loop(staging.taps) as tap:
        x = width.place(corner[2], tap)
        inside = width.inside(x, staging.step, columns)
        with loop(depth.taps) as i, loop(height.taps) as j:
            z, y = depth.place(corner[0], i), height.place(corner[1], j)
            start, stop = (where(depth.holds(z) & height.holds(y), edge, 0) for edge in inside)
            source = image + z * depth.apart + y * height.apart + x * width.apart
            with loop(start, stop) as column:
                for at in _pieces(staging.channels, piece, staged):
                    values = source.load(column * staging.step * width.apart + at, piece)
                    target.get()[column * column_size + at] = values if tile.paired else tile.operand(values)
            with loop(columns - (stop - start)) as n:
                for at in _pieces(staging.channels, piece, staged):
                    column = where(n < start, n, n + (stop - start))
                    target.get()[column * column_size + at] = splat(0, staged.dtype, piece)
            target.add(staging.channels)


def _pieces(channels: Value, piece: int, staged: Pointer) -> Iterator[Any]:
    """Channels that fill no vector are one piece, whose length is built in."""
    if piece < lanes(staged.dtype):
        yield 0
    else:
        with covering(channels, piece) as at:
            yield at
