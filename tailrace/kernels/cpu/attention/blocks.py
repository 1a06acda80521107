"""The loops of attention: a block of queries meets the keys a chunk at a time, in cached strips."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from tailrace.kernels.cpu.attention.products import Matrix, Method, multiply, prepared
from tailrace.kernels.cpu.attention.softmax import CHUNK, PITCH, Tally, moved, scale_of
from tailrace.kernels.cpu.llvm import (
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

STRIP = 24  # queries. It is a multiple of each tile's height


class Sizes(NamedTuple):
    """Numbers while planning, and Values in a kernel."""

    matrices: Any
    m: Any
    d: Any
    e: Any
    block: Any  # queries
    q_pitch: Any
    out_pitch: Any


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
) -> None:
    """For each pair of `methods` come keys, values and their Span. Last comes `softmax_code`."""
    sizes, room, own = Sizes(*given_sizes), Room(*given_room), scratch + worker() * Room(*given_room).length
    *parts, softmax = rest
    spans, blocks = [Span(*span) for span in parts[2::3]], (sizes.m + sizes.block - 1) // sizes.block
    queries, sums = Matrix(own + room.queries, room.query_pitch), Matrix(own + room.sums, room.sum_pitch)
    scores, height = (
        Matrix(own + room.scores, constant(PITCH)),
        max(x.height for pair in methods for x in pair),
    )
    with loop(*share(sizes.matrices * blocks)) as number:
        matrix, top = number // blocks, number % blocks * sizes.block
        rows, passed_keys = smaller(sizes.block, sizes.m - top), constant(0)
        first, result, *pairs = moved([q, out, *parts[::3], *parts[1::3]], axes, matrix)
        _begin(Matrix(first + top * sizes.q_pitch, sizes.q_pitch), rows, height, sizes.d, queries, sums)
        for k, v, span, (scoring, summing) in zip(pairs, pairs[len(spans) :], spans, methods):
            with loop(0, span.n, CHUNK) as start:
                count = smaller(CHUNK, span.n - start)
                keys = Matrix(k + start * span.key_step, span.key_pitch)
                keys = prepared(keys, sizes.d, count, own + room.keys, scoring)
                values = Matrix(v + start * span.value_step, span.value_pitch)
                values = prepared(values, count, sizes.e, own + room.values, summing)
                with loop(0, rows, STRIP) as i:
                    strip, totals = smaller(STRIP, rows - i), _from_row(sums, i)
                    multiply(
                        *_from_row(queries, i),
                        *keys,
                        *scores,
                        strip,
                        sizes.d,
                        count,
                        method=scoring,
                        adds=False,
                    )
                    places = scores.base.address, totals.base.address, totals.pitch
                    softmax(matrix, top + i, strip, passed_keys + start, count, *places)
                    multiply(*scores, *values, *totals, strip, count, sizes.e, method=summing, adds=True)
            passed_keys += span.n
        with loop(rows) as i:
            row = _from_row(sums, i).base
            scale = where(passed_keys > 0, scale_of(Tally.ending(row, sums.pitch), weighted), 0)
            for at, mask in vectors(0, sizes.e, width := lanes(row.dtype)):
                x = (row.load(at, width) * scale).astype(out.dtype)
                result.store((top + i) * sizes.out_pitch + at, x, mask)


def _from_row(x: Matrix, row: Value) -> Matrix:
    return Matrix(x.base + row * x.pitch, x.pitch)


def _begin(q: Matrix, rows: Value, height: int, d: Value, queries: Matrix, sums: Matrix) -> None:
    """Stages the queries, the last of which fills the last tile, and clears their sums."""
    dtype = sums.base.dtype
    with loop((rows + (height - 1)) // height * height) as i:
        source, row = _from_row(q, smaller(i, rows - 1)).base, _from_row(sums, i).base
        for at, mask in vectors(0, d, lanes(dtype)):
            queries.base[i * queries.pitch + at] = source.load(at, lanes(dtype), mask).astype(dtype)
        with loop(0, sums.pitch, lanes(dtype)) as at:
            row[at] = splat(0, dtype)
        Tally.ending(row, sums.pitch).peak[0] = -math.inf
