"""The CTC loss, by which a speech or handwriting model scores a given transcript."""

from __future__ import annotations

import numpy as np

from tailrace.kernels.arrays.indices import check_indices, descends, run_starts
from tailrace.registry import Array, Error, kernel


def _arrivals(logs: Array, states: Array, blank: int, merges: bool) -> Array:
    """For each step and state, the log probability of the earlier steps' alignments that lead to it."""
    stays = np.where((states == blank) | merges, 0, -np.inf)
    skips = np.where((states[2:] != blank) & ~((states[2:] == states[:-2]) & merges), 0, -np.inf)
    arrivals = np.full(logs.shape, -np.inf)
    arrivals[0, :2] = 0
    for now, before, emitted in zip(arrivals[1:], arrivals, logs):
        before = before + emitted
        now[:] = before + stays
        now[1:] = np.logaddexp(now[1:], before[:-1])
        now[2:] = np.logaddexp(now[2:], before[:-2] + skips)
    return arrivals


def _loss(logits: Array, labels: Array, merges: bool) -> tuple[float, Array]:
    """Of one sequence, with its gradient. The states are the labels, with a blank around each."""
    blank = logits.shape[1] - 1
    states = np.full(2 * len(labels) + 1, blank)
    states[1::2] = labels
    logs = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
    own, gradient = logs[:, states], np.exp(logs)
    later = _arrivals(own[::-1, ::-1], states[::-1], blank, merges)[::-1, ::-1]
    through = _arrivals(own, states, blank, merges) + own + later
    if (total := np.logaddexp.reduce(through[0])) > -np.inf:
        np.subtract.at(gradient.T, states, np.exp(through - total).T)
    return -total, gradient


@kernel("CTCLoss", device="cpu")
def ctc_loss(
    inputs: Array,
    indices: Array,
    values: Array,
    lengths: Array,
    *,
    preprocess_collapse_repeated: bool,
    ctc_merge_repeated: bool,
    ignore_longer_outputs_than_inputs: bool,
) -> tuple[Array, Array]:
    time, batch, classes = inputs.shape
    check_indices(lengths, time + 1)
    check_indices(indices[:, 0], batch)
    if descends(indices[:, 0]):
        raise Error("labels_indices is not in order")
    losses, gradient = np.zeros(batch, inputs.dtype), np.zeros_like(inputs)
    rows = np.split(values, np.searchsorted(indices[:, 0], np.arange(1, batch)))
    for row, (labels, length) in enumerate(zip(rows, lengths)):
        if not len(labels):
            raise Error(f"sequence {row} has no labels")
        if not length or (len(labels) > length and ignore_longer_outputs_than_inputs):
            continue
        labels = labels[run_starts(np, labels)] if preprocess_collapse_repeated else labels
        labels = labels[: np.max((labels < classes - 1).nonzero(), initial=-1) + 1]  # blanks may pad the end
        check_indices(labels, classes - 1)
        if len(labels) > length:
            raise Error(f"sequence {row} has {length} steps, too few for its {len(labels)} labels")
        logits = inputs[:length, row].astype(np.float64)
        losses[row], gradient[:length, row] = _loss(logits, labels, ctc_merge_repeated)
    return losses, gradient
