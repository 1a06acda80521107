"""The last step of a beam search, which traces each beam back through its parents."""

from __future__ import annotations

import numpy as np

from tailrace.kernels.arrays.indices import check_indices
from tailrace.registry import Array, kernel


@kernel("GatherTree", "Addons>GatherTree", device="cpu")
def gather_tree(step_ids: Array, parent_ids: Array, lengths: Array, end_token: Array) -> Array:
    time, batch, width = step_ids.shape
    beams, parents = np.full_like(step_ids, end_token), np.tile(np.arange(width), (batch, 1))
    for step in reversed(range(time)):
        (rows,) = (step < lengths).nonzero()
        check_indices(chosen := parents[rows], width)
        beams[step, rows], parents[rows] = (
            ids[step, rows[:, None], chosen] for ids in (step_ids, parent_ids)
        )
    return np.where(np.logical_or.accumulate(beams == end_token), end_token, beams)
