"""Elementwise functions: the `m` of a formula, over LLVM's values.

What networks use is a vector polynomial, within a few units in the last place. The rest calls the C
library lane by lane. As in TensorFlow, an exponential too small to be a normal number is zero.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tailrace.kernels.cpu.llvm import (
    Value,
    fma,
    intrinsic,
    larger,
    loop,
    maximum,
    minimum,
    smaller,
    stack,
    variable,
    when,
    where,
)
from tailrace.kernels.cpu.llvm.text import call
from tailrace.kernels.cpu.llvm.types import type_of
from tailrace.kernels.cpu.llvm.values import alike
from tailrace.registry import DType
from tailrace.registry.dtypes import float32, float64, int32, int64


class Format(NamedTuple):
    bits: DType  # the integer of the same width
    fraction: int  # bits
    exp_range: tuple[float, float]  # where exp gives a normal number
    exp_terms: int  # of the series
    log_terms: int
    ln2: tuple[float, float]  # in two parts, the first so short that its multiples are exact


FORMATS = {
    float32: Format(int32, 23, (-87.33654, 88.72283), 7, 4, (0.693359375, -2.1219444005469057e-4)),
    float64: Format(
        int64, 52, (-708.396418532264, 709.782712893384), 13, 10, (0.6931471803691238, 1.9082149292705877e-10)
    ),
}

# erf(x) / x as a ratio of polynomials in x * x: a minimax fit on [0, ERF_END], beyond which it rounds to 1.
ERF_END = 3.92
ERF_ABOVE = (1.1283791, 0.19040675, 0.052748766, 0.0037656305, 0.00028488322, 2.0500875e-06)
ERF_BELOW = (1.0, 0.5020763, 0.11410923, 0.014969244, 0.0011625391, 3.809174e-05)
# erfc(x) * exp(x * x), likewise in x. Beyond ERFC_END, erfc is too small to be a normal number.
ERFC_END = 9.4
ERFC_ABOVE = (1.0, 1.2303717, 0.72321224, 0.22522865, 0.031962365)
ERFC_BELOW = (1.0, 2.3587513, 2.3847702, 1.3097062, 0.39923796, 0.05665097)
TANH_END = 20.0  # beyond it, even a float64 rounds to 1
SINE_END = 2.0**20  # up to which two parts of pi / 2 leave a float32's remainder exact enough
HALF_PI = (1.5707963267341256, 6.077100506506192e-11)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant comes first."""
    return functools.reduce(lambda total, c: fma(total, x, c), reversed(coefficients))  # type: ignore[arg-type,return-value]


def _nearest(x: Value, scale: float) -> tuple[Value, Value]:
    """x * scale, rounded to a whole number: as a float, and in the low bits of an integer."""
    form = FORMATS[x.dtype]
    magic = 1.5 * 2.0**form.fraction  # an addition that leaves no room for a fraction
    shifted = fma(x, scale, magic)
    return shifted - magic, shifted.bitcast(form.bits)


def _split_exp(x: Value) -> tuple[Value, Value]:
    """n and r, where x = n ln 2 + r. n is in the place of a float's exponent."""
    form = FORMATS[x.dtype]
    n, bits = _nearest(x, 1 / math.log(2))
    return bits << form.fraction, fma(n, -form.ln2[1], fma(n, -form.ln2[0], x))


def _exp_series(x: Value, start: int) -> Value:
    return polynomial(x, [1 / math.factorial(i) for i in range(start, FORMATS[x.dtype].exp_terms + 1)])


def exp(x: Value) -> Value:
    exponent, r = _split_exp(x)
    y = (_exp_series(r, 0).bitcast(exponent.dtype) + exponent).bitcast(x.dtype)
    low, high = FORMATS[x.dtype].exp_range
    return where(x <= high, where(x < low, 0, y), x + math.inf)


def exp_below_one(x: Value) -> Value:
    """For an x that is not positive, as in a softmax."""
    exponent, r = _split_exp(x)
    return where(x < FORMATS[x.dtype].exp_range[0], 0, _exp_series(r, 0) * _power_of_two(exponent, x.dtype))


def _power_of_two(exponent: Value, dtype: DType) -> Value:
    return (exponent + int(np.array(1, dtype).view(exponent.dtype))).bitcast(dtype)


def _small_expm1(x: Value) -> Value:
    """For an x whose exponential is far from the ends of the range."""
    exponent, r = _split_exp(x)
    scale = _power_of_two(exponent, x.dtype)
    return fma(scale, fma(r * r, _exp_series(r, 2), r), scale - 1)


def expm1(x: Value) -> Value:
    y = where(abs(x) < 2 * TANH_END, _small_expm1(x), exp(x) - 1)
    return where(x == 0, x, y)


def tanh(x: Value) -> Value:
    size = smaller(TANH_END, abs(x))
    grown = _small_expm1(size + size)
    return intrinsic("copysign", grown / (grown + 2), x)


def log(x: Value) -> Value:
    form = FORMATS[x.dtype]
    subnormal = x < float(np.finfo(x.dtype).tiny)
    bits = where(subnormal, x * 2.0**form.fraction, x).bitcast(form.bits)
    # x = 2^n (1 + f), with 1 + f between the roots of a half and of two.
    exponent = (bits - int(np.array(math.sqrt(0.5), x.dtype).view(form.bits))) >> form.fraction
    f = (bits - (exponent << form.fraction)).bitcast(x.dtype) - 1
    n = exponent.astype(int32).astype(x.dtype)
    n = where(subnormal, n - form.fraction, n)
    # log(1 + f) = 2 atanh(s), rearranged so that the rounding of s matters little.
    s = f / (f + 2)
    square = s * s
    series = polynomial(square, [2 / (2 * i + 3) for i in range(form.log_terms)])
    y = fma(n, form.ln2[0], fma(n, form.ln2[1], fma(s, fma(square, series, -f), f)))
    special = where(x == 0, -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), y, special)


def log1p(x: Value) -> Value:
    rounded = x + 1
    lost = where((rounded > 0) & (rounded < math.inf), (x - (rounded - 1)) / rounded, 0)
    return where(x == 0, x, log(rounded) + lost)


def power(x: Value, y: Value) -> Value:
    x, y = alike(x, y)
    if x.dtype == float64:
        return c_function("pow", x, y)
    # The exponential multiplies the error of the logarithm, which therefore needs more digits.
    size = exp(log(abs(x).astype(float64)) * y.astype(float64)).astype(float32)
    whole = intrinsic("trunc", y) == y
    odd = whole & (intrinsic("trunc", y * 0.5) != y * 0.5)
    result = where(odd, intrinsic("copysign", size, x), size)
    result = where((x < 0) & (x > -math.inf) & ~whole, math.nan, result)
    return where((y == 0) | (x == 1) | (x == -1) & (abs(y) == math.inf), 1, result)


def _sine(name: str, quarter_turns: int, x: Value) -> Value:
    if x.dtype == float64:
        return c_function(name, x)
    wide = x.astype(float64)
    n, bits = _nearest(wide, 2 / math.pi)
    r = fma(n, -HALF_PI[1], fma(n, -HALF_PI[0], wide)).astype(float32)
    quadrant = bits.astype(int32) + quarter_turns
    cosine, sine = (
        polynomial(r * r, [(-1) ** i / math.factorial(2 * i + odd) for i in range(6 - odd)]) for odd in (0, 1)
    )
    y = where((quadrant & 1) == 0, sine * r, cosine)
    result = variable(where((quadrant & 2) == 0, y, -y))
    with when((abs(x) > SINE_END).any(), likely=False):
        result.set(c_function(name, x), abs(x) > SINE_END)
    return result.get()


def erf(x: Value) -> Value:
    if x.dtype == float64:
        return c_function("erf", x)
    square = x * x
    ratio = x * polynomial(square, ERF_ABOVE) / polynomial(square, ERF_BELOW)
    return where(abs(x) >= ERF_END, intrinsic("copysign", 1, x), larger(-1, smaller(1, ratio)))


def erfc(x: Value) -> Value:
    if x.dtype == float64:
        return c_function("erfc", x)
    size = smaller(ERFC_END, abs(x))
    tail = polynomial(size, ERFC_ABOVE) / polynomial(size, ERFC_BELOW) * exp(-(x * x))
    return where(x < 0, 2 - tail, tail)


def c_function(name: str, *operands: Any) -> Value:
    values = alike(*operands)
    dtype, lanes = values[0].dtype, values[0].lanes
    places = [stack(dtype, lanes) for _ in values]
    for place, x in zip(places, values):
        place[0] = x
    with loop(lanes) as i:
        arguments = [place[i].typed for place in places]
        places[0][i] = Value(call(type_of(dtype), name + "f" * (dtype == float32), *arguments), dtype)
    return places[0].load(0, lanes)


def quotient(a: Value, b: Value) -> Value:
    a, b = alike(a, b)
    signed = a.dtype.kind == "i"
    if a.lanes > 1 and a.dtype.itemsize <= 4:  # x86 cannot divide vectors of integers, and this is exact
        result = (a.astype(float64) / b.astype(float64)).astype(a.dtype)
    else:
        result = a // where((b == 0) | ((b == -1) & signed), 1, b)
    return where(b == -1, -a, result) if signed else result  # the lowest integer wraps round


def fmod(a: Value, b: Value) -> Value:
    return c_function("fmod", a, b) if a.dtype.kind == "f" else a - quotient(a, b) * b


_INTRINSICS = ("floor", "ceil", "rint", "trunc", "sqrt", "copysign")
_FROM_C = {name: name for name in ("tan", "sinh", "cosh")}
_FROM_C |= {f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")}
FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{f.__name__: f for f in (where, maximum, minimum, abs, exp, expm1, log, log1p, tanh, erf, erfc)},
    **{name: functools.partial(intrinsic, name) for name in _INTRINSICS},
    **{name: functools.partial(c_function, c_name) for name, c_name in _FROM_C.items()},
    "quotient": quotient,
    "fmod": fmod,
    "sin": functools.partial(_sine, "sin", 0),
    "cos": functools.partial(_sine, "cos", 1),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
}
MULTIPLIED_POWERS = (1, 2, 3, 4)


class VectorMath:
    """For one op. `literals` pairs those of its operands that are constants with their numbers."""

    def __init__(self, literals: Sequence[tuple[Value, Any]] = ()) -> None:
        self.literals = literals
        self.requirement: tuple[Value, Any] | None = None

    def __getattr__(self, name: str) -> Callable[..., Value]:
        return FUNCTIONS[name]

    def power(self, x: Value, y: Value) -> Value:
        exponent = next((number for value, number in self.literals if value is y), None)
        if exponent in MULTIPLIED_POWERS:
            return math.prod([x] * (int(exponent) - 1), start=x)
        return power(x, y)

    def require(self, ok: Value, message: str, value: Any = 0) -> None:
        self.requirement = ok, value
