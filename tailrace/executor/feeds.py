"""Feeds and results: how arrays come into a run, and how they are handed out."""

from __future__ import annotations

from typing import Any

import numpy as np

from tailrace.graph.node import Tensor
from tailrace.kernels.native import Device
from tailrace.registry import Array, Error, Spec
from tailrace.registry.dtypes import HANDLES, INDICES, PLAIN, as_array, as_dtype, bool_, string, unknown
from tailrace.registry.errors import FeedError
from tailrace.registry.spec import fits, shape_text

SHAPE_LIKE = 64  # elements: the most that a feed may have for its values to be symbols


def feed_spec(tensor: Tensor) -> Spec:
    """Only a placeholder's shape binds a feed: other shapes follow from what the feed replaces."""
    if tensor.dtype in HANDLES:
        raise FeedError(f"{tensor.name} is a {tensor.spec}, which cannot be fed")
    return Spec(tensor.dtype, tensor.shape if tensor.node.is_placeholder else None)


def shape_like(x: Spec | Array) -> bool:
    return (
        (x.dtype in INDICES or x.dtype == bool_ or x.dtype == np.int16)
        and x.size is not None
        and x.size <= SHAPE_LIKE
    )


def admit(name: str, spec: Spec, value: Any, device: Device) -> Array:
    """A feed as a contiguous array of the right dtype, on the host or on the device as it came."""
    ready = type(value) is np.ndarray and value.dtype is spec.dtype and value.flags.c_contiguous
    if ready and value.flags.aligned and value.dtype is not string and fits(value.shape, spec.shape):
        return value
    wanted = None if spec.dtype == unknown else spec.dtype
    try:
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            value = device.upload(value)
        if device.kind != "cpu" and device.holds(value):
            if wanted is not None and value.dtype != wanted:
                value = as_array(device.download(value), wanted)
            as_dtype(value.dtype)
        else:
            value = as_array(value, wanted)
    except Error as error:
        raise FeedError(f"the feed for {name} is wrong: {error.cause}") from None
    except (TypeError, ValueError, BufferError, RuntimeError, OverflowError) as problem:
        raise FeedError(f"the feed for {name} cannot be read as an array: {problem}") from problem
    if not fits(value.shape, spec.shape):
        raise FeedError(f"the feed for {name} has shape {shape_text(value.shape)}, but must be {spec}")
    aligned = not isinstance(value, np.ndarray) or value.flags.aligned
    return value if value.flags.c_contiguous and aligned else value.copy(order="C")


def owned(value: Any, device: Device, copied: bool = False) -> Array:
    """A result that shares its memory with nothing, on the device unless it holds strings."""
    if not isinstance(value, (np.ndarray, device.xp.ndarray)):
        raise FeedError("a handle to a list, a variable or a table cannot be fetched")
    if device.kind != "cpu" and isinstance(value, np.ndarray) and value.dtype in PLAIN:
        return device.upload(np.array(value, order="C"))
    if copied:
        return value
    return value.copy(order="C") if device.kind != "cpu" else np.array(value, order="C")
