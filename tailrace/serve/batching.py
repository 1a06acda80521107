"""Batches: which calls can share a run, how their feeds are merged, and how the results are split."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate, pairwise

import numpy as np

from tailrace.graph.graph import Graph
from tailrace.graph.passes.extract import extract
from tailrace.registry import dtypes
from tailrace.registry.ops import OPS
from tailrace.serve.config import Batching
from tailrace.serve.signatures import Arrays, Signature


class NotByRows(Exception):
    """The outputs do not have a row for each row of the inputs."""


def is_batchable(graph: Graph, signature: Signature, batching: Batching) -> bool:
    """A batch that fails is run again in parts, so it must not have changed any state."""
    sizes = (None, *batching.allowed_batch_sizes)
    if signature.composite or not all(x is None or (x and x[0] in sizes) for x in signature.shapes):
        return False
    for node in extract(graph, *signature.ends).walk():
        op = OPS.get(node.op)
        if op and (op.assigns or (not op.outputs and any(x.dtype == dtypes.resource for x in node.inputs))):
            return False
    return True


def shape_key(feeds: Arrays, batching: Batching) -> Hashable | None:
    """What calls must have in common for their feeds to be merged, or None if these have no rows."""
    if len({x.shape[:1] for x in feeds}) != 1 or not all(x.ndim and x.size for x in feeds):
        return None
    return tuple([x.ndim if batching.pad_variable_length_inputs else x.shape[1:] for x in feeds])


def run_merged(feeds: Sequence[Arrays], batching: Batching, run: Callable[[Arrays], Arrays]) -> list[Arrays]:
    """Each call's results, given each call's feeds."""
    merged = [_merged(parts) for parts in zip(*feeds)]
    total = len(merged[0])
    step = batching.max_execution_batch_size or total
    pieces = [_run_rows([x[at : at + step] for x in merged], batching, run) for at in range(0, total, step)]
    if any(len({x.shape[1:] for x in parts}) > 1 for parts in zip(*pieces)):
        raise NotByRows
    results = pieces[0] if len(pieces) == 1 else [np.concatenate(parts) for parts in zip(*pieces)]
    bounds = pairwise(accumulate([len(arrays[0]) for arrays in feeds], initial=0))
    return [[x[start:stop] for x in results] for start, stop in bounds]


def _merged(parts: Arrays) -> np.ndarray:
    """A short one is filled out with its own first element, as TensorFlow Serving does it."""
    if len(shapes := {x.shape[1:] for x in parts}) > 1:
        widest = tuple(map(max, zip(*shapes)))
        parts = [_padded(x, (len(x), *widest)) for x in parts]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _padded(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    padded = np.empty(shape, x.dtype)
    padded.fill(x.flat[0])
    padded[tuple(map(slice, x.shape))] = x
    return padded


def _run_rows(feeds: Arrays, batching: Batching, run: Callable[[Arrays], Arrays]) -> Arrays:
    rows = len(feeds[0])
    size = next((size for size in batching.allowed_batch_sizes if size >= rows), rows)
    if size > rows:
        feeds = [np.concatenate([x, x[:1].repeat(size - rows, 0)]) for x in feeds]
    results = run(feeds)
    if any(x.shape[:1] != (size,) for x in results):
        raise NotByRows
    return [x[:rows] for x in results]
