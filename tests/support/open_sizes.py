"""Makes every size of every feed a symbol, whatever the graph declares."""

import contextlib
from unittest import mock

from tailrace.executor.runtime import plan_cache
from tailrace.executor.runtime.plan_key import PlanKey, plan_key


def _backed(arrays, declared, bucket):
    return plan_key(arrays, [None] * len(arrays), bucket)


def _unbacked(arrays, declared, bucket):
    """Each axis gets a symbol of its own, as if its size came from the data."""
    values = [n for x in arrays for n in x.shape]
    numbers = iter(range(len(values)))
    shapes = tuple(tuple(~next(numbers) for _ in x.shape) for x in arrays)
    return PlanKey(tuple(x.dtype for x in arrays), shapes, (None,) * len(values)), values


def open_sizes(kind):
    """A context in which sizes are "backed", "unbacked", or as "declared"."""
    if kind == "declared":
        return contextlib.nullcontext()
    return mock.patch.object(plan_cache, "plan_key", {"backed": _backed, "unbacked": _unbacked}[kind])
