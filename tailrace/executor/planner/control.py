"""Specializes loops and branches. What is left are Whiles with a bool condition, and Cases."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from functools import reduce
from typing import TYPE_CHECKING

from tailrace.executor.planned import PlanTensor
from tailrace.executor.planner import dense
from tailrace.executor.planner.keys import deciding_feeds
from tailrace.graph.apply import apply
from tailrace.graph.apply import raw_ops as ops
from tailrace.graph.node import Block, Node
from tailrace.registry import Spec
from tailrace.registry.dtypes import bool_, int32
from tailrace.registry.ops import OPS
from tailrace.registry.spec import Contents, fits, merge_shapes

if TYPE_CHECKING:
    from tailrace.executor.planner.specialize import Specializer

# A body is visited until its shapes settle, which multiplies with nesting. Past this many visits of
# nodes inside loops, nested loops assume nothing of their shapes, and are visited once.
PATIENCE = 100_000


class Unreachable(Exception):
    """What follows a loop or a branch can never run, because something inside is sure to fail."""


class Carried:
    """A loop variable, with what is assumed to hold of it on every turn."""

    def __init__(self, first: PlanTensor, hopeful: bool) -> None:
        self.first = first
        self.spec = first.spec.join(first.spec) if hopeful else Spec(first.dtype, None)
        self.element_shape = dense.declared_shape(first)  # None unless it may be a list that is one tensor

    @property
    def rows(self) -> Spec | None:
        """The tensor as which a list is carried."""
        return None if self.element_shape is None else dense.rows_spec(self.spec)

    def stored(self, x: PlanTensor) -> PlanTensor:
        return x if self.rows is None else dense.rows_of(x, self.rows)  # type: ignore[return-value]

    def restored(self, x: PlanTensor) -> PlanTensor:
        return x if self.rows is None else ops.TensorListFromTensor(x, self.element_shape)

    def expect(self, element: PlanTensor) -> None:
        """A guess for a list that is still blank."""
        held = self.spec.contents
        if held and held.blank and held.dtype == element.dtype and fits(held.shape, element.shape):
            shape = merge_shapes(held.shape, element.shape)
            self.spec = Spec(self.spec.dtype, (), contents=Contents(held.dtype, shape, held.length))

    def holds_for(self, result: PlanTensor) -> bool:
        """If it does not, less is assumed from now on."""
        old, rows = self.spec, self.rows
        self.spec = old.join(result.spec)
        if rows is not None:
            if dense.declared_shape(result) is self.element_shape and dense.rows_of(result, rows) is not None:
                return True
            self.element_shape = None
            return False
        return (old.shape, old.contents) == (self.spec.shape, self.spec.contents)


class Turn:
    """A loop's body in two parts. The second only writes into the lists that collect the results.

    Such a list learns the shape of its elements from the first part, which saves visiting that twice.
    """

    def __init__(self, loop: Node) -> None:
        body = loop.blocks[1]
        self.moving = [i for i in range(len(body.params)) if not _unchanged(loop, i)]
        reads = Counter([*body.results, *[x for node in body.nodes for x in node.reads]])
        self.collectors = {
            i: result.node
            for i, (param, result) in enumerate(zip(body.params, body.results))
            if result.node.op == "TensorListSetItem"
            and result.node.inputs[:1] == (param,)
            and reads[param] == reads[result] == 1
        }
        self.work, self.writes = Block(), Block()
        self.writes.nodes = list(self.collectors.values())
        self.writes.params, self.writes.results = [body.params[i] for i in self.collectors], body.results
        self.work.nodes = [node for node in body.nodes if node not in self.writes.nodes]
        self.work.params = body.params
        self.work.results = [x for node in self.writes.nodes for x in node.inputs[1:]]
        self.work.results += [x for i, x in enumerate(body.results) if i not in self.collectors]


def loop(plan: Specializer, node: Node, inputs: list[PlanTensor]) -> Sequence[PlanTensor]:
    turn = plan.memory.study(Turn, node)
    hopeful = len(plan.open) == 1 or plan.tally["visited"] < PATIENCE
    carried = {i: Carried(inputs[i], hopeful) for i in turn.moving}
    params: dict[int, PlanTensor] = {}

    def enter(positions: Collection[int]) -> list[PlanTensor]:
        """The variables, with new params for those at these positions."""
        params.update({i: plan.param(node, carried[i].rows or carried[i].spec) for i in positions})
        return [carried[i].restored(params[i]) if i in positions else first for i, first in enumerate(inputs)]

    settled = False
    while not settled:
        with plan.inner_block(branch=False) as body:
            results = plan.visit(turn.work, enter(sorted(carried.keys() - turn.collectors)))
            for i, write in turn.collectors.items() if results is not None else ():
                carried[i].expect(plan.values[write.inputs[-1]])
            lists = enter(turn.collectors)
            results = (
                None if results is None else plan.visit(turn.writes, [lists[i] for i in turn.collectors])
            )
            held = [variable.holds_for(results[i]) for i, variable in carried.items()] if results else []
            settled = all(held)
            if settled:
                body.params = [params[i] for i in carried]
                moved = results and [variable.stored(results[i]) for i, variable in carried.items()]
                body.results = list(moved or body.params)
    with plan.inner_block(branch=False) as condition:
        results = plan.visit(node.blocks[0], enter(carried))
        condition.params = [params[i] for i in carried]
        condition.results = [apply("_Truth", results[0] if results else False)]
    firsts = [variable.stored(variable.first) for variable in carried.values()]
    specs = [param.spec for param in body.params]
    lasts = dict(zip(carried, plan.keep(plan.node("While", firsts, {"blocks": (condition, body)}, specs))))
    if results is None:
        raise Unreachable
    return [carried[i].restored(lasts[i]) if i in carried else first for i, first in enumerate(inputs)]


def _unchanged(loop: Node, position: int) -> bool:
    """TensorFlow passes whatever a body captures, weights included, as variables that it hands on."""
    body = loop.blocks[1]
    x = body.results[position]
    while x.node.op == "While" and x.node.block is body and _unchanged(x.node, x.index):
        x = x.node.inputs[x.index]
    return x is body.params[position]


def branch(plan: Specializer, node: Node, inputs: list[PlanTensor]) -> Sequence[PlanTensor]:
    index = _arm_index(node, *inputs)
    if index.value is not None:
        if (inlined := plan.visit(node.blocks[int(index.value)], ())) is None:
            raise Unreachable
        return inlined
    feeds = deciding_feeds(index, plan.root)
    if all(plan.root.params[position].dtype == bool_ for position in feeds):
        plan.shaping |= feeds  # a switch such as `training`
    arms, completed = [], []
    for source in node.blocks:
        with plan.inner_block(branch=True) as arm:
            if (results := plan.visit(source, ())) is not None:
                arm.results = results
                completed.append(arm)
        arms.append(arm)
    columns = list(zip(*[arm.results for arm in completed]))
    varying = [i for i, column in enumerate(columns) if len(set(column)) > 1 or column[0].node.block in arms]
    specs = [reduce(Spec.join, [x.spec for x in columns[i]], columns[i][0].spec) for i in varying]
    for arm in completed:
        arm.results = [arm.results[i] for i in varying]
    outputs = dict(zip(varying, plan.keep(plan.node("Case", [index], {"blocks": tuple(arms)}, specs))))
    if not completed:
        raise Unreachable
    return [outputs.get(i, column[0]) for i, column in enumerate(columns)]


def _arm_index(node: Node, selector: PlanTensor) -> PlanTensor:
    if node.op == "If":
        return ops.Cast(apply("_Truth", selector), DstT=int32)
    OPS["Case"].infer([selector.spec], {"blocks": (Block(),)})
    index, last = ops.EnsureShape(selector, shape=()), len(node.blocks) - 1
    return ops.SelectV2((index >= 0) & (index < last), index, last)
