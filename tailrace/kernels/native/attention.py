"""The contract of `_Attention`, which computes weights(softmax(scores(q k'))) v and never stores the scores.

    q  [*batch, m, d]      k  [*batch, n, d]      v  [*batch, n, e]      each operand  [*batch, m, n]

All have any strides, and broadcasts arrive as strides of zero. d > 0. Where n is 0, the result is zeros.

`scores` and `weights` are formulas with one output, no reductions and nothing that can fail. A "load" reads
the operand of that number, of any dtype. The softmax and the sums are in float32, or in float64 if q is.

- In `scores`, the "result" is q.k, rounded to the term's dtype.
- In `weights`, which may be None, the "result" is the softmax. The formula is linear in it: it multiplies,
  divides, casts, or selects between it and zero. So it may be applied before dividing by the sum.

NaN and infinities behave as they do step by step. In a row whose largest score is not finite, the whole
softmax is NaN, and yet the result is zero if `weights` selects none of it. A weight of zero does not hide
a NaN or an infinity in v.

`_CachedAttention` has further keys and values, new_k and new_v, that follow k and v. The operands span both.

A kernel may return NotImplemented, and the steps are then planned one by one.
"""

from __future__ import annotations

from tailrace.kernels.native import Buffer


def result_rows(out: Buffer, query_axis: int) -> Buffer:
    """The output as [*batch, m, e]. In memory m lies at `query_axis`, so that merging heads needs no copy."""
    *outer, last = range(len(out.shape))
    outer.append(outer.pop(query_axis))
    return out.at(out.layout.transpose([*outer, last]))
