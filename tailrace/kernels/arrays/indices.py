"""Index arithmetic that array kernels share: bounds, coordinates and runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tailrace.registry import Array, Error


def all_within(indices: Array, count: int) -> bool:
    if not indices.size:
        return True
    if isinstance(indices, np.ndarray):  # unlike a reduction, these take no time to set up
        return indices.item(indices.argmin()) >= 0 and indices.item(indices.argmax()) < count
    return int(indices.min()) >= 0 and int(indices.max()) < count


def check_indices(indices: Array, count: int) -> None:
    if not all_within(indices, count):
        flat = indices.ravel().astype(np.int64)
        raise Error(f"index {int(flat[((flat < 0) | (flat >= count)).argmax()])} is not in [0, {count})")


def row_numbers(xp: Any, indices: Array, sizes: Sequence[int]) -> Array:
    """A vector with the place in C order of each row of coordinates, which are checked."""
    places = xp.zeros(indices.shape[:-1], np.int64)
    for axis, n in enumerate(sizes):
        check_indices(column := indices[..., axis], n)
        places = places * n + column
    return places.ravel()


def coordinates_at(places: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    """The inverse of `row_numbers`, on the host."""
    indices = np.empty((len(places), len(sizes)), np.int64)
    for axis in reversed(range(len(sizes))):
        places, indices[:, axis] = divmod(places, sizes[axis]) if axis else (places, places)
    return indices


def descends(values: Array) -> bool:
    """Whether any entry of a vector is less than the one before."""
    return bool((values[1:] < values[:-1]).any())


def run_starts(xp: Any, values: Array) -> Array:
    """For each entry of a vector, whether it differs from the one before."""
    starts = xp.ones(len(values), bool)
    starts[1:] = values[1:] != values[:-1]
    return starts
