"""Explain: a plan, as text for people to read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from tailrace.executor.compiler import draft, feed_specs
from tailrace.executor.compiler.link import Draft
from tailrace.executor.function import Function
from tailrace.executor.runtime.plan_key import plan_key
from tailrace.executor.support import runs_on
from tailrace.graph.node import Node
from tailrace.kernels.native import Assign, Branch, Call, Item, Launch, Loop, Read, Reserve, leaves
from tailrace.registry import Array
from tailrace.registry.summary import printable

LISTED_OPS = 12  # of a fused group


def drafted(function: Function, arrays: Sequence[Array], steered: bool = False) -> tuple[Draft, list[int]]:
    """The plan for these feeds, made afresh, and the values of its key's symbols."""
    env, block = function.env, function.block
    key, values = plan_key(arrays, function.declared, env.device.bucket)
    return draft(env, block, partial(feed_specs, block, key, values), arrays, steered=steered), values


def explain(function: Function, arrays: Sequence[Array]) -> str:
    made, _ = drafted(function, arrays)
    built, emitted, device = made.built, made.emitted, made.env.device
    launches = sum(isinstance(item, Launch) for item in leaves(emitted.items))
    groups = {unit.group for unit in emitted.units.values() if unit.group}
    blocks = {(storage.device, storage.block) for storage in made.used if storage.block is not None}
    facts = [
        ("device", f"{device.kind}, {device.threads} thread(s)" if device.kind == "cpu" else device.kind),
        ("feeds", ", ".join(f"{param.node.name} {param.spec}" for param in built.root.params) or "none"),
        *[("size", f"{symbol.low} <= {symbol} <= {symbol.high}") for symbol in built.variables],
        *[("guard", f"{condition}, because of {cause}") for condition, cause in built.symbols.guards],
        ("folded", f"{built.tally['folded']} nodes are known ahead of the run"),
        ("merged", f"{built.tally['merged']} nodes are common subexpressions"),
        ("hoisted", f"{built.tally['hoisted']} nodes have left a loop"),
        ("fused", f"{sum(len(group.members) for group in groups)} nodes in {len(groups)} groups"),
        ("steps", f"{launches} launches and {emitted.islands.count} islands"),
        (
            "arena",
            f"{sum(made.arenas.values()):,} bytes" + f", and {len(blocks)} blocks that grow" * bool(blocks),
        ),
    ]
    return printable(
        "\n".join([*[f"{label:9} {text}" for label, text in facts], "", *_lines(made, emitted.items, "")])
    )


def describe(made: Draft, item: Any) -> tuple[str, str]:
    """The name of the graph's node behind an item, and what the item does."""
    unit = made.emitted.units.get(item)
    if isinstance(item, Loop):  # by which a kernel repeats its launch
        return describe(made, item.condition[0])
    if isinstance(item, Launch):
        where = " on the host" * (item.device is not made.env.device)
        if unit is None or (unit.node and not unit.node.facts):
            return item.node, f"{item.code}{where}"
        out = ((last := unit.nodes[-1]).outputs or last.inputs[1:])[0]
        narrow = f" as {out.stored}" * (out.stored != out.dtype)
        return item.node, f"{_listed(unit.nodes)} -> {out.spec}{narrow}  {item.code}{where}"
    if unit and unit.island:
        return unit.island[0].name, f"island of {len(unit.island)}: {_listed(unit.island)}"
    if unit is None or unit.node is None or unit.node.blocks:
        return unit.nodes[0].name if unit else "results", "Python hands on its values"
    node = unit.node
    if node.op == "_Transfer":
        homes = [f"the {x.kind}" if x else "Python" for x in (node.inputs[0].base.home, node.home)]
        return node.name, f"{node.specs[0]} from {homes[0]} to {homes[1]}"
    return (
        node.name,
        f"check that {node.attrs['condition']}" if node.op == "_Check" else f"read {_sizes(item)}",
    )


def _lines(made: Draft, items: Sequence[Item], indent: str) -> Iterator[str]:
    for item in items:
        unit = made.emitted.units.get(item)
        if isinstance(item, Loop):
            yield f"{indent}{item.node}: loop, {_driver(item)}"
            yield from _lines(made, item.condition, indent + "  ? ")
            yield from _lines(made, item.body, indent + "    ")
        elif isinstance(item, Branch):
            yield f"{indent}{item.node}: branch, {_driver(item)}"
            for number, arm in enumerate(item.arms):
                yield from _lines(made, arm, f"{indent}  {number} ")
        elif unit and unit.island:
            yield f"{indent}island"
            for node in unit.island:
                yield f"{indent}    {node.name}: {node.op}{_moved(made, node)}, cut because {node.island}"
        elif isinstance(item, Assign):
            yield f"{indent}{_sizes(item)} = {', '.join(map(str, item.values))}"
        elif not isinstance(item, Reserve):
            yield indent + ": ".join(describe(made, item))


def _sizes(item: Read | Assign) -> str:
    return ", ".join(map(str, item.symbols))


def _driver(item: Item) -> str:
    calls = any(isinstance(inner, Call) and type(inner.unless_zero) is int for inner in leaves([item]))
    return "which calls on Python" if calls else "native"


def _moved(made: Draft, node: Node) -> str:
    return "" if runs_on(node, made.env.device.kind) else " on the host, with copies"


def _listed(nodes: Sequence[Node]) -> str:
    return " ".join(node.op.lstrip("_") for node in nodes[:LISTED_OPS]) + " ..." * (len(nodes) > LISTED_OPS)
