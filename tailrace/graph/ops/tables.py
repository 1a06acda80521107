"""Hash tables, which live in the session and on the host. A handle carries the dtype and shape of a value."""

from __future__ import annotations

from functools import partial
from typing import Any

from tailrace.graph.ops.parameters import parameters_of
from tailrace.graph.ops.rules import expect_dtype, expect_rank
from tailrace.registry import DType, Shape, ShapeError, Spec, Specs, op
from tailrace.registry.dtypes import INDICES, PLAIN, int64, resource, string
from tailrace.registry.spec import Contents, merge_shapes

declare = partial(op, outputs=("table_handle",), stateful=True)


def shared(*, container: str = "", shared_name: str = "", use_node_name_sharing: bool = False) -> None:
    """The attributes by which nodes find the same resource."""


@declare("AnonymousMutableHashTableOfTensors")
def anonymous_of_tensors(*, key_dtype: DType, value_dtype: DType, value_shape: Shape = ()) -> Spec:
    """Like MutableHashTableOfTensorsV2, but a new table each time that it runs."""
    return _handle(key_dtype, value_dtype, value_shape)


@declare("AnonymousHashTable")
@declare("AnonymousMutableHashTable")
def anonymous(*, key_dtype: DType, value_dtype: DType) -> Spec:
    """A new table each time that it runs."""
    return _handle(key_dtype, value_dtype)


def _handle(key_dtype: DType, value_dtype: DType, value_shape: Shape = (), **others: Any) -> Spec:
    expect_dtype(key_dtype, "key_dtype", INDICES | {string})
    expect_dtype(value_dtype, "value_dtype", PLAIN | {string})
    if value_shape is None or None in value_shape:
        raise ShapeError("value_shape must be fully known")
    return Spec(resource, (), contents=Contents(value_dtype, value_shape, None))


@declare("HashTableV2")
@declare("MutableHashTableV2")
@parameters_of(shared, anonymous)
def table(**attrs: Any) -> Spec:
    """The session's table called `shared_name`, or else called like the node. A fixed one is filled once."""
    return _handle(**attrs)


@declare("MutableHashTableOfTensorsV2")
@parameters_of(shared, anonymous_of_tensors)
def table_of_tensors(**attrs: Any) -> Spec:
    """Like MutableHashTableV2, with a tensor for each key."""
    return _handle(**attrs)


@declare("AnonymousMutableDenseHashTable", types="key_dtype key_dtype")
@parameters_of(anonymous_of_tensors)
def anonymous_dense(
    empty_key: Spec,
    deleted_key: Spec,
    *,
    initial_num_buckets: int = 131072,
    max_load_factor: float = 0.8,
    **attrs: Any,
) -> Spec:
    """Like MutableDenseHashTableV2, but a new table each time that it runs."""
    expect_dtype(empty_key.dtype, "empty_key", [attrs["key_dtype"]])
    expect_rank(empty_key, "empty_key", 0, 1)
    merge_shapes(empty_key.shape, deleted_key.shape, "the shapes of empty_key and deleted_key")
    handle = _handle(**attrs)
    # Where a key is a vector, the shape of what is found does not follow from that of a value.
    return handle if empty_key.shape == () else Spec(resource, ())


@declare("MutableDenseHashTableV2", types="key_dtype key_dtype")
@parameters_of(shared, anonymous_dense)
def dense_table(*inputs: Spec, **attrs: Any) -> Spec:
    """A mutable table whose keys may be vectors. It imports buckets, which two keys mark as free."""
    return anonymous_dense(*inputs, **attrs)


@op("LookupTableFindV2", types="resource Tin Tout", outputs=("values",), stateful=True)
def find(table_handle: Spec, keys: Spec, default_value: Spec) -> Spec:
    """The value of each key, or the default."""
    each = table_handle.contents and table_handle.contents.shape
    if each is None and default_value.shape == ():
        each = ()
    return Spec(default_value.dtype, None if each is None or keys.shape is None else (*keys.shape, *each))


@op("InitializeTableV2", types="resource Tkey Tval", outputs=(), stateful=True)
@op("LookupTableImportV2", types="resource Tin Tout", outputs=(), stateful=True)
def fill(table_handle: Spec, keys: Spec, values: Spec) -> None:
    """Makes these pairs the table's contents."""


@op("InitializeTableFromTextFileV2", types="resource string", outputs=(), stateful=True)
def fill_from_file(
    table_handle: Spec,
    filename: Spec,
    *,
    key_index: int,
    value_index: int,
    vocab_size: int = -1,
    delimiter: bytes = b"\t",
    offset: int = 0,
) -> None:
    """Fills the table from a file in the model's folder. A column of -1 is the line's number, -2 the line."""
    expect_rank(filename, "filename", 0)
    if min(key_index, value_index) < -2 or len(delimiter) != 1:
        raise ShapeError("key_index and value_index must be at least -2, and the delimiter must be one byte")


@op("LookupTableInsertV2", types="resource Tin Tout", outputs=(), stateful=True)
def insert(table_handle: Spec, keys: Spec, values: Spec) -> None:
    """Adds pairs to a mutable table, or replaces them."""


@op("LookupTableRemoveV2", types="resource Tin", outputs=(), stateful=True)
def remove(table_handle: Spec, keys: Spec) -> None:
    """Removes those of the keys that a mutable table has."""


@op("LookupTableSizeV2", types="resource", outputs=("size",), stateful=True)
def size(table_handle: Spec) -> Spec:
    """The number of keys."""
    return Spec(int64, ())


@op("LookupTableExportV2", types="resource", outputs=("keys", "values"), stateful=True)
def export(table_handle: Spec, *, Tkeys: DType, Tvalues: DType) -> Specs:
    """All the keys and their values, in the order in which they were added."""
    each = table_handle.contents and table_handle.contents.shape
    return Spec(Tkeys, (None,)), Spec(Tvalues, None if each is None else (None, *each))


@op("_FindFixed")
@op("_FindLatest", stateful=True)
def _find(keys: Spec, defaults: Spec, *, table: Any) -> Spec:
    """LookupTableFindV2 in the table itself, through its native index. There is a default for each key."""
    return Spec(defaults.dtype, defaults.shape)


@op("_TableSize", stateful=True)
def _size(*, table: Any) -> Spec:
    """LookupTableSizeV2 of a mutable table, by its native index."""
    return Spec(int64, ())
