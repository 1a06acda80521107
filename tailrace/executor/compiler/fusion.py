"""Fusion: groups of elementwise nodes and row reductions that run as one loop.

A group runs over a flat index, so a reshape inside it costs nothing. Each operand from outside cuts that
index into axes, wherever its strides jump. A node can join if every cut still divides the next.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from tailrace.executor.compiler.ir import PlanNode, PlanTensor
from tailrace.kernels.native.formula import Formula, Term, cast
from tailrace.registry import DType, Ints
from tailrace.registry.dtypes import stored_dtype
from tailrace.registry.layout import Layout, merge_axes
from tailrace.registry.sizes import divisibility_order, exact_quotient, same

# Larger groups gain nothing more, and take ever longer to compile.
MOST_NODES = 400
MOST_LOADS = 24


Access = tuple[PlanTensor, Any]  # a base, and its layout over the group's index, with the axes merged


@functools.lru_cache(4096)
def _flat(operand: Layout | Ints, shape: Ints, repeats: int) -> tuple[Layout, frozenset[int]]:
    """An operand over the index of a node of this shape, each element of which stands for `repeats`.

    The operand is a layout, or the shape of a dense tensor. Its cuts come with it.
    """
    spread = (operand if isinstance(operand, Layout) else Layout.dense(operand)).broadcast(shape)
    (flat,) = merge_axes([Layout((*shape, repeats), (*spread.strides, 0), spread.offset)])
    return flat, frozenset(accumulate(reversed(flat.shape), operator.mul))


@functools.lru_cache(4096)
def _in_order(count: int, repeats: int = 1) -> Layout:
    return _flat((count,), (count,), repeats)[0]


def _domain(node: PlanNode) -> PlanTensor:
    """The tensor for each element of which the node does some work."""
    return node.inputs[0] if node.op == "_ReduceRows" else node.outputs[0]


class Group:
    def __init__(self, size: int) -> None:
        self.size = size
        self.width: Any = None  # of the rows, if there are reductions
        # In an order in which they can run. An operand that is a member or a literal has no layout.
        self.members: dict[PlanNode, list[Access]] = {}
        self.loads: dict[Access, None] = {}
        self.cuts = {1, size}
        self.outputs: list[PlanTensor] = []  # known once it is closed

    @classmethod
    def alone(cls, node: PlanNode) -> Group:
        group = cls(_domain(node).size)
        group.absorb(node, ())  # one node breaks no rule
        return group

    def _walk(self, x: PlanTensor, domain: PlanTensor) -> tuple[Layout, frozenset[int]]:
        """The layout and the cuts with which a node of this domain reads x, over the group's index."""
        return _flat(x.shape if x.base is x else x.layout, domain.shape, self.size // domain.size)

    def can_feed(self, node: PlanNode) -> bool:
        """Whether the node wants each of this group's values just where the loop has them."""
        domain = _domain(node)
        by_rows = self.width is not None and node.op != "_ReduceRows"
        if not (same(domain.size, self.size) or (by_rows and same(domain.size * self.width, self.size))):
            return False
        for x in node.inputs:
            if (x.base is not x or not same(x.size, domain.size)) and x.base.node in self.members:
                layout, _ = self._walk(x, domain)
                if not same(layout, _in_order(x.base.size, self.size // x.base.size)):
                    return False
        return True

    def absorb(self, node: PlanNode, others: Sequence[Group]) -> bool:
        """Takes in other groups and the node that they all feed, unless that breaks a rule."""
        members, loads, cuts, widths = self.members, self.loads, self.cuts, {self.width}
        for other in others:
            members, loads, cuts = members | other.members, loads | other.loads, cuts | other.cuts
            widths.add(other.width)
        if node.op == "_ReduceRows":
            widths.add(node.inputs[0].shape[-1])
        domain, accesses, loaded = _domain(node), list[Access](), []
        for x in node.inputs:
            if x.base.node in members or x.base.node.literal:
                accesses.append((x.base, None))
            else:
                layout, own = self._walk(x, domain)
                accesses.append(access := (x.base, layout))
                loaded.append(access)
                cuts = cuts if own <= cuts else cuts | own
        width, *more = widths - {None} or [None]
        if more or len(members) >= MOST_NODES or len(loads) + len(loaded) > MOST_LOADS:
            return False
        if cuts is not self.cuts or width is not self.width:
            order = sorted(cuts := cuts if width is None else cuts | {width}, key=divisibility_order)
            if any(exact_quotient(b, a) is None for a, b in pairwise(order)):
                return False
            if width is not None and not same(order[1], width):
                return False
        members[node] = accesses
        loads.update(dict.fromkeys(loaded))
        self.members, self.loads, self.cuts, self.width = members, loads, cuts, width
        return True

    @property
    def shape(self) -> Ints:
        return tuple([b // a for a, b in pairwise(sorted(self.cuts, key=divisibility_order))])[::-1] or (1,)

    def reads_in_order(self, x: PlanTensor) -> bool:
        """Whether each element of x is read by the iteration of the loop with its own index, and no other."""
        return same(x.size, self.size) and all(
            same(at, _in_order(x.size)) for base, at in self.loads if base is x
        )

    def output_layout(self, x: PlanTensor, shape: Ints) -> Layout:
        return _in_order(x.size, self.size // x.size).reshape(shape)  # type: ignore[return-value]

    def formula(self, result: PlanTensor | None = None) -> tuple[Formula, list[Access], dict[PlanNode, int]]:
        """With the accesses that are its inputs, and each node's term. `result` makes it an epilogue."""
        terms: list[Term] = []
        inputs: list[Access] = []
        leaves: dict[Any, int] = {}
        made: dict[PlanNode, int] = {}

        def as_dtype(term: int, dtype: DType) -> int:
            if stored_dtype(terms[term].dtype) == stored_dtype(dtype):
                return term
            terms.append(cast(term, dtype))
            return len(terms) - 1

        def operand(access: Access) -> int:
            base, layout = access
            if base.node in made:
                return made[base.node]
            if access not in leaves:
                if base is result:
                    terms.append(Term("result", base.dtype))
                elif layout is None:
                    terms.append(Term("literal", base.dtype, value=base.value.item()))
                else:
                    terms.append(Term("load", stored_dtype(base.stored), value=len(inputs)))
                    inputs.append(access)
                leaves[access] = as_dtype(len(terms) - 1, base.dtype)
            return leaves[access]

        for node, accesses in self.members.items():
            operands, dtype = tuple(map(operand, accesses)), stored_dtype(node.outputs[0].dtype)
            made[node] = len(terms)
            if node.op == "_ReduceRows":
                terms.append(Term(node.attrs["kind"], dtype, operands))
            else:
                terms.append(Term(node.op, dtype, operands, without_text(node.attrs) if node.attrs else ()))
        outputs = tuple([as_dtype(made[x.node], x.stored) for x in self.outputs])
        return Formula(tuple(terms), outputs), inputs, made


def without_text(attrs: dict[str, Any]) -> tuple[tuple[str, Any], ...]:
    """A message travels in a Fault. It must neither reach generated code nor tell two formulas apart."""
    return tuple((name, "" if isinstance(value, str) else value) for name, value in attrs.items())
