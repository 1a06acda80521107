"""A cell's products: a few rows by weights that are packed in strips, and stay in the core's cache."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tailrace.kernels.cpu.llvm import (
    CACHE_LINE,
    REGISTERS,
    Pointer,
    Value,
    constant,
    fma,
    lanes,
    loop,
    splat,
    stack,
    subroutine,
    variable,
)
from tailrace.kernels.cpu.runtime.blocks import aligned
from tailrace.kernels.native import Buffer, Step
from tailrace.kernels.native.cell import Stage
from tailrace.registry.dtypes import float32, int64
from tailrace.registry.layout import Layout
from tailrace.registry.sizes import ceil_div

STRIP = CACHE_LINE // float32.itemsize  # columns of the weights that are packed together, row after row
PANEL = 4 * STRIP  # columns that all the rows of a band multiply before they go on to the next
TILE = 4  # rows that share each load of the weights
UNROLLED = 4  # terms


def in_strips(step: Step, matrix: Buffer) -> Buffer:
    """As [strips, depth, STRIP]. The sums of the columns that fill up the last are never read."""
    if matrix.constant:
        return step.packed(matrix, "strips", _strips)
    depth, width = matrix.shape
    out = step.scratch(float32, (ceil_div(width, STRIP), depth, STRIP))
    (down, across), whole = matrix.strides, width // STRIP
    for first, count, columns in (0, whole, STRIP), (whole, 1, width % STRIP):
        offset = matrix.layout.offset + first * STRIP * across
        source = Layout((count, depth, columns), (STRIP * across, down, across), offset)
        step.copy(matrix.at(source), out.at(out.layout.window(0, first, count).window(2, 0, columns)))
    return out


def _strips(matrix: np.ndarray) -> np.ndarray:
    whole = np.pad(matrix, [(0, 0), (0, -matrix.shape[1] % STRIP)])
    strips = aligned(whole.nbytes).view(float32).reshape(-1, len(matrix), STRIP)
    strips[...] = whole.reshape(len(matrix), -1, STRIP).swapaxes(0, 1)
    return strips


def padded(n: int, multiple: int) -> int:
    return ceil_div(n, multiple) * multiple


def columns_of(stage: Stage, number: int) -> int:
    """Of a product, with its matrices side by side."""
    return padded(len(stage.products[number].weights) * padded(stage.width, STRIP), PANEL)


def addresses_of(inputs: Sequence[Any], stage: Stage, number: int) -> Pointer:
    """Of a product's strips. The first of them stands in for those that fill up the last panel."""
    matrices, count = [inputs[n] for n in stage.products[number].weights], columns_of(stage, number) // STRIP
    lines = [matrix.line(i) for matrix in matrices for i in range(ceil_div(stage.width, STRIP))]
    addresses = stack(int64, count)
    for i in range(count):
        addresses[i] = lines[i if i < len(lines) else 0].address
    return addresses


@subroutine
def multiply(
    left: Pointer, strips: Pointer, sums: Pointer, rows: Value, pitch: int, depth: int, columns: int
) -> None:
    """Each sum adds its terms in order, so its bits do not depend on the tile that its row falls into."""
    with loop(0, columns, PANEL) as panel:
        done = constant(0)
        for height in (TILE, 2, 1):
            width = min(max(REGISTERS // 2 * lanes(float32) // height, STRIP), PANEL)
            start, done = done, rows & -height
            with loop(start, done, height) as top, loop(panel, panel + PANEL, width) as column:
                right = {
                    at: Pointer.at(strips[(column + at) // STRIP], float32) for at in range(0, width, STRIP)
                }
                totals = _tile(left + top * pitch, right, pitch, depth, height)
                for (row, at), total in totals.items():
                    sums.store((top + row) * columns + column + at, total.get())


def _tile(left: Pointer, right: dict[int, Pointer], pitch: int, depth: int, height: int) -> dict[Any, Any]:
    totals = {(row, at): variable(splat(0.0, float32, STRIP)) for row in range(height) for at in right}
    unrolled = math.gcd(depth, UNROLLED)
    with loop(0, depth, unrolled) as start:
        for k, ((row, at), total) in itertools.product(range(unrolled), totals.items()):
            factors = (right[at] + start * STRIP).load(k * STRIP, STRIP)
            total.set(fma((left + start)[row * pitch + k], factors, total.get()))
    return totals
