"""What the planner makes of a graph, as `explain` tells it. Every plan is also run against the reference."""

import gc
import json
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tailrace as tr
from tailrace.executor.constants import Constant
from tailrace.executor.profile import profile
from tailrace.executor.runtime import plan_cache
from tailrace.registry.layout import Layout

ops = tr.raw_ops
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def built(build, *arrays, fixed=False):
    with tr.Graph() as graph:
        feeds = {
            tr.placeholder(x.dtype, x.shape if fixed else [None] * x.ndim, name=f"x{i}"): x
            for i, x in enumerate(arrays)
        }
        return graph, build(*feeds), feeds


def planned(build, *arrays, fixed=True):
    graph, fetches, feeds = built(build, *arrays, fixed=fixed)
    session = tr.Session(graph)
    wanted = tr.Session(graph, compile=False).run(fetches, feeds)
    assert_allclose(session.run(fetches, feeds), wanted, rtol=1e-4, atol=1e-5, strict=True)
    return session.explain(fetches, feeds)


def layer_norm(x):
    centred = x - tr.reduce_mean(x, -1, keepdims=True)
    return centred * tr.rsqrt(tr.reduce_mean(tr.square(centred), -1, keepdims=True) + 1e-5) * normal(16)


def padded_convolution(x):
    padded = tr.pad(x, [[0, 0], [1, 2], [3, 0], [0, 0]])
    return ops.Conv2D(padded, normal(3, 3, 4, 8), strides=[1, 2, 2, 1], padding="VALID")


def split_and_rejoined(x):
    return tr.exp(tr.concat(tr.split(x, 2, axis=1), axis=1))


WORK = {
    "shapes fold": (lambda x: tr.reshape(x, [tr.shape(x)[0] * 2, -1]) + 1.0, "AddV2"),
    "a scalar is taken from its stack": (lambda x: tr.exp(tr.stack([x[0, 1], -x[0, 0]])[0]), "Exp"),
    "what gives only a shape is not run": (lambda x: x + tr.ones_like(tr.exp(x @ normal(16, 16))), "AddV2"),
    "common subexpressions merge": (lambda x: tr.exp(x) + tr.exp(x), "Exp AddV2"),
    "transposes cancel": (lambda x: tr.exp(tr.transpose(tr.transpose(x))), "Exp"),
    "slices are views": (lambda x: x[::2, 1:] * x[1::2, :-1], "Mul"),
    "a slice finds its part": (lambda x: tr.exp(tr.concat([tr.tanh(x), x], 1)[:, tr.shape(x)[1] :]), "Exp"),
    "parts side by side rejoin": (split_and_rejoined, "Exp"),
    "softmax is one loop": (tr.softmax, "ReduceRows Sub Exp ReduceRows Reciprocal Mul"),
    "so is layer norm": (layer_norm, "ReduceRows RealDiv Sub Square ReduceRows RealDiv AddV2 Rsqrt Mul Mul"),
    "epilogue": (lambda x: tr.relu(x @ normal(16, 16) + normal(16)) + x, "MatMul AddV2 Relu AddV2"),
    "an epilogue between transposes": (
        lambda x: tr.transpose(tr.relu(tr.transpose(x @ normal(16, 32)) + normal(32, 1))),
        "MatMul AddV2 Relu",
    ),
    "padding joins a convolution": (lambda x: padded_convolution(tr.reshape(x, [2, 4, 4, 4])), "Conv"),
}


@pytest.mark.parametrize(("build", "work"), WORK.values(), ids=WORK)
@pytest.mark.parametrize("fixed", [True, False], ids=["fixed", "open"])
def test_all_the_work_is_one_unit(build, work, fixed):
    steps = planned(build, normal(8, 16), fixed=fixed).split("\n\n")[1].splitlines()
    assert {re.search(r": (.*) -> ", step)[1] for step in steps} == {work}


@pytest.mark.parametrize("also_needed", [False, True])
def test_only_the_kept_rows_of_a_product_are_computed(also_needed):
    def build(x):
        scores = x @ normal(8, 32) + normal(32)
        return scores[:, -1] + (tr.reduce_max(scores) if also_needed else 0.0)

    products = re.findall(r"MatMul.* -> (float32.*\])", planned(build, normal(2, 5, 8)))
    assert products == ["float32[2, 5, 32]" if also_needed else "float32[2, 32]"]


def test_padding_that_is_not_zero_stays():
    def build(x):
        padded = tr.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]], constant_values=2.0)
        return ops.Conv2D(padded, normal(3, 3, 4, 8), strides=[1, 1, 1, 1], padding="VALID")

    assert "Put" in planned(build, normal(1, 6, 6, 4))


POOLED_PADDING = {
    "zeros after a relu": (tr.relu, 0.0, 1, ops.MaxPool, False),
    "minus infinity": (tr.negative, -np.inf, 2, ops.MaxPool, False),
    "zeros around negative numbers": (tr.negative, 0.0, 1, ops.MaxPool, True),
    "ones after a relu": (tr.relu, 1.0, 1, ops.MaxPool, True),
    "a window of nothing but padding": (tr.relu, 0.0, 3, ops.MaxPool, True),
    "a mean, which counts it": (tr.relu, 0.0, 1, ops.AvgPool, True),
}


@pytest.mark.parametrize(
    ("first", "fill", "margin", "pool", "made"), POOLED_PADDING.values(), ids=POOLED_PADDING
)
@pytest.mark.parametrize("fixed", [True, False], ids=["fixed", "open"])
def test_padding_is_made_only_if_a_pool_could_see_it(first, fill, margin, pool, made, fixed):
    def build(x):
        padded = tr.pad(first(x), [[0, 0], [margin] * 2, [margin] * 2, [0, 0]], constant_values=fill)
        return pool(padded, ksize=[1, 3, 3, 1], strides=[1, 2, 2, 1], padding="VALID")

    assert ("Put" in planned(build, normal(2, 7, 8, 4), fixed=fixed)) == made


def beam_step(cache, new, query, beams):
    keys, values = (tr.concat([cache[i], new[i]], 2) for i in range(2))
    attended = tr.matmul(tr.softmax(tr.matmul(query, keys, transpose_b=True)), values)
    by_beam = tr.reshape(tr.transpose(tr.stack([keys, values]), [1, 2, 3, 4, 0]), [2, 3, 4, 10, 8, 2])
    picked = tr.reshape(tr.gather(by_beam, beams, axis=1, batch_dims=1), [6, 4, 10, 8, 2])
    picked = tr.transpose(picked, [4, 0, 1, 2, 3])
    cache = ops.XlaDynamicUpdateSlice(
        picked[:, :, :, :-1], picked[:, :, :, -1:], tr.stack([0, 0, 0, beams[0, 0], 0])
    )
    return attended, cache


def test_a_step_of_beam_search_copies_its_cache_once():
    arrays = (
        normal(2, 6, 4, 9, 8),
        normal(2, 6, 4, 1, 8),
        normal(6, 4, 1, 8),
        np.int32([[2, 0, 0], [1, 1, 2]]),
    )
    for output in range(2):
        plan = planned(lambda *x: beam_step(*x)[output], *arrays)  # noqa: B023
        sizes = {
            work: np.prod(json.loads(shape)) for work, shape in re.findall(r": (.*) -> \w+(\[.*\])", plan)
        }
        assert not re.search(r"10, 8\]|Copy", plan)
        assert all(size < arrays[0].size / 2 for work, size in sizes.items() if work not in ("Gather", "Put"))
    graph, results, feeds = built(beam_step, *arrays[:3], np.int32([[3, 0, 0], [1, 1, 2]]))
    with pytest.raises(tr.Error, match="index 3"):
        tr.Session(graph).run(results, feeds)


REORDERS = {"in place": ((2, 5, 700), "reorder"), "short rows": ((2, 5, 3), "gather")}


@pytest.mark.parametrize(("shape", "kernel"), REORDERS.values(), ids=REORDERS)
def test_a_loop_gathers_its_cache_onto_itself(shape, kernel):
    def build(cache, beams):
        body = lambda i, cache: (i + 1, tr.gather(cache, beams[i], axis=1))
        return tr.while_loop(lambda i, _: i < 3, body, [0, cache])[1]

    beams = np.int32([[1, 0, 2, 2, 3], [4, 4, 0, 1, 2], [0, 1, 2, 3, 4]])
    assert re.search(rf"Gather.*  {kernel}$", planned(build, normal(*shape), beams), re.M)
    graph, y, feeds = built(build, normal(*shape), beams + 1)
    with pytest.raises(tr.Error, match="index 5"):
        tr.Session(graph).run(y, feeds)


@pytest.mark.parametrize(("first", "step", "counters"), [(0, 1, 1), (1, 1, 2), (0, 2, 2)])
def test_counters_that_go_alike_are_one(first, step, counters):
    def build(x):
        body = lambda i, j, y: (i + 1, j + step, y * tr.cast(i - j, "float32") + x)
        return tr.while_loop(lambda i, j, _: i < 4, body, [0, first, x])[2]

    assert len(re.findall(r"AddV2 -> int32", planned(build, normal(3)))) == counters


def recurrence(x, w):
    """Its rows change places, so it stays a loop."""
    return tr.scan(lambda h, step: tr.tanh(h[::-1] @ tr.exp(w) + step), x, tr.zeros_like(x[0]))


def test_a_loop_is_native_and_its_invariants_leave_it():
    before, inside = planned(recurrence, normal(50, 2, 8), normal(8, 8) - 3).split("loop, native")
    assert "0 islands" in before
    assert "Exp" in before
    assert "Exp" not in inside


def test_rows_are_written_in_place():
    inside = planned(recurrence, normal(50, 2, 8), normal(8, 8) - 3).split("loop, native")[1]
    assert re.findall(r": (\w+) -> float32\[50, 2, 8\]", inside) == ["Put"]


def test_a_tensor_array_in_a_loop_needs_no_python():
    def build(x):
        handle, flow = ops.TensorArrayV3(tr.shape(x)[0], dtype="float32", identical_element_shapes=True)
        write = lambda i, flow: (i + 1, ops.TensorArrayWriteV3(handle, i, x[i] * 2.0, flow))
        _, flow = tr.while_loop(lambda i, _: i < tr.shape(x)[0], write, [0, flow])
        return ops.TensorArrayGatherV3(handle, tr.range(tr.shape(x)[0]), flow, dtype="float32")

    assert "0 islands" in planned(build, normal(5, 3))


def test_what_can_fail_stays_inside_a_loop_that_never_runs(session):
    def build(x, index, iterations):
        return tr.while_loop(lambda i, _: i < iterations, lambda i, y: (i + 1, y + x[index]), [0, 0.0])[1]

    graph, total, feeds = built(build, normal(3), np.array(7, np.int32), np.array(0, np.int32))
    assert session(graph).run(total, feeds) == 0


def test_an_error_found_while_planning_waits_for_its_branch(session):
    def build(x, n):
        return tr.cond(n > 0, lambda: tr.reduce_sum(tr.top_k(x, 5)[0]), lambda: tr.reduce_sum(x))

    graph, total, feeds = built(build, np.float32([1, 2]), np.array(0, np.int32))
    opened = session(graph)
    assert opened.run(total, feeds) == 3
    with pytest.raises(tr.ShapeError, match=r"k=5.*\n  node +\S*TopKV2"):
        opened.run(total, {"x0": [1, 2], "x1": 1})
    assert opened.run(total, feeds) == 3


CHANGING = {
    "an offset": lambda x, i: x[i] * 2.0,
    "a shape from the data": lambda x, i: tr.exp(tr.reduce_sum(ops.Unique(tr.maximum(x, x[i]))[0])),
}


@pytest.mark.parametrize("build", CHANGING.values(), ids=CHANGING)
def test_one_plan_serves(plans_made, build):
    graph, y, _ = built(build, x := normal(6), np.array(0, np.int32))
    session, reference = tr.Session(graph), tr.Session(graph, compile=False)
    for i in range(6):
        assert_allclose(session.run(y, {"x0": x, "x1": i}), reference.run(y, {"x0": x, "x1": i}), rtol=1e-5)
    assert len(plans_made) == 1


def test_deeply_nested_loops_whose_shapes_change():
    """Each level would double the work of planning."""

    def nest(x, depth):
        body = lambda i, y: (i + 1, nest(tr.concat([y[:1], y[:1]], 0)[: i + 1], depth - 1))
        return (
            tr.while_loop(lambda i, _: i < 1, body, [0, x], shape_invariants=[[], [None]])[1] if depth else -x
        )

    graph, y, feeds = built(lambda x: nest(tr.ensure_shape(x, [3]), 20), np.float32([1, 2, 3]))
    assert tr.Session(graph).run(y, feeds) == [-1]


def test_a_bool_may_be_any_byte(session):
    graph, y, _ = built(
        lambda x: tr.cond(tr.reshape(x, [100])[7], lambda: 1.0, lambda: 2.0), np.zeros(100, bool)
    )
    assert session(graph).run(y, {"x0": np.full(100, 200, np.uint8).view(bool)}) == 1


def test_floats_that_decide_a_shape_are_computed_after_all():
    def build(x, scale):
        count = tr.cast(tr.reduce_sum(tr.exp(scale) * 2.0), "int32")
        return tr.zeros_like(tr.tanh(x[:count]))

    assert "Exp" in planned(build, normal(9), np.zeros(3, np.float32))


def test_an_island_says_why_it_is_cut():
    text = planned(lambda x: tr.exp(ops.MatrixDeterminant(x)), normal(3, 3))
    assert "MatrixDeterminant, cut because it has no native kernel" in text


def test_a_loop_whose_shapes_grow(plans_made):
    def build(x):
        grow = lambda i, y: (i + 1, tr.concat([y, x * tr.cast(i, "float32")], 0))
        return tr.while_loop(lambda i, _: i < 20, grow, [0, x], shape_invariants=[[], [None]])[1]

    assert "loop, native" in planned(build, normal(3))
    assert len(plans_made) == 1


def test_the_network_after_text_is_planned_once(plans_made):
    table = normal(32, 8)

    def build(text):
        _, words, _ = ops.StringSplitV2(text, " ")
        vectors = tr.gather(table, ops.StringToHashBucketFast(words, num_buckets=32))
        return tr.scan(lambda h, step: tr.tanh(h + step), vectors)

    graph, states, _ = built(build, np.array([b""], object))
    session, reference = tr.Session(graph), tr.Session(graph, compile=False)
    for text in ("one two", "a b c", "three four"):
        assert_allclose(session.run(states, {"x0": [text]}), reference.run(states, {"x0": [text]}), atol=1e-6)
    assert len(plans_made) == 1


def test_the_cache_drops_the_least_recently_used_plan(monkeypatch, plans_made):
    monkeypatch.setattr(plan_cache, "PLAN_CACHE_SIZE", 3)
    graph, y, _ = built(tr.exp, normal(1))
    session = tr.Session(graph)
    for size, plans in [(1, 1), (10, 2), (40, 3), (1, 3), (200, 4), (1, 4), (40, 4), (10, 5)]:
        session.run(y, {"x0": normal(size)})
        assert len(plans_made) == plans


def test_a_forgotten_plan_lets_go_of_its_constants(monkeypatch):
    monkeypatch.setattr(plan_cache, "PLAN_CACHE_SIZE", 1)
    with tr.Graph() as graph:
        y = tr.placeholder("float32", name="x")
        y += tr.exp(tr.constant(normal(9, 123))[: tr.rank(y)])
    session = tr.Session(graph)
    for rank in range(2, 7):
        session.run(y, {"x": np.zeros([1] * rank, np.float32)})
    gc.collect()
    alive = [x.value.shape for x in gc.get_objects() if isinstance(x, Constant)]
    assert [rows for rows in range(2, 7) if (rows, 123) in alive] == [6]


def test_the_arena_reuses_memory():
    def build(x):
        for _ in range(20):
            x = tr.cumsum(x, 1) * 0.01
        return x

    arena = re.search(r"arena +([\d,]+)", planned(build, x := normal(64, 64)))[1]
    assert int(arena.replace(",", "")) <= 3 * x.nbytes


def test_a_name_cannot_steer_the_terminal():
    assert "\x1b" not in planned(lambda x: tr.exp(x, name="\x1b[2J"), normal(2))


def test_a_profile_has_an_event_for_each_iteration():
    graph, states, feeds = built(recurrence, normal(7, 2, 8), normal(8, 8))
    assert sum("MatMul" in event.work for event in profile(tr.Session(graph), states, feeds)) == 7


@pytest.mark.parametrize("seed", range(5))
def test_composed_layouts_pick_the_same_elements(seed):
    rng = np.random.default_rng(seed)

    def random_view(shape):
        layout = Layout.dense(shape).transpose(rng.permutation(len(shape)).tolist())
        axis = int(rng.integers(len(shape)))
        n = layout.shape[axis]
        return [
            layout,
            layout.window(axis, n - 1, n, -1),
            layout.window(axis, n // 3, (n + 2) // 3, 2 if n > 3 else 1),
        ][rng.integers(3)]

    def places(layout):
        return layout.offset + np.tensordot(layout.strides, np.indices(layout.shape), 1)

    composed = 0
    for _ in range(200):
        inner = random_view(rng.choice([1, 2, 4, 6], 3).tolist())
        first = int(rng.choice([n for n in (1, 2, 3, 4) if inner.size % n == 0]))
        outer = random_view([inner.shape, (first, inner.size // first)][rng.integers(2)])
        if (both := inner.compose(outer)) is not None:
            assert_array_equal(places(both), places(inner).ravel()[places(outer)])
            composed += 1
    assert composed > 100
