"""Session: a graph, a device, and the state that lasts between runs."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, get_args

from tailrace import system
from tailrace.executor.environment import Environment, open_device
from tailrace.executor.explain import explain
from tailrace.executor.function import Function
from tailrace.executor.warm_up import warm_up
from tailrace.graph.builder.structure import leaves, refilled
from tailrace.graph.files.vocabulary import read_vocabulary
from tailrace.graph.graph import Graph
from tailrace.graph.node import Node, Tensor
from tailrace.kernels.context import State
from tailrace.kernels.native.precision import Precision
from tailrace.registry import Array, Error
from tailrace.registry.errors import FeedError
from tailrace.registry.ops import OPS

FUNCTION_CACHE_SIZE = 64  # combinations of feeds and fetches

Name = str | Tensor


class Session:
    """Runs a graph. One session may serve many threads at once.

    Args:
        device: "cpu", "gpu" or "gpu:N".
        threads: For the CPU. By default, the cores that the process may use.
        compile: False runs node by node on array kernels: the reference, and the way to debug.
        precision: To what products and convolutions may round their float32 operands: "float32", "tf32" (on
            a GPU), "float16" or "bfloat16". Sums, feeds and results stay float32.
        max_memory: The most bytes that one run, or one node, may ask for. By default, the machine's memory.
    """

    def __init__(
        self,
        graph: Graph,
        device: str = "cpu",
        threads: int | None = None,
        compile: bool = True,
        *,
        precision: str = "float32",
        max_memory: int | None = None,
    ) -> None:
        if not isinstance(graph, Graph):
            raise Error(
                f"a session needs a Graph, such as tailrace.load returns, but got {type(graph).__name__}"
            )
        if threads is not None and threads < 1:
            raise Error(f"threads must be at least 1, not {threads}")
        if precision not in get_args(Precision):
            raise Error(f"precision must be one of {', '.join(get_args(Precision))}, not {precision!r}")
        self.graph = graph
        self._options = (device, threads, compile), {"precision": precision, "max_memory": max_memory}
        opened = open_device(device, threads, precision)
        state = State(
            graph.variables,
            partial(read_vocabulary, graph),
            opened.threads,
            max_memory or system.physical_memory(),
        )
        self._open: Environment | None = Environment(opened, state, compile)
        self._functions: dict[Any, Function] = {}
        self._initialized = not graph.initializers

    def run(
        self, fetches: Any, feeds: Mapping[Any, Any] | None = None, *, timeout: float | None = None
    ) -> Any:
        """Computes one tensor, or a list, tuple or dict of them, and returns NumPy arrays in the same form.

        Fetching a node that has no outputs, such as an assignment, runs it and gives None.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        feeds, names = feeds or {}, flatten(fetches)
        function = self._function(tuple(feeds), tuple(names), deadline)
        results = iter(function.fetch(tuple(feeds.values()), deadline))
        return refilled(fetches, (next(results) if gives else None for gives in function.gives))

    def function(self, inputs: Sequence[Name], outputs: Sequence[Name]) -> Callable[..., tuple[Array, ...]]:
        """The lean call: it takes an array for each input and returns a tuple, on the session's device.

        It takes a `timeout` too, by keyword.
        """
        inputs, outputs = (tuple(flatten(names)) for names in (inputs, outputs))
        return self._function(inputs, outputs, None).lean_call()

    def explain(self, fetches: Any, feeds: Mapping[Any, Any] | None = None) -> str:
        """The plan for these feeds, for people to read. Nothing is run."""
        function = self._function_for(fetches, feeds := feeds or {})
        return explain(function, function.admit(tuple(feeds.values())))

    def warm_up(
        self,
        fetches: Any,
        feeds: Mapping[Any, Any] | None = None,
        *,
        shapes: Mapping[Any, Sequence[int | range]] | None = None,
    ) -> None:
        """Plans and compiles ahead of traffic. Nothing is run.

        It serves requests like `feeds`. An input may be named in `shapes` instead, with a size or a `range`
        for each axis. Equal ranges on the same axis of several inputs stand for the same size.
        """
        feeds, shapes = feeds or {}, shapes or {}
        function = self._function_for(fetches, {**feeds, **shapes})
        warm_up(function, [*feeds.values()], [*shapes.values()])

    def close(self) -> None:
        """Frees the session's plans, weights and state."""
        if self._open:
            self._open.close()
        self._open, self._functions = None, {}
        gc.collect()  # nodes and their tensors refer to each other, and weights hang from them

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *problem: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the graph, the options and the variables' current values, and plans afresh."""
        assigned = self._env.assigned_variables() if self._initialized else {}
        return _reopen, (self.graph, *self._options, assigned)

    def __repr__(self) -> str:
        return f"<Session on {self._options[0][0]}{'' if self._open else ', closed'}: {self.graph!r}>"

    @property
    def _env(self) -> Environment:
        if self._open is None:
            raise Error("the session is closed")
        return self._open

    def _function_for(self, fetches: Any, feeds: Mapping[Any, Any]) -> Function:
        return self._function(tuple(feeds), tuple(flatten(fetches)), None)

    def _function(
        self, feeds: tuple[Name, ...], fetches: tuple[Any, ...], deadline: float | None
    ) -> Function:
        key = feeds, fetches
        if (found := self._functions.get(key)) is None:
            env = self._env
            self._initialize(deadline)
            with env.alone_with(key, deadline):
                found = self._functions.get(key) or self._new_function(env, feeds, fetches)
                with env.lock:
                    if len(self._functions) >= FUNCTION_CACHE_SIZE:
                        del self._functions[
                            min(self._functions, key=lambda key: self._functions[key].plans.last_used)
                        ]
                    self._functions[key] = found
        return found

    def _new_function(self, env: Environment, feeds: tuple[Name, ...], fetches: tuple[Any, ...]) -> Function:
        fed = [self.graph.tensor(name, fed=True) for name in feeds]
        for name in {tensor.name for tensor in fed if fed.count(tensor) > 1}:
            raise FeedError(f"{name} is fed twice")
        return Function(self.graph, env, fed, [self._fetched(name) for name in fetches], env.compile)

    def _fetched(self, name: Any) -> Tensor | Node:
        """A node is run for its effect, and so is the name of one that has no outputs."""
        node = name if isinstance(name, Node) else self.graph.nodes.get(name)
        if node and (node is name or (node.op in OPS and not OPS[node.op].outputs)):
            return self.graph.tensor(node.output()).node
        return self.graph.tensor(name)

    def _initialize(self, deadline: float | None) -> None:
        if not self._initialized:
            with self._env.alone_with("initializers", deadline):
                if not self._initialized:
                    Function(self.graph, self._env, [], self.graph.initializers, False).fetch((), deadline)
                    self._initialized = True


def _reopen(
    graph: Graph, arguments: tuple[Any, ...], options: dict[str, Any], assigned: dict[str, Any]
) -> Session:
    session = Session(graph, *arguments, **options)
    if assigned:
        session._initialize(None)
    for name, value in assigned.items():
        session._env.state.variable(name).write(value)
    return session


def flatten(names: Any) -> list[Any]:
    found = leaves(names)
    for name in found:
        if not isinstance(name, (str, Tensor, Node)):
            raise FeedError(f"expected a tensor or its name, but got {name!r}")
    return found
