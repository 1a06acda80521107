"""Convolution with three taps along the height, the width or both, in up to four times fewer products.

A patch of input and the filter are read as polynomials and evaluated at a few points. At each point the
channels mix in a plain matrix product, and the patch of output is interpolated from the results.
Taps in depth count as more channels. Rounding errors are a few times those of the direct sum, but
they spread over the whole patch. So a pixel is summed directly instead if it is far smaller than the points
that it came from, as it is beside a huge input, or if those are not finite.

Halves would not bear the transforms, so operands are rounded before them, and the points are float32.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tailrace.kernels.cpu.geometry import Axis
from tailrace.kernels.cpu.llvm import (
    Callback,
    Pointer,
    Value,
    covering,
    fma,
    jit,
    lanes_within,
    loop,
    runs_of,
    smaller,
    splat,
    stack,
    variable,
    when,
    worker,
    workers_for,
)
from tailrace.kernels.cpu.matmul.blocks import ending, skewed
from tailrace.kernels.cpu.matmul.grid import Costs, Grid, cut
from tailrace.kernels.cpu.matmul.operands import MOST_ROWS, Columns, Rows, Tile
from tailrace.kernels.cpu.matmul.packing import pack_panels
from tailrace.kernels.cpu.matmul.patches import POINTS, Patch, Plane, clears, collect, spread, transform
from tailrace.kernels.cpu.matmul.tiles import multiply
from tailrace.kernels.cpu.matmul.weights import Weights, cycles_per_row, panel_tile
from tailrace.kernels.native import Buffer, Step
from tailrace.kernels.native.formula import Fusion
from tailrace.registry import DType
from tailrace.registry.dtypes import float32, int64, widened
from tailrace.registry.sizes import ceil_div, hint

LEAST_CHANNELS = 8
CYCLES_PER_TRANSFORMED_VECTOR = 6
CYCLES_PER_WEIGHT = 0.6  # to bring it from memory
WORTHWHILE = 0.8  # of the direct cost
CACHED_ELEMENTS = 48 << 10  # that a block's transformed input, and then its products, should not exceed
LEAST_ROWS = 36  # for which it pays to stream the weights
PLANES = 8  # of output in a block, which share transformed planes of input


class Sizes(NamedTuple):
    channels: Any
    image_step: Any
    planes: Any  # of output, in a block
    at_once: Any  # columns
    input_step: Any  # in the scratch, from one point to the next
    product_step: Any
    weight_step: Any
    room: Any  # of each worker


def _patches(patch: Patch, axes: Sequence[Axis]) -> tuple[Any, Any]:
    """How many cover a plane of output, down and across."""
    return (axes[1].size + patch.height - 1) // patch.height, (axes[2].size + patch.width - 1) // patch.width


def _costs(patch: Patch, depth: int, channels: int, outputs: int) -> Costs:
    tile = panel_tile(float32, outputs)
    transformed = CYCLES_PER_TRANSFORMED_VECTOR / tile.lanes
    result = cycles_per_row(tile, depth, outputs) / max(outputs, tile.width) + transformed
    return Costs(*(patch.points * n for n in (result, channels * transformed, depth * CYCLES_PER_WEIGHT)))


def choose_patch(x: Buffer, filter: Buffer, axes: Sequence[Axis]) -> Patch | None:
    """By the cost for one image, so that the size of a batch changes neither the weights nor the answers."""
    *taps, channels, outputs = filter.shape
    if not (
        filter.constant and widened(filter.dtype) == float32 and channels == x.shape[4] >= LEAST_CHANNELS
    ):
        return None
    tile = panel_tile(float32, outputs)
    axes = [axis._replace(size=hint(axis.size)) for axis in axes]
    if set(taps[1:]) not in ({3}, {1, 3}) or taps[0] > PLANES or outputs % tile.lanes:
        return None
    if any(axis.stride * axis.dilation > 1 for axis in axes):
        return None

    def cycles(patch: Patch) -> float:
        costs = _costs(patch, taps[0] * channels, channels, outputs)
        rows = axes[0].size * math.prod(_patches(patch, axes))
        return max(rows * (outputs * costs.result + costs.row), outputs * costs.column)

    best = min((Patch(*(side if n == 3 else 1 for n in taps[1:])) for side in POINTS), key=cycles)
    direct = math.prod(axis.size for axis in axes) * cycles_per_row(tile, filter.size // outputs, outputs)
    return best if cycles(best) < WORTHWHILE * direct else None


def launch(
    step: Step,
    x: Buffer,
    filter: Buffer,
    axes: Sequence[Axis],
    patch: Patch,
    half: DType | None,
    epilogue: Fusion | None,
) -> None:
    taps, _, _, channels, outputs = filter.shape
    tile = panel_tile(float32, outputs)._replace(half=half)
    pack = functools.partial(_transformed, step, patch, tile)
    weights = Weights.in_panels(step.packed(filter, (patch, tile), pack), tile)

    planes = min(PLANES, hint(axes[0].size)) if taps > 1 else 1
    most_rows = min(MOST_ROWS, max(LEAST_ROWS, CACHED_ELEMENTS // (patch.points * channels)))
    shape = ceil_div(axes[0].size, planes), x.shape[0] * math.prod(_patches(patch, axes)), outputs
    result, row, column = _costs(patch, taps * channels, channels, outputs)
    unit, costs = (
        (tile.height if planes == 1 else 1, tile.width),
        Costs(result * planes, row * planes, column),
    )
    grid, tasks = cut(step.device.threads, shape, unit, most_rows // planes, costs)

    panels = max(1, CACHED_ELEMENTS // (patch.points * hint(grid.most_rows) * planes * tile.width))
    at_once = min(panels, -(-outputs // tile.width)) * tile.width
    inputs, products = (
        skewed(grid.most_rows * (planes + taps - 1) * channels, float32),
        skewed(grid.most_rows * planes * at_once, float32),
    )
    room = patch.points * (inputs + products + skewed(channels, float32))
    scratch = step.scratch(float32, (workers_for(step, tasks), room))
    sizes = Sizes(channels, x.strides[0], planes, at_once, inputs, products, weights.buffer.strides[0], room)
    out, then = ending(step, epilogue, tile)
    sums = out or step.scratch(float32, step.outputs[0].shape)
    operands = x, step.dense(filter), weights.buffer, sums, scratch, grid, *axes, sizes, weights.steps
    code = _winograd(patch=patch, tile=tile, lanes=lanes_within(float32, channels))
    step.launch(code, *operands, *then, tasks=tasks)


def _transformed(step: Step, patch: Patch, tile: Tile, filter: np.ndarray) -> np.ndarray:
    """Panels of a matrix for each point."""
    taps = filter.transpose(1, 2, 0, 3, 4).reshape(math.prod(filter.shape[1:3]), -1, filter.shape[4])
    return pack_panels(step, taps, tile, patch.filter_matrix)


@jit
def _winograd(
    x: Pointer,
    filter: Pointer,
    weights: Pointer,
    out: Pointer,
    scratch: Pointer,
    blocks: tuple[Value, ...],
    deep: tuple[Value, ...],
    down: tuple[Value, ...],
    across: tuple[Value, ...],
    numbers: tuple[Value, ...],
    weight_steps: tuple[Value, ...],
    then: Callback,
    *,
    patch: Patch,
    tile: Tile,
    lanes: int,
) -> None:
    """The grid's rows are the patches in one plane of all images, and its matrices are stacks of planes."""
    grid, sizes, offsets = Grid(*blocks), Sizes(*numbers), stack(int64, MOST_ROWS)
    axes = Axis(*deep), Axis(*down), Axis(*across)
    inputs = scratch + worker() * sizes.room
    products = inputs + patch.points * sizes.input_step
    padded = products + patch.points * sizes.product_step
    with grid.blocks() as (layer, top, bottom, start, stop):
        planes = smaller(sizes.planes, axes[0].size - layer * sizes.planes)
        block, read = (
            _Block(x, filter, axes, patch, tile, sizes, grid.columns, top, bottom, layer * sizes.planes),
            planes + axes[0].taps - 1,
        )
        _spread_block(inputs, padded, block, read, lanes)
        with loop(bottom - top) as i, loop(planes) as plane:
            offsets[i * planes + plane] = (i * read + plane) * sizes.channels
        with loop(start, stop, sizes.at_once) as column:
            columns = smaller(sizes.at_once, stop - column)
            whole = (columns + (tile.width - 1)) // tile.width * tile.width
            with loop(patch.points) as point:
                a = inputs + point * sizes.input_step
                rows = Rows(a, offsets, (bottom - top) * planes, axes[0].taps * sizes.channels)
                b = Columns(weights + point * sizes.weight_step, *weight_steps).after(column)
                multiply(rows, b, products + point * sizes.product_step, sizes.at_once, whole, tile)
            _collect_block(products, out, block, planes, (column, columns), then, tile.lanes)


class _Block(NamedTuple):
    x: Pointer
    filter: Pointer
    axes: tuple[Axis, Axis, Axis]
    patch: Patch
    tile: Tile
    sizes: Sizes
    outputs: Value
    top: Value  # the first patch
    bottom: Value
    front: Value  # the first plane of output

    def pixel(self, image: Value, z: Value, y: Value, x: Value) -> Pointer:
        depth, height, width = self.axes
        return self.x + image * self.sizes.image_step + z * depth.apart + y * height.apart + x * width.apart

    @contextlib.contextmanager
    def strips(self, planes: Value) -> Iterator[tuple[Value, tuple[Value, Value, Value], Value, Value]]:
        """Neighbouring patches: their image, their first output, their count, and the first one's row.

        Rows are numbered by patch, then by plane.
        """
        down, across = _patches(self.patch, self.axes)
        with runs_of(self.top, self.bottom, across) as (line, left, count), loop(planes) as plane:
            corner = self.front + plane, line % down * self.patch.height, left * self.patch.width
            yield line // down, corner, count, (line * across + left - self.top) * planes + plane


def _spread_block(inputs: Pointer, padded: Pointer, block: _Block, planes: Value, lanes: int) -> None:
    patch, sizes = block.patch, block.sizes
    with block.strips(planes) as (image, (z, y, left), count, row), loop(count) as i:
        window = _window(image, (z, y, left + i * patch.width), padded, block, lanes)
        with covering(sizes.channels, lanes) as at:
            target = inputs + (row + i * planes) * sizes.channels + at
            points = Plane(target, patch.inputs[1] * sizes.input_step, sizes.input_step)
            transform(
                spread, window._replace(base=window.base + at), points, patch, lanes, read=block.tile.operand
            )


def _window(
    image: Value, corner: tuple[Value, Value, Value], padded: Pointer, block: _Block, lanes: int
) -> Plane:
    """The input of the patch whose first output is at `corner`: in place, or copied if it meets padding."""
    (depth, height, width), (tall, wide), channels = block.axes, block.patch.inputs, block.sizes.channels
    z, y, x = (at - axis.before for at, axis in zip(corner, block.axes))
    source = Plane(block.pixel(image, z, y, x), height.apart, width.apart)
    copy = Plane(padded.cast(block.x.dtype), wide * channels, channels)
    found = [variable(part) for part in source]
    with when(~depth.holds(z) | (y < 0) | (x < 0) | (y + tall > height.extent) | (x + wide > width.extent)):
        with loop(tall) as i, loop(wide) as j, covering(channels, lanes) as at:
            values = variable(splat(0, block.x.dtype, lanes))
            with when(depth.holds(z) & height.holds(y + i) & width.holds(x + j)):
                values.set(source.at(i, j).load(at, lanes))
            copy.at(i, j)[at] = values.get()
        for part, replacement in zip(found, copy):
            part.set(replacement)
    return Plane(*(part.get() for part in found))


def _collect_block(
    products: Pointer,
    out: Pointer,
    block: _Block,
    planes: Value,
    span: tuple[Value, Value],
    then: Callback,
    lanes: int,
) -> None:
    (depth, height, width), (column, columns) = block.axes, span
    patch, sizes, outputs = block.patch, block.sizes, block.outputs
    with block.strips(planes) as (image, (z, y, left), count, row):
        pixel = ((image * depth.size + z) * height.size + y) * width.size + left
        lines, pixels = (
            smaller(patch.height, height.size - y),
            smaller(count * patch.width, width.size - left),
        )
        with loop(count) as i, loop(0, columns, lanes) as at:
            source = products + (row + i * planes) * sizes.at_once + at
            points = Plane(source, patch.inputs[1] * sizes.product_step, sizes.product_step)
            target = Plane(
                out + (pixel + i * patch.width) * outputs + column + at, width.size * outputs, outputs
            )
            kept = lines, smaller(patch.width, pixels - i * patch.width)
            floor, clear = transform(collect, points, target, patch, lanes, kept)
            with when(~clear, likely=False), loop(kept[0]) as down, loop(kept[1]) as across:
                place, result = (z, y + down, left + i * patch.width + across), target.at(down, across)
                with when(~clears(result.load(0, lanes), floor)):
                    result[0] = _direct_sum(block, image, place, column + at, lanes, floor < math.inf)
        with loop(lines) as i:
            first = pixel + i * width.size
            then(first, pixels, column, columns, (out + first * outputs + column).address, outputs)


def _direct_sum(
    block: _Block, image: Value, place: tuple[Value, ...], column: Value, lanes: int, finite: Value
) -> Value:
    """Zeros are skipped if the weights are surely `finite`, since most such pixels have nothing else."""
    (depth, height, width), channels = block.axes, block.sizes.channels
    total, operand = variable(splat(0, float32, lanes)), block.tile.operand
    with loop(depth.taps * height.taps * width.taps) as tap:
        taps = tap // width.taps // height.taps, tap // width.taps % height.taps, tap % width.taps
        z, y, x = map(Axis.place, block.axes, place, taps)
        with when(depth.holds(z) & height.holds(y) & width.holds(x)):
            pixel, matters = block.pixel(image, z, y, x), variable(~finite)
            with covering(channels, LEAST_CHANNELS) as at:
                matters.set(matters.get() | (operand(pixel.load(at, LEAST_CHANNELS)) != 0).any())
            with when(matters.get()), loop(channels) as channel:
                weights = block.filter.load((tap * channels + channel) * block.outputs + column, lanes)
                total.set(fma(operand(pixel[channel]), operand(weights), total.get()))
    return total.get()
