"""`_RowLoop` on the CPU. Each thread takes a few rows through all the steps, and never waits for another."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tailrace.kernels.cpu.llvm import (
    Pointer,
    Value,
    constant,
    covering,
    either,
    jit,
    lanes,
    lanes_within,
    loop,
    share,
    smaller,
    splat,
    task,
    tasks_for,
    when,
    worker,
)
from tailrace.kernels.cpu.row_loop.products import (
    STRIP,
    addresses_of,
    columns_of,
    in_strips,
    multiply,
    padded,
)
from tailrace.kernels.cpu.sweeps import evaluate
from tailrace.kernels.native import Buffer, Step
from tailrace.kernels.native.cell import Cell, Read, Stretch, stretches
from tailrace.registry import kernel
from tailrace.registry.dtypes import float32
from tailrace.registry.sizes import Int, ceil_div, hint, same, sym_min

MOST_WEIGHTS = 80 << 10  # which stay in a core's own cache. With more, threads had better share one row
BAND = 16  # rows that go through the steps together
AHEAD = 2  # steps, by which sequences are prefetched
CYCLES_PER_COLUMN = 4  # of a formula
STRETCH_CYCLES = 1 << 28


@kernel("_RowLoop", device="cpu", native=True, strided=True)
def row_loop(step: Step, operands: Sequence[Buffer], *, steps: Int, cell: Cell) -> object:
    if cell.weights > MOST_WEIGHTS:
        return NotImplemented
    rows = operands[0].shape[0]
    weights = {n for stage in cell.stages for product in stage.products for n in product.weights}
    operands = [(in_strips if n in weights else _in_lines)(step, x) for n, x in enumerate(operands)]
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


def _in_lines(step: Step, x: Buffer) -> Buffer:
    return x if same(x.strides[-1], 0) or same(x.strides[-1], 1) else step.dense(x)


class Places(NamedTuple):
    """Where things lie in a thread's scratch. First come two sets of vectors, for even and odd steps."""

    vectors: list[int]  # within a row of a set, and then the length of that
    sums: dict[Any, int]  # for a stage and a product
    size: int


def _places(cell: Cell) -> Places:
    vectors = [0, *itertools.accumulate(padded(n, STRIP) for n in cell.widths)]
    sums, size = {}, 2 * BAND * vectors[-1]
    for i, stage in enumerate(cell.stages):
        for j in range(len(stage.products)):
            sums[i, j], size = size, size + BAND * columns_of(stage, j)
    return Places(vectors, sums, size)


class Operand(NamedTuple):
    start: Pointer
    strides: tuple[Value, ...]  # of all axes but the last
    repeated: bool  # along the last

    def line(self, *index: Any) -> Pointer:
        return self.start + sum(i * stride for i, stride in zip(index, self.strides))

    def load(self, line: Pointer, column: Any, count: int) -> Value:
        return splat(line[0], lanes=count) if self.repeated else line.load(column, count)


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
    strips = {(i, j): addresses_of(inputs, cell.stages[i], j) for i, j in places.sums}
    start = constant(0) if stretch.start is None else stretch.start[0]
    stop, (top, bottom), pitch = smaller(start + stretch.most, stretch.steps), share(rows), places.vectors[-1]

    def vectors_at(time: Value) -> Pointer:
        return either(time & 1 == 0, own, own + BAND * pitch)

    with loop(top, bottom, BAND) as first:
        count = smaller(bottom - first, BAND)
        for state, row, place, at, n in _states(inputs, cell, places, count):
            vectors_at(start - 1).store(place + at, state.load(state.line(first + row), at, n))
        with loop(start, stop) as time:
            band = Band(
                cell, places, own, strips, (vectors_at(time), vectors_at(time - 1)), time, first, count
            )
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


class Band(NamedTuple):
    """`count` rows from `first` on, in one step."""

    cell: Cell
    places: Places
    own: Pointer
    strips: dict[Any, Pointer]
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
            sizes = places.vectors[-1], self.cell.widths[left.vector], columns_of(stage, j)
            multiply(self.vector(left), self.strips[number, j], sums[j], self.count, *sizes)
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
                    place = row * columns_of(stage, value[0]) + value[1] * padded(stage.width, STRIP)
                    values[i] = sums[value[0]].load(place + column, count)
                else:
                    values[i] = evaluate(stage.terms, i, values, {})
            for vector, i in stage.vectors:
                self.vector(Read(vector, previous=False), row).store(column, splat(values[i], lanes=count))
            for result, i in stage.sequences:
                line(outputs[result], write=True).store(column, splat(values[i], lanes=count))
