"""Fused attention. A worker's memory depends on the sizes of a head, and not on the number of keys."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from tailrace.kernels.cpu.attention import blocks
from tailrace.kernels.cpu.attention.blocks import Room, Sizes, Span, strip_for
from tailrace.kernels.cpu.attention.products import STRIP, Method
from tailrace.kernels.cpu.attention.softmax import CHUNK, PITCH, Tally, softmax_code
from tailrace.kernels.cpu.geometry import with_dense_rows
from tailrace.kernels.cpu.llvm import CACHE_LINE, REGISTERS, Code, lanes, tasks_for, workers_for
from tailrace.kernels.cpu.llvm.bfloat import SIDE
from tailrace.kernels.cpu.matmul.weights import pairs_form
from tailrace.kernels.cpu.sweeps import DENSE, REPEATED, STRIDED
from tailrace.kernels.native import Buffer, Step
from tailrace.kernels.native.attention import result_rows
from tailrace.kernels.native.formula import Formula
from tailrace.kernels.native.precision import operand_dtype
from tailrace.registry import DType, kernel
from tailrace.registry.dtypes import FLOATS, widened
from tailrace.registry.layout import Layout, merge_axes
from tailrace.registry.sizes import Int, ceil_div, hint, known_divisor, same, sym_max, sym_min, upper_bound

MOST_QUERIES = 12 * STRIP  # of a block, for which each chunk of keys and values is packed once
FEW_QUERIES = 4  # for which packing does not pay
HEIGHT, VECTORS = (8 if REGISTERS == 32 else 6), 2  # of a tile over packed panels
FEW_SUMS = 8  # vectors, of a tile for few queries
BLOCKS_PER_THREAD = 2  # at least, where the queries allow
FEW_STRIPS = 8  # of queries, in all. With no more, the keys are shared out too ...
ENOUGH_BLOCKS = 16  # ... to make this many
SHORTEST_PIECE = 4 * CHUNK
SOFTMAX_PRODUCTS = 32  # as long as which the softmax of a score takes
FETCH_QUERIES = 8  # as long as which a key and its value take to fetch


@kernel("_Attention", device="cpu", dtypes=FLOATS, native=True, strided=True, mixed=True)
def attention(step: Step, q: Buffer, k: Buffer, v: Buffer, operands: list[Buffer], **attrs: Any) -> None:
    _attend(step, q, [(k, v)], operands, **attrs)


@kernel("_CachedAttention", device="cpu", dtypes=FLOATS, native=True, strided=True, mixed=True)
def cached_attention(
    step: Step,
    q: Buffer,
    k: Buffer,
    v: Buffer,
    new_k: Buffer,
    new_v: Buffer,
    operands: list[Buffer],
    **attrs: Any,
) -> None:
    _attend(step, q, [(k, v), (new_k, new_v)], operands, **attrs)


def _attend(
    step: Step,
    q: Buffer,
    parts: list[tuple[Buffer, Buffer]],
    operands: list[Buffer],
    *,
    scores: Formula,
    weights: Formula | None,
    query_axis: int,
) -> None:
    out, q, dtype = result_rows(step.outputs[0], query_axis), with_dense_rows(step, q), widened(q.dtype)
    (*batch, m, d), e = q.shape, out.shape[-1]
    keys, values = ([_with_dense_axis(step, x) for x in column] for column in zip(*parts))
    methods: Any = tuple([_methods(k, v, hint(m), dtype) for k, v in zip(keys, values)])
    if on_amx := _suits_amx(step, q, [*keys, *values]):
        methods = ((Method("amx", 2 * SIDE, 2),) * 2,) * len(parts)
    height, matrices, n = methods[0][0].height, math.prod(batch), sum(k.shape[-2] for k in keys)
    most = min(MOST_QUERIES, _padded(hint(m), height))
    block, pieces, tasks = _cut(
        step, matrices, m, n, (d + e + SOFTMAX_PRODUCTS) // lanes(dtype), height, most
    )
    sizes = Sizes(matrices, m, d, e, block, pieces, q.strides[-2], out.strides[-2])
    room = _room(most, d, e, min(upper_bound(n), CHUNK), methods, dtype)
    rooms = matrices * ceil_div(m, most) * pieces if pieces > 1 else workers_for(step, tasks)
    scratch, shapes = step.scratch(dtype, (rooms, room.length)), (tuple(sizes), tuple(room))

    arguments: list[Any] = [q, out, scratch, _batch_axes([q, out, *keys, *values]), *shapes]
    for k, v in zip(keys, values):
        arguments += k, v, tuple(Span(k.shape[-2], k.strides[-2], _pitch(k), v.strides[-2], _pitch(v)))
    access_kinds = "".join(map(_access_kind, operands))
    code = _softmax(scores=scores, weights=weights, access_kinds=access_kinds, dtype=dtype, narrow=on_amx)
    arguments += code, _batch_axes(operands)
    for x in operands:
        arguments += x, x.strides[-2:]
    step.launch(
        blocks.attention(methods=methods, weighted=bool(weights), split=pieces > 1), *arguments, tasks=tasks
    )
    if pieces > 1:
        step.launch(blocks.merge(weighted=bool(weights)), out, scratch, _batch_axes([out]), n, *shapes)


def _cut(
    step: Step, matrices: Int, m: Int, n: Int, steps: Int, height: int, most: int
) -> tuple[Int, int, Int]:
    """The queries of a block, the pieces of the keys, and the tasks. A score takes `steps` vector operations.

    The shape alone decides on pieces, since they change the order of a sum.
    """
    strips = matrices * ceil_div(m, STRIP)
    pieces = min(ceil_div(ENOUGH_BLOCKS, hint(matrices)), hint(n) // SHORTEST_PIECE)
    cycles = matrices * (m + FETCH_QUERIES) * n * steps // 2
    if pieces > 1 and hint(strips) <= FEW_STRIPS:
        return most, pieces, tasks_for(step, cycles, matrices * ceil_div(m, most) * pieces)
    tasks = tasks_for(step, cycles, strips)
    wanted = ceil_div(sym_min(tasks, BLOCKS_PER_THREAD * step.device.threads), sym_max(matrices, 1))
    return ceil_div(m, sym_max(ceil_div(m, most), wanted, 1) * height) * height, 1, tasks


def _is_dense(x: Buffer, axis: int) -> bool:
    return same(x.strides[axis], 1) or same(x.shape[axis], 1)


def _with_dense_axis(step: Step, x: Buffer) -> Buffer:
    return x if _is_dense(x, -2) else with_dense_rows(step, x)


def _pitch(x: Buffer) -> Int:
    return x.strides[-2 if _is_dense(x, -1) else -1]


def _suits_amx(step: Step, q: Buffer, others: Sequence[Buffer]) -> bool:
    many, dense = hint(q.shape[-2]) >= SIDE, all(_is_dense(x, -1) for x in others)
    return many and dense and pairs_form(operand_dtype(step, q, *others)) == "amx"


def _methods(k: Buffer, v: Buffer, queries: int, dtype: DType) -> tuple[Method, Method]:
    """For the scores, and for the sums of values."""
    few = queries <= FEW_QUERIES
    height = min(queries, 2) if few else HEIGHT
    keys, columns = (VECTORS if hint(n) > lanes(dtype) else 1 for n in v.shape[-2:])
    scoring = Method("transposed" if _is_dense(k, -1) else "copied", height, keys)
    summing = Method("copied" if _is_dense(v, -1) else "transposed", height, columns)
    if few and _is_dense(k, -1):
        scoring = Method("columns", height, FEW_SUMS // height)
    whole, left = divmod(known_divisor(v.shape[-1]), lanes(dtype))
    if few and _is_dense(v, -1) and not left:
        summing = Method("rows", height, max(n for n in range(1, FEW_SUMS // height + 1) if whole % n == 0))
    return scoring, summing


def _room(
    queries: int, d: Int, e: Int, keys: int, methods: Sequence[tuple[Method, Method]], dtype: DType
) -> Room:
    on_amx, line = methods[0][0].form == "amx", CACHE_LINE // dtype.itemsize
    width, depth = (2 * SIDE, 2 * SIDE) if on_amx else (VECTORS * lanes(dtype), lanes(dtype))
    d, e, keys, packed = _padded(d, depth), _padded(e, width), _padded(keys, width), 2 if on_amx else 1
    pitches = d // packed, e + Tally.VECTORS * lanes(dtype)
    lengths = [queries * pitch for pitch in pitches] + [min(queries, strip_for(methods[0][0].height)) * PITCH]
    lengths += [keys * n // packed * any(x.packs for x in column) for n, column in zip((d, e), zip(*methods))]
    return Room._make([*accumulate([_padded(n, line) for n in lengths], initial=0), *pitches])


def _padded(n: Int, multiple: int) -> Int:
    return ceil_div(n, multiple) * multiple


def _batch_axes(buffers: Sequence[Buffer]) -> list[Int]:
    """As `moved` takes them."""
    if not buffers:
        return [0]
    layouts = merge_axes([Layout(x.shape[:-2], x.strides[:-2]) for x in buffers])
    axes = list(zip(layouts[0].shape, *[x.strides for x in layouts]))
    return [len(axes), *[n for axis in axes[::-1] for n in axis]]


def _access_kind(x: Buffer) -> str:
    if same(x.strides[-1], 0):
        return REPEATED
    kind = DENSE if same(x.strides[-1], 1) else STRIDED
    return kind.lower() if same(x.strides[-2], 0) and hint(x.shape[-2]) > FEW_QUERIES else kind


@functools.lru_cache(1024)
def _softmax(**options: Any) -> Code:
    return Code(softmax_code, options)
