"""The sweep's grid: each point's inputs, its right answer, and how every contender would write it.

For the GPU, inputs are made and results are checked on the card: NumPy hands CuPy's arrays to CuPy.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import workloads
from workloads import Arrays, Workload

import tailrace as tr

ROWS = (1, 2, 7, 64, 1001, 16_384, 10**6)
LENGTHS = (2, 3, 8, 17, 63, 128, 1000, 4096, 50_257, 1_000_003, 10**7, 10**8)
DTYPES = ("float16", "bfloat16", "float32", "float64", "int32", "int64", "uint8")
DATA = ("random", "ascending", "descending", "equal", "masked", "nan")
OFFSETS = (0, 1, 3)  # elements, from an aligned address to tailrace's input
AXES = ("last", "first", "middle")
WINDOWS = ("half", "trim", "every-other", "reversed")
LEAST_BYTES = 64 << 10
SERIAL_SCAN = 10**6  # on a GPU, PyTorch walks each of several rows with a thread or a block
CHECKED_LINES = 16  # a plain reference is slow, so it sees a sample of a large result


class Point(NamedTuple):
    family: str
    rows: int
    length: int
    dtype: str
    data: str
    axis: str  # where the length lies among the rows
    option: Any  # k, a scan's direction or a slice's window
    offset: int = 0

    def __str__(self) -> str:
        shape = "x".join(map(str, self.shape))
        return f"{self.family}/{self.dtype}/{shape}/{self.axis}/{self.option}/{self.data}/+{self.offset}"

    @property
    def shape(self) -> tuple[int, int, int]:
        outer = {"last": self.rows, "first": 1, "middle": math.isqrt(self.rows)}[self.axis]
        return outer, self.length, self.rows // outer


class Case(NamedTuple):
    peers: Workload
    build: Callable[..., Any]  # tailrace's graph, from placeholders
    right: Callable[[Arrays, Arrays], bool]  # of the inputs and the outputs
    unfair: tuple[str, ...] = ()  # peers that would return a view
    slow_on_gpu: tuple[str, ...] = ()  # peers that would take seconds, where others take a millisecond


def grid(family: str, most_elements: float, least_elements: float = 0) -> Iterator[Point]:
    for rows, n, dtype in itertools.product(ROWS, LENGTHS, DTYPES):
        if (
            not least_elements <= rows * n <= most_elements
            or rows * n * np.dtype(dtype).itemsize <= LEAST_BYTES
        ):
            continue
        data = DATA if "float" in dtype else DATA[:-1]
        axes = AXES[: 1 if rows == 1 else 2 if rows < 4 else 3]
        ks = sorted({k for k in (1, 2, 8, 50, 1024, n // 32, n // 4, n) if 0 < k <= n})
        choices = {
            "topk": (data, ["last"], ks),
            "scan": (data, axes, ["forward", "reverse"]),
            "slice": (["random"], axes, WINDOWS),
            "select": (["random"], ["last"], ["rows"]),
        }[family]
        for choice in itertools.product(*choices, OFFSETS):
            yield Point(family, rows, n, dtype, *choice)


def fill(point: Point, rng: np.random.Generator) -> np.ndarray:
    """[outer, length, inner], in order along the length if the point asks for that."""
    dtype, floats = np.dtype(point.dtype), "float" in point.dtype
    x = rng.standard_normal(point.shape, np.float64 if dtype.itemsize == 8 else np.float32)
    if point.data.endswith("scending"):
        x.sort(1)
    if not floats:
        x = np.clip(x * 40 + 128, 0, 255) if point.dtype == "uint8" else x * (np.iinfo(dtype).max / 16)
    if point.data == "equal":
        x.fill(1)
    elif point.data == "nan":
        x = np.where(rng.random(x.shape, np.float32) < 0.01, np.nan, x)
    elif point.data == "masked":
        x = np.where(
            rng.random(x.shape, np.float32) < 0.01, x, -np.inf if floats else float(np.iinfo(dtype).min)
        )
    return (x[:, ::-1] if point.data == "descending" else x).astype(dtype, order="C")


def _sample(count: int) -> np.ndarray:
    return np.unique(np.linspace(0, count - 1, CHECKED_LINES).astype(int))


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and np.array_equal(a.view(np.uint8), b.view(np.uint8))


def top_k(point: Point) -> Case:
    k = point.option
    job = workloads.top_k("", point.rows, point.length, k)

    def with_arrays(xp: Any, x: Any) -> Any:
        if k == 1:
            indices = x.argmax(-1)[:, None]
        elif xp is np and k < point.length:
            return job.numpy(xp, x)
        else:  # CuPy partitions one row at a time, which for many rows takes minutes
            indices = xp.argsort(x, -1)[:, : -k - 1 : -1]
        return xp.take_along_axis(x, indices, -1), indices

    def right(ins: Arrays, outs: Arrays) -> bool:
        for row in _sample(point.rows):
            x = ins[0][row]
            keys = 0 - x.astype(float) if "float" in point.dtype else ~x
            keys = np.where(keys == keys, keys, -np.inf) if point.data == "nan" else keys
            near = np.flatnonzero(keys <= np.partition(keys, k - 1)[k - 1])
            stable = {"stable": True} if isinstance(x, np.ndarray) else {}  # CuPy knows no other way
            want = near[np.argsort(keys[near], **stable)[:k]]
            if not (np.array_equal(outs[1][row], want) and _same(outs[0][row], x[want])):
                return False
        return True

    peers = dataclasses.replace(job, numpy=with_arrays, inputs=lambda rng, _: [fill(point, rng)[..., 0]])
    return Case(peers, lambda x: tr.raw_ops.TopKV2(x, k), right)


def scan(point: Point) -> Case:
    reverse = point.option == "reverse"

    def cumsum(xp: Any, x: Any, dtype: Any = None) -> Any:
        """Left to themselves, NumPy and PyTorch would widen integers."""
        sums = xp.cumsum(xp.flip(x, (1,)) if reverse else x, 1, dtype=dtype or x.dtype)
        return xp.flip(sums, (1,)) if reverse else sums

    def right(ins: Arrays, outs: Arrays) -> bool:
        x, got = (a[_sample(len(a))][..., _sample(a.shape[2])] for a in (ins[0], outs[0]))
        if "float" not in point.dtype:
            return np.array_equal(got, cumsum(np, x))
        want = cumsum(np, x.astype(float))
        drift = 1e-5 if x.itemsize == 2 else 1e-11  # of the accumulator, relative to the largest sum
        slack = drift * max(float(np.where(np.isfinite(want), np.abs(want), 0).max()), 1) + 1e-7
        info = ml_dtypes.finfo(x.dtype)
        edge = float(info.max)  # within the slack of it, a sum may round to either side of infinity
        got, want = (np.clip(a.astype(float), -edge, edge) for a in (got, want.astype(x.dtype)))
        return np.allclose(got, want, 2 * float(info.eps), slack, True)

    peers = dataclasses.replace(
        workloads.scan("", point.shape, 1, reverse),
        inputs=lambda rng, _: [fill(point, rng)],
        numpy=lambda xp, x: xp.ascontiguousarray(cumsum(xp, x)),
        torch=cumsum,
    )
    slow = ("torch",) if point.rows > 1 and point.length > SERIAL_SCAN else ()
    return Case(peers, lambda x: tr.raw_ops.Cumsum(x, 1, reverse=reverse), right, slow_on_gpu=slow)


def slice_(point: Point) -> Case:
    n = point.length
    start, stop, step = {
        "half": (n // 4, n // 4 + n // 2, 1),
        "trim": (1, n, 1),
        "every-other": (1, n, 2),
        "reversed": (n - 1, -n - 1, -1),
    }[point.option]
    window = slice(None), slice(start, stop, step)
    job = Workload(
        "slice",
        lambda rng, _: [fill(point, rng)],
        tf=lambda tf, x: x[window],
        numpy=lambda xp, x: x[window].copy(),
        torch=lambda torch, x: (
            x.flip(1) if step < 0 else x[window].clone(memory_format=torch.contiguous_format)
        ),
        jax=lambda jax, x: x[window],
        onnx=("Slice", [[start], [stop], [1], [step]], {}),
    )
    unfair = ("tensorflow",) if point.shape[0] == 1 and step == 1 else ()
    return Case(job, lambda x: x[window], lambda ins, outs: _same(outs[0], ins[0][window].copy()), unfair)


def select(point: Point) -> Case:
    def inputs(rng: np.random.Generator, scale: int) -> Arrays:
        return [rng.random(point.rows) < 0.5, fill(point, rng)[..., 0], fill(point, rng)[..., 0]]

    job = dataclasses.replace(workloads.select_rows("", point.rows, point.length), inputs=inputs)
    return Case(
        job, tr.raw_ops.Select, lambda ins, outs: _same(outs[0], job.numpy(np, *ins).astype(point.dtype))
    )


FAMILIES = {"topk": top_k, "scan": scan, "slice": slice_, "select": select}
