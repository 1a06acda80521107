"""Fused attention. A worker's memory depends on the sizes of a head, and not on the number of keys."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from tailrace.kernels.cpu.attention import blocks
from tailrace.kernels.cpu.attention.blocks import STRIP, Room, Sizes, Span
from tailrace.kernels.cpu.attention.products import Method
from tailrace.kernels.cpu.attention.softmax import BY_KEY, CHUNK, PITCH, Tally, softmax_code
from tailrace.kernels.cpu.geometry import with_dense_rows
from tailrace.kernels.cpu.llvm import CACHE_LINE, REGISTERS, Code, lanes, tasks_for, workers_for
from tailrace.kernels.cpu.sweeps import DENSE, REPEATED, STRIDED
from tailrace.kernels.native import Buffer, Step
from tailrace.kernels.native.attention import result_rows
from tailrace.kernels.native.formula import Formula
from tailrace.registry import DType, kernel
from tailrace.registry.dtypes import FLOATS, widened
from tailrace.registry.layout import Layout, merge_axes
from tailrace.registry.sizes import Int, ceil_div, hint, known_divisor, same, sym_max, sym_min, upper_bound

MOST_QUERIES = 12 * STRIP  # of a block, for which each chunk of keys and values is packed once
FEW_QUERIES = 3  # for which packing does not pay
HEIGHT, VECTORS = (8 if REGISTERS == 32 else 6), 2  # of a tile over packed panels
MOST_VECTORS = 8  # of a tile for one query
BLOCKS_PER_THREAD = 2  # at least, where the queries allow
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
    methods = tuple([_methods(k, v, hint(m) <= FEW_QUERIES, dtype) for k, v in zip(keys, values)])
    height = max(method.height for pair in methods for method in pair)

    matrices, n = math.prod(batch), sum(k.shape[-2] for k in keys)
    products = matrices * (m + FETCH_QUERIES) * n * (d + e + SOFTMAX_PRODUCTS)
    tasks = tasks_for(step, products // (2 * lanes(dtype)), matrices * ceil_div(m, STRIP))
    most = min(MOST_QUERIES, ceil_div(hint(m), height) * height)
    wanted = ceil_div(sym_min(tasks, BLOCKS_PER_THREAD * step.device.threads), sym_max(matrices, 1))
    block = ceil_div(m, sym_max(ceil_div(m, most), wanted, 1) * height) * height

    room = _room(most, d, e, min(upper_bound(n), CHUNK), methods, dtype)
    arguments: list[Any] = [
        q,
        out,
        step.scratch(dtype, (workers_for(step, tasks), room.length)),
        _batch_axes([q, out, *keys, *values]),
        tuple(Sizes(matrices, m, d, e, block, q.strides[-2], out.strides[-2])),
        tuple(room),
    ]
    for k, v in zip(keys, values):
        arguments += k, v, tuple(Span(k.shape[-2], k.strides[-2], _pitch(k), v.strides[-2], _pitch(v)))
    arguments += _softmax(scores, weights, "".join(map(_access_kind, operands)), dtype), _batch_axes(operands)
    for x in operands:
        arguments += x, x.strides[-2:]
    step.launch(blocks.attention(methods=methods, weighted=bool(weights)), *arguments, tasks=tasks)


def _is_dense(x: Buffer, axis: int) -> bool:
    return same(x.strides[axis], 1) or same(x.shape[axis], 1)


def _with_dense_axis(step: Step, x: Buffer) -> Buffer:
    return x if _is_dense(x, -2) else with_dense_rows(step, x)


def _pitch(x: Buffer) -> Int:
    return x.strides[-2 if _is_dense(x, -1) else -1]


def _methods(k: Buffer, v: Buffer, few: bool, dtype: DType) -> tuple[Method, Method]:
    """For the scores, and for the sums of values."""
    height = 1 if few else HEIGHT
    scoring = Method("turned" if _is_dense(k, -1) else "copied", height, VECTORS)
    summing = Method("copied" if _is_dense(v, -1) else "turned", height, VECTORS)
    if few and _is_dense(k, -1):
        scoring = Method("columns", 1, 1)
    whole, left = divmod(known_divisor(v.shape[-1]), lanes(dtype))
    if few and _is_dense(v, -1) and not left:
        summing = Method("rows", 1, max(n for n in range(1, MOST_VECTORS + 1) if whole % n == 0))
    return scoring, summing


def _room(
    queries: int, d: Int, e: Int, keys: int, methods: Sequence[tuple[Method, Method]], dtype: DType
) -> Room:
    def padded(n: Int, multiple: int = VECTORS * lanes(dtype)) -> Int:
        return ceil_div(n, multiple) * multiple

    pitches = padded(d, lanes(dtype)), padded(e) + Tally.VECTORS * lanes(dtype)
    packs = [any(method.packs for method in column) for column in zip(*methods)]
    lengths = [queries * pitch for pitch in pitches] + [min(queries, STRIP) * PITCH]
    lengths += packs[0] * padded(keys) * d, packs[1] * keys * padded(e)
    starts = accumulate([padded(n, CACHE_LINE // dtype.itemsize) for n in lengths], initial=0)
    return Room._make([*starts, *pitches])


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
    if not same(x.strides[-1], 1):
        return STRIDED
    return BY_KEY if same(x.strides[-2], 0) and hint(x.shape[-2]) > FEW_QUERIES else DENSE


@functools.lru_cache(1024)
def _softmax(scores: Formula, weights: Formula | None, access_kinds: str, dtype: DType) -> Code:
    return Code(
        softmax_code, {"scores": scores, "weights": weights, "access_kinds": access_kinds, "dtype": dtype}
    )
