"""A product joined to its TopK, against the plan that stores the scores and against the reference."""

import contextlib
import re
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tailrace as tr
from tailrace.executor.compiler.rewrites import retrieval
from tailrace.registry.dtypes import bfloat16
from tests.support.bfloat_units import multiplying_by
from tests.support.gpu_sweeps import small
from tests.support.guard_pages import GUARDS, guard_pages

ops = tr.raw_ops
QUERIES, ROWS, DEPTH, K = 36, 20_011, 32, 10


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(retrieval, "CACHED_BYTES", 0)
    for device in ("cpu", "gpu"):
        monkeypatch.setattr(f"tailrace.kernels.{device}.retrieval._is_worthwhile", lambda *_: True)
    monkeypatch.setattr("tailrace.kernels.gpu.retrieval.scoring.STORED_BYTES", 4 << 20)


@pytest.fixture(
    params=[
        ("cpu", "float32"),
        *[pytest.param(("gpu", p), marks=pytest.mark.gpu) for p in ("float32", "tf32")],
    ],
    ids="-".join,
)
def where(request):
    return dict(zip(("device", "precision"), request.param))


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def scored(queries, table):
    return tr.matmul(queries, table, transpose_b=True)


class Case:
    """Sessions that join the product to its TopK, that do not, and that run node by node."""

    def __init__(self, build, *arrays, open_axes=False, **options):
        with tr.Graph() as self.graph:
            shapes = [[None, *x.shape[1:]] if open_axes else x.shape for x in arrays]
            self.inputs = [tr.placeholder(x.dtype, shape) for x, shape in zip(arrays, shapes)]
            self.outputs = list(build(*self.inputs))
        self.joined, self.apart = (tr.Session(self.graph, threads=3, **options) for _ in range(2))
        self.arrays = arrays

    def plan(self):
        return self.joined.explain(self.outputs, dict(zip(self.inputs, self.arrays)))

    def check(self, *arrays, exact=True):
        """Unless the sums are `exact` in any order, only plans give the same ones."""
        feeds = dict(zip(self.inputs, arrays or self.arrays))
        found = self.joined.run(self.outputs, feeds)
        with mock.patch.object(retrieval, "CACHED_BYTES", np.inf):
            apart = self.apart.run(self.outputs, feeds)
        for got, want in zip(found, apart, strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            assert_array_equal(got.astype(float), want.astype(float))
            assert_array_equal(np.signbit(got[got == 0]), np.signbit(want[want == 0]))
        if exact:
            with np.errstate(all="ignore"):
                reference = tr.Session(self.graph, compile=False).run(self.outputs, feeds)
            for got, want in zip(found, reference, strict=True):
                assert_array_equal(got.astype(float), want.astype(float))


def joined(*arguments, **options):
    case = Case(*arguments, **options)
    assert "MatMulTopK" in (plan := case.plan()) and " 0 islands" in plan
    return case


def best(queries, table):
    return tr.top_k(scored(queries, table), K)


def with_scores(column):
    """A table on which a query that is all ones gets these scores."""
    table = np.zeros((ROWS, DEPTH), np.float32)
    table[:, 3] = column
    return table


def sprinkled(value, every):
    table = small(ROWS, DEPTH)
    table[5::every, 1] = value
    return table


def tables():
    yield small(ROWS, DEPTH)
    yield np.tile(small(7, DEPTH), (ROWS // 7 + 1, 1))[:ROWS]
    yield from map(
        with_scores, (0, 2, -2, np.arange(ROWS) // 16, np.arange(ROWS) % 1024, np.arange(ROWS) > ROWS - 4)
    )
    yield from (sprinkled(value, every) for value in (np.nan, np.inf, -np.inf) for every in (1, 5000))


def test_ties_trends_and_nans(where):
    case = joined(best, queries := small(QUERIES, DEPTH), small(ROWS, DEPTH), **where)
    for table in tables():
        case.check(queries, table)


def test_scores_that_rise_all_the_way(where):
    build = lambda queries, table, bias: tr.top_k(scored(queries, table) + bias, 100)
    arrays = small(QUERIES, DEPTH), with_scores(0), np.arange(ROWS, dtype=np.float32)
    joined(build, *arrays, **where).check()


def test_a_mask_may_leave_any_number_of_rows(where):
    build = lambda queries, table, mask: tr.top_k(tr.where(mask, scored(queries, table), -np.inf), K)
    mask = np.random.default_rng(0).random((QUERIES, ROWS)) < np.geomspace(1e-7, 1, QUERIES)[:, None]
    joined(build, small(QUERIES, DEPTH), small(ROWS, DEPTH), mask, **where).check()


FORMULAS = {
    "a scale and a bias": (lambda x, bias: x * 0.5 + bias, small(ROWS)),
    "a scale for each query": (lambda x, scale: x * scale, small(QUERIES, 1)),
    "zeros of both signs": (lambda x, scale: x * scale, small(ROWS) * 0),
    "a mask as a sum": (lambda x, mask: x + (1 - tr.cast(mask, "float32")) * -1e9, small(QUERIES, ROWS) > 0),
    "an id left out": (
        lambda x, own: tr.where(tr.equal(tr.range(ROWS), own), -np.inf, x),
        small(QUERIES, 1, dtype="int32"),
    ),
    "a transposed bias": (lambda x, bias: x - tr.transpose(bias), small(ROWS, QUERIES)),
    "the scores twice": (lambda x, limit: tr.where(x > limit, -x, x), small(1)),
    "a mask for each beam": (
        lambda x, mask: tr.where(mask, tr.reshape(x, [4, -1, ROWS]), -1e9),
        small(4, 1, ROWS) > 0,
    ),
    "scores in halves": (lambda x, bias: tr.cast(x * 100, "float16") + bias, small(ROWS, dtype="float16")),
}


@pytest.mark.parametrize(("formula", "operand"), FORMULAS.values(), ids=FORMULAS)
def test_elementwise_work_between(where, formula, operand):
    build = lambda queries, table, operand: tr.top_k(formula(scored(queries, table), operand), K)
    case = joined(build, small(QUERIES, DEPTH), small(ROWS, DEPTH), operand, **where)
    assert f"{QUERIES}, {ROWS}]" not in case.plan().split("\n\n")[1]
    case.check()


@pytest.mark.parametrize("precision", ["float32", "tf32", "float16", "bfloat16"])
@pytest.mark.parametrize("transposed", [True, False])
@pytest.mark.parametrize("fed", [True, False])
def test_sums_are_those_of_the_product_alone(device, precision, transposed, fed):
    table = normal(ROWS + 5, 72) if transposed else normal(72, ROWS + 5)
    build = lambda queries, table=table: tr.top_k(tr.matmul(queries, table, transpose_b=transposed), 50)
    joined(build, normal(150, 72), *[table] * fed, device=device, precision=precision).check(exact=False)


@pytest.mark.parametrize("fed", [True, False])
@pytest.mark.parametrize(("units", "precision"), [(None, "float32"), (None, "float16"), ("amx", "bfloat16")])
def test_a_large_table_on_the_cpu(monkeypatch, units, precision, fed):
    monkeypatch.setattr("tailrace.kernels.cpu.matmul.weights.BYTES_READ_IN_PLACE", 1 << 20)
    monkeypatch.setattr("tailrace.kernels.native.retrieval.STRETCH_BYTES", 2 << 20)
    table, queries = normal(3001, 603), normal(20, 603)
    with multiplying_by(units) if units else contextlib.nullcontext():
        case = joined(lambda x, table=table: best(x, table), queries, *[table] * fed, precision=precision)
        case.check(exact=False)
        values, indices = case.joined.run(case.outputs, dict(zip(case.inputs, case.arrays)))
    scores = np.matmul(*(x.astype(precision).astype(float) for x in (queries, table.T)))
    assert_allclose(values, np.take_along_axis(scores, indices, 1), 1e-5)


@pytest.mark.parametrize("transposed", [True, False])
def test_a_fed_table_in_stretches(monkeypatch, device, transposed):
    def build(queries, table, bias):
        return tr.top_k((scored(queries, table) if transposed else queries @ table) + bias, K)

    monkeypatch.setattr("tailrace.kernels.native.retrieval.STRETCH_BYTES", 1 << 19)
    table, queries = small(ROWS, 30), small(150, 30)
    arrays = queries, table if transposed else table.T.copy(), small(ROWS)
    case = joined(build, *arrays, device=device, precision="float16")
    for bias in (arrays[2], np.arange(ROWS, dtype=np.float32), np.full(ROWS, -np.inf, np.float32)):
        case.check(*arrays[:2], bias)


@pytest.mark.parametrize("dtype", ["float16", bfloat16], ids=["float16", "bfloat16"])
def test_a_graph_of_halves(device, dtype):
    def build(queries, table):
        return *best(queries, table), *tr.top_k(tr.cast(scored(-queries, table), "float32") / 3, K)

    case = joined(build, *(normal(n, DEPTH).astype(dtype) for n in (QUERIES, ROWS)), device=device)
    case.check(exact=False)


def test_open_sizes(where):
    build = lambda queries, table, bias: tr.top_k(scored(queries, table) + bias, K)
    case = joined(build, small(20, DEPTH), small(ROWS, DEPTH), small(ROWS), open_axes=True, **where)
    for queries, rows in [(20, ROWS), (31, 16_385), (0, ROWS), (1, ROWS), (200, 17_000), (20, K)]:
        case.check(small(queries, DEPTH), small(rows, DEPTH), small(rows))


def test_a_table_whose_size_comes_from_data(where):
    build = lambda queries, table, kept: best(queries, tr.gather(table, ops.Where(kept)[:, 0]))
    case = joined(build, *(arrays := (small(QUERIES, DEPTH), small(ROWS, DEPTH))), small(ROWS) > 0, **where)
    for count in (ROWS, 300, K):
        case.check(*arrays, np.arange(ROWS) < count)
    with pytest.raises(tr.Error, match="has only 9 entries"):
        case.check(*arrays, np.arange(ROWS) < 9)


def test_k_may_be_fed_and_may_be_large(where):
    table, queries = small(ROWS, DEPTH), small(QUERIES, DEPTH)
    build = lambda queries, k: tr.top_k(scored(queries, table), k, index_type="int64")
    case = joined(build, queries, np.array(K, np.int32), **where)
    for k in (0, 1, 9, 200, 5000):
        case.check(queries, np.array(k, np.int32))
    with pytest.raises(tr.Error, match="each row of the input has only"):
        case.check(queries, np.array(ROWS + 1, np.int32))


def test_argmax_passes_over_nans(where):
    build = lambda queries, table: [tr.argmax(scored(queries, table), -1)]
    case = joined(build, queries := small(QUERIES, DEPTH), small(ROWS, DEPTH), **where)
    for table in tables():
        case.check(queries, table)


SPELLINGS = {
    "einsum": lambda x, table: ops.Einsum([x, table], equation="btd,nd->btn"),
    "a layer": lambda x, table: ops.BiasAdd(x @ tr.transpose(table), small(ROWS)),
    "the last position": lambda x, table: scored(x, table)[:, -1] / 2,
    "a cosine's divisor": lambda x, table: (
        scored(x, table) / (tr.reduce_max(x, 2, keepdims=True) * tr.reduce_max(table, 1) + 0.5)
    ),
}


@pytest.mark.parametrize("scores", SPELLINGS.values(), ids=SPELLINGS)
def test_it_is_found_however_it_is_spelled(scores):
    joined(lambda *x: tr.top_k(scores(*x), K), small(4, 9, DEPTH), small(ROWS, DEPTH)).check()


def test_in_a_loop(where):
    def build(queries, table):
        step = lambda i, queries: (i + 1, tr.gather(table, best(queries, table)[1][:, -1]))
        return tr.while_loop(lambda i, _: i < 3, step, (0, queries))

    joined(build, small(QUERIES, DEPTH), small(ROWS, DEPTH), **where).check()


APART = {
    "the scores are fetched": lambda x: [x, *tr.top_k(x, K)],
    "the masked scores are fetched": lambda x: [y := tr.relu(x), *tr.top_k(y, K)],
    "the scores are summed": lambda x: [*tr.top_k(x, K), tr.reduce_sum(x)],
    "two selections": lambda x: [*tr.top_k(x, K), *tr.top_k(-x, K)],
    "a row's maximum is needed": lambda x: tr.top_k(x - tr.reduce_max(x, 1, keepdims=True), K),
    "rows are joined": lambda x: tr.top_k(tr.reshape(x, [2, -1]), K),
    "the scores are reversed": lambda x: tr.top_k(x[:, ::-1] + 1, K),
    "the scores meet their reverse": lambda x: tr.top_k(x[::-1] + x, K),
    "a column's largest": lambda x: [tr.argmax(x, 0)],
    "k is large": lambda x: tr.top_k(x, ROWS // 2),
}


@pytest.mark.parametrize("build", APART.values(), ids=APART)
def test_the_product_is_computed_once_and_stored(build):
    case = Case(lambda *x: build(scored(*x)), small(QUERIES, DEPTH), small(ROWS, DEPTH))
    assert "MatMulTopK" not in case.plan()


def test_scores_that_fit_the_cache_are_stored(monkeypatch):
    monkeypatch.undo()
    assert "MatMulTopK" not in Case(best, small(QUERIES, DEPTH), small(ROWS, DEPTH)).plan()


@pytest.mark.parametrize("transposed", [True, False])
def test_scratch_does_not_grow_with_the_table(monkeypatch, where, transposed):
    monkeypatch.undo()
    table = np.zeros((2_000_000, 128) if transposed else (128, 2_000_000), np.float32)  # never touched
    build = lambda *x: tr.top_k(tr.matmul(*x, transpose_b=transposed), 100)
    plan = joined(build, small(256, 128), table, **where).plan()
    assert int(re.findall(r"arena +([\d,]+)", plan)[0].replace(",", "")) <= 256_000_000


@pytest.mark.parametrize("side", GUARDS)
def test_kernels_stay_in_bounds(monkeypatch, side):
    with guard_pages(side):
        for name in ("a scale and a bias", "a transposed bias", "a mask for each beam"):
            test_elementwise_work_between({}, *FORMULAS[name])
        test_scores_that_rise_all_the_way({})
        test_open_sizes({})
        test_a_large_table_on_the_cpu(monkeypatch, None, "float32", fed=True)
