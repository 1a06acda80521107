"""Arithmetic on sparse tensors."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from tailrace.graph.apply import apply, constant
from tailrace.graph.apply import raw_ops as ops
from tailrace.graph.node import Tensor
from tailrace.graph.ops.arithmetic import cast, widen
from tailrace.graph.ops.irregular import column, flat, places_in, required, rows_at, scattered, true_places
from tailrace.graph.ops.primitives import concat, counted, filled, reshape, transpose, window, zeros
from tailrace.graph.ops.rules import axis_index, checked, dims_of, expect_dtype, expect_rank, integers
from tailrace.graph.ops.sparse import PARTS, extent, parts_of
from tailrace.registry import Dim, ShapeError, Spec, Specs, lowering, op
from tailrace.registry.dtypes import COMPLEX, FLOATS, HALVES, NUMBERS, REALS, bool_, int64
from tailrace.registry.spec import merge_shapes

ONE, TWO = "int64 T int64", "int64 T int64 int64 T int64"
SCATTERED = REALS - HALVES  # the dtypes that the native _Scatter can combine


def _common_rank(*parts: Spec) -> Dim:
    ranks = merge_shapes(extent(*parts[:3])[1:], extent(*parts[3:])[1:], "the ranks")
    return ranks[0] if ranks else None


@op("SparseAdd", types=f"{TWO} Treal", outputs=("sum_indices", "sum_values", "sum_shape"), dtypes=NUMBERS)
def add(
    a_indices: Spec,
    a_values: Spec,
    a_shape: Spec,
    b_indices: Spec,
    b_values: Spec,
    b_shape: Spec,
    thresh: Spec,
) -> Specs:
    """The sum. Where both have an entry, it is left out if its magnitude is below `thresh`."""
    expect_rank(thresh, "thresh", 0)
    return parts_of(None, _common_rank(a_indices, a_values, a_shape, b_indices, b_values, b_shape), a_values)


@op("SparseSparseMaximum", types=TWO, outputs=PARTS[:2], dtypes=REALS)
@op("SparseSparseMinimum", types=TWO, outputs=PARTS[:2], dtypes=REALS)
def extreme(
    a_indices: Spec, a_values: Spec, a_shape: Spec, b_indices: Spec, b_values: Spec, b_shape: Spec
) -> Specs:
    """An entry wherever either has one, with zero for the other's if it has none."""
    rank = _common_rank(a_indices, a_values, a_shape, b_indices, b_values, b_shape)
    return parts_of(None, rank, a_values)[:2]


def _aligned(*parts: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """The coordinates of either's entries in order, each one's values there, and its entries' places."""
    (a, a_values, shape, b, b_values, other), rank = parts, int(parts[2].size)
    shape = required(shape, ops.Equal(shape, reshape(other, (rank,))), "the shapes differ, at the size {}")
    every = apply("_InRange", concat([reshape(x, (x.shape[0], rank)) for x in (a, b)], 0), 0, shape - 1)
    ordered = rows_at(every, order := apply("_Order", every))
    firsts, numbers, total = apply("_Distinct", ordered)
    count, places = counted(total, order.size), scattered(zeros(int64, order.shape), order, numbers)
    sides = [window(places, 0, 0, a.shape[0]), window(places, 0, a.shape[0], b.shape[0])]
    values = [scattered(zeros(x.dtype, (count,)), at, x, "Sum") for x, at in zip((a_values, b_values), sides)]
    return rows_at(ordered, window(firsts, 0, 0, count)), values, sides


@lowering("SparseAdd")
def _add(*inputs: Tensor) -> tuple[Tensor, ...] | None:
    if inputs[1].dtype not in SCATTERED or inputs[1].dtype.kind == "u" or inputs[6].dtype != inputs[1].dtype:
        return None
    indices, (a, b), sides = _aligned(*inputs[:6])
    lacks = [scattered(filled(True, bool_, a.shape), at, zeros(bool_, at.shape)) for at in sides]
    kept = true_places(lacks[0] | lacks[1] | (abs(a + b) >= inputs[6]))
    return rows_at(indices, kept), rows_at(a + b, kept), inputs[2]


def _extreme(choice: str, *inputs: Tensor) -> tuple[Tensor, Tensor] | None:
    if inputs[1].dtype not in SCATTERED:
        return None
    indices, values, _ = _aligned(*inputs)
    return indices, apply(choice, *values)


for _choice in ("Maximum", "Minimum"):
    lowering(f"SparseSparse{_choice}")(partial(_extreme, _choice))


@op("SparseTensorDenseAdd", types="Tindices T Tindices T", dtypes=NUMBERS)
def add_to_dense(a_indices: Spec, a_values: Spec, a_shape: Spec, b: Spec) -> Spec:
    """The dense sum of a sparse tensor and a dense one of its shape."""
    expect_dtype(a_indices.dtype, "a_indices")
    extent(a_indices, a_values, a_shape)
    return Spec(b.dtype, b.shape)


@lowering("SparseTensorDenseAdd")
def _add_to_dense(indices: Tensor, values: Tensor, shape: Tensor, b: Tensor) -> Tensor | None:
    if b.dtype not in SCATTERED or shape.size != len(b.shape) or not b.shape:
        return None
    sizes = constant(list(b.shape), shape.dtype)
    shape = required(shape, ops.Equal(shape, sizes), "the shapes must be equal, but differ at the size {}")
    inside = apply("_InRange", reshape(indices, (indices.shape[0], len(b.shape))), 0, shape - 1)
    return reshape(scattered(flat(b), places_in(inside, b.shape), values, "Sum"), b.shape)


@op("SparseDenseCwiseAdd", types=f"{ONE} T", dtypes=NUMBERS)
@op("SparseDenseCwiseMul", types=f"{ONE} T", dtypes=NUMBERS)
@op("SparseDenseCwiseDiv", types=f"{ONE} T", dtypes=NUMBERS)
def with_dense(sp_indices: Spec, sp_values: Spec, sp_shape: Spec, dense: Spec) -> Spec:
    """Each value, combined with the element at its place in a dense tensor that is broadcast."""
    return Spec(dense.dtype, extent(sp_indices, sp_values, sp_shape)[:1])


def _with_dense(
    combination: str, indices: Tensor, values: Tensor, shape: Tensor, dense: Tensor
) -> Tensor | None:
    rank = int(shape.size)
    if not len(dense.shape) <= rank > 0:
        return None
    padded = (*[1] * (rank - len(dense.shape)), *dense.shape)
    sizes = constant(list(padded), int64)
    fits = ops.Equal(sizes, 1) | ops.Equal(sizes, shape)
    shape = required(shape, fits, "the dense tensor does not broadcast to the size {}")
    inside = apply("_InRange", reshape(indices, (indices.shape[0], rank)), 0, shape - 1)
    others = rows_at(flat(dense), places_in(ops.Minimum(inside, sizes - 1), padded))
    return apply(combination, reshape(values, others.shape), others)


for _name, _combination in {"Add": "AddV2", "Mul": "Mul", "Div": "Div"}.items():
    lowering(f"SparseDenseCwise{_name}")(partial(_with_dense, _combination))


@op("SparseSoftmax", types=ONE, dtypes=FLOATS)
def softmax(sp_indices: Spec, sp_values: Spec, sp_shape: Spec) -> Spec:
    """The softmax of the entries along the last axis, in row-major order."""
    entries, rank = extent(sp_indices, sp_values, sp_shape)
    if rank in (0, 1):
        raise ShapeError("the sparse tensor must have rank 2 or more")
    return Spec(sp_values.dtype, (entries,))


@lowering("SparseSoftmax")
def _softmax(indices: Tensor, values: Tensor, shape: Tensor) -> Tensor:
    rank = int(shape.size)
    indices = apply("_InRange", reshape(indices, (indices.shape[0], rank)), 0, shape - 1)
    order = apply("_Order", indices)
    _, rows, _ = apply("_Distinct", window(rows_at(indices, order), 1, 0, rank - 1))
    x = widen(rows_at(values, order))
    powers = ops.Exp(x - rows_at(scattered(filled(-math.inf, x.dtype, x.shape), rows, x, "Max"), rows))
    sums = scattered(zeros(x.dtype, x.shape), rows, powers, "Sum")
    return cast(powers / rows_at(sums, rows), values.dtype)


@op("SparseReduceSum", types=f"{ONE} int32", dtypes=NUMBERS)
@op("SparseReduceMax", types=f"{ONE} int32", dtypes=REALS)
def reduce(
    input_indices: Spec,
    input_values: Spec,
    input_shape: Spec,
    reduction_axes: Spec,
    *,
    keep_dims: bool = False,
) -> Spec:
    """Reduces the entries along axes to a dense tensor, which is zero where there are none."""
    extent(input_indices, input_values, input_shape)
    sizes, axes = input_shape.entries(), integers(reduction_axes, "reduction_axes", 0)
    if sizes is None or axes is None or None in axes:
        return Spec(input_values.dtype, None)
    reduced = {axis_index(axis, len(sizes)) for axis in axes}
    kept = [1 if i in reduced else n for i, n in enumerate(sizes) if keep_dims or i not in reduced]
    return Spec(input_values.dtype, checked(kept))


def _reduce(
    kind: str, indices: Tensor, values: Tensor, shape: list[int], axes: Any, *, specs: Specs
) -> Tensor | None:
    if values.dtype not in SCATTERED or not shape:
        return None
    reduced = {axis % len(shape) for axis in (axes if isinstance(axes, list) else [axes])}
    inside = apply(
        "_InRange", reshape(indices, (indices.shape[0], len(shape))), 0, constant(shape, int64) - 1
    )
    kept = [1 if axis in reduced else n for axis, n in enumerate(shape)]
    places = places_in(ops.Minimum(inside, constant(kept, int64) - 1), kept)
    start = zeros(values.dtype, (math.prod(kept),))
    start = start if kind == "Sum" else scattered(start, places, values)
    return reshape(scattered(start, places, values, kind), specs[0].dims)


for _kind in ("Sum", "Max"):
    lowering(f"SparseReduce{_kind}", const_inputs=("input_shape", "reduction_axes"))(partial(_reduce, _kind))


@op("SparseReduceSumSparse", types=f"{ONE} int32", outputs=PARTS, dtypes=NUMBERS)
@op("SparseReduceMaxSparse", types=f"{ONE} int32", outputs=PARTS, dtypes=REALS)
def reduce_to_sparse(
    input_indices: Spec,
    input_values: Spec,
    input_shape: Spec,
    reduction_axes: Spec,
    *,
    keep_dims: bool = False,
) -> Specs:
    """Like the op without Sparse at its end, but gives a sparse tensor."""
    shape = Spec(int64, input_shape.shape)  # its sizes need not fit in memory
    rank = reduce(input_indices, input_values, shape, reduction_axes, keep_dims=keep_dims).rank
    return parts_of(None, rank, input_values)


@op("SparseTensorDenseMatMul", types="Tindices T int64 T", outputs=("product",), dtypes=NUMBERS)
def matmul(
    a_indices: Spec,
    a_values: Spec,
    a_shape: Spec,
    b: Spec,
    *,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
) -> Spec:
    """A sparse matrix times a dense one."""
    expect_dtype(a_indices.dtype, "a_indices")
    merge_shapes(extent(a_indices, a_values, a_shape)[1:], (2,), "the ranks of the matrices")
    expect_rank(b, "b", 2)
    rows, inner = (a_shape.entries() or [None, None])[:: -1 if adjoint_a else 1]
    depth, columns = dims_of(b, 2)[:: -1 if adjoint_b else 1]
    merge_shapes((inner,), (depth,), "the inner sizes")
    return Spec(b.dtype, checked((rows, columns)))


@lowering("SparseTensorDenseMatMul", const_inputs=("a_shape",))
def _matmul(
    indices: Tensor,
    values: Tensor,
    shape: list[int],
    b: Tensor,
    *,
    adjoint_a: bool,
    adjoint_b: bool,
    specs: Specs,
) -> Tensor | None:
    if b.dtype in COMPLEX:
        return None
    count, table = specs[0].dims[0], transpose(b, (1, 0)) if adjoint_b else b
    ids, picks = column(indices, int(adjoint_a)), column(indices, int(not adjoint_a))
    ids = apply("_InRange", cast(ids, int64), 0, count - 1)
    return cast(apply("_Bag", table, picks, ids, [values], count=count, kind="Sum", ordered=False), b.dtype)
