"""Sweeps: the passes along a row in which a formula is computed, and the arithmetic of its terms.

Without reductions there is one sweep. With them there is one more for each round of reductions that
needs the round before. What is the same all along a row is computed once, between the sweeps.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tailrace.kernels.cpu.functions import VectorMath
from tailrace.kernels.cpu.llvm import (
    Reporter,
    Value,
    constant,
    maximum,
    minimum,
    when,
)
from tailrace.kernels.native.formula import REDUCTIONS, Formula, compute
from tailrace.registry import DType
from tailrace.registry.dtypes import float64, widened

# How an operand lies along a row.
REPEATED, DENSE, STRIDED = "RDS"
STREAMED = "N"  # a dense output that is stored past the caches

COMBINE: dict[str, Callable[[Any, Any], Value]] = {
    "Sum": operator.add, "Prod": operator.mul, "Max": maximum, "Min": minimum,
    "All": operator.and_, "Any": operator.or_,
}  # fmt: skip
# These cost more to compute again than to keep in a scratch row from one sweep to the next.
COSTLY = frozenset({"Exp", "Expm1", "Log", "Log1p", "Pow", "Tanh", "Sigmoid", "Erf", "Erfc", "Softplus"})


def identity(kind: str, dtype: DType) -> Value:
    if kind not in ("Max", "Min"):
        return constant(kind in ("Prod", "All"), dtype)
    low, high = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return constant(low if kind == "Max" else high, dtype)


def total_dtype(kind: str, dtype: DType) -> DType:
    return float64 if kind == "Sum" and widened(dtype).kind == "f" else widened(dtype)


class Sweeps:
    """Which terms each sweep computes. `access_kinds` has a letter for each input and then each output."""

    def __init__(self, formula: Formula, access_kinds: str, failing: Sequence[int]) -> None:
        self.terms = terms = formula.terms
        self.outputs = dict(enumerate(formula.outputs, len(access_kinds) - len(formula.outputs)))
        self.varies: list[bool] = []  # along the row
        self.round: list[int] = []  # how many sweeps must have ended before it can be computed
        for term in terms:
            reduces = term.op in REDUCTIONS
            read = term.op in ("load", "result") and access_kinds[source_of(term)] != REPEATED
            self.varies.append(read or (not reduces and any(self.varies[i] for i in term.operands)))
            self.round.append(max((self.round[i] for i in term.operands), default=0) + reduces)
        reductions = [i for i, term in enumerate(terms) if term.op in REDUCTIONS]
        self.reductions = [[i for i in reductions if self.round[i] == n + 1] for n in range(max(self.round))]
        self.stores = {place: i for place, i in self.outputs.items() if access_kinds[place] != REPEATED}
        goals = [[terms[i].operands[0] for i in group] for group in self.reductions]
        self.needed: list[list[int]] = []
        self.kept: dict[int, int] = {}  # a term, and the sweep that puts it in a scratch row
        for goal in [*goals, [*self.stores.values(), *failing]]:
            self.needed.append(self._needed(goal))

    def _needed(self, goals: Iterable[int]) -> list[int]:
        wanted, found = set(goals), []
        for i in reversed(range(len(self.terms))):
            if i in wanted and self.varies[i]:
                found.append(i)
                earlier = [
                    n for n, sweep in enumerate(self.needed) if self.terms[i].op in COSTLY and i in sweep
                ]
                if earlier:
                    self.kept[i] = earlier[0]
                else:
                    wanted.update(self.terms[i].operands)
        return found[::-1]


def source_of(term: Any) -> int:
    """The operand that a term reads. An epilogue finds its kernel's result last, where the output is."""
    return term.value if term.op == "load" else -1


def evaluate(
    terms: Sequence[Any], i: int, values: dict[int, Value], faults: dict[int, Reporter], valid: Any = 1
) -> Value:
    """A literal or an op. Only the first `valid` lanes can fail."""
    term = terms[i]
    if term.op == "literal":
        return constant(term.value, term.dtype)
    m = VectorMath([(values[j], terms[j].value) for j in term.operands if terms[j].op == "literal"])
    result = compute(m, term.op, dict(term.attrs), [values[j] for j in term.operands], term.dtype)
    if m.requirement and i in faults:
        ok, culprit = m.requirement
        with when(~ok.all(), likely=False):
            lane = (~ok).bits().trailing_zeros() if ok.lanes > 1 else constant(0)
            with when(lane < valid):
                faults[i].report(culprit[lane] if isinstance(culprit, Value) else culprit)
    return result
