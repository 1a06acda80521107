"""Plan: a compiled graph for one bucket of shapes, and the code that replays it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tailrace.executor.environment import Environment
from tailrace.executor.feeds import owned
from tailrace.executor.runtime.actions import Run
from tailrace.graph.node import Tensor
from tailrace.kernels.native import Device, Program
from tailrace.registry import Array, DType, Ints
from tailrace.registry.dtypes import int64, uint8

# Gives the values of further symbols, from the feeds and the values of the symbols before.
Source = Callable[[Sequence[Any], list[int]], Sequence[int]]

_clock = itertools.count()


class Guards(NamedTuple):
    """What a compilation has assumed of the symbols whose values a run is given."""

    sources: Sequence[Source]  # of those that are not in the key
    sizes: Callable[..., Ints]  # that the guards are about
    ranges: Sequence[tuple[int, int, bool]]  # for each, and whether it must be inside

    def admit(self, feeds: Sequence[Any], keyed: Sequence[int]) -> list[int] | None:
        """The values of all the symbols, or None if a guard fails."""
        values = list(keyed)
        for source in self.sources:
            values += source(feeds, values)
        for value, (low, high, inside) in zip(self.sizes(*values), self.ranges):
            if (low <= value <= high) != inside:
                return None
        return values


@dataclass(eq=False, slots=True, weakref_slot=True)
class Plan:
    """The slots of a run are its feeds, then the results that are computed in place, then its symbols."""

    env: Environment
    program: Program
    # First those of the attempts that led to it, so that a request has just one plan, whichever came first.
    guards: Sequence[Guards]
    fed: frozenset[int]  # the feeds whose values it takes for symbols
    arenas: Mapping[Device, int]  # bytes, for each device that takes part
    slots: Mapping[Device, Collection[int]]  # those that each uses
    results: Sequence[tuple[DType, int]]  # those in slots, with their ranks
    result_sizes: Callable[..., Ints]  # their shapes, end to end
    program_sizes: Callable[..., Ints] | None  # the values of its program's, if that is a GPU's
    params: Sequence[tuple[int, Tensor]]  # the feeds that Python reads, with their positions
    from_python: Sequence[tuple[int, Tensor, bool]]  # the other results, and whether each is a copy already
    has_islands: bool
    is_native: bool  # it is one program of the session's device, and needs nothing of a `Run`
    constants: Any = field(repr=False)  # that it keeps alive
    generation: int  # of the environment, when it was made
    last_used: int = field(default_factory=_clock.__next__)

    def bind(self, feeds: Sequence[Any], keyed: Sequence[int]) -> Binding | None:
        """For a request of its key, whose symbols have these values. None if a guard fails."""
        for guards in self.guards:
            if (values := guards.admit(feeds, keyed)) is None:
                return None
        assert values is not None
        sizes = iter(self.result_sizes(*values))
        results = [(tuple(itertools.islice(sizes, rank)), dtype) for dtype, rank in self.results]
        nbytes = sum([math.prod(shape) * dtype.itemsize for shape, dtype in results])
        self.env.state.check_memory(self.arenas[self.env.device] + nbytes, "the plan")
        if self.program_sizes:
            return Binding(self, results, (), self.program_sizes(*values))
        return Binding(self, results, (np.array(values, int64),) if values else ())


class Binding(NamedTuple):
    """A plan, with the sizes of one request."""

    plan: Plan
    results: list[tuple[Ints, DType]]
    symbols: tuple[np.ndarray, ...]  # one array of their values, if there are any
    sizes: Ints | None = None  # or else, for a plan that is one program of a GPU, those of that program

    def replay(self, arrays: tuple[Array, ...], deadline: float | None, wait: bool) -> tuple[Array, ...]:
        """For a native plan, and feeds that are on the device. Every microsecond counts here."""
        plan, shapes, symbols, sizes = self
        plan.last_used, env = next(_clock), plan.env
        device = env.device
        workspace, empty = env.workspace(device, plan.arenas[device]), device.empty
        results = tuple([empty(shape, dtype) for shape, dtype in shapes])
        plan.program(workspace, arrays + results + symbols, deadline, sizes)
        if wait:
            workspace.wait(deadline)
        env.workspaces[device].append(workspace)
        return results

    def run(self, feeds: Sequence[Any], deadline: float | None, wait: bool) -> tuple[Array, ...]:
        plan, env = self.plan, self.plan.env
        device = env.device
        arrays = {where: _placed(feeds, used, where, env) for where, used in plan.slots.items()}
        if plan.is_native:
            return self.replay(arrays[device], deadline, wait)
        plan.last_used = next(_clock)
        results = [device.empty(shape, dtype) for shape, dtype in self.results]
        slots = {where: (*fed, *results, *self.symbols) for where, fed in arrays.items()}
        workspaces = {where: env.workspace(where, nbytes) for where, nbytes in plan.arenas.items()}
        run = Run(env, workspaces, slots, {x: feeds[i] for i, x in plan.params}, {}, deadline)
        with env.computing() if plan.has_islands else device.active():
            plan.program(workspaces[env.host], slots[env.host], deadline, run)
            if wait or plan.from_python:
                run.wait()
            for position, x, copied in plan.from_python:
                results.insert(position, owned(run.value(x), device, copied))
        for where, workspace in workspaces.items():
            env.workspaces[where].append(workspace)
        return tuple(results)


def _placed(
    feeds: Sequence[Any], used: Collection[int], where: Device, env: Environment
) -> tuple[Array, ...]:
    if env.device.kind == "cpu":
        return tuple(feeds)
    move = env.on_host if where is env.host else where.upload
    return tuple([move(x) if i in used else where.empty((0,), uint8) for i, x in enumerate(feeds)])
