"""PlanKey: the shapes of a request's feeds, with each open size as a symbol in a bucket.

Requests with one key are served by the same few plans, which differ only in their guards.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tailrace.registry import DType, Shape

# Among more feeds than this, sizes that differ are as many as the features of a ragged input. Buckets for
# each would make as many plans as there are requests, so they are treated like sizes that come from data.
MOST_BUCKETED = 4

Bucket = tuple[int, int, int]  # the least size, the most, and the step between sizes


class PlanKey(NamedTuple):
    dtypes: tuple[DType, ...]
    shapes: tuple[tuple[int, ...], ...]  # in which ~i stands for symbol i
    buckets: tuple[Bucket | None, ...]  # for each symbol. One without is unbacked


def plan_key(
    arrays: Sequence[Any], declared: Sequence[Shape], bucket: Callable[[int], Bucket]
) -> tuple[PlanKey, list[int]]:
    """With each symbol's value, in steps. Equal sizes on one axis share a symbol, and 0 and 1 get none."""
    shapes = [[*x.shape] for x in arrays]
    axes: dict[int, list[list[int]]] = {}
    for shape, fixed in zip(shapes, declared):
        for axis in range(len(shape)):
            if fixed is None or fixed[axis] is None:
                axes.setdefault(axis, []).append(shape)
    buckets: list[Bucket | None] = []
    values: list[int] = []
    for axis, sharing in axes.items():
        symbols: dict[int, int] = {}
        ragged = len(sharing) > MOST_BUCKETED and len({shape[axis] for shape in sharing}) > 1
        for shape in sharing:
            if ragged or ((n := shape[axis]) > 1 and n not in symbols):
                symbols[n := shape[axis]] = ~len(values)
                buckets.append(found := None if ragged else bucket(n))
                values.append(n // found[2] if found else n)
            shape[axis] = symbols.get(n, n)
    return PlanKey(tuple([x.dtype for x in arrays]), tuple(map(tuple, shapes)), tuple(buckets)), values
