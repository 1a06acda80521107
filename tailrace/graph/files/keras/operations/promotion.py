"""Keras 3's type promotion: the dtype in which an operation on mixed operands is computed."""

from __future__ import annotations

from typing import Any

import numpy as np

from tailrace.graph.apply import as_tensor
from tailrace.graph.builder.sources import cast
from tailrace.graph.files.keras.operations.shared import Function
from tailrace.graph.node import Tensor
from tailrace.registry import dtypes
from tailrace.registry.dtypes import FLOATS


def promoted(*values: Any, to_float: bool = False) -> list[Any]:
    """In their common dtype. Python's numbers take that of the others, and any float beats any integer."""
    values = tuple(as_tensor(x) if isinstance(x, list) else x for x in values)
    typed = {x.dtype for x in values if hasattr(x, "dtype")}
    typed = {dtypes.float32 if x == dtypes.float64 and not _has(values, x) else x for x in typed}
    if floats := typed & FLOATS:
        dtype = dtypes.float32 if floats == dtypes.HALVES else max(floats, key=lambda each: each.itemsize)
    elif to_float or any(isinstance(x, float) for x in values):
        dtype = dtypes.float32
    else:
        dtype = np.result_type(*typed) if typed else dtypes.int32
        dtype = dtypes.int32 if dtype == dtypes.bool_ and any(type(x) is int for x in values) else dtype
    return [cast(x, dtype) if hasattr(x, "dtype") else as_tensor(x, dtype) for x in values]


def _has(values: tuple[Any, ...], dtype: Any) -> bool:
    """Whether a tensor has the dtype. NumPy's float64 constants are only Python's floats in bulk."""
    return any(isinstance(x, Tensor) and x.dtype == dtype for x in values)


def promoting(function: Function, count: int = 2, to_float: bool = False) -> Function:
    """The function, with its first `count` arguments promoted."""

    def promote(*args: Any, **options: Any) -> Any:
        args += tuple(options.pop(key) for key in ("x", "x1", "x2", "y") if key in options)
        return function(*promoted(*args[:count], to_float=to_float), *args[count:], **options)

    return promote


def summable(x: Tensor) -> Tensor:
    """Sums of bools and small integers are 32 bits wide."""
    return cast(x, "int32") if x.dtype.kind in "bi" and x.dtype.itemsize < 4 else x
