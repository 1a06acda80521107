"""Precision: the types in which products multiply, and conversions to and from them.

A session's precision never changes a tensor's dtype. It lets a `mixed` kernel round its float32 operands, and
lets the compiler store those, and the kernel's result, as halves. Sums are float32 in every case.
"""

from __future__ import annotations

from typing import Literal

from tailrace.kernels.native import Buffer, Step
from tailrace.kernels.native.formula import Formula, Fusion, Term, cast
from tailrace.registry import DType
from tailrace.registry.dtypes import HALVES, bfloat16, float16, float32

Precision = Literal["float32", "tf32", "float16", "bfloat16"]
HALF_TYPES = {"float16": float16, "bfloat16": bfloat16}


def operand_dtype(step: Step, *operands: Buffer) -> DType:
    """The type to which a product rounds these operands."""
    dtype = next((x.dtype for x in operands if x.dtype in HALVES), operands[0].dtype)
    return HALF_TYPES.get(step.device.precision, dtype) if dtype == float32 else dtype


def convert(step: Step, source: Buffer, target: Buffer) -> None:
    terms = Term("load", source.dtype, value=0), cast(0, target.dtype)
    with step.unless_zero(target.size):
        step.device.fuse(step, Fusion(Formula(terms, (1,)), (source,), (target,), {}))


def converted(step: Step, x: Buffer, dtype: DType) -> Buffer:
    """x itself, a constant of the session or a scratch copy. What is broadcast stays so."""
    if x.dtype == dtype:
        return x
    layout = x.layout
    for axis, stride in enumerate(x.strides):
        if type(stride) is int and stride == 0:
            layout = layout.window(axis, 0, 1)
    if (source := x.at(layout)).constant:
        target = step.packed(source, dtype, lambda values: values.astype(dtype, order="C"))
    else:
        convert(step, source, target := step.scratch(dtype, source.shape))
    return target.at(target.layout.broadcast(x.shape))
