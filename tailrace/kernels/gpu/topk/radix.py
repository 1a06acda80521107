"""TopK for a large k, in passes over whole rows: a search for the k-th rank, and a radix sort."""

from __future__ import annotations

from typing import NamedTuple

from tailrace.kernels.gpu.constants import BOUND_BINS, BYTE_BINS, DIGIT_BITS, SEARCH_WORDS
from tailrace.kernels.gpu.grids import FULL_GRID, THREADS, zeroed_words
from tailrace.kernels.gpu.scan import scan_tiles
from tailrace.kernels.gpu.source import Source
from tailrace.kernels.gpu.topk.job import TopKJob
from tailrace.kernels.native import Buffer, Step
from tailrace.registry import DType
from tailrace.registry.dtypes import uint32, uint64
from tailrace.registry.sizes import Int, ceil_div, hint, same, upper_bound

SEARCH_CU, RADIX_CU = Source("topk/search.cu"), Source("topk/radix.cu")

LEAST_PART = 8192  # elements that repay a block's histogram
BINS = {"ByByte": BYTE_BINS, "ByBound": BOUND_BINS}
MOST_ITEMS = 16  # for each thread of a tile
TILE_BYTES = 36 << 10  # of values and indices, in shared memory
FEW_TILES = 16  # of a row, whose counts each block adds up for itself
RESIDENT = 3  # blocks on a multiprocessor, which caps their registers


class Tiles(NamedTuple):
    """How a pass cuts each row, and what each tile has for each bin."""

    number: Int
    items: int  # for each thread
    counts: Buffer
    summed: bool


def keep_best(step: Step, job: TopKJob) -> None:
    """Leaves the best k in the results, not yet sorted, but with ties in order."""
    x, _, values, indices, rows, width, k = job
    searches = _search(step, job)
    tiles = _count_bins(step, job, "ByBound", searches)
    step.launch(
        RADIX_CU["keep_tiles", x.dtype, indices.dtype, tiles.items],
        *(x, values, indices, tiles.counts, width, k, tiles.number, tiles.summed, searches),
        blocks=rows * tiles.number,
    )


def sort(step: Step, job: TopKJob) -> None:
    """A pass for each byte, from the lowest. They go back and forth between scratch and the results."""
    passes = job.x.dtype.itemsize
    if passes == 1:
        return _sort_by_byte(step, job, 0)
    if not same(job.k, job.width):
        keep_best(step, job)
        job = job.after(job)
    there = job.in_scratch(step, job.k)
    back = job.after(there)
    for byte in range(0, passes, 2):
        _sort_by_byte(step, there.after(back) if byte else there, byte)
        _sort_by_byte(step, back, byte + 1)


def _sort_by_byte(step: Step, job: TopKJob, byte: int) -> None:
    tiles = _count_bins(step, job, "ByByte", byte)
    step.launch(
        RADIX_CU["sort_by_byte", job.x.dtype, job.indices.dtype, tiles.items],
        *(*job.buffers, tiles.counts, job.width, job.k, tiles.number, tiles.summed, byte),
        blocks=job.rows * tiles.number,
        resident=RESIDENT,
    )


def _search(step: Step, job: TopKJob) -> Buffer:
    x, rows, width, k = job.x, job.rows, job.width, job.k
    parts = min(ceil_div(FULL_GRID, hint(rows)), upper_bound(width) // LEAST_PART)
    if parts <= 1:
        searches = step.scratch(uint64, [rows, SEARCH_WORDS])
        step.launch(SEARCH_CU["search_rows", x.dtype], x, searches, width, k, blocks=rows)
        return searches
    searches, histograms = zeroed_words(step, rows * SEARCH_WORDS), zeroed_words(step, rows * 2**DIGIT_BITS)
    count, settle = SEARCH_CU["count_digits", x.dtype], SEARCH_CU["settle_digit", x.dtype]
    for _digit in range(ceil_div(8 * x.dtype.itemsize, DIGIT_BITS)):
        step.launch(count, x, searches, histograms, width, parts, blocks=rows * parts)
        step.launch(settle, searches, histograms, k, blocks=rows)
    return searches


def most_items(value: DType, index: DType) -> int:
    return min(MOST_ITEMS, TILE_BYTES // THREADS // (value.itemsize + index.itemsize))


def _count_bins(step: Step, job: TopKJob, rule: str, setting: Buffer | int) -> Tiles:
    x, rows, width = job.x, job.rows, job.width
    widest = upper_bound(width)
    items = ceil_div(widest, THREADS * ceil_div(widest, THREADS * most_items(x.dtype, job.indices.dtype)))
    tiles = ceil_div(width, THREADS * items)
    counts = step.scratch(uint32 if widest < 2**32 else uint64, [rows, tiles, BINS[rule]])
    code = RADIX_CU["count_bins", x.dtype, f"{rule}<{x.dtype.name}>"]
    step.launch(code, x, counts, width, tiles, THREADS * items, setting, blocks=rows * tiles)
    if summed := upper_bound(tiles) > FEW_TILES:
        scan_tiles(step, counts, counts)
    return Tiles(tiles, items, counts, summed)
