"""A model's signatures, as tensors of one graph and as the SignatureDefs that clients may ask for."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from tailrace.graph.files import load
from tailrace.graph.files.tensorflow.signatures import ALL, DEFAULT_SIGNATURE
from tailrace.graph.files.tensorflow.tensors import NUMBERS, TensorReader, read_shape, write_shape
from tailrace.graph.graph import Graph
from tailrace.graph.node import Node, Tensor
from tailrace.serve.messages import new

PREDICT, CLASSIFY, REGRESS = (f"tensorflow/serving/{method}" for method in ("predict", "classify", "regress"))

Arrays = Sequence[np.ndarray]
Tensors = dict[str, Tensor]
Alias = tuple[str, str]  # a signature's name, and the key of one of its inputs or outputs


class Aliases(NamedTuple):
    """What a run feeds and fetches, in terms that also mean something to another version."""

    inputs: tuple[Alias, ...]
    outputs: tuple[Alias, ...]


class Signature:
    def __init__(self, name: str, inputs: Tensors, outputs: Tensors, definition: bytes) -> None:
        self.name, self.inputs, self.outputs, self.definition = name, inputs, outputs, definition
        self.aliases = Aliases(*[tuple([(name, key) for key in side]) for side in (inputs, outputs)])
        self.ends = [*dict.fromkeys(inputs.values())], [*outputs.values()]  # two keys may name one input
        declared = new("SignatureDef", definition)
        infos = [*declared.inputs.values(), *declared.outputs.values()]
        self.method_name: str = declared.method_name
        self.composite = not all(info.name for info in infos)  # it has a sparse or a ragged tensor
        self.shapes = [read_shape(info.tensor_shape) for info in infos]
        defaults = new("SignatureDefaults", definition).defaults
        self.defaults = {key: TensorReader().read(value) for key, value in defaults.items()}

    def only(self, outputs: Collection[str]) -> Aliases:
        return Aliases(
            self.aliases.inputs, tuple([alias for alias in self.aliases.outputs if alias[1] in outputs])
        )


def load_signatures(path: str, tags: str | None) -> tuple[Graph, dict[str, Signature]]:
    """A model that declares none is given a default one, of its inputs and outputs."""
    graph = load(path, ALL, tags)
    signatures = {
        name: Signature(name, x.inputs, x.outputs, x.definition) for name, x in graph.signatures.items()
    }
    if not signatures:
        inputs, outputs = graph.inputs, graph.outputs
        signatures[DEFAULT_SIGNATURE] = Signature(
            DEFAULT_SIGNATURE, inputs, outputs, _definition(inputs, outputs)
        )
    return graph, signatures


def open_inputs(graph: Graph) -> None:
    """Lets each input take any shape. Only a placeholder's binds a feed, so each becomes a copy of one."""
    for node in [node for node in graph.root.nodes if node.is_placeholder]:
        name = graph.nodes.free_name(f"{node.name}/declared")
        declared = graph.nodes[name] = Node(
            node.block, name, node.op, node.inputs, node.attrs, specs=node.specs
        )
        node.block.nodes.insert(node.block.nodes.index(node), declared)
        node.op, node.inputs, node.attrs = "Identity", (declared.output(),), {}


def _definition(inputs: Tensors, outputs: Tensors) -> bytes:
    message = new("SignatureDef")
    message.method_name = PREDICT
    for tensors, infos in ((inputs, message.inputs), (outputs, message.outputs)):
        for key, tensor in tensors.items():
            infos[key].name, infos[key].dtype = tensor.name, NUMBERS.get(tensor.dtype, 0)
            write_shape(tensor.shape, infos[key].tensor_shape)
    return message.SerializeToString()
