"""Models with random weights, and requests for them, so that a benchmark needs no files."""

from __future__ import annotations

import math
import shutil
import tempfile
import zlib
from functools import partial
from pathlib import Path

import numpy as np

import tailrace as tr

Feeds = dict[str, np.ndarray]

FIELDS, IDS, NUMBERS = 26, 10_000, 13
WORDS, WIDTH, HEADS, LAYERS, TOKENS = 30_522, 384, 12, 6, 32
WEIGHTS_FILE, MOST_WEIGHT_BYTES = "variables/variables.data-00000-of-00001", 1 << 30


def seeded(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Values that neither blow up nor vanish in a deep network."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    if "gamma" in name or "variance" in name:
        return rng.uniform(0.5, 1, shape).astype(np.float32)
    fan_in = shape[-1] if "embeddings" in name else math.prod(shape[:-1])
    return rng.standard_normal(shape, np.float32) / np.float32(math.sqrt(fan_in) if len(shape) > 1 else 10)


def load_seeded(folder: Path, signature: str | None = "serving_default") -> tr.Graph:
    """A SavedModel with random weights. Its own need not be there."""
    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*.data-*"), dirs_exist_ok=True)
        with open(Path(copy, WEIGHTS_FILE), "wb") as hole:
            hole.truncate(MOST_WEIGHT_BYTES)
        graph = tr.load(copy, signature=signature)
    for node in graph.nodes.values():
        if node.op == "VarHandleOp" and (key := node.attrs["shared_name"]) in graph.variables:
            graph.variables[key] = partial(seeded, key, node.attrs["shape"])
    return graph


def _dense(rng: np.random.Generator, x: tr.Tensor, inputs: int, outputs: int) -> tr.Tensor:
    weights = rng.standard_normal((inputs, outputs), np.float32) / np.float32(inputs**0.5)
    return tr.matmul(x, weights) + rng.standard_normal(outputs, np.float32) / 10


def ranker(seed: int) -> tr.Graph:
    """Embeddings and numbers, through three dense layers, to a score for each candidate."""
    rng = np.random.default_rng(seed)
    with tr.Graph() as graph:
        ids = tr.placeholder("int32", [None, FIELDS], name="ids")
        numbers = tr.placeholder("float32", [None, NUMBERS], name="numbers")
        table = rng.standard_normal((FIELDS * IDS, 16), np.float32)
        embedded = tr.gather(table, ids + np.arange(FIELDS, dtype=np.int32) * IDS)
        x = tr.concat([tr.reshape(embedded, [-1, FIELDS * 16]), numbers], 1)
        x = tr.relu(_dense(rng, x, FIELDS * 16 + NUMBERS, 512))
        x = tr.relu(_dense(rng, x, 512, 256))
        tr.sigmoid(_dense(rng, x, 256, 1), name="score")
    return graph


def candidates(rows: int, seed: int) -> Feeds:
    rng = np.random.default_rng(seed)
    ids = rng.integers(IDS, size=(rows, FIELDS), dtype=np.int32)
    return {"ids": ids, "numbers": rng.standard_normal((rows, NUMBERS), np.float32)}


def _normalized(x: tr.Tensor) -> tr.Tensor:
    centred = x - tr.reduce_mean(x, -1, keepdims=True)
    return centred * tr.rsqrt(tr.reduce_mean(tr.square(centred), -1, keepdims=True) + 1e-12)


def encoder() -> tr.Graph:
    """all-MiniLM-L6-v2's architecture, from a padded sentence to the mean of its tokens' vectors."""
    rng, size = np.random.default_rng(0), WIDTH // HEADS
    with tr.Graph() as graph:
        ids = tr.placeholder("int32", [None, TOKENS], name="input_ids")
        mask = tr.cast(tr.placeholder("int32", [None, TOKENS], name="attention_mask"), "float32")
        words, places = (rng.standard_normal((n, WIDTH), np.float32) for n in (WORDS, TOKENS))
        x = tr.reshape(_normalized(tr.gather(words, ids) + places), [-1, WIDTH])
        for _ in range(LAYERS):
            q, k, v = (
                tr.transpose(
                    tr.reshape(_dense(rng, x, WIDTH, WIDTH), [-1, TOKENS, HEADS, size]), [0, 2, 1, 3]
                )
                for _ in "qkv"
            )
            scores = tr.matmul(q, k, transpose_b=True) / size**0.5 + (mask[:, None, None, :] - 1) * 1e4
            mixed = tr.reshape(tr.transpose(tr.matmul(tr.softmax(scores), v), [0, 2, 1, 3]), [-1, WIDTH])
            x = _normalized(x + _dense(rng, mixed, WIDTH, WIDTH))
            x = _normalized(x + _dense(rng, tr.gelu(_dense(rng, x, WIDTH, 4 * WIDTH)), 4 * WIDTH, WIDTH))
        total = tr.reduce_sum(tr.reshape(x, [-1, TOKENS, WIDTH]) * mask[:, :, None], 1)
        tr.divide(total, tr.reduce_sum(mask, 1, keepdims=True), name="embedding")
    return graph


def sentence(seed: int) -> Feeds:
    rng = np.random.default_rng(seed)
    mask = (np.arange(TOKENS) < rng.integers(5, TOKENS + 1)).astype(np.int32)[None]
    return {"input_ids": rng.integers(WORDS, size=mask.shape, dtype=np.int32) * mask, "attention_mask": mask}
