"""Text, on the host. The loops over strings are `map`s of bytes' own methods, which stay in C."""

from __future__ import annotations

import binascii
import math
import sys
import zlib
from collections.abc import Callable
from functools import partial
from itertools import chain, pairwise
from typing import Any

import numpy as np

from tailrace.kernels.arrays.indices import check_indices
from tailrace.kernels.arrays.ragged import Parts, as_sparse, flattened, lengths_of, splits_of
from tailrace.kernels.context import Context
from tailrace.registry import DType, Error, Ints, Specs, kernel
from tailrace.registry.dtypes import FLOATS, bool_, float64, int32, int64, parse_number, string, uint8

SINGLE_BYTES = np.array([bytes([code]) for code in range(256)], object)
CONTINUATIONS = bytes(range(0x80, 0xC0))  # of UTF-8
TO_URL_SAFE, FROM_URL_SAFE = bytes.maketrans(b"+/", b"-_"), bytes.maketrans(b"-_+/", b"+/!!")
ESCAPES = str.maketrans({"\n": r"\n", "\t": r"\t", "\r": r"\r", '"': r"\"", "'": r"\'", "\\": r"\\"})


def each(function: Callable[..., Any], *arrays: np.ndarray, dtype: DType = string) -> np.ndarray:
    """Applies a function to corresponding elements of arrays of one shape."""
    results = map(function, *(array.ravel().tolist() for array in arrays))
    return np.fromiter(results, dtype, arrays[0].size).reshape(arrays[0].shape)


@kernel("StringSplit", device="cpu")
def split(x: np.ndarray, delimiter: np.ndarray, *, skip_empty: bool) -> Parts:
    texts, marks = x.tolist(), delimiter.item()
    if not marks:
        return as_sparse(SINGLE_BYTES[np.frombuffer(b"".join(texts), uint8)], each(len, x, dtype=int64))
    alike = bytes.maketrans(marks, marks[:1] * len(marks))
    rows: list[list[bytes]] = [text.translate(alike).split(marks[:1]) if text else [] for text in texts]
    return as_sparse(*flattened([list(filter(None, row)) for row in rows] if skip_empty else rows))


@kernel("StringSplitV2", device="cpu")
def split_v2(x: np.ndarray, sep: np.ndarray, *, maxsplit: int) -> Parts:
    separator = sep.item() or None
    rows = [text.split(separator, max(maxsplit, -1)) if maxsplit else [text] for text in x.tolist()]
    # After the last split that it may make, TensorFlow adds the rest even if that is only whitespace.
    ends = not separator and maxsplit > 0
    return as_sparse(*flattened([row + [b""] * (len(row) == maxsplit) for row in rows] if ends else rows))


@kernel("StringNGrams", device="cpu")
def ngrams(
    data: np.ndarray,
    splits: np.ndarray,
    *,
    separator: bytes,
    ngram_widths: Ints,
    left_pad: bytes,
    right_pad: bytes,
    pad_width: int,
    preserve_short_sequences: bool,
    context: Context,
) -> Parts:
    if splits.size:
        lengths_of(splits, len(data))
    if not data.size or not splits.size:
        return np.full(data.shape, b"", object), np.zeros_like(splits)

    made = 0  # tokens and pads, in all the n-grams so far

    def padded(tokens: list[bytes], count: int) -> list[bytes]:
        return [left_pad] * count + tokens + [right_pad] * count

    def grams(tokens: list[bytes]) -> list[bytes]:
        nonlocal made
        found: list[bytes] = []
        for width in ngram_widths:
            row = padded(tokens, width - 1 if pad_width < 0 else min(pad_width, width - 1))
            count = max(len(row) - width + 1, 0)
            made += count * width
            context.state.check_memory(made * max(len(separator), 1), "the first of the n-grams")
            found += map(separator.join, zip(*(row[i : i + count] for i in range(width if count else 0))))
        if preserve_short_sequences and tokens and not found:
            return [separator.join(padded(tokens, pad_width))]
        return found

    values, lengths = flattened(
        [grams(data[start:stop].tolist()) for start, stop in pairwise(splits.tolist())]
    )
    return values, splits_of(lengths, splits.dtype)


def _change_case(method: str, x: np.ndarray, *, encoding: str) -> np.ndarray:
    if not encoding:
        return each(getattr(bytes, method), x)
    return each(lambda text: getattr(text.decode(errors="replace"), method)().encode(), x)


kernel("StringLower", device="cpu")(partial(_change_case, "lower"))
kernel("StringUpper", device="cpu")(partial(_change_case, "upper"))


@kernel("StringStrip", device="cpu")
def strip(x: np.ndarray) -> np.ndarray:
    return each(bytes.strip, x)


@kernel("StringLength", device="cpu")
def length(x: np.ndarray, *, unit: str) -> np.ndarray:
    return each(
        len if unit == "BYTE" else lambda text: len(text.translate(None, CONTINUATIONS)), x, dtype=int32
    )


@kernel("Substr", device="cpu")
def substring(x: np.ndarray, pos: np.ndarray, lengths: np.ndarray, *, unit: str) -> np.ndarray:
    def part(text: Any, start: int, count: int) -> bytes:
        units = text if unit == "BYTE" else text.decode(errors="surrogateescape")
        if abs(start) > len(units):
            raise Error(f"pos={start} is out of range for {text!r}")
        units = units[start:] if count < 0 and unit == "BYTE" else units[start:][: max(count, 0)]
        return units if unit == "BYTE" else units.encode(errors="surrogateescape")

    return each(part, *np.broadcast_arrays(x, pos, lengths))


@kernel("StringJoin", device="cpu")
def join(inputs: list[np.ndarray], *, separator: bytes) -> Any:
    return each(lambda *parts: separator.join(parts), *np.broadcast_arrays(*inputs)) if inputs else b""


@kernel("ReduceJoin", device="cpu", const_inputs=("reduction_indices",))
def reduce_join(x: np.ndarray, axes: Any, *, separator: bytes, specs: Specs) -> np.ndarray:
    joined = [axis % x.ndim for axis in np.ravel(axes).tolist()][::-1]
    moved = x.transpose([axis for axis in range(x.ndim) if axis not in joined] + joined)
    rows = moved.reshape(math.prod(specs[0].dims), math.prod(x.shape[axis] for axis in joined)).tolist()
    return np.fromiter(map(separator.join, rows), string, len(rows)).reshape(specs[0].dims)


@kernel("UnsortedSegmentJoin", device="cpu", const_inputs=("num_segments",))
def segment_join(x: np.ndarray, ids: np.ndarray, count: int, *, separator: bytes, specs: Specs) -> np.ndarray:
    check_indices(ids, count)
    width = math.prod(specs[0].dims[1:])
    groups: list[list[bytes]] = [[] for _ in range(count * width)]
    for place, text in zip((ids.reshape(-1, 1).astype(int64) * width + np.arange(width)).flat, x.flat):
        if text or groups[place]:  # TensorFlow adds a separator only after some text
            groups[place].append(text)
    return np.fromiter(map(separator.join, groups), string, len(groups)).reshape(specs[0].dims)


@kernel("AsString", device="cpu")
def as_string(
    x: np.ndarray, *, precision: int, scientific: bool, shortest: bool, width: int, fill: str
) -> np.ndarray:
    if x.dtype == bool_:
        return each([b"false", b"true"].__getitem__, x)
    letter = "s" if x.dtype == string else "d"
    if x.dtype in FLOATS:
        x, letter = x.astype(float64), "g" if shortest else "e" if scientific else "f"
    form = f"%{fill}{width if width > 0 else ''}{f'.{precision}' if precision >= 0 else ''}{letter}"
    return each(form.encode().__mod__, x)


@kernel("StringToNumber", device="cpu")
def to_number(x: np.ndarray, *, out_type: DType) -> np.ndarray:
    return each(partial(parse_number, out_type), x, dtype=out_type)


def _element_text(x: np.ndarray) -> str:
    if x.dtype == string:
        return '"' + x.item().decode(errors="backslashreplace").translate(ESCAPES) + '"'
    if x.dtype not in FLOATS:
        return str(x.item() + 0)
    brief, exact = (f"{float(x):.{n}g}" for n in ((15, 17) if x.dtype == float64 else (6, 9)))
    return brief if x.dtype.type(float(brief)) == x else exact


def _tensor_text(x: np.ndarray, edge: int, depth: int = 1) -> str:
    """Of each axis, the first and the last `edge` entries."""
    if not x.ndim:
        return _element_text(x)
    shown = [*range(edge), None, *range(-edge, 0)] if 0 <= 2 * edge < len(x) else range(len(x))
    gap = " " if x.ndim == 1 else "\n" * (x.ndim - 1) + " " * depth
    return f"[{gap.join('...' if i is None else _tensor_text(x[i, ...], edge, depth + 1) for i in shown)}]"


@kernel("StringFormat", device="cpu")
def format_(inputs: list[np.ndarray], *, template: str, placeholder: str, summarize: int) -> bytes:
    parts = zip(template.split(placeholder), [*(_tensor_text(x, summarize) for x in inputs), ""])
    return "".join(chain.from_iterable(parts)).encode(errors="surrogateescape")


@kernel("EncodeBase64", device="cpu")
def encode_base64(x: np.ndarray, *, pad: bool) -> np.ndarray:
    return each(lambda text: binascii.b2a_base64(text).translate(TO_URL_SAFE, b"\n" if pad else b"\n="), x)


@kernel("DecodeBase64", device="cpu")
def decode_base64(x: np.ndarray) -> np.ndarray:
    def decode(text: bytes) -> bytes:
        try:
            return binascii.a2b_base64(
                text.translate(FROM_URL_SAFE) + b"=" * (-len(text) % 4), strict_mode=True
            )
        except binascii.Error:
            raise Error(f"{text[:80]!r} is not base64 in the alphabet for URLs") from None

    return each(decode, x)


@kernel("DecodeRaw", device="cpu")
def decode_raw(x: np.ndarray, *, out_type: DType, little_endian: bool) -> np.ndarray:
    texts = x.ravel().tolist()
    sizes = sorted(set(map(len, texts))) or [0]
    if len(sizes) > 1 or sizes[0] % out_type.itemsize:
        raise Error(
            f"the strings must have one length, a multiple of {out_type.itemsize}, but have {sizes[:4]}"
        )
    joined = b"".join(texts)
    numbers = np.frombuffer(joined, uint8) != 0 if out_type == bool_ else np.frombuffer(joined, out_type)
    return (numbers if little_endian else numbers.byteswap()).reshape(*x.shape, sizes[0] // out_type.itemsize)


@kernel("DecodePaddedRaw", device="cpu", const_inputs=("fixed_length",))
def decode_padded_raw(x: np.ndarray, size: int, *, out_type: DType, little_endian: bool) -> np.ndarray:
    numbers = np.frombuffer(b"".join([text[:size].ljust(size, b"\0") for text in x.flat]), out_type)
    return (numbers if little_endian else numbers.byteswap()).reshape(*x.shape, size // out_type.itemsize)


@kernel("DecodeCompressed", device="cpu")
def decompress(x: np.ndarray, *, compression_type: str, context: Context) -> np.ndarray:
    total = 0

    def inflate(rest: bytes) -> bytes:
        nonlocal total
        parts = []
        while rest:  # a gzip file may have several members
            inflater = zlib.decompressobj(zlib.MAX_WBITS + 16 * (compression_type == "GZIP"))
            parts.append(inflater.decompress(rest, min(context.state.max_memory - total + 1, sys.maxsize)))
            total += len(parts[-1])
            context.state.check_memory(total, "the first of the inflated bytes")
            if not inflater.eof:
                raise zlib.error("it ends too soon")
            rest = inflater.unused_data
        return b"".join(parts)

    try:
        return each(inflate, x) if compression_type else x
    except zlib.error as problem:
        raise Error(f"a string is not {compression_type} data: {problem}") from None
