"""Partial evaluation: what is left of a block once the shapes of its feeds are known.

The specializer is a builder. Each node of the source is added to it, and so is each node that a rewrite
or a lowering makes, and every one of them goes the same way: merged with a twin, inferred, rewritten,
lowered, folded, or else kept.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tailrace.executor.calls import as_error
from tailrace.executor.planner import control, folding
from tailrace.executor.planner.memory import Memory, frozen
from tailrace.executor.planner.ops import base_of
from tailrace.executor.planner.placement import may_fail, shaping_feeds
from tailrace.executor.reference import missing_output
from tailrace.executor.routes import lower
from tailrace.executor.runtime import check_deadline
from tailrace.executor.support import refusal, supported
from tailrace.graph.apply import current
from tailrace.graph.node import Block, Node, Tensor
from tailrace.registry import Spec
from tailrace.registry.errors import Timeout
from tailrace.registry.ops import OPS, F, Op

Outputs = tuple[Tensor, ...]
REWRITES: dict[str, list[Callable[[Node], Any]]] = {}


def rewrite(*ops: str) -> Callable[[F], F]:
    """Registers a rule that looks at one node, and returns what replaces its outputs, or None."""

    def register(rule: F) -> F:
        for op in ops:
            REWRITES.setdefault(op, []).append(rule)
        return rule

    return register


def specializer() -> Specializer:
    """For a rule that needs more than its node."""
    return current.get()  # type: ignore[return-value]


def specialize(source: Block, feeds: Sequence[Spec], memory: Memory, deadline: float | None) -> Specializer:
    """Tries again for as long as something that was assumed along the way turns out to be wrong."""
    given_up: set[Node] = set()
    while True:
        attempt = Specializer(memory, given_up, deadline)
        attempt.run(source, feeds)
        if not attempt.mistaken:
            return attempt


class _Values(dict[Tensor, Tensor]):
    def __missing__(self, tensor: Tensor) -> Tensor:
        raise missing_output(tensor)


class Specializer:
    def __init__(self, memory: Memory, given_up: set[Node], deadline: float | None) -> None:
        self.memory, self.runtime, self.deadline = memory, memory.runtime, deadline
        self.root = Block()
        self.islands: dict[Node, str] = {}  # the nodes that are left to array kernels, and why
        self.shaping: set[int] = set()  # feeds whose values would have decided a shape or a branch
        self.bounds: dict[Tensor, int] = {}  # for each count of rows that depends on the data, its most
        self.tally: Counter[str] = Counter()
        self.mistaken = False
        self.given_up = given_up  # source nodes for which no stand-in is tried again
        self.stand_ins: dict[Node, Any] = {}  # nodes that rules expect to make unnecessary, with their notes
        self.values: dict[Tensor, Tensor] = _Values()  # for each tensor of the source
        self.shared: set[Tensor] = set()  # those whose data more than one node of the source reads
        self.source: Any = None  # the node of the source that is being worked on
        self.open = [self.root]
        self._floor = 0  # the depth of the innermost branch, out of which nothing is hoisted
        self._twins: dict[Any, tuple[Block, Outputs]] = {}

    def run(self, source: Block, feeds: Sequence[Spec]) -> None:
        token = current.set(self)
        try:
            params = [self.root.add_param(param.node.name, spec) for param, spec in zip(source.params, feeds)]
            known = [p if p.value is None else self.constant(p.value) for p in params]
            self.root.results = self.visit(source, known) or []
        finally:
            current.reset(token)
        _prune(self.root, kept := set[Node]())
        self.islands = {node: reason for node, reason in self.islands.items() if node in kept}
        needed = {node.origin for node in self.stand_ins if node in kept}
        self.given_up |= needed
        self.mistaken |= bool(needed)

    def visit(self, source: Block, arguments: Sequence[Tensor]) -> list[Tensor] | None:
        """Adds a block's nodes to the open one. Returns its results, or None if it is sure to fail."""
        values, settled, outer = self.values, self.memory.settled, self.source
        shared = self.memory.shared_in(source)
        values.update(zip(source.params, arguments))
        self.tally["visited"] += len(source.nodes)
        inputs: list[Tensor] = []
        try:
            for self.source in source.nodes:
                node, inputs = self.source, []
                inputs = [values[tensor] for tensor in node.inputs]
                before, outputs = settled.get(node, (None, ()))
                if before != inputs:
                    outputs = self._visit_node(node, inputs)
                for index, output in enumerate(outputs):
                    values[tensor := node.output(index)] = output
                    if tensor in shared:
                        self.shared.add(base_of(output))
            return [values[tensor] for tensor in source.results]
        except control.Unreachable:
            return None
        except Timeout:
            raise
        except Exception as problem:
            # It is raised only if a run gets this far.
            error = self.source.blame(as_error(problem).with_traceback(None), [x.spec for x in inputs])
            self.keep(self.node("_Fail", (), {"error": error}, ()), "it is sure to fail")
            return None
        finally:
            self.source = outer

    def _visit_node(self, node: Node, inputs: list[Tensor]) -> Sequence[Tensor]:
        check_deadline(self.deadline)
        if node.op == "_Fail" or not supported(node):
            raise refusal([node]) or node.attrs["error"].copy()
        if node.blocks:
            return (control.loop if node.op == "While" else control.branch)(self, node, inputs)
        effects = len(self.open[-1].effects)
        if node.op == "Const":
            outputs: Outputs = (folding.stored(self, node.attrs["value"]),)
        else:
            outputs = self.add(node.op, inputs, node.attrs)
        if all(x.node.op == "Const" for x in (*outputs, *inputs)) and effects == len(self.open[-1].effects):
            self.memory.settled[node] = inputs, outputs
        return outputs

    def add(
        self, op: str, inputs: Sequence[Tensor], attrs: dict[str, Any], name: str | None = None
    ) -> Outputs:
        if op == "Const":
            return (self.constant(attrs["value"]),)
        declared = OPS[op]
        if declared.stateful:
            return self._derive(declared, inputs, attrs, None)
        key = (op, *inputs, *frozen(attrs)) if attrs else (op, *inputs)
        block, outputs = self._twins.get(key, (None, ()))
        if block in self.open:
            self.tally["merged"] += 1
            return outputs
        outputs = self._derive(declared, inputs, attrs, key)
        if self._twins.get(key, (None,))[0] is block:  # unless it has been hoisted
            self._twins[key] = self.open[-1], outputs
        return outputs

    def _derive(self, op: Op, inputs: Sequence[Tensor], attrs: dict[str, Any], key: Any) -> Outputs:
        facts = self.memory.facts(op, inputs, attrs)
        if facts.known:
            self.tally["folded"] += 1
            return facts.known
        node = self.node(op.name, inputs, attrs, facts.specs)
        if op.assigns:
            self.mistaken |= self.runtime.expect_assignment(inputs[0].value)
        if facts.overridden:
            return self._island(node, "it has a user's kernel")
        for rule in REWRITES.get(op.name, ()):
            if (replaced := rule(node)) is not None:
                return (replaced,) if isinstance(replaced, Tensor) else tuple(replaced)
        if facts.shape_arithmetic and self.islands and self._follows_island(node):
            return self._island(node, "it is shape arithmetic on the results of an island")
        if facts.lowering and (lowered := lower(facts.lowering, inputs, attrs, facts.specs)) is not None:
            return tuple(lowered)
        if key and (folded := folding.fold(self, node, key)) is not None:
            self.tally["folded"] += 1
            return folded
        if facts.island:
            return self._island(node, facts.island)
        if key and len(self.open) - 1 > self._floor and not may_fail(node):
            node.block = self.open[max([self._floor, *[x.node.block.depth for x in inputs]])]
            self.tally["hoisted"] += node.block is not self.open[-1] and op.name != "_View"
            self._twins[key] = node.block, node.outputs
        return self.keep(node)

    def _follows_island(self, node: Node) -> bool:
        sources = [x.node for x in node.inputs if x.node.op != "Const"]
        return bool(sources) and all(
            source in self.islands and source.block is node.block for source in sources
        )

    def _island(self, node: Node, reason: str) -> Outputs:
        self.shaping |= shaping_feeds(node, self.root)
        node.inputs = tuple([self._for_python(x, reason) for x in node.inputs])
        return self.keep(node, reason)

    def _for_python(self, x: Tensor, reason: str) -> Tensor:
        """A view of what Python holds need not pass through a buffer."""
        if (base := base_of(x)) is x or base.node not in self.islands:
            return folding.as_constant(self, x)
        return self.keep(self.node("_HostView", [base], x.node.attrs, [x.spec]), reason)[0]

    def constant(self, value: Any) -> Tensor:
        return self.runtime.constants.of(value)

    def node(self, op: str, inputs: Sequence[Tensor], attrs: dict[str, Any], specs: Sequence[Spec]) -> Node:
        return Node(self.open[-1], self.source.name, op, inputs, attrs, (), tuple(specs), self.source)

    def keep(self, node: Node, island: str | None = None) -> Outputs:
        node.block.nodes.append(node)
        if OPS[node.op].stateful or (node.blocks and any(block.effects for block in node.blocks)):
            node.block.effects.append(node)
        if island:
            self.islands[node] = island
        return node.outputs

    @contextlib.contextmanager
    def inner_block(self, branch: bool) -> Iterator[Block]:
        block, floor = Block(self.open[-1]), self._floor
        self.open.append(block)
        self._floor = block.depth if branch else floor
        try:
            yield block
        finally:
            self.open.pop()
            self._floor = floor

    @contextlib.contextmanager
    def reopened(self, block: Block) -> Iterator[None]:
        """Nodes go to an enclosing block, ahead of the loop or the branch that is being worked on."""
        inner = self.open, self._floor
        self.open, self._floor = self.open[: block.depth + 1], block.depth
        try:
            yield
        finally:
            self.open, self._floor = inner


def _prune(block: Block, needed: set[Node]) -> None:
    """Drops the nodes that neither a result nor an effect depends on."""
    needed.update(block.effects, [x.node for x in block.results])
    for node in reversed(block.nodes):
        if node in needed:
            needed.update([x.node for x in node.inputs])
            for inner in node.blocks:
                _prune(inner, needed)
    block.nodes = [node for node in block.nodes if node in needed]
