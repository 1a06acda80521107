"""What the kernels of `_MatMulTopK` share. Each device multiplies tile by tile, and sieves the scores.

A worker keeps, for each row, a short list of entries and a floor that k scores are known to reach. What is
below the floor is dropped. When a list is full it is thinned and its floor rises, so no data can overflow it.
An entry is one word: the score's rank, then its column counted downwards, then its sign, which a rank loses
for a zero or a NaN. No two are equal and the best is the largest, so their order of arrival does not matter.
"""

from __future__ import annotations

from collections.abc import Iterator

from tailrace.kernels.native import Buffer, Step
from tailrace.registry.dtypes import HALVES, float32
from tailrace.registry.sizes import Int, ceil_div, hint

DTYPES = HALVES | {float32}  # of the operands, and of the scores
MOST_COLUMNS = 1 << 30
STRETCH_BYTES = 32 << 20  # at least, which is enough to be multiplied as the whole table would be
LEAST_STRETCH, STRETCH_MULTIPLE = 1024, 64  # columns


def stretches_to_copy(b: Buffer) -> int:
    """In how many a product is shown a table that it may copy. A constant's copy is made only once."""
    return 1 if b.constant else max(1, hint(b.size) * b.dtype.itemsize // STRETCH_BYTES)


def stretches(step: Step, b: Buffer, count: int) -> Iterator[tuple[Int, Buffer]]:
    """Windows on the table, with their first columns. The launches for one are skipped if it is empty.

    The first is the widest.
    """
    columns = b.shape[1]
    count = min(count, ceil_div(hint(columns), LEAST_STRETCH))
    each = columns // (count * STRETCH_MULTIPLE) * STRETCH_MULTIPLE
    first = columns - (count - 1) * each
    for start, width in [(0, first), *[(first + i * each, each) for i in range(count - 1)]]:
        with step.unless_zero(width):
            yield start, b.at(b.layout.window(1, start, width))
