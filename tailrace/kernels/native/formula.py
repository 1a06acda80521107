"""Elementwise work, in a form that every back end evaluates or turns into code.

An op's formula is ordinary Python over operands and a namespace `m`, which each back end supplies.

Operands have `dtype`, `astype`, `+ - *` (integers wrap), `/` (floats), unary `-`, the comparisons,
`& | ^ ~` and `<< >>` (by less than the width). A Python number takes the other operand's dtype.
Halves arrive as float32, and only array kernels meet complex numbers and strings.

`m` has these of NumPy's functions: where maximum minimum abs floor ceil rint trunc sqrt exp expm1 log
log1p power (floats) sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh arcsinh arccosh arctanh
fmod copysign isnan isinf isfinite. It also has:

- `erf(x)` and `erfc(x)`;
- `quotient(a, b)`: integer division towards zero. Neither it nor `fmod` traps, whatever `b` is;
- `require(ok, message, value=0)`, at most once in a formula: the run fails where `ok` is false. `{}`
  in the message stands for the integer `value`. The formula goes on, and must give a harmless result.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tailrace.kernels.native import Buffer, Fault
from tailrace.registry import DType
from tailrace.registry.dtypes import HALVES, float32
from tailrace.registry.ops import OPS

REDUCTIONS = ("Sum", "Prod", "Max", "Min", "All", "Any")


class Term(NamedTuple):
    """One value of a formula. `op` is one of:

    - "load": an element of input number `value`;
    - "literal": the number `value`;
    - "result": in an epilogue, the element that the kernel has computed;
    - one of REDUCTIONS: its operand, reduced along the last axis;
    - an elementwise op, for `compute`.
    """

    op: str
    dtype: DType
    operands: tuple[int, ...] = ()  # earlier terms
    attrs: tuple[tuple[str, Any], ...] = ()
    value: Any = None


class Formula(NamedTuple):
    """Holds no sizes, so its `repr` can key compiled code."""

    terms: tuple[Term, ...]
    outputs: tuple[int, ...]  # the term that each output stores


class Fusion(NamedTuple):
    """A formula with its operands, which all have one shape and any strides.

    In a formula with reductions, the last axis is the row, and an output whose last stride is 0
    takes one value for each row. An output may be the very same view as an input.

    An epilogue has no reductions, and its one output is the kernel's, whose shape its operands have.
    Its "result" is of the dtype that the kernel computes, even if the output is stored as halves.
    """

    formula: Formula
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    faults: dict[int, Fault]  # for each term whose op may call `m.require`


def cast(term: int, dtype: DType) -> Term:
    return Term("Cast", dtype, (term,), (("DstT", dtype), ("Truncate", False)))


def compute(m: Any, op: str, attrs: Mapping[str, Any], operands: Sequence[Any], dtype: DType) -> Any:
    """One elementwise op on a back end's values. Halves are rounded after every op, as in TensorFlow."""
    wide = [x.astype(float32) if x.dtype in HALVES else x for x in operands]
    result = OPS[op].formula(m, *wide, **attrs)  # type: ignore[misc]
    return result if result.dtype == dtype else result.astype(dtype)
