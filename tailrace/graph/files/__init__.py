"""TensorFlow's file formats. protobuf is imported only once a file is read or written.

A model is loaded in these steps:

    reading      finds the file that a path means; `parsing` makes a message of it, by our `schema`
    meta_graph   chooses the signature, and learns from `saver` what the `checkpoint` holds for whom
    graph_def    decodes nodes and functions into `records`, and links them by their `ports`
    frames       recovers TensorFlow 1's loops, so that every loop is a record with two functions
    inlining     makes the nodes: calls are inlined, other functions become blocks, `refs` become resources

It is saved in two: `freezing` makes a copy that needs no other file, and `writing` encodes that.
"""

from __future__ import annotations

import os
from collections.abc import Iterable

from tailrace.graph.graph import Graph


def load(
    path: str | os.PathLike[str], signature: str | None = None, tags: str | Iterable[str] | None = None
) -> Graph:
    """Reads a GraphDef (binary or text), a SavedModel, or a `.meta` graph with its checkpoint.

    Args:
        signature: Which of a SavedModel's. By default `serving_default`, or the only one.
        tags: Which of a SavedModel's graphs. By default `serve`, or the only one.
    """
    from tailrace.graph.files.reading import read_model

    return read_model(os.fspath(path), signature, tags)
