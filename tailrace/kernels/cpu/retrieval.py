"""Retrieval: TopK of a product's scores, sieved tile by tile in the cache. See native/retrieval.py."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tailrace.kernels.cpu.llvm import (
    Code,
    Pointer,
    Value,
    iota,
    jit,
    lanes,
    loop,
    passed,
    share,
    stack,
    subroutine,
    tasks_for,
    vectors,
    when,
    where,
    worker,
)
from tailrace.kernels.cpu.matmul.matmul import launch_product
from tailrace.kernels.cpu.matmul.operands import MOST_ROWS
from tailrace.kernels.cpu.matmul.weights import arrange, half_of
from tailrace.kernels.cpu.sweeps import evaluate
from tailrace.kernels.cpu.topk import top_k_into
from tailrace.kernels.cpu.topk.floors import thin
from tailrace.kernels.cpu.topk.keys import BLOCK, WIDTH, each_bit, highest, key_of, lowest
from tailrace.kernels.native import Buffer, Step
from tailrace.kernels.native.formula import Formula, Term
from tailrace.kernels.native.retrieval import DTYPES, stretches, stretches_to_copy
from tailrace.registry import kernel
from tailrace.registry.dtypes import float32, int32, int64
from tailrace.registry.sizes import Int, ceil_div, hint, same

LANES = 4 * lanes(float32)  # scores that are compared with the floor at once
INFINITY = 0x7F800000  # its key, and its bits
QUIET_NAN = 0x7FC00000
DECODING_CYCLES = 4
SCORES_PER_RESULT = 256  # that a worker must see in a row, or else storing them all is quicker ...
MOST_STORED = 1 << 25  # ... unless there are this many


class Lists(NamedTuple):
    """Buffers and numbers while planning, and Pointers and Values in a kernel."""

    entries: Any  # [rows, workers, capacity]. What is not in use is the lowest int64
    states: Any  # [workers, rows, 2]: how many entries are in use, and the floor
    rows: Any
    workers: Any
    capacity: Any
    k: Any


@kernel(
    "_MatMulTopK", device="cpu", dtypes=DTYPES, const_inputs=("k",), native=True, strided=True, mixed=True
)
def matmul_top_k(
    step: Step, a: Buffer, b: Buffer, operands: Sequence[Buffer], k: Int, *, scores: Formula | None
) -> object:
    (values, indices), rows, workers = step.outputs, a.shape[0], step.device.threads
    if not _is_worthwhile(hint(rows), hint(b.shape[1]), hint(k), workers):
        return NotImplemented
    capacity = 2 * k + WIDTH + LANES + BLOCK
    entries = _filled(step, lowest(int64), (rows, workers * capacity))
    lists = Lists(
        entries, _filled(step, [0, -INFINITY << 32], (workers, rows, 2)), rows, workers, capacity, k
    )
    formula = scores or Formula((Term("result", values.dtype),), (0,))
    steps = tuple(next((n for n in (0, 1) if same(x.strides[-1], n)), None) for x in operands)
    sift = Code(_sift, {"formula": formula, "steps": steps}, ours=scores is None)  # an op may be a user's
    strided = [part for x in operands for part in (x, x.strides)]
    shape = operands[0].shape if operands else b.shape[-1:]
    for start, part in stretches(step, b, stretches_to_copy(b)):
        weights = arrange(step, part, rows, half=half_of(step, a, b))
        launch_product(step, a, weights, part.shape[1], None, (sift, *lists, start, shape, *strided))
    top_k_into(step, entries, k, best := step.scratch(int64, values.shape), step.scratch(int32, values.shape))
    tasks = tasks_for(step, best.size * DECODING_CYCLES)
    step.launch(_decode(), best, values, indices, best.size, tasks=tasks)
    return None


def _is_worthwhile(rows: int, columns: int, k: int, workers: int) -> bool:
    """Each worker that has a share of a row has to find a floor of its own."""
    sharing = ceil_div(workers, ceil_div(rows, MOST_ROWS))
    return columns >= sharing * k * SCORES_PER_RESULT or rows * columns >= MOST_STORED


def _filled(step: Step, words: Any, shape: Sequence[Int]) -> Buffer:
    source, target = step.constant(np.array(words, int64)), step.scratch(int64, shape)
    step.copy(source.at(source.layout.broadcast(shape)), target)
    return target


def _sift(
    lists: Lists,
    start: Value,
    shape: tuple[Value, ...],
    *rest: Any,
    formula: Formula,
    steps: tuple[int | None, ...],
) -> None:
    """Takes a tile of sums. `rest` is each operand and its strides, and `steps` their last, if 0 or 1."""
    top, rows, column, columns, address, pitch = passed(6)
    column += start
    tile, strides, seen = Pointer.at(address, float32), rest[1::2], stack(float32, LANES)
    with loop(rows) as i:
        row = top + i
        starts = [_row_of(x, shape, own, row) + column * own[-1] for x, own in zip(rest[::2], strides)]
        state = lists.states + (worker() * lists.rows + row) * 2
        entries = lists.entries + (row * lists.workers + worker()) * lists.capacity
        least = _score_of(state[1])  # it may fall behind, which only lets more through to `_offer`
        for at, mask in vectors(0, columns, LANES):
            terms: dict[int, Value] = {}
            for number, term in enumerate(formula.terms):
                if term.op == "result":
                    terms[number] = (tile + i * pitch).load(at, LANES, mask).astype(term.dtype)
                elif term.op == "load":
                    which = term.value
                    terms[number] = _load(starts[which], at, mask, steps[which], strides[which][-1])
                else:
                    terms[number] = evaluate(formula.terms, number, terms, {})
            scores = terms[formula.outputs[0]].astype(float32)
            with when(~(scores < least).all(), likely=False):
                seen[0] = scores
                present = -1 if mask is None else mask.bits()
                _offer(seen, present, column + at, entries, state, lists.k)


def _row_of(x: Pointer, shape: Sequence[Value], strides: Sequence[Value], row: Value) -> Pointer:
    for axis in reversed(range(1, len(shape) - 1)):
        x, row = x + row % shape[axis] * strides[axis], row // shape[axis]
    return x + row * strides[0]


def _load(row: Pointer, at: Value, mask: Value | None, step: int | None, stride: Value) -> Value:
    if step is None:
        offsets = iota(LANES, int64) * stride
        return (row + at * stride).gather(offsets if mask is None else where(mask, offsets, 0))
    return row.load(at, LANES, mask) if step else row[0]


def _entry(score: Value, column: Value) -> Value:
    sign = (score.bitcast(int32) < 0).astype(int64)
    return key_of(score).astype(int64) << 32 | highest(int32) - column << 1 | sign


def _score_of(entry: Value) -> Value:
    """A key has lost the sign of a zero or a NaN, which is why the entry has it."""
    key = (entry >> 32).astype(int32)
    negative = where((key == 0) | (key > INFINITY), entry & 1 == 1, key < 0)
    return (where(key > INFINITY, QUIET_NAN, abs(key)) | negative.astype(int32) << 31).bitcast(float32)


@subroutine
def _offer(scores: Pointer, present: Any, column: Value, entries: Pointer, state: Pointer, k: Value) -> None:
    """Adds those of LANES scores that may reach the floor. To tie with it, they must lie far enough left."""
    floor, keys = state[1], key_of(scores.load(0, LANES))
    key = (floor >> 32).astype(int32)
    wins_tie = highest(int32) - column >= (floor >> 1 & highest(int32))
    with each_bit(where(wins_tie, (keys >= key).bits(), (keys > key).bits()) & present) as lane:
        entries[state[0]] = _entry(scores[lane], column + lane)
        state[0] += 1
    with when(state[0] >= 2 * k + WIDTH, likely=False):
        count = state[0]
        state[0], state[1] = thin(entries, entries, count, k)
        with loop(state[0], count) as stale:
            entries[stale] = lowest(int64)


@jit
def _decode(entries: Pointer, values: Pointer, indices: Pointer, count: Value) -> None:
    with loop(*share(count)) as i:
        values[i] = _score_of(entries[i]).astype(values.dtype)
        indices[i] = (~entries[i] >> 1 & highest(int32)).astype(indices.dtype)
