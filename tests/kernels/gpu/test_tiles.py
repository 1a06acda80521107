"""The GPU's products at each precision, against float64 products of the rounded operands."""

import importlib
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import tailrace as tr
from tailrace.kernels.arrays import convolution as arrays
from tailrace.kernels.gpu.matmul import tilings
from tailrace.registry.dtypes import bfloat16, float16, float32, float64
from tests.kernels.cpu.test_dense import geometry_of, integers, sweeps
from tests.kernels.gpu.test_dense import FORMS, check, product
from tests.support.gpu_plans import planned

pytestmark = pytest.mark.gpu
FEW = settings(derandomize=True, deadline=None, database=None, max_examples=5)
PRECISIONS = ["tf32", "float16", "bfloat16"]
TILES = [
    *[("float32", tile) for tile in tilings.PLAIN_TILES],
    *[(PRECISIONS[i % 3], tile) for i, tile in enumerate(tilings.MATRIX_TILES)],
]
erfc = np.vectorize(math.erfc)


def normal(*shape):
    """With an odd last bit, so that rounding meets no ties."""
    return (np.random.default_rng(shape).standard_normal(shape, float32).view(np.uint32) | 1).view(float32)


def rounded(x, precision):
    if precision != "tf32":
        return x.astype({"float16": float16, "bfloat16": bfloat16}[precision]).astype(float64)
    fraction, exponent = np.frexp(x.astype(float64))
    return np.ldexp(np.rint(fraction * 2**11), exponent - 11)


def run(build, x, precision):
    with tr.Graph() as graph:
        result = build(fed := tr.placeholder(x.dtype, x.shape))
    return tr.Session(graph, "gpu", precision=precision).run(result, {fed: x})


@pytest.fixture
def without_wgmma(monkeypatch):
    """Hopper then runs the code of the other cards."""
    runtime = "tailrace.kernels.gpu.runtime"
    modules = importlib.import_module(f"{runtime}.driver").card(0).module
    monkeypatch.setattr(f"{runtime}.compiler.TARGETS", {})
    modules.cache_clear()
    yield
    modules.cache_clear()


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("m", "k", "n"), [(2, 776, 1001), (33, 1536, 384), (777, 131, 301), (1400, 2056, 400)]
)
def test_operands_are_rounded_and_sums_are_not(precision, m, k, n):
    a, b = normal(m, k), normal(k, n)
    (got,) = planned("_MatMul", a, b, constant=True, precision=precision, then=tr.relu)
    exact = precision == "tf32" and m == 2  # a few rows gain nothing by it
    want = a.astype(float64) @ b if exact else rounded(a, precision) @ rounded(b, precision)
    assert_allclose(got, np.maximum(want, 0), rtol=0, atol=2e-5 * k**0.5 * 4)


@pytest.mark.parametrize("precision", PRECISIONS)
@FEW
@given(st.sampled_from(list(FORMS)), st.sampled_from(list(FORMS)), st.booleans(), st.integers(0, 1))
def test_products_of_views(precision, left, right, constant, shift):
    a, b = FORMS[left](integers((403, 200))), FORMS[right](integers((200, 260)))
    check("_MatMul", product(a, b), a, b, constant=constant, shift=shift, precision=precision)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("groups", [1, 3])
@FEW
@given(sweeps(), st.sampled_from([24, 3, 9]), st.sampled_from([40, 1, 6]), st.booleans())
def test_convolutions(precision, groups, sweep, channels, outputs, constant):
    shape, taps, geometry = sweep
    x, filter = integers((*shape, groups * channels)), integers((*taps, channels, groups * outputs))
    want = arrays.conv(x, filter, xp=np, **geometry)
    check("_Conv", want, x, filter, constant=constant, precision=precision, **geometry)


def check_tiling(monkeypatch, precision, tiling, channels, outputs):
    monkeypatch.setattr(tilings, "quickest", lambda *sizes: tiling)
    monkeypatch.setattr(tilings, "MULTIPROCESSORS", 1)  # so that a block has many tiles
    x, filter = integers((5, 1, 9, 15, channels)), integers((1, 3, 3, channels, outputs))
    geometry = geometry_of(x.shape[1:4], filter.shape[:3])
    want = arrays.conv(x, filter, xp=np, **geometry)
    check("_Conv", want, x, filter, constant=True, precision=precision, **geometry)


@pytest.mark.parametrize(("precision", "tile"), TILES, ids=[f"{p} {t.height}x{t.width}" for p, t in TILES])
@pytest.mark.parametrize(("channels", "outputs", "shares"), [(40, 136, 1), (11, 131, 3)])
def test_every_tile(monkeypatch, precision, tile, channels, outputs, shares):
    check_tiling(monkeypatch, precision, (tile, shares), channels, outputs)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_matrix_units_of_other_cards(monkeypatch, without_wgmma, precision):
    check_tiling(monkeypatch, precision, (tilings.MATRIX_TILES[0], 1), 40, 136)


def test_halves_on_a_card_without_matrix_units(monkeypatch):
    monkeypatch.setattr("tailrace.kernels.gpu.matmul.tiles.AMPERE", 1000)
    check_tiling(monkeypatch, "float16", (tilings.SMALLEST_TILES[0], 2), 11, 134)


@pytest.mark.parametrize(
    ("precision", "rows", "width"),
    [("float16", 3, 64), ("bfloat16", 3, 512), ("float16", 700, 384), ("bfloat16", 700, 330)],
)
def test_layers_pass_halves_to_each_other(precision, rows, width):
    x, first, second = normal(rows, width), normal(width, width) / 20, normal(width + 1, width)[1:] / 20

    def layers(x, xp, matmul, mean):
        hidden = matmul(x, first) + first[0]
        joined = matmul(hidden, second) + hidden
        centred = joined - mean(joined, -1, keepdims=True)
        return matmul(centred / xp.sqrt(mean(centred * centred, -1, keepdims=True)) * second[0], first)

    got = run(lambda x: layers(x, tr, tr.matmul, tr.reduce_mean), x, precision)
    want = layers(x.astype(float64), np, np.matmul, np.mean)
    assert np.linalg.norm(got - want) < {"float16": 2**-9, "bfloat16": 2**-6}[precision] * np.linalg.norm(
        want
    )


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-6), ("tf32", 1e-4)])
def test_an_epilogues_erfc(precision, tolerance):
    x = np.zeros((1024, 128), float32)
    x[:, 0] = [np.nan, 6e4, -6e4, 11, *np.linspace(-9, 9, 1020).astype(float16)]
    got = run(lambda x: tr.raw_ops.Erfc(tr.matmul(x, np.ones((128, 256), float32))), x, precision)
    assert_allclose(got[:, 5], erfc(x[:, 0]).astype(float32), rtol=tolerance)


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_an_epilogue_checks_only_true_results(precision):
    def build(x):
        return tr.raw_ops.CheckNumerics(1 / tr.matmul(x, np.ones((256, 300), float32)), message="a zero")

    x = np.ones((301, 256), float32)
    assert_array_equal(run(build, x, precision), np.full((301, 300), 1 / 256, float32))
    x[-1] = 0
    with pytest.raises(tr.Error, match="a zero"):
        run(build, x, precision)
