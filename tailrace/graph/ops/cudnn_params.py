"""The one vector in which cuDNN keeps the weights of recurrent layers.

It holds the matrices of all layers, and then their biases. Each direction of a layer has a matrix for
each gate's input, [units, features], then one for each gate's state, and a bias for each.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tailrace.graph.apply import constant
from tailrace.graph.apply import raw_ops as ops
from tailrace.graph.node import Tensor
from tailrace.graph.ops.parameters import parameters_of
from tailrace.graph.ops.primitives import concat, reshape
from tailrace.graph.ops.rules import (
    count,
    expect_choice,
    expect_dtype,
    expect_parts,
    expect_shape,
    product,
    total,
)
from tailrace.registry import Dim, DType, Ints, ShapeError, Spec, Specs, lowering, op
from tailrace.registry.dtypes import FLOATS
from tailrace.registry.spec import fits

GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}  # input, forget, cell, output; reset, update, new
DIRECTIONS = {"unidirectional": 1, "bidirectional": 2}
SIZES, COUNTS = "int32 int32 int32", ("num_layers", "num_units", "input_size")


def pieces_of(
    layers: Dim,
    units: Dim,
    features: Dim,
    *,
    rnn_mode: str = "lstm",
    input_mode: str = "linear_input",
    direction: str = "unidirectional",
    num_proj: int = 0,
) -> list[Ints] | None:
    """The shapes of the matrices and of the biases, in the order in which they lie."""
    expect_choice(rnn_mode, "rnn_mode", *GATES)
    expect_choice(direction, "direction", *DIRECTIONS)
    expect_choice(input_mode, "input_mode", "linear_input", "auto_select")
    if num_proj:
        raise ShapeError(f"num_proj={num_proj} is not supported: the state cannot be projected")
    if layers is None or units is None or features is None:
        return None
    if input_mode == "auto_select" and units == features:
        raise ShapeError("auto_select would skip the product with the input, which is not supported")
    expect_parts(layers, "the number of layers")
    ways = DIRECTIONS[direction]
    widths = [features if i < ways else ways * units for i in range(layers * ways)]
    matrices = [(units, n) for width in widths for n in (width, units) for _ in range(GATES[rnn_mode])]
    return [*matrices, *[(units,)] * len(matrices)]


def length_of(pieces: list[Ints] | None) -> Dim:
    return None if pieces is None else total([*map(product, pieces)])


def _laid_out(sizes: Specs, attrs: dict[str, Any]) -> list[Ints] | None:
    layers, units, features = map(count, sizes, COUNTS)
    return pieces_of(layers, units, features, **attrs)


@op("CudnnRNNParamsSize", types=SIZES, outputs=("params_size",))
@parameters_of(pieces_of)
def params_size(
    num_layers: Spec, num_units: Spec, input_size: Spec, *, T: DType, S: DType, **attrs: Any
) -> Spec:
    """The length of the vector of weights."""
    size = length_of(_laid_out([num_layers, num_units, input_size], attrs))
    return Spec.of_entries(expect_dtype(S, "S"), np.array([size], object))


def _split(sizes: Specs, params: Spec, counts: Ints, attrs: dict[str, Any]) -> Specs:
    pieces = _laid_out(sizes, attrs)
    expect_shape(params, "params", (length_of(pieces),))
    expect_parts(counts[0], "the number of matrices")
    if counts[0] != counts[1] or (pieces and len(pieces) != sum(counts)):
        raise ShapeError(f"these layers do not have {counts[0]} matrices and {counts[1]} biases")
    return [
        Spec(params.dtype, shape) for shape in pieces or [(None, None)] * counts[0] + [(None,)] * counts[1]
    ]


@op("CudnnRNNParamsToCanonical", types=f"{SIZES} T", outputs=("*weights", "*biases"), dtypes=FLOATS)
@parameters_of(pieces_of, without=["num_proj"])
def to_canonical(
    num_layers: Spec, num_units: Spec, input_size: Spec, params: Spec, *, num_params: int, **attrs: Any
) -> Specs:
    """The matrices and the biases in a vector of weights."""
    return _split([num_layers, num_units, input_size], params, (num_params,) * 2, attrs)


@op("CudnnRNNParamsToCanonicalV2", types=f"{SIZES} T", outputs=("*weights", "*biases"), dtypes=FLOATS)
@parameters_of(pieces_of)
def to_canonical_v2(
    num_layers: Spec,
    num_units: Spec,
    input_size: Spec,
    params: Spec,
    *,
    num_params_weights: int,
    num_params_biases: int,
    **attrs: Any,
) -> Specs:
    """CudnnRNNParamsToCanonical, with the two counted apart."""
    return _split([num_layers, num_units, input_size], params, (num_params_weights, num_params_biases), attrs)


@op(
    "CudnnRNNCanonicalToParams",
    types=f"{SIZES} num_params*T num_params*T",
    outputs=("params",),
    dtypes=FLOATS,
)
@op(
    "CudnnRNNCanonicalToParamsV2",
    types=f"{SIZES} num_params_weights*T num_params_biases*T",
    outputs=("params",),
    dtypes=FLOATS,
)
@parameters_of(pieces_of, without=["num_proj"])
def from_canonical(
    num_layers: Spec, num_units: Spec, input_size: Spec, weights: Specs, biases: Specs, **attrs: Any
) -> Spec:
    """The vector of weights that holds these matrices and biases."""
    pieces, sizes = (
        _laid_out([num_layers, num_units, input_size], attrs),
        [x.size for x in (*weights, *biases)],
    )
    if not weights or (pieces and not fits((*map(product, pieces),), (*sizes,))):
        raise ShapeError(f"these layers do not have matrices and biases of the sizes {sizes}")
    return Spec(weights[0].dtype, (length_of(pieces),))


@lowering("CudnnRNNParamsSize", const_inputs=COUNTS)
def _params_size(*sizes: int, specs: Specs) -> Tensor:
    return constant(specs[0].value)


@lowering("CudnnRNNParamsToCanonical", "CudnnRNNParamsToCanonicalV2", const_inputs=COUNTS)
def _to_canonical(layers: int, units: int, features: int, params: Tensor, *, specs: Specs) -> list[Tensor]:
    parts = ops.SplitV(params, [out.size for out in specs], 0, num_split=len(specs))
    return [reshape(part, out.dims) for part, out in zip(parts, specs)]


@lowering("CudnnRNNCanonicalToParams", "CudnnRNNCanonicalToParamsV2", const_inputs=COUNTS)
def _from_canonical(
    layers: int, units: int, features: int, weights: list[Tensor], biases: list[Tensor]
) -> Tensor:
    return concat([reshape(x, (x.size,)) for x in (*weights, *biases)], 0)
