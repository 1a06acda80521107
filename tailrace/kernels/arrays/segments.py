"""Array kernels for the ops on labelled rows whose shapes depend on the labels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tailrace.kernels.arrays.elementwise import math_of
from tailrace.kernels.arrays.indices import check_indices, descends, run_starts
from tailrace.kernels.arrays.primitives import UFUNCS, zeros
from tailrace.kernels.context import Context
from tailrace.registry import Array, Error, kernel
from tailrace.registry.dtypes import INTEGERS, widened


def _run_totals(xp: Any, kind: str, rows: Array, ids: Array, starts: Array) -> Array:
    """Combines each run of equal ids."""
    if xp is np:
        return UFUNCS[kind].reduceat(rows, starts, dtype=rows.dtype)
    # CuPy lacks reduceat. Each round doubles how many rows of its run a row has absorbed.
    combine, rows, reach = getattr(xp, UFUNCS[kind].__name__), rows.copy(), 1
    while (same := ids[reach:] == ids[:-reach]).any():
        rows[:-reach] = xp.where(same[:, None], combine(rows[:-reach], rows[reach:]), rows[:-reach])
        reach *= 2
    return rows[starts]


def reduce_segments(xp: Any, kind: str, data: Array, ids: Array, count: int) -> Array:
    """Row i of `count` is the Sum, Mean, Prod, Max or Min of the rows whose id is i. The ids must ascend."""
    out = xp.full((count, math.prod(data.shape[1:])), kind == "Prod", data.dtype)
    if len(ids):
        if descends(ids):
            raise Error("the segment ids are not in ascending order")
        check_indices(ids, count)
        (starts,) = run_starts(xp, ids).nonzero()
        rows = data.reshape(len(ids), out.shape[1]).astype(widened(data.dtype), copy=False)
        totals = _run_totals(xp, "Sum" if kind == "Mean" else kind, rows, ids, starts)
        if kind == "Mean":
            sizes = xp.diff(starts, append=len(ids))[:, None]
            totals = math_of(xp).quotient(totals, sizes) if data.dtype in INTEGERS else totals / sizes
        out[ids[starts]] = totals.astype(data.dtype, copy=False)
    return out.reshape(count, *data.shape[1:])


def segment(kind: str, data: Array, ids: Array, *, xp: Any, context: Context) -> Array:
    count = max(int(ids[-1]) + 1, 0) if len(ids) else 0
    context.check_rows(count, data)
    return reduce_segments(xp, kind, data, ids, count)


for _kind in ("Sum", "Mean", "Prod", "Max", "Min"):
    kernel(f"Segment{_kind}")(partial(segment, _kind))


@kernel("DynamicPartition")
def dynamic_partition(data: Array, partitions: Array, *, num_partitions: int) -> list[Array]:
    check_indices(partitions, num_partitions)
    rows = data.reshape(partitions.size, *data.shape[partitions.ndim :])
    return [rows[partitions.ravel() == part] for part in range(num_partitions)]


@kernel("DynamicStitch", "ParallelDynamicStitch")
def dynamic_stitch(indices: Sequence[Array], data: Sequence[Array], *, xp: Any, context: Context) -> Array:
    row = data[0].shape[indices[0].ndim :]
    places = xp.concatenate([x.ravel() for x in indices])
    rows = xp.concatenate([part.reshape(x.size, *row) for x, part in zip(indices, data)])
    context.check_rows(count := max(int(places.max()) + 1, 0) if len(places) else 0, rows)
    out = zeros(xp, (count, *row), rows.dtype)
    check_indices(places, len(out))
    # Each row is written once, since a GPU would leave the order of several writes to chance.
    targets, last = xp.unique(places[::-1], return_index=True)
    out[targets] = rows[::-1][last]
    return out
