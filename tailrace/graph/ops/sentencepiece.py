"""tensorflow-text's SentencePiece ops. Those with a handle need the `text` extra."""

from __future__ import annotations

from typing import Any

from tailrace.graph.ops.parameters import parameters_of
from tailrace.graph.ops.ragged import row_count, splits_for
from tailrace.graph.ops.rules import expect_dtype, expect_rank
from tailrace.graph.ops.tables import shared
from tailrace.registry import DType, Spec, Specs, op
from tailrace.registry.dtypes import int32, int64, resource, string

ENCODING = "string int32 float32 bool bool bool"
ROWS = ("output_values", "output_splits")


@op("SentencepieceOp", types="", outputs=("handle",), stateful=True)
@parameters_of(shared)
def open_model(*, model: bytes = b"", **attrs: Any) -> Spec:
    """The session's tokenizer for a serialized model."""
    return Spec(resource, ())


@op("SentencepieceTokenizeOp", types=f"resource {ENCODING}", outputs=ROWS, stateful=True)
def tokenize(
    sp_handle: Spec,
    input: Spec,
    nbest_size: Spec,
    alpha: Spec,
    add_bos: Spec,
    add_eos: Spec,
    reverse: Spec,
    *,
    out_type: DType = int32,
    Tsplits: DType = int64,
    return_nbest: bool = False,
) -> Specs:
    """A ragged row of ids or pieces for each string: the best, a sample, or a row for each of the n best."""
    expect_rank(nbest_size, "nbest_size", 0, 0 if return_nbest else 1)
    expect_rank(alpha, "alpha", 0, 1)
    for flag in (add_bos, add_eos, reverse):
        expect_rank(flag, "each of add_bos, add_eos and reverse", 0)
    values = Spec(expect_dtype(out_type, "out_type", [int32, string]), (None,))
    return values, splits_for(None if return_nbest else input.size, Tsplits)


@op(
    "SentencepieceTokenizeWithOffsetsOp",
    types=f"resource {ENCODING}",
    outputs=(*ROWS, "output_offset_starts", "output_offset_limits"),
    stateful=True,
)
@parameters_of(tokenize)
def tokenize_with_offsets(*inputs: Spec, **attrs: Any) -> Specs:
    """Like SentencepieceTokenizeOp, with the bytes at which each piece starts and ends."""
    return [*tokenize(*inputs, **attrs), *[Spec(int64, (None,))] * 2]


@op(
    "SentencepieceDetokenizeOp",
    types="resource T Tsplits bool bool bool",
    dtypes={int32, string},
    stateful=True,
)
def detokenize(
    sp_handle: Spec, input_values: Spec, input_splits: Spec, add_bos: Spec, add_eos: Spec, reverse: Spec
) -> Spec:
    """The text of each ragged row of ids or pieces."""
    expect_rank(input_values, "input_values", 1)
    return Spec(string, (row_count(input_splits),))


@op("SentencepieceVocabSizeOp", types="resource", outputs=("vocab_size",), stateful=True)
def vocabulary_size(sp_handle: Spec) -> Spec:
    """The number of pieces."""
    return Spec(int32, ())


@op("SentencepieceIdToStringOp", types="resource int32", outputs=("values",), stateful=True)
def id_to_piece(sp_handle: Spec, input: Spec) -> Spec:
    """The piece of each id."""
    return Spec(string, input.shape)


@op("SentencepieceStringToIdOp", types="resource string", outputs=("values",), stateful=True)
def piece_to_id(sp_handle: Spec, input: Spec) -> Spec:
    """The id of each piece."""
    return Spec(int32, input.shape)


@op("TFText>FastSentencepieceTokenize", types=f"uint8 {ENCODING}", outputs=ROWS)
@parameters_of(tokenize, without=["sp_handle", "return_nbest"])
def fast_tokenize(
    sp_model: Spec, input: Spec, *inputs: Spec, out_type: DType = int32, Tsplits: DType = int32
) -> Specs:
    """The best ids for each string, by a unigram model that has been converted to a flatbuffer."""
    values = Spec(expect_dtype(out_type, "out_type", [int32]), (None,))
    return values, splits_for(input.size, expect_dtype(Tsplits, "Tsplits", [int32]))


@op("TFText>FastSentencepieceDetokenize", types="uint8 int32 Tsplits")
def fast_detokenize(sp_model: Spec, input_values: Spec, input_splits: Spec) -> Spec:
    """The text of each ragged row of ids, by such a model."""
    expect_rank(input_values, "input_values", 1)
    return Spec(string, (row_count(input_splits),))
