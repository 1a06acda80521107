"""The operands and the `m` of a formula, as they write C++: see kernels/native/formula.py."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tailrace.registry import DType
from tailrace.registry.dtypes import FLOATS, HALVES, bool_, float32, float64

C_NAMES = {
    "abs": "fabs", "power": "pow", "arcsin": "asin", "arccos": "acos", "arctan": "atan", "arctan2": "atan2",
    "arcsinh": "asinh", "arccosh": "acosh", "arctanh": "atanh",
}  # fmt: skip
SHORT_NAMES = {"abs", "maximum", "minimum", "floor", "ceil", "rint", "trunc", "copysign"}
ROUGH_NAMES = {"erfc": "rough_erfc"}
INTEGER_NAMES = {"abs": "magnitude", "fmod": "remainder"}


def literal(value: Any, dtype: DType) -> str:
    """Floats go by their bits, which serves infinities, NaNs and negative zero too."""
    number = np.asarray(value).astype(dtype)
    if dtype in HALVES:
        return f"{dtype.name}({literal(number, float32)})"
    if dtype == float32:
        return f"__uint_as_float({int(number.view(np.uint32)):#x}u)"
    if dtype == float64:
        return f"__longlong_as_double({int(number.view(np.uint64)):#x}ull)"
    return f"{dtype.name}({int(number) % 2**64:#x}ull)"


def _operator(template: str, gives: DType | None = None, reflected: bool = False) -> Callable[..., Value]:
    def method(self: Value, *other: Any) -> Value:
        operands = (*other, self) if reflected else (self, *other)
        return self.m.apply(template, operands, gives)

    return method


class Value:
    """A local variable of the generated code."""

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to it

    def __init__(self, m: Statements, name: str, dtype: DType) -> None:
        self.m, self.name, self.dtype = m, name, dtype

    def astype(self, dtype: DType) -> Value:
        return self if dtype == self.dtype else self.m.let(f"convert<{dtype.name}>({self.name})", dtype)

    def __invert__(self) -> Value:
        return self.m.apply("!{}" if self.dtype == bool_ else "~{}", [self])

    __add__ = __radd__ = _operator("add({}, {})")
    __mul__ = __rmul__ = _operator("multiply({}, {})")
    __sub__, __rsub__ = _operator("subtract({}, {})"), _operator("subtract({}, {})", reflected=True)
    __truediv__, __rtruediv__ = _operator("{} / {}"), _operator("{} / {}", reflected=True)
    __neg__ = _operator("negative({})")
    __and__ = __rand__ = _operator("{} & {}")
    __or__ = __ror__ = _operator("{} | {}")
    __xor__ = __rxor__ = _operator("{} ^ {}")
    __lshift__, __rshift__ = _operator("uint64({}) << {}"), _operator("{} >> {}")
    __lt__, __le__ = _operator("{} < {}", bool_), _operator("{} <= {}", bool_)
    __gt__, __ge__ = _operator("{} > {}", bool_), _operator("{} >= {}", bool_)
    __eq__, __ne__ = _operator("{} == {}", bool_), _operator("{} != {}", bool_)  # type: ignore[assignment]


class Statements:
    """Straight-line code for one lane of a chunk. It is the `m` of the formulas that add to it."""

    def __init__(self, rough: bool = False) -> None:
        self.rough = rough  # five digits will do
        self.long = False  # it calls a function of many instructions
        self.lines: list[str] = []
        self.fault: str | None = None  # the field that the current op reports to

    def let(self, expression: str, dtype: DType) -> Value:
        name = f"v{len(self.lines)}"
        self.lines.append(f"const {dtype.name} {name} = {expression};")
        return Value(self, name, dtype)

    def apply(self, template: str, operands: Any, gives: DType | None = None) -> Value:
        dtype = next(x.dtype for x in operands if isinstance(x, Value))
        names = [x.name if isinstance(x, Value) else literal(x, dtype) for x in operands]
        return self.let(template.format(*names), dtype if gives is None else gives)

    def where(self, condition: Value, a: Any, b: Any) -> Value:
        return self.apply(condition.name + " ? {} : {}", (a, b))

    def isnan(self, x: Value) -> Value:
        return x != x

    def isinf(self, x: Value) -> Value:
        return self.abs(x) == np.inf

    def isfinite(self, x: Value) -> Value:
        return self.abs(x) < np.inf

    def require(self, ok: Value, message: str, value: Any = 0) -> None:
        if self.fault:
            culprit = value.name if isinstance(value, Value) else int(value)
            self.lines.append(f"if (!{ok.name} && lane < chunk.count) {self.fault}.report({culprit});")

    def __getattr__(self, name: str) -> Callable[..., Value]:
        """The rest are functions of formula.cuh or of C's math library."""

        def call(*operands: Any) -> Value:
            dtype = next(x.dtype for x in operands if isinstance(x, Value))
            self.long |= dtype in FLOATS and name not in SHORT_NAMES
            if self.rough and dtype == float32 and name in ROUGH_NAMES:
                function = ROUGH_NAMES[name]
            elif dtype in FLOATS and name not in ("maximum", "minimum"):
                function = "::" + C_NAMES.get(name, name) + "f" * (dtype == float32)
            else:
                function = INTEGER_NAMES.get(name, name)
            return self.apply(f"{function}({', '.join(['{}'] * len(operands))})", operands)

        return call
