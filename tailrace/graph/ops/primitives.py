"""The few ops that get tuned code. Lowerings express the rest through these and the elementwise table.

Their shapes are always known, if only in symbols, and whoever lowers to them has checked their arguments.
TopKV2 and Select are primitives too, under their own names.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from tailrace.graph.apply import apply, builder, constant
from tailrace.graph.node import Tensor
from tailrace.registry import DType, Ints, Spec, Specs, op
from tailrace.registry.dtypes import INDICES, bool_, int32, int64
from tailrace.registry.layout import Layout
from tailrace.registry.neutral import neutral, zero
from tailrace.registry.sizes import Int, decided, same, upper_bound

T = TypeVar("T", bound=Tensor)

# They never look at an element, so their kernels for 64-bit words serve strings.
MOVES = frozenset(["_Gather", "Select", "SelectV2"])


class NeedsPlan(Exception):
    """A lowering has asked for a size that comes from the data, outside the compiler."""


@op("_View", types="T", rearranges=True)
def _view(x: Spec, *, layout: Layout) -> Spec:
    """The elements that `layout` picks from x, counted in C order. Plans copy only if they must."""
    return Spec(x.dtype, layout.shape)


@op("_Take", types="T int64")
def _take(x: Spec, shift: Spec, *, layout: Layout) -> Spec:
    """Like _View, with the scalar `shift` added to the offset during the run. It is trusted."""
    return Spec(x.dtype, layout.shape)


@op("_Put", types="T T int64")
def _put(x: Spec, update: Spec, shift: Spec, *, layout: Layout) -> Spec:
    """x, with `update` in place of what _Take would read."""
    return Spec(x.dtype, x.shape)


@op("_Concat", types="N*T", rearranges=True)
def _concat(parts: Specs, *, axis: int) -> Spec:
    """The parts, joined along an axis that is not negative."""
    shape: list[Any] = list(parts[0].dims)
    shape[axis] = sum(part.dims[axis] for part in parts)
    return Spec(parts[0].dtype, shape)


@op("_Iota", types="")
def _iota(*, count: int, dtype: DType) -> Spec:
    """The integers from 0 up to `count`."""
    return Spec(dtype, (count,))


@op("_Sizes", types="")
def _sizes(*, entries: Ints, shape: Ints, dtype: DType) -> Spec:
    """A constant that is made of symbolic sizes."""
    return Spec.of_entries(dtype, np.array(entries, object).reshape(shape))


@op("_Read", types="T")
def _read(x: Spec, *, least: int, most: int, typical: int) -> Spec:
    """x itself. In a plan, each of its entries becomes an unbacked symbol. The bounds are trusted."""
    return Spec(x.dtype, x.shape)


@op("_Reduce", types="T")
def _reduce(x: Spec, *, kind: str) -> Spec:
    """[outer, n, inner] to [outer, 1, inner], n > 0. `kind` is Sum, Prod, Max, Min, All or Any."""
    outer, _, inner = x.dims
    return Spec(x.dtype, (outer, 1, inner))


@op("_ReduceRows", types="T")
def _reduce_rows(x: Spec, *, kind: str) -> Spec:
    """_Reduce along the last axis, at any rank. A plan fuses it with the elementwise work around it."""
    return Spec(x.dtype, (*x.dims[:-1], 1))


@op("_Scan", types="T")
def _scan(x: Spec, *, kind: str, exclusive: bool, reverse: bool) -> Spec:
    """Accumulates along the middle of [outer, n, inner]. `kind` is Sum, Prod or LogSumExp."""
    return Spec(x.dtype, x.shape)


@op("_Gather", types="T Tindices")
def _gather(x: Spec, indices: Spec) -> Spec:
    """[batch, outer, n, inner] and [batch, m] to [batch, outer, m, inner]. A bad index is an error."""
    batch, outer, _, inner = x.dims
    return Spec(x.dtype, (batch, outer, indices.dims[1], inner))


@op("_Scatter", types="T Tindices T")
def _scatter(x: Spec, indices: Spec, updates: Spec, *, kind: str) -> Spec:
    """[n, inner], with the rows of updates [m, inner] merged in at indices [m], in order.

    `kind` is Update, Sum, Prod, Max or Min. A bad index is an error.
    """
    return Spec(x.dtype, x.shape)


@op("_MatMul", types="T T")
def _matmul(a: Spec, b: Spec) -> Spec:
    """[*batch, m, k] by [*batch, k, n], k > 0. Transposes and broadcasts arrive as strides."""
    return Spec(a.dtype, (*a.dims[:-1], b.dims[-1]))


@op("_MatMulTopK", types="T T *Toperands Tk", outputs=("values", "indices"))
def _matmul_top_k(
    a: Spec, b: Spec, operands: Specs, k: Spec, *, scores: Any, dtype: DType, index_type: DType
) -> Specs:
    """TopKV2 of a formula over [m, d] by [d, n], where n < 2^30. Without one, of the product itself.

    The formula `scores` is like an epilogue that cannot fail, and gives a `dtype` of at most 32 bits. Its
    operands are [*rows, n], with m rows in all. A kernel may return NotImplemented, to have the steps apart.
    """
    shape = a.dims[0], k.known.item()  # type: ignore[union-attr]
    return Spec(dtype, shape), Spec(index_type, shape)


@op("_Attention", types="T T T *Toperands")
def _attention(
    q: Spec, k: Spec, v: Spec, operands: Specs, *, scores: Any, weights: Any, query_axis: int
) -> Spec:
    """weights(softmax(scores(q k'))) v. kernels/native/attention.py describes the inputs and attributes."""
    *batch, m, _ = q.dims
    return Spec(q.dtype, (*batch[:query_axis], m, *batch[query_axis:], v.dims[-1]))


@op("_CachedAttention", types="T T T T T *Toperands")
def _cached_attention(
    q: Spec,
    k: Spec,
    v: Spec,
    new_k: Spec,
    new_v: Spec,
    operands: Specs,
    *,
    scores: Any,
    weights: Any,
    query_axis: int,
) -> Spec:
    """_Attention, where further keys and values follow those of a cache without being joined to them."""
    return _attention(q, k, v, operands, scores=scores, weights=weights, query_axis=query_axis)


@op("_RowLoop", types="*T", outputs=("*results",))
def _row_loop(operands: Specs, *, steps: int, cell: Any, results: Any) -> Specs:
    """A recurrent loop: see kernels/native/cell.py. `results` has the dtype and the shape of each."""
    return [Spec(*result) for result in results]


# The windowed ops take [batch, depth, height, width, channels]; a 2-D op has a depth of 1. `before` is
# the padding in front of each of the three spatial axes, and `size` is the output's extent along them.


@op("_Conv", types="T T")
def _conv(x: Spec, filter: Spec, *, strides: Ints, dilations: Ints, before: Ints, size: Ints) -> Spec:
    """`filter` is [depth, height, width, channels / groups, outputs]."""
    return Spec(x.dtype, (x.dims[0], *size, filter.dims[4]))


@op("_DepthwiseConv", types="T T")
def _depthwise(x: Spec, filter: Spec, *, strides: Ints, dilations: Ints, before: Ints, size: Ints) -> Spec:
    """`filter` is [depth, height, width, channels]: each channel has one filter of its own."""
    return Spec(x.dtype, (x.dims[0], *size, x.dims[4]))


@op("_Pool", types="T")
def _pool(x: Spec, *, kind: str, window: Ints, strides: Ints, before: Ints, size: Ints) -> Spec:
    """`kind` is Max or Mean. Padding takes no part in either."""
    return Spec(x.dtype, (x.dims[0], *size, x.dims[4]))


def view(x: T, layout: Layout) -> T:
    """Start from `Layout.dense(x.shape)`. The compiler composes views of views."""
    if same(layout.shape, x.shape) and same(layout.offset, 0) and layout.contiguous:
        return x
    return builder().add("_View", (x,), {"layout": layout})[0]  # the commonest node by far, so not `apply`


def reshape(x: T, shape: Sequence[int]) -> T:
    return x if same(x.shape, tuple(shape)) else view(x, Layout.dense(shape))


def transpose(x: T, order: Sequence[int]) -> T:
    return view(x, Layout.dense(x.shape).transpose(order))


def window(x: T, axis: int, start: int, count: int, step: int = 1) -> T:
    return view(x, Layout.dense(x.shape).window(axis, start, count, step))


def entry(x: T, position: int) -> T:
    """One element, counted in C order, as a scalar."""
    return reshape(window(reshape(x, (x.size,)), 0, position, 1), ())


def is_empty(x: Tensor | Spec) -> bool:
    """False also if that depends on the data."""
    return bool(decided(x.size == 0))


def counted(count: Tensor, most: Int = None, typical: Int = None) -> Int:
    """A size that a primitive has found, from 0 to `most`, which is trusted. Only a plan has such sizes."""
    return _entries(count, 0, most, typical)[0]


def sizes_of(x: Tensor) -> list[Int]:
    """The entries of a small tensor of integers or bools, whatever they are. Only for a plan."""
    low, high = (0, 1) if x.dtype == bool_ else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return _entries(x, int(low), min(int(high), 2**63 - 1), None)


def _entries(x: Tensor, least: int, most: Int, typical: Int) -> list[Int]:
    x = x if x.dtype in INDICES else apply("Cast", x, DstT=int64)
    known = apply("_Read", x, least=least, most=most, typical=typical).spec.known
    if known is None:
        raise NeedsPlan
    return known.ravel().tolist()


def broadcast(x: T, shape: Sequence[int]) -> T:
    return x if same(x.shape, tuple(shape)) else view(x, Layout.dense(x.shape).broadcast(shape))


def filled(value: Any, dtype: DType, shape: Sequence[int]) -> Any:
    return broadcast(constant(np.array(value, dtype)), shape)


def zeros(dtype: DType, shape: Sequence[int]) -> Any:
    return filled(zero(dtype), dtype, shape)


def positions(count: int, trailing: int = 0) -> Tensor:
    """0, 1, ... along an axis with `trailing` axes of size 1 after it. They are int32 where that fits."""
    dtype = int32 if upper_bound(count) < 2**31 else int64
    return reshape(apply("_Iota", count=count, dtype=dtype), (count, *[1] * trailing))


def never_empty(x: Tensor, axis: int, value: Any) -> Tensor:
    """With one more entry at the end of an axis, if the data may leave that empty."""
    if decided(x.shape[axis] > 0):
        return x
    return concat([x, filled(value, x.dtype, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))], axis)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    """A lone part is the result, even if it is a scalar."""
    parts = [part for part in parts if len(parts) > 1 and not same(part.shape[axis], 0)] or parts[:1]
    return parts[0] if len(parts) == 1 else apply("_Concat", parts, axis=axis)


def reduce(x: Tensor, kind: str, axes: Sequence[int]) -> Tensor:
    """The axes stay, with size 1. Axes that lie apart are first brought together, at the end."""
    shape, axes = x.shape, [axis % len(x.shape) for axis in axes]
    result = [1 if axis in axes else n for axis, n in enumerate(shape)]
    if is_empty(x):
        return filled(neutral(kind, x.dtype), x.dtype, result)
    long = sorted(axis for axis in axes if not same(shape[axis], 1))
    if not long:
        return x
    n, inner = math.prod(shape[axis] for axis in long), math.prod(shape[long[-1] + 1 :])
    outer, kept = math.prod(shape[: long[0]]), [axis for axis in range(len(shape)) if axis not in long]
    if not same(math.prod(shape[long[0] : long[-1] + 1]), n):
        x, outer, inner = transpose(x, [*kept, *long]), math.prod(result), 1
    if not same(inner, 1):
        columns = never_empty(reshape(x, (outer, n, inner)), 1, neutral(kind, x.dtype))
        return reshape(apply("_Reduce", columns, kind=kind), result)
    rows = x if same(x.shape[-1], n) else reshape(x, (outer, n))
    rows = never_empty(rows, len(rows.shape) - 1, neutral(kind, x.dtype))
    return reshape(apply("_ReduceRows", rows, kind=kind), result)
