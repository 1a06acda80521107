"""Bilinear interpolation of images on a grid."""

from __future__ import annotations

from typing import NamedTuple

from tailrace.kernels.cpu.geometry import with_dense_rows
from tailrace.kernels.cpu.llvm import (
    Pointer,
    Value,
    covering,
    intrinsic,
    jit,
    join,
    lanes,
    lanes_within,
    larger,
    loop,
    share,
    smaller,
    splat,
    tasks_for,
    variable,
    when,
    where,
)
from tailrace.kernels.native import Buffer, Step
from tailrace.registry import kernel
from tailrace.registry.dtypes import REALS, float32, int64
from tailrace.registry.sizes import Int, ceil_div, provably

CYCLES_PER_VECTOR = 10


class Between(NamedTuple):
    """A place along one axis, or a vector of them."""

    low: Value  # the offsets of the pixels on either side
    high: Value
    share: Value  # of the higher one
    missing: Value

    @staticmethod
    def at(place: Value, extent: Value, stride: Value) -> Between:
        sides = intrinsic("floor", place), intrinsic("ceil", place)
        low, high = (smaller(larger(side.astype(int64), 0), extent - 1) * stride for side in sides)
        return Between(low, high, place - sides[0], place != place)

    @staticmethod
    def inside(place: Value, stride: Value) -> Between:
        floor = intrinsic("floor", place)
        low = place.astype(int64) * stride
        return Between(low, where(place > floor, low + stride, low), place - floor, place != place)


@kernel("_Interpolate", device="cpu", dtypes=REALS, native=True, strided=True)
def interpolate(
    step: Step, x: Buffer, owners: Buffer, rows: Buffer, columns: Buffer, *, outside: float, blends: Int
) -> None:
    x, (out,), channels = with_dense_rows(step, x), step.outputs, x.shape[3]
    piece, rounded = lanes_within(float32, channels), 0
    if type(channels) is int and channels < lanes(float32):
        piece, rounded = channels, provably(x.strides[2] >= channels) << (channels - 1).bit_length()
    count, height, width, _ = out.shape
    cycles = count * height * width * ceil_div(channels, piece) * CYCLES_PER_VECTOR
    rows, columns = with_dense_rows(step, rows), with_dense_rows(step, columns)
    operands = x, step.dense(owners), rows, columns, out
    sizes = x.shape[1:3], x.strides[:3], (rows.strides[0], columns.strides[0]), out.shape
    tasks = tasks_for(step, cycles, count * height)
    step.launch(
        _interpolate(piece=piece, rounded=rounded), *operands, *sizes, float(outside), blends, tasks=tasks
    )


@jit
def _interpolate(
    x: Pointer,
    owners: Pointer,
    rows: Pointer,
    columns: Pointer,
    out: Pointer,
    extents: tuple[Value, ...],
    strides: tuple[Value, ...],
    pitches: tuple[Value, ...],
    shape: tuple[Value, ...],
    outside: Value,
    blends: Value,
    *,
    piece: int,
    rounded: int,
) -> None:
    """Inside a line, a few channels are `rounded` up to a power of two, and several pixels fill a vector."""
    count, tall, wide, channels = shape
    fill, pixels = splat(outside.astype(float32), lanes=piece), lanes(float32) // (rounded or lanes(float32))
    with loop(*share(count * tall)) as line:
        grid = line // tall
        image, places = x + owners[grid].astype(int64) * strides[0], columns + grid * pitches[1]
        down = Between.at(rows[grid * pitches[0] + line % tall], extents[0], strides[1])
        last_inner = where((blends != 0) & ~down.missing, extents[1] - 2, -1).astype(float32)
        target = out + line * wide * channels
        with loop(0, wide, pixels) as start:
            inner = variable(False)
            if rounded:
                with when(start + pixels <= wide, likely=True):
                    place = places.load(start, pixels)
                    inner.set(((place >= 0) & (place <= last_inner)).all())
                    with when(inner.get(), likely=True):
                        across = Between.inside(place, strides[2])
                        target[start * channels] = _inner_pixels(image, down, across, piece, rounded)
            with when(~inner.get()), loop(start, smaller(start + pixels, wide)) as i:
                across = Between.at(places[i], extents[1], strides[2])
                with covering(channels, piece) as at:
                    corners = [(image + y + x).load(at, piece) for y in down[:2] for x in across[:2]]
                    blend = _blend(corners, across.share, down)
                    value = where(blends != 0, blend, corners[0].astype(float32))
                    target[i * channels + at] = where(down.missing | across.missing, fill, value)


def _inner_pixels(image: Pointer, down: Between, across: Between, piece: int, rounded: int) -> Value:
    """Each load reaches into the next pixel, which none of these places lacks."""
    each = range(across.share.lanes)
    corners = [join([(image + y).load(x[i], rounded) for i in each]) for y in down[:2] for x in across[:2]]
    blend = _blend(corners, across.share.shuffle(i for i in each for _ in range(rounded)), down)
    return blend.shuffle(i * rounded + channel for i in each for channel in range(piece))


def _blend(corners: list[Value], share: Value, down: Between) -> Value:
    a, b, c, d = (corner.astype(float32) for corner in corners)
    upper, lower = a + (b - a) * share, c + (d - c) * share
    return upper + (lower - upper) * down.share
