"""Serialized tf.train.Examples, the front of a model over tabular data.

Some of these take lists of different lengths. Each has one list of inputs here, in TensorFlow's order.
"""

from __future__ import annotations

from collections.abc import Sized

from tailrace.graph.ops.rules import checked, expect_dtype, expect_rank
from tailrace.graph.ops.sparse import dense_shape_of
from tailrace.registry import DTypes, ShapeError, Shapes, Spec, Specs, op
from tailrace.registry.dtypes import float32, int64, string
from tailrace.registry.spec import merge_shapes

FEATURE_TYPES = {float32, int64, string}
PARSED = ("*sparse_indices", "*sparse_values", "*sparse_shapes", "*dense_values")


def expect_keys(keys: Spec, features: Sized) -> None:
    merge_shapes((keys.size,), (len(features),), "the numbers of keys and of features")


@op(
    "ParseExampleV2",
    types="string string string string string *Tdense",
    outputs=(*PARSED, "*ragged_values", "*ragged_row_splits"),
)
def parse_v2(
    serialized: Spec,
    names: Spec,
    sparse_keys: Spec,
    dense_keys: Spec,
    ragged_keys: Spec,
    dense_defaults: Specs,
    *,
    num_sparse: int,
    sparse_types: DTypes,
    ragged_value_types: DTypes,
    ragged_split_types: DTypes,
    dense_shapes: Shapes,
) -> Specs:
    """The features of one Example or a vector of them. A dense one with an empty default is required."""
    expect_rank(serialized, "serialized", 0, 1)
    expect_keys(sparse_keys, sparse_types)
    expect_keys(dense_keys, dense_shapes)
    expect_keys(ragged_keys, ragged_value_types)
    stated = num_sparse, len(dense_defaults), len(ragged_split_types)
    if stated != (len(sparse_types), len(dense_shapes), len(ragged_value_types)):
        raise ShapeError("the attributes disagree on the number of features")
    for dtype in (*sparse_types, *ragged_value_types, *(default.dtype for default in dense_defaults)):
        expect_dtype(dtype, "a feature", FEATURE_TYPES)
    if any(shape is None or None in shape[1:] for shape in dense_shapes):
        raise ShapeError("only the first size of a dense feature may be left open")
    batch = serialized.shape
    rank = None if batch is None else len(batch) + 1
    shapes = [None if batch is None or shape is None else checked(batch + shape) for shape in dense_shapes]
    return [
        *[Spec(int64, (None, rank))] * num_sparse,
        *(Spec(dtype, (None,)) for dtype in sparse_types),
        *[dense_shape_of(batch[0] if batch else None, rank)] * num_sparse,
        *(Spec(default.dtype, shape) for default, shape in zip(dense_defaults, shapes)),
        *(Spec(dtype, (None,)) for dtype in ragged_value_types),
        *(Spec(expect_dtype(dtype, "a split type"), (None,)) for dtype in ragged_split_types),
    ]


@op("ParseExample", types="string string *_types", outputs=PARSED)
def parse(
    serialized: Spec,
    names: Spec,
    inputs: Specs,
    *,
    Nsparse: int,
    Ndense: int,
    sparse_types: DTypes,
    Tdense: DTypes,
    dense_shapes: Shapes,
) -> Specs:
    """Like ParseExampleV2. `inputs` holds each sparse key, each dense key, then each dense default."""
    if min(Nsparse, Ndense) < 0 or [x.dtype for x in inputs[Nsparse + Ndense :]] != list(Tdense):
        raise ShapeError(f"{len(inputs)} inputs do not fit {Nsparse} sparse and {Ndense} dense features")
    for key in inputs[: Nsparse + Ndense]:
        expect_dtype(key.dtype, "a key", [string])
        expect_rank(key, "a key", 0)
    expect_rank(serialized, "serialized", 1)
    keys = [Spec(string, (count,)) for count in (Nsparse, Ndense, 0)]
    return parse_v2(
        serialized, names, keys[0], keys[1], keys[2], inputs[Nsparse + Ndense :], num_sparse=Nsparse,
        sparse_types=sparse_types, ragged_value_types=(), ragged_split_types=(), dense_shapes=dense_shapes,
    )  # fmt: skip


@op("ParseSingleExample", types="string *Tdense", outputs=PARSED)
def parse_single(
    serialized: Spec,
    dense_defaults: Specs,
    *,
    num_sparse: int,
    sparse_keys: tuple[bytes, ...],
    dense_keys: tuple[bytes, ...],
    sparse_types: DTypes,
    dense_shapes: Shapes,
) -> Specs:
    """Like ParseExampleV2, for one Example, with the keys as attributes."""
    one = Spec(string, expect_rank(serialized, "serialized", 0))
    sparse, dense, ragged = (Spec(string, (len(keys),)) for keys in (sparse_keys, dense_keys, ()))
    return parse_v2(
        one, one, sparse, dense, ragged, dense_defaults, num_sparse=num_sparse, sparse_types=sparse_types,
        ragged_value_types=(), ragged_split_types=(), dense_shapes=dense_shapes,
    )  # fmt: skip


@op("DecodeJSONExample", types="string", outputs=("binary_examples",))
def from_json(json_examples: Spec) -> Spec:
    """Examples in protobuf's JSON form, serialized."""
    return Spec(string, json_examples.shape)
