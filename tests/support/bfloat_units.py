"""The ways to multiply halves on the CPU. Instructions that this processor lacks are emulated."""

import contextlib
from unittest import mock

from tailrace.kernels.cpu.llvm import bfloat, fma, has, loop, splat, stack
from tailrace.kernels.cpu.llvm.bfloat import SIDE
from tailrace.kernels.cpu.matmul import tiles
from tailrace.registry.dtypes import float32, uint32

UNITS = ("widening", "pairs", "amx")


def add_pairs(a, b, sums):
    for unpack in (lambda x: x & 0xFFFF0000, lambda x: x << 16):
        sums = fma(unpack(a).bitcast(float32), unpack(b).bitcast(float32), sums)
    return sums


class TileRegisters:
    """It touches just the memory that AMX does."""

    def configure(self, heights):
        self.heights, self.tiles = heights, [stack(uint32, SIDE * SIDE) for _ in heights]

    def release(self):
        del self.tiles

    def zero(self, tile):
        with loop(SIDE) as i:
            self.tiles[tile][i * SIDE] = splat(0, uint32, SIDE)

    def load(self, tile, source, pitch, once=False):
        with loop(self.heights[tile]) as i:
            self.tiles[tile][i * SIDE] = (source + i * pitch).cast(uint32).load(0, SIDE)

    def store(self, tile, target, pitch):
        with loop(self.heights[tile]) as i:
            (target + i * pitch).cast(uint32)[0] = self.tiles[tile].load(i * SIDE, SIDE)

    def add_product(self, sums, a, b):
        with loop(self.heights[sums]) as i, loop(self.heights[b]) as k:
            row = self.tiles[sums].cast(float32) + i * SIDE
            left, right = self.tiles[a][i * SIDE + k], self.tiles[b].load(k * SIDE, SIDE)
            row[0] = add_pairs(left, right, row.load(0, SIDE))


@contextlib.contextmanager
def multiplying_by(unit, emulated=True):
    """Plans that are made inside use this unit."""
    with contextlib.ExitStack() as patches:
        if emulated and unit == "amx" and not bfloat.has_tiles():
            patches.enter_context(mock.patch.object(bfloat, "TileRegisters", TileRegisters))
        if emulated and not has("avx512bf16"):
            patches.enter_context(mock.patch.object(tiles, "add_pairs", add_pairs))
        patches.enter_context(mock.patch.object(bfloat, "has_tiles", lambda: unit == "amx"))
        patches.enter_context(mock.patch.object(bfloat, "has_quick_pairs", lambda: unit == "pairs"))
        yield
