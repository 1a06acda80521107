"""Specializer: the builder that partially evaluates whatever is added to it.

Each node of the source is added, and so is each node that a rewrite or a lowering makes, and every one of
them goes the same way: found among common subexpressions, inferred, rewritten, lowered, folded, or else kept.
"""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tailrace.executor.compiler.choices import Choices, Retry
from tailrace.executor.compiler.ir import STORABLE, PlanBlock, PlanNode, PlanTensor
from tailrace.executor.compiler.specialize import folding, oversized
from tailrace.executor.compiler.specialize.builder import Outputs, PlanBuilder
from tailrace.executor.compiler.specialize.facts import Facts, has_native_route, unknown_consts, work_out
from tailrace.executor.compiler.specialize.values import Values, symbolic_attrs
from tailrace.executor.environment import Environment, check_deadline
from tailrace.executor.interpreter.calls import as_error
from tailrace.executor.interpreter.routes import lower
from tailrace.executor.interpreter.topological import missing_output
from tailrace.executor.support import refusal, supported
from tailrace.graph.apply import current
from tailrace.graph.node import Block, Node, Tensor
from tailrace.kernels.native.formula import Formula
from tailrace.registry import Error, Spec, Specs
from tailrace.registry.errors import Timeout
from tailrace.registry.layout import Layout
from tailrace.registry.ops import OPS, Op
from tailrace.registry.sizes import Undecided, symbols_in


class Unreachable(Exception):
    """What follows can never run, because something before it is sure to fail."""


class Rule(NamedTuple):
    """A rewrite: it looks at one node, and returns what replaces its outputs, or None."""

    ops: Sequence[str]
    apply: Callable[[PlanNode], Any]
    when: Callable[
        [Specs, Specs], Any
    ]  # the part of its test that needs only specs, asked once for alike nodes


class Operation:
    """An op with its attributes. Equal ones are one object, so that they are quick to look up."""

    __slots__ = ("attrs", "key", "op")

    def __init__(self, key: tuple[Any, ...], attrs: dict[str, Any]) -> None:
        self.key, self.op, self.attrs = key, OPS[key[0]], attrs


class Specializer(PlanBuilder):
    def __init__(
        self,
        env: Environment,
        choices: Choices,
        feeds: Sequence[Any],
        rules: Mapping[str, Sequence[Rule]],
        control: Mapping[str, Callable[[Any, Node, list[PlanTensor]], Sequence[PlanTensor]]],
        deadline: float | None,
    ) -> None:
        super().__init__(env, choices, feeds)
        self._rules, self._control, self.deadline = rules, control, deadline
        self.values: dict[Tensor, PlanTensor] = {}  # for each tensor of the source
        self.shared: set[Tensor] = set()  # those whose data more than one node of the source reads
        self.stand_ins: dict[Node, Any] = {}  # lists and TensorArrays, with their items. See lists.py
        # For a node that a rule has fused, those whose work it takes over. It is declined if they stay too.
        self.absorbed: dict[PlanNode, Sequence[PlanNode]] = {}
        self.loops: dict[Node, Any] = {}  # for those of the source, what their last visit has found to change
        self.symbolic = Values(self)
        self._operations: dict[Any, Operation] = {}
        self._facts: dict[Any, Facts] = {}
        self._common: dict[Any, tuple[PlanBlock, Outputs]] = {}

    def run(self, source: Block, feeds: Specs) -> None:
        token = current.set(self)
        try:
            self.root.params = [self.param(param.node, spec) for param, spec in zip(source.params, feeds)]
            given = [
                x if spec.value is None else self.constant(spec.value)
                for x, spec in zip(self.root.params, feeds)
            ]
            self.root.results = self.visit(source, given) or []
        finally:
            current.reset(token)

    def visit(self, source: Block, arguments: Sequence[PlanTensor]) -> list[PlanTensor] | None:
        """Adds a block's nodes to the open one. Returns its results, or None if it is sure to fail."""
        values, outer, inputs = self.values, self.source, list[PlanTensor]()
        values.update(zip(source.params, arguments))
        self.tally["visited"] += len(source.nodes)
        readers = Counter(
            [*source.results, *[x for node in source.nodes if _reads_data(node) for x in node.reads]]
        )
        try:
            for node in source.nodes:
                check_deadline(self.deadline)
                self.source, inputs = node, [values[x] for x in node.inputs]
                self.symbols.cause = node.name
                outputs = self._visit(node, inputs)
                for x in node.named_outputs:
                    if x.index < len(outputs):
                        values[x] = outputs[x.index]
                        if readers[x] > 1:
                            self.shared.add(values[x].base)
                    elif x in source.results or any(x in other.reads for other in source.nodes):
                        raise missing_output(x)
            return [values[x] for x in source.results]
        except Unreachable:
            return None
        except Timeout:
            raise
        except Exception as problem:
            self._fail(as_error(problem), inputs)
            return None
        finally:
            self.source = outer

    def _fail(self, error: Error, inputs: Sequence[PlanTensor]) -> None:
        """It is raised only if a run gets this far."""
        error = self.source.blame(error.with_traceback(None), [x.spec for x in inputs])
        self.keep(self.node("_Fail", (), {"error": error}, ()), "it is sure to fail")

    def _visit(self, node: Node, inputs: list[PlanTensor]) -> Sequence[PlanTensor]:
        if node.blocks:
            return self._control[node.op](self, node, inputs)
        if node.op == "Const":
            return (folding.stored(self, node.attrs["value"]),)
        if node.op == "_Fail" or not supported(node):
            raise refusal([node]) or node.attrs["error"].copy()
        return self.add(node.op, inputs, node.attrs)

    def add(self, op: str, inputs: Sequence[Any], attrs: dict[str, Any], name: str | None = None) -> Outputs:
        if op == "Const":
            return (self.constant(attrs["value"]),)
        key = (op, *map(_frozen, attrs.values()))
        operation = self._operations.get(key) or self._operations.setdefault(key, Operation(key, attrs))
        if operation.op.stateful:
            return self._derive(operation, inputs)
        found = self._common.get(key := (operation, *inputs))
        if found and found[0] in self.open:
            self.tally["merged"] += 1
            return found[1]
        outputs, block = self._derive(operation, inputs), self.open[-1]
        if block.depth and outputs and outputs[0].node.attrs is operation.attrs:
            block = outputs[0].node.block if outputs[0].node.inputs == key[1:] else block  # it may be hoisted
        self._common[key] = block, outputs
        return outputs

    def _facts_of(self, operation: Operation, inputs: Sequence[PlanTensor]) -> Facts:
        specs, op = [x.spec for x in inputs], operation.op
        facts = self._facts.get(key := (operation, *specs))
        if facts is None:
            facts = work_out(op, specs, operation.attrs, self.env, self.symbols)
            oversized.check(self, op, facts.nbytes)
            self._facts[key] = facts
            facts.specs = tuple(map(self.interned, facts.specs))
            if not (facts.overridden or facts.problem):
                facts.rules = [rule for rule in self._rules.get(op.name, ()) if rule.when(specs, facts.specs)]
        return facts

    def _derive(self, operation: Operation, inputs: Sequence[PlanTensor]) -> Outputs:
        op, facts = operation.op, self._facts_of(operation, inputs)
        node = PlanNode(self.open[-1], self.source, op.name, inputs, operation.attrs, facts.specs, facts)
        if op.name == "_Read":
            return self._read(node)
        if op.assigns:
            self.env.expect_assignment(inputs[0].value)
        if facts.overridden:
            return self.island(node, "it has a user's kernel")
        if facts.island and (informed := self._with_symbolic_consts(node, op)):
            return self.add(op.name, informed, node.attrs)
        if facts.problem:
            return self._give_up(node, facts.problem)
        if facts.lowering or facts.rules or not facts.island or _are_known(op, facts):
            self.check(facts.required, node)
        if _are_known(op, facts):
            self.tally["folded"] += 1
            return tuple([self._known(out) for out in facts.specs])
        effects = len(node.block.effects)
        try:
            if (replaced := self._replaced(node)) is not None:
                return (replaced,) if isinstance(replaced, PlanTensor) else tuple(replaced)
        except (Timeout, Unreachable):
            raise
        except Exception as problem:
            if not (facts.symbols or isinstance(problem, Undecided)):
                raise
            node.block.effects[effects:] = [x for x in node.block.effects[effects:] if x.op == "_Check"]
            return self._give_up(node, problem)
        if not (op.stateful or facts.symbols) and (folded := folding.fold(self, node, operation.key)):
            self.tally["folded"] += 1
            return folded
        if facts.island or (self.source, op.name) in self.choices.declined:
            return self.island(node, facts.island or "its native kernel declined")
        if node.block.depth > self.floor and not (op.stateful or facts.may_fail or facts.unbacked):
            node.block = self.open[max([self.floor, *[x.node.block.depth for x in inputs]])]
            self.tally["hoisted"] += node.block is not self.open[-1] and op.name not in ("_View", "_Sizes")
        outputs = self.keep(node)
        if op.name == "_View":
            outputs[0].base = inputs[0]
        return outputs

    def _known(self, out: Spec) -> PlanTensor:
        if out.known is None:  # it is empty, whatever its other sizes
            blank = self.constant(np.empty(0 if out.symbols else out.dims, out.dtype))
            return self._empty_view(blank, out) if out.symbols else blank
        if out.partial is None:
            return self.constant(out.value)
        return self.add(
            "_Sizes", (), {"entries": tuple(out.partial.flat), "shape": out.dims, "dtype": out.dtype}
        )[0]

    def _empty_view(self, blank: PlanTensor, out: Spec) -> PlanTensor:
        (view,) = self.keep(self.node("_View", [blank], {"layout": Layout.dense(out.dims)}, [out]))
        view.base = blank
        return view

    def _replaced(self, node: PlanNode) -> Any:
        for rule in node.facts.rules:
            if (replaced := rule.apply(node)) is not None:
                return replaced
        if (lowering := node.facts.lowering) is None:
            return None
        if not lowering.builtin and node.facts.symbols:
            raise TypeError("a user's lowering takes only concrete sizes")
        return lower(lowering, node.inputs, node.attrs, node.specs)

    def _with_symbolic_consts(self, node: PlanNode, op: Op) -> list[PlanTensor] | None:
        """The inputs, if symbols can stand for any const input that keeps the node from being compiled."""
        sized = all(out.static and not (out.contents and out.contents.length is None) for out in node.specs)
        compiles = has_native_route(op) or op.name in self._rules
        if (node.facts.lowering and sized) or any(x.node in self.stand_ins for x in node.inputs):
            return None
        inputs = list(node.inputs)
        for i in sorted(unknown_consts(op.name, [x.spec for x in inputs], "array" if sized else "")):
            if (entries := self.symbolic.entries(inputs[i], compiles)) is not None:
                inputs[i] = self._known(Spec.of_entries(inputs[i].dtype, entries))
        return None if tuple(inputs) == node.inputs else inputs

    def _read(self, node: PlanNode) -> Outputs:
        (x,), attrs = node.inputs, node.attrs
        if x.spec.known is not None:
            return (x,)
        names = [node.name + f"[{i}]" * (x.size > 1) for i in range(x.size)]
        node.defines = [
            self.unbacked_symbol(name, attrs["most"], attrs["least"], attrs["typical"]) for name in names
        ]
        node.facts, node.specs = None, ()
        self.keep(node)
        return (self._known(Spec.of_entries(x.dtype, np.array(node.defines, object).reshape(x.shape))),)

    def _give_up(self, node: PlanNode, problem: Exception) -> Outputs:
        """The symbols are in the way of compiling the node. Backed ones can be pinned to their values."""
        if not isinstance(problem, Error) and (has_native_route(OPS[node.op]) or node.op in self._rules):
            culprits = problem.size.symbols if isinstance(problem, Undecided) else node.facts.symbols
            if self.choices.pin(culprits):
                raise Retry
        reason = (
            str(problem) if isinstance(problem, Undecided) else "its rule or its lowering needs real sizes"
        )
        outputs = self.island(node, reason, checks=isinstance(problem, Error))
        if node.facts.problem and not node.specs and OPS[node.op].outputs:
            raise problem  # the island raises it first, and with the real sizes
        return outputs

    def island(self, node: PlanNode, reason: str, checks: bool = False) -> Outputs:
        """The sizes that its rule leaves open are unbacked symbols, so that what follows is compiled."""
        if symbolic_attrs(node):  # only a lowering makes such a node, and its own node takes the blame
            raise Undecided(min(symbols_in([*node.attrs.values()]), key=lambda symbol: symbol.number))
        node.inputs = tuple([folding.as_constant(self, x) for x in node.inputs])
        defines, specs = list[Any](), []
        for index, out in enumerate(node.specs):
            if out.shape is not None and not out.static and out.dtype in STORABLE and not out.contents:
                name = node.name + f":{index}" * bool(index)
                fresh: dict[int, Any] = {
                    i: self.unbacked_symbol(f"{name}.shape[{i}]")
                    for i, n in enumerate(out.shape)
                    if n is None
                }
                defines += fresh.values()
                out = Spec(out.dtype, [fresh.get(i, n) for i, n in enumerate(out.shape)])
            specs.append(out)
        node.defines, node.specs = defines, tuple(specs)
        return self.keep(node, reason, effect=checks)


def _are_known(op: Op, facts: Facts) -> bool:
    """Whether the outputs need no computing."""
    if op.stateful or not facts.specs or op.name == "_Sizes":
        return False
    return facts.empty or all(out.known is not None for out in facts.specs)


def _reads_data(node: Node) -> bool:
    return node.op not in OPS or not OPS[node.op].shape_only


def _frozen(value: Any) -> Any:
    """An attribute as part of a key. The two zeros are equal, but may not give equal results."""
    return pickle.dumps(value) if type(value) in _PICKLED else value


_PICKLED = {np.ndarray, float, list, dict, set, Formula}
