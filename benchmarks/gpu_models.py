"""Times whole models on the GPU, beside PyTorch or beside tailrace on the CPU, in one run.

    python gpu_models.py [NAME...] [--seeded] [--precision float16 ...] [--compile float16 ...] [--kernels]

Fetch the models first with models/get.py. A figure is the best single call, from inputs on the device until
its results there are complete, and the lead is over the quickest peer. Every GPU result is checked against
tailrace's float32 on the CPU. PyTorch gets the same architecture from transformers, with random weights
of the same precision, fused attention, and channels last wherever the matrix units are used. --seeded gives
tailrace's large models random weights too, so that their checkpoints' data is never read.

Each side of each model and precision is prepared in a process of its own, and timed while the others wait.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import json
import math
import multiprocessing
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cupy
import numpy as np
import retrieval
from seeded_models import load_seeded

import tailrace as tr

CORPUS = Path(__file__).parent / "models"
ENTRIES = {entry["name"]: entry for entry in json.loads((CORPUS / "manifest.json").read_bytes())}
Shape = tuple[int, ...]  # the leading sizes of a model's feeds
SHAPES: dict[str, tuple[Shape, ...]] = {
    "minilm": ((1, 32), (64, 128), (32, 512)),
    "resnet50": ((1,), (64,)),
    "retrieval": ((retrieval.ON_GPU.queries, retrieval.ON_GPU.rows),),
    "distilgpt2_beam": ((2,),),
    "ssdlite_person": ((2,),),
    "keras_bilstm_gru": ((4,),),
}
# These run at every precision, and the others at one.
AT_EVERY_PRECISION, ONLY_PRECISION = ("minilm", "resnet50"), {"retrieval": "tf32"}
TORCH_MODELS = "distilgpt2_beam", "resnet50", "minilm"
# Of the difference's norm, over the result's.
TOLERANCE = {"float32": 1e-4, "tf32": 2e-2, "float16": 2e-2, "bfloat16": 5e-2}
LEAST_COSINE = 0.999  # of each of minilm's vectors
CHECKED = [0, -1]  # the examples of a large batch that the CPU computes too
WARM_UP = 10  # calls, after which a shape has a graph of its own
PEERS = ["torch", "torch graph", "torch.compile", "torch product", "tailrace cpu"]

Call = Callable[[], Any]


class Job(NamedTuple):
    name: str
    precision: str
    side: str  # "tailrace", "tailrace cpu", "torch" or "torch.compile"
    shapes: tuple[Shape, ...]


class Prepared(NamedTuple):
    calls: dict[str, Call]  # by their columns
    results: Any = None


def load(name: str, args: argparse.Namespace) -> tr.Graph:
    entry, folder = ENTRIES[name], args.models.expanduser() / name
    if args.seeded and name in TORCH_MODELS:
        return load_seeded(folder, entry.get("signature"))
    path = folder / "model.pb" if entry["format"] == "graphdef" else folder
    return tr.load(path, signature=entry.get("signature"))


def read_feeds(name: str, shape: Shape) -> dict[str, np.ndarray]:
    with np.load(CORPUS / name / "feeds.npz") as stored:
        feeds = {feed: stored[key] for feed, key in ENTRIES[name]["feeds"].items()}
    feeds = {feed: np.resize(x, (*shape, *x.shape[len(shape) :])) for feed, x in feeds.items()}
    if name == "minilm":  # every other text ends in a little padding
        feeds["attention_mask"][:] = 1
        feeds["attention_mask"][1::2, -5:] = 0
    return feeds


def prepare_tailrace(job: Job, args: argparse.Namespace) -> Iterator[Prepared]:
    if job.name == "retrieval":
        calls, _ = retrieval.prepare(retrieval.ON_GPU)
        yield Prepared({column: calls[column] for column in ("tailrace", "torch", "torch product")})
        return
    entry, on_cpu = ENTRIES[job.name], job.side == "tailrace cpu"
    session = tr.Session(load(job.name, args), "cpu" if on_cpu else "gpu", precision=job.precision)
    function, sampled = (
        session.function(list(entry["feeds"]), entry["fetches"]),
        job.name in AT_EVERY_PRECISION,
    )
    for shape in job.shapes:
        feeds, rows = read_feeds(job.name, shape).values(), CHECKED if sampled else slice(None)
        if on_cpu:
            call = partial(function, *[x[rows] for x in feeds])
            yield Prepared({} if job.name in TORCH_MODELS else {job.side: call}, list(call()))
        else:
            call = partial(function, *map(cupy.asarray, feeds))
            yield Prepared({job.side: call}, [x.get()[rows] for x in call()])


def prepare_torch(job: Job, args: argparse.Namespace) -> Iterator[Prepared]:
    import torch
    import torch_models

    model = torch_models.build(job.name, job.precision)
    compiled = job.side == "torch.compile"
    model = torch.compile(model, dynamic=False) if compiled else model
    for shape in job.shapes:
        feeds = {feed: torch.from_numpy(x).cuda() for feed, x in read_feeds(job.name, shape).items()}
        # cuDNN times its methods when it first meets a shape, so this one waits until the card is idle.
        model(**(feeds if compiled else {feed: x[[0, 0, 0]] for feed, x in feeds.items()}))
        yield Prepared({job.side: partial(model, **feeds)})


def best_seconds(call: Call, budget: float) -> float:
    times: list[float] = []
    while len(times) < 5 or sum(times[2:]) < budget:
        cupy.cuda.runtime.deviceSynchronize()
        start = time.perf_counter()
        call()
        cupy.cuda.runtime.deviceSynchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def timed(job: Job, calls: dict[str, Call], budget: float) -> dict[str, float]:
    times = {column: best_seconds(call, budget) for column, call in calls.items()}
    if job.side.startswith("torch") and job.name != "distilgpt2_beam":  # `generate` decides on the host
        import torch

        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            calls[job.side]()
        times["torch graph" if job.side == "torch" else job.side] = best_seconds(captured.replay, budget)
    return times


def kernel_times(call: Call) -> list[tuple[str, float]]:
    """Microseconds of each kernel. One that starts early counts from the end of the one before."""
    from torch import profiler

    with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as profile:
        call()
        cupy.cuda.runtime.deviceSynchronize()
    events = [x for x in profile.events() if x.device_type.name == "CUDA"]
    events.sort(key=lambda x: x.time_range.end)
    ends = [0, *[x.time_range.end for x in events]]
    return [
        (x.name.removeprefix("tailrace_"), x.time_range.end - max(x.time_range.start, last))
        for x, last in zip(events, ends)
    ]


def work(job: Job, args: argparse.Namespace, pipe: Any) -> None:
    rows = list((prepare_torch if job.side.startswith("torch") else prepare_tailrace)(job, args))
    for row in rows if job.side == "tailrace" else ():
        for _ in range(WARM_UP):
            row.calls[job.side]()
    if args.kernels and job.side == "tailrace":
        kernel_times(rows[0].calls[job.side])  # the profiler is slow to start
    cupy.cuda.runtime.deviceSynchronize()
    pipe.send([row.results for row in rows])
    pipe.recv()
    times = [timed(job, row.calls, args.budget) for row in rows]
    profiled = args.kernels and job.side == "tailrace"
    pipe.send([(t, kernel_times(row.calls[job.side]) if profiled else []) for t, row in zip(times, rows)])
    pipe.recv()  # ending a process disturbs the card too


def accuracy(job: Job, results: list[np.ndarray], expected: list[np.ndarray]) -> tuple[str, bool]:
    """In words, and whether it is good enough. Rounded operands may reorder near ties."""
    pairs = list(zip(results, expected, strict=True))
    error = max(np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in pairs if y.dtype.kind == "f")
    exact = all(np.array_equal(x, y) for x, y in pairs if y.dtype.kind != "f")
    words, right = f"error {error:.0e}", bool(error <= TOLERANCE[job.precision])
    right &= exact or job.precision != "float32"
    got, want = (x.astype(np.float64) for x in pairs[0])
    if job.name == "minilm":
        cosine = np.min(np.sum(got * want, -1) / np.linalg.norm(got, axis=-1) / np.linalg.norm(want, axis=-1))
        return f"{words}, cosine {cosine:.6f}", right and bool(cosine >= LEAST_COSINE)
    if job.name == "resnet50":
        kept = np.array_equal(got.argmax(-1), want.argmax(-1))
        return f"{words}, top class {'kept' if kept else 'lost'}", right and kept
    return words, right


def jobs_for(args: argparse.Namespace) -> Iterator[Job]:
    for name in args.names or SHAPES:
        usual = list(TOLERANCE) if name in AT_EVERY_PRECISION else [ONLY_PRECISION.get(name, "float32")]
        sides = ["tailrace", *["torch"] * (name in TORCH_MODELS and not args.alone)]
        for precision in args.precision or usual:
            yield from (Job(name, precision, side, SHAPES[name]) for side in sides)
            if name in AT_EVERY_PRECISION and precision in args.compile:
                yield from (Job(name, precision, "torch.compile", (shape,)) for shape in SHAPES[name])
        if name in ENTRIES:
            yield Job(name, "float32", "tailrace cpu", SHAPES[name])


def gather(pipes: dict[Job, Any], patience: float) -> dict[Job, list[Any]]:
    """The results of the sides that get ready in time. The others are ended, and have no figures."""
    results, deadline = {}, time.monotonic() + patience
    for job, pipe in pipes.items():
        with contextlib.suppress(EOFError):
            if pipe.poll(max(0, deadline - time.monotonic())):
                results[job] = pipe.recv()
    for process in multiprocessing.active_children():
        if process.name not in map(str, results):
            print(f"{process.name} is not ready")
            process.kill()
    return results


def measure(pipes: dict[Job, Any], results: dict[Job, list[Any]]) -> dict[str, dict[str, Any]]:
    table = collections.defaultdict[str, dict[str, Any]](dict)
    for job in results:
        pipes[job].send(None)
        expected = results.get(job._replace(precision="float32", side="tailrace cpu"))
        with contextlib.suppress(EOFError):
            for i, (times, kernels) in enumerate(pipes[job].recv()):
                if times:
                    row = table[f"{job.name} {'x'.join(map(str, job.shapes[i]))}, {job.precision}"]
                    row |= times | ({"kernels": kernels} if kernels else {})
                if job.side == "tailrace" and job.name in ENTRIES:
                    checked = (
                        accuracy(job, results[job][i], expected[i]) if expected else ("unchecked", False)
                    )
                    row["accuracy"], row["right"] = checked
    return table


def show(table: dict[str, dict[str, Any]]) -> None:
    columns = [column for column in ["tailrace", *PEERS] if any(column in row for row in table.values())]
    print(f"{'milliseconds':30}", *(f"{column:>13}" for column in columns), f"{'lead':>7}")
    for name, row in table.items():
        cells = [f"{row[column] * 1e3:13.3f}" if column in row else f"{'-':>13}" for column in columns]
        lead = min((row[peer] for peer in PEERS if peer in row), default=math.nan) / row.get(
            "tailrace", math.nan
        )
        print(
            f"{name:30}",
            *cells,
            f"{lead:6.2f}x ",
            row.get("accuracy", ""),
            "WRONG" * (not row.get("right", True)),
        )
        totals = collections.defaultdict[str, list[float]](list)
        for kernel, microseconds in row.get("kernels", ()):
            totals[kernel[:40]].append(microseconds)
        for kernel, times in sorted(totals.items(), key=lambda item: -sum(item[1])):
            print(f"    {kernel:40}{len(times):5} launches{sum(times):9.0f} us")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {', '.join(SHAPES)}")
    parser.add_argument("--models", type=Path, metavar="DIR", default="~/.cache/tailrace-models")
    parser.add_argument("--seeded", action="store_true")
    precisions: Any = {"nargs": "+", "choices": TOLERANCE, "default": []}
    parser.add_argument("--precision", **precisions, help="default: all for minilm and resnet50")
    parser.add_argument(
        "--compile", **precisions, help="at which to time torch.compile, which is slow to start"
    )
    parser.add_argument("--alone", action="store_true", help="leave PyTorch's models out")
    parser.add_argument("--kernels", action="store_true", help="also profile tailrace's kernels")
    parser.add_argument("--budget", type=float, default=0.1, help="seconds per figure")
    parser.add_argument("--patience", type=float, default=900, help="seconds in which to get ready")
    parser.add_argument("--json", type=Path, help="also write the seconds here")
    args = parser.parse_args()

    context, pipes = multiprocessing.get_context("spawn"), {}
    for job in jobs_for(args):
        pipes[job], theirs = context.Pipe()
        context.Process(target=work, args=(job, args, theirs), name=str(job)).start()
        theirs.close()
    try:
        table = measure(pipes, gather(pipes, args.patience))
    finally:
        for process in multiprocessing.active_children():
            process.kill()
    show(table)
    if args.json:
        args.json.write_text(json.dumps(table, indent=1))
    if not all(row.get("right", True) and "tailrace" in row for row in table.values()):
        raise SystemExit("a result on the GPU is missing, or is not what the CPU gives")


if __name__ == "__main__":
    main()
