"""The REST API's predict, classify and regress, each made into a `Call`."""

from __future__ import annotations

from typing import Any

import numpy as np

from tailrace.registry.errors import FeedError
from tailrace.registry.spec import shape_text
from tailrace.serve import json_values
from tailrace.serve.inference import Call, Task, check_inputs, find_signature, joined_examples
from tailrace.serve.json_values import dump, from_array, is_base64, rows_of, to_array, to_example
from tailrace.serve.servable import Servable
from tailrace.serve.signatures import CLASSIFY, PREDICT, REGRESS, Arrays, Signature

BINARY = "_bytes"  # an output whose name ends so is sent in base64


def _parsed(body: bytes) -> tuple[dict[str, Any], str]:
    document = json_values.parse(body)
    if type(name := document.get("signature_name", "")) is not str:
        raise FeedError('"signature_name" must be a string')
    return document, name


def predict(servable: Servable, body: bytes) -> Call:
    document, name = _parsed(body)
    signature = find_signature(servable, name, PREDICT)
    if (in_rows := "instances" in document) == ("inputs" in document):
        raise FeedError('the body must have either "instances" or "inputs"')
    given = _from_rows(document["instances"], signature) if in_rows else _named(document["inputs"], signature)
    # In columns, TensorFlow Serving passes over names that the signature lacks.
    check_inputs(signature, given.keys() if in_rows else given.keys() & signature.inputs.keys())
    feeds = []
    for key, tensor in signature.inputs.items():
        try:
            feeds.append(to_array(given[key], tensor.dtype) if key in given else signature.defaults[key])
        except FeedError as error:
            raise FeedError(f'input "{key}": {error.cause}') from None

    def respond(results: Arrays) -> bytes:
        named = dict(zip(signature.outputs, results))
        return dump({"predictions": _as_rows(named)} if in_rows else {"outputs": _as_columns(named)})

    return Call(servable, signature.aliases, feeds, respond)


def _is_object(value: Any) -> bool:
    return type(value) is dict and not is_base64(value)


def _named(value: Any, signature: Signature) -> dict[str, Any]:
    if _is_object(value):
        return value
    if len(signature.inputs) != 1:
        raise FeedError(f"the signature has {len(signature.inputs)} inputs, so give each under its name")
    return dict.fromkeys(signature.inputs, value)


def _from_rows(rows: Any, signature: Signature) -> dict[str, Any]:
    if type(rows) is not list or not rows:
        raise FeedError('"instances" must be a list with something in it')
    if not _is_object(rows[0]):
        return _named(rows, signature)
    keys = rows[0].keys()
    for index, row in enumerate(rows):
        if type(row) is not dict or row.keys() != keys:
            raise FeedError(f"instance {index} must be an object with the same names as the first")
    return {key: [row[key] for row in rows] for key in keys}


def _as_rows(named: dict[str, np.ndarray]) -> Any:
    if len({x.shape[:1] for x in named.values()}) != 1 or not all(x.shape for x in named.values()):
        shapes = ", ".join(f"{key} {shape_text(x.shape)}" for key, x in named.items())
        raise FeedError(
            f'the outputs have no batch size in common ({shapes}); send "inputs", not "instances"'
        )
    if len(named) == 1:
        return _as_columns(named)
    columns = [rows_of(x, key.endswith(BINARY)) for key, x in named.items()]
    return [dict(zip(named, row)) for row in zip(*columns)]


def _as_columns(named: dict[str, np.ndarray]) -> Any:
    values = {key: from_array(x, key.endswith(BINARY)) for key, x in named.items()}
    return values.popitem()[1] if len(values) == 1 else values


def _task(servable: Servable, body: bytes, method: str) -> tuple[Task, np.ndarray]:
    document, name = _parsed(body)
    if type(listed := document.get("examples")) is not list:
        raise FeedError('the body must have "examples", a list')
    context = to_example(document["context"]) if "context" in document else b""
    examples = joined_examples(servable, context, [*map(to_example, listed)])
    return Task(servable, name, method, examples), examples


def classify(servable: Servable, body: bytes) -> Call:
    task, examples = _task(servable, body, CLASSIFY)

    def respond(results: Arrays) -> bytes:
        rows = zip(*task.classes(results))
        return dump({"results": [[*zip(rows_of(labels), rows_of(scores))] for labels, scores in rows]})

    return Call(servable, task.aliases, [examples], respond)


def regress(servable: Servable, body: bytes) -> Call:
    task, examples = _task(servable, body, REGRESS)
    return Call(
        servable, task.aliases, [examples], lambda got: dump({"results": from_array(task.values(got))})
    )


METHODS = {"predict": predict, "classify": classify, "regress": regress}
