"""Ops that combine or sort out the rows of a tensor by a label for each."""

from __future__ import annotations

import math
from functools import partial

import ml_dtypes
import numpy as np

from tailrace.graph.apply import apply
from tailrace.graph.apply import raw_ops as ops
from tailrace.graph.node import Tensor
from tailrace.graph.ops.arithmetic import cast
from tailrace.graph.ops.irregular import (
    MOST_ITEMS,
    arange,
    as_matrix,
    ascending,
    flat,
    required,
    rows_at,
    scattered,
    true_places,
)
from tailrace.graph.ops.primitives import (
    concat,
    counted,
    filled,
    is_empty,
    reduce,
    reshape,
    window,
    zeros,
)
from tailrace.graph.ops.rules import (
    MAX_RANK,
    checked,
    count,
    expect_dtype,
    expect_parts,
    expect_rank,
)
from tailrace.registry import Shape, ShapeError, Spec, Specs, lowering, op
from tailrace.registry.dtypes import COMPLEX, FLOATS, HALVES, INDICES, NUMBERS, REALS, int16, int64
from tailrace.registry.neutral import neutral
from tailrace.registry.sizes import Int, provably, sym_min
from tailrace.registry.spec import merge_shapes


def _labelled(data: Spec, labels: Spec, name: str) -> Shape:
    """The shape of the part of `data` that one label stands for."""
    expect_dtype(labels.dtype, name, INDICES | {int16})
    if data.shape is None or labels.shape is None:
        return None
    merge_shapes(
        data.shape[: len(labels.shape)], labels.shape, f"the first sizes of data and those of {name}"
    )
    return data.shape[len(labels.shape) :]


def _rows(rows: int | None, row: Shape) -> Shape:
    return None if row is None else checked((rows, *row))


@op("SegmentSum", types="T Tindices", dtypes=NUMBERS)
@op("SegmentMean", types="T Tindices", dtypes=NUMBERS)
@op("SegmentProd", types="T Tindices", dtypes=NUMBERS)
@op("SegmentMax", types="T Tindices", dtypes=REALS)
@op("SegmentMin", types="T Tindices", dtypes=REALS)
def segment(data: Spec, segment_ids: Spec) -> Spec:
    """Row i combines the rows whose id is i. The ids ascend. A missing one gives 0, or 1 in a product."""
    expect_rank(segment_ids, "segment_ids", 1)
    row = _labelled(data, Spec(segment_ids.dtype, segment_ids.shape or (None,)), "segment_ids")
    return Spec(data.dtype, _rows(None, row))


def _count_to(last: Tensor, typical: Int) -> Int:
    """The number of rows that it takes to have the row `last`."""
    last = required(last := cast(last, int64), last < MOST_ITEMS, "no memory could hold the row {}")
    return counted(ops.Maximum(last + 1, 0), MOST_ITEMS, typical)


def _segment_count(ids: Tensor) -> Int:
    last = window(ids, 0, ids.size - (some := sym_min(ids.size, 1)), some)
    last = required(last, last >= 0, "the segment id {} is negative")
    return _count_to(reduce(last, "Max", [0]), ids.size)


def segment_sums(
    kind: str, data: Tensor, indices: Tensor, ids: Tensor, count: Int | None = None
) -> Tensor | None:
    """The sparse segment ops. `kind` is Sum, Mean or SqrtN."""
    if data.dtype in COMPLEX or (kind != "Sum" and data.dtype not in FLOATS):
        return None
    ids = reshape(ids if ids.dtype in INDICES else cast(ids, int64), indices.shape)
    if count is None:
        count = _segment_count(ids)
    elif not provably(count > 0):  # a kernel whose output is empty checks nothing
        ids = required(ids, (ids >= 0) & (cast(ids, int64) < count), "the segment id {} is out of range")
    sums = apply("_Bag", as_matrix(data), indices, ids, [], count=count, kind=kind, ordered=True)
    return reshape(cast(sums, data.dtype), (count, *data.shape[1:]))


def _segment(kind: str, data: Tensor, ids: Tensor) -> Tensor | None:
    if kind in ("Sum", "Mean"):
        return segment_sums(kind, data, arange(data.shape[0]), ids)
    if data.dtype in COMPLEX | HALVES:
        return None
    ids = ascending(cast(ids, int64), "the segment ids must not decrease, but fall to {}")
    start = filled(kind == "Prod", data.dtype, (_segment_count(ids), *data.shape[1:]))
    return scattered(start if kind == "Prod" else scattered(start, ids, data), ids, data, kind)


for _kind in ("Sum", "Mean", "Prod", "Max", "Min"):
    lowering(f"Segment{_kind}")(partial(_segment, _kind))


def sparse_segment(data: Spec, indices: Spec, segment_ids: Spec, *, sparse_gradient: bool = False) -> Spec:
    """Combines the rows of `data` at `indices` that share a segment id. The ids must not decrease."""
    expect_rank(data, "data", 1, MAX_RANK)
    for name, ids in (("indices", indices), ("segment_ids", segment_ids)):
        expect_dtype(ids.dtype, name)
        expect_rank(ids, name, 1)
    merge_shapes(indices.shape, segment_ids.shape, "the shapes of indices and segment_ids")
    return Spec(data.dtype, data.shape and (None, *data.shape[1:]))


def counted_sparse_segment(
    data: Spec, indices: Spec, segment_ids: Spec, num_segments: Spec, *, sparse_gradient: bool = False
) -> Spec:
    """Like the op without WithNumSegments, but gives `num_segments` rows."""
    shape = sparse_segment(data, indices, segment_ids).shape
    return Spec(data.dtype, checked(shape and (count(num_segments, "num_segments"), *shape[1:])))


for _kind in ("Sum", "Mean", "SqrtN"):
    op(f"SparseSegment{_kind}", types="T Tidx Tsegmentids", dtypes=REALS)(sparse_segment)
    op(f"SparseSegment{_kind}WithNumSegments", types="T Tidx Tsegmentids Tnumsegments", dtypes=REALS)(
        counted_sparse_segment
    )
    lowering(f"SparseSegment{_kind}")(partial(segment_sums, _kind))
    lowering(f"SparseSegment{_kind}WithNumSegments", const_inputs=("num_segments",))(
        partial(segment_sums, _kind)
    )


@op("UnsortedSegmentSum", types="T Tindices Tnumsegments", dtypes=NUMBERS)
@op("UnsortedSegmentProd", types="T Tindices Tnumsegments", dtypes=NUMBERS)
@op("UnsortedSegmentMax", types="T Tindices Tnumsegments", dtypes=REALS)
@op("UnsortedSegmentMin", types="T Tindices Tnumsegments", dtypes=REALS)
def unsorted_segment(data: Spec, segment_ids: Spec, num_segments: Spec) -> Spec:
    """Row i combines the slices whose id is i, in their order. Those with a negative id are dropped."""
    row = _labelled(data, segment_ids, "segment_ids")
    return Spec(data.dtype, _rows(count(num_segments, "num_segments"), row))


def binned(kind: str, rows: Tensor, bins: Tensor, count: int) -> Tensor:
    """Merges [m, inner] into [count, inner]. Rows for the bin `count`, one past the end, are dropped."""
    start = neutral(kind, rows.dtype)
    if rows.dtype in FLOATS and kind in ("Max", "Min"):  # TensorFlow starts from a finite extreme here
        start = np.sign(start) * ml_dtypes.finfo(rows.dtype).max
    table = filled(start, rows.dtype, (count + 1, rows.shape[1]))
    if not is_empty(rows):
        table = apply("_Scatter", table, reshape(bins, (bins.size,)), rows, kind=kind)
    return window(table, 0, 0, count)


def _unsorted_segment(kind: str, data: Tensor, ids: Tensor, count: int, *, specs: Specs) -> Tensor:
    ids = apply("_InRange", cast(ids, int64), np.iinfo(int64).min, count - 1)
    rows = reshape(data, (ids.size, math.prod(specs[0].dims[1:])))
    return reshape(binned(kind, rows, ops.SelectV2(ids < 0, count, ids), count), specs[0].dims)


for _kind in ("Sum", "Prod", "Max", "Min"):
    lowering(f"UnsortedSegment{_kind}", const_inputs=("num_segments",))(partial(_unsorted_segment, _kind))


@op("DynamicPartition", types="T int32", outputs=("*outputs",))
def dynamic_partition(data: Spec, partitions: Spec, *, num_partitions: int) -> Specs:
    """Output i lists the slices whose partition is i."""
    expect_parts(num_partitions, "num_partitions")
    return [Spec(data.dtype, _rows(None, _labelled(data, partitions, "partitions")))] * num_partitions


@lowering("DynamicPartition")
def _dynamic_partition(data: Tensor, partitions: Tensor, *, num_partitions: int) -> list[Tensor]:
    rows = reshape(data, (partitions.size, *data.shape[len(partitions.shape) :]))
    labels = apply("_InRange", flat(partitions), 0, num_partitions - 1)
    return [rows_at(rows, true_places(ops.Equal(labels, part))) for part in range(num_partitions)]


@op("DynamicStitch", types="N*int32 N*T", outputs=("merged",))
@op("ParallelDynamicStitch", types="N*int32 N*T", outputs=("merged",))
def dynamic_stitch(indices: Specs, data: Specs) -> Spec:
    """Puts each slice of `data` in the row that its index names. The last one for a row wins."""
    if not data:
        raise ShapeError("there is nothing to stitch")
    row: Shape = None
    for places, part in zip(indices, data):
        row = merge_shapes(row, _labelled(part, places, "indices"), "the shapes of the slices")
    if any(places.value is None for places in indices):
        return Spec(data[0].dtype, _rows(None, row))
    return Spec(data[0].dtype, _rows(max(int(x.value.max(initial=-1)) for x in indices) + 1, row))


@lowering("DynamicStitch", "ParallelDynamicStitch")
def _dynamic_stitch(indices: list[Tensor], data: list[Tensor], *, specs: Specs) -> Tensor:
    (count, *row), places = specs[0].dims, concat([*map(flat, indices)], 0)
    updates = concat([reshape(part, (x.size, *row)) for x, part in zip(indices, data)], 0)
    if count is None:
        places = required(places, places >= 0, "index {} is negative")
        count = _count_to(reduce(places, "Max", [0]), places.size)
    return scattered(zeros(updates.dtype, (count, *row)), places, updates)
