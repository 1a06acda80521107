"""Induction: how often a loop runs, and the values in it that follow from its counters alone.

Such a value can be computed for all iterations at once, ahead of the loop, with a first axis for time.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tailrace.executor.compiler.ir import PlanNode, PlanTensor
from tailrace.graph.apply import apply, builder, constant
from tailrace.graph.ops.arithmetic import cast
from tailrace.graph.ops.primitives import positions, reshape, view
from tailrace.registry.dtypes import INDICES
from tailrace.registry.layout import Layout
from tailrace.registry.ops import OPS
from tailrace.registry.sizes import (
    Int,
    Symbols,
    decided,
    exact_quotient,
    hint,
    is_backed,
    provably,
    same,
    sym_max,
    sym_min,
    upper_bound,
)

MOST_HOISTED = 1 << 26  # elements of a value that is computed for all iterations


class Unfit(Exception):
    """The loop is not of the kind that was hoped for."""


def require(condition: object) -> None:
    if not condition:
        raise Unfit


class Affine(NamedTuple):
    """An integer that is `first + step * iteration`."""

    first: Int
    step: Int = 0


class Induction:
    """Its methods add nodes to the block around the loop, and raise `Unfit`."""

    def __init__(self, loop: PlanNode, symbols: Symbols) -> None:
        condition, body = self.blocks = loop.blocks
        self.counters: dict[PlanTensor, Affine] = {}
        self.firsts: dict[PlanTensor, PlanTensor] = {}  # of the variables that are handed on unchanged
        self.varying = {x.node for x in body.params + condition.params}
        for first, tested, x, result in zip(loop.inputs, condition.params, body.params, body.results):
            if result is x:
                self.firsts |= {x: first, tested: first}
                self.varying -= {x.node, tested.node}
            elif (step := _step(x, result)) and first.spec.known is not None:
                self.counters[x] = self.counters[tested] = Affine(first.spec.known.item(), step)
        for node in condition.nodes + body.nodes:
            if any(x.node in self.varying for x in node.inputs):
                self.varying.add(node)
        self.outside, self.affine = functools.cache(self._outside), functools.cache(self._affine)
        self.stacked = functools.cache(self._stacked)
        self.steps = sym_max(0, sym_min(*self._limits(condition.results[0])))
        for node in body.nodes:  # nothing may be left that can fail
            if node.facts and node.facts.requirement:
                self.affine(node.outputs[0])
        for check in body.effects:
            require(check.op == "_Check" and symbols.follows(check.attrs["condition"], self.steps > 0))

    def _limits(self, test: PlanTensor) -> Iterator[Int]:
        """Counters that go by one cannot pass their limit, so they never wrap."""
        if test.node.op == "LogicalAnd":
            for x in test.node.inputs:
                yield from self._limits(x)
            return
        require(test.node.op in ("Less", "GreaterEqual") and test.node.inputs[0] in self.counters)
        (first, step), end = self.counters[test.node.inputs[0]], self.outside(test.node.inputs[1])
        require(step == (1 if test.node.op == "Less" else -1))
        least, most = np.iinfo(end.dtype).min, np.iinfo(end.dtype).max
        limit = apply("_Read", end, least=least, most=most, typical=MOST_HOISTED).spec.known.item()
        require(step > 0 or provably(limit > least))
        yield limit - first if step > 0 else first - limit + 1

    def ends(self, x: Affine) -> tuple[Int, Int]:
        """In the first iteration and in the last."""
        return x.first, x.first + x.step * (self.steps - 1)

    def _within(self, x: Affine, low: Int, high: Int) -> bool:
        require(provably(x.step >= 0) or provably(x.step <= 0))
        least, most = self.ends(x)[:: 1 if provably(x.step >= 0) else -1]
        return bool(decided(least >= low) and decided(most <= high))

    def _affine(self, x: PlanTensor) -> Affine:
        """Checks of its range are settled here, once for all iterations."""
        require(x.dtype in INDICES and same(x.size, 1))
        if x in self.counters:
            return self.counters[x]
        if x.node not in self.varying:
            require((known := self.firsts.get(x, x).spec.known) is not None)
            return Affine(known.item())
        op = x.node.op
        if op == "SelectV2" and (test := x.node.inputs[0].node).op == "Less":  # a negative index counts back
            index, zero = map(self.affine, test.inputs)
            require(same(zero, (0, 0)) and self._within(index, 0, 2**63))
            return self.affine(x.node.inputs[2])
        require(op in ("_View", "Cast", "_InRange", "Add", "AddV2", "Sub", "Mul"))
        a, *rest = map(self.affine, x.node.inputs)
        if op == "Cast" and is_backed(a) and is_backed(self.steps):
            limits = [np.iinfo(y.dtype) for y in (x, *x.node.inputs)]
            require(self._within(a, max(y.min for y in limits), min(y.max for y in limits)))
        if op == "_InRange":
            require(same([y.step for y in rest], (0, 0)) and self._within(a, rest[0].first, rest[1].first))
        if len(rest) != 1:
            return a
        (b,), sign = rest, -1 if op == "Sub" else 1
        if op != "Mul":
            return Affine(a.first + sign * b.first, a.step + sign * b.step)
        require(same(a.step, 0) or same(b.step, 0))
        return Affine(a.first * b.first, a.first * b.step + a.step * b.first)

    def _outside(self, x: PlanTensor) -> PlanTensor:
        """A value that never changes. Most have left the loop already."""
        node = x.node
        require(node not in self.varying)
        if x in self.firsts or node.block not in self.blocks:
            return self.firsts.get(x, x)
        require(node.facts and not node.facts.may_fail)
        return builder().add(node.op, [*map(self.outside, node.inputs)], node.attrs)[x.index]

    def over_time(self, layout: Layout, shift: Affine) -> Layout:
        return Layout((self.steps, *layout.shape), (shift.step, *layout.strides), layout.offset + shift.first)

    def sequence(self, x: PlanTensor, layout: Layout) -> PlanTensor:
        """A view of x in each iteration, as [steps, *layout.shape]."""
        if x.node not in self.varying:
            return view(self.outside(x), self.over_time(layout, Affine(0)))
        return view(self.stacked(x), self.over_time(layout, Affine(0, x.size)))

    def _stacked(self, x: PlanTensor) -> PlanTensor:
        """x of each iteration, one after the other."""
        node = x.node
        if x in self.counters:
            require(upper_bound(self.steps) <= MOST_HOISTED)
            first, step = self.counters[x]
            return cast(positions(self.steps), x.dtype) * step + constant(first, x.dtype)
        if node.op == "_View":
            return self.sequence(node.inputs[0], node.attrs["layout"])
        if node.op == "_Take":
            source, shift = self.outside(node.inputs[0]), self.affine(node.inputs[1])
            source = source.node.inputs[0] if source.node.op == "_Copy" else source
            return view(source, self.over_time(node.attrs["layout"], shift))
        if node.op == "_Copy":
            return self.stacked(node.inputs[0])
        if node.op == "_MatMul":
            return self.product(node.inputs[0], self.matrix(node.inputs[1]))
        require(is_plain(node) and hint(self.steps * x.size) <= MOST_HOISTED)
        operands = [self.sequence(y, Layout.dense(y.shape).broadcast(x.shape)) for y in node.inputs]
        return apply(node.op, *operands, **node.attrs)

    def matrix(self, x: PlanTensor) -> PlanTensor:
        require(all(same(n, 1) for n in x.shape[:-2]))
        return reshape(self.outside(x), x.shape[-2:])

    def product(self, x: PlanTensor, weights: PlanTensor) -> PlanTensor:
        """For all iterations, as one product. Its rows keep the order in which they lie, to save a copy."""
        depth, width = weights.shape
        a = self.sequence(x, Layout.dense((x.size // depth, depth)))
        require(hint(a.size // depth * width) <= MOST_HOISTED)
        *strides, last = a.layout.strides
        rows: list[Int] = [exact_quotient(n, depth) for n in (a.base.size, a.layout.offset, *strides)]
        if any(n is None for n in rows) or not (same(last, 1) and provably(a.base.size <= a.size)):
            return apply("_MatMul", reshape(a, (a.size // depth, depth)), weights)
        count, first, *apart = rows
        result = apply("_MatMul", reshape(a.base, (count, depth)), weights)
        return view(result, Layout((*a.shape[:-1], width), (*[n * width for n in apart], 1), first * width))


def is_plain(node: PlanNode) -> bool:
    """Whether it is one of our own elementwise ops, and cannot fail."""
    return bool(node.facts and OPS[node.op].formula and OPS[node.op].builtin and not node.facts.may_fail)


def _step(x: PlanTensor, result: PlanTensor) -> int:
    """What each iteration adds to a scalar integer, or 0 if that is no constant."""
    node, sign = result.node, {"Add": 1, "AddV2": 1, "Sub": -1}.get(result.node.op)
    counts = sign and x.dtype in INDICES and not x.shape and node.inputs[0] is x
    return sign * node.inputs[1].value.item() if counts and node.inputs[1].value is not None else 0
