"""Rules that make a node cheaper, or unnecessary. Each looks at one node, and never edits the plan."""

from __future__ import annotations

from typing import Any

import numpy as np

from tailrace.executor.constants import Constant
from tailrace.executor.planned import PlanNode, PlanTensor
from tailrace.executor.planner.rules import has_open_shape, rewrite, shrinks, specializer
from tailrace.executor.routes import lower
from tailrace.graph.apply import apply
from tailrace.graph.node import Tensor
from tailrace.graph.ops.primitives import broadcast, reshape, transpose, view
from tailrace.kernels.context import Context, Variable
from tailrace.registry import Specs
from tailrace.registry.dtypes import INTEGERS
from tailrace.registry.folding import SMALL
from tailrace.registry.kernels import find_kernel
from tailrace.registry.layout import Layout, merge_axes
from tailrace.registry.ops import OPS
from tailrace.registry.spec import fits


@rewrite("VarHandleOp")
def find_variable(node: PlanNode) -> Tensor:
    kernel: Any = find_kernel(node.op, "array", "cpu", None)
    context = Context(node.name, specializer().runtime.state)
    variable = kernel.function(**kernel.options(node.attrs, context=context))
    return Constant(variable, node.specs[0].contents).output()


@rewrite("ReadVariableOp")
def freeze_variable(node: PlanNode) -> Tensor | None:
    """A variable is a constant until something assigns it."""
    runtime, variable, out = specializer().runtime, node.inputs[0].value, node.specs[0]
    if (
        not isinstance(variable, Variable)
        or variable.mutable
        or runtime.all_mutable
        or not variable.initialized
    ):
        return None
    (value,) = runtime.constants.derived(variable, (), lambda: [runtime.on_host(variable.read())])
    return value if value.dtype == out.dtype and fits(value.shape, out.shape) else None


@rewrite("ResourceGather", when=has_open_shape)
def read_before_gathering(node: PlanNode) -> Any:
    """Its lowering needs no more than a rank, and lets the variable be a constant."""
    lowering: Any = find_kernel(node.op, "lowering", "cpu", None)
    return None if node.inputs[1].shape is None else lower(lowering, node.inputs, node.attrs, node.specs)


@rewrite("Minimum")
def clamp_to_one_value(node: PlanNode) -> Tensor | None:
    """min(n, max(n, x)) is n. TensorFlow's ragged tensors count their rows that way."""
    bound, raised = node.inputs
    same = raised.node.op == "Maximum" and bound in raised.node.inputs and bound.shape == raised.shape == ()
    return bound if same and bound.dtype in INTEGERS else None


@rewrite("_View")
def compose_views(node: PlanNode) -> Tensor | None:
    (x,), layout = node.inputs, node.attrs["layout"]
    if x.base is x:
        return None
    composed = x.layout.compose(layout)
    return view(apply("_Copy", x), layout) if composed is None else view(x.base, composed)


@rewrite(*[name for name, op in OPS.items() if op.formula and not op.stateful])
def transpose_afterwards(node: PlanNode) -> Tensor | None:
    """The work can then join whatever made its operand, and the transposition can cancel the next."""
    out, whole = node.specs[0], []
    for x in node.inputs:
        if x.size == out.size:
            if x.base is x or x.shape != out.shape or x.layout.contiguous:
                return None
            whole.append(x)
    if not out.size or not whole:
        return None
    order, producer = whole[0].layout.order, whole[0].base.node
    if not (OPS[producer.op].formula or (producer.facts and producer.facts.takes_epilogue)):
        return None
    if not all(x.base.size == x.size and x.layout.transpose(order).contiguous for x in whole):
        return None
    stored = [
        transpose(reshape(x, (1,) * (len(order) - len(x.shape)) + x.shape), order) if x.shape else x
        for x in node.inputs
    ]
    return transpose(apply(node.op, *stored, **node.attrs), np.argsort(order).tolist())


@rewrite("_View", when=shrinks)
def compute_only_kept_rows(node: PlanNode) -> Tensor | None:
    """A language model scores each word of a prompt, and then keeps the scores of the last."""
    (x,), layout = node.inputs, node.attrs["layout"]
    if not (layout.shape and 0 < 2 * layout.size <= x.size) or (product := _product_behind(x)) is None:
        return None
    depth, width = product.inputs[1].shape
    *outer, last = layout.strides
    if (layout.shape[-1], last, layout.offset % width) != (width, 1, 0) or any(
        step % width for step in outer
    ):
        return None
    if x.node is not product:
        operands = [view(broadcast(y, x.shape), layout) for y in x.node.inputs]
        return apply(x.node.op, *operands, **x.node.attrs)
    kept = Layout(
        (*layout.shape[:-1], depth),
        (*[step // width * depth for step in outer], 1),
        layout.offset // width * depth,
    )
    a = reshape(view(product.inputs[0], kept), (layout.size // width, depth))
    return reshape(apply("_MatMul", a, product.inputs[1]), layout.shape)


def _product_behind(x: PlanTensor) -> PlanNode | None:
    """The product of two matrices that x is, perhaps with a bias, if nothing else needs it."""
    plan, node = specializer(), x.node
    if len(plan.source.named_outputs) > 1:  # a Split or an Unpack keeps the other rows too
        return None
    if node.op == "AddV2" and x not in plan.shared and node.inputs[0].whole and node.inputs[0].size == x.size:
        x = node.inputs[0].base
    alone = x not in plan.shared and x.node not in plan.islands and node not in plan.islands
    return x.node if alone and x.node.op == "_MatMul" and len(x.shape) == 2 else None


@rewrite("_Take")
def take_at_known_place(node: PlanNode) -> Tensor | None:
    (x, shift), layout = node.inputs, node.attrs["layout"]
    return (
        None if shift.value is None else view(x, layout._replace(offset=layout.offset + shift.value.item()))
    )


@rewrite("_Take")
def take_from_view(node: PlanNode) -> Tensor | None:
    """The dense copy is a node of its own, so that it can leave a loop."""
    x, shift = node.inputs
    return None if x.layout.contiguous else apply("_Take", apply("_Copy", x), shift, **node.attrs)


def _is_by_one(inputs: Specs, outputs: Specs) -> bool:
    x, y = inputs
    one = y.value is not None and y.size == 1 and y.dtype.kind in "iuf" and y.value.item() == 1
    return one and x.static and x.shape == outputs[0].shape


@rewrite("Mul", "RealDiv", when=_is_by_one)
def times_one(node: PlanNode) -> Tensor:
    return node.inputs[0]


@rewrite("_Conv", "_DepthwiseConv")
def absorb_padding(node: PlanNode) -> Tensor | None:
    """A convolution pads with zeros by itself."""
    x, filter = node.inputs
    padded = x.base.node
    if padded.op != "_Put" or not x.whole:
        return None
    blank, image, shift = padded.inputs
    fill = blank.base.value
    if fill is None or fill.size > SMALL or fill.any() or shift.value is None or shift.value.any():
        return None
    place, volume = padded.attrs["layout"], Layout.dense(x.shape)
    corner = [place.offset // stride % n for n, stride in zip(x.shape, volume.strides)]
    extents = {stride: n for n, stride in zip(place.shape, place.strides) if n > 1}
    shape = [extents.get(stride, 1) if n > 1 else 1 for n, stride in zip(x.shape, volume.strides)]
    same = merge_axes([Layout(tuple(shape), volume.strides, place.offset)]) == merge_axes([place])
    if not same or shape[::4] != [*x.shape[::4]] or any(a + n > m for a, n, m in zip(corner, shape, x.shape)):
        return None
    before = tuple(a + b for a, b in zip(node.attrs["before"], corner[1:4]))
    attrs: dict[str, Any] = node.attrs | {"before": before}
    return apply(node.op, reshape(image, shape), filter, **attrs)
