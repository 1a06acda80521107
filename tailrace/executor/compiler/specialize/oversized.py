"""Results of concrete size above `max_memory`. They are an error, unless a fused node spares storing them."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from tailrace.executor.compiler.specialize.builder import PlanBuilder
from tailrace.registry.ops import Op

# Besides elementwise ops, moves and primitives, these may make scores or masks. None of their lowerings
# allocates while planning.
MAY_VANISH = frozenset([
    "MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum", "BiasAdd", "AddN", "Softmax",
    "LogSoftmax", "Select", "Cumsum", "MatrixBandPart", "OnesLike", "ZerosLike", "Identity", "StopGradient",
])  # fmt: skip


def check(plan: PlanBuilder, op: Op, nbytes: int) -> None:
    """Raises for a node's results, unless it is too soon to tell."""
    may_vanish = op.formula or op.rearranges or op.name.startswith("_") or op.name in MAY_VANISH
    if plan.choices.checks_every_result or not may_vanish:
        plan.env.state.check_memory(nbytes, "the result")
    plan.has_oversized |= nbytes > plan.env.state.max_memory


def any_stored(plan: PlanBuilder, fused: Container[Any]) -> bool:
    """In the pruned plan. A view counts unless only `fused` nodes read it."""
    most = plan.env.state.max_memory
    nodes: list[Any] = [node for node in plan.root.walk() if node.op != "_View"]
    read = [*plan.root.results, *[x for node in nodes if node not in fused for x in node.reads]]
    read += [x for node in nodes for block in node.blocks for x in block.results]
    return any(node.facts and node.facts.nbytes > most for node in [*nodes, *[x.node for x in read]])
