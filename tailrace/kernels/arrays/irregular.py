"""Array kernels for the primitives of irregular data, with which a plan folds them."""

from __future__ import annotations

import numpy as np

from tailrace.kernels.arrays.indices import check_indices, descends
from tailrace.kernels.arrays.primitives import scatter
from tailrace.kernels.arrays.ragged import Parts, coordinates, lengths_of
from tailrace.kernels.arrays.searches import first_places
from tailrace.registry import Error, kernel
from tailrace.registry.dtypes import int64, widened

TERMS_AT_ONCE = 1 << 16  # elements, so that a bag takes little more memory than its sums

kernel("_Count", device="cpu")(lambda mask: np.array(np.count_nonzero(mask), int64))
kernel("_Where", device="cpu")(lambda mask: np.argwhere(mask))


@kernel("_Distinct", device="cpu")
def distinct(x: np.ndarray) -> Parts:
    firsts, numbers = np.unique(first_places(np, x), return_inverse=True)
    return np.resize(firsts, len(x)), numbers, np.array(len(firsts), int64)


@kernel("_Order", device="cpu")
def sorting_order(keys: np.ndarray) -> np.ndarray:
    return np.lexsort(keys.T[::-1]) if keys.size else np.arange(len(keys))


@kernel("_Coordinates", device="cpu")
def item_coordinates(splits: np.ndarray, *, count: int) -> Parts:
    lengths = lengths_of(splits, count)
    return *coordinates(lengths), np.array(lengths.max(initial=0))


@kernel("_FillRows", device="cpu")
def fill_rows(rows: np.ndarray, *, count: int) -> Parts:
    check_indices(rows, count)
    empty = np.bincount(rows, minlength=count) == 0
    order = (every := np.append(rows, empty.nonzero())).argsort(kind="stable")
    padded = [np.resize(x, len(rows) + count) for x in (np.minimum(order, len(rows)), every[order])]
    return *padded, np.array(len(order), int64), empty, order.argsort(kind="stable")[: len(rows)]


@kernel("_Bag", device="cpu")
def bag(
    table: np.ndarray,
    picks: np.ndarray,
    ids: np.ndarray,
    weights: list[np.ndarray],
    *,
    count: int,
    kind: str,
    ordered: bool,
) -> np.ndarray:
    if ordered and descends(ids):
        raise Error("the segment ids must not decrease")
    check_indices(ids, count)
    check_indices(picks, len(table))
    sums = np.zeros((count, table.shape[1]), dtype := widened(table.dtype))
    batch = max(TERMS_AT_ONCE // (table.shape[1] or 1), count, 1)
    for at in range(0, len(ids), batch):
        terms = table.take(picks[at : at + batch], 0).astype(dtype, copy=False)
        for factors in weights:
            terms *= factors[at : at + batch, None].astype(dtype)
        sums = scatter(sums, ids[at : at + batch], terms, kind="Sum")
    if kind == "Sum":
        return sums
    sizes = np.maximum(np.bincount(ids, minlength=count), 1).astype(dtype)
    return sums / (sizes if kind == "Mean" else np.sqrt(sizes))[:, None]
