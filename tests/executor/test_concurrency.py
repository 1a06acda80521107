"""A session in a server: threads, processes, runaway loops, and memory."""

import gc
import multiprocessing
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tailrace as tr
from tailrace.executor.runtime import plan_cache
from tests.conformance import check
from tests.conformance.test_conformance import sample
from tests.support.guard_pages import GUARDS, guard_pages

WEIGHTS = np.random.default_rng(0).standard_normal((64, 64), np.float32) / 8


def model():
    """It has a product, a loop and an island."""
    with tr.Graph() as graph:
        x = tr.placeholder("float32", [None, 64], name="x")
        _, h = tr.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, tr.tanh(h @ WEIGHTS)), [0, x])
        tr.identity(h, name="native")
        tr.add(h, tr.cast(tr.size(tr.where(x > 0.0)), "float32"), name="y")
    return graph


def batch(rows, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, 64), np.float32)


def expected(x):
    return np.tanh(np.tanh(np.tanh(x @ WEIGHTS) @ WEIGHTS) @ WEIGHTS) + 2 * (x > 0).sum()


def answers_rightly(session, rows=300, seed=0):
    x = batch(rows, seed)
    assert_allclose(session.run("y", {"x": x}), expected(x), rtol=1e-5, atol=1e-4)
    return True


def test_many_threads_share_a_session(session):
    opened = session(model())
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda n: answers_rightly(opened, [1, 7, 300, 2000][n % 4], n), range(24)))


def test_many_threads_get_the_bits_that_one_gets(session):
    shared, batches = session(model(), threads=2), [batch(rows) for rows in (2, 40, 600)] * 10
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: shared.run("native", {"x": x}), batches))
    for x, result in zip(batches, results):
        assert_array_equal(result, shared.run("native", {"x": x}))


def test_updates_from_many_threads_all_count(session):
    with tr.Graph() as graph:
        count = tr.Variable(0)
        step, total = count.assign_add(1), count.read_value()
    opened = session(graph)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: opened.run(step), range(200)))
    assert opened.run(total) == 200


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_used_session_works_in_a_child(method):
    session = tr.Session(model(), threads=2)
    answers_rightly(session, 2000)
    child = multiprocessing.get_context(method).Process(target=answers_rightly, args=(session, 2000))
    child.start()
    child.join(120)
    assert child.exitcode == 0
    answers_rightly(session, 2000)


def test_a_pickled_session_keeps_its_variables(session):
    with tr.Graph() as graph:
        count = tr.Variable(5)
        count.assign_add(1, name="step")
    opened = session(graph)
    opened.run("step")
    assert pickle.loads(pickle.dumps(opened)).run("step") == opened.run("step") == 7


def endless(with_island):
    def body(i, y):
        extra = tr.cast(tr.size(tr.raw_ops.Unique(y)[0]), "float32") if with_island else 1.0
        return i + 1, y + extra * 0.0

    with tr.Graph() as graph:
        limit = tr.placeholder("int64", [], name="limit")
        iterations, y = tr.while_loop(lambda i, _: i < limit, body, [np.int64(0), tr.ones([4])])
        tr.add(tr.cast(iterations, "float32"), y[0], name="y")
    return graph


@pytest.mark.parametrize("with_island", [False, True])
def test_a_timeout_stops_an_endless_loop(session, with_island):
    opened = session(endless(with_island))
    for _ in range(2):
        assert opened.run("y", {"limit": 3}) == 4
        with pytest.raises(tr.Timeout):
            opened.run("y", {"limit": 2**62}, timeout=0.05)


def test_ctrl_c_stops_an_endless_loop(session, ctrl_c):
    opened = session(endless(False))
    assert opened.run("y", {"limit": 3}) == 4
    ctrl_c()
    with pytest.raises(KeyboardInterrupt):
        opened.run("y", {"limit": 2**62})
    assert opened.run("y", {"limit": 5}) == 6


def test_the_run_after_an_error_is_right(session):
    with tr.Graph() as graph:
        index = tr.placeholder("int32", [2])
        y = tr.gather(tr.constant([1.0, 2.0, 3.0]), index, name="pick") * 2.0
    opened = session(graph)
    for _ in range(2):
        with pytest.raises(tr.Error, match=r"9.*\n  node +pick"):
            opened.run(y, {index: [0, 9]})
        assert_array_equal(opened.run(y, {index: [2, 0]}), [6, 2])


HUGE = {
    "a constant shape": lambda n: tr.fill([10**6, 10**6], 1.0),
    "a fed shape": lambda n: tr.reduce_sum(tr.range(n * n)),
    "a product": lambda n: tr.ones([n, 1]) @ tr.ones([1, n]),
    "a size past 64 bits": lambda n: tr.tile(tr.ones([1, 1, 1, 1]), tr.stack([n] * 4)),
}


@pytest.mark.parametrize("build", HUGE.values(), ids=HUGE)
def test_too_much_memory_is_refused(session, build):
    with tr.Graph() as graph:
        n = tr.placeholder("int64", [])
        y = build(n)
    with pytest.raises((tr.LimitError, tr.ShapeError)):
        session(graph).run(y, {n: 10**6})


def test_max_memory(session):
    opened = session(model(), max_memory=100_000)
    with pytest.raises(tr.LimitError, match="max_memory is 100,000"):
        opened.run("y", {"x": batch(1000)})
    answers_rightly(opened, 10)


def growth(work, rounds):
    """In bytes, over the second half of the rounds."""
    tracemalloc.start()
    try:
        sizes = []
        for half in (range(rounds // 2), range(rounds // 2, rounds)):
            for number in half:
                work(number)
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
        return sizes[1] - sizes[0]
    finally:
        tracemalloc.stop()


def test_memory_levels_off_over_runs():
    session, feeds = tr.Session(model()), {"x": batch(2)}
    session.run("y", feeds)
    assert growth(lambda _: session.run("y", feeds), 600) < 20_000


def test_old_plans_go_without_the_cycle_collector(monkeypatch, plans_made):
    monkeypatch.setattr(plan_cache, "PLAN_CACHE_SIZE", 2)
    session = tr.Session(model())
    gc.disable()
    try:
        for rows in (1, 10, 40, 200, 600):
            session.run("y", {"x": batch(rows)})
        assert [plan() is not None for plan in plans_made] == [False] * 3 + [True] * 2
    finally:
        gc.enable()


def test_closing_frees_the_arena_and_the_packed_weights():
    weights = np.ones((1024, 1024), np.float32)
    with tr.Graph() as graph:
        x = tr.placeholder("float32", [None, 1024])
        y = tr.reduce_sum(x @ weights @ weights)
    feeds = {x: np.ones((1024, 1024), np.float32)}
    tr.Session(graph).run(y, feeds)  # whatever is compiled stays
    gc.collect()
    tracemalloc.start()
    session = tr.Session(graph)
    session.run(y, feeds)
    held = tracemalloc.get_traced_memory()[0]
    session.close()
    left = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert left < weights.nbytes / 4 < weights.nbytes < held


@pytest.mark.parametrize("side", GUARDS)
def test_plans_stay_within_their_buffers(side):
    with guard_pages(side) as counts:
        for case in sample():
            check.check(case)
    assert counts["buffers"]
