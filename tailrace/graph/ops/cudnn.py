"""The recurrent layers of a model that was exported on a GPU, as products and loops."""

from __future__ import annotations

import functools
from typing import Any

from tailrace.graph.apply import apply
from tailrace.graph.apply import raw_ops as ops
from tailrace.graph.node import Tensor
from tailrace.graph.ops.arithmetic import cast, widen
from tailrace.graph.ops.cudnn_params import DIRECTIONS, GATES, length_of, pieces_of
from tailrace.graph.ops.parameters import parameters_of
from tailrace.graph.ops.primitives import (
    concat,
    filled,
    is_empty,
    positions,
    reshape,
    transpose,
    window,
    zeros,
)
from tailrace.graph.ops.rules import (
    expect_rank,
    expect_shape,
    product,
)
from tailrace.registry import ShapeError, Spec, Specs, lowering, op
from tailrace.registry.dtypes import FLOATS, bool_, int8, int32

OUTPUTS = ("output", "output_h", "output_c", "reserve_space")


@op("CudnnRNNV3", types="T T T T int32", outputs=(*OUTPUTS, "host_reserved"), dtypes=FLOATS)
@parameters_of(pieces_of)
def rnn_v3(
    input: Spec,
    input_h: Spec,
    input_c: Spec,
    params: Spec,
    sequence_lengths: Spec,
    *,
    dropout: float = 0.0,
    is_training: bool = True,
    time_major: bool = True,
    **attrs: Any,
) -> Specs:
    """Layers of an LSTM, a GRU or a plain RNN. Past a sequence's end, its output is 0."""
    *leading, features = expect_rank(input, "input", 3)
    batch, ways = leading[time_major], DIRECTIONS.get(attrs["direction"], 1)
    state = expect_shape(input_h, "input_h", (None, batch, None) if time_major else (batch, None, None))
    if lstm := attrs["rnn_mode"] == "lstm":
        state = expect_shape(input_c, "input_c", state)
    expect_shape(sequence_lengths, "sequence_lengths", (batch,))
    if (stacked := state[not time_major]) and stacked % ways:
        raise ShapeError(f"input_h is {input_h}, but must have a state for both directions of each layer")
    layers = stacked and stacked // ways
    expect_shape(params, "params", (length_of(pieces_of(layers, state[2], features, **attrs)),))
    if dropout and is_training and (layers or 0) > 1:
        raise ShapeError("dropout between layers is for training, which is not supported")
    shapes = (*leading, product([ways, state[2]])), state, state if lstm else (), (0,)
    return *[Spec(input.dtype, shape) for shape in shapes], Spec(int8, ())


def _declare_older(name: str, outputs: tuple[str, ...]) -> None:
    @op(name, types="T T T T", outputs=outputs, dtypes=FLOATS)
    @parameters_of(rnn_v3, without=["num_proj", "time_major"])
    def rnn(input: Spec, input_h: Spec, input_c: Spec, params: Spec, **attrs: Any) -> Specs:
        """CudnnRNNV3, with time first and all sequences whole."""
        return rnn_v3(input, input_h, input_c, params, Spec(int32, None), **attrs)[: len(outputs)]


_declare_older("CudnnRNN", OUTPUTS)
_declare_older("CudnnRNNV2", (*OUTPUTS, "host_reserved"))


@op("_Recurrence", types="T bool T T T T", outputs=("output", "h", "c"))
def _recurrence(given: Spec, live: Spec, weights: Spec, bias: Spec, h: Spec, c: Spec, *, mode: str) -> Specs:
    """One direction of a layer, over the input's share of the gates: [time, batch, gates * units].

    `h @ weights + bias` is the state's share. Where `live`, [time, batch, 1], is false, a step is skipped.
    """
    return Spec(h.dtype, (given.dims[0], *h.dims)), Spec(h.dtype, h.shape), Spec(c.dtype, c.shape)


@lowering("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3")
def _rnn(
    input: Tensor,
    h: Tensor,
    c: Tensor,
    params: Tensor,
    lengths: Tensor | None = None,
    *,
    rnn_mode: str,
    direction: str,
    time_major: bool = True,
    specs: Specs,
) -> list[Tensor]:
    x, params = widen(input if time_major else transpose(input, (1, 0, 2))), widen(params)
    (time, batch, _), stacked, units = x.shape, int(h.shape[not time_major]), h.shape[2]
    ways, gates, lstm = DIRECTIONS[direction], GATES[rnn_mode] * units, rnn_mode == "lstm"
    spare = [zeros(out.dtype, out.dims) for out in specs]
    if is_empty(specs[0]):
        return [spare[0], h, c if lstm else spare[2], *spare[3:]]
    live = filled(True, bool_, (time, batch, 1))
    if lengths is not None:
        lengths = reshape(apply("_InRange", lengths, 0, time), (batch, 1))
        live = cast(positions(time, 2), lengths.dtype) < lengths
    # Whatever their shape says, TensorFlow hands cuDNN the states as they lie, to be read layer by layer.
    firsts = [
        ops.Unpack(reshape(widen(z), (stacked, batch, units)), num=stacked) for z in (h, c if lstm else h)
    ]
    lasts, start, biases = [], 0, params.size - 2 * gates * stacked
    for layer in range(0, stacked, ways):
        outputs = []
        for i in range(layer, layer + ways):
            products = []
            for j, width in enumerate((x.shape[2], units)):
                matrix = transpose(reshape(window(params, 0, start, gates * width), (gates, width)), (1, 0))
                products.append((matrix, window(params, 0, biases + (2 * i + j) * gates, gates)))
                start += gates * width
            turned = functools.partial(ops.ReverseV2, axis=[0] * (i - layer))
            (matrix, bias), recurrent = products
            given, state = turned(x) @ matrix + bias, [z[i] for z in firsts]
            y, *state = apply("_Recurrence", given, turned(live), *recurrent, *state, mode=rnn_mode)
            outputs.append(turned(y))
            lasts.append(state)
        x = concat(outputs, 2)
    states = [reshape(cast(concat(column, 0), h.dtype), h.shape) for column in zip(*lasts)]
    y = cast(x if time_major else transpose(x, (1, 0, 2)), h.dtype)
    return [y, states[0], states[1] if lstm else spare[2], *spare[3:]]
