"""Array kernels that look for values."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tailrace.kernels.arrays.indices import check_indices, coordinates_at, run_starts
from tailrace.kernels.context import Context
from tailrace.registry import Array, DType, Error, Floats, Specs, kernel
from tailrace.registry.dtypes import float32, float64, int32, string, widened


@kernel("Where")
def where(x: Array, *, xp: Any, context: Context) -> Array:
    if not x.ndim:
        return xp.empty((int(bool(x)), 0), np.int64)
    found = x.astype(bool, copy=False)
    if found.size * x.ndim * 8 > context.state.max_memory:
        context.state.check_memory(int(xp.count_nonzero(found)) * x.ndim * 8, "the result")
    if xp is np:  # NumPy searches a vector ten times as fast as a matrix
        return coordinates_at(found.ravel().nonzero()[0], x.shape)
    return xp.stack(found.nonzero(), axis=1)


def first_places(xp: Any, rows: Array) -> Array:
    """For each row of a matrix, the index of the first one that equals it. NaN equals nothing."""
    if rows.shape[1] != 1 or rows.dtype == string:
        seen: dict[Any, int] = {}
        return xp.array([seen.setdefault(tuple(row), i) for i, row in enumerate(rows.tolist())], np.int64)
    values = rows[:, 0].astype(widened(rows.dtype), copy=False)
    order = xp.argsort(values, kind="stable")
    fresh, first = run_starts(xp, values[order]), xp.empty_like(order)
    first[order] = order[fresh][fresh.cumsum() - 1]
    return first


@kernel("UniqueV2", "UniqueWithCountsV2", const_inputs=("axis",))
@kernel("Unique", "UniqueWithCounts")
def unique(x: Array, axis: list[int] | None = None, *, out_idx: DType, xp: Any, specs: Specs) -> list[Array]:
    along = axis[0] % x.ndim if axis else 0
    slices = x.swapaxes(along, 0)
    first = first_places(xp, slices.reshape(len(slices), math.prod(slices.shape[1:])))
    new = first == xp.arange(len(first))
    places = (new.cumsum() - 1)[first]
    results = [slices[new].swapaxes(0, along), places.astype(out_idx)]
    if len(specs) == 3:
        results.append((xp.bincount(places) if len(places) else places).astype(out_idx))
    return results


@kernel("Bucketize")
def bucketize(x: Array, *, boundaries: Floats, xp: Any) -> Array:
    dtype = float64 if x.dtype == float64 else float32
    edges = xp.asarray(boundaries, float32).astype(dtype)
    return xp.searchsorted(edges, x.astype(dtype).ravel(), "right").astype(int32).reshape(x.shape)


@kernel("ListDiff")
def list_diff(x: Array, y: Array, *, out_idx: DType, xp: Any) -> tuple[Array, Array]:
    places = xp.flatnonzero(~xp.isin(x, y))
    return x[places], places.astype(out_idx)


@kernel("InvertPermutation")
def invert_permutation(x: Array, *, xp: Any) -> Array:
    check_indices(x, len(x))
    inverse = xp.argsort(x)
    if (x[inverse] != xp.arange(len(x))).any():
        raise Error("the input is not a permutation: it repeats an index")
    return inverse.astype(x.dtype)
