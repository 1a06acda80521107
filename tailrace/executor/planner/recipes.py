"""A lowering sees only specs, so it is run once for all nodes that are alike, and then repeated."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tailrace.executor.planned import OUTERMOST, PlanNode, PlanTensor
from tailrace.executor.routes import lower
from tailrace.graph.apply import current
from tailrace.registry import Specs
from tailrace.registry.kernels import Kernel

if TYPE_CHECKING:
    from tailrace.executor.planner.memory import Memory, Operation


class Recipe:
    """A builder that notes what it is asked for. Operands are positions in a list that each step extends."""

    def __init__(
        self, memory: Memory, lowering: Kernel, inputs: Specs, attrs: dict[str, Any], outputs: Specs
    ):
        self._memory = memory
        params = _stand_ins(inputs)
        made = self._made = [*params]
        self._steps: list[Any] = []
        token = current.set(self)
        try:
            results = lower(lowering, params, attrs, outputs)
        finally:
            current.reset(token)
        self.declined = results is None
        operands = [*[x for _, operands in self._steps for x in operands], *(results or ())]
        self._constants = list({x: None for x in operands if x.node.op == "Const"})
        position = {x: i for i, x in enumerate([*self._constants, *made])}.__getitem__
        self._steps = [(operation, [*map(position, operands)]) for operation, operands in self._steps]
        self._results = [*map(position, results or ())]
        del self._memory, self._made

    def add(self, op: str, inputs: Sequence[Any], attrs: dict[str, Any], name: str | None = None) -> Any:
        if op == "Const":
            return (self._memory.runtime.constants.of(attrs["value"]),)
        facts = self._memory.facts(operation := self._memory.operation(op, attrs), inputs)
        if facts.known:
            return facts.known
        self._steps.append((operation, inputs))
        self._made += (outputs := _stand_ins(facts.specs))
        return outputs

    def repeat(
        self, add: Callable[[Operation, list[PlanTensor]], Sequence[PlanTensor]], inputs: Sequence[PlanTensor]
    ) -> tuple[PlanTensor, ...]:
        tensors = [*self._constants, *inputs]
        at = tensors.__getitem__
        for operation, operands in self._steps:
            tensors += add(operation, [*map(at, operands)])
        return tuple(map(at, self._results))


def _stand_ins(specs: Specs) -> tuple[PlanTensor, ...]:
    return PlanNode(OUTERMOST, None, "_Param", (), {}, tuple(specs)).complete()
