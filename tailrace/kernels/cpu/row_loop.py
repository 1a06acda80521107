"""`_RowLoop` on the CPU. Each thread takes a few rows through all the steps, and never waits for another."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tailrace.kernels.cpu.llvm import (
    CACHE_LINE,
    REGISTERS,
    Pointer,
    Value,
    constant,
    covering,
    either,
    fma,
    jit,
    lanes,
    lanes_within,
    loop,
    share,
    smaller,
    splat,
    subroutine,
    task,
    tasks_for,
    variable,
    vectors,
    when,
    worker,
)
from tailrace.kernels.cpu.sweeps import evaluate
from tailrace.kernels.native import Buffer, Step
from tailrace.kernels.native.cell import Cell, Read, Stage, Stretch, stretches
from tailrace.registry import kernel
from tailrace.registry.dtypes import float32
from tailrace.registry.sizes import Int, ceil_div, hint, provably, same, sym_min

MOST_WEIGHTS = 1 << 17  # which stay in a core's own cache
FEWEST_STEPS = 4  # to repay packing them
STRIP = CACHE_LINE // float32.itemsize  # columns of the weights that are packed together, row after row
PANEL = 4 * STRIP  # columns that all the rows of a band multiply before they go on to the next
BAND, TILE = 16, 4  # rows that go through the steps together, and that share each load of the weights
UNROLLED = 4  # terms
AHEAD = 2  # steps, by which sequences are prefetched
CYCLES_PER_COLUMN = 4  # of a formula
STRETCH_CYCLES = 1 << 28


@kernel("_RowLoop", device="cpu", native=True, strided=True)
def row_loop(step: Step, operands: Sequence[Buffer], *, steps: Int, cell: Cell) -> object:
    if cell.weights > MOST_WEIGHTS or provably(steps < FEWEST_STEPS):
        return NotImplemented
    rows = operands[0].shape[0]
    operands = [x if any(same(x.strides[-1], n) for n in (0, 1)) else step.dense(x) for x in operands]
    cycles = cell.weights // (2 * lanes(float32)) + CYCLES_PER_COLUMN * sum(x.width for x in cell.stages)
    tasks = tasks_for(step, steps * rows * cycles, sym_min(rows, step.device.threads))
    scratch = step.scratch(float32, (tasks, _places(cell).size))
    most = ceil_div(STRETCH_CYCLES, cycles * hint(rows))
    weight = min(hint(steps), most) * cycles
    for stretch, inputs in stretches(step, cell, operands, steps, most):
        buffers = [*inputs, *step.outputs]
        repeated = tuple(same(x.strides[-1], 0) for x in buffers)
        arguments = [y for x in buffers for y in (x, x.strides[:-1])]
        code = _row_loop(cell=cell, repeated=repeated, operands=len(inputs))
        step.launch(code, *stretch, rows, scratch, *arguments, tasks=tasks, cycles=weight)
    return None


def _padded(n: int, multiple: int) -> int:
    return ceil_div(n, multiple) * multiple


class Places(NamedTuple):
    """Where things lie in a thread's scratch. First come two sets of vectors, for even and odd steps."""

    vectors: list[int]  # within a row of a set, and then the length of that
    sums: dict[Any, int]  # for a stage and a product
    weights: dict[Any, int]
    size: int


def _columns(stage: Stage, number: int) -> int:
    """Of a product, with its matrices side by side."""
    return _padded(len(stage.products[number].weights) * _padded(stage.width, STRIP), PANEL)


def _places(cell: Cell) -> Places:
    vectors = [0, *itertools.accumulate(_padded(n, STRIP) for n in cell.widths)]
    sums, weights, size = {}, {}, 2 * BAND * vectors[-1]
    for i, stage in enumerate(cell.stages):
        for j, product in enumerate(stage.products):
            sums[i, j], weights[i, j] = size, size + BAND * _columns(stage, j)
            size += (BAND + cell.depth(product)) * _columns(stage, j)
    return Places(vectors, sums, weights, size)


class Operand(NamedTuple):
    start: Pointer
    strides: tuple[Value, ...]  # of all axes but the last
    repeated: bool  # along the last

    def line(self, *index: Any) -> Pointer:
        return self.start + sum(i * stride for i, stride in zip(index, self.strides))

    def load(self, line: Pointer, column: Any, count: int, mask: Value | None = None) -> Value:
        return splat(line[0], lanes=count) if self.repeated else line.load(column, count, mask)


@jit
def _row_loop(
    stretch: Stretch,
    rows: Value,
    scratch: Pointer,
    *rest: Any,
    cell: Cell,
    repeated: tuple[bool, ...],
    operands: int,
) -> None:
    buffers, places = [*map(Operand, rest[::2], rest[1::2], repeated)], _places(cell)
    inputs, outputs, own = buffers[:operands], buffers[operands:], scratch + worker() * places.size
    for (i, j), place in places.weights.items():
        _pack(own + place, inputs, cell, cell.stages[i], j)
    start = constant(0) if stretch.start is None else stretch.start[0]
    stop, (top, bottom), pitch = smaller(start + stretch.most, stretch.steps), share(rows), places.vectors[-1]

    def vectors_at(time: Value) -> Pointer:
        return either(time & 1 == 0, own, own + BAND * pitch)

    with loop(top, bottom, BAND) as first:
        count = smaller(bottom - first, BAND)
        for state, row, place, at, n in _states(inputs, cell, places, count):
            vectors_at(start - 1).store(place + at, state.load(state.line(first + row), at, n))
        with loop(start, stop) as time:
            band = Band(cell, places, own, (vectors_at(time), vectors_at(time - 1)), time, first, count)
            for number in range(len(cell.stages)):
                band.run(number, inputs, outputs)
        for state, row, place, at, n in _states(outputs, cell, places, count):
            state.line(first + row).store(at, vectors_at(stop - 1).load(place + at, n))
    if stretch.start is not None:
        with when(task() == 0):
            stretch.stop[0], stretch.more[0] = stop, stop < stretch.steps


def _states(
    operands: Sequence[Operand], cell: Cell, places: Places, rows: Value
) -> Iterator[tuple[Any, ...]]:
    """Loops over the states of a band: an operand, a row, its place in a set, a column and the lanes."""
    for state, place, width in zip(operands[: cell.states], places.vectors, cell.widths):
        with loop(rows) as row, covering(constant(width), n := lanes_within(float32, width)) as at:
            yield state, row, row * places.vectors[-1] + place, at, n


def _pack(target: Pointer, inputs: Sequence[Operand], cell: Cell, stage: Stage, number: int) -> None:
    """A product's weights, into strips. What pads them is zero, since a denormal would be slow."""
    product, each = stage.products[number], _padded(stage.width, STRIP)
    depth = cell.depth(product)
    with loop(len(product.weights) * each * depth, _columns(stage, number) * depth, STRIP) as at:
        target.store(at, splat(0.0, float32, STRIP))
    for i, matrix in enumerate(inputs[n] for n in product.weights):
        with loop(depth) as k:
            for at, mask in vectors(0, stage.width, STRIP):
                strip = target + (i * each + at) * depth
                strip.store(k * STRIP, matrix.load(matrix.line(k), at, STRIP, mask))


class Band(NamedTuple):
    """`count` rows from `first` on, in one step."""

    cell: Cell
    places: Places
    own: Pointer
    sets: tuple[Pointer, Pointer]  # this step's vectors, and the previous step's
    time: Value
    first: Value
    count: Value  # type: ignore[assignment]

    def vector(self, read: Read, row: Any = 0) -> Pointer:
        starts = self.places.vectors
        return self.sets[read.previous] + (row * starts[-1] + starts[read.vector] + read.offset)

    def run(self, number: int, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> None:
        stage, places = self.cell.stages[number], self.places
        sums = [self.own + places.sums[number, j] for j in range(len(stage.products))]
        for j, (left, _) in enumerate(stage.products):
            sizes = places.vectors[-1], self.cell.widths[left.vector], _columns(stage, j)
            _multiply(self.vector(left), self.own + places.weights[number, j], sums[j], self.count, *sizes)
        count = lanes_within(float32, stage.width, registers=2)
        with loop(self.count) as row, covering(constant(stage.width), count) as column:

            def line(x: Operand, write: bool = False) -> Pointer:
                start = x.line(self.time, self.first + row)
                if not x.repeated:
                    start.prefetch(AHEAD * x.strides[0] + column, write)
                return start

            values: dict[int, Value] = {}
            for i, (op, _, _, _, value) in enumerate(stage.terms):
                if op == "load":
                    values[i] = inputs[value].load(line(inputs[value]), column, count)
                elif op == "vector":
                    values[i] = self.vector(value, row).load(column, count)
                elif op == "result":
                    place = row * _columns(stage, value[0]) + value[1] * _padded(stage.width, STRIP)
                    values[i] = sums[value[0]].load(place + column, count)
                else:
                    values[i] = evaluate(stage.terms, i, values, {})
            for vector, i in stage.vectors:
                self.vector(Read(vector, previous=False), row).store(column, splat(values[i], lanes=count))
            for result, i in stage.sequences:
                line(outputs[result], write=True).store(column, splat(values[i], lanes=count))


@subroutine
def _multiply(
    left: Pointer, weights: Pointer, sums: Pointer, rows: Value, pitch: int, depth: int, columns: int
) -> None:
    """Each sum adds its terms in order, so its bits do not depend on the tile that its row falls into."""
    with loop(0, columns, PANEL) as panel:
        done = constant(0)
        for height in (TILE, 2, 1):
            width = min(max(REGISTERS // 2 * lanes(float32) // height, STRIP), PANEL)
            start, done = done, rows & -height
            with loop(start, done, height) as top, loop(panel, panel + PANEL, width) as column:
                totals = _tile(left + top * pitch, weights + column * depth, pitch, depth, height, width)
                for (row, at), total in totals.items():
                    sums.store((top + row) * columns + column + at, total.get())


def _tile(left: Pointer, right: Pointer, pitch: int, depth: int, height: int, width: int) -> dict[Any, Any]:
    places = itertools.product(range(height), range(0, width, STRIP))
    totals = {place: variable(splat(0.0, float32, STRIP)) for place in places}
    unrolled = math.gcd(depth, UNROLLED)
    with loop(0, depth, unrolled) as start:
        terms, strips = left + start, right + start * STRIP
        for k, ((row, at), total) in itertools.product(range(unrolled), totals.items()):
            total.set(fma(terms[row * pitch + k], strips.load(at * depth + k * STRIP, STRIP), total.get()))
    return totals
