"""TensorFlow's fused LSTM and GRU ops, as the products and gates that they stand for."""

from __future__ import annotations

from typing import Any

from tailrace.graph.apply import raw_ops as ops
from tailrace.graph.node import Tensor
from tailrace.graph.ops.parameters import parameters_of
from tailrace.graph.ops.primitives import concat, reshape, window, zeros
from tailrace.graph.ops.rules import count, expect_rank, expect_shape, product, total
from tailrace.registry import Dim, ShapeError, Spec, Specs, lowering, op
from tailrace.registry.dtypes import FLOATS

STAGES = ("i", "cs", "f", "o", "ci", "co", "h")


def _check_gates(features: Dim, cells: Dim, gates: Dim, w: Spec, b: Spec) -> None:
    expect_shape(w, "the weights", (total([features, cells]), gates))
    expect_shape(b, "the bias", (gates,))


@op("LSTMBlockCell", types="T T T T T T T T", outputs=STAGES, dtypes=FLOATS)
def lstm_cell(
    x: Spec,
    cs_prev: Spec,
    h_prev: Spec,
    w: Spec,
    wci: Spec,
    wcf: Spec,
    wco: Spec,
    b: Spec,
    *,
    forget_bias: float = 1.0,
    cell_clip: float = 3.0,
    use_peephole: bool = False,
) -> Specs:
    """One step of an LSTM. The columns of `w` are the input, cell, forget and output gates in turn."""
    batch, features = expect_rank(x, "x", 2)
    state = expect_shape(h_prev, "h_prev", expect_shape(cs_prev, "cs_prev", (batch, None)))
    _check_gates(features, state[1], product([4, state[1]]), w, b)
    for peephole in (wci, wcf, wco) if use_peephole else ():
        expect_shape(peephole, "each peephole", state[1:])
    return [Spec(x.dtype, state)] * len(STAGES)


def lstm_step(
    sums: Tensor,
    cell: Tensor,
    peepholes: list[Tensor],
    forget_bias: float,
    cell_clip: float,
    use_peephole: bool,
) -> tuple[Tensor, ...]:
    i, c, f, o = ops.Split(1, sums, num_split=4)
    if use_peephole:
        i, f = i + cell * peepholes[0], f + cell * peepholes[1]
    i, c, f = ops.Sigmoid(i), ops.Tanh(c), ops.Sigmoid(f + forget_bias)
    cell = i * c + f * cell
    if cell_clip > 0:
        cell = ops.ClipByValue(cell, -cell_clip, cell_clip)
    o, squashed = ops.Sigmoid(o + cell * peepholes[2] if use_peephole else o), ops.Tanh(cell)
    return i, cell, f, o, c, squashed, o * squashed


@lowering("LSTMBlockCell")
def _lstm_cell(x: Tensor, cell: Tensor, h: Tensor, w: Tensor, *vectors: Tensor, **attrs: Any) -> Any:
    *peepholes, b = vectors
    return lstm_step(concat([x, h], 1) @ w + b, cell, peepholes, **attrs)


@op("BlockLSTM", types="int64 T T T T T T T T", outputs=STAGES, dtypes=FLOATS)
@parameters_of(lstm_cell)
def lstm(seq_len_max: Spec, x: Spec, *inputs: Spec, **attrs: Any) -> Specs:
    """LSTMBlockCell over the first `seq_len_max` steps of x, which is [time, batch, features]; then zeros."""
    (time, *step), used = expect_rank(x, "x", 3), count(seq_len_max, "seq_len_max")
    if time is not None and used is not None and used > time:
        raise ShapeError(f"seq_len_max={used}, but x has only {time} steps")
    stages = lstm_cell(Spec(x.dtype, step), *inputs, **attrs)
    return [Spec(x.dtype, (time, *stage.dims)) for stage in stages]


@lowering("BlockLSTM", const_inputs=("seq_len_max",))
def _lstm(used: int, x: Tensor, cell: Tensor, h: Tensor, w: Tensor, *vectors: Tensor, **attrs: Any) -> Any:
    """Unrolled. If the number of steps is symbolic, a rewrite makes a loop instead."""
    (time, batch, features), cells, (*peepholes, b) = x.shape, h.shape[1], vectors
    # The inputs of all steps share one product, so that each step reads only the recurrent weights.
    given, recurrent = x @ window(w, 0, 0, features) + b, window(w, 0, features, cells)
    steps = []
    for t in range(used):
        sums = reshape(window(given, 0, t, 1), (batch, 4 * cells)) + h @ recurrent
        stages = lstm_step(sums, cell, peepholes, **attrs)
        cell, h = stages[1], stages[-1]
        steps.append([reshape(stage, (1, batch, cells)) for stage in stages])
    steps.append([zeros(x.dtype, (time - used, batch, cells))] * len(STAGES))
    return [concat(column, 0) for column in zip(*steps)]


@op("BlockLSTMV2", types="int64 T T T T T T T T", outputs=STAGES, dtypes=FLOATS)
@parameters_of(lstm, without=["forget_bias"])
def lstm_v2(*inputs: Spec, cell_clip: float = 0.0, **attrs: Any) -> Specs:
    """BlockLSTM with no forget bias, and with the forget gate's columns before the cell's."""
    return lstm(*inputs, **attrs)


@lowering("BlockLSTMV2")
def _lstm_v2(used: Tensor, x: Tensor, cell: Tensor, h: Tensor, *weights: Tensor, **attrs: Any) -> Any:
    def reordered(z: Tensor) -> Tensor:
        return concat(
            [window(z, -1, gate * h.shape[1], h.shape[1]) for gate in (0, 2, 1, 3)], len(z.shape) - 1
        )

    w, *peepholes, b = weights
    return ops.BlockLSTM(used, x, cell, h, reordered(w), *peepholes, reordered(b), forget_bias=0.0, **attrs)


@op("GRUBlockCell", types="T T T T T T", outputs=("r", "u", "c", "h"), dtypes=FLOATS)
def gru_cell(x: Spec, h_prev: Spec, w_ru: Spec, w_c: Spec, b_ru: Spec, b_c: Spec) -> Specs:
    """One step of a GRU: the reset and update gates, the candidate, and the new state."""
    batch, features = expect_rank(x, "x", 2)
    state = expect_shape(h_prev, "h_prev", (batch, None))
    for w, b, gates in ((w_ru, b_ru, product([2, state[1]])), (w_c, b_c, state[1])):
        _check_gates(features, state[1], gates, w, b)
    return [Spec(x.dtype, state)] * 4


@lowering("GRUBlockCell")
def _gru_cell(x: Tensor, h: Tensor, w_ru: Tensor, w_c: Tensor, b_ru: Tensor, b_c: Tensor) -> Any:
    gates, cells = ops.Sigmoid(concat([x, h], 1) @ w_ru + b_ru), h.shape[1]
    reset, update = window(gates, 1, 0, cells), window(gates, 1, cells, cells)
    candidate = ops.Tanh(concat([x, h * reset], 1) @ w_c + b_c)
    return reset, update, candidate, update * (h - candidate) + candidate
