"""PlanBuilder: the open blocks of a plan, its constants and its symbols. It applies no rules."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tailrace.executor.compiler.choices import Choices
from tailrace.executor.compiler.ir import PlanBlock, PlanNode, PlanTensor
from tailrace.executor.constants import Constant
from tailrace.executor.environment import Environment
from tailrace.executor.runtime.plan import Source
from tailrace.graph.node import Node
from tailrace.registry import Spec, Specs
from tailrace.registry.dtypes import resource
from tailrace.registry.ops import OPS
from tailrace.registry.sizes import Condition, Int, Size, Symbols, hint, known_divisor, same, upper_bound
from tailrace.registry.spec import Contents

LARGEST_AXIS = 1 << 48  # of any array in memory
TYPICAL_AXIS = 64  # the hint for an unbacked size of which nothing else is known

Outputs = tuple[PlanTensor, ...]


class PlanBuilder:
    def __init__(self, env: Environment, choices: Choices, feeds: Sequence[Any]) -> None:
        self.env, self.choices = env, choices
        self.feeds = feeds  # of the request that is being planned, which give backed symbols their examples
        self.root = PlanBlock()
        self.open = [self.root]
        self.floor = 0  # the depth of the innermost branch, out of which nothing is hoisted
        self.source: Any = None  # the node of the source that is being worked on
        self.symbols = Symbols()
        self.symbols.cause = "a node that needs its value"
        self.given: list[Size] = []  # the symbols whose values a run is given, in that order
        self.variables: list[Size] = []  # those of them that are backed, and that stand in the plan
        self.sources: list[Source] = []  # of those that are not in the plan's key
        self.has_oversized = False  # whether a result above max_memory has been let through for now
        self.tally: Counter[str] = Counter()
        self._constants: dict[Any, PlanTensor] = {}
        self._specs: dict[Any, Spec] = {}
        self._names: Counter[str] = Counter()

    def constant(self, value: np.ndarray | Constant) -> PlanTensor:
        constant = value if isinstance(value, Constant) else self.env.constants.of(value)
        if constant not in self._constants:
            array = constant.value
            self._constants[constant] = x = self._const(Spec(array.dtype, array.shape, array))
            x.node.constant = constant
        return self._constants[constant]

    def handle(self, value: Any, contents: Contents | None) -> PlanTensor:
        """A constant that is a variable or a table, which is declared to have these contents."""
        return self._const(Spec(resource, (), value, contents=contents))

    def _const(self, spec: Spec) -> PlanTensor:
        return PlanNode(self.root, None, "Const", (), {"value": spec.value}, (spec,)).complete()[0]

    def interned(self, spec: Spec) -> Spec:
        """Equal ones without a value are one object, so that they are quick to look up."""
        if spec.value is not None or spec.partial is not None:
            return spec
        return self._specs.setdefault((spec.dtype, spec.shape, spec.contents), spec)

    def param(self, origin: Node, spec: Spec) -> PlanTensor:
        """For the open block, among whose params the caller puts it."""
        bare = self.interned(Spec(spec.dtype, spec.shape, contents=spec.contents))
        return PlanNode(self.open[-1], origin, "_Param", (), {}, (bare,)).complete()[0]

    def node(self, op: str, inputs: Sequence[PlanTensor], attrs: dict[str, Any], specs: Specs) -> PlanNode:
        return PlanNode(self.open[-1], self.source, op, inputs, attrs, tuple(specs))

    def keep(self, node: PlanNode, island: str | None = None, effect: bool = False) -> Outputs:
        node.block.nodes.append(node)
        if effect or OPS[node.op].stateful or (node.blocks and node.has_effect):
            node.block.effects.append(node)
        node.island = island
        return node.complete()

    def check(self, conditions: Sequence[Condition], node: PlanNode) -> None:
        """From here on, to the end of the block, they hold. A run that breaks one fails as the node would."""
        for condition in conditions:
            if not self.symbols.knows(condition):
                attrs = {"condition": condition, "op": node.op, "attrs": node.attrs}
                attrs |= {"specs": [x.spec for x in node.inputs], "symbols": [*node.facts.symbols]}
                self.keep(self.node("_Check", (), attrs, ()))
                self.symbols.assumed.append(condition)

    def _named(self, name: str) -> str:
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}'{self._names[name]}"

    def fed_size(self, name: str, bucket: tuple[int, int, int] | None, steps: int) -> Int:
        """For the next symbol of the plan's key, which is `steps` in this request."""
        if bucket is None:
            self.given.append(self.unbacked_symbol(name))
            return self.given[-1]
        low, high, step = bucket
        name = self._named(name if step == 1 else f"{name}/{step}")
        return step * self._given(
            self.symbols.symbol(name, -(-low // step), high // step, high // step, steps)
        )

    def fed_value(self, name: str, value: int) -> Int:
        """For a value that is no part of the plan's key, so that guards hold it to its bucket."""
        symbol = self.symbols.symbol(name := self._named(name), -(2**63), 2**63 - 1, value, value)
        if abs(value) > 1:
            sign, (low, high, _) = 1 if value > 0 else -1, self.env.device.bucket(abs(value))
            symbol.hint = sign * high
            bool(sign * symbol >= low and sign * symbol <= high)
        return self._given(symbol, pinned=abs(value) < 2)

    def _given(self, symbol: Size, pinned: bool = False) -> Int:
        self.given.append(symbol)
        if pinned or symbol.name in self.choices.pinned:
            bool(symbol == symbol.example)
            return symbol.example
        first = self.choices.aliases.get(symbol.name)
        for earlier in self.variables:
            if earlier.name == first:
                cause, self.symbols.cause = self.symbols.cause, "a node that needs them to be equal"
                equal, self.symbols.cause = bool(symbol == earlier), cause
                if equal:
                    return earlier
        self.variables.append(symbol)
        return symbol

    def equal_variables(self) -> Iterator[tuple[str, str]]:
        """Pairs that a guard holds equal, the later first. As one symbol, they let more be fused."""
        for (size, *claim), _ in self.symbols.guards:
            pair = [symbol for symbol in self.variables if symbol in size.symbols]
            gap = known_divisor(size) * (pair[1] - pair[0]) if len(pair) == 2 else None
            if claim == [0, 0, True] and same(size, gap):
                yield pair[1].name, pair[0].name

    def unbacked_symbol(self, name: str, most: Int = None, low: int = 0, typical: Int = None) -> Size:
        high = LARGEST_AXIS if most is None else upper_bound(most)
        if typical is None:
            typical = most if most is not None and hint(most) < LARGEST_AXIS and low >= 0 else TYPICAL_AXIS
        bound = most if type(most) is Size else None
        return self.symbols.symbol(self._named(name), low, high, max(hint(typical), 2), most=bound)

    @contextlib.contextmanager
    def inner_block(self, branch: bool, block: PlanBlock | None = None) -> Iterator[PlanBlock]:
        """A new one, unless one is given to add to."""
        block, floor, checked = block or PlanBlock(self.open[-1]), self.floor, len(self.symbols.assumed)
        self.open.append(block)
        self.floor = block.depth if branch else floor
        try:
            yield block
        finally:
            self.open.pop()
            self.floor = floor
            del self.symbols.assumed[checked:]
