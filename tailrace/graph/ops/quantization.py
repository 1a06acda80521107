"""Rounding to a few levels, as quantised models simulate it, and the weights that they store as integers."""

from __future__ import annotations

import numpy as np

from tailrace.graph.apply import constant
from tailrace.graph.apply import raw_ops as ops
from tailrace.graph.node import Tensor
from tailrace.graph.ops.arithmetic import cast
from tailrace.graph.ops.primitives import reshape
from tailrace.graph.ops.rules import (
    axis_index,
    dims_of,
    expect_choice,
    expect_dtype,
    expect_rank,
    expect_shape,
)
from tailrace.registry import Dim, DType, ShapeError, Spec, lowering, op
from tailrace.registry.dtypes import QUANTIZED, bfloat16, float32
from tailrace.registry.spec import merge_shapes


def _quantized(inputs: Spec, num_bits: int) -> Spec:
    if not 2 <= num_bits <= 16:
        raise ShapeError(f"num_bits={num_bits}, but must be from 2 to 16")
    return Spec(float32, inputs.shape)


@op("FakeQuantWithMinMaxArgs", types="float32", outputs=("outputs",))
def fake_quant(
    inputs: Spec, *, min: float = -6.0, max: float = 6.0, num_bits: int = 8, narrow_range: bool = False
) -> Spec:
    """Rounds to one of 2 ** num_bits levels from about `min` to `max`, one of which is zero."""
    if not min < max:
        raise ShapeError(f"min={min} must be less than max={max}")
    return _quantized(inputs, num_bits)


@op("FakeQuantWithMinMaxVars", types="float32 float32 float32", outputs=("outputs",))
def fake_quant_vars(
    inputs: Spec, min: Spec, max: Spec, *, num_bits: int = 8, narrow_range: bool = False
) -> Spec:
    """FakeQuantWithMinMaxArgs, with the range as inputs."""
    expect_rank(min, "min", 0)
    expect_rank(max, "max", 0)
    return _quantized(inputs, num_bits)


@op("FakeQuantWithMinMaxVarsPerChannel", types="float32 float32 float32", outputs=("outputs",))
def fake_quant_channels(
    inputs: Spec, min: Spec, max: Spec, *, num_bits: int = 8, narrow_range: bool = False
) -> Spec:
    """FakeQuantWithMinMaxVars, with a range for each place along the last axis."""
    for name, limit in (("min", min), ("max", max)):
        expect_rank(limit, name, 1)
        expect_shape(limit, name, dims_of(inputs, 1)[-1:])
    return _quantized(inputs, num_bits)


@lowering("FakeQuantWithMinMaxArgs")
def _fake_quant(x: Tensor, *, min: float, max: float, num_bits: int, narrow_range: bool) -> Tensor:
    limits = constant(min, float32), constant(max, float32)
    return _fake_quant_vars(x, *limits, num_bits=num_bits, narrow_range=narrow_range)


@lowering("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def _fake_quant_vars(x: Tensor, low: Tensor, high: Tensor, *, num_bits: int, narrow_range: bool) -> Tensor:
    first, last = float(narrow_range), 2.0**num_bits - 1
    step, per_unit = (high - low) / (last - first), (last - first) / (high - low)
    zero = ops.Floor(ops.ClipByValue(first - low / step, first, last) + 0.5)
    bottom, top = (first - zero) * step, (last - zero) * step
    level = (ops.Minimum(ops.Maximum(x, bottom), top) - bottom) * per_unit
    rounded = ops.Floor(level - ops.Floor(0.5 - bottom * per_unit) + 0.5) * step
    return ops.SelectV2(ops.Equal(low, 0.0) & ops.Equal(high, 0.0), 0.0, rounded)


@op("Dequantize", types="T float32 float32", dtypes=QUANTIZED)
def dequantize(
    input: Spec,
    min_range: Spec,
    max_range: Spec,
    *,
    mode: str = "MIN_COMBINED",
    narrow_range: bool = False,
    axis: int = -1,
    dtype: DType = float32,
) -> Spec:
    """The numbers that integers stand for, in one range or, unless `axis` is -1, one for each slice."""
    expect_choice(mode, "mode", "MIN_COMBINED", "MIN_FIRST", "SCALED")
    ranges: Dim = 1
    if axis != -1:
        ranges = None if input.shape is None else input.shape[axis_index(axis, len(input.shape))]
    for limit in (min_range, max_range):
        merge_shapes((limit.size,), (ranges,), "the numbers of ranges and of slices")
    return Spec(expect_dtype(dtype, "dtype", [float32, bfloat16]), input.shape)


@lowering("Dequantize")
def _dequantize(
    x: Tensor, low: Tensor, high: Tensor, *, mode: str, narrow_range: bool, axis: int, dtype: DType
) -> Tensor:
    shape = [] if axis == -1 else [low.size] + [1] * (len(x.shape) - 1 - axis % len(x.shape))
    low, high, levels = reshape(low, shape), reshape(high, shape), cast(x, float32)
    first, last = float(np.iinfo(x.dtype).min), float(np.iinfo(x.dtype).max)
    if mode == "SCALED":
        step = ops.Maximum(low / (first + narrow_range), high / last) if first else high / last
        return cast(levels * step, dtype)
    step = (high - low) / (last - first)
    if mode == "MIN_FIRST":  # the range moves, so that zero is one of the levels
        low = ops.SelectV2(ops.Equal(low, high), low, ops.Sign(low) * ops.Floor(abs(low / step) + 0.5) * step)
    return cast((levels - first) * step + low, dtype)
