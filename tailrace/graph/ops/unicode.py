"""Between strings and Unicode's code points."""

from __future__ import annotations

from typing import Any

from tailrace.graph.ops.parameters import parameters_of
from tailrace.graph.ops.ragged import row_count, splits_for
from tailrace.graph.ops.rules import expect_choice, expect_rank
from tailrace.registry import DType, Spec, Specs, op
from tailrace.registry.dtypes import int32, int64, string

ERRORS = ("strict", "replace", "ignore")
OUTPUT_ENCODINGS = ("UTF-8", "UTF-16-BE", "UTF-32-BE")


@op("UnicodeDecode", types="string", outputs=("row_splits", "char_values"))
def decode(
    input: Spec,
    *,
    input_encoding: str,
    errors: str = "replace",
    replacement_char: int = 0xFFFD,
    replace_control_characters: bool = False,
    Tsplits: DType = int64,
) -> Specs:
    """The code points of strings in a UTF, ASCII or Latin-1, as ragged rows."""
    expect_choice(errors, "errors", *ERRORS)
    return splits_for(input.size, Tsplits), Spec(int32, (None,))


@op("UnicodeDecodeWithOffsets", types="string", outputs=("row_splits", "char_values", "char_to_byte_starts"))
@parameters_of(decode)
def decode_with_offsets(input: Spec, **attrs: Any) -> Specs:
    """Like UnicodeDecode, with the byte at which each character starts."""
    return *decode(input, **attrs), Spec(int64, (None,))


@op("UnicodeEncode", types="int32 Tsplits")
def encode(
    input_values: Spec,
    input_splits: Spec,
    *,
    errors: str = "replace",
    output_encoding: str,
    replacement_char: int = 0xFFFD,
) -> Spec:
    """A string for each ragged row of code points."""
    expect_choice(output_encoding, "output_encoding", *OUTPUT_ENCODINGS)
    expect_choice(errors, "errors", *ERRORS)
    expect_rank(input_values, "input_values", 1)
    return Spec(string, (row_count(input_splits),))


@op("UnicodeTranscode", types="string")
def transcode(
    input: Spec,
    *,
    input_encoding: str,
    output_encoding: str,
    errors: str = "replace",
    replacement_char: int = 0xFFFD,
    replace_control_characters: bool = False,
) -> Spec:
    """UnicodeDecode, then UnicodeEncode."""
    expect_choice(output_encoding, "output_encoding", *OUTPUT_ENCODINGS)
    expect_choice(errors, "errors", *ERRORS)
    return Spec(string, input.shape)


@op("UnicodeScript", types="int32")
def script(input: Spec) -> Spec:
    """ICU's number for the script of each code point, or -1 if it is not one."""
    return Spec(int32, input.shape)
