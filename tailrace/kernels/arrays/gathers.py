"""Array kernels that read or write at indices."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from tailrace.kernels.arrays import primitives
from tailrace.kernels.arrays.indices import check_indices, row_numbers
from tailrace.registry import Array, Ints, Specs, kernel


@kernel("GatherV2", const_inputs=("axis",))
@kernel("Gather")
def gather(
    params: Array, indices: Array, axis: int = 0, *, xp: Any, specs: Specs, batch_dims: int = 0
) -> Array:
    if not specs[0].size:
        return xp.empty(specs[0].shape, params.dtype)
    if xp is np and not batch_dims:
        check_indices(indices, params.shape[axis])
        return params.take(indices, axis)
    batch, axis = math.prod(indices.shape[:batch_dims]), axis % params.ndim
    x = params.reshape(batch, -1, params.shape[axis], math.prod(params.shape[axis + 1 :]))
    return primitives.gather(x, indices.reshape(batch, -1), xp=xp).reshape(specs[0].shape)


@kernel("GatherNd")
def gather_nd(params: Array, indices: Array, *, bad_indices_policy: str, xp: Any, specs: Specs) -> Array:
    leading = params.shape[: indices.shape[-1]]
    table = params.reshape(math.prod(leading), *params.shape[len(leading) :])
    if bad_indices_policy != "IGNORE":
        return table.take(row_numbers(xp, indices, leading), axis=0).reshape(specs[0].shape)
    out, inside = primitives.zeros(xp, specs[0].dims, params.dtype), _inside(xp, indices, leading)
    out[inside] = table.take(row_numbers(xp, indices[inside], leading), axis=0)
    return out


def _inside(xp: Any, indices: Array, sizes: Ints) -> Array:
    return ((indices >= 0) & (indices < xp.asarray(sizes))).all(-1)


def tensor_scatter(
    kind: str, tensor: Array, indices: Array, updates: Array, *, bad_indices_policy: str
) -> Array:
    indices = indices[:, None] if indices.ndim == 1 else indices
    leading = tensor.shape[: indices.shape[-1]]
    if bad_indices_policy == "IGNORE":
        inside = _inside(np, indices, leading)
        indices, updates = indices[inside], updates[inside]
    if not updates.size:
        return tensor
    places, table = row_numbers(np, indices, leading), tensor.reshape(math.prod(leading), -1)
    return primitives.scatter(table, places, updates.reshape(len(places), -1), kind=kind).reshape(
        tensor.shape
    )


for _verb, _kind in {"Update": "Update", "Add": "Sum", "Max": "Max", "Min": "Min"}.items():
    kernel(f"TensorScatter{_verb}", device="cpu")(partial(tensor_scatter, _kind))


@kernel("ScatterNd", device="cpu", const_inputs=("shape",))
def scatter_nd(indices: Array, updates: Array, shape: list[int], **policy: str) -> Array:
    return tensor_scatter("Sum", primitives.zeros(np, shape, updates.dtype), indices, updates, **policy)
