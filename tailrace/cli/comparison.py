"""Comparisons of two results: whether they agree, and how far a narrower precision has moved one."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tailrace.registry import Spec
from tailrace.registry.dtypes import COMPLEX, FLOATS, as_array

RTOL, ATOL = 1e-3, 1e-4
# A sum of rounded terms errs by a share of the largest terms, however small it is itself.
SHARE_OF_LARGEST = {"float16": 1e-2, "bfloat16": 5e-2}


class Verdict(NamedTuple):
    agrees: bool
    detail: str


def compare(got: np.ndarray, want: Any, rtol: float, atol: float | None, precision: str) -> Verdict:
    want = as_array(want)
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return Verdict(False, f"{Spec(got.dtype, got.shape)} against {Spec(want.dtype, want.shape)}")
    if got.dtype not in FLOATS | COMPLEX:
        wrong = np.count_nonzero(got != want)
        return Verdict(not wrong, f"{wrong:,} of {got.size:,} elements differ" if wrong else "equal")
    got, want = _widened(got), _widened(want)
    both = np.isfinite(got) & np.isfinite(want)
    if atol is None:
        atol = max(ATOL, SHARE_OF_LARGEST.get(precision, 0) * np.abs(want[both]).max(initial=0))
    wrong = np.count_nonzero(~np.isclose(got, want, rtol, atol, equal_nan=True))
    largest = f"largest difference {np.abs(got[both] - want[both]).max(initial=0):.3g}"
    return Verdict(not wrong, f"{wrong:,} of {got.size:,} elements differ; {largest}" if wrong else largest)


def cost(got: np.ndarray, exact: np.ndarray) -> dict[str, float]:
    """Figures by their names. A row is the last axis."""
    if got.shape != exact.shape:
        return {"same_shape": 0}
    if got.dtype not in FLOATS or not got.size:
        return {"equal_share": float(np.mean(got == exact)) if got.size else 1}
    got, exact = (_widened(x).reshape(-1, x.shape[-1] if x.ndim else 1) for x in (got, exact))
    lost = int(np.count_nonzero(np.isfinite(exact) & ~np.isfinite(got)))
    tops = np.mean(got.argmax(1) == exact.argmax(1))
    got, exact = (np.where(np.isfinite(got) & np.isfinite(exact), x, 0) for x in (got, exact))
    figures = {"relative_error": float(np.linalg.norm(got - exact) / (np.linalg.norm(exact) or 1))}
    if got.shape[1] > 1:
        lengths = np.linalg.norm(got, axis=1) * np.linalg.norm(exact, axis=1)
        cosines = np.divide((got * exact).sum(1), lengths, (got == exact).all(1) * 1.0, where=lengths > 0)
        figures |= {"least_cosine": float(cosines.min()), "same_top_share": float(tops)}
    return figures | ({"no_longer_finite": lost} if lost else {})


def _widened(x: np.ndarray) -> np.ndarray:
    return x.astype(complex if x.dtype in COMPLEX else float)
