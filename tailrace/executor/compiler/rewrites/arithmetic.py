"""Rules for arithmetic that changes nothing, or that a primitive does by itself."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tailrace.executor.compiler.ir import PlanNode, PlanTensor
from tailrace.executor.compiler.rewrites.rule import rewrite
from tailrace.graph.apply import apply
from tailrace.graph.node import Tensor
from tailrace.graph.ops.primitives import reshape
from tailrace.registry import Specs
from tailrace.registry.inference import SMALL
from tailrace.registry.layout import Layout, merge_axes
from tailrace.registry.sizes import provably, same, split_by


def _is_by_one(inputs: Specs, outputs: Specs) -> bool:
    x, y = inputs
    one = y.value is not None and y.size == 1 and y.dtype.kind in "iuf" and y.value.item() == 1
    return one and x.static and same(x.shape, outputs[0].shape)


@rewrite("Mul", "RealDiv", when=_is_by_one)
def times_one(node: PlanNode) -> Tensor:
    return node.inputs[0]


@rewrite("_Conv", "_DepthwiseConv")
def absorb_padding(node: PlanNode) -> Tensor | None:
    """A convolution pads with zeros by itself."""
    if (found := _unpadded(node)) is None or found.fill.any():
        return None
    return apply(node.op, found.image, node.inputs[1], **found.attrs)


@rewrite("_Pool")
def skip_padding(node: PlanNode) -> Tensor | None:
    """Padding that can never be a window's maximum, as zeros after a ReLU cannot, need not be made."""
    if node.attrs["kind"] != "Max" or (found := _unpadded(node)) is None:
        return None
    image, fill, attrs = found
    least = 0 if image.base.node.op in ("Relu", "Relu6") and not image.base.node.island else -np.inf
    axes = zip(image.shape[1:4], *[attrs[name] for name in ("before", "window", "strides", "size")])
    meets = all(
        provably(a < taps) and provably((count - 1) * step - a < n) for n, a, taps, step, count in axes
    )
    return apply("_Pool", image, **attrs) if meets and (fill <= least).all() else None


class _Unpadded(NamedTuple):
    image: PlanTensor
    fill: np.ndarray
    attrs: dict[str, Any]  # the node's, with the margin in its padding


def _unpadded(node: PlanNode) -> _Unpadded | None:
    """The first input of a windowed op, if that is an image in a margin of constants."""
    x = node.inputs[0]
    padded = x.base.node
    if padded.op != "_Put" or not x.whole:
        return None
    blank, image, shift = padded.inputs
    fill = blank.base.value
    if fill is None or fill.size > SMALL or shift.value is None or shift.value.any():
        return None
    place, volume = padded.attrs["layout"], Layout.dense(x.shape)
    corner, rest = [], place.offset
    for stride in volume.strides:
        skipped, rest = split_by(rest, stride)
        corner.append(skipped)
    extents = {stride: n for n, stride in zip(place.shape, place.strides) if not same(n, 1)}
    shape = [1 if same(n, 1) else extents.get(stride, 1) for n, stride in zip(x.shape, volume.strides)]
    alike = same(merge_axes([Layout(tuple(shape), volume.strides, place.offset)]), merge_axes([place]))
    inside = all(provably(a >= 0) and provably(a + n <= m) for a, n, m in zip(corner, shape, x.shape))
    if not (alike and inside and same(shape[::4], x.shape[::4]) and provably(image.size > 0)):
        return None
    before = tuple(a + b for a, b in zip(node.attrs["before"], corner[1:4]))
    return _Unpadded(reshape(image, shape), fill, node.attrs | {"before": before})
