"""Array kernels for SentencePiece: its own library for a model's message, and a lattice for a flatbuffer."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tailrace.kernels.arrays.extras import library
from tailrace.kernels.arrays.flatbuffers import FlatTable, Trie, reading
from tailrace.kernels.arrays.indices import check_indices
from tailrace.kernels.arrays.ragged import Parts, flattened, lengths_of, splits_of
from tailrace.kernels.arrays.strings import each
from tailrace.kernels.context import Context
from tailrace.registry import DType, Error, kernel
from tailrace.registry.dtypes import int32, int64, string

# The fields of a converted model for encoding, and of one for decoding.
START, END, UNKNOWN, PENALTY, OFFSET, PIECES, SCORES, SQUEEZES, ADDS_SPACE, ESCAPES, RULES, REWRITES = range(
    1, 13
)
DECODING_OFFSET, TEXTS, REMOVES_SPACE = 1, 2, 5


class Piece(NamedTuple):
    piece: str
    id: int
    begin: int
    end: int


@contextmanager
def _using(handle: Any) -> Iterator[Any]:
    if not isinstance(handle, library("sentencepiece", "text").SentencePieceProcessor):
        raise Error("the handle is not a SentencePiece model")
    try:
        yield handle
    except (RuntimeError, ValueError, IndexError) as problem:
        raise Error(f"SentencePiece refused: {problem}") from None


@kernel("SentencepieceOp", device="cpu")
def open_model(*, model: bytes, container: str, shared_name: str, context: Context) -> Any:
    def load() -> Any:
        with _using(library("sentencepiece", "text").SentencePieceProcessor()) as processor:
            processor.LoadFromSerializedProto(model)
        return processor

    return context.state.resource("sentencepiece", f"{container}/{shared_name or context.node}", load)


def _encoded(processor: Any, text: bytes, best: int, alpha: float, several: bool, form: Any) -> list[Any]:
    """One result for the text, or `best` of them."""
    if several:
        if best < 1:
            raise Error(f"nbest_size={best} must be at least 1 with return_nbest")
        found = processor.NBestEncode(text, nbest_size=best, out_type=form)
        return found if form is int else list(found.nbests)
    sampling = {} if best in (0, 1) else {"enable_sampling": True, "nbest_size": best, "alpha": alpha}
    return [processor.Encode(text, out_type=form, **sampling)]


def _tokenize(
    offsets: bool,
    handle: Any,
    x: np.ndarray,
    best: np.ndarray,
    alpha: np.ndarray,
    add_bos: np.ndarray,
    add_eos: np.ndarray,
    reverse: np.ndarray,
    *,
    out_type: DType,
    Tsplits: DType,
    return_nbest: bool,
) -> Parts:
    def marked(result: Any) -> list[Any]:
        ends = [processor.bos_id()] * bool(add_bos), [processor.eos_id()] * bool(add_eos)
        if min([0, *ends[0], *ends[1]]) < 0:
            raise Error("the model has no piece for the start or the end of a sentence")
        if form is int:
            return [*ends[0], *result, *ends[1]]
        before, after = ([Piece(processor.IdToPiece(n), n, 0, 0) for n in ids] for ids in ends)
        return [*before, *result.pieces, *after]

    with _using(handle) as processor:
        form = int if out_type == int32 and not offsets else "proto"
        options = zip(x.flat, *(np.broadcast_to(option, x.size).tolist() for option in (best, alpha)))
        rows = [
            marked(result)[:: -1 if reverse else 1]
            for text, *choices in options
            for result in _encoded(processor, text, *choices, return_nbest, form)  # type: ignore[call-arg]
        ]
    if form is int:
        ids, lengths = flattened(rows, int32)
        return ids, splits_of(lengths, Tsplits)
    pieces = [piece for row in rows for piece in row]
    values = np.array([piece.id if out_type == int32 else piece.piece.encode() for piece in pieces], out_type)
    bounds = np.array([[piece.begin for piece in pieces], [piece.end for piece in pieces]], int64)
    return values, splits_of(list(map(len, rows)), Tsplits), *bounds[: 2 * offsets]


kernel("SentencepieceTokenizeOp", device="cpu")(partial(_tokenize, False))
kernel("SentencepieceTokenizeWithOffsetsOp", device="cpu")(partial(_tokenize, True))


def _rows(values: np.ndarray, splits: np.ndarray) -> list[list[Any]]:
    lengths_of(splits, len(values))
    return [values[start:stop].tolist() for start, stop in pairwise(splits.tolist())]


@kernel("SentencepieceDetokenizeOp", device="cpu")
def detokenize(
    handle: Any, values: np.ndarray, splits: np.ndarray, add_bos: Any, add_eos: Any, reverse: np.ndarray
) -> np.ndarray:
    with _using(handle) as processor:
        texts = [
            processor.Decode(row[:: -1 if reverse else 1]) if row else b"" for row in _rows(values, splits)
        ]
    return np.array([text.encode() if isinstance(text, str) else text for text in texts], string)


@kernel("SentencepieceVocabSizeOp", device="cpu")
def vocabulary_size(handle: Any) -> np.ndarray:
    with _using(handle) as processor:
        return np.array(processor.GetPieceSize(), int32)


@kernel("SentencepieceIdToStringOp", device="cpu")
def id_to_piece(handle: Any, ids: np.ndarray) -> np.ndarray:
    with _using(handle) as processor:
        return each(lambda number: processor.IdToPiece(number).encode(), ids)


@kernel("SentencepieceStringToIdOp", device="cpu")
def piece_to_id(handle: Any, pieces: np.ndarray) -> np.ndarray:
    with _using(handle) as processor:
        return each(processor.PieceToId, pieces, dtype=int32)


def _trie(model: FlatTable, field: int) -> Trie | None:
    table = model.table(field)
    return Trie(units) if table and (units := table.vector(0, "I")) else None


def _normalized(model: FlatTable, rewrites: bytes, text: bytes) -> bytes:
    text = b" " + text if text and model.scalar(ADDS_SPACE, "?") else text
    if rules := _trie(model, RULES):
        parts, at = [], 0
        while at < len(text):
            end, place = max(rules.prefixes(text, at, len(text)), default=(at + 1, -1))
            parts.append(text[at:end] if place < 0 else rewrites[place : rewrites.find(b"\0", place)])
            at = end
        text = b"".join(parts)
    if model.scalar(SQUEEZES, "?"):
        text = re.sub(rb"[ \t\r\n]\Z", b"", re.sub(rb"[ \t\r\n]{2,}", b" ", text))
    return re.sub(rb"[ \t\r\n]", "\u2581".encode(), text) if model.scalar(ESCAPES, "?") else text


def _best_path(model: FlatTable, text: bytes) -> list[int]:
    """Viterbi's algorithm over the bytes, in float32. Neighbouring unknown bytes make one piece."""
    pieces, scores, offset = _trie(model, PIECES), model.vector(SCORES, "f"), model.scalar(OFFSET, "i")
    unknown, penalty = model.scalar(UNKNOWN, "i", -1), model.scalar(PENALTY, "f")
    best: dict[int, tuple[Any, int, int]] = {0: (np.float32(0), -1, -1)}  # the score, last id and its start
    for at in range(len(text)):
        if at not in best:
            continue
        total, last, before = best[at]
        steps = [(at + 1, penalty, unknown, before if last == unknown else at)] * (unknown >= 0)
        steps += [
            (end, scores[n], n, at) for end, n in (pieces.prefixes(text, at, len(text)) if pieces else ())
        ]
        for end, score, number, start in steps:
            if end not in best or best[end][0] < total + np.float32(score):
                best[end] = total + np.float32(score), number, start
    path, at = [], len(text) if len(text) in best else 0
    while at > 0:
        _, number, at = best[at]
        path.append(number if number == unknown else number + offset)
    return path[::-1]


@kernel("TFText>FastSentencepieceTokenize", device="cpu")
def fast_tokenize(
    model: np.ndarray, x: np.ndarray, best: Any, alpha: Any, add_bos: Any, add_eos: Any, reverse: Any
) -> Parts:
    with reading(model) as table:
        before, after = [table.scalar(START, "i")] * bool(add_bos), [table.scalar(END, "i")] * bool(add_eos)
        rewrites = table.text(REWRITES)
        rows = [before + _best_path(table, _normalized(table, rewrites, text)) + after for text in x.flat]
    ids, lengths = flattened([row[:: -1 if reverse else 1] for row in rows], int32)
    return ids, splits_of(lengths, int32)


@kernel("TFText>FastSentencepieceDetokenize", device="cpu")
def fast_detokenize(model: np.ndarray, ids: np.ndarray, splits: np.ndarray) -> np.ndarray:
    with reading(model) as table:
        check_indices(ids := ids - table.scalar(DECODING_OFFSET, "i"), len(table.vector(TEXTS, "I")))
        rows = [[table.text(TEXTS, number) for number in row] or [b""] for row in _rows(ids, splits)]
        space = b" " if table.scalar(REMOVES_SPACE, "?") else b""
    return np.array([first.removeprefix(space) + b"".join(rest) for first, *rest in rows], string)
