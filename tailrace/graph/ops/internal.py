"""Internal ops, which only the compiler makes."""

from __future__ import annotations

from tailrace.graph.node import Tensor
from tailrace.graph.ops.contents import ELEMENT_SHAPES
from tailrace.registry import Spec, Specs, lowering, op
from tailrace.registry.spec import merge_shapes


@op("_Copy", types="T", rearranges=True)
def _copy(x: Spec) -> Spec:
    """A view's elements in storage of their own."""
    return Spec(x.dtype, x.shape)


@op("_StandIn", types="", outputs=("*output",))
def _stand_in(*, specs: Specs) -> Specs:
    """Never runs."""
    return specs


@op("_Check", types="", outputs=(), stateful=True)
def _check() -> None:
    """Fails the run unless a condition on sizes from the data holds, which a shape rule has relied on."""


@op("_Transfer", types="T")
def _transfer(x: Spec) -> Spec:
    """x, from one home to another: the host, the GPU or Python."""
    return Spec(x.dtype, x.shape)


@op("_Append", types="T T")
def _append(x: Spec, rows: Spec, *, length: int) -> Spec:
    """x and then `rows`, in the memory of x if nothing else needs that. Any further rows are undefined."""
    return Spec(x.dtype, (length, *x.dims[1:]))


@op("_Agree", types="int64 int64", outputs=())
def _agree(expected: Spec, shape: Spec) -> None:
    """Fails the run unless a list's elements have the shape that is expected. Both are made of sizes."""
    merge_shapes(tuple(expected.known.tolist()), tuple(shape.known.tolist()), ELEMENT_SHAPES)


@lowering("_Agree")
def _lower_agree(expected: Tensor, shape: Tensor) -> tuple[()]:
    return ()
