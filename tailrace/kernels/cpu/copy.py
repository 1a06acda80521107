"""The one copy between views: slices, concatenation, padding, fills, reversals and transposes.

Whatever is contiguous on both sides counts as one item, a *run* of bytes, so dtypes play no part.
The axes that are left are walked in the target's order, and each task takes a stretch of that walk.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from tailrace.kernels.cpu.layer import (
    CACHE_LINE,
    VECTOR_BYTES,
    Code,
    Pointer,
    Value,
    copy_bytes,
    fence,
    forever,
    jit,
    lanes,
    leave_if,
    loop,
    share,
    smaller,
    splat,
    task_count,
    tasks_for,
    variable,
    when,
    where,
)
from tailrace.kernels.cpu.moves import (
    BLOCK_BYTES,
    BYTES_PER_CYCLE,
    SHUFFLE_BYTES,
    STREAM_BYTES,
    UNSIGNED,
    Mover,
    as_bytes,
    load_columns,
    move,
    move_block,
    mover_for,
)
from tailrace.kernels.native import Buffer, Step
from tailrace.registry.layout import Layout

RANKS_PER_VARIANT = 4  # shapes are padded to a multiple of this, so that one code serves them all
SHORT_AXIS = 12  # a loop over fewer small items than this costs more to start than to run
TILE = 64  # items along each side
SHUFFLED_STEPS = (-1, 0, 2, 3, 4)  # source strides, in items, at which whole vectors are worth loading


class Axis(NamedTuple):
    """The strides are in bytes."""

    size: Any
    source: Any
    target: Any


Axes = tuple[Value, ...]  # the fields of each axis in turn, the innermost first


def copy(
    step: Step, source: Buffer, target: Buffer, take: Buffer | None = None, put: Buffer | None = None
) -> None:
    itemsize = source.dtype.itemsize
    code, arguments, skips, cycles = _plan(source.shape, source.strides, target.strides, itemsize)
    ends = as_bytes(source, skips[0]), as_bytes(target, skips[1])
    step.launch(code, *ends, take, put, itemsize, *arguments, tasks=tasks_for(step, cycles))


@functools.lru_cache(1024)
def _plan(
    shape: tuple[int, ...], source: tuple[int, ...], target: tuple[int, ...], itemsize: int
) -> tuple[Code, tuple[Any, ...], tuple[int, int], float]:
    """The code, its last arguments, the bytes to skip on each side, and the cost."""
    axes, skips = _in_target_order(Layout(shape, source), Layout(shape, target), itemsize)
    run = axes.pop(0).size * itemsize if axes and axes[0][1:] == (itemsize, itemsize) else itemsize
    cycles = math.prod(axis.size for axis in axes) * (1 + run / BYTES_PER_CYCLE)
    if run >= BLOCK_BYTES:
        code = _blocks(streams=math.prod(shape) * itemsize >= STREAM_BYTES)
        return code, (_flat([Axis(run, 1, 1), *axes]),), skips, cycles
    if not axes:
        return _few_bytes(), (run,), skips, 0
    across = _second_axis(axes, run)
    along, *outer = axes
    vectors = run in UNSIGNED and along.target == run and along.size * run > VECTOR_BYTES
    shuffled = next((n for n in SHUFFLED_STEPS if vectors and along.source == n * run), None)
    if across is None:
        return _items(mover=mover_for(run), shuffled=shuffled), (run, _flat(axes)), skips, cycles
    bands = Axis(-(-across.size // TILE), across.source * TILE, across.target * TILE)
    arguments = run, tuple(across), _flat([along, bands, *outer])
    if run in UNSIGNED and along.target == across.source == run:
        for width in (min(VECTOR_BYTES, 2 * SHUFFLE_BYTES), SHUFFLE_BYTES):
            if along.size * run >= width and across.size * run >= SHUFFLE_BYTES:
                return _transposed(size=run, rows=width // run), arguments, skips, cycles
    return _tiles(mover=mover_for(run), shuffled=shuffled), arguments, skips, cycles


def _in_target_order(source: Layout, target: Layout, itemsize: int) -> tuple[list[Axis], tuple[int, int]]:
    """Merged axes along which the target ascends, the innermost first, and where each side then starts."""
    axes: list[Axis] = []
    source_skip = target_skip = 0
    for n, a, b in sorted(zip(source.shape, source.strides, target.strides), key=lambda axis: abs(axis[2])):
        a, b = a * itemsize, b * itemsize
        if b < 0:
            source_skip, target_skip, a, b = source_skip + (n - 1) * a, target_skip + (n - 1) * b, -a, -b
        if axes and (a, b) == (axes[-1].source * axes[-1].size, axes[-1].target * axes[-1].size):
            axes[-1] = axes[-1]._replace(size=axes[-1].size * n)
        elif n != 1:
            axes.append(Axis(n, a, b))
    return axes, (source_skip, target_skip)


def _second_axis(axes: list[Axis], run: int) -> Axis | None:
    """Removes the axis that should form tiles with the innermost one that is left, if any should."""
    if len(axes) == 1 or run >= CACHE_LINE:
        return None
    if run < SHUFFLE_BYTES and axes[0].size < SHORT_AXIS and axes[0].size < axes[1].size:
        transposes = axes[1].source == run and axes[0].size * run >= SHUFFLE_BYTES
        if not transposes:
            return axes.pop(0)
    nearest = min(range(1, len(axes)), key=lambda i: abs(axes[i].source) or math.inf)
    return axes.pop(nearest) if 0 < abs(axes[nearest].source) < min(abs(axes[0].source), CACHE_LINE) else None


def _flat(axes: list[Axis]) -> tuple[int, ...]:
    padding = [Axis(1, 0, 0)] * (-len(axes) % RANKS_PER_VARIANT)
    return tuple(field for axis in axes + padding for field in axis)


def _shifted(start: Pointer, shift: Pointer | None, itemsize: Value) -> Pointer:
    return start if shift is None else start + shift[0] * itemsize


@contextlib.contextmanager
def _walk(ends: tuple[Any, ...], fields: Axes) -> Iterator[tuple[Pointer, Pointer, Value, Value, Value]]:
    """Visits this task's part of each line along the innermost axis.

    It gives where the line begins on both sides, the part's start and stop, and the index on the next axis.
    """
    source, target, take, put, itemsize = ends
    along, *outer = (Axis(*fields[i : i + 3]) for i in range(0, len(fields), 3))
    line = [variable(_shifted(source, take, itemsize)), variable(_shifted(target, put, itemsize))]
    left, start = variable(math.prod([axis.size for axis in outer], start=along.size)), variable(0)
    indices = [variable(0) for _ in outer]

    def advance(axis: Axis, count: Any) -> None:
        line[0].add(count * axis.source)
        line[1].add(count * axis.target)

    with when(task_count() > 1):
        first, stop = share(left.get(), TILE)
        left.set(stop - first)
        start.set(first % along.size)
        rest = first // along.size
        for axis, index in zip(outer, indices):
            index.set(rest % axis.size)
            advance(axis, index.get())
            rest //= axis.size
    with forever():
        leave_if(left.get() == 0)
        stop = smaller(start.get() + left.get(), along.size)
        yield line[0].get(), line[1].get(), start.get(), stop, indices[0].get()
        left.add(start.get() - stop)
        start.set(0)
        with contextlib.ExitStack() as carries:
            for axis, index in zip(outer, indices):
                index.add(1)
                advance(axis, 1)
                carries.enter_context(when(index.get() == axis.size))
                index.set(0)
                advance(axis, -axis.size)


@jit
def _few_bytes(
    source: Pointer, target: Pointer, take: Pointer | None, put: Pointer | None, itemsize: Value, run: Value
) -> None:
    copy_bytes(_shifted(target, put, itemsize), _shifted(source, take, itemsize), run)


@jit
def _blocks(*arguments: Any, streams: bool) -> None:
    """The innermost axis counts bytes, so that tasks can share a long run."""
    with _walk(arguments[:-1], arguments[-1]) as (source, target, start, stop, _):
        move_block(target + start, source + start, stop - start, streams)
    if streams:
        fence()


@jit
def _items(*arguments: Any, mover: Mover, shuffled: int | None) -> None:
    *ends, run, axes = arguments
    with _walk(tuple(ends), axes) as (source, target, start, stop, _):
        _line(source, target, start, stop, Axis(*axes[:3]), run, mover, shuffled)


@jit
def _tiles(*arguments: Any, mover: Mover, shuffled: int | None) -> None:
    *ends, run, (height, source_stride, target_stride), axes = arguments
    length = TILE if shuffled is None else TILE * lanes(UNSIGNED[mover[0]])
    with _walk(tuple(ends), axes) as (source, target, start, stop, band):
        rows = smaller(height - band * TILE, TILE)
        with loop(start, stop, length) as at, loop(rows) as row:
            line = source + row * source_stride, target + row * target_stride
            _line(*line, at, smaller(at + length, stop), Axis(*axes[:3]), run, mover, shuffled)


@jit
def _transposed(*arguments: Any, size: int, rows: int) -> None:
    """Small blocks turn in registers. One that would cross an edge moves back, over its neighbour."""
    *ends, _, (height, _, target_stride), axes = arguments
    along, dtype, side = Axis(*axes[:3]), UNSIGNED[size], SHUFFLE_BYTES // size
    with _walk(tuple(ends), axes) as (source, target, start, stop, band), loop(start, stop, TILE) as tile:
        below = height - band * TILE
        with loop(0, smaller(below, TILE), side) as j, loop(tile, smaller(tile + TILE, stop), rows) as i:
            i, j = smaller(i, along.size - rows), smaller(j, below - side)
            corner = (source + i * along.source).cast(dtype) + j
            for n, column in enumerate(load_columns(corner, along.source >> size.bit_length() - 1, rows)):
                (target + (j + n) * target_stride).cast(dtype).store(i, column)


def _line(
    source: Pointer,
    target: Pointer,
    start: Value,
    stop: Value,
    along: Axis,
    run: Value,
    mover: Mover,
    shuffled: int | None,
) -> None:
    if shuffled is not None:
        dtype = UNSIGNED[mover[0]]
        width = lanes(dtype)
        # A load takes in the gap after each item, and the line's last item may have none.
        end = smaller(stop, along.size - int(shuffled > 1))
        end = where(end - start >= width, end, start)
        with loop(start, end, width) as at:
            at = smaller(at, end - width)
            target.cast(dtype).store(at, _every(source.cast(dtype) + at * shuffled, shuffled, width))
        start = end
    with loop(start, stop) as i:
        move(target + i * along.target, source + i * along.source, run, mover)


def _every(source: Pointer, step: int, count: int) -> Value:
    if step == 0:
        return splat(source[0], lanes=count)
    return source.load(1 - count, count)[::-1] if step < 0 else source.load(0, count * step)[::step]
