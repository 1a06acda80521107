"""Attention's projections become one product, however they are spelled."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tailrace as tr
from tailrace.executor.compiler.rewrites import projections

HEADS, WIDTH = 3, 8
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32) / 4


def by_einsum(x, bias=True):
    y = tr.einsum("blc,chd->blhd", x, normal(16, HEADS, WIDTH))
    return y + normal(HEADS, WIDTH) if bias else y


def by_matmul(x):
    return tr.reshape(normal(HEADS * WIDTH) + x @ normal(16, HEADS * WIDTH), [2, -1, HEADS, WIDTH])


def attend(q, k, v):
    return tr.einsum("bhmn,bnhd->bmhd", tr.softmax(tr.einsum("bmhd,bnhd->bhmn", q, k)), v)


def with_keys_fetched(x, y):
    return [attend(by_einsum(x), k := by_einsum(x), by_einsum(x)), k]


# With the number of products that are left.
CASES = {
    "einsums": (lambda x, y: attend(by_einsum(x), by_einsum(x), by_einsum(x)), 1),
    "matmuls": (lambda x, y: attend(by_matmul(x), by_matmul(x), by_matmul(x)), 1),
    "scaled queries, bare keys": (
        lambda x, y: attend(by_einsum(x) * 0.3, by_einsum(x, False), by_einsum(x)),
        1,
    ),
    "queries from elsewhere": (lambda x, y: attend(by_einsum(y), by_einsum(x), by_einsum(x)), 2),
    "a bias for each row": (
        lambda x, y: attend(*[by_einsum(x, False) + normal(2, 1, 1, 1) for _ in "qkv"]),
        3,
    ),
    "keys that are needed apart": (with_keys_fetched, 3),
}


@pytest.mark.parametrize(("build", "products"), CASES.values(), ids=CASES)
@pytest.mark.parametrize("length", [21, None])
def test_projections_merge(device, monkeypatch, build, products, length):
    monkeypatch.setattr(projections, "DEVICES", (device,))
    with tr.Graph() as graph:
        feeds = {tr.placeholder("float32", [2, length, 16]): normal(2, 21, 16) * 4 for _ in "xy"}
        fetches = build(*feeds)
    session, fetches = tr.Session(graph, device), fetches if type(fetches) is list else [fetches]
    for got, want in zip(session.run(fetches, feeds), tr.Session(graph, compile=False).run(fetches, feeds)):
        assert_allclose(got, want, 1e-4, 1e-5, strict=True)
    assert len(set(re.findall(r"(\S+): MatMul", session.explain(fetches, feeds)))) == products
