"""The fused ops that TensorFlow's optimisers write, taken apart again: a plan does its own fusing."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tailrace.graph.apply import apply
from tailrace.graph.apply import raw_ops as ops
from tailrace.graph.node import Tensor
from tailrace.graph.ops.arithmetic import cast, widen
from tailrace.graph.ops.convolution import conv2d, conv3d, depthwise_conv2d
from tailrace.graph.ops.linalg import batch_matmul_v2, matmul
from tailrace.graph.ops.normalization import batch_norm_v3
from tailrace.graph.ops.parameters import parameters_of
from tailrace.graph.ops.primitives import reshape
from tailrace.graph.ops.rules import MAX_RANK, distinct_axes, expect_choice, expect_rank, expect_shape, total
from tailrace.registry import Ints, ShapeError, Spec, Specs, Strs, lowering, op
from tailrace.registry.dtypes import FLOATS, INTEGERS, int64
from tailrace.registry.ops import OPS

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **{
        name: functools.partial(apply, name)
        for name in ("Relu", "Relu6", "Elu", "Tanh", "Sigmoid", "Softplus")
    },
    "GeluExact": lambda x: x * 0.5 * (ops.Erf(x * math.sqrt(0.5)) + 1),
    "GeluApproximate": lambda x: (
        x * 0.5 * (ops.Tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    ),
    "_FusedHardSwish": lambda x: x * ops.Relu6(x + 3) / 6,
    "_MklSwish": lambda x: x * ops.Sigmoid(x),
    "_MklFusedMish": lambda x: x * ops.Tanh(ops.Softplus(x)),
}
# How many of `args` each step takes.
STEPS = {"BiasAdd": 1, "Add": 1, "Mul": 1, "FusedBatchNorm": 4, "LeakyRelu": 0} | dict.fromkeys(
    ACTIVATIONS, 0
)


def _finished(
    y: Spec, args: Specs, *, fused_ops: Strs = (), epsilon: float = 1e-4, leakyrelu_alpha: float = 0.2
) -> Spec:
    for step in fused_ops:
        expect_choice(step, "each of fused_ops", *STEPS)
    if len(args) != (wanted := sum(STEPS[step] for step in fused_ops)):
        raise ShapeError(
            f"the steps {list(fused_ops)} take {wanted} more input(s), but there are {len(args)}"
        )
    return y


def _own(name: str, attrs: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in attrs.items() if key in OPS[name].defaults}


def _fused(name: str, x: Spec, weights: Spec, args: Specs, attrs: dict[str, Any]) -> Spec:
    return _finished(OPS[name].rule(x, weights, **_own(name, attrs)), args, fused_ops=attrs["fused_ops"])


def _finish(y: Tensor, args: Sequence[Tensor], attrs: dict[str, Any]) -> Tensor:
    shape, rest, data_format = y.shape, iter(args), attrs.get("data_format", "NHWC")
    for step in attrs["fused_ops"]:
        taken = [next(rest) for _ in range(STEPS[step])]
        if step == "BiasAdd":  # it may have axes of size 1
            y = ops.BiasAdd(
                y,
                reshape(taken[0], (taken[0].size,)),
                data_format="NCHW" if data_format[1] == "C" else "NHWC",
            )
        elif step == "FusedBatchNorm":
            y = ops.FusedBatchNormV2(
                y, *taken, epsilon=attrs["epsilon"], data_format=data_format, is_training=False
            )[0]
        elif step == "LeakyRelu":
            y = ops.LeakyRelu(y, alpha=attrs["leakyrelu_alpha"])
        else:
            y = apply(step, y, ops.BroadcastTo(taken[0], shape)) if taken else ACTIVATIONS[step](y)
    return y


@op("_FusedConv2D", types="T T *TArgs", dtypes=FLOATS)
@parameters_of(conv2d, _finished)
def fused_conv2d(
    input: Spec, filter: Spec, args: Specs, *, num_args: int, filter_format: str = "HWIO", **attrs: Any
) -> Spec:
    """Conv2D, and then the steps of `fused_ops`, which take `args` in turn."""
    expect_choice(filter_format, "filter_format", "HWIO")
    return _fused("Conv2D", input, filter, args, attrs)


@op("_FusedDepthwiseConv2dNative", types="T T num_args*T", dtypes=FLOATS)
@parameters_of(depthwise_conv2d, _finished, without=["explicit_paddings"])
def fused_depthwise(input: Spec, filter: Spec, args: Specs, **attrs: Any) -> Spec:
    """DepthwiseConv2dNative, and then the steps of `fused_ops`."""
    return _fused("DepthwiseConv2dNative", input, filter, args, attrs)


@op("_FusedConv3D", types="T T num_args*T", dtypes=FLOATS)
@parameters_of(conv3d, _finished)
def fused_conv3d(input: Spec, filter: Spec, args: Specs, *, padding_list: Ints = (), **attrs: Any) -> Spec:
    """Pad, by a pair from `padding_list` for each axis, then Conv3D, and then the steps of `fused_ops`."""
    if len(padding_list) not in (0, 10):
        raise ShapeError(f"padding_list must be empty or hold 10 numbers, but is {list(padding_list)}")
    shape = expect_rank(input, "input", 5)
    sizes = [total([n, *padding_list[2 * i : 2 * i + 2]]) for i, n in enumerate(shape)]
    return _fused("Conv3D", Spec(input.dtype, sizes), filter, args, attrs)


@op("_FusedMatMul", types="T T num_args*T", outputs=("product",), dtypes=FLOATS)
@parameters_of(matmul, _finished)
def fused_matmul(a: Spec, b: Spec, args: Specs, **attrs: Any) -> Spec:
    """MatMul, and then the steps of `fused_ops`."""
    return _fused("MatMul", a, b, args, attrs)


@op("_MklFusedBatchMatMulV2", types="T T num_args*T", dtypes=FLOATS)
@parameters_of(batch_matmul_v2, _finished)
def fused_batch_matmul(x: Spec, y: Spec, args: Specs, **attrs: Any) -> Spec:
    """BatchMatMulV2, and then the steps of `fused_ops`."""
    return _fused("BatchMatMulV2", x, y, args, attrs)


def _product(name: str, x: Tensor, weights: Tensor, args: list[Tensor], **attrs: Any) -> Tensor:
    if margins := attrs.get("padding_list"):
        x = ops.Pad(x, list(zip(margins[::2], margins[1::2])))
    return _finish(apply(name, x, weights, **_own(name, attrs)), args, attrs)


for _name in ("Conv2D", "DepthwiseConv2dNative", "Conv3D", "MatMul"):
    lowering(f"_Fused{_name}")(functools.partial(_product, _name))
lowering("_MklFusedBatchMatMulV2")(functools.partial(_product, "BatchMatMulV2"))


@op(
    "_FusedBatchNormEx",
    types="T U U U U num_side_inputs*T",
    outputs=OPS["FusedBatchNormV3"].outputs,
    dtypes=FLOATS,
)
@parameters_of(batch_norm_v3)
def fused_batch_norm(
    x: Spec,
    scale: Spec,
    offset: Spec,
    mean: Spec,
    variance: Spec,
    side_input: Specs,
    *,
    activation_mode: str = "Identity",
    **attrs: Any,
) -> Specs:
    """FusedBatchNormV3, plus any side input, and then Relu if that is the `activation_mode`."""
    expect_choice(activation_mode, "activation_mode", "Identity", "Relu")
    for side in side_input:
        expect_shape(side, "side_input", x.shape)
    return batch_norm_v3(x, scale, offset, mean, variance, **attrs)


@lowering("_FusedBatchNormEx")
def _fused_batch_norm(*inputs: Any, activation_mode: str, **attrs: Any) -> list[Tensor]:
    y, *statistics = ops.FusedBatchNormV3(*inputs[:5], **attrs)
    y = ops.AddN([y, *inputs[5]])
    return [ops.Relu(y) if activation_mode == "Relu" else y, *statistics]


@op("_MklLayerNorm", types="T T T", outputs=("y",), dtypes=FLOATS)
def layer_norm(x: Spec, scale: Spec, offset: Spec, *, epsilon: float = 1e-3) -> Spec:
    """Normalises along the last axis."""
    for vector in (scale, offset):
        expect_shape(vector, "each of scale and offset", expect_rank(x, "x", 1, MAX_RANK)[-1:])
    return Spec(x.dtype, x.shape)


def _normalized(x: Tensor, scale: Tensor, offset: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    centred = widen(x) - ops.Mean(widen(x), axes, keep_dims=True)
    y = centred * ops.Rsqrt(ops.Mean(centred * centred, axes, keep_dims=True) + epsilon)
    return cast(y * widen(scale) + widen(offset), x.dtype)


@lowering("_MklLayerNorm")
def _layer_norm(x: Tensor, scale: Tensor, offset: Tensor, *, epsilon: float) -> Tensor:
    return _normalized(x, scale, offset, [-1], epsilon)


@op("_MklFusedInstanceNorm", types="T T T", outputs=("y",), dtypes=FLOATS)
@parameters_of(_finished)
def instance_norm(x: Spec, gamma: Spec, beta: Spec, *, reduction_axes: Ints, **attrs: Any) -> Spec:
    """Normalises each channel of each image over the spatial axes, and then does the steps of `fused_ops`."""
    distinct_axes(reduction_axes, len(expect_rank(x, "x", len(reduction_axes) + 2)))
    return _finished(Spec(x.dtype, x.shape), (), **attrs)


@lowering("_MklFusedInstanceNorm")
def _instance_norm(x: Tensor, gamma: Tensor, beta: Tensor, **attrs: Any) -> Tensor:
    axes = distinct_axes(attrs["reduction_axes"], len(x.shape))
    scale, offset = (reshape(z, [z.size] + [1] * len(axes) * (1 not in axes)) for z in (gamma, beta))
    return _finish(_normalized(x, scale, offset, axes, attrs["epsilon"]), (), attrs)


@op("_MklSwish", types="T", outputs=("activations",), dtypes=FLOATS)
@op("_MklFusedMish", types="T", outputs=("activations",), dtypes=FLOATS)
def gated(features: Spec) -> Spec:
    """x * tanh(softplus(x)), or x * sigmoid(x)."""
    return Spec(features.dtype, features.shape)


for _name in ("_MklSwish", "_MklFusedMish"):
    lowering(_name)(ACTIVATIONS[_name])


@op("_UnaryOpsComposition", types="T", outputs=("y",), dtypes=FLOATS)
def composition(x: Spec, *, op_names: Strs) -> Spec:
    """Elementwise ops of one input, one after another."""
    for name in op_names:
        unary = name in OPS and OPS[name].formula and len(OPS[name].inputs) == 1 and not OPS[name].defaults
        if not unary or OPS[name].infer([x], {})[0].dtype != x.dtype:
            raise ShapeError(f"{name} is not an elementwise op of one input that keeps its dtype")
    return Spec(x.dtype, x.shape)


@lowering("_UnaryOpsComposition")
def _composition(x: Tensor, *, op_names: Strs) -> Tensor:
    return functools.reduce(lambda y, name: apply(name, y), op_names, x)


@op("_TensorToHashBucketFast", types="T", dtypes=INTEGERS)
def hashed_numbers(input: Spec, *, num_buckets: int) -> Spec:
    """AsString, and then StringToHashBucketFast."""
    return Spec(int64, input.shape)


@lowering("_TensorToHashBucketFast")
def _hashed_numbers(x: Tensor, *, num_buckets: int) -> Tensor:
    return ops.StringToHashBucketFast(ops.AsString(x), num_buckets=num_buckets)
