"""Ops that give a branch or a loop its condition."""

from __future__ import annotations

import numpy as np

from tailrace.graph.apply import constant
from tailrace.graph.apply import raw_ops as ops
from tailrace.graph.node import Tensor
from tailrace.registry import Spec, Specs, Strs, lowering, op
from tailrace.registry.dtypes import PLAIN, bool_, int32
from tailrace.registry.sizes import indicator


@op("ToBool", types="T")
def to_bool(input: Spec) -> Spec:
    """What If makes of it: a scalar is true unless zero or empty, and any other tensor if it has elements."""
    return Spec(bool_, ())


@lowering("ToBool")
def _to_bool(x: Tensor) -> Tensor | None:
    if x.shape:
        return constant(indicator(x.size != 0), bool_)
    return x if x.dtype == bool_ else ops.NotEqual(x, 0) if x.dtype in PLAIN else None


@op("DeviceIndex", types="", outputs=("index",))
def device_index(*, device_names: Strs) -> Spec:
    """The place of "CPU" in the list, or else its length: on either device, the CPU's result is the one."""
    return Spec(int32, (), np.array((*device_names, "CPU").index("CPU"), int32))


@lowering("DeviceIndex")
def _device_index(*, specs: Specs) -> Tensor:
    return constant(specs[0].value)
