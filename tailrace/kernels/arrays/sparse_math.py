"""Array kernels for arithmetic on sparse tensors, on the host."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from tailrace.kernels.arrays.elementwise import math_of
from tailrace.kernels.arrays.indices import coordinates_at, run_starts
from tailrace.kernels.arrays.ragged import Parts
from tailrace.kernels.arrays.segments import reduce_segments
from tailrace.kernels.arrays.sparse import flat_places
from tailrace.registry import ShapeError, Specs, kernel
from tailrace.registry.dtypes import INTEGERS, int64, widened


def _expect_same(shape: list[int], other: list[int]) -> None:
    if shape != other:
        raise ShapeError(f"the shapes {shape} and {other} must be equal")


def _aligned(*parts: np.ndarray) -> Parts:
    """The places of either tensor's entries, each one's values there, and where both have an entry."""
    _expect_same(shape := parts[2].tolist(), parts[5].tolist())
    own = flat_places(parts[0], shape), flat_places(parts[3], shape)
    places = np.union1d(*own)
    values, present = np.zeros((2, len(places)), parts[1].dtype), np.zeros((2, len(places)), bool)
    for side in (0, 1):
        at = places.searchsorted(own[side])
        np.add.at(values[side], at, parts[3 * side + 1])
        present[side, at] = True
    return coordinates_at(places, shape), values[0], values[1], present[0] & present[1]


@kernel("SparseAdd", device="cpu")
def add(*inputs: np.ndarray) -> Parts:
    indices, a, b, both = _aligned(*inputs[:6])
    kept = ~both | (abs(sums := a + b) >= inputs[6])
    return indices[kept], sums[kept], inputs[2]


def _extreme(choose: Any, *inputs: np.ndarray) -> Parts:
    indices, a, b, _ = _aligned(*inputs)
    return indices, choose(a, b)


kernel("SparseSparseMaximum", device="cpu")(partial(_extreme, np.maximum))
kernel("SparseSparseMinimum", device="cpu")(partial(_extreme, np.minimum))


@kernel("SparseTensorDenseAdd", device="cpu")
def add_to_dense(indices: np.ndarray, values: np.ndarray, shape: np.ndarray, dense: np.ndarray) -> np.ndarray:
    _expect_same(shape.tolist(), list(dense.shape))
    sums = dense.flatten()
    np.add.at(sums, flat_places(indices, shape.tolist()), values)
    return sums.reshape(dense.shape)


def _with_dense(
    combine: Any, indices: np.ndarray, values: np.ndarray, shape: np.ndarray, dense: np.ndarray
) -> Any:
    sizes = shape.tolist()
    if dense.ndim > len(sizes) or any(n not in (1, size) for n, size in zip(dense.shape[::-1], sizes[::-1])):
        raise ShapeError(f"the shape {list(dense.shape)} does not broadcast to {sizes}")
    flat_places(indices, sizes)
    columns = indices.T[len(sizes) - dense.ndim :]
    return combine(values, dense[tuple(column if n > 1 else 0 for column, n in zip(columns, dense.shape))])


def _divide(a: np.ndarray, b: Any) -> np.ndarray:
    return math_of(np).quotient(a, np.broadcast_to(b, a.shape)) if a.dtype in INTEGERS else a / b


for _name, _combine in {"Add": np.add, "Mul": np.multiply, "Div": _divide}.items():
    kernel(f"SparseDenseCwise{_name}", device="cpu")(partial(_with_dense, _combine))


@kernel("SparseSoftmax", device="cpu")
def softmax(indices: np.ndarray, values: np.ndarray, shape: np.ndarray) -> np.ndarray:
    order = (places := flat_places(indices, shape.tolist())).argsort(kind="stable")
    rows = run_starts(np, places[order] // shape[-1]).cumsum() - 1
    x = values[order].astype(widened(values.dtype))
    powers = np.exp(x - reduce_segments(np, "Max", x, rows, len(x))[rows])
    return (powers / reduce_segments(np, "Sum", powers, rows, len(x))[rows]).astype(values.dtype)


def _reduced(
    kind: str, indices: np.ndarray, values: np.ndarray, shape: list[int], axes: Any, keep: bool
) -> Any:
    """The flat places of the results, the results, and their shape."""
    flat_places(indices, shape)
    reduced = {axis % len(shape) for axis in np.ravel(axes).tolist()}
    kept = [axis for axis in range(len(shape)) if axis not in reduced]
    places = flat_places(indices[:, kept], [shape[axis] for axis in kept])
    order = np.lexsort([*indices.T[::-1], places])
    starts = run_starts(np, places[order])
    results = reduce_segments(np, kind, values[order], starts.cumsum() - 1, int(starts.sum()))
    sizes = [1 if axis in reduced else n for axis, n in enumerate(shape) if keep or axis not in reduced]
    return places[order][starts], results, sizes


def _reduce(kind: str, *inputs: Any, keep_dims: bool, specs: Specs) -> np.ndarray:
    places, results, _ = _reduced(kind, *inputs, keep_dims)  # type: ignore[call-arg]
    dense = np.zeros(specs[0].dims, results.dtype)
    dense.reshape(-1)[places] = results
    return dense


def _reduce_to_sparse(kind: str, *inputs: Any, keep_dims: bool) -> Parts:
    places, results, sizes = _reduced(kind, *inputs, keep_dims)  # type: ignore[call-arg]
    return coordinates_at(places, sizes), results, np.array(sizes, int64)


for _kind in ("Sum", "Max"):
    _consts = ("input_shape", "reduction_axes")
    kernel(f"SparseReduce{_kind}", device="cpu", const_inputs=_consts)(partial(_reduce, _kind))
    kernel(f"SparseReduce{_kind}Sparse", device="cpu", const_inputs=_consts)(
        partial(_reduce_to_sparse, _kind)
    )
