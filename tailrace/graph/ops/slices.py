"""Slices and their updates.

Only what decides the shape has to be known ahead. An offset may be computed during the run, as the
counter of a loop is: it is checked, and becomes the shift of a _Take or a _Put.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from tailrace.graph.apply import apply, constant
from tailrace.graph.apply import raw_ops as ops
from tailrace.graph.node import Tensor
from tailrace.graph.ops.arithmetic import cast
from tailrace.graph.ops.parameters import parameters_of
from tailrace.graph.ops.primitives import broadcast, entry, is_empty, reshape, view
from tailrace.graph.ops.rules import checked, dims_of, integers, per_axis
from tailrace.registry import Dim, Shape, ShapeError, Spec, Specs, lowering, op
from tailrace.registry.dtypes import int64
from tailrace.registry.layout import Layout
from tailrace.registry.sizes import Int, ceil_div, decided, indicator, same, sym_max, sym_min
from tailrace.registry.spec import merge_shapes, shape_text
from tailrace.registry.subscripts import Pending, subscripts


class Region(NamedTuple):
    """A part of a dense tensor: a layout, moved by the sum of some int64 scalars."""

    layout: Layout
    shifts: tuple[Tensor, ...] = ()

    def window(self, axis: int, start: int | Tensor, count: int, step: int = 1) -> Region:
        if isinstance(start, Tensor):
            shift = start * self.layout.strides[axis]
            return Region(self.layout.window(axis, 0, count, step), (*self.shifts, shift))
        return Region(self.layout.window(axis, start, count, step), self.shifts)

    def read(self, x: Tensor) -> Tensor:
        return apply("_Take", x, self._shift(), layout=self.layout) if self.shifts else view(x, self.layout)

    def write(self, x: Tensor, update: Tensor) -> Tensor:
        return x if is_empty(update) else apply("_Put", x, update, self._shift(), layout=self.layout)

    def _shift(self) -> Tensor:
        return functools.reduce(operator.add, self.shifts) if self.shifts else constant(0, int64)


def _entry(vector: Tensor, position: int) -> Tensor:
    return cast(entry(vector, position), int64)


def _starts(vector: Tensor, x: Tensor) -> list[Any]:
    """One for each axis of x, even if the vector's length is symbolic."""
    return vector.spec.entries() or [None] * len(x.shape)


@op("Slice", types="T Index Index", rearranges=True)
def slice_(input: Spec, begin: Spec, size: Spec) -> Spec:
    """`size[i]` entries along each axis i, from `begin[i]` on. A size of -1 takes all the rest."""
    starts = per_axis(begin, "begin", input.rank)
    counts = per_axis(size, "size", None if starts is None else len(starts))
    if counts is None:
        return Spec(input.dtype, None)
    shape: list[Dim] = []
    for axis, n in enumerate(dims_of(input, len(counts))):
        start, count = starts[axis] if starts else None, counts[axis]
        least_start, given = (0 if number is None else number for number in (start, count))
        if least_start < 0 or given < -1 or (n is not None and least_start + sym_max(given, 0) > n):
            where = f"begin={shape_text(starts)} and size={shape_text(counts)}"
            raise ShapeError(f"{where} do not fit axis {axis} of {input}")
        if decided(given >= 0):
            shape.append(count)
        else:
            rest = 1 if decided(given == -1) else indicator(given == -1)
            shape.append(None if n is None or start is None else given + rest * (n - start + 1))
    return Spec(input.dtype, shape)


@lowering("Slice", const_inputs=("size",))
def _slice(input: Tensor, begin: Tensor, size: list[int], *, specs: Specs) -> Tensor | None:
    if not specs[0].static or (begin.spec.known is None and is_empty(specs[0])):
        return None
    region = Region(Layout.dense(input.shape))
    for axis, (start, count) in enumerate(zip(_starts(begin, input), specs[0].dims)):
        if start is None:
            start = apply("_InRange", _entry(begin, axis), 0, input.shape[axis] - count)
        region = region.window(axis, start, count)
    return region.read(input)


def _by_axis(x: Spec, begin: Spec, end: Spec, strides: Spec, masks: dict[str, int]) -> list[Any] | None:
    """A subscript for each axis of x in turn, with None between them for each new axis."""
    vectors = [integers(v, name) for name, v in {"begin": begin, "end": end, "strides": strides}.items()]
    lengths = {len(vector) for vector in vectors if vector is not None}
    if len(lengths) > 1:
        raise ShapeError(f"begin, end and strides must be equally long, but are {begin}, {end} and {strides}")
    if not lengths or x.shape is None:
        return None
    starts, stops, steps = (vector or [None] * max(lengths) for vector in vectors)
    found = subscripts(starts, stops, steps, **masks)
    named = len(found) - found.count(None) - 1
    if named > len(x.shape):
        raise ShapeError(f"{x} has too few axes for {named} subscripts")
    at = found.index(...)
    return [*found[:at], *[slice(None)] * (len(x.shape) - named), *found[at + 1 :]]


def _sliced_shape(x: Spec, begin: Spec, end: Spec, strides: Spec, **masks: int) -> Shape:
    found = _by_axis(x, begin, end, strides, masks)
    return None if found is None else checked(_sizes_left(x, found))


def _sizes_left(x: Spec, found: list[Any]) -> list[Any]:
    shape: list[Dim] = []
    sizes = iter(x.dims)
    for subscript in found:
        n = 1 if subscript is None else next(sizes)
        if subscript is None:
            shape.append(n)
        elif isinstance(subscript, slice):
            shape.append(None if n is None else _kept(n, subscript)[1])
        elif isinstance(subscript, Pending) and not subscript.single:
            shape.append(0 if same(n, 0) else None)
        elif n == 0:
            raise ShapeError(f"an empty axis of {x} has no entry to pick")
        elif n is not None and not isinstance(subscript, Pending) and not -n <= subscript < n:
            raise ShapeError(f"index {subscript} is out of range for an axis of size {n}")
    return shape


def _kept(n: Int, subscript: slice) -> tuple[Int, Int, int]:
    """The start, the count and the step of `range(n)[subscript]`."""
    step = 1 if subscript.step is None else int(subscript.step)
    ends = (0, n) if step > 0 else (n - 1, -1)
    start, stop = (
        end if given is None else _clamped(_from_front(given, n), *ends[:: 1 if step > 0 else -1])
        for given, end in zip((subscript.start, subscript.stop), ends)
    )
    span = stop - start if step > 0 else start - stop
    return start, ceil_div(_clamped(span, 0, None), abs(step)), step


def _from_front(index: Int, n: Int) -> Int:
    negative = decided(index < 0)
    return index + n * (indicator(index < 0) if negative is None else int(negative))


def _clamped(n: Int, low: Int, high: Int) -> Int:
    """By guards where they can settle it, which leaves the simplest sizes."""
    n = sym_max(n, low) if (above := decided(n >= low)) is None else n if above else low
    if high is None:
        return n
    return sym_min(n, high) if (below := decided(n <= high)) is None else n if below else high


def _strided_region(x: Tensor, bounds: Sequence[Tensor], masks: dict[str, int]) -> Region | None:
    """None if the shape depends on the run, or if the region is too empty to carry its checks."""
    begin, end, strides = (vector.spec for vector in bounds)
    found = _by_axis(x.spec, begin, end, strides, masks)
    if found is None or strides.known is None:
        return None
    region = Region(Layout.dense(x.shape))
    for axis, subscript in enumerate(item for item in found if item is not None):
        n = x.shape[axis]
        if isinstance(subscript, slice):
            region = region.window(axis, *_kept(n, subscript))
        elif not isinstance(subscript, Pending):
            region = region.window(axis, _from_front(subscript, n), 1)
        elif subscript.single:
            index = apply("_InRange", _entry(bounds[0], subscript.position), -n, n - 1)
            region = region.window(axis, ops.SelectV2(index < 0, index + n, index), 1)
        else:
            return None
    axes = zip(region.layout.shape, region.layout.strides)
    kept = [((1, 0), True) if item is None else (next(axes), isinstance(item, slice)) for item in found]
    shape, steps = (tuple([axis[i] for axis, stays in kept if stays]) for i in range(2))
    layout = Layout(shape, steps, region.layout.offset)
    return None if region.shifts and decided(layout.size == 0) else Region(layout, region.shifts)


@op("StridedSlice", types="T Index Index Index", rearranges=True)
def strided_slice(
    input: Spec,
    begin: Spec,
    end: Spec,
    strides: Spec,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Spec:
    """Python's `input[...]`. Bit i of a mask says that subscript i is open, `...`, None or one index."""
    shape = _sliced_shape(
        input, begin, end, strides, begin_mask=begin_mask, end_mask=end_mask, ellipsis_mask=ellipsis_mask,
        new_axis_mask=new_axis_mask, shrink_axis_mask=shrink_axis_mask,
    )  # fmt: skip
    return Spec(input.dtype, shape)


@lowering("StridedSlice")
def _strided_slice(input: Tensor, *bounds: Tensor, **masks: int) -> Tensor | None:
    region = _strided_region(input, bounds, masks)
    return region.read(input) if region else None


@op("TensorStridedSliceUpdate", types="T Index Index Index T", rearranges=True)
@parameters_of(strided_slice)
def strided_slice_update(
    input: Spec, begin: Spec, end: Spec, strides: Spec, value: Spec, **masks: int
) -> Spec:
    """`input`, with `value` broadcast over what StridedSlice would read."""
    shape = _sliced_shape(input, begin, end, strides, **masks)
    if shape is not None and value.shape is not None:
        sizes = zip(value.shape[::-1], (*shape[::-1], *[1] * len(value.shape)))
        if any(given not in (1, None, n) and n is not None for given, n in sizes):
            raise ShapeError(f"{value} cannot be broadcast to the slice's shape, {shape_text(shape)}")
    return Spec(input.dtype, input.shape)


@lowering("TensorStridedSliceUpdate")
def _strided_slice_update(
    input: Tensor, begin: Tensor, end: Tensor, strides: Tensor, value: Tensor, **masks: int
) -> Tensor | None:
    region = _strided_region(input, (begin, end, strides), masks)
    if region is None:
        return None
    shape = region.layout.shape
    value = reshape(value, value.shape[max(len(value.shape) - len(shape), 0) :])
    return region.write(input, broadcast(value, shape))


def _expect_inside(sizes: Sequence[Dim], x: Spec) -> None:
    if any(size is not None and n is not None and size > n for size, n in zip(sizes, x.shape or ())):
        raise ShapeError(f"a window of shape {shape_text(sizes)} does not fit in {x}")


def _clamped_region(x: Tensor, starts: Tensor, sizes: Sequence[int]) -> Region:
    region = Region(Layout.dense(x.shape))
    for axis, (start, size) in enumerate(zip(_starts(starts, x), sizes)):
        room = x.shape[axis] - size
        if start is None and not same(room, 0) and not decided(math.prod(sizes) == 0):
            region = region.window(axis, ops.ClipByValue(_entry(starts, axis), 0, room), size)
        else:
            region = region.window(axis, _clamped(0 if start is None else start, 0, room), size)
    return region


@op("XlaDynamicSlice", types="T Tindices Tindices", rearranges=True)
def dynamic_slice(input: Spec, start_indices: Spec, size_indices: Spec) -> Spec:
    """A window of the given sizes. Its start is clamped, so that it lies inside `input`."""
    per_axis(start_indices, "start_indices", input.rank)
    sizes = checked(per_axis(size_indices, "size_indices", input.rank))
    _expect_inside(sizes or (), input)
    return Spec(input.dtype, sizes)


@lowering("XlaDynamicSlice", const_inputs=("size_indices",))
def _dynamic_slice(input: Tensor, start_indices: Tensor, size_indices: list[int]) -> Tensor:
    return _clamped_region(input, start_indices, size_indices).read(input)


@op("XlaDynamicUpdateSlice", types="T T Tindices", rearranges=True)
def dynamic_update_slice(input: Spec, update: Spec, indices: Spec) -> Spec:
    """`input`, with `update` written at `indices`. They are clamped, so that it lies inside."""
    per_axis(indices, "indices", input.rank)
    merge_shapes((input.rank,), (update.rank,), "the ranks of input and update")
    _expect_inside(update.shape or (), input)
    return Spec(input.dtype, input.shape)


@lowering("XlaDynamicUpdateSlice")
def _dynamic_update_slice(input: Tensor, update: Tensor, indices: Tensor) -> Tensor:
    return _clamped_region(input, indices, update.shape).write(input, update)
