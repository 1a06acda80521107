"""`_RowLoop` on the GPU: one kernel, in which a block or a cluster takes a row through all its steps."""

from __future__ import annotations

from collections.abc import Sequence

from tailrace.kernels.gpu.row_loop.tiling import best_tiling
from tailrace.kernels.gpu.row_loop.writer import CellWriter
from tailrace.kernels.gpu.source import Source
from tailrace.kernels.native import Buffer, Step
from tailrace.kernels.native.cell import Cell, stretches
from tailrace.registry import kernel
from tailrace.registry.sizes import Int, ceil_div, hint, provably, same, sym_min

ROW_LOOP_CU = Source("row_loop/row_loop.cu")
MOST_CLUSTERS = 1 << 10  # with more rows, each takes several
STRETCH_CYCLES = 1 << 25


@kernel("_RowLoop", device="gpu", native=True, strided=True)
def row_loop(step: Step, operands: Sequence[Buffer], *, steps: Int, cell: Cell) -> object:
    rows = operands[0].shape[0]
    moving = {n for stage in cell.stages for n in stage.loads if not _is_invariant(operands[n])}
    tiling = best_tiling(cell, moving, hint(rows), step.device.architecture)  # type: ignore[attr-defined]
    if tiling is None:
        return NotImplemented
    code = ROW_LOOP_CU["row_loop", tiling.vectors[-1], tiling.blocks, tiling.threads]
    most = ceil_div(STRETCH_CYCLES, tiling.cycles(hint(rows)))
    for stretch, inputs in stretches(step, cell, operands, steps, most):
        buffers = [*inputs, *step.outputs]
        step.launch(
            code._replace(functor=CellWriter(tiling, buffers, len(inputs)).functor()),
            *(*stretch, rows, *[y for x in buffers for y in (x, x.strides)]),
            blocks=sym_min(rows, MOST_CLUSTERS) * tiling.blocks,
            threads=tiling.threads,
            shared=tiling.shared_bytes,
            cluster=tiling.blocks,
            resident=1,
        )
    return None


def _is_invariant(sequence: Buffer) -> bool:
    """Such a one is loaded even if there is no step, so there must be something to load."""
    return same(sequence.strides[0], 0) and provably(sequence.storage.nbytes > 0)
