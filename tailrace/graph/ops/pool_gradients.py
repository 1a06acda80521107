"""The gradients of pools, which share each result's gradient out over its window."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes

from tailrace.graph.apply import apply
from tailrace.graph.apply import raw_ops as ops
from tailrace.graph.node import Tensor
from tailrace.graph.ops.arithmetic import cast, widen
from tailrace.graph.ops.parameters import parameters_of
from tailrace.graph.ops.patches import fold, unfold
from tailrace.graph.ops.pooling import avg_pool, dilation, max_pool, pool3d, pool_sweep
from tailrace.graph.ops.primitives import broadcast, filled, positions, reduce, reshape
from tailrace.graph.ops.rules import checked, expect_dtype, expect_rank, expect_shape, integers, per_axis
from tailrace.graph.ops.windows import Sweep, sweep
from tailrace.registry import Ints, Spec, Specs, lowering, op
from tailrace.registry.dtypes import FLOATS, int64

TIE = 1e-5  # in a volume, every value this near a window's maximum gets its gradient, as in TensorFlow


def _per_window(y: Tensor, path: Sweep) -> Tensor:
    """A pool's result, as [batch, places, 1, channels]."""
    y = path.format.to_volume(y)
    return reshape(y, (y.shape[0], math.prod(path.size), 1, y.shape[4]))


def _inside(x: Spec, path: Sweep) -> Tensor:
    """1 for each tap that is not padding."""
    return unfold(filled(1, x.dtype, path.format.join(1, path.format.split(x.dims)[1], 1)), path)


def _first_largest(patches: Tensor) -> Tensor:
    return ops.Equal(ops.ExpandDims(ops.ArgMax(patches, 2), 2), cast(positions(patches.shape[2], 1), int64))


def _candidates(x: Tensor, path: Sweep) -> Tensor:
    """The windows, in which even NaN and minus infinity beat the padding."""
    least = ml_dtypes.finfo(x.dtype).min
    return unfold(ops.SelectV2(x > least, x, least), path, -math.inf)


def _unpooled(x: Spec, results: Specs, pool: Callable[..., Spec], attrs: dict[str, Any]) -> Spec:
    """The pool's input, once its results and their gradient have been checked against it."""
    pooled = pool(x, **attrs).dims
    for y in results:
        expect_shape(y, "the pool's result and its gradient", pooled)
    return Spec(results[-1].dtype, expect_rank(x, "the pool's input", len(pooled)))


def _sized(shape: Spec, grad: Spec) -> Spec:
    return Spec(grad.dtype, checked(integers(shape, "orig_input_shape")))


@op("AvgPoolGrad", types="int32 T", dtypes=FLOATS)
@parameters_of(avg_pool)
def avg_pool_gradient(orig_input_shape: Spec, grad: Spec, **attrs: Any) -> Spec:
    """The gradient of AvgPool."""
    return _unpooled(_sized(orig_input_shape, grad), [grad], avg_pool, attrs)


@op("AvgPool3DGrad", types="int32 T", dtypes=FLOATS)
@parameters_of(pool3d)
def avg_pool3d_gradient(orig_input_shape: Spec, grad: Spec, **attrs: Any) -> Spec:
    """The gradient of AvgPool3D."""
    return _unpooled(_sized(orig_input_shape, grad), [grad], pool3d, attrs)


@lowering("AvgPoolGrad", "AvgPool3DGrad", const_inputs=("orig_input_shape",))
def _avg_pool_gradient(shape: Any, grad: Tensor, *, specs: Specs, **attrs: Any) -> Tensor:
    path, wide = pool_sweep(specs[0].dims, **attrs), widen(grad)
    shares = _per_window(wide, path) / reduce(_inside(Spec(wide.dtype, specs[0].dims), path), "Sum", [2])
    patches = broadcast(shares, (*shares.shape[:2], math.prod(path.window), shares.shape[3]))
    return cast(fold(patches, path, specs[0].dims), grad.dtype)


@op("MaxPoolGrad", types="T T T", dtypes=FLOATS)
@parameters_of(max_pool)
def max_pool_gradient(orig_input: Spec, orig_output: Spec, grad: Spec, **attrs: Any) -> Spec:
    """The gradient of MaxPool, which goes to the first of each window's largest values."""
    return _unpooled(orig_input, [orig_output, grad], max_pool, attrs)


@op("MaxPool3DGrad", types="TInput TInput T", dtypes=FLOATS)
@parameters_of(pool3d)
def max_pool3d_gradient(orig_input: Spec, orig_output: Spec, grad: Spec, **attrs: Any) -> Spec:
    """The gradient of MaxPool3D, which goes to all of each window's largest values."""
    return _unpooled(orig_input, [orig_output, grad], pool3d, attrs)


@lowering("MaxPoolGrad", "MaxPool3DGrad")
def _max_pool_gradient(x: Tensor, y: Tensor, grad: Tensor, **attrs: Any) -> Tensor:
    path = pool_sweep(x.shape, **attrs)
    patches = _candidates(x, path)
    chosen = _first_largest(patches) if len(x.shape) == 4 else abs(patches - _per_window(y, path)) < TIE
    return fold(ops.SelectV2(chosen, _per_window(grad, path), 0), path, x.shape)


def _picked(x: Spec, y: Spec, grad: Spec, pool: Callable[..., Spec], attrs: dict[str, Any]) -> Spec:
    expect_shape(grad, "grad", _unpooled(x, [y], pool, attrs).shape)
    return pool(x, **attrs)


@op("MaxPoolGradGrad", types="T T T", dtypes=FLOATS)
@parameters_of(avg_pool)
def max_pool_second_gradient(orig_input: Spec, orig_output: Spec, grad: Spec, **attrs: Any) -> Spec:
    """The entry of `grad` at the first of each window's largest values."""
    return _picked(orig_input, orig_output, grad, max_pool, attrs)


@op("MaxPool3DGradGrad", types="T T T", dtypes=FLOATS)
@parameters_of(pool3d)
def max_pool3d_second_gradient(orig_input: Spec, orig_output: Spec, grad: Spec, **attrs: Any) -> Spec:
    """MaxPoolGradGrad, for volumes."""
    return _picked(orig_input, orig_output, grad, pool3d, attrs)


@lowering("MaxPoolGradGrad", "MaxPool3DGradGrad")
def _max_pool_second_gradient(x: Tensor, y: Tensor, grad: Tensor, **attrs: Any) -> Tensor:
    path = pool_sweep(x.shape, **attrs)
    hits = ops.Equal(unfold(x, path, math.nan), _per_window(y, path))
    picked = reduce(ops.SelectV2(hits & _first_largest(hits), unfold(grad, path), 0), "Sum", [2])
    return path.format.from_volume(reshape(picked, (x.shape[0], *path.size, picked.shape[3])))


def _declare_v2(name: str, rule: Any) -> None:
    def with_inputs(
        orig_input: Spec,
        orig_output: Spec,
        grad: Spec,
        ksize: Spec,
        strides: Spec,
        *,
        padding: str,
        data_format: str = "NHWC",
    ) -> Spec:
        """Like the op without V2, with the window and the strides as inputs."""
        window, steps = (per_axis(x, "each of ksize and strides", 4) or () for x in (ksize, strides))
        if None in (*window, *steps):
            return Spec(grad.dtype, (None,) * 4)
        geometry = {
            "ksize": tuple(window),
            "strides": tuple(steps),
            "padding": padding,
            "data_format": data_format,
        }
        return rule(orig_input, orig_output, grad, **geometry)

    def lower(
        x: Tensor, y: Tensor, grad: Tensor, ksize: list[int], strides: list[int], **attrs: Any
    ) -> Tensor:
        return apply(name, x, y, grad, ksize=ksize, strides=strides, **attrs)

    op(f"{name}V2", types="T T T int32 int32", dtypes=FLOATS)(with_inputs)
    lowering(f"{name}V2", const_inputs=("ksize", "strides"))(lower)


_declare_v2("MaxPoolGrad", max_pool_gradient)
_declare_v2("MaxPoolGradGrad", max_pool_second_gradient)


@op("MaxPoolGradWithArgmax", types="T T Targmax", dtypes=FLOATS)
@parameters_of(avg_pool, without=["data_format"])
def argmax_pool_gradient(
    input: Spec, grad: Spec, argmax: Spec, *, include_batch_in_index: bool = False, **attrs: Any
) -> Spec:
    """The gradient of MaxPoolWithArgmax."""
    expect_dtype(argmax.dtype, "argmax")
    return _unpooled(input, [argmax, grad], max_pool, attrs)


@lowering("MaxPoolGradWithArgmax")
def _argmax_pool_gradient(x: Tensor, grad: Tensor, argmax: Tensor, *, include_batch_in_index: bool) -> Tensor:
    places, each = cast(argmax, int64), math.prod(x.shape[1:])
    if not include_batch_in_index:
        places = apply("_InRange", places, 0, each - 1) + cast(positions(x.shape[0], 3), int64) * each
    return reshape(
        ops.ScatterNd(reshape(places, (grad.size, 1)), reshape(grad, (grad.size,)), [x.size]), x.shape
    )


@op("Dilation2DBackpropInput", types="T T T", outputs=("in_backprop",), dtypes=FLOATS)
@parameters_of(dilation)
def dilation_gradient(input: Spec, filter: Spec, out_backprop: Spec, **attrs: Any) -> Spec:
    """The gradient of Dilation2D."""
    expect_shape(out_backprop, "out_backprop", dilation(input, filter, **attrs).shape)
    return Spec(input.dtype, expect_rank(input, "input", 4))


@lowering("Dilation2DBackpropInput")
def _dilation_gradient(
    x: Tensor, filter: Tensor, grad: Tensor, *, strides: Ints, rates: Ints, padding: str
) -> Tensor:
    path = sweep(x.shape, filter.shape[:2], strides, padding, "NHWC", rates)
    sums = _candidates(x, path) + reshape(filter, (math.prod(path.window), x.shape[3]))
    return fold(ops.SelectV2(_first_largest(sums), _per_window(grad, path), 0), path, x.shape)
