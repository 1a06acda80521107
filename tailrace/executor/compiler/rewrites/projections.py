"""The rule that makes one product of attention's projections, where they share an input."""

from __future__ import annotations

from itertools import accumulate
from typing import NamedTuple

from tailrace.executor.compiler.ir import PlanNode, PlanTensor
from tailrace.executor.compiler.rewrites.rule import rewrite, specializer
from tailrace.graph.apply import apply
from tailrace.graph.node import Tensor
from tailrace.graph.ops.primitives import concat, filled, view
from tailrace.registry.layout import Layout
from tailrace.registry.sizes import same, symbols_in

DEVICES = ("gpu",)  # which gains by fewer launches of more tiles. A CPU would only copy the weights
NEUTRAL = {"AddV2": -0.0, "Mul": 1.0}  # what may follow the product, in this order, and what changes no bit


class Projection(NamedTuple):
    source: PlanTensor
    weights: PlanTensor
    vectors: dict[str, PlanTensor]  # for each op that follows, a constant for each column


@rewrite("_Attention")
def merge_projections(node: PlanNode) -> Tensor | None:
    if specializer().env.device.kind not in DEVICES:
        return None
    factors, operands = node.inputs[:3], node.inputs[3:]
    found = {x.base: projection for x in factors if (projection := _projection(x.base))}
    if (keys := found.get(factors[1].base)) is None:
        return None
    found = {base: x for base, x in found.items() if x.source is keys.source}
    if len(found) < 2:
        return None
    rows, widths = keys.source.shape[0], [x.weights.shape[1] for x in found.values()]
    places = {
        base: Layout((rows, width), (sum(widths), 1), start)
        for base, width, start in zip(found, widths, accumulate(widths, initial=0))
    }
    layouts = {x: places[x.base].compose(x.layout) for x in factors if x.base in places}
    if None in layouts.values():
        return None
    merged = apply("_MatMul", keys.source, concat([x.weights for x in found.values()], 1))
    for op, neutral in NEUTRAL.items():
        if any(op in x.vectors for x in found.values()):
            blanks = [filled(neutral, merged.dtype, [width]) for width in widths]
            merged = apply(
                op, merged, concat([x.vectors.get(op, y) for x, y in zip(found.values(), blanks)], 0)
            )
    q, k, v = (view(merged, layout) if (layout := layouts.get(x)) else x for x in factors)
    return apply(node.op, q, k, v, operands, **node.attrs)


def _projection(x: PlanTensor) -> Projection | None:
    """What x is made by, if nothing else needs any step of that."""
    shared, constants = specializer().shared, {}
    for op in reversed(NEUTRAL):
        if x.node.op == op and not x.node.island and x not in shared:
            y, constant = sorted(x.node.inputs, key=_is_constant)
            if not (_is_constant(constant) and y.whole and same(y.size, x.size)):
                return None
            constants[op], x = (constant.base, constant.layout.broadcast(x.shape)), y.base
    if x.node.op != "_MatMul" or x.node.island or x in shared or len(x.shape) != 2:
        return None
    (source, weights), vectors = x.node.inputs, {}
    for op, (constant, layout) in constants.items():
        spread = layout.reshape(x.shape)
        if spread is None or not (same(spread.strides[0], 0) or same(x.shape[0], 1)):
            return None
        vectors[op] = view(constant, Layout(spread.shape[1:], spread.strides[1:], spread.offset))
    return Projection(source, weights, vectors) if _is_constant(weights) else None


def _is_constant(x: PlanTensor) -> bool:
    return x.base.node.constant is not None and not symbols_in(x.layout)
