"""Loops, errors, streams and memory on the GPU."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tailrace as tr
from tests.support import gpu_loops

gpu = pytest.mark.gpu
sizes = pytest.mark.parametrize("size", [1, 700, 100000], ids=["scalar", "one kernel", "many kernels"])
FOREVER = np.int64(2**62)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture(params=[True, False], ids=["graph", "old driver"])
def steering(request, monkeypatch):
    from tailrace.kernels.gpu.device import GpuDevice

    card = GpuDevice().card
    monkeypatch.setattr(card, "conditional_nodes", card.conditional_nodes and request.param)


def prepared(build, *arrays, **options):
    """`session.run` and the lean call, for feeds like these."""
    with tr.Graph() as graph:
        inputs = [tr.placeholder(x.dtype, x.shape) for x in arrays]
        output = build(*inputs)
    session = tr.Session(graph, "gpu", **options)
    run = lambda *feeds, **options: session.run(output, dict(zip(inputs, feeds)), **options)
    return run, session.function(inputs, [output])


def test_without_cupy_the_message_says_what_to_install():
    code = "import sys; sys.modules['cupy'] = None; import tailrace as tr; tr.Session(tr.Graph(), 'gpu')"
    last = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.splitlines()[
        -1
    ]
    assert "DeviceError" in last and "tailrace[gpu-cuda13]" in last


def test_a_gpu_that_is_not_there():
    with pytest.raises(tr.DeviceError):
        tr.Session(tr.Graph(), "gpu:99")


@gpu
@sizes
def test_branches_in_a_loop(steering, size):
    x = np.arange(size)
    run, _ = prepared(gpu_loops.stepping, x, FOREVER)
    for limit in np.int64([0, 50, 3]):
        assert_array_equal(run(x, limit), gpu_loops.stepped(x, limit))


@gpu
@sizes
def test_loops_in_a_loop(steering, size):
    x = np.arange(size)
    assert_array_equal(prepared(gpu_loops.nested, x, FOREVER)[0](x, np.int64(6)), x + 20)


@gpu
@pytest.mark.parametrize(("batch", "width"), [(3, 7), (8, 64), (64, 128), (300, 300)])
def test_products_in_a_loop_follow_the_feeds_addresses(steering, cupy, batch, width):
    rng = np.random.default_rng(0)
    sets = [(rng.random((5, batch, width), "f4"), rng.random((width, width), "f4")) for _ in range(3)]
    _, call = prepared(gpu_loops.recurrent, *sets[0])
    uploaded = [[cupy.asarray(x) for x in feeds] for feeds in sets]
    for feeds, (result,) in zip(sets, [call(*feeds) for feeds in uploaded]):
        assert_allclose(result.get(), gpu_loops.recurred(*feeds), 1e-4)


@gpu
@sizes
def test_an_endless_loop_can_be_stopped(steering, size, ctrl_c):
    x = np.arange(size)
    run, call = prepared(gpu_loops.stepping, x, FOREVER)
    want = run(x, np.int64(20))
    with pytest.raises(tr.Timeout):
        run(x, FOREVER, timeout=0.1)
    assert_array_equal(run(x, np.int64(20)), want)
    with pytest.raises(KeyboardInterrupt):
        ctrl_c()
        call(x, FOREVER)
    assert_array_equal(run(x, np.int64(20)), want)


@gpu
@sizes
def test_a_bad_index_ends_a_loop_and_its_own_call(steering, size):
    x, table = np.zeros(size, "int32"), np.int32([1, 2, 9])
    run, call = prepared(gpu_loops.chasing, x, table)
    with pytest.raises(tr.Error, match=r"(?s)index 9 is not in \[0, 3\).*Gather"):
        call(x, table)
    assert_array_equal(run(x, np.int32([1, 2, -1])), x - 1)


@gpu
def test_a_scalar_feed_keeps_the_sign_of_its_zero():
    assert np.signbit(prepared(tr.identity, zero := np.array(-0.0))[0](zero))


@gpu
def test_threads_on_their_own_streams(cupy):
    x = np.arange(1 << 20, dtype="float32")
    _, call = prepared(lambda x: tr.cumsum(tr.reverse(tr.cumsum(x * 0 + 1), [0]) * 0)[::-1] + x, x)

    def work(number):
        with cupy.cuda.Stream(non_blocking=True):
            return all(bool((call(fed := cupy.asarray(x) + number)[0] == fed).all()) for _ in range(20))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8)))


@gpu
def test_pytorch_arrays_are_borrowed_in_the_order_of_their_stream(cupy):
    torch = pytest.importorskip("torch")
    from tailrace.kernels.gpu.device import GpuDevice

    _, call = prepared(lambda x: x + 1, np.zeros(1 << 24, "float32"))
    with torch.cuda.stream(torch.cuda.Stream()):
        for number in range(5):
            x = torch.zeros(1 << 24, device="cuda")
            torch.cuda._sleep(10**7)
            assert GpuDevice().upload(x.add_(number)).data.ptr == x.data_ptr()
            (result,) = call(x)
            del x
            torch.full((1 << 24,), -9.0, device="cuda")  # where x was, if PyTorch has had it back
            assert (torch.from_dlpack(result) == number + 1).all()
    assert (
        prepared(tr.negative, np.zeros((3, 2), "int64"))[0](torch.arange(6).view(2, 3).cuda().T)[2, 0] == -2
    )


@gpu
def test_the_session_works_after_running_out_of_memory(cupy):
    run, _ = prepared(lambda n: tr.cumsum(tr.fill([n, 1024], 1.0))[-1], FOREVER, max_memory=2**50)
    with pytest.raises(tr.LimitError, match="out of memory"):
        run(np.int64(2**38))
    assert_array_equal(run(np.int64(3)), np.full(1024, 3))


def report_failure(call, x, answers):
    try:
        answers.put(str(call(x)))
    except tr.Error as error:
        answers.put(str(error))


@gpu
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_to_use_spawn(cupy):
    _, call = prepared(tr.exp, np.zeros(4))
    call(x := cupy.zeros(4))
    context = multiprocessing.get_context("fork")
    child = context.Process(target=report_failure, args=(call, x, answers := context.Queue()))
    child.start()
    assert "spawn" in answers.get(timeout=60)
    child.join()
    assert call(x)[0].tolist() == [1] * 4
