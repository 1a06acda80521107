"""Variables. A handle carries the declared dtype and shape, so that reads have them too."""

from __future__ import annotations

from typing import Any

from tailrace.graph.apply import raw_ops as ops
from tailrace.graph.node import Node, Tensor
from tailrace.registry import DType, Shape, ShapeError, Spec, lowering, op
from tailrace.registry.dtypes import INDICES, bool_, dtype_name, int32, resource
from tailrace.registry.ops import OPS
from tailrace.registry.spec import Contents, merge_shapes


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
    merge_shapes(read(resource, dtype=value.dtype).shape, value.shape, "the variable's shape and the value's")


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
    return OPS["Shape"].infer([value], {"out_type": out_type})[0]


@op("DisableCopyOnRead", types="resource", outputs=())
def disable_copy_on_read(resource: Spec) -> None:
    """Does nothing: a read never copies."""


@lowering("DisableCopyOnRead")
def _nothing(resource: Tensor) -> tuple[()]:
    return ()


def _check_indices(indices: Spec) -> None:
    if indices.dtype not in INDICES:
        raise ShapeError(f"indices must be int32 or int64, but are {dtype_name(indices.dtype)}")


@op("ResourceGather", types="resource Tindices", stateful=True)
def gather(
    resource: Spec, indices: Spec, *, batch_dims: int = 0, validate_indices: bool = True, dtype: DType
) -> Spec:
    """Rows of the variable, along the first axis after the batch axes."""
    _check_indices(indices)
    shape = read(resource, dtype=dtype).shape
    if shape is None or indices.shape is None:
        return Spec(dtype, None)
    batch = batch_dims + len(indices.shape) * (batch_dims < 0)
    if not 0 <= batch <= min(len(shape) - 1, len(indices.shape)):
        raise ShapeError(f"batch_dims={batch_dims} leaves no axis of {Spec(dtype, shape)} to gather along")
    merge_shapes(shape[:batch], indices.shape[:batch], "the batch axes")
    return Spec(dtype, (*indices.shape, *shape[batch + 1 :]))


@lowering("ResourceGather")
def _gather(resource: Tensor, indices: Tensor, *, batch_dims: int, dtype: DType) -> Any:
    batch = batch_dims + len(indices.shape) * (batch_dims < 0)
    return ops.GatherV2(ops.ReadVariableOp(resource, dtype=dtype), indices, batch, batch_dims=batch)


@op("ResourceGatherNd", types="resource Tindices", stateful=True)
def gather_nd(resource: Spec, indices: Spec, *, dtype: DType) -> Spec:
    """Slices of the variable, each named by a row of coordinates."""
    gathering = OPS["GatherNd"]
    return gathering.infer([read(resource, dtype=dtype), indices], gathering.defaults)[0]


@lowering("ResourceGatherNd")
def _gather_nd(resource: Tensor, indices: Tensor, *, dtype: DType) -> Any:
    return ops.GatherNd(ops.ReadVariableOp(resource, dtype=dtype), indices)


def scatter(resource: Spec, indices: Spec, updates: Spec) -> None:
    """Merges `updates`, or one scalar, into the variable's rows at `indices`, in order."""
    _check_indices(indices)
    read(resource, dtype=updates.dtype)


def scatter_nd(ref: Spec, indices: Spec, updates: Spec, *, use_locking: bool = True) -> None:
    """Merges `updates` into the variable's slices, each named by a row of coordinates, in order."""
    scatter(ref, indices, updates)
    if indices.shape == ():
        raise ShapeError("indices is a scalar, but must hold rows of coordinates")


for _kind in ("Update", "Add", "Sub", "Mul", "Div", "Min", "Max"):
    op(f"ResourceScatter{_kind}", types="resource Tindices dtype", outputs=(), assigns=True)(scatter)
for _kind in ("Update", "Add", "Sub", "Min", "Max"):
    op(f"ResourceScatterNd{_kind}", types="resource Tindices T", outputs=(), assigns=True)(scatter_nd)
