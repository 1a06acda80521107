"""Depthwise convolutions and pools, and the geometry that they share with other convolutions."""

from __future__ import annotations

import math
from typing import NamedTuple

from tailrace.kernels.gpu.fusion import launch_finished
from tailrace.kernels.gpu.grids import aligned_pack, blocks_for, divisor, index_type
from tailrace.kernels.gpu.source import Source
from tailrace.kernels.native import Buffer, Step
from tailrace.kernels.native.formula import Fusion
from tailrace.registry import DType, Ints, kernel
from tailrace.registry.dtypes import REALS
from tailrace.registry.sizes import Int, same

WINDOWS_CU = Source("windows.cu")

LONGEST_UNROLLED_SIDE = 5
WIDEST_PACK = 4  # channels for each thread


class Windows(NamedTuple):
    shape: Ints  # of the input
    taps: Ints
    strides: Ints
    dilations: Ints
    before: Ints
    size: Ints

    @property
    def pixels(self) -> Int:
        return self.shape[0] * math.prod(self.size)

    @property
    def sliding(self) -> Ints:
        """The argument for a `Sliding`."""
        axes = zip(self.shape[1:4], self.strides, self.before, self.size)
        return (*(n for *axis, size in axes for n in (*axis, *divisor(size))), self.shape[4])

    def offset_type(self, *others: Int) -> DType:
        """A type for offsets, which may lie far out in the padding, and for counting up to `others`."""
        axes = zip(self.shape[1:4], *self[1:])
        padded = [n + taps * apart + abs(pad) + size * stride for n, taps, stride, apart, pad, size in axes]
        beyond = sum(reach * math.prod(self.shape[axis + 2 :]) for axis, reach in enumerate(padded))
        return index_type(math.prod(self.shape) + beyond, *others)


@kernel("_DepthwiseConv", device="gpu", dtypes=REALS, native=True, mixed=True)
def depthwise(step: Step, x: Buffer, filter: Buffer, *, epilogue: Fusion | None, **geometry: Ints) -> None:
    windows = Windows(x.shape, filter.shape[:3], **geometry)
    _reduce(step, "Weighted", x, filter, windows, epilogue)


@kernel("_Pool", device="gpu", dtypes=REALS, native=True, mixed=True)
def pool(
    step: Step, x: Buffer, *, kind: str, window: Ints, epilogue: Fusion | None, **geometry: Ints
) -> None:
    _reduce(step, kind, x, None, Windows(x.shape, window, dilations=(1, 1, 1), **geometry), epilogue)


def _reduce(
    step: Step, kind: str, x: Buffer, filter: Buffer | None, windows: Windows, epilogue: Fusion | None
) -> None:
    (out,), channels = step.outputs, x.shape[4]
    pack = min(aligned_pack(y, channels, WIDEST_PACK) for y in (x, filter or x, out))
    index = windows.offset_type(out.size, filter.size if filter else 0)
    unrolled = (n for n in range(1, LONGEST_UNROLLED_SIDE + 1) if same(windows.taps, (1, n, n)))
    side = next(unrolled, 0)
    code = WINDOWS_CU[
        "reduce_windows", out.dtype, f"{kind}<{out.dtype.name}>", index, pack, side, (filter or x).dtype
    ]
    for empty in step.either(math.prod(x.shape[1:4]) == 0):
        source = out if empty else x  # a tap in the padding loads the first pixel, and ignores it
        launch_finished(
            step,
            epilogue,
            code,
            *(source, filter, out, windows.sliding, windows.taps, windows.dilations),
            *(out.size // pack, divisor(channels // pack)),
            blocks=blocks_for(out.size // pack),
        )
