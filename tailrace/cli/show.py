from __future__ import annotations

import shlex
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from tailrace.cli import drawing, options
from tailrace.cli.needs import missing_inputs
from tailrace.cli.output import say, say_json, size_text, table
from tailrace.graph.files.atomic import replacing
from tailrace.graph.graph import Graph
from tailrace.registry import Spec
from tailrace.registry.dtypes import FLOATS, dtype_name, string

LISTED_TENSORS = 20
OPS_TO_A_LINE = 4


def show(
    model: options.Model,
    out: Annotated[str | None, typer.Argument(metavar="[OUT]", help="A file for the drawing.")] = None,
    dot: Annotated[bool, typer.Option("--dot", help="Draw the graph, for Graphviz.")] = False,
    svg: Annotated[bool, typer.Option("--svg", help="Draw the graph, for a browser.")] = False,
    boxes: Annotated[int, typer.Option(min=1, metavar="N", help="Open scopes up to this many boxes.")] = 60,
    as_json: options.Json = False,
    signature: options.Signature = None,
    tags: options.Tags = None,
    plugins: options.Plugins = None,
) -> None:
    """Show a model's inputs, outputs, ops and weights.

    Examples:
      tailrace show saved_model/
      tailrace show detector.pb --svg detector.svg
      tailrace show detector.pb --dot | dot -Tpdf > detector.pdf
    """
    if dot + svg + as_json > 1 or (out and not (dot or svg)):
        raise typer.BadParameter("choose one of --dot, --svg and --json; OUT goes with the first two")
    from tailrace.graph.files.reading import read_signatures  # and with it protobuf

    declared = read_signatures(model, tags or None)
    shown = signature or (None if "serving_default" in declared else next(iter(declared), None))
    graph = options.open_model(model, shown, tags, plugins)
    if dot or svg:
        picture = (drawing.dot if dot else drawing.svg)(drawing.collapsed(graph, boxes)).encode()
        if out is None:
            sys.stdout.buffer.write(picture)
        else:
            with replacing(out) as file:
                file.write(picture)
        return
    inputs, outputs = ({name: x.spec for name, x in side.items()} for side in (graph.inputs, graph.outputs))
    counts = dict(
        Counter(
            node.op for node in graph.nodes.values() if node not in graph.internal or node.blocks
        ).most_common()
    )
    weights = _weights(graph)
    flags: list[tuple[str, Any]] = [
        ("--signature", shown),
        *[("--tag", tag) for tag in tags or ()],
        *[("--plugin", x) for x in plugins or ()],
    ]
    command = _command(graph, [model, *[word for flag in flags if flag[1] for word in flag]])
    if as_json:
        sides = {
            name: {"inputs": _described(a), "outputs": _described(b)} for name, (a, b) in declared.items()
        }
        facts = {"inputs": _described(inputs), "outputs": _described(outputs), "signatures": sides}
        return say_json(facts | {"ops": counts, "weights": weights, "command": command})
    for name, (takes, gives) in declared.items():
        table(f"signature {name}", _rows("input", takes) + _rows("output", gives))
    if not declared:
        defaults = {name for name, x in graph.inputs.items() if x.node.op == "PlaceholderWithDefault"}
        inputs = {name + " (optional)" * (name in defaults): spec for name, spec in inputs.items()}
        table(
            "likely inputs and outputs (there is no signature)",
            _rows("input", inputs) + _rows("output", outputs),
        )
    cells: list[Any] = [cell for op, count in counts.items() for cell in (count, op)]
    cells += [""] * (-len(cells) % (2 * OPS_TO_A_LINE))
    lines = [cells[start : start + 2 * OPS_TO_A_LINE] for start in range(0, len(cells), 2 * OPS_TO_A_LINE)]
    table(f"{sum(counts.values()):,} nodes of {len(counts)} ops", lines)
    numbers, tensors, size = weights["parameters"], weights["tensors"], size_text(weights["bytes"])
    table("weights", [[f"{numbers:,} numbers in {tensors:,} tensors, {size}"]])
    say("to run it", "bold")
    say(f"  {command}")


def _rows(side: str, specs: Mapping[str, Spec]) -> list[tuple[str, str, str]]:
    rows = [(side, name, str(spec)) for name, spec in specs.items()]
    more = len(rows) - LISTED_TENSORS
    return rows[:LISTED_TENSORS] + [(side, f"and {more} more; see --json", "")] * (more > 0)


def _described(specs: Mapping[str, Spec]) -> dict[str, Any]:
    return {name: {"dtype": dtype_name(spec.dtype), "shape": spec.shape} for name, spec in specs.items()}


def _weights(graph: Graph) -> dict[str, int]:
    """Variables, and constants of several floats. No value is read."""
    found = {}
    for node in graph.nodes.values():
        if node.op == "VarHandleOp":
            found[node.attrs["shared_name"] or node.name] = Spec(node.attrs["dtype"], node.attrs["shape"])
        elif node.op == "Const" and node.output().dtype in FLOATS and node.output().size > 1:
            found[id(node.attrs["value"])] = node.output().spec
    specs = found.values()
    return {
        "tensors": len(specs),
        "parameters": sum(x.size or 0 for x in specs),
        "bytes": sum(x.nbytes for x in specs),
    }


def _command(graph: Graph, words: list[str]) -> str:
    for name, tensor in missing_inputs(graph, (), graph.outputs).items():
        words += "-i", f"{name}={_example(name, tensor.spec)}"
    return shlex.join(["tailrace", "run", *words])


def _example(name: str, spec: Spec) -> str:
    if spec.dtype == string:
        return "some text"
    if spec.shape == () or (spec.shape is None and spec.dtype.kind == "b"):
        return "false" if spec.dtype.kind == "b" else "1"
    if spec.shape and len(spec.shape) == 4 and spec.shape[-1] in (1, 3):
        return "photo.jpg"
    return f"{name.rpartition('/')[2].replace(':', '_')}.npy"
