"""The loops of attention: a block of queries meets the keys a chunk at a time, in cached strips."""

from __future__ import annotations

import contextlib
import math
from typing import Any, NamedTuple

from tailrace.kernels.cpu.attention import amx
from tailrace.kernels.cpu.attention.products import STRIP, Matrix, Method, multiply, prepared
from tailrace.kernels.cpu.attention.softmax import CHUNK, PITCH, Tally, add_sums, moved, scale_of
from tailrace.kernels.cpu.llvm import (
    Callback,
    Pointer,
    Value,
    constant,
    jit,
    lanes,
    loop,
    share,
    smaller,
    splat,
    vectors,
    where,
    worker,
)
from tailrace.kernels.cpu.llvm.bfloat import SIDE, TileRegisters, narrowed, tile_registers
from tailrace.registry.dtypes import bfloat16


class Sizes(NamedTuple):
    """Numbers while planning, and Values in a kernel."""

    matrices: Any
    m: Any
    d: Any
    e: Any
    block: Any  # queries
    pieces: Any  # of the keys, each for a task of its own
    q_pitch: Any
    out_pitch: Any

    @property
    def blocks(self) -> Any:
        """Of each matrix."""
        return (self.m + self.block - 1) // self.block


class Room(NamedTuple):
    """A worker's scratch: where each part starts, its whole length, and the first two parts' pitches."""

    queries: Any
    sums: Any
    scores: Any
    keys: Any
    values: Any
    length: Any
    query_pitch: Any
    sum_pitch: Any


class Span(NamedTuple):
    """Keys and values that lie in one place: how many, and their strides. A pitch is that of a `Matrix`."""

    n: Any
    key_step: Any
    key_pitch: Any
    value_step: Any
    value_pitch: Any


@jit
def attention(
    q: Pointer,
    out: Pointer,
    scratch: Pointer,
    axes: Pointer,
    given_sizes: tuple[Value, ...],
    given_room: tuple[Value, ...],
    *rest: Any,
    methods: tuple[tuple[Method, Method], ...],
    weighted: bool,
    split: bool,
) -> None:
    """For each pair of `methods` come keys, values and their Span. Last comes `softmax_code`.

    If the keys are `split`, each piece of each block has its own room, and leaves its sums there for `merge`.
    """
    sizes, room, (*parts, softmax) = Sizes(*given_sizes), Room(*given_room), rest
    spans, pieces = [Span(*span) for span in parts[2::3]], sizes.pieces if split else 1
    on_amx, height = methods[0][0].form == "amx", methods[0][0].height
    with (
        tile_registers([SIDE] * 8) if on_amx else contextlib.nullcontext() as registers,
        loop(*share(sizes.blocks * sizes.matrices * pieces)) as number,
    ):
        own = scratch + (number if split else worker()) * room.length
        block = Block(own, room, sizes, number // pieces, registers)
        queries, result, *pairs = moved([q, out, *parts[::3], *parts[1::3]], axes, block.matrix)
        block.begin(queries, height)
        done = constant(0)
        for k, v, span, pair in zip(pairs, pairs[len(spans) :], spans, methods):
            with loop(number % pieces * CHUNK, span.n, pieces * CHUNK) as start:
                keys = Matrix(k + start * span.key_step, span.key_pitch)
                values = Matrix(v + start * span.value_step, span.value_pitch)
                block.meet(keys, values, done + start, smaller(CHUNK, span.n - start), softmax, *pair)
            done += span.n
        if not split:
            block.finish(result, done, weighted)


@jit
def merge(
    out: Pointer,
    scratch: Pointer,
    axes: Pointer,
    n: Value,
    given_sizes: tuple[Value, ...],
    given_room: tuple[Value, ...],
    *,
    weighted: bool,
) -> None:
    """Adds up the pieces of each block, in order."""
    sizes, room = Sizes(*given_sizes), Room(*given_room)
    with loop(sizes.blocks * sizes.matrices) as number:
        block = Block(scratch + number * sizes.pieces * room.length, room, sizes, number, None)
        with loop(block.rows) as i, loop(1, sizes.pieces) as piece:
            row, pitch = block.sums.from_row(i)
            add_sums(row, row + piece * room.length, pitch)
        block.finish(moved([out], axes, block.matrix)[0], n, weighted)


def strip_for(height: int) -> int:
    """AMX's tile is taller than a strip."""
    return max(STRIP, height)


class Block:
    """Some queries of one matrix. `registers` are AMX's, if that multiplies."""

    def __init__(
        self, own: Pointer, room: Room, sizes: Sizes, number: Value, registers: TileRegisters | None
    ) -> None:
        self.sizes, self.registers, self.dtype = sizes, registers, own.dtype
        self.matrix, self.top = number // sizes.blocks, number % sizes.blocks * sizes.block
        self.rows = smaller(sizes.block, sizes.m - self.top)
        self.queries = Matrix(own + room.queries, room.query_pitch)
        self.sums = Matrix(own + room.sums, room.sum_pitch)
        self.scores = Matrix(own + room.scores, constant(PITCH))
        self.key_panels, self.value_panels = own + room.keys, own + room.values

    def begin(self, q: Pointer, height: int) -> None:
        """Stages the queries, the last of which fills the last tile, and clears their sums."""
        run = 2 * SIDE if self.registers else lanes(self.dtype)
        with loop((self.rows + (height - 1)) // height * height) as i:
            source = q + (self.top + smaller(i, self.rows - 1)) * self.sizes.q_pitch
            target = self.queries.from_row(i).base
            for at, mask in vectors(0, self.sizes.d, run):
                x = source.load(at, run, mask)
                x = narrowed(x) if self.registers else x.astype(self.dtype)
                target.cast(x.dtype)[at] = x
            sums = self.sums.from_row(i)
            with loop(0, sums.pitch, lanes(self.dtype)) as at:
                sums.base[at] = splat(0, self.dtype)
            Tally.ending(*sums).peak[0] = -math.inf

    def meet(
        self,
        k: Matrix,
        v: Matrix,
        start: Value,
        count: Value,
        softmax: Callback,
        scoring: Method,
        summing: Method,
    ) -> None:
        """A chunk of keys and values."""
        d, e, strip = self.sizes.d, self.sizes.e, strip_for(scoring.height)
        if self.registers:
            amx.pack_keys(*k, d, count, self.key_panels)
            amx.pack_values(*v, count, e, self.value_panels)
            k, v = k._replace(base=self.key_panels), v._replace(base=self.value_panels)
        else:
            k, v = (
                prepared(k, d, count, self.key_panels, scoring),
                prepared(v, count, e, self.value_panels, summing),
            )
        with loop(0, self.rows, strip) as i:
            rows, sums = smaller(strip, self.rows - i), self.sums.from_row(i)
            self._multiply(self.queries.from_row(i), k, self.scores, (rows, d, count), scoring, adds=False)
            places = self.scores.base.address, sums.base.address, sums.pitch
            softmax(self.matrix, self.top + i, rows, start, count, *places)
            self._multiply(self.scores, v, sums, (rows, count, e), summing, adds=True)

    def _multiply(
        self, a: Matrix, b: Matrix, c: Matrix, shape: tuple[Value, Value, Value], method: Method, adds: bool
    ) -> None:
        if self.registers:
            amx.multiply(self.registers, a, b.base, c, *shape[1:], adds)
        else:
            multiply(*a, *b, *c, *shape, method=method, adds=adds)

    def finish(self, out: Pointer, n: Value, weighted: bool) -> None:
        with loop(self.rows) as i:
            sums, target = self.sums.from_row(i), out + (self.top + i) * self.sizes.out_pitch
            scale = where(n > 0, scale_of(Tally.ending(*sums), weighted), 0)
            for at, mask in vectors(
                0, self.sizes.e, run := 2 * SIDE if self.registers else lanes(self.dtype)
            ):
                x = sums.base.load(at, run) * scale
                quick = self.registers and target.dtype == bfloat16
                target.store(at, narrowed(x) if quick else x.astype(target.dtype), mask)
