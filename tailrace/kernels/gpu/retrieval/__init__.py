"""Retrieval: TopK of a product's scores, sieved in the tiles that compute them. See native/retrieval.py.

A sample of the table gives each row its first floor, so that lists seldom need thinning.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tailrace.kernels.gpu.fusion import launch_finished_rows
from tailrace.kernels.gpu.grids import THREADS, common_factor, power_of_two
from tailrace.kernels.gpu.matmul.tilings import MULTIPROCESSORS, PLAIN_RUN
from tailrace.kernels.gpu.retrieval.scoring import Scoring, Stretch
from tailrace.kernels.gpu.source import Source
from tailrace.kernels.gpu.topk import top_k_into
from tailrace.kernels.native import Buffer, Step
from tailrace.kernels.native.formula import Formula, Fusion
from tailrace.kernels.native.retrieval import DTYPES
from tailrace.registry import kernel
from tailrace.registry.dtypes import float32, int32, uint64
from tailrace.registry.layout import Layout
from tailrace.registry.sizes import Int, ceil_div, hint, same, upper_bound

SIEVE_CU = Source("retrieval/sieve.cu")

MOST_K = 1024
SAMPLED = 32  # one strip in this many, so that about this many times k scores reach the floor
MAXIMA_PER_RESULT = 2  # in the sample, at least
CACHED_SCORES = 12 << 20
SCORES_PER_RESULT, LONG_ROW = 512, 1 << 15  # a row of neither does not repay the merging of its lists
LEAST_SLACK = 64  # entries that a list may have beyond k before it is thinned


@kernel(
    "_MatMulTopK", device="gpu", dtypes=DTYPES, const_inputs=("k",), native=True, strided=True, mixed=True
)
def matmul_top_k(
    step: Step, a: Buffer, b: Buffer, operands: Sequence[Buffer], k: Int, *, scores: Formula | None
) -> object:
    (values, indices), rows, width, most_k = step.outputs, a.shape[0], b.shape[1], upper_bound(k)
    if most_k > MOST_K or (scoring := Scoring.of(step, a, b)) is None:
        return NotImplemented
    tile, (band, strip) = scoring.tile, scoring.sides
    bands, strips = ceil_div(rows, band), ceil_div(hint(width), strip)
    parts = max(1, min(tile.resident * MULTIPROCESSORS // hint(bands), strips))
    waves = ceil_div(
        max(strips // SAMPLED, least := ceil_div(most_k * MAXIMA_PER_RESULT, scoring.team)), parts
    )
    samples = max(min(waves * parts, strips), least)
    if not _is_worthwhile(scoring, hint(k), waves / ceil_div(strips, parts)):
        return NotImplemented
    capacity = most_k + max(most_k // 4, LEAST_SLACK) + strip
    lists, counts = step.scratch(uint64, (rows, parts, capacity)), step.scratch(int32, (rows, parts))
    sampled = step.scratch(float32, (rows, k))
    unstored = values.at(Layout.dense(operands[0].shape if operands else (rows, width)))
    epilogue = scores and Fusion(scores, tuple(operands), (unstored,), {})
    lanes = 1 if scoring.swapped or not operands else common_factor(width, PLAIN_RUN)

    def launch(name: str, stretch: Stretch, *arguments: Any) -> None:
        start, columns, queries, table = stretch
        pitches = queries.strides[0] if queries else 0, table.strides[0]
        launch_finished_rows(
            *(step, epilogue, unstored, lanes, scoring.matrix_units),
            SIEVE_CU[name, scoring.spelled(stretch, lanes)],
            *(
                queries,
                table,
                (rows, width, start, columns, scoring.packs, parts, bands, *pitches),
                *arguments,
            ),
            blocks=bands * parts,
            **tile.options,
        )

    for stretch in scoring.stretches(step):
        if same(stretch.start, 0):
            maxima = step.scratch(float32, (rows, samples * scoring.team))
            launch("sample_tiles", stretch, maxima, samples)
            top_k_into(step, maxima, k, sampled, step.scratch(int32, sampled.shape))
        launch("sieve_tiles", stretch, sampled, lists, counts, k, capacity)
    items, team = ceil_div(most_k, THREADS) | 1, power_of_two(ceil_div(2 * THREADS, parts))
    arguments = lists, counts, values, indices, width, k, parts, capacity, team
    step.launch(SIEVE_CU["merge_lists", items], *arguments, blocks=rows)
    return None


def _is_worthwhile(scoring: Scoring, k: int, sampled: float) -> bool:
    """`sampled` is the time that the sample takes, as a share of the product's."""
    rows, width = hint(scoring.a.shape[0]), hint(scoring.b.shape[1])
    large = rows * width > CACHED_SCORES and width >= min(k * SCORES_PER_RESULT, LONG_ROW)
    return large and (sampled * scoring.cost <= 1 or sampled * SAMPLED <= 2)
