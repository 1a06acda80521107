"""Freezing: a copy of what a graph's outputs need, with its weights and vocabularies as constants."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tailrace.graph.data import UNDECLARED, GraphData
from tailrace.graph.files.vocabulary import read_vocabulary
from tailrace.graph.node import Block, Node, Tensor
from tailrace.graph.ops.variables import resource_name
from tailrace.graph.passes.copying import Copier
from tailrace.graph.passes.ends import downstream, for_training
from tailrace.graph.passes.liveness import Liveness
from tailrace.registry import dtypes
from tailrace.registry.errors import FileError
from tailrace.registry.ops import OPS

# A frozen variable's value takes the place of its handle. These then read the value, not the handle.
READERS = {
    "ReadVariableOp": "Identity",
    "ResourceGather": "GatherV2",
    "ResourceGatherNd": "GatherNd",
    "VariableShape": "Shape",
    "DisableCopyOnRead": "Identity",
}
SETUP = "tailrace/setup"

Attrs = dict[str, Any]


def frozen(graph: GraphData, outputs: Sequence[Tensor] | None) -> GraphData:
    """A copy that needs no other file. Its one initializer, if any, is a control input of every resource."""
    signature = graph.signature if outputs is None else None
    named = graph.signatures if signature and len(graph.signatures) > 1 else {}  # a lone one needs no name
    wanted: list[Tensor | Node] = [*(graph.outputs.values() if outputs is None else outputs)]
    for each in filter(None, (signature, *named.values())):
        wanted += [*each[0].values(), *each[1].values()]
    if outputs is None and not signature:
        wanted += _others(graph)
    main, setup = _Part(graph, wanted), _Part(graph, graph.initializers)
    constant = graph.variables.keys() - main.changed - setup.changed
    changing = graph.variables.keys() - constant
    stored = [name for name in main.resources | setup.resources if name in changing]

    copy = GraphData()
    copy.source = graph.source
    if main.resources.keys() - constant and (stored or graph.initializers):
        copy.initializers = [_Freezer(setup, copy, constant, f"{SETUP}/").set_up(stored)]
    freezer = _Freezer(main, copy, constant, "")
    freezer.fill(copy.root, graph.root, ())

    def copied(side: dict[str, Tensor]) -> dict[str, Tensor]:
        return {key: freezer[tensor] for key, tensor in side.items()}

    copy.signature = signature and (copied(signature[0]), copied(signature[1]))
    for name, x in named.items():
        copy.signatures[name] = x._replace(inputs=copied(x.inputs), outputs=copied(x.outputs))
    return copy


def _others(graph: GraphData) -> list[Node]:
    """Any node may be fetched, so all stay, unless they would bring an optimiser's state along."""
    training = for_training(graph.root)
    if training and graph.variables:
        return []
    unwanted = downstream(graph.root, list(filter(_broken, graph.root.nodes))) | training | graph.internal
    return [node for node in graph.root.nodes if node not in unwanted]


def _broken(node: Node) -> bool:
    return any(item.op == "_Fail" for item in (node, *(n for block in node.blocks for n in block.walk())))


class _Part:
    """What some tensors and nodes need, and what that does with variables and tables."""

    def __init__(self, graph: GraphData, wanted: Iterable[Tensor | Node]) -> None:
        self.graph = graph
        # Users know the outputs of a top-level node by number, so only the others may lose some.
        self.live = Liveness((), wanted, lambda node: node.block is graph.root and node not in graph.internal)
        self.resources: dict[str, Node] = {}  # for each name, a node that makes a handle to it
        self.handles: dict[Tensor, str] = {}
        self.changed: set[str] = set()  # the resources that are used for more than reading a variable
        self.assigned: dict[str, Tensor] = {}
        self._follow_all(graph.root)

    def _follow_all(self, block: Block) -> None:
        for node in block.nodes:
            if node in self.live.nodes:
                for inner in node.blocks:
                    self._follow_all(inner)
                self._follow(node)

    def _follow(self, node: Node) -> None:
        if "shared_name" in node.attrs:
            self.handles[node.output()] = name = resource_name(node)
            self.resources[name] = node
        used = [*self.live.inputs(node), *(t for b in node.blocks for t in self.live.results(node, b))]
        if not any(tensor in self.handles for tensor in used):
            return
        if node.op in ("Identity", "IdentityN", "Switch"):
            for index, source in enumerate(node.inputs[:1] * 2 if node.op == "Switch" else node.inputs):
                if source in self.handles:
                    self.handles[node.output(index)] = self.handles[source]
        elif node.op not in READERS or node.attrs.get("batch_dims", 0) < 0:
            self.changed.update(self.handles[tensor] for tensor in used if tensor in self.handles)
            if node.op == "AssignVariableOp" and used[0] in self.handles:
                self.assigned[self.handles[used[0]]] = used[-1]

    def vocabulary(self, node: Node) -> tuple[np.ndarray, np.ndarray]:
        """The keys and the values that an InitializeTableFromTextFileV2 would read."""
        known = len(node.inputs) == 2 and node.inputs[0] in self.handles
        table = self.resources[self.handles[node.inputs[0]]].attrs if known else {}
        if "key_dtype" not in table:
            raise FileError("which table it fills is computed, so its file cannot be taken in")
        path, kinds = self._path(node.inputs[1]), (table["key_dtype"], table["value_dtype"])
        return read_vocabulary(self.graph, path, *kinds, **node.attrs)

    def _path(self, tensor: Tensor) -> bytes:
        """The name of an asset, which TensorFlow 2 passes through a variable."""
        seen = set()
        while tensor.value is None and tensor not in seen:
            seen.add(tensor)
            node = tensor.node
            if node.op == "ReadVariableOp" and node.inputs:
                tensor = self.assigned.get(self.handles.get(node.inputs[0], ""), tensor)
            elif node.op in ("Identity", "IdentityN") and tensor.index < len(node.inputs):
                tensor = node.inputs[tensor.index]
        if tensor.value is None or tensor.dtype != dtypes.string or tensor.size != 1:
            raise FileError("the name of its file is computed, so the file cannot be taken in")
        return tensor.value.item()


class _Freezer(Copier):
    """Copies a part into `target`, with the variables that are named in `constant` as constants."""

    def __init__(self, part: _Part, target: GraphData, constant: set[str], prefix: str) -> None:
        super().__init__(part.live)
        self.part, self.source, self.target = part, part.graph, target
        self.constant, self.prefix = constant, prefix
        self.gate = target.initializers  # what each handle waits for

    def set_up(self, stored: list[str]) -> Node:
        """An If that gives variables and tables their first values, once in a session."""
        root, done, variables = self.target.root, np.array(True), self.source.variables
        first, again = Block(root), Block(root)
        self.gate = [self._assign(first, f"{SETUP}/{i}", v, variables[v]()) for i, v in enumerate(stored)]
        self.fill(first, self.source.root, ())
        steps = [*self.gate, *(self.made[node] for node in self.source.initializers)]
        first.effects = [self._assign(first, f"{SETUP}/finish", SETUP, done, steps)]
        flag = self._handle(root, f"{SETUP}/flag", SETUP, done)
        is_done = self._add(root, f"{SETUP}/done", "VarIsInitializedOp", flag).output()
        return self._add(root, SETUP, "If", is_done, blocks=(first, again))

    def fill(self, block: Block, source: Block, results: Sequence[Tensor]) -> None:
        super().fill(block, source, results)
        block.effects = self._copies(source.effects)

    def copy(self, node: Node, block: Block) -> None:
        inputs, controls = [self[tensor] for tensor in self.live.inputs(node)], self._copies(node.controls)
        try:
            op, inputs, attrs = self._frozen(node, inputs, block)
        except FileError as error:
            raise node.blame(error) from None
        controls += self.gate if "shared_name" in attrs else ()
        specs = node.known_specs if UNDECLARED in attrs else None
        made = Node(block, self.prefix + node.name, op, inputs, attrs, controls, specs, node.origin)
        self.note(node, self.target.nodes.insert(made))

    def _copies(self, nodes: Iterable[Node]) -> list[Node]:
        return [self.made[node] for node in nodes if node.op != "_Param"]

    def _frozen(self, node: Node, inputs: list[Tensor], block: Block) -> tuple[str, list[Tensor], Attrs]:
        """The op, the inputs and the attributes of the node's copy."""
        op, attrs = node.op, node.attrs

        def const(label: str, value: Any) -> Tensor:
            return self._add(block, f"{self.prefix}{node.name}/{label}", "Const", value=value).output()

        if op == "_Fail":
            raise attrs["error"].copy()
        if node.blocks:
            return op, inputs, {"blocks": self.blocks_of(node, inputs, block)}
        if op == "VarHandleOp" and resource_name(node) in self.constant:
            return "Const", inputs, {"value": self.source.variables[resource_name(node)]()}
        if "shared_name" in attrs:
            return op, inputs, attrs | {"shared_name": resource_name(node), "container": ""}
        if op in READERS and node.inputs and self.part.handles.get(node.inputs[0]) in self.constant:
            axis = [const("axis", np.array(attrs["batch_dims"], np.int32))] if op == "ResourceGather" else []
            kept = {key: attrs.get(key, default) for key, default in OPS[READERS[op]].defaults.items()}
            return READERS[op], inputs + axis, kept
        if op == "TopK":  # which TensorFlow no longer runs
            k = const("k", np.array(attrs["k"]).clip(-1, 2**31 - 1).astype(np.int32))
            return "TopKV2", [*inputs, k], OPS["TopKV2"].defaults | {"sorted": attrs["sorted"]}
        if op == "InitializeTableFromTextFileV2":
            columns = [const("column", column) for column in self.part.vocabulary(node)]
            return "LookupTableImportV2", inputs[:1] + columns, {}
        return op, inputs, attrs

    def _add(
        self, block: Block, name: str, op: str, *inputs: Tensor, after: Sequence[Node] = (), **attrs: Any
    ) -> Node:
        """A node that the source lacks, under a name that it does not use."""
        while name in self.source.nodes or name in self.target.nodes:
            name += "_"
        return self.target.nodes.insert(Node(block, name, op, inputs, OPS[op].defaults | attrs, after))

    def _assign(
        self, block: Block, name: str, variable: str, value: np.ndarray, after: Sequence[Node] = ()
    ) -> Node:
        handle = self._handle(block, f"{name}/handle", variable, value)
        initial = self._add(block, f"{name}/value", "Const", value=value).output()
        return self._add(block, name, "AssignVariableOp", handle, initial, after=after)

    def _handle(self, block: Block, name: str, variable: str, like: np.ndarray) -> Tensor:
        attrs: Attrs = {"shared_name": variable, "dtype": like.dtype, "shape": like.shape}
        return self._add(block, name, "VarHandleOp", **attrs).output()
