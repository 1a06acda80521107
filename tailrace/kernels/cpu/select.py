"""Select between whole rows. Elementwise choices are formulas, and are fused."""

from __future__ import annotations

from tailrace.kernels.cpu.layer import (
    CACHE_LINE,
    Pointer,
    Value,
    fence,
    jit,
    larger,
    loop,
    share,
    smaller,
    tasks_for,
    where,
)
from tailrace.kernels.cpu.moves import (
    BLOCK_BYTES,
    BYTES_PER_CYCLE,
    STREAM_BYTES,
    Mover,
    as_bytes,
    move,
    move_block,
    mover_for,
)
from tailrace.kernels.native import Buffer, Step
from tailrace.registry import kernel
from tailrace.registry.dtypes import PLAIN


@kernel("Select", device="cpu", dtypes=PLAIN, native=True)
def select(step: Step, condition: Buffer, t: Buffer, e: Buffer) -> None:
    rows = condition.size
    run = t.size // rows * t.dtype.itemsize
    streams = rows * run >= STREAM_BYTES
    code = _long_rows(streams=streams) if run >= BLOCK_BYTES else _short_rows(mover=mover_for(run))
    tasks = tasks_for(step, rows * (1 + run / BYTES_PER_CYCLE))
    step.launch(code, condition, *map(as_bytes, (t, e, *step.outputs)), rows, run, tasks=tasks)


def _chosen(condition: Value, t: Pointer, e: Pointer) -> Pointer:
    return Pointer.at(where(condition, t.address, e.address), t.dtype)


@jit
def _short_rows(
    condition: Pointer, t: Pointer, e: Pointer, out: Pointer, rows: Value, run: Value, *, mover: Mover
) -> None:
    with loop(*share(rows)) as row:
        move(out + row * run, _chosen(condition[row], t, e) + row * run, run, mover)


@jit
def _long_rows(
    condition: Pointer, t: Pointer, e: Pointer, out: Pointer, rows: Value, run: Value, *, streams: bool
) -> None:
    """Tasks share bytes and not rows, so that a few huge rows keep every thread busy."""
    start, stop = share(rows * run, CACHE_LINE)
    with loop(start // run, (stop + run - 1) // run) as row:
        at, end = larger(row * run, start), smaller((row + 1) * run, stop)
        move_block(out + at, _chosen(condition[row], t, e) + at, end - at, streams)
    if streams:
        fence()
