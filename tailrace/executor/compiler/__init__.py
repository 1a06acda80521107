"""The compiler: from a block and the shapes of its feeds to a plan.

It specializes, places, schedules, emits, lays out the arena and links. docs/architecture.md follows a graph
through these steps.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tailrace.kernels.native.moves  # noqa: F401  (the kernels that all devices share)
from tailrace.executor.compiler.choices import Choices, Retry
from tailrace.executor.compiler.control_flow import emit_branch, emit_loop
from tailrace.executor.compiler.emit import Emitter, Structure
from tailrace.executor.compiler.ir import prune
from tailrace.executor.compiler.islands import Islands
from tailrace.executor.compiler.link import Draft, guards_of, link
from tailrace.executor.compiler.placement import Placement
from tailrace.executor.compiler.rewrites import RULES
from tailrace.executor.compiler.specialize import oversized
from tailrace.executor.compiler.specialize.branches import branch
from tailrace.executor.compiler.specialize.inference import erased
from tailrace.executor.compiler.specialize.loops import loop
from tailrace.executor.compiler.specialize.specializer import Specializer
from tailrace.executor.environment import Environment
from tailrace.executor.interpreter.calls import Compute
from tailrace.executor.runtime.plan import Guards, Plan
from tailrace.executor.runtime.plan_key import PlanKey
from tailrace.graph.collector import paused_collector
from tailrace.graph.node import Block, Node
from tailrace.kernels import cache
from tailrace.registry import Array, Spec, Specs
from tailrace.registry.ops import OPS

CONTROL = {"While": loop, "If": branch, "Case": branch}
EMITTED_CONTROL: Structure = {"While": emit_loop, "Case": emit_branch}

Feeds = Callable[[Specializer], Specs]  # the specs of a block's params, in the symbols of an attempt


def compile_plan(
    env: Environment,
    block: Block,
    key: PlanKey,
    values: list[int],
    arrays: Sequence[Array],
    deadline: Any,
) -> Plan:
    with paused_collector(), cache.compiling_until(deadline):
        made = draft(env, block, partial(feed_specs, block, key, values), arrays, deadline)
        plan = link(made)
        made.built.symbols.close()
    return plan


def draft(
    env: Environment,
    block: Block,
    feeds: Feeds,
    arrays: Sequence[Array] = (),
    deadline: float | None = None,
    *,
    steered: bool = False,
    nested: bool = False,
) -> Draft:
    """Tries again for as long as something that was assumed along the way turns out to be wrong."""
    env.device.enable_native()
    choices, earlier = Choices(), list[Guards]()
    while True:
        generation, plan = env.generation, Specializer(env, choices, arrays, RULES, CONTROL, deadline)
        try:
            _specialize(plan, block, feeds(plan))
            if env.generation == generation:  # or else a variable that it took for a constant may be none
                Placement(plan.root, env, steered)
                plan.symbols.cause = "a native kernel"
                islands = Islands(env, None if nested else partial(compile_node, env))
                emitted = Emitter(plan.root, env, choices, islands, EMITTED_CONTROL, deadline)
                return Draft(plan, emitted, earlier, generation)
        except Retry:
            earlier += [guards_of(plan)] * bool(plan.symbols.guards)


def _specialize(plan: Specializer, block: Block, feeds: Specs) -> None:
    with plan.env.computing():
        plan.run(block, feeds)
    prune(plan.root, kept := set[Any]())
    choices = plan.choices
    read = {(node.origin, node.op) for node in plan.stand_ins if node in kept}
    read |= _repeating_work(plan, kept)
    if not read and plan.has_oversized and oversized.any_stored(plan, plan.absorbed):
        choices.checks_every_result = True
        raise Retry
    settled = {symbol.name for symbol in plan.variables if symbol.low == symbol.high}
    aliases = dict(plan.equal_variables())
    if read or not settled <= choices.pinned or not aliases.items() <= choices.aliases.items():
        choices.aliases |= aliases
        choices.declined |= read
        choices.pinned |= settled
        raise Retry


def _repeating_work(plan: Specializer, kept: set[Any]) -> set[tuple[Node, str]]:
    """The fused nodes that would do the work of a node that something else needs."""
    fused = {node: parts for node, parts in plan.absorbed.items() if node in kept}
    uses = Counter([part for parts in fused.values() for part in parts])
    return {
        (node.origin, node.op)
        for node, parts in fused.items()
        if any(x in kept or uses[x] > 1 for x in parts)
    }


def feed_specs(block: Block, key: PlanKey, values: Sequence[int], plan: Specializer) -> Specs:
    sizes: dict[int, Any] = {}
    names = {
        ~n: (x, axis) for x, shape in [*zip(block.params, key.shapes)][::-1] for axis, n in enumerate(shape)
    }
    for number, (bucket, value) in enumerate(zip(key.buckets, values)):
        x, axis = names[number]
        sizes[~number] = plan.fed_size(f"{x.node.name}.shape[{axis}]", bucket, value)
    return [Spec(dtype, [sizes.get(n, n) for n in shape]) for dtype, shape in zip(key.dtypes, key.shapes)]


def infer_results(env: Environment, block: Block, feeds: Specs) -> list[Spec]:
    """As far as they are known without any data."""
    choices = Choices()
    while True:
        plan = Specializer(env, choices, (), RULES, CONTROL, None)
        try:
            _specialize(plan, block, feeds)
            break
        except Retry:
            continue
    if len(plan.root.results) < len(block.results):
        raise next(node for node in plan.root.walk() if node.op == "_Fail").attrs["error"]
    return [erased(result.spec) for result in plan.root.results]


def compile_node(env: Environment, node: Node, specs: Specs) -> Compute:
    """A plan of one node, as an array kernel: how islands and the reference executor reach native code."""
    block = Block()
    known = [x.value if x.node.op == "Const" else spec.value for x, spec in zip(node.inputs, specs)]
    params = [block.add_param(node.name) for _ in specs]
    lone = Node(block, node.name, node.op, params, node.attrs, origin=node)
    block.nodes, count = [lone], len(OPS[node.op].infer(specs, node.attrs))
    block.results = [lone.output(index) for index in range(count)]
    feeds = [Spec(spec.dtype, spec.shape, value) for spec, value in zip(specs, known)]
    binding = link(draft(env, block, lambda _: feeds, nested=True)).bind((), ())
    assert binding is not None

    def compute(values: Sequence[Any], deadline: float | None) -> Sequence[Any]:
        return binding.run([x if x.flags.c_contiguous else x.copy(order="C") for x in values], deadline, True)

    return compute


__all__ = ["compile_node", "compile_plan", "draft", "feed_specs", "infer_results", "link"]
