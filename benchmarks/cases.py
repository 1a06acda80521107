"""The cases that cpu.py times: each a model, its requests, and how close its answers must be."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from models.get import CORPUS, ENTRY_POINT

import tailrace as tr

Arrays = list[np.ndarray]

MODELS, SERVED = Path.home() / ".cache/tailrace-models", Path.home() / ".cache/tailrace-serving"
REQUESTS = 300
OPEN_SIZE = 64
SWAPPED_IDS = 0.1  # the share of ids that may change places, which they do where scores tie within rounding


@dataclass(frozen=True)
class Case:
    name: str
    path: Path
    inputs: list[str]
    outputs: list[str]
    example: Arrays
    expected: Arrays | None = None  # TensorFlow's recorded answer to the example
    traffic: Callable[[], Iterable[Arrays]] = list
    signature: str | None = None
    threads: int | None = None
    rtol: float = 1e-4
    atol: float = 1e-5
    ranked: tuple[str, ...] = ()  # the float outputs that change places with their scores, as ids do

    @property
    def model(self) -> dict[str, Any]:
        """What a runtime needs in order to open it."""
        plain = {key: getattr(self, key) for key in ("inputs", "outputs", "signature", "threads")}
        return plain | {"path": str(self.path)}

    def check(self, answer: Arrays, wanted: Arrays, swapped: float = 0) -> None:
        for name, got, want in zip(self.outputs, answer, wanted, strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape), f"{name} is {got.dtype}{got.shape}"
            floats = want.dtype.kind == "f"
            wrong = np.sum(~np.isclose(got, want, self.rtol, self.atol, True) if floats else got != want)
            allowed = swapped * want.size * (name in self.ranked or not floats)
            assert wrong <= allowed, f"{name} differs in {wrong} of {want.size} places"


def arrays(path: Path) -> dict[str, np.ndarray]:
    with np.load(path) as stored:
        return {key: x.astype(object) if x.dtype.kind == "S" else x for key, x in stored.items()}


def real_models(folder: Path = MODELS) -> Iterator[Case]:
    """Those that models/get.py fetches, each with one request."""
    for entry in json.loads((CORPUS / "manifest.json").read_bytes()):
        name = entry["name"]
        feeds, expected = (arrays(CORPUS / name / file) for file in ("feeds.npz", "expected.npz"))
        yield Case(
            name,
            folder / name / ENTRY_POINT[entry["format"]],
            list(entry["feeds"]),
            entry["fetches"],
            [feeds[key] for key in entry["feeds"].values()],
            [expected[str(i)] for i in range(len(expected))],
            signature=entry.get("signature"),
            rtol=entry["rtol"],
            atol=entry["atol"],
        )


def token_rows(rng: np.random.Generator, example: Arrays) -> Arrays:
    """A batch of 1 to 8 rows of 4 to 128 entries, drawn from the example's."""
    picks = rng.integers(0, example[0].size, (rng.integers(1, 9), rng.integers(4, 129)))
    return [x.ravel()[picks] for x in example]


def photo(rng: np.random.Generator, example: Arrays) -> Arrays:
    """One of the example's photos, stretched to sides of 240 to 1,024 pixels."""
    picked = rng.choice(example[0])
    rows, columns = (np.arange(n) * side // n for side, n in zip(picked.shape, rng.integers(240, 1025, 2)))
    return [np.ascontiguousarray(picked[None, rows[:, None], columns])]


def drawn(request: Callable[[np.random.Generator, Arrays], Arrays], example: Arrays) -> Iterator[Arrays]:
    rng = np.random.default_rng(0)
    return (request(rng, example) for _ in range(REQUESTS))


def recorded(folder: Path) -> Iterable[Arrays]:
    requests: dict[str, Arrays] = {}
    for key, x in arrays(folder / "traffic.npz").items():
        requests.setdefault(key.split("/")[0], []).append(x)
    return requests.values()


def served_models() -> Iterator[Case]:
    """Those that served/get.py builds, on one thread, as a busy server runs them."""
    for folder in sorted(path.parent for path in SERVED.glob("*/traffic.npz")):
        feeds, expected = arrays(folder / "feeds.npz"), arrays(folder / "expected.npz")
        ends = list(feeds), list(expected), list(feeds.values()), list(expected.values())
        yield Case(folder.name, folder, *ends, partial(recorded, folder), "serving_default", threads=1)


def changing_shapes() -> Iterator[Case]:
    yield from served_models()
    requests = {"keras_bilstm_gru": token_rows, "minilm": token_rows, "ssdlite_person": photo}
    for case in real_models():
        if case.name in requests:
            traffic = partial(drawn, requests[case.name], case.example)
            yield replace(case, traffic=traffic, ranked=("detection_boxes:0", "detection_classes:0"))


def keras_file(path: Path) -> Case:
    """An open size is 1 for the batch, and else OPEN_SIZE."""
    graph, rng = tr.load(path), np.random.default_rng(0)
    example = [
        rng.uniform(1, 100, [n or (OPEN_SIZE if axis else 1) for axis, n in enumerate(x.shape)]).astype(
            x.dtype
        )
        for x in graph.inputs.values()
    ]
    return Case(path.stem, path, list(graph.inputs), list(graph.outputs), example, rtol=1e-3, atol=1e-4)
