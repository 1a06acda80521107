"""The CPU's attention at half precision, on each unit that multiplies, against the reference executor."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tailrace as tr
from tests.support.bfloat_units import multiplying_by
from tests.support.guard_pages import GUARDS, guard_pages

SHAPES = [
    (40, 33, 32, 32),
    (17, 300, 20, 70),
    (310, 16, 64, 3),
    (1, 70, 16, 16),
    (20, 2100, 8, 8),
]  # m, n, d, e


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("m", "n", "d", "e"), SHAPES)
@pytest.mark.parametrize(
    ("unit", "precision"), [("amx", "bfloat16"), ("pairs", "bfloat16"), ("widening", "float16")]
)
def test_between_projections(unit, precision, m, n, d, e, weighted):
    rng = np.random.default_rng(0)
    xs, ys = (rng.standard_normal((2, length, 24), np.float32) for length in (m, n))
    shapes = (24, 2, d), (24, 2, d), (24, 2, e), (2, e, 24)
    wq, wk, wv, wo = (rng.standard_normal(shape, np.float32) / 5 for shape in shapes)
    kept = rng.random((m, n)) < 0.8
    with tr.Graph() as graph:
        x, y, mask = (tr.placeholder(a.dtype, a.shape) for a in (xs, ys, kept))
        q, k, v = (tr.einsum("blc,chd->blhd", a, tr.constant(w)) for a, w in ((x, wq), (y, wk), (y, wv)))
        p = tr.softmax(tr.where(mask, tr.einsum("bmhd,bnhd->bhmn", q, k) / d**0.5, -np.inf))
        heads = tr.einsum("bhmn,bnhe->bmhe", tr.where(mask, p, 0.0) if weighted else p, v)
        out = tr.einsum("bmhe,hec->bmc", heads, tr.constant(wo))
    kept[0] = False
    feeds = {x: xs, y: ys, mask: kept}
    want = tr.Session(graph, compile=False).run(out, feeds)
    with multiplying_by(unit), guard_pages(GUARDS[weighted]):
        session = tr.Session(graph, precision=precision)
        assert_allclose(session.run(out, feeds), want, atol=0.04)
        assert ": Attention" in session.explain(out, feeds)
