"""Sparse tensors, on the host."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from tailrace.kernels.arrays.indices import check_indices, coordinates_at, row_numbers
from tailrace.kernels.arrays.irregular import bag, fill_rows, sorting_order
from tailrace.kernels.arrays.ragged import Parts, histogram
from tailrace.kernels.context import Context
from tailrace.registry import Error, ShapeError, Specs, kernel
from tailrace.registry.dtypes import int64


def flat_places(indices: np.ndarray, shape: list[int]) -> np.ndarray:
    """The place of each entry in row-major order."""
    if min(shape, default=0) < 0 or math.prod(shape) >= 2**63:
        raise ShapeError(f"{shape} is not a possible shape")
    return row_numbers(np, indices, shape)


def check_order(indices: np.ndarray, places: np.ndarray) -> None:
    if (disorder := places[1:] <= places[:-1]).any():
        raise Error(f"the index {indices[1:][disorder][0].tolist()} is repeated or out of order")


def _ordered(indices: np.ndarray, values: np.ndarray) -> Parts:
    places = sorting_order(indices)
    return indices[places], values[places]


@kernel("SparseToDense", device="cpu", const_inputs=("output_shape",))
def to_dense(
    indices: np.ndarray, shape: list[int], values: np.ndarray, default: np.ndarray, *, validate_indices: bool
) -> np.ndarray:
    indices = indices if indices.ndim == 2 else indices.reshape(-1, 1)
    if indices.shape[1] != len(shape) or (values.ndim and len(values) != len(indices)):
        raise ShapeError(
            f"indices {list(indices.shape)} do not fit {values.size} value(s) in the shape {shape}"
        )
    places = flat_places(indices, shape)
    if validate_indices:
        check_order(indices, places)
    dense = np.full(math.prod(shape), default, values.dtype)
    dense[places] = values[()]
    return dense.reshape(shape)


@kernel("SparseFillEmptyRows", device="cpu")
def fill_empty_rows(
    indices: np.ndarray, values: np.ndarray, shape: np.ndarray, default: np.ndarray, *, context: Context
) -> Parts:
    context.check_rows(shape[0], indices)
    sources, rows, total, empty, places = fill_rows(indices[:, 0], count=int(shape[0]))
    filled = np.concatenate([indices, np.zeros((1, len(shape)), int64)])[sources[:total]]
    filled[:, 0] = rows[:total]
    return filled, np.concatenate([values, default[None]])[sources[:total]], empty, places


@kernel("RaggedFillEmptyRows", device="cpu")
def fill_empty_ragged_rows(
    rows: np.ndarray, values: np.ndarray, count: np.ndarray, default: np.ndarray, *, context: Context
) -> Parts:
    indices, *others = fill_empty_rows(rows[:, None], values, count[None], default, context=context)
    return indices[:, 0], *others


@kernel("SparseReshape", device="cpu")
def reshape(indices: np.ndarray, old_shape: np.ndarray, new_shape: np.ndarray) -> Parts:
    old, new = old_shape.tolist(), new_shape.tolist()
    if new.count(-1) == 1 and (others := -math.prod(new)):
        new[new.index(-1)] = math.prod(old) // others
    if min(new, default=0) < 0 or math.prod(new) != math.prod(old):
        raise ShapeError(f"a sparse tensor of the shape {old} cannot take the shape {new_shape.tolist()}")
    if new == old:
        return indices, old_shape
    return coordinates_at(flat_places(indices, old), new), np.array(new, int64)


@kernel("SparseReorder", device="cpu")
def reorder(indices: np.ndarray, values: np.ndarray, shape: np.ndarray) -> Parts:
    return _ordered(indices, values)


@kernel("SparseConcat", device="cpu")
def concat(
    indices: list[np.ndarray], values: list[np.ndarray], shapes: list[np.ndarray], *, concat_dim: int
) -> Parts:
    along = np.zeros_like(shapes[0])
    if not -len(along) <= concat_dim < len(along):
        raise ShapeError(f"concat_dim {concat_dim} is out of range for {len(along)} dimensions")
    along[concat_dim] = 1
    across, reached, moved = shapes[0] * (1 - along), 0 * along, []
    for part, shape in zip(indices, shapes):
        if len(shape) != len(along) or (shape * (1 - along) != across).any():
            raise ShapeError(f"the shapes {shapes[0].tolist()} and {shape.tolist()} differ across the axis")
        moved.append(part + reached)
        reached = reached + shape * along
    return *_ordered(np.concatenate(moved), np.concatenate(values)), across + reached


@kernel("SparseSlice", device="cpu")
def slice_(
    indices: np.ndarray, values: np.ndarray, shape: np.ndarray, start: np.ndarray, size: np.ndarray
) -> Parts:
    if (start < 0).any() or (size < 0).any():
        raise ShapeError(f"start={start.tolist()} and size={size.tolist()} must not be negative")
    moved = indices - start
    kept = ((moved >= 0) & (moved < size)).all(1)
    return moved[kept], values[kept], np.minimum(size, np.maximum(shape - start, 0))


@kernel("SparseSplit", device="cpu")
def split(
    axis: np.ndarray, indices: np.ndarray, values: np.ndarray, shape: np.ndarray, *, num_split: int
) -> Parts:
    if not -len(shape) <= axis < len(shape) or num_split > shape[axis]:
        raise ShapeError(f"axis {axis} of the shape {shape.tolist()} cannot be cut into {num_split} parts")
    check_indices(indices[:, axis], shape[axis])
    each, spare = divmod(shape[axis], num_split)
    parts = []
    for part in range(num_split):
        start, size = np.zeros_like(shape), shape.copy()
        start[axis], size[axis] = part * each + min(part, spare), each + (part < spare)
        parts.append(slice_(indices, values, shape, start, size))
    return tuple(x for column in zip(*parts) for x in column)


@kernel("SparseTensorDenseMatMul", device="cpu", const_inputs=("a_shape",))
def matmul(
    indices: np.ndarray,
    values: np.ndarray,
    shape: list[int],
    b: np.ndarray,
    *,
    adjoint_a: bool,
    adjoint_b: bool,
) -> np.ndarray:
    flat_places(indices, shape)
    targets, rows = indices.T[:: -1 if adjoint_a else 1]
    weights, table = values.conj() if adjoint_a else values, b.T.conj() if adjoint_b else b
    product = bag(table, rows, targets, [weights], count=shape[adjoint_a], kind="Sum", ordered=False)
    return product.astype(values.dtype, copy=False)


@kernel("SparseBincount", device="cpu", const_inputs=("dense_shape", "size"))
def bincount(
    indices: np.ndarray,
    values: np.ndarray,
    shape: list[int],
    size: int,
    weights: np.ndarray,
    *,
    binary_output: bool,
    specs: Specs,
) -> np.ndarray:
    rows, count = (indices[:, 0], shape[0]) if len(shape) == 2 else (np.zeros(len(values), int64), 1)
    check_indices(rows, count)
    return histogram(rows, values, weights, (count, size), binary_output).reshape(specs[0].dims)


def _segments(
    kind: str,
    data: np.ndarray,
    indices: np.ndarray,
    ids: np.ndarray,
    count: int | None = None,
    *,
    context: Context,
) -> np.ndarray:
    if count is None:
        count = max(int(ids[-1]) + 1, 0) if ids.size else 0
    context.check_rows(count, data)
    table = data.reshape(len(data), math.prod(data.shape[1:]))
    sums = bag(table, indices, ids, [], count=count, kind=kind, ordered=True)
    return sums.astype(data.dtype, copy=False).reshape(count, *data.shape[1:])


for _kind in ("Sum", "Mean", "SqrtN"):
    kernel(f"SparseSegment{_kind}", device="cpu")(partial(_segments, _kind))
    kernel(f"SparseSegment{_kind}WithNumSegments", device="cpu", const_inputs=("num_segments",))(
        partial(_segments, _kind)
    )
