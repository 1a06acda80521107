"""Array kernels that pack ragged and sparse rows into variants or strings, as `map_fn` passes them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, TypeVar

import numpy as np

from tailrace.kernels.arrays.indices import check_indices, coordinates_at
from tailrace.kernels.arrays.ragged import Parts, split_levels, splits_of
from tailrace.kernels.arrays.variants import boxed, unboxed
from tailrace.kernels.context import Context
from tailrace.registry import DType, Error, Ints, ShapeError, kernel
from tailrace.registry.dtypes import dtype_name, int64, string, variant
from tailrace.registry.kernels import KERNELS

T = TypeVar("T")


def held(variants: Any, kind: type[T], what: str) -> list[T]:
    items = unboxed(variants)
    if not all(isinstance(item, kind) for item in items):
        raise Error(f"the variant does not hold {what}")
    return items


@dataclass(eq=False)
class Boxed:
    """An array as a variant, which must itself look like a scalar."""

    values: np.ndarray

    dtype: ClassVar[DType] = variant
    shape: ClassVar[Ints] = ()


@dataclass(eq=False)
class Ragged(Boxed):
    splits: list[np.ndarray]

    def rows(self, start: int, stop: int) -> Ragged:
        inner = []
        for splits in self.splits:
            inner.append(splits[start : stop + 1] - splits[start])
            start, stop = splits[start], splits[stop]
        return Ragged(self.values[start:stop], inner)

    @property
    def length(self) -> int:
        return len(self.splits[0]) - 1 if self.splits else len(self.values)


@kernel("RaggedTensorToVariant", device="cpu")
def ragged_to_variant(splits: list[np.ndarray], values: np.ndarray, *, batched_input: bool) -> Any:
    split_levels(splits, values)
    if not batched_input:
        return Ragged(values, splits)
    if splits:
        rows = [Ragged(values, splits[1:]).rows(*bounds) for bounds in pairwise(splits[0].tolist())]
    else:
        rows = [Ragged(values[i, ...], []) for i in range(len(values))]
    return boxed(rows, (len(rows),))


@kernel("RaggedTensorFromVariant", device="cpu")
def ragged_from_variant(
    encoded: np.ndarray, *, input_ragged_rank: int, output_ragged_rank: int, Tvalues: DType, Tsplits: DType
) -> list[np.ndarray]:
    parts, sizes = held(encoded, Ragged, "ragged tensors"), encoded.shape
    depth = max(output_ragged_rank - len(sizes), 0) if input_ragged_rank < 0 else input_ragged_rank
    dense = (output_ragged_rank, depth, len(sizes)) == (0, 0, 1)
    if not dense and output_ragged_rank != depth + len(sizes):
        raise ShapeError(f"output_ragged_rank={output_ragged_rank} is not {depth} more than {len(sizes)}")
    for part in parts:
        if (len(part.splits), part.values.dtype) != (depth, Tvalues) or (
            depth and part.splits[0].dtype != Tsplits
        ):
            raise ShapeError(f"the variant does not hold {dtype_name(Tvalues)} of the ragged rank {depth}")
    if not sizes:
        return [*parts[0].splits, parts[0].values]
    pieces = [part.values[None] if dense else part.values for part in parts]
    if len({piece.shape[1:] for piece in pieces}) > 1 or not all(piece.ndim for piece in pieces):
        raise ShapeError(f"values of the shapes {sorted({x.shape for x in pieces})} cannot be joined")
    values = np.concatenate(pieces) if pieces else np.empty(0, Tvalues)
    if dense:
        return [values]
    levels: list[Any] = [np.full(np.prod(sizes[:axis]), sizes[axis]) for axis in range(1, len(sizes))]
    levels.append([part.length for part in parts])
    levels += [np.concatenate([[], *(np.diff(part.splits[i]) for part in parts)]) for i in range(depth)]
    return [*(splits_of(np.asarray(lengths, int64), Tsplits) for lengths in levels), values]


def _built_in(op: str) -> Any:
    """A kernel that lies beside its declaration, which this package may not import."""
    return next(found.function for found in KERNELS[op] if found.builtin)


def _serialized(parts: Sequence[np.ndarray], shape: Ints, dtype: DType) -> np.ndarray:
    if dtype == variant:
        return boxed(list(map(Boxed, parts)), shape)
    return np.array([_built_in("SerializeTensor")(part) for part in parts], string).reshape(shape)


@kernel("SerializeSparse", device="cpu")
def serialize_sparse(*parts: np.ndarray, out_type: DType) -> np.ndarray:
    return _serialized(parts, (3,), out_type)


@kernel("SerializeManySparse", device="cpu")
def serialize_rows(
    indices: np.ndarray, values: np.ndarray, shape: np.ndarray, *, out_type: DType
) -> np.ndarray:
    check_indices(rows := indices[:, 0], shape[0])
    order, splits = rows.argsort(kind="stable"), splits_of(np.bincount(rows, minlength=shape[0]))
    chosen = [order[start:stop] for start, stop in pairwise(splits.tolist())]
    parts = [part for row in chosen for part in (indices[row, 1:], values[row], shape[1:])]
    return _serialized(parts, (len(chosen), 3), out_type)


@kernel("DeserializeSparse", "DeserializeManySparse", device="cpu")
def deserialize_sparse(serialized: np.ndarray, *, dtype: DType, context: Context) -> Parts:
    if not serialized.size:
        raise Error("there is no sparse tensor to deserialize")
    dtypes = [int64, dtype, int64] * (serialized.size // 3)
    if serialized.dtype == variant:
        parts = [part.values for part in held(serialized, Boxed, "sparse tensors")]
    else:
        parse = _built_in("ParseTensor")
        parts = [
            parse(np.array(x, string), out_type=t, context=context) for x, t in zip(serialized.flat, dtypes)
        ]
    indices, values, shapes = parts[0::3], parts[1::3], parts[2::3]
    fitting = (
        a.shape == (*b.shape, *c.shape) == (b.size, shapes[0].size)
        for a, b, c in zip(indices, values, shapes)
    )
    if [part.dtype for part in parts] != dtypes or not all(fitting):
        raise Error(f"the parts do not make sparse tensors of {dtype_name(dtype)} and of one rank")
    batch = serialized.shape[:-1]
    outer = coordinates_at(np.arange(len(values)).repeat(list(map(len, values))), batch)
    shape = np.array([*batch, *np.max(shapes, 0)], int64)
    return np.hstack([outer, np.concatenate(indices)]), np.concatenate(values), shape
