"""Serialized tf.train.SequenceExamples: a context like an Example's, and lists of features by step."""

from __future__ import annotations

from typing import Any

from tailrace.graph.ops.examples import FEATURE_TYPES, PARSED, expect_keys, parse_v2
from tailrace.graph.ops.rules import checked, expect_dtype, expect_rank
from tailrace.registry import DTypes, ShapeError, Shapes, Spec, Specs, op
from tailrace.registry.dtypes import bool_, int64, string

Keys = tuple[bytes, ...]
CONTEXT = tuple(f"*context_{name[1:]}" for name in PARSED)
STEPS = tuple(f"*feature_list_{name[1:]}" for name in (*PARSED, "*dense_lengths"))
RAGGED_CONTEXT = ("*context_ragged_values", "*context_ragged_row_splits")
RAGGED_STEPS = tuple(f"*feature_list_ragged_{name}" for name in ("values", "outer_splits", "inner_splits"))


@op(
    "ParseSequenceExampleV2",
    types="string string string string string string string string bool *Tcontext_dense",
    outputs=(*CONTEXT, *RAGGED_CONTEXT, *STEPS, *RAGGED_STEPS),
)
def parse_sequences_v2(
    serialized: Spec,
    debug_name: Spec,
    context_sparse_keys: Spec,
    context_dense_keys: Spec,
    context_ragged_keys: Spec,
    feature_list_sparse_keys: Spec,
    feature_list_dense_keys: Spec,
    feature_list_ragged_keys: Spec,
    feature_list_dense_missing_assumed_empty: Spec,
    context_dense_defaults: Specs,
    *,
    Ncontext_sparse: int = 0,
    context_sparse_types: DTypes = (),
    context_ragged_value_types: DTypes = (),
    context_ragged_split_types: DTypes = (),
    context_dense_shapes: Shapes = (),
    Nfeature_list_sparse: int = 0,
    Nfeature_list_dense: int = 0,
    feature_list_dense_types: DTypes = (),
    feature_list_sparse_types: DTypes = (),
    feature_list_ragged_value_types: DTypes = (),
    feature_list_ragged_split_types: DTypes = (),
    feature_list_dense_shapes: Shapes = (),
) -> Specs:
    """The features of one SequenceExample or a vector of them. Dense lists are padded to the most steps."""
    context = parse_v2(
        serialized, debug_name, context_sparse_keys, context_dense_keys, context_ragged_keys,
        context_dense_defaults, num_sparse=Ncontext_sparse, sparse_types=context_sparse_types,
        ragged_value_types=context_ragged_value_types, ragged_split_types=context_ragged_split_types,
        dense_shapes=context_dense_shapes,
    )  # fmt: skip
    sparse, dense, ragged = (
        feature_list_sparse_types,
        feature_list_dense_types,
        feature_list_ragged_value_types,
    )
    expect_keys(feature_list_sparse_keys, sparse)
    expect_keys(feature_list_dense_keys, dense)
    expect_keys(feature_list_dense_missing_assumed_empty, dense)
    expect_keys(feature_list_ragged_keys, ragged)
    stated = Nfeature_list_sparse, Nfeature_list_dense, len(feature_list_dense_shapes)
    if (*stated, len(feature_list_ragged_split_types)) != (len(sparse), len(dense), len(dense), len(ragged)):
        raise ShapeError("the attributes disagree on the number of feature lists")
    for dtype in (*sparse, *dense, *ragged):
        expect_dtype(dtype, "a feature list", FEATURE_TYPES)
    steps: Any = feature_list_dense_shapes
    if any(shape is None or None in shape for shape in (*context_dense_shapes, *steps)):
        raise ShapeError("the shape of a dense feature must be fully known")
    batch = serialized.shape
    rank = None if batch is None else len(batch) + 2
    shapes = [None if batch is None else checked((*batch, None, *shape)) for shape in steps]
    return [
        *context,
        *[Spec(int64, (None, rank))] * len(sparse),
        *(Spec(dtype, (None,)) for dtype in sparse),
        *[Spec(int64, (rank,))] * len(sparse),
        *map(Spec, dense, shapes),
        *[Spec(int64, batch)] * len(dense),
        *(Spec(dtype, (None,)) for dtype in ragged),
        *[Spec(expect_dtype(dtype, "a split type"), (None,)) for dtype in feature_list_ragged_split_types]
        * 2,
    ]


def _without_ragged(serialized: Spec, defaults: Specs, counts: tuple[int, ...], **attrs: Any) -> Specs:
    """`counts` are those of the sparse and dense keys of the context, then of the lists."""
    keys = [Spec(string, (count,)) for count in (*counts[:2], 0, *counts[2:], 0)]
    attrs |= {
        "Ncontext_sparse": counts[0],
        "Nfeature_list_sparse": counts[2],
        "Nfeature_list_dense": counts[3],
    }
    inputs: list[Any] = [serialized, serialized, *keys, Spec(bool_, counts[3:]), defaults]
    return parse_sequences_v2(*inputs, **attrs)


@op("ParseSequenceExample", types="string string *Tcontext_dense", outputs=(*CONTEXT, *STEPS))
def parse_sequences(
    serialized: Spec,
    debug_name: Spec,
    context_dense_defaults: Specs,
    *,
    feature_list_dense_missing_assumed_empty: Keys,
    context_sparse_keys: Keys,
    context_dense_keys: Keys,
    feature_list_sparse_keys: Keys,
    feature_list_dense_keys: Keys,
    Ncontext_sparse: int = 0,
    Ncontext_dense: int = 0,
    Nfeature_list_sparse: int = 0,
    Nfeature_list_dense: int = 0,
    context_sparse_types: DTypes = (),
    feature_list_dense_types: DTypes = (),
    context_dense_shapes: Shapes = (),
    feature_list_sparse_types: DTypes = (),
    feature_list_dense_shapes: Shapes = (),
) -> Specs:
    """Like ParseSequenceExampleV2, for a vector, with the keys as attributes."""
    keys = context_sparse_keys, context_dense_keys, feature_list_sparse_keys, feature_list_dense_keys
    return _without_ragged(
        Spec(string, expect_rank(serialized, "serialized", 1)), context_dense_defaults, tuple(map(len, keys)),
        context_sparse_types=context_sparse_types, context_dense_shapes=context_dense_shapes,
        feature_list_sparse_types=feature_list_sparse_types,
        feature_list_dense_types=feature_list_dense_types,
        feature_list_dense_shapes=feature_list_dense_shapes,
    )  # fmt: skip


@op("ParseSingleSequenceExample", types="string string *_types string", outputs=(*CONTEXT, *STEPS[:-1]))
def parse_sequence(
    serialized: Spec,
    feature_list_dense_missing_assumed_empty: Spec,
    inputs: Specs,
    debug_name: Spec,
    *,
    Ncontext_sparse: int = 0,
    Ncontext_dense: int = 0,
    Nfeature_list_sparse: int = 0,
    Nfeature_list_dense: int = 0,
    context_sparse_types: DTypes = (),
    Tcontext_dense: DTypes = (),
    feature_list_dense_types: DTypes = (),
    context_dense_shapes: Shapes = (),
    feature_list_sparse_types: DTypes = (),
    feature_list_dense_shapes: Shapes = (),
) -> Specs:
    """Like ParseSequenceExample, for one. `inputs` holds each key, and then each default of the context."""
    counts = Ncontext_sparse, Ncontext_dense, Nfeature_list_sparse, Nfeature_list_dense
    keys = [x for x in inputs[: sum(counts)] if x.dtype == string and not x.shape]
    if min(counts) < 0 or len(keys) != sum(counts):
        raise ShapeError(f"{len(inputs)} inputs do not start with {sum(counts)} keys")
    outputs = _without_ragged(
        Spec(string, expect_rank(serialized, "serialized", 0)), inputs[sum(counts) :], counts,
        context_sparse_types=context_sparse_types, context_dense_shapes=context_dense_shapes,
        feature_list_sparse_types=feature_list_sparse_types,
        feature_list_dense_types=feature_list_dense_types,
        feature_list_dense_shapes=feature_list_dense_shapes,
    )  # fmt: skip
    return outputs[: len(outputs) - Nfeature_list_dense]
