"""The GPU's attention against NumPy's float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tailrace as tr
from tailrace.registry.dtypes import bfloat16
from tests.support.gpu_attention import BIASED, CAPPED_AND_WEIGHTED, CAUSAL, PLAIN, SELECTED_TWICE
from tests.support.gpu_plans import planned

pytestmark = pytest.mark.gpu

TOLERANCES = {"float32": 3e-6, "tf32": 3e-3, "float16": 3e-3, "bfloat16": 3e-2}  # for results of about 1
precisions = pytest.mark.parametrize("precision", ["float32", "tf32", "float16"])


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def heads(batch, m, n, d, e):
    """As a projection leaves them, with the heads side by side."""
    q, k, v = (normal(batch, rows, 3, x, seed=i) for i, (rows, x) in enumerate([(m, d), (n, d), (n, e)]))
    return [x.swapaxes(1, 2) for x in (q * (32 / d) ** 0.5, k, v)]


def check(recipe, q, k, v, *operands, precision="float32", query_axis=1, shift=0, cached=0):
    operands = [np.broadcast_to(x, (*q.shape[:-1], k.shape[-2])) for x in operands]
    attrs = {"scores": recipe.scores, "weights": recipe.weights, "query_axis": query_axis}
    op, parts = "_Attention", [k, v]
    if cached:
        op = "_CachedAttention"
        parts = [x[..., :cached, :].copy() for x in parts] + [x[..., cached:, :] for x in parts]
    (got,) = planned(op, q, *parts, operands, precision=precision, shift=shift, **attrs)
    want = np.moveaxis(recipe.expected(q, k, v, operands), -2, query_axis)
    tolerance = TOLERANCES[precision if q.dtype == np.float32 else q.dtype.name]
    assert got.dtype == q.dtype
    assert_allclose(got.astype(np.float64), want, tolerance, tolerance)


SHAPES = {
    "whole tiles": (90, 128, 128, 32, 32),
    "ragged tiles": (45, 131, 203, 64, 64),
    "a short sentence": (1, 7, 7, 8, 8),
    "heads of 20": (9, 70, 90, 20, 20),
    "two widths": (20, 150, 100, 80, 40),
    "odd widths": (2, 33, 65, 13, 7),
    "heads of 128": (15, 200, 130, 128, 128),
    "heads of 256": (60, 60, 70, 256, 256),
    "many short rows": (200, 9, 20, 16, 16),
    "one query": (8, 1, 37, 64, 64),
    "one query and shares of the keys": (1, 1, 5001, 64, 64),
    "many queries and shares of the keys": (1, 100, 1100, 32, 36),
}


@precisions
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_shapes(shape, precision):
    batch, _, n, *_ = shape
    padding = np.where(normal(batch, 1, 1, n) > 1, np.float32(-1e9), np.float32(0))
    check(BIASED, *heads(*shape), padding, precision=precision)


@pytest.mark.parametrize("dtype", ["float16", bfloat16], ids=str)
@pytest.mark.parametrize(
    "name", ["whole tiles", "heads of 20", "odd widths", "one query and shares of the keys"]
)
def test_halves(name, dtype):
    check(PLAIN, *(x.astype(dtype) for x in heads(*SHAPES[name])))


@precisions
@pytest.mark.parametrize("n", [150, 900])
def test_masked_rows_and_values_that_are_not_finite(n, precision):
    (q, k, v), bias = heads(2, 40, n, 32, 32), normal(2, 3, 40, n)
    for row, value in enumerate([-np.inf, -1e9, np.finfo(np.float32).min]):
        bias[:, :, row] = bias[:, :, 3 + row, :-5] = bias[:, :, 6 + row, 5:] = value
    bias[:, :, 9, 100], bias[:, :, 10, 3], bias[:, :, 11, 140], bias[:, :, 12, 70] = np.nan, np.inf, 1e30, 90
    bias[:, :, 13] = np.arange(n) // 16 * 2 - 4
    q[0, 0, 20, 1] = k[1, 0, 77, 2] = v[1, 1, 149, 3] = np.nan
    check(BIASED, q, k, v, bias, precision=precision)


@precisions
def test_positions_compared(precision):
    check(CAUSAL, *heads(2, 150, 150, 32, 32), np.arange(150)[:, None], np.arange(150), precision=precision)


@precisions
@pytest.mark.parametrize("n", [100, 800])
def test_a_row_with_no_weight_selected_is_zero(n, precision):
    (q, k, v), keep = heads(2, 20, n, 32, 32), normal(2, 1, 20, n) > 0
    keep[:, :, 3] = keep[:, :, 4, :-1] = False
    q[0, 0, 3:6] = np.nan
    check(SELECTED_TWICE, q, k, v, keep, precision=precision)


@precisions
def test_weights_scaled_for_each_head(precision):
    check(CAPPED_AND_WEIGHTED, *heads(2, 50, 70, 32, 32), normal(3, 1, 1), precision=precision)


@precisions
def test_any_strides(precision):
    q = normal(2, 3, 2, 40, 64)[..., ::-1, ::2]
    k = np.broadcast_to(normal(2, 3, 1, 32, 90).swapaxes(-1, -2), (2, 3, 2, 90, 32))
    v = np.broadcast_to(normal(3, 2, 90, 32)[..., ::-1, :], (2, 3, 2, 90, 32))
    check(BIASED, q, k, v, normal(90, 40).T, precision=precision, query_axis=3)


@precisions
@pytest.mark.parametrize("shift", [1, 4])
def test_feeds_at_any_address(shift, precision):
    q, k, v = (normal(70, 32, seed=i) for i in range(3))
    check(BIASED, q, k, v, normal(70), precision=precision, query_axis=0, shift=shift)


@precisions
@pytest.mark.parametrize("cached", [36, 64, 1502])
def test_keys_that_follow_a_cache(cached, precision):
    m = 1 + cached % 3
    q, k, v = heads(2, m, cached + m, 64, 64)
    check(BIASED, q, k, v, normal(2, 1, m, cached + m), precision=precision, cached=cached)


@pytest.mark.parametrize("name", ["ragged tiles", "heads of 20", "heads of 256"])
def test_the_way_of_cards_before_ampere(monkeypatch, name):
    for module in "attention", "grids":
        monkeypatch.setattr(f"tailrace.kernels.gpu.{module}.architecture", lambda step: 75)
    check(PLAIN, *(x.astype("float16") for x in heads(*SHAPES[name])))


@pytest.mark.parametrize("precision", ["tf32", "float16", "bfloat16"])
def test_a_layer_with_open_sizes(precision):
    with tr.Graph() as graph:
        x, keep = tr.placeholder("float32", [None, None, 64]), tr.placeholder("bool", [None, None])
        q, k, v = (tr.matmul(x, normal(64, 64, seed=i) / 8) for i in range(3))
        scores = tr.where(keep[:, None], tr.matmul(q, k, transpose_b=True) / 8, -1e9)
        y = tr.matmul(tr.matmul(tr.softmax(scores), v), normal(64, 64, seed=3) / 8)
    session, reference = tr.Session(graph, "gpu", precision=precision), tr.Session(graph, compile=False)
    for shape in (3, 65), (4, 127), (3, 100):
        feeds = {x: normal(*shape, 64), keep: normal(*shape) > -1}
        assert " attend<" in session.explain(y, feeds)
        assert_allclose(session.run(y, feeds), reference.run(y, feeds), 0, 2 * TOLERANCES[precision])


def test_keys_that_the_data_counts():
    with tr.Graph() as graph:
        q, rows, keep = (tr.placeholder(*x) for x in [("f4", [5, 32]), ("f4", [900, 32]), ("bool", [900])])
        k = tr.boolean_mask(rows, keep)
        y = tr.matmul(tr.softmax(tr.matmul(q, k, transpose_b=True) / 6), k)
    session = tr.Session(graph, "gpu")
    for n in 70, 0, 1, 900:
        feeds = {q: normal(5, 32), rows: normal(900, 32), keep: np.arange(900) < n}
        assert " attend<" in session.explain(y, feeds)
        want = PLAIN.expected(feeds[q], *[feeds[rows][:n]] * 2, []) if n else np.zeros((5, 32))
        assert_allclose(session.run(y, feeds), want, 0, TOLERANCES["float32"])
