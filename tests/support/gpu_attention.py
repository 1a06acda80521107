"""The formulas of some attentions, each with the same steps in NumPy."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tailrace.kernels.native.formula import Formula, Term
from tailrace.registry.dtypes import bool_, float32, int64

RESULT = Term("result", float32)


def formula(*terms):
    return Formula(terms, (len(terms) - 1,))


def load(number, dtype=float32):
    return Term("load", dtype, value=number)


def number(value):
    return Term("literal", float32, value=value)


def op(name, *operands, dtype=float32):
    return Term(name, dtype, operands)


class Recipe(NamedTuple):
    scores: Formula
    score: Callable
    weights: Formula | None = None
    weigh: Callable = lambda p, *operands: p

    def expected(self, q, k, v, operands):
        """In float64, but for the scores, in which a large mask must swallow what it is added to."""
        q, k, v = (x.astype(np.float64) for x in (q, k, v))
        with np.errstate(invalid="ignore"):
            s = self.score((q @ k.swapaxes(-1, -2)).astype(float32), *operands).astype(np.float64)
            p = np.exp(s - s.max(-1, keepdims=True))
            return self.weigh(p / p.sum(-1, keepdims=True), *operands) @ v


SCALED = RESULT, number(6.0), op("RealDiv", 0, 1)
PLAIN = Recipe(formula(*SCALED), lambda s: s / 6)
BIASED = Recipe(formula(*SCALED, load(0), op("AddV2", 2, 3)), lambda s, bias: s / 6 + bias)
CAUSAL = Recipe(
    formula(
        *SCALED,
        *(load(0, int64), load(1, int64), op("GreaterEqual", 3, 4, dtype=bool_)),
        *(number(-np.inf), op("SelectV2", 5, 2, 6)),
    ),
    lambda s, query, key: np.where(query >= key, s / 6, -np.inf),
)
SELECTED_TWICE = Recipe(
    formula(*SCALED, load(0, bool_), number(-np.inf), op("SelectV2", 3, 2, 4)),
    lambda s, keep: np.where(keep, s / 6, -np.inf),
    formula(RESULT, load(0, bool_), number(0.0), op("SelectV2", 1, 0, 2)),
    lambda p, keep: np.where(keep, p, 0),
)
CAPPED_AND_WEIGHTED = Recipe(
    formula(*SCALED, op("Tanh", 2)),
    lambda s, factor: np.tanh(s / 6),
    formula(RESULT, load(0), op("Mul", 0, 1)),
    lambda p, factor: p * factor,
)
