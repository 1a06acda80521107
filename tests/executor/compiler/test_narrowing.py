"""Which tensors a session of half precision stores narrow, and that the rest keep every bit."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tailrace as tr
from tailrace import raw_ops as ops
from tailrace.kernels.cpu.device import CpuDevice
from tests.support.gpu_harness import AbsentGpu

rng = np.random.default_rng(0)
W = [rng.standard_normal((64, 64), np.float32) / 8 for _ in range(4)]
FILTER = rng.standard_normal((3, 3, 16, 16), np.float32) / 12
X = rng.standard_normal((96, 64), np.float32)


def norm(x):
    return x * tr.rsqrt(tr.reduce_mean(x * x, -1, keepdims=True) + 1e-6)


def skip_connection(x):
    x = tr.relu(x @ W[0])
    return tr.relu(x + tr.tanh(x @ W[1]) @ W[2]) @ W[3]


def norm_afterwards(x):
    x = norm(x)
    return norm(x + x @ W[0]) @ W[1]


def norm_beforehand(x):
    x = x + norm(x) @ W[0]
    return x + norm(x) @ W[1]


def also_fetched(x):
    hidden = tr.relu(x @ W[0])
    return hidden @ W[1], hidden


def also_ranked(x):
    hidden = x @ W[0] + 1.0
    return hidden @ W[1], tr.top_k(hidden * 2.0, 3)[0]


def in_a_loop(x):
    """The scan keeps it from being a recurrent cell, which stores nothing between its products."""
    body = lambda i, h: (i + 1, tr.tanh(tr.cumsum(tr.relu(h @ W[0]) @ W[1], 1) / 8))
    return tr.while_loop(lambda i, _: i < 3, body, (0, x))[1]


def convolutions(x):
    x = tr.reshape(x, [-1, 2, 2, 16])
    for _ in range(2):
        x = tr.relu(ops.Conv2D(x, FILTER, strides=[1, 1, 1, 1], padding="SAME"))
    return x


# With the last op of each step that stores halves.
NARROWED = {
    "between products": (lambda x: tr.relu(x @ W[0]) @ W[1], ["Relu"]),
    "a skip connection": (skip_connection, ["Relu", "Tanh", "Relu"]),
    "a norm of the stream": (norm_afterwards, ["Mul", "MatMul", "Mul"]),
    "a stream beside the norms stays wide": (norm_beforehand, ["Mul", "Mul"]),
    "a result stays wide": (also_fetched, []),
    "what is ranked stays wide": (also_ranked, []),
    "logits stay wide": (lambda x: tr.cumsum(tr.softmax(x @ W[0]), 1), []),
    "a loop's variable stays wide": (in_a_loop, ["Relu"]),
    "convolutions": (convolutions, ["Relu"]),
}


@pytest.fixture(autouse=True)
def on_any_processor(monkeypatch):
    monkeypatch.setattr(CpuDevice, "narrow_activations", True)


def results(build, device, precision, rows=None):
    with tr.Graph() as graph:
        fetches = build(tr.placeholder("float32", [rows, 64], name="x"))
    session = tr.Session(graph, device, precision=precision)
    fetches = list(fetches) if isinstance(fetches, tuple) else [fetches]
    return session.run(fetches, {"x": X}), session.explain(fetches, {"x": X})


@pytest.mark.parametrize(("build", "narrowed"), NARROWED.values(), ids=NARROWED)
@pytest.mark.parametrize(("precision", "error", "rows"), [("float16", 3e-3, 96), ("bfloat16", 2e-2, None)])
def test_what_is_stored_narrow(device, build, narrowed, precision, error, rows):
    (got, plan), (exact, _) = results(build, device, precision, rows), results(build, device, "float32")
    steps = dict.fromkeys(re.findall(rf"(\S+): .*?(\w+) -> .* as {precision}", plan))
    assert [op for _, op in steps] == narrowed
    assert not narrowed or not np.array_equal(got[0], exact[0])
    for x, y in zip(got, exact, strict=True):
        assert x.dtype == np.float32 and np.linalg.norm(x - y) < error * np.linalg.norm(y)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_what_no_product_has_touched_keeps_its_bits(device, precision):
    def build(x):
        places = x * 1000.0
        return places @ W[0] @ W[1], places + 0.5

    assert_array_equal(results(build, device, precision)[0][1], X * np.float32(1000) + np.float32(0.5))


def windows(x):
    square = {"strides": [1, 1, 1, 1], "padding": "SAME"}
    x = tr.relu(ops.Conv2D(tr.reshape(x, [-1, 4, 4, 16]), FILTER, **square))
    x = ops.MaxPool(x, ksize=[1, 2, 2, 1], **square)
    x = tr.relu(ops.DepthwiseConv2dNative(x, FILTER[..., :1], **square))
    return ops.AvgPool(ops.Conv2D(x, FILTER, **square), ksize=[1, 2, 2, 1], **square)


def test_a_gpu_keeps_halves_through_pools_and_depthwise_convolutions():
    with tr.Graph() as graph:
        y = windows(tr.placeholder("float32", X.shape, name="x"))
    plan = AbsentGpu().session(graph, precision="float16").explain(y, {"x": X})
    assert [*dict.fromkeys(re.findall(r": (.*) -> .* as float16", plan))] == [
        "Conv Relu",
        "Pool",
        "DepthwiseConv Relu",
    ]


@pytest.mark.parametrize(("precision", "error"), [("float16", 3e-3), ("bfloat16", 2e-2)])
def test_pools_and_depthwise_convolutions(device, precision, error):
    ((got,), _), ((exact,), _) = results(windows, device, precision), results(windows, device, "float32")
    assert 0 < np.linalg.norm(got - exact) < error * np.linalg.norm(exact)
