"""Array kernels that take the last axis of a tensor as a set, a bag or a sequence, on the host."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from tailrace.kernels.arrays.indices import check_indices, coordinates_at, run_starts
from tailrace.kernels.arrays.ragged import Parts, coordinates, lengths_of
from tailrace.kernels.arrays.sparse import check_order, flat_places
from tailrace.registry import Error, ShapeError, Specs, kernel
from tailrace.registry.dtypes import float32, int32, int64

OPERATIONS = {"a-b": [1], "b-a": [2], "intersection": [3], "union": [1, 2, 3]}  # the sides kept, as bits


class Groups(NamedTuple):
    """Values, and the flat place of each in all axes but the last."""

    places: np.ndarray
    values: np.ndarray
    shape: list[int]

    @classmethod
    def of_dense(cls, x: np.ndarray) -> Groups:
        return cls(np.arange(x.size, dtype=int64) // max(x.shape[-1], 1), x.ravel(), list(x.shape[:-1]))

    @classmethod
    def of_sparse(cls, parts: Parts, validate: bool) -> Groups:
        indices, values, shape = parts
        sizes = np.asarray(shape).tolist()
        if validate:
            check_order(indices, flat_places(indices, sizes))
        return cls(flat_places(indices[:, :-1], sizes[:-1]), values, sizes[:-1])


def _distinct(places: np.ndarray, values: np.ndarray) -> Parts:
    """The different pairs in ascending order, as places and values, and the pair that each given one is."""
    members, codes = np.unique(values, return_inverse=True)
    order = np.lexsort([codes, places])
    starts = run_starts(np, places[order]) | run_starts(np, codes[order])
    numbers = np.empty(len(order), int64)
    numbers[order] = starts.cumsum() - 1
    return places[order[starts]], members[codes[order[starts]]], numbers


def _combine(a: Groups, b: Groups, operation: str) -> Parts:
    if a.shape != b.shape:
        raise ShapeError(f"the sets lie in the shapes {a.shape} and {b.shape}, which must be equal")
    places, values, numbers = _distinct(
        np.concatenate([a.places, b.places]), np.concatenate([a.values, b.values])
    )
    sides = np.zeros(len(places), int32)
    sides[numbers[: len(a.places)]] |= 1
    sides[numbers[len(a.places) :]] |= 2
    kept = np.isin(sides, OPERATIONS[operation.lower()])
    _, columns = coordinates(np.unique(places[kept], return_counts=True)[1])
    indices = np.column_stack([coordinates_at(places[kept], a.shape), columns])
    return indices, values[kept], np.array([*a.shape, columns.max(initial=-1) + 1], int64)


@kernel("DenseToDenseSetOperation", device="cpu")
def dense_with_dense(a: np.ndarray, b: np.ndarray, *, set_operation: str) -> Parts:
    return _combine(Groups.of_dense(a), Groups.of_dense(b), set_operation)


@kernel("DenseToSparseSetOperation", device="cpu")
def dense_with_sparse(a: np.ndarray, *b: Any, set_operation: str, validate_indices: bool) -> Parts:
    return _combine(Groups.of_dense(a), Groups.of_sparse(b, validate_indices), set_operation)


@kernel("SparseToSparseSetOperation", device="cpu")
def sparse_with_sparse(*parts: Any, set_operation: str, validate_indices: bool) -> Parts:
    a, b = (Groups.of_sparse(side, validate_indices) for side in (parts[:3], parts[3:]))
    return _combine(a, b, set_operation)


@kernel("SetSize", device="cpu", const_inputs=("set_shape",))
def size(*parts: Any, validate_indices: bool) -> np.ndarray:
    sets = Groups.of_sparse(parts, validate_indices)
    places, _, _ = _distinct(sets.places, sets.values)
    return np.bincount(places, minlength=math.prod(sets.shape)).astype(int32).reshape(sets.shape)


def _levenshtein(a: np.ndarray, b: np.ndarray) -> int:
    steps = row = np.arange(len(b) + 1)
    for item in a.reshape(-1, 1):
        row = np.concatenate([row[:1] + 1, np.minimum(row[1:] + 1, row[:-1] + (b != item))])
        row = np.minimum.accumulate(row - steps) + steps  # the insertions
    return int(row[-1])


@kernel("EditDistance", device="cpu", const_inputs=("hypothesis_shape", "truth_shape"))
def edit_distance(*parts: Any, normalize: bool, specs: Specs) -> np.ndarray:
    distances = np.zeros(shape := specs[0].dims, float32)
    pairs: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side in (0, 1):
        for entry, place in enumerate(flat_places(parts[3 * side][:, :-1], list(shape)).tolist()):
            pairs[place][side].append(entry)
    for place, (guess, truth) in pairs.items():
        distance = np.float32(_levenshtein(parts[1][guess], parts[4][truth]))
        distances.flat[place] = distance / np.float32(len(truth)) if normalize else distance
    return distances


def _count(
    rows: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    batch: list[int],
    minlength: int,
    maxlength: int,
    binary_output: bool,
) -> Parts:
    """`batch` holds the number of rows, unless the values are a single bag."""
    if values.size and values.min() < 0:
        raise Error(f"the value {values.min()} is negative, so it has no bin")
    kept = values < maxlength if maxlength >= 0 else values >= 0
    rows, bins, numbers = _distinct(rows[kept], values[kept].astype(int64))
    counts = np.full(len(bins), binary_output, weights.dtype)
    if not binary_output:
        np.add.at(counts, numbers, weights.ravel()[kept] if weights.size else 1)
    width = maxlength if maxlength >= 0 else max(bins.max(initial=0) + 1, minlength)
    return np.column_stack([rows, bins] if batch else [bins]), counts, np.array([*batch, width], int64)


@kernel("DenseCountSparseOutput", device="cpu")
def count_dense(values: np.ndarray, weights: np.ndarray, **attrs: Any) -> Parts:
    rows, items, batch = Groups.of_dense(values)
    return _count(rows, items, weights, batch, **attrs)


@kernel("SparseCountSparseOutput", device="cpu")
def count_sparse(
    indices: np.ndarray, values: np.ndarray, shape: np.ndarray, weights: np.ndarray, **attrs: Any
) -> Parts:
    for column, length in zip(indices.T, shape):
        check_indices(column, length)
    return _count(indices[:, 0] * (len(shape) > 1), values, weights, shape[:-1][:1].tolist(), **attrs)


@kernel("RaggedCountSparseOutput", device="cpu")
def count_ragged(splits: np.ndarray, values: np.ndarray, weights: np.ndarray, **attrs: Any) -> Parts:
    return _count(
        coordinates(lengths_of(splits, len(values)))[0], values, weights, [len(splits) - 1], **attrs
    )
