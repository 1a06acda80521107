"""TopK: which method serves a shape, and the methods that compare keys. radix.py has the others."""

from __future__ import annotations

from typing import NamedTuple

from tailrace.kernels.gpu.grids import (
    FULL_GRID,
    THREADS,
    VECTOR_BYTES,
    WARP,
    blocks_for,
    pack_length,
    pieces,
    power_of_two,
)
from tailrace.kernels.gpu.source import Source
from tailrace.kernels.gpu.topk import radix
from tailrace.kernels.gpu.topk.job import Job
from tailrace.kernels.native import Buffer, Step
from tailrace.registry import kernel
from tailrace.registry.dtypes import REALS, uint8

TOPK_CU, SORT_CU, MERGE_CU = Source("topk/topk.cu"), Source("topk/sort.cu"), Source("topk/merge.cu")

SHORT_ROW = 1024  # up to here, a row has too little work for a block
FEW = 16  # keys that a thread can keep sorted in its registers
LANE_SHARE = 64  # elements of a short row for each lane, which outweigh the merging of lanes
SMALL_K, BLOCK_K = 256, 2048  # the most that the small and the large form of `top_by_groups` select
LEAST_PART = 4096  # elements that repay a block's search
MOST_PARTS = 512  # of all rows together; more would only add to the next round
LEAST_PARTS = 4  # of a row, to repay a second round
SHRINKAGE = 16  # a round keeps at most this fraction of a part, which bounds its scratch
MANY_ROUNDS, SMALL_INPUT = 1 << 19, 1 << 24  # elements, of a row and in all
SORT_SHARE = 4  # a row that fits a block is sorted if k is more than this fraction of it
# Up to this width, and from this size of element, a whole row takes fewer passes to merge than by its bytes.
MERGED_ROW, MERGED_BYTES = 1 << 16, 4
RESIDENT_SORTS = 4  # blocks on a multiprocessor, which caps their registers


class Keys(NamedTuple):
    """The integer type that holds a rank and a place, each in one half."""

    name: str
    nbytes: int

    @classmethod
    def of(cls, x: Buffer, width: int) -> Keys:
        half = max(2, x.dtype.itemsize, power_of_two(pieces(width.bit_length(), 8)))
        return cls(f"uint{16 * half}", 2 * half)

    @property
    def most_items(self) -> int:
        """For each thread of a sort, within a block's 48 KB of shared memory."""
        return 17 if self.nbytes <= 8 else 9


@kernel("TopKV2", device="gpu", dtypes=REALS, const_inputs=("k",), native=True)
def top_k(step: Step, x: Buffer, k: int) -> None:
    top_k_into(step, x, k, *step.outputs)


def top_k_into(step: Step, x: Buffer, k: int, values: Buffer, indices: Buffer) -> None:
    """Along the last axis of x. All three buffers are dense."""
    _select(step, Job(x, None, values, indices, x.size // x.shape[-1], x.shape[-1], k))


def _select(step: Step, job: Job) -> None:
    if job.width <= SHORT_ROW and job.k <= FEW:
        _top_few(step, job)
    elif job.width <= SHORT_ROW or (_fits_block(job.x, job.width) and job.k * SORT_SHARE > job.width):
        _sort_rows(step, job)
    elif job.k <= BLOCK_K and not _many_slow_rounds(job):
        _top_by_groups(step, job)
    elif job.k == job.width <= MERGED_ROW and job.x.dtype.itemsize >= MERGED_BYTES:
        _merge_tiles(step, job)
    elif _fits_block(job.x, job.k) and job.x.dtype.itemsize > 1:  # bytes are sorted in the pass that selects
        radix.keep_best(step, best := job.in_scratch(step, job.k))
        _sort_rows(step, job.after(best))
    else:
        radix.sort(step, job)


def _many_slow_rounds(job: Job) -> bool:
    """With a large k, each round of groups takes longer than several passes over a small input."""
    first = job.origins is None
    return first and job.k > SMALL_K and job.width >= MANY_ROUNDS and job.rows * job.width <= SMALL_INPUT


def _fits_block(x: Buffer, width: int) -> bool:
    return width <= THREADS * Keys.of(x, width).most_items


def _team(job: Job, share: int, least_share: int, most: int) -> int:
    """Threads for a row. Each takes `share` elements, or fewer while that leaves the GPU idle."""
    spare = min(FULL_GRID * WARP // job.rows, pieces(job.width, least_share))
    return min(most, power_of_two(max(pieces(job.width, share), spare)))


def _top_few(step: Step, job: Job) -> None:
    keys, kept = Keys.of(job.x, job.width), power_of_two(job.k)
    batch = max(kept, min(power_of_two(job.width), 2 * VECTOR_BYTES // job.x.dtype.itemsize, FEW))
    team, pack = _team(job, LANE_SHARE, batch, WARP), pack_length(job.x.dtype, job.width, batch)
    code = TOPK_CU["top_few", job.x.dtype, keys.name, job.indices.dtype, kept, batch, pack]
    shared = THREADS // team * (kept + 1) * keys.nbytes
    step.launch(code, *job, team, blocks=blocks_for(job.rows * team), shared=shared)


def _sort_rows(step: Step, job: Job) -> None:
    keys = Keys.of(job.x, job.width)
    team = _team(job, keys.most_items, 5, THREADS)
    code = SORT_CU["sort_rows", job.x.dtype, keys.name, job.indices.dtype, pieces(job.width, team) | 1]
    step.launch(code, *job, team, blocks=blocks_for(job.rows * team), resident=RESIDENT_SORTS)


def _top_by_groups(step: Step, job: Job) -> None:
    """Few rows, or very long ones, are cut into parts, whose winners go on to another round."""
    x, rows, width, k = job.x, job.rows, job.width, job.k
    groups, items = (2048, 3) if k <= SMALL_K else (4096, 9)
    reach = groups * VECTOR_BYTES // x.dtype.itemsize  # of groups of one pack
    parts = min(MOST_PARTS // rows, width // max(LEAST_PART, SHRINKAGE * k))
    parts = max(parts if parts >= LEAST_PARTS else 1, pieces(width, reach * WARP))
    best = job.in_scratch(step, parts * k) if parts > 1 else job
    part = pieces(width, parts)
    keys, lanes = Keys.of(x, part), power_of_two(pieces(part, reach))
    code = TOPK_CU["top_by_groups", x.dtype, keys.name, job.indices.dtype, groups, lanes, items]
    step.launch(code, *best.buffers, width, k, parts, blocks=rows * parts)
    if parts > 1:
        _select(step, job.after(best))


def _merge_tiles(step: Step, job: Job) -> None:
    x, _, values, indices, rows, width, _ = job
    keys = Keys.of(x, width)
    tiles = pieces(width, THREADS * keys.most_items)
    items = pieces(width, THREADS * tiles) | 1
    source = step.scratch(uint8, [rows, tiles, THREADS * items, keys.nbytes])
    step.launch(
        MERGE_CU["sort_tiles", x.dtype, keys.name, items], x, source, width, tiles, blocks=rows * tiles
    )
    merge = MERGE_CU["merge_tiles", x.dtype, keys.name, indices.dtype, items]
    run, target = 1, step.scratch(uint8, source.shape)
    while 2 * run < tiles:
        step.launch(merge, x, source, target, None, None, width, tiles, run, blocks=rows * tiles)
        run, source, target = 2 * run, target, source
    step.launch(merge, x, source, None, values, indices, width, tiles, run, blocks=rows * tiles)
