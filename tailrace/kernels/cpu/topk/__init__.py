"""TopK: which kernels serve a shape, how they share the threads, and the memory they need."""

from __future__ import annotations

import math

from tailrace.kernels.cpu.llvm import tasks_for, workers_for
from tailrace.kernels.cpu.moves import UNSIGNED
from tailrace.kernels.cpu.topk.bands import in_bands
from tailrace.kernels.cpu.topk.candidates import MARGIN, MAXIMA, WORDS, Room, sorted_at_once
from tailrace.kernels.cpu.topk.keys import BLOCK, WIDTH, highest, key_dtype
from tailrace.kernels.cpu.topk.rows import TopKJob, trace_back
from tailrace.kernels.cpu.topk.small import argmax, short_rows
from tailrace.kernels.cpu.topk.sorts import MOST_RANKED
from tailrace.kernels.cpu.topk.survey import long_rows
from tailrace.kernels.native import Buffer, Step
from tailrace.registry import DType, kernel
from tailrace.registry.dtypes import REALS, int32
from tailrace.registry.sizes import (
    Int,
    ceil_div,
    hint,
    lower_bound,
    provably,
    same,
    sym_min,
    symbols_in,
    upper_bound,
)

ROW_CYCLES, SURVEY_BYTES_PER_CYCLE, SORT_CYCLES = 30, 12, 30  # for each row, and for each result
BAND_CYCLES = 40_000  # less work than this does not repay reading the whole row again
PIECE_BYTES_PER_RESULT = 128  # at least, so that a piece's results and room are small beside it
GROUPS_PER_RESULT = 4  # the k-th of 4k maxima lets some 1.15k elements through
ARGMAX_BYTES = 512  # of a chunk, whose maximum is taken in registers
LEAST_ROOM_BYTES = 64 << 10  # that a worker may have, however small the input


@kernel("TopKV2", device="cpu", dtypes=REALS, const_inputs=("k",), native=True)
def top_k(step: Step, x: Buffer, k: int) -> None:
    top_k_into(step, x, k, *step.outputs)


def top_k_into(step: Step, x: Buffer, k: Int, values: Buffer, indices: Buffer) -> None:
    """Along the last axis of x. All three buffers are dense."""
    _select(step, TopKJob(x, values, indices, math.prod(x.shape[:-1]), x.shape[-1], k))


def _select(step: Step, job: TopKJob) -> None:
    """Where there are fewer rows than threads, a row is cut by position if k is small, or else by value."""
    threads, itemsize, rows = step.device.threads, job.source.dtype.itemsize, hint(job.rows)
    cycles = ROW_CYCLES + job.width * itemsize // SURVEY_BYTES_PER_CYCLE + job.k * SORT_CYCLES
    tasks = tasks_for(step, job.rows * cycles)
    least_piece = max(upper_bound(job.k), BLOCK) * PIECE_BYTES_PER_RESULT
    pieces = min(hint(tasks) // rows, lower_bound(job.width) * itemsize // least_piece)
    bands = min(threads // rows, job.k * SORT_CYCLES // BAND_CYCLES) if _is_concrete(job) else 1
    if rows < threads and pieces > 1:
        shape = job.rows, pieces * job.k
        best, origins = step.scratch(job.values.dtype, shape), step.scratch(job.indices.dtype, shape)
        _by_rows(step, job._replace(values=best, indices=origins, pieces=pieces), tasks)
        _select(step, job._replace(source=best, width=pieces * job.k))
        step.launch(trace_back(), *job._replace(pieces=pieces), origins)
    elif bands > 1:
        _by_bands(step, job, bands, job.rows * bands)
    else:
        _by_rows(step, job, tasks)


def _is_concrete(job: TopKJob) -> bool:
    return not symbols_in((job.width, job.k))


def _by_rows(step: Step, job: TopKJob, tasks: Int) -> None:
    dtype, k, width = job.source.dtype, job.k, job.width // job.pieces
    tasks = sym_min(tasks, job.rows * job.pieces)
    if same(k, 1) and (least := lower_bound(width)) >= WIDTH:
        chunk = min(max(1 << least.bit_length() - 2, WIDTH), ARGMAX_BYTES // dtype.itemsize)
        return step.launch(argmax(chunk=chunk), *job, tasks=tasks)
    for short in step.either(width < BLOCK):
        if short:
            step.launch(short_rows(), *job, tasks=tasks)
        else:
            for surveyed in step.either(k * BLOCK <= width * MAXIMA):
                _by_long_rows(step, job, tasks, surveyed)


def _by_long_rows(step: Step, job: TopKJob, tasks: Int, surveyed: bool) -> None:
    dtype, k = job.source.dtype, job.k
    workers, longest = workers_for(step, tasks), job.width // job.pieces + job.pieces
    blocks = ceil_div(longest, BLOCK) if surveyed else 0
    groups = sym_min(blocks, ceil_div(k * GROUPS_PER_RESULT, MAXIMA))
    span, candidates = (blocks + groups) * MAXIMA + BLOCK, sym_min(longest, 2 * k)
    if (
        job.pieces == 1
        and _is_concrete(job)
        and candidates > _affordable(job, workers, span * dtype.itemsize)
    ):
        return _by_bands(step, job, 1, tasks)
    maxima = step.scratch(key_dtype(dtype), (workers, span)) if surveyed else None
    code = long_rows(radix=not provably(sorted_at_once(k) <= MOST_RANKED))
    return step.launch(code, *job, *_room(step, job, workers, candidates), maxima, span, groups, tasks=tasks)


def _by_bands(step: Step, job: TopKJob, bands: int, tasks: Int) -> None:
    """A round takes half as much again as a band's share, if it can, since bands are only roughly equal."""
    workers = workers_for(step, tasks)
    most = min(job.k, 3 * job.k // (2 * bands), (_affordable(job, workers) - WIDTH) * 4 // 5)
    room = _room(step, job, workers, sorted_at_once(most))
    step.launch(in_bands(), *job, *room, bands, most, tasks=tasks)


def _word(job: TopKJob) -> DType:
    """What holds either a key or a place."""
    narrow = job.indices.dtype.itemsize < 8 or provably(job.width <= highest(int32))
    return UNSIGNED[max(job.source.dtype.itemsize, 4 if narrow else 8)]


def _affordable(job: TopKJob, workers: int, spent: int = 0) -> int:
    """How many candidates each worker may hold. Only a full sort needs more memory than its input."""
    if job.k == job.width:
        return 2 * job.width
    nbytes = max(hint(job.rows) * job.width * job.source.dtype.itemsize // hint(workers), LEAST_ROOM_BYTES)
    return (nbytes - spent) // (WORDS * _word(job).itemsize) - MARGIN


def _room(step: Step, job: TopKJob, workers: int, candidates: int) -> Room:
    capacity = (candidates + MARGIN) // WIDTH * WIDTH  # so that vectors are aligned
    return Room(step.scratch(_word(job), (workers, WORDS, capacity)), capacity)
