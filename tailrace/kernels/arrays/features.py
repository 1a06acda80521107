"""Parsing and crossing features, on the host."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import numpy as np

from tailrace.kernels.arrays.hashes import chained, fingerprint
from tailrace.kernels.arrays.primitives import check_indices
from tailrace.kernels.arrays.ragged import Parts, as_sparse, coordinates, flattened, splits_of
from tailrace.kernels.arrays.strings import each
from tailrace.registry import DType, DTypes, Error, Shapes, kernel
from tailrace.registry.dtypes import dtype_name, float32, int64, string, uint64

LISTS = {string: "bytes", float32: "float", int64: "int64"}  # in the order of a Feature's fields
Features = dict[bytes, Any]


@cache
def _example_class() -> Any:
    """tf.train.Example, with its map as the list of pairs that it is on the wire."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    layout = {
        "Example": {"features": "Features"},
        "Features": {"pairs": "*Pair"},
        "Pair": {"key": "bytes", "feature": "Feature"},
        "Feature": {kind: kind.title() for kind in LISTS.values()},
    } | {kind.title(): {"value": f"*{kind}"} for kind in LISTS.values()}
    for name, fields in layout.items():
        message = file.message_type.add(name=name)
        for number, (field, kind) in enumerate(fields.items(), 1):
            label, kind = "LABEL_REPEATED" if "*" in kind else "LABEL_OPTIONAL", kind.lstrip("*")
            typed: Any = {"type": f"TYPE_{kind.upper()}"} if kind.islower() else {"type_name": f".{kind}"}
            message.field.add(name=field, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def _features(serialized: np.ndarray) -> list[Features]:
    from google.protobuf.message import DecodeError

    try:
        examples = map(_example_class().FromString, serialized.ravel().tolist())
        return [{pair.key: pair.feature for pair in example.features.pairs} for example in examples]
    except DecodeError:
        raise Error("an input is not a serialized tf.train.Example") from None


def _column(examples: list[Features], key: bytes, dtype: DType, absent: Any = ()) -> list[Any]:
    kind = LISTS[dtype]

    def values(feature: Any) -> Any:
        if feature is not None and ((found := getattr(feature, kind).value[:]) or feature.HasField(kind)):
            return found
        if feature is not None and feature.ListFields():
            raise Error(f"the feature {key!r} does not hold {dtype_name(dtype)} values")
        if absent is None:
            raise Error(f"the feature {key!r} is required, but an example lacks it")
        return absent

    return [values(example.get(key)) for example in examples]


def _dense(examples: list[Features], key: bytes, default: np.ndarray, shape: Any) -> np.ndarray:
    padded = shape[:1] == (None,)
    size = math.prod(shape[padded:])
    absent = () if padded else default.ravel().tolist() if default.size or not size else None
    values, lengths = flattened(_column(examples, key, default.dtype, absent), default.dtype)
    if (wrong := lengths % max(size, 1) != 0 if padded else lengths != size).any():
        raise Error(f"the feature {key!r} has {lengths[wrong][0]} values, which do not fill {list(shape)}")
    if not padded:
        return values.reshape(len(examples), *shape)
    result = np.full((len(examples), lengths.max(initial=0)), default.reshape(()), default.dtype)
    result[coordinates(lengths)] = values
    return result.reshape(len(examples), result.shape[1] // max(size, 1), *shape[1:])


@kernel("ParseExampleV2", device="cpu")
def parse_v2(
    serialized: np.ndarray,
    names: np.ndarray,
    sparse_keys: np.ndarray,
    dense_keys: np.ndarray,
    ragged_keys: np.ndarray,
    defaults: list[np.ndarray],
    *,
    sparse_types: DTypes,
    dense_shapes: Shapes,
    ragged_value_types: DTypes = (),
    ragged_split_types: DTypes = (),
) -> list[np.ndarray]:
    examples, lone = _features(serialized), int(not serialized.ndim)

    def lists(keys: np.ndarray, dtypes: DTypes) -> list[Parts]:
        return [flattened(_column(examples, key, dtype), dtype) for key, dtype in zip(keys.flat, dtypes)]

    sparse = [as_sparse(*parts) for parts in lists(sparse_keys, sparse_types)]
    dense = [_dense(examples, *each) for each in zip(dense_keys.flat, defaults, dense_shapes)]
    ragged = lists(ragged_keys, ragged_value_types)
    return [
        *(indices[:, lone:] for indices, _, _ in sparse),
        *(values for _, values, _ in sparse),
        *(shape[lone:] for _, _, shape in sparse),
        *(rows[0, ...] if lone else rows for rows in dense),
        *(values for values, _ in ragged),
        *(splits_of(lengths, dtype)[2 * lone :] for (_, lengths), dtype in zip(ragged, ragged_split_types)),
    ]


@kernel("ParseExample", device="cpu")
def parse(
    serialized: np.ndarray,
    names: np.ndarray,
    inputs: list[np.ndarray],
    *,
    sparse_types: DTypes,
    dense_shapes: Shapes,
) -> list[np.ndarray]:
    sparse, count = len(sparse_types), len(sparse_types) + len(dense_shapes)
    keys = np.array([key.item() for key in inputs[:count]], object)
    lists = keys[:sparse], keys[sparse:], keys[:0], inputs[count:]
    return parse_v2(serialized, names, *lists, sparse_types=sparse_types, dense_shapes=dense_shapes)


def _cross(
    inputs: list[np.ndarray], sparse: int, convert: Callable[..., Any], combine: Callable[..., Any]
) -> Parts:
    """Each column's values are converted, then combined. The last column varies fastest."""
    columns = []
    for indices, values, shape in (inputs[i : 3 * sparse : sparse] for i in range(sparse)):
        check_indices(rows := indices[:, 0], shape[0])
        columns.append((values[rows.argsort(kind="stable")], np.bincount(rows, minlength=shape[0])))
    columns += [(matrix.ravel(), np.full(len(matrix), matrix.shape[1])) for matrix in inputs[3 * sparse :]]
    if len({len(counts) for _, counts in columns}) > 1:
        raise Error(f"the columns must have equally many rows, but have {[len(c) for _, c in columns]}")
    lengths = np.prod([counts for _, counts in columns], 0, float)
    if lengths.sum() >= 2**53:
        raise Error(f"{lengths.sum():.3g} combinations are too many for any memory")
    rows, digits = coordinates(lengths.astype(int64))
    chosen = []
    for values, counts in columns[::-1]:
        digits, digit = divmod(digits, counts[rows])
        chosen.append(convert(values)[splits_of(counts)[rows] + digit])
    return as_sparse(combine(chosen[::-1]), lengths.astype(int64))


@kernel("SparseCrossV2", device="cpu")
def cross_v2(inputs: list[np.ndarray], sep: np.ndarray, *, N: int) -> Parts:
    def texts(x: np.ndarray) -> np.ndarray:
        return x if x.dtype == string else each(b"%d".__mod__, x)

    return _cross(inputs, N, texts, lambda parts: reduce(lambda a, b: a + sep + b, parts))


@kernel("SparseCross", device="cpu")
def cross(inputs: list[np.ndarray], *, N: int, hashed_output: bool, num_buckets: int, hash_key: int) -> Parts:
    def buckets(parts: list[np.ndarray]) -> np.ndarray:
        hashes = reduce(chained, parts, np.full_like(parts[0], hash_key % 2**64))
        return (hashes % (num_buckets if num_buckets > 0 else 2**63 - 1)).view(int64)

    if not hashed_output:
        return cross_v2(inputs, np.array(b"_X_", object), N=N)
    return _cross(inputs, N, lambda x: fingerprint(x) if x.dtype == string else x.astype(uint64), buckets)
