"""Activations, as functions that a config names and as layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tailrace.graph.apply import apply, raw_ops
from tailrace.graph.builder import maths
from tailrace.graph.builder.arrays import split, top_k, where
from tailrace.graph.builder.maths import clip_by_value, exp, maximum, minimum, sigmoid, softplus, tanh
from tailrace.graph.builder.sources import cast
from tailrace.graph.files.keras.calling import call
from tailrace.graph.files.keras.config import read_layer
from tailrace.graph.files.keras.layer import Layer, rule
from tailrace.graph.files.keras.supplied import SUPPLIED
from tailrace.graph.files.keras.tensors import axes_of, listed, moved
from tailrace.graph.node import Tensor
from tailrace.registry.dtypes import float16

Activation = Callable[..., Tensor]
# Before these, gelu was people's own, and of two kinds, and Keras's sparsemax did not sum to one.
FIRST_VERSIONS = {"gelu": (2, 4), "sparsemax": (3, 16)}
KEYS = ("activation", "recurrent_activation")


def relu(x: Tensor, negative_slope: float = 0.0, max_value: Any = None, threshold: float = 0.0) -> Tensor:
    if negative_slope and max_value is None and not threshold:
        return apply("LeakyRelu", x, alpha=negative_slope)
    if max_value == 6 and not threshold:
        y = apply("Relu6", x)
    else:
        y = where(x > threshold, x, 0) if threshold else maths.relu(x)
        y = y if max_value is None else clip_by_value(y, 0, max_value)
    return y - negative_slope * maths.relu(threshold - x) if negative_slope else y


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    y = apply("Elu", x)
    return y if alpha == 1 else where(x > 0, y, alpha * y)


def softmax(x: Tensor, axis: Any = -1) -> Tensor:
    axes = axes_of(x, axis)
    if len(axes) > 1:
        return exp(x - maths.reduce_logsumexp(x, axes, keepdims=True))
    return moved(maths.softmax(moved(x, axes[0], -1)), -1, axes[0])


def sparsemax(x: Tensor, axis: int = -1) -> Tensor:
    """The projection on the simplex, which subtracts the largest of (sum of the top k - 1) / k."""
    x = moved(x, axis, -1)
    sums = maths.cumsum(top_k(x, x.shape[-1]).values, -1)
    level = maths.reduce_max((sums - 1) / np.arange(1.0, x.shape[-1] + 1), -1, keepdims=True)
    return moved(maths.relu(x - level), -1, axis)


def glu(x: Tensor, axis: int = -1) -> Tensor:
    values, gates = split(x, 2, axis)
    return values * sigmoid(gates)


def hard_sigmoid(x: Tensor) -> Tensor:
    return apply("Relu6", x + 3) / 6


KERAS_2: dict[str, Activation] = {
    "linear": lambda x: x,
    "relu": relu,
    "relu6": raw_ops.Relu6,
    "leaky_relu": lambda x, negative_slope=0.2: relu(x, negative_slope),
    "elu": elu,
    "selu": raw_ops.Selu,
    "gelu": maths.gelu,
    "sigmoid": sigmoid,
    "hard_sigmoid": lambda x: clip_by_value(x * 0.2 + 0.5, 0, 1),
    "tanh": tanh,
    "softplus": softplus,
    "softsign": raw_ops.Softsign,
    "exponential": exp,
    "mish": lambda x: x * tanh(softplus(x)),
    **dict.fromkeys(("silu", "swish"), lambda x: x * sigmoid(x)),
    **dict.fromkeys(("softmax", "softmax_v2"), softmax),
    **dict.fromkeys(("log_softmax", "log_softmax_v2"), maths.log_softmax),
}
KERAS_3: dict[str, Any] = {
    **KERAS_2,
    "hard_sigmoid": hard_sigmoid,
    **dict.fromkeys(("hard_silu", "hard_swish"), lambda x: x * hard_sigmoid(x)),
    "celu": lambda x, alpha=1.0: maximum(x, 0) + alpha * maths.expm1(minimum(x, 0) / alpha),
    "glu": glu,
    "hard_shrink": lambda x, threshold=0.5: where(abs(x) > threshold, x, 0),
    "hard_tanh": lambda x: clip_by_value(x, -1, 1),
    "log_sigmoid": lambda x: -softplus(-x),
    "soft_shrink": lambda x, threshold=0.5: x - clip_by_value(x, -threshold, threshold),
    "sparse_plus": lambda x: where(x >= 1, x, maths.square(maths.relu(x + 1)) / 4),
    "sparse_sigmoid": lambda x: clip_by_value((x + 1) / 2, 0, 1),
    "sparsemax": sparsemax,
    "squareplus": lambda x, b=4: (x + maths.sqrt(x * x + b)) / 2,
    "tanh_shrink": lambda x: x - tanh(x),
}


def _stored(layer: Layer, key: str) -> str | Layer:
    """A function's name, or a layer that serves as an activation."""
    stored = layer.option(key, "linear")
    if not isinstance(stored, dict):
        return stored
    if stored["class_name"] != "function":
        return read_layer(stored, layer.context)
    own = str(stored.get("module")).startswith(("keras", "tf_keras", "tensorflow", "builtins"))
    return (
        stored["config"] if own or stored["config"] in SUPPLIED else f"{stored['module']}.{stored['config']}"
    )


def _function(layer: Layer, name: str) -> Activation | None:
    for key in (name, name.rpartition(">")[2]):
        if key in SUPPLIED:
            return lambda x, key=key: SUPPLIED[key][0](layer, x)
    if not layer.since(*FIRST_VERSIONS.get(name, ())):
        return None
    return (KERAS_3 if layer.since(3) else KERAS_2).get(name)


def unknown_activations(layer: Layer) -> list[str]:
    return [
        stored.class_name if isinstance(stored, Layer) else stored
        for stored in (_stored(layer, key) for key in KEYS if key in layer.config)
        if (stored.rule if isinstance(stored, Layer) else _function(layer, stored)) is None
    ]


@rule("Activation", keeps_mask=True)
def activated(layer: Layer, x: Tensor, key: str = "activation") -> Tensor:
    stored = _stored(layer, key)
    if isinstance(stored, Layer):
        return call(stored, x)
    function = _function(layer, stored)
    assert function
    return function(x)


@rule("ReLU", keeps_mask=True)
def relu_layer(layer: Layer, x: Tensor) -> Tensor:
    slope, top, threshold = (layer.config.get(key) for key in ("negative_slope", "max_value", "threshold"))
    return relu(x, float(slope or 0), top if top is None else float(top), float(threshold or 0))


@rule("LeakyReLU", keeps_mask=True)
def leaky_relu(layer: Layer, x: Tensor) -> Tensor:
    return relu(x, float(layer.config["negative_slope" if "negative_slope" in layer.config else "alpha"]))


@rule("PReLU", weights=(1,), keeps_mask=True)
def prelu(layer: Layer, x: Tensor) -> Tensor:
    return where(x > 0, x, x * layer.weights[0])


@rule("ELU", keeps_mask=True)
def elu_layer(layer: Layer, x: Tensor) -> Tensor:
    return elu(x, float(layer.option("alpha", 1.0)))


@rule("ThresholdedReLU", keeps_mask=True)
def thresholded_relu(layer: Layer, x: Tensor) -> Tensor:
    return relu(x, threshold=float(layer.config["theta"]))


def masked_softmax(
    x: Tensor, mask: Tensor | None, axis: Any, *, adds: bool, zeroes: bool, low_half: float = -65504.0
) -> Tensor:
    """Masked scores become very low: by adding, or outright. A row with no others is uniform, or zero."""
    if mask is None:
        return softmax(x, axis)
    mask, low = cast(mask, "bool"), low_half if x.dtype == float16 else -1e9
    y = softmax(where(mask, x, x + low if adds else low), axis)
    return where(mask, y, 0) if zeroes else y


def layer_softmax(layer: Layer, x: Tensor, mask: Tensor | None, axis: Any) -> Tensor:
    # In a row of float16 that is all masked, this decides how the scores round, and whether they overflow.
    low = -3e4 if layer.since(3) else -32752.0 if layer.since(2, 13) else -65504.0
    return masked_softmax(x, mask, axis, adds=not layer.since(3, 13), zeroes=layer.since(3, 10), low_half=low)


@rule("Softmax", keeps_mask=True, takes_mask=True)
def softmax_layer(layer: Layer, x: Tensor, mask: Tensor | None = None) -> Tensor:
    mask = layer.mask(x) if mask is None else mask
    return layer_softmax(layer, x, mask if layer.since(2, 4) else None, listed(layer.option("axis", -1)))
