"""Decompositions of awkward matrices, whose vectors are not unique but must still give the matrix back."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tailrace as tr

ops = tr.raw_ops


def awkward(rows, columns):
    noise, eye = np.random.default_rng(0).normal(size=(rows, columns)), np.eye(rows, columns)
    rank_two = noise[:, :2] @ noise[:2] if min(rows, columns) > 1 else noise
    graded = noise * 10.0 ** -np.arange(columns)
    return np.stack([0 * eye, eye, eye[::-1], 1 + 0 * eye, rank_two, graded, noise * 1e200, noise * 1e-200])


def assert_gives_back(x, values, left, right):
    count, scale = values.shape[1], np.maximum(abs(x).max((1, 2), keepdims=True), 1e-300)
    product = left[..., :count] * values[:, None] @ right[..., :count].swapaxes(1, 2)
    assert_allclose(product / scale, x / scale, atol=1e-12)
    for vectors in (left, right):
        assert_allclose(vectors.swapaxes(1, 2) @ vectors - np.eye(vectors.shape[2]), 0, atol=1e-12)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("shape", [(3, 3), (1, 4), (7, 3), (4, 18), (17, 16), (16, 70), (33, 34)])
def test_svd(run, shape, full):
    x = awkward(*shape)
    values, left, right = run(ops.Svd, x, full_matrices=full)
    assert (np.diff(values) <= 0).all() and (values >= 0).all()
    assert_gives_back(x, values, left, right)


@pytest.mark.parametrize("n", [2, 3, 8, 17])
def test_eigh(run, n):
    x = awkward(n, n)
    x = x + x.swapaxes(1, 2)
    values, vectors = run(ops.SelfAdjointEigV2, x)
    assert (np.diff(values) >= 0).all()
    assert_gives_back(x, values, vectors, vectors)


@pytest.mark.parametrize("kind", ["Svd", "SelfAdjointEigV2"])
def test_a_matrix_does_not_depend_on_the_others(run, kind):
    x = awkward(4, 4)
    x[0, 0, 0] = np.nan
    for together, alone in zip(run(getattr(ops, kind), x), run(getattr(ops, kind), x[4:5])):
        assert np.isnan(together[0]).all()
        assert_array_equal(together[4:5], alone)
