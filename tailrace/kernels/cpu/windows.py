"""Depthwise convolution and pooling, in which each channel has a window of its own."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tailrace.kernels.cpu.fusion import finishing
from tailrace.kernels.cpu.geometry import Axis, axes_of, strays, with_dense_rows
from tailrace.kernels.cpu.llvm import (
    Callback,
    Pointer,
    Value,
    covering,
    either,
    fma,
    jit,
    lanes_within,
    larger,
    loop,
    maximum,
    share,
    smaller,
    splat,
    stack,
    tasks_for,
    variable,
    when,
    where,
)
from tailrace.kernels.native import Buffer, Step
from tailrace.kernels.native.formula import Fusion
from tailrace.registry import DType, Ints, kernel
from tailrace.registry.dtypes import FLOATS, REALS, widened
from tailrace.registry.sizes import ceil_div, hint, scaled, sym_max, symbols_in

MOST_ROLLING_LINES = 7  # whose pointers fit in registers
MOST_ROLLING_TAPS = 49
FEW_CHANNELS = 7  # as in a photo. They are one vector, even if their number is no power of two
PIXELS = 8  # whose windows are otherwise taken side by side, to hide the latency of their sums
RESULT_BYTES = 16 << 10  # that are computed before the epilogue takes them ...
LEAST_RUN = 32  # ... unless that is fewer pixels than pay for loading the weights


class Window(NamedTuple):
    """What the code is made for. A small window has its sides and its stride along the width built in."""

    kind: str  # Filter, Max or Mean
    lanes: int
    taps: Ints = ()
    stride: int = 0

    def identity(self, dtype: DType) -> Value:
        lowest = -math.inf if dtype in FLOATS else np.iinfo(dtype).min
        return splat(lowest if self.kind == "Max" else 0, dtype, self.lanes)

    def load(self, source: Pointer) -> Value:
        return source.load(0, self.lanes).astype(widened(source.dtype))

    def merge(self, result: Value, x: Value, weight: Value | None = None) -> Value:
        if self.kind == "Max":
            return maximum(result, x)
        return result + x if weight is None else fma(x, weight, result)


class Run(NamedTuple):
    """Neighbouring outputs in one line. The pointers are at the first channel."""

    image: Pointer
    filter: Pointer | None
    line: Pointer  # of output
    axes: tuple[Axis, Axis, Axis]
    channels: Value
    z: Value
    y: Value
    start: Value
    stop: Value

    def source(self, i: Value | int, j: Value | int) -> tuple[Pointer, Value]:
        """The line of input for these taps in depth and height, and whether it is there."""
        depth, height, _ = self.axes
        z, y = depth.place(self.z, i), height.place(self.y, j)
        return self.image + z * depth.apart + y * height.apart, depth.holds(z) & height.holds(y)

    def weight(self, taps: Sequence[Value | int], at: Value, window: Window) -> Value | None:
        if self.filter is None:
            return None
        tap = (taps[0] * self.axes[1].taps + taps[1]) * self.axes[2].taps + taps[2]
        return window.load(self.filter + tap * self.channels + at)

    def store(self, x: Value, at: Value, result: Value, window: Window) -> None:
        if window.kind == "Mean":
            undilated = (axis._replace(dilation=1) for axis in self.axes)  # so that nothing is divided
            spans = map(Axis.taps_inside, undilated, (self.z, self.y, x))
            deep, tall, wide = (stop - start for start, stop in spans)
            result /= (deep * tall * wide).astype(result.dtype)
        self.line[x * self.channels + at] = result.astype(self.line.dtype)


@kernel("_DepthwiseConv", device="cpu", dtypes=FLOATS, native=True, strided=True)
def depthwise(
    step: Step, x: Buffer, filter: Buffer, *, epilogue: Fusion | None = None, **geometry: Ints
) -> Any:
    return _launch(step, "Filter", x, filter, filter.shape, epilogue, geometry)


@kernel("_Pool", device="cpu", dtypes=REALS, native=True, strided=True)
def pool(
    step: Step, x: Buffer, *, kind: str, window: Ints, epilogue: Fusion | None = None, **geometry: Ints
) -> Any:
    return _launch(step, kind, x, None, window, epilogue, geometry)


def _launch(
    step: Step,
    kind: str,
    x: Buffer,
    filter: Buffer | None,
    taps: Ints,
    epilogue: Fusion | None,
    geometry: dict[str, Ints],
) -> Any:
    if strays(axes_of(x, taps, **geometry)):
        return NotImplemented
    x, (out,), channels = with_dense_rows(step, x), step.outputs, x.shape[4]
    _, _, width = axes = axes_of(x, taps, **geometry)
    window, lines = Window(kind, lanes_within(widened(x.dtype), channels)), taps[0] * taps[1]
    seen = math.prod(min(hint(axis.taps), hint(axis.extent)) for axis in axes)
    cycles = scaled(out.size, (2 + seen / 2) / window.lanes)
    small = not symbols_in(taps) and lines <= MOST_ROLLING_LINES and lines * width.taps <= MOST_ROLLING_TAPS
    if small and width.dilation == 1 and width.stride <= width.taps:
        # Pixels may lie too far apart to stay in the cache, so each cache line is used up at one visit.
        window = Window(kind, lanes_within(widened(x.dtype), channels, registers=2), taps[:3], width.stride)
    if type(channels) is int and channels <= FEW_CHANNELS:
        window = window._replace(lanes=channels)
    pieces = sym_max(1, width.size // max(LEAST_RUN, RESULT_BYTES // (hint(channels) * x.dtype.itemsize)))
    length = ceil_div(width.size, pieces)
    runs = math.prod(out.shape[:3]) * ceil_div(width.size, length)
    operands = (
        x,
        filter and step.dense(filter),
        out,
        *itertools.chain(*axes),
        x.strides[0],
        channels,
        runs,
        length,
    )
    tasks = tasks_for(step, cycles, runs)
    return step.launch(_slide(window=window), *operands, *finishing(step, epilogue), tasks=tasks)


@jit
def _slide(
    x: Pointer,
    filter: Pointer | None,
    out: Pointer,
    depth: Axis,
    height: Axis,
    width: Axis,
    image_step: Value,
    channels: Value,
    runs: Value,
    length: Value,
    then: Callback | None,
    *,
    window: Window,
) -> None:
    """A run is at most `length` outputs in one line."""
    axes = depth, height, width
    runs_per_line = (width.size + length - 1) // length
    with loop(*share(runs)) as number:
        line, start = number // runs_per_line, number % runs_per_line * length
        plane, stop = line // height.size, smaller(start + length, width.size)
        operands = x + plane // depth.size * image_step, filter, out + line * width.size * channels
        run = Run(*operands, axes, channels, plane % depth.size, line % height.size, start, stop)
        (_roll if window.taps else _side_by_side)(run, window)
        if then:
            then(line * width.size + start, stop - start, 0, channels)


def _roll(run: Run, window: Window) -> None:
    """Loads each column of input once, and merges it into all the windows that are open at that place."""
    (_, height, width), stride = run.axes, window.stride
    lines, opened = list(np.ndindex(window.taps[:2])), -(-window.taps[2] // stride)
    padding = stack(run.image.dtype, window.lanes)
    padding[0] = window.identity(padding.dtype)
    sources = [run.source(*line) for line in lines]
    steps = [where(inside, width.apart, 0) for _, inside in sources]
    ahead = variable(sources[-1][0] + width.place(run.start) * width.apart)
    with covering(run.channels, window.lanes) as at:
        starts = [either(inside, source + at, padding) for source, inside in sources]
        weights = [[run.weight((*line, tap), at, window) for line in lines] for tap in range(window.taps[2])]
        results = [variable(window.identity(widened(padding.dtype))) for _ in range(opened)]  # newest first
        with loop(run.start, run.stop + opened - 1) as x:
            for phase in range(stride):
                place = x * stride + phase - width.before
                with when(width.holds(place), likely=True):
                    column = [window.load(start + place * step) for start, step in zip(starts, steps)]
                    if window.kind != "Filter":
                        column = [functools.reduce(window.merge, column)]
                    for result, factors in zip(results, weights[phase::stride]):
                        for value, factor in zip(column, factors):
                            result.set(window.merge(result.get(), value, factor))
                # What the next line of output adds, in an order that the processor could not guess.
                for below in range(1, stride + 1):
                    ahead.get().prefetch(below * height.apart)
                ahead.add(window.lanes)
            # What comes out before the first window has closed is overwritten.
            run.store(larger(x - (opened - 1), run.start), at, results[-1].get(), window)
            for newer, older in reversed(list(itertools.pairwise(results))):
                older.set(newer.get())
            results[0].set(window.identity(widened(padding.dtype)))


def _side_by_side(run: Run, window: Window) -> None:
    """For a window of any size. Taps that are padding for all the pixels are never visited."""
    depth, height, width = run.axes
    planes, lines, span = depth.taps_inside(run.z), height.taps_inside(run.y), (PIXELS - 1) * width.stride
    with loop(run.start, run.stop, PIXELS) as x:
        reached = width._replace(extent=width.extent + span).taps_inside(x + (PIXELS - 1))
        with covering(run.channels, window.lanes) as at:
            results = [variable(window.identity(widened(run.image.dtype))) for _ in range(PIXELS)]
            with loop(*planes) as i, loop(*lines) as j, loop(*reached) as tap:
                source, weight = run.source(i, j)[0] + at, run.weight((i, j, tap), at, window)
                for pixel, result in enumerate(results):
                    place = width.place(x + pixel, tap)
                    with when(width.holds(place), likely=True):
                        value = window.load(source + place * width.apart)
                        result.set(window.merge(result.get(), value, weight))
            for pixel, result in enumerate(results):
                with when(x + pixel < run.stop):
                    run.store(x + pixel, at, result.get(), window)
