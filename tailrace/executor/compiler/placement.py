"""Placement: gives each node and each tensor one home, which is the device, the host or Python.

Where a node reads a tensor from another home, a _Transfer goes between. In a CPU session the host is the
device. Beside a GPU it takes the strings, and the light work around sizes that come from data, since each of
those would make it wait for the card. For the same reason it takes all of a light loop that it has to steer.
"""

from __future__ import annotations

from typing import Any

from tailrace.executor.compiler.ir import PlanBlock, PlanNode, PlanTensor, fits_buffer
from tailrace.executor.compiler.specialize.facts import native_kernel
from tailrace.executor.compiler.storage import updated_by
from tailrace.executor.environment import Environment
from tailrace.kernels.native import Device
from tailrace.registry import Spec
from tailrace.registry.dtypes import string
from tailrace.registry.ops import OPS
from tailrace.registry.sizes import hint, is_backed, symbols_in

LIGHT_BYTES = 512 << 10  # that the host gets through in about the time of a round trip to the card
HEAVY = (
    "_MatMul",
    "_MatMulTopK",
    "_Attention",
    "_CachedAttention",
    "_Conv",
    "_DepthwiseConv",
    "_Pool",
    "_RowLoop",
)
PARTIAL = ("_Take", "_Put", "_Append")  # they touch a part of their first input, so it stays where it is


class Placement:
    def __init__(self, root: PlanBlock, env: Environment, steered: bool) -> None:
        """If `steered`, the host steers every loop and branch, so that it can time what is inside."""
        self.device, self.host, self.root, self._steered = env.device, env.host, root, steered
        self._transfers: dict[tuple[PlanTensor, Any], PlanTensor] = {}
        self._in_light_loop = False
        self._block(root)
        root.results = [self._at(x, self._result_home(x)) for x in root.results]

    def _result_home(self, x: PlanTensor) -> Device | None:
        """A result is computed in the caller's array only if its size is known before the run."""
        in_python = x.base.node.op not in ("Const", "_Param") and x.base.home is None
        direct = fits_buffer(x.spec) and x.dtype != string and is_backed(x.shape) and not in_python
        return self.device if direct else None

    def _block(self, block: PlanBlock) -> None:
        nodes, block.nodes = block.nodes, []
        for node in nodes:
            if node.op == "While":
                self._loop(node)
            elif node.op == "Case":
                self._branch(node)
            elif node.op != "_View" or node.island:
                self._node(node)
            block.nodes.append(node)

    def _node(self, node: PlanNode) -> None:
        node.home = home = self._home_of(node)
        consts: list[int] = []
        if home and node.facts and node.facts.kernel:
            op = OPS[node.op]
            node.kernel = (
                native_kernel(op, home.kind, op.main_dtype(node.inputs), node.attrs) or node.facts.kernel
            )
            consts = node.kernel.const_positions(len(node.inputs))
        node.inputs = tuple([x if i in consts else self._at(x, home) for i, x in enumerate(node.inputs)])
        for x in node.outputs:
            x.home = home

    def _home_of(self, node: PlanNode) -> Device | None:
        if node.island:
            return None
        if self.device is self.host or not node.facts or node.facts.host_only:
            return self.host
        if node.op in PARTIAL and node.inputs[0].base.home and not self._in_light_loop:
            return node.inputs[0].base.home
        homes = {x.base.home for x in node.inputs}
        follows = self._in_light_loop or (self.host in homes and self.device not in homes)
        if node.op in HEAVY or not (follows or node.unbacked) or not self._is_light(node):
            return self.device
        self.host.enable_native()
        op = OPS[node.op]
        able = node.facts.fusible or native_kernel(op, "cpu", op.main_dtype(node.inputs), node.attrs)
        return self.host if able else self.device

    def _is_light(self, node: PlanNode) -> bool:
        """Constants do not count, since a lookup reads little of its table."""
        specs = [*node.specs, *[x.spec for x in node.inputs if x.base.node.op != "Const"]]
        return all(hint(spec.nbytes) <= LIGHT_BYTES for spec in specs)

    def _is_light_loop(self, loop: PlanNode) -> bool:
        nodes: list[Any] = [node for block in loop.blocks for node in block.walk() if node.op != "_View"]
        made = sum(hint(spec.nbytes) for node in nodes if node.op not in PARTIAL for spec in node.specs)
        return made <= LIGHT_BYTES and all(x.op not in HEAVY and self._is_light(x) for x in [loop, *nodes])

    def _variable_home(self, spec: Spec, hosted: bool, heavy: bool, before: Any) -> Device | None:
        """Inside a loop, one that changes size stays where it was `before`, or it would move each time."""
        if not fits_buffer(spec):
            return None
        if spec.dtype == string or self._in_light_loop:
            return self.host
        base = None if before is None else before.base
        if base is not None and base.node.block.depth and base.home and not is_backed(spec.shape):
            return base.home
        suits_host = spec.dtype.kind in "biu" or not (heavy or is_backed(spec.shape))
        return self.host if hosted and suits_host and hint(spec.nbytes) <= LIGHT_BYTES else self.device

    def _needs_host(self, node: PlanNode) -> bool:
        """Whether it is sure to have a part in a loop or a branch."""
        inside: list[Any] = [node, *[inner for block in node.blocks for inner in block.walk()]]
        return any(x.island or x.defines or x.unbacked or (x.facts and x.facts.host_only) for x in inside)

    def _steering(self, node: PlanNode) -> Device:
        """A GPU steers by itself what lies wholly on it."""
        inside: list[Any] = [inner for block in node.blocks for inner in block.walk() if inner.op != "_View"]
        alone = all(x.home is self.device and x.op != "_Transfer" for x in inside) and not node.defines
        whole = all(x.home is self.device for x in node.outputs)
        return self.device if alone and whole and not self._steered else self.host

    def _loop(self, node: PlanNode) -> None:
        (condition, body), hosted = node.blocks, self.device is not self.host and self._needs_host(node)
        heavy = hosted and any(inner.op in HEAVY for inner in body.walk())
        outer = self._in_light_loop
        self._in_light_loop = outer or (hosted and self._is_light_loop(node))
        for first, *names in zip(node.inputs, node.outputs, condition.params, body.params):
            for x in names:
                x.home = self._variable_home(x.spec, hosted, heavy, first)
        node.inputs = tuple([self._at(first, x.home) for first, x in zip(node.inputs, node.outputs)])
        self._block(condition)
        self._block(body)
        self._in_light_loop = outer
        body.results = [self._at(result, x.home) for result, x in zip(body.results, node.outputs)]
        (flag,) = condition.results
        node.home = self.host if flag.base.home is self.host else self._steering(node)
        condition.results = [self._at(flag, node.home)]

    def _branch(self, node: PlanNode) -> None:
        hosted = self.device is not self.host and self._needs_host(node)
        for arm in node.blocks:
            self._block(arm)
        for x in node.outputs:
            x.home = self._variable_home(x.spec, hosted, False, next(updated_by(node, x.index), None))
        for arm in node.blocks:
            arm.results = [self._at(result, x.home) for result, x in zip(arm.results, node.outputs)]
        (index,) = node.inputs
        node.home = self.host if index.base.home is self.host else self._steering(node)
        node.inputs = (self._at(index, node.home),)

    def _at(self, x: PlanTensor, home: Device | None) -> PlanTensor:
        """x in that home. A constant is at home everywhere."""
        base = x.base
        if (
            x.node.op == "Const"
            or (home and base.node.op == "Const")
            or (base.home is home and (home or base is x))
        ):
            return x
        if (x, home) not in self._transfers:
            self._transfers[x, home] = self._transferred(x, home)
        return self._transfers[x, home]

    def _transferred(self, x: PlanTensor, home: Device | None) -> PlanTensor:
        """It goes to the block of x, so that no loop repeats it."""
        base, block, origin = x.base, x.node.block, x.node.origin
        in_python = base.home is None and base.node.op != "Const"
        if base is x or (
            home and base.home and hint(base.spec.nbytes) > max(hint(x.spec.nbytes), LIGHT_BYTES)
        ):
            node = PlanNode(block, origin, "_Transfer", [x], {}, (x.spec,))
        elif home or (in_python and not symbols_in(x.layout)):
            node = PlanNode(block, origin, "_View", [self._at(base, home)], x.node.attrs, (x.spec,))
            node.island = None if home else "it is a view between islands"
        else:
            where = base.home or self.host
            node = PlanNode(
                block, origin, "_Transfer", [self._at(x, where) if in_python else x], {}, (x.spec,)
            )
        (moved,) = node.complete()
        node.home = moved.home = home
        if node.op == "_View" and home:
            moved.base = node.inputs[0]
        block.nodes.append(node)
        return moved
