"""Counts of how often each number occurs, in dense, ragged or sparse rows."""

from __future__ import annotations

import math
from typing import Any

from tailrace.graph.apply import apply
from tailrace.graph.apply import raw_ops as ops
from tailrace.graph.node import Tensor
from tailrace.graph.ops.arithmetic import cast
from tailrace.graph.ops.irregular import column, flat, required
from tailrace.graph.ops.primitives import concat, filled, positions, reshape
from tailrace.graph.ops.ragged import row_count
from tailrace.graph.ops.rules import checked, count, expect_dtype, expect_rank, product
from tailrace.graph.ops.segments import binned
from tailrace.graph.ops.sparse import extent
from tailrace.registry import Dim, Ints, ShapeError, Spec, Specs, lowering, op
from tailrace.registry.dtypes import INDICES, REALS, float32, float64, int64
from tailrace.registry.sizes import decided, sym_min
from tailrace.registry.spec import merge_shapes


def _expect_weights(numbers: Any, weights: Any) -> None:
    """Of two shapes: there is a weight for each number, or there are none."""
    size, what = product(weights), "the shapes of the numbers and of their weights"
    if size is not None and (some := decided(size > 0)) is not False:
        if some or numbers is None or weights is None or len(numbers) != len(weights) or None in numbers:
            merge_shapes(numbers, weights if size else None, what)
        elif sym_min(size, sum(abs(a - b) for a, b in zip(numbers, weights))) != 0:
            raise ShapeError(f"{what} must be equal")


@op("Bincount", types="int32 int32 T", outputs=("bins",), dtypes=REALS)
def bincount(arr: Spec, size: Spec, weights: Spec) -> Spec:
    """How often each number below `size` occurs. Unless `weights` is empty, the sum of its weights."""
    _expect_weights(arr.shape, weights.shape)
    return Spec(weights.dtype, checked([count(size, "size")]))


@op("DenseBincount", types="Tidx Tidx T", dtypes=REALS)
def dense_bincount(input: Spec, size: Spec, weights: Spec, *, binary_output: bool = False) -> Spec:
    """Bincount, for each row of a matrix on its own. `binary_output` gives 1 for whatever occurs."""
    expect_rank(input, "input", 0, 2)
    bins = bincount(input, size, weights).dims
    return Spec(weights.dtype, None if input.shape is None else checked((*input.shape[:-1], *bins)))


def _count(x: Tensor, rows: Tensor | None, weights: Tensor, shape: Ints, binary: bool) -> Tensor:
    """Each number counts in its own row of the shape, unless it is past the end of that."""
    numbers, size, total = cast(x, int64), shape[-1], math.prod(shape)
    numbers = bins = required(numbers, numbers >= 0, "the value {} is negative, so it has no bin")
    if rows is not None:
        bins = numbers + cast(rows, int64) * size
    given = [] if binary else [flat(weights)]
    weights = concat([*given, filled(1, weights.dtype, (x.size - sum(w.size for w in given),))], 0)
    sums = binned("Sum", reshape(weights, (x.size, 1)), ops.SelectV2(numbers < size, bins, total), total)
    return reshape(ops.Minimum(sums, 1) if binary else sums, shape)


@lowering("Bincount", "DenseBincount", const_inputs=("size",))
def _bincount(x: Tensor, size: int, weights: Tensor, *, specs: Specs, binary_output: bool = False) -> Tensor:
    rows = positions(x.shape[0], trailing=1) if specs[0].rank == 2 else None
    return _count(x, rows, weights, specs[0].dims, binary_output)


def _counts_by_row(rows: Dim, values: Spec, size: Spec, weights: Spec) -> Spec:
    _expect_weights((values.size,), (weights.size,))
    return Spec(
        expect_dtype(weights.dtype, "weights", INDICES | {float32, float64}),
        checked((rows, count(size, "size"))),
    )


@op("RaggedBincount", types="int64 Tidx Tidx T")
def ragged_bincount(
    splits: Spec, values: Spec, size: Spec, weights: Spec, *, binary_output: bool = False
) -> Spec:
    """For each row, how often each number below `size` occurs, or the sum of its weights if there are any."""
    return _counts_by_row(row_count(splits), values, size, weights)


@lowering("RaggedBincount", const_inputs=("size",))
def _ragged_bincount(
    splits: Tensor, values: Tensor, size: int, weights: Tensor, *, binary_output: bool, specs: Specs
) -> Tensor:
    rows, *_ = apply("_Coordinates", splits, count=values.size)
    return _count(flat(values), rows, weights, specs[0].dims, binary_output)


@op("SparseBincount", types="int64 Tidx int64 Tidx T")
def sparse_bincount(
    indices: Spec, values: Spec, dense_shape: Spec, size: Spec, weights: Spec, *, binary_output: bool = False
) -> Spec:
    """How often each number below `size` occurs in a vector or in each row, or the sum of its weights."""
    _, rank = extent(indices, values, dense_shape)
    if rank not in (None, 1, 2):
        raise ShapeError(f"the sparse tensor must have rank 1 or 2, but has {rank}")
    counts = _counts_by_row((dense_shape.entries() or [None])[0], values, size, weights)
    return Spec(counts.dtype, None if rank is None else counts.dims[-rank:])


@lowering("SparseBincount", const_inputs=("dense_shape", "size"))
def _sparse_bincount(
    indices: Tensor,
    values: Tensor,
    shape: list[int],
    size: int,
    weights: Tensor,
    *,
    binary_output: bool,
    specs: Specs,
) -> Tensor:
    rows = apply("_InRange", column(indices, 0), 0, shape[0] - 1) if len(shape) == 2 else None
    values = reshape(values, indices.shape[:1])
    return _count(values, rows, weights, specs[0].dims, binary_output)
