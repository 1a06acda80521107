"""Array kernels for tensorflow-text's splitters and trimmers."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from tailrace.kernels.arrays.indices import run_starts
from tailrace.kernels.arrays.ragged import Parts, coordinates, flattened, lengths_of, split_levels, splits_of
from tailrace.kernels.arrays.regexes import compiled
from tailrace.kernels.arrays.scripts import scripts
from tailrace.kernels.arrays.strings import each
from tailrace.kernels.arrays.unicode import characters, is_whitespace
from tailrace.registry import Error, Specs, kernel
from tailrace.registry.dtypes import int32, int64, string, uint8


def substrings(x: np.ndarray, rows: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    return each(lambda text, start, end: text[start:end], x.ravel()[rows], starts, ends)


def runs(rows: np.ndarray, kinds: np.ndarray, kept: np.ndarray) -> Parts:
    """Of each run of one kind within a row, the first and the last item that is kept, if there is one."""
    (places,) = kept.nonzero()
    numbers = (run_starts(np, rows) | run_starts(np, kinds)).cumsum()[places]
    firsts = run_starts(np, numbers)
    return places[firsts], places[np.roll(firsts, -1)]


def _delimited(text: bytes, delimiter: Any, keep: Any) -> Iterator[tuple[int, int]]:
    # TensorFlow stops at a zero byte, and matches against the rest as if that were a text of its own.
    whole, at = memoryview(text.partition(b"\0")[0]), 0
    while at < len(whole) and (match := delimiter.search(whole[at:])):
        start, end = match.span(1)
        if start < 0 or not match.end():
            raise Error(f"the pattern {delimiter.pattern[:200]!r} matches an empty delimiter")
        if start:
            yield at, at + start
        if keep and keep.fullmatch(whole[at + start : at + end]):
            yield at + start, at + end
        at += match.end()
    if at < len(whole):
        yield at, len(whole)


@kernel("RegexSplitWithOffsets", device="cpu")
def regex_split(x: np.ndarray, pattern: np.ndarray, keep_pattern: np.ndarray) -> Parts:
    delimiter, keep = compiled(pattern.item()), keep_pattern.item() and compiled(keep_pattern.item())
    if not delimiter.groups:
        raise Error(f"the pattern {pattern.item()[:200]!r} has no group")
    spans, lengths = flattened(
        [list(_delimited(text, delimiter, keep)) for text in x.flat], np.dtype((int64, 2))
    )
    starts, ends = spans.T
    return substrings(x, coordinates(lengths)[0], starts, ends), starts, ends, splits_of(lengths)


@kernel("TFText>WhitespaceTokenizeWithOffsetsV2", device="cpu")
def whitespace_split(x: np.ndarray, config: np.ndarray) -> Parts:
    points, rows, starts, ends = characters(x)
    bits = np.unpackbits(np.frombuffer(config.item() + b"\0", uint8), bitorder="little")
    spaces = bits[np.minimum(points, len(bits) - 1)]
    first, last = runs(rows, spaces, spaces == 0)
    # TensorFlow ends a token one byte before the end of the whitespace, however many bytes that has.
    after = np.minimum(last + 1, len(rows) - 1)
    limits = np.where((after > last) & (rows[after] == rows[last]), ends[after] - 1, ends[last])
    tokens, splits = (
        substrings(x, rows[first], starts[first], limits),
        rows[first].searchsorted(range(len(x) + 1)),
    )
    return tokens, splits.astype(int64), starts[first].astype(int32), limits.astype(int32)


def _groups(points: np.ndarray, splits: np.ndarray, kinds: np.ndarray, kept: np.ndarray) -> Parts:
    rows, places = coordinates(lengths_of(splits, len(points)))
    first, last = runs(rows, kinds, kept)
    inner = splits_of(kept, splits.dtype)[np.append(first, len(points))]
    return (
        points[kept],
        inner,
        places[first],
        places[last] + 1,
        first.searchsorted(splits).astype(splits.dtype),
    )


@kernel("WhitespaceTokenizeWithOffsets", device="cpu")
def whitespace_groups(points: np.ndarray, splits: np.ndarray) -> Parts:
    return _groups(points, splits, spaces := is_whitespace(points), ~spaces)


@kernel("UnicodeScriptTokenizeWithOffsets", device="cpu")
def script_groups(points: np.ndarray, splits: np.ndarray, *, keep_whitespace: bool) -> Parts:
    spaces = is_whitespace(points)
    return _groups(
        points, splits, 2 * scripts(points) + (spaces & keep_whitespace), ~spaces | keep_whitespace
    )


@kernel("TFText>ByteSplitWithOffsets", device="cpu")
def byte_split(x: np.ndarray) -> Parts:
    lengths = each(len, x, dtype=int64)
    starts = coordinates(lengths)[1].astype(int32)
    return np.frombuffer(b"".join(x.tolist()), uint8), splits_of(lengths), starts, starts + 1


@kernel("TFText>ByteSplitByOffsets", device="cpu")
def split_by_offsets(x: np.ndarray, starts: np.ndarray, ends: np.ndarray, splits: np.ndarray) -> Parts:
    rows, _ = coordinates(lengths_of(splits, len(starts)))
    if (wrong := (starts < 0) | (ends < starts) | (ends > each(len, x, dtype=int64)[rows])).any():
        raise Error(f"the bytes from {starts[wrong][0]} to {ends[wrong][0]} are not within their string")
    return substrings(x, rows, starts, ends), splits


@kernel("TFText>NgramsStringJoin", device="cpu")
def ngrams(
    x: np.ndarray, splits: list[np.ndarray], *, width: int, string_separator: bytes, specs: Specs
) -> Parts:
    split_levels(splits, x)
    bounds, tokens = (
        splits[-1].tolist() if splits else range(0, x.size + 1, x.shape[-1] or 1),
        x.ravel().tolist(),
    )
    rows = [range(start, stop - width + 1) for start, stop in pairwise(bounds)]
    values, lengths = flattened(
        [[string_separator.join(tokens[i : i + width]) for i in row] for row in rows], string
    )
    return (
        (values, *splits[:-1], splits_of(lengths, splits[-1].dtype))
        if splits
        else (values.reshape(specs[0].dims),)
    )


def _allowances(limit: int, values: list[np.ndarray], splits: list[np.ndarray]) -> Parts:
    """The length of each segment's rows, and how much of each is kept."""
    lengths = np.array([lengths_of(rows, len(x)) for x, rows in zip(values, splits)])
    # The whole rounds: the most that the longer segments can each have, once the shorter have all theirs.
    ascending, budget = np.sort(lengths, 0), max(limit, 0)
    shares = (budget - ascending.cumsum(0) + ascending) // np.arange(len(lengths), 0, -1)[:, None]
    kept = np.minimum(lengths, shares.max(0))
    wanting = kept < lengths
    return lengths, kept + (wanting & (wanting.cumsum(0) <= budget - kept.sum(0)))


def _mask(lengths: np.ndarray, kept: np.ndarray) -> np.ndarray:
    rows, places = coordinates(lengths)
    return places < kept[rows]


@kernel("TFText>RoundRobinGenerateMasks", device="cpu")
def trim_masks(limit: np.ndarray, values: list[np.ndarray], splits: list[np.ndarray]) -> list[np.ndarray]:
    return list(map(_mask, *_allowances(limit.item(), values, splits)))


@kernel("TFText>RoundRobinTrim", device="cpu")
def trim(limit: np.ndarray, values: list[np.ndarray], splits: list[np.ndarray]) -> list[np.ndarray]:
    lengths, kept = _allowances(limit.item(), values, splits)
    trimmed = [x[mask] for x, mask in zip(values, map(_mask, lengths, kept))]
    return [*trimmed, *(splits_of(rows, splits[0].dtype) for rows in kept)]
