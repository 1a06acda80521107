"""Rules that compose views, and move them to where they save work."""

from __future__ import annotations

import functools
import math
import operator

import numpy as np

from tailrace.executor.compiler.ir import PlanNode, PlanTensor
from tailrace.executor.compiler.rewrites.rule import rewrite, shrinks, specializer
from tailrace.graph.apply import apply
from tailrace.graph.node import Tensor
from tailrace.graph.ops.arithmetic import cast
from tailrace.graph.ops.primitives import broadcast, reshape, transpose, view
from tailrace.registry.dtypes import int64
from tailrace.registry.inference import SMALL
from tailrace.registry.layout import Layout
from tailrace.registry.ops import OPS
from tailrace.registry.sizes import (
    Size,
    exact_quotient,
    hint,
    is_backed,
    provably,
    same,
    split_by,
    symbols_in,
)


@rewrite("_View")
def follow_counter(node: PlanNode) -> Tensor | None:
    """A window that only moves with a loop's counter needs no size from the run, so a GPU keeps the loop."""
    (x,), layout = node.inputs, node.attrs["layout"]
    if type(offset := layout.offset) is not Size or not is_backed(layout[:2]) or same(layout.size, 0):
        return None
    moves = []
    for counter, symbol in specializer().symbolic.counters.items():
        if symbol in symbols_in(offset):
            step, offset = split_by(offset, symbol)
            moves.append((counter, step))
    if not moves or not is_backed([offset, *[step for _, step in moves]]):
        return None
    shift = functools.reduce(operator.add, [cast(counter, int64) * step for counter, step in moves])
    return apply("_Take", x, shift, layout=layout._replace(offset=offset))


@rewrite("_View")
def compose_views(node: PlanNode) -> Tensor | None:
    (x,), layout = node.inputs, node.attrs["layout"]
    if x.base is x:
        return None
    composed = x.layout.compose(layout)
    return view(apply("_Copy", x), layout) if composed is None else view(x.base, composed)


@rewrite("_View")
def skip_copy(node: PlanNode) -> Tensor | None:
    """A view that puts a copy's elements back as they lay has no need of the copy."""
    (x,), layout = node.inputs, node.attrs["layout"]
    if x.node.op != "_Copy" or x.node.island:
        return None
    (source,) = x.node.inputs
    composed = source.layout.compose(layout)
    return view(source.base, composed) if composed is not None and composed.contiguous else None


@rewrite("_Scan")
def scan_once(node: PlanNode) -> Tensor | None:
    """Lines that repeat have one scan. Keras makes a causal mask by scanning a square of ones."""
    (x,) = node.inputs
    distinct = x.layout
    for axis in (0, 2):
        if same(distinct.strides[axis], 0) and provably(x.shape[axis] > 0):
            distinct = distinct.window(axis, 0, 1)
    if same(distinct.shape, x.shape):
        return None
    return broadcast(apply("_Scan", view(x.base, distinct), **node.attrs), x.shape)


@rewrite(*[name for name, op in OPS.items() if op.formula and not op.stateful])
def transpose_afterwards(node: PlanNode) -> Tensor | None:
    """The work can then join whatever made its operand, and the transposition can cancel the next."""
    out, whole = node.specs[0], []
    for x in node.inputs:
        if same(x.size, out.size):
            if x.base is x or not same(x.shape, out.shape) or x.layout.contiguous:
                return None
            whole.append(x)
    if not out.static or not whole:
        return None
    order, producer = whole[0].layout.order, whole[0].base.node
    if not (OPS[producer.op].formula or (producer.facts and producer.facts.takes_epilogue)):
        return None
    if not all(same(x.base.size, x.size) and x.layout.transpose(order).contiguous for x in whole):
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
    if (
        not (layout.shape and 2 * hint(layout.size) <= hint(x.size))
        or (product := _product_behind(x)) is None
    ):
        return None
    depth, width = product.inputs[1].shape
    *outer, last = layout.strides
    rows = [exact_quotient(step, width) for step in (layout.offset, *outer)]
    if not same((layout.shape[-1], last), (width, 1)) or any(row is None for row in rows):
        return None
    if x.node is not product:
        operands = [view(broadcast(y, x.shape), layout) for y in x.node.inputs]
        return apply(x.node.op, *operands, **x.node.attrs)
    first, *apart = (row * depth for row in rows)
    kept = Layout((*layout.shape[:-1], depth), (*apart, 1), first)
    a = reshape(view(product.inputs[0], kept), (math.prod(layout.shape[:-1]), depth))
    return reshape(apply("_MatMul", a, product.inputs[1]), layout.shape)


def _product_behind(x: PlanTensor) -> PlanNode | None:
    """The product of two matrices that x is, perhaps with a bias, if nothing else needs it."""
    plan, node = specializer(), x.node
    if len(plan.source.named_outputs) > 1:  # a Split or an Unpack keeps the other rows too
        return None
    if (
        node.op == "AddV2"
        and x not in plan.shared
        and node.inputs[0].whole
        and same(node.inputs[0].size, x.size)
    ):
        x = node.inputs[0].base
    alone = x not in plan.shared and not x.node.island and not node.island
    return x.node if alone and x.node.op == "_MatMul" and len(x.shape) == 2 else None


@rewrite("_Take")
def take_at_known_place(node: PlanNode) -> Tensor | None:
    (x, shift), layout = node.inputs, node.attrs["layout"]
    known = shift.spec.known
    return None if known is None else view(x, layout._replace(offset=layout.offset + known.item()))


@rewrite("_Take")
def take_everything(node: PlanNode) -> Tensor | None:
    """As a map over a batch of one does. The shift is still worked out, since that checks the index."""
    (x, shift), layout = node.inputs, node.attrs["layout"]
    if not (
        layout.contiguous and same((layout.size, layout.offset), (x.size, 0)) and provably(x.size > SMALL)
    ):
        return None
    apply("_Require", apply("Equal", shift, 0), message="the index is out of range")
    return view(x, layout)


@rewrite("_Take")
def take_from_view(node: PlanNode) -> Tensor | None:
    """The dense copy is a node of its own, so that it can leave a loop."""
    x, shift = node.inputs
    return None if x.layout.contiguous else apply("_Take", apply("_Copy", x), shift, **node.attrs)
