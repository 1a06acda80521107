"""The formulas of a fused attention, made from the elementwise nodes on either side of its softmax."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tailrace.executor.compiler.rewrites.accesses import Access
from tailrace.executor.compiler.rewrites.softmax import DIVISIONS, Link
from tailrace.kernels.native.formula import Formula, Term, cast
from tailrace.registry import DType
from tailrace.registry.dtypes import HALVES, widened

LONGEST_CHAIN = 24  # of elementwise nodes
MOST_TERMS = 96


class FormulaBuilder:
    """Takes in the elementwise nodes that would need memory for each pair of a query and a key."""

    def __init__(self, operands: dict[Access, int], query_axes: Sequence[int]) -> None:
        self._operands, self._query_axes = operands, query_axes
        self._terms: list[Term] = []
        self._made: dict[Access, int] = {}
        self._inexact: set[int] = set()  # the result, and the terms that depend on it

    def scores(self, logits: Access, product: Access) -> Formula:
        self._made[product] = self._add(Term("result", product.base.dtype))
        last = self._as(self._term(logits, LONGEST_CHAIN), widened(product.base.dtype))
        return Formula(tuple(self._terms), (last,))

    def weights(self, tail: Sequence[Link], dtype: DType) -> Formula | None:
        if all(link.access.op == "Cast" for link in tail):
            return None
        last = self._as(self._add(Term("result", widened(dtype))), dtype)
        for x, position in tail:
            operands = [
                last if i == position else self._term(y, LONGEST_CHAIN) for i, y in enumerate(x.operands())
            ]
            last = self._node(x, operands)
        last = self._as(last, widened(dtype))
        return Formula(tuple(self._terms), (last,))

    def _term(self, x: Access, steps: int) -> int:
        if x not in self._made:
            large = x.covers or (x.spans(-1) and any(map(x.spans, self._query_axes)))
            room = steps and len(self._terms) < MOST_TERMS
            if large and room and x.elementwise and (operands := x.operands()):
                self._made[x] = self._node(x, [self._term(y, steps - 1) for y in operands])
            elif _is_literal(x.number):
                self._made[x] = self._add(Term("literal", x.base.dtype, value=x.number))
            else:
                number = self._operands.setdefault(x, len(self._operands))
                self._made[x] = self._add(Term("load", x.base.dtype, value=number))
        return self._made[x]

    def _node(self, x: Access, operands: list[int]) -> int:
        node, dtype, divisor = x.base.node, x.base.dtype, self._terms[operands[-1]]
        if node.op in DIVISIONS and operands[0] in self._inexact and _has_reciprocal(divisor):
            # Dividing would take as long as the exponential, to spare less than the product's own error.
            return self._add(
                Term("Mul", dtype, (operands[0], self._add(divisor._replace(value=1 / divisor.value))))
            )
        return self._add(Term(node.op, dtype, tuple(operands), tuple(node.attrs.items())))

    def _as(self, term: int, dtype: DType) -> int:
        return term if self._terms[term].dtype == dtype else self._add(cast(term, dtype))

    def _add(self, term: Term) -> int:
        if term.op == "result" or not self._inexact.isdisjoint(term.operands):
            self._inexact.add(len(self._terms))
        self._terms.append(term)
        return len(self._terms) - 1


def _is_literal(number: Any) -> bool:
    """Not a negative zero, since formulas that compare equal are taken for one."""
    return type(number) is float and (number != 0 or math.copysign(1, number) > 0)


def _has_reciprocal(term: Term) -> bool:
    return term.op == "literal" and term.dtype not in HALVES and 1e-30 < abs(term.value) < 1e30
