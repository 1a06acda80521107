"""The code of a formula: loops over the rows of a tile, and along each row once for each sweep."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tailrace.kernels.cpu.llvm import (
    Pointer,
    Reporter,
    Value,
    fence,
    first,
    forever,
    iota,
    leave_if,
    loop,
    otherwise,
    passed,
    smaller,
    splat,
    variable,
    when,
    where,
    worker,
)
from tailrace.kernels.cpu.moves import put
from tailrace.kernels.cpu.sweeps import (
    COMBINE,
    DENSE,
    STREAMED,
    STRIDED,
    Sweeps,
    evaluate,
    identity,
    source_of,
    total_dtype,
)
from tailrace.kernels.native.formula import REDUCTIONS, Formula
from tailrace.registry.dtypes import float32, int64, widened

TERMS_PER_LANE = 128  # of a float sum, before it is added to a total in float64


def formula_code(
    axes: Pointer,
    *rest: Any,
    formula: Formula,
    access_kinds: str,
    failing: tuple[int, ...],
    lanes: int,
    split: bool,
    apart: bool = False,
) -> None:
    """Computes the tile that it is passed: a first row, rows, a first column, columns.

    An epilogue whose results lie `apart` from its output is also passed their address and their pitch.

    `axes` holds the rank, then for each axis from the last its size and every operand's stride. After
    it come the operands, the faults, the scratch rows, and with `split` what `Pieces` takes.
    """
    sweeps = Sweeps(formula, access_kinds, failing)
    arguments = iter(rest)
    operands = [next(arguments) for _ in access_kinds]
    faults = {i: next(arguments) for i in failing}
    scratch = {i: next(arguments) for i in sweeps.kept}
    start, count, column, columns = passed(4)
    width, steps = axes[1], [axes[2 + i] for i in range(len(access_kinds))]
    for number, pointers in _rows(axes, operands, start, start + count):
        if apart:
            address, pitch = passed(6)[4:]
            pointers.append(Pointer.at(address, float32) + (number - start) * pitch - column)
        kept = {i: rows + (number if split else worker()) * width for i, rows in scratch.items()}
        row = Row(sweeps, access_kinds, lanes, pointers, steps, faults, kept)
        row.compute(column, column + columns, Pieces(number, *arguments) if split else Whole())
    if STREAMED in access_kinds:
        fence()


def _rows(
    axes: Pointer, operands: Sequence[Pointer], start: Value, stop: Value
) -> Iterator[tuple[Value, list[Pointer]]]:
    """Loops over rows. Only where the axis before the last wraps round are the others looked at."""
    record = 1 + len(operands)
    near = axes + 1 + record
    at = variable(start)
    with forever():
        leave_if(at.get() >= stop)
        run_start, places = at.get(), [variable(x) for x in operands]
        left, index = variable(run_start), variable(0)
        with loop(1, axes[0]) as number:
            axis = axes + 1 + number * record
            position = variable(left.get())
            left.set(0)
            with when(position.get() >= axis[0]):
                left.set(position.get() // axis[0])
                position.set(position.get() % axis[0])
            index.set(position.get(), number == 1)
            for i, place in enumerate(places):
                place.set(place.get() + position.get() * axis[1 + i])
        at.set(smaller(stop, run_start + near[0] - index.get()))
        strides = [near[1 + i] for i in range(len(operands))]
        with loop(run_start, at.get()) as row:
            yield row, [place.get() for place in places]
            for place, stride in zip(places, strides):
                place.set(place.get() + stride)


class Whole:
    """A row that one call takes through every stage."""

    def stage(self, number: int) -> Any:
        return contextlib.nullcontext()

    def since(self, number: int) -> Any:
        return contextlib.nullcontext()

    def give(self, term: int, total: Value) -> None:
        """The caller has the whole total."""

    def collect(self, term: int, kind: str, total: Value) -> Value:
        return total


class Pieces(Whole):
    """A long row, cut up for the threads. Each stage is a launch, and leaves a partial result a piece."""

    def __init__(self, row: Value, partials: Pointer, count: Value, terms: Value, stage: Value) -> None:
        self._partials, self._count, self._stage = partials + row * terms * count, count, stage
        self._piece = passed(5)[4]

    def stage(self, number: int) -> Any:
        return when(self._stage == number)

    def since(self, number: int) -> Any:
        return when(self._stage >= number)

    def give(self, term: int, total: Value) -> None:
        (self._partials + term * self._count + self._piece).cast(total.dtype)[0] = total

    def collect(self, term: int, kind: str, total: Value) -> Value:
        whole = variable(identity(kind, total.dtype))
        with loop(self._count) as piece:
            partial = (self._partials + term * self._count + piece).cast(total.dtype)[0]
            whole.set(COMBINE[kind](whole.get(), partial))
        return whole.get()


class Row:
    def __init__(
        self,
        sweeps: Sweeps,
        access_kinds: str,
        lanes: int,
        pointers: Sequence[Pointer],
        steps: Sequence[Value],
        faults: dict[int, Reporter],
        kept: dict[int, Pointer],
    ) -> None:
        self.sweeps, self.terms = sweeps, sweeps.terms
        self.access_kinds, self.lanes = access_kinds, lanes
        self.pointers, self.steps = pointers, steps
        self.faults, self.kept = faults, kept
        self.values: dict[int, Value] = {}

    def compute(self, start: Value, stop: Value, progress: Whole) -> None:
        sweeps, last = self.sweeps, len(self.sweeps.reductions)
        with contextlib.ExitStack() as later:
            for number, group in enumerate(sweeps.reductions):
                self._constants(number)
                kinds = {i: self.terms[i].op for i in group}
                totals = {
                    i: variable(identity(kind, total_dtype(kind, self.terms[i].dtype)))
                    for i, kind in kinds.items()
                }
                with progress.stage(number):
                    self._reduce(number, totals, start, stop)
                    for i in group:
                        progress.give(i, totals[i].get())
                later.enter_context(progress.since(number + 1))
                for i, kind in kinds.items():
                    self.values[i] = progress.collect(i, kind, totals[i].get()).astype(self.terms[i].dtype)
            self._constants(last)
            if sweeps.stores or sweeps.needed[last]:
                with progress.stage(last):
                    self._sweep(last, start, stop, self._store)
            with progress.stage(last + 1):
                for place, i in sweeps.outputs.items():
                    if place not in sweeps.stores:
                        self.pointers[place][0] = self.values[i]

    def _constants(self, number: int) -> None:
        for i, term in enumerate(self.terms):
            if self.sweeps.round[i] == number and not self.sweeps.varies[i] and i not in self.values:
                if term.op in ("load", "result"):
                    self.values[i] = self.pointers[source_of(term)][0].astype(term.dtype)
                else:
                    self.values[i] = evaluate(self.terms, i, self.values, self.faults)

    def _reduce(self, number: int, totals: dict[int, Any], start: Value, stop: Value) -> None:
        block = TERMS_PER_LANE * self.lanes
        with loop(start, stop, block) as at:
            starts = {i: identity(self.terms[i].op, widened(self.terms[i].dtype)) for i in totals}
            sums = {i: variable(splat(x, lanes=self.lanes)) for i, x in starts.items()}

            def accumulate(at: Value, mask: Value | None) -> None:
                for i, partial in sums.items():
                    x = self.values[self.terms[i].operands[0]].astype(starts[i].dtype)
                    partial.set(COMBINE[self.terms[i].op](partial.get(), x), mask)
                for i, row in self.kept.items():
                    if self.sweeps.kept[i] == number:
                        row.store(at, self.values[i], mask)

            self._sweep(number, at, smaller(at + block, stop), accumulate)
            for i, total in totals.items():
                combine, before = COMBINE[self.terms[i].op], total.get()
                total.set(combine(before, sums[i].get().reduce(combine).astype(before.dtype)))

    def _sweep(self, number: int, start: Value, stop: Value, finish: Callable[..., None]) -> None:
        """The arithmetic is traced once. Only loads and stores have a second form, for a row's end."""
        terms, needed = self.terms, self.sweeps.needed[number]
        recalled = {i for i in needed if self.sweeps.kept.get(i, number) < number}
        read = [i for i in needed if i in recalled or terms[i].op in ("load", "result")]
        with loop(start, stop, self.lanes) as at:
            loaded = {i: variable(splat(0, terms[i].dtype, self.lanes)) for i in read}
            for mask in self._masks(stop - at):
                for i, x in loaded.items():
                    x.set(
                        self.kept[i].load(at, self.lanes, mask) if i in recalled else self._load(i, at, mask)
                    )
            for i in needed:
                if i in loaded:
                    self.values[i] = loaded[i].get()
                else:
                    self.values[i] = evaluate(terms, i, self.values, self.faults, stop - at)
            for mask in self._masks(stop - at):
                finish(at, mask)

    def _masks(self, left: Value) -> Iterator[Value | None]:
        if self.lanes == 1:
            yield None
            return
        with when(left >= self.lanes, likely=True):
            yield None
        with otherwise():
            yield first(left, self.lanes)

    def _load(self, i: int, at: Value, mask: Value | None) -> Value:
        place = source_of(self.terms[i])
        if self.access_kinds[place] == DENSE:
            return self.pointers[place].load(at, self.lanes, mask).astype(self.terms[i].dtype)
        # Lanes past the end read the first element again, which is cheaper than a mask.
        offsets = iota(self.lanes, int64) * self.steps[place]
        row = self.pointers[place] + at * self.steps[place]
        return row.gather(offsets if mask is None else where(mask, offsets, 0))

    def _store(self, at: Value, mask: Value | None) -> None:
        for place, i in self.sweeps.stores.items():
            x, row, step = splat(self.values[i], lanes=self.lanes), self.pointers[place], self.steps[place]
            if self.access_kinds[place] == STREAMED and mask is None:
                put(row + at, x, streams=True)
            elif self.access_kinds[place] != STRIDED:
                row.store(at, x, mask)
            else:
                with loop(self.lanes if mask is None else mask.count) as lane:
                    row[(at + lane) * step] = x[lane]


def scalar_code(*rest: Any, formula: Formula, failing: tuple[int, ...]) -> None:
    """For operands of one element, such as a loop's counter. The faults follow them."""
    operands = rest[: len(rest) - len(failing)]
    faults = dict(zip(failing, rest[len(operands) :]))
    values: dict[int, Value] = {}
    for i, term in enumerate(formula.terms):
        if term.op in ("load", "result"):
            values[i] = operands[source_of(term)][0]
        elif term.op in REDUCTIONS:
            values[i] = values[term.operands[0]]
        else:
            values[i] = evaluate(formula.terms, i, values, faults)
    for output, i in zip(operands[-len(formula.outputs) :], formula.outputs):
        output[0] = values[i]
