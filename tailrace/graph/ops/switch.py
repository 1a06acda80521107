"""TensorFlow 1's conditionals. They have no kernels: graph/passes/conds.py turns them into If and Case."""

from __future__ import annotations

from functools import reduce

from tailrace.graph.ops.rules import expect_parts, expect_rank
from tailrace.registry import ShapeError, Spec, Specs, dtypes, op

SWITCHES = ("Switch", "_SwitchN")


@op("Switch", types="T bool", outputs=("output_false", "output_true"))
def switch(data: Spec, pred: Spec) -> Specs:
    """Sends `data` to the output that `pred` names. What depends on the other one does not run."""
    expect_rank(pred, "pred", 0)
    return [data, data]


@op("_SwitchN", types="T int32", outputs=("*outputs",))
def switch_n(data: Spec, output_index: Spec, *, num_outs: int) -> Specs:
    """Sends `data` to one of its outputs: the last, if the index is out of range."""
    expect_parts(num_outs, "num_outs")
    return [data] * num_outs


@op("Merge", types="N*T", outputs=("output", "value_index"))
def merge(inputs: Specs) -> Specs:
    """The first input that has been computed, and its position."""
    if not inputs:
        raise ShapeError("Merge needs an input")
    return [reduce(Spec.join, inputs), Spec(dtypes.int32, ())]
