"""Strings as numbers and back: printed, raw, Base64, compressed and CSV."""

from __future__ import annotations

from itertools import pairwise

from tailrace.graph.ops.rules import (
    count,
    expect_choice,
    expect_dtype,
)
from tailrace.graph.ops.strings import MAX_WIDTH
from tailrace.registry import DType, Ints, ShapeError, Spec, Specs, op
from tailrace.registry.dtypes import (
    INDICES,
    NUMBERS,
    PLAIN,
    REALS,
    bool_,
    float32,
    float64,
    string,
    uint32,
    uint64,
)


@op("AsString", types="T", dtypes=REALS | {bool_, string})
def as_string(
    input: Spec,
    *,
    precision: int = -1,
    scientific: bool = False,
    shortest: bool = False,
    width: int = -1,
    fill: str = "",
) -> Spec:
    """Numbers as text, as C's printf writes them."""
    expect_choice(fill, "fill", "", " ", "+", "-", "0", "#")
    if scientific and shortest:
        raise ShapeError("scientific and shortest cannot both be chosen")
    if (scientific or shortest or precision >= 0) and input.dtype.kind in "biuO":
        raise ShapeError("precision, scientific and shortest are only for floats")
    if max(width, precision) > MAX_WIDTH:
        raise ShapeError(f"width and precision must be at most {MAX_WIDTH}")
    return Spec(string, input.shape)


@op("StringToNumber", types="string")
def to_number(string_tensor: Spec, *, out_type: DType = float32) -> Spec:
    """Reads each string as a number. One that is not a number is an error."""
    return Spec(
        expect_dtype(out_type, "out_type", INDICES | {uint32, uint64, float32, float64}), string_tensor.shape
    )


@op("StringFormat", types="*T")
def format_(inputs: Specs, *, template: str = "%s", placeholder: str = "%s", summarize: int = 3) -> Spec:
    """The template, with a summary of a tensor for each placeholder. It is what tf.print prints."""
    if not placeholder or template.count(placeholder) != len(inputs):
        raise ShapeError(f"the template {template!r} does not have {len(inputs)} placeholder(s)")
    for x in inputs:
        expect_dtype(x.dtype, "an input", PLAIN | {string})
    return Spec(string, ())


@op("EncodeBase64", types="string")
def encode_base64(input: Spec, *, pad: bool = False) -> Spec:
    """Base64 with the alphabet for URLs."""
    return Spec(string, input.shape)


@op("DecodeBase64", types="string")
def decode_base64(input: Spec) -> Spec:
    """The reverse of EncodeBase64, padded or not."""
    return Spec(string, input.shape)


@op("DecodeRaw", types="string")
def decode_raw(bytes: Spec, *, out_type: DType, little_endian: bool = True) -> Spec:
    """The bytes of equally long strings as numbers, along a new last axis."""
    expect_dtype(out_type, "out_type", NUMBERS | {bool_})
    return Spec(out_type, None if bytes.shape is None else (*bytes.shape, None))


@op("DecodePaddedRaw", types="string int32")
def decode_padded_raw(
    input_bytes: Spec, fixed_length: Spec, *, out_type: DType, little_endian: bool = True
) -> Spec:
    """Like DecodeRaw, of strings that are cut short or padded with zeros to `fixed_length` bytes."""
    size, width = count(fixed_length, "fixed_length"), expect_dtype(out_type, "out_type", REALS).itemsize
    if size is not None and (not size or size % width):
        raise ShapeError(f"fixed_length={size} must be a positive multiple of {width}")
    return Spec(out_type, None if input_bytes.shape is None else (*input_bytes.shape, size and size // width))


@op("DecodeCompressed", types="string")
def decompress(bytes: Spec, *, compression_type: str = "") -> Spec:
    """Inflates each string."""
    expect_choice(compression_type, "compression_type", "", "ZLIB", "GZIP")
    return Spec(string, bytes.shape)


@op("DecodeCSV", types="string *OUT_TYPE", outputs=("*output",))
def decode_csv(
    records: Spec,
    record_defaults: Specs,
    *,
    field_delim: bytes = b",",
    use_quote_delim: bool = True,
    na_value: bytes = b"",
    select_cols: Ints = (),
) -> Specs:
    """A tensor for each column of the records. A column with an empty default is required."""
    if len(field_delim) != 1:
        raise ShapeError(f"field_delim must be one byte, but is {field_delim!r}")
    ascending = all(a < b for a, b in pairwise((-1, *select_cols)))
    if not ascending or len(select_cols) not in (0, len(record_defaults)):
        raise ShapeError(f"select_cols must be {len(record_defaults)} ascending columns, or none")
    for default in record_defaults:
        expect_dtype(default.dtype, "a column", INDICES | {float32, float64, string})
        if (default.size or 0) > 1:
            raise ShapeError(f"a default must have one value or none, but is {default}")
    return [Spec(default.dtype, records.shape) for default in record_defaults]
