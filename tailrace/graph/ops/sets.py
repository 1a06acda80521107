"""The last axis of a tensor as a set, a bag to be counted, or a sequence to be compared."""

from __future__ import annotations

from typing import Any

from tailrace.graph.ops.parameters import parameters_of
from tailrace.graph.ops.ragged import row_count
from tailrace.graph.ops.rules import (
    MAX_RANK,
    checked,
    expect_choice,
    expect_dtype,
    expect_rank,
    unknown_sizes,
)
from tailrace.graph.ops.sparse import extent, parts_of
from tailrace.registry import Dim, ShapeError, Spec, Specs, op
from tailrace.registry.dtypes import INDICES, INTEGERS, float32, float64, int32, string
from tailrace.registry.spec import merge_shapes

MEMBERS = INTEGERS | {string}
RESULT = ("result_indices", "result_values", "result_shape")
COUNTS = ("output_indices", "output_values", "output_dense_shape")


def _rank(*ranks: Dim) -> Dim:
    known = {rank for rank in ranks if rank is not None}
    if len(known) > 1 or not all(2 <= rank <= MAX_RANK for rank in known):
        raise ShapeError(f"the tensors must have one rank, of 2 or more, but have {sorted(known)}")
    return min(known, default=None)


def _combined(operation: str, values: Spec, *ranks: Dim) -> Specs:
    expect_choice(operation.lower(), "set_operation", "a-b", "b-a", "intersection", "union")
    return parts_of(None, _rank(*ranks), values)


@op("DenseToDenseSetOperation", types="T T", outputs=RESULT, dtypes=MEMBERS)
def dense_with_dense(set1: Spec, set2: Spec, *, set_operation: str, validate_indices: bool = True) -> Specs:
    """The difference, intersection or union of corresponding sets, each in ascending order."""
    return _combined(set_operation, set1, set1.rank, set2.rank)


@op("DenseToSparseSetOperation", types="T int64 T int64", outputs=RESULT, dtypes=MEMBERS)
def dense_with_sparse(
    set1: Spec,
    set2_indices: Spec,
    set2_values: Spec,
    set2_shape: Spec,
    *,
    set_operation: str,
    validate_indices: bool = True,
) -> Specs:
    """Like DenseToDenseSetOperation, with a sparse second operand."""
    return _combined(set_operation, set1, set1.rank, extent(set2_indices, set2_values, set2_shape)[1])


@op("SparseToSparseSetOperation", types="int64 T int64 int64 T int64", outputs=RESULT, dtypes=MEMBERS)
def sparse_with_sparse(
    set1_indices: Spec,
    set1_values: Spec,
    set1_shape: Spec,
    set2_indices: Spec,
    set2_values: Spec,
    set2_shape: Spec,
    *,
    set_operation: str,
    validate_indices: bool = True,
) -> Specs:
    """Like DenseToDenseSetOperation, with sparse operands."""
    ranks = extent(set1_indices, set1_values, set1_shape)[1], extent(set2_indices, set2_values, set2_shape)[1]
    return _combined(set_operation, set1_values, *ranks)


@op("SetSize", types="int64 T int64", outputs=("size",), dtypes=MEMBERS)
def size(set_indices: Spec, set_values: Spec, set_shape: Spec, *, validate_indices: bool = True) -> Spec:
    """The number of different values in each set."""
    _rank(extent(set_indices, set_values, set_shape)[1])
    sizes = set_shape.entries()
    return Spec(int32, checked(sizes and sizes[:-1]))


@op("EditDistance", types="int64 T int64 int64 T int64")
def edit_distance(
    hypothesis_indices: Spec,
    hypothesis_values: Spec,
    hypothesis_shape: Spec,
    truth_indices: Spec,
    truth_values: Spec,
    truth_shape: Spec,
    *,
    normalize: bool = True,
) -> Spec:
    """Levenshtein's distance between corresponding sequences, divided by the truth's length on request."""
    own = extent(hypothesis_indices, hypothesis_values, hypothesis_shape)[1]
    rank = _rank(own, extent(truth_indices, truth_values, truth_shape)[1])
    if hypothesis_shape.value is None or truth_shape.value is None:
        return Spec(float32, unknown_sizes(rank and rank - 1))
    return Spec(
        float32, checked(list(map(max, hypothesis_shape.value.tolist(), truth_shape.value.tolist()))[:-1])
    )


def _counts(rank: Dim, values: Spec, weights: Spec) -> Specs:
    expect_dtype(weights.dtype, "weights", INDICES | {float32, float64})
    if rank not in (None, 1, 2):
        raise ShapeError(f"the values must have rank 1 or 2, but have {rank}")
    if weights.size:
        merge_shapes(values.shape, weights.shape, "the shapes of values and weights")
    return parts_of(None, rank, weights)


@op("DenseCountSparseOutput", types="T output_type", outputs=COUNTS, dtypes=INDICES)
def count_dense(
    values: Spec, weights: Spec, *, minlength: int = -1, maxlength: int = -1, binary_output: bool
) -> Specs:
    """How often each number occurs in a vector or in each row, or the sum of its weights, sparsely."""
    return _counts(values.rank, values, weights)


@op("SparseCountSparseOutput", types="int64 T int64 output_type", outputs=COUNTS, dtypes=INDICES)
@parameters_of(count_dense)
def count_sparse(indices: Spec, values: Spec, dense_shape: Spec, weights: Spec, **attrs: Any) -> Specs:
    """Like DenseCountSparseOutput, for each index of a sparse tensor's first axis."""
    rank = extent(indices, values, dense_shape)[1]
    return _counts(rank and min(rank, 2), values, weights)


@op("RaggedCountSparseOutput", types="int64 T output_type", outputs=COUNTS, dtypes=INDICES)
@parameters_of(count_sparse)
def count_ragged(splits: Spec, values: Spec, weights: Spec, **attrs: Any) -> Specs:
    """Like DenseCountSparseOutput, for ragged rows."""
    row_count(splits)
    expect_rank(values, "values", 1)
    return _counts(2, values, weights)
