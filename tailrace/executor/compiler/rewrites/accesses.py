"""Accesses: what each point of an index space reads, followed back through views and elementwise nodes.

A rule that matches on accesses need not care how the graph has reshaped, transposed or broadcast on the way.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from tailrace.executor.compiler.ir import PlanTensor
from tailrace.executor.compiler.specialize.folding import FOLDED_BYTES
from tailrace.graph.node import Tensor
from tailrace.graph.ops.primitives import view
from tailrace.graph.ops.rules import around
from tailrace.registry import Ints
from tailrace.registry.dtypes import PLAIN
from tailrace.registry.layout import Layout, merge_axes
from tailrace.registry.ops import OPS
from tailrace.registry.sizes import Int, exact_quotient, is_backed, provably, same, sym_min

T = TypeVar("T")
MOST_AXES = 10  # of an index space that has been refined


class OutOfReach(Exception):
    """No strides reach the elements. `split` is an axis and a factor of it, if cutting there may help."""

    def __init__(self, split: tuple[int, Int] | None = None) -> None:
        self.split = split


def refining(outer: Ints, match: Callable[[Ints], T | None]) -> T | None:
    """Tries `match` on the outer axes of an index space, and again with finer ones as often as it asks."""
    while len(outer) <= MOST_AXES:
        try:
            return match(outer)
        except OutOfReach as problem:
            if problem.split is None:
                break
            axis, inner = problem.split
            outer = (*outer[:axis], outer[axis] // inner, inner, *outer[axis + 1 :])
    return None


def composed(inner: Layout, index: Layout, outer: int) -> Layout:
    """`inner.compose(index)`. Only the first `outer` axes of the index may be split."""
    if (layout := inner.compose(index)) is not None:
        return layout
    if (layout := _through_broadcast(inner, index, outer)) is not None:
        return layout
    (merged,) = merge_axes([inner])
    for unit in Layout.dense(merged.shape).strides[:-1]:
        for axis, (n, step) in enumerate(zip(index.shape[:outer], index.strides)):
            count = exact_quotient(unit, step)
            if count is None or same(count, 1) or same(count, n) or not provably(count >= 0):
                continue
            if exact_quotient(n, count) is not None:
                raise OutOfReach((axis, count))
    raise OutOfReach


def _through_broadcast(inner: Layout, index: Layout, outer: int) -> Layout | None:
    """For an index with an axis that is broadcast only in a run in which a size from the data is 1."""
    for n, unit in zip(inner.shape, Layout.dense(inner.shape).strides):
        for axis, stride in enumerate(() if is_backed(n) else index.strides):
            moves = sym_min(n - 1, 1)  # as `Layout.broadcast` has it. Further broadcasts add such factors
            further = exact_quotient(stride, unit * moves)
            if further is not None and not same(further, 0) and provably(abs(further) <= 1):
                plain = Layout(_with(index.shape, axis, n), _with(index.strides, axis, unit), index.offset)
                _, strides, offset = composed(inner, plain, outer)
                return Layout(index.shape, _with(strides, axis, strides[axis] * moves * further), offset)
    return None


def _with(entries: Ints, position: int, entry: Int) -> Ints:
    return (*entries[:position], entry, *entries[position + 1 :])


class Access(NamedTuple):
    """`layout` has the shape of the index space, whose first `outer` axes are those that may be refined."""

    base: PlanTensor
    layout: Layout
    outer: int

    @staticmethod
    def of(x: PlanTensor, index: Layout, outer: int) -> Access:
        """`index` counts the elements of x in C order."""
        return Access(x.base, composed(x.layout, index, outer), outer).uncopied()

    def uncopied(self) -> Access:
        """Of what the base is a copy of, where strides reach that."""
        if self.op != "_Copy":
            return self
        try:
            return Access.of(self.base.node.inputs[0], self.layout, self.outer)
        except OutOfReach as problem:
            if problem.split:
                raise
            return self

    @property
    def op(self) -> str | None:
        """None if the base does not come from native code."""
        return None if self.base.node.island else self.base.node.op

    @property
    def elementwise(self) -> bool:
        """Whether the base can be computed at any point by a formula of ours, which cannot fail."""
        facts, op = self.base.node.facts, OPS.get(self.op or "")
        if not (facts and op and op.formula) or facts.may_fail or facts.host_only or op.stateful:
            return False
        return op.formula.__module__.startswith("tailrace.")

    @property
    def number(self) -> float | None:
        """The value of a small constant whose elements are all alike."""
        value = self.base.value if self.op == "Const" and self.base.dtype in PLAIN else None
        if value is None or not 0 < value.nbytes <= FOLDED_BYTES:
            return None
        return value.item(0) if value.tobytes() == value.flat[:1].tobytes() * value.size else None

    def operands(self) -> list[Access]:
        """Of an elementwise base, or none if they are out of reach."""
        spread = [(x.base, x.layout.broadcast(self.base.shape)) for x in self.base.node.inputs]
        try:
            return [
                Access(x, composed(at, self.layout, self.outer), self.outer).uncopied() for x, at in spread
            ]
        except OutOfReach as problem:
            if problem.split:
                raise
            return []

    def parts(self, axis: int) -> list[Access]:
        """Of a concatenation of which this axis of the index runs through all, or else just itself."""
        if self.op != "_Concat":
            return [self]
        node, index = self.base.node, self.layout
        shape = _, length, inner = around(self.base.shape, node.attrs["axis"])
        along = Layout(shape, (0, 1, 0)).compose(index)
        wanted = _with((0,) * len(index.shape), axis, 1)
        if along is None or not same((index.shape[axis], along.strides, along.offset), (length, wanted, 0)):
            return [self]
        found = []
        for x in node.inputs:
            n = x.shape[node.attrs["axis"]]
            cut = index._replace(shape=_with(index.shape, axis, n))
            found.append(
                Access.of(x, composed(Layout(shape, (n * inner, inner, 1)), cut, self.outer), self.outer)
            )
        return found

    def spans(self, axis: int) -> bool:
        return not same(self.layout.strides[axis], 0)

    @property
    def covers(self) -> bool:
        """Whether it moves along every axis."""
        return all(self.spans(axis) or same(n, 1) for axis, n in enumerate(self.layout.shape))

    def equals(self, other: Access) -> bool:
        return self.base is other.base and same(self.layout, other.layout)

    def tensor(self, axes: Sequence[int | None]) -> Tensor:
        """A view along these axes of the index. None adds one of size 1."""
        shape, strides, offset = self.layout
        picked = [(1, 0) if axis is None else (shape[axis], strides[axis]) for axis in axes]
        shape, strides = zip(*picked)
        return view(self.base, Layout(shape, strides, offset))
