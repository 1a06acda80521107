"""Text. Strings are bytes, and stay on the host."""

from __future__ import annotations

from functools import reduce

import numpy as np

from tailrace.graph.ops.rules import (
    MAX_RANK,
    broadcast_shapes,
    count,
    dims_of,
    distinct_axes,
    expect_choice,
    expect_dtype,
    expect_rank,
    integers,
)
from tailrace.graph.ops.sparse import dense_shape_of
from tailrace.registry import Ints, ShapeError, Spec, Specs, op
from tailrace.registry.dtypes import (
    INDICES,
    PLAIN,
    bool_,
    int32,
    int64,
    string,
    uint8,
)
from tailrace.registry.sizes import same
from tailrace.registry.spec import merge_shapes

SPARSE = ("indices", "values", "shape")
MAX_WIDTH = 1 << 16  # of an n-gram or a formatted number, so that a small graph cannot ask for huge text


def _tokens(input: Spec, separator: Spec) -> Specs:
    expect_rank(input, "input", 1)
    expect_rank(separator, "the separator", 0)
    return Spec(int64, (None, 2)), Spec(string, (None,)), dense_shape_of(input.size, 2)


@op("StringSplit", types="string string", outputs=SPARSE)
def split(input: Spec, delimiter: Spec, *, skip_empty: bool = True) -> Specs:
    """The pieces between any of the delimiter's bytes, or single bytes if it is empty, as a sparse matrix."""
    return _tokens(input, delimiter)


@op("StringSplitV2", types="string string", outputs=SPARSE)
def split_v2(input: Spec, sep: Spec, *, maxsplit: int = -1) -> Specs:
    """The pieces between separators, or between runs of whitespace if `sep` is empty, as a sparse matrix."""
    return _tokens(input, sep)


@op("StringNGrams", types="string Tsplits", outputs=("ngrams", "ngrams_splits"))
def ngrams(
    data: Spec,
    data_splits: Spec,
    *,
    separator: bytes,
    ngram_widths: Ints,
    left_pad: bytes,
    right_pad: bytes,
    pad_width: int,
    preserve_short_sequences: bool,
) -> Specs:
    """Each run of neighbouring tokens in a ragged row, joined."""
    expect_rank(data, "data", 1)
    expect_rank(data_splits, "data_splits", 1)
    if not all(0 < width <= MAX_WIDTH for width in ngram_widths) or pad_width > MAX_WIDTH:
        raise ShapeError(f"ngram_widths and pad_width must be at most {MAX_WIDTH}, and the widths positive")
    dtype, (length,) = expect_dtype(data_splits.dtype, "data_splits"), dims_of(data_splits, 1)
    # The splits of a lone row are its bounds, of which the first is known.
    splits = Spec(dtype, (length,), partial=np.array([0, None]) if same(length, 2) else None)
    return Spec(string, (None,)), splits


@op("StringToHashBucketFast", types="string")
def hash_fast(input: Spec, *, num_buckets: int) -> Spec:
    """FarmHash's Fingerprint64, modulo `num_buckets`."""
    if num_buckets < 1:
        raise ShapeError(f"num_buckets={num_buckets} must be at least 1")
    return Spec(int64, input.shape)


@op("StringToHashBucket", types="string")
def hash_murmur(string_tensor: Spec, *, num_buckets: int) -> Spec:
    """MurmurHash64A, modulo `num_buckets`."""
    return hash_fast(string_tensor, num_buckets=num_buckets)


@op("StringToHashBucketStrong", types="string")
def hash_strong(input: Spec, *, num_buckets: int, key: Ints) -> Spec:
    """SipHash-2-4 under a key of two integers, modulo `num_buckets`."""
    if len(key) != 2:
        raise ShapeError(f"key must have 2 entries, but has {len(key)}")
    return hash_fast(input, num_buckets=num_buckets)


@op("StaticRegexReplace", types="string")
def static_replace(input: Spec, *, pattern: bytes, rewrite: bytes, replace_global: bool = True) -> Spec:
    """Replaces the matches of an RE2 pattern. In `rewrite`, a backslash and a digit stand for a group."""
    return Spec(string, input.shape)


@op("RegexReplace", types="string string string")
def replace(input: Spec, pattern: Spec, rewrite: Spec, *, replace_global: bool = True) -> Spec:
    """Like StaticRegexReplace, with the pattern and the rewrite as inputs."""
    expect_rank(pattern, "pattern", 0)
    expect_rank(rewrite, "rewrite", 0)
    return Spec(string, input.shape)


@op("StaticRegexFullMatch", types="string")
def static_match(input: Spec, *, pattern: bytes) -> Spec:
    """Whether an RE2 pattern matches the whole string."""
    return Spec(bool_, input.shape)


@op("RegexFullMatch", types="string string")
def match(input: Spec, pattern: Spec) -> Spec:
    """Like StaticRegexFullMatch, with the pattern as an input."""
    expect_rank(pattern, "pattern", 0)
    return Spec(bool_, input.shape)


@op("StringLower", types="string")
@op("StringUpper", types="string")
def change_case(input: Spec, *, encoding: str = "") -> Spec:
    """Changes the case of ASCII letters, or of all letters if `encoding` is "utf-8"."""
    expect_choice(encoding, "encoding", "", "utf-8")
    return Spec(string, input.shape)


@op("StringStrip", types="string")
def strip(input: Spec) -> Spec:
    """Removes ASCII whitespace from both ends."""
    return Spec(string, input.shape)


@op("StringLength", types="string")
def length(input: Spec, *, unit: str = "BYTE") -> Spec:
    """The number of bytes or of characters."""
    expect_choice(unit, "unit", "BYTE", "UTF8_CHAR")
    return Spec(int32, input.shape)


@op("Substr", types="string T T", dtypes=INDICES)
def substring(input: Spec, pos: Spec, len: Spec, *, unit: str = "BYTE") -> Spec:
    """At most `len` bytes or characters from `pos`, which counts from the end if it is negative."""
    expect_choice(unit, "unit", "BYTE", "UTF8_CHAR")
    return Spec(
        string, broadcast_shapes(input.shape, merge_shapes(pos.shape, len.shape, "the shapes of pos and len"))
    )


@op("StringJoin", types="N*string")
def join(inputs: Specs, *, separator: bytes = b"") -> Spec:
    """Joins corresponding elements. A scalar goes with every element."""
    shapes = [x.shape for x in inputs if x.shape != ()]
    return Spec(string, reduce(merge_shapes, shapes) if shapes else ())


@op("ReduceJoin", types="string int32")
def reduce_join(
    inputs: Spec, reduction_indices: Spec, *, keep_dims: bool = False, separator: bytes = b""
) -> Spec:
    """Joins along axes. The first one named varies fastest."""
    axes = integers(reduction_indices, "reduction_indices", 0)
    if inputs.shape is None or axes is None or None in axes:
        return Spec(string, None)
    axes = distinct_axes(axes, len(inputs.shape))
    return Spec(
        string, [1 if i in axes else n for i, n in enumerate(inputs.shape) if keep_dims or i not in axes]
    )


@op("UnsortedSegmentJoin", types="string Tindices Tnumsegments")
def segment_join(inputs: Spec, segment_ids: Spec, num_segments: Spec, *, separator: bytes = b"") -> Spec:
    """Joins the slices that have the same segment id, in order."""
    expect_dtype(segment_ids.dtype, "segment_ids")
    segments = count(num_segments, "num_segments")
    if inputs.shape is None or segment_ids.shape is None:
        return Spec(string, None)
    rank = len(segment_ids.shape)
    merge_shapes(
        inputs.shape[:rank], segment_ids.shape, "the first sizes of inputs and the shape of segment_ids"
    )
    return Spec(string, (segments, *inputs.shape[rank:]))


@op("Fingerprint", types="T string", outputs=("fingerprint",), dtypes=PLAIN | {string})
def fingerprint(data: Spec, method: Spec) -> Spec:
    """The eight bytes of FarmHash's Fingerprint64 for each index of the first axis."""
    expect_rank(method, "method", 0)
    return Spec(uint8, (expect_rank(data, "data", 1, MAX_RANK)[0], 8))
