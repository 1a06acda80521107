"""Graphs with open sizes, that between them reach every GPU kernel, and the sizes at which to try them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import tailrace as tr
from tests.support import cells, gpu_loops

SHORT = 0, 1, 2, 3, 4, 5, 9, 16, 17, 24, 31, 32, 33, 64, 67, 127, 128
LONG = 2, 600, 1023, 1024, 1025, 2047, 2049, 3000, 4097, 8191, 9001, 16383, 40_001, 65_535, 300_001, 524_287
IMAGES = 3, 4, 5, 7, 8, 9, 17, 24, 30, 31, 32, 61


def small(*shape, dtype="float32"):
    """Integers, whose sums are exact in any order."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def shuffled(*shape, dtype="float32"):
    """With a few ties."""
    return np.random.default_rng(shape).integers(-30_000, 30_000, shape).astype(dtype)


def indices(count, choices):
    return np.random.default_rng(count).integers(max(choices, 1), size=count, dtype="int32")


class Sweep(NamedTuple):
    build: Callable
    feeds: Callable  # from a size
    sizes: tuple = SHORT

    def graph(self):
        """With its inputs and its outputs. An axis is open if the size changes it."""
        with tr.Graph() as graph:
            inputs = [
                tr.placeholder(x.dtype, [n if n == other else None for n, other in zip(x.shape, y.shape)])
                for x, y in zip(self.feeds(20), self.feeds(43))
            ]
            outputs = self.build(*inputs)
        return graph, inputs, list(outputs) if isinstance(outputs, tuple | list) else [outputs]


def convolved(x, outputs=8, op="Conv2D"):
    filter = small(3, 3, x.shape[-1], outputs, dtype=x.dtype)
    return tr.relu(getattr(tr.raw_ops, op)(x, filter, strides=(1, 2, 2, 1), padding="SAME") + 1)


def images(channels, dtype="float32"):
    return lambda n: [small(2, n, 3 * n // 2, channels, dtype=dtype)]


def pooled(x):
    geometry = {"ksize": (1, 3, 3, 1), "strides": (1, 2, 2, 1), "padding": "SAME"}
    return tr.raw_ops.MaxPool(x, **geometry), tr.raw_ops.AvgPool(x, **geometry)


def suppressed(boxes, scores):
    return tr.raw_ops.NonMaxSuppressionV4(boxes, scores, 10, 0.5, 0.1, pad_to_max_output_size=True)


def attended(x):
    heads = tr.transpose(tr.reshape(x, [3, -1, 2, 32]), [0, 2, 1, 3])
    return tr.matmul(tr.matmul(heads, heads, transpose_b=True), heads)


def masked_attention(q, k, keep):
    scores = tr.where(keep[:, None] > -3, tr.matmul(q, k, transpose_b=True) / 64, -1e9)
    return tr.matmul(tr.softmax(scores), k + 4)


def ranked(k):
    return lambda x: tr.top_k(x, k if isinstance(k, int) else k(tr.shape(x)[-1]))


SWEEPS = {
    "broadcasts": Sweep(
        lambda x, y: (x * y[:, None] + y, x[::-1, ::2]), lambda n: [small(n, n), small(n)], (*SHORT, 301, 511)
    ),
    "halves": Sweep(lambda x: tr.concat([x, -x], 1), lambda n: [small(50, n, dtype="float16")]),
    "a transpose": Sweep(tr.transpose, lambda n: [small(n, 700, 2)[..., 0].copy()]),
    "positions and sizes": Sweep(
        lambda x: (tr.range(tr.shape(x)[0]) + x, tr.shape(x)), lambda n: [small(n, dtype="int32")]
    ),
    "rows": Sweep(lambda x: (tr.softmax(x), tr.reduce_sum(x, 1)), lambda n: [small(n + 1, n)]),
    "long rows": Sweep(lambda x: x - tr.reduce_sum(x, 1, keepdims=True), lambda n: [small(2, n)], LONG),
    "columns": Sweep(lambda x: tr.reduce_sum(x, 0), lambda n: [small(30 * n, n + 2)]),
    "a gather": Sweep(tr.gather, lambda n: [small(n + 1, n + 8), indices(3 * n, n)]),
    "a scatter": Sweep(
        tr.tensor_scatter_nd_add, lambda n: [small(n + 1, 5), indices(3 * n, n)[:, None], small(3 * n, 5)]
    ),
    "rows selected": Sweep(
        lambda *x: tr.raw_ops.Select(*x, -x[1]), lambda n: [small(n) > 0, small(n, n + 4)]
    ),
    "short scans": Sweep(lambda x: [tr.cumsum(x, axis) for axis in (0, 1)], lambda n: [small(9 * n, n)]),
    "long scans": Sweep(lambda x: tr.cumsum(x, 1, reverse=True), lambda n: [small(3, n)], LONG),
    "products in order": Sweep(lambda x: tr.cumprod(x, 1), lambda n: [small(3, n) % 2 * 2 - 1]),
    "the best few": Sweep(ranked(2), lambda n: [shuffled(3, n)], LONG),
    "the best of no rows": Sweep(ranked(20), lambda n: [shuffled(n, 3000)], SHORT[:7]),
    "the best third": Sweep(ranked(lambda n: n // 3), lambda n: [shuffled(2, n)], LONG),
    "the best of a product": Sweep(
        lambda x: tr.top_k(tr.matmul(x, small(270_001, 8), transpose_b=True) + small(270_001), 5),
        lambda n: [small(n, 8)],
        (0, 1, 17, 35, 64, 130),
    ),
    "a sort": Sweep(ranked(lambda n: n), lambda n: [shuffled(2, n)], (1, 3, *LONG)),
    "a sort of halves": Sweep(ranked(lambda n: n), lambda n: [shuffled(2, n, dtype="float16")], LONG[:12]),
    "a dense layer": Sweep(
        lambda x: tr.relu(tr.matmul(x, small(256, 260)) + small(260)),
        lambda n: [small(n, 256)],
        (*SHORT, 513, 700, 999, 2049, 2500, 3001, 4095),
    ),
    "a product of feeds": Sweep(tr.matmul, lambda n: [small(300, n), small(n, n + 290)], (*SHORT, 301, 511)),
    "products of feeds in a row": Sweep(
        lambda a, b: [tr.matmul(tr.sign(tr.matmul(tr.sign(tr.matmul(a, b)), b)), b)],
        lambda n: [small(n, 400), small(400, 400)],
        (0, 1, 130, 131, 255, 500, 300),
    ),
    "attention": Sweep(attended, lambda n: [small(3, n, 64)], (*SHORT[1:], 201, 255)),
    "fused attention": Sweep(
        masked_attention, lambda n: [small(n, n, 40), small(n, n + 2, 40), small(n, n + 2)]
    ),
    "attention of one query": Sweep(
        masked_attention, lambda n: [small(2, 1, 32), small(2, n, 32), small(2, n)], (0, 1, 35, *LONG[:9])
    ),
    "a convolution": Sweep(convolved, images(8), IMAGES),
    "a convolution of odd channels": Sweep(lambda x: convolved(x, 5), images(3), IMAGES),
    "a convolution of halves": Sweep(convolved, images(8, "float16"), IMAGES),
    "a depthwise convolution": Sweep(lambda x: convolved(x, 1, "DepthwiseConv2dNative"), images(8), IMAGES),
    "pools": Sweep(pooled, images(8), IMAGES),
    "suppression": Sweep(suppressed, lambda n: [shuffled(n, 4), shuffled(n)], (*SHORT, 1500)),
    "a loop in a kernel": Sweep(gpu_loops.recurrent, lambda n: [small(n + 1, n, 16), small(16, 16) / 8]),
    "a recurrent cell": Sweep(cells.lstm, lambda n: [small(n + 1, n, 6)]),
    "a loop in a graph": Sweep(
        gpu_loops.recurrent, lambda n: [small(3, n, 400), small(400, 400) / 8], (1, 130, 131, 255, 130)
    ),
}
