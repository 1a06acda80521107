"""Constants, loops and branches, for the reference executor. A plan has its own form of each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tailrace.kernels.context import Context
from tailrace.registry import Array, Error, ShapeError, kernel


@kernel("Const")
def const(*, value: np.ndarray) -> np.ndarray:
    return value


def truth(value: Array) -> bool:
    """What a loop or an If makes of its condition."""
    return bool(value.item()) if value.ndim == 0 else value.size > 0


@kernel("While")
def while_(variables: Sequence[Any], *, context: Context) -> Sequence[Any]:
    condition, body = context.blocks
    while truth(condition(variables)[0]):
        variables = body(variables)
    return variables


@kernel("If")
def if_(cond: Array, *, context: Context) -> Sequence[Any]:
    return context.blocks[truth(cond)](())


@kernel("Case")
def case(branch_index: Array, *, context: Context) -> Sequence[Any]:
    if branch_index.ndim:
        raise ShapeError(f"branch_index must be a scalar, but has shape {list(branch_index.shape)}")
    index = int(branch_index.item())
    return context.blocks[index if 0 <= index < len(context.blocks) else -1](())


@kernel("_Fail")
def fail(*, error: Error) -> None:
    raise error.copy()


@kernel("ToBool", device="cpu")
def to_bool(x: Array) -> Array:
    return np.array(truth(x))


@kernel("_Copy")
def copy(x: Array) -> Array:
    return x
