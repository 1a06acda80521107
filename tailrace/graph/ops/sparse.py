"""Sparse tensors: rows of coordinates, a value for each, and the shape that they lie in."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tailrace.graph.apply import apply, constant
from tailrace.graph.apply import raw_ops as ops
from tailrace.graph.node import Tensor
from tailrace.graph.ops import primitives
from tailrace.graph.ops.arithmetic import cast
from tailrace.graph.ops.irregular import (
    ascending,
    column,
    coordinates_at,
    places_in,
    required,
    rows_at,
    scattered,
    stacked,
    true_places,
)
from tailrace.graph.ops.primitives import broadcast, zeros
from tailrace.graph.ops.ragged import fill_rows
from tailrace.graph.ops.rules import (
    MAX_RANK,
    checked,
    dims_of,
    expect_parts,
    expect_rank,
    integers,
    total,
)
from tailrace.registry import Dim, ShapeError, Spec, Specs, lowering, op
from tailrace.registry.dtypes import bool_, int64
from tailrace.registry.sizes import Int, indicator, same, sym_max
from tailrace.registry.spec import merge_shapes

PARTS = ("output_indices", "output_values", "output_shape")


def extent(indices: Spec, values: Spec | None, shape: Spec) -> tuple[Dim, Dim]:
    """The number of entries and the rank, on which the three parts must agree."""
    expect_rank(indices, "the indices", 2)
    expect_rank(shape, "the shape", 1)
    entries, rank = dims_of(indices, 2)
    if values is not None:
        (entries,) = merge_shapes((entries,), values.shape, "the numbers of indices and of values") or (None,)
    (rank,) = merge_shapes((rank,), shape.shape, "the ranks of the indices and of the shape") or (None,)
    return entries, rank


def dense_shape_of(rows: Dim, rank: Dim) -> Spec:
    """The shape of a sparse tensor, of which only the first size may be known ahead."""
    if rank is None or not 0 < rank <= MAX_RANK:
        return Spec(int64, (rank,))
    return Spec.of_entries(int64, np.array([rows, *[None] * (rank - 1)], object))


def parts_of(entries: Dim, rank: Dim, values: Spec) -> list[Spec]:
    return [Spec(int64, (entries, rank)), Spec(values.dtype, (entries,)), Spec(int64, (rank,))]


@op("SparseToDense", types="Tindices Tindices T T", outputs=("dense",))
def to_dense(
    sparse_indices: Spec,
    output_shape: Spec,
    sparse_values: Spec,
    default_value: Spec,
    *,
    validate_indices: bool = True,
) -> Spec:
    """The dense tensor. With `validate_indices`, the indices must be in order and distinct."""
    expect_rank(sparse_indices, "sparse_indices", 0, 2)
    expect_rank(sparse_values, "sparse_values", 0, 1)
    expect_rank(default_value, "default_value", 0)
    shape = integers(output_shape, "output_shape")
    if sparse_indices.shape is not None:
        entries, rank = (*sparse_indices.shape, 1, 1)[:2]
        merge_shapes((rank,), output_shape.shape, "the ranks of the indices and of the shape")
        merge_shapes((entries,), sparse_values.shape or None, "the numbers of indices and of values")
    return Spec(sparse_values.dtype, checked(shape))


@lowering("SparseToDense", const_inputs=("output_shape",))
def _to_dense(
    indices: Tensor,
    shape: list[int],
    values: Tensor,
    default: Tensor,
    *,
    validate_indices: bool,
    specs: Specs,
) -> Tensor:
    entries, sizes = (*indices.shape, 1)[0], specs[0].dims
    places = places_in(primitives.reshape(indices, (entries, len(shape))), sizes)
    if validate_indices:
        places = ascending(places, "the index of element {} is repeated or out of order", strictly=True)
    updates = values if values.shape else broadcast(values, (entries,))
    return primitives.reshape(scattered(broadcast(default, (math.prod(sizes),)), places, updates), sizes)


@op(
    "SparseFillEmptyRows",
    types="int64 T int64 T",
    outputs=(*PARTS[:2], "empty_row_indicator", "reverse_index_map"),
)
def fill_empty_rows(indices: Spec, values: Spec, dense_shape: Spec, default_value: Spec) -> Specs:
    """Gives each empty row one entry, `default_value`. Says which rows, and where each old entry went."""
    expect_rank(default_value, "default_value", 0)
    entries, rank = extent(indices, values, dense_shape)
    if rank == 0:
        raise ShapeError("a sparse scalar has no rows")
    rows = checked((dense_shape.entries() or [None])[:1])
    return [*parts_of(None, rank, values)[:2], Spec(bool_, rows), Spec(int64, (entries,))]


@lowering("SparseFillEmptyRows", const_inputs=("dense_shape",))
def _fill_empty_rows(
    indices: Tensor, values: Tensor, shape: list[int], default: Tensor, *, specs: Specs
) -> Any:
    return fill_rows(indices, values, specs[2].size, default)


@op("SparseReshape", types="int64 int64 int64", outputs=("output_indices", "output_shape"))
def reshape(input_indices: Spec, input_shape: Spec, new_shape: Spec) -> Specs:
    """The coordinates of the same entries in another shape. One size may be -1."""
    entries, _ = extent(input_indices, None, input_shape)
    expect_rank(new_shape, "new_shape", 1)
    (rank,), old, new = dims_of(new_shape, 1), input_shape.known, new_shape.known
    sizes = None if old is None or new is None else _resolved(old.tolist(), new.tolist())
    shape = Spec(int64, (rank,)) if sizes is None else Spec.of_entries(int64, np.array(sizes, object))
    return Spec(int64, (entries, rank)), shape


def _resolved(old: list[Int], new: list[Int]) -> list[Int]:
    """The new shape without its -1. The data may decide which size that is."""
    if any(n < 0 for n in old) or math.prod(old) >= 2**63 - 1:
        raise ShapeError(f"{old} is not a possible shape")
    is_open = [0 if any(same(n, m) for m in old) else indicator(n == -1) for n in new]
    given = [n + 2 * mark for n, mark in zip(new, is_open)]
    total, others = math.prod(old), math.prod(given)
    if not (any(n < 0 for n in given) or sum(is_open) > 1 or others < sum(is_open)):
        sizes = [n if same(mark, 0) else n + mark * (total // others - 1) for n, mark in zip(given, is_open)]
        if math.prod(sizes) == total:
            return sizes
    raise ShapeError(f"a sparse tensor of the shape {old} cannot take the shape {new}")


@lowering("SparseReshape", const_inputs=("input_shape", "new_shape"))
def _reshape(
    indices: Tensor, old: list[int], asked: list[int], *, specs: Specs
) -> tuple[Tensor, Tensor] | None:
    """Like TensorFlow, it checks no index if the shape stays."""
    new = specs[1].known.tolist()
    if same(old, new):
        return indices, constant(new, int64)
    if not (old and new):
        return None
    places = zeros(int64, indices.shape[:1])
    for axis, n in enumerate(old):
        places = places * n + column(indices, axis)
    moved = stacked(coordinates_at(places, [sym_max(n, 1) for n in new]))
    if len(old) == len(new) and not same(stays := math.prod(indicator(a == b) for a, b in zip(old, new)), 0):
        moved = ops.SelectV2(constant(stays, bool_), indices, moved)
    return moved, constant(new, int64)


@op("SparseReorder", types="int64 T int64", outputs=PARTS[:2])
def reorder(input_indices: Spec, input_values: Spec, input_shape: Spec) -> Specs:
    """The entries in row-major order."""
    return parts_of(*extent(input_indices, input_values, input_shape), input_values)[:2]


@lowering("SparseReorder")
def _reorder(indices: Tensor, values: Tensor, shape: Any = None) -> tuple[Tensor, Tensor]:
    order = apply("_Order", indices)
    return rows_at(indices, order), rows_at(values, order)


@op("SparseConcat", types="N*int64 N*T N*int64", outputs=PARTS)
def concat(indices: Specs, values: Specs, shapes: Specs, *, concat_dim: int) -> Specs:
    """Joins sparse tensors along an axis."""
    if not indices:
        raise ShapeError("there is nothing to join")
    entries, ranks = zip(*map(extent, indices, values, shapes))
    return parts_of(total(entries), ranks[0], values[0])


@lowering("SparseConcat")
def _concat(indices: list[Tensor], values: list[Tensor], shapes: list[Tensor], *, concat_dim: int) -> Any:
    rank = int(shapes[0].size)
    if not -rank <= concat_dim < rank or any(shape.size != rank for shape in shapes):
        return None
    along = constant(np.arange(rank) == concat_dim % rank)
    indices = [primitives.reshape(x, (x.shape[0], rank)) for x in indices]
    whole, moved = shapes[0], [indices[0]]
    for part, shape in zip(indices[1:], shapes[1:]):
        whole = required(
            whole, along | ops.Equal(shape, whole), "the shapes differ across the axis, at the size {}"
        )
        moved.append(part + ops.SelectV2(along, whole, 0))
        whole += ops.SelectV2(along, shape, 0)
    return *_reorder(primitives.concat(moved, 0), primitives.concat(values, 0)), whole


@op("SparseSlice", types="int64 T int64 int64 int64", outputs=PARTS)
def slice_(indices: Spec, values: Spec, shape: Spec, start: Spec, size: Spec) -> Specs:
    """The entries in a block, which is clipped to the shape."""
    for bound in (start, size):
        merge_shapes(shape.shape, bound.shape, "the lengths of shape, start and size")
    return parts_of(None, extent(indices, values, shape)[1], values)


@lowering("SparseSlice")
def _slice(indices: Tensor, values: Tensor, shape: Tensor, start: Tensor, size: Tensor) -> tuple[Tensor, ...]:
    start, size = (
        required(x, x >= 0, "start and size must not be negative, but hold {}") for x in (start, size)
    )
    moved = indices - start
    kept = true_places(primitives.reduce((moved >= 0) & (moved < size), "All", [1]))
    return rows_at(moved, kept), rows_at(values, kept), ops.Minimum(size, ops.Maximum(shape - start, 0))


@op("SparseSplit", types="int64 int64 T int64", outputs=[f"*{name}" for name in PARTS])
def split(split_dim: Spec, indices: Spec, values: Spec, shape: Spec, *, num_split: int) -> Specs:
    """Cuts along an axis into parts, of which the first are one longer if it does not divide evenly."""
    expect_rank(split_dim, "split_dim", 0)
    expect_parts(num_split, "num_split")
    return [
        part for part in parts_of(None, extent(indices, values, shape)[1], values) for _ in range(num_split)
    ]


@lowering("SparseSplit", const_inputs=("split_dim",))
def _split(
    axis: int, indices: Tensor, values: Tensor, shape: Tensor, *, num_split: int
) -> list[Tensor] | None:
    rank = int(shape.size)
    if not -rank <= axis < rank:
        return None
    length, along = primitives.entry(shape, axis % rank), constant(np.arange(rank) == axis % rank)
    length = required(length, length >= num_split, f"a size of {{}} cannot be cut into {num_split} parts")
    indices = primitives.reshape(indices, (indices.shape[0], rank))
    indices = required(indices, ~along | (indices >= 0) & (indices < length), "index {} is out of range")
    each, spare, parts = length // num_split, length % num_split, []
    for part in range(num_split):
        start, size = part * each + ops.Minimum(spare, part), each + cast(spare > part, int64)
        parts.append(
            _slice(indices, values, shape, ops.SelectV2(along, start, 0), ops.SelectV2(along, size, shape))
        )
    return [x for same_parts in zip(*parts) for x in same_parts]
