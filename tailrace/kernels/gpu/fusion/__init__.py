"""Launches formulas: element by element, row by row, or as the epilogue of another kernel."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from tailrace.kernels.gpu.fusion.functors import FunctorWriter, Operand, access, row_access
from tailrace.kernels.gpu.grids import (
    MAX_BLOCKS,
    THREADS,
    VECTOR_BYTES,
    WARP,
    blocks_for,
    common_factor,
    divisors,
    index_type,
    power_of_two,
    reach,
)
from tailrace.kernels.gpu.source import Code, Functor, Source
from tailrace.kernels.native import Buffer, Step
from tailrace.kernels.native.formula import REDUCTIONS, Formula, Fusion, Term
from tailrace.registry import DType, kernel
from tailrace.registry.dtypes import REALS, bool_, uint64
from tailrace.registry.layout import Layout, merge_axes
from tailrace.registry.sizes import Int, ceil_div, hint, known_divisor, same, sym_max, sym_min

FUSION_CU = Source("fusion/fusion.cu")
BUSY_THREADS = 1 << 18  # about as many as a large GPU runs at once
SHARE = 4  # chunks of a row for each thread, once there are enough of them to keep the GPU busy
SHORT_SHARE = 16  # up to this many, splitting a row saves less than its further launches cost
LONG_SHARE = 512  # beyond this many, a thread's running sum loses too many bits
LEAST_RUN = 8  # elements. A chunk is cut down to no fewer in order to stay within its row
HELD_WORDS = 64  # of a row's inputs, in the registers of each thread
MAX_PARTS = 1024
# A row whose width comes from data may be far longer than is typical. It then gets code for a long row.
LONG_ROW, FAR_LONGER = 1 << 22, 1 << 14


def fuse(step: Step, fusion: Fusion) -> None:
    if any(term.op in REDUCTIONS for term in fusion.formula.terms):
        _by_rows(step, fusion)
    else:
        by_elements(step, fusion)


def by_elements(step: Step, fusion: Fusion, shifts: Sequence[Buffer | None] = ()) -> None:
    buffers = _merged([*fusion.inputs, *fusion.outputs])
    shape, size = buffers[0].shape, buffers[0].size
    lanes = lanes_for(size, _widest(buffers))
    if len(shape) > 1 and known_divisor(shape[-1]) % LEAST_RUN == 0:
        lanes = common_factor(lanes, shape[-1])
    operands = [
        Operand(x, access(x.layout, lanes), shift)
        for x, shift in zip(buffers, shifts or [None] * len(buffers))
    ]
    writer = FunctorWriter(fusion, operands)
    code = FUSION_CU["map_elements", _index_type(buffers), len(shape), lanes]
    step.launch(
        code._replace(functor=writer.for_chunks()),
        *(size, divisors(shape[1:]), *writer.arguments),
        blocks=blocks_for(ceil_div(size, lanes)),
        work=size,
        solo=same(size, 1),
        writes=fusion.outputs,
    )


def lanes_for(size: Int, widest: int) -> int:
    """Elements for a thread to take at once. While one block has a thread for each, that is quickest."""
    return min(widest, power_of_two(ceil_div(hint(size), THREADS)))


def _by_rows(step: Step, fusion: Fusion) -> None:
    buffers = _as_rows([*fusion.inputs, *fusion.outputs])
    width = buffers[0].shape[-1]
    for longer in step.either(width > 2 * hint(width) + FAR_LONGER):
        _launch_rows(step, fusion, buffers, max(LONG_ROW, hint(width)) if longer else hint(width))


def _launch_rows(step: Step, fusion: Fusion, buffers: Sequence[Buffer], typical_width: int) -> None:
    *outer, width = buffers[0].shape
    rows = math.prod(outer)
    lanes, group, apart = _share_rows(buffers[: len(fusion.inputs)], hint(rows), width, typical_width)
    group, held = (lanes > 1 and _held_row(fusion, width, lanes)) or (group, 0)
    tiles = ceil_div(rows * group, THREADS)
    parts = _parts(hint(tiles), typical_width // (lanes * group))

    writer = FunctorWriter(fusion, [Operand(x, row_access(x, lanes)) for x in buffers])
    functor, passes = writer.for_rows(held > 0)
    index = _index_type(buffers, width + parts * group * lanes)
    code = FUSION_CU["map_rows", index, len(buffers[0].shape), lanes, group, apart, parts > 1, held]
    code = code._replace(functor=functor)
    sizes = (rows, width, divisors(outer[1:]), parts)
    if parts == 1:
        work = sym_max(rows * width, tiles * THREADS) * len(passes)
        arguments = *sizes, 1, 0, None, *writer.arguments
        step.launch(code, *arguments, blocks=sym_min(tiles, MAX_BLOCKS), work=work, writes=fusion.outputs)
        return
    totals = step.scratch(uint64, (sum(term.op in REDUCTIONS for term in fusion.formula.terms), rows, parts))
    for number, whole in enumerate(passes):
        spread = parts if whole else 1
        step.launch(
            code,
            *sizes,
            spread,
            number,
            totals,
            *writer.arguments,
            blocks=sym_min(tiles * spread, MAX_BLOCKS),
        )


def _share_rows(inputs: Sequence[Buffer], rows: int, width: Int, typical_width: int) -> tuple[int, int, int]:
    """Elements in a chunk, threads on a row and the step between them, for a warp's loads to be adjacent."""
    down_columns = [x for x in inputs if same(x.strides[-2], 1) and hint(x.strides[-1]) not in (0, 1)]
    if down_columns and (height := hint(inputs[0].shape[-2])) > 1:
        group = min(THREADS // min(WARP, power_of_two(height)), power_of_two(typical_width // SHARE))
        return 1, group, THREADS // group
    lanes = common_factor(width, _widest(inputs))
    chunks = typical_width // lanes
    if rows * chunks < SHARE * BUSY_THREADS or chunks <= WARP:
        return lanes, min(THREADS, power_of_two(chunks)), 1
    group = power_of_two(chunks // SHARE)
    if lanes == 1 and chunks <= SHORT_SHARE * WARP:  # a warp needs no barrier
        group = min(group, WARP)
    return lanes, min(THREADS, group), 1


def _held_row(fusion: Fusion, width: Int, lanes: int) -> tuple[int, int] | None:
    """The fewest threads that can share a row evenly and keep it in registers, and the chunks of each."""
    words = sum(ceil_div(lanes * x.dtype.itemsize, 4) for x in fusion.inputs if not same(x.strides[-1], 0))
    for group in (WARP, 2 * WARP, 4 * WARP, THREADS):
        for held in range(1, min(SHARE, HELD_WORDS // max(words, 1)) + 1):
            if same(width, group * held * lanes):
                return group, held
    return None


def _parts(tiles: int, share: int) -> int:
    """Blocks for each row: one, unless rows are both few and long, or very long."""
    if share <= SHORT_SHARE:
        return 1
    to_fill = 2 * BUSY_THREADS // (tiles * THREADS)
    return min(
        MAX_PARTS, share // SHARE, max(to_fill if to_fill >= SHARE else 1, ceil_div(share, LONG_SHARE))
    )


@kernel("_Reduce", device="gpu", dtypes=REALS | {bool_}, native=True, strided=True)
def reduce(step: Step, x: Buffer, *, kind: str) -> None:
    (out,) = step.outputs
    formula = Formula((Term("load", x.dtype, value=0), Term(kind, x.dtype, (0,))), (1,))
    source, target = (layout.transpose((0, 2, 1)) for layout in (x.layout, out.layout.broadcast(x.shape)))
    _by_rows(step, Fusion(formula, (x.at(source),), (out.at(target),), {}))


def launch_finished(step: Step, epilogue: Fusion | None, code: Code, *arguments: Any, **options: Any) -> None:
    """Launches a kernel whose last parameter is `finish`. It stores `finish(result, flat index)`."""
    if epilogue is None:
        step.launch(code._replace(functor=Functor("formula::Unchanged", "", 0)), *arguments, **options)
        return
    *inputs, out = _merged([*epilogue.inputs, *epilogue.outputs])
    writer = FunctorWriter(epilogue, [Operand(x, access(x.layout, 1)) for x in inputs])
    functor = writer.for_epilogue(_index_type([*inputs, out]).name, len(out.shape), divisors(out.shape[1:]))
    step.launch(code._replace(functor=functor), *arguments, *writer.arguments, **options)


def launch_finished_rows(
    step: Step,
    epilogue: Fusion | None,
    out: Buffer,
    lanes: int,
    rough: bool,
    code: Code,
    *arguments: Any,
    **options: Any,
) -> None:
    """Likewise, for one that stores `finish(sums, row, column, width, inside)` in `out`, `lanes` at a time.

    Sums that are not `inside` the output fail no check, but still need a row and a column that are.
    They are `rough` if their operands were rounded to 11 bits or fewer, which allows cheaper functions.
    """
    if epilogue is None:
        functor = Functor(f"formula::Rounded<{out.dtype.name}>", "", 0)
        return step.launch(code._replace(functor=functor), *arguments, **options)
    *inputs, out = _as_rows([*epilogue.inputs, *epilogue.outputs])
    writer = FunctorWriter(epilogue, [Operand(x, row_access(x, lanes)) for x in inputs])
    index = _index_type([*inputs, out]).name
    functor = writer.for_row_epilogue(index, len(out.shape), lanes, divisors(out.shape[1:-1]), rough)
    step.launch(code._replace(functor=functor), *arguments, *writer.arguments, **options)


def launch_epilogue(step: Step, epilogue: Fusion, results: Buffer) -> None:
    """Runs an epilogue after a kernel that cannot take one. Its results may be in the output itself."""
    formula, inputs, outputs, faults = epilogue
    terms = tuple(Term("load", t.dtype, value=len(inputs)) if t.op == "result" else t for t in formula.terms)
    by_elements(step, Fusion(formula._replace(terms=terms), (*inputs, results), outputs, faults))


def _merged(buffers: Sequence[Buffer]) -> list[Buffer]:
    return [x.at(layout) for x, layout in zip(buffers, merge_axes([x.layout for x in buffers]))]


def _as_rows(buffers: Sequence[Buffer]) -> list[Buffer]:
    """With their other axes merged, of which there is at least one."""
    outer = merge_axes([Layout(x.shape[:-1], x.strides[:-1], x.layout.offset) for x in buffers])
    return [
        x.at(Layout((*o.shape, x.shape[-1]), (*o.strides, x.strides[-1]), o.offset))
        for x, o in zip(buffers, outer)
    ]


def _widest(buffers: Iterable[Buffer]) -> int:
    return VECTOR_BYTES // max((x.dtype.itemsize for x in buffers), default=VECTOR_BYTES)


def _index_type(buffers: Sequence[Buffer], *extents: Int) -> DType:
    return index_type(buffers[0].size, *map(reach, buffers), *extents)
