"""Array kernels that parse tf.train.Examples, on the host."""

from __future__ import annotations

import json
import math
from base64 import b64encode
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from tailrace import system
from tailrace.kernels.arrays.ragged import Parts, as_sparse, coordinates, flattened, splits_of
from tailrace.kernels.arrays.strings import each
from tailrace.kernels.context import Context
from tailrace.registry import DType, DTypes, Error, Shapes, kernel
from tailrace.registry.dtypes import dtype_name, float32, int64, string

LISTS = {string: "bytes", float32: "float", int64: "int64"}  # in the order of a Feature's fields
FIELDS = {dtype: f"{kind}_list" for dtype, kind in LISTS.items()}
Features = dict[bytes, Any]


def _protobuf(module: str) -> Any:
    return system.imported(f"google.protobuf.{module}")


@cache
def _message_class(wanted: str) -> Any:
    """Example or SequenceExample, with each map as the list of pairs that it is on the wire."""
    file = _protobuf("descriptor_pb2").FileDescriptorProto(name="example.proto", syntax="proto3")
    layout = {
        "Example": {"features": "Features"},
        "SequenceExample": {"features": "Features", "lists": "Lists"},
        "Lists": {"pairs": "*ListPair"},
        "ListPair": {"key": "bytes", "steps": "Steps"},
        "Steps": {"features": "*Feature"},
        "Features": {"pairs": "*Pair"},
        "Pair": {"key": "bytes", "feature": "Feature"},
        "Feature": {f"{kind}_list": kind.title() for kind in LISTS.values()},
    } | {kind.title(): {"value": f"*{kind}"} for kind in LISTS.values()}
    for name, fields in layout.items():
        message = file.message_type.add(name=name)
        for number, (field, kind) in enumerate(fields.items(), 1):
            label, kind = "LABEL_REPEATED" if "*" in kind else "LABEL_OPTIONAL", kind.lstrip("*")
            typed: Any = {"type": f"TYPE_{kind.upper()}"} if kind.islower() else {"type_name": f".{kind}"}
            message.field.add(name=field, number=number, label=label, **typed)
    pool = _protobuf("descriptor_pool").DescriptorPool()
    pool.Add(file)
    return _protobuf("message_factory").GetMessageClass(pool.FindMessageTypeByName(wanted))


def messages(kind: str, serialized: np.ndarray) -> list[Any]:
    try:
        return list(map(_message_class(kind).FromString, serialized.ravel().tolist()))
    except _protobuf("message").DecodeError:
        raise Error(f"an input is not a serialized tf.train.{kind}") from None


def feature_values(feature: Any, key: bytes, dtype: DType, absent: Any = ()) -> Any:
    """`absent` stands for a feature that is missing or holds no list. If it is None, that is an error."""
    field = FIELDS[dtype]
    if feature is not None and ((found := getattr(feature, field).value[:]) or feature.HasField(field)):
        return found
    if feature is not None and feature.ListFields():
        raise Error(f"the feature {key!r} does not hold {dtype_name(dtype)} values")
    if absent is None:
        raise Error(f"the feature {key!r} is required, but an example lacks it")
    return absent


def _column(examples: list[Features], key: bytes, dtype: DType, absent: Any = ()) -> list[Any]:
    return [feature_values(example.get(key), key, dtype, absent) for example in examples]


def _dense(
    examples: list[Features], key: bytes, default: np.ndarray, shape: Any, context: Context | None
) -> np.ndarray:
    padded = shape[:1] == (None,)
    size = math.prod(shape[padded:])
    absent = () if padded else default.ravel().tolist() if default.size or not size else None
    values, lengths = flattened(_column(examples, key, default.dtype, absent), default.dtype)
    if (wrong := lengths % max(size, 1) != 0 if padded else lengths != size).any():
        raise Error(f"the feature {key!r} has {lengths[wrong][0]} values, which do not fill {list(shape)}")
    if not padded:
        return values.reshape(len(examples), *shape)
    if context:
        context.check_rows(len(examples) * lengths.max(initial=0), values)
    result = np.full((len(examples), lengths.max(initial=0)), default.reshape(()), default.dtype)
    result[coordinates(lengths)] = values
    return result.reshape(len(examples), result.shape[1] // max(size, 1), *shape[1:])


def parse_features(
    parsed: list[Any],
    lone: int,
    keys: Sequence[np.ndarray],
    defaults: list[np.ndarray],
    sparse_types: DTypes,
    dense_shapes: Shapes,
    ragged_value_types: DTypes,
    ragged_split_types: DTypes,
    context: Context | None,
    lone_splits: bool = False,
) -> list[np.ndarray]:
    """The outputs of ParseExampleV2. If `lone` is 1, they have no axis for the examples."""
    examples = [{pair.key: pair.feature for pair in example.features.pairs} for example in parsed]
    sparse_keys, dense_keys, ragged_keys = keys
    skipped = 0 if lone_splits else 2 * lone

    def lists(keys: np.ndarray, dtypes: DTypes) -> list[Parts]:
        return [flattened(_column(examples, key, dtype), dtype) for key, dtype in zip(keys.flat, dtypes)]

    sparse = [as_sparse(*parts) for parts in lists(sparse_keys, sparse_types)]
    dense = [
        _dense(examples, key, x, shape, context)
        for key, x, shape in zip(dense_keys.flat, defaults, dense_shapes)
    ]
    ragged = lists(ragged_keys, ragged_value_types)
    return [
        *(indices[:, lone:] for indices, _, _ in sparse),
        *(values for _, values, _ in sparse),
        *(shape[lone:] for _, _, shape in sparse),
        *(rows[0, ...] if lone else rows for rows in dense),
        *(values for values, _ in ragged),
        *(splits_of(lengths, dtype)[skipped:] for (_, lengths), dtype in zip(ragged, ragged_split_types)),
    ]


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
    context: Context | None = None,
) -> list[np.ndarray]:
    keys, types = (sparse_keys, dense_keys, ragged_keys), (ragged_value_types, ragged_split_types)
    parsed, lone = messages("Example", serialized), int(not serialized.ndim)
    return parse_features(parsed, lone, keys, defaults, sparse_types, dense_shapes, *types, context)


@kernel("ParseExample", device="cpu")
def parse(
    serialized: np.ndarray,
    names: np.ndarray,
    inputs: list[np.ndarray],
    *,
    sparse_types: DTypes,
    dense_shapes: Shapes,
    context: Context,
) -> list[np.ndarray]:
    sparse, count = len(sparse_types), len(sparse_types) + len(dense_shapes)
    keys = np.array([key.item() for key in inputs[:count]], object)
    lists = keys[:sparse], keys[sparse:], keys[:0], inputs[count:]
    return parse_v2(
        serialized, names, *lists, sparse_types=sparse_types, dense_shapes=dense_shapes, context=context
    )


@kernel("ParseSingleExample", device="cpu")
def parse_single(serialized: np.ndarray, defaults: list[np.ndarray], **attrs: Any) -> list[np.ndarray]:
    keys = [np.array(keys, string) for keys in (attrs["sparse_keys"], attrs["dense_keys"], ())]
    parsed = messages("Example", serialized)
    return parse_features(
        parsed, 1, keys, defaults, attrs["sparse_types"], attrs["dense_shapes"], (), (), None
    )


@kernel("DecodeJSONExample", device="cpu")
def from_json(x: np.ndarray) -> np.ndarray:
    json_format = _protobuf("json_format")

    def serialized(text: bytes) -> bytes:
        try:
            fields = json.loads(text)
            features = fields.get("features") or {}
            if "feature" in features:
                pairs = features.pop("feature").items()
                features["pairs"] = [
                    {"key": b64encode(key.encode()).decode(), "feature": x} for key, x in pairs
                ]
            return json_format.ParseDict(fields, _message_class("Example")()).SerializeToString()
        except (ValueError, TypeError, AttributeError, RecursionError, json_format.ParseError) as problem:
            raise Error(f"{text[:80]!r} is not a tf.train.Example in JSON: {problem}") from None

    return each(serialized, x)
