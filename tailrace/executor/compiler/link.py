"""Linking: loads a draft's items onto the devices, and makes the `Plan` that runs them.

The host's table runs the whole plan. Each stretch of work for a GPU is a program of its own, which the table
calls like any action. A plan that is all one such stretch needs no table.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from tailrace.executor.compiler.arena import Lifetimes, lay_out
from tailrace.executor.compiler.emit import Emitter, is_in_slot
from tailrace.executor.compiler.specialize.builder import PlanBuilder
from tailrace.executor.environment import Environment
from tailrace.executor.runtime import actions
from tailrace.executor.runtime.plan import Guards, Plan
from tailrace.kernels.native import (
    Assign,
    Branch,
    Buffer,
    Call,
    Item,
    Launch,
    Loop,
    Read,
    Reserve,
    Storage,
    buffers_of,
    leaves,
)  # fmt: skip
from tailrace.registry.dtypes import int64
from tailrace.registry.sizes import evaluator

Wrap = Callable[[Item, list[Item]], list[Item]]  # from an item, and what runs it, to what is to run instead


class Draft:
    """A plan as the compiler leaves it, before a device has loaded it."""

    def __init__(
        self, built: PlanBuilder, emitted: Emitter, earlier: Sequence[Guards], generation: int
    ) -> None:
        self.built, self.emitted, self.env = built, emitted, built.env
        self.earlier, self.generation = earlier, generation  # the guards of the attempts that led to this one
        lifetimes = Lifetimes(emitted.items)
        self.used = lifetimes.first.keys()
        self.arenas = {device: lay_out(lifetimes, device) for device in (self.env.host, self.env.device)}
        self.env.state.check_memory(max(self.arenas.values()), "the plan")


def guards_of(built: PlanBuilder) -> Guards:
    conditions = [guard.condition for guard in built.symbols.guards]
    sizes = evaluator(built.given, [condition.size for condition in conditions])
    return Guards(list(built.sources), sizes, [condition[1:] for condition in conditions])


def link(draft: Draft, wrap: Wrap | None = None) -> Plan:
    env, built, emitted = draft.env, draft.built, draft.emitted
    device, host, root = env.device, env.host, built.root
    constants = emitted.step.constants
    for storage in draft.used:
        if storage.host is not None:
            storage.array = constants[storage].on(storage.device)
    in_slots = [x for x in root.results if is_in_slot(x)]
    symbols, items = built.given, emitted.items
    alone = device is not host and not wrap and len(in_slots) == len(root.results)
    alone = alone and all(_is_for(item, device) for item in items)
    if alone:
        program = device.load(items, env.state.max_memory - draft.arenas[device])
    else:
        values = Storage(len(symbols) * int64.itemsize, slot=len(root.params) + len(in_slots), device=host)
        opening = [Read(Buffer.dense(values, int64, [len(symbols)]), symbols)] if symbols else []
        items = [*opening, *_Linker(draft, wrap).linked(items)]
        host.enable_native()
        program = host.load(items, env.state.max_memory - draft.arenas[host])
    value = emitted.islands.value
    from_python = [
        (i, value(x), x.node.op == "_Transfer" and root.results.count(x) == 1)
        for i, x in enumerate(root.results)
        if not is_in_slot(x)
    ]
    calls = any(isinstance(item, Call) and type(item.unless_zero) is int for item in leaves(items))
    devices = [device] if alone else draft.arenas
    return Plan(
        env,
        program,
        guards=[*draft.earlier, guards_of(built)],
        fed=frozenset(built.choices.fed),
        arenas={where: draft.arenas[where] for where in devices},
        slots={
            where: {x.slot for x in draft.used if x.device is where and x.slot is not None}
            for where in devices
        },
        results=[(x.dtype, len(x.shape)) for x in in_slots],
        result_sizes=evaluator(built.given, [n for x in in_slots for n in x.shape]),
        program_sizes=evaluator(built.given, program.sizes) if alone else None,
        params=[(i, value(x)) for i, x in enumerate(root.params) if x in emitted.islands.values],
        from_python=from_python,
        has_islands=emitted.islands.count > 0,
        is_native=not from_python and (alone or (device is host and not calls)),
        constants=list(constants.values()),
        generation=draft.generation,
    )


def _is_for(item: Item, device: Any) -> bool:
    if isinstance(item, Loop | Branch):
        return buffers_of(item)[0].storage.device is device
    if isinstance(item, Reserve):
        return item.storage.device is device
    return isinstance(item, Launch) and item.device is device


class _Linker:
    def __init__(self, draft: Draft, wrap: Wrap | None) -> None:
        self.env: Environment = draft.env
        self._budget, self._wrap = self.env.state.max_memory - draft.arenas[self.env.device], wrap
        self._gpu = None if self.env.device is self.env.host else self.env.device

    def linked(self, items: Sequence[Item]) -> list[Item]:
        linked: list[Item] = []
        for on_gpu, group in groupby(items, lambda item: bool(self._gpu) and _is_for(item, self._gpu)):
            stretch = list(group)
            if on_gpu and not self._wrap:
                linked.append(self._on_gpu(stretch))
                continue
            for item in stretch:
                runs = [self._on_gpu([item]) if on_gpu else self._on_host(item)]
                own_loop = on_gpu and isinstance(item, Loop)  # a kernel's, since the host steers the graph's
                timed = own_loop or not isinstance(item, Loop | Branch | Reserve | Read | Assign)
                linked += self._wrap(item, runs) if self._wrap and timed else runs
        return linked

    def _on_host(self, item: Item) -> Item:
        if isinstance(item, Loop):
            return dataclasses.replace(
                item, condition=self.linked(item.condition), body=self.linked(item.body)
            )
        return (
            dataclasses.replace(item, arms=[*map(self.linked, item.arms)])
            if isinstance(item, Branch)
            else item
        )

    def _on_gpu(self, items: Sequence[Item]) -> Call:
        program = self.env.device.load(items, self._budget)
        return Call(partial(actions.run_on_gpu, program), program.sizes)
