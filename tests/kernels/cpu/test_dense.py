"""The CPU's products, convolutions, pools and suppression, against their array kernels."""

import gc
import math
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import tailrace as tr
from tailrace.kernels.arrays import convolution as arrays
from tailrace.kernels.arrays.nms import suppress as array_suppress
from tailrace.kernels.cpu.matmul import weights
from tailrace.kernels.cpu.matmul.convolution import conv
from tailrace.kernels.cpu.matmul.matmul import matmul
from tailrace.kernels.cpu.nms import suppress
from tailrace.kernels.cpu.windows import depthwise, pool
from tailrace.kernels.native.formula import Formula, Fusion, Term
from tailrace.registry.dtypes import bfloat16, float16, float32, float64, int8, int32, uint8
from tests.support.native_harness import GUARDS, Harness, quick, views
from tests.support.products import LARGE_PRODUCTS

# Operands are small integers, so that every order of adding gives the same sum.
dtypes = st.sampled_from([float32] * 5 + [float64, float16, bfloat16])
guards, threads = st.sampled_from(GUARDS), st.sampled_from([1, 2, 5])


def integers(shape, dtype=float32):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


@st.composite
def integer_views(draw, shape, dtype):
    x = draw(views(shape, dtype))
    owner = x.base if x.base.base is None else x.base.base
    owner[...] = np.rint(owner.astype(float32))
    return x


def launched(kernel, want, inputs, threads=2, guard="after", constant=False, **attrs):
    """The result, less the numbers that an epilogue adds: each must be added exactly once."""
    step, dtype = Harness(threads, guard), want.dtype
    out, bias = step.output(dtype, want.shape), np.broadcast_to(integers(want.shape[-1:], dtype), want.shape)
    terms = Term("result", dtype), Term("load", dtype, value=0), Term("AddV2", dtype, (0, 1))
    epilogue = Fusion(Formula(terms, (2,)), (step.input(bias),), (out,), {})
    buffers = [step.input(x, constant and i == 1) for i, x in enumerate(inputs)]
    assert kernel(step, *buffers, epilogue=epilogue, **attrs) is None
    return step.run()[0].astype(float64), (want + bias).astype(float64), [str(x.code) for x in step.items]


def check(kernel, want, *inputs, **options):
    assert_array_equal(*launched(kernel, want, inputs, **options)[:2])


def product(a, b):
    return (a.astype(float64) @ b.astype(float64)).astype(a.dtype)


@quick
@given(st.data(), dtypes, st.booleans(), threads, guards)
def test_products_of_views(data, dtype, constant, threads, guard):
    batch = data.draw(st.sampled_from([(), (), (3,), (2, 1, 3)]))
    m, k, n = (data.draw(st.sampled_from([1, 2, 3, 7, 8, 13, 16, 33, 70])) for _ in range(3))
    a, b = (data.draw(integer_views((*batch, *shape), dtype)) for shape in ((m, k), (k, n)))
    check(matmul, product(a, b), a, b, threads=threads, guard=guard, constant=constant)


@pytest.mark.parametrize("form", ["packed", "rows", "transposed"])
@pytest.mark.parametrize(("m", "k", "n"), LARGE_PRODUCTS.values(), ids=LARGE_PRODUCTS)
def test_large_products(m, k, n, form):
    a, b = integers((m, k)), integers((n, k)).T if form == "transposed" else integers((k, n))
    check(matmul, product(a, b), a, b, constant=form == "packed", threads=3)


@pytest.mark.parametrize("m", [1, 8, 50])
def test_a_large_transposed_constant_is_not_copied(monkeypatch, m):
    monkeypatch.setattr(weights, "BYTES_READ_IN_PLACE", 1 << 10)
    monkeypatch.setattr(weights, "COLUMNS_PER_DEPTH", 1)
    monkeypatch.delattr(Harness, "packed")
    a, b = integers((m, 100)), integers((301, 100)).T * 257
    check(matmul, product(a, b), a, b, constant=True)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("last", "stored"), [(1, bfloat16), (257, float32)])
def test_weights_are_narrowed_only_if_none_changes(monkeypatch, transposed, last, stored):
    monkeypatch.setattr(weights, "BYTES_READ_IN_PLACE", 1 << 10)
    monkeypatch.setattr(weights, "COLUMNS_PER_DEPTH", 1)
    a, b = integers((3, 301)), integers((403, 301)).T if transposed else integers((301, 403))
    b[-1, -1] = last
    step = Harness()
    assert weights.arrange(step, step.input(b, constant=True), len(a)).buffer.dtype == stored
    check(matmul, product(a, b), a, b, constant=True)


def test_sums_depend_on_neither_the_threads_nor_the_batch():
    a, b = (np.random.default_rng(0).random(shape, float32) for shape in ((200, 700), (700, 90)))
    whole, *others = (
        launched(matmul, product(a[:m], b), (a[:m], b), threads, constant=True)[0]
        for m, threads in ((200, 1), (200, 7), (31, 2), (1, 2))
    )
    for part in others:
        assert_array_equal(part, whole[: len(part)])


def geometry_of(extents, taps, strides=(1, 1, 1), dilations=(1, 1, 1), pads=None):
    reach = [(k - 1) * d + 1 for k, d in zip(taps, dilations)]
    pads = pads or [((r - 1) // 2, r // 2) for r in reach]
    size = tuple(max(1, (n + sum(pad) - r) // s + 1) for n, pad, r, s in zip(extents, pads, reach, strides))
    return {"strides": strides, "dilations": dilations, "before": tuple(pad[0] for pad in pads), "size": size}


@st.composite
def sweeps(draw, dilated=True):
    """The input's batch and extents, the taps, and the attributes."""

    def three(*choices):
        return tuple(draw(st.sampled_from(choices)) for _ in range(3))

    flat = draw(st.integers(0, 2))
    extents, taps = ((1,) * flat + sides[flat:] for sides in (three(1, 2, 5, 11), three(1, 2, 3, 3, 9)))
    dilations = three(1, 1, 1, 3) if dilated else (1, 1, 1)
    pads = [(draw(st.integers(0, k - 1)), draw(st.integers(0, k - 1))) for k in taps]
    return (
        (draw(st.integers(1, 3)), *extents),
        taps,
        geometry_of(extents, taps, three(1, 1, 2, 4), dilations, pads),
    )


@quick
@given(st.data(), sweeps(), dtypes, st.booleans(), threads, guards)
def test_convolutions(data, sweep, dtype, constant, threads, guard):
    (shape, taps, geometry), groups = sweep, data.draw(st.sampled_from([1, 1, 3]))
    channels, outputs = data.draw(st.sampled_from([1, 3, 19])), data.draw(st.sampled_from([1, 7, 35]))
    x = data.draw(integer_views((*shape, groups * channels), dtype))
    filter = data.draw(integer_views((*taps, channels, groups * outputs), dtype))
    want = arrays.conv(x, filter, xp=np, **geometry)
    check(conv, want, x, filter, threads=threads, guard=guard, constant=constant, **geometry)


def test_a_line_longer_than_a_block():
    x, filter = integers((2, 1, 2, 999, 2)), integers((1, 2, 40, 2, 5))
    geometry = geometry_of(x.shape[1:4], filter.shape[:3], strides=(1, 1, 2))
    check(conv, arrays.conv(x, filter, xp=np, **geometry), x, filter, constant=True, **geometry)


WINOGRAD = {
    "an image": ((2, 1, 30, 27, 32), (1, 3, 3), 48, None),
    "no padding, and channels that fill no vector": ((1, 1, 21, 26, 43), (1, 3, 3), 32, [(0, 0)] * 3),
    "wide padding": ((1, 1, 14, 14, 32), (1, 3, 3), 32, [(0, 0), (7, 0), (2, 9)]),
    "small images, in several turns": ((9, 1, 7, 7, 128), (1, 3, 3), 272, None),
    "a volume": ((2, 11, 9, 14, 16), (3, 3, 3), 16, None),
    "planes that do not mix": ((1, 3, 16, 16, 32), (1, 3, 3), 32, None),
    "a signal": ((3, 1, 1, 301, 64), (1, 1, 3), 64, None),
    "a column": ((1, 1, 150, 2, 64), (1, 3, 1), 64, None),
}


@pytest.mark.parametrize("guard", GUARDS)
@pytest.mark.parametrize(("shape", "taps", "outputs", "pads"), WINOGRAD.values(), ids=WINOGRAD)
def test_winograd(shape, taps, outputs, pads, guard):
    x, filter = integers(shape), integers((*taps, shape[4], outputs))
    geometry = geometry_of(shape[1:4], taps, pads=pads)
    exact = arrays.conv(x, filter, xp=np, **geometry)
    got, want, codes = launched(conv, exact, (x, filter), 1, guard, True, **geometry)
    assert codes == ["winograd"]
    assert_allclose(got, want, rtol=0, atol=5e-6 * abs(want).max())
    assert_array_equal(launched(conv, exact, (x, filter), 6, guard, True, **geometry)[0], got)


@pytest.mark.parametrize(("shape", "taps", "outputs", "pads"), WINOGRAD.values(), ids=WINOGRAD)
def test_winograd_keeps_nan_and_infinity_to_their_own_windows(shape, taps, outputs, pads):
    x, filter = integers(shape), integers((*taps, shape[4], outputs))
    x.flat[np.random.default_rng(0).integers(0, x.size, 6)] = [np.nan, np.inf, -np.inf] * 2
    geometry = geometry_of(shape[1:4], taps, pads=pads)
    with np.errstate(invalid="ignore"):
        exact = arrays.conv(x, filter, xp=np, **geometry)
    got, want, _ = launched(conv, exact, (x, filter), constant=True, **geometry)
    assert_allclose(got, want, rtol=0, atol=5e-6 * abs(want[np.isfinite(want)]).max())


@quick
@given(st.data(), sweeps(), dtypes, st.sampled_from([1, 21, 21, 600]), threads, guards)
def test_depthwise_convolutions(data, sweep, dtype, channels, threads, guard):
    shape, taps, geometry = sweep
    x, filter = (data.draw(integer_views((*sides, channels), dtype)) for sides in (shape, taps))
    want = arrays.depthwise_conv(x, filter, xp=np, **geometry)
    check(depthwise, want, x, filter, threads=threads, guard=guard, **geometry)


@pytest.mark.parametrize(("side", "stride"), [(3, 1), (3, 2), (5, 2), (7, 3)])
def test_a_depthwise_line_in_several_runs(side, stride):
    x, filter = integers((1, 1, 9, 301, 130)), integers((1, side, side, 130))
    geometry = geometry_of(x.shape[1:4], filter.shape[:3], strides=(1, stride, stride))
    check(depthwise, arrays.depthwise_conv(x, filter, xp=np, **geometry), x, filter, **geometry)


POOLS = [
    ("Max", float32),
    ("Mean", float32),
    ("Max", int8),
    ("Max", uint8),
    ("Mean", float64),
    ("Max", float16),
]


@quick
@given(st.data(), sweeps(dilated=False), st.sampled_from(POOLS), st.sampled_from([3, 40]), guards)
def test_pools(data, sweep, pooling, channels, guard):
    (shape, window, geometry), (kind, dtype) = sweep, pooling
    attrs = {"kind": kind, "window": window} | {
        name: geometry[name] for name in ("strides", "before", "size")
    }
    x = data.draw(integer_views((*shape, channels), float32)).astype(int32).astype(dtype)
    check(pool, arrays.pool(x, xp=np, **attrs), x, guard=guard, **attrs)


def test_a_maximum_keeps_nan():
    x = np.array([1, np.nan, 2, -np.inf, -np.inf], float32).reshape(1, 1, 1, 5, 1)
    attrs = {"kind": "Max", "window": (1, 1, 2), "strides": (1, 1, 1), "before": (0, 0, 0), "size": (1, 1, 4)}
    check(pool, np.array([np.nan, np.nan, 2, -np.inf], float32).reshape(1, 1, 1, 4, 1), x, **attrs)


def test_a_window_beyond_native_arithmetic_is_declined():
    step = Harness()
    step.output(float32, (1, 1, 1, 1, 1))
    x = step.input(integers((1, 1, 1, 3, 1)))
    geometry = {"strides": (1, 1, 2**62), "dilations": (1, 1, 1), "before": (0, 0, 0), "size": (1, 1, 1)}
    assert conv(step, x, step.input(integers((1, 1, 2, 1, 1))), **geometry) is NotImplemented


@quick
@given(st.data(), st.integers(1, 300), st.booleans(), st.sampled_from([0, 0.25, 0.5, 1]), guards)
def test_suppression(data, n, shared, iou, guard):
    boxes, scores = integers((2, n, 1 if shared else 3, 4)), integers((2, n, 3)).transpose(0, 2, 1)
    for x in (boxes, scores):
        for special in (np.nan, np.inf, -np.inf, -0.0):
            x.flat[data.draw(st.integers(0, x.size - 1))] = special
    least = data.draw(st.sampled_from([-math.inf, -1, 2.5]))
    attrs = {"limit": data.draw(st.integers(1, n)), "iou_threshold": iou, "score_threshold": least}
    with np.errstate(invalid="ignore"):
        wanted = array_suppress(boxes, scores, **attrs)
    step = Harness(2, guard)
    for want in wanted:
        step.output(int32, want.shape)
    suppress(step, step.input(boxes), step.input(scores), **attrs)
    for got, want in zip(step.run(), wanted):
        assert_array_equal(got, want)


def test_a_session_packs_weights_once_whatever_the_batch(monkeypatch):
    packed, pack = [], weights.pack_panels
    monkeypatch.setattr(weights, "pack_panels", lambda *arguments: packed.append(1) or pack(*arguments))
    b = integers((3, 40, 48))
    with tr.Graph() as graph:
        a = tr.placeholder("float32", [None, 3, None, 40])
        c = tr.matmul(a, tr.constant(b))
    session = tr.Session(graph)
    for batch, length in ((1, 1), (1, 9), (4, 200)):
        x = integers((batch, 3, length, 40))
        assert_array_equal(session.run(c, {a: x}), x @ b)
    assert len(packed) == 1


def test_packed_weights_go_with_their_session(monkeypatch):
    blocks, pack = [], weights.pack_panels

    def spy(*arguments):
        packed = pack(*arguments)
        blocks.append(weakref.ref(packed.base))
        return packed

    monkeypatch.setattr(weights, "pack_panels", spy)
    with tr.Graph() as graph:
        a = tr.placeholder("float32", [8, 256])
        c = tr.matmul(a, tr.constant(integers((256, 256)) / 3))
    sessions = [tr.Session(graph) for _ in range(2)]
    for session in sessions:
        session.run(c, {a: integers((8, 256))})
    sessions[0].close()
    gc.collect()
    assert [block() is None for block in blocks] == [True, False]
