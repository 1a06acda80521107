"""Caller: brings a node's operands to its array kernel, and checks what a user's kernel gives back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tailrace.executor.environment import Environment
from tailrace.graph.node import Node
from tailrace.kernels.arrays.variants import rearrange
from tailrace.kernels.context import Context
from tailrace.registry import Error, Spec, Specs
from tailrace.registry.dtypes import HANDLES, variant
from tailrace.registry.errors import LimitError
from tailrace.registry.kernels import Kernel
from tailrace.registry.spec import fits

PREPARED_CACHE_SIZE = 64  # for one node

Values = Sequence[Any]
Compute = Callable[[list[Any], "float | None"], Values]  # operands and a deadline, to results
CompileNode = Callable[[Node, Specs], Compute]  # makes a plan of one node, for operands of these specs


class Caller:
    def __init__(self, kernel: Kernel, node: Node, env: Environment, on_host: bool) -> None:
        self.kernel, self.node, self.env, self.on_host = kernel, node, env, on_host
        self._consts = kernel.const_positions(len(node.inputs))
        others = [i for i in range(len(node.inputs)) if i not in self._consts]
        self._moved = others if env.device.kind != "cpu" else []
        self._constants: dict[int, Any] = {}  # held, so that they are uploaded once
        self._xp = np if on_host else env.device.xp
        self._context = Context(node.name, env.state)

    def prepare(self, specs: Specs, outputs: Specs) -> Compute:
        """For operands of these specs, which hold the values of the const inputs."""
        kernel, moved, arrays = self.kernel, self._moved, self.env.array_types
        options = kernel.options(self.node.attrs, xp=self._xp, specs=outputs, context=self._context)
        function, group = kernel.function, kernel.op.group if kernel.op.lists else None
        consts = [(i, specs[i].value.tolist()) for i in self._consts]
        if not kernel.builtin:
            function, group, consts = partial(self._checked, outputs), None, []
        elif kernel.op.rearranges and kernel.op.main_dtype(specs) == variant:
            function = partial(rearrange, function)

        def call(operands: list[Any], deadline: float | None) -> Values:
            for i, value in consts:
                operands[i] = value
            for i in moved:
                operands[i] = self._move(operands[i], i)
            result = function(*(group(operands) if group else operands), **options)
            return (result,) if isinstance(result, arrays) else self._as_arrays(result, outputs)

        return call

    def _move(self, value: Any, position: int) -> Any:
        if self.on_host:
            return self.env.on_host(value)
        if not isinstance(value, np.ndarray) or value.dtype == variant:
            return value
        if self.node.inputs[position].node.op != "Const":
            return self.env.device.upload(value)
        constant = self._constants[position] = self.env.constants.of(value)
        return constant.on(self.env.device)

    def _as_arrays(self, result: Any, outputs: Specs) -> Values:
        """NumPy hands back a bare element where an array of rank 0 is due."""
        arrays = self.env.array_types
        return [
            x
            if isinstance(x, arrays) or out.dtype in HANDLES
            else np.array(x, getattr(x, "dtype", out.dtype))
            for x, out in zip(result if isinstance(result, (tuple, list)) else [result], outputs)
        ]

    def _checked(self, outputs: Specs, /, *operands: Any, **options: Any) -> Values:
        """A user's kernel gets its const inputs afresh, since it might change them."""
        arguments = [x.tolist() if i in self._consts else x for i, x in enumerate(operands)]
        result = self.kernel.function(*self.kernel.op.group(arguments), **options)
        count = len(result) if isinstance(result, (tuple, list)) else 1
        if count != len(outputs):
            raise Error(f"the kernel returned {count} value(s), but the op has {len(outputs)} output(s)")
        results = self._as_arrays(result, outputs)
        for x, out in zip(results, outputs):
            if out.dtype not in HANDLES and (x.dtype != out.dtype or not fits(x.shape, out.shape)):
                raise Error(f"the kernel returned {Spec(x.dtype, x.shape)}, but the op's rule says {out}")
        return results


def as_error(problem: Exception) -> Error:
    """Whatever stops a node is reported as that node's failure, with the original as its cause."""
    if isinstance(problem, Error):
        return problem
    if isinstance(problem, MemoryError):
        error: Error = LimitError(f"out of memory: {problem}")
    else:
        error = Error(f"{type(problem).__name__}: {problem}")
    error.__cause__ = problem
    return error
