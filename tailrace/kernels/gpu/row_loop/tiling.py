"""Tiling: how the threads of a cluster share a cell's row, and where each keeps its weights."""

from __future__ import annotations

import itertools

from tailrace.kernels.gpu.grids import THREADS, WARP, power_of_two
from tailrace.kernels.native.cell import Cell, Stage
from tailrace.registry.dtypes import float32
from tailrace.registry.sizes import ceil_div

CLUSTERS, CLUSTER_ARCHITECTURE = (1, 2, 4, 8), 90  # blocks that may share a row
SHARED_KIB = {0: 48, 75: 64, 80: 163, 86: 99, 90: 227, 110: 99}  # for a block, from each architecture on
MOST_THREADS, MOST_REGISTERS, REGISTER_FILE = 1024, 255, 1 << 16
SPARE_REGISTERS = 48  # for all but the weights and the sequences
PACK = 4  # terms that a thread takes in a round
# With fewer for each thread of a team, adding up their sums takes longer than making them.
LEAST_TERMS, LEAST_PRODUCTS = 16, 32
AHEAD, FEW_WEIGHTS = 4, 96  # a thread with so few gets through several steps in the time of one load

# A model of the cycles that one step takes, on about as many multiprocessors as a large GPU has.
MULTIPROCESSORS, PRODUCTS_PER_CYCLE, SHARED_FLOATS_PER_CYCLE = 128, 128, 32
STAGE_CYCLES, EXCHANGE_CYCLES = 300, 400
LAUNCHES_CYCLES, LAUNCHED_PRODUCTS_PER_CYCLE = 15_000, 8192  # of a loop that launches kernels instead


def best_tiling(cell: Cell, moving: set[int], rows: int, architecture: int) -> Tiling | None:
    """None if the weights do not fit, or if there are so many rows that whole products are quicker."""
    room = SHARED_KIB[max(n for n in SHARED_KIB if n <= architecture)] << 10
    sizes = CLUSTERS if architecture >= CLUSTER_ARCHITECTURE else (1,)
    tilings = [Tiling(cell, moving, blocks) for blocks in sizes if _keeps_busy(cell, blocks)]
    launched = LAUNCHES_CYCLES + rows * cell.weights // LAUNCHED_PRODUCTS_PER_CYCLE
    fitting = [x for x in tilings if x.threads <= MOST_THREADS and x.shared_bytes < room]
    return min([x for x in fitting if x.cycles(rows) <= launched], key=lambda x: x.cycles(rows), default=None)


def _keeps_busy(cell: Cell, blocks: int) -> bool:
    """Whether each block has columns in each stage. One that sent nothing could fall behind unnoticed."""
    return all((blocks - 1) * ceil_div(stage.width, blocks) < stage.width for stage in cell.stages)


def _slices(cell: Cell, stage: Stage, columns: int) -> int:
    """Threads for each column."""
    depth, products = max(map(cell.depth, stage.products), default=0), cell.weights_in(stage) // stage.width
    most = min(THREADS // columns, depth // LEAST_TERMS, products // LEAST_PRODUCTS, WARP)
    return power_of_two(max(most, 1) + 1) // 2


class Tiling:
    """Shared memory holds two sets of vectors, and then the weights that the registers have no room for."""

    def __init__(self, cell: Cell, moving: set[int], blocks: int) -> None:
        """`moving` are the sequences that change from step to step."""
        self.cell, self.moving, self.blocks = cell, moving, blocks
        columns = [ceil_div(stage.width, blocks) for stage in cell.stages]
        self.slices = [_slices(cell, stage, n) for stage, n in zip(cell.stages, columns)]
        self.threads = WARP * ceil_div(max(n * slices for n, slices in zip(columns, self.slices)), WARP)
        multiple = PACK * max(self.slices)
        # Where each vector starts in a set, and then the length of that.
        self.vectors = [0, *itertools.accumulate(ceil_div(n, multiple) * multiple for n in cell.widths)]
        # For each stage and product, the rounds of a thread, and the floats that it needs in each.
        shares = {
            (i, j): (ceil_div(cell.depth(product), PACK * self.slices[i]), PACK * len(product.weights))
            for i, stage in enumerate(cell.stages)
            for j, product in enumerate(stage.products)
        }
        self.weights = sum(rounds * floats for rounds, floats in shares.values())
        self.ahead = AHEAD if self.weights <= FEW_WEIGHTS and self.threads <= THREADS else 1
        self.kept: dict[tuple[int, int], int] = {}  # rounds in registers
        self.spilled: dict[tuple[int, int], int] = {}  # where the others start
        self.shared_floats, free = 2 * self.vectors[-1], self._free_registers()
        for key, (rounds, floats) in shares.items():
            self.kept[key] = kept = min(rounds, free // floats)
            self.spilled[key], free = self.shared_floats, free - kept * floats
            self.shared_floats += (rounds - kept) * floats * self.threads
        self.shared_bytes = self.shared_floats * float32.itemsize

    def _free_registers(self) -> int:
        """Each quarter of the register file serves a quarter of the warps."""
        own = min(MOST_REGISTERS, REGISTER_FILE // (4 * WARP * ceil_div(self.threads, 4 * WARP)))
        loads = sum(len(stage.loads) for stage in self.cell.stages) + len(self.moving) * (2 * self.ahead + 2)
        return max(own - SPARE_REGISTERS - loads, 0)

    def cycles(self, rows: int) -> int:
        products = self.weights * self.threads // PRODUCTS_PER_CYCLE
        loads = self.shared_floats // SHARED_FLOATS_PER_CYCLE
        waits = len(self.cell.stages) * (STAGE_CYCLES + EXCHANGE_CYCLES * (self.blocks > 1))
        return (products + loads + waits) * ceil_div(rows * self.blocks, MULTIPROCESSORS)
