"""Non-max suppression."""

from __future__ import annotations

from tailrace.kernels.gpu.constants import SUPPRESSING_THREADS
from tailrace.kernels.gpu.source import Source
from tailrace.kernels.gpu.topk import top_k_into
from tailrace.kernels.native import Buffer, Step
from tailrace.registry import kernel
from tailrace.registry.dtypes import float32, int32

NMS_CU = Source("nms.cu")

BOX_FLOATS = 5  # four sides and the area


@kernel("_Suppress", device="gpu", native=True)
def suppress(
    step: Step, boxes: Buffer, scores: Buffer, *, limit: int, iou_threshold: float, score_threshold: float
) -> None:
    batch, classes, n = scores.shape
    ranked, order = step.scratch(float32, scores.shape), step.scratch(int32, scores.shape)
    top_k_into(step, scores, n, ranked, order)
    step.launch(
        NMS_CU["suppress"],
        *(boxes, ranked, order, step.scratch(float32, [batch, classes, limit, BOX_FLOATS]), *step.outputs),
        *(n, classes, boxes.shape[2], limit, float(iou_threshold), float(score_threshold)),
        blocks=batch * classes,
        threads=SUPPRESSING_THREADS,
    )
