"""The GPU's products, convolutions, pools and suppression, against their array kernels."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tailrace.kernels.arrays import convolution as arrays
from tailrace.kernels.arrays.nms import suppress
from tailrace.registry.dtypes import bfloat16, complex64, float16, float32, float64, int8, int32, int64
from tests.kernels.cpu.test_dense import POOLS, integers, sweeps
from tests.support.gpu_plans import planned

pytestmark = pytest.mark.gpu
SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=8)
shifts = st.integers(0, 1)


def check(op, want, *inputs, **options):
    """Operands are small integers, so any order of adding gives the same sum. An epilogue adds a bias."""
    bias = integers(want.shape[-1:], want.dtype)
    assert_array_equal(planned(op, *inputs, then=lambda y: y + bias, **options)[0], want + bias, strict=True)


def product(a, b):
    exact = {"c": a.dtype, "i": int64}.get(a.dtype.kind, float64)
    return (a.astype(exact) @ b.astype(exact)).astype(a.dtype)


FORMS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.swapaxes(-1, -2).copy().swapaxes(-1, -2),
    "heads": lambda x: np.moveaxis(np.moveaxis(x, -2, 1).copy(), 1, -2),
    "reversed": lambda x: x[..., ::-1].copy()[..., ::-1],
    "repeated": lambda x: np.broadcast_to(x[:1], x.shape),
}
PRODUCTS = {
    "a decoder's step": ((), 8, 768, 301),
    "one row": ((), 1, 4100, 70),
    "rows in several teams": ((), 13, 301, 77),
    "one column": ((), 500, 600, 1),
    "attention": ((4, 6), 1, 64, 203),
    "scores": ((3, 5), 70, 33, 131),
    "weighted values": ((2, 3, 2), 131, 131, 24),
    "three batch axes": ((2, 3, 2), 9, 270, 10),
    "large": ((), 403, 200, 260),
    "large, in batches": ((2, 3), 150, 131, 150),
    "an outer product": ((), 4200, 1, 4100),
}


@pytest.mark.parametrize(("batch", "m", "k", "n"), PRODUCTS.values(), ids=PRODUCTS)
@SEEDED
@given(st.sampled_from(list(FORMS)), st.sampled_from(list(FORMS)), st.booleans(), shifts)
def test_products_of_views(batch, m, k, n, left, right, constant, shift):
    a, b = FORMS[left](integers((*batch, m, k))), FORMS[right](integers((*batch, k, n)))
    check("_MatMul", product(a, b), a, b, constant=constant, shift=shift)


@pytest.mark.parametrize("dtype", [float16, bfloat16, float64, complex64, int8, int64], ids=str)
@pytest.mark.parametrize("m", [4, 300])
def test_products_of_other_dtypes(dtype, m):
    a, b = integers((m, 272), dtype), integers((272, 260), dtype)
    check("_MatMul", product(a, b), a, b, constant=True)


@pytest.mark.parametrize("constant", [False, True])
def test_float32_is_exact_unless_tf32_is_asked_for(constant):
    a, b = np.full((512, 512), 1 + 2**-20, float32), np.eye(512, dtype=float32)
    check("_MatMul", a, a, b, constant=constant)
    check("_MatMul", np.ones_like(a), a, b, constant=constant, precision="tf32")


@pytest.mark.parametrize("dtype", [float32, float16, float64, int32], ids=str)
@pytest.mark.parametrize("groups", [1, 3])
@SEEDED
@given(sweeps(), st.sampled_from([4, 3, 24]), st.sampled_from([36, 1, 7]), shifts)
def test_convolutions(dtype, groups, sweep, channels, outputs, shift):
    shape, taps, geometry = sweep
    x, filter = (
        integers((*shape, groups * channels), dtype),
        integers((*taps, channels, groups * outputs), dtype),
    )
    check("_Conv", arrays.conv(x, filter, xp=np, **geometry), x, filter, shift=shift, **geometry)


@pytest.mark.parametrize("dtype", [float32, bfloat16], ids=str)
@pytest.mark.parametrize("channels", [1, 6, 40])
@SEEDED
@given(sweeps(), shifts)
def test_depthwise_convolutions(dtype, channels, sweep, shift):
    shape, taps, geometry = sweep
    x, filter = (integers((*sides, channels), dtype) for sides in (shape, taps))
    check(
        "_DepthwiseConv",
        arrays.depthwise_conv(x, filter, xp=np, **geometry),
        x,
        filter,
        shift=shift,
        **geometry,
    )


@pytest.mark.parametrize(("kind", "dtype"), POOLS, ids=str)
@SEEDED
@given(sweeps(dilated=False), st.sampled_from([3, 40]), shifts)
def test_pools(kind, dtype, sweep, channels, shift):
    shape, window, geometry = sweep
    attrs = {"kind": kind, "window": window} | {
        name: geometry[name] for name in ("strides", "before", "size")
    }
    x = integers((*shape, channels), int32).astype(dtype)
    if dtype == float32:
        x.flat[::37], x.flat[1::11] = np.nan, -np.inf
    check("_Pool", arrays.pool(x, xp=np, **attrs), x, shift=shift, **attrs)


@pytest.mark.parametrize("n", [1, 31, 32, 33, 300, 1025, 2100])
@SEEDED
@given(st.data(), st.booleans(), st.sampled_from([0.5, 0, 0.25, 1]), st.sampled_from([-math.inf, -1, 2.5]))
def test_suppression(n, data, shared, iou, least):
    boxes, scores = integers((2, n, 1 if shared else 2, 4)), integers((2, 2, n))
    for x in (boxes, scores):
        for special in (np.nan, np.inf, -np.inf, -0.0):
            x.flat[data.draw(st.integers(0, x.size - 1))] = special
    attrs = {
        "limit": data.draw(st.sampled_from([n, 1 + n // 10])),
        "iou_threshold": iou,
        "score_threshold": least,
    }
    with np.errstate(invalid="ignore"):
        wanted = suppress(boxes, scores, **attrs)
    for got, want in zip(planned("_Suppress", boxes, scores, **attrs), wanted):
        assert_array_equal(got, want)
