"""Notes: a saved graph's signatures and set-up, kept in a last NoOp that other programs ignore."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tailrace.graph.data import GraphData, Signature
from tailrace.graph.files.tensorflow import schema
from tailrace.graph.files.tensorflow.schema import Message
from tailrace.graph.node import Tensor

NAME = "tailrace/notes"
SIDES = ("inputs", "outputs")


class Notes(NamedTuple):
    lists: dict[str, list[bytes]]  # the node's attributes

    def texts(self, key: str) -> list[str]:
        return [text.decode(errors="replace") for text in self.lists.get(key, ())]

    def apply(self, graph: GraphData) -> None:
        def sides(prefix: str) -> list[dict[str, Tensor]]:
            pairs = (
                zip(self.texts(f"{prefix}_{side}_keys"), self.texts(f"{prefix}_{side}")) for side in SIDES
            )
            return [{key: graph.tensor(name) for key, name in side} for side in pairs]

        graph.initializers = [graph.tensor(name).node for name in self.texts("_initializers")]
        named = zip(self.texts("_signatures"), self.lists.get("_definitions", ()))
        for i, (name, definition) in enumerate(named):
            inputs, outputs = sides(f"_{i}")
            method = schema.new("SignatureDef", definition).method_name
            graph.signatures[name] = Signature(inputs, outputs, method, definition)
        inputs, outputs = sides("")
        graph.signature = (inputs, outputs) if outputs else None


def write(graph: GraphData, graph_def: Message) -> None:
    lists = {"_initializers": [node.name.encode() for node in graph.initializers]}

    def add(prefix: str, sides: Sequence[dict[str, Tensor]]) -> None:
        for side, tensors in zip(SIDES, sides):
            lists[f"{prefix}_{side}"] = [tensor.name.encode() for tensor in tensors.values()]
            lists[f"{prefix}_{side}_keys"] = [key.encode() for key in tensors]

    add("", graph.signature or ())
    for i, (name, signature) in enumerate(graph.signatures.items()):
        lists.setdefault("_signatures", []).append(name.encode())
        lists.setdefault("_definitions", []).append(signature.definition)
        add(f"_{i}", signature[:2])
    if any(lists.values()):
        node = graph_def.node.add(name=NAME, op="NoOp")
        for key, texts in lists.items():
            node.attr[key].list.SetInParent()
            node.attr[key].list.s.extend(texts)


def read(graph_def: Message) -> Notes | None:
    if not graph_def.node or graph_def.node[-1].name != NAME:
        return None
    return Notes({key: value.list.s[:] for key, value in graph_def.node[-1].attr.items()})


def take(graph_def: Message) -> Notes | None:
    """Removes the notes, and the control inputs that have TensorFlow look at the set-up in every run."""
    if not (notes := read(graph_def)):
        return None
    graph_def.node.pop()
    waits = {f"^{name}" for name in notes.texts("_initializers")}
    for node in graph_def.node if waits else ():
        node.input[:] = [text for text in node.input if text not in waits]
    return notes
