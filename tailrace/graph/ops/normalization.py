"""Normalisations and losses, all composed of elementwise ops and reductions."""

from __future__ import annotations

import functools
import math
from typing import Any

from tailrace.graph.apply import apply, constant
from tailrace.graph.apply import raw_ops as ops
from tailrace.graph.node import Tensor
from tailrace.graph.ops.arithmetic import cast, widen
from tailrace.graph.ops.parameters import parameters_of
from tailrace.graph.ops.primitives import broadcast, positions, reshape, window, zeros
from tailrace.graph.ops.rules import broadcast_shapes, expect_dtype, expect_rank, expect_shape
from tailrace.graph.ops.windows import format_of
from tailrace.registry import ShapeError, Spec, Specs, lowering, op
from tailrace.registry.dtypes import FLOATS, float64, int64
from tailrace.registry.sizes import sym_max, upper_bound

_NORM_OUTPUTS = ("y", "batch_mean", "batch_variance", "reserve_space_1", "reserve_space_2")


@op("FusedBatchNorm", types="T T T T T", outputs=_NORM_OUTPUTS, dtypes=FLOATS)
@op("FusedBatchNormV2", types="T U U U U", outputs=_NORM_OUTPUTS, dtypes=FLOATS)
def batch_norm(
    x: Spec,
    scale: Spec,
    offset: Spec,
    mean: Spec,
    variance: Spec,
    *,
    epsilon: float = 1e-4,
    exponential_avg_factor: float = 1.0,
    data_format: str = "NHWC",
    is_training: bool = True,
) -> Specs:
    """Normalises each channel, by the given statistics or, in training, by those of the batch."""
    format = format_of(data_format, 5 if "D" in data_format else 4)
    shape = expect_rank(x, "x", format.rank)
    vectors = {"scale": scale, "offset": offset}
    if not is_training or exponential_avg_factor != 1:
        vectors |= {"mean": mean, "variance": variance}
    channels = (format.split(shape)[2],)
    for name, vector in vectors.items():
        channels = expect_shape(vector, name, channels)
    return Spec(x.dtype, shape), *[Spec(scale.dtype, channels)] * 4


@op("FusedBatchNormV3", types="T U U U U", outputs=(*_NORM_OUTPUTS, "reserve_space_3"), dtypes=FLOATS)
@parameters_of(batch_norm)
def batch_norm_v3(*inputs: Spec, **attrs: Any) -> Specs:
    """FusedBatchNormV2, with one more output that only TensorFlow's gradient reads."""
    y, *statistics = batch_norm(*inputs, **attrs)
    return y, *statistics, Spec(statistics[0].dtype, ())


@lowering("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def _batch_norm(
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    exponential_avg_factor: float,
    data_format: str,
    is_training: bool,
    specs: Specs,
) -> tuple[Tensor, ...]:
    rank, wide = len(x.shape), cast(x, scale.dtype)
    channel = data_format.index("C")
    spread = functools.partial(reshape, shape=scale.shape + (1,) * (rank - 1 - channel))
    running = mean, variance
    if is_training:
        others = [axis for axis in range(rank) if axis != channel]
        count = math.prod(x.shape[axis] for axis in others)
        unbiased = cast(constant(count, float64) / sym_max(count - 1, 1), scale.dtype)
        mean = ops.Mean(wide, others)
        centred = wide - spread(mean)
        variance = ops.Mean(centred * centred, others)
        y = centred * spread(scale * ops.Rsqrt(variance + epsilon)) + spread(offset)
        fresh, share = (mean, variance * unbiased), exponential_avg_factor
        running = fresh if share == 1 else tuple(a * (1 - share) + b * share for a, b in zip(running, fresh))
    else:
        factor = scale * ops.Rsqrt(variance + epsilon)
        y = wide * spread(factor) + spread(offset - mean * factor)
    return (cast(y, x.dtype), *running, mean, variance, zeros(scale.dtype, ()))[: len(specs)]


@op("BatchNormWithGlobalNormalization", types="T T T T T", outputs=("result",), dtypes=FLOATS)
def global_batch_norm(
    t: Spec,
    m: Spec,
    v: Spec,
    beta: Spec,
    gamma: Spec,
    *,
    variance_epsilon: float,
    scale_after_normalization: bool,
) -> Spec:
    """The oldest form of FusedBatchNorm, with given statistics."""
    return batch_norm(t, gamma, beta, m, v, is_training=False)[0]


@lowering("BatchNormWithGlobalNormalization")
def _global_batch_norm(
    t: Tensor,
    m: Tensor,
    v: Tensor,
    beta: Tensor,
    gamma: Tensor,
    *,
    variance_epsilon: float,
    scale_after_normalization: bool,
) -> Tensor:
    scale = gamma if scale_after_normalization else ops.OnesLike(gamma)
    return ops.FusedBatchNorm(t, scale, beta, m, v, epsilon=variance_epsilon, is_training=False)[0]


@op("LRN", types="T", dtypes=FLOATS)
def lrn(
    input: Spec, *, depth_radius: int = 5, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5
) -> Spec:
    """x / (bias + alpha * s) ** beta, where s sums the squares of the channels within `depth_radius`."""
    if depth_radius < 0:
        raise ShapeError(f"depth_radius={depth_radius} is negative")
    return Spec(input.dtype, expect_rank(input, "input", 4))


@lowering("LRN")
def _lrn(x: Tensor, *, depth_radius: int, bias: float, alpha: float, beta: float) -> Tensor:
    wide, channels = widen(x), x.shape[3]
    radius = min(depth_radius, upper_bound(channels))
    squares = ops.Pad(wide * wide, [(0, 0)] * 3 + [(radius, radius)])
    sums = functools.reduce(ops.AddV2, (window(squares, 3, i, channels) for i in range(2 * radius + 1)))
    return cast(wide * (sums * alpha + bias) ** -beta, x.dtype)


@op("L2Loss", types="T", dtypes=FLOATS)
def l2_loss(t: Spec) -> Spec:
    """Half the sum of the squares."""
    return Spec(t.dtype, ())


@lowering("L2Loss")
def _l2_loss(t: Tensor) -> Tensor:
    flat = widen(reshape(t, (t.size,)))
    return cast(ops.Sum(flat * flat, 0) * 0.5, t.dtype)


@op("SoftmaxCrossEntropyWithLogits", types="T T", outputs=("loss", "backprop"), dtypes=FLOATS)
def cross_entropy(features: Spec, labels: Spec) -> Specs:
    """The cross-entropy of each row of logits with a row of probabilities, and its gradient."""
    known = broadcast_shapes(features.shape, labels.shape)
    shape = expect_rank(Spec(features.dtype, known), "features, broadcast with labels,", 2)
    return Spec(features.dtype, shape[:1]), Spec(features.dtype, shape)


@lowering("SoftmaxCrossEntropyWithLogits")
def _cross_entropy(features: Tensor, labels: Tensor, *, specs: Specs) -> tuple[Tensor, Tensor]:
    wanted = widen(labels)
    logs = ops.LogSoftmax(broadcast(cast(features, wanted.dtype), specs[1].dims))
    return cast(ops.Sum(wanted * -logs, 1), labels.dtype), cast(ops.Exp(logs) - wanted, labels.dtype)


@op("SparseSoftmaxCrossEntropyWithLogits", types="T Tlabels", outputs=("loss", "backprop"), dtypes=FLOATS)
def sparse_cross_entropy(features: Spec, labels: Spec) -> Specs:
    """The cross-entropy of each row of logits with the class that `labels` names, and its gradient."""
    rows, classes = expect_rank(features, "features", 2)
    if classes == 0:
        raise ShapeError("there must be at least one class")
    expect_dtype(labels.dtype, "labels")
    batch = expect_shape(labels, "labels", (rows,))
    return Spec(features.dtype, batch), Spec(features.dtype, (*batch, classes))


@lowering("SparseSoftmaxCrossEntropyWithLogits")
def _sparse_cross_entropy(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    rows, classes = features.shape
    logs, column = ops.LogSoftmax(widen(features)), reshape(labels, (rows, 1))
    loss = -reshape(apply("_Gather", reshape(logs, (rows, 1, classes, 1)), column), (rows,))
    wanted = cast(ops.Equal(cast(column, int64), cast(positions(classes), int64)), logs.dtype)
    return cast(loss, features.dtype), cast(ops.Exp(logs) - wanted, features.dtype)
