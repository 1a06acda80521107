"""Functions of any bytes that take a request through the server's decoders, its model and its encoders.

Each may raise a `tr.Error`, and no other. They run under atheris as the targets in targets.py do.
"""

import json
import tempfile
from functools import cache

import numpy as np

from tailrace.serve import json_requests, proto_requests
from tailrace.serve.json_values import to_example
from tailrace.serve.proto_requests import parse
from tailrace.serve.servable import Servable
from tailrace.serve.settings import Settings
from tailrace.serve.signatures import CLASSIFY, REGRESS
from tailrace.serve.warmup import read_records
from tests.support.serving import ECHOED, message, predict_request, tf_records, write_version


@cache
def _servable():
    """It runs node by node, since planning for every new shape would leave no time for the decoders."""
    with tempfile.TemporaryDirectory() as folder:
        servable = Servable("m", 1, str(write_version(folder, 1)), Settings(max_request_bytes=10_000), None)
    servable.session = type(servable.session)(servable.session.graph, compile=False, max_memory=1 << 20)
    return servable


def _answer(call):
    return call.respond(call.servable.run(call.aliases, call.feeds, 1))


def _chosen(methods, data):
    return [*methods.values()][sum(data[:1]) % len(methods)]


def rest_request(data):
    """The first byte chooses the method."""
    assert len(json.loads(_answer(_chosen(json_requests.METHODS, data)(_servable(), data[1:])))) == 1


def grpc_request(data):
    method = _chosen(proto_requests.METHODS, data)
    assert _answer(method.call(_servable(), parse(method.request, data[1:])))


def warmup_records(data):
    assert tf_records(*read_records(data)) == data


_SAMPLES = {"bool": [[True]], "string": ["é", {"b64": "/w=="}], "float32": [1.5, float("nan")]}
_EXAMPLE = {"x": 1.0, "words": ["a", {"b64": "AA"}], "ids": [1, True]}
_BODIES = [
    *[
        (0, {"signature_name": name, "inputs": _SAMPLES.get(name, [[1], [2]])})
        for name in ECHOED
        if name != "complex64"
    ],
    (0, {"signature_name": "pair", "instances": [{"rows": [1, 2], "tag": "a"}] * 2}),
    (1, {"signature_name": "classify", "examples": [_EXAMPLE]}),
    (2, {"signature_name": REGRESS, "context": {"offset": 2.0}, "examples": [_EXAMPLE]}),
]
_INPUT = {"example_list_with_context": {"examples": [to_example(_EXAMPLE)], "context": to_example({"a": 1})}}
_TASKS = [
    {"model_spec": {"name": "m", "signature_name": name}, "method_name": method}
    for name, method in (("classify", CLASSIFY), (REGRESS, REGRESS))
]
_MESSAGES = [
    *[
        (0, predict_request(signature=name, x=np.ones(shape, name)))
        for name in ECHOED
        if name != "string"
        for shape in ((), (2, 3))
    ],
    (
        0,
        predict_request(
            signature="pair", outputs=["tag"], rows=np.int32([[1]]), tag=np.array([b"a"], object)
        ),
    ),
    *[
        (n, message("ExamplesRequest", model_spec=x["model_spec"], input=_INPUT))
        for n, x in enumerate(_TASKS, 1)
    ],
    (3, message("MultiInferenceRequest", tasks=_TASKS, input=_INPUT)),
]
# For each target, inputs on which it succeeds.
SEEDS = {
    rest_request: [bytes([method]) + json.dumps(body).encode() for method, body in _BODIES],
    grpc_request: [bytes([method]) + request.SerializeToString() for method, request in _MESSAGES],
    warmup_records: [tf_records(b"a", b"")],
}
