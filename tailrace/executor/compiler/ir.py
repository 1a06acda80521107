"""The compiler's intermediate representation: nodes and tensors of which all is known when they are made."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tailrace.executor.constants import Constant
from tailrace.graph.node import Block, Node, Tensor
from tailrace.kernels.native import Device
from tailrace.registry import Spec
from tailrace.registry.dtypes import PLAIN, string
from tailrace.registry.kernels import Kernel
from tailrace.registry.layout import Layout
from tailrace.registry.sizes import Size, same, symbols_in

STORABLE = PLAIN | {string}


def fits_buffer(spec: Spec) -> bool:
    """Whether a value can live in a plan's memory. Any other is a Python object."""
    return spec.static and spec.dtype in STORABLE and spec.contents is None


class PlanTensor(Tensor):
    """`base` is the tensor in whose storage it lies. That is itself, unless it is a view."""

    __slots__ = ("base", "dtype", "home", "index", "node", "shape", "size", "spec", "stored", "value")
    node: PlanNode

    def __init__(self, node: PlanNode, index: int, spec: Spec) -> None:
        self.node, self.index, self.base = node, index, self
        self.dtype, self.shape, self.size, self.value = spec.dtype, spec.shape, spec.size, spec.value
        self.spec = spec
        self.home: Device | None = None  # in whose memory it lies, once it is placed. None is Python
        self.stored = spec.dtype  # or a half, if it has been narrowed

    @property
    def nbytes(self) -> int:
        return 0 if self.size is None else self.size * self.stored.itemsize

    @property
    def layout(self) -> Layout:
        """In its base, which is never a view itself."""
        return Layout.dense(self.shape) if self.base is self else self.node.attrs["layout"]

    @property
    def whole(self) -> bool:
        """Whether it is all of its base, in order."""
        return self.base is self or (same(self.size, self.base.size) and self.layout.contiguous)


class PlanNode(Node):
    """It has no outputs until it is `complete`, since most are replaced by a rule before that."""

    __slots__ = (
        "blocks",
        "constant",
        "defines",
        "facts",
        "home",
        "island",
        "kernel",
        "literal",
        "outputs",
        "specs",
    )
    block: PlanBlock
    blocks: tuple[PlanBlock, ...]
    specs: tuple[Spec, ...]
    inputs: tuple[PlanTensor, ...]
    outputs: tuple[PlanTensor, ...]
    controls = ()

    def __init__(
        self,
        block: PlanBlock,
        origin: Any,
        op: str,
        inputs: Sequence[PlanTensor],
        attrs: dict[str, Any],
        specs: tuple[Spec, ...],
        facts: Any = None,
    ) -> None:
        self.block, self.op, self.inputs, self.attrs = block, op, tuple(inputs), attrs
        self.origin, self.specs, self.blocks = origin, specs, attrs.get("blocks", ())
        self.facts = facts  # None for structure: a constant, a param, a loop, a check
        self.island: str | None = None  # why it is left to an array kernel
        self.defines: Sequence[Size] = ()  # the unbacked symbols to which it gives values
        self.constant: Constant | None = None  # of a Const that holds an array
        self.literal = False  # a Const that stands in the graph, and so may stand in generated code
        self.home: Device | None = None  # where it runs, once it is placed
        self.kernel: Kernel | None = None  # its native kernel there, unless it is a formula or a view

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.origin.name if self.origin else self.op

    @property
    def known_specs(self) -> tuple[Spec, ...]:  # type: ignore[override]
        return self.specs

    def complete(self) -> tuple[PlanTensor, ...]:
        self.outputs = tuple([PlanTensor(self, index, spec) for index, spec in enumerate(self.specs)])
        return self.outputs

    def output(self, index: int = 0) -> PlanTensor:
        return self.outputs[index]

    @property
    def reads(self) -> tuple[PlanTensor, ...]:
        return super().reads if self.blocks else self.inputs  # type: ignore[return-value]

    @property
    def named_outputs(self) -> list[Tensor]:
        return list(self.outputs)

    @property
    def unbacked(self) -> frozenset[Size]:
        """The unbacked symbols of its own sizes and of its inputs', but not of those inside its blocks."""
        if self.facts is not None and not self.island:
            return self.facts.unbacked
        specs = [*self.specs, *[x.spec for x in self.inputs]]
        found = symbols_in([*self.attrs.values()]).union(*[spec.symbols for spec in specs])
        return frozenset([symbol for symbol in found if symbol.example is None])


class PlanBlock(Block):
    params: list[PlanTensor]  # type: ignore[assignment]
    nodes: list[PlanNode]  # type: ignore[assignment]
    results: list[PlanTensor]  # type: ignore[assignment]
    # The values that it gives, as it ends, to the symbols that its loop or its branch defines.
    sizes: Sequence[Any] = ()


def prune(block: PlanBlock, needed: set[Any]) -> None:
    """Drops the nodes that neither a result nor an effect depends on. `needed` gathers nodes and symbols."""
    needed.update(block.effects, [x.node for x in block.results], symbols_in(block.sizes))
    for node in reversed(block.nodes):
        if node in needed or not needed.isdisjoint(node.defines):
            needed.update([node], [x.node for x in node.inputs], node.unbacked)
            for inner in node.blocks:
                prune(inner, needed)
    block.nodes = [node for node in block.nodes if node in needed]
