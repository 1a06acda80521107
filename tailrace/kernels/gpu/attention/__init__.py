"""Attention in one kernel, which never stores the scores. kernels/native/attention.py has its contract."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tailrace.kernels.gpu.attention import tilings
from tailrace.kernels.gpu.attention.functors import FormulasWriter
from tailrace.kernels.gpu.attention.tilings import Tiling
from tailrace.kernels.gpu.grids import (
    AMPERE,
    WARP,
    aligned_pack,
    architecture,
    blocks_for,
    divisor,
    divisors,
    index_type,
    pack_length,
    shared_limit,
)
from tailrace.kernels.gpu.source import Source, spelled
from tailrace.kernels.native import Buffer, Step
from tailrace.kernels.native.attention import result_rows
from tailrace.kernels.native.formula import Formula
from tailrace.kernels.native.precision import converted, operand_dtype
from tailrace.registry import kernel
from tailrace.registry.dtypes import HALVES, float32
from tailrace.registry.layout import Layout, merge_axes
from tailrace.registry.sizes import Int, ceil_div, hint, known_divisor, provably, same, upper_bound

ATTENTION_CU = Source("attention/attention.cu")
DTYPES = HALVES | {float32}
WIDEST_HEAD = 256  # whose results still fit in registers
# Beyond the first two, whole products of floats are quicker. They are used while their scores are this few.
WIDE_HEAD, MANY_QUERIES, STORED_SCORES = 128, 64, 1 << 27
FEW_QUERIES = 4  # up to here, reading floats takes longer than multiplying them exactly


@kernel("_Attention", device="gpu", dtypes=DTYPES, native=True, strided=True, mixed=True)
def attention(step: Step, q: Buffer, k: Buffer, v: Buffer, operands: list[Buffer], **attrs: Any) -> object:
    return _attend(step, q, [k], [v], operands, **attrs)


@kernel("_CachedAttention", device="gpu", dtypes=DTYPES, native=True, strided=True, mixed=True)
def cached_attention(
    step: Step,
    q: Buffer,
    k: Buffer,
    v: Buffer,
    new_k: Buffer,
    new_v: Buffer,
    operands: list[Buffer],
    **attrs: Any,
) -> object:
    keys, values = [k, converted(step, new_k, k.dtype)], [v, converted(step, new_v, v.dtype)]
    return _attend(step, q, keys, values, operands, **attrs)


def _attend(
    step: Step,
    q: Buffer,
    keys: list[Buffer],
    values: list[Buffer],
    operands: list[Buffer],
    *,
    scores: Formula,
    weights: Formula | None,
    query_axis: int,
) -> object:
    n = sum(k.shape[-2] for k in keys)
    if (tiling := _tiling(step, q, keys[0], values[0], operands, n)) is None:
        return NotImplemented
    kinds = [_matrix(parts) for parts in ([q], keys, values)]
    matrices = q, keys[0], keys[-1], values[0], values[-1], result_rows(step.outputs[0], query_axis)
    q, k, new_k, v, new_v, out, *operands = _batch_merged([*matrices, *operands])
    *batch, m, e = out.shape
    blocks = ceil_div(m, tiling.height)
    shares = tilings.shares(tiling, upper_bound(math.prod(batch) * blocks), hint(m), hint(n))
    share, target, summaries = n, out, None
    if shares > 1:
        share = ceil_div(n, shares * tiling.keys) * tiling.keys
        parts, summaries = (step.scratch(float32, [*batch, m, shares, width]) for width in (e, 4))
        target = parts.at(Layout(out.shape, (*parts.strides[:-2], 1)))
    tiles = not provably(n < tiling.keys), known_divisor(n) % tiling.keys != 0
    flags = *tiles, weights is not None, aligned_pack(target, e) >= 4
    code = ATTENTION_CU[
        "attend", str(tiling), *kinds, index_type(m, 2 * n), len(batch), tiling.stages, *flags
    ]
    writer = FormulasWriter([scores, weights] if weights else [scores], operands)
    step.launch(
        code._replace(functor=writer.for_runs()),
        *(argument for x in (q, k, new_k, v, new_v, target) for argument in (x, x.strides)),
        *(summaries, divisors(batch[1:]), divisor(blocks), m, n, k.shape[-2], share, q.shape[-1], e),
        *writer.arguments,
        blocks=(math.prod(batch) * blocks, shares),
        threads=tiling.warps * WARP,
        shared=tiling.shared,
        resident=tiling.resident,
    )
    if shares > 1:
        warps = math.prod(batch) * m * (eights := ceil_div(e, 8))
        step.launch(
            ATTENTION_CU["merge_shares", len(batch) + 1],
            *(target, summaries, out, out.strides, divisors([*batch[1:], m])),
            *(warps, divisor(eights), shares, e),
            blocks=blocks_for(warps * WARP),
        )
    return None


def _tiling(step: Step, q: Buffer, k: Buffer, v: Buffer, operands: list[Buffer], n: Int) -> Tiling | None:
    batch, m = hint(math.prod(q.shape[:-2])), hint(q.shape[-2])
    widths = upper_bound(q.shape[-1]), upper_bound(v.shape[-1])
    if max(widths) > WIDEST_HEAD:
        return None
    dtype = operand_dtype(step, q, k, v)
    exact = dtype == float32 and step.device.precision == "float32"
    if exact or architecture(step) < AMPERE or (m <= FEW_QUERIES and k.dtype == v.dtype == float32):
        tiling = tilings.by_multiply_adds(batch, m, hint(n), *widths)
    else:
        tiling = tilings.on_matrix_units(dtype, batch, m, hint(n), *widths)
    wide_floats = tiling.dtype == float32 and max(widths) > WIDE_HEAD and m > MANY_QUERIES
    if wide_floats and upper_bound(math.prod(q.shape[:-1]) * n) <= STORED_SCORES:
        return None
    return tilings.fitted(tiling, shared_limit(step), sum(x.dtype.itemsize for x in operands))


def _batch_merged(buffers: Sequence[Buffer]) -> list[Buffer]:
    """With as few batch axes as serve them all, and at least one."""
    batches = merge_axes([Layout(x.shape[:-2], x.strides[:-2], x.layout.offset) for x in buffers])
    if same(batches[0].size, 1):
        batches = [layout._replace(strides=(0,)) for layout in batches]
    return [
        x.at(Layout((*shape, *x.shape[-2:]), (*strides, *x.strides[-2:]), offset))
        for x, (shape, strides, offset) in zip(buffers, batches)
    ]


def _matrix(parts: Sequence[Buffer]) -> str:
    """A `Matrix` of tiles.cuh."""
    dtype, width = parts[0].dtype, parts[0].shape[-1]
    steps = [stride for x in parts for n, stride in zip(x.shape[:-1], x.strides) if not same(n, 1)]
    pack = pack_length(dtype, width, *steps, *(x.layout.offset for x in parts))
    side_by_side = all(same(x.strides[-1], 1) for x in parts)
    feed = any(x.storage.slot is not None for x in parts)
    return f"Matrix<{dtype.name}, {pack if side_by_side else 1}, {spelled(feed)}, {spelled(len(parts) > 1)}>"
