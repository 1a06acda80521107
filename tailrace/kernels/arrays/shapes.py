"""Array kernels that read shapes, make tensors and move elements. Where they can, they return views."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tailrace.kernels.arrays.primitives import zeros
from tailrace.registry import Array, Specs, kernel
from tailrace.registry.dtypes import INTEGERS, PLAIN, string, widened
from tailrace.registry.subscripts import listed


@kernel("BroadcastArgs", "BroadcastGradientArgs", const_inputs=("s0", "s1"))
@kernel("ConcatOffset", const_inputs=("concat_dim", "shape"))
@kernel("Shape", "ShapeN", "Size", "Rank")
def from_the_rule(*_: Any, xp: Any, specs: Specs) -> list[Array]:
    return [xp.array(out.value) for out in specs]


@kernel("Reshape", const_inputs=("shape",))
@kernel("ExpandDims", const_inputs=("dim",))
@kernel("Squeeze")
def reshape(x: Array, *_: Any, specs: Specs) -> Array:
    return x.reshape(specs[0].shape)


@kernel("EnsureShape")
def ensure_shape(x: Array) -> tuple[Array]:
    return (x,)


@kernel("Transpose", const_inputs=("perm",))
def transpose(x: Array, perm: list[int]) -> Array:
    return x.transpose(perm)


@kernel("BroadcastTo", const_inputs=("shape",))
def broadcast_to(x: Array, shape: list[int], *, xp: Any) -> Array:
    return xp.broadcast_to(x, tuple(shape))


@kernel("ReverseV2", const_inputs=("axis",))
def reverse(x: Array, axis: list[int], *, xp: Any) -> Array:
    return xp.flip(x, tuple(axis)) if x.ndim else x


@kernel("Fill", const_inputs=("dims",))
def fill(dims: list[int], value: Array, *, xp: Any, specs: Specs) -> Array:
    return xp.broadcast_to(value.reshape(()), specs[0].shape)


@kernel("ZerosLike", dtypes=PLAIN | {string})
def zeros_like(x: Array, *, xp: Any) -> Array:
    return zeros(xp, x.shape, x.dtype)


@kernel("OnesLike")
def ones_like(x: Array, *, xp: Any) -> Array:
    return xp.ones(x.shape, x.dtype)


@kernel("Range", const_inputs=("start", "limit", "delta"))
def range_(start: Any, limit: Any, delta: Any, *, xp: Any, specs: Specs) -> Array:
    dtype, (count,) = specs[0].dtype, specs[0].dims
    first, step = (np.array(number, widened(dtype)).ravel()[0] for number in (start, delta))
    steps = xp.arange(count, dtype=dtype) if dtype in INTEGERS else xp.arange(count).astype(widened(dtype))
    return (steps * step + first).astype(dtype, copy=False)


@kernel("Pack")
def pack(values: Sequence[Array], *, axis: int, xp: Any) -> Array:
    before = (slice(None),) * (axis % (values[0].ndim + 1))
    parts = [x[*before, None] for x in values]
    return parts[0] if len(parts) == 1 else xp.concatenate(parts, axis)


@kernel("Unpack")
def unpack(value: Array, *, axis: int) -> list[Array]:
    before = (slice(None),) * (axis % value.ndim)
    return [value[*before, i, ...] for i in range(value.shape[axis])]


@kernel("ConcatV2", const_inputs=("axis",))
def concat_v2(values: Sequence[Array], axis: Any, *, xp: Any) -> Array:
    return xp.concatenate(values, listed(axis)[0])


@kernel("Concat", const_inputs=("concat_dim",))
def concat(concat_dim: Any, values: Sequence[Array], *, xp: Any) -> Array:
    return concat_v2(values, concat_dim, xp=xp)


@kernel("Split", const_inputs=("split_dim",))
def split(split_dim: int, value: Array, *, specs: Specs) -> list[Array]:
    before = (slice(None),) * (split_dim % value.ndim)
    cuts = itertools.accumulate((out.dims[split_dim] for out in specs), initial=0)
    return [value[*before, start:stop] for start, stop in itertools.pairwise(cuts)]


@kernel("SplitV", const_inputs=("size_splits", "split_dim"))
def split_v(value: Array, size_splits: list[int], split_dim: Any, *, specs: Specs) -> list[Array]:
    return split(listed(split_dim)[0], value, specs=specs)


@kernel("Tile", const_inputs=("multiples",))
def tile(x: Array, multiples: list[int], *, xp: Any, specs: Specs) -> Array:
    if not specs[0].size:
        return xp.empty(specs[0].shape, x.dtype)
    for axis, times in enumerate(multiples):
        if times != 1:
            grown = (*x.shape[:axis], x.shape[axis] * times, *x.shape[axis + 1 :])
            x = x.reshape(*x.shape[:axis], 1, -1).repeat(times, axis).reshape(grown)
    return x


@kernel("Pad", "PadV2", const_inputs=("paddings",))
def pad(x: Array, paddings: list[list[int]], value: Array = None, *, xp: Any, specs: Specs) -> Array:
    out = zeros(xp, specs[0].dims, x.dtype)
    if value is not None:
        out[...] = value
    out[*(slice(before, before + n) for (before, _), n in zip(paddings, x.shape)), ...] = x
    return out
