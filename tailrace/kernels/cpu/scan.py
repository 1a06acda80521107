"""Cumulative sums, products and log-sum-exps along the middle of [outer, n, inner].

Where there are too few lines to keep every thread busy, the axis is cut into chunks. One launch
totals each chunk, and a second scans it from the totals before it. The plan alone decides the
cuts, so the order of the additions never depends on timing.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tailrace.kernels.cpu import functions
from tailrace.kernels.cpu.layer import (
    CACHE_LINE,
    VECTOR_BYTES,
    Code,
    Pointer,
    Value,
    constant,
    fence,
    first,
    jit,
    join,
    lanes,
    loop,
    maximum,
    otherwise,
    share,
    smaller,
    splat,
    stack,
    tasks_for,
    variable,
    when,
    where,
)
from tailrace.kernels.cpu.moves import STREAM_BYTES, put
from tailrace.kernels.native import Buffer, Step
from tailrace.registry import DType, Ints, kernel
from tailrace.registry.dtypes import COMPLEX, FLOATS, NUMBERS, bool_, float64, widened
from tailrace.registry.layout import Layout

NARROW = 8  # up to this many columns are carried in registers
TOTAL_LANES = 24  # at most, of the sums that run side by side
AHEAD = 2  # steps. The processor's own prefetcher loses the trail at the end of each row of a strip
TREE_LENGTH = 32  # a shorter line is scanned one element at a time
STRIP = 2048  # the most columns whose carries are kept at once, which then fit in the first cache
LEAST_STRIP_BYTES = 8192  # threads on narrower strips prefetch each other's memory, and chunks are faster
LEAST_CHUNKED_CYCLES = 100_000  # less work does not repay a second launch
CYCLES = {"Sum": 1, "Prod": 2, "LogSumExp": 30}  # for each element


def _log_add_exp(a: Value, b: Value, precision: DType) -> Value:
    """Only the running total needs to be wide, and not what is added to it."""
    gap = where(a == b, 0.0, -abs(a - b))  # equal infinities have no difference
    return maximum(a, b) + functions.log1p(functions.exp(gap.astype(precision))).astype(a.dtype)


class Kind(NamedTuple):
    combine: Callable[[Value, Value], Value]
    start: Any

    @staticmethod
    def named(name: str, dtype: DType) -> Kind:
        if name == "LogSumExp":
            return Kind(functools.partial(_log_add_exp, precision=widened(dtype)), -math.inf)
        return Kind(operator.add, 0) if name == "Sum" else Kind(operator.mul, 1)


class Mode(NamedTuple):
    kind: str
    reverse: bool
    exclusive: bool = False
    streams: bool = False


def _accumulator(kind: str, dtype: DType) -> DType:
    return float64 if dtype in FLOATS and kind != "Prod" else widened(dtype)


@kernel("_Scan", device="cpu", dtypes=NUMBERS, native=True)
def scan(step: Step, x: Buffer, *, kind: str, exclusive: bool, reverse: bool) -> Any:
    (out,), (outer, n, inner) = step.outputs, x.shape
    if x.dtype in COMPLEX:
        if kind != "Sum":
            return NotImplemented
        x, out = _as_reals(x), _as_reals(out)
    if kind == "LogSumExp" and inner <= NARROW < outer:
        # The arithmetic costs far more than two transposes, which give every lane a line of its own.
        turned = step.scratch(x.dtype, (n, outer, inner))
        step.copy(x.at(x.layout.transpose((1, 0, 2))), _shaped(out, turned.shape))
        _launch(step, _shaped(out, (1, n, outer * inner)), turned, kind, exclusive, reverse)
        return step.copy(turned.at(turned.layout.transpose((1, 0, 2))), out)
    return _launch(step, x, out, kind, exclusive, reverse)


def _launch(step: Step, x: Buffer, out: Buffer, kind: str, exclusive: bool, reverse: bool) -> None:
    outer, n, inner = x.shape
    wide = _accumulator(kind, x.dtype)
    tasks = tasks_for(step, cycles := x.size * CYCLES[kind])
    if 2 * n * inner <= _tiny_lanes(wide) <= outer:
        tiny = _tiny_lines(mode=Mode(kind, reverse, exclusive), n=n, inner=inner)
        return step.launch(tiny, x, out, outer, tasks=tasks)
    # Regrouped, 0 * 1e30 * 1e30 is NaN, and float64 sums of probabilities are no longer ascending.
    regroups = kind != "Prod" or x.dtype not in FLOATS
    in_trees = regroups and (kind, x.dtype) != ("Sum", float64) and inner == 1 and n >= TREE_LENGTH

    wanted = -(-min(tasks, step.device.threads) // outer)
    strips = max(-(-inner // STRIP), min(wanted, inner * x.dtype.itemsize // LEAST_STRIP_BYTES))
    in_chunks = regroups and strips < wanted and cycles >= LEAST_CHUNKED_CYCLES
    # Each chunk reads the totals of all before it, which must stay small beside its own steps.
    chunks = max(1, min(tasks // (outer * strips), math.isqrt(n) // 2)) if in_chunks else 1

    code: Callable[..., Code]
    if inner > NARROW:
        width = min(1 << inner.bit_length() - 1, 2 * lanes(wide))
        total = code = functools.partial(_in_strips, width=width)
    else:
        total = functools.partial(_total, width=inner)
        code = _in_trees if in_trees else functools.partial(_in_turn, width=inner)
    totals = step.scratch(wide, (outer, chunks, inner)) if chunks > 1 else None
    sizes, tasks = (outer, n, inner, strips, chunks), min(tasks, outer * strips * chunks)
    if chunks > 1:
        step.launch(total(mode=Mode(kind, reverse)), x, None, totals, *sizes, tasks=tasks)
    # Streaming a part of a cache line is slow, so each run of vectors must fill whole ones.
    run = (n if in_trees else inner // strips) * x.dtype.itemsize
    aligned = run % CACHE_LINE == 0 and inner % strips == 0
    streams = aligned and (in_trees or inner > NARROW) and x.size * x.dtype.itemsize >= STREAM_BYTES
    step.launch(code(mode=Mode(kind, reverse, exclusive, streams)), x, out, totals, *sizes, tasks=tasks)


def _shaped(x: Buffer, shape: Ints) -> Buffer:
    return x.at(Layout.dense(shape, x.layout.offset))


def _as_reals(x: Buffer) -> Buffer:
    outer, n, inner = x.shape
    return Buffer(
        x.storage, np.finfo(x.dtype).dtype, Layout.dense((outer, n, 2 * inner), 2 * x.layout.offset)
    )


def _converted(x: Value, dtype: DType) -> Value:
    """LLVM converts halves one by one unless the lanes are a power of two."""
    if x.lanes & x.lanes - 1 == 0:
        return x.astype(dtype)
    return x.shuffle(lane % x.lanes for lane in range(1 << x.lanes.bit_length())).astype(dtype)[: x.lanes]


class Part(NamedTuple):
    """One chunk of one strip of columns. A launch that has no target only finds the totals."""

    source: Pointer  # at the first step, like the target
    target: Pointer | None
    steps: Value
    stride: Value  # from one step to the next
    columns: Value
    totals: Pointer | None  # of the strip's first chunk
    chunk: Value
    kind: Kind
    wide: DType
    mode: Mode

    def read(self, at: Any, width: int) -> Value:
        half = 1 << width.bit_length() - 1
        if half == width:
            return self.source.load(at, width).astype(self.wide)
        # LLVM's own way with other widths waits for the carry, so two loads overlap instead.
        both = join([self.source.load(at + skip, half) for skip in (0, width - half)]).astype(self.wide)
        return both.shuffle([*range(half), *range(3 * half - width, 2 * half)])

    def write(self, at: Any, x: Value) -> None:
        if self.target is not None:
            put(self.target + at, _converted(x, self.target.dtype), self.mode.streams and x.lanes > 1)

    def step(self, at: Value, carry: Value) -> Value:
        after = self.kind.combine(carry, self.read(at, carry.lanes))
        self.write(at, carry if self.mode.exclusive else after)
        return after

    def in_turn(self, start: Any, carry: Value) -> Value:
        """Takes the remaining steps one by one, where the carry spans the row."""
        latest = variable(carry)
        with loop(start, self.steps) as i:
            latest.set(self.step(i * (-carry.lanes if self.mode.reverse else carry.lanes), latest.get()))
        return latest.get()

    def carry_in(self, column: Any, width: int) -> Value:
        carry = variable(splat(self.kind.start, self.wide, width))
        if self.totals is not None and self.target is not None:
            with loop(self.chunk) as chunk:
                carry.set(self.kind.combine(carry.get(), self.totals.load(self._total(chunk, column), width)))
        return carry.get()

    def carry_out(self, column: Any, carry: Value) -> None:
        if self.totals is not None and self.target is None:
            self.totals.store(self._total(self.chunk, column), carry)

    def _total(self, chunk: Value, column: Any) -> Value:
        return chunk * abs(self.stride) + column


@contextlib.contextmanager
def _each_part(job: tuple[Any, ...], mode: Mode) -> Iterator[Part]:
    source, target, totals, outer, n, inner, strips, chunks = job
    kind, reverse, *_ = mode
    with loop(*share(outer * strips * chunks)) as unit:
        cuts = [variable(x) for x in (unit, 0, 0, n, 0, inner)]
        with when(strips * chunks > 1):
            line, chunk, strip = unit // (strips * chunks), unit // strips % chunks, unit % strips
            along = n * chunk // chunks, n * (chunk + 1) // chunks
            across = inner * strip // strips, inner * (strip + 1) // strips
            for cut, x in zip(cuts, (line, chunk, *along, *across)):
                cut.set(x)
        line, chunk, start, stop, left, right = (cut.get() for cut in cuts)
        # A reverse scan takes the lines and the columns backwards too, so the prefetcher sees one stream.
        at = (outer * n - 1 - (line * n + start) if reverse else line * n + start) * inner + left
        yield Part(
            source + at,
            None if target is None else target + at,
            stop - start,
            -inner if reverse else inner,
            right - left,
            None if totals is None else totals + (line * chunks * inner + left),
            chunk,
            Kind.named(kind, source.dtype),
            _accumulator(kind, source.dtype),
            mode,
        )
    if mode.streams:
        fence()


@jit
def _total(*job: Any, mode: Mode, width: int) -> None:
    """Of narrow rows. Several are taken at once, so that one addition need not wait for another."""
    with _each_part(job, mode) as part:
        (combine, start), rows = part.kind, 1 << (TOTAL_LANES // width).bit_length() - 1
        whole, totals = part.steps & -rows, variable(splat(start, part.wide, rows * width))
        with loop(0, whole, rows) as i:
            at = (1 - rows - i if mode.reverse else i) * width
            totals.set(combine(totals.get(), part.read(at, rows * width)))
        x = totals.get()
        while x.lanes > width:
            x = combine(x[: x.lanes // 2], x[x.lanes // 2 :])
        part.carry_out(0, part.in_turn(whole, x))


@jit
def _in_turn(*job: Any, mode: Mode, width: int) -> None:
    with _each_part(job, mode) as part:
        part.in_turn(0, part.carry_in(0, width))


@jit
def _in_strips(*job: Any, mode: Mode, width: int) -> None:
    """The last vector of a row overlaps the one before, and has carries of its own."""
    with _each_part(job, mode) as part:
        carries, last = stack(part.wide, STRIP + width), part.columns - width

        def column(slot: Value) -> Value:
            return last - smaller(slot, last) if mode.reverse else smaller(slot, last)

        with loop(0, part.columns, width) as slot:
            carries.store(slot, part.carry_in(column(slot), width))
        with loop(part.steps) as i, loop(0, part.columns, width) as slot:
            part.source.prefetch((i + AHEAD) * part.stride + column(slot))
            carries.store(slot, part.step(i * part.stride + column(slot), carries.load(slot, width)))
        with loop(0, part.columns, width) as slot:
            part.carry_out(column(slot), carries.load(slot, width))


@jit
def _in_trees(*job: Any, mode: Mode) -> None:
    """A vector is scanned by itself, so that only one operation a vector waits for the carry."""
    with _each_part(job, mode) as part:
        combine, width = part.kind.combine, min(max(lanes(part.wide), 8), 16)
        whole, carry = part.steps & -width, variable(splat(part.carry_in(0, 1), lanes=width))
        order = slice(None, None, -1 if mode.reverse else 1)
        with loop(0, whole, width) as i:
            at = 1 - width - i if mode.reverse else i
            x = _prefixes(part.read(at, width)[order], part.kind)
            result = combine(carry.get(), x)
            if mode.exclusive:
                result = carry.get().shuffle(range(width - 1, 2 * width - 1), result)
            part.write(at, result[order])
            carry.set(combine(carry.get(), x.shuffle([width - 1] * width)))
        part.in_turn(whole, carry.get()[0])


def _tiny_lanes(wide: DType) -> int:
    return min(max(lanes(wide), 8), 32)


@jit
def _tiny_lines(source: Pointer, target: Pointer, outer: Value, *, mode: Mode, n: int, inner: int) -> None:
    """Several whole lines lie in one vector. The next vector overwrites the lanes that are left over."""
    wide, kind = _accumulator(mode.kind, source.dtype), Kind.named(mode.kind, source.dtype)
    width, size = _tiny_lanes(wide), n * inner
    turns = [(-1 - lane // inner if mode.reverse else lane // inner) % n for lane in range(width)]
    before = [(lane + (inner if mode.reverse else -inner)) % width for lane in range(width)]

    def scan_vector(at: Value, mask: Value | None) -> None:
        x = terms = source.load(at, width, mask).astype(wide)
        for turn in range(n):
            carry = x.shuffle(before) if turn else splat(kind.start, wide, width)
            x = where(constant([t == turn for t in turns], bool_), kind.combine(carry, terms), x)
        if mode.exclusive:
            x = where(constant([t == 0 for t in turns], bool_), kind.start, x.shuffle(before))
        target.store(at, x.astype(target.dtype), mask)

    start, stop = (line * size for line in share(outer))
    with loop(start, stop, width - width % size) as at:
        with when(at + width <= stop):
            scan_vector(at, None)
        with otherwise():
            scan_vector(at, first(stop - at, width))


def _prefixes(x: Value, kind: Kind) -> Value:
    """In blocks that double, the upper half of each takes in the last lane of the lower."""
    if x.lanes * x.dtype.itemsize > VECTOR_BYTES:
        lower, upper = _prefixes(x[: x.lanes // 2], kind), _prefixes(x[x.lanes // 2 :], kind)
        return lower.shuffle(range(x.lanes), kind.combine(splat(lower[-1], lanes=upper.lanes), upper))
    for half in (1 << bit for bit in range(x.lanes.bit_length() - 1)):
        picks = [(lane & -half) - 1 if lane & half else x.lanes + lane for lane in range(x.lanes)]
        x = kind.combine(x.shuffle(picks, kind.start), x)
    return x
