"""Small matrix products, by a kernel that can be stitched into a loop's."""

from __future__ import annotations

from tailrace.kernels.gpu.fusion import launch_finished
from tailrace.kernels.gpu.grids import THREADS, divisor, divisors, pack_length, power_of_two
from tailrace.kernels.gpu.source import Source
from tailrace.kernels.native import Buffer, Step
from tailrace.kernels.native.formula import Fusion
from tailrace.registry.layout import Layout, merge_axes
from tailrace.registry.sizes import ceil_div, hint, same, sym_max, upper_bound

SMALL_MATMUL_CU = Source("matmul/small_matmul.cu")
SMALL_PRODUCTS = 1 << 19  # multiply-adds
SMALL_DEPTH = 512
TILE = 4  # the most rows, columns and terms that a thread takes at once
MAX_SLICES = 16
MOST_UNROLLED = 16  # that a lone block unrolls
# What one block gets through in the time that a formula takes for one element.
PRODUCTS_PER_ELEMENT, WEIGHTS_PER_ELEMENT = 16, 4


def is_small(a: Buffer, b: Buffer) -> bool:
    return upper_bound(a.size * b.shape[-1]) <= SMALL_PRODUCTS and upper_bound(a.shape[-1]) <= SMALL_DEPTH


def small_matmul(step: Step, a: Buffer, b: Buffer, epilogue: Fusion | None) -> None:
    (out,) = step.outputs
    height, depth, width = *a.shape[-2:], b.shape[-1]
    left, right = merge_axes([Layout(x.shape[:-2], x.strides[:-2]) for x in (a, b)])
    rows, lanes, columns = min(TILE, power_of_two(hint(height))), _pack(a), _pack(b)
    bands, strips = ceil_div(height, rows), width // columns
    tiles = left.size * bands * strips
    spread = min(MAX_SLICES, power_of_two(hint(depth) // lanes))
    packed = min(spread, max(1, THREADS // power_of_two(hint(tiles))))
    unrolled = min(MOST_UNROLLED, power_of_two(hint(depth) // (packed * lanes)))
    launch_finished(
        step,
        epilogue,
        SMALL_MATMUL_CU["small_matmul", len(left.shape), rows, columns, lanes, spread, packed, unrolled],
        *(a, b, out, tiles, height, divisor(bands), divisor(strips), depth, divisors(left.shape[1:])),
        *(left.strides + a.strides[-2:], right.strides + b.strides[-2:]),
        blocks=ceil_div(tiles * spread, THREADS),
        work=out.size + sym_max(out.size * depth // PRODUCTS_PER_ELEMENT, b.size // WEIGHTS_PER_ELEMENT),
        writes=(out,),
        fenced=True,
        weights=b,
    )


def _pack(x: Buffer) -> int:
    """Elements of a row to load at once."""
    return pack_length(x.dtype, TILE, x.shape[-1], x.strides[-2]) if same(x.strides[-1], 1) else 1
