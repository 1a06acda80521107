"""Attention, found by dataflow: from a product back through a softmax to another product.

The index space is that of the scores, [*outer, n], with the keys last. Which outer axis holds the queries is
known only at the end: it is one along which neither the keys nor the values move.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from tailrace.executor.compiler.ir import PlanNode, PlanTensor
from tailrace.executor.compiler.rewrites.accesses import Access, composed, refining
from tailrace.executor.compiler.rewrites.attention_formulas import LONGEST_CHAIN, FormulaBuilder
from tailrace.executor.compiler.rewrites.rule import rewrite, specializer
from tailrace.executor.compiler.rewrites.softmax import DIVISIONS, Link, softmax_behind, unpadded
from tailrace.graph.apply import apply
from tailrace.graph.node import Tensor
from tailrace.graph.ops.primitives import reshape, transpose
from tailrace.registry import Ints
from tailrace.registry.dtypes import FLOATS, widened
from tailrace.registry.kernels import find_kernel
from tailrace.registry.layout import Layout
from tailrace.registry.sizes import hint, same

LONGEST_TAIL = 6  # of elementwise nodes between the exponential and the second product
MOST_OPERANDS = 16
WIDEST_HEAD = 128  # of constant keys. Wider ones are a layer's weights, which a plain product packs
AFTER_EXP = ("Mul", *DIVISIONS, "SelectV2", "Cast", "_Copy", "_Concat")


class Product(NamedTuple):
    """The first product. Its factors are accesses over [*outer, n, d]. Keys from a cache are in two parts."""

    scores: Access
    nodes: list[PlanNode]
    q: Access
    keys: list[Access]


@rewrite("_MatMul", when=lambda inputs, outputs: inputs[0].dtype in FLOATS)
def fuse_attention(node: PlanNode) -> Tensor | None:
    a, b = node.inputs
    if _follows_exp(a, LONGEST_TAIL) and (found := _attention(a, b)) is not None:
        return found
    if _follows_exp(b, LONGEST_TAIL) and (found := _attention(_flipped(b), _flipped(a))) is not None:
        return _flipped(found)
    return None


def _follows_exp(x: PlanTensor, steps: int) -> bool:
    """A quick test, which nearly all products fail."""
    node = x.base.node
    if node.op not in AFTER_EXP or not steps:
        return node.op == "Exp"
    return any(_follows_exp(y, steps - 1) for y in node.inputs[:3])


def _flipped(x: PlanTensor) -> PlanTensor:
    *batch, rows, columns = range(len(x.shape))
    return transpose(x, [*batch, columns, rows])


def _attention(p: PlanTensor, v: PlanTensor) -> PlanTensor | None:
    found = refining(p.shape[:-1], partial(_match, p, v))
    return None if found is None else reshape(found, (*p.shape[:-1], v.shape[-1]))


def _match(p: PlanTensor, v: PlanTensor, outer: Ints) -> PlanTensor | None:
    index = Layout.dense((*outer, p.shape[-1]))
    weights, values = Access.of(p, index, len(outer)), _factor(v.base, v.layout, p.shape, -1, index)
    if (bare := unpadded(weights, 0)) and (bare_values := unpadded(values, 0)):
        weights, values = bare, bare_values
    if not (found := softmax_behind(weights, LONGEST_TAIL)):
        return None
    logits, tail = found
    dtypes = {logits.base.dtype, *[link.access.base.dtype for link in tail]}
    product = _product_behind(logits, set(), LONGEST_CHAIN)
    if not product or product.q.base.dtype != v.dtype or not dtypes <= {v.dtype, widened(v.dtype)}:
        return None
    parts = values.parts(len(outer)) if len(product.keys) > 1 else [values]
    if not same([x.layout.shape[-2] for x in parts], [x.layout.shape[-2] for x in product.keys]):
        return None
    return _fused(product, parts, logits, tail) if _is_wanted(product, parts) else None


def _factor(base: PlanTensor, matrices: Layout, shape: Ints, axis: int, index: Layout) -> Access:
    """The row of a matrix that each index meets, if rows follow this axis of scores of this shape."""
    *batch, step, last = matrices.strides
    spread = Layout(shape, (*batch, *((0, step) if axis == -1 else (step, 0))), matrices.offset)
    at = composed(spread, index, outer := len(index.shape) - 1)
    rows = Access(base, Layout((*at.shape, matrices.shape[-1]), (*at.strides, last), at.offset), outer)
    direct = rows.uncopied()
    return direct if same(direct.layout.strides[-1], last) else rows


def _product_behind(x: Access, seen: set[Access], steps: int) -> Product | None:
    if not (x.covers and steps) or x in seen:
        return None
    seen.add(x)
    if x.elementwise:
        return next(filter(None, (_product_behind(y, seen, steps - 1) for y in x.operands())), None)
    match [_product(part) for part in x.parts(x.outer)]:
        case [whole]:
            return whole
        case [Product() as old, Product() as new] if _same_queries(old.q, new.q):
            return Product(x, old.nodes + new.nodes, old.q, old.keys + new.keys)
    return None


def _same_queries(a: Access, b: Access) -> bool:
    return a.base is b.base and same((a.layout[1:], a.layout.shape[-1]), (b.layout[1:], b.layout.shape[-1]))


def _product(x: Access) -> Product | None:
    if x.op != "_MatMul":
        return None
    a, b = x.base.node.inputs
    *batch, rows, columns = range(len(b.shape))
    left = _factor(a.base, a.layout, x.base.shape, -2, x.layout)
    right = _factor(b.base, b.layout.transpose([*batch, columns, rows]), x.base.shape, -1, x.layout)
    for q, k in ((left, right), (right, left)):
        if not q.spans(-2):
            return Product(x, [x.base.node], q, [k])
    return None


def _op_for(product: Product) -> str:
    return "_CachedAttention" if len(product.keys) > 1 else "_Attention"


def _is_wanted(product: Product, values: Sequence[Access]) -> bool:
    plan, op, (k, *_) = specializer(), _op_for(product), product.keys
    if not find_kernel(op, "native", plan.env.device.kind, k.base.dtype):
        return False
    # Scores that have left a loop would be brought back in by values that cannot.
    depth = max(plan.floor, *[x.base.node.block.depth for x in values])
    hoisted = product.scores.base.node.block.depth < depth
    layer = k.op == "Const" and max(hint(x.layout.shape[-1]) for x in (k, *values)) > WIDEST_HEAD
    return not (hoisted or layer or (plan.source, op) in plan.choices.declined)


def _fused(product: Product, values: list[Access], logits: Access, tail: list[Link]) -> PlanTensor | None:
    q, rank, shape = product.q, logits.outer, logits.layout.shape
    shared = [
        axis
        for axis in range(rank)
        if not same(shape[axis], 1) and not any(x.spans(axis) for x in (*product.keys, *values))
    ]
    operands: dict[Access, int] = {}
    scores = FormulaBuilder(operands, shared).scores(logits, product.scores)
    weights = FormulaBuilder(operands, shared).weights(tail, logits.base.dtype)
    if len(operands) > MOST_OPERANDS:
        return None

    # An axis that lies inside the queries or the values is taken for heads, and lies inside the result too.
    rows = max(shared[::-1], key=lambda axis: hint(shape[axis]), default=None)
    others = [axis for axis in range(rank) if axis != rows]
    heads = [axis for axis in others if _lies_inside(q, axis, rows) or _lies_inside(values[0], axis, rank)]
    batch = [axis for axis in others if axis not in heads] + heads
    matrices = [x.tensor([*batch, rank, rank + 1]) for pair in zip(product.keys, values) for x in pair]
    out = apply(
        _op_for(product),
        q.tensor([*batch, rows, rank + 1]),
        *matrices,
        [x.tensor([*batch, rows, rank]) for x in operands],
        scores=scores,
        weights=weights,
        query_axis=(query_axis := len(batch) - len(heads)),
    )
    specializer().absorbed[out.base.node] = product.nodes
    stored = [*batch[:query_axis], rows, *heads]
    return transpose(out, [*map(stored.index, [*range(rank), *[None] * (rows is None)]), len(stored)])


def _lies_inside(x: Access, axis: int, rows: int | None) -> bool:
    return rows is not None and 0 < hint(x.layout.strides[axis]) < hint(x.layout.strides[rows])
