"""The two products of attention on AMX. Every side is padded to two tiles, and depths with zeros.

A right-hand matrix is packed as [column // SIDE, pair, SIDE], where a pair is two neighbours along the depth.
"""

from __future__ import annotations

from tailrace.kernels.cpu.attention.products import Matrix
from tailrace.kernels.cpu.llvm import Pointer, Value, first, loop, smaller, subroutine, where
from tailrace.kernels.cpu.llvm.bfloat import SIDE, TileRegisters, narrowed
from tailrace.kernels.cpu.matmul.amx import LEFT, RIGHT, SUMS, WIDTH
from tailrace.kernels.cpu.moves import transpose
from tailrace.registry.dtypes import uint32


def _pairs(depth: Value) -> Value:
    return (depth + (WIDTH - 1) & -WIDTH) >> 1


@subroutine
def pack_keys(k: Pointer, pitch: Value, d: Value, count: Value, panels: Pointer) -> None:
    """The last key fills the last tiles."""
    with loop(0, d, WIDTH) as at, loop(0, count + (WIDTH - 1) & -WIDTH, SIDE) as start:
        mask, target = first(smaller(d - at, WIDTH), WIDTH), panels.cast(uint32) + start * _pairs(d)
        rows = [k.load(smaller(start + i, count - 1) * pitch + at, WIDTH, mask) for i in range(SIDE)]
        for i, pairs in enumerate(transpose([narrowed(row).bitcast(uint32) for row in rows])):
            target[((at >> 1) + i) * SIDE] = pairs


@subroutine
def pack_values(v: Pointer, pitch: Value, count: Value, e: Value, panels: Pointer) -> None:
    with loop(0, e, WIDTH) as at, loop(depth := _pairs(count)) as pair:
        keys, columns = (2 * pair, 2 * pair + 1), smaller(e - at, WIDTH)
        even, odd = (
            narrowed(v.load(key * pitch + at, WIDTH, first(where(key < count, columns, 0), WIDTH)))
            for key in keys
        )
        for half in (0, SIDE):
            zipped = even.shuffle([half + i // 2 + i % 2 * WIDTH for i in range(WIDTH)], odd)
            panels.cast(uint32)[(at + half) * depth + pair * SIDE] = zipped.bitcast(uint32)


def multiply(
    registers: TileRegisters, a: Matrix, panels: Pointer, c: Matrix, depth: Value, columns: Value, adds: bool
) -> None:
    """For WIDTH rows. Those of `a` start with their halves, whatever the dtype that its pitch counts."""
    with loop(0, columns, WIDTH) as column:
        sums = {SUMS[i][j]: c.from_row(i * SIDE).base + column + j * SIDE for i in (0, 1) for j in (0, 1)}
        for tile, place in sums.items():
            registers.load(tile, place, c.pitch) if adds else registers.zero(tile)
        with loop(0, pairs := _pairs(depth), SIDE) as pair:
            for i in (0, 1):
                registers.load(LEFT[i], a.from_row(i * SIDE).base + pair, a.pitch)
                registers.load(RIGHT[i], panels + (column + i * SIDE) * pairs + pair * SIDE, SIDE)
            for i in (0, 1):
                for j in (0, 1):
                    registers.add_product(SUMS[i][j], LEFT[i], RIGHT[j])
        for tile, place in sums.items():
            registers.store(tile, place, c.pitch)
