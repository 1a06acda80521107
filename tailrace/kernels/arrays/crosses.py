"""Array kernels that cross features: each row's combinations of one value from every column, on the host."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from tailrace.kernels.arrays.hashes import fingerprint, keyed
from tailrace.kernels.arrays.indices import check_indices
from tailrace.kernels.arrays.ragged import Parts, as_sparse, coordinates, lengths_of, splits_of
from tailrace.kernels.arrays.strings import each
from tailrace.kernels.context import Context
from tailrace.kernels.native.hashes import chained
from tailrace.registry import DType, Error, kernel
from tailrace.registry.dtypes import int64, string, uint64

SEPARATOR = np.array(b"_X_", object)
Column = tuple[np.ndarray, np.ndarray]  # the values, and the number of them in each row


def _columns(inputs: list[np.ndarray], sparse: int) -> list[Column]:
    columns = []
    for indices, values, shape in (inputs[i : 3 * sparse : sparse] for i in range(sparse)):
        check_indices(rows := indices[:, 0], shape[0])
        columns.append((values[rows.argsort(kind="stable")], np.bincount(rows, minlength=shape[0])))
    return columns + [
        (matrix.ravel(), np.full(len(matrix), matrix.shape[1])) for matrix in inputs[3 * sparse :]
    ]


def _cross(
    columns: list[Column], convert: Callable[[np.ndarray], np.ndarray], context: Context
) -> tuple[list[np.ndarray], np.ndarray]:
    """Each column's converted value in every combination, the last varying fastest; and each row's count."""
    if len({len(counts) for _, counts in columns}) > 1:
        raise Error(f"the columns must have equally many rows, but have {[len(c) for _, c in columns]}")
    lengths = np.prod([counts for _, counts in columns], 0, float)
    if lengths.sum() >= 2**53:
        raise Error(f"{lengths.sum():.3g} combinations are too many for any memory")
    context.state.check_memory(int(lengths.sum()) * int64.itemsize, "the result")
    rows, digits = coordinates(lengths.astype(int64))
    chosen = []
    for values, counts in columns[::-1]:
        digits, digit = divmod(digits, counts[rows])
        chosen.append(convert(values)[splits_of(counts)[rows] + digit])
    return chosen[::-1], lengths.astype(int64)


def _texts(x: np.ndarray) -> np.ndarray:
    return x if x.dtype == string else each(b"%d".__mod__, x)


def _hashes(x: np.ndarray) -> np.ndarray:
    return fingerprint(x) if x.dtype == string else x.astype(uint64)


def _joined(columns: list[Column], separator: np.ndarray, context: Context) -> Column:
    parts, lengths = _cross(columns, _texts, context)
    return reduce(lambda a, b: a + separator + b, parts), lengths


def _buckets(parts: list[np.ndarray], count: int) -> np.ndarray:
    return (reduce(chained, parts) % np.uint64(count if count > 0 else 2**63 - 1)).view(int64)


def _hashed(columns: list[Column], count: int, key: int, context: Context) -> Column:
    parts, lengths = _cross(columns, _hashes, context)
    return _buckets([np.full_like(parts[0], key % 2**64), *parts], count), lengths


@kernel("SparseCrossV2", device="cpu")
def cross_v2(inputs: list[np.ndarray], sep: np.ndarray, *, context: Context, N: int) -> Parts:
    return as_sparse(*_joined(_columns(inputs, N), sep, context))


@kernel("SparseCross", device="cpu")
def cross(
    inputs: list[np.ndarray],
    *,
    context: Context,
    N: int,
    hashed_output: bool,
    num_buckets: int,
    hash_key: int,
) -> Parts:
    columns = _columns(inputs, N)
    return as_sparse(
        *_hashed(columns, num_buckets, hash_key, context)
        if hashed_output
        else _joined(columns, SEPARATOR, context)
    )


@kernel("SparseCrossHashed", device="cpu")
def cross_hashed(
    inputs: list[np.ndarray],
    count: np.ndarray,
    strong: np.ndarray,
    salt: np.ndarray,
    *,
    context: Context,
    N: int,
) -> Parts:
    def low_bytes(x: np.ndarray) -> np.ndarray:
        """TensorFlow hashes only these of an integer."""
        return x if x.dtype == string else each(lambda n: (n % 2**32).to_bytes(4, "little"), x)

    columns = [
        (low_bytes(values) if strong or i < N else values, counts)
        for i, (values, counts) in enumerate(_columns(inputs, N))
    ]
    parts, lengths = _cross(columns, partial(keyed, key=salt.tolist()) if strong else _hashes, context)
    return as_sparse(_buckets(parts, count.item()), lengths)


@kernel("RaggedCross", device="cpu")
def cross_ragged(
    inputs: list[np.ndarray],
    *,
    input_order: str,
    hashed_output: bool,
    num_buckets: int,
    hash_key: int,
    out_row_splits_type: DType,
    context: Context,
) -> Parts:
    ragged, sparse = input_order.count("R"), input_order.count("S")
    others = _columns(inputs[2 * ragged :], sparse)
    kinds = {
        "R": [
            (values, lengths_of(splits, len(values)))
            for values, splits in zip(inputs[:ragged], inputs[ragged:])
        ],
        "S": others[:sparse],
        "D": others[sparse:],
    }
    columns = [kinds[letter].pop(0) for letter in input_order]
    values, lengths = (
        _hashed(columns, num_buckets, hash_key, context)
        if hashed_output
        else _joined(columns, SEPARATOR, context)
    )
    return values, splits_of(lengths, out_row_splits_type)
