"""Keras 3's operations. Each takes the arguments of its call, and its config as further keywords."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import numpy as np

from tailrace.graph.apply import apply, as_tensor
from tailrace.graph.builder import arrays, maths, sources
from tailrace.graph.builder.arrays import expand_dims, reshape, where
from tailrace.graph.builder.sources import cast
from tailrace.graph.files.keras.layer import OPERATIONS, Layer, Rule
from tailrace.graph.files.keras.layers.activations import FIRST_VERSIONS, KERAS_3
from tailrace.graph.files.keras.layers.attention import distances
from tailrace.graph.files.keras.layers.convolution import convolved
from tailrace.graph.files.keras.layers.images import fitted
from tailrace.graph.files.keras.layers.normalization import rms_normalized
from tailrace.graph.files.keras.layers.pooling import pooled
from tailrace.graph.files.keras.operations import shared
from tailrace.graph.files.keras.operations.promotion import promoted, promoting, summable
from tailrace.graph.files.keras.operations.shared import Function, raw
from tailrace.graph.files.keras.tensors import (
    EPSILON,
    along,
    axes_of,
    channels_last,
    dims,
    l2_normalized,
    listed,
    moments,
    moved,
    rank,
    repeated,
)
from tailrace.graph.node import Tensor
from tailrace.registry import dtypes


def _logical(function: Function) -> Function:
    return lambda *args: function(*(cast(x, "bool") for x in args))


def _extreme(reduce: Function, combine: Function) -> Function:
    def find(x: Tensor, axis: Any = None, keepdims: bool = False, initial: Any = None) -> Tensor:
        return reduce(x, axis, keepdims) if initial is None else combine(reduce(x, axis, keepdims), initial)

    return find


def _position(find: Function) -> Function:
    def position(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
        y = find(*_or_flat(x, axis), output_type="int32")
        return functools.reduce(expand_dims, axes_of(x, axis), y) if keepdims else y

    return position


def _or_flat(x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    return (reshape(x, [-1]), 0) if axis is None else (x, axis)


def _split(x: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    if isinstance(indices_or_sections, int):
        return arrays.split(x, indices_or_sections, axis)
    bounds = [None, *indices_or_sections, None]
    return [along(x, axis, slice(start, stop)) for start, stop in itertools.pairwise(bounds)]


def _wrapped(indices: Any, size: Any) -> Tensor:
    indices = cast(indices, "int32")
    return where(indices < 0, indices + size, indices)


def _take(x: Any, indices: Any, axis: int | None = None) -> Tensor:
    x, axis = _or_flat(as_tensor(x), axis)
    return arrays.gather(x, _wrapped(indices, dims(x)[axis]), axis=axis)


def _take_along_axis(x: Tensor, indices: Tensor, axis: int | None = None) -> Tensor:
    x, indices = (
        moved(each, _or_flat(x, axis)[1], -1) for each in (_or_flat(x, axis)[0], as_tensor(indices))
    )
    batch = [b if a == 1 else a for a, b in zip(dims(x)[:-1], dims(indices)[:-1])]
    x, indices = (arrays.broadcast_to(each, [*batch, dims(each)[-1]]) for each in (x, indices))
    return moved(arrays.gather(x, _wrapped(indices, dims(x)[-1]), batch_dims=len(batch)), -1, axis or 0)


def _get_item(x: Tensor, key: Any) -> Tensor:
    if isinstance(key, Tensor) and key.dtype != dtypes.bool_ and key.shape != ():
        return _take(x, key, 0)
    return x[tuple(key) if isinstance(key, list) else key]


def _matmul(x1: Tensor, x2: Tensor) -> Tensor:
    if rank(x2) == 1:
        return maths.reduce_sum(x1 * x2, -1)
    return arrays.squeeze(maths.matmul(x1[None], x2), -2) if rank(x1) == 1 else maths.matmul(x1, x2)


def _tile(x: Tensor, repeats: Any) -> Tensor:
    repeats = listed(repeats)
    x = x[(None,) * (len(repeats) - rank(x))]
    return arrays.tile(x, [1] * (rank(x) - len(repeats)) + repeats)


def _swapped(x: Tensor, axis1: int, axis2: int) -> Tensor:
    order = list(range(rank(x)))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return arrays.transpose(x, order)


def _moveaxis(x: Tensor, source: Any, destination: Any) -> Tensor:
    order = [axis for axis in range(rank(x)) if axis not in axes_of(x, source)]
    for place, axis in sorted(zip(axes_of(x, destination), axes_of(x, source))):
        order.insert(place, axis)
    return arrays.transpose(x, order)


def _expanded(x: Tensor, axis: Any) -> Tensor:
    axes = listed(axis)
    return functools.reduce(expand_dims, sorted(n % (rank(x) + len(axes)) for n in axes), x)


def _pad(x: Tensor, constant_values: Any = None, *, pad_width: Any, mode: str = "constant") -> Tensor:
    widths = np.broadcast_to(pad_width, (rank(x), 2)).tolist()
    return arrays.pad(x, widths, mode, constant_values or 0)


def _normalize(x: Tensor, axis: Any = -1, order: int = 2, epsilon: float | None = None) -> Tensor:
    least = EPSILON if epsilon is None else epsilon
    if order == 2:
        return l2_normalized(x, axis, least**2)
    return x / maths.maximum(shared.norm(x, order, axis, keepdims=True), least)


def _convolution(depthwise: bool) -> Function:
    def convolve(x: Tensor, kernel: Tensor, data_format: Any = None, **options: Any) -> Tensor:
        geometry = options.get("strides", 1), options.get("padding", "valid"), options.get("dilation_rate", 1)
        first = data_format == "channels_first"
        return channels_last(first, x, lambda x: convolved(x, kernel, *geometry, depthwise))

    return promoting(convolve)


def _pooling(op: str) -> Function:
    def pool(
        x: Tensor, pool_size: Any, strides: Any = None, padding: str = "valid", data_format: Any = None
    ) -> Tensor:
        return channels_last(
            data_format == "channels_first", x, lambda x: pooled(op, x, pool_size, strides, padding)
        )

    return pool


def _resize(images: Tensor, size: list[int], data_format: Any = None, **options: Any) -> Tensor:
    return channels_last(data_format == "channels_first", images, lambda x: fitted(x, size, options))


def _threshold(x: Tensor, **options: Any) -> Tensor:
    """Its two options have had two pairs of names."""
    level, fill = ("threshold", "default_value") if "threshold" in options else ("threshold_value", "value")
    return where(x > options[level], x, options[fill])


def _table(pairs: str, adapt: Function) -> dict[str, Function]:
    """From words such as `Arccos:Acos`, or `Cos` where Keras's name is the op's."""
    return {pair.partition(":")[0]: adapt(raw(pair.rpartition(":")[2])) for pair in pairs.split()}


FLOAT_UNARY = """Arccos:Acos Arccosh:Acosh Arcsin:Asin Arcsinh:Asinh Arctan:Atan Arctanh:Atanh Ceil Cos Cosh
    Erf Erfc Exp Expm1 Floor Isfinite:IsFinite Isinf:IsInf Isnan:IsNan Log Log1p Reciprocal Rsqrt Sin Sinh
    Sqrt Tan Tanh"""
UNARY = "Absolute:Abs Copy:Identity Negative:Neg Sign Square StopGradient"
BINARY = """Add:AddV2 BitwiseAnd BitwiseOr BitwiseXor Equal FloorDivide:FloorDiv Greater GreaterEqual Less
    LessEqual Maximum Minimum Mod:FloorMod Multiply:Mul NotEqual Power:Pow Subtract:Sub"""
ACTIVATIONS = """celu elu glu hard_shrink hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid log_softmax
    relu relu6 selu sigmoid silu soft_shrink softmax softplus softsign sparse_plus sparse_sigmoid sparsemax
    squareplus tanh_shrink"""

FUNCTIONS: dict[str, Function] = {
    **_table(FLOAT_UNARY, lambda function: promoting(function, 1, to_float=True)),
    **_table(UNARY, lambda function: promoting(function, 1)),
    **_table(BINARY, promoting),
    **_table(
        "Arctan2:Atan2 Divide:RealDiv DivideNoNan:DivNoNan TrueDivide:RealDiv",
        functools.partial(promoting, to_float=True),
    ),
    **_table("LogicalAnd LogicalNot LogicalOr LogicalXor:NotEqual", _logical),
    **{name.title().replace("_", ""): KERAS_3[name] for name in ACTIVATIONS.split()},
    **dict.fromkeys(("Max", "Amax"), _extreme(maths.reduce_max, maths.maximum)),
    **dict.fromkeys(("Min", "Amin"), _extreme(maths.reduce_min, maths.minimum)),
    "All": lambda x, **options: maths.reduce_all(cast(x, "bool"), **options),
    "Any": lambda x, **options: maths.reduce_any(cast(x, "bool"), **options),
    "Append": promoting(
        lambda x1, x2, axis=None: arrays.concat([_or_flat(x, axis)[0] for x in (x1, x2)], axis or 0)
    ),
    "Argmax": _position(maths.argmax),
    "Argmin": _position(maths.argmin),
    "Argsort": lambda x, axis=-1: shared.ordered(*_or_flat(x, axis))[1],
    "AveragePool": _pooling("AvgPool"),
    "BroadcastTo": arrays.broadcast_to,
    "Cast": cast,
    "Clip": lambda x, x_min, x_max: maths.clip_by_value(*promoted(x, x_min, x_max)),
    "Concatenate": lambda xs, axis=0: arrays.concat(promoted(*xs), axis),
    "Conv": _convolution(depthwise=False),
    "ConvertToTensor": lambda x, dtype=None, sparse=None, ragged=None: cast(x, dtype or x.dtype),
    "Cumprod": lambda x, axis=None, dtype=None: maths.cumprod(
        *_or_flat(cast(x, dtype or summable(x).dtype), axis)
    ),
    "Cumsum": lambda x, axis=None, dtype=None: maths.cumsum(
        *_or_flat(cast(x, dtype or summable(x).dtype), axis)
    ),
    "DepthwiseConv": _convolution(depthwise=True),
    "Dot": promoting(
        lambda a, b: shared.tensordot(a, b, [-1, -min(rank(b), 2)]) if rank(a) and rank(b) else a * b
    ),
    "Einsum": lambda *operands, subscripts: shared.einsum(subscripts, *promoted(*operands)),
    "ExpandDims": _expanded,
    "Flip": lambda x, axis=None: arrays.reverse(x, axes_of(x, axis)),
    "FullLike": lambda x, fill_value, dtype=None: sources.fill(dims(x), cast(fill_value, dtype or x.dtype)),
    "Gelu": lambda x, approximate=True: maths.gelu(x, approximate),
    "GetItem": _get_item,
    "Hstack": lambda xs: arrays.concat(promoted(*xs), min(rank(xs[0]) - 1, 1)),
    "Log10": promoting(lambda x: maths.log(x) / math.log(10), 1, to_float=True),
    "Log2": promoting(lambda x: maths.log(x) / math.log(2), 1, to_float=True),
    "Logsumexp": maths.reduce_logsumexp,
    "Matmul": promoting(_matmul),
    "MaxPool": _pooling("MaxPool"),
    "Mean": promoting(maths.reduce_mean, 1, to_float=True),
    "Moments": lambda x, axes, keepdims=False, synchronized=False: list(
        moments(x, axes_of(x, axes), keepdims)
    ),
    "Moveaxis": _moveaxis,
    "Norm": promoting(shared.norm, 1, to_float=True),
    "Normalize": _normalize,
    "OneHot": lambda x, num_classes, axis=-1, dtype=None, sparse=False: arrays.one_hot(
        cast(x, "int64"), num_classes, axis=axis, dtype=dtype
    ),
    "OnesLike": sources.ones_like,
    "Pad": _pad,
    "Prod": lambda x, dtype=None, **options: maths.reduce_prod(
        cast(x, dtype or summable(x).dtype), **options
    ),
    "RMSNorm": rms_normalized,
    "Ravel": lambda x: reshape(x, [-1]),
    "Repeat": lambda x, repeats, axis=None: repeated(
        _or_flat(x, axis)[0], np.asarray(repeats).item(), axis or 0
    ),
    "Reshape": lambda x, newshape: reshape(x, [-1 if n is None else n for n in listed(newshape)]),
    "Resize": _resize,
    "Roll": lambda x, shift, axis=None: reshape(
        apply("Roll", _or_flat(x, axis)[0], shift, axis or 0), dims(x)
    ),
    "Round": lambda x, decimals=0: (
        maths.round(x * 10.0**decimals) / 10.0**decimals if decimals else maths.round(x)
    ),
    "Slice": lambda inputs, start_indices, shape: arrays.slice(inputs, start_indices, shape),
    "Sort": lambda x, axis=-1: shared.ordered(*_or_flat(x, axis))[0],
    "Split": _split,
    "Squeeze": arrays.squeeze,
    "Stack": lambda x, axis=0: arrays.stack(promoted(*x), axis),
    "Std": promoting(shared.deviation, 1, to_float=True),
    "Sum": lambda x, **options: maths.reduce_sum(summable(x), **options),
    "Swapaxes": _swapped,
    "Take": _take,
    "TakeAlongAxis": _take_along_axis,
    "Tensordot": promoting(shared.tensordot),
    "Threshold": _threshold,
    "Tile": _tile,
    "TopK": lambda x, k, sorted=True, is_stable=True: list(arrays.top_k(x, k)),
    "Transpose": lambda x, axes=None: arrays.transpose(x, axes and axes_of(x, axes)),
    "Tril": lambda x, k=0: where(distances(*dims(x)[-2:]) >= -k, x, sources.zeros_like(x)),
    "Triu": lambda x, k=0: where(distances(*dims(x)[-2:]) <= -k, x, sources.zeros_like(x)),
    "Unstack": arrays.unstack,
    "Var": promoting(shared.variance, 1, to_float=True),
    "Where": lambda condition, x1, x2: where(cast(condition, "bool"), *promoted(x1, x2)),
    "ZerosLike": sources.zeros_like,
}


def _operation(layer: Layer, *args: Any, **kwargs: Any) -> Any:
    # Some versions also store a policy, which is a dict, and which operations ignore.
    options = {k: v for k, v in layer.config.items() if k != "name" and not isinstance(v, dict)}
    return FUNCTIONS[layer.class_name](*args, **options | kwargs)


def _is_ours(layer: Layer) -> bool:
    return layer.class_name != "Sparsemax" or layer.since(*FIRST_VERSIONS["sparsemax"])


OPERATIONS.update(dict.fromkeys(FUNCTIONS, Rule(_operation, takes=_is_ours, autocast=False, is_op=True)))
