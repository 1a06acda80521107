"""Graph: what users hold. It is a `GraphData` that can be built in a `with` block, saved and pickled."""

from __future__ import annotations

import copyreg
import os
from collections.abc import Iterable
from typing import Any

from tailrace.graph.builder import scopes
from tailrace.graph.data import GraphData, Root
from tailrace.graph.data import Nodes as Nodes  # pickles of 0.1.0 look for it here
from tailrace.graph.files import pickles, released
from tailrace.graph.node import Node, Tensor


class Graph(GraphData):
    """Inside `with Graph() as graph:`, the builder's functions add their nodes to it.

    `inputs`, `outputs`, `signatures`, `tensor` and `save` are public. The other fields are tailrace's own,
    and may change.
    """

    def __enter__(self) -> Graph:
        scopes.enter(self)
        return self

    def __exit__(self, *problem: object) -> None:
        scopes.leave()

    def save(
        self, path: str | os.PathLike[str], outputs: str | Tensor | Iterable[str | Tensor] | None = None
    ) -> None:
        """Writes one frozen GraphDef: as text if the name ends in .pbtxt, else binary.

        It keeps every signature that was loaded. With `outputs`, it holds only what those tensors need.
        """
        from tailrace.graph.files.tensorflow.writing import write_graph  # protobuf is imported only for files

        outputs = [outputs] if isinstance(outputs, (str, Tensor)) else outputs
        write_graph(self, os.fspath(path), None if outputs is None else [*map(self.tensor, outputs)])

    def __getstate__(self) -> dict[str, Any]:
        return pickles.encode(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        GraphData.__init__(self)
        (pickles.decode if "format" in state else released.adopt)(self, state)


def member(graph: Graph, key: str | int, index: int | None) -> Node | Tensor:
    """A graph's node, or that output of it. Pickles call this, so its name and its parameters are fixed."""
    node = graph.nodes[key] if isinstance(key, str) else pickles.params(graph)[key]
    return node if index is None else node.output(index)


def _reduce(item: Node | Tensor) -> Any:
    """A node or a tensor is pickled as its place in its graph."""
    node, index = (item, None) if isinstance(item, Node) else (item.node, item.index)
    block = node.block
    while block.parent:
        block = block.parent
    if not isinstance(block, Root):  # a pass made it, and it belongs to no graph
        return item.__reduce_ex__(2)
    named = block.graph.nodes.get(node.name) is node
    return member, (block.graph, node.name if named else pickles.params(block.graph).index(node), index)


copyreg.pickle(Node, _reduce)
copyreg.pickle(Tensor, _reduce)
