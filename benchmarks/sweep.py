"""Looks for cliffs: points where tailrace takes more than 1.25 times the fastest peer's time plus 10 us.

    python sweep.py [--device cpu|gpu] [--seconds 60] [--match 'topk/float32/*' ...] [--jobs N] [--json FILE]

The grid (points.py) crosses rows, lengths, k, axes, misaligned inputs, dtypes and orders of data, above
64 KiB of input. It is far too large to run whole, so points are drawn in a seeded order until the time is up.
Machines are noisy, so a suspect is made afresh at the end and timed for longer, in turn with the peer that
beat it. Every result of tailrace's is checked. The exit status is 1 if there is a cliff or a wrong result.
"""

from __future__ import annotations

import argparse
import fnmatch
import importlib.util
import json
import random
import statistics
import time
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import points
import yardstick
from points import Case, Point
from workloads import Arrays
from yardstick import Contender

import tailrace as tr

ARRAYS = {"cpu": "numpy", "gpu": "cupy"}
FACTOR, ALLOWANCE = 1.25, 10e-6
TURNS = ("topk", "scan", "topk", "slice", "topk", "scan", "topk", "select")  # TopK has the most to vary
RETRIES = 3  # a cliff must show in the least of this many more timings
SECOND_LOOK = 5  # times the budget
BATCH_ELEMENTS = 5e8  # of the inputs that are prepared together

Entrant = tuple[Contender, list[Any]]  # with its own inputs


def drawn(args: argparse.Namespace) -> Iterator[Point]:
    decks = {}
    for family in points.FAMILIES:
        grid = points.grid(family, args.most_elements, args.least_elements)
        decks[family] = [p for p in grid if any(fnmatch.fnmatch(str(p), match) for match in args.match)]
        random.Random(args.seed).shuffle(decks[family])
    while any(decks.values()):
        yield from (decks[family].pop() for family in TURNS if decks[family])


def batches(drawn: Iterable[Point], most: int) -> Iterator[list[Point]]:
    batch: list[Point] = []
    for point in drawn:
        batch.append(point)
        if len(batch) == most or sum(p.rows * p.length for p in batch) > BATCH_ELEMENTS:
            yield batch
            batch = []
    yield batch


def ours(point: Point, case: Case, device: str, ins: Arrays) -> Entrant:
    with tr.Graph() as graph:
        inputs = [tr.raw_ops.Placeholder(dtype=x.dtype, shape=x.shape) for x in ins]
        outputs = yardstick.as_list(case.build(*inputs))
    contender = yardstick.with_arrays(tr.Session(graph, device=device).function(inputs, outputs), device)
    padded = (np.concatenate([x.ravel()[: point.offset], x.ravel()]) for x in ins)
    return contender, [flat[-x.size :].reshape(x.shape) for flat, x in zip(padded, ins)]


def peer(name: str, case: Case, device: str, ins: Arrays, outs: Arrays) -> Entrant | None:
    try:
        contender = yardstick.CONTENDERS[device][name](case.peers, device, ins, outs)
        if device == "gpu":
            xp = importlib.import_module("jax.numpy" if name == "jax" else name)
            uploaded = [xp.from_dlpack(x.ravel()).reshape(x.shape) for x in ins]
        elif name == "torch" and ins[-1].dtype.name == "bfloat16":  # which it cannot take from NumPy
            half = importlib.import_module(name).bfloat16
            uploaded = [
                contender.upload(x.view(np.int16)).view(half) if x.ndim > 1 else contender.upload(x)
                for x in ins
            ]
        else:
            uploaded = [contender.upload(x) for x in ins]
        contender.wait(contender.call(*uploaded))
    except Exception:  # it lacks the op or the dtype, and each peer says so in its own way
        return None
    return contender, uploaded


def is_cliff(times: dict[str, float]) -> bool:
    return times["tailrace"] > FACTOR * times[fastest(times)] + ALLOWANCE


def fastest(times: dict[str, float]) -> str:
    return min(times.keys() - {"tailrace"}, key=times.__getitem__)


def lead(times: dict[str, float]) -> float:
    return times[fastest(times)] / times["tailrace"]


def prepare(device: str, peers: list[str], point: Point) -> dict[str, Entrant] | None:
    """Everyone, compiled and called once. None if tailrace is wrong."""
    case, xp = points.FAMILIES[point.family](point), importlib.import_module(ARRAYS[device])
    ins = case.peers.inputs(xp.random.default_rng(0), 1)
    contender, uploaded = ours(point, case, device, ins)
    outs = list(contender.call(*uploaded))
    if not case.right(ins, outs):
        return None
    absent = case.unfair + case.slow_on_gpu * (device == "gpu")
    rivals = {name: peer(name, case, device, ins, outs) for name in peers if name not in absent}
    return {"tailrace": (contender, uploaded)} | {name: rival for name, rival in rivals.items() if rival}


def measure(entrants: dict[str, Entrant], device: str, budget: float) -> dict[str, float]:
    times: dict[str, float] = {}

    def clock(*names: str) -> None:
        for name in names:
            contender, uploaded = entrants[name]
            seconds = yardstick.seconds_per_call(contender, [uploaded], budget)
            times[name] = min(times.get(name, seconds), seconds)
            time.sleep(0.01 * (device == "cpu"))  # lets a spinning thread pool go to sleep

    clock(*entrants)
    for _ in range(RETRIES):
        if is_cliff(times):
            clock("tailrace", fastest(times))
    return times


def measured(args: argparse.Namespace, peers: list[str]) -> Iterator[tuple[Point, dict[str, float] | None]]:
    """Compiling takes longer than timing, so threads prepare a batch of points, which then run one by one."""
    end, most = time.monotonic() + args.seconds, 1 if args.jobs == 1 else 4 * args.jobs
    with ThreadPoolExecutor(args.jobs) as pool:
        for batch in batches(drawn(args), most):
            if time.monotonic() > end:
                return
            prepared = dict(zip(batch, pool.map(partial(prepare, args.device, peers), batch)))
            for point in batch:
                if (entrants := prepared.pop(point)) is None:
                    yield point, None
                elif len(entrants) > 1:
                    yield point, measure(entrants, args.device, args.budget)
            if args.device == "gpu":  # each library keeps the memory that it has used from the others
                importlib.import_module("cupy").get_default_memory_pool().free_all_blocks()
                if "torch" in peers:
                    importlib.import_module("torch").cuda.empty_cache()


def describe(name: str, times: dict[str, float]) -> str:
    best = fastest(times)
    return (
        f"{name:62} {times['tailrace'] * 1e6:11.1f} {times[best] * 1e6:11.1f} {best:12} {lead(times):7.2f}x"
    )


def summarise(table: dict[str, dict[str, float]]) -> None:
    for family in points.FAMILIES:
        rows = {name: times for name, times in table.items() if name.startswith(f"{family}/")}
        if rows:
            mean, cliffs = (
                statistics.geometric_mean(map(lead, rows.values())),
                sum(map(is_cliff, rows.values())),
            )
            print(f"\n{family}: {len(rows)} points, {cliffs} cliffs, geometric mean {mean:.2f}x. The worst:")
            for name in sorted(rows, key=lambda name: lead(rows[name]))[:3]:
                print(describe(name, rows[name]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=yardstick.CONTENDERS, default="cpu")
    parser.add_argument("--seconds", type=float, default=300, help="start no point after this long")
    parser.add_argument("--match", nargs="+", default=["*"], help="points' names, as globs")
    parser.add_argument("--least-elements", type=float, default=0, help="leave out smaller inputs")
    parser.add_argument("--most-elements", type=float, default=2e8, help="leave out larger inputs")
    parser.add_argument("--peers", nargs="+", help="by default, all that are installed")
    parser.add_argument("--seed", type=int, default=0, help="of the order of the points")
    parser.add_argument("--budget", type=float, default=0.01, help="seconds per figure")
    parser.add_argument("--jobs", type=int, default=1, help="threads that prepare points, between timings")
    parser.add_argument("--json", type=Path, help="also write the seconds here")
    args = parser.parse_args()
    known = [name for name in yardstick.CONTENDERS[args.device] if name != "tailrace"]
    peers = args.peers or [name for name in known if importlib.util.find_spec(name)]
    modules = {name: importlib.import_module(name) for name in peers}
    if "jax" in modules:
        modules["jax"].config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", RuntimeWarning)  # halves overflow, and some data is NaN

    print(f"{'microseconds':62} {'tailrace':>11} {'best peer':>11} {'':12} {'lead':>8}")
    table, suspects, wrong = {}, [], 0
    for point, times in measured(args, peers):
        if times is None:
            wrong += 1
            print(f"{point}: WRONG RESULT", flush=True)
        else:
            table[str(point)] = times
            print(describe(str(point), times), "suspect" * is_cliff(times), flush=True)
            suspects += [point] * is_cliff(times)
    print(f"\nA second look at {len(suspects)} suspects")
    for point in suspects:
        entrants = prepare(args.device, [fastest(table[str(point)])], point)
        if entrants and len(entrants) > 1:
            times = table[str(point)] = measure(entrants, args.device, SECOND_LOOK * args.budget)
            print(describe(str(point), times), "CLIFF" * is_cliff(times), flush=True)
    summarise(table)
    print(f"\n{wrong} wrong results. Peers: {', '.join(peers)}")
    if args.json:
        args.json.write_text(json.dumps(table, indent=1))
    raise SystemExit(bool(wrong or any(map(is_cliff, table.values()))))


if __name__ == "__main__":
    main()
