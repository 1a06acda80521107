"""The gRPC API's Predict, Classify, Regress and MultiInference, each made into a `Call`."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tailrace.registry.errors import FeedError, FileError
from tailrace.serve.inference import Call, Task, check_inputs, find_signature, joined_examples, listed
from tailrace.serve.messages import Message, new
from tailrace.serve.servable import Servable
from tailrace.serve.signatures import CLASSIFY, PREDICT, REGRESS, Aliases, Arrays
from tailrace.serve.status import Code
from tailrace.serve.tensor_protos import read_input, write_output


def parse(kind: str, body: bytes) -> Message:
    try:
        return new(kind, body)
    except FileError:
        raise FeedError("the request is not a message of the kind that this method takes") from None


def write_model_spec(servable: Servable, signature: str, model_spec: Message) -> None:
    model_spec.name, model_spec.signature_name = servable.name, signature
    model_spec.version.value = servable.version


def predict(servable: Servable, request: Message) -> Call:
    settings, wanted = servable.settings, request.model_spec.signature_name
    signature = find_signature(servable, wanted, PREDICT, Code.FAILED_PRECONDITION)
    given, feeds, room, aliases = request.inputs, [], settings.max_request_bytes, signature.aliases
    check_inputs(signature, keys := {*given})
    for key, tensor in signature.inputs.items():
        feed = read_input(key, given[key], tensor.dtype, room) if key in keys else signature.defaults[key]
        feeds.append(feed)
        room -= feed.nbytes
    if (chosen := request.output_filter) and len((aliases := signature.only({*chosen})).outputs) != len(
        chosen
    ):
        raise FeedError(f"output_filter may name each of {listed(signature.outputs)} once, not {chosen[:9]}")

    def respond(results: Arrays) -> bytes:
        response = new("PredictResponse")
        write_model_spec(servable, signature.name, response.model_spec)
        for (_, key), array in zip(aliases.outputs, results):
            write_output(array, response.outputs[key], settings.enable_serialization_as_tensor_content)
        return response.SerializeToString()

    return Call(servable, aliases, feeds, respond)


def _write(task: Task, results: Arrays, result: Message) -> None:
    result.SetInParent()
    if task.method == REGRESS:
        for value in task.values(results).tolist():
            result.regressions.add(value=value)
        return
    for labels, scores in zip(*[x.tolist() for x in task.classes(results)]):
        classes = result.classifications.add().classes
        for label, score in zip(labels, scores):
            classes.add(label=label, score=score)


def _examples(servable: Servable, given: Message) -> np.ndarray:
    if given.HasField("example_list_with_context"):
        both = given.example_list_with_context
        return joined_examples(servable, both.context, both.examples)
    return joined_examples(servable, b"", given.example_list.examples)


def _one_task(method: str, kind: str) -> Callable[[Servable, Message], Call]:
    def call(servable: Servable, request: Message) -> Call:
        examples = _examples(servable, request.input)
        task = Task(servable, request.model_spec.signature_name, method, examples)

        def respond(results: Arrays) -> bytes:
            response = new(kind)
            write_model_spec(servable, task.name, response.model_spec)
            _write(task, results, response.result)
            return response.SerializeToString()

        return Call(servable, task.aliases, [examples], respond)

    return call


def multi_inference(servable: Servable, request: Message) -> Call:
    """One run serves all the tasks, so what they share is computed once."""
    examples = _examples(servable, request.input)
    tasks: dict[str, Task] = {}
    for given in request.tasks:
        if given.model_spec.name != request.tasks[0].model_spec.name:
            raise FeedError("all the tasks must name the same model")
        task = Task(servable, given.model_spec.signature_name, given.method_name, examples)
        if tasks.setdefault(task.name, task) is not task:
            raise FeedError(f'two tasks name the signature "{task.name}"')
    if not tasks:
        raise FeedError("the request has no tasks")

    def respond(results: Arrays) -> bytes:
        response, rest = new("MultiInferenceResponse"), iter(results)
        for task in tasks.values():
            write_model_spec(servable, task.name, (entry := response.results.add()).model_spec)
            result = entry.classification_result if task.method == CLASSIFY else entry.regression_result
            _write(task, [next(rest) for _ in task.outputs], result)
        return response.SerializeToString()

    aliases = Aliases(*[sum(side, ()) for side in zip(*[task.aliases for task in tasks.values()])])
    return Call(servable, aliases, [examples] * len(tasks), respond)


class Method(NamedTuple):
    request: str  # the kind of its message
    call: Callable[[Servable, Message], Call]
    logged_as: str  # its field in a warm-up record


METHODS = {
    "Predict": Method("PredictRequest", predict, "predict_log"),
    "Classify": Method("ExamplesRequest", _one_task(CLASSIFY, "ClassificationResponse"), "classify_log"),
    "Regress": Method("ExamplesRequest", _one_task(REGRESS, "RegressionResponse"), "regress_log"),
    "MultiInference": Method("MultiInferenceRequest", multi_inference, "multi_inference_log"),
}
