"""Ragged tensors, on the host."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from tailrace.kernels.arrays.indices import check_indices, descends
from tailrace.kernels.context import Context
from tailrace.registry import DType, Error, ShapeError, Specs, Strs, kernel
from tailrace.registry.dtypes import int32, int64, string

Parts = tuple[np.ndarray, ...]


def splits_of(lengths: Any, dtype: DType = int64) -> np.ndarray:
    splits = np.zeros(len(lengths) + 1, dtype)
    np.add.accumulate(lengths, dtype=dtype, out=splits[1:])
    return splits


def lengths_of(splits: np.ndarray, total: int) -> np.ndarray:
    if splits.ndim != 1 or not splits.size or splits[0] or splits[-1] != total or descends(splits):
        raise Error(f"the row splits must rise from 0 to {total}, the number of items that they divide")
    return (splits[1:] - splits[:-1]).astype(int64, copy=False)


def coordinates(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The row of each item, and its place in that row."""
    rows = np.arange(len(lengths)).repeat(lengths)
    return rows, np.arange(len(rows)) - splits_of(lengths)[rows]


def flattened(rows: list[Any], dtype: DType = string) -> Parts:
    """The items of all rows, and the length of each row."""
    lengths = list(map(len, rows))
    return np.fromiter(chain.from_iterable(rows), dtype, sum(lengths)), np.array(lengths, int64)


def as_sparse(tokens: np.ndarray, lengths: np.ndarray) -> Parts:
    indices = np.empty((len(tokens), 2), int64)
    indices[:, 0], indices[:, 1] = coordinates(lengths)
    return indices, tokens, np.array([len(lengths), lengths.max(initial=0)], int64)


def nested(levels: Sequence[np.ndarray]) -> tuple[list[np.ndarray], list[int]]:
    """From the row lengths of each level, the coordinates of the innermost items and their bounding shape."""
    places, shape = [np.arange(len(levels[0]))], [len(levels[0])]
    for lengths in levels:
        rows, columns = coordinates(lengths)
        places = [*(outer[rows] for outer in places), columns]
        shape.append(int(lengths.max(initial=0)))
    return places, shape


def split_levels(splits: Sequence[np.ndarray], values: np.ndarray) -> list[np.ndarray]:
    return list(map(lengths_of, splits, [*(len(inner) - 1 for inner in splits[1:]), len(values)]))


def _partition_levels(kinds: Strs, partitions: Sequence[np.ndarray], total: int) -> list[np.ndarray]:
    levels, rows = [], len(partitions[0]) - 1 if kinds[0] == "ROW_SPLITS" else partitions[0].item()
    for kind, partition in zip(kinds, partitions):
        if kind == "FIRST_DIM_SIZE":
            continue
        if kind == "ROW_SPLITS":
            levels.append(lengths_of(partition, partition[-1]))
        elif descends(partition):
            raise Error("the row ids must not decrease")
        else:
            check_indices(partition, rows)
            levels.append(np.bincount(partition, minlength=rows))
        if len(levels[-1]) != rows:
            raise Error(f"a partition has {len(levels[-1])} rows, but the one above it has {rows} items")
        rows = int(levels[-1].sum())
    if rows != total:
        raise Error(f"the rows hold {rows} items, but there are {total} values")
    return levels


@kernel("RaggedTensorToTensor", device="cpu", const_inputs=("shape",))
def to_tensor(
    shape: Any,
    values: np.ndarray,
    default: np.ndarray,
    partitions: list[np.ndarray],
    *,
    row_partition_types: Strs,
    specs: Specs,
    context: Context,
) -> np.ndarray:
    if row_partition_types[0] == "FIRST_DIM_SIZE":
        context.state.check_memory(partitions[0].item() * int64.itemsize, "the lengths of the rows")
    places, bounds = nested(_partition_levels(row_partition_types, partitions, len(values)))
    sizes = [own if n is None else n for n, own in zip(specs[0].dims, [*bounds, *values.shape[1:]])]
    if tuple(sizes[len(bounds) :]) != values.shape[1:]:
        raise ShapeError(f"the shape {sizes} does not fit values of the shape {list(values.shape[1:])}")
    context.check_rows(math.prod(sizes[: len(bounds)]), values)
    result = np.empty(sizes, values.dtype)
    result[...] = default
    if any(bound > size for bound, size in zip(bounds, sizes)):
        kept = np.logical_and.reduce([place < size for place, size in zip(places, sizes)])
        places, values = [place[kept] for place in places], values[kept]
    result[tuple(places)] = values
    return result


@kernel("RaggedTensorToSparse", device="cpu")
def to_sparse(splits: list[np.ndarray], values: np.ndarray) -> Parts:
    places, bounds = nested(split_levels(splits, values))
    item, *inner = np.indices(values.shape).reshape(values.ndim, values.size)
    indices = np.stack([*(place[item] for place in places), *inner], 1)
    return indices, values.ravel(), np.array([*bounds, *values.shape[1:]], int64)


@kernel("RaggedRange", device="cpu")
def range_(*bounds: np.ndarray, Tsplits: DType, context: Context) -> tuple[np.ndarray, np.ndarray]:
    starts, limits, deltas = np.broadcast_arrays(*map(np.atleast_1d, bounds))
    if not deltas.all():
        raise Error("a range's delta is 0")
    if starts.dtype.kind == "f":
        lengths = np.ceil((limits - starts) / deltas)
    else:  # as Python's integers, which cannot overflow
        lengths = -((starts.astype(object) - limits.astype(object)) // deltas.astype(object))
    lengths = np.maximum(lengths, 0)
    if not lengths.sum() <= np.iinfo(Tsplits).max:
        raise Error(f"the ranges are too long to count in {Tsplits}")
    context.check_rows(lengths.sum(), starts)
    rows, steps = coordinates(lengths := lengths.astype(int64))
    return splits_of(lengths, Tsplits), starts[rows] + steps.astype(starts.dtype) * deltas[rows]


@kernel("RaggedGather", device="cpu")
def gather(
    splits: list[np.ndarray], values: np.ndarray, indices: np.ndarray, *, context: Context
) -> list[np.ndarray]:
    dtype, chosen, sizes = splits[0].dtype, indices.ravel(), indices.shape
    check_indices(chosen, len(splits[0]) - 1)
    results = [
        np.arange(math.prod(sizes[:axis]) + 1, dtype=dtype) * sizes[axis] for axis in range(1, len(sizes))
    ]
    for starts, lengths in zip(splits, split_levels(splits, values)):
        results.append(splits_of(lengths[chosen], dtype))
        context.check_rows(lengths[chosen].sum(), lengths)
        rows, columns = coordinates(lengths[chosen])
        chosen = starts[chosen][rows] + columns
    context.check_rows(len(chosen), values)
    return [*results[not sizes :], values[chosen]]


def histogram(
    rows: np.ndarray, values: np.ndarray, weights: np.ndarray, shape: Any, binary: bool
) -> np.ndarray:
    """Values of `shape[1]` and above are left out."""
    if values.size and values.min() < 0:
        raise Error(f"the value {values.min()} is negative, so it has no bin")
    if weights.size and weights.shape != values.shape:
        raise ShapeError(f"there are {values.size} values, but {weights.size} weights")
    counts, kept = np.zeros(shape, weights.dtype), values < shape[1]
    if binary:
        counts[rows[kept], values[kept]] = 1
    else:
        np.add.at(counts, (rows[kept], values[kept]), weights[kept] if weights.size else 1)
    return counts


@kernel("Bincount", device="cpu", dtypes=[int32, int64], const_inputs=("size",))
def count_rows(values: np.ndarray, size: int, weights: np.ndarray) -> np.ndarray:
    return histogram(np.zeros(values.shape, int64), values, weights, (1, size), False)[0]


@kernel("RaggedBincount", device="cpu", const_inputs=("size",))
def bincount(
    splits: np.ndarray, values: np.ndarray, size: int, weights: np.ndarray, *, binary_output: bool
) -> np.ndarray:
    rows, _ = coordinates(lengths_of(splits, values.size))
    return histogram(rows, values.ravel(), weights.ravel(), (len(splits) - 1, size), binary_output)
