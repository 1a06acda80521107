"""What tailrace costs besides its kernels: a call, a large graph, a loop whose shapes change, and memory.

python overheads.py [call] [nodes] [growing] [memory]

It needs psutil, which the `cluster` extra brings.
"""

from __future__ import annotations

import argparse
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import tailrace as tr


def least(work: Callable[[], object], number: int = 1) -> float:
    work()
    return min(timeit.repeat(work, number=number, repeat=7)) / number


def call() -> None:
    """A one-node graph through `session.function`, beside `numpy.add`."""
    with tr.Graph() as graph:
        a, b = (tr.placeholder("float32", [None]) for _ in range(2))
        total = a + b
    step, x = tr.Session(graph).function([a, b], [total]), np.ones(8, np.float32)
    ours, numpys = least(lambda: step(x, x), 20_000), least(lambda: np.add(x, x), 20_000)
    print(f"call: {ours * 1e6:.2f} us, {ours / numpys:.1f} times numpy.add")


def nodes() -> None:
    """Loading and planning a chain, with its code already compiled."""
    for count in (1_000, 10_000, 100_000):
        with tr.Graph() as graph:
            x = tr.placeholder("float32", [None, 8], name="x")
            for _ in range(count // 5):
                x = tr.tanh(tr.cumsum(x, 1) * 0.5)
            tr.identity(x, name="y")
        with tempfile.TemporaryDirectory() as folder:
            graph.save(path := Path(folder, "chain.pb"))
            start = time.perf_counter()
            loaded = tr.load(path)
            middle = time.perf_counter()
            tr.Session(loaded).run("y", {"x": np.ones((2, 8), np.float32)})
            end = time.perf_counter()
        if count > 1_000:
            print(f"{len(graph.nodes):,} nodes: {middle - start:.2f} s to load, {end - middle:.2f} s to plan")


def growing() -> None:
    """A loop of 500 iterations whose variable gains a row on each."""
    with tr.Graph() as graph:
        row = tr.placeholder("float32", [1, 256])

        def body(i: tr.Tensor, rows: tr.Tensor) -> tuple[tr.Tensor, tr.Tensor]:
            weights = tr.softmax(tr.matmul(rows[-1:], rows, transpose_b=True))
            return i + 1, tr.concat([rows, tr.tanh(weights @ rows)], 0)

        _, rows = tr.while_loop(lambda i, _: i < 500, body, [0, row], shape_invariants=[[], [None, 256]])
    feeds = {row: np.ones((1, 256), np.float32)}
    sessions = tr.Session(graph), tr.Session(graph, compile=False)
    planned, reference = (least(partial(session.run, rows, feeds)) for session in sessions)
    print(f"growing loop: {planned * 1e3:.0f} ms planned, {reference * 1e3:.0f} ms with compile=False")


def memory() -> None:
    """The resident size after each quarter of 100,000 runs, and of 2,000 shapes."""
    with tr.Graph() as graph:
        x = tr.placeholder("float32", [None, None], name="x")
        sums = tr.scan(lambda total, row: tr.tanh(total + row), tr.softmax(x))
        y = tr.reduce_sum(tr.boolean_mask(sums, sums > 0.1))
    session = tr.Session(graph)
    shapes = np.random.default_rng(0).permutation([(a, b) for a in range(1, 41) for b in range(1, 51)])
    for label, requests in (("100,000 runs", np.full((100_000, 2), 8)), ("2,000 shapes", shapes)):
        sizes = []
        for quarter in np.split(requests, 4):
            for shape in quarter:
                session.run(y, {x: np.ones(shape, np.float32)})
            sizes.append(psutil.Process().memory_info().rss >> 20)
        print(f"{label}: {sizes} MB")


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (call, nodes, growing, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME")
    for name in parser.parse_args().names or measures:
        measures[name]()
