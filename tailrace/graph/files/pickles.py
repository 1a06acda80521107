"""The pickled form of a graph: a dict of Python's and NumPy's own types, flat however deep its loops are.

This is format 2; released.py reads format 1. A node or a block is its position in its list, and a tensor is
(node, output). The keys are:

    format        2
    blocks        (parent, params, nodes, results, effects), each after its parent. The first is the top level
    nodes         (name, op, block, inputs, controls, attrs, specs, origin): the graph's, then the params
    named         how many of the nodes are the graph's
    signature     (inputs, outputs), each a dict of tensors, or None
    signatures    {name: (inputs, outputs, method name, SignatureDef)}
    variables     {name: array or error}
    vocabularies  {name: bytes or error}
    initializers, internal    lists of nodes
    folder, source            as in `GraphData`

`specs` is None wherever they can be inferred. A value of a class of ours is a dict of one item, whose key
says what it is: see `_plain`. A change to any of this needs a new number, and a reader for each older one.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np

from tailrace.graph.collector import paused_collector
from tailrace.graph.data import UNDECLARED, GraphData, Signature
from tailrace.graph.node import CONTROL, Block, Node, Tensor
from tailrace.registry import Error, Spec, errors
from tailrace.registry.ops import OPS, REQUIRED
from tailrace.registry.spec import Contents

FORMAT = 2


@paused_collector()
def encode(graph: GraphData) -> dict[str, Any]:
    blocks = {block: number for number, block in enumerate(_blocks(graph))}
    nodes = {node: number for number, node in enumerate([*graph.nodes.values(), *params(graph)])}
    encoded: dict[int, dict[str, Any]] = {}  # nodes that are alike share their attributes

    def attrs(node: Node) -> dict[str, Any]:
        if node.blocks:
            return {"blocks": [blocks[block] for block in node.blocks]}
        if UNDECLARED in node.attrs:
            return {UNDECLARED: {"undeclared": node.attrs[UNDECLARED].ports}}
        if id(node.attrs) not in encoded:
            encoded[id(node.attrs)] = {key: _plain(value) for key, value in node.attrs.items()}
        return encoded[id(node.attrs)]

    def numbers(items: Any) -> list[int]:
        return [nodes[node] for node in items]

    def places(tensors: Any) -> list[tuple[int, int]]:
        return [(nodes[tensor.node], tensor.index) for tensor in tensors]

    def sides(signature: Any) -> tuple[Any, ...]:
        return tuple(dict(zip(side, places(side.values()))) for side in signature[:2])

    return {
        "format": FORMAT,
        "blocks": [
            (b.parent and blocks[b.parent], places(b.params), numbers(b.nodes), places(b.results),
             numbers(b.effects))
            for b in blocks
        ],
        "nodes": [
            (n.name, n.op, blocks[n.block], places(n.inputs), numbers(n.controls), attrs(n),
             _plain(stated_specs(n)), n.origin)
            for n in nodes
        ],
        "named": len(graph.nodes),
        "signature": graph.signature and sides(graph.signature),
        "signatures": {name: (*sides(each), *each[2:]) for name, each in graph.signatures.items()},
        "variables": {name: _plain(_stored(read)) for name, read in graph.variables.items()},
        "vocabularies": {name: _plain(text) for name, text in graph.vocabularies.items()},
        "initializers": numbers(graph.initializers),
        "internal": sorted(numbers(graph.internal)),
        "folder": graph.folder,
        "source": graph.source,
    }  # fmt: skip


@paused_collector()
def decode(graph: GraphData, state: dict[str, Any]) -> None:
    """Fills an empty graph."""
    if state["format"] != FORMAT:
        raise errors.FileError(f"this graph was pickled by a later tailrace, in format {state['format']}")
    blocks: list[Block] = [graph.root]
    for parent, *_ in state["blocks"][1:]:
        blocks.append(Block(blocks[parent]))
    nodes = []
    for name, op, block, _, _, attrs, specs, origin in state["nodes"]:
        if op in CONTROL and "blocks" in attrs:
            attrs = {"blocks": tuple(blocks[number] for number in attrs["blocks"])}
        else:
            attrs = with_defaults(op, {key: _restored(value) for key, value in attrs.items()})
        nodes.append(Node(blocks[block], name, op, (), attrs, (), _restored(specs), origin))

    def numbered(numbers: Any) -> list[Node]:
        return [nodes[number] for number in numbers]

    def tensors(places: Any) -> list[Tensor]:
        return [nodes[number].output(index) for number, index in places]

    def sides(signature: Any) -> Any:
        return tuple(dict(zip(side, tensors(side.values()))) for side in signature[:2])

    for node, (_, _, _, inputs, controls, *_) in zip(nodes, state["nodes"]):
        node.inputs, node.controls = tuple(tensors(inputs)), tuple(numbered(controls))
    for block, (_, takes, members, results, effects) in zip(blocks, state["blocks"]):
        block.params, block.results = tensors(takes), tensors(results)
        block.nodes, block.effects = numbered(members), numbered(effects)
    graph.nodes.update((node.name, node) for node in nodes[: state["named"]])
    graph.signature = state["signature"] and sides(state["signature"])
    graph.signatures = {name: Signature(*sides(x), *x[2:]) for name, x in state["signatures"].items()}
    graph.variables = {name: _reader(_restored(value)) for name, value in state["variables"].items()}
    graph.vocabularies = {name: _restored(text) for name, text in state["vocabularies"].items()}
    graph.initializers, graph.internal = numbered(state["initializers"]), set(numbered(state["internal"]))
    graph.folder, graph.source = state["folder"], state["source"]


def _blocks(graph: GraphData) -> list[Block]:
    """The outer ones first. A loop that failed to build has left blocks that no node holds."""
    found = dict.fromkeys([graph.root, *(b for n in graph.nodes.values() for b in (n.block, *n.blocks))])
    for block in list(found):
        while block.parent and block.parent not in found:
            found[block := block.parent] = None
    return sorted(found, key=lambda block: block.depth)


def params(graph: GraphData) -> list[Node]:
    """The nodes that a graph does not know by name."""
    return [param.node for block in _blocks(graph) for param in block.params]


def stated_specs(node: Node) -> tuple[Spec, ...] | None:
    """Those that no rule of ours can work out again."""
    inferred = node.op in OPS and OPS[node.op].rule.__module__.startswith("tailrace.")
    return None if inferred and node.op != "_Param" and UNDECLARED not in node.attrs else node.known_specs


def with_defaults(op: str, attrs: dict[str, Any]) -> dict[str, Any]:
    """An op may have gained attributes since a node of it was pickled."""
    if op not in OPS or UNDECLARED in attrs or attrs.keys() == OPS[op].defaults.keys():
        return attrs
    return {key: value for key, value in (OPS[op].defaults | attrs).items() if value is not REQUIRED}


def undeclared(ports: dict[str, int]) -> Any:
    from tailrace.graph.files.tensorflow.undeclared import Undeclared  # which imports protobuf

    return Undeclared(ports)


def raise_copy(error: Error) -> NoReturn:
    raise error.copy()


def _stored(read: Callable[[], np.ndarray]) -> np.ndarray | Error:
    try:
        return read()
    except Error as error:
        return error


def _reader(value: np.ndarray | Error) -> Callable[[], np.ndarray]:
    return partial(raise_copy, value) if isinstance(value, Error) else partial(np.asarray, value)


def _plain(value: Any) -> Any:
    match value:
        case tuple():
            return tuple(map(_plain, value))
        case np.ndarray() if value.size > 1 and not any(value.strides):
            return {"repeat": (value.flat[:1].reshape(()), value.shape)}
        case Spec():
            return {"spec": (value.dtype, value.shape, value.contents and tuple(value.contents)[:4])}
        case Error():
            return {"error": (type(value).__name__, value.cause, value.node, value.details)}
        case dict():
            return {"dict": value}
    return value


def _restored(value: Any) -> Any:
    match value:
        case tuple():
            return tuple(map(_restored, value))
        case np.ndarray():
            value.flags.writeable = False
        case {"repeat": (item, shape)}:
            return np.broadcast_to(item, shape)
        case {"spec": (dtype, shape, contents)}:
            return Spec(dtype, shape, contents=contents and Contents(*contents))
        case {"error": (kind, cause, node, details)}:
            error = getattr(errors, kind, Error)(cause)
            error.node, error.details = node, details
            return error
        case {"undeclared": ports}:
            return undeclared(ports)
        case {"dict": items}:
            return items
    return value
