"""`tailrace verify`: a model's results, compared with TensorFlow's or the reference executor's."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Annotated, Literal

import typer

from tailrace.cli import comparison, options
from tailrace.cli.comparison import Verdict
from tailrace.cli.inputs import Feeds, read_feeds
from tailrace.cli.model import chosen_outputs, open_model
from tailrace.cli.output import busy, say, say_json, table
from tailrace.cli.random_inputs import random_input
from tailrace.executor.session import Session
from tailrace.graph.graph import Graph
from tailrace.graph.node import Tensor
from tailrace.graph.passes.extract import extract
from tailrace.registry import Error
from tailrace.registry.dtypes import PLAIN, string

FETCHED_TOGETHER = 64  # tensors, in the search for the first that differs
ORACLES = {"tensorflow": "TensorFlow", "reference": "the reference executor"}


def verify(
    model: options.Model,
    inputs: options.Inputs = None,
    outputs: options.Outputs = None,
    shapes: options.Shapes = None,
    against: Annotated[
        Literal["tensorflow", "reference"] | None,
        typer.Option(help="By default TensorFlow if it is installed, and else the reference executor."),
    ] = None,
    rtol: Annotated[float, typer.Option(min=0, metavar="X", help="Relative tolerance.")] = comparison.RTOL,
    atol: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="X",
            help="Absolute tolerance. By default 0.0001, but 1% of a result's largest value at float16"
            " and 5% at bfloat16.",
        ),
    ] = None,
    as_json: options.Json = False,
    device: options.Device = "cpu",
    precision: options.Precision = "float32",
    signature: options.Signature = None,
    tags: options.Tags = None,
    plugins: options.Plugins = None,
) -> None:
    """Compare a model's results with TensorFlow's, and name the first node that differs.

    Inputs that are not given are made up. The exit status is 1 if a result differs.
    With --precision, it also says how far each result moves from that of float32.

    Examples:
      tailrace verify saved_model/ -i inputs.npz
      tailrace verify detector.pb -i photo.jpg --device gpu --against reference
      tailrace verify encoder/ -i inputs.npz --precision bfloat16
    """
    installed = importlib.util.find_spec("tensorflow") is not None
    if against == "tensorflow" and not installed:
        raise Error("TensorFlow is not installed; install tensorflow-cpu, or use --against reference")
    against = against or ("tensorflow" if installed else "reference")
    from tailrace.cli.oracle import TensorFlow  # which imports protobuf

    graph = open_model(model, signature, tags, plugins)
    fetches, feeds = chosen_outputs(graph, outputs), read_feeds(graph, inputs)
    tensors, compare = (
        [*fetches.values()],
        partial(comparison.compare, rtol=rtol, atol=atol, precision=precision),
    )
    feeds |= random_input(graph, feeds, tensors, shapes)
    with busy("running both"):
        ours = Session(graph, device, precision=precision)
        got = ours.run(tensors, feeds)  # first, so that TensorFlow never runs an op that tailrace refuses
        reference = against == "reference"
        theirs = (
            Session(graph, compile=False) if reference else TensorFlow.of_model(model, tags, graph, tensors)
        )
        verdicts = dict(zip(fetches, map(compare, got, theirs.run(tensors, feeds))))
        exact = Session(graph, device).run(tensors, feeds) if precision != "float32" else ()
        costs = dict(zip(fetches, map(comparison.cost, got, exact)))
    differing, first = [fetches[name] for name, verdict in verdicts.items() if not verdict.agrees], None
    if differing:
        with busy("looking for the first node that differs"):
            theirs = TensorFlow.of_frozen(graph, differing) if against == "tensorflow" else theirs

            def judge(some: list[Tensor]) -> list[Verdict]:
                return list(map(compare, ours.run(some, feeds), theirs.run(some, feeds)))

            first = next(_differences(_on_the_way(graph, differing, feeds), judge, FETCHED_TOGETHER), None)
    if as_json:
        results = {name: verdict._asdict() for name, verdict in verdicts.items()}
        report = {"against": against, "agrees": not differing, "outputs": results, "first_difference": first}
        say_json(report | ({"precision_cost": costs} if costs else {}))
    else:
        rows = [(name, "agrees" if x.agrees else "DIFFERS", x.detail) for name, x in verdicts.items()]
        table(f"against {ORACLES[against]}", rows)
        if costs:
            table(f"{precision} against float32", [(name, _in_words(x)) for name, x in costs.items()])
        if first:
            say(f"the first node that differs is {first['node']} ({first['op']}): {first['detail']}", "red")
        elif differing:
            say("no single node differs: small differences add up, or the graph has state")
    raise typer.Exit(1 if differing else 0)


def _in_words(figures: dict[str, float]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {figure:.6g}" for name, figure in figures.items())


def _on_the_way(graph: Graph, fetches: Sequence[Tensor], feeds: Feeds) -> list[Tensor]:
    """The computed tensors that the fetches depend on, in order. A loop or a branch counts as one node."""
    needed = extract(graph, list(feeds), fetches).nodes
    nodes = dict.fromkeys(node.origin for node in needed if node.op != "Const")
    tensors = [x for node in nodes if node.block is graph.root for x in node.named_outputs]
    return [x for x in tensors if (x.dtype in PLAIN or x.dtype == string) and x not in feeds] + list(fetches)


def _differences(
    tensors: list[Tensor], judge: Callable[[list[Tensor]], list[Verdict]], step: int
) -> Iterator[dict[str, str]]:
    for start in range(0, len(tensors), step):
        some = tensors[start : start + step]
        try:
            verdicts = judge(some)
        except Error:  # one of them cannot be fetched, such as the dead side of a Switch
            yield from _differences(some, judge, 1) if step > 1 else ()
            continue
        for x, verdict in zip(some, verdicts):
            if not verdict.agrees:
                yield {"node": x.node.name, "op": x.node.op, "detail": verdict.detail}
