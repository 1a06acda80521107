"""The CPU's products and convolutions at half precision, on each unit, against sums of rounded operands."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tailrace as tr
from tailrace import system
from tailrace.kernels.arrays import convolution as arrays
from tailrace.kernels.cpu.llvm import Code, target
from tailrace.kernels.cpu.llvm.launch import trace
from tailrace.kernels.cpu.matmul import weights
from tailrace.kernels.cpu.matmul.convolution import conv
from tailrace.kernels.cpu.matmul.matmul import matmul
from tailrace.kernels.native.formula import Formula, Fusion, Term, cast
from tailrace.registry.dtypes import bfloat16, float16, float32, float64
from tests.support.bfloat_units import UNITS, multiplying_by
from tests.support.forks import holds_in_a_child, needs_fork
from tests.support.native_harness import GUARDS, Harness
from tests.support.products import LARGE_PRODUCTS


@pytest.fixture(params=["float16", *UNITS])
def half(request):
    with multiplying_by(request.param):
        yield float16 if request.param == "float16" else bfloat16


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, float32)


def rounded(half, *operands):
    return [x.astype(half).astype(float64) for x in operands]


def launched(kernel, half, x, w, shape, constant=True, threads=3, guard="after", stored=float32, **attrs):
    step = Harness(threads, guard, half.name)
    step.output(stored, shape)
    kernel(step, step.input(x), step.input(w, constant), **attrs)
    return step.run()[0]


def assert_sums(got, want):
    """Operands that were not rounded would be a hundred times as far out."""
    assert_allclose(got, want, rtol=0, atol=4e-6 * abs(want[np.isfinite(want)]).max())


PRODUCTS = LARGE_PRODUCTS | {
    "one of each": (1, 1, 1),
    "one whole tile": (16, 32, 32),
    "just beyond two": (33, 33, 33),
    "a tile and a row": (17, 63, 17),
    "one row, by an odd number of panels": (1, 303, 115),
    "few enough rows to widen in place": (11, 70, 40),
    "slabs of odd depth, for several tiles": (40, 1101, 75),
}


@pytest.mark.parametrize("form", ["packed", "rows", "transposed"])
def test_products(half, form):
    for (name, (m, k, n)), guard in ((case, guard) for case in PRODUCTS.items() for guard in GUARDS):
        a, b = normal(m, k), normal(n, k, 1)[..., 0].T if form == "transposed" else normal(1, k, n)[0]
        print(name)
        got = launched(matmul, half, a, b, (m, n), form == "packed", guard=guard)
        assert_sums(got, np.matmul(*rounded(half, a, b)))


@pytest.mark.parametrize("constant", [True, False])
def test_a_batch_that_is_stored_as_halves(half, constant):
    a, b = normal(2, 3, 35, 41).astype(half), np.broadcast_to(normal(3, 41, 37), (2, 3, 41, 37))
    b = b if constant else b.astype(half)
    sums = launched(matmul, half, a, b, (2, 3, 35, 37), constant)
    assert_sums(sums, np.matmul(*rounded(half, a, b)))
    assert_array_equal(launched(matmul, half, a, b, sums.shape, constant, stored=half), sums.astype(half))


@pytest.mark.parametrize("graph_of_halves", [False, True])
def test_an_epilogue_sees_the_sum_in_the_graphs_dtype(half, graph_of_halves):
    a, b, dtype = np.ones((40, 32), half), np.zeros((32, 40), float32), half if graph_of_halves else float32
    b[0], b[1] = 4096, 1
    step = Harness(2, "after", half.name)
    out = step.output(half, (40, 40))
    terms = Term("result", dtype), Term("literal", dtype, value=4096), Term("Sub", dtype, (0, 1))
    epilogue = Fusion(Formula((*terms, cast(2, half)), (3,)), (), (out,), {})
    matmul(step, step.input(a), step.input(b, constant=True), epilogue=epilogue)
    assert_array_equal(step.run()[0].astype(float32), 0 if graph_of_halves else 1)


def test_ties_round_to_even(half):
    unit = 2.0 ** (-10 if half == float16 else -7)
    ties = np.diag(np.resize(np.array([1 + unit / 2, 1 + 3 * unit / 2], float32), 32))
    want, one = np.diag(np.resize([1, 1 + 2 * unit], 32)), np.eye(32, dtype=float32)
    assert_array_equal(launched(matmul, half, ties, one, (32, 32)), want)
    assert_array_equal(launched(matmul, half, one, ties, (32, 32)), want)


def test_nan_and_infinity_keep_to_their_own_sums(half):
    a, b = normal(35, 33), normal(33, 35)
    a[3, 0], a[20, -1], b[-1, 7], b[0, -1] = np.nan, np.inf, -np.inf, np.nan
    a.view(np.uint32)[9, 9] = 0x7F800001  # a NaN whose upper half is infinity
    with np.errstate(invalid="ignore"):
        assert_sums(launched(matmul, half, a, b, (35, 35)), np.matmul(*rounded(half, a, b)))


def test_sums_depend_on_neither_the_threads_nor_the_batch(half):
    a, b = normal(200, 700), normal(700, 90)
    whole = launched(matmul, half, a, b, (200, 90), threads=1)
    for m, threads in ((200, 7), (31, 2), (1, 2)):
        assert_array_equal(launched(matmul, half, a[:m], b, (m, 90), threads=threads), whole[:m])


@pytest.mark.parametrize("transposed", [False, True])
def test_weights_take_half_the_room(half, transposed, monkeypatch):
    monkeypatch.setattr(weights, "BYTES_READ_IN_PLACE", 1 << 10)
    step, b = Harness(precision=half.name), normal(768, 64).T if transposed else normal(64, 768)
    packed = weights.arrange(step, step.input(b, constant=True), 1, half=half).buffer
    assert packed.storage.nbytes == b.nbytes // 2


CONVOLUTIONS = {
    "one for Winograd": ((2, 1, 14, 13, 35), (1, 3, 3, 35, 48), 1),
    "three channels": ((1, 1, 23, 23, 3), (1, 7, 7, 3, 20), 2),
    "groups": ((1, 1, 9, 9, 57), (1, 2, 2, 19, 51), 1),
    "windows apart": ((2, 1, 9, 9, 33), (1, 1, 1, 33, 16), 2),
    "few outputs": ((1, 1, 9, 9, 33), (1, 2, 3, 33, 2), 1),
}


@pytest.mark.parametrize("narrow", [False, True])
def test_convolutions(half, narrow):
    for name, (shape, filter_shape, stride) in CONVOLUTIONS.items():
        x, filter = normal(*shape).astype(half if narrow else float32), normal(*filter_shape)
        x[0, 0, 4, 4, 0] = np.inf
        size, before = tuple(-(-n // stride) for n in shape[1:4]), tuple(n // 2 for n in filter_shape[:3])
        geometry = {"strides": (stride,) * 3, "dilations": (1, 1, 1), "before": before, "size": size}
        with np.errstate(invalid="ignore"):
            want = arrays.conv(*rounded(half, x, filter), xp=np, **geometry)
        print(name)
        assert_sums(sums := launched(conv, half, x, filter, want.shape, guard="before", **geometry), want)
        if narrow:
            got = launched(conv, half, x, filter, want.shape, stored=half, **geometry)
            assert_array_equal(got.astype(float32), sums.astype(half).astype(float32))


@needs_fork
def test_any_thread_or_fork_may_run_a_plan_of_open_sizes(half):
    first, second = normal(48, 64), normal(64, 40)
    with tr.Graph() as graph:
        x = tr.placeholder("float32", [None, 48])
        y = tr.matmul(tr.relu(tr.matmul(x, first)), second)
    run = tr.Session(graph, threads=2, precision=half.name).function([x], [y])

    def right(rows):
        hidden = np.maximum(np.matmul(*rounded(half, a := normal(rows, 48), first)), 0)
        want = np.matmul(*rounded(half, hidden.astype(float32), second))
        # Here and there a hidden sum rounds the other way.
        return np.median(abs(run(a)[0] - want)) < 1e-4 and np.allclose(run(a)[0], want, atol=0.5)

    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(right, [1, 2, 16, 17, 33, 64, 300, 1000]))
    assert holds_in_a_child(lambda: right(1000))


def test_amx_is_not_used_without_permission(monkeypatch):
    monkeypatch.setattr(target, "has", lambda feature: True)
    monkeypatch.setattr(system, "amx_permitted", lambda: False)
    assert weights.pairs_form(bfloat16) != "amx"


SMALL_SIGNAL_STACK = """
import ctypes, numpy as np, tailrace as tr
from tailrace import system
memory = ctypes.create_string_buffer(6000)
assert ctypes.CDLL(None).sigaltstack((ctypes.c_size_t * 3)(ctypes.addressof(memory), 0, 6000), None) == 0
with tr.Graph() as graph:
    y = tr.matmul(x := tr.placeholder("float32", [64, 64]), np.ones((64, 64), np.float32))
session = tr.Session(graph, precision="bfloat16")
assert (session.run(y, {x: np.full((64, 64), 257, np.float32)}) == 64 * 256).all()
assert not system.amx_permitted()
"""


@pytest.mark.skipif(sys.platform != "linux" or not target.has("amx-bf16"), reason="no AMX")
def test_a_process_that_is_refused_amx_still_multiplies():
    subprocess.run([sys.executable, "-c", SMALL_SIGNAL_STACK], check=True)


@pytest.mark.skipif(not target.X86, reason="these are x86's")
@pytest.mark.parametrize(("unit", "instruction"), [("amx", "tdpbf16ps"), ("pairs", "vdpbf16ps")])
def test_the_instructions_compile(unit, instruction, monkeypatch):
    step, traced = Harness(precision="bfloat16"), {}
    step.output(float32, (64, 64))
    with multiplying_by(unit, emulated=False):
        matmul(step, step.input(normal(64, 64)), step.input(normal(64, 64), constant=True))
    monkeypatch.setattr(Code, "address", lambda code, kinds: traced.update({code: kinds}) or 0)
    monkeypatch.setattr(target, "has", lambda feature: True)
    (launch,) = step.items
    step.program()
    ir = trace(launch.code.body, traced[launch.code], launch.code.options)
    machine = llvm.Target.from_triple(target.TRIPLE).create_target_machine("sapphirerapids", opt=1)
    with llvm.create_context() as context, llvm.parse_assembly(ir, context) as module:
        module.verify()
        used = set(re.findall(r"^\t(\w+)", machine.emit_assembly(module), re.MULTILINE))
    assert {instruction, "vcvtne2ps2bf16"} <= used
    assert ({"ldtilecfg", "tilerelease"} <= used) == (unit == "amx")
