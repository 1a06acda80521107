"""Variables. A handle carries the declared dtype and shape, so that reads have them too."""

from __future__ import annotations

from typing import Any

import numpy as np

from tailrace.graph.node import Node, Tensor
from tailrace.graph.ops import gathers
from tailrace.graph.ops.parameters import parameters_of
from tailrace.graph.ops.rules import MAX_RANK, expect_choice, expect_dtype, expect_rank, expect_shape
from tailrace.graph.ops.shapes import shape_
from tailrace.graph.ops.slices import strided_slice_update
from tailrace.registry import DType, Shape, ShapeError, Spec, lowering, op
from tailrace.registry.dtypes import bool_, dtype_name, int32, int64, resource
from tailrace.registry.spec import Contents


def resource_name(node: Node) -> str:
    """What a session knows the variable or the table of this node by."""
    return node.attrs["shared_name"] or node.name


@op("VarHandleOp", types="", outputs=("resource",), stateful=True)
def handle(*, container: str = "", shared_name: str = "", dtype: DType, shape: Shape) -> Spec:
    """The session's variable called `shared_name`, or else called like the node."""
    return Spec(resource, (), contents=Contents(dtype, shape, None))


@op("ReadVariableOp", types="resource", outputs=("value",), stateful=True)
def read(resource: Spec, *, dtype: DType) -> Spec:
    """The variable's value."""
    held = resource.contents
    if held is not None and held.dtype != dtype:
        raise ShapeError(f"the variable is {dtype_name(held.dtype)}, not {dtype_name(dtype)}")
    return Spec(dtype, held and held.shape)


@op("AssignAddVariableOp", types="resource dtype", outputs=(), assigns=True)
@op("AssignSubVariableOp", types="resource dtype", outputs=(), assigns=True)
def update(resource: Spec, value: Spec) -> None:
    """Adds to the variable, or subtracts from it, a value of its own shape."""
    expect_shape(value, "value", read(resource, dtype=value.dtype).shape)


@op("AssignVariableOp", types="resource dtype", outputs=(), assigns=True)
def assign(resource: Spec, value: Spec, *, validate_shape: bool = False) -> None:
    """Replaces the variable's value."""
    update(resource, value)


@op("VarIsInitializedOp", types="resource", outputs=("is_initialized",), stateful=True)
def is_initialized(resource: Spec) -> Spec:
    """Whether the variable has a value."""
    return Spec(bool_, ())


@op("VariableShape", types="resource", stateful=True)
def variable_shape(input: Spec, *, out_type: DType = int32) -> Spec:
    """The shape of the variable's value."""
    value = Spec(input.dtype, input.contents and input.contents.shape)
    return shape_(value, out_type=out_type)


@op("DisableCopyOnRead", types="resource", outputs=())
def disable_copy_on_read(resource: Spec) -> None:
    """Does nothing: a read never copies."""


@lowering("DisableCopyOnRead")
def _nothing(resource: Tensor) -> tuple[()]:
    return ()


@op("ResourceGather", types="resource Tindices", stateful=True)
def gather(
    resource: Spec, indices: Spec, *, batch_dims: int = 0, validate_indices: bool = True, dtype: DType
) -> Spec:
    """Rows of the variable, along the first axis after the batch axes."""
    expect_dtype(indices.dtype, "indices")
    axis = batch_dims + (indices.rank or 0) * (batch_dims < 0)
    value = read(resource, dtype=dtype)
    return gathers.gather_v2(value, indices, Spec(int64, (), np.array(axis)), batch_dims=batch_dims)


@op("ResourceGatherNd", types="resource Tindices", stateful=True)
def gather_nd(resource: Spec, indices: Spec, *, dtype: DType) -> Spec:
    """Slices of the variable, each named by a row of coordinates."""
    return gathers.gather_nd(read(resource, dtype=dtype), indices)


@op("ResourceStridedSliceAssign", types="resource Index Index Index T", outputs=(), assigns=True)
@parameters_of(strided_slice_update)
def strided_slice_assign(ref: Spec, begin: Spec, end: Spec, strides: Spec, value: Spec, **attrs: Any) -> None:
    """Broadcasts `value` over what StridedSlice would read of the variable."""
    strided_slice_update(read(ref, dtype=value.dtype), begin, end, strides, value, **attrs)


@op("ResourceCountUpTo", types="resource", assigns=True)
def count_up_to(resource: Spec, *, limit: int, T: DType) -> Spec:
    """The value of a scalar variable, to which 1 is then added. It is an error once that is `limit`."""
    expect_rank(read(resource, dtype=expect_dtype(T, "T")), "the variable", 0)
    return Spec(T, ())


def scatter(resource: Spec, indices: Spec, updates: Spec) -> None:
    """Merges `updates`, or one scalar, into the variable's rows at `indices`, in order."""
    expect_dtype(indices.dtype, "indices")
    read(resource, dtype=updates.dtype)


def scatter_nd(
    ref: Spec, indices: Spec, updates: Spec, *, use_locking: bool = True, bad_indices_policy: str = ""
) -> None:
    """Merges `updates` into the variable's slices, each named by a row of coordinates, in order."""
    scatter(ref, indices, updates)
    expect_choice(bad_indices_policy, "bad_indices_policy", "", "DEFAULT", "ERROR", "IGNORE")
    expect_rank(indices, "indices", 1, MAX_RANK)


for _kind in ("Update", "Add", "Sub", "Mul", "Div", "Min", "Max"):
    op(f"ResourceScatter{_kind}", types="resource Tindices dtype", outputs=(), assigns=True)(scatter)
for _kind in ("Update", "Add", "Sub", "Min", "Max"):
    op(f"ResourceScatterNd{_kind}", types="resource Tindices T", outputs=(), assigns=True)(scatter_nd)
