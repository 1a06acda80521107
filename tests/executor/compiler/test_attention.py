"""When attention is fused, and that it then answers as the reference executor does."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tailrace as tr
from tailrace.registry.kernels import KERNELS


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def scores(q, k):
    return tr.matmul(q, k, transpose_b=True)


def plain(q, k, v):
    return tr.matmul(tr.softmax(scores(q, k)), v)


@pytest.fixture
def check(device):
    """Compares on each request, with all but the last axes open. On the CPU it returns the last plan."""

    def check(build, *requests, fused=1):
        with tr.Graph() as graph:
            inputs = [tr.placeholder(x.dtype, [None] * (x.ndim - 1) + [*x.shape[-1:]]) for x in requests[0]]
            outputs = build(*inputs)
        outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
        session, reference = tr.Session(graph, device=device), tr.Session(graph, compile=False)
        for feeds in (dict(zip(inputs, arrays)) for arrays in requests):
            for got, want in zip(session.run(outputs, feeds), reference.run(outputs, feeds)):
                assert_allclose(got, want, 2e-5, 2e-5, strict=True)
        plan = session.explain(outputs, feeds) if device == "cpu" else ""
        assert device != "cpu" or len(set(re.findall(r".*Attention ->", plan))) == fused
        return plan

    return check


QKV = normal((2, 9, 8), (2, 11, 8), (2, 11, 4))


def _with_max(s, axis=-1):
    return tr.exp(s - tr.reduce_max(s, axis, keepdims=True))


def _over_sum(x, axis=-1):
    return x / tr.reduce_sum(x, axis, keepdims=True)


def _by_log_sum(s):
    return tr.exp(s - tr.reduce_logsumexp(s, -1, keepdims=True))


NOT_FUSED = {
    "the probabilities are fetched": lambda s, v: (p := tr.softmax(s), tr.matmul(p, v)),
    "the scores are used later": lambda s, v: (tr.matmul(tr.softmax(s), v), tr.reduce_sum(s)),
    "two values share the probabilities": lambda s, v: tr.matmul(p := tr.softmax(s), v) * tr.matmul(p, -v),
    "the probabilities are squared": lambda s, v: tr.matmul((p := tr.softmax(s)) * p, v),
    "something is added to them": lambda s, v: tr.matmul(tr.softmax(s) + 0.5, v),
    "masked ones are not zero": lambda s, v: tr.matmul(tr.where(v[:, None, :, 0] > 0, tr.softmax(s), 1.0), v),
    "they divide": lambda s, v: tr.matmul(1e-6 / tr.softmax(s / 4.0), v),
    "they are rounded": lambda s, v: tr.matmul(
        tr.cast(tr.cast(tr.softmax(s * 0.0), "bfloat16"), "float32"), v
    ),
    "the softmax is over the queries": lambda s, v: tr.matmul(tr.softmax(s, axis=1), v),
    "the maximum is over the queries": lambda s, v: tr.matmul(_over_sum(_with_max(s, 1)), v),
    "the sum is over the queries": lambda s, v: tr.matmul(_over_sum(_with_max(s), 1), v),
    "the sum is another row's": lambda s, v: tr.matmul(
        (x := _with_max(s)) / tr.reduce_sum(x, -1, keepdims=True)[:, ::-1], v
    ),
    "only some keys are summed": lambda s, v: tr.matmul(tr.softmax(s)[:, :, 1:], v[:, 1:]),
    "a log of sums meets a mask": lambda s, v: tr.matmul(_by_log_sum(s - 1e9), v),
    "without its maximum it overflows": lambda s, v: tr.matmul(_over_sum(tr.exp(s + 200.0)), v),
}


@pytest.mark.parametrize("rest", NOT_FUSED.values(), ids=NOT_FUSED)
def test_what_is_not_attention_alone_is_left_as_it_is(check, rest):
    check(lambda q, k, v: rest(scores(q, k), v), QKV, fused=0)


FUSED = {
    "a second product is a bias": lambda q, k, v: tr.matmul(tr.softmax(scores(q, k) + scores(-q, k * k)), v),
    "it is by a log of sums": lambda q, k, v: tr.matmul(_by_log_sum(scores(q, k) / 3.0), v),
    "only the last query is kept": lambda q, k, v: tr.matmul(tr.softmax(scores(q, k)[:, -1:]), v),
    "the keys run backwards": lambda q, k, v: tr.matmul(tr.softmax(scores(q, k)[:, :, ::-1]), v),
    "one learnt query pools": lambda q, k, v: tr.einsum(
        "bn,bne->be", tr.softmax(tr.einsum("bnd,d->bn", k, tr.constant(np.arange(8, dtype="f4")))), v
    ),
    "the keys are constant": lambda q, k, v: plain(q, *map(tr.constant, normal((5, 8), (5, 3)))),
    "it is in a branch": lambda q, k, v: tr.cond(q[0, 0, 0] > 0, lambda: plain(q, k, v), lambda: q[..., :4]),
}


@pytest.mark.parametrize("build", FUSED.values(), ids=FUSED)
def test_unusual_attention_is_fused(check, build):
    check(build, QKV)


def test_only_the_layer_whose_probabilities_are_fetched_stays_apart(check):
    check(lambda q, k, v: (p := tr.softmax(scores(plain(q, k, k), k)), tr.matmul(p, v)), QKV)


def test_it_needs_a_native_kernel(monkeypatch):
    with tr.Graph() as graph:
        out = plain(*(inputs := [tr.placeholder("float32", x.shape) for x in QKV]))
    assert "Attention" in tr.Session(graph).explain(out, feeds := dict(zip(inputs, QKV)))
    monkeypatch.setitem(KERNELS, "_Attention", [])
    assert "Attention" not in tr.Session(graph).explain(out, feeds)


@pytest.mark.parametrize("n", [7, 600, 5000])
@pytest.mark.parametrize("zeroes", [False, True])
def test_nan_and_infinities_are_those_of_the_steps(check, n, zeroes):
    q, k, v, bias = normal((1, 9, 8), (1, n, 8), (1, n, 4), (9, n))
    bias[0], bias[1], bias[2, :-1], bias[3, 1:] = -np.inf, -1e30, -np.inf, -np.inf
    bias[4, -1], bias[5, 0], bias[6, 2], bias[7] = np.inf, np.nan, 1e30, np.nan
    v[0, 0, 0], v[0, -1, 1] = np.inf, np.nan

    def build(q, k, v, bias):
        p = tr.softmax(scores(q, k) + bias)
        return tr.matmul(tr.where(bias > -np.inf, p, 0.0) if zeroes else p, v)

    check(build, (q, k, v, bias))


def test_empty_sizes_and_one_plan_for_a_bucket(check, plans_made):
    sizes = [(0, 5, 5), (2, 0, 5), (2, 5, 0), (2, 20, 30), (3, 33, 17), (5, 64, 63)]
    plan = check(plain, *[normal((b, m, 8), (b, n, 8), (b, n, 4)) for b, m, n in sizes])
    assert "guard" not in plan and (not plan or len(plans_made) == 4)


def _kept(x):
    """The rows that start with a positive number, so that their count comes from the data."""
    return tr.boolean_mask(x, x[:, 0] > 0)


def _causal(x):
    n, heads = tr.shape(x := _kept(x))[0], tr.reshape(x, [1, -1, 2, 4])
    s = tr.where(tr.range(n)[:, None] >= tr.range(n), tr.einsum("bmhd,bnhd->bhmn", heads, heads), -1e9)
    return tr.einsum("bhmn,bnhd->bmhd", tr.softmax(s), heads)


FROM_DATA = {
    "queries and keys": lambda q, x: _causal(x),
    "keys": lambda q, x: plain(q, _kept(x), _kept(x)),
    "a mask of its own length": lambda q, x: tr.matmul(
        tr.softmax(scores(q, _kept(x)) + _kept(x * 2.0)[:, 1]), _kept(x)
    ),
}


@pytest.mark.parametrize("build", FROM_DATA.values(), ids=FROM_DATA)
def test_lengths_from_the_data_may_be_anything(check, build):
    q, x = normal((6, 8), (40, 8))
    one = np.concatenate([abs(x[:1]), -abs(x[1:])])
    check(build, (q, -abs(x)), (q, one), (q, x))


def test_a_cache_in_a_loop_is_not_joined_to_its_new_key(check):
    def generate(q, keys, values):
        def step(i, q, keys, values):
            joined = tr.concat([keys, q * 0.5], 2), tr.concat([values, -q], 2)
            s = tr.where(tr.range(21) > i, scores(q, joined[0]), -1e4)
            return i + 1, tr.matmul(tr.softmax(s), joined[1]), keys * 0.9, values * 1.1

        first = [tr.reshape(x, [-1, 3, n, 16]) for x, n in ((q, 1), (keys, 20), (values, 20))]
        return tr.while_loop(lambda i, *_: i < 4, step, (0, *first))[1]

    plan = check(generate, normal((2, 48), (2, 960), (2, 960)))
    assert "Concat" not in plan


def test_scores_that_have_left_a_loop_stay_outside(check):
    def build(q, k, v):
        return tr.while_loop(lambda i, v: i < 3, lambda i, v: (i + 1, plain(k, k, v)), (0, v))[1]

    check(build, QKV, fused=0)


def _ones(n):
    return tr.ones([1, n, n], "int32")


MASKS = {
    "ranges": lambda n: tr.range(n)[:, None] >= tr.range(n),
    "running sums": lambda n: tr.cumsum(_ones(n), axis=1) >= tr.cumsum(_ones(n), axis=2),
    "a band": lambda n: tr.cast(tr.raw_ops.MatrixBandPart(_ones(n), -1, 0), "bool"),
}


@pytest.mark.parametrize("declared", [None, 4096])
@pytest.mark.parametrize("causal", MASKS.values(), ids=MASKS)
def test_memory_is_linear_in_the_length(device, causal, declared):
    (xs,) = normal((1, 4096, 16))
    with tr.Graph() as graph:
        x = tr.placeholder("float32", [None, declared, 16])
        mask = causal(tr.shape(x)[1]) & (x[:, None, :, 0] > -9.0)
        p = tr.softmax(scores(x, x) * 0.25 + (1.0 - tr.cast(mask, "float32")) * -1e9)
        out = tr.matmul(p * tr.cast(mask, "float32"), x)
    got = tr.Session(graph, device=device, threads=2, max_memory=4 << 20).run(out, {x: xs})
    for row in (0, 300, 4095):
        weights = np.exp(xs[0, : row + 1].astype("f8") @ xs[0, row] * 0.25)
        assert_allclose(got[0, row], weights @ xs[0, : row + 1] / weights.sum(), 1e-4, 1e-5)


def test_scores_that_must_be_stored_are_still_held_to_max_memory():
    with tr.Graph() as graph:
        x = tr.placeholder("float32", [4096, 16])
        p = tr.softmax(tr.matmul(x, x, transpose_b=True, name="scores"))
        outputs = [tr.matmul(p, x), tr.reduce_max(p)]
    with pytest.raises(tr.LimitError, match=r"(?s)67,108,864 bytes.*scores"):
        tr.Session(graph, max_memory=4 << 20).run(outputs, {x: np.zeros((4096, 16), np.float32)})


@pytest.mark.parametrize("flat", [False, True])
def test_heads_are_split_repeated_and_merged_without_copies(check, flat):
    def build(q, k, v):
        b, n = tr.shape(q)[0], tr.shape(q)[1]
        k, v = (tr.tile(tr.reshape(x, [b, n, 2, 1, 8]), [1, 1, 1, 3, 1]) for x in (k, v))
        heads = [tr.transpose(tr.reshape(x, [b, n, 6, 8]), [0, 2, 1, 3]) for x in (q, k, v)]
        y = plain(*[tr.reshape(x, [b * 6, n, 8]) if flat else x for x in heads])
        return tr.reshape(tr.transpose(tr.reshape(y, [b, 6, n, 8]), [0, 2, 1, 3]), [b, n, 48])

    plan = check(build, normal((2, 20, 48), (2, 20, 16), (2, 20, 16)))
    assert not plan or " 1 launches" in plan


@pytest.mark.parametrize(("m", "n"), [(400, 300), (3, 9000)])
def test_the_bits_do_not_depend_on_the_threads(m, n):
    arrays = normal((1, m, 24), (1, n, 24), (1, n, 24))
    with tr.Graph() as graph:
        out = plain(*(inputs := [tr.placeholder("float32", x.shape) for x in arrays]))
    alone, shared = (tr.Session(graph, threads=n).run(out, dict(zip(inputs, arrays))) for n in (1, 5))
    assert_array_equal(alone, shared)
