"""Specializes loops. What is left are Whiles with a bool condition, and only the variables that change."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from tailrace.executor.compiler.ir import PlanBlock, PlanTensor
from tailrace.executor.compiler.specialize import lists
from tailrace.executor.compiler.specialize.cells import as_row_loop
from tailrace.executor.compiler.specialize.counters import limits, name_counter, step_of
from tailrace.executor.compiler.specialize.joins import (
    Axis,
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
from tailrace.graph.node import Block, Node
from tailrace.registry import Spec, Specs
from tailrace.registry.dtypes import resource
from tailrace.registry.sizes import Int, Size, same, sym_min


class Carried:
    """A loop variable that is one tensor, with what is assumed to hold of it in every iteration."""

    def __init__(self, first: PlanTensor, changing: Container[int] | None) -> None:
        """`changing` are the axes that are known to change, or None if the rank is."""
        self.first, spec = first, first.spec.join(first.spec)
        sizes = [None if axis in (changing or ()) else n for axis, n in enumerate(spec.shape or ())]
        known = changing is not None and spec.shape is not None
        self.spec = Spec(spec.dtype, sizes, contents=spec.contents) if known else Spec(spec.dtype, None)

    @property
    def changing(self) -> Container[int] | None:
        return None if self.spec.shape is None else {i for i, n in enumerate(self.spec.shape) if n is None}

    def holds_for(self, result: PlanTensor, since: int) -> bool:
        """If it does not, less is assumed from now on."""
        old = self.spec
        self.spec = old.join(outside(result.spec, since))
        return same((old.shape, old.contents), (self.spec.shape, self.spec.contents))


class CarriedList:
    """One that is a list. A TensorArray that the loop can reach counts as one too."""

    def __init__(self, plan: Specializer, first: PlanTensor) -> None:
        self.plan, self.handle = plan, first if first.dtype == resource else None
        self.first = self.form = plan.stand_ins[first.node]

    def items_of(self, x: PlanTensor) -> Any:
        return self.plan.stand_ins.get(x.node)

    def holds_for(self, result: PlanTensor, since: int) -> bool:
        old, new = self.form, common_form(self.plan, self.form, self.items_of(result), since)
        self.form = new
        return same(
            (old.length, old.shape, old.packed, old.full), (new.length, new.shape, new.packed, new.full)
        )


class Body:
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
            if result.node.op in ("TensorListSetItem", "TensorListPushBack")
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


class Loop:
    """A loop while it is specialized: its body is visited until what is assumed of the variables holds."""

    def __init__(self, plan: Specializer, node: Node, inputs: list[PlanTensor]) -> None:
        self.plan, self.node, self.body, self.since = plan, node, Body(node), len(plan.symbols.sizes)
        self.handles = lists.arrays_used(plan, node)
        self.inputs = [*inputs, *self.handles]
        fixed = {i: x for i, x in enumerate(inputs) if i not in self.body.moving}
        self.steps = {i: step for i in self.body.moving if (step := step_of(node, i, fixed))}
        # Counters that start alike and go alike are one variable. TensorFlow gives most loops two.
        leaders: dict[Any, int] = {}
        self.alike = {
            i: leaders.setdefault((inputs[i], self.steps.get(i, (i,))), i) for i in self.body.moving
        }
        self.limits: dict[int, Int] = {}
        for i, limit in limits(plan, node, fixed):
            if i in self.steps:
                self.limits[self.alike[i]] = sym_min(limit, self.limits.get(self.alike[i], limit))
        held = [i for i in leaders.values() if lists.list_of(plan, inputs[i])]
        self.lists = {
            i: CarriedList(plan, self.inputs[i]) for i in [*held, *range(len(inputs), len(self.inputs))]
        }
        # An inner loop starts from what its last visit has found, or else visits would multiply with depth.
        changing, classes = plan.loops.get(node, ({}, []))
        self.tensors = {i: Carried(inputs[i], changing.get(i, ())) for i in leaders.values() if i not in held}
        # Axes that change, in classes that are assumed to stay as long as each other. Each has a symbol.
        self.classes: list[list[Axis]] = classes if changing.keys() == self.tensors.keys() else []
        self.specs: dict[int, Spec] = {}
        self.symbols: list[Size] = []
        self.joins: dict[int, ListJoin] = {}

    def specialized(self) -> Sequence[PlanTensor]:
        plan, node = self.plan, self.node
        while (body := self._visited_body()) is None:
            pass
        plan.loops[node] = {i: variable.changing for i, variable in self.tensors.items()}, self.classes
        with plan.inner_block(branch=False) as condition:
            condition.params = [plan.param(node, x.spec) for x in body.params]
            variables = self._put_together(condition.params)
            states = [plan.stand_ins[handle.node] for handle in self.handles]
            results = plan.visit(node.blocks[0], variables)
            condition.results = [apply("ToBool", results[0] if results else False)]
        for handle, items in zip(self.handles, states):
            if plan.stand_ins[handle.node] is not items:  # a condition hands nothing on
                lists.start_again(plan, items)
        firsts, sizes = self._taken_apart({i: x.first for i, x in (self.tensors | self.lists).items()})
        made = plan.node("While", firsts, {"blocks": (condition, body), "sizes": sizes}, _specs(body.params))
        made.defines = [*self.symbols, *[symbol for i in self.lists for symbol in self.joins[i].symbols]]
        lasts = as_row_loop(plan, made) or plan.keep(made)
        if results is None:
            raise Unreachable
        return self._put_together(lasts)

    def _visited_body(self) -> PlanBlock | None:
        """None if something was assumed that does not hold."""
        plan, parts, carried = self.plan, self.body, self.tensors | self.lists
        self._name_sizes()
        with plan.inner_block(branch=False) as body:
            params = {i: self._params(i) for i in carried if i not in parts.collectors}
            for i, limit in self.limits.items():
                name_counter(plan, params[i][0], self.inputs[i], self.steps[i], limit)
            variables = self._variables(params)
            results = plan.visit(parts.work, variables)
            if results is not None and parts.collectors:
                self._try_writes()
            params |= (late := {i: self._params(i) for i in parts.collectors})
            if results is not None:
                variables = self._variables(late)
                results = plan.visit(parts.writes, [variables[i] for i in late])
            body.params = [x for i in carried for x in params[i]]
            if results is None:
                body.results = list(body.params)
                body.sizes = [
                    *self.symbols,
                    *[symbol for i in self.lists for symbol in self.joins[i].symbols],
                ]
                return body
            results += self.handles
            if False in [variable.holds_for(results[i], self.since) for i, variable in carried.items()]:
                return None
            ends = {i: results[i] for i in self.tensors} | {
                i: x.items_of(results[i]) for i, x in self.lists.items()
            }
            body.results, body.sizes = self._taken_apart(ends)
        before = len(self.classes)
        self.classes = [part for known in self.classes for part in partitioned(known, _specs(body.results))]
        return body if len(self.classes) == before else None

    def _name_sizes(self) -> None:
        assumed, firsts = (
            [x.spec for x in self.tensors.values()],
            [x.first.spec for x in self.tensors.values()],
        )
        changing = open_axes(assumed)
        new = [axis for axis in changing if not any(axis in known for known in self.classes)]
        kept = [[axis for axis in known if axis in changing] for known in [*self.classes, new]]
        self.classes = [part for known in kept for part in partitioned(known, firsts)]
        specs, self.symbols = with_symbols(self.plan, assumed, self.classes, sizes_for(self.classes, firsts))
        self.specs = dict(zip(self.tensors, specs))

    def _try_writes(self) -> None:
        """In a block that is thrown away, for what the collectors learn from it."""
        collectors = self.body.collectors
        with self.plan.inner_block(branch=True):
            results = self.plan.visit(self.body.writes, [self.inputs[i] for i in collectors])
        for i in self.lists if results else ():
            if i in collectors:
                self.lists[i].holds_for(results[i], self.since)  # type: ignore[index]

    def _params(self, i: int) -> list[PlanTensor]:
        if i in self.tensors:
            return [self.plan.param(self.node, self.specs[i])]
        self.joins[i] = ListJoin(self.plan, self.lists[i].form)
        return [self.plan.param(self.node, spec) for spec in self.joins[i].specs.values()]

    def _variables(self, stored: Mapping[int, Iterable[PlanTensor]]) -> list[PlanTensor]:
        """As the source has them, from the tensors in which each is carried."""
        made = {
            i: next(iter(some))
            if i in self.tensors
            else self.joins[i].put_together(iter(some), self.lists[i].handle)
            for i, some in stored.items()
        }
        return [
            made.get(self.alike.get(i, i), first)
            for i, first in enumerate(self.inputs[: len(self.node.inputs)])
        ]

    def _put_together(self, tensors: Sequence[PlanTensor]) -> list[PlanTensor]:
        return self._variables(dict.fromkeys([*self.tensors, *self.lists], iter(tensors)))

    def _taken_apart(self, values: Mapping[int, Any]) -> tuple[list[PlanTensor], list[Int]]:
        """The tensors to carry, and the values of the loop's symbols."""
        tensors = [values[i] for i in self.tensors]
        sizes = sizes_for(self.classes, _specs(tensors))
        for i in self.lists:
            parts, more = self.joins[i].taken_apart(values[i])
            tensors, sizes = tensors + parts, sizes + more
        return tensors, sizes


def loop(plan: Specializer, node: Node, inputs: list[PlanTensor]) -> Sequence[PlanTensor]:
    return Loop(plan, node, inputs).specialized()


def _specs(tensors: Sequence[PlanTensor]) -> Specs:
    return [x.spec for x in tensors]


def _unchanged(loop: Node, position: int) -> bool:
    """TensorFlow passes whatever a body captures, weights included, as variables that it hands on."""
    body = loop.blocks[1]
    x = body.results[position]
    while x.node.op == "While" and x.node.block is body and _unchanged(x.node, x.index):
        x = x.node.inputs[x.index]
    return x is body.params[position]
