"""Crosses of features. An op's lists of different lengths are one list here, in TensorFlow's order."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tailrace.graph.apply import apply, constant
from tailrace.graph.node import Tensor
from tailrace.graph.ops.arithmetic import cast
from tailrace.graph.ops.irregular import column
from tailrace.graph.ops.primitives import entry, sizes_of
from tailrace.graph.ops.ragged import row_count, splits_for
from tailrace.graph.ops.rules import dims_of, expect_dtype, expect_rank, expect_shape
from tailrace.graph.ops.sparse import PARTS, dense_shape_of, extent
from tailrace.graph.ops.string_primitives import Rows, text_lowering
from tailrace.registry import DType, DTypes, ShapeError, Spec, Specs, op
from tailrace.registry.dtypes import int64, string
from tailrace.registry.sizes import sym_min
from tailrace.registry.spec import merge_shapes

Column = list[Tensor]  # a matrix, or else values and their row splits
Convert = Callable[[Tensor], Tensor]


def _crossed(inputs: Specs, sparse: int, dense: int, dtype: DType) -> Specs:
    if not inputs or sparse < 0 or len(inputs) != 3 * sparse + dense:
        raise ShapeError(f"{len(inputs)} inputs do not fit {sparse} sparse and {dense} dense columns")
    for indices, values, shape in (inputs[i : 3 * sparse : sparse] for i in range(sparse)):
        merge_shapes(extent(indices, values, shape)[1:], (2,), "the rank of a column and that of a matrix")
        expect_dtype(indices.dtype, "the indices", [int64])
    for matrix in inputs[3 * sparse :]:
        expect_rank(matrix, "a dense column", 2)
    for part in inputs:
        expect_dtype(part.dtype, "a column", [int64, string])
    counts = [(shape.entries() or [None])[0] for shape in inputs[2 * sparse : 3 * sparse]]
    counts += [dims_of(matrix, 2)[0] for matrix in inputs[3 * sparse :]]
    rows = next((count for count in counts if count is not None and count >= 0), None)
    return Spec(int64, (None, 2)), Spec(dtype, (None,)), dense_shape_of(rows, 2)


@op("SparseCross", types="*_types", outputs=PARTS)
def cross(
    inputs: Specs,
    *,
    N: int,
    hashed_output: bool,
    num_buckets: int,
    hash_key: int,
    sparse_types: DTypes,
    dense_types: DTypes,
    out_type: DType,
    internal_type: DType,
) -> Specs:
    """For each row, every combination of one entry from each column, hashed or joined by "_X_".

    `inputs` holds the indices of the N sparse columns, their values, their shapes, then the dense columns.
    """
    return _crossed(
        inputs, N, len(dense_types), expect_dtype(out_type, "out_type", [int64 if hashed_output else string])
    )


@op("SparseCrossV2", types="*_types string", outputs=PARTS)
def cross_v2(inputs: Specs, sep: Spec, *, N: int, sparse_types: DTypes, dense_types: DTypes) -> Specs:
    """Like SparseCross, joined by `sep`."""
    expect_rank(sep, "sep", 0)
    return _crossed(inputs, N, len(dense_types), string)


@op("SparseCrossHashed", types="*_types int64 bool int64", outputs=PARTS)
def cross_hashed(
    inputs: Specs,
    num_buckets: Spec,
    strong_hash: Spec,
    salt: Spec,
    *,
    N: int,
    sparse_types: DTypes,
    dense_types: DTypes,
) -> Specs:
    """Like SparseCross, hashed. A strong hash is keyed by the salt."""
    expect_rank(num_buckets, "num_buckets", 0)
    expect_rank(strong_hash, "strong_hash", 0)
    expect_shape(salt, "salt", (2,))
    return _crossed(inputs, N, len(dense_types), int64)


@op("RaggedCross", types="*_types", outputs=("output_values", "output_row_splits"))
def cross_ragged(
    inputs: Specs,
    *,
    Nsparse: int,
    input_order: str,
    hashed_output: bool,
    num_buckets: int,
    hash_key: int,
    ragged_values_types: DTypes,
    ragged_splits_types: DTypes,
    sparse_values_types: DTypes,
    dense_types: DTypes,
    out_values_type: DType,
    out_row_splits_type: DType,
) -> Specs:
    """Like SparseCross, as ragged rows. `input_order` has an R, an S or a D for each column.

    `inputs` holds the values of the ragged columns, their row splits, then what SparseCross takes.
    """
    ragged, dense = len(ragged_values_types), len(dense_types)
    letters = "D" * dense + "R" * ragged + "S" * len(sparse_values_types)
    if (
        not inputs
        or "".join(sorted(input_order)) != letters
        or len(inputs) != 2 * ragged + 3 * Nsparse + dense
    ):
        raise ShapeError(f"{len(inputs)} inputs do not fit the columns {input_order!r}")
    dtype = expect_dtype(out_values_type, "out_values_type", [int64 if hashed_output else string])
    for values, splits in zip(inputs[:ragged], inputs[ragged:]):
        expect_dtype(values.dtype, "a column", [int64, string])
        expect_rank(values, "a ragged column", 1)
        row_count(splits)
    if others := inputs[2 * ragged :]:
        _crossed(others, Nsparse, dense, dtype)
    return Spec(dtype, (None,)), splits_for(None, out_row_splits_type)


def _columns(inputs: Sequence[Tensor], sparse: int) -> list[Column]:
    columns = []
    for indices, values, shape in (inputs[i : 3 * sparse : sparse] for i in range(sparse)):
        rows = (shape.spec.entries() or [None])[0]
        rows = sizes_of(entry(shape, 0))[0] if rows is None else rows
        columns.append(list(apply("_ByRow", values, column(indices, 0), constant(rows, int64))))
    return columns + [[matrix] for matrix in inputs[3 * sparse :]]


def _prepared(columns: Sequence[Column], convert: Convert) -> tuple[Rows, list[Tensor]]:
    parts = [part for values, *splits in columns for part in (convert(values), *splits)]
    splits, summary = apply("_CountCrosses", parts)
    if len(parts) > len(columns):
        return Rows.of((splits, summary), 2), parts
    rows, width = splits.size - 1, math.prod(matrix.shape[1] for matrix in parts)
    return Rows(splits, rows * width, sym_min(rows, 1) * width), parts


def _texts(x: Tensor) -> Tensor:
    return x if x.dtype == string else apply("AsString", x)


def _hashes(x: Tensor) -> Tensor:
    return apply("_Hash", x) if x.dtype == string else x


def _joined(columns: Sequence[Column], separator: Tensor) -> tuple[Rows, Tensor]:
    rows, parts = _prepared(columns, _texts)
    return rows, apply("_JoinCrosses", rows.splits, separator, parts, count=rows.total)


def _hashed(
    columns: Sequence[Column], convert: Convert, buckets: Tensor, key: int | None
) -> tuple[Rows, Tensor]:
    rows, parts = _prepared(columns, convert)
    return rows, apply("_HashCrosses", rows.splits, buckets, parts, key=key, count=rows.total)


def _either(columns: Sequence[Column], attrs: dict[str, Any]) -> tuple[Rows, Tensor]:
    if attrs["hashed_output"]:
        return _hashed(columns, _hashes, constant(attrs["num_buckets"], int64), attrs["hash_key"])
    return _joined(columns, constant(np.array(b"_X_", string)))


@text_lowering("SparseCross")
def _cross(inputs: list[Tensor], **attrs: Any) -> Any:
    return Rows.sparse(*_either(_columns(inputs, attrs["N"]), attrs))


@text_lowering("SparseCrossV2")
def _cross_v2(inputs: list[Tensor], sep: Tensor, *, N: int) -> Any:
    return Rows.sparse(*_joined(_columns(inputs, N), sep))


@text_lowering("SparseCrossHashed")
def _cross_hashed(inputs: list[Tensor], buckets: Tensor, strong: Tensor, salt: Tensor, *, N: int) -> Any:
    if strong.value is None or salt.value is None:
        return None
    key = tuple(salt.value.tolist()) if strong.value else ()

    def hashes(x: Tensor) -> Tensor:
        """Of an integer, TensorFlow hashes the low bytes, unless it is dense and the hash is not strong."""
        if x.dtype != string and not key and len(x.shape) == 2:
            return x
        return apply("_Hash", x if x.dtype == string else apply("_LowBytes", x), key=key)

    return Rows.sparse(*_hashed(_columns(inputs, N), hashes, buckets, None))


@text_lowering("RaggedCross")
def _cross_ragged(inputs: list[Tensor], *, input_order: str, out_row_splits_type: DType, **attrs: Any) -> Any:
    ragged, sparse = input_order.count("R"), input_order.count("S")
    others = _columns(inputs[2 * ragged :], sparse)
    kinds = {"S": others[:sparse], "D": others[sparse:]}
    kinds["R"] = [[values, cast(splits, int64)] for values, splits in zip(inputs[:ragged], inputs[ragged:])]
    rows, values = _either([kinds[letter].pop(0) for letter in input_order], attrs)
    return values, cast(rows.splits, out_row_splits_type)
