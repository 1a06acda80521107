"""Array kernels for WordPiece, which splits a word into the longest known pieces from left to right."""

from __future__ import annotations

import string as ascii_
import unicodedata
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from tailrace.kernels.arrays.flatbuffers import ROOT, FlatTable, Trie, reading
from tailrace.kernels.arrays.indices import check_indices
from tailrace.kernels.arrays.ragged import Parts, lengths_of, splits_of
from tailrace.kernels.arrays.tables import table_of
from tailrace.kernels.arrays.tokenizers import runs, substrings
from tailrace.kernels.arrays.unicode import REMEMBERED_CHARACTERS, characters, is_whitespace
from tailrace.registry import Error, kernel
from tailrace.registry.dtypes import bool_, int64, string

ABSENT = -1  # a piece with this id counts as not in the table
IDEOGRAPHS = (
    (0x3400, 0x4DBF), (0x4E00, 0x9FFF), (0xF900, 0xFAFF), (0x20000, 0x2A6DF), (0x2A700, 0x2CEAF),
    (0x2F800, 0x2FA1F),
)  # fmt: skip
# The fields of a FastWordpieceTokenizer's model.
TRIE, SUFFIX_ROOT, MAX_BYTES, INDICATOR, UNKNOWN, UNKNOWN_ID, INDICATOR_PIECES = 0, *range(3, 9)
END_TO_END, DETOKENIZES, VOCABULARY, IS_SUFFIX = range(10, 14)

Piece = tuple[bytes, int, int, int]  # its text, its id, and the bytes of the word at which it starts and ends


def _columns(words: list[list[Piece]]) -> Parts:
    """The four columns of all the pieces, and the number of pieces in each word."""
    columns = list(zip(*(piece for word in words for piece in word))) or [()] * 4
    return *map(np.array, columns, [string, int64, int64, int64]), np.array(list(map(len, words)), int64)


def _character_ends(word: bytes) -> Any:
    return range(1, len(word) + 1) if word.isascii() else characters(np.array(word, string)).ends.tolist()


@kernel("WordpieceTokenizeWithOffsets", device="cpu")
def wordpiece(
    words: np.ndarray,
    handle: Any,
    *,
    suffix_indicator: bytes,
    max_bytes_per_word: int,
    max_chars_per_token: int,
    use_unknown_token: bool,
    unknown_token: bytes,
    split_unknown_characters: bool,
    output_row_partition_type: str,
) -> Parts:
    table = table_of(handle, string, int64)

    @cache
    def split(word: bytes) -> list[Piece]:
        whole = unknown_token if use_unknown_token else word
        if len(word) > max_bytes_per_word:
            return [(whole, ABSENT, 0, len(whole))]  # TensorFlow's end is that of the token, not of the word
        pieces: list[Piece] = []
        ends, done, start = _character_ends(word), 0, 0
        while done < len(ends):
            prefix = suffix_indicator if done else b""
            most = min(done + max_chars_per_token, len(ends)) if max_chars_per_token > 0 else len(ends)
            for reached in range(most, done, -1):
                if (number := ids.get(text := prefix + word[start : ends[reached - 1]], ABSENT)) != ABSENT:
                    break
            else:
                if not split_unknown_characters:
                    return [(whole, ABSENT, 0, len(word))]
                text = prefix + unknown_token if use_unknown_token else text
            pieces.append((text, number, start, ends[reached - 1]))
            done, start = reached, ends[reached - 1]
        return pieces

    with table.lock:
        ids = table.read() if words.size else {}
        texts, _, starts, limits, lengths = _columns(list(map(split, words.ravel().tolist())))
    return texts, splits_of(lengths) if output_row_partition_type == "row_splits" else lengths, starts, limits


class Vocabulary:
    """A FastWordpieceTokenizer's trie. Its failure links only save time, and are not used here."""

    def __init__(self, model: FlatTable) -> None:
        self._model, self._trie = model, Trie(model.vector(TRIE, "I"))
        self._suffix_root, self._max_bytes = model.scalar(SUFFIX_ROOT, "I"), model.scalar(MAX_BYTES, "i")
        self._indicator = model.text(INDICATOR)
        self._unknown, self._unknown_id = model.text(UNKNOWN), model.scalar(UNKNOWN_ID, "i")

    def _matches(self, word: bytes) -> Iterator[tuple[int, int]]:
        """The end and the value of each piece, for as long as there is one."""
        at = 0
        if word == self._indicator and not self._model.scalar(END_TO_END, "?"):
            for value in self._model.vector(INDICATOR_PIECES, "i"):
                if self._id(value) != self._unknown_id:
                    yield (at := at + (value & 0xFF) + 1), value
            return
        while found := list(self._trie.prefixes(word, at, len(word), self._suffix_root if at else ROOT)):
            at = found[-1][0]
            yield found[-1]

    @staticmethod
    def _id(value: int) -> int:
        """Below it is the piece's length, less one, and above it a bit for a suffix."""
        return value >> 8 & (1 << 22) - 1

    def split(self, word: bytes) -> list[Piece]:
        pieces: list[Piece] = []
        start = 0
        for end, value in self._matches(word) if len(word) <= self._max_bytes else ():
            text = self._unknown if self._id(value) == self._unknown_id else word[start:end]
            pieces.append((self._indicator + text if start else text, self._id(value), start, end))
            start = end
        return pieces if start == len(word) else [(self._unknown, self._unknown_id, 0, len(word))]


@lru_cache(REMEMBERED_CHARACTERS)
def _stands_alone(point: int) -> bool:
    """Punctuation and Chinese characters, as BERT takes them."""
    if point < 0 or any(low <= point <= high for low, high in IDEOGRAPHS):
        return point >= 0
    return chr(point) in ascii_.punctuation or unicodedata.category(chr(point)).startswith("P")


def _words(x: np.ndarray) -> Parts:
    """The words of all the texts, the text that each is in, and the byte at which it starts."""
    points, rows, starts, ends = characters(x)
    spaces, alone = is_whitespace(points), np.fromiter(map(_stands_alone, points.tolist()), bool_)
    first, last = runs(rows, np.where(alone, np.arange(len(points)) + 2, spaces), ~spaces)
    return substrings(x, rows[first], starts[first], ends[last]), rows[first], starts[first]


@kernel("FastWordpieceTokenizeWithOffsets", device="cpu")
def fast_wordpiece(x: np.ndarray, model: np.ndarray) -> Parts:
    with reading(model) as table:
        whole = x, np.arange(len(x)), np.zeros(len(x), int64)
        words, rows, shifts = _words(x) if table.scalar(END_TO_END, "?") else whole
        texts, ids, starts, ends, lengths = _columns(
            list(map(cache(Vocabulary(table).split), words.tolist()))
        )
    shifts, splits = shifts.repeat(lengths), splits_of(lengths)[rows.searchsorted(range(len(x) + 1))]
    return texts, ids, splits, starts + shifts, ends + shifts


@kernel("TFText>FastWordpieceDetokenize", device="cpu")
def join_wordpieces(ids: np.ndarray, splits: np.ndarray, model: np.ndarray) -> np.ndarray:
    def sentence(row: list[int]) -> bytes:
        glue = [b"" if is_suffix[number] else b" " for number in row]
        glue[:1] = [table.text(INDICATOR) if row and is_suffix[row[0]] else b""]
        return b"".join(before + table.text(VOCABULARY, number) for before, number in zip(glue, row))

    lengths_of(splits, len(ids))
    with reading(model) as table:
        if not table.scalar(DETOKENIZES, "?"):
            raise Error("the tokenizer was made without support_detokenization")
        check_indices(ids, len(is_suffix := table.vector(IS_SUFFIX, "B")))
        return np.array(
            [sentence(ids[start:stop].tolist()) for start, stop in pairwise(splits.tolist())], string
        )
