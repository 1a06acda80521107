"""Matrix products: by teams of threads where they are thin or small, and otherwise by tiles or cuBLAS."""

from __future__ import annotations

import functools
import math

import numpy as np

from tailrace.kernels.gpu.fusion import launch_epilogue, launch_finished
from tailrace.kernels.gpu.grids import aligned_pack, divisor, fits_int32, pack_length, power_of_two
from tailrace.kernels.gpu.matmul import cublas, tiles
from tailrace.kernels.gpu.matmul.small_matmul import is_small, small_matmul
from tailrace.kernels.gpu.source import Source
from tailrace.kernels.native import Buffer, Step
from tailrace.kernels.native.formula import Fusion
from tailrace.kernels.native.precision import converted, operand_dtype
from tailrace.registry import DType, kernel
from tailrace.registry.dtypes import INTEGERS, NUMBERS, REALS, float32
from tailrace.registry.layout import Layout, merge_axes
from tailrace.registry.sizes import ceil_div, hint, same

MATMUL_CU = Source("matmul/matmul.cu")

# Rows up to which reading b takes longer than the arithmetic, and multiply-adds too few to be worth tiles.
THIN, THIN_FOR_MATRIX_UNITS = (16, 1 << 24), (4, 1 << 23)
FEW_RESULTS = 1 << 19  # up to here, our tiles fill the GPU better than those of cuBLAS
SHALLOW = 2048  # terms, up to which a pass over the results is a large part of the work
TEAM_ROWS, TEAM_COLUMNS = 8, 4  # of the results that a team computes
LEAST_BLOCK, LARGEST_TEAM = 128, 256
RESIDENT_THREADS = 512  # on a multiprocessor, which caps their registers
MOST_THREADS = 1 << 15  # more would spend their time adding up each other's sums
LINE_LANES = 8  # whose packs make up a cache line. Long columns stream faster two lines at a time.
LONG_COLUMN = 512


@kernel("_MatMul", device="gpu", dtypes=NUMBERS, native=True, strided=True, mixed=True)
def matmul(step: Step, a: Buffer, b: Buffer, *, epilogue: Fusion | None) -> object:
    (out,), k, dtype = step.outputs, a.shape[-1], operand_dtype(step, a, b)
    single = all(same(n, 1) for n in b.shape[:-2])
    tiled = single and tiles_beat_cublas(step, a, b)
    thin = is_thin(a, b, tiled and tiles.uses_matrix_units(step, dtype)) or dtype in INTEGERS
    if dtype in REALS and is_small(a, b):
        small_matmul(step, a, b, epilogue)
    elif dtype in REALS and thin and fits_int32(out.size, k):
        _by_teams(step, a, _columns_packed(step, b, dtype) if b.constant and single else b, dtype, epilogue)
    elif dtype in INTEGERS:
        return NotImplemented
    elif tiled:
        tiles.multiply(step, a, b, epilogue)
    else:
        _by_cublas(step, converted(step, a, dtype), converted(step, b, dtype), epilogue)
    return None


def is_thin(a: Buffer, b: Buffer, matrix_units: bool) -> bool:
    most_rows, most_products = THIN_FOR_MATRIX_UNITS if matrix_units else THIN
    return hint(a.shape[-2]) <= most_rows or hint(a.size * b.shape[-1]) <= most_products


def tiles_beat_cublas(step: Step, a: Buffer, b: Buffer) -> bool:
    """cuBLAS is faster at the arithmetic of a deep product, but leaves the epilogue a pass of its own."""
    dtype, results = operand_dtype(step, a, b), math.prod(a.shape[:-1]) * b.shape[-1]
    if tiles.uses_matrix_units(step, dtype):
        suits = b.constant or same(b.strides[-2], 1)  # it need not be transposed in each run
    else:
        suits = b.constant and dtype == float32
    return suits and (hint(b.shape[-2]) <= SHALLOW or hint(results) <= FEW_RESULTS)


def _by_cublas(step: Step, a: Buffer, b: Buffer, epilogue: Fusion | None) -> None:
    (out,) = step.outputs
    if epilogue is None:
        return cublas.gemm(step, a, b, out)
    dtype = next(term.dtype for term in epilogue.formula.terms if term.op == "result")
    cublas.gemm(step, a, b, results := out if dtype == out.dtype else step.scratch(dtype, out.shape))
    launch_epilogue(step, epilogue, results)


def _columns_packed(step: Step, b: Buffer, dtype: DType) -> Buffer:
    """The same constant matrix as this dtype, with each column contiguous."""
    order = (*range(len(b.shape) - 2), len(b.shape) - 1, len(b.shape) - 2)
    flipped = b.at(b.layout.transpose(order))
    if not flipped.layout.contiguous or b.dtype != dtype:
        flipped = step.packed(flipped, dtype, functools.partial(np.ascontiguousarray, dtype=dtype))
    return flipped.at(flipped.layout.transpose(order))


def _batch_axes(a: Buffer, b: Buffer) -> list[Layout]:
    return merge_axes([Layout(x.shape[:-2], x.strides[:-2]) for x in (a, b)])


def _in_two_batch_axes(step: Step, a: Buffer, b: Buffer) -> tuple[Buffer, Buffer]:
    """Four axes each, of which the first two may have one element."""
    if len(_batch_axes(a, b)[0].shape) > 2:
        a, b = step.dense(a), step.dense(b)

    def padded(x: Buffer, batch: Layout) -> Buffer:
        strides = 0, *((0,) if same(batch.size, 1) else batch.strides), *x.strides[-2:]
        return x.at(Layout((1, *batch.shape, *x.shape[-2:])[-4:], strides[-4:], x.layout.offset))

    left, right = _batch_axes(a, b)
    return padded(a, left), padded(b, right)


def _by_teams(step: Step, a: Buffer, b: Buffer, dtype: DType, epilogue: Fusion | None) -> None:
    if a.storage.slot is not None and b.constant:  # cheaper than reading all of b an element at a time
        step.copy(a, a := step.scratch(a.dtype, a.shape))
    a, b = _in_two_batch_axes(step, a, b)
    (outer, inner, m, k), n, a_strides, b_strides = a.shape, b.shape[-1], a.strides, b.strides
    pack = 1
    if same((a_strides[3], b_strides[2]), (1, 1)):
        pack = aligned_pack(b, k, *b_strides[:2], b_strides[3])
        if (of_a := aligned_pack(a, *a_strides[:3])) < pack_length(a.dtype):
            pack = min(pack, of_a)
    rows, columns = min(power_of_two(hint(m)), TEAM_ROWS), min(power_of_two(hint(n)), TEAM_COLUMNS)
    tiles = outer * inner * ceil_div(m, rows) * ceil_div(n, columns)
    wanted = max(MOST_THREADS // hint(tiles), LINE_LANES * (2 if hint(k) >= LONG_COLUMN else 1))
    team = min(power_of_two(min(wanted, hint(k) // pack)), LARGEST_TEAM)
    block = max(team, LEAST_BLOCK)
    counts = ceil_div(m, rows), ceil_div(n, columns), inner
    launch_finished(
        step,
        epilogue,
        MATMUL_CU["multiply_by_teams", dtype, rows, columns, pack, team, block],
        *(a, b, *step.outputs, a_strides, b_strides, m, n, k, tiles, *map(divisor, counts)),
        blocks=ceil_div(tiles * team, block),
        threads=block,
        weights=b,
        resident=RESIDENT_THREADS // block,
    )
