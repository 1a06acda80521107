"""Arithmetic: elementwise, reductions, scans and products."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tailrace.graph.apply import apply, as_tensor
from tailrace.graph.builder.arrays import all_axes, identity, known_rank, transpose, where
from tailrace.graph.builder.sources import Name, cast
from tailrace.graph.node import Tensor
from tailrace.graph.operators import Operators
from tailrace.graph.ops.rules import axis_index
from tailrace.registry import ShapeError, dtypes
from tailrace.registry.ops import OPS, F


def _described(function: F, op: str) -> F:
    function.__name__ = function.__qualname__ = op
    function.__doc__ = OPS[op].rule.__doc__
    return function


def _unary(op: str) -> Callable[..., Tensor]:
    return _described(lambda x, name=None: apply(op, x, name=name), op)


def _binary(op: str) -> Callable[..., Tensor]:
    return _described(lambda x, y, name=None: apply(op, x, y, name=name), op)


def _reduction(op: str) -> Callable[..., Tensor]:
    def reduce(input_tensor: Any, axis: Any = None, keepdims: bool = False, name: Name = None) -> Tensor:
        """Reduces along an axis, a list of axes, or by default all of them."""
        x = as_tensor(input_tensor)
        return apply(op, x, all_axes(x) if axis is None else axis, keep_dims=keepdims, name=name)

    return reduce


def _position(op: str) -> Callable[..., Tensor]:
    def find(input: Any, axis: Any = None, output_type: Any = "int64", name: Name = None) -> Tensor:
        """The index of the extreme along an axis, by default the first. Ties go to the lower index."""
        return apply(op, input, 0 if axis is None else axis, output_type=output_type, name=name)

    return find


def _scan(op: str) -> Callable[..., Tensor]:
    def scan(
        x: Any, axis: Any = 0, exclusive: bool = False, reverse: bool = False, name: Name = None
    ) -> Tensor:
        """Accumulates along an axis. With `exclusive`, each result leaves out its own element."""
        return apply(op, x, axis, exclusive=exclusive, reverse=reverse, name=name)

    return scan


add, subtract, multiply, pow = map(_binary, ["AddV2", "Sub", "Mul", "Pow"])
floordiv, floormod, maximum, minimum = map(_binary, ["FloorDiv", "FloorMod", "Maximum", "Minimum"])
equal, not_equal, less, less_equal = map(_binary, ["Equal", "NotEqual", "Less", "LessEqual"])
greater, greater_equal = map(_binary, ["Greater", "GreaterEqual"])
logical_and, logical_or, logical_not = _binary("LogicalAnd"), _binary("LogicalOr"), _unary("LogicalNot")
abs, negative, sign, square, sqrt, rsqrt = map(_unary, ["Abs", "Neg", "Sign", "Square", "Sqrt", "Rsqrt"])
floor, ceil, round, is_nan, is_inf = map(_unary, ["Floor", "Ceil", "Round", "IsNan", "IsInf"])
exp, expm1, log, log1p, sin, cos, erf = map(_unary, ["Exp", "Expm1", "Log", "Log1p", "Sin", "Cos", "Erf"])
tanh, sigmoid, relu, softplus = map(_unary, ["Tanh", "Sigmoid", "Relu", "Softplus"])
reduce_sum, reduce_prod, reduce_mean = map(_reduction, ["Sum", "Prod", "Mean"])
reduce_max, reduce_min, reduce_all, reduce_any = map(_reduction, ["Max", "Min", "All", "Any"])
argmax, argmin = map(_position, ["ArgMax", "ArgMin"])
cumsum, cumprod, cumulative_logsumexp = map(_scan, ["Cumsum", "Cumprod", "CumulativeLogsumexp"])


def divide(x: Any, y: Any, name: Name = None) -> Tensor:
    """x / y. Integers are first cast to float64, or to float32 if that holds them exactly."""
    if isinstance(y, Operators):
        x = as_tensor(x, y.dtype)
    x = as_tensor(x)
    y = as_tensor(y, x.dtype)
    if x.dtype == y.dtype and x.dtype in dtypes.INTEGERS:
        x, y = (cast(each, "float64" if each.dtype.itemsize > 2 else "float32") for each in (x, y))
    return apply("RealDiv", x, y, name=name)


def add_n(inputs: Any, name: Name = None) -> Tensor:
    """The sum of tensors of one shape."""
    return apply("AddN", inputs, name=name)


def clip_by_value(t: Any, clip_value_min: Any, clip_value_max: Any, name: Name = None) -> Tensor:
    """t, brought between two bounds."""
    return maximum(minimum(t, clip_value_max), clip_value_min, name)


def reduce_logsumexp(
    input_tensor: Any, axis: Any = None, keepdims: bool = False, name: Name = None
) -> Tensor:
    """log(sum(exp(x))), without overflow."""
    peak = reduce_max(input_tensor, axis, keepdims=True)
    peak = where(apply("IsFinite", peak), peak, 0)
    result = log(reduce_sum(exp(input_tensor - peak), axis, keepdims=True)) + peak
    return identity(result, name) if keepdims else reduce_max(result, axis, name=name)


def matmul(a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False, name: Name = None) -> Tensor:
    """Multiplies the matrices in the last two axes. The axes before them broadcast."""
    # The op conjugates what it transposes, which has to be undone.
    conjugates = any(getattr(x, "dtype", None) in dtypes.COMPLEX for x in (a, b))
    a = apply("Conj", a) if conjugates and transpose_a else a
    b = apply("Conj", b) if conjugates and transpose_b else b
    return apply("BatchMatMulV2", a, b, adj_x=transpose_a, adj_y=transpose_b, name=name)


def einsum(equation: str, *inputs: Any, name: Name = None) -> Tensor:
    """A sum of products of one or two tensors, such as "bqd,bkd->bqk"."""
    if "->" not in equation:
        raise ShapeError(f"the equation {equation!r} must name the output's axes after ->")
    return apply("Einsum", inputs, equation=equation.replace(" ", ""), name=name)


def gelu(features: Any, approximate: bool = False, name: Name = None) -> Tensor:
    """x times the normal distribution's CDF. With `approximate`, the form with tanh that GPT-2 uses."""
    x = as_tensor(features)
    bend = tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)) if approximate else erf(x * math.sqrt(0.5))
    return multiply(0.5 * x, 1 + bend, name)


def _along(op: str, logits: Any, axis: int | None = None, name: Name = None) -> Tensor:
    x = as_tensor(logits)
    if axis is None or axis == -1:
        return apply(op, x, name=name)
    order = list(range(known_rank(x, f"{op} along axis {axis}")))
    axis = axis_index(axis, len(order))
    order[axis], order[-1] = order[-1], order[axis]
    return transpose(apply(op, transpose(x, order)), order, name)


def softmax(logits: Any, axis: int | None = None, name: Name = None) -> Tensor:
    """exp(x), scaled to sum to 1 along an axis: by default, the last."""
    return _along("Softmax", logits, axis, name)


def log_softmax(logits: Any, axis: int | None = None, name: Name = None) -> Tensor:
    """The logarithm of `softmax`, without underflow."""
    return _along("LogSoftmax", logits, axis, name)
