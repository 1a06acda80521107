"""Servable: one version of a model, loaded, with one session for all its signatures."""

from __future__ import annotations

from functools import partial

import numpy as np

from tailrace.executor.session import Session
from tailrace.graph.files.tensorflow.signatures import DEFAULT_SIGNATURE
from tailrace.graph.node import Tensor
from tailrace.registry import Error
from tailrace.registry.errors import FeedError, FileError
from tailrace.registry.spec import fits, shape_text
from tailrace.serve.batching import is_batchable
from tailrace.serve.config import Batching
from tailrace.serve.samples import Samples
from tailrace.serve.settings import Settings
from tailrace.serve.signatures import Aliases, Arrays, Signature, load_signatures, open_inputs


class Servable:
    """Requests hold it while they last. Its session is closed only when nothing does any more."""

    def __init__(
        self, name: str, version: int, path: str, settings: Settings, batching: Batching | None
    ) -> None:
        self.name, self.version, self.settings, self.batching = name, version, settings, batching
        graph, self.signatures = load_signatures(path, settings.saved_model_tags or None)
        if not settings.check_input_shapes:
            open_inputs(graph)
        # Reading them checks them, and a copy is safe from whatever later happens to the files.
        for key, stored in graph.variables.items():
            graph.variables[key] = partial(np.asarray, _frozen_copy(stored()))
        self.session = Session(
            graph,
            settings.device,
            settings.threads or settings.cores,
            precision=settings.precision,
            max_memory=settings.max_memory or None,
        )
        self.samples = Samples()
        self.problems = {key: error for key, x in self.signatures.items() if (error := self._prepare(x))}
        if len(self.problems) == len(self.signatures) or DEFAULT_SIGNATURE in self.problems:
            problems = [self.problems.get(DEFAULT_SIGNATURE), *self.problems.values()]
            raise next(filter(None, problems), FileError("it has no signature"))
        self.unbatched = {
            key
            for key, x in self.signatures.items()
            if not batching or key in self.problems or not is_batchable(graph, x, batching)
        }

    def _prepare(self, signature: Signature) -> Error | None:
        """Returns why it cannot be run."""
        try:
            self.session.function(*signature.ends)
        except Error as error:
            return error.copy()
        return None

    def arguments(self, aliases: Aliases, feeds: Arrays) -> tuple[list[Tensor], dict]:
        """For the session."""
        signatures = self.signatures
        fetches = [signatures[name].outputs[key] for name, key in aliases.outputs]
        return fetches, {signatures[name].inputs[key]: x for (name, key), x in zip(aliases.inputs, feeds)}

    def run(self, aliases: Aliases, feeds: Arrays, timeout: float | None) -> Arrays:
        try:
            results = self.session.run(*self.arguments(aliases, feeds), timeout=timeout)
        except FeedError as error:
            raise self._misfit(aliases, feeds) or error from None
        self.samples.add(aliases, feeds)
        return results

    def _misfit(self, aliases: Aliases, feeds: Arrays) -> FeedError | None:
        for (name, key), x in zip(aliases.inputs, feeds):
            tensor = self.signatures[name].inputs[key]
            if tensor.node.is_placeholder and not fits(x.shape, tensor.shape):
                return FeedError(
                    f'input "{key}" has shape {shape_text(x.shape)}, but the model declares {tensor.spec}.'
                    " A server with --check_input_shapes=false would try it anyway"
                )
        return None


def _frozen_copy(array: np.ndarray) -> np.ndarray:
    copy = array.copy()
    copy.flags.writeable = False
    return copy
