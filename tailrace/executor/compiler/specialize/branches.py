"""Specializes Ifs and Cases. What is left are Cases whose index is in range."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from tailrace.executor.compiler.ir import PlanBlock, PlanTensor
from tailrace.executor.compiler.specialize import lists
from tailrace.executor.compiler.specialize.joins import (
    ListJoin,
    common_form,
    open_axes,
    outside,
    partitioned,
    sizes_for,
    with_symbols,
)
from tailrace.executor.compiler.specialize.specializer import Specializer, Unreachable
from tailrace.graph.apply import apply
from tailrace.graph.apply import raw_ops as ops
from tailrace.graph.node import Block, Node
from tailrace.registry import Spec
from tailrace.registry.dtypes import bool_, int32
from tailrace.registry.ops import OPS
from tailrace.registry.sizes import Size, decided


def branch(plan: Specializer, node: Node, inputs: list[PlanTensor]) -> Sequence[PlanTensor]:
    index = _arm_index(node, *inputs)
    if (taken := _known_arm(plan, node, index)) is not None:
        if (inlined := plan.visit(node.blocks[taken], ())) is None:
            raise Unreachable
        return inlined
    since, handles = len(plan.symbols.sizes), lists.arrays_used(plan, node)
    arms, ends = _visit_arms(plan, node, handles)
    completed = list(ends)
    columns = list(zip(*[arm.results for arm in completed]))
    count, joins, varying = len(columns) - len(handles), dict[int, ListJoin](), []
    for i, (column, held) in enumerate(zip(columns, zip(*ends.values()))):
        x = column[0]
        untouched = i < count or all(items is plan.stand_ins[x.node] for items in held)
        if untouched and len(set(column)) == 1 and x.node.block not in arms:
            continue
        if form := next(filter(None, held), None):
            joins[i] = ListJoin(plan, reduce(partial(common_form, plan, since=since), held, form))
        else:
            varying.append(i)
    specs, symbols = _join_tensors(plan, completed, varying, since)
    for i, join in joins.items():
        specs, symbols = [*specs, *join.specs.values()], symbols + join.symbols
        for arm in completed:
            with plan.inner_block(branch=True, block=arm):
                tensors, sizes = join.taken_apart(ends[arm][i])
            arm.results, arm.sizes = arm.results + tensors, [*arm.sizes, *sizes]
    case = plan.node("Case", [index], {"blocks": tuple(arms)}, specs)
    case.defines = symbols
    made = iter(plan.keep(case))
    if not completed:
        raise Unreachable
    outputs = {i: next(made) for i in varying}
    outputs |= {i: join.put_together(made, None if i < count else columns[i][0]) for i, join in joins.items()}
    return [outputs.get(i, columns[i][0]) for i in range(count)]


def _visit_arms(
    plan: Specializer, node: Node, handles: list[PlanTensor]
) -> tuple[list[PlanBlock], dict[PlanBlock, list[Any]]]:
    """With the items behind each result, if any, of those that can complete. The handles count as results."""
    before: dict[Node, Any] = {handle.node: plan.stand_ins[handle.node] for handle in handles}
    arms, ends = [], {}
    for source in node.blocks:
        with plan.inner_block(branch=True) as arm:
            if (results := plan.visit(source, ())) is not None:
                arm.results = results + handles
                ends[arm] = [lists.list_of(plan, x) for x in results] + [plan.stand_ins[x] for x in before]
        arms.append(arm)
        plan.stand_ins |= before
    return arms, ends


def _join_tensors(
    plan: Specializer, arms: list[PlanBlock], positions: list[int], since: int
) -> tuple[list[Spec], list[Size]]:
    """Leaves the arms with just those results, and gives their specs and the new symbols in them."""
    ways = [[arm.results[i].spec for i in positions] for arm in arms]
    ends = [[outside(spec, since) for spec in column] for column in zip(*ways)]
    joined = [reduce(Spec.join, specs, specs[0]) for specs in ends]
    classes = partitioned(open_axes(joined), *ways)
    for arm, way in zip(arms, ways):
        arm.results, arm.sizes = [arm.results[i] for i in positions], sizes_for(classes, way)
    return with_symbols(plan, joined, classes, arms[-1].sizes if arms else ())


def _known_arm(plan: Specializer, node: Node, index: PlanTensor) -> int | None:
    """One that follows from sizes, or from a switch such as `training`, is known by a guard."""
    values, params = plan.symbolic, plan.root.params
    if index.spec.known is None and not (
        values.is_bindable(index) and all(params[i].dtype == bool_ for i in values.feeds_of(index))
    ):
        return None
    entries = values.entries(index, may_read=False)
    arms = () if entries is None else range(len(node.blocks))
    return next((arm for arm in arms if decided(entries.item() == arm)), None)  # type: ignore[union-attr]


def _arm_index(node: Node, selector: PlanTensor) -> PlanTensor:
    if node.op == "If":
        return ops.Cast(apply("ToBool", selector), DstT=int32)
    OPS["Case"].infer([selector.spec], {"blocks": (Block(),)})
    index, last = ops.EnsureShape(selector, shape=()), len(node.blocks) - 1
    return ops.SelectV2((index >= 0) & (index < last), index, last)
