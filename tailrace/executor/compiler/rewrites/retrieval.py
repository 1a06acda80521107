"""The rules that join a product to the TopK or the ArgMax that it feeds, so that no score is stored."""

from __future__ import annotations

from typing import Any

import numpy as np

from tailrace.executor.compiler.fusion import Group
from tailrace.executor.compiler.ir import PlanNode, PlanTensor
from tailrace.executor.compiler.rewrites.rule import rewrite, specializer
from tailrace.executor.compiler.specialize.facts import native_kernel
from tailrace.graph.apply import apply
from tailrace.graph.apply import raw_ops as ops
from tailrace.graph.ops.primitives import reshape, view
from tailrace.kernels.native.retrieval import DTYPES, MOST_COLUMNS
from tailrace.registry import DType, Specs
from tailrace.registry.ops import OPS
from tailrace.registry.sizes import Int, hint, provably, same

FUSED = "_MatMulTopK"
CACHED_BYTES = 16 << 20  # of scores. Fewer are written and read again at little cost
SCORES_PER_RESULT = 64  # in a row. With fewer, too many of them are candidates for a time
LONGEST_CHAIN = 64  # of elementwise nodes that are followed back


def _is_large(inputs: Specs, outputs: Specs) -> bool:
    x, other = inputs
    if not (x.static and x.shape and outputs[0].static and other.known is not None):
        return False
    large = hint(x.nbytes) >= CACHED_BYTES
    return large and x.dtype in DTYPES and provably(x.dims[-1] < MOST_COLUMNS)


@rewrite("TopKV2", when=_is_large)
def select_from_product(node: PlanNode) -> Any:
    found = _best(node.inputs[0], node.specs[0].dims[-1], node.specs[1].dtype)
    return found and [reshape(x, out.dims) for x, out in zip(found, node.specs)]


@rewrite("ArgMax", when=_is_large)
def find_largest_in_product(node: PlanNode) -> Any:
    (x, axis), (out,) = node.inputs, node.specs
    if axis.value is None or axis.value.item() not in (-1, len(x.shape) - 1):
        return None
    found = _best(ops.SelectV2(ops.IsNan(x), -np.inf, x), 1, out.dtype)
    return found and reshape(found[1], out.dims)


def _best(x: PlanTensor, k: Int, index_type: DType) -> Any:
    """The values and indices of the best k in each row of x, if x is a formula over a product."""
    plan, width, group, products = specializer(), x.shape[-1], Group(x.size), list[PlanTensor]()
    if hint(k) * SCORES_PER_RESULT > hint(width) or (plan.source, FUSED) in plan.choices.declined:
        return None
    group.cuts.add(width)
    if not _gather(x, group, products):
        return None
    products = [y for y in products if same(y.shape[1:], (width,)) and group.reads_in_order(y)]
    if not products or not native_kernel(OPS[FUSED], plan.env.device.kind, products[0].dtype, {}):
        return None
    formula, operands = None, []
    if group.members:
        if not same(group.shape[-1], width):
            return None
        group.outputs = [x.base]
        formula, accesses, _ = group.formula(products[0])
        operands = [view(base, layout.reshape(group.shape)) for base, layout in accesses]
    product = products[0].node
    found = apply(FUSED, *product.inputs, operands, k, scores=formula, dtype=x.dtype, index_type=index_type)
    plan.absorbed[found[0].node] = [product]
    return found


def _gather(x: PlanTensor, group: Group, products: list[PlanTensor], depth: int = 0) -> bool:
    """Puts the elementwise work behind x into the group, and lists the products that it starts from."""
    node = x.base.node
    in_order = x.whole and same(x.size, group.size) and node.block is specializer().open[-1]
    if not in_order or node.island or not node.facts or node in group.members or depth > LONGEST_CHAIN:
        return True
    if node.op == "_MatMul" and x.dtype in DTYPES:
        products.append(x.base)
    if not OPS[node.op].formula or OPS[node.op].stateful or node.facts.may_fail or node.facts.host_only:
        return True
    gathered = all(_gather(y, group, products, depth + 1) for y in node.inputs)
    return gathered and group.can_feed(node) and group.absorb(node, ())
