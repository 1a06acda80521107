"""Samples: one request of each kind that a version has answered, to warm up the next version with."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from tailrace.registry import DType, dtypes
from tailrace.registry.neutral import zero
from tailrace.serve.signatures import Aliases, Arrays

SAMPLES = 64
SAMPLE_BYTES = 1 << 18  # the most that each of their feeds may hold on to


class Samples:
    """Requests are of one kind if their aliases are equal, and their sizes round up to equal powers of 2."""

    def __init__(self) -> None:
        self._kinds: dict[Hashable, tuple[Aliases, Arrays]] = {}

    def add(self, aliases: Aliases, feeds: Arrays) -> None:
        kind = aliases, *[n and (n - 1).bit_length() + 1 for x in feeds for n in x.shape]
        if kind not in self._kinds:
            for oldest in list(self._kinds)[: 1 - SAMPLES]:
                self._kinds.pop(oldest, None)
            self._kinds[kind] = aliases, [*map(_sample, feeds)]

    def __iter__(self) -> Iterator[tuple[Aliases, Arrays]]:
        return iter(list(self._kinds.values()))  # other threads go on adding


def _sample(x: np.ndarray) -> np.ndarray:
    """Of a large feed, only the shape matters to a plan."""
    text = x.dtype == dtypes.string
    if x.nbytes <= SAMPLE_BYTES and not (text and sum(map(len, x.flat)) > SAMPLE_BYTES):
        return x.copy()
    return blank(x.dtype, x.shape)


def blank(dtype: DType, shape: Sequence[int]) -> np.ndarray:
    return np.broadcast_to(zero(dtype), shape)
