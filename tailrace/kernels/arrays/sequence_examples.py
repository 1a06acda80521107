"""Array kernels that parse tf.train.SequenceExamples, on the host."""

from __future__ import annotations

import math
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from tailrace.kernels.arrays.examples import feature_values, messages, parse_features
from tailrace.kernels.arrays.primitives import zeros
from tailrace.kernels.arrays.ragged import Parts, coordinates, flattened, nested, splits_of
from tailrace.kernels.context import Context
from tailrace.registry import DType, DTypes, Error, Shapes, kernel
from tailrace.registry.dtypes import int64, string

Lists = dict[bytes, Any]
GROUPS = ("context_sparse", "context_dense", "feature_list_sparse", "feature_list_dense")


def _steps(examples: list[Lists], key: bytes, dtype: DType) -> Parts:
    """The values, the number of them in each step, and the number of steps in each example."""
    lists = [example.get(key, ()) for example in examples]
    rows = [feature_values(feature, key, dtype) for steps in lists for feature in steps]
    return *flattened(rows, dtype), np.array(list(map(len, lists)), int64)


def _sparse(values: np.ndarray, lengths: np.ndarray, counts: np.ndarray) -> Parts:
    places, shape = nested([counts, lengths])
    return np.stack(places, 1), values, np.array(shape, int64)


def _dense(
    examples: list[Lists], key: bytes, dtype: DType, shape: Any, optional: bool, context: Context | None
) -> Parts:
    if not optional and not all(key in example for example in examples):
        raise Error(f"the feature list {key!r} is required, but an example lacks it")
    values, lengths, counts = _steps(examples, key, dtype)
    if (wrong := lengths != math.prod(shape)).any():
        raise Error(f"a step of {key!r} has {lengths[wrong][0]} values, which do not fill {list(shape)}")
    if context:
        context.check_rows(len(examples) * counts.max(initial=0) * math.prod(shape), values)
    padded = zeros(np, (len(examples), counts.max(initial=0), *shape), dtype)
    padded[coordinates(counts)] = values.reshape(len(lengths), *shape)
    return padded, counts


@kernel("ParseSequenceExampleV2", device="cpu")
def parse_sequences_v2(
    serialized: np.ndarray,
    names: np.ndarray,
    *inputs: Any,
    context_sparse_types: DTypes,
    context_dense_shapes: Shapes,
    feature_list_sparse_types: DTypes,
    feature_list_dense_types: DTypes,
    feature_list_dense_shapes: Shapes,
    context_ragged_value_types: DTypes = (),
    context_ragged_split_types: DTypes = (),
    feature_list_ragged_value_types: DTypes = (),
    feature_list_ragged_split_types: DTypes = (),
    context: Context | None = None,
) -> list[np.ndarray]:
    *context_keys, sparse_keys, dense_keys, ragged_keys, optional, defaults = inputs
    parsed, lone = messages("SequenceExample", serialized), int(not serialized.ndim)
    types = context_sparse_types, context_dense_shapes, context_ragged_value_types, context_ragged_split_types
    examples = [{pair.key: pair.steps.features for pair in example.lists.pairs} for example in parsed]
    sparse = [_sparse(*_steps(examples, *each)) for each in zip(sparse_keys.flat, feature_list_sparse_types)]
    dense = [
        _dense(examples, key, dtype, shape, may_lack, context)
        for key, dtype, shape, may_lack in zip(
            dense_keys.flat, feature_list_dense_types, feature_list_dense_shapes, optional.flat
        )
    ]
    ragged = [_steps(examples, *each) for each in zip(ragged_keys.flat, feature_list_ragged_value_types)]
    split_types = list(zip(ragged, feature_list_ragged_split_types))
    return [
        *parse_features(parsed, lone, context_keys, defaults, *types, None, lone_splits=True),
        *(indices[:, lone:] for indices, _, _ in sparse),
        *(values for _, values, _ in sparse),
        *(shape[lone:] for _, _, shape in sparse),
        *(part[0, ...] if lone else part for parts in zip(*dense) for part in parts),
        *(values for values, _, _ in ragged),
        *(splits_of(counts, dtype) for (_, _, counts), dtype in split_types),
        *(splits_of(lengths, dtype) for (_, lengths, _), dtype in split_types),
    ]


def _without_ragged(
    serialized: np.ndarray, keys: list[Any], optional: Any, defaults: list[np.ndarray], attrs: dict[str, Any]
) -> list[np.ndarray]:
    """`keys` has those of each of the GROUPS, and `optional` those of the dense lists that may be missing."""
    arrays = [np.array(group, string) for group in keys[:2] + [[]] + keys[2:] + [[]]]
    flags = np.array([key in optional for key in keys[3]], bool)
    types = {name: value for name, value in attrs.items() if name.endswith(("_types", "_shapes", "context"))}
    return parse_sequences_v2(serialized, serialized, *arrays, flags, defaults, **types)


@kernel("ParseSequenceExample", device="cpu")
def parse_sequences(
    serialized: np.ndarray, names: Any, defaults: list[np.ndarray], *, context: Context, **attrs: Any
) -> Any:
    keys, optional = (
        [attrs[f"{group}_keys"] for group in GROUPS],
        attrs["feature_list_dense_missing_assumed_empty"],
    )
    return _without_ragged(serialized, keys, optional, defaults, attrs | {"context": context})


@kernel("ParseSingleSequenceExample", device="cpu")
def parse_sequence(
    serialized: np.ndarray, optional: Any, inputs: list[np.ndarray], name: Any, **attrs: Any
) -> Any:
    bounds = list(accumulate((attrs[f"N{group}"] for group in GROUPS), initial=0))
    keys = [[key.item() for key in inputs[start:stop]] for start, stop in pairwise(bounds)]
    outputs = _without_ragged(serialized, keys, optional.ravel().tolist(), inputs[bounds[-1] :], attrs)
    return outputs[: len(outputs) - len(keys[3])]
