"""Images whose channels do not fill a vector, between guard pages, against the reference executor."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose

import tailrace as tr
from tailrace import raw_ops as ops
from tests.support.guard_pages import GUARDS, guard_pages

SIDES = [(2, 2), (5, 3), (9, 16), (16, 13)]


def depthwise(x, side, stride):
    filter = np.random.default_rng(0).random((side, side, x.shape[3], 1)).astype(x.dtype)
    return ops.DepthwiseConv2dNative(x, filter, strides=[1, stride, stride, 1], padding="SAME")


def pooled(op, x):
    return op(x, ksize=[1, 3, 3, 1], strides=[1, 2, 2, 1], padding="SAME")


def resized(x):
    """Lines that are shorter than a vector of pixels, end with a whole one, and end with part of one."""
    sizes, kinds = ([3, 1], [4, 32], [7, 37]), ({}, {"half_pixel_centers": True}, {"align_corners": True})
    return [ops.ResizeBilinear(x, size, **attrs) for size in sizes for attrs in kinds]


def cropped(x):
    boxes = np.float32([[0, 0, 1, 1], [0.9, 1, 0.1, 0], [-0.3, -0.4, 1.2, 1.5]])
    return [ops.CropAndResize(x, boxes, [1, 0, 1], [5, 35], extrapolation_value=9.0)]


def windows(x):
    if x.dtype == np.uint8:
        return [pooled(ops.MaxPool, x)]
    return [depthwise(x, 3, 2), depthwise(x, 8, 1), pooled(ops.MaxPool, x), pooled(ops.AvgPool, x)]


@pytest.mark.parametrize(
    ("channels", "dtype"),
    [(n, np.float32) for n in (1, 2, 3, 5, 7, 12)]
    + [(3, np.uint8), (6, np.uint8), (3, np.float16), (5, bfloat16), (3, np.float64)],
)
@pytest.mark.parametrize("build", [resized, cropped, windows])
def test_plans_agree_with_the_reference(build, channels, dtype):
    if build is cropped and dtype is bfloat16:
        dtype = np.int16  # since the op takes no bfloat16
    with tr.Graph() as graph:
        x = tr.placeholder(dtype, [2, None, None, channels])
        fetches = build(x)
    reference, rng = tr.Session(graph, compile=False), np.random.default_rng(0)
    for sides, guard in zip(SIDES, GUARDS * len(SIDES)):
        feeds = {x: (rng.random((2, *sides, channels)) * 200).astype(dtype)}
        wanted = reference.run(fetches, feeds)
        with guard_pages(guard) as counts:
            results = tr.Session(graph).run(fetches, feeds)
        assert counts["programs"]
        for got, want in zip(results, wanted):
            rtol = 1e-2 if want.itemsize == 2 else 1e-5
            assert_allclose(got.astype(np.float64), want.astype(np.float64), rtol=rtol, atol=1e-3)
