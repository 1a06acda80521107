"""Gradients with respect to inputs: of elementwise ops, of slices and pads, and of normalisations."""

from __future__ import annotations

from typing import Any

import numpy as np

from tailrace.graph.apply import raw_ops as ops
from tailrace.graph.node import Tensor
from tailrace.graph.ops.arithmetic import cast, widen
from tailrace.graph.ops.elementwise import INEXACT, SELU_ALPHA, SELU_SCALE, row
from tailrace.graph.ops.normalization import batch_norm, lrn
from tailrace.graph.ops.parameters import parameters_of
from tailrace.graph.ops.primitives import reduce, reshape, window, zeros
from tailrace.graph.ops.rules import (
    MAX_RANK,
    axis_index,
    broadcast_shapes,
    checked,
    dims_of,
    expect_choice,
    expect_rank,
    expect_shape,
    integer,
    integers,
    pairs,
    replaced,
    total,
)
from tailrace.graph.ops.slices import strided_slice
from tailrace.registry import Dim, ShapeError, Spec, Specs, lowering, op
from tailrace.registry.dtypes import COMPLEX, FLOATS, INDICES, NUMBERS, REALS
from tailrace.registry.spec import merge_shapes


def _of_result(names: str, formula: Any) -> None:
    row(names, INEXACT, "The gradient of the op, from its result y.", formula)


def _steep(times_slope: Any) -> Any:
    """For a slope that can be infinite: a gradient of 0 stays 0."""
    return lambda m, y, dy: m.where(dy == 0, 0, times_slope(y.conj() if y.dtype in COMPLEX else y, dy))


def _of_activation(name: str, formula: Any, dtypes: Any = FLOATS) -> None:
    row(f"{name}Grad", dtypes, f"The gradient of {name}.", formula, output="backprops")


def _selu(m: Any, gradients: Any, outputs: Any) -> Any:
    dx = gradients * m.where(outputs < 0, outputs + SELU_SCALE * SELU_ALPHA, SELU_SCALE)
    return m.where(m.isnan(outputs), outputs, dx)


def _softsign(m: Any, gradients: Any, features: Any) -> Any:
    divisor = m.abs(features) + 1
    return gradients / (divisor * divisor)


# fmt: off
_of_result("TanhGrad", lambda m, y, dy: dy * (1 - y * y))
_of_result("SigmoidGrad", lambda m, y, dy: dy * (y * (1 - y)))
_of_result("SqrtGrad", _steep(lambda y, dy: dy * 0.5 / y))
_of_result("RsqrtGrad", _steep(lambda y, dy: dy * y * -0.5 * (y * y)))
_of_result("ReciprocalGrad InvGrad", _steep(lambda y, dy: -(y * y) * dy))

_of_activation("Relu",
    lambda m, gradients, features: gradients * (features > 0).astype(gradients.dtype), REALS)
_of_activation("Relu6",
    lambda m, gradients, features: gradients * ((features > 0) & (features < 6)).astype(gradients.dtype),
    REALS)
_of_activation("LeakyRelu",
    lambda m, gradients, features, *, alpha=0.2: m.where(features > 0, gradients, gradients * alpha))
_of_activation("Elu",
    lambda m, gradients, outputs: m.where(outputs < 0, (outputs + 1) * gradients, gradients))
_of_activation("Selu", _selu)
_of_activation("Softplus", lambda m, gradients, features: gradients / (m.exp(-features) + 1))
_of_activation("Softsign", _softsign)
# fmt: on


@op("BroadcastGradientArgs", types="T T", outputs=("r0", "r1"), dtypes=INDICES)
def broadcast_gradient_args(s0: Spec, s1: Spec) -> Specs:
    """For each of two shapes, the axes of their broadcast on which it has size 1, unless they are equal."""
    first, second = checked(integers(s0, "s0")), checked(integers(s1, "s1"))
    both = broadcast_shapes(first, second)
    if first is None or second is None or both is None or None in (*first, *second):
        return [Spec(s0.dtype, (None,))] * 2
    padded = [(1,) * (len(both) - len(shape)) + shape for shape in (first, second)]
    axes = [[axis for axis, n in enumerate(shape) if first != second and n == 1] for shape in padded]
    return [Spec(s0.dtype, (len(own),), np.array(own, s0.dtype)) for own in axes]


@op("ConcatOffset", types="int32 N*shape_type", outputs=("*offset",))
def concat_offset(concat_dim: Spec, shape: Specs) -> Specs:
    """Where each of some tensors of these shapes starts, once they are joined along an axis."""
    axis, shapes = integer(concat_dim, "concat_dim"), [checked(integers(x, "each shape")) for x in shape]
    if axis is None or None in shapes:
        return [Spec(x.dtype, expect_rank(x, "each shape", 1)) for x in shape]
    known: list[Any] = shapes
    rank = len(known[0]) if known else 0
    axis = axis_index(axis, rank, "concat_dim")
    for sizes in known:
        merge_shapes(replaced(known[0], axis, None), sizes, "the other sizes")
    starts = [total([sizes[axis] for sizes in known[:i]]) for i in range(len(known))]
    return [Spec.of_entries(shape[0].dtype, np.array(replaced([0] * rank, axis, n), object)) for n in starts]


@op("StridedSliceGrad", types="Index Index Index Index T")
@parameters_of(strided_slice)
def strided_slice_gradient(
    shape: Spec, begin: Spec, end: Spec, strides: Spec, dy: Spec, **attrs: Any
) -> Spec:
    """Zeros of the given shape, with dy in place of what StridedSlice would read."""
    whole = Spec(dy.dtype, checked(integers(shape, "shape")))
    expect_shape(dy, "dy", strided_slice(whole, begin, end, strides, **attrs).shape)
    return whole


@lowering("StridedSliceGrad", const_inputs=("shape",))
def _strided_slice_gradient(
    shape: Any, begin: Tensor, end: Tensor, strides: Tensor, dy: Tensor, *, specs: Specs, **masks: int
) -> Tensor:
    return ops.TensorStridedSliceUpdate(zeros(dy.dtype, specs[0].dims), begin, end, strides, dy, **masks)


@op("MirrorPadGrad", types="T Tpaddings", dtypes=NUMBERS)
def mirror_pad_gradient(input: Spec, paddings: Spec, *, mode: str) -> Spec:
    """The gradient of MirrorPad: each margin is folded back, and added."""
    expect_choice(mode, "mode", "REFLECT", "SYMMETRIC")
    if (margins := pairs(paddings, "paddings", input.rank)) is None:
        return Spec(input.dtype, None)
    sizes: list[Dim] = []
    for n, margin in zip(dims_of(input, len(margins)), margins):
        sizes.append(left := None if n is None or None in margin else n - sum(margin))
        if left is not None and any(width and width > left - (mode == "REFLECT") for width in margin):
            raise ShapeError(f"an axis of size {n} is too short to fold {list(margin)} entries by {mode}")
    return Spec(input.dtype, sizes)


@lowering("MirrorPadGrad", const_inputs=("paddings",))
def _mirror_pad_gradient(x: Tensor, paddings: list[list[int]], *, mode: str) -> Tensor:
    edge = int(mode == "REFLECT")
    for axis, (before, after) in enumerate(paddings):
        n = x.shape[axis] - before - after
        folded = window(x, axis, before, n)
        for last, width, start in (
            (before - 1, before, edge),
            (before + n + after - 1, after, n - edge - after),
        ):
            if width:
                margins = replaced([(0, 0)] * len(paddings), axis, (start, n - start - width))
                folded = folded + ops.Pad(window(x, axis, last, width, -1), margins)
        x = folded
    return x


def _other_axes(x: Tensor, channel: int) -> list[int]:
    return [axis for axis in range(len(x.shape)) if axis != channel % len(x.shape)]


@op("BiasAddGrad", types="T", dtypes=NUMBERS)
def bias_add_gradient(out_backprop: Spec, *, data_format: str = "NHWC") -> Spec:
    """The sum for each channel."""
    expect_choice(data_format, "data_format", "NHWC", "NCHW")
    shape = expect_rank(out_backprop, "out_backprop", 2, MAX_RANK)
    return Spec(out_backprop.dtype, (shape[1 if data_format == "NCHW" else -1],))


@lowering("BiasAddGrad")
def _bias_add_gradient(dy: Tensor, *, data_format: str) -> Tensor:
    return ops.Sum(dy, _other_axes(dy, 1 if data_format == "NCHW" else -1))


def _norm_outputs(first_spare: int) -> tuple[str, ...]:
    spare = (f"reserve_space_{first_spare + i}" for i in range(2))
    return "x_backprop", "scale_backprop", "offset_backprop", *spare


@op("FusedBatchNormGrad", types="T T T T T", outputs=_norm_outputs(3), dtypes=FLOATS)
@op("FusedBatchNormGradV2", types="T T float32 U U", outputs=_norm_outputs(3), dtypes=FLOATS)
def batch_norm_gradient(
    y_backprop: Spec,
    x: Spec,
    scale: Spec,
    reserve_space_1: Spec,
    reserve_space_2: Spec,
    *,
    epsilon: float = 1e-4,
    data_format: str = "NHWC",
    is_training: bool = True,
) -> Specs:
    """The gradients of FusedBatchNorm. The reserved inputs are the mean and the variance that it used."""
    statistics = reserve_space_1, reserve_space_2
    y, sums, *_ = batch_norm(x, scale, scale, *statistics, data_format=data_format, is_training=False)
    return (
        Spec(x.dtype, expect_shape(y_backprop, "y_backprop", y.shape)),
        sums,
        sums,
        *[Spec(sums.dtype, (0,))] * 2,
    )


@op("FusedBatchNormGradV3", types="T T float32 U U U", outputs=_norm_outputs(4), dtypes=FLOATS)
@parameters_of(batch_norm_gradient)
def batch_norm_gradient_v3(
    y_backprop: Spec,
    x: Spec,
    scale: Spec,
    reserve_space_1: Spec,
    reserve_space_2: Spec,
    reserve_space_3: Spec,
    **attrs: Any,
) -> Specs:
    """FusedBatchNormGradV2, with one more input that is not read."""
    return batch_norm_gradient(y_backprop, x, scale, reserve_space_1, reserve_space_2, **attrs)


@lowering("FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3")
def _batch_norm_gradient(
    dy: Tensor, x: Tensor, *vectors: Tensor, epsilon: float, data_format: str, is_training: bool, specs: Specs
) -> tuple[Tensor, ...]:
    channel, dtype = data_format.index("C"), specs[1].dtype
    others, spread = _other_axes(x, channel), specs[1].dims + (1,) * (len(x.shape) - 1 - channel)
    scale, mean, variance = (reshape(cast(vector, dtype), spread) for vector in vectors[:3])
    dy, centred, inverse = cast(dy, dtype), cast(x, dtype) - mean, ops.Rsqrt(variance + epsilon)
    sums = [reduce(dy * centred, "Sum", others) * inverse, reduce(dy, "Sum", others)]
    if is_training:  # the statistics depend on x too
        slope = ops.Mean(dy * centred, others, keep_dims=True) * inverse * inverse
        dy = dy - ops.Mean(dy, others, keep_dims=True) - centred * slope
    dx = cast(dy * (scale * inverse), x.dtype)
    return dx, *[reshape(each, specs[1].dims) for each in sums], *[zeros(dtype, (0,))] * 2


@op("LRNGrad", types="T T T", dtypes=FLOATS)
@parameters_of(lrn)
def lrn_gradient(input_grads: Spec, input_image: Spec, output_image: Spec, **attrs: Any) -> Spec:
    """The gradient of LRN."""
    shape = expect_shape(input_grads, "input_grads", lrn(input_image, **attrs).shape)
    return Spec(input_grads.dtype, expect_shape(output_image, "output_image", shape))


@lowering("LRNGrad")
def _lrn_gradient(*images: Tensor, depth_radius: int, bias: float, alpha: float, beta: float) -> Tensor:
    (dy, x, y), channels = map(widen, images), images[0].shape[3]
    radius = min(depth_radius, channels)

    def neighbours(z: Tensor) -> Tensor:
        z = ops.Pad(z, [(0, 0)] * 3 + [(radius, radius)])
        return ops.AddN([window(z, 3, i, channels) for i in range(2 * radius + 1)])

    norm = neighbours(x * x) * alpha + bias
    return cast(dy * norm**-beta - x * neighbours(dy * y / norm) * (2 * alpha * beta), images[0].dtype)
