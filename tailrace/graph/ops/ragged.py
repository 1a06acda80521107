"""Ragged tensors: flat values, and for each ragged axis a partition of them into rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tailrace.graph.apply import apply, constant
from tailrace.graph.apply import raw_ops as ops
from tailrace.graph.node import Tensor
from tailrace.graph.ops.arithmetic import cast
from tailrace.graph.ops.irregular import (
    MOST_ITEMS,
    arange,
    ascending,
    column,
    coordinates_at,
    flat,
    measured_splits,
    occurrences,
    required,
    rows_at,
    scattered,
    splits_of,
    stacked,
)
from tailrace.graph.ops.primitives import broadcast, concat, counted, reshape, window, zeros
from tailrace.graph.ops.rules import (
    MAX_RANK,
    broadcast_shapes,
    checked,
    count,
    dims_of,
    expect_dtype,
    expect_rank,
    integers,
)
from tailrace.registry import Dim, DType, ShapeError, Spec, Specs, Strs, lowering, op
from tailrace.registry.dtypes import INDICES, bool_, float32, float64, int64, uint64
from tailrace.registry.sizes import Int, decided, indicator, provably, sym_max
from tailrace.registry.spec import merge_shapes


def row_count(splits: Spec) -> Dim:
    """From the places at which the rows start, followed by the end of the last."""
    expect_dtype(splits.dtype, "the row splits")
    expect_rank(splits, "the row splits", 1)
    (length,) = dims_of(splits, 1)
    if length == 0:
        raise ShapeError("the row splits are empty, but must at least hold 0")
    return None if length is None else length - 1


def splits_for(rows: Dim, dtype: DType = int64) -> Spec:
    """The inverse of `row_count`."""
    return Spec(expect_dtype(dtype, "Tsplits"), (None if rows is None else rows + 1,))


@op("RaggedTensorToTensor", types="Tshape T T num_row_partition_tensors*Tindex", outputs=("result",))
def to_tensor(
    shape: Spec, values: Spec, default_value: Spec, row_partition_tensors: Specs, *, row_partition_types: Strs
) -> Spec:
    """The rows, padded with `default_value` or cut short to fit `shape`. A size of -1 fits the longest."""
    has_count = row_partition_types[:1] == ("FIRST_DIM_SIZE",)
    levels = row_partition_types[has_count:]
    known = (
        set(levels) <= {"ROW_SPLITS", "VALUE_ROWIDS"} and levels and (has_count or levels[0] == "ROW_SPLITS")
    )
    if not known or len(row_partition_types) != len(row_partition_tensors):
        raise ShapeError(
            f"{list(row_partition_types)} does not describe {len(row_partition_tensors)} partition(s)"
        )
    expect_rank(values, "values", 1, MAX_RANK)
    first, asked = row_partition_tensors[0], integers(shape, "shape", 0)
    expect_dtype(first.dtype, "the partitions")
    if values.shape is None:
        return Spec(values.dtype, None)
    rows = (None if first.known is None else first.known.item()) if has_count else row_count(first)
    natural = (rows, *[None] * len(levels), *values.shape[1:])
    if shape.shape == ():
        asked = [-1] * len(natural)
    elif asked is None:
        asked = [None] * len(natural)
    if len(asked) != len(natural):
        raise ShapeError(
            f"shape has {len(asked)} entries, but the ragged tensor has {len(natural)} dimensions"
        )
    return Spec(values.dtype, checked([*map(_fitted, asked, natural)]))


def _fitted(asked: Dim, own: Dim) -> Dim:
    if asked is None or (is_open := decided(asked == -1)) is False:
        return asked
    if is_open:
        return own
    if asked < -1:
        raise ShapeError(f"the size {asked} is negative")
    return None if own is None else asked + indicator(asked == -1) * (own + 1)


def _nested(splits: Sequence[Tensor], count: Int) -> tuple[list[Tensor], list[Int]]:
    """The coordinates of the `count` innermost items, and their bounding shape."""
    places, bounds = list[Tensor](), [splits[0].size - 1]
    for level, items in zip(splits, [*(inner.size - 1 for inner in splits[1:]), count]):
        rows, columns, longest = apply("_Coordinates", level, count=items)
        places = [*([rows_at(outer, rows) for outer in places] or [rows]), columns]
        bounds.append(counted(longest, items))
    return places, bounds


def _as_splits(kinds: Strs, partitions: Sequence[Tensor]) -> list[Tensor] | None:
    if "VALUE_ROWIDS" not in kinds:
        return None if kinds[0] == "FIRST_DIM_SIZE" else list(partitions)
    first, *levels = partitions
    if "ROW_SPLITS" in kinds or first.size != 1 or any(len(ids.shape) != 1 for ids in levels):
        return None
    first = cast(first, int64)
    rows = first.spec.known.item() if first.spec.known is not None else -1
    if not provably(rows >= 0):
        rows = counted(
            required(first, (first >= 0) & (first < MOST_ITEMS), "there cannot be {} rows"), MOST_ITEMS
        )
    splits = []
    for ids in levels:
        splits.append(splits_of(occurrences(ascending(ids, "the row ids must not decrease"), rows)))
        rows = ids.size
    return splits


@lowering("RaggedTensorToTensor", const_inputs=("shape",))
def _to_tensor(
    shape: Any, values: Tensor, default: Tensor, partitions: list[Tensor], *, row_partition_types: Strs
) -> Tensor | None:
    """What is cut off goes to a spare row."""
    item, splits = values.shape[1:], _as_splits(row_partition_types, partitions)
    asked = shape if isinstance(shape, list) else [-1] * (len(values.shape) + len(splits or ()))
    if splits is None or any(len(x.shape) != 1 for x in splits) or len(default.shape) > len(item):
        return None
    if any(a != 1 and a != b for a, b in zip(default.shape[::-1], item[::-1])):
        return None
    coordinates, bounds = _nested(splits, values.shape[0])
    sizes = [n + indicator(n == -1) * (own + 1) for n, own in zip(asked, [*bounds, *item])]
    if tuple(sizes[len(bounds) :]) != item:
        return None
    total, places = math.prod(sizes[: len(bounds)]), coordinates[0]
    for x, n in zip(coordinates[1:], sizes[1:]):
        places = places * n + x
    for x, n, bound in zip(coordinates, sizes, bounds):
        places = places if provably(bound <= n) else ops.SelectV2(x < n, places, total)
    spare = not all(provably(bound <= n) for n, bound in zip(sizes, bounds))
    result = scattered(broadcast(default, (total + spare, *item)), places, values)
    return reshape(window(result, 0, 0, total), [sym_max(n, 0) for n in sizes])


@op(
    "RaggedTensorToSparse",
    types="RAGGED_RANK*Tsplits T",
    outputs=("sparse_indices", "sparse_values", "sparse_dense_shape"),
)
def to_sparse(rt_nested_splits: Specs, rt_dense_values: Spec) -> Specs:
    """The same values as a sparse tensor."""
    if not rt_nested_splits:
        raise ShapeError("a ragged tensor needs row splits")
    for splits in rt_nested_splits:
        row_count(splits)
    expect_rank(rt_dense_values, "rt_dense_values", 1, MAX_RANK)
    size, rank = rt_dense_values.size, rt_dense_values.rank and rt_dense_values.rank + len(rt_nested_splits)
    return Spec(int64, (size, rank)), Spec(rt_dense_values.dtype, (size,)), Spec(int64, (rank,))


@lowering("RaggedTensorToSparse")
def _to_sparse(splits: list[Tensor], values: Tensor) -> tuple[Tensor, ...]:
    places, bounds = _nested(splits, values.shape[0])
    if len(values.shape) > 1:
        items, *inner = coordinates_at(arange(values.size), values.shape)
        places = [*(rows_at(x, items) for x in places), *inner]
    return stacked(places), flat(values), constant([*bounds, *values.shape[1:]], int64)


@op(
    "RaggedRange",
    types="T T T",
    outputs=("rt_nested_splits", "rt_dense_values"),
    dtypes=INDICES | {float32, float64},
)
def range_(starts: Spec, limits: Spec, deltas: Spec, *, Tsplits: DType = int64) -> Specs:
    """A row for each range. Scalars go with every row."""
    for bound in (starts, limits, deltas):
        expect_rank(bound, "each bound", 0, 1)
    shape = broadcast_shapes(starts.shape, limits.shape, deltas.shape, (1,))
    return splits_for(shape[0] if shape else None, Tsplits), Spec(starts.dtype, (None,))


@lowering("RaggedRange")
def _range(starts: Tensor, limits: Tensor, deltas: Tensor, *, Tsplits: DType, specs: Specs) -> Any:
    shape = (specs[0].dims[0] - 1,)
    starts, limits, deltas = (broadcast(x, shape) for x in (starts, limits, deltas))
    if starts.dtype in INDICES:  # unsigned, since a distance may not fit in the signed type
        up, distance, step = deltas > 0, cast(limits, int64) - cast(starts, int64), cast(deltas, int64)
        distance, step = (cast(ops.SelectV2(up, x, -x), uint64) for x in (distance, step))
        lengths = (distance - 1) // ops.Maximum(step, 1) + 1
        lengths = ops.SelectV2(ops.SelectV2(up, starts < limits, limits < starts), lengths, 0)
    else:
        lengths = ops.Maximum(ops.Ceil((limits - starts) / deltas), 0)
    lengths = cast(ops.SelectV2(lengths < 2 * MOST_ITEMS, lengths, 2 * MOST_ITEMS), int64)
    splits, count = measured_splits(
        required(lengths, ops.NotEqual(deltas, 0), "a range's delta is 0"), Tsplits
    )
    rows, steps, _ = apply("_Coordinates", splits, count=count)
    return splits, rows_at(starts, rows) + cast(steps, starts.dtype) * rows_at(deltas, rows)


@op(
    "RaggedGather",
    types="PARAMS_RAGGED_RANK*Tsplits Tvalues Tindices",
    outputs=("*output_nested_splits", "output_dense_values"),
)
def gather(
    params_nested_splits: Specs, params_dense_values: Spec, indices: Spec, *, OUTPUT_RAGGED_RANK: int
) -> Specs:
    """The rows at `indices`."""
    levels = len(params_nested_splits)
    if not 0 < levels <= OUTPUT_RAGGED_RANK + 1 <= MAX_RANK or indices.rank not in (
        None,
        OUTPUT_RAGGED_RANK - levels + 1,
    ):
        raise ShapeError(
            f"OUTPUT_RAGGED_RANK={OUTPUT_RAGGED_RANK} does not fit {indices} and {levels} level(s)"
        )
    expect_dtype(indices.dtype, "indices")
    expect_rank(params_dense_values, "params_dense_values", 1, MAX_RANK)
    for splits in params_nested_splits:
        row_count(splits)
    shape = params_dense_values.shape and (None, *params_dense_values.shape[1:])
    return [Spec(splits.dtype, (None,))] * OUTPUT_RAGGED_RANK + [Spec(params_dense_values.dtype, shape)]


@lowering("RaggedGather")
def _gather(splits: list[Tensor], values: Tensor, indices: Tensor) -> list[Tensor]:
    dtype, chosen, sizes = splits[0].dtype, flat(indices), indices.shape
    results = [
        cast(arange(math.prod(sizes[:axis]) + 1) * sizes[axis], dtype) for axis in range(1, len(sizes))
    ]
    for level, items in zip(splits, [*(inner.size - 1 for inner in splits[1:]), values.shape[0]]):
        level = ascending(cast(level, int64), "the row splits must not decrease")
        level = required(level, (level >= 0) & (level <= items), "the row split {} is outside the values")
        starts, ends = (rows_at(window(level, 0, at, level.size - 1), chosen) for at in (0, 1))
        gathered, count = measured_splits(ends - starts, dtype)
        rows, columns, _ = apply("_Coordinates", gathered, count=count)
        chosen = rows_at(starts, rows) + columns
        results.append(gathered)
    return [*results[not sizes :], rows_at(values, chosen)]


@op(
    "RaggedFillEmptyRows",
    types="int64 T int64 T",
    outputs=("output_value_rowids", "output_values", "empty_row_indicator", "reverse_index_map"),
)
def fill_empty_rows(value_rowids: Spec, values: Spec, nrows: Spec, default_value: Spec) -> Specs:
    """Like SparseFillEmptyRows, for values with row ids."""
    expect_rank(default_value, "default_value", 0)
    shape = merge_shapes(expect_rank(value_rowids, "value_rowids", 1), values.shape)
    empty = Spec(bool_, (count(nrows, "nrows"),))
    return Spec(int64, (None,)), Spec(values.dtype, (None,)), empty, Spec(int64, shape)


def fill_rows(indices: Tensor, values: Tensor, count: Int, default: Tensor) -> tuple[Tensor, ...]:
    """The outputs of SparseFillEmptyRows, for `count` rows."""
    entries, rank = indices.shape
    sources, rows, total, empty, places = apply("_FillRows", column(indices, 0), count=count)
    size = counted(total, entries + count)
    sources, rows = window(sources, 0, 0, size), window(rows, 0, 0, size)
    others = rows_at(concat([window(indices, 1, 1, rank - 1), zeros(int64, (1, rank - 1))], 0), sources)
    values = concat([reshape(values, (entries,)), reshape(default, (1,))], 0)
    return concat([reshape(rows, (size, 1)), others], 1), rows_at(values, sources), empty, places


@lowering("RaggedFillEmptyRows", const_inputs=("nrows",))
def _fill_empty_rows(ids: Tensor, values: Tensor, count: int, default: Tensor, *, specs: Specs) -> Any:
    indices, *others = fill_rows(reshape(ids, (ids.size, 1)), values, specs[2].size, default)
    return flat(indices), *others
