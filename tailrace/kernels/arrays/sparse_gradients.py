"""Array kernels for the gradients of sparse and ragged ops, on the host."""

from __future__ import annotations

import numpy as np

from tailrace.kernels.arrays.indices import check_indices
from tailrace.kernels.arrays.ragged import Parts
from tailrace.registry import kernel


def _at(wanted: np.ndarray, indices: np.ndarray, values: np.ndarray) -> np.ndarray:
    """A sparse tensor's values at other indices."""
    distinct, numbers = np.unique(np.concatenate([indices, wanted]), axis=0, return_inverse=True)
    table = np.zeros(len(distinct), values.dtype)
    table[numbers.ravel()[: len(indices)]] = values
    return table[numbers.ravel()[len(indices) :]]


@kernel("SparseAddGrad", device="cpu")
def add_gradient(gradient: np.ndarray, a: np.ndarray, b: np.ndarray, indices: np.ndarray) -> Parts:
    return _at(a, indices, gradient), _at(b, indices, gradient)


@kernel("SparseSliceGrad", device="cpu")
def slice_gradient(
    gradient: np.ndarray, whole: np.ndarray, start: np.ndarray, indices: np.ndarray
) -> np.ndarray:
    return _at(whole, indices + start, gradient)


@kernel("SparseFillEmptyRowsGrad", "RaggedFillEmptyRowsGrad", device="cpu")
def fill_gradient(places: np.ndarray, gradient: np.ndarray) -> Parts:
    check_indices(places, len(gradient))
    return gradient[places], np.delete(gradient, places).sum(dtype=gradient.dtype)
