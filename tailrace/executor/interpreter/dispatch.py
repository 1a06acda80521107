"""Dispatcher: runs one node on the values of its inputs, and names the node in whatever goes wrong."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tailrace.executor.environment import Environment, check_deadline
from tailrace.executor.interpreter.calls import PREPARED_CACHE_SIZE, Compute, Values, as_error
from tailrace.executor.interpreter.routes import Route, Router
from tailrace.graph.node import Node, Tensor
from tailrace.kernels.context import Context
from tailrace.registry import DType, ShapeError, Spec
from tailrace.registry.dtypes import HANDLES
from tailrace.registry.kernels import find_kernel
from tailrace.registry.ops import OPS

HEAVY_BYTES = 1 << 20  # of operands: enough work to be worth a thread


def are_heavy(node: Node, operands: Values) -> bool:
    """Constants do not count, since a lookup reads little of its table."""
    sizes = [getattr(value, "nbytes", 0) for x, value in zip(node.inputs, operands) if x.node.op != "Const"]
    return sum(sizes) >= HEAVY_BYTES


class Dispatcher:
    """Does once for each key what follows from it: the shape rule's checks, and the choice of a way.

    A key is the shapes of the operands and the values of the const inputs, less those of constants.
    """

    def __init__(self, node: Node, router: Router) -> None:
        self.node, self._router, self._env = node, router, router.env
        self._shaped: Sequence[int] = ()  # the operands whose shapes are in the key
        self._valued: Sequence[int] = ()  # and those whose values are
        self._route: Route | None = None  # it depends on dtypes, which only the first call is sure of
        self._prepared: dict[Any, Compute] = {}
        op, device = OPS.get(node.op), self._env.device
        computes = op is not None and not (op.stateful or op.rearranges or op.shape_only)
        self._may_overlap = computes and device.kind == "cpu" and device.threads > 1
        self._has_been_heavy = False
        self.may_be_heavy = self._may_overlap  # false while all that it has been given is light

    def run(self, values: dict[Tensor, Any], deadline: float | None) -> Values:
        # Every node of every run comes through here, and plain loops are quicker than comprehensions.
        operands = []
        for x in self.node.inputs:
            operands.append(values[x])
        try:
            route = self._route or self._find_route(operands)
            key: tuple[Any, ...] = ()
            for i in self._shaped:
                key += (operands[i].shape,)
            for i in self._valued:
                if type(value := operands[i]) is not np.ndarray:
                    value = operands[i] = self._env.on_host(value)
                key += (tuple(value.flat) if value.dtype.hasobject else value.tobytes(),)
            compute = self._prepared.get(key) or self._prepare(route, key, operands)
            return compute(operands, deadline)
        except Exception as problem:
            error = self.node.blame(as_error(problem), self._specs([values[x] for x in self.node.inputs]))
            raise error from error.__cause__

    def _find_route(self, operands: Values) -> Route:
        route = Route(self._router, self.node, specs := self._specs(operands))
        inputs = enumerate(zip(self.node.inputs, specs))
        self._shaped = [
            i for i, (x, spec) in inputs if x.node.op != "Const" and (spec.shape or spec.dtype not in HANDLES)
        ]
        self._valued = [i for i in self._shaped if i in route.consts]
        self._route = route
        return route

    def _prepare(self, route: Route, key: Any, operands: Values) -> Compute:
        specs = self._specs(operands)
        for i in route.consts:
            specs[i].value = operands[i].copy()
        outputs = route.op.infer(specs, self.node.attrs)
        self._env.state.check_memory(sum([spec.nbytes for spec in outputs]), "the result")
        if self._may_overlap:
            self._has_been_heavy |= are_heavy(self.node, operands)
            self.may_be_heavy = self._has_been_heavy
        if len(self._prepared) >= PREPARED_CACHE_SIZE:
            self._prepared.clear()
        compute = self._prepared[key] = route.prepare(specs, outputs)
        return compute

    def _specs(self, operands: Values) -> list[Spec]:
        return [
            Spec(x.dtype, x.shape) if hasattr(x, "dtype") else Spec(self._handle_dtype(i), ())
            for i, x in enumerate(operands)
        ]

    def _handle_dtype(self, position: int) -> DType:
        op, inputs = OPS.get(self.node.op), self.node.inputs
        declared = op and op.input_of(len(inputs))[position].fixed
        return declared if declared in HANDLES else inputs[position].dtype  # type: ignore[return-value]


class Control:
    """A node that holds blocks. Its kernel gets them as functions, which see the values around them."""

    may_be_heavy = False

    def __init__(self, node: Node, env: Environment, routines: Sequence[Callable[..., Values]]) -> None:
        self.node, self._state, self._routines = node, env.state, routines
        self._kernel: Any = find_kernel(node.op, "array", env.device.kind, None)

    def run(self, values: dict[Tensor, Any], deadline: float | None) -> Values:
        def enter(routine: Callable[..., Values], arguments: Values) -> Values:
            check_deadline(deadline)  # a loop's blocks may have no nodes
            return routine(arguments, deadline, values)

        context = Context(self.node.name, self._state, blocks=[partial(enter, x) for x in self._routines])
        operands = self._kernel.op.group([values[x] for x in self.node.inputs])
        try:
            return self._kernel.function(*operands, context=context)
        except ShapeError as error:
            self.node.blame(error)
            raise
