"""The arithmetic of Winograd's convolution: from patches and filters to points, and back."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tailrace.kernels.cpu.llvm import Pointer, Value, constant, fma, loop, smaller, splat, stack, variable
from tailrace.registry.dtypes import bool_, float32

# For each side of an output patch, the points whose negatives are used too, besides zero and infinity.
POINTS = {2: (1.0,), 4: (0.625, 1.5)}
MOST_CANCELLATION = 16  # from the root mean square of a patch's points to the largest channel of a pixel


class Patch(NamedTuple):
    """The size of a patch of output. A side of 1 has one tap and is not transformed."""

    height: int
    width: int

    @property
    def inputs(self) -> tuple[int, int]:
        return self.height + 2 * (self.height > 1), self.width + 2 * (self.width > 1)

    @property
    def points(self) -> int:
        return math.prod(self.inputs)

    @property
    def filter_matrix(self) -> np.ndarray:
        """From taps to points."""
        return np.kron(*map(_filter_matrix, self)).astype(float32)


def _filter_matrix(side: int) -> np.ndarray:
    """Evaluates three taps at each point, and takes on the divisions of Lagrange's interpolation."""
    if side == 1:
        return np.ones((1, 1))
    points = [0.0, *(sign * p for p in POINTS[side] for sign in (1, -1))]
    rows = [p ** np.arange(3) / math.prod(p - q for q in points if q != p) for p in points]
    return np.array([*rows, [0, 0, 1]])


def spread(d: Sequence[Value]) -> Sequence[Value]:
    """Inputs to points, which are in the order of `_filter_matrix`."""
    if len(d) == 1:
        return d
    if len(d) == 4:
        return d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]
    a, b = POINTS[4]
    zero, infinity = (fma(d[i], (a * b) ** 2, fma(d[i + 2], -(a * a + b * b), d[i + 4])) for i in (0, 1))
    pairs: list[Value] = []
    for p, other in ((a, b), (b, a)):
        even, odd = fma(d[2], -other * other, d[4]), fma(d[1], -other * other, d[3])
        pairs += fma(odd, p, even), fma(odd, -p, even)
    return zero, *pairs, infinity


def collect(m: Sequence[Value]) -> Sequence[Value]:
    """Points to outputs."""
    if len(m) == 1:
        return m
    if len(m) == 4:
        return m[0] + (m[1] + m[2]), m[3] + (m[1] - m[2])
    a, b = POINTS[4]
    even_a, odd_a, even_b, odd_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return (
        m[0] + even_a + even_b,
        fma(odd_a, a, odd_b * b),
        fma(even_a, a**2, even_b * b**2),
        fma(odd_a, a**3, fma(odd_b, b**3, m[5])),
    )


class Plane(NamedTuple):
    """A small matrix of vectors."""

    base: Pointer
    down: Value
    across: Value

    def at(self, i: Any, j: Any) -> Pointer:
        return self.base + i * self.down + j * self.across


def transform(
    along: Callable[[Sequence[Value]], Sequence[Value]],
    source: Plane,
    target: Plane,
    patch: Patch,
    lanes: int,
    kept: tuple[Any, Any] | None = None,
    read: Callable[[Value], Value] = lambda x: x,
) -> tuple[Value, Value]:
    """Applies `along` to each column, then to each row. Only the first `kept` rows and columns are stored.

    Returns the floor that the source's size sets, and whether every result `clears` it.
    """
    energy, clear = variable(splat(0, float32, lanes)), variable(constant(True, bool_))
    height, width = patch.inputs
    between = Plane(stack(float32, patch.points * lanes), constant(width * lanes), constant(lanes))
    with loop(width) as j:
        column = [read(source.at(n, j).load(0, lanes)) for n in range(height)]
        energy.add(functools.reduce(lambda total, x: fma(x, x, total), column[1:], column[0] * column[0]))
        for n, value in enumerate(along(column)):
            between.at(n, j)[0] = value
    floor = energy.get().reduce(operator.add) * (1 / (patch.points * lanes * MOST_CANCELLATION**2))
    with loop(kept[0] if kept else height) as i:
        values = along([between.at(i, n).load(0, lanes) for n in range(width)])
        for n in reversed(range(len(values))):  # those that are not kept are overwritten by the last that is
            target.at(i, smaller(n, kept[1] - 1) if kept else n)[0] = values[n]
            clear.set(clear.get() & clears(values[n], floor))
    return floor, clear.get()


def clears(pixel: Value, floor: Value) -> Value:
    """Whether it stands well above the rounding errors of its patch. Never, if the patch is not finite."""
    return (fma(pixel, pixel, -floor) >= 0).any()
