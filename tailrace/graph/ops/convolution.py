"""Convolutions, plain and transposed."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

from tailrace.graph.apply import apply
from tailrace.graph.node import Tensor
from tailrace.graph.ops.linalg import matrix_product
from tailrace.graph.ops.parameters import parameters_of
from tailrace.graph.ops.primitives import broadcast, is_empty, reshape, transpose, view, window, zeros
from tailrace.graph.ops.rules import expect_rank, expect_shape, product
from tailrace.graph.ops.windows import format_of, sweep
from tailrace.registry import Dim, Ints, ShapeError, Spec, Specs, lowering, op
from tailrace.registry.dtypes import FLOATS, int32
from tailrace.registry.layout import Layout
from tailrace.registry.sizes import Int, provably, same, sym_min

Dims = tuple[Dim, ...]


def _convolved(x: Dims, filter: Dims, *options: Any, **attrs: Any) -> Dims:
    """The shape of a convolution's output. Channels beyond the filter's make groups."""
    path = sweep(x, filter[:-2], *options, **attrs)
    (batch, _, channels), (taken, outputs) = path.format.split(x), filter[-2:]
    if 0 in (taken, channels):
        raise ShapeError("a convolution needs at least one input channel")
    if channels and taken and channels % taken:
        raise ShapeError(f"the input has {channels} channels, which is no multiple of the filter's {taken}")
    if channels and taken and outputs and outputs % (channels // taken):
        raise ShapeError(f"the filter's {outputs} outputs do not divide into {channels // taken} groups")
    return path.shape(batch, outputs)


def _grouped(x: Dims, filter: Spec, data_format: str) -> Dims:
    """The shape of a depthwise filter as that of a plain one, with a group for each channel."""
    *_, channels = format_of(data_format, 4).split(x)
    height, width, channels, multiplier = expect_shape(filter, "filter", (None, None, channels, None))
    return height, width, 1, product([channels, multiplier])


@op("Conv2D", types="T T", dtypes=FLOATS | {int32})
def conv2d(
    input: Spec,
    filter: Spec,
    *,
    strides: Ints,
    padding: str,
    data_format: str = "NHWC",
    dilations: Ints = (1, 1, 1, 1),
    explicit_paddings: Ints = (),
) -> Spec:
    """Slides a filter of [height, width, channels / groups, outputs] over images."""
    x, taps = expect_rank(input, "input", 4), expect_rank(filter, "filter", 4)
    return Spec(input.dtype, _convolved(x, taps, strides, padding, data_format, dilations, explicit_paddings))


@op("Conv3D", types="T T", dtypes=FLOATS)
def conv3d(
    input: Spec,
    filter: Spec,
    *,
    strides: Ints,
    padding: str,
    data_format: str = "NDHWC",
    dilations: Ints = (1, 1, 1, 1, 1),
) -> Spec:
    """Slides a filter of [depth, height, width, channels / groups, outputs] over volumes."""
    x, taps = expect_rank(input, "input", 5), expect_rank(filter, "filter", 5)
    return Spec(input.dtype, _convolved(x, taps, strides, padding, data_format, dilations))


@op("DepthwiseConv2dNative", types="T T", dtypes=FLOATS)
@parameters_of(conv2d)
def depthwise_conv2d(input: Spec, filter: Spec, **attrs: Any) -> Spec:
    """Convolves each channel by itself, with a filter of [height, width, channels, multiplier]."""
    x = expect_rank(input, "input", 4)
    return Spec(input.dtype, _convolved(x, _grouped(x, filter, attrs["data_format"]), **attrs))


@lowering("Conv2D", "Conv3D")
def _conv(input: Tensor, filter: Tensor, channels: int | None = None, **attrs: Any) -> Tensor:
    filter = _concrete(filter)
    path = sweep(input.shape, filter.shape[:-2], **attrs)
    x, filter = path.format.to_volume(input), reshape(filter, (*path.window, *filter.shape[-2:]))
    x = reshape(x, (*x.shape[:4], int(x.shape[4]) if channels is None else channels))
    return path.format.from_volume(_convolve(x, filter, path.strides, path.dilations, path.before, path.size))


def _concrete(filter: Tensor) -> Tensor:
    """The taps and the channels choose the primitive, so a plan is made for their very values."""
    return reshape(filter, [*map(int, filter.shape)])


@lowering("DepthwiseConv2dNative")
def _depthwise(input: Tensor, filter: Tensor, **attrs: Any) -> Tensor:
    return _conv(input, _as_grouped(filter), int(filter.shape[2]), **attrs)


def _as_grouped(filter: Tensor) -> Tensor:
    height, width, channels, multiplier = filter.shape
    return reshape(filter, (height, width, 1, channels * multiplier))


def _convolve(x: Tensor, filter: Tensor, strides: Ints, dilations: Ints, before: Ints, size: Ints) -> Tensor:
    """`_Conv`, by the cheapest primitive that serves."""
    (batch, *extents, channels), (*taps, taken, outputs) = x.shape, filter.shape
    if is_empty(x) or provably(outputs * math.prod(size) == 0):
        return zeros(x.dtype, (batch, *size, outputs))
    unmoved = same((*strides, *before, *size), (1, 1, 1, 0, 0, 0, *extents))
    if taps == [1, 1, 1] and taken == channels and unmoved:
        return matrix_product(x, reshape(filter, (taken, outputs)))
    geometry: dict[str, Any] = {"strides": strides, "dilations": dilations, "before": before, "size": size}
    if taken > 1 or channels == 1:
        return apply("_Conv", x, filter, **geometry)
    repeated = broadcast(reshape(x, (*x.shape, 1)), (*x.shape, outputs // channels))
    x = reshape(repeated, (batch, *extents, outputs))
    return apply("_DepthwiseConv", x, reshape(filter, (*taps, outputs)), **geometry)


def _wanted(input_sizes: Spec, filter: Spec, y: Spec, rank: int, data_format: str) -> Dims:
    """The shape of a transposed convolution's result. For images, height and width may stand alone."""
    expect_rank(input_sizes, "input_sizes", 1)
    sizes = input_sizes.entries() or [None] * rank
    if any(n is not None and n < 0 for n in sizes):
        raise ShapeError(f"input_sizes is {sizes}, but none may be negative")
    if rank == 4 and len(sizes) == 2:
        batch, channels = expect_rank(y, "out_backprop", 4)[0], expect_rank(filter, "filter", 4)[2]
        return format_of(data_format, 4).join(batch, sizes, channels)
    if len(sizes) != rank or input_sizes.size == 0:
        raise ShapeError(f"input_sizes must have {rank} entries, but has {input_sizes.size}")
    return tuple(sizes)


def _transposed(x: Dims, filter: Dims, y: Spec, **attrs: Any) -> Spec:
    expect_shape(y, "out_backprop", _convolved(x, filter, **attrs))
    return Spec(y.dtype, x)


@op("Conv2DBackpropInput", types="int32 T T", dtypes=FLOATS | {int32})
@parameters_of(conv2d)
def conv2d_transpose(input_sizes: Spec, filter: Spec, out_backprop: Spec, **attrs: Any) -> Spec:
    """The transpose of Conv2D on an input of shape `input_sizes`."""
    x = _wanted(input_sizes, filter, out_backprop, 4, attrs["data_format"])
    return _transposed(x, expect_rank(filter, "filter", 4), out_backprop, **attrs)


@op("Conv3DBackpropInputV2", types="Tshape T T", dtypes=FLOATS)
@parameters_of(conv3d)
def conv3d_transpose(input_sizes: Spec, filter: Spec, out_backprop: Spec, **attrs: Any) -> Spec:
    """The transpose of Conv3D on an input of shape `input_sizes`."""
    x = _wanted(input_sizes, filter, out_backprop, 5, attrs["data_format"])
    return _transposed(x, expect_rank(filter, "filter", 5), out_backprop, **attrs)


@op("DepthwiseConv2dNativeBackpropInput", types="int32 T T", dtypes=FLOATS)
@parameters_of(conv2d)
def depthwise_conv2d_transpose(input_sizes: Spec, filter: Spec, out_backprop: Spec, **attrs: Any) -> Spec:
    """The transpose of DepthwiseConv2dNative on an input of shape `input_sizes`."""
    x = _wanted(input_sizes, filter, out_backprop, 4, attrs["data_format"])
    return _transposed(x, _grouped(x, filter, attrs["data_format"]), out_backprop, **attrs)


@lowering("DepthwiseConv2dNativeBackpropInput", const_inputs=("input_sizes",))
def _depthwise_transpose(
    input_sizes: list[int], filter: Tensor, y: Tensor, *, specs: Specs, **attrs: Any
) -> Tensor:
    return _conv_transpose(input_sizes, _as_grouped(filter), y, specs=specs, **attrs)


@lowering("Conv2DBackpropInput", "Conv3DBackpropInputV2", const_inputs=("input_sizes",))
def _conv_transpose(
    input_sizes: list[int], filter: Tensor, y: Tensor, *, specs: Specs, **attrs: Any
) -> Tensor:
    """Results that lie a stride apart, a *phase*, meet the same taps: each phase is a plain convolution."""
    shape = specs[0].dims
    if is_empty(y) or is_empty(specs[0]):
        return zeros(y.dtype, shape)
    filter = _concrete(filter)
    path = sweep(shape, filter.shape[:-2], **attrs)
    batch, spatial, channels = path.format.split(shape)
    extents, channels = (1, *spatial)[-3:], int(channels)
    y, filter = path.format.to_volume(y), reshape(filter, (*path.window, *filter.shape[-2:]))
    y = reshape(y, (batch, *y.shape[1:4], filter.shape[4]))
    axes = list(map(_phases, path.window, path.strides, path.dilations, path.before, extents))

    def interleaved(chosen: tuple[_Phases, ...]) -> Tensor:
        if len(chosen) == 3:
            return _convolve_phases(y, filter, channels, chosen)
        parts = [interleaved((*chosen, phases)) for phases in axes[len(chosen)]]
        return parts[0] if len(parts) == 1 else apply("_Concat", parts, axis=2 + 2 * len(chosen))

    padded = [runs[0].size * stride for runs, stride in zip(axes, path.strides)]
    x = reshape(interleaved(()), (batch, *padded, channels))
    for axis, (runs, extent) in enumerate(zip(axes, extents), 1):
        x = window(x, axis, runs[0].skipped, extent)
    return path.format.from_volume(x)


class _Phases(NamedTuple):
    """Neighbouring phases along one axis that read the same inputs, and so share a convolution."""

    width: int  # how many they are
    taps: int  # how many each has
    last: int  # the first phase's last tap; each further phase has the next one
    step: int  # from one of a phase's taps to its next
    dilation: int
    before: Int
    size: Int  # results in each phase
    skipped: Int  # interleaved results that belong to the padding


def _phases(taps: int, stride: int, dilation: int, padding: Int, extent: Int) -> list[_Phases]:
    """Input i meets tap t at place `i * stride + t * dilation` of the padded result."""
    step = stride // math.gcd(stride, dilation)

    def reading(phase: int) -> tuple[int, int, int]:
        """Its number of taps, how many inputs back the last one reads, and that tap less the phase."""
        own = [tap for tap in range(taps) if tap * dilation % stride == phase]
        return (len(own), own[-1] * dilation // stride, own[-1] - phase) if own else (0, 0, 0)

    start = sym_min(padding // stride, min(back for count, back, _ in map(reading, range(stride)) if count))
    size = (padding + extent - 1) // stride + 1 - start
    runs = []
    for (count, back, offset), group in itertools.groupby(range(stride), reading):
        first, *others = group
        geometry = step * dilation // stride, back - start, size, padding - start * stride
        runs.append(_Phases(1 + len(others), count, first + offset, step, *geometry))
    return runs


def _convolve_phases(y: Tensor, filter: Tensor, channels: int, axes: tuple[_Phases, ...]) -> Tensor:
    """[batch, depth, phase, height, phase, width, phase, group, channel]."""
    widths, taps, last, steps, dilations, before, size, _ = zip(*axes)
    taken, outputs = filter.shape[3:]
    groups = channels // taken
    if all(taps):
        dense = Layout.dense(filter.shape).strides[:3]
        mirrored = Layout(
            (*taps, outputs // groups, groups, *widths, taken),
            (*(-step * s for step, s in zip(steps, dense)), 1, outputs // groups, *dense, outputs),
            sum(tap * s for tap, s in zip(last, dense)),
        )
        filter = reshape(view(filter, mirrored), (*taps, outputs // groups, math.prod(widths) * channels))
        x = _convolve(y, filter, (1, 1, 1), dilations, before, size)
    else:
        x = zeros(y.dtype, (y.shape[0], *size, math.prod(widths) * channels))
    return transpose(reshape(x, (y.shape[0], *size, groups, *widths, taken)), (0, 1, 5, 2, 6, 3, 7, 4, 8))
