"""Times the best k of queries by a table, beside PyTorch, in one run.

    python retrieval.py [--device gpu] [--precision tf32] [--queries 256] [--rows 2000000] [--k 100] [--fed]

A figure is the median call, from inputs on the device until its results there are complete. "Apart" is
the same graph with its scores stored, as when they are wanted too, and the ids are first checked against it.
PyTorch's product alone writes into memory that it already has. Scratch is what tailrace's plan reserves.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import tailrace as tr
from tailrace.executor.compiler.rewrites import RULES

Call = Callable[[], Any]


class Work(NamedTuple):
    device: str = "cpu"
    precision: str = "float32"
    queries: int = 64
    rows: int = 1_000_000
    depth: int = 128
    k: int = 100
    fed: bool = False  # the table is a feed, and not a constant
    masked: bool = False  # a tenth of the rows may not be found


ON_GPU = Work("gpu", "tf32", 256, 2_000_000)


def inputs(work: Work) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    shapes = {"queries": (work.queries, work.depth), "table": (work.rows, work.depth)}
    arrays = {name: rng.random(shape, np.float32) - np.float32(0.5) for name, shape in shapes.items()}
    return arrays | {"allowed": rng.random(work.rows) > 0.1}


def tailrace_call(work: Work, arrays: dict[str, np.ndarray], apart: bool = False) -> tuple[Call, int]:
    """With its scratch, in bytes."""
    names = ["queries", *["table"] * work.fed, *["allowed"] * work.masked]
    with tr.Graph() as graph:
        given = arrays | {
            name: tr.placeholder(arrays[name].dtype, arrays[name].shape, name) for name in names
        }
        scores = tr.matmul(given["queries"], given["table"], transpose_b=True)
        best = list(tr.top_k(tr.where(given["allowed"], scores, -np.inf) if work.masked else scores, work.k))
    upload = importlib.import_module("cupy").asarray if work.device == "gpu" else np.asarray
    session = tr.Session(graph, work.device, precision=work.precision)
    feeds = {name: upload(arrays[name]) for name in names}
    call = partial(session.function(names, best), *feeds.values())
    with mock.patch.dict(RULES, TopKV2=[]) if apart else contextlib.nullcontext():
        call()
        arena = re.findall(r"arena +([\d,]+)", session.explain(best, feeds))[0]
    return call, int(arena.replace(",", ""))


def torch_calls(work: Work, arrays: dict[str, np.ndarray]) -> dict[str, Call]:
    import torch

    torch.backends.cuda.matmul.allow_tf32 = work.precision == "tf32"
    dtype = getattr(torch, work.precision, torch.float32)
    queries, table, allowed = (
        torch.from_numpy(x).to("cuda" if work.device == "gpu" else "cpu") for x in arrays.values()
    )
    queries, table = queries.to(dtype), table.to(dtype)
    product = partial(torch.mm, queries, table.T, out=queries.new_empty(work.queries, work.rows))
    scores = (lambda: product().masked_fill_(~allowed, -np.inf)) if work.masked else product
    return {"torch product": product, "torch": lambda: scores().topk(work.k)}


def median_seconds(work: Work, calls: dict[str, Call], budget: float) -> dict[str, float]:
    """The calls take turns, so that a busy machine slows them alike. Each is timed after itself."""
    wait = importlib.import_module("cupy").cuda.Device().synchronize if work.device == "gpu" else lambda: None
    times: dict[str, list[float]] = {name: [] for name in calls}
    end = time.perf_counter() + budget
    while len(times["tailrace"]) < 5 or time.perf_counter() < end:
        for name, call in calls.items():
            call()
            wait()
            start = time.perf_counter()
            call()
            wait()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def prepare(work: Work, peers: bool = True) -> tuple[dict[str, Call], dict[str, int]]:
    """The calls to time, checked, and the scratch of tailrace's."""
    arrays, calls, scratch = inputs(work), {}, {}
    for name, apart in (("tailrace", False), ("tailrace apart", True)):
        calls[name], scratch[name] = tailrace_call(work, arrays, apart)
    if not all((got == want).all() for got, want in zip(*[call() for call in calls.values()])):
        raise SystemExit("the results are not those of the product and TopK apart")
    return calls | (torch_calls(work, arrays) if peers else {}), scratch


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, default in Work._field_defaults.items():
        kind: Any = {"action": "store_true"} if default is False else {"type": type(default)}
        parser.add_argument(f"--{name}", **kind)
    parser.add_argument("--budget", type=float, default=2, help="seconds for all the figures")
    given = {name: value for name, value in vars(parser.parse_args()).items() if value is not None}
    budget = given.pop("budget")
    work = (ON_GPU if given.get("device") == "gpu" else Work())._replace(**given)

    calls, scratch = prepare(work, peers=importlib.util.find_spec("torch") is not None)
    print(work, f"\n{'':16}{'ms':>10}{'scratch, MB':>14}")
    for name, seconds in median_seconds(work, calls, budget).items():
        print(f"{name:16}{seconds * 1e3:10.3f}" + (f"{scratch[name] / 1e6:14.1f}" if name in scratch else ""))


if __name__ == "__main__":
    main()
