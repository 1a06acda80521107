"""Where the elements of a view lie, counted in elements from the start of its storage."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tailrace.registry.spec import Ints


class Layout(NamedTuple):
    shape: Ints
    strides: Ints  # zero repeats an element, and a negative stride runs backwards
    offset: int = 0

    @staticmethod
    def dense(shape: Sequence[int], offset: int = 0) -> Layout:
        return _dense(tuple(shape), offset)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def contiguous(self) -> bool:
        step = 1
        for n, stride in zip(reversed(self.shape), reversed(self.strides)):
            if n != 1 and stride != step:
                return 0 in self.shape
            step *= n
        return True

    @property
    def order(self) -> list[int]:
        """The axes as they lie in memory, the outermost first."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])

    def transpose(self, order: Sequence[int]) -> Layout:
        return Layout(tuple(self.shape[i] for i in order), tuple(self.strides[i] for i in order), self.offset)

    def window(self, axis: int, start: int, count: int, step: int = 1) -> Layout:
        """`count` elements along one axis, from `start` on and `step` apart."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step if count > 1 else strides[axis]
        return Layout(tuple(shape), tuple(strides), self.offset + start * self.strides[axis] * bool(count))

    def broadcast(self, shape: Sequence[int]) -> Layout:
        kept = tuple(0 if n == 1 else stride for n, stride in zip(self.shape, self.strides))
        return Layout(tuple(shape), (0,) * (len(shape) - len(kept)) + kept, self.offset)

    @functools.lru_cache(4096)  # noqa: B019  (a layout is a small value)
    def reshape(self, shape: Ints) -> Layout | None:
        """The same elements in the same order, or None if no strides reach them so."""
        if self.contiguous:
            return Layout.dense(shape, self.offset)
        (merged,) = merge_axes([self])
        runs = list(zip(merged.shape, merged.strides))
        strides, left, stride = [], 1, 0
        for n in reversed(shape):
            if left == 1 and n != 1:
                left, stride = runs.pop()
            if left % n:
                return None
            strides.append(stride)
            left, stride = left // n, stride * n
        return Layout(tuple(shape), tuple(reversed(strides)), self.offset)

    @functools.lru_cache(4096)  # noqa: B019
    def compose(self, view: Layout) -> Layout | None:
        """Where the elements lie that `view` picks from these, or None if no strides reach them."""
        (merged,) = merge_axes([self])
        offset, strides = self.offset, [0] * len(view.shape)
        steps = [stride if n > 1 else 0 for n, stride in zip(view.shape, view.strides)]
        rest = view.offset
        # The view's offset and steps are read as digits, one for each axis. No digit may ever carry.
        for n, stride, unit in zip(merged.shape, merged.strides, Layout.dense(merged.shape).strides):
            low, rest = divmod(rest, unit)
            offset, high = offset + low * stride, low
            for axis, step in enumerate(steps):
                digit = abs(step) // unit * (1 if step > 0 else -1)
                steps[axis] -= digit * unit
                strides[axis] += digit * stride
                reach = digit * (view.shape[axis] - 1)
                low, high = low + min(reach, 0), high + max(reach, 0)
            if len(merged.shape) > 1 and (low < 0 or high >= n):
                return None
        return Layout(view.shape, tuple(strides), offset)


@functools.lru_cache(4096)
def _dense(shape: Ints, offset: int) -> Layout:
    strides, step = [], 1
    for n in reversed(shape):
        strides.append(step)
        step *= int(n)
    return Layout(tuple(map(int, shape)), tuple(reversed(strides)), int(offset))


def merge_axes(layouts: Sequence[Layout], keep_last: bool = False) -> list[Layout]:
    """Layouts of one shape with as few axes as serve them all, and at least one."""
    shape = layouts[0].shape
    sizes: list[int] = []
    columns: list[list[int]] = []
    for axis, n in enumerate(shape):
        apart = keep_last and axis == len(shape) - 1
        if n == 1 and not apart:
            continue
        column = [layout.strides[axis] for layout in layouts]
        if sizes and not apart and all(outer == inner * n for outer, inner in zip(columns[-1], column)):
            sizes[-1] *= n
            columns[-1] = column
        else:
            sizes.append(n)
            columns.append(column)
    if not sizes:
        return [Layout((1,), (1,), layout.offset) for layout in layouts]
    return [Layout(tuple(sizes), strides, old.offset) for strides, old in zip(zip(*columns), layouts)]
