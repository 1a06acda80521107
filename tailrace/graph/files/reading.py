"""The loader: from a path to a graph, by the reader that the file's format calls for."""

from __future__ import annotations

import os
from typing import NamedTuple

from tailrace.graph.collector import paused_collector
from tailrace.graph.files.access import about, opened
from tailrace.graph.files.keras import is_keras, read_keras
from tailrace.graph.files.locating import checkpoint_of, model_file, variables_of
from tailrace.graph.files.tensorflow import notes
from tailrace.graph.files.tensorflow.graph_def import read_graph
from tailrace.graph.files.tensorflow.meta_graph import read_meta_graph, tagged
from tailrace.graph.files.tensorflow.objects import Objects
from tailrace.graph.files.tensorflow.parsing import parse
from tailrace.graph.files.tensorflow.schema import Message
from tailrace.graph.files.tensorflow.signatures import (
    ALL,
    DEFAULT_SIGNATURE,
    Names,
    signature_specs,
    unknown_signature,
)
from tailrace.graph.files.vocabulary import take_vocabularies
from tailrace.graph.graph import Graph
from tailrace.graph.passes.initializers import kept_initializers
from tailrace.registry import Spec
from tailrace.registry.errors import FileError


class Choices(NamedTuple):
    """What `signature` may name."""

    signatures: dict[str, tuple[dict[str, Spec], ...]]  # the inputs and the outputs of each
    functions: dict[str, str]  # the arguments of each


def read_model(path: str, signature: Names, tags: Names) -> Graph:
    with model_file(path) as (file, temporary):
        if is_keras(file):
            if signature not in (None, ALL, DEFAULT_SIGNATURE):
                raise FileError(f'{file}: there is no signature "{signature}": a Keras model has none')
            return read_keras(file)
        alias, name = os.path.split(os.path.abspath(file))
        folder = os.path.realpath(alias)  # once, so that a link that moves cannot mix two versions
        message = read_message(file if folder == alias else os.path.join(folder, name))
        with about(file, unless=folder), paused_collector():
            graph = _graph(message, signature, tags, folder, name)
        take_vocabularies(graph, folder, alias)
    graph.initializers += kept_initializers(graph)
    if temporary:
        graph.folder = None
    return graph


def _graph(message: Message, signature: Names, tags: Names, folder: str, name: str) -> Graph:
    kind = message.DESCRIPTOR.name
    if kind == "SavedModel":
        meta = tagged(message, tags)
        return read_meta_graph(meta, signature, folder, variables_of(meta, folder))
    if kind == "MetaGraphDef":
        return read_meta_graph(message, signature, folder, checkpoint_of(message, folder, name))
    graph = read_graph(message)
    if signature is not None and signature != ALL:
        names = [signature] if isinstance(signature, str) else list(signature)
        for missing in (name for name in names if name not in graph.signatures):
            raise unknown_signature(missing, list(graph.signatures), [])
        graph.signatures = {name: graph.signatures[name] for name in names}
        graph.signature = graph.signatures[names[0]][:2] if names else None
    return graph


def read_choices(path: str, tags: Names) -> Choices:
    with model_file(path) as (file, _):
        if is_keras(file):
            return Choices({}, {})
        kind = (message := read_message(file)).DESCRIPTOR.name
        with about(file):
            if kind == "GraphDef":
                return Choices(_noted_signatures(message), {})
            meta = tagged(message, tags) if kind == "SavedModel" else message
            return Choices(signature_specs(meta), Objects(meta).listed())


def _noted_signatures(graph_def: Message) -> dict[str, tuple[dict[str, Spec], ...]]:
    noted = notes.read(graph_def)
    signatures = read_graph(graph_def).signatures if noted and noted.texts("_signatures") else {}
    return {
        name: tuple({key: x.spec for key, x in side.items()} for side in signature[:2])
        for name, signature in signatures.items()
    }


def read_message(file: str) -> Message:
    with opened(file) as stream, about(file):
        return parse(stream.read(), file)
