"""Call: a request made into one run of a servable, with the way from its results to the response."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tailrace.graph.files.tensorflow.signatures import DEFAULT_SIGNATURE
from tailrace.registry import DType, dtypes
from tailrace.registry.dtypes import dtype_name
from tailrace.registry.errors import FeedError
from tailrace.registry.spec import shape_text
from tailrace.serve.batching import shape_key
from tailrace.serve.servable import Servable
from tailrace.serve.signatures import CLASSIFY, PREDICT, REGRESS, Aliases, Arrays, Signature
from tailrace.serve.status import Code, StatusError

EXAMPLES = "inputs"  # the one input of a signature that classifies or regresses
OUTPUTS = {CLASSIFY: ("classes", "scores"), REGRESS: ("outputs",)}


class Call(NamedTuple):
    servable: Servable
    aliases: Aliases
    feeds: Arrays
    respond: Callable[[Arrays], bytes]

    def batch_key(self) -> Hashable | None:
        """Calls with the same key can be merged. One without a key runs as it is."""
        servable, aliases, feeds, _ = self
        if not servable.batching or any(name in servable.unbatched for name, _ in aliases.outputs):
            return None
        shapes = shape_key(feeds, servable.batching)
        return shapes and (servable, aliases, shapes)


def find_signature(
    servable: Servable, name: str, method: str, missing: Code = Code.INVALID_ARGUMENT
) -> Signature:
    name = name or DEFAULT_SIGNATURE
    signature = servable.signatures.get(name)
    if signature is None:
        choices = listed(servable.signatures)
        raise StatusError(missing, f'Serving signature "{name}" not found. The model has {choices}')
    if name in servable.problems:
        raise servable.problems[name].copy()
    if servable.settings.enable_signature_method_name_check:
        allowed = (PREDICT, CLASSIFY, REGRESS) if method == PREDICT else (method,)
        if signature.method_name not in allowed:
            raise FeedError(f'signature "{name}" is for "{signature.method_name}", and not for "{method}"')
    return signature


def listed(keys: Iterable[str]) -> str:
    return "{" + ", ".join(sorted(keys)) + "}"


def check_inputs(signature: Signature, given: Collection[str]) -> None:
    if given != signature.inputs.keys():
        extra = set(given).difference(signature.inputs)
        missing = signature.inputs.keys() - {*given, *signature.defaults}
        if extra or missing:
            raise FeedError(
                f"the inputs are not the signature's. Missing: {listed(missing)}. Unknown: {listed(extra)}"
            )


class Task:
    """Classification or regression of some tf.Examples, by one signature."""

    def __init__(self, servable: Servable, name: str, method: str, examples: np.ndarray) -> None:
        if method not in OUTPUTS:
            raise StatusError(
                Code.UNIMPLEMENTED, f'method_name must be one of {listed(OUTPUTS)}, not "{method}"'
            )
        signature = find_signature(servable, name, method)
        self.name, self.method, self.count = signature.name, method, len(examples)
        self.aliases = signature.only(OUTPUTS[method])
        self.outputs = [key for _, key in self.aliases.outputs]
        others = len(signature.outputs) > len(OUTPUTS[method])
        if [*signature.inputs] != [EXAMPLES] or not self.outputs or others:
            raise FeedError(
                f'{method} needs one input, "{EXAMPLES}", and outputs among {listed(OUTPUTS[method])}, but'
                f' signature "{self.name}" has {listed(signature.inputs)} and {listed(signature.outputs)}'
            )

    def classes(self, results: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """Labels and scores. The model may leave out either."""
        named, shape = dict(zip(self.outputs, results)), (self.count, *(results[0].shape[-1:] or [1]))
        labels = named.get("classes", np.full(shape, b"", object))
        scores = named.get("scores", np.zeros(shape, np.float32))
        return _checked("classes", labels, dtypes.string, shape), _checked(
            "scores", scores, dtypes.float32, shape
        )

    def values(self, results: Arrays) -> np.ndarray:
        values = results[0][:, 0] if results[0].shape[1:] == (1,) else results[0]
        return _checked("outputs", values, dtypes.float32, (self.count,))


def _checked(key: str, x: np.ndarray, dtype: DType, shape: tuple[int, ...]) -> np.ndarray:
    if (x.dtype, x.shape) != (dtype, shape):
        got, wanted = (f"{dtype_name(t)}{shape_text(s)}" for t, s in ((x.dtype, x.shape), (dtype, shape)))
        raise FeedError(f'the model\'s output "{key}" is {got}, but must be {wanted}')
    return x


def joined_examples(servable: Servable, context: bytes, examples: Sequence[bytes]) -> np.ndarray:
    """Serialized messages merge by being laid end to end."""
    if not examples:
        raise FeedError("the request has no examples")
    if len(context) * len(examples) > servable.settings.max_request_bytes:
        raise FeedError("with its context in every example, the request would pass its limit in bytes")
    return np.array([context + example for example in examples] if context else examples[:], object)
