"""Element types. They are NumPy's, with markers for the three that hold no numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from tailrace.registry.errors import Error, ShapeError

DType = np.dtype[Any]

bool_: DType = np.dtype("bool")
int8, int16, int32, int64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
float16, float32, float64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
complex64, complex128 = (np.dtype(f"complex{bits}") for bits in (64, 128))
string: DType = np.dtype(object)  # each element is bytes

# A value of these types is a Python object, such as a variable or a list, and not an array.
resource: DType = np.dtype([("resource", object)])
variant: DType = np.dtype([("variant", object)])
# What an undeclared op produces.
unknown: DType = np.dtype([("unknown", object)])

HALVES = frozenset({float16, bfloat16})
FLOATS = HALVES | {float32, float64}
INDICES = frozenset({int32, int64})
SIGNED = INDICES | {int8, int16}
INTEGERS = SIGNED | {uint8, uint16, uint32, uint64}
COMPLEX = frozenset({complex64, complex128})
REALS = FLOATS | INTEGERS
NUMBERS = REALS | COMPLEX
PLAIN = NUMBERS | {bool_}  # what can live in a device's memory
QUANTIZED = frozenset(
    {int8, uint8, int16, uint16, int32}
)  # files have a quantized form of each, such as qint8
HANDLES = frozenset({resource, variant})

MOST_AXES = 64  # of a NumPy array

_RANGES = {dtype: range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1) for dtype in INTEGERS}
_MARKED = {string: "string", resource: "resource", variant: "variant", unknown: "unknown"}
_BY_NAME = {name: dtype for dtype, name in _MARKED.items()} | {"bfloat16": bfloat16, "float": float32}


def as_dtype(like: Any) -> DType:
    """The dtype meant by a name, a Python type or a NumPy dtype."""
    if isinstance(like, str) and like in _BY_NAME:
        return _BY_NAME[like]
    try:
        dtype = np.dtype({float: float32, int: int32}.get(like, like))
    except TypeError:
        raise ShapeError(f"{like!r} is not a dtype") from None
    if dtype.kind in "SUT":
        return string
    if not dtype.isnative:
        dtype = dtype.newbyteorder("=")
    if like is None or (dtype not in PLAIN and dtype not in _MARKED):
        raise ShapeError(f"dtype {like} is not supported")
    return dtype


def dtype_name(dtype: DType) -> str:
    return _MARKED.get(dtype) or dtype.name


def widened(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is carried out."""
    return float32 if dtype in HALVES else dtype


def stored_dtype(dtype: DType) -> DType:
    """Native code holds a string by its address."""
    return uint64 if dtype == string else dtype


def as_array(value: Any, dtype: DType | None = None) -> np.ndarray:
    """A NumPy array of `value`. Python's numbers default to 32 bits, and text becomes UTF-8 bytes."""
    literal = not hasattr(value, "dtype")
    try:
        # NumPy's own string types pad every text to the longest, and drop trailing zero bytes.
        array = np.asarray(value, object if literal and _starts_with_text(value) else None)
    except ValueError as problem:
        raise ShapeError(f"the value is not a rectangular array: {problem}") from None
    if array.dtype.kind in "OSUT":
        if dtype is not None and dtype != string:
            raise ShapeError(f"expected {dtype_name(dtype)} values, but got {_first(array)!r}")
        return _as_strings(np.asarray(value, object) if literal and array.dtype != object else array)
    if dtype is None:
        dtype = _literal_dtype(array) if literal else as_dtype(array.dtype)
    return array if array.dtype == dtype else _converted(array, dtype)


def parse_number(dtype: DType, text: bytes) -> int | float:
    try:
        if b"_" not in text:  # which Python allows among digits
            if dtype in FLOATS:
                return float.fromhex(text.decode()) if b"x" in text.lower() else float(text)
            if (number := int(text)) in _RANGES[dtype]:
                return dtype.type(number)
    except (ValueError, OverflowError):
        pass
    raise Error(f"{text[:80]!r} cannot be read as {dtype_name(dtype)}")


def _starts_with_text(value: Any) -> bool:
    for _ in range(MOST_AXES):
        if isinstance(value, str | bytes) or not isinstance(value, Sequence) or not value:
            break
        value = value[0]
    return isinstance(value, str | bytes) or (isinstance(value, np.ndarray) and value.dtype.kind in "SUT")


def _first(array: np.ndarray) -> Any:
    return array.ravel()[:1].tolist()[0] if array.size else ""


def _literal_dtype(array: np.ndarray) -> DType:
    if array.dtype == int64 and (array.astype(int32) == array).all():
        return int32
    return float32 if array.dtype == float64 else array.dtype


def _as_strings(array: np.ndarray) -> np.ndarray:
    items = array.ravel().tolist()
    if array.dtype == object and set(map(type, items)) == {bytes}:
        return array.copy()
    if array.dtype == object and set(map(type, (own := array.copy(order="C")).ravel().tolist())) <= {bytes}:
        return own
    items = [item.encode() if isinstance(item, str) else item for item in items]
    for item in items:
        if not isinstance(item, bytes):
            if isinstance(item, list | tuple | np.ndarray):
                raise ShapeError("the value is not a rectangular array: its rows differ in length")
            raise ShapeError(f"expected numbers or strings, but got {item!r}")
    return np.array(items, object).reshape(array.shape)


def _converted(array: np.ndarray, dtype: DType) -> np.ndarray:
    """Floats may round. Every other conversion must keep each value."""
    if array.size == 0:
        return np.empty(array.shape, dtype)
    if dtype not in PLAIN or (array.dtype.kind == "c" and dtype.kind != "c"):
        raise ShapeError(f"expected {dtype_name(dtype)} values, but got {array.dtype}")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        lost = converted != array if dtype.kind in "biu" else np.isinf(converted) & np.isfinite(array)
    if lost.any():
        raise ShapeError(f"{_first(array[lost])!r} does not fit in {dtype_name(dtype)}")
    return converted
