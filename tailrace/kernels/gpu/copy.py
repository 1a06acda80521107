"""Copies between views. All but transposes are the formula that gives back what it loads."""

from __future__ import annotations

from tailrace.kernels.gpu.fusion import by_elements
from tailrace.kernels.gpu.grids import divisor, divisors
from tailrace.kernels.gpu.source import Source
from tailrace.kernels.native import Buffer, Step
from tailrace.kernels.native.formula import Formula, Fusion, Term
from tailrace.registry.dtypes import complex128, uint8, uint16, uint32, uint64
from tailrace.registry.layout import Layout, merge_axes
from tailrace.registry.sizes import ceil_div, hint, same

COPY_CU = Source("copy.cu")
BITS = {dtype.itemsize: dtype for dtype in (uint8, uint16, uint32, uint64, complex128)}
LEAST_TILED = 1 << 15  # elements
NARROW = 12  # a transpose with a shorter side would leave most of each tile empty


def as_bits(x: Buffer) -> Buffer:
    """Code that only moves elements is compiled once for each size of them."""
    return x._replace(dtype=BITS[x.dtype.itemsize])


def copy(
    step: Step, source: Buffer, target: Buffer, take: Buffer | None = None, put: Buffer | None = None
) -> None:
    a, b = merge_axes([source.layout, target.layout])
    source, target = as_bits(source.at(a)), as_bits(target.at(b))
    across, down = ([axis for axis, stride in enumerate(x.strides) if same(stride, 1)][:1] for x in (a, b))
    transposes = across and down and across != down and hint(a.size) >= LEAST_TILED
    if transposes and min(hint(a.shape[axis]) for axis in across + down) >= NARROW:
        return _transpose(step, source, target, (take, put), across[0], down[0])
    formula = Formula((Term("load", source.dtype, value=0),), (0,))
    by_elements(step, Fusion(formula, (source,), (target,), {}), (take, put))


def _transpose(
    step: Step, source: Buffer, target: Buffer, shifts: tuple[Buffer | None, ...], across: int, down: int
) -> None:
    height, width = source.shape[down], source.shape[across]
    tile = 64 if min(hint(height), hint(width)) >= 64 and source.dtype.itemsize <= 4 else 32
    others = [axis for axis in range(len(source.shape)) if axis not in (across, down)]
    a, b = merge_axes([Layout(*x.layout.transpose(others)[:2]) for x in (source, target)])
    columns, rows = ceil_div(width, tile), ceil_div(height, tile)
    step.launch(
        COPY_CU["transpose", source.dtype, tile, len(a.shape)],
        *(source, target, *shifts, height, width, source.strides[down], target.strides[across]),
        *(divisor(columns), divisor(rows), divisors(a.shape[1:]), a.strides, b.strides),
        blocks=a.size * rows * columns,
    )
