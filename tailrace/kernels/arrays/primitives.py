"""Array kernels for the primitives that move, reduce and accumulate."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tailrace.kernels.arrays.indices import check_indices
from tailrace.kernels.sharding import Cost, parallel_for
from tailrace.registry import Array, DType, Ints, kernel
from tailrace.registry.dtypes import COMPLEX, FLOATS, HALVES, complex128, float32, float64, string, widened
from tailrace.registry.layout import Layout
from tailrace.registry.neutral import neutral

UFUNCS: dict[str, Any] = {
    "Sum": np.add, "Prod": np.multiply, "Max": np.maximum, "Min": np.minimum, "LogSumExp": np.logaddexp,
}  # fmt: skip
SCAN_CYCLES = 4  # for each element: an addition has to wait for the one before
# NumPy sums pairwise only along the last axis. Elsewhere, float32 drifts visibly past this many terms.
LONG_SUM = 256
FEW = 1024  # elements, which are done sooner than their cost is estimated


def by_rows(function: Callable[[Array], Array], x: Array, out: Array, cycles: float = 1) -> Array:
    """Fills `out` with a function of x that treats each index of the first axis on its own."""

    def work(rows: slice) -> None:
        out[rows] = function(x[rows])

    if not isinstance(out, np.ndarray) or 0 < out.size <= x.size < FEW:  # a GPU spreads the work by itself
        work(slice(None))
    elif out.size:
        parallel_for(work, len(x), Cost(x.nbytes / len(x), out.nbytes / len(x), cycles * x.size / len(x)))
    return out


def zeros(xp: Any, shape: Sequence[int], dtype: DType) -> Array:
    return np.full(shape, b"", string) if dtype == string else xp.zeros(shape, dtype)


def _strided(xp: Any, x: Array, layout: Layout, shift: int = 0) -> Array:
    rest = x.ravel()[layout.offset + shift :]
    if layout.contiguous:
        return rest[: layout.size].reshape(layout.shape)
    return xp.lib.stride_tricks.as_strided(rest, layout.shape, [n * x.itemsize for n in layout.strides])


@kernel("_View")
def view(x: Array, *, layout: Layout, xp: Any) -> Array:
    if layout.size == x.size and layout.contiguous:  # which may spare a transposed x its copy
        return x.reshape(layout.shape)
    return _strided(xp, x, layout)


@kernel("_Take")
def take(x: Array, shift: Array, *, layout: Layout, xp: Any) -> Array:
    return _strided(xp, x, layout, int(shift))


@kernel("_Put")
def put(x: Array, update: Array, shift: Array, *, layout: Layout, xp: Any) -> Array:
    out = x.copy(order="C")
    _strided(xp, out, layout, int(shift))[...] = update
    return out


@kernel("_Concat")
def concat(parts: Sequence[Array], *, axis: int, xp: Any) -> Array:
    return xp.concatenate(parts, axis)


@kernel("_Iota")
def iota(*, count: int, dtype: DType, xp: Any) -> Array:
    return xp.arange(count).astype(dtype)


def reduce_axes(xp: Any, x: Array, kind: str, axes: Ints) -> Array:
    """Keeps the axes, none of which may be empty. Floats may come back wider than they were."""
    # The order of a sum follows the strides, and the bits of a result must not.
    x = xp.asarray(x, widened(x.dtype), order="C")
    options = {}
    if kind in ("Sum", "Prod"):
        drifts = kind == "Sum" and x.dtype == float32 and any(
            x.shape[axis] > LONG_SUM and x.strides[axis] != x.itemsize for axis in axes
        )  # fmt: skip
        options["dtype"] = float64 if drifts else x.dtype
    return getattr(x, kind.lower())(axis=axes, keepdims=True, **options)


@kernel("_Reduce")
def reduce(x: Array, *, kind: str, xp: Any) -> Array:
    out = xp.empty((x.shape[0], 1, x.shape[2]), x.dtype)
    return by_rows(lambda rows: reduce_axes(xp, rows, kind, (1,)), x, out)


@kernel("_ReduceRows")
def reduce_rows(x: Array, *, kind: str, xp: Any) -> Array:
    return reduce(x.reshape(-1, x.shape[-1], 1), kind=kind, xp=xp).reshape(*x.shape[:-1], 1)


@kernel("_Scan", device="cpu")
def scan(x: Array, *, kind: str, exclusive: bool, reverse: bool) -> Array:
    if kind == "Prod":
        wide = widened(x.dtype)
    else:
        wide = float64 if x.dtype in FLOATS else complex128 if x.dtype in COMPLEX else x.dtype
    out = np.empty(x.shape, x.dtype)
    source, target = (x[:, ::-1], out[:, ::-1]) if reverse else (x, out)
    if exclusive:
        target[:, :1] = neutral(kind, x.dtype)
        source, target = source[:, :-1], target[:, 1:]
    by_rows(lambda rows: UFUNCS[kind].accumulate(rows.astype(wide), 1, wide), source, target, SCAN_CYCLES)
    return out


@kernel("_Gather")
def gather(x: Array, indices: Array, *, xp: Any) -> Array:
    batch, outer, count, inner = x.shape
    if not (indices.size and outer and inner):
        return xp.empty((batch, outer, indices.shape[1], inner), x.dtype)
    check_indices(indices, count)  # NumPy would count a negative index from the end, and CuPy wraps them all
    if batch == 1:
        return x.take(indices[0], axis=2)
    return x[xp.arange(batch)[:, None], :, indices].transpose(0, 2, 1, 3)


# CuPy merges repeated indices in whatever order its threads arrive, so the GPU has only the native kernel.
@kernel("_Scatter", device="cpu")
def scatter(x: Array, indices: Array, updates: Array, *, kind: str) -> Array:
    if not updates.size:
        return x
    check_indices(indices, len(x))
    out = x.astype(float32 if x.dtype in HALVES and kind != "Update" else x.dtype, order="C")
    if kind == "Update":
        out[indices] = updates
        return out
    # ufunc.at is many times faster on single elements than on rows.
    places = indices.astype(np.intp)[:, None] * x.shape[1] + np.arange(x.shape[1])
    UFUNCS[kind].at(out.ravel(), places.ravel(), updates.astype(out.dtype, copy=False).ravel())
    return out.astype(x.dtype, copy=False)
