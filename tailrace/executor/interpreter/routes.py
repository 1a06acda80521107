"""Route: how a node is computed once its shapes are known, in this order of preference.

1. A plan of that one node, where native code is allowed and repays the planning.
2. Its array kernel for the session's device.
3. Its lowering, traced for these shapes and interpreted.
4. Its array kernel for the host.

Ahead of all these, an op that reads only shapes has had its answer from its rule, and a GPU session
leaves light work to NumPy for as long as the operands are on the host.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from tailrace.executor.environment import Environment
from tailrace.executor.interpreter.calls import Caller, CompileNode, Compute
from tailrace.executor.support import refusal
from tailrace.graph.graph import Graph
from tailrace.graph.node import Block, Node, Tensor
from tailrace.graph.ops.primitives import MOVES, NeedsPlan
from tailrace.registry import Specs
from tailrace.registry.dtypes import PLAIN, dtype_name, string, variant
from tailrace.registry.errors import UnsupportedOpError
from tailrace.registry.inference import SMALL
from tailrace.registry.kernels import KERNELS, Kernel, find_kernel, find_override
from tailrace.registry.ops import OPS

# Below this many bytes in and out, planning a node for a new shape costs more than native code saves.
# A loop may have a new shape in every iteration.
COMPILED_BYTES, COMPILED_BYTES_IN_LOOPS = 512 << 10, 16 << 20
HOST_SIZED = 1 << 15  # elements: a GPU's islands leave arrays up to this size to NumPy


class Router(NamedTuple):
    """What the routes of an interpreter's nodes have in common."""

    env: Environment
    compile_node: CompileNode | None
    interpret: Callable[[Block], Compute]


class Route:
    """The kernels that serve a node's dtypes."""

    def __init__(self, router: Router, node: Node, specs: Specs) -> None:
        if error := refusal([node]):
            raise error
        self.node, self.op, (self.env, self.compile_node, self.interpret) = node, OPS[node.op], router
        device, main = self.env.device.kind, self.op.main_dtype(specs)
        direct, host = (find_kernel(node.op, "array", where, main) for where in (device, "cpu"))
        self.lowering = find_kernel(node.op, "lowering", device, main)
        self.native = find_kernel(node.op, "native", device, main)
        if find_override(node.op, device, main):
            self.lowering = self.native = None
        moves = self.op.rearranges or node.op in MOVES
        if any(spec.dtype == string for spec in specs) or (main == variant and moves):
            direct, self.native = host if device == "cpu" else None, None
        kernels = [kernel for kernel in (direct, host, self.lowering, self.native) if kernel]
        if not kernels:
            served = "these inputs" if main is None else dtype_name(main)
            raise UnsupportedOpError(f"{node.op} has no kernel for {served} on the {device}")
        self.consts = {i for kernel in kernels for i in kernel.const_positions(len(specs))}
        self.builtin = all(kernel.builtin for kernel in kernels)
        self.host = self.direct = host and Caller(host, node, self.env, on_host=True)
        if device != "cpu":
            self.direct = direct and Caller(direct, node, self.env, on_host=False)

    def prepare(self, specs: Specs, outputs: Specs) -> Compute:
        if self.op.shape_only and self.builtin and all(out.value is not None for out in outputs):
            known = [out.value for out in outputs]
            return lambda operands, deadline: known
        if self.env.device.kind == "cpu" or not (self.host and self._is_light(specs, outputs)):
            return self._preferred(specs, outputs)
        here, holds = self.host.prepare(specs, outputs), self.env.device.holds
        there = cache(partial(self._preferred, specs, outputs))
        return lambda operands, deadline: (there() if any(map(holds, operands)) else here)(operands, deadline)

    def _preferred(self, specs: Specs, outputs: Specs) -> Compute:
        if self.compile_node and self._is_worth_a_plan([*specs, *outputs]):
            return self.compile_node(self.node, specs)
        if self.direct and not (self.host and any(out.dtype == string for out in outputs)):
            return self.direct.prepare(specs, outputs)
        # The primitives behind strings, and behind sizes that come from data, are for plans alone.
        plain = all(x.static and x.dtype != string for x in (*specs, *outputs)) or not self.host
        if self.lowering and not self.direct and plain:
            block = _traced(self.node, self.lowering, specs, outputs)
            if block and (not self.host or all(map(_needs_no_host_code, block.nodes))):
                return self.interpret(block)
        if self.host:
            return self.host.prepare(specs, outputs)
        raise UnsupportedOpError(f"{self.node.op} has no kernel for these inputs")

    def _is_worth_a_plan(self, specs: Specs) -> bool:
        if self.op.stateful or not (self.native or self.lowering):
            return False
        if not self.native or self.direct:  # there is another way
            least = COMPILED_BYTES_IN_LOOPS if self.node.block.depth else COMPILED_BYTES
            gains = self.env.compile and not (self.op.formula or self.op.rearranges)
            if not gains or sum([spec.nbytes for spec in specs]) < least:
                return False
        return all(spec.dtype in PLAIN and spec.static for spec in specs)

    def _is_light(self, specs: Specs, outputs: Specs) -> bool:
        """That is shape arithmetic, and in a plan's islands whatever NumPy ends before a GPU has begun."""
        if not self.builtin or any(spec.dtype not in PLAIN for spec in (*specs, *outputs)):
            return False
        little = all((spec.size or 0) <= HOST_SIZED for spec in (*specs, *outputs))
        if little and self.env.compile and not self.op.stateful:
            return True
        shapes = all(out.dtype.kind in "biu" and (out.size or 0) <= SMALL for out in outputs)
        return shapes and self.direct is not None


def _traced(node: Node, lowering: Kernel, specs: Specs, outputs: Specs) -> Block | None:
    with Graph() as graph:
        block = graph.root
        try:
            results = lower(
                lowering, [block.add_param(node.name, spec) for spec in specs], node.attrs, outputs
            )
        except NeedsPlan:
            results = None
    if results is None:
        return None
    block.results = list(results)
    for inner in block.nodes:
        inner.name, inner.origin = node.name, node  # state, such as a random stream, goes by the name
    return block


def _needs_no_host_code(node: Node) -> bool:
    """An op with no kernel at all may have a native one for the CPU, which is imported on first use."""
    return any(x.kind != "native" or "gpu" in x.devices for x in KERNELS.get(node.op, ()))


def lower(lowering: Kernel, inputs: Sequence[Tensor], attrs: dict[str, Any], specs: Specs) -> Any:
    """The outputs that a lowering builds, or None if it declines."""
    arguments: list[Any] = list(inputs)
    for position in lowering.const_positions(len(inputs)):
        arguments[position] = inputs[position].spec.known.tolist()
    result = lowering.function(*lowering.op.group(arguments), **lowering.options(attrs, specs=specs))
    return (result,) if isinstance(result, Tensor) else () if isinstance(result, Node) else result
