"""x86's instructions for bfloat16: AVX-512's products of pairs, and AMX's products of tiles.

Both add in float32, and take subnormal numbers for zeros. A pair is a uint32, with the earlier half low.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from tailrace import system
from tailrace.kernels.cpu.llvm import target
from tailrace.kernels.cpu.llvm.arithmetic import iota
from tailrace.kernels.cpu.llvm.memory import Pointer, stack
from tailrace.kernels.cpu.llvm.text import call, let
from tailrace.kernels.cpu.llvm.types import type_of
from tailrace.kernels.cpu.llvm.values import Value, alike, as_value, splat, where
from tailrace.registry.dtypes import bfloat16, float32, int64, uint8, uint16

SIDE = 16  # of an AMX tile, in pairs or in sums. It is also the lanes of a vector of either
_HALVES = f"<{2 * SIDE} x bfloat>"


def has_tiles() -> bool:
    """Whether AMX may run. Ask while planning, never while tracing: the cache does not know the answer."""
    return target.has("amx-bf16") and target.has("avx512bf16") and system.amx_permitted()


def has_quick_pairs() -> bool:
    """Intel's cores take twice as long over pairs as over the same numbers in float32."""
    return target.has("avx512bf16") and target.AMD


def narrowed(x: Value) -> Value:
    """2 * SIDE numbers as bfloat16. It is one instruction, where `astype` takes many to keep subnormals."""
    if x.dtype != float32 or not target.has("avx512bf16"):
        return x.astype(bfloat16)
    halves = call(_HALVES, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", x[SIDE:].typed, x[:SIDE].typed)
    return Value(let(f"bitcast {_HALVES} {halves} to {type_of(bfloat16, x.lanes)}"), bfloat16, x.lanes)


def add_pairs(a: Value, b: Value, sums: Value) -> Value:
    """Each of SIDE sums, plus the two products of a pair of `a` and a pair of `b`."""
    pairs = [(_HALVES, let(f"bitcast {x.type} {x.name} to {_HALVES}")) for x in alike(a, b)]
    return Value(call(sums.type, "llvm.x86.avx512bf16.dpbf16ps.512", sums.typed, *pairs), float32, SIDE)


class TileRegisters:
    """AMX's eight registers, by number. Pitches count the pointer's elements."""

    def configure(self, heights: list[Any]) -> None:
        palette = stack(uint8, 64)
        palette[0] = (iota(64) == 0).astype(uint8)
        (palette + 16).cast(uint16)[0] = splat(4 * SIDE, uint16, 8)
        rows = splat(0, uint8, 8)
        for number, height in enumerate(heights):
            rows = where(iota(8) == number, as_value(height).astype(uint8), rows)
        palette[48] = rows
        call("void", "llvm.x86.ldtilecfg", palette.typed)

    def release(self) -> None:
        call("void", "llvm.x86.tilerelease")

    def zero(self, tile: int) -> None:
        call("void", "llvm.x86.tilezero", ("i8", str(tile)))

    def load(self, tile: int, source: Pointer, pitch: Any, once: bool = False) -> None:
        """What is read only `once` displaces less of the first cache."""
        name = "llvm.x86.tileloaddt164" if once else "llvm.x86.tileloadd64"
        call("void", name, ("i8", str(tile)), source.typed, _bytes(source, pitch))

    def store(self, tile: int, target: Pointer, pitch: Any) -> None:
        call("void", "llvm.x86.tilestored64", ("i8", str(tile)), target.typed, _bytes(target, pitch))

    def add_product(self, sums: int, a: int, b: int) -> None:
        """sums[i, j] += the products of the pairs a[i, k] and b[k, j]."""
        call("void", "llvm.x86.tdpbf16ps", *[("i8", str(tile)) for tile in (sums, a, b)])


def _bytes(place: Pointer, count: Any) -> tuple[str, str]:
    return as_value(count * place.dtype.itemsize, int64).typed


@contextlib.contextmanager
def tile_registers(heights: list[Any]) -> Iterator[TileRegisters]:
    """With this many rows in each. No thread keeps any state, so forks and other libraries meet none."""
    registers = TileRegisters()
    registers.configure(heights)
    yield registers
    registers.release()
