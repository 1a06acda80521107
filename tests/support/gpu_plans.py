"""Runs one primitive through a plan on the GPU."""

import numpy as np

import tailrace as tr
from tailrace.graph.apply import apply
from tailrace.graph.ops.primitives import view
from tailrace.registry.layout import Layout


def planned(op, *arrays, shift=0, constant=False, then=None, precision="float32", **attrs):
    """The results, as a list. Each array keeps its strides.

    It lies in the arena, or with `shift` in a feed, that many elements past an aligned address.
    With `constant`, the second array is part of the graph. `then` builds elementwise work on the result.
    """
    feeds = {}

    def operand(position, x):
        if isinstance(x, list):
            return [operand(None, item) for item in x]
        if not isinstance(x, np.ndarray):
            return x
        strides = tuple(stride // x.itemsize for stride in x.strides)
        reach = [stride * (n - 1) for n, stride in zip(x.shape, strides)]
        first = shift - sum(r for r in reach if r < 0)
        flat = np.zeros(first + sum(r for r in reach if r > 0) + 1, x.dtype)
        np.lib.stride_tricks.as_strided(flat[first:].view(f"V{x.itemsize}"), x.shape, x.strides).view(
            x.dtype
        )[...] = x
        if constant and position == 1:
            whole = tr.constant(flat)
        else:
            feeds[whole := tr.placeholder(x.dtype, flat.shape)] = flat
            whole = whole if shift else tr.concat([whole, whole[:1]], 0)
        return view(whole, Layout(x.shape, strides, first))

    with tr.Graph() as graph:
        results = apply(op, *(operand(*item) for item in enumerate(arrays)), **attrs)
        results = list(results) if isinstance(results, tuple) else [then(results) if then else results]
    session = tr.Session(graph, "gpu", precision=precision)
    first, second = (session.run(results, feeds) for _ in range(2))
    assert [x.tobytes() for x in first] == [x.tobytes() for x in second], "two runs differ"
    return first
