"""Select between whole rows. Elementwise choices are formulas, and are fused."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from tailrace.kernels.cpu.llvm import (
    CACHE_LINE,
    Pointer,
    Value,
    copy_bytes,
    either,
    fence,
    jit,
    loop,
    runs_of,
    share,
    smaller,
    tasks_for,
    where,
)
from tailrace.kernels.cpu.moves import (
    AHEAD_BYTES,
    BLOCK_BYTES,
    BYTES_PER_CYCLE,
    SHUFFLE_BYTES,
    Mover,
    as_bytes,
    move,
    move_block,
    mover_for,
    pin_if_short,
    put,
    streaming,
)
from tailrace.kernels.native import Buffer, Step
from tailrace.registry import DType, kernel
from tailrace.registry.dtypes import PLAIN, uint8, uint32
from tailrace.registry.sizes import Size, hint

THIN_UNITS = 8  # bytes or words, up to which both sides of a row are read, so as to choose several at once


class SelectJob(NamedTuple):
    """The data is bytes, of which each row has a `run`."""

    condition: Any
    t: Any
    e: Any
    out: Any
    rows: Any
    run: Any

    def chosen(self, row: Value) -> Pointer:
        return either(self.condition[row], self.t, self.e) + row * self.run


@kernel("Select", device="cpu", dtypes=PLAIN, native=True)
def select(step: Step, condition: Buffer, t: Buffer, e: Buffer) -> None:
    rows = condition.size
    run = math.prod(t.shape[1:]) * t.dtype.itemsize
    pin_if_short(run, rows * run)
    job = SelectJob(condition, as_bytes(t), as_bytes(e), as_bytes(step.outputs[0]), rows, run)
    for streams in streaming(step, rows * run):
        step.launch(_code(run, streams), *job, tasks=tasks_for(step, rows + rows * run // BYTES_PER_CYCLE))


def _code(run: int, streams: bool) -> Any:
    for unit in (uint32, uint8) if type(run) is not Size else ():
        if run % unit.itemsize == 0 and run <= THIN_UNITS * unit.itemsize:
            return _thin_rows(unit=unit, count=run // unit.itemsize, streams=streams)
    if hint(run) < BLOCK_BYTES:
        return _short_rows(mover=mover_for(run, streams), prefetches=hint(run) >= CACHE_LINE)
    return _long_rows(streams=streams)


@jit
def _thin_rows(job: SelectJob, *, unit: DType, count: int, streams: bool) -> None:
    """A row is `count` units, and a vector of conditions is spread over `count` vectors of data."""
    width, run = SHUFFLE_BYTES, count * unit.itemsize
    t, e, out = (x.cast(unit) for x in (job.t, job.e, job.out))
    start, stop = share(job.rows, width)
    whole = stop - (stop - start) % width
    with loop(start, whole, width) as row:
        conditions = job.condition.cast(uint8).load(row, width).astype(unit)
        for skip in range(0, width * count, width):
            mask, at = conditions.shuffle((skip + lane) // count for lane in range(width)), row * count + skip
            for side in (t, e) if streams else ():
                side.prefetch(at + AHEAD_BYTES // unit.itemsize)
            put(out + at, where(mask == 0, e.load(at, width), t.load(at, width)), streams)
    with loop(whole, stop) as row:
        copy_bytes(job.out + row * run, job.chosen(row), run)
    if streams:
        fence()


@jit
def _short_rows(job: SelectJob, *, mover: Mover, prefetches: bool) -> None:
    """Rows that share cache lines make both sides one stream each, which needs no prefetching."""
    ahead = AHEAD_BYTES // job.run + 1
    with loop(*share(job.rows)) as row:
        upcoming = job.chosen(smaller(row + ahead, job.rows - 1)) if prefetches else None
        move(job.out + row * job.run, job.chosen(row), job.run, mover, upcoming)
    if mover.streams:
        fence()


@jit
def _long_rows(job: SelectJob, *, streams: bool) -> None:
    """Tasks share bytes and not rows, so that a few huge rows keep every thread busy."""
    with runs_of(*share(job.rows * job.run, CACHE_LINE), job.run) as (row, at, count):
        move_block(job.out + (row * job.run + at), job.chosen(row) + at, count, streams)
    if streams:
        fence()
