"""The code between attention's products: the formulas and an online softmax, over a strip of scores.

Each query keeps its largest score so far, and the sum of the exponentials below that peak. When a later chunk
of keys raises the peak, that sum and the query's sums of values shrink to match.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tailrace.kernels.cpu.functions import FORMATS, polynomial
from tailrace.kernels.cpu.llvm import (
    Pointer,
    Value,
    constant,
    fma,
    iota,
    lanes,
    larger,
    loop,
    passed,
    splat,
    stack,
    variable,
    vectors,
    when,
    where,
)
from tailrace.kernels.cpu.llvm.bfloat import SIDE, narrowed
from tailrace.kernels.cpu.sweeps import DENSE, REPEATED, evaluate
from tailrace.kernels.native.formula import Formula
from tailrace.registry import DType
from tailrace.registry.dtypes import bfloat16

CHUNK = 256  # keys
PITCH = CHUNK + 3 * SIDE  # of the scores, with room for padding. An odd number of cache lines
NARROW_TERMS = 4  # of the exponential's series, which leave a fiftieth of the error of rounding to bfloat16


class Tally(NamedTuple):
    """Where a query's running figures lie in its row of sums, after those of the values."""

    peak: Pointer
    total: Pointer  # a vector of partial sums
    probe: Pointer  # a vector, with a NaN in it once `weights` has let any of the softmax through

    VECTORS = 3  # type: ignore[misc]

    @staticmethod
    def ending(row: Pointer, pitch: Value) -> Tally:
        return Tally(*[row + (pitch - i * lanes(row.dtype)) for i in range(1, Tally.VECTORS + 1)])


def moved(places: Sequence[Pointer], axes: Pointer, matrix: Value) -> list[Pointer]:
    """Each at this matrix of a batch. `axes` holds a rank, then each axis' size and strides, last first."""
    rest, found = variable(matrix), [variable(x) for x in places]
    with loop(axes[0]) as number:
        axis = axes + 1 + number * (1 + len(places))
        index = rest.get() % axis[0]
        rest.set(rest.get() // axis[0])
        for i, place in enumerate(found):
            place.add(index * axis[1 + i])
    return [place.get() for place in found]


def softmax_code(
    axes: Pointer,
    *rest: Any,
    scores: Formula,
    weights: Formula | None,
    access_kinds: str,
    dtype: DType,
    narrow: bool,
) -> None:
    """Each operand comes as its buffer and then its strides along the queries and the keys.

    It is passed a matrix, a first query and their count, a first key and their count, and then the address of
    the scores, that of the queries' sums, and the pitch of those. With `narrow`, rows end up as bfloat16.
    """
    matrix, top, rows, start, count, scores_at, sums_at, pitch = passed(8)
    strip, sums, width = Pointer.at(scores_at, dtype), Pointer.at(sums_at, dtype), lanes(dtype)
    corners = moved(rest[::2], axes, matrix) if rest else []
    operands = [
        _operand(corner + top * down + start * across, down, across, kind, count, width)
        for corner, (down, across), kind in zip(corners, rest[1::2], access_kinds)
    ]

    with loop(rows) as i:
        row, tally = strip + i * PITCH, Tally.ending(sums + i * pitch, pitch)
        loads, peaks = [operand(i) for operand in operands], variable(splat(-math.inf, dtype, width))
        for at, mask in vectors(0, count, width):
            x = _applied(scores, row.load(at, width), loads, at, mask)
            row[at] = x = x if mask is None else where(mask, x, -math.inf)
            peaks.set(larger(x, peaks.get()))  # a NaN is left to show in the sum
        if narrow:
            with when(count & 2 * SIDE - 1 != 0):
                row[count] = splat(-math.inf, dtype, 2 * SIDE)
        before = tally.peak[0]
        tally.peak[0] = peak = larger(peaks.get().reduce(larger), before)
        with when((start > 0) & (peak > before)):
            factor = _exp(before - peak)
            with loop(0, pitch - width, width) as at:  # all but the peak
                sums[i * pitch + at] = sums.load(i * pitch + at, width) * factor

    with loop(rows) as i:
        row, tally = strip + i * PITCH, Tally.ending(sums + i * pitch, pitch)
        shift = where(tally.peak[0] == -math.inf, 0, tally.peak[0])
        total, run = variable(tally.total.load(0, width)), 2 * SIDE if narrow else width
        with loop(0, count, run) as at:
            x = _exp(row.load(at, run) - shift, narrow)
            total.add(x.reduce(Value.__add__, width))
            x = narrowed(x) if narrow and not weights else x
            row.cast(x.dtype)[at] = x
        tally.total[0] = total.get()
        if weights:
            _weigh(weights, row, count, [operand(i) for operand in operands], tally.probe)
        if weights and narrow:
            with loop(0, count, run) as at:
                row.cast(bfloat16)[at] = narrowed(row.load(at, run))


def _weigh(weights: Formula, row: Pointer, count: Value, loads: Sequence[Load], probes: Pointer) -> None:
    probe = variable(probes.load(0, width := lanes(row.dtype)))
    for at, mask in vectors(0, count, width):
        x = _applied(weights, row.load(at, width), loads, at, mask)
        row[at] = x if mask is None else where(mask, x, 0)
        probe.set(probe.get() + _applied(weights, constant(math.nan, row.dtype), loads, at, mask), mask)
    probes[0] = probe.get()


def _exp(x: Value, narrow: bool = False) -> Value:
    """Of an x that is not positive, which spares tests. What will be `narrow` needs fewer digits."""
    form, one = FORMATS[x.dtype], np.finfo(x.dtype).maxexp - 1
    magic = 1.5 * 2.0**form.fraction + one  # the sum's low bits are then the exponent of a power of two
    shifted = fma(x, 1 / math.log(2), magic)
    n = shifted - magic
    rest = fma(n, -math.log(2), x) if narrow else fma(n, -form.ln2[1], fma(n, -form.ln2[0], x))
    series = [1 / math.factorial(i) for i in range(1 + (NARROW_TERMS if narrow else form.exp_terms))]
    power = (shifted.bitcast(form.bits) << form.fraction).bitcast(x.dtype)
    return where(x < form.exp_range[0], 0, polynomial(rest, series) * power)


def add_sums(row: Pointer, other: Pointer, pitch: Value) -> None:
    """A query's sums over other keys."""
    peaks, width = [Tally.ending(x, pitch).peak[0] for x in (row, other)], lanes(row.dtype)
    Tally.ending(row, pitch).peak[0] = peak = larger(*peaks)
    own_factor, factor = (where(x == peak, 1, _exp(x - peak)) for x in peaks)
    with loop(0, pitch - width, width) as at:
        row[at] = row.load(at, width) * own_factor + other.load(at, width) * factor


def scale_of(tally: Tally, weighted: bool) -> Value:
    """The last factor of a query's sums. A softmax of NaN does no harm if none of it is used."""
    width = lanes(tally.total.dtype)
    total = tally.total.load(0, width).reduce(Value.__add__)
    if not weighted:
        return 1 / total
    return where(total > 0, 1 / total, tally.probe.load(0, width).reduce(Value.__add__))


Load = Callable[[Value, Value | None], Value]  # of a vector of keys, from its place and its mask


def _operand(
    corner: Pointer, down: Value, across: Value, kind: str, count: Value, width: int
) -> Callable[[Value], Load]:
    """From a query to the loads of its row. `kind` is a sweep's, in lower case if all queries share a row."""

    def along(row: Pointer, kind: str) -> Load:
        if kind == REPEATED:
            x = row[0]
            return lambda at, mask: x
        if kind == DENSE:
            return lambda at, mask: row.load(at, width, mask)
        return lambda at, mask: (row + at * across).gather(iota(width, across.dtype) * across, mask)

    if kind.isupper():
        return lambda i: along(corner + i * down, kind)
    padded = stack(corner.dtype, CHUNK)  # so that no row needs a mask, which is slow for bytes
    for at, mask in vectors(0, count, width):
        padded[at] = along(corner, kind.upper())(at, mask)
    return lambda i: lambda at, mask: padded.load(at, width)


def _applied(formula: Formula, result: Value, loads: Sequence[Load], at: Value, mask: Value | None) -> Value:
    values: dict[int, Value] = {}
    for i, term in enumerate(formula.terms):
        if term.op in ("load", "result"):
            values[i] = (result if term.op == "result" else loads[term.value](at, mask)).astype(term.dtype)
        else:
            values[i] = evaluate(formula.terms, i, values, {})
    return splat(values[formula.outputs[0]], lanes=lanes(result.dtype))
